"""What training and adaptation share: named recipes, and a folder that one run holds."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from retrace.errors import RetraceError
from retrace.files import Record, make_folder, read_toml

R = TypeVar("R", bound="Resumable")


class Resumable(Record):
    MACHINE_SETTINGS: ClassVar[set[str]] = {"workers"}  # These may change when a run is resumed.

    def lasting(self) -> dict[str, Any]:
        """The settings that make it this run and no other."""
        return self.model_dump(mode="json", exclude=self.MACHINE_SETTINGS)


def configured(
    recipes: Mapping[str, R], name: str, config: Path | None, changes: Mapping[str, Any]
) -> R:
    """A named recipe, changed first by a TOML file and then by `changes`."""
    if name not in recipes:
        raise RetraceError(f"unknown recipe {name!r}; choose from {', '.join(recipes)}")
    values = recipes[name].model_dump()
    given = {**(read_toml(config, "config", "seed = 3") if config else {}), **changes}
    if unknown := given.keys() - values.keys():
        raise RetraceError(f"unknown setting {min(unknown)!r}; choose from {', '.join(values)}")
    return type(recipes[name])(**values | given)


@contextmanager
def held(folder: Path, marker: Path) -> Iterator[None]:
    """Against a second run. The folder must be new or empty, or have the file that marks a run."""
    make_folder(folder)
    lock = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RetraceError(f"another run is using {folder}; wait for it, or stop it") from None
        if not marker.is_file() and any(entry.suffix != ".partial" for entry in folder.iterdir()):
            raise RetraceError(f"{folder} holds other files; name a new or empty folder")
        for scratch in list(folder.rglob(".*.partial")):  # Left by a kill.
            shutil.rmtree(scratch) if scratch.is_dir() else scratch.unlink(missing_ok=True)
        yield
    finally:
        os.close(lock)


def refuse_changed(folder: Path, begun: Mapping[str, Any], asked: Mapping[str, Any]) -> None:
    if begun.keys() != asked.keys():
        raise RetraceError(f"{folder} holds another kind of run; name a new or empty folder")
    for name, value in asked.items():
        if begun[name] != value:
            raise RetraceError(
                f"{folder} was begun with {name} = {begun[name]}, not {value}; resume it with its "
                "own settings, or name a new folder"
            )

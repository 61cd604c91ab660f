"""Atomic writes, and the checked records that our files and settings are made of."""

import hashlib
import json
import os
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, ClassVar, NoReturn, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from retrace.errors import ExistsError, LimitError, RetraceError, describe

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_TOML_BYTES = 2**16
PathLike = str | os.PathLike[str]
Share = Annotated[float, Field(ge=0, le=1)]
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=200)]
H = TypeVar("H", bound="Header")


class Record(BaseModel):
    """Frozen values, checked when built. Unknown fields and non-finite numbers are refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise RetraceError(f"bad {type(self).__name__}: {describe(error)}") from None

    @field_validator("*", mode="before")
    @classmethod
    def _truth_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        """Or `max_speed_m_s = true` would pass for 1 m/s."""
        if (
            isinstance(value, bool)
            and cls.model_fields[str(info.field_name)].annotation is not bool
        ):
            raise ValueError("it cannot be true or false")
        return value


class Header(Record):
    """The description inside a stored file, which carries the file's format version."""

    NEWEST_FORMAT: ClassVar[int] = 1
    format_version: int = 1

    @classmethod
    def read(cls: type[H], path: Path) -> H:
        with reading(path, "make it again"):
            return cls.parse(path.read_bytes(), path)

    @classmethod
    def parse(cls: type[H], text: bytes | str, source: PathLike) -> H:
        try:
            values = json.loads(text, parse_constant=_refuse_constant)
            if (version := _Versioned(**values).format_version) <= cls.NEWEST_FORMAT:
                header = cls(**values)
                header.model_dump_json()  # Which fails on what is nested too deep to write back.
                return header
        except (ValueError, TypeError, OverflowError, RuntimeError, RetraceError) as error:
            raise RetraceError(f"{source} is damaged ({describe(error)}); make it again") from None
        raise RetraceError(
            f"{source} has format version {version}, and this release reads up to "
            f"{cls.NEWEST_FORMAT}; upgrade retrace-nav"
        )


class _Versioned(BaseModel):
    format_version: int = Field(ge=1)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it holds {name}")


@contextmanager
def reading(path: PathLike, fix: str) -> Iterator[None]:
    """Blame a stored file for whatever its parser trips on, as no parser lists all its errors."""
    try:
        yield
    except Exception as error:
        if isinstance(error, RetraceError) and str(path) in str(error):
            raise
        raise RetraceError(f"cannot read {path} ({describe(error)}); {fix}") from None


@contextmanager
def atomic_path(path: PathLike, *, replace: bool = True) -> Iterator[Path]:
    """Yield a scratch path to fill with a file or a folder. It becomes `path` whole or not at all.

    A folder replaces only an empty one. With `replace=False` a file replaces nothing.
    """
    target = Path(os.path.realpath(path))  # Write through a link, not over it.
    scratch = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise OSError("it is a device or a pipe")
        target.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        for written in (*scratch.glob("*"), scratch):
            _sync(written)
        if not replace:
            refuse_existing(path)
        os.replace(scratch, target)
        _sync(target.parent)
    except OSError as error:
        raise LimitError(f"cannot write {path}: {describe(error)}") from None
    finally:
        if os.path.isdir(scratch):
            shutil.rmtree(scratch)
        elif os.path.exists(scratch):
            scratch.unlink()


def write_text(path: PathLike, text: str, *, private: bool = False) -> None:
    with atomic_path(path) as scratch:
        scratch.touch(0o600 if private else 0o666)
        scratch.write_text(text, encoding="utf-8", errors="replace")


def read_toml(path: Path, kind: str, example: str) -> dict[str, Any]:
    try:
        if not path.is_file() or path.stat().st_size > MAX_TOML_BYTES:
            raise ValueError(f"no file of up to {MAX_TOML_BYTES:,} bytes is there")
        if not (text := path.read_text(encoding="utf-8-sig")).strip():
            raise ValueError("it is empty")
        return tomllib.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise RetraceError(
            f"cannot read the {kind} {path} ({describe(error)}); it is TOML in UTF-8, "
            f"with lines such as `{example}`"
        ) from None


def digest(value: object) -> str:
    """A short name for a file that is made from this value."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def stamps(paths: Iterable[Path]) -> list[tuple[Path, int, int]]:
    """For `digest`: it changes when any of these files is written again."""
    return [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]


def default_home() -> Path:
    """Where all state lives."""
    return absolute(os.environ.get("RETRACE_HOME", "").strip() or "~/.retrace")


def absolute(path: PathLike) -> Path:
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError:
        raise RetraceError(f"{path} is in no known home folder; write the path in full") from None


def checked_name(name: str, kind: str) -> str:
    """A name from a client, fit to be one part of a path or a key."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise RetraceError(
            f"{name[:80]!r} cannot name a {kind}; use up to 64 letters, digits, dots, dashes and "
            "underscores, starting with a letter or digit"
        )
    return name


def make_folder(path: Path, *, private: bool = False) -> None:
    try:
        path.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise RetraceError(f"cannot write in the folder {path}: {describe(error)}") from None


def refuse_existing(path: PathLike) -> None:
    if os.path.exists(os.path.realpath(path)):  # Where it would be written, however it is spelled.
        raise ExistsError(
            f"{path} already exists; choose another name, or replace it with --force "
            "(overwrite=True in Python)"
        )


def refuse_full_folder(path: Path) -> None:
    if os.path.exists(path) and (not path.is_dir() or any(path.iterdir())):
        raise ExistsError(f"{path} already exists; name a new or empty folder")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

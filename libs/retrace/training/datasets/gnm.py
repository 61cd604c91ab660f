"""Finding the trajectories of datasets in the GNM layout, and what is known of each dataset."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from retrace.errors import NotFoundError, RetraceError, describe
from retrace.files import PathLike
from retrace.navigation.control import MODEL_SPEED_M_S, WAYPOINT_PERIOD_S
from retrace.training.datasets.header import HEADER_FILE, DatasetHeader, read_header
from retrace.training.datasets.trajectory import POSES_FILE, Trajectory, check, read_poses, steps_m

__all__ = ["Trajectory", "check", "find_trajectories"]

Split = Literal["train", "test", "all"]
NOT_DRIVES = ("train", "test", "data_splits", "__MACOSX")
MEASURED = 200  # Trajectories, evenly spread, that give a dataset's mean step.
LAYOUT = f"a trajectory (0.jpg, 1.jpg, ... and {POSES_FILE}), a folder of them, or one of those"


class Published(NamedTuple):
    name: str
    pattern: str  # For a word or two of its folder's name.
    step_m: float
    skip_last: int


PUBLISHED = (
    Published("recon", "recon", 0.25, 3),
    Published("go_stanford", "go_?stanford", 0.12, 0),
    Published("sacson", "sacson|huron", 0.255, 3),
    Published("scand", "scand", 0.38, 0),
    Published("tartan_drive", "tartan(_?drive)?", 0.72, 3),
)


def find_trajectories(
    paths: PathLike | Iterable[PathLike], *, split: Split = "train"
) -> list[Trajectory]:
    """Those under each path, in a fixed order, once each. A broken one is found only when read.

    A dataset without split lists is all for training, as is a trajectory that is named itself.
    """
    if split not in ("train", "test", "all"):
        raise RetraceError(f"there is no split {split!r}; choose train, test or all")
    found: list[Trajectory] = []
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        try:
            found += _under(Path(os.path.abspath(Path(path).expanduser())), split)
        except OSError as error:
            raise RetraceError(
                f"cannot read {error.filename or path} ({describe(error)}); give {LAYOUT}"
            ) from None
    return list({str(trajectory.folder): trajectory for trajectory in found}.values())


def _under(path: Path, split: Split) -> Iterator[Trajectory]:
    if _is_trajectory(path):
        if split != "test":
            yield from _described(path.parent, [path.name], [path.name])
        return
    inside = (path / name for name in _subfolders(path))
    datasets = [path] if _is_dataset(path) else list(filter(_is_dataset, inside))
    if not datasets:
        raise NotFoundError(
            f"{path} holds no trajectories; give {LAYOUT}. `retrace datasets convert` makes them "
            "from bags"
        )
    for dataset in datasets:
        present = _subfolders(dataset)
        train, test = (_listed(dataset, part) for part in ("train", "test"))
        test = test or set()
        train = set(present) - test if train is None else train
        names = {"train": train, "test": test, "all": {*present, *train, *test}}[split]
        yield from _described(dataset, sorted(names), present)


def _is_trajectory(folder: Path) -> bool:
    return os.path.exists(folder / POSES_FILE)


def _is_dataset(folder: Path) -> bool:
    inside = (folder / name for name in _subfolders(folder))
    return os.path.exists(folder / HEADER_FILE) or any(map(_is_trajectory, inside))


def _subfolders(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        names = (entry.name for entry in entries if entry.is_dir())
        return sorted(name for name in names if name[0] != "." and name not in NOT_DRIVES)


def _published(dataset: Path) -> Published | None:
    if (dataset / HEADER_FILE).exists():  # Ours, whatever it is called.
        return None
    words = re.sub("[^a-z]+", "_", f"_{dataset.name.lower()}_")
    return next((each for each in PUBLISHED if re.search(f"_({each.pattern})_", words)), None)


def _listed(dataset: Path, split: str) -> set[str] | None:
    """The names in a split's list: the dataset's own, or one in a data_splits folder near it."""
    known = _published(dataset)
    names = (dataset.name, known.name) if known else (dataset.name,)
    near = [up / "data_splits" / name for up in dataset.parents[:2] for name in names]
    lists = (folder / split / "traj_names.txt" for folder in (dataset, *near))
    if (path := next(filter(os.path.isfile, lists), None)) is None:
        return None
    data = path.read_bytes()
    try:
        lines = data.decode(json.detect_encoding(data)).splitlines()
    except UnicodeError as error:
        raise RetraceError(f"cannot read {path} ({describe(error)}); save it as UTF-8") from None
    # A list made with `find` or `ls -d` holds paths.
    return {re.split(r"[/\\]", line.strip().rstrip("/\\"))[-1] for line in lines} - {"", ".", ".."}


def _described(dataset: Path, names: list[str], measured: list[str]) -> list[Trajectory]:
    if known := _published(dataset):
        return [Trajectory(dataset / n, known.name, known.step_m, known.skip_last) for n in names]
    header = read_header(dataset) or DatasetHeader()
    facts = dataset.name, _mean_step_m(dataset, measured), 0, header.hfov_deg, header.simulated
    return [Trajectory(dataset / name, *facts) for name in names]


def _mean_step_m(dataset: Path, names: list[str]) -> float:
    """Where no sound trajectory moves there is nothing to measure, and the model's step will do."""
    read = (read_poses(dataset / name) for name in names[:: 1 + len(names) // MEASURED])
    steps = np.concatenate([[], *(steps_m(poses) for poses, faults in read if not faults)])
    return float(steps.mean()) if steps.any() else MODEL_SPEED_M_S * WAYPOINT_PERIOD_S

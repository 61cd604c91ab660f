"""One drive: a folder of 0.jpg, 1.jpg, ... at 4 Hz, and its poses in traj_data.pkl."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from retrace.errors import RetraceError, describe
from retrace.files import atomic_path
from retrace.geometry import Array, relative
from retrace.navigation.control import WAYPOINTS
from retrace.routes import pictures
from retrace.training.datasets import pickles

POSES_FILE = "traj_data.pkl"
MAX_FRAMES = 100_000  # About seven hours.
SHAPES = {"position": ((2,), (3,)), "yaw": ((), (1,))}  # For each frame. Height is ignored.


class Fault(NamedTuple):
    folder: Path
    field: str  # `position`, `yaw`, `pictures`, or a file's name.
    cause: str

    def __str__(self) -> str:
        return f"{self.folder}: {self.field}: {self.cause}"

    def error(self) -> RetraceError:
        return RetraceError(
            f"{self}; mend or remove this trajectory (`retrace datasets check` lists all such)"
        )


@dataclass(frozen=True, slots=True)
class Trajectory:
    """Nothing is read until it is asked for, and nothing is kept."""

    folder: Path
    dataset: str
    step_m: float  # The dataset's mean from one frame to the next.
    skip_last: int = 0  # Start frames to leave out, where drives often end in a collision.
    hfov_deg: float | None = None
    simulated: bool = False

    def poses(self) -> Array:
        """world_from_base, shape (T, 3), with yaw unwrapped."""
        poses, faults = read_poses(self.folder, self.step_m)
        if faults:
            raise faults[0].error()
        return poses

    def picture(self, index: int) -> Array:
        path = self.folder / f"{index}.jpg"
        return pictures.decode(path, str(path))

    def labels(self, poses: Array | None = None) -> Array:
        """The next poses as frames 0 to n - 1 see them, shape (n, 5, 3), in metres and radians."""
        poses = self.poses() if poses is None else poses
        starts = np.arange(len(poses) - WAYPOINTS - self.skip_last)[:, None]
        return relative(poses[starts], poses[starts + np.arange(1, WAYPOINTS + 1)])

    def inspect(self, *, decode: bool = True) -> tuple[int, list[Fault]]:
        """How many pictures it has, and all that is wrong with it."""
        try:
            names = os.listdir(self.folder)
        except OSError as error:
            return 0, [Fault(self.folder, "folder", describe(error))]
        poses, faults = read_poses(self.folder, self.step_m)
        found = {int(name[:-4]) for name in names if re.fullmatch(r"(0|[1-9][0-9]*)\.jpg", name)}
        if missing := sorted(set(range(len(poses) or len(found))) - found):
            more = f", as are {len(missing) - 1} more" if missing[1:] else ""
            faults.append(Fault(self.folder, f"{missing[0]}.jpg", f"it is missing{more}"))
        elif 0 < len(poses) < len(found):
            cause = f"there are {len(found)} for {len(poses)} poses"
            faults.append(Fault(self.folder, "pictures", cause))
        for index in sorted(found) if decode else ():
            try:
                pictures.decode(self.folder / f"{index}.jpg", "it")
            except RetraceError as error:
                faults.append(Fault(self.folder, f"{index}.jpg", str(error)))
        return len(found), faults


def check(trajectories: Iterable[Trajectory], *, decode: bool = True) -> Iterator[Fault]:
    """Every fault. Without `decode`, which takes most of the time, pictures need only be there."""
    for trajectory in trajectories:
        yield from trajectory.inspect(decode=decode)[1]


def read_poses(folder: Path, step_m: float | None = None) -> tuple[Array, list[Fault]]:
    """No poses if they cannot be put together. A jump is judged by `step_m`, or its own steps."""
    fields, faults = {}, []
    try:
        stored = pickles.load(folder / POSES_FILE)
    except ValueError as error:
        return np.empty((0, 3)), [Fault(folder, POSES_FILE, str(error))]
    for name in SHAPES:
        try:
            fields[name] = _field(stored, name)
        except ValueError as error:
            faults.append(Fault(folder, name, str(error)))
    if not faults and len(fields["yaw"]) != len(fields["position"]):
        cause = f"it has {len(fields['yaw'])} rows, and position has {len(fields['position'])}"
        faults.append(Fault(folder, "yaw", cause))
    if faults:
        return np.empty((0, 3)), faults
    poses = np.column_stack([fields["position"][:, :2], np.unwrap(fields["yaw"].ravel())])
    if len(steps := steps_m(poses)) and steps.max() > max(2, 10 * (step_m or np.median(steps))):
        cause = f"it jumps {steps.max():.1f} m at frame {steps.argmax() + 1}"
        faults.append(Fault(folder, "position", cause))
    return poses, faults


def _field(stored: dict[str, object], name: str) -> Array:
    if name not in stored:
        raise ValueError(f"it is not in {POSES_FILE}")
    values = pickles.numbers(stored[name], (MAX_FRAMES, 3))
    if not (values.ndim and values.size and values.shape[1:] in SHAPES[name]):
        wanted = ", ".join(map(str, ("T", *SHAPES[name][0])))
        raise ValueError(f"its shape is {list(values.shape)}, not [{wanted}]")
    if len(bad := np.argwhere(~(np.abs(values) < 1e12))):
        raise ValueError(f"it is {values[tuple(bad[0])]} at frame {bad[0, 0]}")
    return values


def steps_m(poses: Array) -> Array:
    return np.linalg.norm(np.diff(poses[:, :2], axis=0), axis=1)


def write_trajectory(folder: Path, poses: Array, frames: Iterable[Array]) -> None:
    with atomic_path(folder, replace=False) as scratch:
        scratch.mkdir()
        for index, rgb in enumerate(frames):
            (scratch / f"{index}.jpg").write_bytes(pictures.to_jpeg(rgb))
        fields = {"position": poses[:, :2].copy(), "yaw": poses[:, 2].copy()}
        (scratch / POSES_FILE).write_bytes(pickles.dumps(fields))

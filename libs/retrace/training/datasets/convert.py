"""Bags with pictures and odometry, cut into trajectories of forward driving at 4 Hz."""

import hashlib
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from retrace.errors import RetraceError
from retrace.files import PathLike
from retrace.geometry import Array, arc_of, relative
from retrace.routes import pictures
from retrace.routes.frames import FRAME_PERIOD_S
from retrace.routes.odometry import read_odometry
from retrace.routes.recordings import is_bag, open_reel
from retrace.training.datasets.header import DatasetHeader, open_for_adding, refuse_foreign
from retrace.training.datasets.trajectory import MAX_FRAMES, write_trajectory

MAX_WIDTH_PX = 640
MIN_FRAMES = 12  # Six of history and five waypoints, with one to spare.
MIN_RATE_HZ = 3.6
MAX_GAP_S = 0.45  # A 5 Hz camera gives steps of 0.4 s.
STILL_M = 0.005  # A step any shorter, either way, is the odometry's noise.
MAX_STILL_STEPS = 8

log = logging.getLogger(__name__)


def convert_bags(
    bags: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    topic: str | None = None,
    odometry_topic: str | None = None,
    hfov_deg: float | None = None,
    progress: bool = False,
) -> list[Path]:
    """Return the folders of these bags' trajectories. Those already in `out` are left alone."""
    paths = [Path(bag) for bag in ([bags] if isinstance(bags, str | os.PathLike) else bags)]
    stated = DatasetHeader(hfov_deg=hfov_deg)
    for path in paths:
        if not (os.path.exists(path) and is_bag(path)):
            raise RetraceError(
                f"there is no bag at {path}; give a .bag, .db3 or .mcap file, or a ROS 2 folder"
            )
    refuse_foreign(Path(out))
    folders = []
    for path in paths:
        folders += _convert(path, Path(out), topic, odometry_topic, stated.hfov_deg, progress)
    if not folders:
        raise RetraceError(
            f"no bag has {MIN_FRAMES * FRAME_PERIOD_S:g} s of driving forward without a gap in its "
            "pictures or odometry; record a longer drive, or choose another --odometry-topic"
        )
    return list(dict.fromkeys(folders))


def _convert(
    bag: Path,
    out: Path,
    topic: str | None,
    odometry_topic: str | None,
    hfov_deg: float | None,
    progress: bool,
) -> list[Path]:
    """One pass over the times plans the cuts, so that the next holds one picture at a time."""
    odometry = read_odometry(bag, odometry_topic)
    reel = open_reel(bag, topic=topic, progress=progress)
    first = next(reel.shots)
    times_s = np.array([first.time_s, *(shot.time_s for shot in reel.shots)])
    _refuse_bad_times(bag, times_s, odometry.times_s)
    kept = _at_4_hz(times_s)
    poses = odometry.poses_at(times_s[kept])
    if not (drives := _drives(times_s[kept], poses)):
        log.warning("%s has no stretch of driving forward that is long enough to use", bag)
        return []
    open_for_adding(out, DatasetHeader(hfov_deg=hfov_deg or reel.hfov_deg))
    # Named by content too: bags often share a name, and converting one again must add nothing.
    digest = hashlib.sha256(first.picture().tobytes() + poses.tobytes()).hexdigest()[:8]
    stem = re.sub(r"[^A-Za-z0-9-]+", "_", bag.resolve().stem)[:80]
    folders = [out / f"{stem}_{digest}_{index}" for index in range(len(drives))]
    if new := [pair for pair in zip(folders, drives, strict=True) if not pair[0].exists()]:
        shots = enumerate(open_reel(bag, topic=topic, progress=progress).shots)
        for folder, drive in new:
            wanted = (next(shot for at, shot in shots if at == index) for index in kept[drive])
            frames = (pictures.at_most(shot.picture(), MAX_WIDTH_PX) for shot in wanted)
            write_trajectory(folder, poses[drive], frames)
    return folders


def _refuse_bad_times(bag: Path, frames_s: Array, odometry_s: Array) -> None:
    if frames_s[0] > odometry_s[-1] or frames_s[-1] < odometry_s[0]:
        raise RetraceError(
            f"the pictures of {bag} are stamped {frames_s[0]:.0f} to {frames_s[-1]:.0f} s and its "
            f"odometry {odometry_s[0]:.0f} to {odometry_s[-1]:.0f} s; stamp both from one clock"
        )
    if len(frames_s) > 1 and (rate_hz := 1 / np.median(np.diff(frames_s))) < MIN_RATE_HZ:
        raise RetraceError(f"{bag} has {rate_hz:.1f} pictures a second; record 4 or more")


def _at_4_hz(times_s: Array) -> Array:
    """The frames nearest to a steady beat, which follows a camera that drifts or pauses."""
    kept, due_s = [], times_s[0]
    for index, (time_s, next_s) in enumerate(zip(times_s, [*times_s[1:], np.inf], strict=True)):
        if due_s - time_s <= next_s - due_s:
            kept.append(index)
            due_s = FRAME_PERIOD_S + (due_s if time_s - due_s < FRAME_PERIOD_S / 2 else time_s)
    return np.array(kept)


def _drives(times_s: Array, poses: Array) -> list[slice]:
    """The frames of each stretch without a gap, reversing, or a long standstill."""
    steps = relative(poses[:-1], poses[1:])  # NaN in a gap of the odometry, which fails each test.
    good = (np.diff(times_s) <= MAX_GAP_S) & (steps[:, 0] > -STILL_M)
    for start, stop in _runs(arc_of(steps) < STILL_M):
        if stop - start > MAX_STILL_STEPS:
            good[start:stop] = False
    good[MAX_FRAMES - 1 :: MAX_FRAMES] = False
    return [slice(start, stop + 1) for start, stop in _runs(good) if stop + 1 - start >= MIN_FRAMES]


def _runs(mask: Array) -> Array:
    """Where each run of True starts and stops."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)

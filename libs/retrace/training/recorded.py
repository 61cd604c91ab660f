"""Recorded drives as shards, so that they are trained on as simulated ones are.

A drive is both the taught route and its repeat. Odometry drifts, but only nearby frames are paired.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from retrace.errors import RetraceError
from retrace.files import atomic_path, digest, stamps
from retrace.geometry import Array
from retrace.models.subgoal import FRAMES, STEP_M
from retrace.navigation.model import MAX_VIEW_HFOV_DEG, SECTORS
from retrace.navigation.pursuit import SAMPLE_M, Track
from retrace.routes import pictures
from retrace.routes.recordings import is_bag, open_reel
from retrace.sim.scene import Camera
from retrace.training import variety
from retrace.training.collect import DEPTH_GRID, ORACLE
from retrace.training.datasets.convert import convert_bags
from retrace.training.datasets.gnm import find_trajectories
from retrace.training.datasets.trajectory import Trajectory, check
from retrace.training.recipes import Recipe
from retrace.training.run import RunFolder
from retrace.training.shards import Episode, Footage, mount, write_shard

DRIVES_PER_SHARD = 8
STORED_WIDTH_PX = 320
APART_M = 1e4  # Each drive has its own frame, so they are put too far apart to seem to meet.
LEAST_ARC_M = 0.5
Drive = Trajectory | Path  # The second is a bag.


@dataclass(frozen=True)
class Packing:
    trajectories: Sequence[Trajectory]
    hfov_deg: float  # Of those that do not state it.
    for_matcher: bool
    shard: Path


def checked_drives(recipe: Recipe, for_matcher: bool) -> list[Drive]:
    """The recipe's drives, once it is known that they are there and say all that is needed."""
    drives: list[Drive] = []
    for path in map(Path, recipe.drives):
        if is_bag(path):
            lenses = [open_reel(path).hfov_deg]
            drives.append(path)
        elif not (trajectories := find_trajectories([path])):
            raise RetraceError(f"{path} lists no drives to train on; see `retrace datasets check`")
        elif fault := next(check(trajectories, decode=False), None):
            raise fault.error()
        else:
            lenses = [each.hfov_deg for each in trajectories]
            drives += trajectories
        if for_matcher and None in lenses and not recipe.drives_hfov_deg:
            raise RetraceError(f"the lens of {path} is not known; give --drives-hfov-deg")
    return drives


def plan_packing(
    drives: Sequence[Drive], folder: RunFolder, hfov_deg: float, for_matcher: bool
) -> list[Packing]:
    """Bags are converted on the way, into the run's folder."""
    trajectories = {
        each.folder: each  # Once, however often it is named.
        for drive in drives
        for each in (_converted(drive, folder) if isinstance(drive, Path) else [drive])
    }.values()
    # By lot, as training holds only some shards at a time; and by name, so that adding or removing
    # a drive leaves the other shards as they are.
    count = 2 ** (len(trajectories) // DRIVES_PER_SHARD).bit_length()
    groups = defaultdict(list)
    for each in trajectories:
        groups[int(digest((each.dataset, each.folder.name)), 16) % count].append(each)
    packings = []
    for _, group in sorted(groups.items()):
        shard = (
            folder.path / "shards" / f"drives-{digest([e.folder.resolve() for e in group])}.shard"
        )
        packings.append(Packing(group, hfov_deg, for_matcher, shard))
    return packings


def _converted(bag: Path, folder: RunFolder) -> list[Trajectory]:
    # A bag that is recorded again under one name must not be taken for the first.
    name = digest(stamps(sorted(bag.iterdir()) if bag.is_dir() else [bag]))
    if not (converted := folder.path / "drives" / name).exists():
        with atomic_path(converted) as scratch:
            convert_bags([bag], scratch)
    return find_trajectories(converted)


def pack(packing: Packing) -> Path:
    episodes = (_episode(each, packing, i) for i, each in enumerate(packing.trajectories))
    write_shard(packing.shard, 0, [episode for episode in episodes if episode])
    return packing.shard


def _episode(trajectory: Trajectory, packing: Packing, index: int) -> Episode | None:
    labels = trajectory.labels(poses := trajectory.poses())
    if len(labels) < FRAMES:
        return None
    track = Track(poses := poses - (*poses[0, :2], 0) + (index * APART_M, 0, 0))
    if (arcs_m := track.source_arcs_m)[-1] < LEAST_ARC_M:
        return None
    jpegs = [
        pictures.to_jpeg(pictures.at_most(trajectory.picture(frame), STORED_WIDTH_PX))
        for frame in range(len(poses))
    ]
    labelled, keyframes = np.arange(len(labels)), np.array([len(poses) - 1])
    if packing.for_matcher:  # It steers as the oracle would along the drive, whatever its pace.
        samples = variety.keyframe_samples(np.random.default_rng(len(poses)), track)
        keyframes = np.unique(np.searchsorted(arcs_m, samples * SAMPLE_M).clip(max=len(poses) - 1))
        progress = np.rint(arcs_m[labelled] / SAMPLE_M).astype(int).clip(max=track.end)
        labels = ORACLE.waypoints(track, poses[labelled], progress)
    else:  # As in the paper: in steps of its dataset's usual length.
        labels = labels * (STEP_M / trajectory.step_m, STEP_M / trajectory.step_m, 1)
    hfov_deg = trajectory.hfov_deg or packing.hfov_deg or Camera.hfov_deg
    camera = Camera(min(hfov_deg, MAX_VIEW_HFOV_DEG))

    def footage(frames: Array) -> Footage:
        unknown_m = np.full((len(frames), SECTORS), np.nan, np.float16)
        return Footage(
            camera,
            [jpegs[frame] for frame in frames],
            poses[frames],
            arcs_m[frames],
            np.zeros((len(frames), *DEPTH_GRID[::-1]), np.float16),
            np.tile(mount(camera), (len(frames), 1)),
            unknown_m,
            np.zeros(unknown_m.shape, bool),
        )

    never, commands = np.zeros(len(labels), bool), np.full((len(labels), 2), np.nan)
    return Episode(
        footage(keyframes), footage(labelled), labels.astype(np.float32), commands, never, never
    )

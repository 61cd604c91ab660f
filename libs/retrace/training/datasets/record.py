"""Simulated drives in the GNM layout. Only a teacher drives, so they are off-policy."""

import functools
from contextlib import closing
from pathlib import Path

import numpy as np
from tqdm import tqdm

from retrace.errors import RetraceError
from retrace.files import PathLike
from retrace.navigation.control import RobotProfile
from retrace.sim.body import Body
from retrace.sim.catalogue import open_scene
from retrace.sim.planner import Planner
from retrace.sim.scene import Camera, Lighting
from retrace.sim.seeds import WORLDS_PER_SEED, world_seed
from retrace.sim.sensor import Sensor
from retrace.training import variety
from retrace.training.datasets.header import DatasetHeader, open_for_adding
from retrace.training.datasets.trajectory import write_trajectory
from retrace.workers import run_jobs

FIRST_WORLD = 3_000_000  # Past any that DAgger collects in.
MAX_WORLDS = WORLDS_PER_SEED - FIRST_WORLD
MAX_DRIVES = 1000
CAMERA = Camera(width_px=variety.PICTURE_PX[0], height_px=variety.PICTURE_PX[1])


def record_drives(
    out: PathLike,
    *,
    worlds: int,
    drives_per_world: int = 8,
    seed: int = 0,
    workers: int | None = None,
    progress: bool = False,
) -> list[Path]:
    """Return the drives' folders. Those already in `out` are left alone, so a run resumes."""
    if not (1 <= worlds <= MAX_WORLDS and 1 <= drives_per_world <= MAX_DRIVES):
        raise RetraceError(
            f"cannot record {drives_per_world} drives in each of {worlds} worlds; give 1 to "
            f"{MAX_DRIVES:,} drives and 1 to {MAX_WORLDS:,} worlds"
        )
    seeds = [world_seed("training", seed, FIRST_WORLD + index) for index in range(worlds)]
    open_for_adding(Path(out), DatasetHeader(hfov_deg=CAMERA.hfov_deg, simulated=True))
    done = run_jobs(functools.partial(_record, Path(out), drives_per_world), seeds, workers)
    shown = tqdm(done, "worlds", worlds, unit="world", disable=not progress)
    return [folder for folders in shown for folder in folders]


def _record(out: Path, drives: int, world: int) -> list[Path]:
    folders = [out / f"world{world}_{drive}" for drive in range(drives)]
    if new := [(drive, folder) for drive, folder in enumerate(folders) if not folder.exists()]:
        with closing(open_scene(world, variety.KINDS[world % len(variety.KINDS)])) as scene:
            body = Body(scene.floor_map(0.6), RobotProfile().radius_m)
            margin_m = np.random.default_rng([world, 2]).uniform(0.1, 0.22)
            planner = Planner(body.floor, body.radius_m + margin_m)
            for drive, folder in new:
                rng = np.random.default_rng(
                    [world, 3, drive]
                )  # Its own, so that resuming is exact.
                if (poses := variety.teacher(rng).drive(planner, body, rng)) is not None:
                    lighting, sensor = Lighting.random(rng), Sensor.random(rng)
                    frames = (sensor.capture(scene.render(p, CAMERA, lighting), rng) for p in poses)
                    write_trajectory(folder, poses, frames)
    return [folder for folder in folders if folder.exists()]

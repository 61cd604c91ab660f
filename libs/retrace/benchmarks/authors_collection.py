"""Collecting as FAINT's authors do, with our simulator in Habitat's place."""

import functools
import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from retrace.benchmarks import authors
from retrace.benchmarks.collection import STUDENT_SHARE, on_every_core
from retrace.benchmarks.inputs import open_drive
from retrace.benchmarks.measure import Job, Reading, median_s
from retrace.geometry import Array
from retrace.models.subgoal import FRAMES
from retrace.navigation.control import WAYPOINT_PERIOD_S, RobotProfile, head_for
from retrace.navigation.pursuit import Track
from retrace.routes.pictures import squashed
from retrace.sim.body import Body
from retrace.sim.oracle import Oracle
from retrace.sim.scene import Camera, Lighting, Scene
from retrace.training.variety import PICTURE_PX

# As in training: their 16 simulators share a GPU, and a processor gains nothing from a batch.
ROBOTS = {"cpu": 1, "cuda": 16}
CAMERA = Camera(110, 0.38, 0, *PICTURE_PX)


def samples_per_s(job: Job) -> Reading:
    """Only the steps are timed. Ours also pays for the world, its routes and their keyframes."""
    return on_every_core(functools.partial(_worker, job))


def _worker(job: Job, worker: int) -> Reading:
    torch.set_num_threads(1)
    device, (_, scene, poses) = authors.device(), open_drive(job.seed, worker)
    policy, rng = authors.faint().to(device).eval(), np.random.default_rng([job.seed, worker])
    robots = [
        _Robot(scene, Track(poses), policy.encoder.picture_px, job.folder / f"{worker}-{index}")
        for index in range(ROBOTS[device])
    ]

    @torch.inference_mode()
    def step() -> None:
        sevens = torch.from_numpy(np.stack([robot.look() for robot in robots])).to(device)
        for robot, waypoints in zip(robots, authors.steer(policy, sevens).cpu(), strict=True):
            robot.act(waypoints.numpy(), rng)

    with closing(scene):
        step()
        return Reading(len(robots) / median_s(step, 3), device)


class _Robot:
    def __init__(self, scene: Scene, track: Track, size_px: tuple[int, int], stem: Path) -> None:
        self._scene, self._track, self._size_px = scene, track, size_px
        self._body = Body(scene.floor_map(0.6), 0.1)
        self._paths: Iterator[str] = (f"{stem}-{index}.jpg" for index in itertools.count())
        self._pose, self._progress = track.poses[:1], np.zeros(1, int)
        self._goal = squashed(scene.render(track.poses[-1], CAMERA, Lighting()), *size_px)
        self._history = deque([self._goal] * FRAMES, FRAMES)
        self._labels: list[Array] = []

    def look(self) -> Array:
        rgb = self._scene.render(self._pose[0], CAMERA, Lighting())
        Image.fromarray(rgb).save(next(self._paths))
        self._history.append(squashed(rgb, *self._size_px))
        return np.stack([*self._history, self._goal])

    def act(self, students: Array, rng: np.random.Generator) -> None:
        self._labels.append(Oracle().waypoints(self._track, self._pose, self._progress)[0])
        waypoints = students if rng.random() < STUDENT_SHARE else self._labels[-1]
        twist = np.array(head_for(waypoints, RobotProfile()))
        self._pose = self._body.move(self._pose[0], twist, WAYPOINT_PERIOD_S, rng)[0][None]
        self._progress = self._track.progress(self._pose, self._progress)

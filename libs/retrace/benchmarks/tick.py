"""`Navigator.step` on 640x360 frames, against the authors' tick."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from retrace.benchmarks.authors import AuthorsTick
from retrace.errors import RetraceError
from retrace.evaluation.suite import PLANNING_CLEARANCE_M, ROBOT_HEIGHT_M
from retrace.files import PathLike
from retrace.navigation.navigator import Navigator, State
from retrace.routes.recordings import FRAME_PERIOD_S
from retrace.routes.route import teach
from retrace.sim.body import Body
from retrace.sim.catalogue import open_scene
from retrace.sim.planner import Planner
from retrace.sim.scene import Camera, Lighting
from retrace.sim.seeds import world_seed
from retrace.sim.teacher import Teacher

PASSES = 5


def time_tick(model: PathLike | None, seed: int) -> dict[str, Any]:
    """Medians over passes that alternate, so that a busy machine slows both sides alike."""
    world, camera = world_seed("evaluation", seed, 0), Camera(width_px=640, height_px=360)
    rng = np.random.default_rng(seed)
    with closing(open_scene(world)) as scene:
        floor = scene.floor_map(ROBOT_HEIGHT_M)
        poses = Teacher().drive(Planner(floor, PLANNING_CLEARANCE_M), Body(floor, 0.18), rng)
        if poses is None:
            raise RetraceError(f"the world of seed {seed} has no route; choose another --seed")
        frames = [scene.render(pose, camera, Lighting()) for pose in poses]
    route, authors = teach(frames), AuthorsTick().eval()
    ours_ms, authors_ms = [], []
    for _ in range(PASSES):
        navigator = Navigator(route, model=model)
        for index, rgb in enumerate(frames):
            step, elapsed_ms = _timed(partial(navigator.step, rgb, index * FRAME_PERIOD_S))
            if step.state is not State.ARRIVED:  # Which is final, and costs nothing.
                ours_ms.append(elapsed_ms)
        authors_ms += [_timed(authors)[1] for _ in range(5)][1:]
    ours, baseline = float(np.median(ours_ms)), float(np.median(authors_ms))
    return {
        "name": "tick",
        "ours": ours,
        "baseline": baseline,
        "unit": "ms",
        "ratio": baseline / ours,
    }


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    began_s = time.perf_counter()
    result = work()
    return result, 1000 * (time.perf_counter() - began_s)

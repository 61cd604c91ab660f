"""`Navigator.step` on 640x360 frames, against the authors' tick."""

import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from retrace.errors import RetraceError
from retrace.evaluation.scenarios import Scenario
from retrace.evaluation.suite import ROBOT_HEIGHT_M
from retrace.files import PathLike
from retrace.geometry import Array
from retrace.navigation.navigator import Navigator, State, Step
from retrace.routes.recordings import FRAME_PERIOD_S
from retrace.routes.route import teach
from retrace.sim.body import Body
from retrace.sim.catalogue import open_scene
from retrace.sim.planner import Planner
from retrace.sim.scene import Camera, Lighting
from retrace.sim.seeds import world_seed
from retrace.sim.teacher import Teacher

PASSES = 5


def drive_frames(seed: int) -> list[Array]:
    """The 640x360 frames of one drive in a generated world."""
    world, camera = world_seed("evaluation", seed, 0), Camera(width_px=640, height_px=360)
    with closing(open_scene(world)) as scene:
        floor, rng = scene.floor_map(ROBOT_HEIGHT_M), np.random.default_rng(seed)
        poses = Teacher().drive(Planner(floor, Scenario.clearance_m), Body(floor, 0.18), rng)
        if poses is None:
            raise RetraceError(f"the world of seed {seed} has no route; choose another --seed")
        return [scene.render(pose, camera, Lighting()) for pose in poses]


def tick_times_ms(navigate: Callable[[Array, float], Step], frames: list[Array]) -> list[float]:
    ticks = [timed(navigate, rgb, index * FRAME_PERIOD_S) for index, rgb in enumerate(frames)]
    return [ms for step, ms in ticks if step.state is not State.ARRIVED]  # Which costs nothing.


def row(name: str, ours: float, baseline: float | None, unit: str) -> dict[str, Any]:
    """The ratio is above 1 where we are better: less time, or more a second."""
    ratio = baseline and (ours / baseline if unit.endswith("/s") else baseline / ours)
    return {"name": name, "ours": ours, "baseline": baseline, "unit": unit, "ratio": ratio}


def time_tick(model: PathLike | None, seed: int) -> list[dict[str, Any]]:
    """Medians over passes that alternate, so that a busy machine slows both sides alike."""
    from retrace.benchmarks.authors import AuthorsTick  # Only this needs torch.

    frames = drive_frames(seed)
    route, authors = teach(frames), AuthorsTick().eval()
    ours_ms, authors_ms = [], []
    for _ in range(PASSES):
        ours_ms += tick_times_ms(Navigator(route, model=model).step, frames)
        authors_ms += [timed(authors)[1] for _ in range(5)][1:]
    return [row("tick", float(np.median(ours_ms)), float(np.median(authors_ms)), "ms")]


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The result, and the milliseconds that it took."""
    began_s = time.perf_counter()
    result = work(*arguments)
    return result, 1000 * (time.perf_counter() - began_s)

"""Many trials, over generated worlds or a user's scenes, on every core."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from retrace.errors import RetraceError
from retrace.evaluation.trial import Rules, SimulatedRobot, Trial, navigator_for, run_trial
from retrace.files import PathLike
from retrace.geometry import Array
from retrace.navigation.bundle import Bundle
from retrace.navigation.model import Model
from retrace.sim.body import Body
from retrace.sim.catalogue import SceneId, open_scene, scene_name
from retrace.sim.floor import FloorMap
from retrace.sim.planner import Planner
from retrace.sim.seeds import MAX_SEED, world_seed
from retrace.sim.teacher import Teacher
from retrace.workers import run_jobs

SUITES = {"standard": Teacher()}
ROBOT_HEIGHT_M = 0.6
PLANNING_CLEARANCE_M = 0.33  # Gaps from 0.7 m, under either protocol.
ROUTES_PER_JOB = 5  # In a user's scene, which is slow to load. A generated world has one.
MAX_ROUTES = 20_000
FILMS = 6
PLAN_PX = 320


@dataclass(frozen=True)
class Plan:
    """A square of floor about a trial, as a small picture whose rows run up y."""

    png: bytes
    origin_m: Array
    side_m: float


@dataclass(frozen=True)
class Result:
    scene: str
    index: int
    trial: Trial
    plan: Plan


@dataclass(frozen=True)
class Evaluation:
    results: list[Result]
    skipped: int  # Routes asked for where the teacher found none.
    rules: Rules


@dataclass(frozen=True)
class _Job:
    scene: SceneId
    indices: range
    seed: int
    model: Path
    teacher: Teacher
    rules: Rules


def evaluate(
    model: PathLike | None = None,
    scenes: Sequence[PathLike] = (),
    *,
    routes: int = 50,
    seed: int = 0,
    suite: str = "standard",
    rules: Rules | None = None,
    purpose: str = "evaluation",
    workers: int | None = None,
    progress: bool = False,
) -> Evaluation:
    """Drive `routes` routes in all, shared evenly among the scenes, or each in a new world."""
    if suite not in SUITES:
        raise RetraceError(f"unknown suite {suite!r}; choose from {', '.join(SUITES)}")
    if not max(1, len(scenes)) <= routes <= MAX_ROUTES or not 0 <= seed <= MAX_SEED:
        raise RetraceError(
            f"routes must be from {max(1, len(scenes))} to {MAX_ROUTES:,}, "
            f"and seed from 0 to {MAX_SEED}"
        )
    rules, bundle = rules or Rules(), Bundle(model)
    bundle.encoder_weights()  # Fetch it once, not in every worker.
    shares: list[tuple[SceneId, range]] = []
    for offset, scene in enumerate(scenes):
        own = range(offset, routes, len(scenes))
        shares += [
            (Path(scene), own[i : i + ROUTES_PER_JOB]) for i in range(0, len(own), ROUTES_PER_JOB)
        ]
    shares.sort(
        key=lambda share: share[1].start
    )  # Every scene comes early, so a bad one fails early.
    shares = shares or [(world_seed(purpose, seed, i), range(i, i + 1)) for i in range(routes)]
    jobs = [_Job(*share, seed, bundle.folder, SUITES[suite], rules) for share in shares]

    results: list[Result] = []
    with tqdm(total=routes, desc="routes", unit="route", disable=not progress, leave=False) as bar:
        for job, batch in zip(jobs, run_jobs(_run_job, jobs, workers), strict=True):
            for result in batch:  # Films are large: keep the first of all, and the first failures.
                failed = result.trial.outcome != "success"
                wanted = not results or (
                    failed and sum(bool(r.trial.film) for r in results) < FILMS
                )
                results.append(
                    result if wanted else replace(result, trial=replace(result.trial, film=None))
                )
            bar.update(len(job.indices))
    if not results:
        raise RetraceError("no route of 5 m or more fits; give a larger scene, in metres with Y up")
    return Evaluation(
        sorted(results, key=lambda result: result.index), routes - len(results), rules
    )


def _run_job(job: _Job) -> list[Result]:
    model, rules, results = Model.shared(job.model), job.rules, []
    with closing(open_scene(job.scene)) as scene:
        try:
            floor = scene.floor_map(max(ROBOT_HEIGHT_M, rules.camera.height_m + 0.1))
            planner = Planner(floor, PLANNING_CLEARANCE_M)
        except RetraceError as error:
            raise RetraceError(f"cannot use the scene {job.scene}: {error}") from None
        body = Body(floor, rules.radius_m, rules.speed_noise, rules.yaw_rate_noise_rad_s)
        for index in job.indices:
            rng = np.random.default_rng([job.seed, index, 2])
            if (taught_poses := job.teacher.drive(planner, body, rng)) is not None:
                robot = SimulatedRobot(scene, body, taught_poses, rules, rng)
                trial = run_trial(robot, navigator_for(robot, model, rules).step, rules)
                results.append(Result(scene_name(job.scene), index, trial, _plan(floor, trial)))
    return results


def _plan(floor: FloorMap, trial: Trial) -> Plan:
    points_m = np.concatenate([trial.taught_poses, trial.driven_poses])[:, :2]
    side_m = np.ptp(points_m, axis=0).max() + 3
    origin_m = (points_m.min(0) + points_m.max(0) - side_m) / 2
    cells_m = origin_m + np.dstack(np.meshgrid(*[np.arange(PLAN_PX) * side_m / PLAN_PX] * 2))
    shades = np.where(floor.clearance_at(cells_m) > side_m / PLAN_PX / 2, 255, 165).astype(np.uint8)
    return Plan(cv2.imencode(".png", shades)[1].tobytes(), origin_m, side_m)

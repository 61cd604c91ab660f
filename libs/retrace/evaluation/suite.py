"""Many trials, over generated worlds or a user's scenes, on every core."""

import copy
import functools
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from tqdm import tqdm

from retrace.errors import RetraceError
from retrace.evaluation.robot import SimulatedRobot, any_lens
from retrace.evaluation.scenarios import PHONE, SCENARIOS, Scenario, scenario_name
from retrace.evaluation.staging import set_stage
from retrace.evaluation.trial import Rules, Trial, navigator_for, run_trial
from retrace.files import PathLike
from retrace.geometry import Array, length_m
from retrace.navigation.bundle import Bundle
from retrace.navigation.model import Model
from retrace.sim.body import Body
from retrace.sim.catalogue import SceneId, open_scene, planner_in, scene_name
from retrace.sim.floor import FloorMap
from retrace.sim.scene import Scene
from retrace.sim.seeds import world_seed
from retrace.sim.sites import EPISODES_PER_SCENE, Site, Sources
from retrace.workers import run_jobs

ROBOT_HEIGHT_M = 0.6
STAGINGS = 10  # Routes tried, for one that has room for a scenario's things.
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
    scenario: str = "standard"

    def without_film(self) -> "Result":
        return replace(self, trial=replace(self.trial, film=None))


@dataclass(frozen=True)
class Evaluation:
    results: list[Result]
    skipped: int  # Routes asked for where the teacher found none.
    rules: Rules


@dataclass(frozen=True)
class Job:
    """Routes in one scene. Each index, with the seed, gives a route, or has a site's episode."""

    scene: SceneId
    indices: tuple[int, ...]
    seed: int
    suite: str
    rules: Rules

    def __post_init__(self) -> None:
        scenario = self.scenario(0)
        if self.rules.oracle_subgoals and (
            scenario.start != "start" or scenario.carried or scenario.teacher.total_m
        ):
            raise RetraceError(
                f"the suite {self.suite} does not fit the paper's protocol; drop --oracle-subgoals"
            )
        if isinstance(self.scene, Site) and self.scene.simulator == "habitat" and scenario.things:
            raise RetraceError(
                f"the suite {self.suite} adds things, which Habitat cannot draw; "
                "use --simulator builtin"
            )
        if isinstance(self.scene, Site) and self.scene.episodes:
            if scenario.teacher.homecomings or scenario.teacher.total_m:
                raise RetraceError(f"the suite {self.suite} plans its own routes; drop --episodes")
            if len(self.scene.episodes) != len(self.indices):
                raise RetraceError("a job has episodes, but not one for each index; give as many")

    def scenario(self, index: int) -> Scenario:
        return SCENARIOS[scenario_name(self.suite, self.seed, index)]


def evaluate(
    model: PathLike | None = None,
    sources: Sources | Sequence[PathLike] = (),
    *,
    workers: int | None = None,
    progress: bool = False,
    **plan: Any,
) -> Evaluation:
    """Evaluate on this machine's cores. `plan` takes the keywords of `plan_jobs`."""
    jobs = plan_jobs(sources, **plan)
    return gather(jobs, run_locally(model, jobs, workers), progress=progress)


def plan_jobs(
    sources: Sources | Sequence[PathLike] = (),
    *,
    routes: int = 50,
    seed: int = 0,
    suite: str = "standard",
    rules: Rules | None = None,
    purpose: str = "evaluation",
    remote: bool = False,
) -> list[Job]:
    """`routes` routes in all, shared evenly among the sites, or each in a new world.

    No episode is driven twice, so there may be fewer. `remote` is that of `Sources.sites`.
    """
    if not isinstance(sources, Sources):
        sources = Sources(scene=tuple(os.fspath(path) for path in sources))
    least = 1 if sources.pointnav else max(1, len(sources.scene))
    if not least <= routes <= MAX_ROUTES:
        raise RetraceError(f"routes is {routes}; give {least} to {MAX_ROUTES:,}")
    first_world, rules = world_seed(purpose, seed, 0), rules or Rules()
    if not (sites := sources.sites(min(routes, EPISODES_PER_SCENE), remote=remote)):
        return [Job(first_world + index, (index,), seed, suite, rules) for index in range(routes)]
    jobs = [
        Job(site.with_episodes(first, len(part)), part, seed, suite, rules)
        for site, indices in _share(sites, routes)
        for first in range(0, len(indices), ROUTES_PER_JOB)
        if (part := tuple(indices[first : first + ROUTES_PER_JOB]))
    ]
    return sorted(jobs, key=lambda job: job.indices)  # They take turns, so a bad one fails early.


def _share(sites: Sequence[Site], routes: int) -> list[tuple[Site, list[int]]]:
    """Deal out the indices: one to each scene, before a second floor of any."""
    dealt, shares = Counter[str](), []
    for site in sites:
        dealt[site.path] += 1
        shares.append((dealt[site.path], site))
    hands: list[tuple[Site, list[int]]] = [(s, []) for _, s in sorted(shares, key=lambda s: s[0])]
    turns = (
        indices
        for turn in range(routes)
        for site, indices in hands
        if turn < (len(site.episodes) or routes)
    )
    for index, indices in zip(range(routes), turns, strict=False):
        indices.append(index)
    return hands


def run_locally(
    model: PathLike | None, jobs: Sequence[Job], workers: int | None = None
) -> Iterator[list[Result]]:
    Bundle(model).encoder_weights()  # Fetch it once, not in every worker.
    return run_jobs(functools.partial(run_job, model), jobs, workers)


def gather(
    jobs: Sequence[Job], batches: Iterable[list[Result]], *, progress: bool = False
) -> Evaluation:
    """Join each job's results, which come in the jobs' order."""
    routes, films = sum(len(job.indices) for job in jobs), 0
    results = []
    with tqdm(total=routes, desc="routes", unit="route", disable=not progress, leave=False) as bar:
        for job, batch in zip(jobs, batches, strict=True):
            for result in batch:
                films += result.trial.film is not None
                named = replace(result, scenario=scenario_name(job.suite, job.seed, result.index))
                results.append(named if films <= FILMS else named.without_film())
            bar.update(len(job.indices))
    if not results:
        raise RetraceError(
            "no route of 5 m or more fits, nor any episode; check --up and --scale, "
            "or give a larger scene"
        )
    results.sort(key=lambda result: result.index)
    return Evaluation(results, routes - len(results), jobs[0].rules)


def run_job(model: PathLike | None, job: Job) -> list[Result]:
    # Films are large, so only the first route and failures keep theirs.
    return [
        result if result.index == 0 or result.trial.outcome != "success" else result.without_film()
        for (result,) in side_by_side([Model.shared(model)], job)
    ]


def side_by_side(models: Sequence[Model], job: Job) -> Iterator[list[Result]]:
    """Each route's result for every model. It is taught once, and each meets the same noise."""
    for kind, indices in itertools.groupby(job.indices, lambda index: job.scenario(index).world):
        with closing(open_scene(job.scene, kind)) as scene:
            for index in indices:
                if (taught := taught_robot(scene, job, index)) is None:
                    continue
                results = []
                for model in models:
                    robot = copy.copy(taught)
                    robot.rng = copy.deepcopy(taught.rng)
                    robot.stage = replace(taught.stage, walker=copy.copy(taught.stage.walker))
                    trial = run_trial(robot, navigator_for(robot, model, job.rules).step, job.rules)
                    poses = np.vstack([trial.taught_poses, trial.driven_poses])
                    plan = plan_view(robot.body.floor, poses)
                    results.append(Result(scene_name(job.scene, kind), index, trial, plan))
                yield results


def taught_robot(scene: Scene, job: Job, index: int) -> SimulatedRobot | None:
    """A robot at the start of one of the job's routes. None if the teacher finds no route."""
    rules, rng = job.rules, np.random.default_rng([job.seed, index, 2])
    scenario = job.scenario(index)
    if scenario.any_lens:
        scenario = replace(scenario, camera=any_lens(rng))
    highest = PHONE if scenario.by_phone else scenario.camera or rules.camera
    # A few heights only, as each costs a map.
    height_m = max(ROBOT_HEIGHT_M, np.ceil(2 * highest.height_m) / 2 + 0.1)
    if (planner := planner_in(scene, job.scene, height_m, scenario.clearance_m)) is None:
        return None
    floor = planner.floor
    body = Body(floor, rules.radius_m, rules.speed_noise, rules.yaw_rate_noise_rad_s)
    episode = job.scene.episode(job.indices.index(index)) if isinstance(job.scene, Site) else None
    needs_room = scenario.things or scenario.start == "anywhere"
    for _ in range(STAGINGS):
        poses = scenario.teacher.drive(planner, body, rng, episode)
        if poses is None or (needs_room and length_m(poses) < scenario.teacher.length_m[0]):
            break
        if stage := set_stage(scenario.things, floor, poses, rng):
            return SimulatedRobot(scene, body, poses, rules, rng, scenario, stage)
    return None


def plan_view(floor: FloorMap, poses: Array) -> Plan:
    side_m = np.ptp(poses[:, :2], axis=0).max() + 3
    origin_m = (poses[:, :2].min(0) + poses[:, :2].max(0) - side_m) / 2
    cells_m = origin_m + np.dstack(np.meshgrid(*[np.arange(PLAN_PX) * side_m / PLAN_PX] * 2))
    shades = np.where(floor.clearance_at(cells_m) > side_m / PLAN_PX, 255, 165).astype(np.uint8)
    return Plan(cv2.imencode(".png", shades)[1].tobytes(), origin_m, side_m)

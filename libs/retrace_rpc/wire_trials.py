"""Evaluation jobs and results as messages. Apart from `wire`, as a robot has no simulator."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from retrace.errors import NotFoundError, RetraceError
from retrace.evaluation.suite import ROUTES_PER_JOB, Job, Plan, Result
from retrace.evaluation.trial import PAPER_RULES, Film, Rules, Trial
from retrace.files import checked_name
from retrace.routes.route import Route
from retrace.sim.pointnav import Episode
from retrace.sim.sites import Site
from retrace_rpc import wire
from retrace_rpc.v1 import evaluation_pb2 as pb

MAX_FOLDERS = 8


def pack_site(site: Site, scenes: Path | None = None) -> pb.Site:
    """The site's path is a name in the workers' folder, or else lies in `scenes`, our copy."""
    path = Path(site.path)
    return pb.Site(
        name=str(path.relative_to(scenes) if scenes and path.is_relative_to(scenes) else path),
        episodes=[pb.SiteEpisode(**episode._asdict()) for episode in site.episodes],
        **site.model_dump(exclude={"path", "episodes"}),
    )


def check_site(site: pb.Site) -> Site:
    """The site, with its name not yet looked up."""
    named: dict[str, Any] = {"simulator": site.simulator or "builtin", "up": site.up or "auto"}
    return Site(
        path=_checked_path(site.name),
        scale=site.scale if site.HasField("scale") else 1,
        floor=site.floor,
        floor_m=site.floor_m if site.HasField("floor_m") else None,
        episodes=tuple(
            Episode(*(getattr(each, name) for name in Episode._fields)) for each in site.episodes
        ),
        **named,
    )


def unpack_site(site: pb.Site, scenes: Path | None) -> Site:
    return _located(check_site(site), scenes)


def in_scene_folder(name: str, scenes: Path | None) -> Path:
    """The file or folder that a client's name stands for."""
    name = _checked_path(name)
    if scenes is None or not (scenes / name).exists():
        raise NotFoundError(f"the workers have no scene {name}; put it in their RETRACE_SCENES")
    return scenes / name


def _checked_path(name: str) -> str:
    for part in name.split("/", MAX_FOLDERS):
        checked_name(part, "scene in RETRACE_SCENES")
    return name


def _located(site: Site, scenes: Path | None) -> Site:
    return site.but(path=str(in_scene_folder(site.path, scenes)))


def pack_job(job: Job, scenes: Path | None = None) -> pb.Trials:
    trials = pb.Trials(
        indices=job.indices,
        seed=job.seed,
        suite=job.suite,
        oracle_subgoals=job.rules.oracle_subgoals,
    )
    if isinstance(job.scene, int):
        trials.world = job.scene
    else:
        trials.site.CopyFrom(pack_site(job.scene, scenes))
    return trials


def check_job(trials: pb.Trials) -> Job:
    """The job, with a scene's name not yet looked up."""
    if not 1 <= len(trials.indices) <= ROUTES_PER_JOB:
        raise RetraceError(f"trials have {len(trials.indices)} indices; give 1 to {ROUTES_PER_JOB}")
    scene: int | Site = trials.world
    if trials.HasField("site"):
        scene = check_site(trials.site)
    elif trials.HasField("scene_name"):
        scene = check_site(pb.Site(name=trials.scene_name))
    rules = PAPER_RULES if trials.oracle_subgoals else Rules()
    return Job(scene, tuple(trials.indices), trials.seed, trials.suite or "standard", rules)


def unpack_job(trials: pb.Trials, scenes: Path | None) -> Job:
    job = check_job(trials)
    return job if isinstance(job.scene, int) else replace(job, scene=_located(job.scene, scenes))


def pack_plan(plan: Plan) -> pb.Plan:
    return pb.Plan(png=plan.png, x_m=plan.origin_m[0], y_m=plan.origin_m[1], side_m=plan.side_m)


def unpack_plan(plan: pb.Plan) -> Plan:
    return Plan(plan.png, np.array([plan.x_m, plan.y_m]), plan.side_m)


def pack_results(results: list[Result]) -> pb.TrialResults:
    packed = pb.TrialResults()
    for result in results:
        trial = result.trial
        message = packed.results.add(
            scene=result.scene,
            index=result.index,
            outcome=f"OUTCOME_{trial.outcome.upper()}",
            taught=wire.pack_poses(trial.taught_poses),
            driven=wire.pack_poses(trial.driven_poses),
            plan=pack_plan(result.plan),
        )
        # One film a job, so that a job full of failures still fits in a message.
        if trial.film and not any(other.HasField("film") for other in packed.results):
            decisions = map(wire.pack_step, trial.film.steps)
            route = trial.film.route.to_bytes()
            message.film.CopyFrom(pb.Film(route=route, jpegs=trial.film.jpegs, decisions=decisions))
    return packed


def unpack_results(packed: pb.TrialResults) -> list[Result]:
    results = []
    for message in packed.results:
        film = None
        if message.HasField("film"):
            steps = [wire.unpack_step(decision) for decision in message.film.decisions]
            film = Film(Route.load(message.film.route), list(message.film.jpegs), steps)
        outcome: Any = pb.Outcome.Name(message.outcome).removeprefix("OUTCOME_").lower()
        trial = Trial(
            outcome, wire.unpack_poses(message.taught), wire.unpack_poses(message.driven), film
        )
        results.append(Result(message.scene, message.index, trial, unpack_plan(message.plan)))
    return results

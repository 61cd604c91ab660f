"""Evaluation jobs and results as messages. Apart from `wire`, as a robot has no simulator."""

from pathlib import Path
from typing import Any

import numpy as np

from retrace.errors import NotFoundError, RetraceError
from retrace.evaluation.suite import ROUTES_PER_JOB, Job, Plan, Result
from retrace.evaluation.trial import PAPER_RULES, Film, Rules, Trial
from retrace.files import checked_name
from retrace.routes.route import Route
from retrace_rpc import wire
from retrace_rpc.v1 import evaluation_pb2 as pb


def pack_job(job: Job) -> pb.Trials:
    trials = pb.Trials(
        indices=job.indices,
        seed=job.seed,
        suite=job.suite,
        oracle_subgoals=job.rules.oracle_subgoals,
    )
    if isinstance(job.scene, int):
        trials.world = job.scene
    else:
        trials.scene_name = str(job.scene)
    return trials


def check_job(trials: pb.Trials) -> Job:
    """The job, with a scene's name not yet looked up."""
    if not 1 <= len(trials.indices) <= ROUTES_PER_JOB:
        raise RetraceError(f"trials have {len(trials.indices)} indices; give 1 to {ROUTES_PER_JOB}")
    named = trials.HasField("scene_name")
    scene = (
        Path(checked_name(trials.scene_name, "scene in RETRACE_SCENES")) if named else trials.world
    )
    rules = PAPER_RULES if trials.oracle_subgoals else Rules()
    return Job(scene, tuple(trials.indices), trials.seed, trials.suite or "standard", rules)


def unpack_job(trials: pb.Trials, scenes: Path | None) -> Job:
    job = check_job(trials)
    if isinstance(job.scene, int):
        return job
    if scenes is None or not (scenes / job.scene).is_file():
        raise NotFoundError(
            f"the workers have no scene {job.scene}; put it in their RETRACE_SCENES"
        )
    return Job(scenes / job.scene, job.indices, job.seed, job.suite, job.rules)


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

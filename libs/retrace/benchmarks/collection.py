"""Collecting samples as a DAgger round does, in one process a core. It needs no torch."""

import functools
from collections.abc import Callable
from pathlib import Path

from retrace.benchmarks.measure import Job, Reading, timed
from retrace.navigation.bundle import SHIPPED
from retrace.navigation.model import Model
from retrace.sim.seeds import world_seed
from retrace.training.collect import Task, collect
from retrace.training.recipes import RECIPES
from retrace.training.shards import TokenCache, count_samples
from retrace.workers import core_count, run_jobs

STUDENT_SHARE = 0.5


def samples_per_s(job: Job, recipe: str, student: Path | None, episodes: int) -> Reading:
    return on_every_core(functools.partial(_worker, job, recipe, student or SHIPPED, episodes))


def on_every_core(worker: Callable[[int], Reading]) -> Reading:
    """The sum of the rates of workers that run at once. Starting them is not timed."""
    readings = list(run_jobs(worker, range(core_count())))
    note = f"{len(readings)} workers on {readings[0].note}"
    return Reading(sum(reading.value for reading in readings), note)


def first_shard(
    job: Job, recipe: str, student: Path, episodes: int, share: float, worker: int = 0
) -> tuple[Task, float]:
    """The first task of this worker's whose world has a route, done, and its seconds."""
    settings, index = RECIPES[recipe], worker
    cache = TokenCache(job.folder / "tokens", int(settings.cache_gb * 1e9))
    while True:
        world, shard = world_seed("training", job.seed, index), job.folder / f"{index}.shard"
        task = Task(world, episodes, student, share, settings.shove, shard, cache)
        seconds = timed(collect, task)[1]
        if count_samples(shard):
            return task, seconds
        index += core_count()


def shard(job: Job, recipe: str, student: Path | None, episodes: int) -> Task:
    """For training to draw from."""
    return first_shard(job, recipe, student or SHIPPED, episodes, 0)[0]


def _worker(job: Job, recipe: str, student: Path, episodes: int, worker: int) -> Reading:
    provider = Model.shared(student).provider  # A worker loads it once for many tasks.
    task, seconds = first_shard(job, recipe, student, episodes, STUDENT_SHARE, worker)
    return Reading(count_samples(task.shard) / seconds, provider)

"""A study's evaluations. Each is kept, so a resumed study and its neighbours do not repeat it."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from retrace.evaluation.metrics import summarise
from retrace.evaluation.suite import Job, Result, gather, plan_jobs, side_by_side
from retrace.evaluation.trial import Outcome
from retrace.files import Header, digest, write_text
from retrace.navigation.bundle import Bundle
from retrace.navigation.model import Model
from retrace.sim.sites import Sources
from retrace.workers import run_jobs


class Cell(Header):
    """One model on one suite, under one protocol, in one kind of place."""

    summary: dict[str, Any]
    outcomes: dict[int, Outcome]  # By route. Empty where no route of this suite fits.


def driven(
    models: Sequence[Path],
    sources: Sources,
    plan: dict[str, Any],
    out: Path,
    workers: int,
    progress: bool,
) -> list[Cell]:
    """A cell for each model. `plan` has the keywords of `plan_jobs`."""
    paths = {m: out / "cells" / f"{digest((Bundle(m).id, sources, plan))}.json" for m in models}
    if missing := tuple(model for model in models if not paths[model].exists()):
        jobs = plan_jobs(sources, **plan)
        done = run_jobs(functools.partial(_drive, missing), jobs, workers)
        batches = list(tqdm(done, "driving", len(jobs), leave=False, disable=not progress))
        _loaded.cache_clear()
        for number, model in enumerate(missing):
            cell = Cell(summary={}, outcomes={})
            if any(batches):
                evaluation = gather(jobs, ([each[number] for each in batch] for batch in batches))
                outcomes = {result.index: result.trial.outcome for result in evaluation.results}
                cell = Cell(summary=summarise(evaluation), outcomes=outcomes)
            write_text(paths[model], cell.model_dump_json())
    return [Cell.parse(path.read_bytes(), path) for path in paths.values()]


def _drive(models: tuple[Path, ...], job: Job) -> list[list[Result]]:
    return [[each.without_film() for each in route] for route in side_by_side(_loaded(models), job)]


@functools.cache
def _loaded(models: tuple[Path, ...]) -> list[Model]:
    return [Model(model) for model in models]

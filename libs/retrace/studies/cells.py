"""A study's evaluations. Each is kept, so a resumed study and its neighbours do not repeat it."""

import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pydantic import model_validator
from tqdm import tqdm

from retrace.evaluation.metrics import summarise
from retrace.evaluation.suite import Job, Result, gather, plan_jobs, side_by_side
from retrace.evaluation.trial import Outcome
from retrace.files import Header, digest, stamps, write_text
from retrace.navigation.bundle import Bundle
from retrace.navigation.model import Model
from retrace.sim.sites import Site, Sources
from retrace.training.log import Summary
from retrace.workers import run_jobs


class Cell(Header):
    """One model on one suite, under one protocol, in one kind of place."""

    summary: Summary
    outcomes: dict[int, Outcome]  # By route. Empty where no route of this suite fits.

    @model_validator(mode="after")
    def _counts_agree(self) -> "Cell":
        if len(self.outcomes) != self.summary.get("routes", 0):
            raise ValueError("its outcomes are not those of its summary")
        return self


def driven(
    models: Sequence[Path],
    sources: Sources,
    plan: dict[str, Any],
    out: Path,
    workers: int,
    progress: bool,
) -> list[Cell]:
    """A cell for each model. `plan` has the keywords of `plan_jobs`."""
    jobs = plan_jobs(sources, **plan)
    # A scene or its episodes may have been edited under the same name.
    sites = [job.scene for job in jobs if isinstance(job.scene, Site)]
    files = sorted(file for path in {site.path for site in sites} for file in _files(Path(path)))
    asked = sources, plan, *sites, *stamps(files)
    paths = {m: out / "cells" / f"{digest((Bundle(m).id, *asked))}.json" for m in models}
    if missing := tuple(model for model in models if not paths[model].exists()):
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
    return [Cell.read(path) for path in paths.values()]


def _files(scene: Path) -> list[Path]:
    """A .gltf keeps its meshes and pictures beside it."""
    parts = json.loads(scene.read_bytes()) if scene.suffix.lower() == ".gltf" else {}
    uris = (part.get("uri", "") for key in ("buffers", "images") for part in parts.get(key, ()))
    return [scene, *filter(os.path.isfile, (scene.parent / unquote(uri) for uri in uris))]


def _drive(models: tuple[Path, ...], job: Job) -> list[list[Result]]:
    return [[each.without_film() for each in route] for route in side_by_side(_loaded(models), job)]


@functools.cache
def _loaded(models: tuple[Path, ...]) -> list[Model]:
    return [Model(model) for model in models]

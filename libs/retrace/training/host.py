"""Where a run's simulation is done: the seam between the one DAgger loop and a queue."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from retrace.evaluation.suite import Job, Result, run_locally
from retrace.training.collect import Task, collect
from retrace.training.log import Progress, ProgressBars, Round
from retrace.training.recipes import Recipe
from retrace.workers import run_jobs


class Host(Protocol):
    def located(self, recipe: Recipe) -> Recipe:
        """With its scenes, episodes, drives and first model as paths on this machine."""

    def collect(self, tasks: Sequence[Task]) -> Iterator[Path]:
        """Do the tasks in any order, yielding each shard once it is at its path."""

    def evaluate(self, model: Path, jobs: Sequence[Job]) -> Iterator[list[Result]]:
        """Yield each job's results, in order."""

    def report(self, progress: Progress) -> None: ...

    def finish_round(self, model: Path, done: Round) -> None:
        """Called at least once for each round, before the round is logged as finished."""


class LocalHost:
    """This machine's cores."""

    def __init__(self, workers: int | None = None, *, progress: bool = False) -> None:
        self._workers, self._bars = workers, ProgressBars() if progress else None

    def located(self, recipe: Recipe) -> Recipe:
        return recipe

    def collect(self, tasks: Sequence[Task]) -> Iterator[Path]:
        return run_jobs(collect, tasks, self._workers)

    def evaluate(self, model: Path, jobs: Sequence[Job]) -> Iterator[list[Result]]:
        return run_locally(model, jobs, self._workers)

    def report(self, progress: Progress) -> None:
        if self._bars:
            self._bars.show(progress)

    def finish_round(self, model: Path, done: Round) -> None:
        self.close()
        if self._bars and done.validation:
            print(
                "success {success:.2f} on {routes} routes".format(**done.validation),
                file=sys.stderr,
            )

    def close(self) -> None:
        """End the bar that is showing, so that what is printed next has a line of its own."""
        if self._bars:
            self._bars.close()

"""A run's folder. Each piece of work leaves one file, and is not done again while that is there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from pydantic import model_validator

from retrace.files import Header, write_text
from retrace.mapping.progress import Progress, Report
from retrace.resuming import held, refuse_changed
from retrace.workers import run_jobs

SETTINGS_FILE, RESULTS_FILE, REPORT_FILE = "adapt.json", "results.json", "report.html"
CORRECTOR_FILE, MAP_FILE = "corrector.safetensors", "map.yaml"


class _Settings(Header):
    settings: dict[str, Any]


class Results(Header):
    methods: dict[str, dict[str, Any]]
    default: str | None  # The method whose corrector is in CORRECTOR_FILE.
    details: dict[str, Any]

    @model_validator(mode="after")
    def _default_is_a_method(self) -> "Results":
        if self.default not in (None, *self.methods):
            raise ValueError("default is none of methods")
        return self


class Job(Protocol):
    @property
    def output(self) -> Path: ...


J = TypeVar("J", bound=Job)


@dataclass(frozen=True)
class Crew:
    """Who does the jobs, and whom they tell."""

    workers: int
    report: Report

    def do(self, stage: str, work: Callable[[J], None], jobs: Sequence[J]) -> None:
        if waiting := [job for job in jobs if not job.output.exists()]:
            done = len(jobs) - len(waiting)
            self.report(Progress(stage=stage, done=done, total=len(jobs)))
            for count, _ in enumerate(run_jobs(work, waiting, self.workers), done + 1):
                self.report(Progress(stage=stage, done=count, total=len(jobs)))


@contextmanager
def claimed(path: Path, settings: dict[str, Any]) -> Iterator[None]:
    """Hold a folder against a second run. It must be new, empty, or begun with these settings."""
    with held(path, file := path / SETTINGS_FILE):
        if not file.exists():
            write_text(file, _Settings(settings=settings).model_dump_json(indent=2))
        refuse_changed(path, _Settings.read(file).settings, settings)
        yield

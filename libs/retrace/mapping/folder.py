"""A run's folder. Each piece of work leaves one file, and is not done again while that is there."""

import fcntl
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from retrace.errors import RetraceError
from retrace.files import Header, make_folder, write_text
from retrace.mapping.progress import Progress, Report
from retrace.workers import run_jobs

SETTINGS_FILE, RESULTS_FILE, REPORT_FILE = "adapt.json", "results.json", "report.html"
CORRECTOR_FILE, MAP_FILE = "corrector.safetensors", "map.yaml"


class _Settings(Header):
    settings: dict[str, Any]


class Results(Header):
    methods: dict[str, dict[str, Any]]
    default: str | None  # The method whose corrector is in CORRECTOR_FILE.
    details: dict[str, Any]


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
    make_folder(path)
    lock, file = os.open(path, os.O_RDONLY), path / SETTINGS_FILE
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RetraceError(f"another run is using {path}; wait for it, or stop it") from None
        if not file.exists():
            if any(entry.suffix != ".partial" for entry in path.iterdir()):
                raise RetraceError(f"{path} holds other files; name a new or empty folder")
            write_text(file, _Settings(settings=settings).model_dump_json(indent=2))
        begun = _Settings.parse(file.read_bytes(), file).settings
        if begun.keys() != settings.keys():
            raise RetraceError(f"{path} holds another kind of run; name a new or empty folder")
        for name, value in settings.items():
            if begun[name] != value:
                raise RetraceError(
                    f"{path} was begun with {name} = {begun[name]}, not {value}; resume it "
                    "with its own settings, or name a new folder"
                )
        for scratch in list(path.rglob(".*.partial")):  # Left by a kill.
            scratch.unlink()
        yield
    finally:
        os.close(lock)

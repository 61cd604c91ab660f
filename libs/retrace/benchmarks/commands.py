"""Whole processes, from launch to exit. The process that launches them counts for no memory."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from retrace.benchmarks.measure import Job, Reading, median_s
from retrace.errors import RetraceError

FIRST_COMMAND = """
import sys, numpy, PIL.Image, retrace
navigator = retrace.Navigator(retrace.Route.load(sys.argv[1]), model=sys.argv[3])
navigator.step(numpy.asarray(PIL.Image.open(sys.argv[2])), 0.0)
"""
AUTHORS_FIRST_COMMAND = "from retrace.benchmarks.authors import AuthorsTick; AuthorsTick().eval()()"


def python_s(job: Job, *arguments: Any) -> Reading:
    def launch() -> None:
        with tempfile.TemporaryDirectory(dir=job.folder) as fresh:  # Or a run would resume.
            command = [sys.executable, *map(str, arguments)]
            done = subprocess.run(command, cwd=fresh, capture_output=True, text=True)
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
            raise RetraceError(f"a timed command failed: {cause}")

    return Reading(median_s(launch), launched=True)


def retrace_s(job: Job, *arguments: Any) -> Reading:
    return python_s(job, "-m", "retrace_cli", *arguments)


def startup_s(job: Job, route: Path, live: Path) -> Reading:
    return python_s(job, "-c", FIRST_COMMAND, route, min(live.iterdir()), job.model)


def startup_command_s(job: Job, route: Path, live: Path) -> Reading:
    return retrace_s(job, "replay", route, min(live.iterdir()), "--model", job.model)


def authors_startup_s(job: Job) -> Reading:
    _require("torch")
    return python_s(job, "-c", AUTHORS_FIRST_COMMAND)


def plain_teach_s(job: Job, source: Path) -> Reading:
    return python_s(job, Path(__file__).with_name("plain.py"), source, "a.zip")


def replay_per_s(job: Job, route: Path, recording: Path) -> Reading:
    reading = retrace_s(job, "replay", route, recording, "--model", job.model)
    return reading._replace(value=len(os.listdir(recording)) / reading.value)


def evaluation_s(job: Job, seed: int, routes: int) -> Reading:
    return retrace_s(job, "eval", "--seed", seed, "--routes", routes, "--model", job.model)


def adaptation_s(job: Job, trips: int, iterations: int) -> Reading:
    _require("torch", "matplotlib", "moderngl", "scipy")
    settings = {"seed": job.seed, "trips": trips, "iterations": iterations, "warm-up": trips}
    settings |= {"runs": 1, "explorations": 0}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    return retrace_s(job, "adapt", "quick", "--out=run", "--methods=consistency", *flags)


def _require(*modules: str) -> None:
    """Fail as an import would, without the memory that one takes."""
    for name in modules:
        if importlib.util.find_spec(name) is None:
            raise ModuleNotFoundError(name=name)

"""A run's folder: its log, its checkpoint, and where shards and models go."""

import fcntl
import os
import pickle
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from retrace.errors import RetraceError, describe
from retrace.files import Header, Record, atomic_path, make_folder, write_text
from retrace.training.recipes import MACHINE_SETTINGS, Recipe


class Round(Record):
    student_share: float
    samples: int  # Labelled frames so far, in all rounds.
    loss: float
    validation: dict[str, Any]  # As `retrace eval` gives it; empty with no validation routes.


class RunLog(Header):
    recipe: Recipe
    rounds: tuple[Round, ...] = ()  # Those that are finished.
    step: int = 0  # In the round under way.
    loss: float = 0.0
    seconds: float = 0.0


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tokens, self.final_model = path / "tokens", path / "model"
        self._log, self._checkpoint = path / "run.json", path / "checkpoint.pt"

    def shard(self, round_index: int, index: int) -> Path:
        return self.path / "shards" / f"{round_index:02d}-{index:05d}.shard"

    def model(self, finished_rounds: int) -> Path:
        return self.path / "rounds" / f"{finished_rounds:02d}"

    @contextmanager
    def claimed(self, recipe: Recipe) -> Iterator[None]:
        """Hold the folder against a second trainer. It must be new, empty, or this recipe's run."""
        make_folder(self.path)
        lock = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RetraceError(
                    f"another run is using {self.path}; wait for it, or stop it"
                ) from None
            self._check(recipe)
            for scratch in list(self.path.rglob(".*.partial")):  # Left by a kill.
                shutil.rmtree(scratch) if scratch.is_dir() else scratch.unlink()
            yield
        finally:
            os.close(lock)

    def save(self, log: RunLog, learner_state: dict[str, Any]) -> None:
        """The checkpoint holds the log too, so that the two can never disagree."""
        with atomic_path(self._checkpoint) as scratch, scratch.open("wb") as file:
            torch.save({"log": log.model_dump_json(), "learner": learner_state}, file)
        write_text(self._log, log.model_dump_json(indent=2))

    def load(self) -> tuple[RunLog, dict[str, Any]] | None:
        if not self._checkpoint.exists():
            return None
        try:
            saved = torch.load(self._checkpoint, map_location="cpu", weights_only=True)
            return RunLog.parse(saved["log"], self._checkpoint), saved["learner"]
        except (OSError, RuntimeError, EOFError, KeyError, pickle.UnpicklingError) as error:
            raise RetraceError(
                f"{self._checkpoint} is damaged ({describe(error)}); train into a new folder"
            ) from None

    def draw_curve(self, log: RunLog) -> None:
        figure = Figure(figsize=(6, 3.5), layout="constrained")
        axes = figure.subplots()
        rounds = range(len(log.rounds))
        lows, highs = zip(*(r.validation["intervals"]["success"] for r in log.rounds), strict=True)
        axes.fill_between(rounds, lows, highs, alpha=0.15, label="95% interval")
        axes.plot(rounds, [r.validation["success"] for r in log.rounds], "o-", label="success")
        axes.plot(
            rounds, [r.student_share for r in log.rounds], "s:", label="student's share of steps"
        )
        axes.set(xlabel="DAgger round", xticks=rounds, ylim=(-0.03, 1.03))
        axes.set_title(f"Camera only, on {log.recipe.validation_routes} validation routes")
        axes.legend()
        with atomic_path(self.path / "success.png") as scratch:
            figure.savefig(scratch, format="png", dpi=130)

    def _check(self, recipe: Recipe) -> None:
        if not self._log.is_file():
            if any(entry.suffix != ".partial" for entry in self.path.iterdir()):
                raise RetraceError(f"{self.path} holds other files; name a new or empty folder")
            write_text(self._log, RunLog(recipe=recipe).model_dump_json(indent=2))
        begun = RunLog.parse(self._log.read_bytes(), self._log).recipe
        for name, value in begun.model_dump(exclude=MACHINE_SETTINGS).items():
            if getattr(recipe, name) != value:
                raise RetraceError(
                    f"{self.path} holds a run with {name} = {value}, not {getattr(recipe, name)}; "
                    "resume it with its own settings, or name a new folder"
                )

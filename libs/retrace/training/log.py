"""What a run has done and is doing. It needs no torch, so a service or a client can read it."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, PositiveInt

from retrace.bars import Bars
from retrace.files import Header, Record, Share, atomic_path
from retrace.training.recipes import Recipe

LOG_FILE, REMOTE_NAME_FILE = "run.json", "remote-run"  # In a run's folder.
UNITS = {"reading": "shard", "collecting": "world", "training": "step", "validating": "route"}


class _Figures(BaseModel, strict=True):
    """Those that tables and curves show."""

    routes: PositiveInt
    success: Share
    false_arrival: Share
    spl: Share
    intervals: dict[str, Annotated[list[float], Field(min_length=2, max_length=2)]]


def _checked(summary: dict[str, Any]) -> dict[str, Any]:
    if summary and "success" not in _Figures(**summary).intervals:
        raise ValueError("success has no interval")
    return summary


# As `retrace eval` gives it; empty where no route was driven.
Summary = Annotated[dict[str, Any], AfterValidator(_checked)]


class Round(Record):
    student_share: Share
    samples: NonNegativeInt  # Labelled frames so far, in all rounds.
    loss: float
    validation: Summary


class RunLog(Header):
    recipe: Recipe
    rounds: tuple[Round, ...] = ()  # Those that are finished.
    step: NonNegativeInt = 0  # In the round under way.
    loss: float = 0.0
    seconds: float = Field(default=0.0, ge=0)

    def draw_curve(self, path: Path) -> None:
        """Success by round."""
        from matplotlib.figure import Figure  # Slow to import, and most readers never draw.

        figure = Figure(figsize=(6, 3.5), layout="constrained")
        axes = figure.subplots()
        rounds, scores = range(1, len(self.rounds) + 1), [done.validation for done in self.rounds]
        lows, highs = zip(*(score["intervals"]["success"] for score in scores), strict=True)
        axes.fill_between(rounds, lows, highs, alpha=0.15, label="95% interval")
        axes.plot(rounds, [score["success"] for score in scores], "o-", label="success")
        axes.plot(
            rounds, [done.student_share for done in self.rounds], "s:", label="student's share"
        )
        axes.set(xlabel="DAgger round", xticks=rounds, ylim=(-0.03, 1.03))
        axes.set_title(f"Camera only, on {self.recipe.validation_routes} validation routes")
        axes.legend()
        with atomic_path(path) as scratch:
            figure.savefig(scratch, format="png", dpi=130)


class Progress(Record):
    round: int  # From 1.
    rounds: int
    stage: str  # A key of UNITS.
    done: int
    total: int
    loss: float | None = None


class ProgressBars(Bars):
    def show(self, progress: Progress) -> None:
        title = f"round {progress.round}/{progress.rounds}, {progress.stage}"
        self.draw(title, progress.done, progress.total, progress.loss, UNITS[progress.stage])

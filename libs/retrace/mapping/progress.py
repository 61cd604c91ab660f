"""How far a run has come, and how its fitting went. Reading these needs no torch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tqdm import tqdm

from retrace.files import Header, Record


class Progress(Record):
    stage: str
    done: int
    total: int
    loss: float | None = None


Report = Callable[[Progress], None]


class Trace(Header):
    """Each iteration's loss, and the mean, mean square and maximum of its absolute gradients."""

    losses: tuple[float, ...] = ()
    gradients: tuple[tuple[float, float, float], ...] = ()

    def pooled_gradients(self) -> dict[str, float]:
        mean, square, _ = np.mean(self.gradients, axis=0).tolist()
        largest = max(row[2] for row in self.gradients)
        return {"mean": mean, "max": largest, "variance": square - mean**2}


class Outcome(Header):
    """What can be told of a correction with no truth."""

    trace: Trace = Trace()
    disagreement: tuple[float, float]  # The masked MSE of the trips, before and after.
    overlap_m2: tuple[float, float]
    path_ratio: float  # The corrected length of the trips over the odometry's.
    kept: bool


class Bars:
    """A `Report` that draws a bar for each stage, on standard error."""

    def __init__(self) -> None:
        self._bar: tqdm[Any] | None = None
        self._stage = ""

    def __call__(self, progress: Progress) -> None:
        if self._bar is None or progress.stage != self._stage:
            self.close()
            self._stage = progress.stage
            self._bar = tqdm(
                None, self._stage, progress.total, initial=progress.done, mininterval=1
            )
        if progress.loss is not None:
            self._bar.set_postfix(loss=f"{progress.loss:.4f}", refresh=False)
        self._bar.update(progress.done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

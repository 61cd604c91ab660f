"""How far a run has come, and how its fitting went. Reading these needs no torch."""

from collections.abc import Callable

import numpy as np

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

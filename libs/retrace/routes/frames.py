"""What every kind of recording comes down to: pictures with times."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from retrace.geometry import Array
from retrace.routes.calibration import Calibration

FRAME_PERIOD_S = 0.25  # Pictures carry no times, so they play at 4 Hz.
MAX_MENDED_STEP_S = 1.0


class Frame(NamedTuple):
    rgb: Array  # Upright and undistorted.
    time_s: float


class Recording(NamedTuple):
    frames: Iterator[Frame]  # One pass, at strictly rising times.
    hfov_deg: float | None = None  # Where the source states its lens.


class Shot(NamedTuple):
    """A frame whose pixels are converted only on request: teaching passes over most of a video."""

    picture: Callable[[], Array]
    time_s: float  # NaN if the source has none.


class Reel(NamedTuple):
    """A source, opened."""

    shots: Iterator[Shot]
    total: int | None = None
    hfov_deg: float | None = None
    lens: Calibration | None = None  # That its pictures were redrawn from.


def mend_times(shots: Iterable[Shot]) -> Iterator[Shot]:
    """Keep each stamp that rises. Any other frame follows the last at the pace last seen."""
    time_s, stamp_s, step_s = -math.inf, math.nan, FRAME_PERIOD_S
    for shot in shots:
        if 0 < shot.time_s - stamp_s <= MAX_MENDED_STEP_S:
            step_s = max(shot.time_s - stamp_s, 1e-3)
        stamp_s = shot.time_s
        if time_s < stamp_s < math.inf:
            time_s = stamp_s
        else:
            time_s = 0.0 if time_s == -math.inf else time_s + step_s
        yield Shot(shot.picture, time_s)

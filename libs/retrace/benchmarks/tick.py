"""A navigator at work: loading a route, ticking on it, and replaying a recording."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np

from retrace.benchmarks.measure import Job, Reading, median_s, timed
from retrace.geometry import Array
from retrace.navigation.navigator import Navigator, State, Step
from retrace.robot.replay import replay
from retrace.routes import pictures
from retrace.routes.recordings import FRAME_PERIOD_S
from retrace.routes.route import Route

PASSES = 6
UNSURE = State.SEARCHING, State.LOST


class Ticker:
    """Shows one navigator folder after folder, on one clock."""

    def __init__(self, navigate: Callable[[Array, float], Step]) -> None:
        self._navigate = navigate
        self._clock_s: Iterator[float] = itertools.count(0.0, FRAME_PERIOD_S)

    def median_ms(self, folder: Path, passes: int, wanted: Collection[State]) -> Reading:
        """Of the ticks in a wanted state, or of all if there were none. The note says which."""
        frames = map(pictures.decode, passes * sorted(folder.iterdir()))  # Between ticks.
        ticks = [timed(self._navigate, rgb, next(self._clock_s)) for rgb in frames]
        ticks = [tick for tick in ticks if tick[0].state in wanted] or ticks
        median_ms, slow_ms = np.percentile([1000 * seconds for _, seconds in ticks], (50, 95))
        states = _states([step for step, _ in ticks])
        return Reading(float(median_ms), f"95% within {slow_ms:.1f} ms, of {states}")


def journey(job: Job, path: Path, live: Path, elsewhere: Path) -> dict[str, Reading]:
    """All from one navigator, as a long route takes most of a minute to load."""
    navigator, load_s = timed(lambda: Navigator(Route.load(path), model=job.model))
    ticker = Ticker(navigator.step)
    return {
        "load": Reading(load_s),
        "tick": ticker.median_ms(live, PASSES, [State.FOLLOWING]),
        "lost": ticker.median_ms(elsewhere, 2, UNSURE),
    }


def faint_tick(_job: Job, model: Path, path: Path, live: Path) -> Reading:
    navigator = Navigator(Route.load(path), model=model)
    return Ticker(navigator.step).median_ms(live, 1, [State.FOLLOWING])


def growth(_job: Job, long: Reading, short: Reading) -> Reading:
    return Reading(long.value / short.value, "the target is at most 1.5", long.peak_mb)


def replay_per_s(job: Job, path: Path, recording: Path) -> Reading:
    steps: list[Step] = []

    def work() -> None:
        steps[:] = replay(Route.load(path), recording, model=job.model)

    seconds = median_s(work)
    return Reading(len(steps) / seconds, _states(steps))


def _states(steps: list[Step]) -> str:
    counts = Counter(step.state for step in steps)
    return ", ".join(f"{count} {state}" for state, count in counts.most_common())

"""Where on the route the robot is: a Bayes filter over arc.

Appearance says roughly where, and the matcher, on the keyframes there, says exactly where. Until
it is trusted the filter covers the whole route; after that only a band, so a tick costs the same
on any length of route.
"""

import math
import numbers
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from retrace.errors import RetraceError
from retrace.geometry import Array
from retrace.navigation.appearance import Appearance
from retrace.navigation.model import Sight, window
from retrace.navigation.survey import Survey, blank_level
from retrace.navigation.trust import JUMP_M, KEEP_BAR, Trust, weigh_evidence

BIN_M = 0.04
MARGIN_M = 1.0  # The filter runs on past both ends, as the robot can.
BAND_M, BAND_KEYFRAMES = 1.0, 5  # Each way, whichever is longer.
SCORED_IN_BAND, SCORED_ON_ROUTE = 16, 1000
APPEARANCE_POWER = 5.0
SCALE_MEMORY_M = 2.0


@dataclass(frozen=True)
class Fix:
    taught_frame: int | None  # The best guess, if there is one.
    confidence: float
    remaining_m: float = 0.0  # How far there is still to drive.
    sight: Sight | None = None  # Given only when the robot may drive on it.
    blind: bool = False  # The picture is black or white, where it should show something.


@runtime_checkable
class Localising(Protocol):
    """What a Navigator needs of a localiser, which may be in another process."""

    length_m: float  # Arc from the expected start to the goal.

    def update(self, rgb: Array, moved_m: float, dt_s: float) -> Fix:
        """Take the next picture. `moved_m` is the arc that the last command should have covered."""


class Localiser:
    def __init__(
        self, survey: Survey, start_frame: int | None = None, goal_frame: int | None = None
    ) -> None:
        start = _checked_frame("start_frame", start_frame, 0, 0, survey.frames)
        goal = _checked_frame("goal_frame", goal_frame, survey.frames - 1, start, survey.frames)
        start_m, self._goal_m = survey.arc_of_frame(start), survey.arc_of_frame(goal)
        self.length_m = self._goal_m - start_m
        self._survey, self._model = survey, survey.model
        self._appearance = Appearance(survey.tokens, survey.model.manifest.token_grid)
        self._bins_m = np.arange(-MARGIN_M, survey.arcs_m[-1] + MARGIN_M, BIN_M)
        self._hint_m = self._arc_m = start_m  # The hint is where it should start, or last was.
        self._first_bin, self._belief = 0, self._prior()
        self._trust = Trust()
        self._slip_m = 0.0  # Motion in a tick that commands do not explain, as in a replay.
        # Arc for each metre driven. In a wide, bare space the matcher sees steps as far too short.
        self._scale = 1.0
        self._ticks = 0

    def update(self, rgb: Array, moved_m: float, dt_s: float) -> Fix:
        survey, before_m = self._survey, self._arc_m
        level = blank_level(rgb)
        blank = not math.isnan(level)
        if blank and not self._expects_blank(level):
            return Fix(self._guess(), 0.0, blind=not 25 < level < 230)

        self._ticks += 1
        tokens = self._model.encode([rgb], survey.live_zoom)
        self._predict(moved_m)
        scored = self._keyframes_to_score()
        scores = np.maximum(self._appearance.scores(tokens[0], scored), 0.02)
        if not blank:
            self._weigh(np.interp(self._bins(), survey.arcs_m[scored], scores) ** APPEARANCE_POWER)

        keyframes = window(survey.arcs_m, self._arc_m, self._model.manifest.window_m)
        sight = self._model.match(tokens, survey.tokens[None, keyframes], survey.hfov_rad)
        near_logit = float(sight.near_logits.max())
        self._weigh(self._matcher_likelihood(sight, keyframes, near_logit))

        nearby = np.abs(survey.arcs_m[scored] - self._arc_m)
        score = float(scores[nearby <= max(0.5, nearby.min() + 0.3)].max())
        # An expected blank wall says nothing either way.
        evidence = (
            KEEP_BAR if blank else weigh_evidence(near_logit, score, float(survey.arcs_m[-1]))
        )
        advance_m, trust = self._arc_m - before_m, self._trust
        self._learn_motion(advance_m, moved_m)
        trust.add(evidence, advance_m, dt_s, hinted=abs(self._arc_m - self._hint_m) < 1.5)
        if trust.held:
            self._hint_m = self._arc_m
        remaining_m = (self._goal_m - self._arc_m) / min(max(self._scale, 0.3), 1.0)
        return Fix(self._guess(), trust.confidence, remaining_m, sight if trust.may_drive else None)

    def _guess(self) -> int | None:
        return self._survey.frame_at(self._arc_m) if self._trust.plausible else None

    def _expects_blank(self, level: float) -> bool:
        """A plain wall that the teacher also faced here is no fault of the camera's."""
        nearby = window(self._survey.arcs_m, self._arc_m, np.linspace(-0.3, 0.3, 5))
        ratios = self._survey.blank_levels[nearby] / level
        return self._trust.held and bool(((ratios > 0.5) & (ratios < 2)).any())

    def _bins(self) -> Array:
        return self._bins_m[self._first_bin : self._first_bin + len(self._belief)]

    def _prior(self) -> Array:
        """Anywhere, but most likely at the hint: where two places look alike, that one wins."""
        hinted = np.exp(-0.5 * ((self._bins_m - self._hint_m) / 0.3) ** 2)
        return np.asarray((1 + 40 * hinted) / (1 + 40 * hinted).sum())

    def _predict(self, moved_m: float) -> None:
        """Move the belief as commanded, with some chance of anything up to a few keyframes."""
        arcs_m = self._survey.arcs_m
        here = np.searchsorted(arcs_m, self._arc_m)
        near = arcs_m[max(0, here - BAND_KEYFRAMES) : here + BAND_KEYFRAMES + 1]
        spacing_m = max(0.12, (near[-1] - near[0]) / max(1, len(near) - 1))
        expected_m = moved_m + self._slip_m
        reach = math.ceil((abs(expected_m) + 3 * spacing_m) / BIN_M)
        moves_m = np.arange(-reach, reach + 1) * BIN_M
        usual = np.exp(-0.5 * ((moves_m - expected_m) / (0.03 + 0.5 * abs(self._slip_m))) ** 2)
        other = np.exp(-0.5 * ((moves_m - expected_m - 0.3 * spacing_m) / (1.2 * spacing_m)) ** 2)
        share = min(0.9, 0.1 + spacing_m**2)  # Sparse pictures are not evenly spaced.
        moved = np.convolve(
            self._belief, (1 - share) * usual / usual.sum() + share * other / other.sum()
        )

        first, end = 0, len(self._bins_m)
        if self._trust.held:
            band_m = max(BAND_M, BAND_KEYFRAMES * spacing_m)
            centre_m = min(self._arc_m + expected_m, self._bins_m[-1])
            first, end = np.searchsorted(self._bins_m, (centre_m - band_m, centre_m + band_m))
        sources = np.arange(first, end) - self._first_bin + reach
        self._first_bin = first
        self._belief = np.interp(sources, np.arange(len(moved)), moved, 0, 0)
        if self._trust.held:
            self._belief += 1e-4 / len(sources)
        else:
            self._belief += (0.002 if self._trust.plausible else 0.1) * self._prior()
        self._weigh(1.0)

    def _keyframes_to_score(self) -> Array:
        arcs_m = self._survey.arcs_m
        first, last = window(arcs_m, 0.0, self._bins()[[0, -1]])
        stride = 1 + (last - first) // (SCORED_IN_BAND if self._trust.held else SCORED_ON_ROUTE)
        spread = np.arange(first + self._ticks % stride, last + 1, stride)
        return np.union1d(spread, window(arcs_m, 0.0, (self._arc_m, self._hint_m)))

    def _weigh(self, likelihood: Array | float) -> None:
        self._belief = self._belief * likelihood
        self._belief /= self._belief.sum()
        best = int(self._belief.argmax())
        peak = slice(max(0, best - 4), best + 5)
        self._arc_m = float(np.average(self._bins()[peak], weights=self._belief[peak]))

    def _matcher_likelihood(self, sight: Sight, keyframes: Array, near_logit: float) -> Array:
        positions_m, spreads_m = self._survey.positions_m(sight, keyframes)
        weights = 1 / (1 + np.exp(-sight.near_logits[0].clip(-20, 20))) / spreads_m**2
        position_m = np.average(positions_m, weights=weights)
        # The keyframes' errors go together, so five of them are hardly surer than the best one.
        spread_m = 0.03 + np.average(spreads_m + np.abs(positions_m - position_m), weights=weights)
        peak = np.exp(-np.abs(self._bins() - position_m) / spread_m) / spread_m
        near = 1 / (1 + math.exp(min(20, 3 - near_logit)))
        # A place that the matcher rejects makes way, so that a search tries another next.
        rejected = (np.abs(self._bins() - self._arc_m) < 0.5) & (not self._trust.held)
        return np.asarray(near * peak + (1.02 - near) * np.where(rejected, 0.5, 1.0))

    def _learn_motion(self, advance_m: float, moved_m: float) -> None:
        if self._trust.plausible and abs(advance_m) < JUMP_M:
            self._slip_m += 0.25 * (advance_m - moved_m - self._slip_m)
        else:
            self._slip_m = 0.0
        if self._trust.held and moved_m > 0:
            self._scale += (advance_m - self._scale * moved_m) / (moved_m + SCALE_MEMORY_M)


def _checked_frame(name: str, frame: int | None, default: int, lowest: int, frames: int) -> int:
    if frame is None:
        return default
    if not isinstance(frame, numbers.Integral) or not lowest <= frame < frames:
        raise RetraceError(
            f"{name} is {frame!r}; pass a whole number from {lowest} to {frames - 1}"
        )
    return int(frame)

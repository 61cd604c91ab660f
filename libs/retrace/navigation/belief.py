"""How far along the route the robot is: a Bayes filter over arc.

Until it is trusted it covers the whole route; after that only a band, so a tick costs the same on
any length of route.
"""

import math

import numpy as np

from retrace.geometry import Array
from retrace.navigation.model import window
from retrace.navigation.trust import JUMP_M, Trust

BIN_M = 0.04
MARGIN_M = 1.0  # The filter runs on past both ends, as the robot can.
BAND_M, BAND_KEYFRAMES = 1.0, 5  # Each way, whichever is longer.
SCORED_IN_BAND = 16
RECORDING_SLIP_M = 0.1  # More than a whole tick of driving.


class Belief:
    def __init__(self, arcs_m: Array, start_m: float, trust: Trust) -> None:
        """`arcs_m` are the keyframes'."""
        self._arcs_m, self._trust = arcs_m, trust
        self.hint_m = self.arc_m = start_m  # The hint is where it should start, or last was.
        self._bins_m = np.arange(-MARGIN_M, arcs_m[-1] + MARGIN_M, BIN_M)
        self._first_bin, self._chances = 0, self._prior()
        self.slip_m = 0.0  # Motion in a tick that commands do not explain, as in a replay.
        self._ticks = 0

    def predict(self, moved_m: float, *, sure: bool, sweeping: bool) -> None:
        """Move as commanded. Unless `sure`, with some chance of anything up to a few keyframes."""
        here = self._arcs_m.searchsorted(self.arc_m)
        near = self._arcs_m[max(0, here - BAND_KEYFRAMES) : here + BAND_KEYFRAMES + 1]
        spacing_m = max(0.12, (near[-1] - near[0]) / max(1, len(near) - 1))
        # It may do more than it is told, as in a replay. To believe in much less would pin it.
        expected_m = moved_m + max(self.slip_m, -0.4 * abs(moved_m)) * (not sure)
        reach = math.ceil((abs(expected_m) + 3 * spacing_m) / BIN_M)
        moves_m = np.arange(-reach, reach + 1) * BIN_M
        usual = np.exp(-0.5 * ((moves_m - expected_m) / (0.03 + 0.5 * abs(self.slip_m))) ** 2)
        other = np.exp(-0.5 * ((moves_m - expected_m - 0.3 * spacing_m) / (1.2 * spacing_m)) ** 2)
        share = min(0.9, 0.1 + spacing_m**2) * (not sure)  # Sparse pictures are not evenly spaced.
        moved = np.convolve(
            self._chances, (1 - share) * usual / usual.sum() + share * other / other.sum()
        )

        first, end = 0, len(self._bins_m)
        if self._trust.held:
            band_m = max(BAND_M, BAND_KEYFRAMES * spacing_m)
            centre_m = min(max(self.arc_m + expected_m, self._bins_m[0]), self._bins_m[-1])
            first, end = self._bins_m.searchsorted((centre_m - band_m, centre_m + band_m))
        # `moved` begins `reach` bins before the old band. Take the new band from it.
        self._chances, offset = np.zeros(end - first), self._first_bin - reach - first
        kept = moved[max(0, -offset) : max(0, end - first - offset)]
        self._chances[max(0, offset) :][: len(kept)] = kept
        self._first_bin, self._ticks = first, self._ticks + 1
        if self._trust.held:
            self._chances += 1e-4 / len(self._chances)
        else:
            # What the last view of a sweep looked like says little of the next.
            self._chances += 1.1 * self._prior(8) if sweeping else 0.005 * self._prior()
        self._weigh(1.0)

    def keyframes_to_score(self) -> Array:
        if not self._trust.held:
            return np.arange(len(self._arcs_m))
        places_m = *self._bins()[[0, -1]], self.arc_m, self.hint_m
        first, last, *always = window(self._arcs_m, 0.0, places_m).tolist()
        stride = 1 + (last - first) // SCORED_IN_BAND
        return np.array(sorted({*range(first + self._ticks % stride, last + 1, stride), *always}))

    def weigh_appearance(self, keyframes: Array, scores: Array) -> None:
        scores = np.interp(self._bins(), self._arcs_m[keyframes], scores)
        self._weigh(scores * np.square(scores * scores))  # The fifth power, without pow's cost.

    def weigh_matches(self, positions_m: Array, spreads_m: Array, near_logits: Array) -> None:
        """Each matched keyframe puts the robot at a position."""
        weights = 1 / (1 + np.exp(-near_logits.clip(-20, 20))) / spreads_m**2
        weights /= weights.sum()
        position_m = weights @ positions_m
        # The keyframes' errors go together, so five of them are hardly surer than the best one.
        spread_m = 0.03 + weights @ (spreads_m + np.abs(positions_m - position_m))
        near = 1 / (1 + math.exp(min(20, 3 - near_logits.max())))
        bins_m = self._bins()
        likelihood, peak = (
            np.full(len(bins_m), 1.02 - near),
            _about(bins_m, position_m, 12 * spread_m),
        )
        if not self._trust.held:  # A place that the matcher rejects makes way for the next.
            likelihood[_about(bins_m, self.arc_m, 0.5)] *= 0.5
        likelihood[peak] += near * np.exp(-np.abs(bins_m[peak] - position_m) / spread_m) / spread_m
        self._weigh(likelihood)

    def learn_slip(self, advance_m: float, moved_m: float) -> None:
        if not self._trust.plausible:
            self.slip_m = 0.0
        elif abs(advance_m) < JUMP_M:
            # A recording's pace is steadier than the estimate, once it is known.
            rate = 0.08 if self._trust.held and self.slip_m > RECORDING_SLIP_M else 0.25
            self.slip_m += rate * (advance_m - moved_m - self.slip_m)

    def _bins(self) -> Array:
        return self._bins_m[self._first_bin : self._first_bin + len(self._chances)]

    def _prior(self, hint_odds: float = 40) -> Array:
        """Anywhere, but most likely at the hint: where two places look alike, that one wins."""
        odds, near = np.ones(len(self._bins_m)), _about(self._bins_m, self.hint_m, 1.5)
        odds[near] += hint_odds * np.exp(-0.5 * ((self._bins_m[near] - self.hint_m) / 0.3) ** 2)
        return odds / odds.sum()

    def _weigh(self, likelihood: Array | float) -> None:
        self._chances = self._chances * likelihood
        self._chances /= self._chances.sum()
        best = int(self._chances.argmax())
        peak = slice(max(0, best - 4), best + 5)
        self.arc_m = float(self._bins()[peak] @ self._chances[peak] / self._chances[peak].sum())


def _about(bins_m: Array, centre_m: float, reach_m: float) -> slice:
    return slice(*bins_m.searchsorted((centre_m - reach_m, centre_m + reach_m)))

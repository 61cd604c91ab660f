"""Where on the route the robot is: a Bayes filter over arc.

Appearance says roughly where, and the matcher, on the keyframes there, says exactly where. Until
it is trusted the filter covers the whole route; after that only a band, so a tick costs the same
on any length of route.
"""

import math
import numbers
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from retrace.errors import RetraceError
from retrace.geometry import Array, arc_of, relative, wrap
from retrace.navigation.appearance import Appearance
from retrace.navigation.camera import is_blank, small_grey
from retrace.navigation.model import Scan, Sight, window
from retrace.navigation.reckoning import Reckoner
from retrace.navigation.survey import ARC_SCALE, Survey
from retrace.navigation.trust import JUMP_M, KEEP_BAR, Trust, weigh_evidence
import os
X = lambda k, d: float(os.environ.get(k, d))

BIN_M = 0.04
MARGIN_M = 1.0  # The filter runs on past both ends, as the robot can.
BAND_M, BAND_KEYFRAMES = 1.0, 5  # Each way, whichever is longer.
SCORED_IN_BAND, SCORED_ON_ROUTE = 16, 1000
APPEARANCE_POWER = 5.0
PATH_STEP_M, PATH_POSES = 0.1, 20
PHONE_ALLOWANCE = 1.5  # Of evidence: from another height, nothing matches well.
STRAYED_M = 1.6
MAX_SPREAD_M = 0.5


class Motion(NamedTuple):
    """What the robot was told to do since the last picture."""

    moved: Array  # Its pose now, in its frame then.
    dt_s: float
    aside: bool = False  # It has left the taught view on purpose, so a poor match is no news.
    interrupted: bool = False  # Something else may have moved it, so it must find its place again.


class Guide(NamedTuple):
    path: Array  # The route toward the goal, every PATH_STEP_M of arc, in the robot's frame.
    doubt_m: float  # How far off this picture alone may put the robot.
    scan: Scan | None


@dataclass(frozen=True)
class Fix:
    taught_frame: int | None  # The best guess, if there is one.
    confidence: float
    remaining_m: float = 0.0  # How far there is still to drive.
    sight: Sight | None = None  # Given only when the robot may drive on it.
    guide: Guide | None = None
    heading_rad: float = 0.0  # When it may not drive: which way the route most likely faces.


@runtime_checkable
class Localising(Protocol):
    """What a Navigator needs of a localiser, which may be in another process."""

    length_m: float  # Arc from the expected start to the goal.
    reverse: bool

    def update(self, rgb: Array, motion: Motion) -> Fix: ...


class Localiser:
    def __init__(
        self,
        survey: Survey,
        start_frame: int | None = None,
        goal_frame: int | None = None,
        *,
        reverse: bool = False,
    ) -> None:
        first, last = (survey.frames - 1, 0) if reverse else (0, survey.frames - 1)
        start = _checked_frame("start_frame", start_frame, first, first, last)
        goal = _checked_frame("goal_frame", goal_frame, last, start, last)
        start_m, self._goal_m = survey.arc_of_frame(start), survey.arc_of_frame(goal)
        self.length_m, self.reverse = abs(self._goal_m - start_m), reverse
        self._survey, self._model, self._onward = survey, survey.model, -1 if reverse else 1
        self._appearance = Appearance(survey.tokens, survey.model.manifest.token_grid, 1 + survey.by_phone)
        self._bins_m = np.arange(-MARGIN_M, survey.arcs_m[-1] + MARGIN_M, BIN_M)
        self._hint_m = self._arc_m = start_m  # The hint is where it should start, or last was.
        self._first_bin, self._belief = 0, self._prior()
        self._trust, self._reckoner = Trust(), Reckoner()
        self._slip_m = 0.0  # Motion in a tick that commands do not explain, as in a replay.
        self._ticks, self._aside = 0, False
        self._swept_rad = math.pi * reverse  # Turned since it last knew its place.

    def update(self, rgb: Array, motion: Motion) -> Fix:
        survey, trust, before_m = self._survey, self._trust, self._arc_m
        if motion.interrupted:
            trust.drop()
        aside = self._aside = motion.aside and trust.held
        moved_m, blank = self._reckon(motion.moved), is_blank(small_grey(rgb))
        if blank and not aside and not self._expects_blank():
            return Fix(self._guess(), 0.0)

        self._ticks += 1
        tokens = survey.encode_live(rgb)
        self._predict(moved_m, sure=aside)
        scored = self._keyframes_to_score()
        scores = np.maximum(self._appearance.scores(tokens[0], scored), 0.02)
        if not blank and not aside:
            self._weigh(np.interp(self._bins(), survey.arcs_m[scored], scores) ** APPEARANCE_POWER)

        offsets_m = self._onward * np.array(self._model.manifest.window_m)
        keyframes = window(survey.arcs_m, self._arc_m, offsets_m)
        sight = self._model.match(tokens, survey.tokens[None, keyframes], survey.hfov_rad)
        near_logit, seen = float(sight.near_logits.max()), _unbiased(sight)
        turned_rad = wrap(survey.poses[keyframes, 2] - self._reckoner.pose[2])
        facing = not aside or np.abs(turned_rad).min() < min(X("FACE", 0.6), 0.6 * survey.hfov_rad[0])
        if facing:
            self._weigh(self._matcher_likelihood(seen, keyframes, near_logit))

        nearby = np.abs(survey.arcs_m[scored] - self._arc_m)
        score = float(scores[nearby <= max(0.5, nearby.min() + 0.3)].max())
        evidence = weigh_evidence(near_logit, score, float(survey.arcs_m[-1]))
        evidence += PHONE_ALLOWANCE * survey.by_phone
        if blank or (aside and (evidence < KEEP_BAR or not facing)):
            evidence = KEEP_BAR  # It says nothing either way.
        advance_m, was_held = self._arc_m - before_m, trust.held
        self._learn_slip(advance_m, moved_m)
        # A sweep shows it many views, of which one will always look a little like the hint.
        self._swept_rad += motion.moved[2]
        hinted = abs(self._arc_m - self._hint_m) < 1.5 and not 0.7 < abs(self._swept_rad) < 5.5
        trust.add(evidence, advance_m, motion.dt_s, hinted=hinted)
        if trust.held:
            self._hint_m, self._swept_rad = self._arc_m, 0.0
        if not was_held or math.dist(self._reckoner.pose[:2], self._pose_here()[:2]) > STRAYED_M:
            self._reckoner.forget(self._pose_here())
        spreads = sight.spreads[0] * (1 + np.exp(-sight.near_logits[0, :, None].clip(-6) / 2))
        if facing:
            # The error belongs to the view, so a view that has hardly changed says little more.
            weight = min(1.0, float(arc_of(motion.moved)) / 0.075 + motion.dt_s)
            self._reckoner.see(survey.poses[keyframes], seen.poses[0], spreads, weight)
        self.debug = (
            near_logit,
            score,
            evidence,
            self._arc_m,
            self._reckoner.scale,
            self._reckoner.spread_m,
        )

        abreast_m = self._abreast_m(self._reckoner.pose)
        here_m = X("EK", 1) * abreast_m + (1 - X("EK", 1)) * self._arc_m
        remaining_m = self._onward * (self._goal_m - here_m) / min(self._reckoner.scale, 1.0)
        fix = Fix(self._guess(), trust.confidence, remaining_m)
        if not trust.may_drive or (aside and self._reckoner.spread_m > MAX_SPREAD_M):
            heading_rad = wrap(self._pose_here()[2] - self._reckoner.pose[2]) * trust.plausible
            return replace(fix, heading_rad=float(heading_rad))
        doubt_m = float((spreads * ARC_SCALE)[:, 1:].sum(1).min())
        guide = Guide(self._path(abreast_m), doubt_m, self._look_out(rgb, sight, comparable=facing))
        return replace(fix, sight=sight, guide=guide)

    def _pose_here(self) -> Array:
        return self._survey.poses_at(np.array([self._arc_m]))[0]

    def _reckon(self, moved: Array) -> float:
        """Move the pose as commanded. Returns how far along the route that takes it."""
        before = self._reckoner.pose
        self._reckoner.move(moved)
        if not self._trust.held:
            return 0.0
        return float(self._abreast_m(self._reckoner.pose) - self._abreast_m(before))

    def _abreast_m(self, pose: Array) -> float:
        """The arc of the nearest place on this stretch. Heading tells a turn's stages apart."""
        arcs_m = self._arc_m + np.linspace(-0.6, 0.6, 121)
        offsets = relative(self._survey.poses_at(arcs_m), pose)
        offsets[:, 2] *= 0.0 if self._aside else 0.3
        return float(arcs_m[((offsets**2).sum(1) + 0.02 * (arcs_m - self._arc_m) ** 2).argmin()])

    def _path(self, abreast_m: float) -> Array:
        pose, scale = self._reckoner.pose, self._reckoner.scale
        arcs_m = abreast_m + self._onward * scale * PATH_STEP_M * np.arange(PATH_POSES)
        arcs_m = (np.maximum if self.reverse else np.minimum)(arcs_m, self._goal_m)
        return relative(pose, self._survey.poses_at(arcs_m)) / (scale, scale, 1)

    def _look_out(self, rgb: Array, sight: Sight, *, comparable: bool) -> Scan | None:
        survey = self._survey
        if not survey.by_phone:
            likeness = sight.likeness if comparable else None
            return self._model.look_out(sight.tokens, sight.hfov_rad, likeness)
        # The matcher saw only the middle of the picture, and what may be hit is at its sides.
        return self._model.look_out(self._model.encode([rgb]), survey.live_hfov_rad, None)

    def _guess(self) -> int | None:
        return self._survey.frame_at(self._arc_m) if self._trust.plausible else None

    def _expects_blank(self) -> bool:
        """Whether the teacher also faced a plain wall here."""
        nearby = window(self._survey.arcs_m, self._arc_m, np.linspace(-0.3, 0.3, 5))
        return self._trust.held and bool(self._survey.blank[nearby].any())

    def _bins(self) -> Array:
        return self._bins_m[self._first_bin : self._first_bin + len(self._belief)]

    def _prior(self) -> Array:
        """Anywhere, but most likely at the hint: where two places look alike, that one wins."""
        hinted = np.exp(-0.5 * ((self._bins_m - self._hint_m) / 0.3) ** 2)
        return np.asarray((1 + 40 * hinted) / (1 + 40 * hinted).sum())

    def _predict(self, moved_m: float, *, sure: bool) -> None:
        """Move the belief as commanded, with some chance of anything up to a few keyframes."""
        arcs_m = self._survey.arcs_m
        here = np.searchsorted(arcs_m, self._arc_m)
        near = arcs_m[max(0, here - BAND_KEYFRAMES) : here + BAND_KEYFRAMES + 1]
        spacing_m = max(0.12, (near[-1] - near[0]) / max(1, len(near) - 1))
        expected_m = moved_m + self._slip_m * (not sure)
        reach = math.ceil((abs(expected_m) + 3 * spacing_m) / BIN_M)
        moves_m = np.arange(-reach, reach + 1) * BIN_M
        usual = np.exp(-0.5 * ((moves_m - expected_m) / (0.03 + 0.5 * abs(self._slip_m))) ** 2)
        other = np.exp(-0.5 * ((moves_m - expected_m - 0.3 * spacing_m) / (1.2 * spacing_m)) ** 2)
        share = min(0.9, 0.1 + spacing_m**2) * (not sure)  # Sparse pictures are not evenly spaced.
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

    def _learn_slip(self, advance_m: float, moved_m: float) -> None:
        if self._trust.plausible and abs(advance_m) < JUMP_M:
            self._slip_m += 0.25 * (advance_m - moved_m - self._slip_m)
        else:
            self._slip_m = 0.0


def _unbiased(sight: Sight) -> Sight:
    """An unsure matcher falls back on its training, where keyframes were mostly straight ahead."""
    poses = sight.poses / (1, X("YS", 0.7), 1)
    poses[..., 0] -= min(0.15, X("XB", 0.5) * sight.spreads[..., 0].min())
    return sight._replace(poses=poses)


def _checked_frame(name: str, frame: int | None, default: int, first: int, last: int) -> int:
    if frame is None:
        return default
    low, high = sorted((first, last))
    if not isinstance(frame, numbers.Integral) or not low <= frame <= high:
        raise RetraceError(f"{name} is {frame!r}; pass a whole number from {low} to {high}")
    return int(frame)

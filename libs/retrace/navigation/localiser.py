"""Where on the route the robot is, and whether it may drive on that.

Appearance says roughly where, and the matcher, on the keyframes there, says exactly where. The
`Belief` joins those into a place on the route, and the `Reckoner` keeps the pose beside that place.
"""

import math
import numbers
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from retrace.errors import RetraceError
from retrace.geometry import Array, arc_of, compose, relative, wrap
from retrace.navigation.appearance import Appearance
from retrace.navigation.belief import Belief
from retrace.navigation.camera import is_blank, small_grey
from retrace.navigation.model import Scan, Sight, window
from retrace.navigation.reckoning import Reckoner, unbiased
from retrace.navigation.survey import ARC_SCALE, Survey
from retrace.navigation.trust import Trust, weigh_evidence

PATH_STEP_M, PATH_POSES = 0.1, 20
PHONE_ALLOWANCE = 1.5  # Of evidence: from another height, nothing matches well.
FACING_RAD = 0.6  # Turned further from the taught view, the matcher's distances are biased.
ASTRAY = (math.inf, 0.25, 0.35)  # Along, across and turned from the route.
MAX_SPREAD_M = 0.5  # It may drive by dead reckoning until it is this unsure.
REPLAY_SLIP_M = 0.06  # So much more in a tick than it was told: commands are not what moves it.
STRAYED_M = 1.6  # The two filters cannot both be right, this far apart.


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
        start, goal = checked_errand(survey.frames, start_frame, goal_frame, reverse=reverse)
        start_m, self._goal_m = survey.arc_of_frame(start), survey.arc_of_frame(goal)
        self.length_m, self.reverse = abs(self._goal_m - start_m), reverse
        self._survey, self._model, self._onward = survey, survey.model, -1 if reverse else 1
        self._window_m = self._onward * np.array(survey.model.manifest.window_m)
        grid = survey.model.manifest.token_grid
        self._appearance = Appearance(survey.tokens, survey.negatives, grid, 1 + survey.by_phone)
        self._trust, self._reckoner = Trust(), Reckoner()
        self._belief = Belief(survey.arcs_m, start_m, self._trust)
        self._obeys = True
        self._swept_rad = math.pi * reverse  # Turned since it last knew its place.

    def update(self, rgb: Array, motion: Motion) -> Fix:
        survey, trust, belief, reckoner = self._survey, self._trust, self._belief, self._reckoner
        if motion.interrupted:
            trust.drop()
        before_m, poses = belief.arc_m, np.array([reckoner.pose, reckoner.move(motion.moved)])
        view = survey.live_view(rgb)
        aside, blank = motion.aside and trust.held, is_blank(small_grey(view))
        if not aside:
            self._obeys = self.reverse or belief.slip_m < REPLAY_SLIP_M
        # Only once it has really left the route does it go by its commands, and not by appearance.
        astray = aside and self._obeys and self._off_route()
        was_m, is_m = survey.abreast_m(poses, before_m, astray).tolist()
        moved_m = (is_m - was_m) * trust.held
        if blank and not aside and not self._expects_blank():
            return Fix(self._guess(), 0.0)

        tokens = self._model.encode_views([view])
        belief.predict(moved_m, sure=astray, sweeping=self._sweeping and trust.confidence == 0)
        scored = belief.keyframes_to_score()
        guess = int(survey.arcs_m.searchsorted(belief.arc_m))
        scores = np.maximum(self._appearance.scores(tokens[0], scored, guess), 0.02)
        if not blank and not astray:
            # A search's scores are low, and one poor frame must not undo a run of fair ones.
            # From another height it looks most like some one keyframe for metres on end.
            tempered = scores ** (0.3 if survey.by_phone else 1) if trust.held else scores + 0.04
            belief.weigh_appearance(scored, tempered)
        keyframes = window(survey.arcs_m, belief.arc_m, self._window_m)
        sight = self._model.match(tokens, survey.tokens[None, keyframes], survey.hfov_rad)
        turned_rad = astray * np.abs(wrap(survey.poses[keyframes, 2] - reckoner.pose[2])).min()
        if facing := turned_rad < min(FACING_RAD, 0.6 * survey.hfov_rad[0]):
            self._take_matches(sight, keyframes, motion)
        self._appearance.adapt(tokens[0], belief.arc_m - before_m)
        belief.learn_slip(belief.arc_m - before_m, moved_m)

        nearby = np.abs(survey.arcs_m[scored] - belief.arc_m)
        score = float(scores[nearby <= max(0.5, nearby.min() + 0.3)].max())
        evidence = weigh_evidence(float(sight.near_logits.max()), score, float(survey.arcs_m[-1]))
        evidence += PHONE_ALLOWANCE * survey.by_phone
        if blank or not facing or (aside and evidence < 0):
            trust.coast()
        else:
            self._judge(evidence, belief.arc_m - before_m, motion)

        abreast_m = float(survey.abreast_m(reckoner.pose[None], belief.arc_m, astray)[0])
        remaining_m = self._onward * (self._goal_m - abreast_m) / min(reckoner.scale, 1.0)
        fix = Fix(self._guess(), trust.confidence, remaining_m)
        if not trust.may_drive or ((aside or blank) and reckoner.spread_m > MAX_SPREAD_M):
            heading_rad = wrap(self._here()[2] - reckoner.pose[2]) * trust.plausible
            return replace(fix, heading_rad=float(heading_rad))
        doubt_m = float((sight.spreads[0] * ARC_SCALE)[:, 1:].sum(1).min())
        scan = self._look_out(rgb, sight, comparable=turned_rad < 1)
        return replace(fix, sight=sight, guide=Guide(self._path(astray), doubt_m, scan))

    def _off_route(self) -> bool:
        return bool((np.abs(relative(self._here(), self._reckoner.pose)) > ASTRAY).any())

    def _here(self) -> Array:
        return self._survey.poses_at(self._belief.arc_m)

    def _take_matches(self, sight: Sight, keyframes: Array, motion: Motion) -> None:
        (seen, spreads), near_logits = unbiased(sight), sight.near_logits[0]
        self._belief.weigh_matches(*self._survey.positions_m(seen, spreads, keyframes), near_logits)
        here = self._here()
        if not self._trust.held or math.dist(self._reckoner.pose[:2], here[:2]) > STRAYED_M:
            self._reckoner.forget(here)
        # The error belongs to the view, so a view that has hardly changed says little more.
        weight = min(1.0, float(arc_of(motion.moved)) / 0.075 + motion.dt_s)
        self._reckoner.see(self._survey.poses[keyframes], seen, spreads, near_logits, weight)

    @property
    def _sweeping(self) -> bool:
        return 0.7 < abs(self._swept_rad) < 5.5

    def _judge(self, evidence: float, advance_m: float, motion: Motion) -> None:
        belief = self._belief
        self._swept_rad += motion.moved[2]
        # A sweep shows it many views, of which one will always look a little like the hint.
        hinted = abs(belief.arc_m - belief.hint_m) < 1.5 and not self._sweeping
        self._trust.add(evidence, advance_m, motion.dt_s, hinted=hinted)
        if self._trust.held:
            belief.hint_m, self._swept_rad = belief.arc_m, 0.0

    def _path(self, astray: bool) -> Array:
        # Routes hug the inside of a bend, where the camera does not look. So if unsure, turn late.
        scale, late_m = self._reckoner.scale, min(0.25, 0.5 * self._reckoner.spread_m)
        back = np.array([-late_m * scale * (astray == self.reverse), 0, 0])
        pose = compose(self._reckoner.pose, back)
        abreast_m = self._survey.abreast_m(pose[None], self._belief.arc_m, astray)[0]
        arcs_m = abreast_m + self._onward * scale * PATH_STEP_M * np.arange(PATH_POSES)
        arcs_m = (np.maximum if self.reverse else np.minimum)(arcs_m, self._goal_m)
        return relative(pose, self._survey.poses_at(arcs_m)) / (scale, scale, 1)

    def _look_out(self, rgb: Array, sight: Sight, *, comparable: bool) -> Scan | None:
        if not self._survey.by_phone:
            likeness = sight.likeness if comparable else None
            return self._model.look_out(sight.tokens, sight.hfov_rad, likeness)
        # The matcher saw only the middle of the picture, and what may be hit is at its sides.
        return self._model.look_out(self._model.encode([rgb]), self._survey.live_hfov_rad, None)

    def _guess(self) -> int | None:
        return self._survey.frame_at(self._belief.arc_m) if self._trust.plausible else None

    def _expects_blank(self) -> bool:
        """Whether the teacher also faced a plain wall here."""
        nearby = window(self._survey.arcs_m, self._belief.arc_m, np.linspace(-0.3, 0.3, 5))
        return self._trust.held and bool(self._survey.blank[nearby].any())


def checked_errand(
    frames: int, start_frame: int | None, goal_frame: int | None, *, reverse: bool
) -> tuple[int, int]:
    first, last = (frames - 1, 0) if reverse else (0, frames - 1)
    start = _checked_frame("start_frame", start_frame, first, first, last)
    return start, _checked_frame("goal_frame", goal_frame, last, start, last)


def _checked_frame(name: str, frame: int | None, default: int, first: int, last: int) -> int:
    if frame is None:
        return default
    low, high = sorted((first, last))
    if not isinstance(frame, numbers.Integral) or not low <= frame <= high:
        raise RetraceError(f"{name} is {frame!r}; pass a whole number from {low} to {high}")
    return int(frame)

"""What a model makes of a route at load: each keyframe's tokens, and how far along it lies."""

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

import cv2
import numpy as np
from tqdm import tqdm

from retrace.geometry import ARC_M_PER_RAD, Array, compose, relative, wrap
from retrace.navigation.camera import is_blank, small_grey
from retrace.navigation.model import MAX_VIEW_HFOV_DEG, PHONE_LIFT, Model
from retrace.navigation.runtime import MAX_THREADS
from retrace.routes.pictures import Lens
from retrace.routes.route import Route
from retrace.workers import ahead

STEP_LIMITS_M = (0.015, 1.0)
ARC_SCALE = np.array([1, 1, ARC_M_PER_RAD])
HOP = 4  # Keyframes are also matched this many apart.
BATCH = 8
NEGATIVES = 12  # Keyframes that are also encoded as grey negatives, for `Appearance`.
T = TypeVar("T")
RUN_ON_M = 100.0  # Past both ends of the route.
_STRETCH_M = np.linspace(-0.8, 0.8, 161)
_STRETCH_COSTS = 0.02 * _STRETCH_M**2


class Survey:
    """No metric map: only the steps between neighbouring keyframes, by the matcher."""

    def __init__(
        self, route: Route, model: Model, hfov_deg: float | None = None, *, progress: bool = False
    ) -> None:
        """`hfov_deg` is the live camera's, by default the route's."""
        self.model, self.frames = model, route.frames
        lens = route.camera if hfov_deg is None else Lens(hfov_deg=hfov_deg)
        # Both cameras are cropped to the narrower one, so the matcher compares like with like.
        live, taught = (min(h, MAX_VIEW_HFOV_DEG) for h in (lens.hfov_deg, route.camera.hfov_deg))
        self.hfov_rad = np.radians([min(live, taught)], dtype=np.float32)
        self.live_hfov_rad = np.radians([live], dtype=np.float32)
        self.live_zoom, taught_zoom = (
            math.tan(math.radians(h) / 2) / math.tan(math.radians(min(live, taught)) / 2)
            for h in (live, taught)
        )
        # A much narrower teacher was most likely a phone, held higher than a robot's camera.
        self.by_phone = self.live_zoom > 1.25
        self.source_indices = np.array(route.source_indices, float)  # As np.interp wants them.
        self.blank = np.empty(len(route), bool)  # Or all but blank.
        negated = np.linspace(0, len(route) - 1, NEGATIVES).astype(int).tolist()
        self.negatives: dict[int, Array] = dict.fromkeys(negated, np.zeros(0))

        def read(batch: Array) -> tuple[Array, Array]:
            views = [model.view(route.picture(index), taught_zoom) for index in batch.tolist()]
            self.blank[batch] = [is_blank(small_grey(view), 3) for view in views]
            for index, view in zip(batch.tolist(), views, strict=True):
                if index in self.negatives:
                    self.negatives[index] = model.encode_views([_negative(view)])[0]
            return batch, model.encode_views(views)

        for batch, tokens in _in_batches(read, len(route), "encoding the route", progress):
            if batch[0] == 0:
                self.tokens = np.empty((len(route), *tokens.shape[1:]), tokens.dtype)
            self.tokens[batch] = tokens
        matches = _in_batches(self._match, len(route), "measuring the route", progress)
        self._lay_out(*self._steps(np.concatenate(list(matches)).astype(float)))

    def live_view(self, rgb: Array) -> Array:
        return self.model.view(rgb, self.live_zoom, PHONE_LIFT * self.by_phone)

    def positions_m(self, seen: Array, spreads: Array, keyframes: Array) -> tuple[Array, Array]:
        """Where each matched keyframe puts the robot along the route, and the spread of that."""
        offsets = relative(seen, np.zeros(3)) * ARC_SCALE
        tangents = self._tangents[keyframes]
        spreads_m = np.hypot.reduce(spreads * ARC_SCALE * tangents, axis=1)
        # The tangent holds only close by: further off, the route may have bent.
        spreads_m += 0.15 * np.hypot.reduce(offsets, axis=1)
        return self.arcs_m[keyframes] + (offsets * tangents).sum(1), spreads_m

    def poses_at(self, arcs_m: Array | float) -> Array:
        """The route in the chain's frame. It runs straight on past both ends."""
        return np.array([np.interp(arcs_m, self._line[0], row) for row in self._line[1:]]).T

    def abreast_m(self, poses: Array, near_m: float, any_heading: bool) -> Array:
        """The arc nearest to each pose, on this stretch. Heading tells a turn's stages apart."""
        arcs_m = near_m + _STRETCH_M
        x_m, y_m, yaw_rad = self.poses_at(arcs_m).T[:, None] - poses.T[..., None]
        turn_m = 0.3 * (not any_heading) * wrap(yaw_rad)
        costs: Array = x_m * x_m + y_m * y_m + turn_m * turn_m + _STRETCH_COSTS
        return np.asarray(arcs_m[costs.argmin(-1)])

    def frame_at(self, arc_m: float) -> int:
        return round(float(np.interp(arc_m, self.arcs_m, self.source_indices)))

    def arc_of_frame(self, frame: int) -> float:
        return float(np.interp(frame, self.source_indices, self.arcs_m))

    def _match(self, batch: Array) -> Array:
        """Keyframes against their neighbours: (distance, turn), the spread of each, nearness."""
        others: Array = np.add.outer(batch, (-1, 1, -HOP, HOP)).clip(0, len(self.tokens) - 1)
        sight = self.model.match(
            self.tokens[batch], self.tokens[others], self.hfov_rad.repeat(len(batch))
        )
        x_m, y_m, turns_rad = np.moveaxis(sight.poses, -1, 0)
        distances_m = np.where(np.abs(turns_rad) < 0.3, x_m, np.hypot(x_m, y_m) * np.sign(x_m))
        return np.dstack([distances_m, turns_rad, sight.spreads[..., ::2], sight.near_logits])

    def _steps(self, matched: Array) -> tuple[Array, Array]:
        """How far the teacher drove and turned from each keyframe to the next."""
        # Each step is seen from both its ends, which cancels the matcher's bias.
        back = (-1, -1, 1, 1, 1)
        steps = (matched[:-1, 1] + matched[1:, 0] * back) / 2
        hops = (matched[:-HOP, 3] + matched[HOP:, 2] * back) / 2
        if len(matched) == 1:
            return np.zeros(0), np.zeros(0)
        seen_m, turns_rad = (_agreed(steps[:, c::2], hops[:, c::2], hops[:, 4] > 2) for c in (0, 1))
        seen_m, spreads_m = np.maximum(seen_m, 0), steps[:, 2]
        seen_m[steps[:, 4] < 0] = STEP_LIMITS_M[1]

        frames = np.diff(self.source_indices)
        seen_m *= _evened(seen_m / frames, np.abs(_smoothed(turns_rad)) < 0.4 * seen_m + 0.01)
        # Where the pictures say little, the teacher's usual pace says more, unless it was a pause.
        arcs_m = np.hypot(seen_m, ARC_M_PER_RAD * _smoothed(turns_rad))
        paced_m = frames * np.median(arcs_m / frames)
        weight = spreads_m**2 / (spreads_m**2 + (0.04 + 0.2 * paced_m) ** 2)
        weight[paced_m > arcs_m + 4 * spreads_m] = 0
        arcs_m += weight * (paced_m - arcs_m)
        driven_m = np.sqrt(np.maximum(arcs_m**2 - (ARC_M_PER_RAD * _smoothed(turns_rad)) ** 2, 0))
        return np.minimum(driven_m, STEP_LIMITS_M[1]), turns_rad

    def _lay_out(self, driven_m: Array, turns_rad: Array) -> None:
        """Chain the steps into poses, arcs and unit tangents in (x, y, scaled yaw)."""
        yaws = np.concatenate([[0], turns_rad.cumsum()])
        headings = _smoothed(yaws)  # A hand sways about the way that its owner walks.
        between = (headings[:-1] + headings[1:]) / 2
        moves_m = driven_m[:, None] * np.column_stack([np.cos(between), np.sin(between)])
        places_m = np.pad(moves_m.cumsum(0), ((1, 0), (0, 0)))
        self.poses, line = (np.column_stack([places_m, a]) for a in (yaws, headings))
        steps = np.column_stack([driven_m, 0 * driven_m, ARC_M_PER_RAD * np.diff(headings)])
        lengths_m = np.maximum(np.linalg.norm(steps, axis=1), STEP_LIMITS_M[0])
        self.arcs_m = np.concatenate([[0], lengths_m.cumsum()])
        # Rows of arc, x, y and heading. Contiguous, so a look-up costs the same on any route.
        before, after = compose(line[[0, -1]], RUN_ON_M * np.array([[-1, 0, 0], [1, 0, 0]]))
        arcs_m = np.concatenate([[-RUN_ON_M], self.arcs_m, [self.arcs_m[-1] + RUN_ON_M]])
        self._line = np.ascontiguousarray(np.vstack([arcs_m, np.vstack([before, line, after]).T]))
        tangents = np.pad(steps, ((1, 0), (0, 0))) + np.pad(steps, ((0, 1), (0, 0)))
        tangents[:, 0] += 0.02
        self._tangents = tangents / np.linalg.norm(tangents, axis=1, keepdims=True)


def _in_batches(work: Callable[[Array], T], count: int, doing: str, progress: bool) -> Iterable[T]:
    """In as many threads as OpenCV has, which is one in a process that is one of many."""
    batches = np.split(np.arange(count), range(BATCH, count, BATCH))
    results = ahead(work, batches, min(cv2.getNumThreads(), MAX_THREADS))
    return tqdm(results, doing, len(batches), delay=2, disable=not progress)


def _negative(rgb: Array) -> Array:
    return cv2.cvtColor(255 - cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def _agreed(steps: Array, hops: Array, usable: Array) -> Array:
    """Steps, changed so that they add up to the hops over them. Rows start (value, spread).

    A short step is hardly longer than its error, and a sum of them drifts.
    """
    values, variances, ones = steps[:, 0].copy(), steps[:, 1] ** 2, np.ones(HOP)
    if not len(hops):
        return values
    weights = usable / hops[:, 1] ** 2
    stiffness = 1 / variances + HOP * np.convolve(weights, ones)
    for _ in range(20):
        pull = np.convolve(weights * (hops[:, 0] - np.convolve(values, ones, "valid")), ones)
        values += (pull + (steps[:, 0] - values) / variances) / stiffness
    return values


def _evened(paces_m: Array, straight: Array) -> Array:
    """A factor for each step. The matcher's scale wanders more than a teacher's pace does.

    It mostly errs short, so the faster stretches are the ones to believe.
    """
    usable = straight & (paces_m > 0.2 * np.median(paces_m))  # Not a turn, nor a pause.
    if usable.sum() < 2 * HOP:
        return np.ones(len(paces_m))
    bell = np.hanning(21)
    sums, counts = (
        np.convolve(np.pad(x, len(bell) // 2), bell, "valid") for x in (paces_m * usable, usable)
    )
    usual_m = np.percentile((sums / np.maximum(counts, 1e-6))[usable], 70)
    return np.clip(usual_m * (counts + 0.5) / (sums + 0.5 * usual_m), 0.6, 2.5) ** 0.8


def _smoothed(values: Array) -> Array:
    return np.convolve(np.pad(values, 1, "edge"), (0.25, 0.5, 0.25), "valid")

"""What a model makes of a route at load: each keyframe's tokens, and how far along it lies."""

import math

import numpy as np
from tqdm import tqdm

from retrace.geometry import ARC_M_PER_RAD, Array, relative
from retrace.navigation.model import MAX_VIEW_HFOV_DEG, Model, Sight
from retrace.routes.keyframes import thumbnail
from retrace.routes.pictures import Lens
from retrace.routes.route import Route

STEP_LIMITS_M = (0.015, 1.0)
ARC_SCALE = np.array([1, 1, ARC_M_PER_RAD])
BLANK_LEVELS = 2.0  # A picture whose deviation is under this, of 255, shows nothing.
BATCH = 8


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
        self.live_zoom, taught_zoom = (
            math.tan(math.radians(h) / 2) / math.tan(math.radians(min(live, taught)) / 2)
            for h in (live, taught)
        )
        self.source_indices = np.array(route.source_indices)
        self.blank_levels = np.empty(len(route))  # A blank keyframe's brightness, or else NaN.
        for start in tqdm(
            range(0, len(route), BATCH), "encoding the route", delay=2, disable=not progress
        ):
            pictures = [
                route.picture(index) for index in range(start, min(start + BATCH, len(route)))
            ]
            tokens = model.encode(pictures, taught_zoom)
            if start == 0:
                self.tokens = np.empty((len(route), *tokens.shape[1:]), tokens.dtype)
            self.tokens[start : start + BATCH] = tokens
            self.blank_levels[start : start + BATCH] = [blank_level(rgb) for rgb in pictures]
        self.arcs_m, self._tangents = self._chain(model)

    def positions_m(self, sight: Sight, keyframes: Array) -> tuple[Array, Array]:
        """Where each matched keyframe puts the robot along the route, and the spread of that."""
        offsets = relative(sight.poses[0], np.zeros(3)) * ARC_SCALE
        tangents = self._tangents[keyframes]
        spreads_m = np.linalg.norm(sight.spreads[0] * ARC_SCALE * tangents, axis=1)
        # The tangent holds only close by: further off, the route may have bent.
        spreads_m += 0.15 * np.linalg.norm(offsets, axis=1)
        return self.arcs_m[keyframes] + (offsets * tangents).sum(1), spreads_m

    def frame_at(self, arc_m: float) -> int:
        return round(float(np.interp(arc_m, self.arcs_m, self.source_indices)))

    def arc_of_frame(self, frame: int) -> float:
        return float(np.interp(frame, self.source_indices, self.arcs_m))

    def _chain(self, model: Model) -> tuple[Array, Array]:
        """Each keyframe's arc, and the route's unit direction there in (x, y, scaled yaw)."""
        count = len(self.tokens)
        if count == 1:
            return np.zeros(1), np.array([[1.0, 0, 0]])
        parts = []
        for start in range(0, count, BATCH):
            batch = np.arange(start, min(start + BATCH, count))
            neighbours = np.clip(batch[:, None] + (-1, 1), 0, count - 1)
            sight = model.match(
                self.tokens[batch], self.tokens[neighbours], self.hfov_rad.repeat(len(batch))
            )
            parts.append(np.dstack([sight.poses, sight.spreads[..., 0], sight.near_logits]))
        matched = np.concatenate(parts)
        forward, backward = matched[:-1, 1], matched[1:, 0]
        # Each step is seen from both its ends, which cancels the matcher's bias.
        steps = (forward[:, :3] + relative(backward[:, :3], np.zeros(3))) / 2 * ARC_SCALE
        steps[:, 0], steps[:, 1] = np.abs(steps[:, 0]), 0  # Robots drive forward and turn.
        seen_m = np.linalg.norm(steps, axis=1)
        spreads_m, near_logits = (forward[:, 3:] + backward[:, 3:]).T / 2
        seen_m[near_logits < 0] = STEP_LIMITS_M[1]

        # Where the pictures say little, the teacher's usual pace says more, unless it was a pause.
        frames = np.diff(self.source_indices)
        paced_m = frames * np.median(seen_m / frames)
        weight = spreads_m**2 / (spreads_m**2 + (0.04 + 0.2 * paced_m) ** 2)
        weight[paced_m > seen_m + 4 * spreads_m] = 0
        lengths_m = np.clip(seen_m + weight * (paced_m - seen_m), *STEP_LIMITS_M)

        steps[:, 0] += 0.01
        tangents = np.pad(steps, ((1, 0), (0, 0))) + np.pad(steps, ((0, 1), (0, 0)))
        tangents /= np.linalg.norm(tangents, axis=1, keepdims=True)
        return np.concatenate([[0], lengths_m.cumsum()]), tangents


def blank_level(rgb: Array) -> float:
    """The brightness of a picture that shows nothing, or NaN if it shows something."""
    grey = thumbnail(rgb)
    level = float(grey.mean())
    return level if grey.std() < min(BLANK_LEVELS, 0.5 + 0.03 * level) else math.nan

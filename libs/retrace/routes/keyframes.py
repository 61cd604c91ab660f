"""Keyframes by visual change. It uses no model, so a route does not depend on one."""

import itertools
import math
from collections.abc import Iterable, Iterator

import cv2
import numpy as np

from retrace.geometry import Array
from retrace.routes.frames import Shot
from retrace.routes.pictures import resized

MIN_GAP_S = 0.19  # Five a second, jitter allowed for. In a hand, every frame of a video differs.
THUMBNAIL_PX = (32, 18)
KEYFRAME_SHIFT_PX = 0.4  # Of the thumbnail: about 0.1 m in a room, and less than a walker's stride.
STILL_SHIFT_PX = 0.1  # Below this, what differs is noise.
NOISE_LEVELS = 1.0  # Of 255, after shrinking. Keeps a blank wall's noise from counting as motion.


class Pace:
    """Which frames, given in order, are worth a look."""

    def __init__(self) -> None:
        self._due_s = -math.inf

    def is_due(self, time_s: float) -> bool:
        if due := time_s >= self._due_s:
            self._due_s = time_s + MIN_GAP_S
        return due


def select_keyframes(shots: Iterable[Shot]) -> Iterator[tuple[int, Array]]:
    """Yield (index, picture) for the first frame, each that has changed enough, and the last.

    A pause adds nothing, as each frame is compared with the last one kept.
    """
    kept: Array | None = None
    for index, shot, last in _candidates(shots):
        current = thumbnail(rgb := shot.picture())
        # The route ends where the recording did, so the last frame need only differ.
        needed_px = STILL_SHIFT_PX if last else KEYFRAME_SHIFT_PX
        if kept is None or apparent_shift_px(kept, current) >= needed_px:
            kept = current
            yield index, rgb


def _candidates(shots: Iterable[Shot]) -> Iterator[tuple[int, Shot, bool]]:
    """The frames worth a look, each with its index and whether it is the last."""
    pace = Pace()
    for index, (shot, following) in enumerate(itertools.pairwise(itertools.chain(shots, [None]))):
        if shot and (following is None or pace.is_due(shot.time_s)):
            yield index, shot, following is None


def thumbnail(rgb: Array) -> Array:
    grey = cv2.cvtColor(resized(rgb, *THUMBNAIL_PX), cv2.COLOR_RGB2GRAY).astype(np.float32)
    return cv2.GaussianBlur(grey + 1, (0, 0), 0.7)


def apparent_shift_px(before: Array, after: Array) -> float:
    """How far the picture moved: change over slope, which is the same for plain and busy views."""
    pair = np.stack([before, after])
    pair *= pair.mean() / pair.mean((1, 2), keepdims=True)  # A change of exposure is no motion.
    change = np.maximum(np.abs(pair[0] - pair[1]) - NOISE_LEVELS, 0).mean()
    slope = (np.abs(np.diff(pair, axis=1)).mean() + np.abs(np.diff(pair, axis=2)).mean()) / 2
    return float(change / (slope + 0.4 * NOISE_LEVELS))

"""Keyframes by visual change. It uses no model, so a route does not depend on one."""

from collections.abc import Iterable, Iterator

import cv2
import numpy as np

from retrace.geometry import Array
from retrace.routes.pictures import resized

THUMBNAIL_PX = (32, 18)
KEYFRAME_SHIFT_PX = 0.4  # Of the thumbnail: about 0.1 m in a room, and less than a walker's stride.
STILL_SHIFT_PX = 0.1  # Below this, what differs is noise.
NOISE_LEVELS = 1.0  # Of 255, after shrinking. Keeps a blank wall's noise from counting as motion.


def select_keyframes(frames: Iterable[Array]) -> Iterator[tuple[int, Array]]:
    """Yield (index, picture) for the first frame, each that has changed enough, and the last.

    A pause adds nothing, as each frame is compared with the last one kept.
    """
    kept: Array | None = None
    tail: tuple[int, Array] | None = None
    for index, rgb in enumerate(frames):
        current = thumbnail(rgb)
        shift_px = np.inf if kept is None else apparent_shift_px(kept, current)
        tail = None
        if shift_px >= KEYFRAME_SHIFT_PX:
            kept = current
            yield index, rgb
        elif shift_px >= STILL_SHIFT_PX:
            tail = index, rgb.copy()  # A camera may fill the same buffer again.
    if tail is not None:
        yield tail  # The route ends where the recording did.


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

"""Whether a picture can be driven on at all: a dead camera often keeps sending frames."""

import cv2
import numpy as np

from retrace.geometry import Array, arc_of
from retrace.routes.pictures import resized

GREY_PX = (64, 36)
BLANK_LEVELS = 2.0  # A picture whose deviation is under this, of 255, shows nothing.
GRAIN_LEVELS = 16  # Of mean deviation. Less is a grainy camera on a plain wall: a blank picture.
FROZEN_S = 0.7  # A base and a camera that are each a tick late still show motion within this.
# Commanded arc after which the picture must have changed at all, and by more than noise.
REPEATED_M, STALLED_M = 0.05, 0.18
STALLED_SHIFT_PX = 0.06


def small_grey(rgb: Array) -> Array:
    grey = cv2.cvtColor(resized(rgb, *GREY_PX), cv2.COLOR_RGB2GRAY).astype(np.float32)
    return cv2.GaussianBlur(grey + 1, (0, 0), 1.2)


def is_blank(grey: Array, margin: float = 1.0) -> bool:
    return bool(grey.std() < margin * min(BLANK_LEVELS, 0.5 + 0.03 * grey.mean()))


class CameraCheck:
    def __init__(self) -> None:
        self._level = 0.0  # Of the last picture that showed something.
        self._turned_to_wall = False
        self._sample: Array = np.zeros(0)
        self._anchor: Array = np.zeros(0)
        self._repeated, self._stalled = np.zeros(2), np.zeros(2)  # Seconds, and commanded arc.

    def fault(self, rgb: Array, moved: Array, dt_s: float) -> str:
        """What is wrong with the picture, or "". `moved` is the pose commanded since the last."""
        if is_noise(rgb):
            return "the picture is noise"
        sample, grey, moved_m = _sampled(rgb), small_grey(rgb), float(arc_of(moved))
        motion, level = (dt_s * (moved_m > 0), moved_m), float(grey.mean())
        repeated, self._sample = np.array_equal(sample, self._sample), sample
        self._repeated = (self._repeated + motion) * repeated
        if is_blank(grey):  # As a dead camera is, but so is a plain wall close up.
            usual = 0.4 * self._level < level < 2.5 * self._level
            if not (25 < level < 230 or (usual and 5 < level < 250)):
                return f"the picture is {'black' if level < 128 else 'white'}"
            if self._turned_to_wall:
                return ""
            if repeated:  # No working sensor is that even, twice.
                return "the picture is frozen"
        else:
            self._level, self._turned_to_wall = level, abs(moved[2]) > 0.05
            self._stalled += motion
            if not self._anchor.size or _shift_px(self._anchor, grey) > STALLED_SHIFT_PX:
                self._anchor, self._stalled = grey, np.zeros(2)
        if (self._repeated >= (FROZEN_S, REPEATED_M)).all():
            return "the picture is frozen"
        if (self._stalled >= (FROZEN_S, STALLED_M)).all():
            return "the picture does not change: the camera is frozen, or the wheels do not turn"
        return ""


def is_noise(rgb: Array) -> bool:
    """In noise, neighbouring pixels differ as much as any two."""
    sample = _sampled(rgb)
    deviation = np.abs(sample - sample.mean()).mean()
    neighbours = min(np.abs(np.diff(sample, axis=axis)).mean() for axis in (0, 1))
    return bool(deviation > GRAIN_LEVELS and neighbours > 1.15 * deviation)


def _sampled(rgb: Array) -> Array:
    stride = max(1, rgb.shape[1] // 80)
    return rgb[::stride, ::stride, 1].astype(np.int16)


def _shift_px(before: Array, after: Array) -> float:
    slope = sum(np.abs(np.diff(after, axis=axis)).mean() for axis in (0, 1))
    return float(np.abs(after - before).mean() / (slope + 1e-3))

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
    grey = resized(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), *GREY_PX).astype(np.float32)
    return cv2.GaussianBlur(grey + 1, (0, 0), 1.2)


def is_blank(grey: Array, margin: float = 1.0) -> bool:
    mean, deviation = (value.item() for value in cv2.meanStdDev(grey))
    return bool(deviation < margin * min(BLANK_LEVELS, 0.5 + 0.03 * mean))


class CameraCheck:
    def __init__(self) -> None:
        self._level = 0.0  # Of the last picture that showed something.
        self._turned_to_wall = False
        self._sample: Array = np.zeros(0)
        self._anchor: Array = np.zeros(0)
        self._repeated, self._stalled = np.zeros(2), np.zeros(2)  # Seconds, and commanded arc.

    def fault(self, rgb: Array, moved: Array, dt_s: float) -> str:
        """What is wrong with the picture, or "". `moved` is the pose commanded since the last."""
        if is_noise(sample := sampled(rgb)):
            return "the picture is noise"
        grey, moved_m = small_grey(rgb), float(arc_of(moved))
        motion, level = (dt_s * (moved_m > 0), moved_m), cv2.mean(grey)[0]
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


def is_noise(sample: Array) -> bool:
    """In noise, neighbouring pixels differ as much as any two."""
    deviation = _difference(sample, np.full_like(sample, cv2.mean(sample)[0]))
    return deviation > GRAIN_LEVELS and min(_slopes(sample)) > 1.15 * deviation


def sampled(rgb: Array) -> Array:
    stride = max(1, rgb.shape[1] // 80)
    return rgb[::stride, ::stride, 1].astype(np.float32)


def _shift_px(before: Array, after: Array) -> float:
    return _difference(before, after) / (sum(_slopes(after)) + 1e-3)


def _slopes(grey: Array) -> tuple[float, float]:
    return _difference(grey[1:], grey[:-1]), _difference(grey[:, 1:], grey[:, :-1])


def _difference(one: Array, other: Array) -> float:
    return cv2.norm(one, other, cv2.NORM_L1) / one.size

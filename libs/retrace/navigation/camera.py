"""Whether a picture can be driven on at all: a dead camera often keeps sending frames."""

import cv2
import numpy as np

from retrace.geometry import Array
from retrace.routes.pictures import resized

GREY_PX = (64, 36)
BLANK_LEVELS = 2.0  # A picture whose deviation is under this, of 255, shows nothing.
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
        self.blank = False  # The last picture showed nothing, as a plain wall close up does.
        self._level = 0.0  # Of the last picture that showed something.
        self._sample: Array = np.zeros(0)
        self._anchor: Array = np.zeros(0)
        self._repeated, self._stalled = np.zeros(2), np.zeros(2)  # Seconds, and commanded arc.

    def fault(self, rgb: Array, moved_m: float, dt_s: float) -> str:
        """What is wrong with the picture, or "". `moved_m` is the arc commanded since the last."""
        stride = max(1, rgb.shape[1] // 80)
        sample, grey = rgb[::stride, ::stride, 1].astype(np.int16), small_grey(rgb)
        repeated, self._sample = np.array_equal(sample, self._sample), sample
        self.blank, level = is_blank(grey), float(grey.mean())
        if _is_noise(sample):
            return "the picture is noise"
        if self.blank:
            usual = 0.4 * self._level < level < 2.5 * self._level
            if 25 < level < 230 or (usual and 5 < level < 250):
                return ""
            return f"the picture is {'black' if level < 128 else 'white'}"
        self._level = level

        motion = (dt_s * (moved_m > 0), moved_m)
        self._repeated = (self._repeated + motion) * repeated
        self._stalled += motion
        if not self._anchor.size or _shift_px(self._anchor, grey) > STALLED_SHIFT_PX:
            self._anchor, self._stalled = grey, np.zeros(2)
        if (self._repeated >= (FROZEN_S, REPEATED_M)).all():
            return "the picture is frozen"
        if (self._stalled >= (FROZEN_S, STALLED_M)).all():
            return "the picture does not change: the camera is frozen, or the wheels do not turn"
        return ""


def _is_noise(sample: Array) -> bool:
    """In noise, neighbouring pixels differ as much as any two."""
    deviation = np.abs(sample - sample.mean()).mean()
    neighbours = min(np.abs(np.diff(sample, axis=axis)).mean() for axis in (0, 1))
    return bool(deviation > 8 and neighbours > 1.15 * deviation)


def _shift_px(before: Array, after: Array) -> float:
    slope = sum(np.abs(np.diff(after, axis=axis)).mean() for axis in (0, 1))
    return float(np.abs(after - before).mean() / (slope + 1e-3))

"""The camera's clock, in terms of ours."""

import math

# Crystals drift apart by up to about this. A delay that grows any faster is seen.
DRIFT_S_PER_S = 2e-4


class CameraClock:
    """The quickest frame so far gives the offset, and a frame's age is how much slower it came.

    So a constant offset counts for nothing, but neither does a delay that was there from the start.
    """

    def __init__(self) -> None:
        self.offset_s = math.inf  # Our time less the camera's.
        self._stamp_s, self._arrival_s, self._age_s = -math.inf, -math.inf, 0.0
        self._stepped_offset_s: float | None = None

    def captured_s(self, stamp_s: float, now_s: float) -> float | None:
        """When a frame that arrives now was taken. None if it is not a new frame."""
        if stamp_s == 0:  # The driver does not stamp its frames.
            return now_s
        if not math.isfinite(stamp_s) or stamp_s == self._stamp_s:
            return None
        seen_s, went_back = now_s - stamp_s, stamp_s < self._stamp_s
        self.offset_s += DRIFT_S_PER_S * min(now_s - self._arrival_s, 3600)
        self._stamp_s, self._arrival_s = stamp_s, now_s
        # A stamp that goes back is a stray frame or a clock that was set. The next one tells which.
        stepped_s, self._stepped_offset_s = self._stepped_offset_s, None
        if went_back:
            self._stepped_offset_s = seen_s - self._age_s
            return None
        usual_s = seen_s - self._age_s
        if stepped_s is not None and abs(usual_s - stepped_s) < abs(usual_s - self.offset_s):
            self.offset_s = stepped_s
        self.offset_s = min(self.offset_s, seen_s)
        self._age_s = seen_s - self.offset_s
        return now_s - self._age_s

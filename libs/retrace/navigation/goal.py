"""When to say `arrived`: after driving up to the goal, and seeing it for several frames."""

import math

from retrace.navigation.trust import JUMP_M
from retrace.routes.recordings import FRAME_PERIOD_S

MIN_APPROACH_M = 0.2
# An estimate that moves JUMP_M at once, or this far out of sight, did not drive there.
UNSEEN_JUMP_M = 0.5
OVERSHOOT_M = 0.3
ZONE_M, STOP_M = 0.15, 0.025
EVIDENCE_S = 0.7
PATIENCE_S = 2.5  # In the zone this long, it is as close as it will get.
BRAKING_HZ = 1.8


class Goal:
    def __init__(self, length_m: float) -> None:
        # A route, or a part of one, that is shorter than the zone asks for no approach.
        self._approach_m = min(MIN_APPROACH_M, length_m / 2) if length_m > ZONE_M else -math.inf
        self._remaining_m = self._farthest_m = -math.inf
        self._in_zone_s, self._jump_m = 0.0, JUMP_M

    def observe(self, remaining_m: float, dt_s: float, *, seen: bool = True) -> None:
        """Unless `seen`, the distance is only reckoned, and that is not enough to arrive on."""
        before_m, self._remaining_m = self._remaining_m, remaining_m
        if abs(self._remaining_m - before_m) > self._jump_m:
            self._farthest_m = self._remaining_m
        self._jump_m = JUMP_M
        self._farthest_m = max(self._farthest_m, self._remaining_m)
        in_zone = seen and self.ahead and self._remaining_m < ZONE_M
        # However long the gap before it, one frame is one frame's evidence.
        self._in_zone_s = self._in_zone_s + min(dt_s, FRAME_PERIOD_S) if in_zone else 0.0

    def lose_sight(self) -> None:
        self._in_zone_s, self._jump_m = 0.0, UNSEEN_JUMP_M

    @property
    def ahead(self) -> bool:
        """False past the goal, or at it with no approach: that may be a look-alike place."""
        return self._farthest_m >= self._approach_m and self._remaining_m > -OVERSHOOT_M

    @property
    def reached(self) -> bool:
        return self._in_zone_s >= (EVIDENCE_S if self._remaining_m < STOP_M else PATIENCE_S)

    @property
    def speed_limit_m_s(self) -> float:
        return max(0.0, BRAKING_HZ * self._remaining_m)

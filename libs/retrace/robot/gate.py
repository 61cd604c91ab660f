"""The last thing before the wheels. Time is an argument, so that any sequence can be tested."""

import math

from retrace.navigation.control import STILL, RobotProfile, Twist
from retrace.navigation.navigator import COMMAND_TTL_S

PERIOD_S = 0.05  # How often `output` is sent to the base.
COMMAND_LIFE_S = COMMAND_TTL_S - PERIOD_S  # What is sent holds until the next is.
BURST = 6  # Zeros, in case some are lost. Then silence, which leaves the base to the joystick.


class Gate:
    """While it is open it gives the latest command, or zero once that has expired."""

    def __init__(self, robot: RobotProfile) -> None:
        self._robot, self._open, self._zeros_left = robot, False, BURST
        self._wanted = self._sent = STILL
        self._expire_s = self._sent_s = self._halted_s = -math.inf

    def open(self, now_s: float) -> None:
        self._open = True
        self.halt(now_s)

    def close(self) -> None:
        self._open, self._zeros_left = False, BURST

    def halt(self, now_s: float) -> None:
        """Drop the command, and refuse any that comes of a picture taken before now."""
        self._expire_s, self._halted_s = -math.inf, now_s

    def submit(self, twist: Twist, captured_s: float, now_s: float) -> None:
        """A command lives from its picture's capture, so slow work cannot make it look fresh."""
        sound = all(map(math.isfinite, twist)) and self._halted_s <= captured_s <= now_s
        self._wanted, self._expire_s = twist, captured_s + COMMAND_LIFE_S if sound else -math.inf

    def output(self, now_s: float) -> Twist | None:
        """What to send now, or None for nothing. Stops are at once, and all else is ramped."""
        dt_s, self._sent_s = min(max(now_s - self._sent_s, 0), PERIOD_S), now_s
        if self._open and now_s <= self._expire_s and self._wanted != STILL:
            self._sent = self._robot.ramp(self._sent, self._wanted, dt_s)
            return self._sent
        self._sent = STILL
        if not self._open:
            if not self._zeros_left:
                return None
            self._zeros_left -= 1
        return STILL

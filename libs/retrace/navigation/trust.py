"""Whether to believe the localiser: a running sum of evidence, held between 0 and FULL.

It takes much to gain and little to keep. A search tries the whole route, where something always
looks alike; tracking tries only the next few keyframes.
"""

import math

from retrace.routes.recordings import FRAME_PERIOD_S

FULL, TRUSTED_FROM = 6.0, 4.0
# The evidence that a frame must bring for the sum to rise.
KEEP_BAR, GAIN_BAR = -1.5, 4.2
HINTED_GAIN_BAR = 2.0  # Where the robot was expected to be.
SEQUENCE_GAIN_BAR = 0.0  # Place after place has matched in order, which look-alikes do not.
SUDDEN_FALL = 6.0  # From the recent evidence: the robot was carried off, or its view is hidden.
STOP_BELOW = -3.0  # One frame this poor stops the robot, however much trust it has.
PLAUSIBLE_FROM = -3.8  # Too little to drive on, but the guess is worth keeping and telling.
STRIDE_M, JUMP_M = 0.25, 3.0


def weigh_evidence(near_logit: float, appearance_score: float, route_m: float) -> float:
    """Above 0 this is more likely the place than not. Each judge covers the other's faults."""
    # A short route has too little variety for appearance, which is measured against it.
    variety = min(1.0, route_m / 3)
    appearance = min(max(4 * math.log(appearance_score / 0.095), -2.5), 5)
    return variety * appearance + (1 - 0.5 * variety) * min(max(near_logit - 4, -10), 6)


class Trust:
    def __init__(self) -> None:
        self.held = self.may_drive = False
        self._sum, self._recent_evidence, self._recent_strides = 0.0, PLAUSIBLE_FROM, 0.0

    @property
    def confidence(self) -> float:
        return self._sum / FULL

    @property
    def plausible(self) -> bool:
        return self.held or self._recent_evidence > PLAUSIBLE_FROM

    def drop(self) -> None:
        self._sum, self.held, self.may_drive = 0.0, False, False

    def coast(self) -> None:
        """For a frame that says nothing either way."""
        self._recent_evidence, self.may_drive = min(self._recent_evidence, 0.0), self.held

    def add(self, evidence: float, advance_m: float, dt_s: float, *, hinted: bool) -> None:
        """`advance_m` is how far the estimate moved with this frame."""
        self._recent_strides += 0.25 * ((STRIDE_M < advance_m < JUMP_M) - self._recent_strides)
        if evidence < min(HINTED_GAIN_BAR, self._recent_evidence - SUDDEN_FALL):
            self.drop()
        if self.held:
            bar = KEEP_BAR
        elif self._recent_strides > 0.55:  # Three in a row, and no one jump.
            bar = SEQUENCE_GAIN_BAR
        else:
            bar = HINTED_GAIN_BAR if hinted else GAIN_BAR
        if not self.held and abs(advance_m) >= JUMP_M:
            self._sum = 0.0  # It was evidence for another place.
        # Frames that come faster than 4 Hz repeat each other, and bring no more evidence.
        weight = min(1.0, dt_s / FRAME_PERIOD_S)
        self._recent_evidence += 0.25 * weight * (max(evidence, -6) - self._recent_evidence)
        self._sum = min(max(self._sum + weight * (evidence - bar), 0.0), FULL)
        self.held = self._sum > 0 if self.held else self._sum >= TRUSTED_FROM
        self.may_drive = self.held and evidence > STOP_BELOW

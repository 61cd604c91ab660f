"""The robot's pose beside the route, from its commands and the matcher: a Kalman filter.

It smooths poor matches, and carries the robot through moments when it sees nothing that was taught.
The frame is the survey's chain of keyframes, which is right only over the next metre or two.
"""

import numpy as np

from retrace.geometry import Array, compose, relative
from retrace.navigation.model import Sight

SCALE_LIMITS, SCALE_SPREAD = (0.25, 2.0), 0.35
# Variance for each metre driven: position, heading and scale. And of heading, for each radian.
PER_M = np.array([0.07, 0.07, 0.06, 0.08]) ** 2
PER_RAD = 0.04**2
# A frame's error in position is much like the last one's, so it counts for less than it claims.
CAUTION = np.array([4.0, 4.0, 1.0])


class Reckoner:
    def __init__(self) -> None:
        self.pose = np.zeros(3)
        # Chain metres for each metre driven. A wide, bare space makes steps look far too short.
        self.scale = 1.0
        self._covariance = np.diag([1, 1, 1, SCALE_SPREAD**2])
        self._turn_rad = 0.0

    @property
    def spread_m(self) -> float:
        return float(np.sqrt(self._covariance[0, 0] + self._covariance[1, 1]) / self.scale)

    def forget(self, pose: Array) -> None:
        self.pose, self._covariance = pose, np.diag([1, 1, 1, max(self._covariance[3, 3], 0.01)])

    def move(self, moved: Array) -> Array:
        before, self.pose = self.pose, compose(self.pose, moved * (self.scale, self.scale, 1))
        step_m, jacobian = (self.pose - before)[:2], np.eye(4)
        jacobian[:2, 2], jacobian[:2, 3] = (-step_m[1], step_m[0]), step_m / self.scale
        noise = PER_M * np.hypot(*moved[:2])
        # A base answers late, so its heading is least sure just after the command has changed.
        noise[2] += PER_RAD * abs(moved[2]) + (0.25 * (moved[2] - self._turn_rad)) ** 2
        self._covariance = jacobian @ self._covariance @ jacobian.T + np.diag(noise)
        self._turn_rad = moved[2]
        return self.pose

    def see(
        self, keyframes: Array, seen: Array, spreads: Array, near_logits: Array, weight: float
    ) -> None:
        """`seen` are the keyframes' poses in the robot's frame."""
        errors = relative(self.pose, compose(keyframes, relative(seen, np.zeros(3))))
        variances = (spreads * (1 + np.exp(-np.maximum(near_logits[:, None], -6) / 2))) ** 2
        # An error in a keyframe's heading moves the robot sideways, by its distance.
        variances[:, :2] += seen[:, 1::-1] ** 2 * (variances[:, 2:] + 0.04**2)
        # It sees too little of a large offset to the side, and must not talk the robot out of one.
        aside_m = np.abs(relative(keyframes, self.pose)[:, 1]).min()
        variances[:, 1] += max(0.0, aside_m - 0.12) ** 2
        shares = 1 / variances
        shares /= shares.sum(0)
        error = (shares * errors).sum(0)
        variance = (shares * (variances + (errors - error) ** 2)).sum(0) * CAUTION / weight

        cos, sin = np.cos(self.pose[2]), np.sin(self.pose[2])
        axes = np.array([[cos, sin, 0, 0], [-sin, cos, 0, 0], [0, 0, 1, 0]])
        expected = (axes @ self._covariance @ axes.T).diagonal() + variance
        # A great surprise means that the robot did not move as it was told.
        self._covariance += axes.T @ np.diag(np.maximum(error**2 / (4, 4, 2) - expected, 0)) @ axes
        shared = self._covariance @ axes.T
        gain = shared @ np.linalg.inv(axes @ shared + np.diag(variance))
        change = gain @ error
        self.pose = self.pose + change[:3]
        self.scale = min(max(self.scale + float(change[3]), SCALE_LIMITS[0]), SCALE_LIMITS[1])
        covariance = self._covariance - gain @ shared.T
        self._covariance = (covariance + covariance.T) / 2  # Or rounding would make it negative.


def unbiased(sight: Sight) -> tuple[Array, Array]:
    """Poses and spreads. The matcher shrinks distances, when unsure toward a keyframe ahead."""
    seen, spreads = sight.poses[0], sight.spreads[0]
    ahead_m = min(max(0.15 * (float(spreads[:, 0].min()) - 0.05), 0), 0.15)
    gains = (0.85, 0.75, 1)
    return (seen - (ahead_m, 0, 0)) / gains, spreads / gains

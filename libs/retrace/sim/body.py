"""A round robot that moves kinematically, with noise, and stops at what it touches."""

from dataclasses import dataclass

import numpy as np

from retrace.geometry import Array, advance
from retrace.sim.floor import FloorMap


@dataclass(frozen=True)
class Body:
    floor: FloorMap
    radius_m: float
    speed_noise: float = 0.0  # A share of the speed, drawn afresh each step.
    yaw_rate_noise_rad_s: float = 0.0

    def touches(self, poses: Array) -> bool:
        return bool((self.floor.clearance_at(poses) < self.radius_m).any())

    def move(
        self, pose: Array, twist: Array, dt_s: float, rng: np.random.Generator
    ) -> tuple[Array, bool]:
        """Return the next pose, and whether the robot hit something and so stayed where it was."""
        if not twist.any():
            return pose, False
        speed = twist[0] * rng.normal(1, self.speed_noise)
        noisy = np.array([speed, rng.normal(twist[1], self.yaw_rate_noise_rad_s)])
        # Check along the way too, so that no step is long enough to pass through a wall.
        checks = 1 + int(abs(speed) * dt_s / 0.04)
        way = advance(pose, np.arange(1, checks + 1)[:, None] / checks * noisy, dt_s)
        return (pose, True) if self.touches(way) else (way[-1], False)

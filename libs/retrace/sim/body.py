"""A round robot that moves kinematically, with noise, and stops at what it touches."""

from dataclasses import dataclass

import numpy as np

from retrace.geometry import Array, advance, compose
from retrace.sim.actuation import Actuation
from retrace.sim.floor import FloorMap

CHECK_M = 0.04  # Along a move, so that no step is long enough to pass through a wall.
GLANCES_RAD = np.radians([0, 30, -30, 60, -60])


@dataclass(frozen=True)
class Body:
    floor: FloorMap
    radius_m: float
    speed_noise: float = 0.0  # A share of the speed, drawn afresh each step.
    yaw_rate_noise_rad_s: float = 0.0
    actuation: Actuation | None = None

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
        checks = 1 + int(abs(speed) * dt_s / CHECK_M)
        shares = np.arange(1, checks + 1)[:, None] / checks
        way = advance(pose, shares * noisy, dt_s)
        if self.actuation:
            commanded = np.array([twist[0], 0, twist[1]]) * dt_s
            way = compose(way, shares * self.actuation.error(commanded, rng))
        return (pose, True) if self.touches(way) else (way[-1], False)

    def slide(self, pose: Array, step: Array) -> Array:
        """The pose after a step that glances off what it meets, or only turns if it is head on."""
        moves = complex(*step[:2]) * np.exp(1j * GLANCES_RAD) * np.cos(GLANCES_RAD)
        checks = 1 + int(abs(moves[0]) / CHECK_M)
        points = moves[:, None] * np.arange(1, checks + 1) / checks
        ways = compose(pose, np.dstack([points.real, points.imag, np.full(points.shape, step[2])]))
        clear = (self.floor.clearance_at(ways) >= self.radius_m).all(1)
        return ways[clear.argmax(), -1] if clear.any() else pose + step * (0, 0, 1)

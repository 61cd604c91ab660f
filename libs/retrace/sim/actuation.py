"""Wheels and odometry that err, as Active Neural SLAM measured and as RobustNav supposes.

A step is (x_m, y_m, yaw_rad), seen from the pose before it.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.random import Generator

from retrace.geometry import Array, compose

FORWARD, LEFT, RIGHT = range(3)
STEP_M, TURN_RAD = 0.25, math.radians(10)
COMMANDED_STEPS = np.array([[STEP_M, 0, 0], [0, 0, TURN_RAD], [0, 0, -TURN_RAD]])
BIASES_M, BIASES_DEG = (0.05, 0.10, 0.15), (1.7, 3.3, 5.0)
SPREAD = np.array([0.1, 0.1, math.radians(3.3)])

ActuationKind = Literal["none", "mixtures", "bias", "stochastic", "drift", "all"]

# For each action, its Gaussians: a weight, three means and three deviations, in mm and degrees.
Mixture = tuple[tuple[float, ...], ...]
MOTION_MIXTURES: tuple[Mixture, ...] = (
    ((0.580, 245.0, -2.2, -0.012, 3.7, 2.6, 0.006), (0.420, 246.5, -1.8, -0.005, 3.3, 2.6, 0.006)),
    ((0.569, -1.5, 20.1, 11.516, 1.9, 1.6, 0.324), (0.431, -1.6, 19.0, 10.929, 2.1, 1.4, 0.265)),
    ((1.0, -0.8, -19.5, -11.090, 2.3, 1.5, 0.484),),
)
SENSOR_MIXTURES: tuple[Mixture, ...] = (
    ((0.845, 1.0, -1.1, 0.0, 2.5, 2.3, 0.002), (0.155, 3.8, 0.0, -0.001, 2.9, 2.2, 0.002)),
    ((1.0, 2.0, 19.6, 0.198, 1.4, 1.6, 0.084),),
    ((0.561, 1.7, -19.3, -0.039, 1.4, 1.6, 0.067), (0.439, 2.3, -19.5, 0.068, 1.5, 1.4, 0.061)),
)


def actions_in(steps: Array) -> Array:
    """How many forward, left and right actions each free motion is worth."""
    turns = steps[..., 2] / TURN_RAD
    return np.stack([steps[..., 0] / STEP_M, turns.clip(0), (-turns).clip(0)], axis=-1)


@dataclass(frozen=True)
class Actuation:
    """What one robot's wheels make of a command. By default, exactly what was asked."""

    forward_bias_m: float = 0.0
    turn_bias_rad: float = 0.0  # Positive overshoots, to either side.
    stochastic: bool = False
    drift_rad: float = 0.0  # It swerves by this before each forward step.
    mixtures: bool = False  # The motions of a real LoCoBot, in place of all the above.

    @classmethod
    def draw(cls, kind: ActuationKind, rng: Generator) -> "Actuation":
        """Stochastic bias comes on top of a constant one. Only under "all" may drift be nil."""
        sign = int(rng.choice([-1, 1])) * (kind in ("bias", "stochastic", "all"))
        sides = {"drift": (-1, 1), "all": (-1, 0, 1)}.get(kind, (0,))
        return cls(
            forward_bias_m=sign * float(rng.choice(BIASES_M)),
            turn_bias_rad=sign * math.radians(rng.choice(BIASES_DEG)),
            stochastic=kind in ("stochastic", "all"),
            drift_rad=TURN_RAD * int(rng.choice(sides)),
            mixtures=kind == "mixtures",
        )

    def step(self, action: int, rng: Generator) -> Array:
        """The motion that one action attempts."""
        if self.mixtures:
            return _sample(MOTION_MIXTURES[action], rng)
        x_m, y_m, yaw_rad = rng.normal(0, SPREAD) * self.stochastic
        if action == FORWARD:
            ahead = np.array([STEP_M + self.forward_bias_m + x_m, y_m, 0])
            return compose(np.array([0, 0, self.drift_rad]), ahead)
        side = 1 if action == LEFT else -1
        return np.array([0, 0, side * (TURN_RAD + self.turn_bias_rad) + yaw_rad])

    def error(self, commanded: Array, rng: Generator) -> Array:
        """What it adds to a motion of any size. Bias and variance grow with the motion."""
        total = np.zeros(3)
        for action, count in enumerate(actions_in(commanded)):
            first, second = (self.step(action, rng) - COMMANDED_STEPS[action] for _ in range(2))
            # Two draws: half their sum keeps the mean, and their difference has none.
            spread = math.sqrt(max(abs(count) - count**2 / 2, 0) / 2)
            total += count * (first + second) / 2 + spread * (first - second)
        return total


@dataclass(frozen=True)
class Odometer:
    level: float = 0.0  # Times the sensor mixtures.
    blind: bool = False  # It reports what was commanded, as a robot with no encoders must.
    signs: tuple[float, ...] = (1.0,) * 9  # Of the error, by action and axis.

    @classmethod
    def random(cls, rng: Generator) -> "Odometer":
        return cls(rng.uniform(0, 5), signs=tuple(rng.choice([-1.0, 1.0], 9)))

    def read(self, action: int, true_step: Array, rng: Generator) -> Array:
        error = _sample(SENSOR_MIXTURES[action], rng) * self.signs[3 * action : 3 * action + 3]
        return (COMMANDED_STEPS[action] if self.blind else true_step) + self.level * error


def _sample(mixture: Mixture, rng: Generator) -> Array:
    gaussian = mixture[0] if rng.random() < mixture[0][0] else mixture[-1]
    return rng.normal(gaussian[1:4], gaussian[4:]) * (1e-3, 1e-3, math.pi / 180)

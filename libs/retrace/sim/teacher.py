"""The simulated person who drives a route once."""

from dataclasses import dataclass

import numpy as np

from retrace.geometry import Array, length_m
from retrace.sim.body import Body
from retrace.sim.oracle import Oracle, Track
from retrace.sim.planner import Planner

MAX_STEPS = 500
ATTEMPTS = 40
SMOOTH_DRIVER = Oracle(look_ahead_m=0.4, heading_ahead_m=0.35, pivots=False)


@dataclass(frozen=True)
class Teacher:
    length_m: tuple[float, float] = (5.0, 25.0)
    legs: int = 1
    start_turn_rad: float = 0.0  # How far it turns on the spot before it sets off.
    style: Oracle = SMOOTH_DRIVER

    def drive(self, planner: Planner, body: Body, rng: np.random.Generator) -> Array | None:
        """Poses at 4 Hz along a random route that it finished untouched. None if it finds none."""
        for _ in range(ATTEMPTS):
            corners_m = planner.random_path(rng, self.length_m, self.legs)
            if corners_m is None:
                continue
            poses = self.style.drive(Track.through(corners_m, self.start_turn_rad), MAX_STEPS)
            if (
                poses is not None
                and length_m(poses) >= self.length_m[0]
                and not body.touches(poses)
            ):
                return poses
        return None

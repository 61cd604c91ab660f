"""The simulated person who drives a route once."""

import math
from dataclasses import dataclass

import numpy as np

from retrace.geometry import Array, length_m
from retrace.navigation.pursuit import Track
from retrace.sim.body import Body
from retrace.sim.oracle import Oracle
from retrace.sim.planner import Planner
from retrace.sim.pointnav import Episode

MAX_STEPS = 500  # For each 25 m.
ATTEMPTS = 40
MIN_EPISODE_M = 0.8
SMOOTH_DRIVER = Oracle(look_ahead_m=0.4, heading_ahead_m=0.35, pivots=False)


@dataclass(frozen=True)
class Teacher:
    length_m: tuple[float, float] = (5.0, 25.0)
    legs: int = 1  # With more, it goes by way of other random places, as people do.
    start_turn_rad: float = 0.0  # How far it turns on the spot before it sets off.
    style: Oracle = SMOOTH_DRIVER
    homecomings: int = 0  # It drives its legs and then back to the start, this many times.
    total_m: float = 0.0  # It drives leg after leg until it has gone this far.
    sharp: bool = False  # Only a route with a turn of over 90 degrees will do.

    def drive(
        self, planner: Planner, body: Body, rng: np.random.Generator, episode: Episode | None = None
    ) -> Array | None:
        """Poses at 4 Hz along a route that it finished untouched. None if it finds none.

        The route is random, or else the episode's: one leg of any length, from its start heading.
        """
        if episode is not None:
            return self._drive_episode(planner, body, episode)
        least_m = max(self.length_m[0], self.total_m)
        for _ in range(ATTEMPTS):
            if (corners_m := self._corners_m(planner, rng)) is None:
                continue
            if (poses := self._follow(corners_m, self.start_turn_rad, body, least_m)) is not None:
                return poses
        return None

    def _drive_episode(self, planner: Planner, body: Body, episode: Episode) -> Array | None:
        start_m, goal_m = np.array(episode[:2]), np.array([episode.goal_x_m, episode.goal_y_m])
        if not episode.level or (corners_m := planner.between(start_m, goal_m)) is None:
            return None
        x_m, y_m = corners_m[1] - corners_m[0]
        turn_rad = math.remainder(math.atan2(y_m, x_m) - episode.yaw_rad, math.tau)
        return self._follow(corners_m, turn_rad, body, MIN_EPISODE_M)

    def _follow(
        self, corners_m: Array, turn_rad: float, body: Body, least_m: float
    ) -> Array | None:
        max_steps = round(MAX_STEPS * max(1, length_m(corners_m) / 25))
        poses = self.style.drive(Track.through(corners_m, turn_rad), max_steps)
        if poses is None or body.touches(poses) or length_m(poses) < least_m:
            return None
        turns_rad = np.abs(poses[12:, 2] - poses[:-12, 2])  # In three seconds.
        return poses if not self.sharp or turns_rad.max(initial=0) > np.pi / 2 else None

    def _corners_m(self, planner: Planner, rng: np.random.Generator) -> Array | None:
        start = here = planner.random_place(rng)
        span_m = self.length_m[0] / self.legs, self.length_m[1] / self.legs
        paths_m: list[Array] = []
        # Driving rounds the corners off, and so comes out shorter than the plan.
        while len(paths_m) < max(self.legs, self.homecomings * (self.legs + 1)) or (
            sum(map(length_m, paths_m)) < 1.08 * self.total_m
        ):
            if self.homecomings and len(paths_m) % (self.legs + 1) == self.legs:
                path_m, here = planner.leg(here, start), start
            elif leg := planner.random_leg(rng, here, span_m):
                path_m, here = leg
            else:
                return None
            paths_m.append(path_m)
        return np.concatenate([paths_m[0], *(path_m[1:] for path_m in paths_m[1:])])

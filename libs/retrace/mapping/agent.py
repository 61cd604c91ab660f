"""The Active Neural SLAM agent: it maps, tracks its pose, picks goals, plans and steers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from retrace.geometry import Array, arc_along, compose
from retrace.mapping.corrector import PoseCorrector
from retrace.mapping.maps import GlobalMap
from retrace.mapping.planner import GRID_M, Chart
from retrace.mapping.rover import Rover
from retrace.mapping.runs import Run
from retrace.sim.actuation import FORWARD, LEFT, RIGHT, STEP_M

GOAL_STEPS = 25
REACHED_M, LOOK_BACK_M = 0.3, 1.5
STRAIGHT_RAD = math.radians(15)
OUTBOUND_SHARE = 0.4  # Of a round trip's steps.

Steer = Callable[[Array, float, float], int]  # Picture, bearing, distance to go: an action.


def steer_by_bearing(_rgb: Array, bearing_rad: float, _distance_m: float) -> int:
    return FORWARD if abs(bearing_rad) <= STRAIGHT_RAD else LEFT if bearing_rad > 0 else RIGHT


@dataclass(frozen=True)
class Parts:
    """What an agent is built of. By default, the parts that need no training."""

    mapper: Callable[[Array], Array] | None = None  # From RGB. Without one, depth is projected.
    goal: Callable[["Agent"], Array] | None = None  # Without one, it goes to frontiers.
    steering: Callable[[], Steer] = lambda: steer_by_bearing  # Made anew for each drive.
    replan_steps: int = 4


class Agent:
    """`explore` and `round_trip` drive it, and yield after each step."""

    def __init__(
        self, rover: Rover, parts: Parts, corrector: PoseCorrector, rng: Generator
    ) -> None:
        self.rover, self.rng, self._parts, self._steer = rover, rng, parts, parts.steering()
        self._maps = [self._see()]
        self._follower = corrector.follow(self._maps[0])
        self.poses = [np.zeros(3)]  # As it believes them to be.
        self.map = GlobalMap(self._maps, self.poses)
        self._odometry: list[Array] = []
        self._actions: list[int] = []
        self._strides_m: list[float] = []
        self._bumps_m, self._tried_m = np.zeros((2, 0, 2))
        self._stuck = self._turn = 0

    def run(self) -> Run:
        actions = np.eye(3)[self._actions]
        return Run(np.array(self._maps), np.array(self._odometry), actions, self._turn)

    def explore(self) -> Iterator[None]:
        while True:
            if self._parts.goal:
                goal_m = self._parts.goal(self)
            else:
                goal_m = self._chart().frontier(self._tried_m, self.rng)
            for count, done in enumerate(self._go(goal_m), 1):
                yield
                if done:
                    self._tried_m = np.vstack([self._tried_m[-10:], goal_m])
                if done or count == GOAL_STEPS:
                    break

    def round_trip(self, steps: int) -> Iterator[None]:
        """Explore, turn about, and go back by the places that it believes it came through."""
        for _ in zip(range(round(OUTBOUND_SHARE * steps)), self.explore(), strict=False):
            yield
        way = np.array(self.poses[::-1])
        side = int(self.rng.choice([LEFT, RIGHT]))  # One side alone would hide the other's error.
        while (turned_rad := abs(self.poses[-1][2] - way[0, 2])) < math.pi:
            if turned_rad < math.pi / 2:
                self._turn = len(self._maps)
            self._act(side)
            yield
        gone_m = arc_along(way * (1, 1, 0))
        marks = np.searchsorted(gone_m, np.arange(LOOK_BACK_M, gone_m[-1], LOOK_BACK_M))
        for mark in (*marks, -1):
            for done in self._go(way[mark, :2], REACHED_M if mark < 0 else 2 * REACHED_M):
                yield
                if done:
                    break

    def _go(self, goal_m: Array, near_m: float = REACHED_M) -> Iterator[bool]:
        """Step toward a goal for ever, and say after each step whether it is there."""
        while True:
            plan = self._chart().plan(goal_m)
            for _ in range(self._parts.replan_steps):
                bearing_rad, distance_m = plan.way(self.poses[-1])
                bumped = self._act(self._steer(self.rover.rgb, bearing_rad, distance_m))
                yield distance_m < near_m
                if bumped:
                    break

    def _act(self, action: int) -> bool:
        step = self.rover.act(action)
        self._maps.append(self._see())
        self._odometry.append(step)
        self._actions.append(action)
        self.poses.append(self._follower.step(step, np.eye(3)[action], self._maps[-1]))
        self.map.add(self._maps[-1], self.poses[-1])
        return action == FORWARD and self._note_bump(math.hypot(step[0], step[1]))

    def _note_bump(self, stride_m: float) -> bool:
        """Mark an obstacle ahead after a short step, and a wider one for each more in a row."""
        # Biased wheels may never make a full step, so judge by their usual one.
        short = stride_m < 0.3 * np.median([STEP_M, *self._strides_m[-50:]])
        self._stuck = self._stuck + 1 if short else 0
        if not short:
            self._strides_m.append(stride_m)
            return False
        across = np.arange(1 - min(self._stuck, 3), min(self._stuck, 3))
        patch = np.array([(x, y, 0) for x in (1.5, 2.5) for y in across]) * GRID_M
        self._bumps_m = np.vstack([self._bumps_m, compose(self.poses[-1], patch)[:, :2]])
        return True

    def _see(self) -> Array:
        mapper = self._parts.mapper
        return mapper(self.rover.rgb) if mapper else self.rover.depth_map

    def _chart(self) -> Chart:
        return Chart(self.map, np.array(self.poses), self._bumps_m)

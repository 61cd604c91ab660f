"""One trial: teach a route in the simulator, then let the Navigator repeat it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from scipy.spatial import KDTree

from retrace.geometry import Array, length_m
from retrace.navigation.localiser import Fix, Motion
from retrace.navigation.locating import read_route
from retrace.navigation.model import Model, window
from retrace.navigation.navigator import Navigator, State, Step
from retrace.navigation.pursuit import SAMPLE_M, Track
from retrace.navigation.subgoals import Nodes, next_node
from retrace.routes import pictures
from retrace.routes.recordings import FRAME_PERIOD_S
from retrace.routes.route import Route
from retrace.sim.scene import Camera

Outcome = Literal["success", "false_arrival", "collision", "gave_up", "timeout"]
GOAL_RADIUS_M = 0.4
# A robot that has stood this long will see nothing new: only people move, and not for long.
GIVE_UP_S = {State.LOST: 3.0, State.NO_CAMERA: 3.0, State.BLOCKED: 15.0}


@dataclass(frozen=True)
class Rules:
    """By default, camera only. `PAPER_RULES` are FAINT's."""

    radius_m: float = 0.18
    speed_noise: float = 0.1
    yaw_rate_noise_rad_s: float = 0.05
    start_offset_m: float = 0.1
    start_offset_rad: float = math.radians(10)
    oracle_subgoals: bool = False
    camera: Camera = field(default_factory=lambda: Camera(width_px=256, height_px=144))


PAPER_RULES = Rules(0.1, 0.0, 0.0, 0.0, 0.0, oracle_subgoals=True)
PAPER_STEPS = 500


@dataclass(frozen=True)
class Errand:
    """Which part of the taught recording a robot is to drive, and with what."""

    start: int
    goal: int
    hfov_deg: float | None = None
    robot: str = "turtlebot4"
    drop_share: float = 0.0
    least_m: float = 0.0  # To arrive having driven less is to have cut a loop short.

    @property
    def reverse(self) -> bool:
        return self.goal < self.start


@dataclass(frozen=True)
class Film:
    route: Route
    jpegs: list[bytes]
    steps: list[Step]


@dataclass(frozen=True)
class Trial:
    outcome: Outcome
    taught_poses: Array
    driven_poses: Array
    film: Film | None

    @property
    def stop_error_m(self) -> float:
        return math.dist(self.driven_poses[-1, :2], self.taught_poses[-1, :2])

    @property
    def spl(self) -> float:
        """Success weighted by path length. The taught route is a shortest path."""
        shortest_m = length_m(self.taught_poses)
        return (
            (self.outcome == "success") * shortest_m / max(shortest_m, length_m(self.driven_poses))
        )

    @property
    def cross_track_m(self) -> Array:
        return np.asarray(
            KDTree(Track(self.taught_poses).poses[:, :2]).query(self.driven_poses[:, :2])[0]
        )


class Robot(Protocol):
    """A simulated robot that has been taught a route, here or in another process."""

    route: Route
    taught_poses: Array
    errand: Errand
    pose: Array

    def look(self) -> Array: ...

    def move(self, twist: Array) -> bool:
        """Hold a twist for one tick. True if it hit something, and so stayed where it was."""


def navigator_for(robot: Robot, model: Model, rules: Rules) -> Navigator:
    errand = robot.errand
    route = _TrueLocaliser(robot, model) if rules.oracle_subgoals else robot.route
    return Navigator(
        route,
        errand.hfov_deg,
        errand.robot,
        model=model,
        goal_frame=errand.goal,
        reverse=errand.reverse,
    )


def run_trial(robot: Robot, navigate: Callable[[Array, float], Step], rules: Rules) -> Trial:
    errand, drops = robot.errand, np.random.default_rng(len(robot.taught_poses))
    max_steps = (8 if errand.reverse else 4) * (len(robot.taught_poses) - 1) + round(
        25 / FRAME_PERIOD_S
    )
    way = -1 if errand.reverse else 1
    asked = robot.taught_poses[np.arange(errand.start, errand.goal + way, way)]
    film, poses, standing_s = Film(robot.route, [], []), [], 0.0
    outcome: Outcome = "timeout"
    for index in range(PAPER_STEPS if rules.oracle_subgoals else max_steps):
        if index == 0 or drops.random() >= errand.drop_share:  # Or the last command holds.
            rgb = robot.look()
            step = navigate(rgb, index * FRAME_PERIOD_S)
        poses.append(robot.pose)
        film.jpegs.append(pictures.to_jpeg(rgb, 70))
        film.steps.append(step)
        at_goal = math.dist(robot.pose[:2], asked[-1, :2]) <= GOAL_RADIUS_M
        at_goal = at_goal and length_m(np.array(poses)) >= errand.least_m
        if at_goal if rules.oracle_subgoals else step.state is State.ARRIVED:
            outcome = "success" if at_goal else "false_arrival"
            break
        standing_s = standing_s + FRAME_PERIOD_S if step.state in GIVE_UP_S else 0.0
        hit = robot.move(np.array([step.speed_m_s, step.yaw_rate_rad_s]))
        if hit or standing_s >= GIVE_UP_S.get(step.state, math.inf):
            outcome = "collision" if hit else "gave_up"
            break
    return Trial(outcome, asked, np.array(poses), film)


class _TrueLocaliser:
    """The paper's protocol: subgoals from the true pose."""

    def __init__(self, robot: Robot, model: Model) -> None:
        self._robot, self._survey = robot, read_route(robot.route, model, robot.errand.hfov_deg)
        self._track, self._progress = Track(robot.taught_poses), np.zeros(1, int)
        self.length_m = float(self._track.source_arcs_m[-1])
        self.reverse = False

    def update(self, rgb: Array, motion: Motion) -> Fix:
        survey, model, arcs_m = self._survey, self._survey.model, self._track.source_arcs_m
        self._progress = self._track.progress(self._robot.pose[None], self._progress)
        arc_m = self._progress[0] * SAMPLE_M
        frame, remaining_m = int(np.abs(arcs_m - arc_m).argmin()), self.length_m - arc_m
        taught_m = arcs_m[survey.source_indices.astype(int)]
        if isinstance(survey, Nodes):
            subgoal = int(next_node(taught_m, arc_m))
            return survey.fix(model.encode([rgb]), subgoal, frame, remaining_m)
        keyframes = window(taught_m, arc_m, model.manifest.window_m)
        tokens = model.encode_views([survey.live_view(rgb)])
        sight = model.match(tokens, survey.tokens[None, keyframes], survey.hfov_rad)
        return Fix(frame, 1.0, remaining_m, sight)

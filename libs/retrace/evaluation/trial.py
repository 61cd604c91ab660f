"""One trial: teach a route in the simulator, then let the Navigator repeat it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from scipy.spatial import KDTree

from retrace.geometry import Array, length_m
from retrace.navigation.localiser import Fix
from retrace.navigation.model import Model, window
from retrace.navigation.navigator import Navigator, State, Step
from retrace.navigation.survey import Survey
from retrace.routes import pictures
from retrace.routes.recordings import FRAME_PERIOD_S
from retrace.routes.route import Route, teach
from retrace.sim.body import Body
from retrace.sim.oracle import SAMPLE_M, Track
from retrace.sim.scene import Camera, Lighting, Scene
from retrace.sim.sensor import Sensor

Outcome = Literal["success", "false_arrival", "collision", "gave_up", "timeout"]
GOAL_RADIUS_M = 0.4
GIVE_UP_S = 3.0  # A robot that has stood this long will see nothing new in a still world.
STANDING = (State.LOST, State.BLOCKED, State.NO_CAMERA)


@dataclass(frozen=True)
class Rules:
    """By default, camera only. `PAPER_RULES` are FAINT's."""

    radius_m: float = 0.18
    speed_noise: float = 0.1
    yaw_rate_noise_rad_s: float = 0.05
    start_offset_m: float = 0.1
    start_offset_rad: float = math.radians(10)
    oracle_subgoals: bool = False
    camera: Camera = field(default_factory=Camera)


PAPER_RULES = Rules(0.1, 0.0, 0.0, 0.0, 0.0, oracle_subgoals=True)
PAPER_STEPS = 500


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
    pose: Array

    def look(self) -> Array: ...

    def move(self, twist: Array) -> bool:
        """Hold a twist for one tick. True if it hit something, and so stayed where it was."""


class SimulatedRobot:
    def __init__(
        self, scene: Scene, body: Body, taught_poses: Array, rules: Rules, rng: np.random.Generator
    ) -> None:
        """Teach the route, let the light change, and stand near the start."""
        self.scene, self.body, self._camera, self._rng = scene, body, rules.camera, rng
        self._lighting, self.taught_poses = Lighting.random(rng), taught_poses
        self.route = teach(map(self._picture, taught_poses), rules.camera.hfov_deg)
        self._lighting = self._lighting.later(rng)
        self.pose = _start(taught_poses[0], body, rules, rng)

    def look(self) -> Array:
        return self._picture(self.pose)

    def move(self, twist: Array) -> bool:
        self.pose, hit = self.body.move(self.pose, twist, FRAME_PERIOD_S, self._rng)
        return hit

    def _picture(self, pose: Array) -> Array:
        return Sensor().capture(self.scene.render(pose, self._camera, self._lighting), self._rng)


def navigator_for(robot: Robot, model: Model, rules: Rules) -> Navigator:
    route = _TrueLocaliser(robot, model) if rules.oracle_subgoals else robot.route
    return Navigator(route, model=model)


def run_trial(robot: Robot, navigate: Callable[[Array, float], Step], rules: Rules) -> Trial:
    max_steps = 4 * (len(robot.taught_poses) - 1) + round(25 / FRAME_PERIOD_S)
    film, poses, standing_s = Film(robot.route, [], []), [], 0.0
    outcome: Outcome = "timeout"
    for index in range(PAPER_STEPS if rules.oracle_subgoals else max_steps):
        rgb = robot.look()
        step = navigate(rgb, index * FRAME_PERIOD_S)
        poses.append(robot.pose)
        film.jpegs.append(pictures.to_jpeg(rgb, 70))
        film.steps.append(step)
        at_goal = math.dist(robot.pose[:2], robot.taught_poses[-1, :2]) <= GOAL_RADIUS_M
        if at_goal if rules.oracle_subgoals else step.state is State.ARRIVED:
            outcome = "success" if at_goal else "false_arrival"
            break
        standing_s = standing_s + FRAME_PERIOD_S if step.state in STANDING else 0.0
        hit = robot.move(np.array([step.speed_m_s, step.yaw_rate_rad_s]))
        if hit or standing_s >= GIVE_UP_S:
            outcome = "collision" if hit else "gave_up"
            break
    return Trial(outcome, robot.taught_poses, np.array(poses), film)


def _start(taught: Array, body: Body, rules: Rules, rng: np.random.Generator) -> Array:
    """Off the taught start by about the rules' distance and angle, in any free direction."""
    while True:
        direction, (near, turned) = rng.uniform(0, 2 * np.pi), rng.uniform(0.5, 1.5, 2)
        offset_m = near * rules.start_offset_m * np.array([np.cos(direction), np.sin(direction)])
        pose = taught + np.append(offset_m, turned * rules.start_offset_rad * rng.choice([-1, 1]))
        if not body.touches(pose):
            return np.asarray(pose)


class _TrueLocaliser:
    """The paper's protocol: subgoals from the true pose."""

    def __init__(self, robot: Robot, model: Model) -> None:
        self._robot, self._survey = robot, Survey(robot.route, model)
        self._track, self._progress = Track(robot.taught_poses), np.zeros(1, int)
        self.length_m = float(self._track.source_arcs_m[-1])

    def update(self, rgb: Array, moved_m: float, dt_s: float) -> Fix:
        survey, model, arcs_m = self._survey, self._survey.model, self._track.source_arcs_m
        self._progress = self._track.progress(self._robot.pose[None], self._progress)
        arc_m = self._progress[0] * SAMPLE_M
        keyframes = window(arcs_m[survey.source_indices], arc_m, model.manifest.window_m)
        sight = model.match(model.encode([rgb]), survey.tokens[None, keyframes], survey.hfov_rad)
        return Fix(int(np.abs(arcs_m - arc_m).argmin()), 1.0, self.length_m - arc_m, sight)

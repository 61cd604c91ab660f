"""A simulated robot that has been taught a route, and set an errand on it."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from retrace.evaluation.scenarios import PHONE, Scenario
from retrace.evaluation.staging import Stage
from retrace.evaluation.trial import Errand, Rules
from retrace.geometry import Array, arc_along, length_m
from retrace.routes.recordings import FRAME_PERIOD_S
from retrace.routes.route import teach
from retrace.sim.actuation import Actuation
from retrace.sim.body import Body
from retrace.sim.scene import Camera, Lighting, Scene
from retrace.sim.sensor import Sensor

DIM = 1 / 9


@dataclass
class SimulatedRobot:
    """Building one teaches the route, lets the light change, and stands it near the start."""

    scene: Scene
    body: Body
    taught_poses: Array
    rules: Rules
    rng: Generator
    scenario: Scenario = Scenario()  # noqa: RUF009 (frozen)
    stage: Stage = Stage()  # noqa: RUF009 (frozen)

    def __post_init__(self) -> None:
        scenario, rng, poses = self.scenario, self.rng, self.taught_poses
        self._camera = scenario.camera or self.rules.camera
        lighting, self._lighting = _lights(scenario.light, rng)
        camera = PHONE if scenario.by_phone else self._camera
        views = (camera.swayed(p, rng) if scenario.by_phone else (p, camera) for p in poses)
        frames = (self.scene.render(at, held, lighting, self.stage.taught) for at, held in views)
        self.route = teach((Sensor().capture(rgb, rng) for rgb in frames), camera.hfov_deg)

        self.body = replace(self.body, floor=self.body.floor.among(self.stage.repeat))
        if scenario.actuation != "none":
            self.body = replace(self.body, actuation=Actuation.draw(scenario.actuation, rng))
        arcs_m, start, goal = arc_along(poses), 0, len(poses) - 1
        if scenario.start == "anywhere":
            start = int(rng.choice(np.flatnonzero(arcs_m < arcs_m[-1] - 2)))
            goal = int(
                rng.choice(
                    [k for k in self.route.source_indices if arcs_m[k] > arcs_m[start] + 1.5]
                    or [goal]
                )
            )
        elif scenario.start == "end":
            start, goal = goal, start
        self.pose = self._near(poses[start], any_way=scenario.start != "start")
        self.errand = Errand(
            start,
            goal,
            self._camera.hfov_deg,
            scenario.robot,
            scenario.drop_share,
            least_m=0.0 if scenario.carried else 0.6 * length_m(poses[start : goal + 1]),
        )
        self._ticks, self._pending = 0, np.zeros(2)
        self._carry_tick = int(rng.uniform(0.3, 0.6) * len(poses)) if scenario.carried else None

    def look(self) -> Array:
        rgb = self.scene.render(self.pose, self._camera, self._lighting, self.body.floor.things)
        return self.scenario.sensor.capture(rgb, self.rng)

    def move(self, twist: Array) -> bool:
        if self.scenario.late:
            twist, self._pending = self._pending, twist
        self.pose, hit = self.body.move(self.pose, twist, FRAME_PERIOD_S, self.rng)
        self._ticks += 1
        if self._ticks == self._carry_tick:
            poses = self.taught_poses
            away_m, to_go_m = (
                np.linalg.norm(poses[:, :2] - p[:2], axis=1) for p in (self.pose, poses[-1])
            )
            if len(places := poses[(away_m > 2) & (to_go_m > 1)]):
                self.pose = self._near(self.rng.choice(places), any_way=True)
        if walker := self.stage.walker:
            person = walker.walk(self.pose, self.body.radius_m, FRAME_PERIOD_S)
            self.body = replace(self.body, floor=self.body.floor.among(person))
        return hit

    def _near(self, taught: Array, *, any_way: bool) -> Array:
        """Off a taught pose by about the rules' distance and angle, in any free direction."""
        rules, rng = self.rules, self.rng
        while True:
            direction, (near, turned) = rng.uniform(0, 2 * np.pi), rng.uniform(0.5, 1.5, 2)
            offset_m = (
                near * rules.start_offset_m * np.array([np.cos(direction), np.sin(direction)])
            )
            turn_rad = turned * rules.start_offset_rad * rng.choice([-1, 1])
            pose = taught + np.append(
                offset_m, rng.uniform(-math.pi, math.pi) if any_way else turn_rad
            )
            if not self.body.touches(pose):
                return np.asarray(pose)


def any_lens(rng: Generator) -> Camera:
    height_m = 0.15 * 6 ** rng.random()
    return Camera(rng.uniform(65, 130), height_m, 0, 256, int(rng.choice([144, 192])))


def _lights(light: str, rng: Generator) -> tuple[Lighting, Lighting]:
    """At teaching, and at the repeat."""
    first = Lighting.random(rng)
    pair = [first, Lighting.random(rng) if light == "moved" else first.later(rng)]
    if light in ("dim", "taught dim"):
        pair[light == "dim"] = replace(first, gain_rgb=tuple(DIM * np.array(first.gain_rgb)))
    return pair[0], pair[1]

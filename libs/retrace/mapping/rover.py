"""The simulated robot of the mapping agent. It alone knows the true pose."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from retrace.errors import RetraceError
from retrace.geometry import Array, relative
from retrace.mapping.egocentric import CELL_M, HIGHEST_OBSTACLE_M, project
from retrace.mapping.maps import GlobalMap
from retrace.mapping.runs import Truth
from retrace.sim.actuation import Actuation, Odometer
from retrace.sim.body import Body
from retrace.sim.scene import Camera, Lighting, Scene

RADIUS_M, START_CLEARANCE_M = 0.1, 0.3


@dataclass(frozen=True)
class Noise:
    actuation: Actuation = Actuation()  # noqa: RUF009 (frozen)
    odometer: Odometer = Odometer()  # noqa: RUF009 (frozen)


class Ground:
    """The largest piece of a scene's floor."""

    def __init__(self, scene: Scene) -> None:
        self.scene, self.body = scene, Body(scene.floor_map(HIGHEST_OBSTACLE_M), RADIUS_M)
        floor = self.body.floor
        _, pieces = cv2.connectedComponents((floor.clearance_m >= RADIUS_M).astype(np.uint8))
        roomy = floor.clearance_m >= START_CLEARANCE_M
        if not roomy.any():
            raise RetraceError(
                f"no floor with {START_CLEARANCE_M} m free all round; give a scene in metres"
            )
        reachable = pieces == np.bincount(pieces[roomy]).argmax()
        self._starts_m = floor.origin_m + floor.cell_m * np.argwhere(reachable & roomy)[:, ::-1]
        side = 2 * round(RADIUS_M / floor.cell_m) + 1
        self._explorable = cv2.dilate(reachable.astype(np.uint8), np.ones((side, side))) > 0
        self.area_m2 = float(self._explorable.sum() * floor.cell_m**2)

    def start(self, rng: Generator) -> Array:
        return np.append(rng.choice(self._starts_m), rng.uniform(-np.pi, np.pi))

    def is_explorable(self, points_m: Array) -> Array:
        floor = self.body.floor
        cells = np.rint((points_m[:, :2] - floor.origin_m) / floor.cell_m).astype(int)
        x, y = cells.clip(0, np.array(self._explorable.shape[::-1]) - 1).T
        return self._explorable[y, x] & (floor.clearance_at(points_m) > 0)


class Rover:
    def __init__(self, ground: Ground, camera: Camera, noise: Noise, rng: Generator) -> None:
        self._ground, self._camera, self._noise, self._rng = ground, camera, noise, rng
        self._lighting, self._poses = Lighting.random(rng), [ground.start(rng)]
        self._maps: list[Array] = []
        self._seen, self._fused = GlobalMap(), 0
        self._look()

    def act(self, action: int) -> Array:
        """Move, look, and return what the odometry says of the step."""
        pose = self._poses[-1]
        self._poses.append(
            self._ground.body.slide(pose, self._noise.actuation.step(action, self._rng))
        )
        self._look()
        return self._noise.odometer.read(action, relative(pose, self._poses[-1]), self._rng)

    def truth(self) -> Truth:
        return Truth(relative(self._poses[0], np.array(self._poses)), np.array(self._maps))

    def coverage_m2(self) -> float:
        """The explorable floor that it has seen."""
        for index in range(self._fused, len(self._maps)):
            self._seen.add(self._maps[index], self._poses[index] - (*self._poses[0][:2], 0))
        self._fused = len(self._maps)
        seen_m = self._seen.explored_m() + self._poses[0][:2]
        return float(self._ground.is_explorable(seen_m).sum() * CELL_M**2)

    def _look(self) -> None:
        scene = self._ground.scene
        self.rgb, depth_m = scene.render_with_depth(self._poses[-1], self._camera, self._lighting)
        self.depth_map = project(depth_m, self._camera)
        self._maps.append(self.depth_map)

"""The seam between a simulator and the rest: a scene gives a floor map and pictures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from retrace.geometry import Array, compose
from retrace.sim.floor import FloorMap
from retrace.sim.things import Thing


@dataclass(frozen=True)
class Camera:
    """A pinhole above the robot's centre, looking forward."""

    hfov_deg: float = 110.0
    height_m: float = 0.45
    pitch_deg: float = 0.0  # Positive looks up.
    width_px: int = 320
    height_px: int = 180
    roll_deg: float = 0.0  # Positive lowers its right side.

    @property
    def focal_px(self) -> float:
        return self.width_px / 2 / math.tan(math.radians(self.hfov_deg) / 2)

    def axes(self, yaw_rad: float) -> Array:
        """Its right, down and forward in the world, as rows."""
        pitch, roll = np.radians((self.pitch_deg, self.roll_deg))
        level = np.array([np.cos(yaw_rad), np.sin(yaw_rad), 0])
        forward = np.cos(pitch) * level + (0, 0, np.sin(pitch))
        down = np.sin(pitch) * level - (0, 0, np.cos(pitch))
        right = np.array([level[1], -level[0], 0])
        rolled = np.array([[np.cos(roll), np.sin(roll)], [-np.sin(roll), np.cos(roll)]])
        return np.vstack([rolled @ (right, down), forward])

    def swayed(self, pose: Array, rng: np.random.Generator) -> tuple[Array, "Camera"]:
        """Where a walker's hand has it at one moment. At 4 Hz, moments are all but independent."""
        left_m, up_m, yaw_deg, pitch_deg, roll_deg = rng.normal(0, (0.025, 0.02, 2.5, 2, 2))
        return compose(pose, np.array([0, left_m, np.radians(yaw_deg)])), replace(
            self,
            height_m=self.height_m + up_m,
            pitch_deg=self.pitch_deg + pitch_deg,
            roll_deg=self.roll_deg + roll_deg,
        )


@dataclass(frozen=True)
class Lighting:
    """Light that suits any scene: ambient, one direction, and pools of light and shade."""

    gain_rgb: tuple[float, ...] = (1.0, 1.0, 1.0)
    ambient: float = 0.6  # The share that comes from every side.
    toward_sun: tuple[float, ...] = (0.48, 0.31, 0.82)
    pool_depth: float = 0.0  # 0 lights every place alike.
    pool_sharpness: float = 0.5  # About 0.5 for lamps, and 10 for sunlight with shadows.
    pool_waves: tuple[float, ...] = (0.0,) * 8  # Two plane waves: rad/m in x, y, z, and phase.
    sky_rgb: tuple[float, ...] = (0.7, 0.78, 0.88)

    @classmethod
    def random(cls, rng: np.random.Generator) -> "Lighting":
        sun = rng.normal(size=3) + np.array([0, 0, 0.8])
        waves = rng.normal(size=(2, 4)) * (0.9, 0.9, 0.6, 9)
        return cls(
            gain_rgb=tuple(rng.uniform(0.75, 1.2) * rng.uniform(0.92, 1.08, 3)),
            ambient=rng.uniform(0.35, 0.85),
            toward_sun=tuple(sun / np.linalg.norm(sun)),
            pool_depth=rng.uniform(0.05, 0.45) * (rng.random() < 0.65),
            pool_sharpness=0.5 if rng.random() < 0.8 else 10.0,
            pool_waves=tuple(waves.ravel()),
            sky_rgb=tuple(rng.uniform(0.05, 0.95) * rng.uniform(0.85, 1.1, 3)),
        )

    def later(self, rng: np.random.Generator) -> "Lighting":
        """The same lamps at another hour: another brightness and tint."""
        change = rng.uniform(0.7, 1.2) * rng.uniform(0.93, 1.07, 3)
        return replace(self, gain_rgb=tuple(change * self.gain_rgb))


class View(NamedTuple):
    world_from_base: Array
    camera: Camera
    lighting: Lighting
    things: Sequence[Thing] = ()


class Scene(Protocol):
    """One floor of one building. Use it only from the thread that opened it.

    Planning, motion, collisions and the oracle need nothing but the floor map, so a back end has
    only `floor_map`, `render_batch` and `close` to write. `contract.py` checks them.
    """

    def floor_map(self, robot_height_m: float) -> FloorMap:
        """Where a robot of this height can stand."""

    def render_batch(self, views: Sequence[View], *, depth: bool = False) -> list[list[Array]]:
        """For each view its picture and, if asked, its depth, just as if it were drawn alone."""

    def render(
        self,
        world_from_base: Array,
        camera: Camera,
        lighting: Lighting,
        things: Sequence[Thing] = (),
    ) -> Array:
        """RGB uint8, (height, width, 3). A back end with baked light takes only the gain."""
        return self.render_batch([View(world_from_base, camera, lighting, things)])[0][0]

    def render_with_depth(
        self,
        world_from_base: Array,
        camera: Camera,
        lighting: Lighting,
        things: Sequence[Thing] = (),
    ) -> tuple[Array, Array]:
        """The picture, and metres along the optical axis (float32; 0 where nothing is hit)."""
        view = View(world_from_base, camera, lighting, things)
        rgb, depth_m = self.render_batch([view], depth=True)[0]
        return rgb, depth_m

    def close(self) -> None: ...

"""Just enough of `habitat_sim`, from its documentation, and sharing no code with our simulator.

Every mesh counts as its bounding box. Y is up, -Z forward and X right.
"""

import json
import threading
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import trimesh

SensorType = SimpleNamespace(COLOR="colour", DEPTH="depth")
living = []


class Quaternion(NamedTuple):
    w: float
    x: float
    y: float
    z: float


@dataclass(slots=True)
class SimulatorConfiguration:
    scene_id: str = "NONE"
    enable_physics: bool = False


@dataclass(slots=True)
class CameraSensorSpec:
    uuid: str = "rgba_camera"
    sensor_type: str = SensorType.COLOR
    resolution: tuple = (128, 128)
    hfov: float = 90
    position: tuple = (0, 1.5, 0)


@dataclass(slots=True)
class AgentConfiguration:
    sensor_specifications: list = field(default_factory=list)


@dataclass(slots=True)
class AgentState:
    position: tuple = (0, 0, 0)
    rotation: Quaternion = Quaternion(1, 0, 0, 0)  # noqa: RUF009 (a tuple)


@dataclass(slots=True)
class NavMeshSettings:
    agent_radius: float = 0.1
    agent_height: float = 1.5
    agent_max_climb: float = 0.2
    cell_size: float = 0.05
    cell_height: float = 0.2

    def set_defaults(self):
        self.__init__()


class Configuration(NamedTuple):
    sim_cfg: SimulatorConfiguration
    agents: list


agent = SimpleNamespace(AgentConfiguration=AgentConfiguration)
utils = SimpleNamespace(common=SimpleNamespace(quat_from_coeffs=lambda c: Quaternion(c[3], *c[:3])))


class Simulator:
    """It stands in for its own agent and pathfinder too."""

    def __init__(self, configuration):
        assert not living, "one Simulator a process"
        living.append(threading.get_ident())
        self.reconfigure(configuration)

    def __getattribute__(self, name):
        assert name.startswith("__") or living == [threading.get_ident()], "from another thread"
        return object.__getattribute__(self, name)

    def reconfigure(self, configuration):
        path, y_up = Path(configuration.sim_cfg.scene_id), False
        if path.name.endswith(".stage_config.json"):
            stage = json.loads(path.read_text())
            path = path.parent / stage["render_asset"]
            y_up = (stage["up"], stage["front"]) == ([0, 1, 0], [0, 0, -1])
        meshes = trimesh.load_scene(path).dump()
        bounds = np.array([mesh.bounds for mesh in meshes])
        bounds = bounds if y_up else np.sort(bounds[..., [0, 2, 1]] * (1, 1, -1), axis=1)
        self.low, self.high = bounds[:, 0], bounds[:, 1]
        self.colours = np.array([mesh.visual.main_color for mesh in meshes])
        self.sensors = configuration.agents[0].sensor_specifications
        self.pathfinder, self.state, self.settings = self, AgentState(), NavMeshSettings()

    def get_agent(self, index):
        return [self][index]

    def set_state(self, state):
        assert isinstance(state.rotation, Quaternion)
        assert abs(np.linalg.norm(state.rotation) - 1) < 1e-5
        self.state = state

    def get_sensor_observations(self):
        return {sensor.uuid: self._observe(sensor) for sensor in self.sensors}

    def _observe(self, sensor):
        (height, width), turn = sensor.resolution, trimesh.transformations.quaternion_matrix
        rotation, (v, u) = turn(self.state.rotation)[:3, :3], np.indices((height, width)) + 0.5
        step = np.tan(np.radians(sensor.hfov) / 2) / (width / 2)
        rays = np.dstack([(u - width / 2) * step, (height / 2 - v) * step, -np.ones_like(u)])
        rays = (rays @ rotation.T)[:, :, None] + 1e-12
        eye = self.state.position + rotation @ sensor.position
        ends = (self.low - eye) / rays, (self.high - eye) / rays
        enter, leave = np.minimum(*ends).max(-1), np.maximum(*ends).min(-1)
        depths = np.where((enter > 0) & (enter <= leave), enter, np.inf)
        hit = np.isfinite(depths.min(-1))
        if sensor.sensor_type == SensorType.DEPTH:
            return np.where(hit, depths.min(-1), 0).astype(np.float32)
        return self.colours[depths.argmin(-1)] * hit[..., None]

    def recompute_navmesh(self, pathfinder, settings):
        pathfinder.settings = settings
        return True

    def get_bounds(self):
        return self.low.min(0), self.high.max(0)

    def get_topdown_view(self, meters_per_pixel, height, eps=0.5):
        (low, high), settings = self.get_bounds(), self.settings
        x, z = (
            low[k] + meters_per_pixel * np.arange((high - low)[k] // meters_per_pixel)
            for k in (0, 2)
        )
        points = np.dstack(np.meshgrid(x, z))[:, :, None]
        outside = np.maximum(self.low[:, ::2] - points, points - self.high[:, ::2])
        clear = np.linalg.norm(outside.clip(0), axis=-1) > settings.agent_radius
        view = np.zeros(points.shape[:2], bool)
        for box in np.flatnonzero(np.abs(self.high[:, 1] - height) <= eps):
            top = self.high[box, 1]
            in_way = (self.high[:, 1] > top + settings.agent_max_climb) & (
                self.low[:, 1] < top + settings.agent_height
            )
            on_top = outside[:, :, box].max(-1) < -settings.agent_radius
            view |= on_top & clear[:, :, in_way].all(-1)
        return view

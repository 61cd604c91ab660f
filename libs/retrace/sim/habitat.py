"""Habitat as a back end. It is written from the documented API, and has not been run against it.

Habitat has Y up, -Z forward and X right. Our (x, y, z) is its (x, -z, y).
"""

import json
import os
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from retrace.errors import NoRoomError, RetraceError, describe
from retrace.geometry import Array
from retrace.sim.floor import MAX_CELLS_A_SIDE, FloorMap, cells_to_edge
from retrace.sim.orientation import blamed_on, locate
from retrace.sim.scene import Camera, Lighting, Scene, View
from retrace.sim.sites import Site
from retrace.sim.things import Thing

HABITAT_FROM_WORLD = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])
CELL_M = 0.05
LEVEL_M = 0.25  # Navmesh further than this from the floor is on a bed, or on the stairs.
MARGIN_M = 0.1  # The navmesh keeps this far from obstacles. With none, thin walls would vanish.

# A process may have one Simulator, used only by the thread that made it. With a thread of its own
# any caller may use it, and its GL context never displaces that of our renderer.
_THREAD = ThreadPoolExecutor(1, "habitat")
_HELD = threading.local()  # So that it is also freed on that thread.


class _Setup(NamedTuple):
    """What can change only by `reconfigure`."""

    stage: str
    hfov_deg: float = Camera.hfov_deg
    height_px: int = Camera.height_px
    width_px: int = Camera.width_px
    depth: bool = False

    def uuid(self, kind: str) -> str:
        """Named after the lens, so that Habitat cannot take a new one for the last."""
        return f"{kind}_{self.hfov_deg}_{self.width_px}x{self.height_px}"


class HabitatScene(Scene):
    """A `Scene` whose light is baked in: of a `Lighting` it takes only the gain."""

    def __init__(self, site: Site) -> None:
        _import_habitat()
        if site.scale != 1:
            raise RetraceError("Habitat takes scenes in metres; drop --scale, or --simulator")
        self._site, (up, self._floor_m) = site, locate(site)
        self._scratch, stage = tempfile.TemporaryDirectory(), os.path.abspath(site.path)
        if up == "y":  # Habitat takes any glTF file for Z up, unless a stage config says otherwise.
            config = Path(self._scratch.name).resolve() / "upright.stage_config.json"
            asset = os.path.relpath(stage, config.parent)
            config.write_text(
                json.dumps({"render_asset": asset, "up": [0, 1, 0], "front": [0, 0, -1]})
            )
            stage = str(config)
        self._setup = _Setup(stage)
        self._floor_maps: dict[float, FloorMap] = {}

    def floor_map(self, robot_height_m: float) -> FloorMap:
        if robot_height_m not in self._floor_maps:
            with blamed_on(self._site):
                floor = _THREAD.submit(self._map_navmesh, robot_height_m).result()
            self._floor_maps[robot_height_m] = floor
        return self._floor_maps[robot_height_m]

    def render_batch(self, views: Sequence[View], *, depth: bool = False) -> list[list[Array]]:
        """Habitat draws them one by one."""
        if depth:  # It stays on, to spare a `reconfigure`.
            self._setup = self._setup._replace(depth=True)
        return [self._observe(*view)[: 1 + depth] for view in views]

    def close(self) -> None:
        self._scratch.cleanup()  # The Simulator stays, for the next scene.

    def _observe(
        self, world_from_base: Array, camera: Camera, lighting: Lighting, things: Sequence[Thing]
    ) -> list[Array]:
        if things:
            raise RetraceError(
                "Habitat cannot draw added things, such as crates and people; "
                "use --simulator builtin"
            )
        self._setup = self._setup._replace(
            hfov_deg=float(camera.hfov_deg), height_px=camera.height_px, width_px=camera.width_px
        )
        rgba, *depth_m = _THREAD.submit(self._look, world_from_base, camera).result()
        return [cv2.transform(rgba[..., :3], np.diag(lighting.gain_rgb)), *depth_m]

    def _look(self, world_from_base: Array, camera: Camera) -> list[Array]:
        """The sensors sit at the agent's origin, so its state is the camera's whole pose."""
        habitat_sim, simulator = _import_habitat(), _simulator(self._setup)
        right, down, forward = camera.axes(world_from_base[2]) @ HABITAT_FROM_WORLD.T
        xyzw = Rotation.from_matrix(np.column_stack([right, -down, -forward])).as_quat()
        state = habitat_sim.AgentState()
        eye_m = HABITAT_FROM_WORLD @ (*world_from_base[:2], self._floor_m + camera.height_m)
        state.position = eye_m.astype(np.float32)
        state.rotation = habitat_sim.utils.common.quat_from_coeffs(xyzw)
        simulator.get_agent(0).set_state(state)
        seen = simulator.get_sensor_observations()
        # Copied, as Habitat draws into the same buffers again.
        return [np.array(seen[self._setup.uuid(kind)]) for kind in _kinds(self._setup)]

    def _map_navmesh(self, robot_height_m: float) -> FloorMap:
        simulator, settings = _simulator(self._setup), _import_habitat().NavMeshSettings()
        settings.set_defaults()
        settings.agent_radius, settings.agent_height = MARGIN_M, robot_height_m
        settings.cell_size, settings.cell_height, settings.agent_max_climb = CELL_M, 0.05, 0.1
        if not simulator.recompute_navmesh(simulator.pathfinder, settings):
            raise NoRoomError("no floor: Habitat could not make a navmesh; check --up")
        low_m, high_m = (np.array([*corner]) for corner in simulator.pathfinder.get_bounds())
        if (high_m - low_m).max() > MAX_CELLS_A_SIDE * CELL_M:
            raise RetraceError(f"it is over {MAX_CELLS_A_SIDE * CELL_M:.0f} m across; crop it")
        # Rows run along Habitat's z from its least, and so down our y.
        view = simulator.pathfinder.get_topdown_view(CELL_M, self._floor_m, LEVEL_M)
        rim = round(MARGIN_M / CELL_M) + 2
        free = np.pad(np.array(view, np.uint8)[::-1], rim)
        origin_m = np.array([low_m[0], -low_m[2] - (len(view) - 1) * CELL_M]) - rim * CELL_M
        # The edge lies half a cell from the centres on either side of it.
        inside = np.where(free, cells_to_edge(free) - 0.5, 0.5 - cells_to_edge(1 - free))
        return FloorMap(np.maximum(inside * CELL_M + MARGIN_M, 0), origin_m, CELL_M)


def _kinds(setup: _Setup) -> tuple[str, ...]:
    return ("COLOR", "DEPTH") if setup.depth else ("COLOR",)


def _simulator(setup: _Setup) -> Any:
    if getattr(_HELD, "setup", None) == setup:
        return _HELD.simulator
    habitat_sim, sensors = _import_habitat(), []
    for kind in _kinds(setup):
        sensors.append(sensor := habitat_sim.CameraSensorSpec())
        sensor.uuid, sensor.sensor_type = setup.uuid(kind), getattr(habitat_sim.SensorType, kind)
        sensor.resolution = [setup.height_px, setup.width_px]
        sensor.hfov, sensor.position = setup.hfov_deg, [0.0, 0.0, 0.0]
    backend, agent = habitat_sim.SimulatorConfiguration(), habitat_sim.agent.AgentConfiguration()
    backend.scene_id, backend.enable_physics = setup.stage, False
    agent.sensor_specifications = sensors
    configuration, _HELD.setup = habitat_sim.Configuration(backend, [agent]), None
    try:
        if hasattr(_HELD, "simulator"):
            _HELD.simulator.reconfigure(configuration)
        else:
            _HELD.simulator = habitat_sim.Simulator(configuration)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise RetraceError(
            f"Habitat cannot open {setup.stage} ({describe(error)}); try --simulator builtin"
        ) from None
    _HELD.setup = setup
    return _HELD.simulator


def _import_habitat() -> Any:
    for name in ("MAGNUM_LOG", "HABITAT_SIM_LOG"):
        os.environ.setdefault(name, "quiet")
    try:
        import habitat_sim
        import habitat_sim.utils.common
    except ImportError as error:
        raise RetraceError(
            f"Habitat does not import ({describe(error)}); install it as docs/scenes.md says, "
            "or use --simulator builtin, which reads the same files"
        ) from None
    return habitat_sim

"""Opening a scene by what names it: a seed for a generated world, or a site."""

from retrace.errors import NoRoomError, RetraceError
from retrace.sim.habitat import HabitatScene
from retrace.sim.orientation import load_site
from retrace.sim.planner import Planner
from retrace.sim.renderer import MeshScene
from retrace.sim.scene import Scene
from retrace.sim.sites import Site
from retrace.sim.worlds.building import generate_world, kind_of

SceneId = int | Site


def open_scene(scene_id: SceneId, kind: str | None = None) -> Scene:
    """`kind` is that of a generated world. A user's scene can only be made "bare"."""
    if isinstance(scene_id, int):
        return MeshScene(*generate_world(scene_id, kind), closed=True)
    if scene_id.simulator == "habitat":
        if kind == "bare":
            raise RetraceError(
                "Habitat cannot take a scene's textures off; use --simulator builtin"
            )
        return HabitatScene(scene_id)
    mesh, textures, origin_m = load_site(scene_id)
    if kind == "bare":
        textures = textures.mean((1, 2), keepdims=True).astype(textures.dtype)
    return MeshScene(mesh, textures, origin_m=origin_m)


def planner_in(
    scene: Scene, scene_id: SceneId, robot_height_m: float, clearance_m: float
) -> Planner | None:
    """None where episodes name a floor with no room, such as a stair: they cannot be driven."""
    try:
        return Planner(scene.floor_map(robot_height_m), clearance_m)
    except RetraceError as error:
        if isinstance(error, NoRoomError) and isinstance(scene_id, Site) and scene_id.episodes:
            return None
        raise RetraceError(f"cannot use the scene {scene_name(scene_id)}: {error}") from None


def scene_name(scene_id: SceneId, kind: str | None = None) -> str:
    return f"{kind or kind_of(scene_id)} {scene_id}" if isinstance(scene_id, int) else scene_id.name

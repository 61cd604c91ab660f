"""Opening a scene by what names it: a seed for a generated world, or a glTF file."""

from pathlib import Path

from retrace.sim.renderer import MeshScene
from retrace.sim.scene import Scene
from retrace.sim.worlds.building import generate_world, kind_of

SceneId = int | Path


def open_scene(scene_id: SceneId) -> Scene:
    if isinstance(scene_id, int):
        return MeshScene(*generate_world(scene_id), closed=True)
    from retrace.sim.gltf import load_gltf  # trimesh is slow to import, and most workers need none.

    return MeshScene(*load_gltf(scene_id))


def scene_name(scene_id: SceneId) -> str:
    return f"{kind_of(scene_id)} {scene_id}" if isinstance(scene_id, int) else scene_id.name

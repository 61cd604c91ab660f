"""Users' scenes: a `.glb` or `.gltf` file, in metres with Y up, as the glTF standard has it."""

import json
import struct
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import trimesh
from PIL import Image

from retrace.errors import RetraceError, describe
from retrace.geometry import Array
from retrace.sim.mesh import POSITION, Mesh

MAX_FILE_BYTES = 2 * 2**30
MAX_TRIANGLES = 20_000_000
TEXTURE_BUDGET_PX = 2**25
TRIANGLE_FAN = 6
UNDECODABLE = {
    "KHR_draco_mesh_compression",
    "EXT_meshopt_compression",
    "KHR_meshopt_compression",
    "KHR_texture_basisu",
    "GOOGLE_texture_basis",
    "KHR_mesh_quantization",
    "EXT_mesh_gpu_instancing",
}


def load_gltf(path: Path, *, textured: bool = True) -> tuple[Mesh, Array]:
    """Return the mesh, with node transforms applied, and the textures."""
    if path.suffix.lower() not in (".glb", ".gltf"):
        raise RetraceError(f"the scene {path} is not a .glb or .gltf file; convert it to one")
    try:
        scene = trimesh.load_scene(path, resolver=_checked_parts(path), process=False)
        return _flatten(scene)
    except RetraceError:
        raise
    except Exception as error:  # trimesh passes on whatever a damaged file trips.
        raise RetraceError(
            f"cannot read the scene {path} ({describe(error)}); give a whole glTF 2.0 file"
        ) from None


def _checked_parts(path: Path) -> dict[str, bytes]:
    """The files that it refers to, by URI. What trimesh would silently skip is refused by name."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise RetraceError(f"it is over the limit of {MAX_FILE_BYTES >> 30} GB; simplify it")
    with path.open("rb") as file:
        size = struct.unpack("<12xI4x", file.read(20))[0] if path.suffix.lower() == ".glb" else -1
        document = json.loads(file.read(size))
    if packed := UNDECODABLE.intersection(document.get("extensionsUsed", ())):
        raise RetraceError(f"it uses {', '.join(sorted(packed))}; export it without that")
    primitives = (each for mesh in document.get("meshes", ()) for each in mesh["primitives"])
    if any(primitive.get("mode") == TRIANGLE_FAN for primitive in primitives):
        raise RetraceError("it has triangle fans; export it as triangles")
    parts = {}
    for part in (*document.get("buffers", ()), *document.get("images", ())):
        if not (uri := part.get("uri", "data:")).startswith("data:"):
            source = path.parent / unquote(uri)
            if not source.is_file() or source.stat().st_size > MAX_FILE_BYTES:
                raise RetraceError(f"it needs the file {uri}, of at most 2 GB; put that beside it")
            parts[uri] = source.read_bytes()
    return parts


def _flatten(scene: trimesh.Scene) -> tuple[Mesh, Array]:
    images = [Image.new("RGB", (1, 1), "white")]
    layers: dict[int, int] = {}  # By the identity of an image, which materials share.
    parts, triangles = [], 0
    for node in scene.graph.nodes_geometry:
        gltf_from_node, name = scene.graph[node]
        shape = scene.geometry[name]
        if not isinstance(shape, trimesh.Trimesh) or not len(shape.faces):
            continue
        if (triangles := triangles + len(shape.faces)) > MAX_TRIANGLES:
            raise RetraceError(f"it has over {MAX_TRIANGLES:,} triangles; simplify it")
        colour, image, uvs = _surface(shape.visual)
        if image is not None and id(image) not in layers:
            layers[id(image)] = len(images)
            images.append(image)
        world_from_node = gltf_from_node[:3]
        positions = shape.vertices @ world_from_node[:, :3].T + world_from_node[:, 3]
        parts.append(Mesh.of(positions, uvs, colour, layers.get(id(image), 0), shape.faces))
    if not parts:
        raise RetraceError("no floor: it holds no triangles; export it again with its meshes")
    mesh = Mesh.join(parts)
    if not np.isfinite(mesh.vertices[:, POSITION]).all():
        raise RetraceError("some vertices are not finite numbers; export it again")
    side = min(
        max(max(image.size) for image in images),
        2048,
        int((TEXTURE_BUDGET_PX / len(images)) ** 0.5),
    )
    return mesh, np.stack(
        [np.asarray(image.convert("RGB").resize((side, side))) for image in images]
    )


def _surface(visual: Any) -> tuple[Array, Image.Image | None, Array]:
    """Colour, texture and texture coordinates. glTF's colours are linear, and we draw in sRGB."""
    if visual.kind != "texture":
        linear = visual.vertex_colors[:, :3] / 255 if visual.defined else np.full(3, 0.6)
        return linear ** (1 / 2.2), None, np.zeros(2)
    factor = getattr(visual.material, "baseColorFactor", None)
    linear = np.ones(3) if factor is None else factor[:3] / 255
    if (painted := visual.vertex_attributes.get("color")) is not None:
        linear = linear * trimesh.visual.color.to_rgba(painted)[:, :3] / 255
    image = getattr(visual.material, "baseColorTexture", None)
    uvs = np.zeros(2) if visual.uv is None else visual.uv * (1, -1) + (0, 1)  # trimesh flips v.
    return linear ** (1 / 2.2), image, uvs

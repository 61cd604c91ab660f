"""A `.glb` or `.gltf` file as one mesh and its textures, in the file's own axes and units."""

from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from retrace.errors import RetraceError, describe
from retrace.geometry import Array
from retrace.sim.gltf_file import GltfFile, Json
from retrace.sim.mesh import Mesh

MAX_TRIANGLES = 20_000_000
TEXTURE_BUDGET_PX, MAX_SIDE_PX, MAX_TEXTURES = 2**26, 4096, 2000
TRIANGLES, STRIP = 4, 5  # Lower modes are points and lines, and the higher one is a fan.
GLOSSY = "KHR_materials_pbrSpecularGlossiness"


def load_gltf(path: Path, *, textured: bool = True) -> tuple[Mesh, Array]:
    """The mesh has node transforms applied, and float64 vertices, as it may lie far out."""
    if path.suffix.lower() not in (".glb", ".gltf"):
        raise RetraceError("it is not a .glb or .gltf file; convert it to one")
    try:
        file, layers = GltfFile(path), dict[int, int]()
        return _flatten(file, layers), _textures(file, list(layers) if textured else [])
    except RetraceError:
        raise
    except Exception as error:  # A damaged file trips whatever reads it first.
        raise RetraceError(
            f"it cannot be read ({describe(error)}); give a whole glTF 2.0 file"
        ) from None


def _flatten(file: GltfFile, layers: dict[int, int]) -> Mesh:
    """`layers` gains a texture layer for each image that is used."""
    shapes: dict[int, list[Mesh]] = {}
    parts, triangles = [], 0
    for index, file_from_node in _placements(file.json):
        if index not in shapes:
            primitives = file.json["meshes"][index]["primitives"]
            surfaces = (each for each in primitives if each.get("mode", TRIANGLES) >= TRIANGLES)
            shapes[index] = [_surface(file, each, layers) for each in surfaces]
        for shape in shapes[index]:
            if (triangles := triangles + len(shape.triangles)) > MAX_TRIANGLES:
                raise RetraceError(f"it has over {MAX_TRIANGLES:,} triangles; simplify it")
            vertices = shape.vertices.astype(np.float64)
            vertices[:, :3] = vertices[:, :3] @ file_from_node[:3, :3].T + file_from_node[:3, 3]
            parts.append(Mesh(vertices, shape.triangles))
    if not triangles:
        raise RetraceError("no floor: it holds no triangles; export it again with its meshes")
    mesh = Mesh.join(parts)
    if not np.isfinite(mesh.vertices[:, :3]).all():
        raise RetraceError("some vertices are not finite numbers; export it again")
    return mesh


def _placements(document: Json) -> list[tuple[int, Array]]:
    """Each use of a mesh: its index, and where it stands."""
    nodes, scenes = document.get("nodes", []), document.get("scenes") or [{}]
    waiting = [(root, np.eye(4)) for root in scenes[document.get("scene", 0)].get("nodes", ())]
    placed, seen = [], set()
    while waiting:
        index, file_from_parent = waiting.pop()
        if index in seen:
            raise ValueError(f"node {index} has two parents")
        seen.add(index)
        node, matrix = nodes[index], np.eye(4)
        if "matrix" in node:
            matrix = np.reshape(node["matrix"], (4, 4)).T
        else:
            turn = Rotation.from_quat(node.get("rotation", (0, 0, 0, 1))).as_matrix()
            matrix[:3] = np.column_stack(
                [turn * node.get("scale", 1), node.get("translation", (0, 0, 0))]
            )
        file_from_node = file_from_parent @ matrix
        waiting += [(child, file_from_node) for child in node.get("children", ())]
        if "mesh" in node:
            placed.append((node["mesh"], file_from_node))
    return placed


def _surface(file: GltfFile, primitive: Json, layers: dict[int, int]) -> Mesh:
    factor, texture = [0.6] * 3, Json()
    if "material" in primitive:
        factor, texture = _base_colour(file.json["materials"][primitive["material"]])
    transform = texture.get("extensions", {}).get("KHR_texture_transform", {})
    uv_name = f"TEXCOORD_{transform.get('texCoord', texture.get('texCoord', 0))}"
    arrays = file.arrays(primitive, ("POSITION", "COLOR_0", uv_name))
    positions, linear = arrays["POSITION"], np.rint(255 * np.array(factor)) / 255
    if "COLOR_0" in arrays:
        linear = arrays["COLOR_0"][:, :3] * (linear if "material" in primitive else 1)
    layer, uvs = 0, np.zeros(2)
    if texture:
        if uv_name not in arrays:
            raise RetraceError(f"a textured mesh has no {uv_name}; export it with its UVs")
        layer = layers.setdefault(file.image_of(texture["index"]), len(layers) + 1)
        cos, sin = np.cos(transform.get("rotation", 0)), np.sin(transform.get("rotation", 0))
        uvs = arrays[uv_name] * transform.get("scale", 1) @ np.array([[cos, -sin], [sin, cos]])
        uvs = uvs + transform.get("offset", 0)
    indices = arrays.get("indices", np.arange(len(positions))).ravel().astype(np.int64)
    if indices.max(initial=-1) >= len(positions):
        raise ValueError("a triangle names a vertex that is not there")
    triangles = _triangles(indices, primitive.get("mode", TRIANGLES))
    # glTF's colours are linear, and we draw in sRGB.
    return Mesh.of(positions, uvs, linear.clip(0, 1) ** (1 / 2.2), layer, triangles)


def _base_colour(material: Json) -> tuple[list[float], Json]:
    paint, name = material.get("pbrMetallicRoughness", {}), "baseColor"
    if GLOSSY in material.get("extensions", {}):
        paint, name = material["extensions"][GLOSSY], "diffuse"
    return paint.get(f"{name}Factor", [1.0] * 3)[:3], paint.get(f"{name}Texture", {})


def _triangles(indices: Array, mode: int) -> Array:
    """A strip's winding is left to alternate, as both faces are drawn."""
    if mode == TRIANGLES:
        return indices.reshape(-1, 3)
    firsts = indices[:-2] if mode == STRIP else np.full_like(indices[2:], indices[0])
    return np.column_stack([firsts, indices[1:-1], indices[2:]])


def _textures(file: GltfFile, images: list[int]) -> Array:
    """White, and then each image, all at one size that keeps to the budget."""
    if len(images) > MAX_TEXTURES:
        raise RetraceError(f"it has over {MAX_TEXTURES:,} textures; join them in atlases")
    most_px = min(MAX_SIDE_PX, int((TEXTURE_BUDGET_PX / (len(images) + 1)) ** 0.5))
    # Each is shrunk as it is read, as a scan's atlases would not all fit in memory.
    pictures = [
        picture.resize((most_px, most_px)) if max(picture.size) > most_px else picture
        for picture in map(file.picture, images)
    ]
    side = max((max(picture.size) for picture in pictures), default=1)
    textures = np.full((len(images) + 1, side, side, 3), 255, np.uint8)
    for layer, picture in enumerate(pictures, 1):
        textures[layer] = np.asarray(picture.resize((side, side)))
    return textures

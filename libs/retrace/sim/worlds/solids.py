"""The two solids that every generated thing is built from.

Both stand on the point given, and wind anticlockwise from outside, so back faces can be culled.
"""

from collections.abc import Sequence

import numpy as np

from retrace.sim.mesh import Mesh
from retrace.sim.worlds.textures import Material

# A box has four corners on each of six faces, so that each face has its own texture coordinates.
_FACE_AXES = np.repeat([(1, 2, 0), (1, 2, 0), (0, 2, 1), (0, 2, 1), (0, 1, 2), (0, 1, 2)], 4, 0)
_FACE_POINTS = np.array(
    [(u, v, w) for w in (0, 1) * 3 for u, v in ((0, 0), (1, 0), (1, 1), (0, 1))]
)
_BOX_POINTS = np.take_along_axis(_FACE_POINTS, np.argsort(_FACE_AXES), 1) - (0.5, 0.5, 0)
_UV_SOURCES = 3 * np.arange(24)[:, None] + _FACE_AXES[:, :2]
_OUTWARD, _FLIPPED = [(0, 1, 2), (0, 2, 3)], [(0, 2, 1), (0, 3, 2)]
_WINDINGS = np.array([_FLIPPED, _OUTWARD, _OUTWARD, _FLIPPED, _FLIPPED, _OUTWARD])
_BOX_TRIANGLES = (4 * np.arange(6)[:, None, None] + _WINDINGS).reshape(-1, 3)


def box(size_m: Sequence[float], at_m: Sequence[float], material: Material) -> Mesh:
    points = _BOX_POINTS * size_m + at_m
    if material.tile_m is None:
        uvs = _FACE_POINTS[:, :2]
    else:
        uvs = points.take(_UV_SOURCES) / material.tile_m
    return Mesh.of(points, uvs, material.tint, material.layer, _BOX_TRIANGLES)


def lathe(
    radii_m: Sequence[float], height_m: float, at_m: Sequence[float], material: Material
) -> Mesh:
    """A closed, round solid with these radii at even heights."""
    sides = 8
    radii = np.array([0, *radii_m, 0])[:, None]
    heights = np.array([0, *np.linspace(0, height_m, len(radii_m)), height_m])[:, None]
    angles = np.linspace(0, 2 * np.pi, sides + 1)
    x, y, z = np.broadcast_arrays(radii * np.cos(angles), radii * np.sin(angles), heights)
    uvs = np.stack([np.broadcast_to(angles * radii.max(), z.shape), z], -1).reshape(-1, 2)
    first = (np.arange(len(radii) - 1)[:, None] * (sides + 1) + np.arange(sides)).reshape(-1, 1, 1)
    triangles = (first + np.array([(0, 1, sides + 2), (0, sides + 2, sides + 1)])).reshape(-1, 3)
    points = np.stack([x, y, z], -1).reshape(-1, 3) + at_m
    return Mesh.of(points, uvs / (material.tile_m or 1), material.tint, material.layer, triangles)

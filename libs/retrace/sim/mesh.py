"""Triangle meshes in the one layout that the renderer and the floor map read."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from retrace.geometry import Array

POSITION, UV, COLOUR, LAYER = slice(0, 3), slice(3, 5), slice(5, 8), 8


@dataclass(frozen=True)
class Mesh:
    vertices: Array  # (V, 9) float32: position in metres, uv, colour, texture layer.
    triangles: Array  # (T, 3) indices.

    @classmethod
    def of(
        cls, positions: Array, uvs: Array, colour: Array, layer: int, triangles: Array
    ) -> "Mesh":
        vertices = np.empty((len(positions), 9), np.float32)
        vertices[:, POSITION], vertices[:, UV] = positions, uvs
        vertices[:, COLOUR], vertices[:, LAYER] = colour, layer
        return cls(vertices, triangles)

    @classmethod
    def join(cls, meshes: Iterable["Mesh"]) -> "Mesh":
        parts = list(meshes)
        starts = np.cumsum([0, *(len(part.vertices) for part in parts)])
        triangles = [part.triangles + start for part, start in zip(parts, starts, strict=False)]
        return cls(np.concatenate([part.vertices for part in parts]), np.concatenate(triangles))

    def moved(self, x_m: float, y_m: float, z_m: float = 0.0, yaw_rad: float = 0.0) -> "Mesh":
        cos, sin = np.cos(yaw_rad), np.sin(yaw_rad)
        vertices = self.vertices.copy()
        vertices[:, :2] = self.vertices[:, :2] @ np.array([[cos, sin], [-sin, cos]])
        vertices[:, POSITION] += (x_m, y_m, z_m)
        return Mesh(vertices, self.triangles)

    def corners(self) -> Array:
        """Each triangle's positions, shape (T, 3, 3)."""
        return np.ascontiguousarray(self.vertices[:, POSITION]).take(self.triangles, axis=0)

    def only(self, triangles: Array) -> "Mesh":
        """These triangles in this order, with no vertex to spare."""
        kept, used = self.triangles[triangles], np.zeros(len(self.vertices), bool)
        used[kept] = True
        return Mesh(self.vertices[used], (used.cumsum() - 1)[kept])


def bounds(polygons: Array) -> tuple[Array, Array]:
    """`min(1)` and `max(1)`, which numpy is several times slower to take along a short axis."""
    corners = polygons.swapaxes(0, 1)
    return reduce(np.minimum, corners), reduce(np.maximum, corners)


def area_vectors_m2(corners: Array) -> Array:
    return np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]) / 2

"""Things that stand in a scene for one drive only: a crate, a person, furniture that moves."""

from dataclasses import dataclass

import numpy as np

from retrace.geometry import Array
from retrace.sim.mesh import LAYER, Mesh


@dataclass(frozen=True, eq=False)
class Shape:
    """A mesh about the origin. Its footprint is a rectangle with rounded corners."""

    mesh: Mesh
    textures: Array
    half_size_m: Array
    corner_m: float

    @classmethod
    def of(cls, mesh: Mesh, textures: Array, *, rounded: bool = False) -> "Shape":
        low, high = mesh.vertices[:, :2].min(0), mesh.vertices[:, :2].max(0)
        mesh, half_size_m = mesh.moved(*-(low + high) / 2), (high - low) / 2
        used, mesh.vertices[:, LAYER] = np.unique(mesh.vertices[:, LAYER], return_inverse=True)
        return cls(mesh, textures[used.astype(int)], half_size_m, rounded * half_size_m.min())


@dataclass(frozen=True)
class Thing:
    shape: Shape
    pose: Array

    def clearance_at(self, points_m: Array) -> Array:
        cos, sin = np.cos(self.pose[2]), np.sin(self.pose[2])
        local_m = (points_m[..., :2] - self.pose[:2]) @ np.array([[cos, -sin], [sin, cos]])
        outside_m = np.maximum(np.abs(local_m) - self.shape.half_size_m + self.shape.corner_m, 0)
        return np.maximum(np.hypot(outside_m[..., 0], outside_m[..., 1]) - self.shape.corner_m, 0)

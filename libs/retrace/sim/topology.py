"""What is joined to what in a mesh, and which of its parts are closed solids."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from retrace.geometry import Array
from retrace.sim.mesh import POSITION, Mesh, area_vectors_m2, bounds

WELD_M = 1e-5


def groups(*columns: Array) -> Array:
    """Labels from 0, equal where every column's whole number is."""
    hashed = np.zeros(len(columns[0]), np.uint64)  # Far quicker to sort than rows.
    for column in columns:
        hashed = (hashed + column.astype(np.int64).view(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        hashed ^= hashed >> np.uint64(29)
    return np.unique(hashed, return_inverse=True)[1]


def weld(mesh: Mesh) -> Array:
    """Each vertex's point. Vertices share one where a texture or a colour has a seam."""
    return groups(*np.rint(mesh.vertices[:, POSITION].T / WELD_M))


def components(links: Array, count: int) -> Array:
    """A label for each of `count` nodes, equal for those that rows of `links` join."""
    ends = links[:, :-1].ravel(), links[:, 1:].ravel()
    graph = coo_array((np.ones(len(ends[0]), bool), ends), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def boxes(low_m: Array, high_m: Array, labels: Array) -> tuple[Array, Array]:
    """The centre and half size of a box round each label's boxes. No label may be unused."""
    order = np.argsort(labels, kind="stable")
    starts = np.flatnonzero(np.diff(labels[order], prepend=-1))
    low_m = np.minimum.reduceat(low_m[order], starts)
    high_m = np.maximum.reduceat(high_m[order], starts)
    return (low_m + high_m) / 2, (high_m - low_m) / 2


@dataclass(frozen=True)
class Shells:
    """Surfaces of triangles that meet edge to edge. From outside, a closed one hides its inside.

    A file's own word is no guide: most call every surface double-sided, and some are inside out.
    """

    of_triangle: Array
    outward: Array  # 1 if closed and anticlockwise from outside, -1 if clockwise, and 0 if open.
    centres_m: Array
    reach_m: Array

    @classmethod
    def find(cls, mesh: Mesh, points: Array) -> "Shells":
        starts, ends = points[mesh.triangles].ravel(), points[mesh.triangles[:, [1, 2, 0]]].ravel()
        edges, senses = groups(np.minimum(starts, ends), np.maximum(starts, ends)), starts < ends
        # Two triangles are of one shell if they alone share an edge, and run both ways along it.
        owners, users = np.arange(len(edges)) // 3, np.full((edges.max() + 1, 2), -1)
        users[edges, senses.astype(int)] = owners
        paired = (np.bincount(edges) == 2) & (users[:, 0] >= 0) & (users[:, 1] >= 0)
        shells = components(users[paired], len(mesh.triangles))

        corners = mesh.corners()
        centres_m, reach_m = boxes(*bounds(corners), shells)
        offsets_m = corners[:, 0] - centres_m[shells]
        volumes_m3 = np.bincount(shells, np.einsum("ij,ij->i", offsets_m, area_vectors_m2(corners)))
        outward = np.sign(volumes_m3)
        # Other edges, as where two solids touch, leave no gap if a shell runs both ways along them.
        loose = np.flatnonzero(~paired[edges])
        seams = groups(edges[loose], shells[owners[loose]])
        gaps = np.bincount(seams, np.sign(starts - ends)[loose])[seams] != 0
        outward[shells[owners[loose[gaps]]]] = 0
        return cls(shells, outward, centres_m, reach_m)

    @classmethod
    def always_outside(cls, mesh: Mesh) -> "Shells":
        """For a mesh known to be of anticlockwise solids that no camera enters."""
        nowhere = np.full((1, 3), -np.inf)
        return cls(np.zeros(len(mesh.triangles), int), np.ones(1), np.zeros((1, 3)), nowhere)

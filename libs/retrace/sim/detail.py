"""Levels of detail, by merging the vertices in each cell of ever coarser grids."""

from collections.abc import Iterator

import numpy as np

from retrace.geometry import Array
from retrace.sim.mesh import POSITION, UV, Mesh, area_vectors_m2
from retrace.sim.topology import components, groups

CELLS_M = 0.005 * 2.0 ** np.arange(6)
KEPT_CELLS = 1.0  # A triangle with the area of this many cells stays exactly as it is.
SIDED_CELL_M = 0.04  # Coarser cells are only seen from afar, where thin things may fade.


def coarser(mesh: Mesh, points: Array, tiles: Array) -> Iterator[tuple[Mesh, Array]]:
    """For each of `CELLS_M`, a mesh, and which triangles of the first are left in it.

    No vertex leaves its cell. What tiles share stays put, so that no crack opens between tiles
    at different levels. So do large triangles, which keeps walls, legs and bars as they are.
    """
    vertices, triangles, sources = mesh.vertices, mesh.triangles, np.arange(len(mesh.triangles))
    # Separate objects must not run together, nor charts: the separate pieces of a texture.
    objects = components(points[triangles], points.max() + 1)[points]
    sides = _sides(mesh, points)[points]
    charts = components(triangles, len(vertices))
    charts = groups(charts, *np.floor(4 * vertices[:, UV].T))  # One may wrap round to meet itself.
    for cell_m in CELLS_M:
        corner_points, corner_tiles = points[triangles], tiles[sources, None]
        area_m2 = area_vectors_m2(Mesh(vertices, triangles).corners())
        large = np.einsum("ij,ij->i", area_m2, area_m2) > (KEPT_CELLS * cell_m**2) ** 2
        any_tile, fixed = np.zeros(points.max() + 1, int), np.zeros(points.max() + 1, bool)
        any_tile[corner_points] = corner_tiles
        fixed[corner_points[any_tile[corner_points] != corner_tiles]] = True
        fixed[corner_points[large]] = True

        positions_m = _means(vertices[:, POSITION], points)[points]
        owners = np.where(fixed[points], -1 - points, objects)
        points = groups(
            *np.floor(positions_m / cell_m).T,
            owners,
            sides * (cell_m <= SIDED_CELL_M),
            any_tile[points],
        )
        merged = groups(points, charts)
        positions_m = _means(positions_m, points)[points]
        vertices, one = _means(vertices, merged), np.zeros(merged.max() + 1, int)
        one[merged] = np.arange(len(merged))
        vertices[:, POSITION] = positions_m[one]
        points, objects, sides, charts = points[one], objects[one], sides[one], charts[one]

        triangles = merged[triangles]
        first, second, third = points[triangles].T
        left = (first != second) & (second != third) & (third != first)
        triangles, sources = triangles[left], sources[left]
        yield Mesh(vertices, triangles), sources


def _sides(mesh: Mesh, points: Array) -> Array:
    """Which of six ways each point faces. Were a thin pole's sides merged, it would vanish."""
    corners, vectors_m2 = points[mesh.triangles].ravel(), area_vectors_m2(mesh.corners())
    normals = np.array([np.bincount(corners, v.repeat(3), points.max() + 1) for v in vectors_m2.T])
    return np.vstack([normals, -normals]).argmax(0)


def _means(rows: Array, labels: Array) -> Array:
    counts = np.bincount(labels)
    return np.column_stack([np.bincount(labels, each) / counts for each in rows.T]).astype(
        np.float32
    )

"""Choosing the triangles that a view needs. A software rasteriser pays dearly for each one."""

from collections.abc import Callable, Iterator

import numpy as np

from retrace.geometry import Array
from retrace.sim.detail import CELLS_M, coarser
from retrace.sim.mesh import Mesh, area_vectors_m2, bounds
from retrace.sim.occlusion import hidden
from retrace.sim.topology import Shells, boxes, groups, weld

TILE_M = 1.0
CELL_PX = 2.0  # The most that a cell may span. Vertices move to its middle, so by about half.
WORTHWHILE = 0.8  # A tile gains a level only if that leaves under this share of its triangles.
FEW_TRIANGLES = 20_000  # Levels of detail would take longer to make than they save.
BANDS_M = (2.0, 5.0)  # Depths at which to stop, and see what has been hidden so far.
WORTH_A_LOOK = 8000  # With fewer triangles to come, looking costs more than it saves.
CLEAR_M = 0.25  # Nearer to a solid than this, the near plane may cut it open.

_SIDES = np.array([[1, 0, 0, 1], [-1, 0, 0, 1], [0, 1, 0, 1], [0, -1, 0, 1]], float)  # Clip space.


class Culler:
    """A mesh in tiles, each at several levels of detail. `mesh` holds them all."""

    def __init__(self, mesh: Mesh, *, closed: bool) -> None:
        """`closed` promises solids that are anticlockwise from outside, and spares the search."""
        points = weld(mesh)
        self._shells = Shells.always_outside(mesh) if closed else Shells.find(mesh, points)
        low_m, high_m = bounds(mesh.corners())
        # Floors and walls go apart, as they would make a tile seem near from anywhere.
        wide = (high_m - low_m > TILE_M) @ np.ones(3, bool)
        tiles = groups(*np.floor((low_m + high_m) / (2 * TILE_M)).T, wide)
        centres_m, reach_m = boxes(low_m, high_m, tiles)
        self._tile_boxes = np.vstack([centres_m.T, np.ones(len(centres_m)), reach_m.T])

        self._wide = np.bincount(tiles, wide) > 0

        levels = [(mesh, np.arange(len(tiles)))]
        if len(tiles) > FEW_TRIANGLES:
            levels += coarser(mesh, points, tiles)
        self.mesh, sources, self._spans = _stacked(levels, tiles)
        self._shell_of = self._shells.of_triangle[sources]

        corners = self.mesh.corners()
        outward = area_vectors_m2(corners) * self._shells.outward[self._shell_of, None]
        low_m, high_m = bounds(corners)
        # For each triangle, a plane that has its outside in front, and a sphere about it.
        self._bounds = np.column_stack(
            [
                outward,
                -np.einsum("ij,ij->i", outward, corners[:, 0]),
                (low_m + high_m) / 2,
                np.linalg.norm(high_m - low_m, axis=1) / 2,
            ]
        ).astype(np.float32)

    def visible(
        self,
        clip_from_world: Array,
        eye_m: Array,
        focal_px: float,
        depth_so_far_m: Callable[[], Array] | None = None,
    ) -> Iterator[Array]:
        """Triangles of `mesh`, in lots. Draw each lot before taking the next."""
        sides, ahead = _SIDES @ clip_from_world, clip_from_world[3]
        sides /= np.linalg.norm(sides[:, :3], axis=1, keepdims=True)
        planes = np.vstack([sides, -ahead])
        furthest_m = np.hstack([planes, np.abs(planes[:, :3])]) @ self._tile_boxes
        tiles, nearest_m = np.flatnonzero((furthest_m[:4] > 0).all(0)), -furthest_m[4]
        levels = CELLS_M[: len(self._spans) - 1].searchsorted(nearest_m[tiles] * CELL_PX / focal_px)
        spans = self._spans[levels, tiles]
        for band_m in BANDS_M:
            later = (nearest_m[tiles] > band_m) & ~self._wide[tiles]
            if depth_so_far_m is None or spans[later, 1].sum() < WORTH_A_LOOK:
                break
            yield self._facing(spans[~later], sides, ahead, eye_m)
            boxes_m = self._tile_boxes[:, tiles[later]]
            later[later] = ~hidden(depth_so_far_m(), clip_from_world, boxes_m)
            tiles, spans = tiles[later], spans[later]
        yield self._facing(spans, sides, ahead, eye_m)

    def _facing(self, spans: Array, sides: Array, ahead: Array, eye_m: Array) -> Array:
        """Those in view, roughly nearest first, so that what they hide is never shaded."""
        firsts, counts = spans.T
        triangles = np.repeat(firsts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        # One product gives each triangle's facing, its depth, and how far inside each side it is.
        tests = np.zeros((6, 8), np.float32)
        tests[0, :3], tests[0, 3] = eye_m, 1
        tests[1, 4:7], tests[2:, 4:7], tests[1:, 7] = ahead[:3], sides[:, :3], 1
        results = tests @ self._bounds.take(triangles, axis=0).T
        wanted = results[0] >= 0
        shells = self._shells
        around = (np.abs(shells.centres_m - eye_m) < shells.reach_m + CLEAR_M).all(1)
        if around.any():
            wanted |= around.take(self._shell_of.take(triangles))
        wanted &= (results[2:] > -sides[:, 3:].astype(np.float32)).all(0)
        kept = np.flatnonzero(wanted)
        # Few ranks sort quickly, and keep together the neighbours that share vertices.
        ranks = 16 * np.sqrt(np.abs(results[1].take(kept) + np.float32(ahead[3])))
        order = np.minimum(ranks, 255).astype(np.uint8).argsort(kind="stable")
        return triangles.take(kept.take(order))


def _stacked(levels: list[tuple[Mesh, Array]], tiles: Array) -> tuple[Mesh, Array, Array]:
    """One mesh, the source of each triangle, and each level's first and count in each tile."""
    meshes, all_sources, spans = [], list[Array](), []
    span = np.full((tiles.max() + 1, 2), 2 * len(tiles))
    for mesh, sources in levels:
        counts = np.bincount(tiles[sources], minlength=len(span))
        gains = counts < WORTHWHILE * span[:, 1]
        kept = np.flatnonzero(gains[tiles[sources]])
        kept = kept[np.argsort(tiles[sources[kept]], kind="stable")]
        firsts = sum(map(len, all_sources)) + (counts * gains).cumsum() - counts
        spans.append(span := np.where(gains[:, None], np.column_stack([firsts, counts]), span))
        meshes.append(mesh.only(kept))
        all_sources.append(sources[kept])
    return Mesh.join(meshes), np.concatenate(all_sources), np.array(spans)

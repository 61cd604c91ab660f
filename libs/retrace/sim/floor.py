"""The floor map: how far each spot is from the nearest obstacle or edge."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy.spatial import KDTree

from retrace.errors import NoRoomError, RetraceError
from retrace.geometry import Array
from retrace.sim.mesh import area_vectors_m2, bounds
from retrace.sim.things import Thing

CELL_M = 0.025
MAX_CELLS_A_SIDE = 4000  # Past 100 m, cells grow instead.
MAX_SIDE_M = 400.0
MIN_FLOOR_M2, SKY_M2 = 2.0, 1000.0
LEVELS_TRIED, COARSE_CELLS = 48, 257
STOREY_M = 1.8  # The least from one floor to the next.
UNEVEN_M, PATCH_M = 0.15, 0.5  # How far a scanned floor may stray, and over what it is flat.
STEP_M = 0.05  # Carpets and sills up to this height are floor.


@dataclass(frozen=True)
class FloorMap:
    clearance_m: Array  # Indexed [y, x]; 0 in obstacles and off the floor.
    origin_m: Array  # The centre of cell [0, 0].
    cell_m: float
    things: tuple[Thing, ...] = ()  # Not drawn in `clearance_m`.

    def among(self, things: Iterable[Thing]) -> "FloorMap":
        return replace(self, things=tuple(things))

    def clearance_at(self, points_m: Array) -> Array:
        """Takes points or poses. The map's rim is never free, so all beyond it reads 0."""
        cells = np.rint((points_m[..., :2] - self.origin_m) / self.cell_m).astype(np.intp)
        cells = np.minimum(np.maximum(cells, 0), np.array(self.clearance_m.shape[::-1]) - 1)
        clearance_m = np.asarray(self.clearance_m[cells[..., 1], cells[..., 0]])
        for thing in self.things:
            clearance_m = np.minimum(clearance_m, thing.clearance_at(points_m))
        return clearance_m

    def ranges_m(self, pose: Array, bearings_rad: Array, reach_m: float) -> Array:
        """How far along each bearing the first obstacle is, or infinity."""
        steps_m, headings = np.arange(0.12, reach_m, 0.04), pose[2] + bearings_rad
        rays = np.stack([np.cos(headings), np.sin(headings)], axis=-1)
        hits = self.clearance_at(pose[:2] + steps_m[:, None, None] * rays) < 1.1 * self.cell_m
        return np.where(hits.any(0), steps_m[hits.argmax(0)], np.inf)


@dataclass(frozen=True)
class Storeys:
    heights_m: tuple[float, ...] = ()  # From the lowest.
    squatness: float = 0.0  # The main floor's area over the square of a storey's height.


def find_storeys(corners: Array) -> Storeys:
    """The floors of a scene. `corners` is (T, 3, 3), z up.

    The main one is the highest level surface that most of the scene stands over. A slab's
    underside, the ground outside and a sky box's bottom are lower, and little stands over a shelf
    or a ceiling. Any other is a storey away, and has a fair share of its area and its walls.
    """
    corners = _main_island(corners)
    heights_m, level_m2 = corners[:, :, 2].mean(1), _level_areas_m2(corners)
    bottoms_m, tops_m = bounds(corners[:, :, 2])
    # What stands counts by its area, but not the long, low edge of a slab, nor a sky box.
    areas_m2 = _areas_m2(corners)
    weights = np.minimum(areas_m2, (tops_m - bottoms_m) ** 2) * (areas_m2 < SKY_M2)
    upright = np.abs(area_vectors_m2(corners)[:, 2]) < 0.3 * areas_m2
    cells = _coarse_cells(corners)
    columns, rows = np.rint(cells.mean(1)).astype(int).T
    by_cm, members = np.unique(np.rint(100 * heights_m), return_inverse=True)
    support, walls, floor_m2, extent_m2, untried_m2 = {}, {}, {}, {}, level_m2.copy()
    for _ in range(LEVELS_TRIED):
        height_m = float(by_cm[np.bincount(members, untried_m2).argmax()] / 100)
        rise_m = heights_m - height_m
        level = (np.abs(rise_m) <= 0.025) & (untried_m2 > 0)  # A scan is not flat.
        if untried_m2[level].sum() < MIN_FLOOR_M2:
            break
        untried_m2[level] = 0
        over = (_footprint(cells[level])[rows, columns] > 0) & (rise_m > 0)
        support[height_m] = weights[over].sum()
        walls[height_m] = weights[over & upright & (rise_m < STOREY_M + 0.5)].sum()
        floor_m2[height_m] = level_m2[np.abs(rise_m) <= STEP_M].sum()
        extent_m2[height_m] = np.ptp(corners[level, :, :2], axis=(0, 1)).prod()
    if (most := max(support.values(), default=0)) <= 0.2 * weights.sum():
        return Storeys()
    bearing_m = [height_m for height_m, weight in support.items() if weight >= 0.7 * most]
    # Walls may stand on a ledge, which spans the floor under it but covers little of it.
    main_m = max(
        top_m
        for top_m in bearing_m
        if not any(
            floor_m2[h] > 2.5 * floor_m2[top_m] and extent_m2[h] < 2 * extent_m2[top_m]
            for h in bearing_m
            if h < top_m
        )
    )
    floors_m = [main_m]
    while others := {
        height_m: weight
        for height_m, weight in walls.items()
        if weight > 0.25 * walls[main_m]
        and floor_m2[height_m] > 0.25 * floor_m2[main_m]
        and np.abs(np.subtract(floors_m, height_m)).min() >= STOREY_M
    }:
        best_m = max(others, key=others.__getitem__)
        slab_m = (h for h in others if others[h] >= 0.7 * others[best_m] and h < best_m + STOREY_M)
        floors_m.append(max(slab_m))
    order = np.argsort(tops_m)
    top_m = tops_m[order[np.searchsorted(weights[order].cumsum(), 0.9 * weights.sum())]]
    storey_m = max(STOREY_M, (top_m - min(floors_m)) / len(floors_m))
    return Storeys(tuple(sorted(floors_m)), floor_m2[main_m] / storey_m**2)


def map_floor(corners: Array, robot_height_m: float) -> FloorMap:
    """Map a scene whose floor is at z = 0. What overhangs above the robot is no obstacle."""
    corners = _evened(corners)
    on_floor = (bounds(np.abs(corners[:, :, 2]))[1] <= STEP_M) & (_level_areas_m2(corners) > 0)
    if not on_floor.any():
        raise NoRoomError(
            "no floor: nothing level lies at its height; check --up, --scale and --floor"
        )
    floor = _main_island(corners[on_floor])[:, :, :2]
    low, high = _extent(floor)
    side_m = float((high - low).max())
    if side_m > MAX_SIDE_M:
        raise RetraceError(
            f"the floor is {side_m:.0f} m across, over the limit of {MAX_SIDE_M:.0f}; "
            "give the metres in one of its units, as --scale 0.001 for millimetres"
        )
    cell_m = max(CELL_M, side_m / MAX_CELLS_A_SIDE)
    origin_m = low - 2 * cell_m
    free = np.zeros(np.ceil((high - origin_m) / cell_m).astype(int)[::-1] + 3, np.uint8)
    _fill(free, (floor - origin_m) / cell_m, 1)
    _fill(free, (_slice(corners, STEP_M, robot_height_m) - origin_m) / cell_m, 0)
    return FloorMap(cells_to_edge(free) * cell_m, origin_m, cell_m)


def cells_to_edge(mask: Array) -> Array:
    """How far each cell of a uint8 grid is from the nearest zero."""
    cells = cv2.distanceTransform(mask, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    # OpenCV's last bit depends on where the array lies in memory. The squares are whole numbers,
    # and rounding them lets a seed give the same episode every time.
    return np.sqrt(np.rint(cells * cells))


def _evened(corners: Array) -> Array:
    """Press a scanned floor flat, as its sags and ripples would read as holes and obstacles."""
    low = bounds(np.abs(corners[:, :, 2]))[1] <= UNEVEN_M
    level_m2 = _level_areas_m2(corners) * low
    if level_m2[np.ptp(corners[:, :, 2], axis=1) < 1e-4].sum() >= 0.5 * level_m2.sum():
        return corners  # Modelled, not scanned.
    ground_m = corners[level_m2 > 0].mean(1)
    # Each patch's median height, which the foot of a chair does not move.
    _, patches, counts = np.unique(
        np.floor(ground_m[:, :2] / PATCH_M), axis=0, return_inverse=True, return_counts=True
    )
    order = np.lexsort((ground_m[:, 2], patches.ravel()))
    ground_m = ground_m[order[counts.cumsum() - counts // 2 - 1]]
    corners = corners.copy()
    near = np.abs(corners[:, :, 2]) <= UNEVEN_M + STEP_M
    points_m = corners[near]
    rise_m = points_m[:, 2] - ground_m[KDTree(ground_m[:, :2]).query(points_m[:, :2])[1], 2]
    corners[near, 2] = np.where(np.abs(rise_m) <= STEP_M, 0, rise_m)
    return corners


def _extent(corners: Array) -> tuple[Array, Array]:
    """The least and the greatest x and y. One axis at a time is many times quicker."""
    x_m, y_m = corners[:, :, 0], corners[:, :, 1]
    return np.array([x_m.min(), y_m.min()]), np.array([x_m.max(), y_m.max()])


def _areas_m2(corners: Array) -> Array:
    return np.linalg.norm(area_vectors_m2(corners), axis=1)


def _level_areas_m2(corners: Array) -> Array:
    """Each triangle's area if it is level, or else 0."""
    vectors_m2 = area_vectors_m2(corners)
    areas_m2 = np.linalg.norm(vectors_m2, axis=1)
    return np.where(np.abs(vectors_m2[:, 2]) > 0.95 * areas_m2, areas_m2, 0.0)


def _main_island(corners: Array) -> Array:
    """Drop what stands apart from the largest piece: a stray object must not stretch the map."""
    while True:
        cells = _coarse_cells(corners)
        _, labels = cv2.connectedComponents(_footprint(cells))
        island = labels[tuple(np.rint(cells[:, 0, ::-1]).astype(int).T)]
        kept = island == np.bincount(island, _areas_m2(corners) + 1e-9).argmax()
        if kept.all():
            return corners
        corners = corners[kept]


def _coarse_cells(corners: Array) -> Array:
    """The corners from above, on a small grid over all of them."""
    low, high = _extent(corners)
    return (corners[:, :, :2] - low) / max(0.5, (high - low).max() / (COARSE_CELLS - 2))


def _footprint(cells: Array) -> Array:
    covered = np.zeros((COARSE_CELLS, COARSE_CELLS), np.uint8)
    _fill(covered, cells, 1)
    return cv2.dilate(covered, np.ones((3, 3), np.uint8))


def _slice(corners: Array, low_m: float, high_m: float) -> Array:
    """The outline from above of each triangle's part between two heights, shape (T, 6, 2)."""
    bottoms_m, tops_m = bounds(corners[:, :, 2])
    starts = corners[(tops_m > low_m) & (bottoms_m < high_m)]
    edges = np.roll(starts, -1, axis=1) - starts
    rise_m = np.where(np.abs(edges[..., 2:]) < 1e-9, 1e-9, edges[..., 2:])
    crossings = np.sort((np.array([low_m, high_m]) - starts[..., 2:]) / rise_m, axis=-1)
    inside = (crossings[..., 0] <= 1) & (crossings[..., 1] >= 0)
    ends = starts[:, :, None, :2] + crossings.clip(0, 1)[..., None] * edges[:, :, None, :2]
    # At most one edge misses the slice. It repeats the point before it.
    before = np.roll(ends, 1, axis=1)[:, :, 1:]
    return np.where(inside[..., None, None], ends, before).reshape(-1, 6, 2)


def _fill(grid: Array, polygons: Array, value: int) -> None:
    """Paint convex polygons with their outlines, so that a wall of no thickness still shows."""
    size = np.array(grid.shape[::-1])
    low, high = bounds(polygons)
    polygons = polygons[((high >= 0) & (low <= size)).all(1)]
    cells = np.rint(polygons.clip(-30_000, 30_000)).astype(np.int32)
    # Most of a detailed mesh's triangles fall in one cell, and need no call of their own.
    dots = (cells == cells[:, :1]).all((1, 2)) & (cells[:, 0] < size).all(1)
    grid[cells[dots, 0, 1], cells[dots, 0, 0]] = value
    for polygon in cells[~dots]:
        cv2.fillConvexPoly(grid, polygon, (value,))

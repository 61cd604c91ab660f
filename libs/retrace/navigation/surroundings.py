"""A few seconds' memory of obstacles, on a small grid about the robot, and ways round them."""

import cv2
import numpy as np

from retrace.geometry import Array
from retrace.navigation.model import RANGES_M, SECTORS, Scan, sector_edges_rad

CELL_M, REACH = 0.05, 40
THICKNESS_M = 0.25  # Nothing is known behind a surface, but it is taken to be this thick.
MEMORY_M = 4.0
MAX_ASIDE_M = 1.3
SEEN_FROM, SOLID_FROM = 0.45, 0.3
_AXIS_M = np.arange(-REACH, REACH + 1) * CELL_M
_Y_M, _X_M = np.meshgrid(_AXIS_M, _AXIS_M, indexing="ij")
_RINGS = np.rint(np.hypot(_X_M, _Y_M) / CELL_M).astype(int)
_MOVES = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if x or y]


def _within(distances_m: Array) -> Array:
    """For each range bin and each distance, the share of the bin that is nearer than that."""
    ratio = np.log(np.maximum(distances_m, 1e-3) / RANGES_M[:, None])
    shares = np.clip(0.5 + ratio / np.log(RANGES_M[1] / RANGES_M[0]), 0, 1)
    return np.vstack([shares, np.zeros(len(distances_m))]).astype(np.float32)


_RING_M = np.arange(_RINGS.max() + 1) * CELL_M
_REACHED, _PASSED = _within(_RING_M), _within(_RING_M - THICKNESS_M)


class Surroundings:
    def __init__(self) -> None:
        # In the robot's frame, [y, x]: the chance of any obstacle, and of a new one; the last plan.
        self._grid: Array = np.zeros((*_RINGS.shape, 3), np.float32)
        self._cells: Array | None = None

    def move(self, moved: Array) -> None:
        cos, sin = np.cos(moved[2]), np.sin(moved[2])
        turn = np.array([[cos, -sin], [sin, cos]])
        warp = np.column_stack([turn, REACH + moved[:2] / CELL_M - turn @ (REACH, REACH)])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        self._grid = cv2.warpAffine(self._grid, warp, _RINGS.shape, flags=flags)
        self._grid *= np.exp(-np.hypot(*moved[:2]) / MEMORY_M)

    def see(self, scan: Scan, weight: float) -> None:
        if self._cells is None:
            edges_rad = sector_edges_rad(float(scan.hfov_rad[0]))
            sectors = np.searchsorted(-edges_rad, -np.arctan2(_Y_M, _X_M)) - 1
            self._cells = sectors % (SECTORS + 1) * len(_RING_M) + _RINGS  # The last is unseen.
        seen = np.zeros((SECTORS + 1, len(_RING_M), 3), np.float32)
        hidden = scan.ranges @ _PASSED
        solid = scan.ranges @ _REACHED - hidden
        seen[:-1] = np.stack([solid, solid * scan.new[:, None], 1 - hidden], -1)
        seen = seen.reshape(-1, 3)[self._cells]
        self._grid[..., :2] += 0.5 * weight * (seen[..., :2] - self._grid[..., :2] * seen[..., 2:])

    def room_m(self, points_m: Array, *, new: bool) -> Array:
        """How far each point is from any obstacle, or from one that was not there at teaching."""
        return _at(_distances_m(self._grid[..., int(new)] > SEEN_FROM), points_m)

    def risk(self, points_m: Array) -> Array:
        """How much of anything is close about each point, from 0 to 1."""
        return _at(cv2.GaussianBlur(self._grid[..., 0], (0, 0), 0.16 / CELL_M), points_m)

    def way_round(self, route_m: Array, past: int, radius_m: float, *, sure: bool) -> Array | None:
        """Points from the robot to the route, from its point `past` on. None if there is no room."""
        off_route_m, (anything, new, planned) = (
            _distances_m(_drawn(route_m) > 0),
            cv2.split(self._grid),
        )
        # The teacher drove there, so what seems to be on the route and is not new is likely not there.
        bar = np.where(off_route_m > 0.25, SOLID_FROM, 1.0 if sure else SEEN_FROM)
        solid = (new > SOLID_FROM) | (anything > bar) | (off_route_m > MAX_ASIDE_M + radius_m)
        room_m = _distances_m(solid) - radius_m
        costs = 1 + off_route_m + 150 * np.maximum(0.28 - room_m, 0) ** 2 + 30 * (room_m < 0.02)
        costs *= 1 - 0.45 * cv2.dilate(planned, np.ones((7, 7)))  # Keep to one side.
        way_m = _cheapest_way(
            cv2.blur(costs, (2, 2))[::2, ::2], route_m[min(past, len(route_m) - 1) :]
        )
        self._grid[..., 2] = _drawn(way_m)
        # A robot that is already too close to something may still drive away from it.
        rooms_m = _at(room_m, way_m[2:4]), self.room_m(way_m[2:9], new=True) - radius_m
        return way_m if np.concatenate(rooms_m).min(initial=1) > -0.03 else None


def _cells(points_m: Array) -> Array:
    return np.rint(points_m[..., :2] / CELL_M).astype(np.int32) + REACH


def _at(grid: Array, points_m: Array) -> Array:
    cells = np.clip(_cells(points_m), 0, 2 * REACH)
    return np.asarray(grid[cells[..., 1], cells[..., 0]])


def _drawn(points_m: Array) -> Array:
    return cv2.polylines(np.zeros(_RINGS.shape, np.uint8), [_cells(points_m)], False, (1,))


def _distances_m(solid: Array) -> Array:
    cells = cv2.distanceTransform((~solid).astype(np.uint8), cv2.DIST_L2, 5)
    return np.minimum(cells, 2 * REACH) * CELL_M


def _cheapest_way(costs: Array, targets_m: Array) -> Array:
    """Spread the cost to go out from the targets, on every other cell, and then walk down it."""
    side = len(costs)
    to_go = np.full((side + 2, side + 2), np.inf, np.float32)
    x, y = np.clip(_cells(targets_m) // 2, 0, side - 1).T + 1
    to_go[y, x], inner = 0, to_go[1:-1, 1:-1]
    steps = [
        (to_go[1 + dy : 1 + dy + side, 1 + dx : 1 + dx + side], np.hypot(dx, dy) * costs)
        for dy, dx in _MOVES
    ]
    for _ in range(side):
        for neighbours, cost in steps:
            np.minimum(inner, neighbours + cost, out=inner)
    way = [(REACH // 2, REACH // 2)]
    while inner[way[-1]] > 0 and len(way) < 2 * side:
        dy, dx = _MOVES[int(np.argmin([ahead[way[-1]] + cost[way[-1]] for ahead, cost in steps]))]
        way.append((way[-1][0] + dy, way[-1][1] + dx))
    return (2 * np.array(way)[:, ::-1] - REACH) * CELL_M

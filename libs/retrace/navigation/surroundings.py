"""A few seconds' memory of obstacles, on a small grid about the robot, and ways round them."""

import math

import cv2
import numpy as np

from retrace.geometry import Array, compose, relative, wrap
from retrace.navigation.model import RANGES_M, SECTORS, Scan, sector_edges_rad

CELL_M, REACH = 0.05, 40
FAR_M = 2 * REACH * CELL_M
THICKNESS_M = 0.25  # Nothing is known behind a surface, but it is taken to be this thick.
MEMORY_M = 4.0
MAX_ASIDE_M = 1.3
SEEN_FROM, SOLID_FROM = 0.45, 0.3  # A chance that stops the robot, and one that it steers clear of.
_AXIS_M = np.arange(-REACH, REACH + 1) * CELL_M
_Y_M, _X_M = np.meshgrid(_AXIS_M, _AXIS_M, indexing="ij")
_RINGS = np.rint(np.hypot(_X_M, _Y_M) / CELL_M).astype(int)
_DEGREES = np.rint(np.degrees(np.arctan2(_Y_M, _X_M))).astype(int) % 360
_BEARINGS_RAD = np.radians(np.arange(360))
_MOVES = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if x or y]


def _within(distances_m: Array) -> Array:
    """For each range bin and each distance, the share of the bin that is nearer than that."""
    ratio = np.log(np.maximum(distances_m, 1e-3) / RANGES_M[:, None])
    shares = np.clip(0.5 + ratio / np.log(RANGES_M[1] / RANGES_M[0]), 0, 1)
    return np.vstack([shares, np.zeros(len(distances_m))]).astype(np.float32)


_RING_M = np.arange(_RINGS.max() + 1) * CELL_M
_REACHED, _PASSED = _within(_RING_M), _within(_RING_M - THICKNESS_M)


class Surroundings:
    """Its methods take and give points in the robot's frame."""

    def __init__(self) -> None:
        # Three planes by [y, x]: the chance of any obstacle, and of a new one; and the last way
        # round. They slide by whole cells and never turn: resampling would blur small things away.
        self._grid: Array = np.zeros((3, *_RINGS.shape), np.float32)
        self._pose = np.zeros(3)  # The robot's, from the grid's middle.

    def move(self, moved: Array) -> None:
        self._pose = compose(self._pose, moved)
        x, y = (round(place_m / CELL_M) for place_m in self._pose[:2].tolist())
        self._pose[:2] -= (x * CELL_M, y * CELL_M)
        kept = self._grid[:, _overlap(y), _overlap(x)]
        self._grid = np.zeros_like(self._grid)
        self._grid[:, _overlap(-y), _overlap(-x)] = kept
        self._grid *= math.exp(-math.hypot(*moved[:2]) / MEMORY_M)

    def see(self, scan: Scan, weight: float) -> None:
        # By sector and ring: anything, something new, and in view. The last sector is out of view.
        seen = np.zeros((3, SECTORS + 1, len(_RING_M)), np.float32)
        hidden = scan.ranges @ _PASSED
        solid = scan.ranges @ _REACHED - hidden
        seen[:, :-1] = solid, solid * scan.new[:, None], 1 - hidden
        seen *= 0.5 * weight
        bearings_rad = wrap(_BEARINGS_RAD - self._pose[2])
        sectors = np.searchsorted(-sector_edges_rad(float(scan.hfov_rad[0])), -bearings_rad) - 1
        cells = (sectors % (SECTORS + 1) * len(_RING_M)).take(_DEGREES) + _RINGS
        seen = seen.reshape(3, -1).take(cells, 1, mode="clip")
        self._grid[:2] += seen[:2] - self._grid[:2] * seen[2]

    def room_m(self, points_m: Array, *, new: bool) -> Array:
        """How far each point is from any obstacle, or from one that was not there at teaching."""
        if not (solid := self._grid[int(new)] > SEEN_FROM).any():
            return np.full(len(points_m), FAR_M)
        return _at(_distances_m(solid), self._on_grid(points_m))

    def risk(self, points_m: Array) -> Array:
        """How much of anything is close about each point, from 0 to 1."""
        nearby = cv2.GaussianBlur(self._grid[0], (0, 0), 0.16 / CELL_M)
        return _at(nearby, self._on_grid(points_m))

    def way_round(self, path: Array, past: int, radius_m: float, *, sure: bool) -> Array | None:
        """Points from the robot to the path, from its pose `past` on. None if there is no room."""
        anything, new, planned = self._grid
        route_m = self._on_grid(path)
        off_route_m = _distances_m(_drawn(route_m) > 0)
        # The teacher drove there, so what seems to be on the route, and is not new, may not be.
        bar = np.where(off_route_m > 0.25, SOLID_FROM, 1.0 if sure else SEEN_FROM)
        solid = (new > SOLID_FROM) | (anything > bar) | (off_route_m > MAX_ASIDE_M + radius_m)
        room_m = _distances_m(solid) - radius_m
        costs = 1 + off_route_m + 150 * np.maximum(0.28 - room_m, 0) ** 2 + 80 * (room_m < 0)
        costs *= 1 - 0.45 * cv2.dilate(planned, np.ones((7, 7)))  # Keep to one side.
        targets_m = route_m[min(past, len(route_m) - 1) :]
        way_m = _cheapest_way(cv2.blur(costs, (2, 2))[::2, ::2], targets_m)
        self._grid[2] = _drawn(way_m)
        # A robot that is already too close to something may still drive away from it.
        new_room_m = _at(_distances_m(new > SEEN_FROM), way_m[2:9]) - radius_m
        if min(_at(room_m, way_m[2:4]).min(initial=1), new_room_m.min(initial=1)) <= -0.03:
            return None
        return relative(self._pose, np.pad(way_m, ((0, 0), (0, 1))))[:, :2]

    def _on_grid(self, points_m: Array) -> Array:
        cos, sin = np.cos(self._pose[2]), np.sin(self._pose[2])
        return self._pose[:2] + points_m[..., :2] @ np.array([[cos, sin], [-sin, cos]])


def _overlap(shift: int) -> slice:
    """The cells along an axis that are still on the grid after it slides."""
    return slice(max(0, shift), max(0, len(_AXIS_M) + shift))


def _cells(points_m: Array) -> Array:
    return np.rint(points_m[..., :2] / CELL_M).astype(np.int32) + REACH


def _at(grid: Array, points_m: Array) -> Array:
    cells = np.minimum(np.maximum(_cells(points_m), 0), 2 * REACH)
    return np.asarray(grid[cells[..., 1], cells[..., 0]])


def _drawn(points_m: Array) -> Array:
    return cv2.polylines(np.zeros(_RINGS.shape, np.uint8), [_cells(points_m)], False, (1,))


def _distances_m(solid: Array) -> Array:
    cells = cv2.distanceTransform((~solid).astype(np.uint8), cv2.DIST_L2, 5)
    return np.minimum(cells * CELL_M, FAR_M)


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

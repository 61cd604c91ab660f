"""Where to go next on the agent's own map, and which way that lies."""

import cv2
import numpy as np
from scipy.ndimage import map_coordinates

from retrace.geometry import Array, wrap
from retrace.mapping.egocentric import CELL_M, EXPLORED, OBSTACLE, SURE
from retrace.mapping.maps import GlobalMap
from retrace.mapping.marching import NEVER, march

POOL = 2
GRID_M = POOL * CELL_M
SIGHT_M = 12.0  # It plans no further from the robot.
NEAR_WALL_SLOWNESS = 2.0
BEARINGS_RAD = np.radians(np.arange(-180, 180, 5))
SHORT_TERM_M = np.array([[0.125], [0.25]])
LEAST_GOAL_M, PATIENCE_M, TURN_M_PER_RAD = 1.0, 4.0, 1.0


class Chart:
    """A coarse copy of the map about the robot. Unknown and visited cells are free."""

    def __init__(self, world: GlobalMap, poses: Array, bumps_m: Array) -> None:
        self._pose = poses[-1]
        here, sight = np.rint(self._pose[:2] / CELL_M).astype(int), round(SIGHT_M / CELL_M)
        low = np.maximum(world.low, here - sight) // POOL * POOL
        size = (np.minimum(world.high, here + sight) - low) // POOL
        self._first_m = (low + (POOL - 1) / 2) * CELL_M
        fine = world.window(low, low + POOL * size)
        sure = cv2.dilate(fine, np.ones((POOL, POOL)), anchor=(0, 0))[::POOL, ::POOL] >= SURE
        self._explored, obstacles = sure[..., EXPLORED], sure[..., OBSTACLE].astype(np.uint8)
        shut = cv2.dilate(obstacles, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3)))
        self._slowness = np.where(cv2.dilate(shut, np.ones((3, 3))), NEAR_WALL_SLOWNESS, 1.0)
        trail = np.zeros_like(shut)
        cv2.polylines(trail, [self._cells(poses).astype(np.int32)], False, (1,), lineType=4)
        shut[trail > 0] = 0
        shut[tuple(self._cells(bumps_m).T[::-1])] = 1
        x, y = self._here = self._cells(self._pose)
        shut[y, x] = 0
        self._slowness[shut > 0] = 0
        self._explored[max(y - 2, 0) : y + 3, max(x - 2, 0) : x + 3] = True

    def frontier(self, tried_m: Array, rng: np.random.Generator) -> Array:
        """A place at the edge of the known, with much unknown about it and not far to go."""
        distances_m = GRID_M * march(self._slowness * self._explored, self._here)
        unknown = (~self._explored).astype(np.float32)
        rows, columns = np.nonzero(distances_m < NEVER * GRID_M)
        places_m = self._first_m + GRID_M * np.column_stack([columns, rows])
        offsets_m = places_m - self._pose[:2]
        turns_rad = np.abs(wrap(np.arctan2(offsets_m[:, 1], offsets_m[:, 0]) - self._pose[2]))
        gain = cv2.blur(unknown, (15, 15)) * cv2.dilate(unknown, np.ones((3, 3)))
        effort_m = distances_m[rows, columns] + TURN_M_PER_RAD * turns_rad
        worth = gain[rows, columns] * np.exp(-effort_m / PATIENCE_M)
        worth += 1e-6 * rng.random(len(worth))  # With no frontier left, anywhere will do.
        for place_m in (self._pose[:2], *tried_m):
            worth *= np.where(np.hypot(*(places_m - place_m).T) < LEAST_GOAL_M, 1e-7, 1)
        return np.asarray(places_m[worth.argmax()])

    def plan(self, goal_m: Array) -> "Plan":
        """To the place nearest the goal that can be reached."""
        _, pieces = cv2.connectedComponents((self._slowness > 0).astype(np.uint8), connectivity=4)
        cells = np.argwhere(pieces == pieces[tuple(self._here[::-1])])[:, ::-1]
        goal = cells[np.square(cells - self._cells(goal_m)).sum(1).argmin()]
        return Plan(GRID_M * march(self._slowness, goal, self._here), self._first_m)

    def _cells(self, points_m: Array) -> Array:
        cells = np.rint((points_m[..., :2] - self._first_m) / GRID_M).astype(int)
        return cells.clip(0, np.array(self._explored.shape[::-1]) - 1)


class Plan:
    """How far the goal is from each cell."""

    def __init__(self, distances_m: Array, first_m: Array) -> None:
        # What is shut counts as a little further than its neighbours, and so can be interpolated.
        beside_m = cv2.erode(distances_m, np.ones((3, 3))) + 4 * GRID_M
        self._distances_m, self._first_m = np.minimum(distances_m, beside_m), first_m

    def way(self, pose: Array) -> tuple[float, float]:
        """The bearing of the best place a step away, and how far the goal is from there."""
        headings = pose[2] + BEARINGS_RAD
        x, y = (pose[:2] - self._first_m) / GRID_M
        reach = SHORT_TERM_M / GRID_M
        places = [y + reach * np.sin(headings), x + reach * np.cos(headings)]
        distances_m = map_coordinates(self._distances_m, places, order=1, mode="nearest")
        best = (distances_m.sum(0) + 0.02 * np.abs(BEARINGS_RAD)).argmin()  # Ties go straight on.
        return float(BEARINGS_RAD[best]), float(distances_m[-1, best])

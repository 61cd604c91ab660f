"""Geodesic paths that keep a given distance from every obstacle."""

import cv2
import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from retrace.errors import NoRoomError
from retrace.geometry import Array
from retrace.sim.floor import FloorMap

NODE_SPACING_M = 0.1
SNAP_M = 0.5  # How far a given start or goal may move, to stand clear.


class Planner:
    """Dijkstra on a grid, then pulled straight.

    It keeps to one piece of floor: the largest, or that nearest to `near_m`.
    """

    def __init__(self, floor: FloorMap, clearance_m: float, near_m: Array | None = None) -> None:
        self.floor, self._clearance_m = floor, clearance_m
        stride = max(1, round(NODE_SPACING_M / floor.cell_m))
        free = floor.clearance_m[::stride, ::stride] >= clearance_m
        count, labels, stats, _ = cv2.connectedComponentsWithStats(free.astype(np.uint8))
        if count < 2:
            raise NoRoomError(
                f"no floor with {clearance_m:.2f} m free all round; check --up, --scale and --floor"
            )
        piece, spacing_m = 1 + stats[1:, cv2.CC_STAT_AREA].argmax(), stride * floor.cell_m
        if near_m is not None:
            offsets_m = floor.origin_m + spacing_m * np.argwhere(free)[:, ::-1] - near_m
            piece = labels[free][np.linalg.norm(offsets_m, axis=1).argmin()]
        rows, columns = np.nonzero(labels == piece)
        self.places_m = floor.origin_m + spacing_m * np.column_stack([columns, rows])
        node_at = np.full(np.add(free.shape, 1), -1, np.int32)  # The extra row and column stay -1.
        node_at[rows, columns] = np.arange(len(rows))
        moves = np.array([(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if x or y])
        neighbours = node_at[rows[:, None] + moves[:, 0], columns[:, None] + moves[:, 1]]
        linked = neighbours >= 0
        costs_m = np.broadcast_to(spacing_m * np.hypot(*moves.T), linked.shape)[linked]
        starts = np.concatenate([[0], linked.sum(1).cumsum()]).astype(np.int32)
        self._graph = csr_array((costs_m, neighbours[linked], starts), shape=(len(rows),) * 2)

    def random_place(self, rng: np.random.Generator) -> int:
        return int(rng.integers(len(self.places_m)))

    def random_leg(
        self, rng: np.random.Generator, start: int, length_m: tuple[float, float]
    ) -> tuple[Array, int] | None:
        """Corners (N, 2) of the shortest path to a random place that far off, and the place."""
        distances_m, before = dijkstra(
            self._graph, indices=start, limit=length_m[1], return_predecessors=True
        )
        reached = np.flatnonzero(np.isfinite(distances_m) & (distances_m >= length_m[0]))
        if not len(reached):
            return None
        end = int(rng.choice(reached))
        return self._corners_m(before, start, end), end

    def leg(self, start: int, end: int) -> Array:
        before = dijkstra(self._graph, indices=start, return_predecessors=True)[1]
        return self._corners_m(before, start, end)

    def between(self, start_m: Array, goal_m: Array) -> Array | None:
        """Corners of the shortest path between two points, on whichever piece of floor has both."""
        planner = self
        if None in (ends := [self._place_at(start_m), self._place_at(goal_m)]):
            planner = Planner(self.floor, self._clearance_m, start_m)
            ends = [planner._place_at(start_m), planner._place_at(goal_m)]
        start, goal = ends
        return None if start is None or goal is None or start == goal else planner.leg(start, goal)

    def _place_at(self, point_m: Array) -> int | None:
        """The nearest place, unless it is far off or behind a wall."""
        distances_m = np.linalg.norm(self.places_m - point_m, axis=1)
        place = int(distances_m.argmin())
        way_m = np.linspace(point_m, self.places_m[place], 40)
        reached = distances_m[place] <= SNAP_M and self.floor.clearance_at(way_m).min() > 0
        return place if reached else None

    def _corners_m(self, before: Array, start: int, end: int) -> Array:
        nodes = [end]
        while nodes[-1] != start:
            nodes.append(before[nodes[-1]])
        return self._straighten(self.places_m[nodes[::-1]])

    def _straighten(self, points_m: Array) -> Array:
        corners = [0]
        while (here := corners[-1]) < len(points_m) - 1:
            ahead_m = points_m[here + 1 :] - points_m[here]
            shares = np.linspace(0, 1, 2 * len(ahead_m) + 1)[:, None, None]
            clearance_m = self.floor.clearance_at(points_m[here] + shares * ahead_m).min(0)
            in_sight = np.flatnonzero(clearance_m >= self._clearance_m - self.floor.cell_m)
            corners.append(here + 1 + int(in_sight.max(initial=0)))
        return points_m[corners]

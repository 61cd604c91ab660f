"""Scan matching: point-to-line ICP of each egocentric map to what was seen before it."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from scipy.spatial import cKDTree

from retrace.geometry import Array, compose, relative
from retrace.mapping.egocentric import CELL_M, FIRST_CELL_M, OBSTACLE, SIDE, SURE
from retrace.mapping.runs import Run

LOOSE = np.tile([0.05, 0.05, math.radians(2)], (3, 1))  # The error of unknown odometry, by action.
LEAST_SPREAD = np.array([0.002, 0.002, math.radians(0.05)])
NEIGHBOURHOOD = 7  # Cells a side, in which a line is fitted.
MAX_THICKNESS = 0.3  # Of that line: its variance across, over its variance along.
MEMORY = 2000  # Points.
GATE_M, NEW_M, POINT_SPREAD_M = 0.3, 0.06, 0.04
ITERATIONS = 4

_Y, _X = np.mgrid[:SIDE, :SIDE].astype(np.float32)
_POWERS = np.dstack([np.ones_like(_X), _X, _Y, _X * _X - _Y * _Y, 2 * _X * _Y, _X * _X + _Y * _Y])


class ScanMatcher:
    """Points and normals are complex numbers, x + iy, which turn by multiplication."""

    def __init__(self, first_map: Array) -> None:
        self._points, self._normals = _outline(first_map)

    def locate(self, guess: Array, spread: Array, egocentric: Array) -> Array:
        """The pose that best suits both the map and a guess with these deviations."""
        points, normals = _outline(egocentric)
        pose, new = guess, np.ones(len(points), bool)
        if len(points) and len(self._points):
            tree = cKDTree(_pairs(self._points), balanced_tree=False, compact_nodes=False)
            for _ in range(ITERATIONS):
                turn = np.exp(1j * pose[2])
                at = points * turn + complex(*pose[:2])
                apart_m, nearest = tree.query(_pairs(at), distance_upper_bound=GATE_M)
                nearest = np.minimum(nearest, len(self._points) - 1)
                facing = self._normals[nearest] / turn  # As the robot sees it.
                paired = (apart_m < GATE_M) & ((facing / normals).real > 0.8)
                off_m = ((at - self._points[nearest]) / self._normals[nearest]).real
                slopes = np.array([facing.real, facing.imag, (points.conj() * facing).imag])
                weighted = slopes * paired / (POINT_SPREAD_M**2 + off_m**2)  # Cauchy's weights.
                move = np.linalg.solve(
                    weighted @ slopes.T + np.diag(spread**-2.0),
                    relative(pose, guess) / spread**2 - weighted @ off_m,
                )
                pose, new = compose(pose, move), ~paired | (apart_m > NEW_M)
        # The first sight of a wall is kept, as the pose was better then.
        turn = np.exp(1j * pose[2])
        self._points = np.append(self._points, points[new] * turn + complex(*pose[:2]))[-MEMORY:]
        self._normals = np.append(self._normals, normals[new] * turn)[-MEMORY:]
        return pose


def calibrate(trips: Sequence[Run]) -> tuple[Array, Array]:
    """The constant error of each action and the spread about it, with matching for the truth."""
    per_action, misses, actions = np.zeros((3, 3)), [], []
    for trip in trips:
        matcher, poses = ScanMatcher(trip.maps[0]), [np.zeros(3)]
        for step, egocentric in zip(
            trip.odometry + trip.actions @ per_action, trip.maps[1:], strict=True
        ):
            poses.append(matcher.locate(compose(poses[-1], step), LOOSE[0], egocentric))
        misses.append(relative(np.array(poses[:-1]), np.array(poses[1:])) - trip.odometry)
        actions.append(trip.actions)
        # Where a map says nothing, a match repeats its guess. So forget the first, poor guesses.
        missed, acted = (np.vstack(each[len(each) // 4 :]) for each in (misses, actions))
        per_action = np.linalg.solve(acted.T @ acted + np.eye(3), acted.T @ missed)
    left_over, kinds = np.abs(missed - acted @ per_action), np.abs(acted).argmax(1)
    spread = [
        1.48 * np.median(left_over[kinds == kind], axis=0) if kind in kinds else LOOSE[kind]
        for kind in range(3)
    ]
    return per_action, np.maximum(spread, LEAST_SPREAD)


def _outline(egocentric: Array) -> tuple[Array, Array]:
    """Points on the obstacles that look like lines, and their normals toward the robot."""
    solid = egocentric[..., OBSTACLE] >= SURE
    size = (NEIGHBOURHOOD, NEIGHBOURHOOD)
    sums = cv2.boxFilter(
        _POWERS * solid[..., None], -1, size, normalize=False, borderType=cv2.BORDER_CONSTANT
    )[solid].astype(float)
    means = sums / sums[:, :1]
    centres = means[:, 1] + 1j * means[:, 2]
    stretch = means[:, 3] + 1j * means[:, 4] - centres**2  # Its angle is twice the line's.
    total = means[:, 5] - np.abs(centres) ** 2
    lines = (sums[:, 0] >= 4) & (
        total - np.abs(stretch) < MAX_THICKNESS * (total + np.abs(stretch))
    )
    points = centres[lines] * CELL_M + complex(*FIRST_CELL_M)
    normals = 1j * np.exp(0.5j * np.angle(stretch[lines]))
    return points, np.where((points / normals).real > 0, -normals, normals)


def _pairs(points: Array) -> Array:
    return points.view(float).reshape(-1, 2)

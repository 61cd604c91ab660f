"""The map of what one frame shows.

It is uint8 (y, x, channel), with the robot at the middle of the edge x = 0, looking along x.
The channels are how sure it is of an obstacle, and of having seen the cell.
"""

import functools
import math

import cv2
import numpy as np

from retrace.geometry import Array
from retrace.mapping.recipes import Pretraining
from retrace.sim.scene import Camera

CELL_M, SIDE = 0.05, 64
REACH_M = SIDE * CELL_M
FIRST_CELL_M = np.array([CELL_M, CELL_M - REACH_M]) / 2  # The centre of cell [0, 0].
OBSTACLE, EXPLORED = 0, 1
SURE = 128  # From this value up, a channel says yes.
HIGHEST_OBSTACLE_M = 1.5
CAMERA = Camera(hfov_deg=90, height_m=1.25, width_px=128, height_px=128)


def camera_of(settings: Pretraining) -> Camera:
    hfov_deg, height_m = (
        settings.hfov or CAMERA.hfov_deg,
        settings.camera_height_m or CAMERA.height_m,
    )
    return Camera(
        hfov_deg, height_m, settings.camera_pitch_deg, CAMERA.width_px, settings.camera_rows
    )


def project(depth_m: Array, camera: Camera) -> Array:
    """The map of a depth picture of the camera's size, in which 0 is no reading."""
    forward_m, left_m, up_m = _rays(camera) * depth_m
    up_m += camera.height_m
    low = (depth_m > 0) & (up_m < HIGHEST_OBSTACLE_M)
    columns, rows = forward_m / CELL_M, left_m / CELL_M + SIDE / 2
    inside = (columns >= 0) & (columns < SIDE) & (rows >= 0) & (rows < SIDE)
    # The agent's 0.25 m, from 1.25 m up. A lower robot is stopped by lower things.
    hit = low & inside & (up_m > np.clip(camera.height_m / 5, 0.1, 0.25))
    obstacle, explored = np.zeros((2, SIDE, SIDE), np.uint8)
    obstacle[rows[hit].astype(np.intp), columns[hit].astype(np.intp)] = 255

    # Far floor falls between the rows of a small picture, so fill each ray to its farthest point.
    farthest = (forward_m * low).argmax(0), np.arange(camera.width_px)
    home = np.array([0, SIDE / 2])
    ends = np.where(low.any(0)[:, None], np.column_stack([columns[farthest], rows[farthest]]), home)
    cv2.fillPoly(explored, [np.vstack([home, ends]).astype(np.int32)], (255,))
    return np.dstack([obstacle, explored | obstacle])


def placed(egocentric: Array, frame_from_base: Array, first_cell_m: Array, side: int) -> Array:
    """The map on a square grid in another frame, whose cell [0, 0] is centred on `first_cell_m`."""
    cos, sin = math.cos(frame_from_base[2]), math.sin(frame_from_base[2])
    turn = np.array([[cos, -sin], [sin, cos]])
    shift = (frame_from_base[:2] + turn @ FIRST_CELL_M - first_cell_m) / CELL_M
    return cv2.warpAffine(egocentric, np.column_stack([turn, shift]), (side, side))


@functools.cache
def _rays(camera: Camera) -> Array:
    """Forward, left and up for each metre of depth: (3, height, width)."""
    focal_px = camera.width_px / 2 / math.tan(math.radians(camera.hfov_deg) / 2)
    sizes = camera.width_px, camera.height_px
    right, down = np.meshgrid(*((np.arange(size) - (size - 1) / 2) / focal_px for size in sizes))
    rays = np.tensordot(camera.axes(0).T, [right, down, np.ones_like(right)], 1)
    return rays.astype(np.float32)

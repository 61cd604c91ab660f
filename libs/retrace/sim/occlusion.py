"""Which boxes lie wholly behind what has been drawn so far."""

import cv2
import numpy as np

from retrace.geometry import Array

BLOCK_PX = 4


def hidden(depth_m: Array, clip_from_world: Array, boxes: Array) -> Array:
    """`boxes` is (7, N): each centre, 1, and its half size. `depth_m` is far where it is empty."""
    centres, reach = clip_from_world @ boxes[:4], np.abs(clip_from_world[:, :3]) @ boxes[4:]
    low, high = centres - reach, centres + reach
    ends_m = np.maximum([low[3], high[3]], 1e-6)[:, None]
    half_px = np.array(depth_m.shape[::-1])[:, None] / 2
    outline = np.array([(low[:2] / ends_m).min(0), (high[:2] / ends_m).max(0)])
    first, last = (((outline + 1) * half_px).clip(0, 2 * half_px - 1) / BLOCK_PX).astype(int)

    # Four windows with sides of a power of two cover any rectangle.
    across, down = powers = np.log2(last - first + 1).astype(int)
    (left, top), (right, bottom) = first, last + 1 - 2**powers
    farthest_m = _window_maxima(depth_m)[down, across, [[top], [bottom]], [left, right]]
    return farthest_m.max((0, 1)) < low[3] * 0.999  # A surface must not hide its own box.


def _window_maxima(depth_m: Array) -> Array:
    """At [j, i, y, x], the greatest depth in 2**j by 2**i blocks, from block [y, x] on."""
    block = np.ones((BLOCK_PX, BLOCK_PX), np.uint8)
    blocks = cv2.dilate(depth_m, block, anchor=(0, 0))[::BLOCK_PX, ::BLOCK_PX]
    table = np.zeros((*(side.bit_length() for side in blocks.shape), *blocks.shape), np.float32)
    table[0, 0] = blocks
    for i in range(table.shape[1] - 1):
        before, step = table[0, i], 2**i
        np.maximum(before[:, :-step], before[:, step:], out=table[0, i + 1, :, :-step])
    for j in range(table.shape[0] - 1):
        before, step = table[j], 2**j
        np.maximum(before[:, :-step], before[:, step:], out=table[j + 1, :, :-step])
    return table

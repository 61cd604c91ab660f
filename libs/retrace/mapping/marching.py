"""Fast marching: when a front that starts in one cell reaches each of the others."""

import numpy as np

from retrace.geometry import Array

NEVER = 1e9
GROUP = 0.75  # Cells this close in time hardly bear on each other, so they are settled together.
PAST_TARGET = 4.0


def march(slowness: Array, source: Array, target: Array | None = None) -> Array:
    """First-order arrival times, or NEVER. Slowness is 1 or more a cell, and 0 where it is shut.

    Cells are (x, y). It stops soon after `target`. The front moves a group of cells at a time
    (Kim, 2001) instead of one off a heap, which lets numpy do the work.
    """
    padded = np.pad(slowness, 1)
    width, cost = padded.shape[1], padded.ravel()
    times, is_open, in_band = np.full(cost.size, NEVER), cost > 0, np.zeros(cost.size, bool)
    sides = np.array([[-1], [1], [-width], [width]])
    band = np.array([(source[1] + 1) * width + source[0] + 1])
    end = 0 if target is None else (target[1] + 1) * width + target[0] + 1
    times[band] = 0
    while len(band) and (now := (in_time := times[band]).min()) < times[end] + PAST_TARGET:
        settled = in_time <= now + GROUP
        is_open[band[settled]] = False
        near = (band[settled] + sides).ravel()
        near = np.unique(near[is_open[near]])
        along_x, along_y = times[near + sides].reshape(2, 2, -1).min(1)
        step = cost[near]
        gap = np.minimum(np.abs(along_x - along_y), step)
        times[near] = np.minimum(along_x, along_y) + (gap + np.sqrt(2 * step**2 - gap**2)) / 2
        band = np.concatenate([band[~settled], near[~in_band[near]]])
        in_band[near] = True
    return times.reshape(padded.shape)[1:-1, 1:-1]

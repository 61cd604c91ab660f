"""A map of a whole drive, and its export for ROS."""

import json
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np

from retrace.files import PathLike, atomic_path, write_text
from retrace.geometry import Array, compose
from retrace.mapping.egocentric import CELL_M, EXPLORED, OBSTACLE, REACH_M, SURE, placed

PATCH = 94  # Cells a side that hold an egocentric map at any angle.
OCCUPIED, UNKNOWN, FREE = 0, 205, 254  # As map_server reads them.


class GlobalMap:
    """The cell-wise maximum of egocentric maps. It grows to hold them.

    `cells` is laid out as they are. Cell (x, y) is centred on (x, y) times CELL_M.
    """

    def __init__(self, maps: Iterable[Array] = (), poses: Iterable[Array] = ()) -> None:
        self.cells = np.zeros((1, 1, 2), np.uint8)
        self.low = np.zeros(2, int)  # The (x, y) of cells[0, 0].
        for egocentric, pose in zip(maps, poses, strict=True):
            self.add(egocentric, pose)

    @property
    def high(self) -> Array:
        return self.low + self.cells.shape[1::-1]

    def add(self, egocentric: Array, pose: Array) -> None:
        middle_m = compose(pose, np.array([REACH_M / 2, 0, 0]))[:2]
        low = np.rint(middle_m / CELL_M).astype(int) - PATCH // 2
        if (low < self.low).any() or (low + PATCH > self.high).any():
            grown = np.minimum(low, self.low)
            self.cells, self.low = self.window(grown, np.maximum(low + PATCH, self.high)), grown
        patch = self.cells[_between(low - self.low, low - self.low + PATCH)]
        np.maximum(patch, placed(egocentric, pose, low * CELL_M, PATCH), out=patch)

    def window(self, low: Array, high: Array) -> Array:
        """A copy of the cells from `low` up to `high`. Those beyond the map are unexplored."""
        window = np.zeros((*(high - low)[::-1], 2), np.uint8)
        start, end = np.maximum(low, self.low), np.minimum(high, self.high)
        if (start < end).all():
            part = self.cells[_between(start - self.low, end - self.low)]
            window[_between(start - low, end - low)] = part
        return window

    def explored_m(self) -> Array:
        """The centres of the explored cells, (N, 2)."""
        return (np.argwhere(self.cells[..., EXPLORED] >= SURE)[:, ::-1] + self.low) * CELL_M

    def export(self, path: PathLike) -> None:
        """Write the YAML file that ROS's map_server takes, and its PGM picture beside it."""
        picture, sure = Path(path).with_suffix(".pgm"), self.cells[::-1] >= SURE
        shades = np.select([sure[..., OBSTACLE], sure[..., EXPLORED]], [OCCUPIED, FREE], UNKNOWN)
        with atomic_path(picture) as scratch:
            scratch.write_bytes(cv2.imencode(".pgm", shades.astype(np.uint8))[1].tobytes())
        x_m, y_m = (self.low - 0.5) * CELL_M
        write_text(
            path,
            f"image: {json.dumps(picture.name)}\nmode: trinary\nresolution: {CELL_M}\n"
            f"origin: [{x_m:.3f}, {y_m:.3f}, 0.0]\nnegate: 0\n"
            "occupied_thresh: 0.65\nfree_thresh: 0.196\n",
        )


def overlaid(*maps: GlobalMap) -> list[Array]:
    """The maps' cells, on one grid."""
    low, high = np.min([each.low for each in maps], 0), np.max([each.high for each in maps], 0)
    return [each.window(low, high) for each in maps]


def _between(low: Array, high: Array) -> tuple[slice, slice]:
    return slice(low[1], high[1]), slice(low[0], high[0])

"""Poses from steps, and a global map from poses, with gradients."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from retrace.mapping.egocentric import REACH_M


def integrate(steps: Tensor) -> Tensor:
    """(N, 3) steps give N + 1 poses, from the origin."""
    yaw = functional.pad(steps[:, 2].cumsum(0), (1, 0))
    moves = torch.complex(steps[:, 0], steps[:, 1]) * torch.exp(1j * yaw[:-1])
    places = functional.pad(torch.view_as_real(moves.cumsum(0)), (0, 0, 1, 0))
    return torch.column_stack([places, yaw])


class Canvas:
    """A grid that holds egocentric maps of `side` cells at these poses, so none can leave it.

    Each map is sampled only on the patch that it covers, which equals warping it to the whole.
    """

    def __init__(self, poses: Tensor, side: int) -> None:
        self.cell_m, patch = REACH_M / side, math.ceil((side + 1) * math.sqrt(2)) + 1
        cos, sin = poses[:, 2].cos(), poses[:, 2].sin()
        middles = (poses[:, :2] + REACH_M / 2 * torch.column_stack([cos, sin])) / self.cell_m
        corners = (middles.detach() - (patch - 1) / 2).round()
        x, y = (corners - middles).T
        # From a patch's cells to grid_sample's coordinates, in which a map spans -1 to 1.
        columns = torch.stack([cos, -sin, sin, cos, cos * x + sin * y, cos * y - sin * x], dim=1)
        cells = torch.cartesian_prod(*[torch.arange(patch)] * 2).flip(1)
        grids = functional.pad(cells, (0, 1), value=1).to(poses) @ (
            columns.view(-1, 3, 2) * 2 / side
        )
        self._grids = grids[:, None]
        self.low = corners.amin(0).long()  # The (x, y) of cell [0, 0].
        starts = corners.long() - self.low
        self._width, self._height = (starts.amax(0) + patch).tolist()
        strides = torch.tensor([1, self._width])
        self._indices = (starts @ strides)[:, None] + cells @ strides

    def fuse(self, channel: Tensor, legs: Tensor) -> Tensor:
        """The cell-wise maximum of (N, side, side) maps over leg 0 and over leg 1: (2, y, x)."""
        values = functional.grid_sample(
            channel[:, None], self._grids, align_corners=False
        ).flatten()
        indices = (self._indices + legs[:, None] * self._width * self._height).flatten()
        filled = values.nonzero()[:, 0]
        canvas = values.new_zeros(2 * self._height * self._width)
        canvas = canvas.scatter_reduce(0, indices[filled], values[filled], "amax")
        return canvas.view(2, self._height, self._width)

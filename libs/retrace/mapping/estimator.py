"""What is fitted to correct a step of odometry: a network, or a constant for each action."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from retrace.geometry import Array, relative
from retrace.mapping.egocentric import FIRST_CELL_M, SIDE, placed
from retrace.mapping.recipes import Sizes
from retrace.mapping.runs import Run

UNIT = torch.tensor([0.03, 0.03, math.radians(0.5)])  # Corrections that matter about equally.
LIMIT = torch.tensor([0.25, 0.25, math.radians(15)])  # So that it cannot cancel all motion.


class _Planes(nn.Module):
    def forward(self, pairs: Tensor) -> Tensor:
        return pairs.permute(0, 3, 1, 2) / 255


class PoseEstimator(nn.Module):
    """Compares a map with the one before it, moved by the odometry.

    It starts by changing nothing, which is all that training without noise could teach it.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self._side = sizes.estimator_side
        first, second, third, hidden, head = sizes.estimator
        self.body = nn.Sequential(
            _Planes(),
            *(nn.Conv2d(4, first, 4, 2), nn.ReLU()),
            *(nn.Conv2d(first, second, 4, 2), nn.ReLU()),
            *(nn.Conv2d(second, third, 3), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(third * (self._side // 4 - 4) ** 2, hidden), nn.ReLU()),
        )
        outputs = [nn.Linear(head, 1) for _ in range(3)]
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(hidden, head), nn.ReLU(), output) for output in outputs
        )
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.kaiming_normal_(layer.weight)
                nn.init.zeros_(layer.bias)
        for output in outputs:
            nn.init.zeros_(output.weight)

    def inputs(self, run: Run) -> Tensor:
        """They do not depend on the weights, so they are made once."""
        return self.pairs(run.maps, run.odometry)

    def pairs(self, maps: Sequence[Array] | Array, steps: Array) -> Tensor:
        pairs = (
            np.dstack([placed(before, back, FIRST_CELL_M, SIDE), after])
            for before, after, back in zip(
                maps, maps[1:], relative(steps, np.zeros(3)), strict=False
            )
        )
        size = (self._side, self._side)
        return torch.from_numpy(
            np.array([cv2.resize(pair, size, interpolation=cv2.INTER_AREA) for pair in pairs])
        )

    def forward(self, pairs: Tensor) -> Tensor:
        features = self.body(pairs)
        return _bounded(torch.cat([head(features) for head in self.heads], dim=1))


class PerAction(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.constants = nn.Parameter(torch.zeros(3, 3))

    def inputs(self, run: Run) -> Tensor:
        return torch.from_numpy(run.actions).float()

    def forward(self, actions: Tensor) -> Tensor:
        return actions @ _bounded(self.constants)


Correction = PoseEstimator | PerAction


def _bounded(outputs: Tensor) -> Tensor:
    return LIMIT * torch.tanh(outputs * UNIT / LIMIT)

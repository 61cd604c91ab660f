"""What every policy that heads for one picture has in common.

Axes: B samples, M the width of a remembered frame. Tokens are whatever the encoder gives.
"""

import importlib
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retrace.errors import RetraceError
from retrace.models import encoders, places
from retrace.models.design import Design
from retrace.models.weights import Weights
from retrace.navigation.control import WAYPOINTS

FRAMES = 6  # The newest and five before it.
HEADS = 4
PAPER_LAYERS = 4
STEP_M = 0.075  # A tick at full speed. Targets of about unit size are learned sooner.
FAR_STEPS = 20.0  # Temporal distances stop here, and a goal from another drive is this far.


class SubgoalPolicy(nn.Module):
    """An architecture gives `remember`, `steer` and `losses`, and `distance` to pick subgoals."""

    picks_subgoals: ClassVar[bool] = False
    output_unit_m: Tensor

    def __init__(self, design: Design, encoder: encoders.Frozen) -> None:
        super().__init__()
        self.design, self.encoder = design, encoder
        self.register_buffer("output_unit_m", torch.tensor(STEP_M))
        # These go into its bundle, and take no part in training.
        self.controller: Literal["arc", "bearing"] = "arc"
        self.place_weights: Weights = {}

    def remember(self, tokens: Tensor) -> Tensor:
        """What is kept of a frame, (B, M). It does not depend on the goal."""
        raise NotImplementedError

    def steer(self, history: Tensor, tokens: Tensor, goal_tokens: Tensor, ticks: Tensor) -> Tensor:
        """Waypoints (B, 5, 3) in metres and radians. `ticks` (B, 1) counts a run's frames."""
        raise NotImplementedError

    def distance(self, history: Tensor, tokens: Tensor, goal_tokens: Tensor) -> Tensor:
        """Frames to the goal, (B,)."""
        raise NotImplementedError

    def losses(
        self,
        history: Tensor,
        tokens: Tensor,
        goal_tokens: Tensor,
        waypoints: Tensor,
        goal_steps: Tensor,
        reachable: Tensor,
    ) -> dict[str, Tensor]:
        """Weighted terms, to be summed.

        `history` (B, 6, M) is oldest first and ends with the frame of `tokens`. A goal that is
        not `reachable` comes from another drive, and teaches only the distance.
        """
        raise NotImplementedError

    def in_metres(self, poses: Tensor) -> Tensor:
        """A PoseHead's rows as (x_m, y_m, yaw_rad)."""
        yaw_rad = torch.atan2(poses[..., 3:], poses[..., 2:3])
        return torch.cat([poses[..., :2] * self.output_unit_m, yaw_rad], -1)

    def pose_loss(self, poses: Tensor, waypoints: Tensor, reachable: Tensor) -> Tensor:
        yaw_rad = waypoints[..., 2:]
        parts = waypoints[..., :2] / self.output_unit_m, yaw_rad.cos(), yaw_rad.sin()
        return mean_where((poses - torch.cat(parts, -1)).square().mean((1, 2)), reachable)


def build(design: Design, *, pretrained: bool = True) -> SubgoalPolicy:
    if design.architecture == "matcher":
        raise RetraceError("the matcher heads for no subgoal; name another architecture")
    module = importlib.import_module(f"retrace.models.policies.{design.architecture}")
    policy: SubgoalPolicy = module.Policy(design)
    if pretrained:
        encoders.load_pretrained(policy)
        if not policy.picks_subgoals:  # Now, so that a run cannot fail for them at its end.
            policy.place_weights = places.pretrained(design.places)
    return policy


class PoseHead(nn.Linear):
    """Features (B, C) to five poses (B, 5, 4): x and y in the policy's unit, cosine and sine."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 4 * WAYPOINTS)
        with torch.no_grad():  # Start out driving straight. A heading near (0, 0) is unstable.
            self.weight.mul_(0.1)
            self.bias.copy_(torch.tensor([0.5, 0.0, 1.0, 0.0]).repeat(WAYPOINTS))

    def forward(self, features: Tensor) -> Tensor:
        rows = super().forward(features).float().reshape(-1, WAYPOINTS, 4)
        return torch.cat([rows[..., :2].cumsum(1), F.normalize(rows[..., 2:], dim=-1)], -1)


def dense(before: int, after: int, *, relu: bool = True, dropout: float = 0.0) -> nn.Sequential:
    """A linear layer that keeps its input's scale. Torch's default fades through a deep head."""
    linear = nn.Linear(before, after)
    nn.init.kaiming_normal_(linear.weight, nonlinearity="relu" if relu else "linear")
    return nn.Sequential(nn.Dropout(dropout), linear, nn.ReLU() if relu else nn.Identity())


def mean_where(values: Tensor, wanted: Tensor) -> Tensor:
    """Zero if none is wanted, yet still with a gradient, as DDP waits for every one."""
    return (values * wanted).sum() / wanted.sum().clamp(min=1)


def scaled(width: int, design: Design) -> int:
    """A published width, narrowed in proportion for a design with fewer layers."""
    return width * min(design.layers, PAPER_LAYERS) // PAPER_LAYERS


def dropout_rate(design: Design) -> float:
    """A shallower design is for short runs, which dropout only slows."""
    return 0.1 if design.layers >= PAPER_LAYERS else 0.0

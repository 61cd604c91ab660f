"""ViNT (Shah et al., 2023): trained EfficientNets, a transformer, and a temporal distance."""

import torch
from torch import Tensor, nn

from retrace.models.design import Design
from retrace.models.efficientnet import Summariser
from retrace.models.encoders import Pixels
from retrace.models.subgoal import (
    FAR_STEPS,
    FRAMES,
    HEADS,
    PoseHead,
    SubgoalPolicy,
    dense,
    dropout_rate,
    scaled,
)
from retrace.models.transformer import Block

DISTANCE_WEIGHT = 0.01  # Of squared frames, against the poses' error.


class Context(nn.Module):
    """Six frames, and the newest stacked with the goal, through a transformer: (B, 7, width)."""

    def __init__(self, design: Design, width: int) -> None:
        super().__init__()
        picture_px = design.width_px, design.height_px
        self.frame = Summariser(design.encoder_blocks, 1, picture_px, width)
        self.pair = Summariser(design.encoder_blocks, 2, picture_px, width)
        self.positions = nn.Parameter(0.2 * torch.randn(1, FRAMES + 1, width))
        self.blocks = nn.ModuleList(
            Block(width, HEADS, 4, dropout=dropout_rate(design)) for _ in range(design.layers)
        )

    def forward(
        self, history: Tensor, pixels: Tensor, goal_pixels: Tensor, visible: Tensor | None = None
    ) -> Tensor:
        goal = self.pair(torch.cat([pixels, goal_pixels], -1))
        x = torch.cat([history, goal[:, None]], 1) + self.positions
        for block in self.blocks:
            x = block(x, visible)
        return x


class DistanceHead(nn.Linear):
    """Features (B, C) to frames (B,). It starts out at half the range."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1)

    def forward(self, features: Tensor) -> Tensor:
        return FAR_STEPS * (0.5 + 0.25 * super().forward(features).float()[:, 0])

    def errors(self, features: Tensor, goal_steps: Tensor, reachable: Tensor) -> Tensor:
        """Each sample's weighted loss."""
        wanted = torch.where(reachable, goal_steps.clamp(max=FAR_STEPS), FAR_STEPS)
        return DISTANCE_WEIGHT * (self(features) - wanted).square()


class Policy(SubgoalPolicy):
    picks_subgoals = True

    def __init__(self, design: Design) -> None:
        super().__init__(design, Pixels(design))
        width = scaled(512, design)
        self.context = Context(design, width)
        self.trunk = nn.Sequential(
            nn.Flatten(),
            dense((FRAMES + 1) * width, width, relu=False),
            *map(dense, (width, 256, 128, 64), (256, 128, 64, 32)),
        )
        self.pose_head, self.distance_head = PoseHead(32), DistanceHead(32)

    def remember(self, tokens: Tensor) -> Tensor:
        return self.context.frame(tokens)

    def steer(self, history: Tensor, tokens: Tensor, goal_tokens: Tensor, ticks: Tensor) -> Tensor:
        features = self.trunk(self.context(history, tokens, goal_tokens))
        return self.in_metres(self.pose_head(features))

    def distance(self, history: Tensor, tokens: Tensor, goal_tokens: Tensor) -> Tensor:
        return self.distance_head(self.trunk(self.context(history, tokens, goal_tokens)))

    def losses(
        self,
        history: Tensor,
        tokens: Tensor,
        goal_tokens: Tensor,
        waypoints: Tensor,
        goal_steps: Tensor,
        reachable: Tensor,
    ) -> dict[str, Tensor]:
        features = self.trunk(self.context(history, tokens, goal_tokens))
        return {
            "waypoints": self.pose_loss(self.pose_head(features), waypoints, reachable),
            "distance": self.distance_head.errors(features, goal_steps, reachable).mean(),
        }

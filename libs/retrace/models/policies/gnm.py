"""GNM (Shah et al., 2022): stacked frames through two convolutional nets. PlaceNav drives it."""

import torch
from torch import Tensor, nn

from retrace.models.design import Design
from retrace.models.efficientnet import Summariser
from retrace.models.encoders import Pixels
from retrace.models.subgoal import FRAMES, PoseHead, SubgoalPolicy, dense, scaled


class Policy(SubgoalPolicy):
    def __init__(self, design: Design) -> None:
        super().__init__(design, Pixels(design))
        width, picture_px = scaled(1024, design), self.encoder.picture_px
        self.frames = Summariser(design.encoder_blocks, FRAMES, picture_px, width)
        self.with_goal = Summariser(design.encoder_blocks, FRAMES + 1, picture_px, width)
        self.head = nn.Sequential(nn.ReLU(), dense(2 * width, 256), dense(256, 32), PoseHead(32))

    def remember(self, tokens: Tensor) -> Tensor:
        return tokens.flatten(1)  # The frames meet in the first layer, so only pixels can be kept.

    def poses(self, history: Tensor, goal_pixels: Tensor) -> Tensor:
        width, height = self.encoder.picture_px
        stack = history.reshape(-1, FRAMES, height, width, 3).permute(0, 2, 3, 1, 4).flatten(3)
        parts = self.frames(stack), self.with_goal(torch.cat([stack, goal_pixels], -1))
        return self.head(torch.cat(parts, 1))

    def steer(self, history: Tensor, tokens: Tensor, goal_tokens: Tensor, ticks: Tensor) -> Tensor:
        return self.in_metres(self.poses(history, goal_tokens))

    def losses(
        self,
        history: Tensor,
        tokens: Tensor,
        goal_tokens: Tensor,
        waypoints: Tensor,
        goal_steps: Tensor,
        reachable: Tensor,
    ) -> dict[str, Tensor]:
        return {"waypoints": self.pose_loss(self.poses(history, goal_tokens), waypoints, reachable)}

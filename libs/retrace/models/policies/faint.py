"""FAINT (Suomela et al., 2025): frozen tokens, a fusion with the goal, a sequence encoder."""

import torch
from torch import Tensor, nn

from retrace.models.design import Design
from retrace.models.encoders import Patches, PatchesAndPixels
from retrace.models.fusion import FUSIONS, MLP_FACTOR, Compressor, vector_width
from retrace.models.subgoal import FRAMES, HEADS, PoseHead, SubgoalPolicy, dense, dropout_rate
from retrace.models.transformer import Block


class Policy(SubgoalPolicy):
    def __init__(self, design: Design) -> None:
        encoder = (PatchesAndPixels if design.fusion == "early-conv" else Patches)(design)
        super().__init__(design, encoder)
        width, dropout = vector_width(encoder), dropout_rate(design)
        self.compressor = Compressor(encoder)
        self.fusion = FUSIONS[design.fusion](design, encoder)
        self.state_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.positions = nn.Parameter(0.2 * torch.randn(1, FRAMES + 2, width))
        self.sequence = nn.Sequential(
            *(Block(width, HEADS, MLP_FACTOR, dropout=dropout) for _ in range(design.layers))
        )
        self.head = nn.Sequential(  # As published, the last three layers have nothing between them.
            dense(width, 256, dropout=2 * dropout),
            dense(256, 128, dropout=2 * dropout),
            dense(128, 64, relu=False, dropout=2 * dropout),
            dense(64, 32, relu=False, dropout=2 * dropout),
            PoseHead(32),
        )

    def remember(self, tokens: Tensor) -> Tensor:
        if isinstance(self.encoder, PatchesAndPixels):
            tokens = self.encoder.patches(tokens)
        return self.compressor(tokens)

    def poses(self, history: Tensor, tokens: Tensor, goal_tokens: Tensor) -> Tensor:
        if isinstance(self.encoder, PatchesAndPixels):
            tokens, goal_tokens = self.encoder.pixels(tokens), self.encoder.pixels(goal_tokens)
        goal = self.fusion(tokens, goal_tokens)[:, None]
        state = self.state_token.expand(history.shape[0], -1, -1)
        sequence = torch.cat([history, goal, state], 1) + self.positions
        return self.head(self.sequence(sequence)[:, -1])

    def steer(self, history: Tensor, tokens: Tensor, goal_tokens: Tensor, ticks: Tensor) -> Tensor:
        return self.in_metres(self.poses(history, tokens, goal_tokens))

    def losses(
        self,
        history: Tensor,
        tokens: Tensor,
        goal_tokens: Tensor,
        waypoints: Tensor,
        goal_steps: Tensor,
        reachable: Tensor,
    ) -> dict[str, Tensor]:
        poses = self.poses(history, tokens, goal_tokens)
        return {"waypoints": self.pose_loss(poses, waypoints, reachable)}

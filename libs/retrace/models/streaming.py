"""A subgoal policy as a robot runs it: a frame at a time, each encoded once."""

import torch
from torch import Tensor, nn

from retrace.models.subgoal import SubgoalPolicy


class Steering(nn.Module):
    """One tick: waypoints towards the first keyframe, and the next state."""

    def __init__(self, policy: SubgoalPolicy) -> None:
        super().__init__()
        self.policy = policy

    def forward(
        self, tokens: Tensor, keyframe_tokens: Tensor, history: Tensor, ticks: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`history` (B, 5, M) and `ticks` (B, 1) start as zeros."""
        newest = self.policy.remember(tokens)[:, None]
        frames = torch.cat([torch.where(ticks[..., None] < 0.5, newest, history), newest], 1)
        return self.answer(frames, tokens, keyframe_tokens, ticks), frames[:, 1:], ticks + 1

    def answer(self, frames: Tensor, tokens: Tensor, keyframes: Tensor, ticks: Tensor) -> Tensor:
        return self.policy.steer(frames, tokens, keyframes[:, 0], ticks)


class Ranging(Steering):
    """The same tick, but the temporal distance to every keyframe, (B, K)."""

    def answer(self, frames: Tensor, tokens: Tensor, keyframes: Tensor, ticks: Tensor) -> Tensor:
        count = keyframes.shape[1]
        frames = frames[:, None].expand(-1, count, -1, -1)
        pairs = (
            part.flatten(0, 1) for part in (frames, tokens[:, None].expand_as(keyframes), keyframes)
        )
        return self.policy.distance(*pairs).reshape(-1, count)

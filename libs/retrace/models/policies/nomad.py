"""NoMaD (Sridhar et al., 2023): ViNT's context, a goal that is sometimes hidden, and diffusion."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retrace.models.design import Design
from retrace.models.diffusion import STEPS, Diffusion
from retrace.models.encoders import Pixels
from retrace.models.policies.vint import Context, DistanceHead
from retrace.models.subgoal import FRAMES, SubgoalPolicy, dense, mean_where, scaled
from retrace.navigation.control import WAYPOINTS

HIDDEN_GOAL_SHARE = 0.5
NOISE_TICKS = 64  # A run draws its noise from a bank, so that it can be replayed.
MIN_AHEAD_M = 0.02  # Nearer than this, a point's bearing is mostly noise.


class Policy(SubgoalPolicy):
    picks_subgoals = True
    noise: Tensor

    def __init__(self, design: Design) -> None:
        super().__init__(design, Pixels(design))
        width = scaled(256, design)
        self.context = Context(design, width)
        self.diffusion = Diffusion(width, (width // 4, width // 2, width))
        self.trunk = nn.Sequential(dense(width, width // 4), dense(width // 4, width // 16))
        self.distance_head = DistanceHead(width // 16)
        seeded = torch.Generator().manual_seed(0)
        bank = torch.randn(NOISE_TICKS, STEPS, 2, WAYPOINTS, generator=seeded)
        self.register_buffer("noise", bank)

    def remember(self, tokens: Tensor) -> Tensor:
        return self.context.frame(tokens)

    def steer(self, history: Tensor, tokens: Tensor, goal_tokens: Tensor, ticks: Tensor) -> Tensor:
        condition = self.context(history, tokens, goal_tokens).mean(1)
        steps = self.diffusion.sample(condition, self.noise[ticks[:, 0].long() % NOISE_TICKS])
        x_m, y_m = (self.output_unit_m * steps.cumsum(2)).unbind(1)
        # It predicts no yaw. An arc to a point ends at twice that point's bearing.
        return torch.stack([x_m, y_m, 2 * (y_m / x_m.clamp(min=MIN_AHEAD_M)).atan()], -1)

    def distance(self, history: Tensor, tokens: Tensor, goal_tokens: Tensor) -> Tensor:
        return self.distance_head(self.trunk(self.context(history, tokens, goal_tokens).mean(1)))

    def losses(
        self,
        history: Tensor,
        tokens: Tensor,
        goal_tokens: Tensor,
        waypoints: Tensor,
        goal_steps: Tensor,
        reachable: Tensor,
    ) -> dict[str, Tensor]:
        shown = torch.rand_like(goal_steps) >= HIDDEN_GOAL_SHARE
        visible = F.pad(shown[:, None], (FRAMES, 0), value=True)
        x = self.context(history, tokens, goal_tokens, visible[:, None, None])
        condition = (x * visible[..., None]).sum(1) / visible.sum(1, keepdim=True)
        points = F.pad(waypoints[..., :2].mT / self.output_unit_m, (1, 0))
        distance_errors = self.distance_head.errors(self.trunk(condition), goal_steps, reachable)
        return {
            "diffusion": mean_where(self.diffusion.errors(points.diff(), condition), reachable),
            "distance": mean_where(distance_errors, shown),
        }

"""The work that FAINT's authors do on every tick, in eager torch. Any weights take as long."""

import torch
from torch import Tensor, nn

from retrace.models import places
from retrace.models.design import Design
from retrace.models.subgoal import FRAMES, SubgoalPolicy, build


class AuthorsTick(nn.Module):
    """FAINT on six frames and a goal, all encoded afresh, and EigenPlaces at 640x360.

    Their resizing and filter are left out, which favours the baseline.
    """

    def __init__(self, policy: SubgoalPolicy | None = None) -> None:
        super().__init__()
        self.policy = policy or build(Design(architecture="faint"), pretrained=False)
        self.places = places.Places("eigenplaces")
        self._pictures = _noise(FRAMES + 1, self.policy.encoder.picture_px)
        self._place = _noise(1, places.picture_px(self.policy.design))

    @torch.inference_mode()
    def forward(self) -> tuple[Tensor, Tensor]:
        return self.steer(), self.places(self._place)

    @torch.inference_mode()
    def steer(self) -> Tensor:
        """The policy's share of the tick."""
        frames, goal = self.policy.encoder(self._pictures).split(FRAMES)
        history = self.policy.remember(frames)[None]
        return self.policy.steer(history, frames[-1:], goal, torch.zeros(1, 1))


def _noise(count: int, picture_px: tuple[int, int]) -> Tensor:
    return torch.randint(256, (count, *picture_px[::-1], 3), dtype=torch.uint8)

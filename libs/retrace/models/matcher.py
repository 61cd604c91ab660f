"""The default policy: match, then steer.

FAINT's cross-attention has to discover point matching. Computing the matches outright learns from
a hundredth of the data. Axes: B pictures, K keyframes each, N tokens, C channels.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retrace.models.encoder import COLUMNS, ROWS, TOKEN_STEP, WIDTH
from retrace.navigation.control import WAYPOINTS
from retrace.navigation.model import VIEW_ASPECT

# The keyframes that the policy sees, by arc from where the robot is thought to be.
WINDOW_M = (-0.25, 0.0, 0.22, 0.45, 0.8)
TOKENS = ROWS * COLUMNS
DESCRIPTOR, LOOKS, CHANNELS, SUMMARY = 64, 20, 64, 58
FEATURES = SUMMARY + 6
WAYPOINT_UNIT = 0.1  # Metres and radians for each unit that the network puts out.


def token_rays(hfov_rad: Tensor) -> Tensor:
    """(left, up) for each metre forward, through the middle of each token. Shape (B, N, 2)."""
    index = torch.arange(TOKENS, device=hfov_rad.device)
    left = 1 - (2 * (index % COLUMNS) + 1) / COLUMNS
    up = (1 - (2 * (index // COLUMNS) + 1) / ROWS) / VIEW_ASPECT
    return torch.stack([left, up], -1) * torch.tan(hfov_rad / 2)[:, None, None]


def _by_offset(cosines: Tensor) -> Tensor:
    """Slide row i of (P, N, N) so that its middle column is token i; convolutions can read that."""
    flat = F.pad(cosines.flatten(1), (TOKENS // 2, TOKENS // 2))
    other = torch.arange(TOKENS + 1, device=cosines.device) - TOKENS // 2
    other = other + torch.arange(TOKENS, device=cosines.device)[:, None]
    return flat.reshape(-1, TOKENS, TOKENS + 1) * ((other >= 0) & (other < TOKENS))


class Matcher(nn.Module):
    """Where each keyframe is from here, how surely, and whether it is near at all."""

    def __init__(self) -> None:
        super().__init__()
        self.describe = nn.Linear(WIDTH, DESCRIPTOR, bias=False)
        self.position_bias = nn.Parameter(torch.zeros(TOKENS, DESCRIPTOR))
        self.looks = nn.Linear(WIDTH, LOOKS)
        self.log_sharpness = nn.Parameter(torch.tensor(math.log(12.0)))
        self.from_cosines = nn.Linear(TOKENS + 1, CHANNELS, bias=False)
        self.from_reversed = nn.Linear(TOKENS + 1, CHANNELS, bias=False)
        self.from_geometry = nn.Linear(8 + LOOKS, CHANNELS)
        self.spatial = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(CHANNELS, CHANNELS, 3, stride=2, padding=1),
            nn.ReLU(),
        )
        self.pair = nn.Sequential(
            nn.Linear(CHANNELS * TOKENS // 4, 256),
            nn.LayerNorm(256),
            nn.SiLU(),
            nn.Linear(256, 256),
            nn.SiLU(),
        )
        self.readout = nn.Linear(256, 7 + SUMMARY)

    def forward(
        self, tokens: Tensor, keyframe_tokens: Tensor, hfov_rad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.with_cosines(tokens, keyframe_tokens, hfov_rad)[:4]

    def with_cosines(
        self, tokens: Tensor, keyframe_tokens: Tensor, hfov_rad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Poses, spreads, near logits and features, then all token cosines (B, K, N, N)."""
        batch, count = keyframe_tokens.shape[:2]
        products = self._descriptors(keyframe_tokens).flatten(1, 2) @ self._descriptors(tokens).mT
        reversed_cosines = products.reshape(batch, count, TOKENS, TOKENS)
        cosines = reversed_cosines.mT.contiguous()

        # On a cylinder, a turn shifts every bearing alike and changes no height, whatever the lens.
        left, up = token_rays(hfov_rad).unbind(-1)
        places = torch.stack([left.atan(), up / (1 + left * left).sqrt()], -1)[:, None]
        sharpness = self.log_sharpness.exp()
        geometry = [places.expand(-1, count, -1, -1)]
        for scores in (cosines, reversed_cosines):
            weights = (sharpness * scores).softmax(-1)
            geometry += [
                4 * (weights @ places - places),
                3 * (weights * scores).sum(-1, True) - 1.5,
            ]
        looks = self.looks(tokens.to(self.looks.weight.dtype) * TOKEN_STEP)
        geometry.append(looks[:, None].expand(-1, count, -1, -1))

        x = (
            self.from_cosines(_by_offset(cosines.flatten(0, 1)))
            + self.from_reversed(_by_offset(reversed_cosines.flatten(0, 1)))
            + self.from_geometry(torch.cat(geometry, -1).flatten(0, 1))
        )
        x = self.spatial(x.reshape(-1, ROWS, COLUMNS, CHANNELS).permute(0, 3, 1, 2))
        out = self.readout(self.pair(x.permute(0, 2, 3, 1).flatten(1))).float()
        out = out.reshape(batch, count, -1)
        poses, log_spreads, near_logits, summary = out.split([3, 3, 1, SUMMARY], -1)
        features = torch.cat([3 * poses, log_spreads, summary], -1)
        spreads = 0.01 + F.softplus(log_spreads - 1)
        return poses, spreads, 3 * near_logits[..., 0], features, cosines

    def _descriptors(self, tokens: Tensor) -> Tensor:
        x = self.describe(tokens.to(self.describe.weight.dtype))
        x = x * TOKEN_STEP + self.position_bias.to(x.dtype)
        return x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt().to(x.dtype)


class Policy(nn.Module):
    """The window's features (B, K, C) to waypoints (B, 5, 3). Several keyframes show the bend."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Sequential(
            nn.Linear(len(WINDOW_M) * FEATURES, 256), nn.SiLU(), nn.Linear(256, 256), nn.SiLU()
        )
        self.readout = nn.Linear(256, 3 * WAYPOINTS)

    def forward(self, features: Tensor) -> Tensor:
        steps = self.readout(self.hidden(features.flatten(1))).float().reshape(-1, WAYPOINTS, 3)
        return WAYPOINT_UNIT * steps.cumsum(1)


class Network(nn.Module):
    """Everything that we train."""

    def __init__(self) -> None:
        super().__init__()
        self.matcher = Matcher()
        self.policy = Policy()

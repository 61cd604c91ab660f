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
from retrace.navigation.model import RANGES_M, SECTORS, VIEW_ASPECT

# The keyframes that the policy sees, by arc from where the robot is thought to be.
WINDOW_M = (-0.25, 0.0, 0.22, 0.45, 0.8)
TOKENS = ROWS * COLUMNS
DESCRIPTOR, KEYFRAME_LOOKS, CHANNELS, SUMMARY = 64, 8, 64, 58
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


def _as_grid(x: Tensor) -> Tensor:
    """(P, N, C) to (P, C, rows, columns)."""
    return x.reshape(-1, ROWS, COLUMNS, x.shape[-1]).permute(0, 3, 1, 2)


class Surfaces(nn.Module):
    """What one picture says of the surface under each token. It is taught depth."""

    def __init__(self) -> None:
        super().__init__()
        self.from_tokens = nn.Linear(WIDTH, CHANNELS)
        self.from_rays = nn.Linear(2, CHANNELS, bias=False)
        self.nearby = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
        self.overall = nn.Linear(ROWS * CHANNELS, CHANNELS)  # How high the camera is, above all.

    def forward(self, tokens: Tensor, hfov_rad: Tensor) -> Tensor:
        x = self.from_tokens(tokens.to(self.from_tokens.weight.dtype) * TOKEN_STEP)
        x = F.relu(x + self.from_rays(2 * token_rays(hfov_rad)))
        overall = self.overall(x.reshape(-1, ROWS, COLUMNS, CHANNELS).mean(2).flatten(1))
        nearby = self.nearby(_as_grid(x)).permute(0, 2, 3, 1).flatten(1, 2)
        return F.relu(nearby + overall[:, None])


class Matcher(nn.Module):
    """Where each keyframe is from here, how surely, and whether it is near at all."""

    def __init__(self) -> None:
        super().__init__()
        self.describe = nn.Linear(WIDTH, DESCRIPTOR + KEYFRAME_LOOKS, bias=False)
        self.position_bias = nn.Parameter(torch.zeros(TOKENS, DESCRIPTOR))
        self.surfaces = Surfaces()
        self.from_surfaces = nn.Linear(CHANNELS, CHANNELS)
        self.log_sharpness = nn.Parameter(torch.tensor(math.log(12.0)))
        self.from_cosines = nn.Linear(TOKENS + 1, CHANNELS, bias=False)
        self.from_reversed = nn.Linear(TOKENS + 1, CHANNELS, bias=False)
        self.from_geometry = nn.Linear(8 + KEYFRAME_LOOKS, CHANNELS, bias=False)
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
    ) -> tuple[Tensor, ...]:
        surfaces = self.surfaces(tokens, hfov_rad)
        *outputs, cosines = self.with_cosines(tokens, keyframe_tokens, hfov_rad, surfaces)
        return *outputs, cosines.amax(-1)

    def with_cosines(
        self, tokens: Tensor, keyframe_tokens: Tensor, hfov_rad: Tensor, surfaces: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Poses, spreads, near logits and features, then all token cosines (B, K, N, N)."""
        batch, count = keyframe_tokens.shape[:2]
        descriptors, keyframe_looks = self._described(keyframe_tokens)
        products = descriptors.flatten(1, 2) @ self._described(tokens)[0].mT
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

        x = (
            self.from_cosines(_by_offset(cosines.flatten(0, 1)))
            + self.from_reversed(_by_offset(reversed_cosines.flatten(0, 1)))
            + self.from_geometry(torch.cat([*geometry, keyframe_looks], -1).flatten(0, 1))
        )
        x = x.reshape(batch, count, TOKENS, CHANNELS) + self.from_surfaces(surfaces)[:, None]
        x = self.spatial(_as_grid(x))
        out = self.readout(self.pair(x.permute(0, 2, 3, 1).flatten(1))).float()
        out = out.reshape(batch, count, -1)
        poses, log_spreads, near_logits, summary = out.split([3, 3, 1, SUMMARY], -1)
        features = torch.cat([3 * poses, log_spreads, summary], -1)
        spreads = 0.01 + F.softplus(log_spreads - 1)
        return poses, spreads, 3 * near_logits[..., 0], features, cosines

    def _described(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Unit descriptors, and a little of how each token looks."""
        x = self.describe(tokens.to(self.describe.weight.dtype)) * TOKEN_STEP
        x, looks = x.split([DESCRIPTOR, KEYFRAME_LOOKS], -1)
        x = x + self.position_bias.to(x.dtype)
        return x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt().to(x.dtype), looks


class Lookout(nn.Module):
    """In each sector of the picture: how far the nearest obstacle is, and whether it is new."""

    def __init__(self, surfaces: Surfaces) -> None:
        super().__init__()
        self.surfaces = surfaces
        self.from_surfaces = nn.Linear(CHANNELS, 32)
        self.from_likeness = nn.Linear(3, 32, bias=False)
        self.columns = nn.Sequential(
            nn.Conv1d(ROWS * 32, 160, 3, padding=1),
            nn.ReLU(),
            nn.Conv1d(160, 160, 3, padding=1),
            nn.ReLU(),
        )
        self.readout = nn.Linear(160, SECTORS // COLUMNS * (len(RANGES_M) + 2))

    def forward(self, tokens: Tensor, hfov_rad: Tensor, likeness: Tensor) -> tuple[Tensor, Tensor]:
        ranges, new = self.logits(self.surfaces(tokens, hfov_rad), likeness)
        return ranges.softmax(-1), new.sigmoid()

    def logits(self, surfaces: Tensor, likeness: Tensor) -> tuple[Tensor, Tensor]:
        """`likeness` (B, K, N) is all zeros where there is nothing to compare the picture with."""
        best = likeness.amax(1)
        seen = torch.stack([best, likeness.mean(1), best.mean(1, True).expand_as(best)], -1)
        seen = 6 * (seen - 0.7) * (seen != 0)
        x = F.relu(self.from_surfaces(surfaces) + self.from_likeness(seen))
        x = self.columns(_as_grid(x).flatten(1, 2))
        out = self.readout(x.mT).float().reshape(-1, SECTORS, len(RANGES_M) + 2)
        return out[..., :-1], out[..., -1]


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
        self.lookout = Lookout(self.matcher.surfaces)
        self.depth_readout = nn.Linear(CHANNELS, 1)  # For training only.

"""The frozen encoders of subgoal policies, by name."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retrace.errors import RetraceError
from retrace.models import efficientnet, encoder, vit, weights
from retrace.models.design import Design, EncoderName
from retrace.models.efficientnet import EfficientNet
from retrace.models.weights import Source

Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # Mean and deviation of R, G and B.
HALVES: Statistics = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
IMAGENET: Statistics = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
THEIA_TERMS = "Holds the weights of Theia, whose licence allows non-commercial research only."


class Published(NamedTuple):
    source: Source
    family: vit.Family | None  # None for the EfficientNet.
    statistics: Statistics
    terms: str = ""


def _theia(teachers: str) -> Published:
    repo = f"theaiinstitute/theia-tiny-patch16-224-{teachers}"
    source = Source(f"theia-{teachers}.safetensors", repo)
    return Published(source, vit.THEIA_TINY, HALVES, THEIA_TERMS)


_TINY = encoder.SOURCE  # The matcher's, so one file in the user's folder serves both.
_DINOV2 = Source(
    "dinov2-small.safetensors",
    "facebook/dinov2-small",
    "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
)
ENCODERS: dict[EncoderName, Published] = {
    "theia-cddsv": _theia("cddsv"),
    "theia-cdiv": _theia("cdiv"),
    "vit-tiny": Published(
        Source(_TINY.file, _TINY.repo, _TINY.revision, _TINY.sha256), vit.TIMM_TINY, HALVES
    ),
    "dinov2-small": Published(_DINOV2, vit.DINOV2_SMALL, IMAGENET),
    "efficientnet-b0": Published(efficientnet.SOURCE, None, IMAGENET),
}


def available(name: EncoderName) -> bool:
    """Whether its weights can be had. The first call fetches them."""
    return weights.obtainable(ENCODERS[name].source)


def normalised(pictures: Tensor, statistics: Statistics) -> Tensor:
    """(B, H, W, 3), from 0 to 255."""
    mean, deviation = (255 * torch.tensor(row, device=pictures.device) for row in statistics)
    return (pictures.float() - mean) / deviation


class Frozen(nn.Module):
    """Pictures (B, H, W, 3) uint8 of `picture_px` to float32 tokens (B, ...). Never trained."""

    picture_px: tuple[int, int]  # Width and height.
    grid = 1, 1  # Columns and rows.
    terms = ""  # What the licence of its weights demands.

    def train(self, mode: bool = True) -> "Frozen":
        return super().train(False)


class Patches(Frozen):
    """The design's encoder. Tokens are (B, N, width), row by row."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.published = ENCODERS[design.encoder]
        family, self.terms = self.published.family, self.published.terms
        self.net: vit.ViT | EfficientNet
        if family is None:
            self.net = EfficientNet(design.encoder_blocks or efficientnet.DEPTH)
            self.width = self.net.width
            self._fit(design, self.net.stride)
        elif design.encoder_blocks > vit.DEPTH:
            raise RetraceError(
                f"{design.encoder} has {vit.DEPTH} blocks; lower encoder_blocks from "
                f"{design.encoder_blocks}, or set it to 0 for all"
            )
        else:
            self.width = family.width
            self._fit(design, family.patch_px)
            self.net = vit.ViT(family, design.encoder_blocks or vit.DEPTH, self.grid)
        self.requires_grad_(False).eval()

    def forward(self, pictures: Tensor) -> Tensor:
        x = self.net(normalised(pictures, self.published.statistics).permute(0, 3, 1, 2))
        if isinstance(self.net, EfficientNet):  # To the scale of a ViT's tokens.
            x = F.layer_norm(x.flatten(2).transpose(1, 2), (self.width,))
        return x.float()

    def _fit(self, design: Design, patch_px: int) -> None:
        self.grid = round(design.width_px / patch_px), round(design.height_px / patch_px)
        self.picture_px = self.grid[0] * patch_px, self.grid[1] * patch_px


class Pixels(Frozen):
    """For networks that learn to see. Tokens are the normalised picture, (B, H, W, 3)."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.picture_px = design.width_px, design.height_px

    def forward(self, pictures: Tensor) -> Tensor:
        return normalised(pictures, IMAGENET)


class PatchesAndPixels(Patches):
    """Both, flattened into one row for each picture."""

    def forward(self, pictures: Tensor) -> Tensor:
        parts = super().forward(pictures), normalised(pictures, IMAGENET)
        return torch.cat([part.flatten(1) for part in parts], 1)

    def patches(self, tokens: Tensor) -> Tensor:
        count = math.prod(self.grid)
        return tokens[:, : count * self.width].reshape(-1, count, self.width)

    def pixels(self, tokens: Tensor) -> Tensor:
        width, height = self.picture_px
        return tokens[:, math.prod(self.grid) * self.width :].reshape(-1, height, width, 3)


def load_pretrained(network: nn.Module) -> None:
    """Give every encoder in it, frozen or trained, its published weights."""
    for module in network.modules():
        if isinstance(module, Patches | efficientnet.Summariser):
            source = module.published.source if isinstance(module, Patches) else efficientnet.SOURCE
            module.net.load_published(weights.read(source), source.local)

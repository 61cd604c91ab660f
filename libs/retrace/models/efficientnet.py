"""EfficientNet-B0, with timm's parameter names, for one picture or several stacked by channel."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retrace.models.weights import Source, Weights, rekeyed

SOURCE = Source(  # Apache-2.0.
    "efficientnet-b0.safetensors",
    "timm/efficientnet_b0.ra_in1k",
    "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
    "d569899762ea9b1384ee07f4af64805cf8caa1c55f9253ebb1080dc40e87a2cd",
)
# Each stage's blocks, channels, kernel and first stride.
STAGES = (
    (1, 16, 3, 1),
    (2, 24, 3, 2),
    (2, 40, 5, 2),
    (3, 80, 3, 2),
    (3, 112, 5, 1),
    (4, 192, 5, 2),
    (1, 320, 3, 1),
)
DEPTH, STEM_WIDTH, HEAD_WIDTH = 16, 32, 1280
# The first block does not expand, so timm numbers its layers differently.
_RENAMES = (
    (r"^blocks.0.0.bn2", "blocks.0.0.bn1"),
    (r"^blocks.0.0.bn3", "blocks.0.0.bn2"),
    (r"^blocks.0.0.conv_pwl", "blocks.0.0.conv_pw"),
)


class _Bottleneck(nn.Module):
    def __init__(self, before: int, after: int, kernel: int, stride: int, expand: bool) -> None:
        super().__init__()
        wide = 6 * before if expand else before
        self.expand, self.residual = expand, before == after
        if expand:
            self.conv_pw, self.bn1 = nn.Conv2d(before, wide, 1, bias=False), nn.BatchNorm2d(wide)
        self.conv_dw = nn.Conv2d(wide, wide, kernel, stride, kernel // 2, groups=wide, bias=False)
        self.bn2 = nn.BatchNorm2d(wide)
        narrow = before // 4
        self.se = nn.ModuleDict(
            {"conv_reduce": nn.Conv2d(wide, narrow, 1), "conv_expand": nn.Conv2d(narrow, wide, 1)}
        )
        self.conv_pwl, self.bn3 = nn.Conv2d(wide, after, 1, bias=False), nn.BatchNorm2d(after)

    def forward(self, x: Tensor) -> Tensor:
        y = F.silu(self.bn1(self.conv_pw(x))) if self.expand else x
        y = F.silu(self.bn2(self.conv_dw(y)))
        gate = self.se["conv_expand"](F.silu(self.se["conv_reduce"](F.adaptive_avg_pool2d(y, 1))))
        y = self.bn3(self.conv_pwl(y * gate.sigmoid()))
        return x + y if self.residual else y


class EfficientNet(nn.Module):
    """Normalised pictures (B, 3 * pictures, H, W) to a map (B, width, H / stride, W / stride).

    Blocks 6 to 11 of the 16 work at stride 16.
    """

    def __init__(self, blocks: int = DEPTH, pictures: int = 1) -> None:
        super().__init__()
        self.pictures, self.whole = pictures, blocks == DEPTH
        self.conv_stem = nn.Conv2d(3 * pictures, STEM_WIDTH, 3, 2, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(STEM_WIDTH)
        self.blocks, self.width, self.stride = nn.Sequential(), STEM_WIDTH, 2
        for number, (count, width, kernel, first_stride) in enumerate(STAGES):
            stage = nn.Sequential()
            for index in range(min(count, blocks)):
                stride = 1 if index else first_stride
                stage.append(_Bottleneck(self.width, width, kernel, stride, expand=number > 0))
                self.width, self.stride = width, self.stride * stride
            self.blocks.append(stage)
            blocks -= len(stage)
        if self.whole:
            self.conv_head = nn.Conv2d(self.width, HEAD_WIDTH, 1, bias=False)
            self.bn2, self.width = nn.BatchNorm2d(HEAD_WIDTH), HEAD_WIDTH

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(F.silu(self.bn1(self.conv_stem(x))))
        return F.silu(self.bn2(self.conv_head(x))) if self.whole else x

    def load_published(self, found: Weights, what: str) -> None:
        with torch.device("meta"):
            whole = EfficientNet().state_dict()
        weights = rekeyed(found, whole, _RENAMES, what, r"classifier\.")
        # A stack of equal pictures then looks as one of them did.
        stem = weights["conv_stem.weight"].repeat(1, self.pictures, 1, 1) / self.pictures
        weights["conv_stem.weight"] = stem
        self.load_state_dict({key: weights[key] for key in self.state_dict()})


class Summariser(nn.Module):
    """An EfficientNet that is trained: stacked pictures (B, H, W, 3 * pictures) to (B, width)."""

    def __init__(self, blocks: int, pictures: int, picture_px: tuple[int, int], width: int) -> None:
        super().__init__()
        self.net = EfficientNet(blocks or DEPTH, pictures)
        cells = math.prod(math.ceil(side / self.net.stride) for side in picture_px)
        self.project = nn.Linear(self.net.width * (1 if self.net.whole else cells), width)

    def forward(self, pixels: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):  # There, bfloat16 slows depthwise filters.
            x = self.net(pixels.float().permute(0, 3, 1, 2))
        if self.net.whole:
            return self.project(x.mean((2, 3)))
        # A shallow map's average would not tell left from right.
        return self.project(F.layer_norm(x.permute(0, 2, 3, 1), (self.net.width,)).flatten(1))

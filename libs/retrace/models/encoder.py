"""The frozen picture encoder: the first blocks of a pretrained ViT-tiny, on a small picture."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retrace.navigation.bundle import HubFile

SOURCE = HubFile(  # Apache-2.0.
    repo="timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    revision="7d3afdd0cf93ad84d986eb2d6bcc5812ebd0b106",
    file="model.safetensors",
    sha256="fecf81b492bd13ee7a5297cb74d1d417aac8bf7e1b7d96aed89c4691984587ed",
)
BLOCKS = 6  # Of 12. Later blocks know what a thing is, but less well which one it is.
ROWS, COLUMNS = 6, 10
WIDTH = 192
HEADS = 3
PATCH_PX = 16
PRETRAINED_GRID = 14
# Tokens are layer-normed, so a step of 1/24 covers five deviations in one byte.
TOKEN_STEP = 1 / 24


class Block(nn.Module):
    """One pre-norm transformer block, with timm's parameter names."""

    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH, eps=1e-6)
        self.norm2 = nn.LayerNorm(WIDTH, eps=1e-6)
        self.attn = nn.ModuleDict(
            {"qkv": nn.Linear(WIDTH, 3 * WIDTH), "proj": nn.Linear(WIDTH, WIDTH)}
        )
        self.mlp = nn.ModuleDict(
            {"fc1": nn.Linear(WIDTH, 4 * WIDTH), "fc2": nn.Linear(4 * WIDTH, WIDTH)}
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.attn["qkv"](self.norm1(x)).reshape(-1, x.shape[1], 3, HEADS, WIDTH // HEADS)
        mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4).unbind())
        x = x + self.attn["proj"](mixed.transpose(1, 2).flatten(2))
        hidden = self.mlp["fc1"](self.norm2(x))
        # GELU, in the order of operations that ONNX Runtime fuses.
        return x + self.mlp["fc2"](hidden * ((hidden / 2**0.5).erf() + 1) * 0.5)


class Encoder(nn.Module):
    """Pictures (B, 96, 160, 3) uint8 to tokens (B, 60, 192) int8."""

    def __init__(self) -> None:
        super().__init__()
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, WIDTH, PATCH_PX, PATCH_PX)})
        self.cls_token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + PRETRAINED_GRID**2, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(BLOCKS)))

    def forward(self, pictures: Tensor) -> Tensor:
        # The root lifts shadows; the standardising removes exposure and tint. The floor on the
        # deviation keeps a blank picture finite.
        x = (pictures.permute(0, 3, 1, 2).float() / 255 + 0.01).sqrt()
        x = x - x.mean((2, 3), keepdim=True)
        x = x * (0.45 / ((x * x).mean((1, 2, 3), keepdim=True) + 1e-4).sqrt())
        positions = self.pos_embed[:, 1:].transpose(1, 2).reshape(1, WIDTH, PRETRAINED_GRID, -1)
        positions = F.interpolate(positions, (ROWS, COLUMNS), mode="bicubic")
        patches = (self.patch_embed["proj"](x) + positions).flatten(2).transpose(1, 2)
        summary = (self.cls_token + self.pos_embed[:, :1]).expand(patches.shape[0], -1, -1)
        tokens = F.layer_norm(self.blocks(torch.cat([summary, patches], 1))[:, 1:], (WIDTH,))
        return (tokens / TOKEN_STEP).round().clamp(-127, 127).to(torch.int8)

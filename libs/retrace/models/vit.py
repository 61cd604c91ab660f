"""One vision transformer, and how each family of published weights maps onto it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retrace.models.transformer import Block
from retrace.models.weights import Renames, Weights, rekeyed

DEPTH = 12
_TRANSFORMERS_KEYS = (
    ("^cls_token", "embeddings.cls_token"),
    ("^pos_embed", "embeddings.position_embeddings"),
    ("^patch_embed.proj", "embeddings.patch_embeddings.projection"),
    ("^norm", "layernorm"),
    ("^blocks", "encoder.layer"),
    ("attn.qkv", "attention.attention.*"),
    ("attn.proj", "attention.output.dense"),
)


class Family(NamedTuple):
    width: int
    heads: int
    patch_px: int
    pretrained_grid: int
    eps: float
    renames: Renames
    unused: str  # Keys of the published file that are no part of the encoder.
    layer_scale: bool = False


TIMM_TINY = Family(192, 3, 16, 14, 1e-6, (), r"head\.")
THEIA_TINY = TIMM_TINY._replace(
    eps=1e-12,
    renames=(
        *_TRANSFORMERS_KEYS,
        (r"\.norm1", ".layernorm_before"),
        (r"\.norm2", ".layernorm_after"),
        ("mlp.fc1", "intermediate.dense"),
        ("mlp.fc2", "output.dense"),
        ("^", "backbone.model."),
    ),
    unused=r"translator\.",
)
DINOV2_SMALL = Family(384, 6, 14, 37, 1e-6, _TRANSFORMERS_KEYS, "embeddings.mask_token", True)


class Trunk(nn.Module):
    """The first blocks, on a grid of (columns, rows). No norm follows them."""

    def __init__(
        self,
        family: Family,
        blocks: int,
        grid: tuple[int, int],
        gelu: Callable[[Tensor], Tensor] = F.gelu,
    ) -> None:
        super().__init__()
        self.family, self.grid = family, grid
        width, patch_px = family.width, family.patch_px
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, patch_px, patch_px)})
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + family.pretrained_grid**2, width))
        self.blocks = nn.Sequential(
            *(Block(width, family.heads, 4, eps=family.eps, gelu=gelu) for _ in range(blocks))
        )

    def patch_tokens(self, x: Tensor) -> Tensor:
        """Normalised pictures (B, 3, H, W) to (B, N, C), row by row."""
        positions = self.pos_embed[:, 1:].transpose(1, 2)
        positions = positions.reshape(1, self.family.width, self.family.pretrained_grid, -1)
        positions = F.interpolate(positions, self.grid[::-1], mode="bicubic")
        patches = (self.patch_embed["proj"](x) + positions).flatten(2).transpose(1, 2)
        summary = (self.cls_token + self.pos_embed[:, :1]).expand(patches.shape[0], -1, -1)
        return self.blocks(torch.cat([summary, patches], 1))[:, 1:]


class ViT(Trunk):
    def __init__(self, family: Family, blocks: int, grid: tuple[int, int]) -> None:
        super().__init__(family, blocks, grid)
        # The learned gains suit the last block's output and no other's.
        self.norm = nn.LayerNorm(family.width, family.eps, elementwise_affine=blocks == DEPTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.patch_tokens(x))

    def load_published(self, found: Weights, what: str) -> None:
        family = self.family
        with torch.device("meta"):  # The whole file is checked, however many blocks are kept.
            whole = ViT(family, DEPTH, self.grid).state_dict()
        scaled = {
            f"blocks.{block}.layer_scale{branch}.lambda1": f"blocks.{block}.{layer}"
            for block in range(DEPTH if family.layer_scale else 0)
            for branch, layer in ((1, "attn.proj"), (2, "mlp.fc2"))
        }
        whole |= dict.fromkeys(scaled, whole["norm.bias"])
        weights = rekeyed(found, whole, family.renames, what, family.unused)
        for scale, layer in scaled.items():  # A scale after a linear layer is part of that layer.
            weights[f"{layer}.weight"] = weights[f"{layer}.weight"] * weights[scale][:, None]
            weights[f"{layer}.bias"] = weights[f"{layer}.bias"] * weights[scale]
        self.load_state_dict({key: weights[key] for key in self.state_dict()})

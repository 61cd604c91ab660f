"""The matcher's frozen encoder: the first blocks of a pretrained ViT-tiny, on a small picture."""

import torch
import torch.nn.functional as F
from torch import Tensor

from retrace.models.vit import TIMM_TINY, Trunk
from retrace.navigation.bundle import HubFile

SOURCE = HubFile(  # Apache-2.0.
    repo="timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    revision="7d3afdd0cf93ad84d986eb2d6bcc5812ebd0b106",
    file="model.safetensors",
    sha256="fecf81b492bd13ee7a5297cb74d1d417aac8bf7e1b7d96aed89c4691984587ed",
)
BLOCKS = 6  # Of 12. Later blocks know what a thing is, but less well which one it is.
ROWS, COLUMNS = 6, 10
WIDTH, PATCH_PX = TIMM_TINY.width, TIMM_TINY.patch_px
# Tokens are layer-normed, so a step of 1/24 covers five deviations in one byte.
TOKEN_STEP = 1 / 24


def _gelu(x: Tensor) -> Tensor:
    """In the order of operations that ONNX Runtime fuses."""
    return x * ((x / 2**0.5).erf() + 1) * 0.5


class Encoder(Trunk):
    """Pictures (B, 96, 160, 3) uint8 to tokens (B, 60, 192) int8."""

    def __init__(self) -> None:
        super().__init__(TIMM_TINY, BLOCKS, (COLUMNS, ROWS), _gelu)

    def forward(self, pictures: Tensor) -> Tensor:
        # The root lifts shadows; the standardising removes exposure and tint. The floor on the
        # deviation keeps a blank picture finite.
        x = (pictures.permute(0, 3, 1, 2).float() / 255 + 0.01).sqrt()
        x = x - x.mean((2, 3), keepdim=True)
        x = x * (0.45 / ((x * x).mean((1, 2, 3), keepdim=True) + 1e-4).sqrt())
        tokens = F.layer_norm(self.patch_tokens(x), (WIDTH,))
        return (tokens / TOKEN_STEP).round().clamp(-127, 127).to(torch.int8)

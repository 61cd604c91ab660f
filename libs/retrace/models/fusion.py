"""The paper's five ways to relate the goal to the newest frame. Each gives one vector, (B, M)."""

import itertools
import math

import torch
from torch import Tensor, nn

from retrace.models.design import Design, FusionName
from retrace.models.efficientnet import Summariser
from retrace.models.encoders import Patches
from retrace.models.subgoal import HEADS, dropout_rate
from retrace.models.transformer import Block, CrossBlock

MLP_FACTOR = 2
MIN_VECTOR_WIDTH = 192


def vector_width(encoder: Patches) -> int:
    """Two channels for each token, as published; more if the grid is small or splits unevenly."""
    widths = itertools.count(2 * math.prod(encoder.grid), math.prod(encoder.grid))
    return next(width for width in widths if width >= MIN_VECTOR_WIDTH and width % HEADS == 0)


class Compressor(nn.Module):
    """Tokens (B, N, C) to one vector that keeps their layout."""

    def __init__(self, encoder: Patches) -> None:
        super().__init__()
        self.grid, channels = encoder.grid, vector_width(encoder) // math.prod(encoder.grid)
        self.compression = nn.Sequential(
            nn.Conv2d(encoder.width, channels, 3, padding=1, bias=False),
            nn.GroupNorm(1, channels),
            nn.ReLU(),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.compression(_as_map(tokens, self.grid)).flatten(1)


class NoFusion(nn.Module):
    """The goal alone. The other late fusions change its tokens before they are compressed."""

    def __init__(self, design: Design, encoder: Patches) -> None:
        super().__init__()
        self.grid, self.compressor = encoder.grid, Compressor(encoder)

    def forward(self, tokens: Tensor, goal_tokens: Tensor) -> Tensor:
        return self.compressor(self.fused(tokens, goal_tokens))

    def fused(self, tokens: Tensor, goal_tokens: Tensor) -> Tensor:
        return goal_tokens


class LateConv(NoFusion):
    """Both token maps, stacked by channel, through three convolutions."""

    def __init__(self, design: Design, encoder: Patches) -> None:
        super().__init__(design, encoder)
        self.layers = nn.Sequential()
        for before in (2 * encoder.width, encoder.width, encoder.width):
            self.layers.extend([nn.Conv2d(before, encoder.width, 3, padding=1), nn.ReLU()])

    def fused(self, tokens: Tensor, goal_tokens: Tensor) -> Tensor:
        stacked = _as_map(torch.cat([tokens, goal_tokens], -1), self.grid)
        return self.layers(stacked).flatten(2).transpose(1, 2)


class Cat(NoFusion):
    """Both sets of tokens attend to each other, and the goal's are kept."""

    def __init__(self, design: Design, encoder: Patches) -> None:
        super().__init__(design, encoder)
        waves = _waves(encoder)
        whose = 0.2 * torch.randn(encoder.width)
        self.positions = nn.Parameter(torch.cat([waves + whose, waves - whose], 1))
        blocks = [
            Block(encoder.width, HEADS, MLP_FACTOR, dropout=dropout_rate(design))
            for _ in range(design.layers)
        ]
        _attend_to_likeness(blocks[0].attn)
        self.blocks = nn.Sequential(*blocks)

    def fused(self, tokens: Tensor, goal_tokens: Tensor) -> Tensor:
        both = self.blocks(torch.cat([tokens, goal_tokens], 1) + self.positions)
        return both[:, math.prod(self.grid) :]


class Cross(NoFusion):
    """FAINT's binocular encoder: the goal's tokens attend to themselves, then to the frame's."""

    def __init__(self, design: Design, encoder: Patches) -> None:
        super().__init__(design, encoder)
        self.positions = nn.Parameter(_waves(encoder))
        self.register_token = nn.Parameter(0.02 * torch.randn(1, 1, encoder.width))
        self.memory_norm = nn.LayerNorm(encoder.width)
        blocks = [
            CrossBlock(encoder.width, HEADS, MLP_FACTOR, dropout=dropout_rate(design))
            for _ in range(design.layers)
        ]
        _attend_to_likeness(blocks[0].cross)
        self.blocks = nn.ModuleList(blocks)

    def fused(self, tokens: Tensor, goal_tokens: Tensor) -> Tensor:
        x, memory = self._streams(tokens, goal_tokens)
        for block in self.blocks:
            x = block(x, memory)
        return x[:, :-1]

    def attention(self, tokens: Tensor, goal_tokens: Tensor) -> Tensor:
        """The first layer's, averaged over heads: (B, N of the goal, N of the frame)."""
        first = self.blocks[0]
        assert isinstance(first, CrossBlock)
        return first.attention(*self._streams(tokens, goal_tokens)).mean(1)[:, :-1]

    def _streams(self, tokens: Tensor, goal_tokens: Tensor) -> tuple[Tensor, Tensor]:
        register = self.register_token.expand(tokens.shape[0], -1, -1)
        x = torch.cat([goal_tokens + self.positions, register], 1)
        return x, self.memory_norm(tokens + self.positions)


class EarlyConv(nn.Module):
    """The two pictures (B, H, W, 3), stacked into an EfficientNet that is trained."""

    def __init__(self, design: Design, encoder: Patches) -> None:
        super().__init__()
        self.pair = Summariser(design.encoder_blocks, 2, encoder.picture_px, vector_width(encoder))

    def forward(self, pixels: Tensor, goal_pixels: Tensor) -> Tensor:
        return self.pair(torch.cat([pixels, goal_pixels], -1))


FUSIONS: dict[FusionName, type[NoFusion | EarlyConv]] = {
    "none": NoFusion,
    "late-conv": LateConv,
    "cat": Cat,
    "early-conv": EarlyConv,
    "cross": Cross,
}


def _as_map(tokens: Tensor, grid: tuple[int, int]) -> Tensor:
    """(B, N, C) to (B, C, rows, columns)."""
    return tokens.reshape(-1, grid[1], grid[0], int(tokens.shape[2])).permute(0, 3, 1, 2)


def _waves(encoder: Patches) -> Tensor:
    """A position table (1, N, C) to start from. One of zeros takes long to say where a match is."""
    columns, rows = encoder.grid
    y, x = torch.meshgrid(torch.arange(rows) / rows, torch.arange(columns) / columns, indexing="ij")
    rates = math.pi * torch.linspace(0.5, 3, encoder.width // 4)
    angles = torch.cat([x.reshape(-1, 1) * rates, y.reshape(-1, 1) * rates], 1)
    return 0.5 * torch.cat([angles.sin(), angles.cos()], 1)[None]


@torch.no_grad()
def _attend_to_likeness(projections: nn.ModuleDict) -> None:
    """Start with keys equal to queries, so that like tokens find each other from the first step."""
    query, key, _ = projections.get_parameter("qkv.weight").chunk(3)
    key.copy_(query.normal_(std=query.shape[1] ** -0.5))

"""Pre-norm transformer blocks, with timm's parameter names. Axes: B, N tokens, C channels."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    """Self-attention, then an MLP."""

    def __init__(
        self,
        width: int,
        heads: int,
        mlp_factor: int,
        *,
        eps: float = 1e-5,
        dropout: float = 0.0,
        gelu: Callable[[Tensor], Tensor] = F.gelu,
    ) -> None:
        super().__init__()
        self.heads, self.head_width, self.dropout, self.gelu = heads, width // heads, dropout, gelu
        self.norm1 = nn.LayerNorm(width, eps=eps)
        self.norm2 = nn.LayerNorm(width, eps=eps)
        self.attn = _projections(width)
        hidden = mlp_factor * width
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, hidden), "fc2": nn.Linear(hidden, width)})

    def forward(self, x: Tensor, visible: Tensor | None = None) -> Tensor:
        """`visible` (B, 1, 1, N) says which tokens may be attended to."""
        return self.after_mlp(self.after_self_attention(x, visible))

    def after_self_attention(self, x: Tensor, visible: Tensor | None = None) -> Tensor:
        query, key, value = self._by_head(self.attn["qkv"](self.norm1(x)), 3)
        return x + self._dropped(self.attn["proj"](self._mixed(query, key, value, visible)))

    def after_mlp(self, x: Tensor) -> Tensor:
        hidden = self._dropped(self.gelu(self.mlp["fc1"](self.norm2(x))))
        return x + self._dropped(self.mlp["fc2"](hidden))

    def _by_head(self, x: Tensor, parts: int) -> tuple[Tensor, ...]:
        """(B, N, parts * C) to so many of (B, heads, N, C / heads)."""
        x = x.reshape(-1, int(x.shape[1]), parts, self.heads, self.head_width)
        return x.permute(2, 0, 3, 1, 4).unbind()

    def _mixed(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        scale = self.head_width**-0.5  # The default, but an exported graph would work it out anew.
        mixed = F.scaled_dot_product_attention(query, key, value, visible, dropout, scale=scale)
        return mixed.transpose(1, 2).flatten(2)

    def _dropped(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout) if self.training and self.dropout else x


class CrossBlock(Block):
    """Self-attention, attention to a memory, then an MLP."""

    def __init__(self, width: int, heads: int, mlp_factor: int, *, dropout: float) -> None:
        super().__init__(width, heads, mlp_factor, dropout=dropout)
        self.cross_norm = nn.LayerNorm(width)
        self.cross = _projections(width)

    def forward(self, x: Tensor, memory: Tensor) -> Tensor:  # type: ignore[override]
        x = self.after_self_attention(x)
        mixed = self._mixed(*self._across(x, memory), None)
        return self.after_mlp(x + self._dropped(self.cross["proj"](mixed)))

    def attention(self, x: Tensor, memory: Tensor) -> Tensor:
        """How much each token attends to each of the memory's, (B, heads, N, N of the memory)."""
        query, key, _ = self._across(self.after_self_attention(x), memory)
        return (query @ key.mT / self.head_width**0.5).softmax(-1)

    def _across(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        width = self.heads * self.head_width
        weight, bias = self.cross["qkv"].parameters()
        (query,) = self._by_head(F.linear(self.cross_norm(x), weight[:width], bias[:width]), 1)
        key, value = self._by_head(F.linear(memory, weight[width:], bias[width:]), 2)
        return query, key, value


def _projections(width: int) -> nn.ModuleDict:
    return nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})

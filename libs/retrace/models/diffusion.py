"""A diffusion head: ten steps of DDPM, by a conditional 1-D U-Net, over paths (B, 2, 5)."""

import itertools
import math

import torch
from torch import Tensor, nn

STEPS = 10
LIMIT = 1.5  # Each estimate of the clean path is clipped to this, or the first would be wild.


def _schedule() -> list[float]:
    """The share of variance that is signal, from the clean path to the noisiest: a cosine."""
    curve = [math.cos((t / STEPS + 0.008) / 1.008 * math.pi / 2) ** 2 for t in range(STEPS + 1)]
    shares = [1.0]
    for before, after in itertools.pairwise(curve):
        shares.append(shares[-1] * max(after / before, 0.001))
    return shares


SIGNAL = _schedule()


def _convolution(before: int, after: int) -> nn.Module:
    return nn.Sequential(nn.Conv1d(before, after, 3, padding=1), nn.GroupNorm(8, after), nn.Mish())


class _Residual(nn.Module):
    def __init__(self, before: int, after: int, condition_width: int) -> None:
        super().__init__()
        self.first, self.second = _convolution(before, after), _convolution(after, after)
        self.shift, self.skip = nn.Linear(condition_width, after), nn.Conv1d(before, after, 1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return self.second(self.first(x) + self.shift(condition)[..., None]) + self.skip(x)


class Diffusion(nn.Module):
    def __init__(self, condition_width: int, widths: tuple[int, int, int]) -> None:
        super().__init__()
        self.step_embedding = nn.Embedding(STEPS, condition_width)
        both = 2 * condition_width
        self.entry = _Residual(2, widths[0], both)
        levels = list(itertools.pairwise(widths))  # Of 5, 3 and 2 points.
        self.shorten = nn.ModuleList(nn.Conv1d(a, a, 3, 2, 1) for a, _ in levels)
        self.down = nn.ModuleList(_Residual(a, b, both) for a, b in levels)
        self.lengthen = nn.ModuleList(nn.ConvTranspose1d(b, a, 3, 2, 1) for a, b in levels[::-1])
        self.up = nn.ModuleList(_Residual(2 * a, a, both) for a, _ in levels[::-1])
        self.exit = nn.Conv1d(widths[0], 2, 1)

    def forward(self, noisy: Tensor, step: Tensor, condition: Tensor) -> Tensor:
        """The noise that it sees in a path, at steps (B,) from 0, the least noisy."""
        condition = torch.cat([condition, self.step_embedding(step)], 1)
        x, skips = self.entry(noisy, condition), []
        for shorten, block in zip(self.shorten, self.down, strict=True):
            skips.append(x)
            x = block(shorten(x), condition)
        for lengthen, block in zip(self.lengthen, self.up, strict=True):
            x = block(torch.cat([lengthen(x), skips.pop()], 1), condition)
        return self.exit(x).float()

    def errors(self, paths: Tensor, condition: Tensor) -> Tensor:
        """Each sample's loss, at a random step."""
        step = torch.randint(STEPS, paths.shape[:1], device=paths.device)
        signal, noise = paths.new_tensor(SIGNAL)[step + 1, None, None], torch.randn_like(paths)
        noisy = signal.sqrt() * paths + (1 - signal).sqrt() * noise
        return (self(noisy, step, condition) - noise).square().mean((1, 2))

    def sample(self, condition: Tensor, noise: Tensor) -> Tensor:
        """A path. `noise` (B, STEPS, 2, 5) is all that is random in it."""
        x = noise[:, 0]
        for step in reversed(range(STEPS)):
            signal, next_signal = SIGNAL[step + 1], SIGNAL[step]
            steps = torch.full_like(condition[:, 0], step, dtype=torch.long)
            clean = (x - (1 - signal) ** 0.5 * self(x, steps, condition)) / signal**0.5
            kept = signal / next_signal
            gain = (1 - kept) / (1 - signal)
            x = (
                gain * next_signal**0.5 * clean.clamp(-LIMIT, LIMIT)
                + kept**0.5 * (1 - next_signal) / (1 - signal) * x
                + (gain * (1 - next_signal)) ** 0.5 * noise[:, step]  # None at the last step.
            )
        return x

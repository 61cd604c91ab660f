"""What a real camera does to a rendered picture."""

import functools
from dataclasses import dataclass

import cv2
import numpy as np

from retrace.geometry import Array


@dataclass(frozen=True)
class Sensor:
    noise_levels: float = 2.0  # Standard deviation, of 255.
    gamma: float = 1.0
    blur_px: float = 0.0
    streak_px: int = 0  # Blur across the picture, as a turn gives.
    grey: bool = False
    equalise: bool = False  # Local contrast, as night modes stretch it. Only with `grey`.

    @classmethod
    def random(cls, rng: np.random.Generator) -> "Sensor":
        return cls(
            noise_levels=rng.exponential(2.5),
            gamma=float(np.exp(rng.normal(0, 0.2))),
            blur_px=rng.uniform(0.5, 1.5) * (rng.random() < 0.35),
            streak_px=int(rng.choice([0, 3, 5, 7], p=[0.85, 0.06, 0.06, 0.03])),
            grey=rng.random() < 0.12,
            equalise=rng.random() < 0.5,
        )

    def capture(self, rgb: Array, rng: np.random.Generator) -> Array:
        return self.develop(rgb, draw_grain(rgb.size, rng))

    def develop(self, rgb: Array, grain: Array) -> Array:
        if self.blur_px:
            rgb = cv2.GaussianBlur(rgb, (0, 0), self.blur_px)
        if self.streak_px:
            rgb = cv2.blur(rgb, (self.streak_px, 1))
        if self.gamma != 1:
            rgb = cv2.LUT(rgb, (255 * np.linspace(0, 1, 256) ** self.gamma).astype(np.uint8))
        noise = grain.reshape(rgb.shape)
        rgb = cv2.addWeighted(rgb, 1, noise, self.noise_levels / 32, -4 * self.noise_levels)
        if not self.grey:
            return rgb
        grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
        if self.equalise:
            grey = cv2.createCLAHE(4.0, (3, 2)).apply(grey)
        return cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB)


def draw_grain(size: int, rng: np.random.Generator) -> Array:
    """Noise for a picture of this many bytes, which need not have been drawn yet."""
    return _noise_bank(size)[rng.integers(size) :][:size]


@functools.cache
def _noise_bank(size: int) -> Array:
    """Mean 128, deviation 32. Fresh noise for each frame would cost as much as drawing it."""
    return np.random.default_rng(0).normal(128.5, 32, 2 * size).clip(0, 255).astype(np.uint8)

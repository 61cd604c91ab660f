"""Painted textures. Variety matters more than realism: the encoder has seen the real world."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from retrace.geometry import Array

SIDE_PX = 128
_U = np.arange(SIDE_PX) / SIDE_PX
_V = _U[:, None]


@dataclass(frozen=True)
class Material:
    layer: int  # 0 is plain white.
    tint: Array
    tile_m: float | None  # None stretches the texture once over each face.


def colour(rng: Generator, low: float = 0.08, high: float = 0.95) -> Array:
    """Mostly muted, as interiors are."""
    saturation = rng.choice([0.05, 0.2, 0.5, 0.9], p=[0.3, 0.3, 0.25, 0.15])
    return np.asarray(
        (low + (high - low) * rng.random() ** 0.7) * (1 - saturation * rng.random(3) ** 1.5)
    )


def _grain(rng: Generator, stretch: int = 1) -> Array:
    """Noise at several scales about 1, shape (side, side, 1)."""
    total = np.zeros((SIDE_PX, SIDE_PX), np.float32)
    for cells in (4, 12, 40, 128):
        noise = rng.standard_normal((cells, max(2, cells // stretch)), np.float32)
        total += rng.uniform(0, 1) * cv2.resize(noise, (SIDE_PX, SIDE_PX))
    return 1 + rng.uniform(0.02, 0.16) * total[..., None]


def _plaster(rng: Generator) -> Array:
    return np.asarray(colour(rng, 0.35) * _grain(rng))


def _wood(rng: Generator) -> Array:
    brown = np.array([1, rng.uniform(0.6, 0.85), rng.uniform(0.35, 0.6)]) * rng.uniform(0.25, 0.85)
    return np.asarray(
        brown * _grain(rng, 10) * _cells(rng, rng.integers(1, 3), rng.integers(1, 12))
    )


def _cells(rng: Generator, across: int | np.integer, down: int | np.integer) -> Array:
    """Bricks, tiles or boards with joints between them, as a brightness."""
    row = (_V * down).astype(int)
    along = (_U * across + row * rng.choice([0, 0.5])) % across
    shade = 1 + rng.uniform(0, 0.2) * rng.standard_normal((down, across))
    joint = (_V * down % 1 < 1.5 * down / SIDE_PX) | (along % 1 < 1.5 * across / SIDE_PX)
    return np.where(joint, rng.uniform(0.4, 1.3), shade[row, along.astype(int)])[..., None]


def _tiles(rng: Generator) -> Array:
    across = rng.integers(1, 7)
    return np.asarray(_plaster(rng) * _cells(rng, across, across * rng.integers(1, 4)))


def _stripes(rng: Generator) -> Array:
    """Stripes, checks or plaid."""
    bands = [(axis * rng.integers(0, 7) % 1 < rng.uniform(0.2, 0.6)) * 1 for axis in (_U, _V)]
    palette = np.array([colour(rng, 0.25) for _ in range(3)])
    return np.asarray(palette[(bands[0] + bands[1]) % rng.integers(2, 4)] * _grain(rng))


def _shapes(rng: Generator) -> Array:
    """Overlapping shapes of every size and some lettering, which has a photograph's statistics."""
    image = np.full((SIDE_PX, SIDE_PX, 3), 255 * colour(rng), np.uint8)
    palette = [(255 * colour(rng)).tolist() for _ in range(rng.integers(3, 9))]
    for size in sorted(4 + 45 * rng.random(rng.integers(4, 60)) ** 3, reverse=True):
        x, y = rng.integers(0, SIDE_PX, 2).tolist()
        width, height = (size * rng.uniform(0.3, 1.2, 2)).astype(int).tolist()
        paint, form = palette[rng.integers(len(palette))], rng.random()
        if form < 0.4:
            cv2.ellipse(image, (x, y), (width, height), 450 * form, 0, 360, paint, -1)
        elif form < 0.75:
            cv2.rectangle(image, (x - width, y - height), (x + width, y + height), paint, -1)
        elif form < 0.9:
            cv2.fillPoly(image, [rng.normal((x, y), size, (3, 2)).astype(np.int32)], paint)
        else:
            word = bytes(rng.integers(65, 91, 4).tolist()).decode()
            cv2.putText(image, word, (x - 30, y), cv2.FONT_HERSHEY_SIMPLEX, 0.8, paint, 2)
    return np.asarray(cv2.GaussianBlur(image, (0, 0), rng.uniform(0.4, 2)) / 255 * _grain(rng))


def _clouds(rng: Generator) -> Array:
    """Marble, foliage or a soft painting."""
    cells = rng.integers(3, 24)
    palette = np.array([colour(rng) for _ in range(4)])
    coarse = palette[rng.integers(0, 4, (cells, cells))]
    return np.asarray(
        cv2.resize(coarse, (SIDE_PX,) * 2, interpolation=cv2.INTER_CUBIC) * _grain(rng)
    )


def _books(rng: Generator) -> Array:
    image = np.full((SIDE_PX, SIDE_PX, 3), 0.1)
    edges = np.sort(rng.integers(0, SIDE_PX, 24))
    for left, right in itertools.pairwise(edges):
        image[: rng.integers(80, SIDE_PX), left:right] = colour(rng)
    return image


Painter = Callable[[Generator], Array]
PAINTERS: dict[str, tuple[Painter, ...]] = {
    "quiet": (_plaster, _plaster, _plaster, _tiles, _tiles, _wood, _wood, _wood),
    "busy": (_stripes, _stripes, _tiles, _tiles, _shapes, _shapes, _clouds, _clouds, _books),
    "picture": (_shapes,) * 7 + (_clouds, _clouds, _stripes),
}


class Palette:
    """One world's textures, and materials drawn from them."""

    def __init__(self, rng: Generator) -> None:
        self._rng = rng
        images = [np.ones((SIDE_PX, SIDE_PX, 3))]
        self._layers = {}
        for group, painters in PAINTERS.items():
            self._layers[group] = range(len(images), len(images) + len(painters))
            images += [paint(rng) for paint in painters]
        self.textures = np.stack([(255 * each.clip(0, 1)).astype(np.uint8) for each in images])

    def plain(self, low: float = 0.08) -> Material:
        return Material(0, colour(self._rng, low), 1.0)

    def textured(self, group: str) -> Material:
        tile_m = None if group == "picture" else self._rng.uniform(0.6, 3.0)
        return Material(
            self._rng.choice(self._layers[group]), self._rng.uniform(0.85, 1.15, 3), tile_m
        )

    def surface(self, plain: float = 0.35, busy: float = 0.25, low: float = 0.08) -> Material:
        """A plain, quiet or busy material, with those chances."""
        draw = self._rng.random()
        return (
            self.plain(low)
            if draw < plain
            else self.textured("busy" if draw > 1 - busy else "quiet")
        )

"""Furniture. Each piece stands centred on the origin, with its back toward -y."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.random import Generator

from retrace.sim.mesh import Mesh
from retrace.sim.worlds.solids import box, lathe
from retrace.sim.worlds.textures import Palette

Piece = Callable[[Generator, Palette], Iterator[Mesh]]


def _legs(
    width_m: float, depth_m: float, height_m: float, thick_m: float, palette: Palette
) -> Iterator[Mesh]:
    material = palette.plain()
    for x in (thick_m - width_m, width_m - thick_m):
        for y in (thick_m - depth_m, depth_m - thick_m):
            yield box((thick_m, thick_m, height_m), (x / 2, y / 2, 0), material)


def _things_on(rng: Generator, palette: Palette, width_m: float, z_m: float) -> Iterator[Mesh]:
    for _ in range(rng.integers(0, 4)):
        size = rng.uniform((0.1, 0.05, 0.08), (0.5, 0.25, 0.4))
        yield box(
            size.tolist(), (rng.uniform(-0.3, 0.3) * width_m, 0, z_m), palette.surface(0.5, 0.4)
        )


def table(rng: Generator, palette: Palette) -> Iterator[Mesh]:
    width, depth, height = rng.uniform((0.7, 0.5, 0.35), (2.0, 1.0, 0.9))
    yield from _legs(width, depth, height, rng.uniform(0.04, 0.1), palette)
    yield box((width, depth, 0.05), (0, 0, height), palette.surface())
    yield from _things_on(rng, palette, width, height + 0.05)


def chair(rng: Generator, palette: Palette) -> Iterator[Mesh]:
    side, material = rng.uniform(0.38, 0.55), palette.surface()
    yield from _legs(side, side, 0.42, 0.035, palette)
    yield box((side, side, 0.06), (0, 0, 0.42), material)
    yield box((side, 0.05, rng.uniform(0.2, 0.45)), (0, 0.03 - side / 2, 0.55), material)


def sofa(rng: Generator, palette: Palette) -> Iterator[Mesh]:
    """Or a bed, when it comes out deep."""
    width, depth, material = rng.uniform(0.9, 2.3), rng.choice([0.85, 0.85, 1.9]), palette.surface()
    yield box((width, depth, 0.36), (0, 0, 0.06), material)
    yield box((width, 0.2, 0.5), (0, 0.1 - depth / 2, 0.42), material)
    for side in (-0.5, 0.5):
        yield box((0.16, 0.7, 0.2), (side * (width - 0.16), 0.55 - depth / 2, 0.42), material)
        yield box((0.35, 0.14, 0.3), (side * width / 2, 0.3 - depth / 2, 0.42), palette.surface())


def cabinet(rng: Generator, palette: Palette) -> Iterator[Mesh]:
    width, depth, height = rng.uniform((0.4, 0.35, 0.45), (2.2, 0.65, 2.1))
    yield box((width, depth, height), (0, 0, 0), palette.surface())
    across, down, front = round(width / 0.55), int(rng.integers(1, 4)), palette.surface(0.5, 0.1)
    for column, row in np.ndindex(across, down):
        at = ((column + 0.5) * width / across - width / 2, depth / 2, row * height / down + 0.03)
        yield box((width / across - 0.04, 0.03, height / down - 0.05), at, front)
    yield from _things_on(rng, palette, width, height)


def _shelving(
    rng: Generator, palette: Palette, size_m: list[float], pitch_m: float
) -> Iterator[Mesh]:
    width, depth, height = size_m
    yield from _legs(width, depth, height, 0.03 + 0.05 * depth, palette)
    board, goods = palette.surface(0.7, 0), [palette.surface(0.2, 0.5) for _ in range(3)]
    slots, stocked = rng.integers(1, 4), rng.uniform(0.4, 0.95)
    for z in np.arange(0.08, height - 0.1, pitch_m):
        yield box((width, depth, 0.06 * pitch_m), (0, 0, z), board)
        for slot in np.flatnonzero(rng.random(slots) < stocked):
            size = rng.uniform(0.5, 0.9, 3) * (width / slots, depth, pitch_m)
            at = ((slot + 0.5) * width / slots - width / 2, 0, z + 0.06 * pitch_m)
            yield box(size.tolist(), at, goods[rng.integers(3)])


def shelf(rng: Generator, palette: Palette) -> Iterator[Mesh]:
    size = rng.uniform((0.6, 0.28, 0.9), (1.8, 0.5, 2.2)).tolist()
    return _shelving(rng, palette, size, rng.uniform(0.35, 0.55))


def rack(rng: Generator, palette: Palette) -> Iterator[Mesh]:
    size = rng.uniform((1.8, 0.6, 1.9), (3.8, 1.2, 3.8)).tolist()
    return _shelving(rng, palette, size, rng.uniform(0.65, 1.2))


def plant(rng: Generator, palette: Palette) -> Iterator[Mesh]:
    """A pot, a stem and a crown; or a standard lamp."""
    radius, stem = rng.uniform(0.12, 0.25), rng.uniform(0.4, 1.4)
    yield lathe((0.8 * radius, radius), rng.uniform(0.08, 0.4), (0, 0, 0), palette.plain())
    yield box((0.04, 0.04, stem), (0, 0, 0), palette.plain())
    crown = (radius * rng.uniform(0.3, 1.8, 3)).tolist()
    yield lathe(crown, rng.uniform(0.25, 0.8), (0, 0, stem), palette.surface(0.3, 0.6))


def barrel(rng: Generator, palette: Palette) -> Iterator[Mesh]:
    radii = (rng.uniform(0.14, 0.4) * rng.uniform(0.6, 1, 3)).tolist()
    yield lathe(radii, rng.uniform(0.3, 1.1), (0, 0, 0), palette.surface())


def crates(rng: Generator, palette: Palette) -> Iterator[Mesh]:
    material, largest = palette.surface(0.3, 0.3), rng.uniform(0.4, 1.2)
    for _ in range(rng.integers(1, 4)):
        x, y, z = *rng.uniform(-0.5, 0.5, 2) * largest, 0.0
        for _ in range(rng.integers(1, 4)):
            size = rng.uniform(0.5, 1, 3) * largest * (1, 1, 0.7)
            yield box(size.tolist(), (0, 0, 0), material).moved(x, y, z, rng.normal(0, 0.2))
            z += size[2]


def screen(rng: Generator, palette: Palette) -> Iterator[Mesh]:
    """An office partition or a counter."""
    yield box(rng.uniform((1, 0.06, 0.9), (2.6, 0.4, 2)).tolist(), (0, 0, 0), palette.surface())


def person(rng: Generator, palette: Palette) -> Iterator[Mesh]:
    hip, trousers, top = rng.uniform(0.65, 0.95), palette.surface(0.7, 0.1), palette.surface(0.5)
    if rng.random() < 0.3:  # A long coat.
        yield lathe((0.2, 0.2), hip, (0, 0, 0), trousers)
    stride = rng.uniform(0, 0.12)
    for side in (-1, 1):
        yield lathe((0.06, 0.07, 0.09), hip, (0.1 * side, stride * side, 0), trousers)
        yield box((0.1, 0.2, 0.07), (0.1 * side, stride * side, 0), palette.plain())
        yield box((0.07, 0.09, 0.6), (0.21 * side, 0, 0.95 * hip), top)
    yield box((0.35, 0.22, 0.62), (0, 0, hip), top)
    yield lathe((0.05, 0.1, 0.1, 0.06), 0.27, (0, 0, hip + 0.62), palette.plain(0.3))


MOVABLE: tuple[Piece, ...] = (chair, chair, table, plant, barrel, barrel, crates, cabinet)
HOME: tuple[Piece, ...] = (
    table,
    table,
    chair,
    chair,
    sofa,
    sofa,
    cabinet,
    cabinet,
    shelf,
    plant,
    barrel,
)
WORK: tuple[Piece, ...] = (table, table, table, chair, chair, cabinet, shelf, plant, screen, crates)
STORE: tuple[Piece, ...] = (
    crates,
    crates,
    crates,
    crates,
    barrel,
    barrel,
    rack,
    table,
    cabinet,
    screen,
)

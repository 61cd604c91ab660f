"""Making things, and standing them on a route or beside it."""

import numpy as np
from numpy.random import Generator

from retrace.geometry import Array, compose
from retrace.sim.floor import FloorMap
from retrace.sim.mesh import Mesh
from retrace.sim.things import Shape, Thing
from retrace.sim.worlds import furniture
from retrace.sim.worlds.solids import box
from retrace.sim.worlds.textures import Palette

ATTEMPTS = 12


class Props:
    def __init__(self, rng: Generator, floor: FloorMap) -> None:
        self._rng, self._floor, self._palette = rng, floor, Palette(rng)

    def crate(self, low_m: float = 0.3, high_m: float = 0.6) -> Shape:
        size = self._rng.uniform(low_m, (high_m, high_m, 1.3 * high_m)).tolist()
        return Shape.of(box(size, (0, 0, 0), self._palette.surface()), self._palette.textures)

    def person(self) -> Shape:
        return self._shape(furniture.person, rounded=True)

    def piece(self) -> Shape:
        piece = furniture.MOVABLE[self._rng.integers(len(furniture.MOVABLE))]
        return self._shape(piece, rounded=piece in (furniture.barrel, furniture.plant))

    def beside(self, poses: Array, count: int, gap_m: float) -> list[Thing]:
        """Up to `count` pieces of furniture close to a route, but `gap_m` or more from it."""
        things = []
        for _ in range(count):
            shape, at = self.piece(), poses[self._rng.integers(len(poses))]
            things += self._near(shape, at, 0.6 + shape.half_size_m.max() + gap_m, poses, gap_m)
        return things

    def rearranged(self, things: list[Thing], poses: Array, gap_m: float) -> list[Thing]:
        """Each thing up to a metre from where it was, or gone if there is no room."""
        return [t for old in things for t in self._near(old.shape, old.pose, 1.0, poses, gap_m)]

    def _near(
        self, shape: Shape, at: Array, reach_m: float, poses: Array, gap_m: float
    ) -> list[Thing]:
        for _ in range(ATTEMPTS):
            offset = self._rng.uniform(-1, 1, 3) * (reach_m, reach_m, np.pi)
            thing = Thing(shape, compose(at, offset))
            fits = self._floor.clearance_at(thing.pose) > shape.half_size_m.min()
            if fits and thing.clearance_at(poses).min() >= gap_m:
                return [thing]
        return []

    def _shape(self, piece: furniture.Piece, *, rounded: bool) -> Shape:
        mesh = Mesh.join(piece(self._rng, self._palette))
        return Shape.of(mesh, self._palette.textures, rounded=rounded)

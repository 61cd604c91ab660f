"""A seed becomes a building: a floor plan, its surfaces, and what stands in it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from retrace.geometry import Array
from retrace.sim.mesh import Mesh
from retrace.sim.worlds import furniture
from retrace.sim.worlds.layout import Room, add_doors, divide
from retrace.sim.worlds.solids import box
from retrace.sim.worlds.textures import Material, Palette

WALL_M = 0.06  # Each room builds its own half of a wall.
DOOR_HEIGHT_M = 2.05
Span = tuple[float, float]


@dataclass(frozen=True)
class Kind:
    side_m: Span
    largest_room_m: Span
    height_m: Span
    corridor_depth: int
    pieces: tuple[furniture.Piece, ...]
    pieces_per_m2: Span
    extra_door_chance: float = 0.3
    bare: bool = False  # One plain paint, and nothing on the walls.
    aisles: bool = False  # Rows of one rack, from wall to wall.


KINDS = {
    "flat": Kind((8, 16), (5, 9), (2.3, 3.1), 0, furniture.HOME, (0.15, 0.5)),
    "office": Kind((12, 20), (5, 11), (2.5, 3.4), 1, furniture.WORK, (0.12, 0.4)),
    "corridors": Kind((14, 22), (6, 9), (2.3, 3.2), 3, furniture.WORK, (0.03, 0.2), 0.05),
    "hall": Kind((12, 26), (24, 45), (4, 10), 0, furniture.STORE, (0.02, 0.1)),
}
KINDS |= {
    "cluttered": replace(KINDS["flat"], side_m=(10, 16), pieces_per_m2=(0.7, 1.1)),
    "bare": replace(KINDS["corridors"], pieces_per_m2=(0.01, 0.04), bare=True),
    "aisles": replace(KINDS["hall"], side_m=(14, 22), pieces_per_m2=(0, 0.01), aisles=True),
}
# Seeds go round this list, so that any run of seeds holds every kind.
KIND_BY_SEED = ("flat", "hall", "office", "flat", "hall", "corridors")


def kind_of(seed: int) -> str:
    return KIND_BY_SEED[seed % len(KIND_BY_SEED)]


def generate_world(seed: int, kind: str | None = None) -> tuple[Mesh, Array]:
    """Return the mesh and its textures. By default the seed picks the kind."""
    builder = _Builder(np.random.default_rng(seed), KINDS[kind or kind_of(seed)])
    return Mesh.join(builder.building()), builder.palette.textures


class _Builder:
    def __init__(self, rng: np.random.Generator, kind: Kind) -> None:
        self.rng, self.kind, self.palette = rng, kind, Palette(rng)
        self.height_m = rng.uniform(*kind.height_m)
        self.plain_share, self.busy_share = [(0.9, 0.0), (0.4, 0.15), (0.05, 0.6)][rng.integers(3)]
        self.pictures_per_m = rng.uniform(0.03, 0.5)
        self.has_ceiling, self.has_trim = rng.random(2) < (0.75, 0.6)
        if kind.bare:
            self.plain_share, self.pictures_per_m = 1.0, 0.0
        self.trim = self.palette.plain()
        self.taken = np.empty((0, 2, 2), np.float32)  # Footprints, and the space before each door.

    def building(self) -> Iterator[Mesh]:
        rng, kind = self.rng, self.kind
        outline = Room(np.zeros(2), rng.uniform(*kind.side_m, 2))
        rooms = divide(rng, outline, rng.uniform(*kind.largest_room_m), kind.corridor_depth)
        add_doors(rng, rooms, kind.extra_door_chance)
        alike = rng.random() < 0.45 or kind.bare  # One paint and one floor throughout.
        wall, floor = self._finishes()
        for room in rooms:
            if not alike:
                wall, floor = self._finishes()
            yield from self._floor_and_ceiling(room, floor)
            for axis, side in np.ndindex(2, 2):
                yield from self._wall(room, axis, side, wall)
            if room.size_m.min() > 9:
                yield from self._rows(room)
            yield from self._furnish(room)

    def _finishes(self) -> tuple[Material, Material]:
        wall = self.palette.surface(self.plain_share, self.busy_share, low=0.5)
        return wall, self.palette.surface(0.15, 0.2, low=0.25)

    def _floor_and_ceiling(self, room: Room, floor: Material) -> Iterator[Mesh]:
        rng, size, centre = self.rng, room.size_m, (room.low_m + room.high_m) / 2
        yield box((*size, 0.1), (*centre, -0.1), floor)
        for index in range(rng.integers(0, 2 + size.prod() // 50)):  # Rugs and painted lines.
            extent = rng.uniform(0.15, 0.6, 2) * np.minimum(size, 6)
            if size.min() > 9 and rng.random() < 0.7:
                extent = rng.permutation([0.12, rng.uniform(3, 8)])
            at = rng.uniform(room.low_m + extent / 2, room.high_m - extent / 2)
            yield box((*extent, 0.004 + 0.002 * index), (*at, 0), self.palette.surface(0.4, 0.4))
        if self.has_ceiling:
            yield box((*size, 0.1), (*centre, self.height_m), self.palette.surface(0.6, 0.05, 0.5))
            lamp, counts = Material(0, np.full(3, 2.0), 1), np.ceil(size / rng.uniform(3, 7))
            extent = rng.uniform(0.15, 1.2, 2)
            for cell in np.ndindex(*counts.astype(int)):
                at = room.low_m + (np.array(cell) + 0.5) * size / counts
                yield box((*extent, 0.06), (*at, self.height_m - 0.06), lamp)

    def _wall(self, room: Room, axis: int, side: int, paint: Material) -> Iterator[Mesh]:
        wall_m, inward = (room.low_m[axis], 1) if side == 0 else (room.high_m[axis], -1)

        def slab(along: Span, up: Span, thick_m: float, material: Material) -> Mesh:
            size, at = [along[1] - along[0]] * 2, [sum(along) / 2] * 2
            size[axis], at[axis] = thick_m, wall_m + inward * thick_m / 2
            return box((*size, up[1] - up[0]), (*at, up[0]), material)

        edges = [room.low_m[1 - axis], room.high_m[1 - axis]]
        for door in room.doors:
            if (door.axis, door.wall_m) == (axis, wall_m):
                edges += [door.start_m, door.end_m]
                yield slab(
                    (door.start_m, door.end_m), (DOOR_HEIGHT_M, self.height_m), WALL_M, paint
                )
                self._claim(slab((door.start_m, door.end_m), (0, 1), 1.0, paint))
                for edge in (door.start_m, door.end_m) if self.has_trim else ():
                    jamb = (
                        (edge - 0.005, edge + 0.07)
                        if edge == door.end_m
                        else (edge - 0.07, edge + 0.005)
                    )
                    yield slab(jamb, (0, DOOR_HEIGHT_M), WALL_M + 0.02, self.trim)
        for start, end in np.sort(edges).reshape(-1, 2):
            yield slab((start, end), (0, self.height_m), WALL_M, paint)
            if self.has_trim:
                yield slab((start, end), (0, 0.1), WALL_M + 0.012, self.trim)
            for index in range(self.rng.poisson(self.pictures_per_m * min(end - start, 12))):
                scale = self.height_m / 2.6
                width, height, low = self.rng.uniform((0.3, 0.3, 0.2), (1.5, 1.1, 1.3)) * scale
                material = self.palette.textured("picture")
                if self.rng.random() < 0.25:  # A closed door or a panel.
                    width, height, low, material = (
                        0.9 * scale,
                        2 * scale**0.5,
                        0,
                        self.palette.surface(),
                    )
                if width < end - start - 0.2:
                    left = self.rng.uniform(start + 0.1, end - 0.1 - width)
                    thick_m = WALL_M + 0.016 + 0.003 * index
                    yield slab((left, left + width), (low, low + height), thick_m, material)

    def _rows(self, room: Room) -> Iterator[Mesh]:
        """Fill part of a large room with one or two things, repeated: aisles that look alike."""
        rng = self.rng
        if self.kind.aisles:
            units = [Mesh.join(furniture.rack(rng, self.palette))]
            gaps_m = np.array([0.05, rng.uniform(1.2, 2.2)])
        elif rng.random() < 0.2:
            pillar = box((0.4, 0.4, self.height_m), (0, 0, 0), self.palette.surface())
            units, gaps_m = [pillar], rng.uniform(3, 6, 2)
        else:
            piece = furniture.rack if self.height_m > 3.9 else furniture.table
            units = [Mesh.join(piece(rng, self.palette)) for _ in range(rng.integers(1, 3))]
            gaps_m = np.array([rng.choice([0.05, 0.05, 1.2]), rng.uniform(1.2, 3.2)])
        pitch_m = np.max([np.ptp(unit.vertices[:, :2], axis=0) for unit in units], axis=0) + gaps_m
        filled = np.maximum(rng.uniform(0.3, 0.95, 2), 0.85 * self.kind.aisles)
        counts = np.minimum(room.size_m * filled // pitch_m, (5, 6))
        first = room.low_m + pitch_m / 2 + rng.random(2) * (room.size_m - counts * pitch_m)
        for cell in np.ndindex(*counts.astype(int)):
            unit = units[rng.integers(len(units))].moved(*(first + pitch_m * cell))
            if self._fits(unit, room):
                yield self._claim(unit)

    def _furnish(self, room: Room) -> Iterator[Mesh]:
        rng = self.rng
        density = rng.uniform(*self.kind.pieces_per_m2) * (0.3 if room.is_corridor else 1)
        for _ in range(rng.poisson(density * room.size_m.prod())):
            piece = Mesh.join(
                self.kind.pieces[rng.integers(len(self.kind.pieces))](rng, self.palette)
            )
            by_wall = room.is_corridor or rng.random() < (0.65 if room.size_m.min() < 9 else 0.3)
            for _attempt in range(5):
                at, quarter = rng.uniform(room.low_m, room.high_m), rng.integers(4)
                yaw = float(quarter * np.pi / 2)
                if by_wall:
                    back_m = WALL_M + 0.03 - piece.vertices[:, 1].min()
                    axis = 1 - quarter % 2
                    at[axis] = (
                        room.low_m[axis] + back_m
                        if quarter in (0, 3)
                        else room.high_m[axis] - back_m
                    )
                elif rng.random() < 0.5:
                    yaw = rng.uniform(0, 2 * np.pi)
                placed = piece.moved(at[0], at[1], 0, yaw)
                if self._fits(placed, room) and not (room.is_corridor and _chokes(placed, room)):
                    yield self._claim(placed)
                    break

    def _fits(self, mesh: Mesh, room: Room) -> bool:
        low, high = _footprint(mesh)
        if (low < room.low_m).any() or (high > room.high_m).any():
            return False
        return not ((low < self.taken[:, 1]) & (high > self.taken[:, 0])).all(1).any()

    def _claim(self, mesh: Mesh) -> Mesh:
        self.taken = np.concatenate([self.taken, [_footprint(mesh)]])
        return mesh


def _footprint(mesh: Mesh) -> tuple[Array, Array]:
    return mesh.vertices[:, :2].min(0), mesh.vertices[:, :2].max(0)


def _chokes(mesh: Mesh, room: Room) -> bool:
    low, high = _footprint(mesh)
    return bool((room.size_m - (high - low)).min() < 1.0)

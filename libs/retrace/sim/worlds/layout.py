"""Floor plans: a rectangle cut into rooms and corridors, joined by doors."""

import itertools
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

from retrace.geometry import Array

DOOR_MARGIN_M = 0.15


@dataclass(frozen=True)
class Door:
    axis: int  # The wall that holds it is at a constant x (0) or y (1).
    wall_m: float
    start_m: float
    end_m: float


@dataclass(eq=False)
class Room:
    low_m: Array
    high_m: Array
    is_corridor: bool = False
    doors: list[Door] = field(default_factory=list)

    @property
    def size_m(self) -> Array:
        return np.asarray(self.high_m - self.low_m)

    def part(self, axis: int, start_m: float, end_m: float, *, is_corridor: bool = False) -> "Room":
        low, high = self.low_m.copy(), self.high_m.copy()
        low[axis], high[axis] = start_m, end_m
        return Room(low, high, is_corridor)


def divide(rng: Generator, room: Room, largest_m: float, corridor_depth: int) -> list[Room]:
    """Cut until no room is longer than `largest_m`. The first cuts are corridors, not walls."""
    axis = int(room.size_m.argmax())
    start, end = room.low_m[axis], room.high_m[axis]
    if end - start < max(4.6, largest_m * rng.uniform(0.75, 1.0)):
        return [room]
    half_m = rng.uniform(0.6, 1.2) if corridor_depth > 0 and end - start > 7 else 0.0
    cut = rng.uniform(start + 2.2 + half_m, end - 2.2 - half_m)
    rooms = [room.part(axis, cut - half_m, cut + half_m, is_corridor=True)] if half_m else []
    for side in (room.part(axis, start, cut - half_m), room.part(axis, cut + half_m, end)):
        rooms += divide(rng, side, largest_m, corridor_depth - 1)
    return rooms


def add_doors(rng: Generator, rooms: list[Room], extra_chance: float) -> None:
    """Join every room to the rest, through corridors by choice, with some loops."""
    pairs = list(itertools.combinations(rooms, 2))
    pairs.sort(key=lambda pair: rng.random() - pair[0].is_corridor - pair[1].is_corridor)
    group = {room: index for index, room in enumerate(rooms)}
    for first, second in pairs:
        wall = _shared_wall(first, second)
        junction = first.is_corridor and second.is_corridor
        needed = junction or group[first] != group[second]
        if wall is None or not (needed or rng.random() < extra_chance):
            continue
        widest_m = wall.end_m - wall.start_m
        wanted_m = rng.uniform(0.8, 1.3) if rng.random() < 0.7 else rng.uniform(1.3, 3.5)
        width_m = widest_m if junction else min(widest_m, wanted_m)
        start_m = wall.start_m + rng.random() * (widest_m - width_m)
        for room in (first, second):
            room.doors.append(Door(wall.axis, wall.wall_m, start_m, start_m + width_m))
        merged = group[second]
        group = {room: group[first] if index == merged else index for room, index in group.items()}


def _shared_wall(first: Room, second: Room) -> Door | None:
    """The widest door that would fit between two rooms."""
    start, end = np.maximum(first.low_m, second.low_m), np.minimum(first.high_m, second.high_m)
    for axis in (0, 1):
        low_m, high_m = start[1 - axis] + DOOR_MARGIN_M, end[1 - axis] - DOOR_MARGIN_M
        if start[axis] == end[axis] and high_m - low_m >= 0.85:
            return Door(axis, start[axis], low_m, high_m)
    return None

"""What a scenario stands on and about a route, before teaching and after."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

from retrace.geometry import Array, compose
from retrace.sim.floor import FloorMap
from retrace.sim.props import Props
from retrace.sim.things import Thing

CLEAR_ENDS_M = 1.5  # Nothing is put in the way this close to the start or the goal.
WALKING_M_S = 0.8


class Walker:
    """A person who walks onto the route as the robot nears, stands a while, and walks on."""

    def __init__(self, person: Thing, rng: Generator) -> None:
        self._person, self._side = person, rng.choice([-1, 1])
        self._notice_m, self._standing_s = rng.uniform(1.2, 2.0), rng.uniform(0, 8)
        self._across_m, self._walking = -1.5, False

    def walk(self, robot: Array, radius_m: float, dt_s: float) -> list[Thing]:
        self._walking |= math.dist(robot[:2], self._person.pose[:2]) < self._notice_m
        if not self._walking or self._across_m > 2.5:
            return []
        if self._across_m >= 0 and self._standing_s > 0:
            self._standing_s -= dt_s
        elif self._at(self._across_m + WALKING_M_S * dt_s).clearance_at(robot) > radius_m + 0.02:
            self._across_m += WALKING_M_S * dt_s  # People do not walk into a robot.
        return [self._at(self._across_m)]

    def _at(self, across_m: float) -> Thing:
        offset = np.array([0, self._side * across_m, 0])
        return Thing(self._person.shape, compose(self._person.pose, offset))


@dataclass(frozen=True)
class Stage:
    taught: list[Thing] = field(default_factory=list)
    repeat: list[Thing] = field(default_factory=list)
    walker: Walker | None = None


def set_stage(things: str, floor: FloorMap, poses: Array, rng: Generator) -> Stage | None:
    """None if this route has no place for them."""
    if not things:
        return Stage()
    props = Props(rng, floor)
    if things in ("clutter", "moved"):
        taught = props.beside(poses, len(poses) // 10, 0.33)
        return Stage(taught, props.rearranged(taught, poses, 0.33) if things == "moved" else taught)
    ends_m = np.linalg.norm(poses[:, None, :2] - poses[[0, -1], :2], axis=2).min(1)
    places = rng.permutation(poses[ends_m > CLEAR_ENDS_M])
    if things == "gaps":
        gates = [gate for place in places[:12] if (gate := _gate(props, place, poses, rng))][:2]
        posts = [post for gate in gates for post in gate]
        return Stage(posts, posts) if posts else None
    if things == "person":
        return Stage(walker=Walker(Thing(props.person(), places[0]), rng)) if len(places) else None
    shape = props.crate()
    for place in places:
        crate = Thing(shape, compose(place, rng.uniform(-1, 1, 3) * (0, 0.1, np.pi)))
        if _can_be_passed(crate, place, floor):
            return Stage(repeat=[crate])
    return None


def _gate(props: Props, place: Array, poses: Array, rng: Generator) -> list[Thing]:
    """Two boxes with a gap of 0.7 to 0.9 m between them, if the route goes cleanly through."""
    gap_m, posts = rng.uniform(0.7, 0.9), []
    for side in (-1, 1):
        shape = props.crate(0.5, 1.0)
        offset = np.array([0, side * (gap_m / 2 + shape.half_size_m[1]), 0])
        posts.append(Thing(shape, compose(place, offset)))
    return posts if min(post.clearance_at(poses).min() for post in posts) > 0.32 else []


def _can_be_passed(crate: Thing, place: Array, floor: FloorMap) -> bool:
    """Whether one side of it has a lane 0.7 m wide."""
    aside_m = np.hypot(*crate.shape.half_size_m) + 0.45
    along_m, share = np.linspace(-1, 1, 11), np.minimum(1, 2 - 2 * np.abs(np.linspace(-1, 1, 11)))
    lanes = (np.column_stack([along_m, side * aside_m * share, 0 * share]) for side in (-1, 1))
    return any(floor.clearance_at(compose(place, lane)).min() >= 0.35 for lane in lanes)

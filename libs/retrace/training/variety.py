"""What varies from one training episode to the next: cameras, light, teachers and pushes."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from retrace.geometry import Array, compose
from retrace.navigation.model import PHONE_LIFT
from retrace.navigation.pursuit import Track
from retrace.sim.oracle import Oracle
from retrace.sim.props import Props
from retrace.sim.scene import Camera, Lighting
from retrace.sim.sensor import Sensor
from retrace.sim.teacher import Teacher
from retrace.sim.things import Thing

PICTURE_PX = (224, 126)
KINDS = (None,) * 8 + ("cluttered", "bare", "aisles")  # None leaves it to the seed.


@dataclass(frozen=True)
class Conditions:
    camera: Camera
    lighting: Lighting
    sensor: Sensor
    sways: bool = False
    lift: float = 0.0  # The picture is a crop from this share of its height above the axis.


def camera_height_m(rng: Generator, *, hard: bool) -> float:
    spans_m = (0.3, 0.6), (0.15, 0.3), (0.6, 1.2), (1.3, 1.6)
    odds = [0.6, 0.09, 0.06, 0.25] if hard else [0.74, 0.1, 0.06, 0.1]
    return rng.uniform(*spans_m[rng.choice(4, p=odds)])


def teach_and_repeat_conditions(
    rng: Generator, height_m: float, *, hard: bool
) -> tuple[Conditions, Conditions]:
    by_hand = rng.random() < ((0.58 if height_m < 0.7 else 0.08) if hard else 0.25)
    spans_deg = (102, 118), (60, 130), (62, 78), (40, 62)
    odds = [0.08, 0.12, 0.72, 0.08] if by_hand else [0.58, 0.34, 0.04, 0.04]
    hfov_deg = rng.uniform(*spans_deg[rng.choice(4, p=odds)])
    camera = Camera(hfov_deg, height_m, rng.normal(0, 2), *PICTURE_PX, rng.normal(0, 0.5))
    lighting = Lighting.random(rng)
    pair = [
        Conditions(camera, lighting, Sensor.random(rng)),
        Conditions(camera, lighting.later(rng), Sensor.random(rng)),
    ]
    if (change := rng.random()) < 0.4:  # Other lamps, and some of the time very dim ones.
        lighting = Lighting.random(rng)
        gain = np.multiply(lighting.gain_rgb, 0.08 * 5 ** rng.random() if change < 0.13 else 1)
        which = rng.integers(2)
        pair[which] = replace(pair[which], lighting=replace(lighting, gain_rgb=tuple(gain)))
    if by_hand:
        camera = replace(camera, height_m=rng.uniform(1.05, 1.5), pitch_deg=rng.normal(-3, 4))
    elif rng.random() < 0.25:  # Taught by another mount.
        taught_m = height_m * rng.uniform(0.85, 1.2)
        camera = replace(camera, height_m=taught_m, pitch_deg=rng.normal(0, 3))
    if hard and hfov_deg < 90 and rng.random() < (0.9 if by_hand else 0.3):
        # As a robot crops its own wider picture, where there is room to.
        pair[1] = replace(pair[1], lift=PHONE_LIFT * min(1.0, 4 * rng.random()))
    return replace(pair[0], camera=camera, sways=by_hand), pair[1]


def things(rng: Generator, props: Props, track: Track) -> tuple[list[Thing], list[Thing]]:
    """What stands about at teaching, and at the repeat. Some of the second is in the way."""
    taught = props.beside(track.poses, int(rng.integers(1, 6)) * (rng.random() < 0.4), 0.3)
    moved = rng.integers(len(taught) + 1)
    repeat = props.rearranged(taught[:moved], track.poses, 0.3) + taught[moved:]
    for _ in range(rng.choice(4, p=[0.5, 0.2, 0.2, 0.1])):
        makers = (lambda: props.crate(0.2, 0.8), props.person, props.piece)
        offset = rng.normal(0, (0.1, rng.choice([0.12, 0.6]), 9))
        pose = compose(track.poses[rng.integers(track.end + 1)], offset)
        thing = Thing(makers[rng.choice(3, p=[0.55, 0.25, 0.2])](), pose)
        repeat += [thing] * bool(thing.clearance_at(track.poses[0]) > 0.5)
    return taught, repeat


def teacher(rng: Generator) -> Teacher:
    look_ahead_m, yaw_rate_rad_s = rng.uniform(0.15, 0.55), rng.uniform(0.5, 1.9)
    heading_ahead_m, pivots = look_ahead_m * rng.uniform(0.5, 1), rng.random() < 0.3
    return Teacher(
        length_m=(3.0, 11.0),
        legs=int(rng.choice([1, 1, 2, 3])),
        start_turn_rad=rng.uniform(-2, 2) * (rng.random() < 0.25),
        style=Oracle(look_ahead_m, heading_ahead_m, yaw_rate_rad_s=yaw_rate_rad_s, pivots=pivots),
    )


def keyframe_samples(rng: Generator, track: Track) -> Array:
    """Spaced as visual change would space them, closer in turns, without drawing every frame."""
    most_m = rng.choice([0.3, 0.7, 1.2], p=[0.65, 0.28, 0.07])
    spacing_m, spacing_rad = rng.uniform(0.5, 1) * most_m, rng.uniform(0.15, 0.4) + (most_m > 1)
    steps = np.abs(np.diff(track.poses, axis=0))
    change = np.cumsum(np.hypot(steps[:, 0], steps[:, 1]) / spacing_m + steps[:, 2] / spacing_rad)
    marks = np.cumsum(rng.uniform(0.6, 1.4, 2 + 2 * int(change[-1])))
    return np.union1d(np.searchsorted(change, marks), [0, track.end])


def push(rng: Generator, *, wide: bool) -> Array:
    """An offset from a pose on the route. Most are small, as a good repeat's errors are."""
    if wide:  # As on the way round an obstacle.
        return rng.normal(0, (0.3, 0.5, 0.5))
    scale = rng.choice([0.4, 1.0, 2.2, 5.0], p=[0.3, 0.4, 0.24, 0.06])
    return rng.normal(0, scale * np.array([0.12, 0.12, 0.22]))

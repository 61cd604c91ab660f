"""What varies from one training episode to the next: cameras, light, teachers and pushes."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from retrace.geometry import Array
from retrace.sim.oracle import Oracle, Track
from retrace.sim.scene import Camera, Lighting
from retrace.sim.sensor import Sensor
from retrace.sim.teacher import Teacher

PICTURE_PX = (256, 144)


@dataclass(frozen=True)
class Conditions:
    camera: Camera
    lighting: Lighting
    sensor: Sensor


def camera_height_m(rng: Generator) -> float:
    return rng.uniform(0.3, 0.6) if rng.random() < 0.8 else rng.uniform(0.15, 1.5)


def teach_and_repeat_conditions(rng: Generator, height_m: float) -> tuple[Conditions, Conditions]:
    hfov_deg = rng.uniform(102, 118) if rng.random() < 0.6 else rng.uniform(60, 130)
    camera = Camera(hfov_deg, height_m, rng.normal(0, 2), *PICTURE_PX)
    lighting = Lighting.random(rng)
    pair = [
        Conditions(camera, lighting, Sensor.random(rng)),
        Conditions(camera, lighting.later(rng), Sensor.random(rng)),
    ]
    change = rng.random(3)
    if change[0] < 0.4:  # Other lamps, and some of the time very dim ones.
        lighting = Lighting.random(rng)
        gain = np.multiply(lighting.gain_rgb, rng.uniform(0.1, 0.5) if change[0] < 0.12 else 1)
        which = rng.integers(2)
        pair[which] = replace(pair[which], lighting=replace(lighting, gain_rgb=tuple(gain)))
    if change[1] < 0.35:  # Taught by another mount, and some of the time by hand.
        taught_m = rng.uniform(0.8, 1.5) if change[1] < 0.05 else height_m * rng.uniform(0.85, 1.2)
        camera = replace(camera, height_m=taught_m, pitch_deg=rng.normal(0, 3))
        pair[0] = replace(pair[0], camera=camera)
    return pair[0], pair[1]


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


def push(rng: Generator) -> Array:
    """An offset from a pose on the route. Most are small, as a good repeat's errors are."""
    scale = rng.choice([0.4, 1.0, 2.2, 5.0], p=[0.3, 0.4, 0.24, 0.06])
    return rng.normal(0, scale * np.array([0.12, 0.12, 0.22]))

"""What kind of episode a student is given: ours are varied, and the papers' are all alike."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from retrace.geometry import Array
from retrace.navigation.bundle import Manifest
from retrace.navigation.control import MODEL_SPEED_M_S
from retrace.navigation.model import window
from retrace.navigation.pursuit import SAMPLE_M, Track
from retrace.navigation.subgoals import next_node
from retrace.sim.props import Props
from retrace.sim.scene import Camera, Lighting
from retrace.sim.sensor import Sensor
from retrace.sim.sites import Site
from retrace.sim.teacher import Teacher
from retrace.sim.things import Thing
from retrace.training import variety
from retrace.training.variety import Conditions


@dataclass(frozen=True)
class Regime:
    radius_m: float
    noise: tuple[float, float]  # Of speed, as a share, and of yaw rate.
    camera_height_m: Callable[[Generator], float]
    margin_m: Callable[[Generator], float]  # That the planner keeps, beyond the radius.
    teacher: Callable[[Generator], Teacher]
    conditions: Callable[[Generator, float], tuple[Conditions, Conditions]]
    things: Callable[[Generator, Props, Track], tuple[list[Thing], list[Thing]]]
    keyframe_samples: Callable[[Generator, Track], Array]
    shown: Callable[[Array, float], Array]  # Of keyframes at these arcs, to a robot at that one.


def regime_for(student: Manifest, site: Site | None, *, hard: bool = False) -> Regime:
    if not student.subgoals:
        return Regime(
            0.18,
            (0.1, 0.05),
            partial(variety.camera_height_m, hard=hard),
            lambda rng: rng.uniform(0.1, 0.22),
            variety.teacher,
            partial(variety.teach_and_repeat_conditions, hard=hard),
            _no_things if site and site.simulator == "habitat" else variety.things,
            variety.keyframe_samples,
            partial(window, offsets_m=student.window_m),
        )
    return Regime(  # FAINT's.
        0.1,
        (0.0, 0.0),
        lambda _: 0.38,
        lambda _: 0.2,
        lambda _: Teacher((3.0, 15.0)),
        _one_camera,
        _no_things,
        partial(_subgoal_samples, gap_m=student.subgoals.node_gap_s * MODEL_SPEED_M_S),
        lambda arcs_m, at_m: next_node(arcs_m, at_m)[None],
    )


def _no_things(*_: object) -> tuple[list[Thing], list[Thing]]:
    return [], []


def _one_camera(rng: Generator, height_m: float) -> tuple[Conditions, Conditions]:
    camera, lighting = Camera(110, height_m, 0, *variety.PICTURE_PX), Lighting.random(rng)
    return Conditions(camera, lighting, Sensor()), Conditions(camera, lighting.later(rng), Sensor())


def _subgoal_samples(rng: Generator, track: Track, gap_m: float) -> Array:
    """At random gaps: 0.5 to 3 m, for the paper's 1.5 m between nodes."""
    gaps = rng.uniform(1 / 3, 2, 1 + int(3 * track.end * SAMPLE_M / gap_m)) * gap_m / SAMPLE_M
    return np.unique(np.append(0, gaps.cumsum()).astype(int).clip(max=track.end))

"""The suites. Each is one or more scenarios: ways in which a trial differs from the usual."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from retrace.errors import RetraceError
from retrace.sim.actuation import ActuationKind
from retrace.sim.scene import Camera
from retrace.sim.sensor import Sensor
from retrace.sim.teacher import SMOOTH_DRIVER, Teacher

PHONE = Camera(70, 1.3, width_px=256, height_px=144)


@dataclass(frozen=True)
class Scenario:
    world: str | None = None  # A kind of generated world. By default they take turns.
    teacher: Teacher = field(default_factory=Teacher)
    clearance_m: float = 0.33  # That the teacher keeps: gaps from 0.7 m, under either protocol.
    things: Literal["", "gaps", "clutter", "crate", "person", "moved"] = ""

    camera: Camera | None = None  # By default the rules'.
    any_lens: bool = False
    by_phone: bool = False
    light: Literal["", "dim", "taught dim", "moved"] = ""
    sensor: Sensor = field(default_factory=Sensor)  # At the repeat.

    robot: str = "turtlebot4"
    actuation: ActuationKind = "none"  # At the repeat, on top of the rules' noise.
    late: bool = False  # Each command takes effect a tick after its picture.
    drop_share: float = 0.0
    start: Literal["start", "anywhere", "end"] = "start"
    carried: bool = False


SCENARIOS = {
    "standard": Scenario(),
    "open": Scenario(clearance_m=0.6),
    "tight": Scenario(teacher=Teacher(legs=2, sharp=True), things="gaps"),
    "clutter": Scenario(world="cluttered", things="clutter"),
    "dim": Scenario(light="dim"),
    "taught-dim": Scenario(light="taught dim"),
    "lamps": Scenario(light="moved"),
    "noise": Scenario(sensor=Sensor(noise_levels=15)),
    "blur": Scenario(sensor=Sensor(blur_px=1.5, streak_px=5)),
    "phone": Scenario(camera=Camera(), by_phone=True),
    "lens": Scenario(any_lens=True),
    "delay": Scenario(late=True),
    "drops": Scenario(drop_share=0.1),
    "square": Scenario(camera=Camera(42, width_px=200, height_px=200)),
    "plain": Scenario(world="bare"),
    "aisles": Scenario(world="aisles"),
    "anywhere": Scenario(start="anywhere"),
    "carried": Scenario(teacher=Teacher((8, 25)), carried=True),
    "loop": Scenario(teacher=Teacher((4, 14), legs=2, homecomings=1)),
    "eight": Scenario(teacher=Teacher((3, 8), legs=2, homecomings=2)),
    "there-and-back": Scenario(teacher=Teacher((3, 12), homecomings=1)),
    "crate": Scenario(things="crate"),
    "person": Scenario(things="person"),
    "furniture": Scenario(things="moved"),
    "reverse": Scenario(start="end"),
    "long": Scenario(teacher=Teacher((4, 25), total_m=100)),
    "wheels-mixtures": Scenario(actuation="mixtures"),
    "wheels-bias": Scenario(actuation="bias"),
    "wheels-stochastic": Scenario(actuation="stochastic"),
    "wheels-drift": Scenario(actuation="drift"),
    "drone": Scenario(
        teacher=Teacher(style=replace(SMOOTH_DRIVER, speed_m_s=0.4)),
        camera=replace(PHONE, hfov_deg=110, height_m=1.5),
        robot="drone",
    ),
}
MIXTURES = {
    "light": ("dim", "taught-dim", "lamps", "noise", "blur"),
    "cameras": ("lens", "lens", "delay", "drops"),
    "alike": ("plain", "aisles"),
    "loops": ("loop", "eight", "there-and-back"),
    "changes": ("crate", "person", "furniture"),
    "wheels": ("wheels-mixtures", "wheels-bias", "wheels-stochastic", "wheels-drift"),
}


def scenario_name(suite: str, seed: int, index: int) -> str:
    """By lot, as taking turns would pair each scenario with one scene or kind of world."""
    if suite not in SCENARIOS and suite not in MIXTURES:
        raise RetraceError(
            f"unknown suite {suite!r}; choose from {', '.join([*SCENARIOS, *MIXTURES])}"
        )
    return str(np.random.default_rng([seed, index, 4]).choice(MIXTURES.get(suite, (suite,))))

"""What each study compares, and what the paper found (Suomela et al., arXiv 2509.11791)."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple


class Published(NamedTuple):
    """Success in Habitat under the paper's protocol, and on its robot by camera alone."""

    simulation: float | None = None
    robot: float | None = None


@dataclass(frozen=True)
class Arm:
    name: str
    changes: Mapping[str, Any] = field(default_factory=dict)  # To FAINT's recipe.
    published: Mapping[str, Published] = field(default_factory=dict)  # By suite.
    data: Literal["full", "tenth", "drives", "mixed"] = "full"
    note: str = ""


@dataclass(frozen=True)
class Study:
    question: str
    arms: tuple[Arm, ...]
    rankings: tuple[tuple[str, str], ...]  # The paper's, each as (better, worse).
    suites: tuple[str, ...] = ("standard",)


def _overall(simulation: float | None = None, robot: float | None = None) -> dict[str, Published]:
    return {"standard": Published(simulation, robot)}


def _by_kind(*robot: float) -> dict[str, Published]:
    return {suite: Published(robot=success) for suite, success in zip(_KINDS, robot, strict=True)}


def _in_order(*names: str) -> tuple[tuple[str, str], ...]:
    return tuple(pairwise(names))


_KINDS = ("open", "tight", "clutter", "light")
_LIGHTS = ("standard", "dim", "taught-dim")
_VINT = {"architecture": "vint"}
_RETRAINED = "retrained here; the paper ran its authors' checkpoint"

STUDIES = {
    "fusion": Study(
        "How should the goal picture be joined to the live one?",
        (
            Arm("CrossBlock", {}, _overall(0.90)),
            Arm(
                "EarlyConv",
                _VINT,
                _overall(0.87),
                note="ViNT, as in the paper, which picks its own subgoals",
            ),
            Arm("LateConv", {"fusion": "late-conv"}, _overall(0.85)),
            Arm("CatBlock", {"fusion": "cat"}, _overall(0.84)),
            Arm("NoBlock", {"fusion": "none"}, _overall(0.75)),
        ),
        (
            *_in_order("CrossBlock", "EarlyConv", "LateConv", "CatBlock", "NoBlock"),
            ("CrossBlock", "NoBlock"),
        ),
    ),
    "encoders": Study(
        "Which encoder?",
        (
            Arm("Theia CDDSV", {"encoder": "theia-cddsv"}, _overall(0.91, 0.80)),
            Arm("Theia CDIV", {"encoder": "theia-cdiv"}, _overall(0.91, 0.60)),
            Arm("EfficientNet-B0, trained", _VINT, _overall(0.87, 0.40), note="ViNT"),
            Arm("EfficientNet-B0, frozen", {"encoder": "efficientnet-b0"}, _overall(0.79, 0.13)),
            Arm("ViT-tiny", {"encoder": "vit-tiny"}),
            Arm("DINOv2-small", {"encoder": "dinov2-small"}),
        ),
        (
            *_in_order(
                "Theia CDDSV", "Theia CDIV", "EfficientNet-B0, trained", "EfficientNet-B0, frozen"
            ),
            ("Theia CDDSV", "EfficientNet-B0, frozen"),
        ),
    ),
    "dagger": Study(
        "What does DAgger add to behaviour cloning?",
        (
            Arm("DAgger", {}, _overall(0.91, 0.80)),
            Arm("Cloning", {"beta": 1, "shove": 0}, _overall(0.87, 0.23)),
            Arm("Cloning with pushes", {"beta": 1}),
        ),
        (("DAgger", "Cloning"), ("DAgger", "Cloning with pushes")),
    ),
    "data": Study(
        "Simulation or recorded drives, and how much?",
        (
            Arm("Sim", {}, _overall(robot=0.75)),
            Arm("Drives", {}, _overall(robot=0.44), "drives"),
            Arm("Sim 10%", {}, _overall(robot=0.22), "tenth"),
            Arm("Mixed", data="mixed", note="half of its steps are on drives"),
        ),
        _in_order("Sim", "Drives", "Sim 10%"),
    ),
    "baselines": Study(
        "Which method, on which kind of route?",
        (
            Arm("FAINT", {}, _by_kind(0.92, 0.92, 0.75, 1.00)),
            Arm("ViNT", _VINT, _by_kind(0.92, 0.25, 0.42, 0.00), note=_RETRAINED),
            Arm(
                "PlaceNav", {"architecture": "gnm"}, _by_kind(0.67, 0.25, 0.33, 0), note=_RETRAINED
            ),
            Arm("NoMaD", {"architecture": "nomad"}, _by_kind(0.08, 0.08, 0.25, 0), note=_RETRAINED),
        ),
        _in_order("FAINT", "ViNT", "PlaceNav", "NoMaD"),
        _KINDS,
    ),
    "light": Study(
        "Does it hold with a ninth of the light, at the repeat or at teaching?",
        (
            Arm("FAINT", {}, dict.fromkeys(_LIGHTS, Published(robot=1.0))),
            Arm("ViNT", _VINT, dict.fromkeys(_LIGHTS[1:], Published(robot=0.0)), note=_RETRAINED),
        ),
        _in_order("FAINT", "ViNT"),
        _LIGHTS,
    ),
    "embodiment": Study(
        "Do the same weights fly a drone, 1.5 m up at 0.4 m/s?",
        (Arm("FAINT", {}, _overall(0.90, 0.90) | {"drone": Published(robot=0.5)}),),
        (),
        ("standard", "drone"),
    ),
}

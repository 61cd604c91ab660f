"""Adaptation settings, and the named recipes. Each field is a flag, and a key of a config file."""

import itertools
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from pydantic import Field, field_validator

from retrace.files import Record
from retrace.resuming import Resumable, configured
from retrace.sim.actuation import ActuationKind
from retrace.sim.seeds import MAX_SEED
from retrace.sim.sites import Sources

Size = Literal["reduced", "published"]
Method = Literal[
    "unadapted",
    "consistency",
    "ground_truth",
    "domain_randomisation",
    "constant",
    "constant_ground_truth",
    "scan_matching",
    "calibrated_matching",
]
METHODS: tuple[Method, ...] = get_args(Method)
NEED_TRUTH = ("ground_truth", "domain_randomisation", "constant_ground_truth")


class Sizes(NamedTuple):
    estimator_side: int  # Cells a side of the pose estimator's maps.
    estimator: tuple[int, ...]  # Three convolutions, the hidden layer, and each head.
    picture_px: int
    trunk_stages: int  # Of ResNet-18's four.
    trains_trunk: bool  # Or else it keeps its ImageNet weights.
    shrink: int  # Divides the widths of the mapper and the policies, and the global policy's maps.
    pace: float  # Multiplies their published learning rates.
    obstacle_weight: float  # Without it, a mapper that is unsure where a wall is maps none.


SIZES: dict[Size, Sizes] = {
    "reduced": Sizes(
        32, (8, 16, 16, 64, 32), 64, 3, trains_trunk=False, shrink=2, pace=16, obstacle_weight=6
    ),
    "published": Sizes(
        64, (64, 32, 16, 1024, 128), 128, 4, trains_trunk=True, shrink=1, pace=1, obstacle_weight=1
    ),
}


def _count(default: int, description: str, least: int = 1, most: int = 10**6) -> Any:
    return Field(default=default, ge=least, le=most, description=description)


class Fitting(Record):
    """How a correction is fitted to round trips."""

    iterations: int = _count(500, "of fitting a correction")
    warm_up: int = _count(150, "iterations in which the estimator learns to tell actions apart", 0)
    batch: int = _count(4, "trips in each iteration", most=256)
    learning_rate: float = Field(default=2e-3, gt=0, le=1, description="of the pose estimator")
    clip: float = Field(default=1.0, ge=0, description="the gradient's greatest norm; 0 is none")
    loss: Literal["mse", "bce"] = Field(default="mse", description="mse or bce")
    target: Literal["outbound", "both"] = Field(
        default="both", description="outbound holds that map fixed; both lets it move too"
    )
    masked: bool = Field(default=True, description="count only cells seen on both legs")
    windows: Literal["auto", "none", "turn", "anywhere"] = Field(
        default="auto", description="fit to parts of trips: none, at the turn, anywhere, or auto"
    )
    guard: bool = Field(default=True, description="drop a correction unless the maps agree better")
    fusion_side: int = Field(default=32, description="cells a side of a map in the loss: 32 or 64")
    frame_stride: int = _count(3, "fuse one frame in this many", most=8)

    @field_validator("fusion_side")
    @classmethod
    def _divides_a_map(cls, side: int) -> int:
        if side not in (32, 64):
            raise ValueError("give 32 or 64")
        return side


class Pretraining(Sources):
    """The agent, and all that is learned before the robot's own noise is met."""

    seed: int = _count(0, "of worlds, noise, weights and batches", 0, MAX_SEED)
    world: str = Field(default="flat", description="the kind of generated world")
    training_worlds: int = _count(10, "to pre-train in, and to adapt in unless at test time")
    training_scene: tuple[str, ...] = Field(
        default=(), description="scenes to use in place of those"
    )
    hfov: float | None = Field(
        default=None, ge=20, le=150, description="degrees; 90, or a bag's own"
    )
    camera_height_m: float | None = Field(
        default=None, gt=0, le=3, description="1.25; a bag needs it"
    )
    camera_pitch_deg: float = Field(default=0, ge=-60, le=60, description="positive looks up")
    camera_rows: int = _count(128, "to its 128 columns; a bag has its own", 16, 512)
    steps: int = _count(100, "in a round trip, and in a run that is trained on", 50, 2000)
    networks: Size = Field(default="reduced", description="reduced or published")
    mapper: Literal["depth", "rgb"] = Field(default="depth", description="depth or rgb")
    goals: Literal["frontier", "ppo"] = Field(default="frontier", description="frontier or ppo")
    steering: Literal["bearing", "learned"] = Field(
        default="bearing", description="the local policy: bearing or learned"
    )
    replan_steps: int = _count(4, "between plans", most=25)
    pretraining_runs: int = _count(60, "without noise, for the RGB mapper and local policy")
    pretraining_iterations: int = _count(2500, "for each of those two")
    ppo_updates: int = _count(20, "of the global policy")
    ppo_episodes: int = _count(4, "in each update", most=1000)
    ppo_goals: int = _count(8, "in each episode", 2, 1000)
    randomised_runs: int = _count(60, "for domain randomisation")
    randomised_iterations: int = _count(1000, "for domain randomisation")

    @field_validator("training_scene", mode="before")
    @classmethod
    def _one_or_many_scenes(cls, value: Any) -> Any:
        return cls._one_or_many(value)

    def learned_parts(self) -> list[str]:
        learned = self.mapper == "rgb", self.steering == "learned", self.goals == "ppo"
        return list(itertools.compress(("mapper", "steering", "goals"), learned))


class AdaptRecipe(Fitting, Pretraining, Resumable):
    protocol: Literal["standard", "test-time", "ablation"] = Field(
        default="standard", description="standard, test-time or ablation"
    )
    methods: tuple[Method, ...] = Field(
        default=METHODS, min_length=1, description=f"with commas, of {', '.join(METHODS)}"
    )
    actuation: ActuationKind = Field(
        default="stochastic", description=", ".join(get_args(ActuationKind))
    )
    odometry: Literal["measured", "commanded"] = Field(
        default="measured", description="what odometry reports: the measured or commanded motion"
    )
    odometry_level: float = Field(default=5, ge=0, le=20, description="times its noise mixtures")
    trips: int = _count(30, "to adapt on; at test time, in each scene")
    purpose: Literal["evaluation", "validation"] = Field(
        default="evaluation", description="the worlds to score in; tune on validation"
    )
    evaluation_worlds: int = _count(6, "to score in, unless --scene is given")
    runs: int = _count(3, "one-way runs in each, replayed to every method")
    run_steps: int = _count(100, "in each of those", 10, 5000)
    explorations: int = _count(1, "in each scene, driven by each method", 0)
    exploration_steps: int = _count(300, "in each of those", 25, 5000)
    explorers: tuple[Method, ...] = Field(default=METHODS, description="the methods that explore")
    pretrained: str = Field(default="", description="a folder in which runs share pre-training")
    workers: int = _count(0, "simulator processes; 0 is one a core", 0, 1024)

    @field_validator("methods", "explorers", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        names = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        return list(dict.fromkeys(name.strip() for name in names.split(",") if name.strip()))

    def resolved(self) -> "AdaptRecipe":
        """Over a few steps, an RGB mapper's own errors look more alike than the walls do."""
        windows = "none" if self.mapper == "rgb" else "anywhere"
        return self.model_copy(update={"windows": windows}) if self.windows == "auto" else self

    def pretrained_folder(self, out: Path) -> Path:
        return Path(self.pretrained) if self.pretrained else out / "pretrained"


class BagSource(Record):
    bag: str = Field(default="", description="a ROS bag of a real robot's round trips")
    topic: str = Field(
        default="", description="its depth pictures, or with --mapper rgb its colour ones"
    )
    odometry_topic: str = Field(default="", description="its nav_msgs/Odometry")


_AT_TEST_TIME: dict[str, Any] = {"protocol": "test-time", "trips": 20}
_ABLATION: dict[str, Any] = {
    "protocol": "ablation",
    "methods": ("unadapted", "consistency", "ground_truth"),
    "clip": 0,
    "guard": False,
}
_PUBLISHED: dict[str, Any] = {
    **{"networks": "published", "mapper": "rgb", "goals": "ppo", "steering": "learned"},
    **{"training_worlds": 72, "evaluation_worlds": 14, "trips": 160, "runs": 10},
    **{"iterations": 4000, "learning_rate": 5e-5, "fusion_side": 64, "frame_stride": 1},
    **{"target": "outbound", "guard": False},
    **{"explorations": 10, "exploration_steps": 1000, "replan_steps": 1},
    **{"pretraining_runs": 1000, "pretraining_iterations": 100_000},
    **{"ppo_updates": 140, "ppo_episodes": 72, "ppo_goals": 40},
    **{"randomised_runs": 1500, "randomised_iterations": 40_000},
}
RECIPES = {
    "quick": AdaptRecipe(
        **_AT_TEST_TIME,
        methods=tuple(method for method in METHODS if method != "domain_randomisation"),
        evaluation_worlds=1,
        runs=20,
        explorations=6,
    ),
    "standard": AdaptRecipe(),
    "test-time": AdaptRecipe(**_AT_TEST_TIME, runs=10, explorations=2),
    "ablation": AdaptRecipe(**_ABLATION),
    "paper-standard": AdaptRecipe(**_PUBLISHED),
    "paper-test-time": AdaptRecipe(**dict(_PUBLISHED | _AT_TEST_TIME, iterations=2000, runs=80)),
    "paper-ablation": AdaptRecipe(**_PUBLISHED | _ABLATION),
}


def load_recipe(name: str, config: Path | None = None, **changes: Any) -> AdaptRecipe:
    return configured(RECIPES, name, config, changes)

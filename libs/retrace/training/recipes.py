"""Training settings, and the named recipes."""

import math
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from retrace.errors import RetraceError
from retrace.files import Share
from retrace.models.design import Design
from retrace.resuming import Resumable, configured
from retrace.sim.seeds import MAX_SEED
from retrace.sim.sites import Sources


class Recipe(Sources, Design, Resumable):
    """Each field is also a flag of `retrace train`, and a key of its config file."""

    seed: int = Field(default=0, ge=0, le=MAX_SEED, description="of worlds, weights and batches")
    rounds: int = Field(default=4, ge=1, le=100, description="of collecting, then training")
    beta: Share = Field(default=0.8, description="the student acts with chance 1 - beta^round")
    worlds: int = Field(
        default=140, ge=0, le=50_000, description="new worlds, or visits to scenes, in each round"
    )
    hard_round: int = Field(
        default=0,
        ge=0,
        le=10,
        description="the last round learns from this many times the worlds, and from them alone; "
        "they dwell on phones and high cameras. Only for the matcher, after other rounds",
    )
    episodes: int = Field(
        default=8, ge=1, le=64, description="routes in each world, driven as one batch"
    )
    shove: Share = Field(default=0.7, description="chance of a push off the path at each step")
    epochs: float = Field(
        default=2.0, gt=0, le=1000, description="passes over all the data in each round"
    )
    batch: int = Field(default=64, ge=2, le=8192, description="live pictures in each step")
    learning_rate: float = Field(default=3e-3, gt=0, le=1, description="at its peak")
    optimiser: Literal["muon", "adamw"] = Field(
        default="muon", description="muon, or the paper's adamw with cosine decay"
    )
    warm_up: Share = Field(default=0, description="the share of a round's steps; at least 50")
    augment: bool = Field(
        default=False, description="jitter and encode pictures afresh; not for the matcher"
    )
    drives: tuple[str, ...] = Field(
        default=(), description="a bag with odometry, or a folder of recorded drives"
    )
    drives_share: Share = Field(default=0.5, description="of steps, where there are worlds too")
    drives_hfov_deg: float = Field(
        default=0, ge=0, le=360, description="of drives that do not state their lens"
    )
    init: str = Field(default="", description="a model to fine-tune, such as default")
    validation_routes: int = Field(
        default=20, ge=0, le=10_000, description="driven after each round"
    )

    MACHINE_SETTINGS: ClassVar[set[str]] = {"device", "workers", "pool_mb", "cache_gb"}
    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="auto, cpu or cuda")
    workers: int = Field(
        default=0, ge=0, le=1024, description="simulator processes; 0 is one a core"
    )
    pool_mb: int = Field(default=1200, ge=1, description="memory for the tokens being trained on")
    cache_gb: float = Field(
        default=20, ge=0, description="disk for tokens; past it they are encoded again"
    )

    @field_validator("drives", mode="before")
    @classmethod
    def _one_or_many_drives(cls, value: Any) -> Any:
        return cls._one_or_many(value)

    @model_validator(mode="after")
    def _fits_its_architecture(self) -> "Recipe":
        if self.architecture == "matcher" and self.design != Design():
            raise ValueError("the matcher has one design; choose another --architecture to vary it")
        return self

    @property
    def design(self) -> Design:
        return Design(**self.model_dump(include=set(Design.model_fields)))

    def is_hard(self, round_index: int) -> bool:
        applies = self.hard_round > 0 and self.architecture == "matcher"
        return applies and 0 < round_index == self.rounds - 1

    def worlds_in(self, round_index: int) -> int:
        return self.worlds * (self.hard_round if self.is_hard(round_index) else 1)

    def steps_in(self, round_index: int, samples: int) -> int:
        # No later round comes back to the hard one's data, so it is given more passes.
        epochs = self.epochs * (2 if self.is_hard(round_index) else 1)
        return math.ceil(epochs * samples / self.batch)

    def student_share(self, round_index: int) -> float:
        """As the authors' code has it. Their text prints beta^round, which ends on the oracle."""
        return 1 - self.beta**round_index


_FAINT: dict[str, Any] = {
    "architecture": "faint",
    "optimiser": "adamw",
    "augment": True,
    "shove": 0,
    "validation_routes": 0,
    "pool_mb": 8000,
    "cache_gb": 0,
}
_FAINT_SIM: dict[str, Any] = _FAINT | {
    "simulator": "habitat",
    "rounds": 10,
    "batch": 512,
    "learning_rate": 2e-4,
}
RECIPES = {
    "smoke": Recipe(rounds=2, worlds=2, episodes=4, epochs=8, validation_routes=2),
    "quick": Recipe(rounds=3, worlds=60, epochs=1.8, validation_routes=20),
    "default": Recipe(rounds=5, hard_round=3),
    "paper": Recipe(**_FAINT_SIM, worlds=1250, epochs=1),
    "paper-10pct": Recipe(**_FAINT_SIM, worlds=125, epochs=3),
    "paper-real": Recipe(
        **_FAINT, rounds=1, worlds=0, epochs=30, batch=256, learning_rate=5e-4, warm_up=4 / 30
    ),
    "mixed": Recipe(
        init="default",
        rounds=2,
        worlds=30,
        beta=0.5,
        epochs=1,
        learning_rate=3e-4,
        drives_share=0.3,
    ),
}


def load_recipe(
    name: str, config: Path | None = None, first: dict[str, Any] | None = None, /, **changes: Any
) -> Recipe:
    """A named recipe, changed by `first`, then by a TOML file, and then by `changes`."""
    recipes = RECIPES | ({name: RECIPES[name].model_copy(update=first)} if first else {})
    recipe = configured(recipes, name, config, changes)
    if not recipe.drives and (name == "mixed" or not recipe.worlds):
        raise RetraceError(f"{name} trains on recorded drives; give --drives, a bag or a dataset")
    return recipe

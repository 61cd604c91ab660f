"""Training settings, and the named recipes."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from retrace.errors import RetraceError
from retrace.files import Record, Share, read_toml
from retrace.sim.seeds import MAX_SEED


class Recipe(Record):
    """Each field is also a flag of `retrace train`, and a key of its config file."""

    seed: int = Field(default=0, ge=0, le=MAX_SEED, description="of worlds, weights and batches")
    rounds: int = Field(default=4, ge=1, le=100, description="of collecting, then training")
    beta: Share = Field(default=0.8, description="the student acts with chance 1 - beta^round")
    worlds: int = Field(default=140, ge=1, le=50_000, description="new worlds in each round")
    episodes: int = Field(
        default=8, ge=1, le=64, description="routes in each world, driven as one batch"
    )
    shove: Share = Field(default=0.7, description="chance of a push off the path at each step")
    epochs: float = Field(
        default=2.0, gt=0, le=1000, description="passes over all the data in each round"
    )
    batch: int = Field(default=64, ge=2, le=8192, description="live pictures in each step")
    learning_rate: float = Field(default=3e-3, gt=0, le=1, description="at its peak")
    validation_routes: int = Field(
        default=20, ge=0, le=10_000, description="driven after each round"
    )

    # These fit a run to a machine, and may change when it is resumed.
    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="auto, cpu or cuda")
    workers: int = Field(
        default=0, ge=0, le=1024, description="simulator processes; 0 is one a core"
    )
    pool_mb: int = Field(default=1200, ge=1, description="memory for the tokens being trained on")
    cache_gb: float = Field(
        default=20, ge=0, description="disk for tokens; past it they are encoded again"
    )

    def student_share(self, round_index: int) -> float:
        """As the authors' code has it. Their text prints beta^round, which ends on the oracle."""
        return 1 - self.beta**round_index

    def first_difference(self, other: "Recipe") -> str | None:
        """The name of a setting that makes the other a different run, and no resumed one."""
        ours = self.model_dump(exclude=MACHINE_SETTINGS)
        return next((name for name, value in ours.items() if getattr(other, name) != value), None)


MACHINE_SETTINGS = {"device", "workers", "pool_mb", "cache_gb"}
RECIPES = {
    "smoke": Recipe(rounds=2, worlds=2, episodes=4, epochs=8, validation_routes=2),
    "quick": Recipe(rounds=3, worlds=60, epochs=1.8, validation_routes=20),
    "default": Recipe(),
}


def load_recipe(name: str, config: Path | None = None, **changes: Any) -> Recipe:
    """A named recipe, changed first by a TOML file and then by `changes`."""
    if name not in RECIPES:
        raise RetraceError(f"unknown recipe {name!r}; choose from {', '.join(RECIPES)}")
    values = RECIPES[name].model_dump()
    if config is not None:
        values |= read_toml(config, "config", "rounds = 3")
    values |= changes
    if unknown := values.keys() - Recipe.model_fields.keys():
        raise RetraceError(
            f"unknown setting {min(unknown)!r}; choose from {', '.join(Recipe.model_fields)}"
        )
    return Recipe(**values)

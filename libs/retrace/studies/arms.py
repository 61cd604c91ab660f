"""From a study's arm to its model: the recipe at each size, and training that arms share."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from retrace.files import digest
from retrace.models import encoders, places
from retrace.navigation.model import Model
from retrace.studies.catalogue import Arm
from retrace.training.collect import Task
from retrace.training.dagger import train
from retrace.training.datasets.record import record_drives
from retrace.training.host import LocalHost
from retrace.training.recipes import RECIPES, Recipe
from retrace.training.run import RunFolder

_SMALL: dict[str, Any] = {
    "simulator": "builtin",
    "optimiser": "muon",
    "augment": False,
    "pool_mb": 2000,
    "cache_gb": 20,
    "beta": 0.3,
    "shove": 0.15,
    "learning_rate": 2e-3,
    "node_gap_s": 2,
}
# Changes to the recipe `paper`.
SIZES: dict[str, dict[str, Any]] = {
    "smoke": _SMALL
    | {"rounds": 2, "worlds": 1, "episodes": 1, "epochs": 0.3, "batch": 8}
    | {"width_px": 64, "height_px": 32, "encoder_blocks": 1, "layers": 1, "places_width_px": 64},
    "reduced": _SMALL
    | {"rounds": 2, "worlds": 20, "episodes": 6, "epochs": 2, "batch": 64}
    | {"width_px": 112, "height_px": 64, "encoder_blocks": 6, "layers": 2, "places_width_px": 128},
    "paper": {},
}
# The same shape and size; and one of the three models that CDIV was distilled from.
NEAREST_ENCODERS = {"theia-cddsv": "vit-tiny", "theia-cdiv": "dinov2-small"}


def recipe_for(arm: Arm, base: Recipe, out: Path, progress: bool) -> tuple[Recipe, list[str]]:
    """The arm's recipe, and each way in which it is not the paper's."""
    values, notes = base.model_dump() | dict(arm.changes), [arm.note] * bool(arm.note)
    if (wanted := values["encoder"]) in NEAREST_ENCODERS and not encoders.available(wanted):
        values["encoder"] = NEAREST_ENCODERS[wanted]
        notes += [f"{values['encoder']} in place of {wanted}"] * (values["architecture"] == "faint")
    if values["places"] == "eigenplaces" and not places.available("eigenplaces"):
        values["places"] = "resnet18"
        by_places = values["architecture"] in ("faint", "gnm")
        notes += ["ImageNet resnet18 in place of eigenplaces"] * by_places

    if values["architecture"] != "faint":  # Their authors' pictures are a few times smaller too.
        values |= {side: max(32, values[side] // 2) for side in ("width_px", "height_px")}
        notes.append("pictures of half the width and height")
    elif values["encoder"] == "dinov2-small" and base.encoder_blocks:  # To keep the token count.
        values |= {side: max(32, values[side] * 14 // 16) for side in ("width_px", "height_px")}
        notes.append("pictures of {width_px}x{height_px}, for as many tokens".format(**values))

    tenth = max(1, round(base.worlds / 10))
    if arm.data in ("full", "tenth"):
        values["drives"] = ()
    elif not base.drives:  # As many as a tenth of the simulation has, as in the paper.
        worlds, each = tenth * base.rounds, base.episodes
        drives = out.resolve() / "drives" / f"{worlds}x{each}-seed-{base.seed}"
        record_drives(
            drives,
            worlds=worlds,
            drives_per_world=each,
            seed=base.seed,
            workers=base.workers,
            progress=progress,
        )
        values["drives"] = (str(drives),)
        notes.append("recorded simulated drives, not real ones, with goals at most 0.75 m ahead")
    if values["shove"] and values["beta"] == 1:
        notes.append("the same random pushes as DAgger, which the paper does not use")
    if arm.data == "tenth":
        values |= {"worlds": tenth, "epochs": 3 * base.epochs}
    if arm.data == "drives":
        real = RECIPES["paper-real"]
        values |= {"rounds": 1, "worlds": 0, "epochs": 3 * base.rounds * base.epochs}
        if base.optimiser == real.optimiser:
            values |= real.model_dump(include={"batch", "learning_rate", "warm_up"})
    return Recipe(**values), notes


def trained(recipe: Recipe, out: Path, progress: bool) -> Path:
    """The model of this recipe, which every study in the folder shares."""
    unused = recipe.MACHINE_SETTINGS | (set() if recipe.hard_round else {"hard_round"})
    name = f"{recipe.architecture}-{digest(recipe.model_dump_json(exclude=unused))}"
    folder = RunFolder(out / "runs" / name)
    if not folder.final_model.exists():
        with closing(_SharingHost(out / "oracle", recipe, progress)) as host:
            train(recipe, folder.path, host)
        shutil.rmtree(folder.tokens, ignore_errors=True)
    return folder.final_model


class _SharingHost(LocalHost):
    """What the oracle drives alone is the same for every student, and so is collected once."""

    def __init__(self, folder: Path, recipe: Recipe, progress: bool) -> None:
        super().__init__(recipe.workers, progress=progress)
        self._folder, self._node_gap_s = folder, recipe.node_gap_s

    def collect(self, tasks: Sequence[Task]) -> Iterator[Path]:
        twins = [task if task.student_share else self._shared(task) for task in tasks]
        missing = [not twin.shard.exists() for twin in twins]
        made = super().collect(
            [twin for twin, is_new in zip(twins, missing, strict=True) if is_new]
        )
        for task, twin, is_new in zip(tasks, twins, missing, strict=True):
            if is_new:
                next(made)
            if twin is not task:
                model = Model.shared(task.student)
                _link(task.cache.path(task.shard, model), twin.cache.path(twin.shard, model))
                _link(task.shard, twin.shard)
            yield task.shard

    def _shared(self, task: Task) -> Task:
        name = digest((task.world, task.episodes, task.shove, task.site, self._node_gap_s))
        cache = replace(task.cache, folder=self._folder)
        return replace(task, shard=self._folder / f"{name}.shard", cache=cache)


def _link(path: Path, target: Path) -> None:
    if target.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.symlink_to(os.path.relpath(target, path.parent))

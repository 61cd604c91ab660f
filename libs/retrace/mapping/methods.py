"""Fitting one method, and keeping what came of it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from retrace.files import write_text
from retrace.mapping import supervised
from retrace.mapping.adaptation import adapt
from retrace.mapping.corrector import PoseCorrector
from retrace.mapping.egocentric import camera_of
from retrace.mapping.fitting import Session
from retrace.mapping.networks import part_file, read_part
from retrace.mapping.progress import Outcome, Report
from retrace.mapping.recipes import AdaptRecipe, Method
from retrace.mapping.runs import Run, Truth

# The methods that need no truth, best first. RGB maps are too vague to match scans on.
RANKING: dict[str, tuple[Method, ...]] = {
    "depth": ("calibrated_matching", "constant", "consistency", "scan_matching"),
    "rgb": ("constant", "consistency", "calibrated_matching", "scan_matching"),
}


@dataclass(frozen=True)
class Lesson:
    name: str
    method: Method
    recipe: AdaptRecipe
    folder: Path
    pretrained: Path

    @property
    def output(self) -> Path:
        if self.method == "domain_randomisation":  # It never meets the robot's own noise.
            return part_file(self.pretrained, self.method)
        return self.folder / f"{self.name}.safetensors"

    def learn(
        self, trips: Sequence[Run], truths: Callable[[], list[Truth]], report: Report
    ) -> None:
        """`truths` is called only for the methods that are meant to have them."""
        if self.output.exists():
            return
        session = Session(
            self.name, self.recipe.seed, self.output.with_suffix(".checkpoint"), report
        )
        if self.method == "ground_truth":
            corrector = supervised.fit_estimator(trips, truths(), self.recipe, session)
        elif self.method == "constant_ground_truth":
            corrector = supervised.fit_constants(trips, truths())
        else:
            count = min(len(trips), self.recipe.trips)  # If fewer, still from every world.
            some = [trips[index * len(trips) // count] for index in range(count)]
            corrector, outcome = adapt(self.method, some, self.recipe, session)
            if outcome:
                write_text(self.output.with_suffix(".json"), outcome.model_dump_json())
        corrector.save(self.output)

    def corrector(self) -> PoseCorrector:
        """With all that a robot needs to use it."""
        recipe = self.recipe
        mapper = read_part(self.pretrained, "mapper") if recipe.mapper == "rgb" else {}
        bare = PoseCorrector.load(self.output)
        return replace(bare, networks=recipe.networks, camera=camera_of(recipe), mapper=mapper)

    def outcome(self) -> Outcome | None:
        path = self.output.with_suffix(".json")
        return Outcome.read(path) if path.exists() else None


def best_lesson(lessons: Iterable[Lesson]) -> Lesson | None:
    """The first by rank whose correction was kept, or failing that the first by rank."""
    ranked = [
        (not (outcome := each.outcome()) or not outcome.kept, order.index(each.method), each)
        for each in lessons
        if each.method in (order := RANKING[each.recipe.mapper]) and each.name == each.method
    ]
    return min(ranked, key=lambda entry: entry[:2])[2] if ranked else None


def outcome_figures(lessons: Sequence[Lesson]) -> dict[str, Any]:
    """The means over one method's lessons, of which test time has one for each scene."""
    if not (outcomes := [outcome for lesson in lessons if (outcome := lesson.outcome())]):
        return {}
    figures = {
        name: np.mean([getattr(outcome, name) for outcome in outcomes], axis=0).tolist()
        for name in ("disagreement", "overlap_m2", "path_ratio", "kept")
    }
    trace = outcomes[0].trace
    return figures | ({"gradients": trace.pooled_gradients()} if trace.gradients else {})

"""An experiment in the simulator: pre-train, record, fit each method, score, report."""

import functools
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from retrace.errors import RetraceError
from retrace.files import write_text
from retrace.mapping.driving import Recording, Venue, shares, training_venues, venues
from retrace.mapping.folder import CORRECTOR_FILE, REPORT_FILE, RESULTS_FILE, Crew, Results, claimed
from retrace.mapping.methods import Lesson, best_lesson, outcome_figures
from retrace.mapping.pretraining import pretrain
from retrace.mapping.progress import Report
from retrace.mapping.recipes import AdaptRecipe, Method
from retrace.mapping.report import against_truth, write_report
from retrace.mapping.rover import Noise
from retrace.mapping.runs import Truth
from retrace.mapping.scores import Scoring, summarise
from retrace.sim.actuation import Actuation, Odometer


def run_protocol(recipe: AdaptRecipe, out: Path, report: Report = lambda _: None) -> Results:
    """Run it, or resume it, in the folder `out`."""
    training, evaluation = _split(recipe)
    crew, pretrained = Crew(recipe.workers, report), recipe.pretrained_folder(out)
    noise = Noise(
        Actuation.draw(recipe.actuation, np.random.default_rng([recipe.seed, 9])),
        Odometer(recipe.odometry_level, blind=recipe.odometry == "commanded"),
    )
    with claimed(out, recipe.lasting()):
        pretrain(recipe, pretrained, crew)
        at_test_time = recipe.protocol == "test-time"
        counts = (
            [(v, recipe.trips) for v in evaluation]
            if at_test_time
            else shares(recipe.trips, training)
        )
        trips = [Recording(v, "trips", n, recipe.steps, noise, pretrained, out) for v, n in counts]
        runs = [
            Recording(venue, "runs", recipe.runs, recipe.run_steps, noise, pretrained, out)
            for venue in evaluation
        ]
        crew.do("recording", Recording.record, trips + runs)
        lessons = _teach(recipe, [[t] for t in trips] if at_test_time else [trips], out, report)

        scorings = {
            name: [
                Scoring(
                    recording,
                    name,
                    taught[index * at_test_time].output,
                    recipe.explorations * (taught[0].method in recipe.explorers),
                    recipe.exploration_steps,
                )
                for index, recording in enumerate(runs)
            ]
            for name, taught in lessons.items()
        }
        if recipe.mapper == "rgb":
            scorings["true_poses"] = [Scoring(each, "true_poses", None, 0, 0) for each in runs]
        crew.do("scoring", Scoring.score, [job for jobs in scorings.values() for job in jobs])

        scores = {name: [job.scores() for job in jobs] for name, jobs in scorings.items()}
        methods = {name: summarise(each) for name, each in scores.items()}
        for name, taught in lessons.items():
            methods[name] |= outcome_figures(taught)
        details: dict[str, Any] = {
            "actuation": asdict(noise.actuation),
            "adapted_in": [each.venue.name for each in trips],
            "scored_in": [venue.name for venue in evaluation],
        }
        first = {name: taught[0] for name, taught in lessons.items()}
        if best := best_lesson(first.values()):
            best.corrector().save(out / CORRECTOR_FILE)
        results = Results(methods=methods, default=best.name if best else None, details=details)
        parts = against_truth(runs, scores)
        write_report(out / REPORT_FILE, recipe, results, first, trips[0].runs(), **parts)
        write_text(out / RESULTS_FILE, results.model_dump_json(indent=2))
    return results


def _teach(
    recipe: AdaptRecipe, groups: list[list[Recording]], out: Path, report: Report
) -> dict[str, list[Lesson]]:
    """Each method, fitted to each group of trips."""
    lessons: dict[str, list[Lesson]] = {}
    for index, group in enumerate(groups):
        trips = [run for each in group for run in each.runs()]
        folder = out / "correctors" / f"{index:03d}"
        for name, method, settings in _variants(recipe):
            lesson = Lesson(name, method, settings, folder, recipe.pretrained_folder(out))
            lesson.learn(trips, functools.partial(_truths, group), report)
            lessons.setdefault(name, []).append(lesson)
    return lessons


def _truths(recordings: Sequence[Recording]) -> list[Truth]:
    return [truth for recording in recordings for truth in recording.truths()]


def _split(recipe: AdaptRecipe) -> tuple[list[Venue], list[Venue]]:
    training = training_venues(recipe)
    evaluation = venues(recipe, recipe, recipe.purpose, recipe.evaluation_worlds)
    ours, theirs = (
        {Path(each.scene.path).resolve() for each in group if not isinstance(each.scene, int)}
        for group in (training, evaluation)
    )
    if shared := ours & theirs:
        raise RetraceError(
            f"{min(shared)} is given both to train and to score in; keep them apart, or use the "
            "recipe test-time with --scene alone"
        )
    return training, evaluation


def _variants(recipe: AdaptRecipe) -> list[tuple[str, Method, AdaptRecipe]]:
    """Each row's name, method and settings. An ablation changes one setting at a time."""
    rows = [(str(method), method, recipe) for method in recipe.methods]
    if recipe.protocol == "ablation":
        changes = {
            "loss": ("mse", "bce"),
            "target": ("both", "outbound"),
            "masked": (True, False),
            "windows": ("anywhere", "turn", "none"),
            "warm_up": (0,),
            "trips": (max(1, recipe.trips // 4),),
        }
        rows += [
            (f"{name}={value}".lower(), "consistency", recipe.model_copy(update={name: value}))
            for name, values in changes.items()
            for value in values
            if getattr(recipe.resolved(), name) != value
        ]
        # BCE takes the outbound map for labels, which it would otherwise be free to move.
        fixed = recipe.model_copy(update={"loss": "bce", "target": "outbound"})
        rows.append(("loss=bce,target=outbound", "consistency", fixed))
    return rows

"""The report of an adaptation: one HTML file that needs nothing else."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from retrace.files import write_text
from retrace.mapping import figures
from retrace.mapping.agent import GOAL_STEPS
from retrace.mapping.driving import Recording
from retrace.mapping.folder import Results
from retrace.mapping.maps import GlobalMap
from retrace.mapping.methods import Lesson
from retrace.mapping.recipes import NEED_TRUTH, AdaptRecipe
from retrace.mapping.runs import Run
from retrace.mapping.scores import Scores

ROWS = 3  # Of each grid.


def write_report(
    path: Path,
    recipe: AdaptRecipe,
    results: Results,
    lessons: Mapping[str, Lesson],
    trips: Sequence[Run],
    **parts: Any,
) -> None:
    """`parts` are those of `against_truth`, or a bag's `whole` maps."""
    outcomes = {name: lesson.outcome() for name, lesson in lessons.items()}
    losses = {
        name: np.array(o.trace.losses) for name, o in outcomes.items() if o and o.trace.losses
    }
    charts = parts.pop("charts", [])
    if losses:
        charts.append(figures.chart("Loss, as windows grow and blur fades", "iteration", losses))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("retrace.mapping", ""), autoescape=True
    )
    page = environment.get_template("report.html.jinja").render(
        recipe=recipe,
        results=results,
        need_truth=NEED_TRUTH,
        taught=list(lessons),
        legs=[_legs(trip, lessons) for trip in trips[:ROWS]],
        charts=charts,
        **parts,
    )
    write_text(path, page)


def against_truth(
    recordings: Sequence[Recording], scores: Mapping[str, Sequence[Scores]]
) -> dict[str, Any]:
    """The first runs, taking the scenes in turn: none is picked for its looks."""
    rows = []
    for row in range(min(ROWS, sum(each.count for each in recordings))):
        number, scene = divmod(row, len(recordings))
        run, truth = recordings[scene].runs()[number], recordings[scene].truths()[number]
        estimates = [each[scene].poses[number] for each in scores.values()]
        true_map = GlobalMap(truth.maps, truth.poses)
        pairs = [(true_map, GlobalMap(run.maps, poses)) for poses in estimates]
        rows.append(
            figures.path_row(truth.poses, estimates)
            | {"maps": figures.map_row(pairs, figures.GREY)}
        )
    errors = {
        name: np.mean([s.position_error_m for s in each], (0, 1)) for name, each in scores.items()
    }
    coverage = {
        name: np.append(0, np.mean([s.coverage_m2 for s in each], (0, 1)))
        for name, each in scores.items()
        if len(each[0].coverage_m2)
    }
    charts = [figures.chart("Position error (m)", "step", errors)]
    if coverage:
        charts.append(figures.chart("Coverage (m²)", "step", coverage, GOAL_STEPS))
    return {"rows": rows, "charts": charts}


def _legs(trip: Run, lessons: Mapping[str, Lesson]) -> list[str]:
    pairs, out, back = [], slice(trip.turn), slice(trip.turn, None)
    for lesson in lessons.values():
        poses = lesson.corrector().replay(trip)
        pairs.append(
            (GlobalMap(trip.maps[out], poses[out]), GlobalMap(trip.maps[back], poses[back]))
        )
    return figures.map_row(pairs, figures.ORANGE)

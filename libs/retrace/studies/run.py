"""A study: train each arm, drive each on the same routes, and judge the paper's rankings.

Every model and every evaluation is kept in the study's folder, so the same command resumes it.
"""

import itertools
import math
import sys
from pathlib import Path
from typing import Any

from scipy.stats import binomtest

from retrace.errors import RetraceError
from retrace.evaluation.metrics import summarise
from retrace.evaluation.suite import evaluate, plan_jobs
from retrace.evaluation.trial import PAPER_RULES, Rules
from retrace.files import Header, make_folder, write_text
from retrace.navigation.bundle import SHIPPED, Bundle
from retrace.sim.sites import Sources
from retrace.studies.arms import SIZES, digest, recipe_for, trained
from retrace.studies.catalogue import STUDIES, Arm, Published
from retrace.studies.report import write_report
from retrace.training.recipes import Recipe, load_recipe

PROTOCOLS = {"paper": PAPER_RULES, "camera": Rules()}
ROUTES = {"smoke": 1, "reduced": 20, "paper": 2500}  # In a cell. A user's scenes get half as many.
SIGNIFICANCE = 0.05
DEFAULT = Arm("Retrace", note="the shipped model, with its own training")


class Cell(Header):
    """One model on one suite, under one protocol, in one kind of place."""

    summary: dict[str, Any]
    won: dict[int, bool]  # By route.


def run_study(
    name: str,
    out: Path,
    *,
    size: str = "reduced",
    scenes: Sources | None = None,
    routes: int | None = None,
    config: Path | None = None,
    progress: bool = False,
    **changes: Any,
) -> dict[str, Any]:
    """`scenes` are driven as well as generated worlds. `config` and `changes` alter each recipe."""
    if name not in STUDIES:
        raise RetraceError(f"unknown study {name!r}; choose from {', '.join(STUDIES)}")
    study, base = STUDIES[name], load_recipe("paper", config, SIZES[size], **changes)
    if base.architecture != "faint":
        raise RetraceError("a study's arms are changes to FAINT; drop `architecture`")
    # Shared among a study's suites, so that each study costs about the same.
    routes = math.ceil(ROUTES[size] / len(study.suites) ** 0.5) if routes is None else routes
    places = {"generated": (Sources(), routes)} if base.simulator == "builtin" else {}
    if scenes and scenes != Sources():
        count = max(math.ceil(routes / 2) if places else routes, len(scenes.scene))
        places["scenes"] = scenes, count
    if not places:
        raise RetraceError("give the scenes to evaluate in, with --scene and perhaps --episodes")
    for sources, count in places.values():  # Fail now, not after the training.
        plan_jobs(sources, routes=count, seed=base.seed)
    make_folder(out)

    rows, won, models = [], dict[tuple[str, str], dict[Any, bool]](), dict[Path, str]()
    for arm in (*study.arms, DEFAULT):
        model, notes = SHIPPED, [arm.note]
        if arm is not DEFAULT:
            _say(progress, f"{arm.name}: training")
            recipe, notes = recipe_for(arm, base, out, progress)
            model = trained(recipe, out, progress)
        if models.setdefault(model, arm.name) != arm.name:
            continue  # It already has a row, where it stands in for another.
        for suite, protocol, place in itertools.product(study.suites, PROTOCOLS, places):
            _say(progress, f"{arm.name}: {suite}, {protocol} protocol, {place}")
            cell = _cell(model, suite, protocol, *places[place], base, out, progress)
            simulation, robot = arm.published.get(suite, Published())
            labels = {"name": arm.name, "suite": suite, "protocol": protocol, "place": place}
            published = simulation if protocol == "paper" else robot
            rows.append(labels | cell.summary | {"published": published, "notes": notes})
            outcomes = won.setdefault((arm.name, protocol), {})
            outcomes |= {(suite, place, route): success for route, success in cell.won.items()}

    pairs = *study.rankings, (DEFAULT.name, study.arms[0].name)
    rankings = [
        {"better": better, "worse": worse, "protocol": protocol}
        | judge(won.get((better, protocol), {}), won.get((worse, protocol), {}))
        for (better, worse), protocol in itertools.product(pairs, PROTOCOLS)
    ]
    findings = {"study": name, "size": size, "recipe": base.model_dump()}
    return write_report(findings | {"rows": rows, "rankings": rankings}, study.question, out)


def judge(better: dict[Any, bool], worse: dict[Any, bool]) -> dict[str, Any]:
    """McNemar's exact test: only routes where one succeeded and the other failed say anything."""
    both = better.keys() & worse.keys()
    wins = sum(better[route] > worse[route] for route in both)
    losses = sum(better[route] < worse[route] for route in both)
    p_value = float(binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0
    verdict = "holds" if wins > losses else "does not hold"
    verdict = verdict if p_value < SIGNIFICANCE else "undecided"
    return {"verdict": verdict, "wins": wins, "losses": losses, "p_value": p_value}


def _cell(
    model: Path,
    suite: str,
    protocol: str,
    sources: Sources,
    routes: int,
    base: Recipe,
    out: Path,
    progress: bool,
) -> Cell:
    plan = {"suite": suite, "routes": routes, "seed": base.seed, "rules": PROTOCOLS[protocol]}
    path = out / "cells" / f"{digest((Bundle(model).id, sources, plan))}.json"
    if not path.exists():
        evaluation = evaluate(model, sources, workers=base.workers, progress=progress, **plan)
        won = {result.index: result.trial.outcome == "success" for result in evaluation.results}
        write_text(path, Cell(summary=summarise(evaluation), won=won).model_dump_json())
    return Cell.parse(path.read_bytes(), path)


def _say(progress: bool, text: str) -> None:
    if progress:
        print(text, file=sys.stderr)

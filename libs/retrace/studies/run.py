"""A study: train each arm, drive each on the same routes, and judge the paper's rankings.

Every model and every evaluation is kept in the study's folder, so the same command resumes it.
"""

import itertools
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from scipy.stats import binomtest

from retrace.errors import RetraceError
from retrace.evaluation.suite import plan_jobs
from retrace.evaluation.trial import PAPER_RULES, Rules
from retrace.files import make_folder
from retrace.navigation.bundle import SHIPPED
from retrace.sim.sites import Sources
from retrace.studies.arms import SIZES, recipe_for, trained
from retrace.studies.catalogue import STUDIES, Arm, Published
from retrace.studies.cells import driven
from retrace.studies.report import write_report
from retrace.training.recipes import load_recipe

PROTOCOLS = {"paper": PAPER_RULES, "camera": Rules()}
ROUTES = {"smoke": 1, "reduced": 20, "paper": 2500}  # In a cell. A user's scenes get half as many.
# What a ranking is judged on. On the paper's robot, ending at the last node counted anywhere.
MEASURES = {
    "paper": ("paper", ("success",)),
    "camera": ("camera", ("success",)),
    "ended": ("camera", ("success", "false_arrival")),
}
SIGNIFICANCE = 0.05
DEFAULT = Arm("Retrace", note="the shipped model, with its own training")


class _Entrant(NamedTuple):
    arm: Arm
    label: str
    notes: list[str]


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
    if size == "smoke":
        study = replace(study, suites=study.suites[-1:])
    # Shared among a study's suites, so that each study costs about the same.
    routes = math.ceil(ROUTES[size] / len(study.suites) ** 0.5) if routes is None else routes
    places = {"generated": (Sources(), routes)} if base.simulator == "builtin" else {}
    if scenes and scenes != Sources():
        count = max(math.ceil(routes / 2) if places else routes, len(scenes.scene))
        places["scenes"] = scenes, count
    if base.simulator == "habitat" and not base.scene:
        raise RetraceError(
            "--scene says where to evaluate; name the scenes to train in as `scene` and `pointnav` "
            'in a --config file, or put `simulator = "builtin"` there'
        )
    if not places:
        raise RetraceError("give the scenes to evaluate in, with --scene and perhaps --episodes")
    for suite, (sources, count) in itertools.product(study.suites, places.values()):
        plan_jobs(sources, routes=count, suite=suite, seed=base.seed)  # Fail before the training.
    make_folder(out)

    entrants: dict[Path, _Entrant] = {}  # An arm whose model has a row already gets no second.
    for arm in study.arms:
        _say(progress, f"{arm.name}: training")
        recipe, notes = recipe_for(arm, base, out, progress)
        stood_in = recipe.encoder != arm.changes.get("encoder", recipe.encoder)
        label = f"{recipe.encoder} for {arm.name}" if stood_in else arm.name
        entrants.setdefault(trained(recipe, out, progress), _Entrant(arm, label, notes))
    entrants[SHIPPED] = _Entrant(DEFAULT, DEFAULT.name, [DEFAULT.note])

    rows = []
    # By arm and measure, then by route. Suites share worlds, so a route's outcomes are summed.
    scores = defaultdict[tuple[str, str], Counter[tuple[str, int]]](Counter)
    for suite, protocol, place in itertools.product(study.suites, PROTOCOLS, places):
        _say(progress, f"{suite}, {protocol} protocol, {place}")
        sources, count = places[place]
        plan = {"suite": suite, "routes": count, "seed": base.seed, "rules": PROTOCOLS[protocol]}
        cells = driven(list(entrants), sources, plan, out, base.workers, progress)
        for (arm, label, notes), cell in zip(entrants.values(), cells, strict=True):
            keys = {"arm": arm.name, "suite": suite, "protocol": protocol, "place": place}
            beside = {"published": _published(arm, suite, protocol), "notes": notes}
            rows += [{"name": label} | keys | cell.summary | beside] * bool(cell.outcomes)
            for measure, (its_protocol, counted) in MEASURES.items():
                for route, outcome in cell.outcomes.items() if its_protocol == protocol else ():
                    scores[arm.name, measure][place, route] += outcome in counted
    if not rows:
        raise RetraceError("no route fits in the scenes; check --up and --scale")

    by_name = {arm.name: arm for arm, *_ in entrants.values()}
    rankings = [
        {"better": better, "worse": worse, "measure": measure}
        | {"in_paper": _in_paper(by_name[better], by_name[worse], MEASURES[measure][0])}
        | judge(scores[better, measure], scores[worse, measure])
        for better, worse in (*study.rankings, (DEFAULT.name, study.arms[0].name))
        if better in by_name and worse in by_name
        for measure in MEASURES
    ]
    findings = {"study": name, "size": size, "recipe": base.lasting()}
    return write_report(findings | {"rows": rows, "rankings": rankings}, study.question, out)


def _published(arm: Arm, suite: str, protocol: str) -> float | None:
    simulation, robot = arm.published.get(suite, Published())
    return simulation if protocol == "paper" else robot


def _in_paper(better: Arm, worse: Arm, protocol: str) -> bool:
    """Whether the paper has figures that put them in this order, under this protocol."""
    pairs = ([_published(arm, s, protocol) for arm in (better, worse)] for s in better.published)
    return sum(a - b for a, b in pairs if a is not None and b is not None) > 0


def judge(better: Mapping[Any, int], worse: Mapping[Any, int]) -> dict[str, Any]:
    """The sign test: only routes on which one did better than the other say anything."""
    both = better.keys() & worse.keys()
    wins = sum(better[route] > worse[route] for route in both)
    losses = sum(better[route] < worse[route] for route in both)
    p_value = float(binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0
    verdict = "holds" if wins > losses else "does not hold"
    verdict = verdict if p_value < SIGNIFICANCE else "undecided"
    return {"verdict": verdict, "wins": wins, "losses": losses, "p_value": p_value}


def _say(progress: bool, text: str) -> None:
    if progress:
        print(text, file=sys.stderr)

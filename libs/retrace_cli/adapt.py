"""`retrace adapt`."""

import argparse
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from retrace.bars import Bars
from retrace.errors import RetraceError, StateError
from retrace.files import digest, refuse_full_folder
from retrace.mapping.folder import (
    CORRECTOR_FILE,
    MAP_FILE,
    REPORT_FILE,
    RESULTS_FILE,
    SETTINGS_FILE,
    Results,
    claimed,
)
from retrace.mapping.progress import Progress, Report
from retrace.mapping.recipes import RECIPES, AdaptRecipe, BagSource, load_recipe
from retrace_cli.output import Commands, Output, add_record_options, record_values, table

FIGURES = ("position_error_m", "heading_error_deg", "map_iou", "coverage_m2")


def add_commands(commands: Commands) -> None:
    adapt = commands.add_parser("adapt")
    adapt.add_argument("recipe", help=", ".join(RECIPES))
    adapt.add_argument("--out", required=True, metavar="DIR", help="the run's folder")
    adapt.add_argument("--config", type=Path, metavar="FILE", help="TOML that changes the recipe")
    adapt.add_argument(
        "--remote", action="store_true", help="on the trainer that `./just up` starts"
    )
    add_record_options(adapt, BagSource, "a real robot, in place of the simulator")
    title = "settings, which win over the recipe and the config"
    add_record_options(adapt, AdaptRecipe, title, defaults=False)
    adapt.set_defaults(run=_adapt)


def _adapt(options: argparse.Namespace) -> Output:
    recipe = load_recipe(options.recipe, options.config, **record_values(options, AdaptRecipe))
    source, out = BagSource(**record_values(options, BagSource)), Path(options.out)
    if not source.bag and source != BagSource():
        raise RetraceError("topics are those of a bag; give --bag too")
    if source.bag and options.remote:
        raise RetraceError("a bag is adapted to where it lies; drop --remote")
    with closing(Bars()) as bars:

        def report(now: Progress) -> None:
            bars.draw(now.stage, now.done, now.total, now.loss)

        results = (
            _adapt_remotely(recipe, out, report)
            if options.remote
            else _adapt_here(recipe, source, out, report)
        )
    files = {"report": REPORT_FILE, "corrector": CORRECTOR_FILE, "map": MAP_FILE}
    paths = {name: str(out / file) for name, file in files.items() if (out / file).exists()}
    lines = [_table(results, FIGURES if not source.bag else ("disagreement",)), ""]
    if results.default and not results.methods[results.default].get("kept", True):
        lines.append(
            "Correcting did not make the maps agree better, so the corrector changes nothing."
        )
    lines += [f"The {name}: {path}" for name, path in paths.items()]
    values = {"methods": results.methods, "default": results.default, **results.details, **paths}
    return Output(values, "\n".join(lines))


def _adapt_here(recipe: AdaptRecipe, source: BagSource, out: Path, report: Report) -> Results:
    from retrace.mapping.protocols import run_protocol
    from retrace.mapping.real import adapt_to_bag

    return (
        adapt_to_bag(source, recipe, out, report)
        if source.bag
        else run_protocol(recipe, out, report)
    )


def _adapt_remotely(recipe: AdaptRecipe, out: Path, report: Report) -> Results:
    """The run is named for its settings, so the same command again joins or resumes it."""
    from retrace_rpc import wire
    from retrace_rpc.clients.trainer import TrainerClient
    from retrace_rpc.settings import Settings
    from retrace_rpc.v1 import trainer_pb2

    trainer = TrainerClient(Settings.from_environment())
    name = f"adapt-{digest(recipe.lasting())}"
    if not (out / SETTINGS_FILE).exists():
        refuse_full_folder(out)
    else:
        with claimed(out, {"remote_run": name}):  # Refuse another run's folder before starting.
            pass
    run = trainer.start_adaptation(name, recipe)  # If it is refused, the folder stays as it was.
    with claimed(out, {"remote_run": name}):
        if run.state != trainer_pb2.RUN_STATE_SUCCEEDED:
            trainer.resume(name)
        print(f"Watching {name}, which goes on after Ctrl-C.", file=sys.stderr)
        for run in trainer.watch(name):
            if (now := run.progress).stage:
                loss = wire.optional(now, "loss")
                report(Progress(stage=now.stage, done=now.done, total=now.total, loss=loss))
        if run.state != trainer_pb2.RUN_STATE_SUCCEEDED:
            raise StateError(
                f"{name} stopped: {run.reason or 'cancelled'}; this command resumes it"
            )
        trainer.pull_adaptation(run.model, out)
    return Results.read(out / RESULTS_FILE)


def _table(results: Results, figures: tuple[str, ...]) -> str:
    rows = [
        (name + " (saved)" * (name == results.default), *(_cell(row.get(key)) for key in figures))
        for name, row in results.methods.items()
    ]
    return table([("method", *figures), *rows])


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return " -> ".join(map(_cell, value))
    return "-" if value is None else f"{value:.3f}"

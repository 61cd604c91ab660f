"""What the services hold: `retrace models`, `runs` and `routes`."""

import argparse
import json
from pathlib import Path
from typing import Any

import retrace
from retrace.files import refuse_existing, refuse_full_folder
from retrace_cli import importing
from retrace_cli.output import Commands, Output, table
from retrace_rpc.settings import Settings

SCORED_ROUTES = 100
# For each command: its actions, with their help and their arguments.
ACTIONS = {
    "models": {
        "list": ("list versions, with their tags and scores, and adaptations",),
        "show": ("describe a version", "model"),
        "push": ("upload a model's folder, or `default`", "folder"),
        "pull": ("download a version or an adaptation into a new folder", "model", "--out"),
        "score": ("score a version that has no score, on 100 validation routes", "model"),
        "tag": ("point a tag at a version", "tag", "model"),
        "rollback": ("move a tag back to where it was (default: best)", "tag?"),
    },
    "runs": {
        "list": ("list runs",),
        "cancel": ("stop a run, keeping what it has done", "name"),
        "resume": ("queue a cancelled or failed run again", "name"),
        "delete": ("free the disk of a run that has ended; its models stay", "name"),
    },
    "routes": {
        "list": ("list stored routes",),
        "push": ("store a route file under a name", "file", "name"),
        "pull": ("fetch a stored route", "name", "--out"),
        "delete": ("remove a stored route", "name"),
    },
}


def add_commands(commands: Commands) -> None:
    for command, run in {"models": _models, "runs": _runs, "routes": _routes}.items():
        parser = commands.add_parser(command)
        actions = parser.add_subparsers(required=True, metavar="ACTION", dest="action")
        for action, (text, *arguments) in ACTIONS[command].items():
            leaf = actions.add_parser(action, help=text)
            for argument in arguments:
                if argument == "--out":
                    leaf.add_argument(argument, type=Path, required=True)
                else:
                    leaf.add_argument(argument.rstrip("?"), nargs="?" if "?" in argument else None)
            if command == "routes" and action in ("push", "pull"):
                leaf.add_argument("--force", action="store_true", help="replace an existing route")
        if command == "models":
            importing.add_actions(actions)
        parser.set_defaults(run=run, leaves=list(actions.choices.values()))


def _models(options: argparse.Namespace) -> Output:
    from retrace_rpc import wire
    from retrace_rpc.clients.registry import RegistryClient

    registry = RegistryClient(settings := Settings.from_environment())
    adapted = registry.versions(adaptations=True) if options.action in ("list", "pull") else []
    if options.action == "pull":
        adapted = [each for each in adapted if each.id == options.model]
    match options.action:
        case "list":
            versions = registry.versions()
        case "pull" if adapted:
            from retrace_rpc.clients.trainer import TrainerClient

            refuse_full_folder(options.out)
            TrainerClient(settings).pull_adaptation(options.model, options.out)
            versions = []
        case "pull":
            versions = [registry.get(options.model)]
            registry.pull(versions[0].id, options.out)
        case "push":
            versions = [registry.push(options.folder)]
        case "score":
            version = registry.get(options.model)
            versions = [
                version
                if version.score.routes
                else registry.record_score(version.id, _validate(version.id))
            ]
        case "tag":
            versions = [registry.tag(options.tag, options.model)]
        case "rollback":
            versions = [registry.roll_back(options.tag or "best")]
        case _:
            versions = [registry.get(options.model)]
    rows = [
        (
            version.id,
            f"{version.create_time.ToDatetime():%Y-%m-%d %H:%M} UTC",
            f"success {version.score.success:.3f} of {version.score.routes}"
            if version.score.routes
            else ("adaptation" if version in adapted else "no score"),
            " ".join(version.tags),
        )
        for version in (*versions, *adapted)
    ]
    values = [wire.as_json(version) for version in versions]
    text = json.dumps(values[0], indent=2) if options.action == "show" else table(rows)
    return Output({"versions": values, "adaptations": list(map(wire.as_json, adapted))}, text)


def _validate(model: str) -> dict[str, Any]:
    from retrace.evaluation import metrics, suite
    from retrace_rpc.clients.trainer import TrainerClient

    jobs = suite.plan_jobs(routes=SCORED_ROUTES, purpose="validation")
    batches = TrainerClient(Settings.from_environment()).evaluate(model, jobs)
    return metrics.summarise(suite.gather(jobs, batches, progress=True))


def _runs(options: argparse.Namespace) -> Output:
    from retrace_rpc import wire
    from retrace_rpc.clients.trainer import TrainerClient

    trainer = TrainerClient(Settings.from_environment())
    runs = (
        trainer.runs()
        if options.action == "list"
        else [getattr(trainer, options.action)(options.name)]
    )
    values = [wire.as_json(run) for run in runs]
    for value in values:
        value["state"] = value["state"].removeprefix("RUN_STATE_").lower()
        del value["log_json"]
    rows = [
        (
            run.name,
            value["state"],
            "adaptation"
            if run.adaptation_json
            else f"round {run.progress.round}/{run.recipe.rounds}",
            run.model or run.reason,
        )
        for run, value in zip(runs, values, strict=True)
    ]
    return Output({"runs": values}, table(rows))


def _routes(options: argparse.Namespace) -> Output:
    from retrace_rpc.clients.robot import PlacesClient

    places = PlacesClient(Settings.from_environment())
    if options.action == "push":
        places.put(options.name, retrace.Route.load(options.file), overwrite=options.force)
    elif options.action == "pull":
        if not options.force:
            refuse_existing(options.out)
        places.get(options.name).save(options.out, overwrite=options.force)
    elif options.action == "delete":
        places.delete(options.name)
    names = places.names() if options.action == "list" else [options.name]
    return Output({"routes": names}, table((name,) for name in names))

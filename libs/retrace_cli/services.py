"""Running the services (`up`, `down`, `status`, `serve`, `certs`), and what they hold."""

import argparse
import importlib
import json
from pathlib import Path
from typing import Any

import retrace
from retrace.files import refuse_existing
from retrace_cli import importing
from retrace_cli.output import Commands, Output, table
from retrace_rpc.settings import PORTS, Settings

SCORED_ROUTES = 100
# For each command: its actions, with their help and their arguments.
ACTIONS = {
    "models": {
        "list": ("list versions, with their tags and scores",),
        "show": ("describe a version", "model"),
        "push": ("upload a model's folder, or `default`", "folder"),
        "pull": ("download a version into a new folder", "model", "--out"),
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
    },
}


def add_commands(commands: Commands) -> None:
    up = commands.add_parser("up", help="start the services, Redis and Prometheus")
    up.add_argument(
        "--engine", choices=("compose", "supervisor"), help="default: Compose if Docker runs"
    )
    up.set_defaults(run=_up)
    commands.add_parser("down", help="stop them, and keep their data").set_defaults(run=_down)
    commands.add_parser("status", help="show each service's health").set_defaults(run=_status)

    serve = commands.add_parser("serve", help="run one service in the foreground")
    serve.add_argument("service", choices=PORTS)
    serve.set_defaults(run=_serve)

    certs = commands.add_parser("certs", help="make certificates for mutual TLS")
    certs.add_argument(
        "hosts", nargs="*", metavar="HOST", help="every name or address that clients dial"
    )
    certs.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    certs.set_defaults(run=_certs)

    owners = {
        "models": ("registry", _models),
        "runs": ("trainer", _runs),
        "routes": ("place service", _routes),
    }
    for command, (owner, run) in owners.items():
        parser = commands.add_parser(
            command, help=f"the {owner}'s {command}" + "; import FAINT's" * (command == "models")
        )
        actions = parser.add_subparsers(required=True, metavar="ACTION", dest="action")
        for action, (text, *arguments) in ACTIONS[command].items():
            leaf = actions.add_parser(action, help=text)
            for argument in arguments:
                if argument == "--out":
                    leaf.add_argument(argument, type=Path, required=True)
                else:
                    leaf.add_argument(argument.rstrip("?"), nargs="?" if "?" in argument else None)
            if command == "routes" and arguments:
                leaf.add_argument("--force", action="store_true", help="replace an existing route")
        if command == "models":
            importing.add_actions(actions)
        parser.set_defaults(run=run, leaves=list(actions.choices.values()))


def _up(options: argparse.Namespace) -> Output:
    from retrace_services.stack import control as stack

    stack.up(Settings.from_environment(), options.engine)
    return _status(options)


def _down(options: argparse.Namespace) -> Output:
    from retrace_services.stack import control as stack

    stack.down(settings := Settings.from_environment())
    return Output({"home": str(settings.home)}, f"Stopped. The data is in {settings.home}")


def _status(options: argparse.Namespace) -> Output:
    from retrace_services.stack import control as stack

    settings = Settings.from_environment()
    services, links = stack.status(settings), stack.dashboards(settings)
    rows = [(s.name, s.address, "healthy" if s.healthy else "DOWN", s.pid or "") for s in services]
    lines = [table(rows), "", *(f"{title} dashboard: {link}" for title, link in links.items())]
    values = {
        "services": [service._asdict() for service in services],
        "prometheus_url": stack.prometheus_url(settings),
        "dashboards": links,
    }
    return Output(values, "\n".join(lines))


def _serve(options: argparse.Namespace) -> Output:
    from retrace_rpc.server import start_logging

    start_logging()
    module = "trainer.service" if options.service == "trainer" else options.service
    importlib.import_module(f"retrace_services.{module}").serve(Settings.from_environment())
    return Output({}, "")


def _certs(options: argparse.Namespace) -> Output:
    from retrace_rpc.tls import make_certificates

    make_certificates(options.out, options.hosts)
    text = f"Wrote {options.out}. Copy it to each machine, and set RETRACE_TLS_DIR to it there."
    return Output({"folder": str(options.out)}, text)


def _models(options: argparse.Namespace) -> Output:
    from retrace_rpc import wire
    from retrace_rpc.clients.registry import RegistryClient

    registry = RegistryClient(Settings.from_environment())
    match options.action:
        case "list":
            versions = registry.versions()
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
    if options.action == "pull":
        registry.pull(versions[0].id, options.out)
    rows = [
        (
            version.id,
            f"{version.create_time.ToDatetime():%Y-%m-%d %H:%M} UTC",
            f"success {version.score.success:.3f} of {version.score.routes}"
            if version.score.routes
            else "no score",
            " ".join(version.tags),
        )
        for version in versions
    ]
    values = [wire.as_json(version) for version in versions]
    text = json.dumps(values[0], indent=2) if options.action == "show" else table(rows)
    return Output({"versions": values}, text)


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
    names = places.names() if options.action == "list" else [options.name]
    return Output({"routes": names}, table((name,) for name in names))

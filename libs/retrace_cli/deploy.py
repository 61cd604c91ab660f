"""Putting Retrace on a Jetson (`deploy`), and copying its routes and run logs back (`fetch`)."""

import argparse
import io
import signal
from pathlib import Path
from typing import Literal

from pydantic import Field

from retrace.robot.config import RobotConfig
from retrace.signals import fatal, handled
from retrace_cli.output import Commands, Output, add_record_options, record_values
from retrace_rpc.settings import Settings
from retrace_services.deploy.config import DeployConfig


class DeployedRobot(RobotConfig):
    listen: Literal["loopback", "network"] = Field(
        default="network", description="network, or loopback to close the console to phones"
    )


def add_commands(commands: Commands) -> None:
    deploy = commands.add_parser("deploy")
    fetch = commands.add_parser("fetch")
    for parser in (deploy, fetch):
        parser.add_argument("host", metavar="HOST", help="[USER@]HOST[:PORT], or an engine's URL")
        parser.add_argument("--force", action="store_true", help="replace files that differ")

    deploy.add_argument(
        "--route",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="a route to copy, or a folder of them; may be repeated",
    )
    add_record_options(deploy, DeployedRobot)
    add_record_options(deploy, DeployConfig)
    deploy.add_argument(
        "--env", action="append", default=[], metavar="NAME=VALUE", help="may be repeated"
    )
    deploy.set_defaults(run=_deploy)

    fetch.add_argument("--out", type=Path, required=True, metavar="DIR")
    fetch.set_defaults(run=_fetch)


def _deploy(options: argparse.Namespace) -> Output:
    import segno

    from retrace_services.deploy import steps

    # As Ctrl-C, so that they too roll back.
    with handled(fatal(signal.SIGTERM, signal.SIGHUP), signal.default_int_handler):
        result = steps.deploy(
            options.host,
            DeployedRobot(**record_values(options, DeployedRobot)),
            DeployConfig(**record_values(options, DeployConfig)),
            home=Settings.from_environment().home,
            route_paths=options.route,
            assignments=options.env,
            force=options.force,
        )
    segno.make(result.console).terminal(code := io.StringIO(), compact=True)
    lines = [
        code.getvalue() if result.scraped else "Only the robot itself can reach the console.",
        f"Console: {result.console}",
        f"Routes copied: {', '.join(result.routes) or 'none'}",
        f"Variables set: {', '.join(result.environment) or 'none'}",
        f"The model runs on {result.provider}.",
    ]
    if result.provider == "CPUExecutionProvider":
        lines.append(
            "To use the GPU, deploy with --onnxruntime and an onnxruntime-gpu wheel for this "
            "JetPack; see docs/deploy.md."
        )
    return Output(result._asdict(), "\n".join(lines))


def _fetch(options: argparse.Namespace) -> Output:
    from retrace_services.deploy import steps

    files = steps.fetch(options.host, options.out, force=options.force)
    lines = [
        f"In {options.out}: {len(files['copied'])} copied, {len(files['unchanged'])} unchanged.",
        *(f"Kept your {name}, which differs; --force replaces it." for name in files["kept"]),
    ]
    return Output({"folder": str(options.out), **files}, "\n".join(lines))

"""Parsing, dispatch and exit codes. A command imports its part of the library only when it runs."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import NoReturn

from retrace.errors import RetraceError
from retrace_cli import (
    adapt,
    bench,
    datasets,
    deploy,
    replay,
    robot,
    routes,
    services,
    simulation,
    study,
    training,
)
from retrace_cli.output import Output

MODULES = (
    routes,
    replay,
    robot,
    simulation,
    training,
    datasets,
    study,
    adapt,
    services,
    deploy,
    bench,
)
EXTRAS = {
    "sim": ("moderngl", "scipy", "jinja2"),
    "train": ("torch", "onnx", "onnxscript", "matplotlib"),
    "robot": (
        "aiohttp",
        "grpc",
        "grpc_health",
        "grpc_reflection",
        "prometheus_client",
        "cryptography",
    ),
    "services": ("redis", "supervisor"),
    "deploy": ("docker", "paramiko", "requests", "urllib3", "segno"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RetraceError(f"{message}; see `{self.prog} --help`")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="retrace", description="Camera-only teach and repeat.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for module in MODULES:
        module.add_commands(commands)
    parser.set_defaults(json=False)
    for command in commands.choices.values():
        for leaf in (command, *(command.get_default("leaves") or ())):
            leaf.add_argument(
                "--json",
                action="store_true",
                default=argparse.SUPPRESS,
                help="print one JSON object",
            )
    try:
        options = parser.parse_args(arguments)
        output = _run(options)
    except RetraceError as error:
        print(f"retrace: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("retrace: interrupted", file=sys.stderr)
        return 130
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    print(json.dumps(output.values, allow_nan=False) if options.json else output.text)
    return output.code


def _run(options: argparse.Namespace) -> Output:
    try:
        output: Output = options.run(options)
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        extra = next((extra for extra, modules in EXTRAS.items() if module in modules), None)
        if extra is None:
            raise
        if module == "segno" and options.command != "deploy":
            extra = "robot"  # Both extras hold it.
        if extra == "sim" and options.command in ("train", "study", "adapt", "bench"):
            extra = "train"  # Which holds `sim`, and saves a second refusal.
        raise RetraceError(
            f"`retrace {options.command}` needs {error.name}; install retrace-nav with its "
            f"`{extra}` extra, as in `pip install '.[{extra}]'` in a clone"
        ) from None
    return output

"""Parsing, dispatch and exit codes."""

import argparse
import importlib
import json
import sys
from collections.abc import Sequence
from typing import NoReturn

from retrace.errors import RetraceError
from retrace_cli.output import Output

# By module. Only that of the command given is imported, so that `--help` loads none.
COMMANDS = {
    "routes": {
        "teach": "make a route from a recording or a camera",
        "route": "look at a route file",
        "export": "write a model bundle that needs no network",
    },
    "replay": {
        "replay": "run the navigator over a recording or a run log",
        "drives": "list this robot's runs, and how each ended",
    },
    "robot": {
        "repeat": "drive a route once, over ROS 2",
        "robot": "serve the console, and wait to be told what to do",
        "doctor": "check this machine, the camera and the topics; or else a --scene",
    },
    "simulation": {
        "demo": "teach and repeat a route in the simulator",
        "eval": "measure success over many routes",
    },
    "training": {"train": "train a model with DAgger; run it again to resume"},
    "datasets": {"datasets": "make and check recorded drives to train on"},
    "study": {"study": "rerun an experiment of the FAINT paper; run it again to resume"},
    "adapt": {"adapt": "learn to correct odometry from round trips; run it again to resume"},
    "services": {
        "up": "start the services, Redis and Prometheus",
        "down": "stop them, and keep their data",
        "status": "show each service's health",
        "serve": "run one service in the foreground",
        "certs": "make certificates for mutual TLS",
    },
    "stored": {
        "models": "the registry's models; import FAINT's",
        "runs": "the trainer's runs",
        "routes": "the place service's routes",
    },
    "deploy": {
        "deploy": "build and start Retrace on a Jetson, over SSH",
        "fetch": "copy a Jetson's routes and run logs back",
    },
    "bench": {"bench": "time things against a baseline in the same run"},
}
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


def _parser(asked: Sequence[str]) -> _Parser:
    parser = _Parser(prog="retrace", description="Camera-only teach and repeat.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for module, summaries in COMMANDS.items():
        if summaries.keys() & asked[:1]:
            importlib.import_module(f"retrace_cli.{module}").add_commands(commands)
        else:
            for name, summary in summaries.items():
                commands.add_parser(name, help=summary)
    parser.set_defaults(json=False)
    for command in commands.choices.values():
        for leaf in (command, *(command.get_default("leaves") or ())):
            leaf.add_argument(
                "--json",
                action="store_true",
                default=argparse.SUPPRESS,
                help="print one JSON object",
            )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        options = _parser(arguments).parse_args(arguments)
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

"""Parsing, dispatch and exit codes. A command imports its part of the library only when it runs."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import NoReturn

from retrace.errors import RetraceError
from retrace_cli import routes, simulation, training
from retrace_cli.output import Output

IN_EXTRAS = {"moderngl", "trimesh", "scipy", "jinja2", "torch", "onnx", "onnxscript", "matplotlib"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RetraceError(f"{message}; see `{self.prog} --help`")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="retrace", description="Camera-only teach and repeat.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for module in (routes, simulation, training):
        module.add_commands(commands)
    for command in commands.choices.values():
        command.add_argument("--json", action="store_true", help="print one JSON object")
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
    return 0


def _run(options: argparse.Namespace) -> Output:
    try:
        output: Output = options.run(options)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in IN_EXTRAS:
            raise
        extra = "train" if options.command in ("train", "bench") else "sim"
        raise RetraceError(
            f"`retrace {options.command}` needs {error.name}; install retrace-nav with its "
            f"`{extra}` extra, as in `pip install '.[{extra}]'` in a clone"
        ) from None
    return output

"""What the commands share: their result, and common options."""

import argparse
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[Any]
else:
    Commands = Any


class Output(NamedTuple):
    values: dict[str, Any]  # For --json.
    text: str  # For people.


def add_model_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default="default", help="a model's folder (default: the shipped one)"
    )

"""What the commands share: their result, and common options."""

import argparse
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from retrace.files import Record

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[Any]
else:
    Commands = Any


class Output(NamedTuple):
    values: dict[str, Any]  # For --json.
    text: str  # For people.


def add_record_options(parser: argparse.ArgumentParser, record: type[Record]) -> None:
    """A flag for each of a record's fields. The record checks the values."""
    for name, field in record.model_fields.items():
        default = "" if field.default in (None, "") else f" (default: {field.default})"
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            default=argparse.SUPPRESS,
            metavar="X",
            help=f"{field.description}{default}",
        )


def record_values(options: argparse.Namespace, record: type[Record]) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if name in record.model_fields}


def add_model_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default="default", help="a model's folder (default: the shipped one)"
    )

"""What the commands share: their result, and common options."""

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, get_origin

from retrace.files import Record

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[Any]
else:
    Commands = Any

ALIASES = {"pointnav": ("--episodes",)}  # Unless the record has a field of that name.


class Output(NamedTuple):
    values: dict[str, Any]  # For --json.
    text: str  # For people.
    code: int = 0  # 1 if it ran, and did not succeed.


def add_record_options(
    parser: argparse.ArgumentParser, record: type[Record], title: str = "", *, defaults: bool = True
) -> None:
    """A flag for each of a record's fields. The record checks the values."""
    group = parser.add_argument_group(title) if title else parser
    for name, field in record.model_fields.items():
        default = f" (default: {field.default})" if defaults and field.default else ""
        many = get_origin(field.annotation) is tuple
        group.add_argument(
            f"--{name.replace('_', '-')}",
            *(alias for alias in ALIASES.get(name, ()) if alias[2:] not in record.model_fields),
            action="append" if many else "store",
            default=argparse.SUPPRESS,
            metavar="FILE" if name in ("scene", "pointnav") else "X",
            help=f"{field.description}{default}{'; may be repeated' * many}",
        )


def record_values(options: argparse.Namespace, record: type[Record]) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if name in record.model_fields}


def add_model_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default="default", help="a model's folder (default: the shipped one)"
    )


def add_errand_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--start-frame", type=int, metavar="N", help="where it most likely starts")
    parser.add_argument("--goal-frame", type=int, metavar="N", help="where it is to stop")
    parser.add_argument(
        "--reverse", action="store_true", default=None, help="drive home to the taught start"
    )


def table(rows: Iterable[tuple[Any, ...]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return (
        "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells) or "None yet."
    )

"""What a robot records of a drive. The truth about it is another thing, in another file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from retrace.files import Header, atomic_path, reading
from retrace.geometry import Array

Kept = TypeVar("Kept")


@dataclass(frozen=True)
class Run:
    maps: Array  # Egocentric, one before each step and one after the last.
    odometry: Array  # (steps, 3), each seen from the pose before it.
    actions: Array  # (steps, 3): how much of forward, left and right each step was.
    turn: int = 0  # In a round trip, the first map of the way back.


@dataclass(frozen=True)
class Truth:
    poses: Array  # (steps + 1, 3), from the start.
    maps: Array  # Projected from depth, whatever mapper the agent has.


def chain(steps: Array) -> Array:
    """The poses that steps lead through, from the origin."""
    yaw = np.concatenate([[0], steps[:, 2].cumsum()])
    places = np.cumsum((steps[:, 0] + 1j * steps[:, 1]) * np.exp(1j * yaw[:-1]))
    return np.column_stack([np.append(0, places.real), np.append(0, places.imag), yaw])


def save_all(path: Path, items: Sequence[Any]) -> None:
    """Dataclasses of arrays, in one file."""
    arrays = {
        f"{i}/{name}": value for i, item in enumerate(items) for name, value in vars(item).items()
    }
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        np.savez_compressed(file, header=Header().model_dump_json(), **arrays)


def load_all(path: Path, kind: type[Kept]) -> list[Kept]:
    with reading(path, "delete it, and run the command again"), np.load(path) as arrays:
        Header.parse(str(arrays["header"]), path)
        return [kind(**fields) for fields in _by_item(arrays)]


def _by_item(arrays: Mapping[str, Array]) -> list[dict[str, Any]]:
    items: dict[str, dict[str, Any]] = {}
    for key in arrays:
        item, _, name = key.partition("/")
        if name:
            items.setdefault(item, {})[name] = arrays[key][()]
    return list(items.values())

"""The weights of a network or a corrector, by name."""

import numpy as np

from retrace.arrays import load_arrays
from retrace.errors import RetraceError
from retrace.files import H, PathLike
from retrace.geometry import Array

Weights = dict[str, Array]


def load_weights(path: PathLike, kind: type[H]) -> tuple[H, Weights]:
    header, weights = load_arrays(path, kind, "give a file that `retrace adapt` wrote")
    if not all(np.isfinite(value).all() for value in weights.values()):
        raise RetraceError(f"{path} holds no sound weights; run `retrace adapt` again")
    return header, weights


def under(prefix: str, weights: Weights) -> Weights:
    """The weights of one part, without its name."""
    start = f"{prefix}."
    return {name.removeprefix(start): weights[name] for name in weights if name.startswith(start)}


def within(prefix: str, weights: Weights) -> Weights:
    return {f"{prefix}.{name}": value for name, value in weights.items()}

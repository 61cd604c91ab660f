"""Named arrays in a safetensors file, with a versioned header. Loading one runs no code."""

import safetensors.numpy

from retrace.errors import RetraceError, describe
from retrace.files import H, Header, PathLike, atomic_path
from retrace.geometry import Array

Weights = dict[str, Array]


def save_weights(path: PathLike, header: Header, weights: Weights) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(weights, {"header": header.model_dump_json()}))


def load_weights(path: PathLike, kind: type[H]) -> tuple[H, Weights]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            text, names = (file.metadata() or {})["header"], file.keys()
            weights = {name: file.get_tensor(name) for name in names}
    except (OSError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise RetraceError(
            f"cannot read {path} ({describe(error)}); give a file that `retrace adapt` wrote"
        ) from None
    return kind.parse(text, path), weights


def under(prefix: str, weights: Weights) -> Weights:
    """The weights of one part, without its name."""
    start = f"{prefix}."
    return {name.removeprefix(start): weights[name] for name in weights if name.startswith(start)}


def within(prefix: str, weights: Weights) -> Weights:
    return {f"{prefix}.{name}": value for name, value in weights.items()}

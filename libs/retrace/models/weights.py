"""Other people's weights: finding the file, and checking every key in it."""

import functools
import hashlib
import os
import re
import urllib.request
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import safetensors.torch
import torch
from torch import Tensor

from retrace.errors import RetraceError, UnavailableError, describe
from retrace.files import atomic_path, default_home
from retrace.navigation.bundle import ENCODER_DIR_VARIABLE

Weights = dict[str, Tensor]
# Substitutions that turn a key of ours into theirs. A `*` stands for query, key and value.
Renames = Sequence[tuple[str, str]]


class Source(NamedTuple):
    local: str  # Its name in the user's folder. Most are `model.safetensors` where they come from.
    origin: str  # A repository on the hub, or a URL.
    revision: str | None = None
    sha256: str | None = None
    file: str = "model.safetensors"


def fetch(source: Source) -> Path:
    """From the user's folder if it is there, or else downloaded once."""
    folder = os.environ.get(ENCODER_DIR_VARIABLE)
    if folder and (path := Path(folder) / source.local).is_file():
        return path
    is_url = "://" in source.origin
    try:
        if is_url:
            return _download(source.origin, default_home() / "weights" / source.local)
        return Path(
            huggingface_hub.hf_hub_download(source.origin, source.file, revision=source.revision)
        )
    except Exception as error:  # The hub's client passes on the errors of its transport.
        what = source.origin if is_url else f"{source.file} of huggingface.co/{source.origin}"
        raise UnavailableError(
            f"cannot fetch {what} ({describe(error)}); save it as {source.local} in a folder, "
            f"and set {ENCODER_DIR_VARIABLE} to that folder"
        ) from None


@functools.cache
def obtainable(source: Source) -> bool:
    try:
        fetch(source)
    except UnavailableError:
        return False
    return True


def read(source: Source) -> Weights:
    path = fetch(source)
    try:
        data = path.read_bytes()
        if source.sha256 and hashlib.sha256(data).hexdigest() != source.sha256:
            raise ValueError("it does not match its checksum")
        if source.local.endswith(".safetensors"):
            return safetensors.torch.load(data)
        return dict(torch.load(path, "cpu", weights_only=True))
    except Exception as error:  # Neither library's errors share a base class.
        raise RetraceError(
            f"cannot read {path} ({describe(error)}); delete it, and fetch it again from "
            f"{source.origin}"
        ) from None


def rekeyed(
    found: Weights, ours: Mapping[str, Tensor], renames: Renames, what: str, unused: str = "$^"
) -> Weights:
    """`found` under our keys, if it holds those at our shapes, and no others but `unused`."""
    theirs = {key: _their_keys(key, renames) for key in ours}
    shapes = {
        name: tuple(ours[key].chunk(3)[0].shape if len(names) == 3 else ours[key].shape)
        for key, names in theirs.items()
        for name in names
    }
    present = {name: found[name] for name in shapes if name in found}
    faults = {
        "missing": [name for name in shapes if name not in found],
        "unexpected": [name for name in found if name not in shapes and not re.match(unused, name)],
        "wrong shape": [
            f"{name} is {tuple(value.shape)} and not {shapes[name]}"
            for name, value in present.items()
            if value.shape != shapes[name]
        ],
        "not finite": [
            name
            for name, value in present.items()
            if value.shape == shapes[name] and not value.isfinite().all()
        ],
    }
    if text := "; ".join(f"{kind}: {_some(names)}" for kind, names in faults.items() if names):
        raise RetraceError(f"{what} is not the expected network ({text}); use the published file")
    return {
        key: torch.cat([found[name] for name in names]) if len(names) == 3 else found[names[0]]
        for key, names in theirs.items()
    }


def _their_keys(key: str, renames: Renames) -> list[str]:
    for pattern, replacement in renames:
        key = re.sub(pattern, replacement, key)
    return [key.replace("*", part) for part in ("query", "key", "value")] if "*" in key else [key]


def _some(names: Collection[str], most: int = 5) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(list(names)[:most]) + rest


def _download(url: str, path: Path) -> Path:
    if not path.is_file():
        with urllib.request.urlopen(url, timeout=10) as response:
            data = response.read()
        with atomic_path(path) as scratch:
            scratch.write_bytes(data)
    return path

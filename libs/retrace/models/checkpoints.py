"""The tensors in a checkpoint, read without running any code that it holds.

TorchScript files, Lightning checkpoints and state dicts are all a zip of raw storages and one
pickle. Here every class and function which that pickle names is replaced by an inert stand-in.
"""

import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from retrace.errors import RetraceError, describe
from retrace.models.weights import Weights
from retrace.navigation.bundle import MAX_FILE_BYTES

_STORAGES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
}


def read_tensors(path: Path) -> Weights:
    """By dotted name, as the saved module's `state_dict` would give them."""
    try:
        if not zipfile.is_zipfile(path):
            return safetensors.torch.load_file(path)
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_FILE_BYTES:
                raise ValueError(f"it unpacks to over {MAX_FILE_BYTES >> 30} GB")
            saved = _Unpickler(archive).load()
        return dict(_named(saved.get("state_dict", saved), ""))
    except Exception as error:  # A damaged pickle can raise anything.
        raise RetraceError(
            f"cannot read the checkpoint {path} ({describe(error)}); give a TorchScript file, a "
            "Lightning checkpoint, safetensors, or a state dict saved by torch 1.6 or later"
        ) from None


class _Inert(dict[Any, Any]):
    """Stands in for any object. It keeps the items and attributes that it is given."""

    def __init__(self, *_: Any) -> None:
        pass

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)

    def __call__(self, *_: Any) -> "_Inert":
        return self

    append = extend = add = __call__


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        names = [name for name in archive.namelist() if name.partition("/")[2] == "data.pkl"]
        if not names:
            raise ValueError("it is a zip file that torch did not write")
        super().__init__(archive.open(names[0]))
        self._archive, self._folder = archive, names[0].removesuffix(".pkl")
        self._storages: Weights = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, stride, *_: storage.as_strided(
                shape, stride, offset
            )
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch" and name.endswith("Storage"):
            return _STORAGES.get(name, torch.uint8)  # Such as a random state's, which is not used.
        return _Inert

    def persistent_load(self, saved_id: Any) -> Tensor:
        _, dtype, key, *_ = saved_id
        if key not in self._storages:
            data = bytearray(self._archive.read(f"{self._folder}/{key}"))
            self._storages[key] = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0)
        return self._storages[key]


def _named(saved: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Tensor]]:
    for key, value in saved.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, dict):
            yield from _named(value, f"{prefix}{key}.")

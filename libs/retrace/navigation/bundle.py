"""A model on disk: a folder of ONNX graphs, their weights, and `bundle.json` that declares them.

The graphs hold no weights. ONNX Runtime is given those at load, ours from the bundle and the
encoder's from the hub, so the default's bundle is also a checkpoint and carries no one else's work.
The papers' models keep their frozen parts in the bundle too, under the `terms` that it states.
"""

import hashlib
import math
import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, model_validator

from retrace.errors import RetraceError, describe
from retrace.files import FileName, Header, PathLike, Record, atomic_path, refuse_full_folder

SHIPPED = Path(__file__).parent.parent / "shipped"
MANIFEST_FILE = "bundle.json"
WEIGHTS_FILE = "weights.safetensors"
ENCODER_FILE = "encoder.safetensors"
PLACES_FILE = "places.safetensors"
ENCODER_DIR_VARIABLE = "RETRACE_ENCODER_DIR"
MATCHER_PATCH_PX = 16
MAX_FILE_BYTES = 2**30
MAX_STATE_VALUES = 2**24

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Side = Annotated[int, Field(ge=1, le=4096)]
PolicyInput = Literal["tokens", "keyframe_tokens", "hfov_rad", "poses", "features"]


class HubFile(Record):
    repo: str
    revision: str
    file: FileName
    sha256: Sha256


class Subgoals(Record):
    """How a policy that heads for one picture at a time is given them. The matcher has none."""

    node_gap_s: float = Field(gt=0)
    # Of `places.onnx`. Without it, the policy's own temporal distances choose.
    places_px: tuple[Side, Side] | None = None
    controller: Literal["arc", "bearing"] = "arc"  # The second is that of FAINT's authors.


class Manifest(Header):
    architecture: str
    encoder: HubFile | None = None  # Or else its weights are among the bundle's own.
    subgoals: Subgoals | None = None
    design: dict[str, str | int | float] = Field(default_factory=dict)
    terms: str = ""  # What the licences of others' weights in the bundle demand.
    picture_px: tuple[Side, Side]  # Width and height of the encoder's input.
    token_grid: tuple[Side, Side]  # Columns and rows.
    # Keyframes, by arc from the robot.
    window_m: Annotated[tuple[float, ...], Field(min_length=1, max_length=64)]
    policy_inputs: tuple[PolicyInput, ...]
    # Memory: each starts as zeros of this shape, and is replaced by the output `next_NAME`.
    policy_state: dict[str, tuple[NonNegativeInt, ...]] = Field(default_factory=dict)
    # By graph, the weights that it is given at load.
    initialisers: dict[FileName, tuple[str, ...]] = Field(default_factory=dict)
    sha256: dict[FileName, Sha256] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _state_fits_in_memory(self) -> "Manifest":
        if any(math.prod(shape) > MAX_STATE_VALUES for shape in self.policy_state.values()):
            raise ValueError(f"a policy_state has over {MAX_STATE_VALUES:,} values")
        return self

    @model_validator(mode="after")
    def _tokens_tile_the_picture(self) -> "Manifest":
        tiled_px = tuple(MATCHER_PATCH_PX * tokens for tokens in self.token_grid)
        if not self.subgoals and tiled_px != self.picture_px:
            raise ValueError("its token_grid does not fit its picture_px")
        return self


class Bundle:
    """A bundle's folder; by default the model that ships with Retrace."""

    def __init__(self, model: PathLike | None = None) -> None:
        self.folder = SHIPPED if model in (None, "default") else Path(model or "")
        path = self.folder / MANIFEST_FILE
        self._manifest_bytes = _read(path)
        self.manifest = Manifest.parse(self._manifest_bytes, path)
        self.id = hashlib.sha256(self._manifest_bytes).hexdigest()[:16]

    def files(self) -> dict[str, bytes]:
        """Every file by name, each checked against its checksum."""
        listed = {name: self.read(name) for name in self.manifest.sha256}
        return listed | {MANIFEST_FILE: self._manifest_bytes}

    def read(self, name: str) -> bytes:
        if name not in self.manifest.sha256:
            raise RetraceError(f"{self.folder / MANIFEST_FILE} lists no {name}; export it again")
        return _read(self.folder / name, self.manifest.sha256[name])

    def encoder_weights(self) -> bytes:
        """From the bundle, or else a folder that the user names, or else the hub."""
        if (source := self.manifest.encoder) is None:
            return self.read(ENCODER_FILE)
        if ENCODER_FILE in self.manifest.sha256:
            path = self.folder / ENCODER_FILE
        elif folder := os.environ.get(ENCODER_DIR_VARIABLE):
            path = Path(folder) / source.file
        else:
            path = _download(source)
        return _read(path, source.sha256)

    def export(self, out: PathLike) -> Path:
        """Write a copy that holds the encoder too, and so needs no network."""
        files = {name: self.read(name) for name in self.manifest.sha256}
        return write_bundle(out, self.manifest, files | {ENCODER_FILE: self.encoder_weights()})


def write_bundle(out: PathLike, manifest: Manifest, files: dict[str, bytes]) -> Path:
    folder = Path(out)
    refuse_full_folder(folder)
    sums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    text = manifest.model_copy(update={"sha256": sums}).model_dump_json(indent=2) + "\n"
    with atomic_path(folder) as scratch:
        scratch.mkdir()
        for name, data in (files | {MANIFEST_FILE: text.encode()}).items():
            (scratch / name).write_bytes(data)
    return folder


def _read(path: Path, sha256: str | None = None) -> bytes:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise RetraceError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GB for a model")
        data = path.read_bytes()
    except OSError as error:
        raise RetraceError(
            f"cannot read the model file {path} ({describe(error)}); a model is `default`, or a "
            "folder that `retrace train` or `retrace export` wrote"
        ) from None
    if sha256 is not None and hashlib.sha256(data).hexdigest() != sha256:
        raise RetraceError(f"{path} does not match its checksum; delete it and fetch it again")
    return data


def _download(source: HubFile) -> Path:
    import huggingface_hub  # Slow to import, and an exported bundle does without it.

    try:  # At a pinned revision, a cached file is returned without touching the network.
        return Path(
            huggingface_hub.hf_hub_download(source.repo, source.file, revision=source.revision)
        )
    except Exception as error:  # The hub's client passes on the errors of its transport.
        raise RetraceError(
            f"cannot fetch the encoder {source.repo} from huggingface.co ({describe(error)}); put "
            f"its {source.file} in a folder and set {ENCODER_DIR_VARIABLE}, or use a bundle from "
            "`retrace export`"
        ) from None

"""Shards: whole episodes in order, in one safetensors file. And the cache of their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import safetensors.numpy

from retrace.errors import RetraceError, describe
from retrace.files import Header, atomic_path
from retrace.geometry import Array
from retrace.navigation.model import SECTORS, Model
from retrace.routes import pictures
from retrace.sim.scene import Camera


@dataclass(frozen=True)
class Footage:
    """What one camera saw on one drive. Each array has a row for each frame."""

    camera: Camera
    jpegs: Sequence[bytes]
    poses: Array  # world_from_base.
    arcs_m: Array  # Progress along the taught route.
    depths_m: Array  # Point samples on an even grid, float16.
    mounts: Array  # (height_m, pitch_rad, roll_rad), which sway in a hand.
    ranges_m: Array  # To the nearest obstacle in each sector of the picture; NaN if not known.
    is_new: Array  # Whether that obstacle is one that was not there at teaching.


@dataclass(frozen=True)
class Episode:
    taught: Footage  # Keyframes only.
    repeat: Footage
    waypoints: Array  # The oracle's label for each repeat frame.
    commands: Array  # The (speed_m_s, yaw_rate_rad_s) that followed it.
    by_student: Array  # Whether that command was the student's.
    shoved: Array  # Whether the robot was pushed to this frame, so that history starts anew.


class ShardHeader(Header):
    NEWEST_FORMAT = 2
    format_version: int = 2
    world: int
    cameras: tuple[tuple[Camera, Camera], ...]  # Taught and repeat, for each episode.


_DRIVES = ("taught", "repeat")
_PER_FRAME = [field.name for field in fields(Footage)[2:]]
_PER_STEP = [field.name for field in fields(Episode)[2:]]


def mount(camera: Camera) -> Array:
    return np.array([camera.height_m, *np.radians((camera.pitch_deg, camera.roll_deg))], np.float32)


def write_shard(path: Path, world: int, episodes: Sequence[Episode]) -> None:
    arrays: dict[str, Array] = {}
    for index, episode in enumerate(episodes):
        arrays |= {f"{index}.{name}": getattr(episode, name) for name in _PER_STEP}
        for drive in _DRIVES:
            footage, prefix = getattr(episode, drive), f"{index}.{drive}"
            arrays |= {f"{prefix}.{name}": getattr(footage, name) for name in _PER_FRAME}
            arrays[f"{prefix}.jpegs"] = np.frombuffer(b"".join(footage.jpegs), np.uint8)
            arrays[f"{prefix}.jpeg_ends"] = np.cumsum([len(jpeg) for jpeg in footage.jpegs])
    cameras = tuple((episode.taught.camera, episode.repeat.camera) for episode in episodes)
    header = ShardHeader(world=world, cameras=cameras).model_dump_json()
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    with atomic_path(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(arrays, {"header": header}))


def read_shard(path: Path, *, with_jpegs: bool = True) -> list[Episode]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = ShardHeader.parse(file.metadata()["header"], path)

            def footage(prefix: str, camera: Camera) -> Footage:
                jpegs = []
                if with_jpegs:
                    data, ends = (file.get_tensor(f"{prefix}.{n}") for n in ("jpegs", "jpeg_ends"))
                    jpegs = [part.tobytes() for part in np.split(data, ends[:-1])]
                stored = _PER_FRAME if header.format_version > 1 else _PER_FRAME[:3]
                arrays = [file.get_tensor(f"{prefix}.{name}") for name in stored]
                if header.format_version == 1:
                    unknown = np.full((len(arrays[0]), SECTORS), np.nan, np.float16)
                    arrays += [np.tile(mount(camera), (len(unknown), 1)), unknown, unknown > 0]
                return Footage(camera, jpegs, *arrays)

            return [
                Episode(
                    footage(f"{index}.taught", taught),
                    footage(f"{index}.repeat", repeat),
                    *(file.get_tensor(f"{index}.{name}") for name in _PER_STEP),
                )
                for index, (taught, repeat) in enumerate(header.cameras)
            ]
    except (OSError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise RetraceError(
            f"cannot read the shard {path} ({describe(error)}); delete it and resume the run"
        ) from None


def count_samples(shard: Path) -> int:
    return sum(len(episode.waypoints) for episode in read_shard(shard, with_jpegs=False))


def count_frames(shard: Path) -> int:
    """Taught and repeated together."""
    episodes = read_shard(shard, with_jpegs=False)
    return sum(len(episode.taught.poses) + len(episode.repeat.poses) for episode in episodes)


@dataclass(frozen=True)
class TokenCache:
    """A shard's tokens, by episode and taught before repeat. Deleting it loses only time."""

    folder: Path
    budget_bytes: int

    def room_bytes(self) -> int:
        return self.budget_bytes - sum(file.stat().st_size for file in self.folder.glob("*/*.npy"))

    def put(self, shard: Path, model: Model, tokens: Array) -> None:
        if self.budget_bytes and tokens.nbytes <= self.room_bytes():
            with atomic_path(self.path(shard, model)) as scratch, scratch.open("wb") as file:
                np.save(file, _halved(tokens))

    def get(self, shard: Path, model: Model) -> Array:
        try:
            return np.asarray(np.load(self.path(shard, model), allow_pickle=False))
        except (OSError, ValueError, EOFError):
            drives = [getattr(episode, drive) for episode in read_shard(shard) for drive in _DRIVES]
            tokens = np.concatenate([encode_jpegs(model, drive.jpegs) for drive in drives])
            self.put(shard, model, tokens)
            return _halved(tokens)

    def path(self, shard: Path, model: Model) -> Path:
        return self.folder / model.encoder_hash / f"{shard.stem}.npy"


def _halved(tokens: Array) -> Array:
    return tokens.astype(np.float16) if tokens.dtype == np.float32 else tokens


def encode_jpegs(model: Model, jpegs: Sequence[bytes]) -> Array:
    """Tokens always come from the stored pictures, so that a lost cache comes back the same."""
    batches = (jpegs[start : start + 8] for start in range(0, len(jpegs), 8))
    return np.concatenate([model.encode([pictures.decode(j) for j in batch]) for batch in batches])

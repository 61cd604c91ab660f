"""Shards: whole episodes in order, in one safetensors file. And the cache of their tokens."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np

from retrace.arrays import checksum, load_arrays, save_arrays
from retrace.files import Header, atomic_path, reading
from retrace.geometry import Array
from retrace.navigation.control import WAYPOINTS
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
_ROW_SHAPES = {
    **dict.fromkeys(("poses", "mounts"), (3,)),
    **dict.fromkeys(("ranges_m", "is_new"), (SECTORS,)),
    "waypoints": (WAYPOINTS, 3),
    "commands": (2,),
}
_FLAGS = ("is_new", "by_student", "shoved")
_FINITE = ("poses", "arcs_m", "mounts", "waypoints")
_FIX = "delete it and resume the run"
_TALLY_BYTES = 2**16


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
    save_arrays(path, ShardHeader(world=world, cameras=cameras), arrays)


def read_shard(path: Path, *, with_jpegs: bool = True) -> list[Episode]:
    header, arrays = load_arrays(path, ShardHeader, _FIX, skip=() if with_jpegs else (".jpegs",))

    def rows(prefix: str, names: Sequence[str], count: int) -> list[Array]:
        return [_checked(name, arrays.pop(f"{prefix}.{name}"), count) for name in names]

    def footage(prefix: str, camera: Camera) -> Footage:
        jpegs, count = [], len(ends := arrays.pop(f"{prefix}.jpeg_ends"))
        if with_jpegs:
            data = arrays.pop(f"{prefix}.jpegs")
            if data.dtype != np.uint8 or data.shape != (ends[-1],) or (ends[1:] <= ends[:-1]).any():
                raise ValueError("its pictures do not end where it says")
            jpegs = [part.tobytes() for part in np.split(data, ends[:-1])]
        if header.format_version > 1:
            return Footage(camera, jpegs, *rows(prefix, _PER_FRAME, count))
        unknown = np.full((count, SECTORS), np.nan, np.float16)
        absent = [np.tile(mount(camera), (count, 1)), unknown, unknown > 0]
        return Footage(camera, jpegs, *rows(prefix, _PER_FRAME[:3], count), *absent)

    with reading(path, _FIX):
        episodes = []
        for index, cameras in enumerate(header.cameras):
            taught, repeat = map(footage, (f"{index}.{drive}" for drive in _DRIVES), cameras)
            steps = rows(str(index), _PER_STEP, len(repeat.poses))
            episodes.append(Episode(taught, repeat, *steps))
        if arrays:
            raise ValueError(f"{min(arrays)} belongs to no episode")
    return episodes


def _checked(name: str, array: Array, count: int) -> Array:
    row = array.shape[-2:] if name == "depths_m" else _ROW_SHAPES.get(name, ())
    kind = "b" if name in _FLAGS else "f"
    if not array.size or (array.shape, array.dtype.kind) != ((count, *row), kind):
        raise ValueError(f"{name} is {array.dtype} of shape {array.shape}, for {count} frames")
    if name in _FINITE and not np.isfinite(array).all():
        raise ValueError(f"{name} is not finite")
    return array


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
        used = self._tally.stat().st_size if self._tally.exists() else 0
        return self.budget_bytes - used * _TALLY_BYTES

    def count(self, path: Path) -> None:
        """Take a new file from the room. The tally is a length, so processes need no lock."""
        with suppress(OSError), self._tally.open("ab") as tally:
            tally.write(bytes(-(-path.stat().st_size // _TALLY_BYTES)))

    def recount(self) -> None:
        """Files may have been deleted, or written twice. Call it while no worker runs."""
        self._tally.unlink(missing_ok=True)
        for path in self.folder.glob("*/*.npy"):
            self.count(path)

    def put(self, shard: Path, model: Model, tokens: Array) -> None:
        if (tokens := _halved(tokens)).nbytes <= self.room_bytes():
            with (
                atomic_path(path := self.path(shard, model)) as scratch,
                scratch.open("wb") as file,
            ):
                np.save(file, tokens)
                file.write(_trailer(tokens))
            self.count(path)

    def get(self, shard: Path, model: Model) -> Array:
        # Whatever is wrong with the file, the pictures are still there.
        with suppress(Exception), self.path(shard, model).open("rb") as file:
            tokens: Array = np.load(file, allow_pickle=False)
            # Early files have no checksum.
            if file.read() in (b"", _trailer(tokens)) and len(tokens) == count_frames(shard):
                return tokens
        drives = [getattr(episode, drive) for episode in read_shard(shard) for drive in _DRIVES]
        with reading(shard, _FIX):
            tokens = np.concatenate([encode_jpegs(model, drive.jpegs) for drive in drives])
        self.put(shard, model, tokens)
        return _halved(tokens)

    @property
    def _tally(self) -> Path:
        return self.folder / "tally"

    def path(self, shard: Path, model: Model) -> Path:
        return self.folder / model.encoder_hash / f"{shard.stem}.npy"


def _trailer(tokens: Array) -> bytes:
    return checksum(tokens).to_bytes(4, "little")


def _halved(tokens: Array) -> Array:
    return tokens.astype(np.float16) if tokens.dtype == np.float32 else tokens


def encode_jpegs(model: Model, jpegs: Sequence[bytes]) -> Array:
    """Tokens always come from the stored pictures, so that a lost cache comes back the same."""
    batches = (jpegs[start : start + 8] for start in range(0, len(jpegs), 8))
    return np.concatenate([model.encode([pictures.decode(j) for j in batch]) for batch in batches])

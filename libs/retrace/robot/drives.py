"""Run logs: MCAP with JSON messages, in Foxglove's schemas where it has one.

A log holds every call that the navigator got, and the very pictures, so a replay is exact. Beside
it lies a small JSON file that says how the run ended.
"""

import base64
import io
import itertools
import json
import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from mcap.records import Channel, Header, Message, Metadata
from mcap.stream_reader import StreamReader
from mcap.writer import MCAP0_MAGIC, CompressionType, Writer
from pydantic import Field

from retrace import files
from retrace.errors import RetraceError, describe
from retrace.geometry import Array
from retrace.navigation.control import RobotProfile, Twist
from retrace.navigation.navigator import State, Step
from retrace.routes import pictures

LIBRARY = "retrace"
PARTS = 4  # A run is cut into files of this share of the budget, so that the oldest can go.
MAX_RECORD_BYTES = 2**26
STEP_KEYS = ("state", "taught_frame", "confidence", "speed_m_s", "yaw_rate_rad_s", "reason")


def _object(**properties: Any) -> dict[str, Any]:
    typed = {k: {"type": v} if isinstance(v, str) else v for k, v in properties.items()}
    return {"type": "object", "properties": typed}


_STAMPED = {"timestamp": _object(sec="integer", nsec="integer"), "frame_id": "string"}
_TWIST = {"speed_m_s": "number", "yaw_rate_rad_s": "number"}
_POSE = _object(
    position=_object(**dict.fromkeys("xyz", "number")),
    orientation=_object(**dict.fromkeys("xyzw", "number")),
)
_BYTES = {"type": "string", "contentEncoding": "base64"}
CHANNELS = {
    "camera": ("foxglove.CompressedImage", _object(**_STAMPED, data=_BYTES, format="string")),
    "waypoints": (
        "foxglove.PosesInFrame",
        _object(**_STAMPED, poses={"type": "array", "items": _POSE}),
    ),
    "step": (
        "retrace.Step",
        _object(
            **_TWIST,
            **dict.fromkeys(("state", "reason"), "string"),
            **dict.fromkeys(("time_s", "age_s", "tick_s", "confidence"), "number"),
            taught_frame="integer",
            missed="boolean",
            stage="string",
        ),
    ),
    "cmd_vel": ("retrace.Twist", _object(**_TWIST)),
}


class Drive(files.Header):
    """What a run was asked to do, and how it ended. Until it does, this says that it broke off."""

    route: str
    route_id: str
    model: str
    robot: RobotProfile
    hfov_deg: float | None = None
    start_frame: int | None = None
    goal_frame: int | None = None
    reverse: bool = False
    part: int = 0
    state: str = "interrupted"
    reason: str = "the program was killed or the power failed, or the run is still under way"


class _LoggedStep(files.Record):
    state: State
    reason: str
    taught_frame: int | None = Field(default=None, ge=0, lt=2**53)
    confidence: float
    speed_m_s: float
    yaw_rate_rad_s: float
    time_s: float
    age_s: float
    tick_s: float
    missed: bool
    stage: str = ""


class DriveLog:
    """A full disk ends the log and not the run. Use it from one thread."""

    def __init__(self, folder: Path, drive: Drive, budget_bytes: int) -> None:
        self._folder, self._drive, self._budget_bytes = folder, drive, budget_bytes
        self._epoch_s = time.time() - time.monotonic()
        self._file: BinaryIO | None = None
        files.make_folder(folder)
        try:
            self._begin()
        except OSError as error:
            raise RetraceError(f"cannot record the run in {folder}: {describe(error)}") from None

    def step(
        self,
        step: Step,
        jpeg: bytes | None,
        time_s: float,
        age_s: float,
        tick_s: float,
        stage: str = "",
    ) -> None:
        """Without a picture, it was a call of `miss`. `stage` is what the run knows is at fault."""
        if jpeg is not None:
            self._add("camera", time_s, data=base64.b64encode(jpeg).decode(), format="jpeg")
            self._add("waypoints", time_s, poses=_poses(step.waypoints))
        values = {key: value for key in STEP_KEYS if (value := getattr(step, key)) is not None}
        self._add(
            "step",
            time_s,
            **values,
            time_s=time_s,
            age_s=age_s,
            tick_s=tick_s,
            missed=not jpeg,
            stage=stage,
        )
        if self._file and self._file.tell() > self._budget_bytes / PARTS:
            self.close("continued", "the next log carries on")
            self._drive = self._drive.model_copy(update={"part": self._drive.part + 1})
            with suppress(OSError, RetraceError):
                self._begin()

    def sent(self, twist: Twist, time_s: float) -> None:
        self._add("cmd_vel", time_s, speed_m_s=twist[0], yaw_rate_rad_s=twist[1])

    def close(self, state: str, reason: str) -> None:
        ended = self._drive.model_copy(update={"state": state, "reason": reason}).model_dump_json()
        file, self._file = self._file, None
        with suppress(OSError, RetraceError):
            files.write_text(self.path.with_suffix(".json"), ended)
        with suppress(OSError):
            if file:
                with file:
                    self._writer.add_metadata(LIBRARY, {"drive": ended})
                    self._writer.finish()  # type: ignore[no-untyped-call]

    def _begin(self) -> None:
        # Numbered, as a robot with no battery for its clock starts every day in 1970.
        logs = _logs(self._folder)
        number = int(logs[-1].name[:6]) + 1 if logs else 1
        room_bytes = self._budget_bytes * (PARTS - 1) / PARTS - 2**18
        sizes = itertools.accumulate(max(log.stat().st_size, 2**16) for log in reversed(logs))
        for log, total_bytes in list(zip(reversed(logs), sizes, strict=True)):
            if total_bytes > room_bytes:
                log.unlink()
                log.with_suffix(".json").unlink(missing_ok=True)
        self.path = self._folder / f"{number:06d}-{time.strftime('%Y%m%d-%H%M%S')}.mcap"
        files.write_text(self.path.with_suffix(".json"), self._drive.model_dump_json())
        self._file = self.path.open("xb")
        # Small chunks, as a kill loses the one being filled.
        self._writer = Writer(
            self._file, chunk_size=2**17, compression=CompressionType.NONE, enable_data_crcs=True
        )
        self._writer.start(library=LIBRARY)
        self._writer.add_metadata(LIBRARY, {"drive": self._drive.model_dump_json()})
        self._channels = {}
        for topic, (name, schema) in CHANNELS.items():
            schema_id = self._writer.register_schema(
                name, "jsonschema", json.dumps(schema).encode()
            )
            self._channels[topic] = self._writer.register_channel(f"/{topic}", "json", schema_id)

    def _add(self, topic: str, time_s: float, /, **values: Any) -> None:
        if self._file is None:
            return
        time_ns = max(0, int((self._epoch_s + time_s) * 1e9))
        if topic in ("camera", "waypoints"):
            seconds, nanoseconds = divmod(time_ns, 10**9)
            values |= {"timestamp": {"sec": seconds, "nsec": nanoseconds}, "frame_id": "base_link"}
        try:
            self._writer.add_message(
                self._channels[topic], time_ns, json.dumps(values).encode(), time_ns
            )
        except OSError as error:
            logging.getLogger("retrace").warning("The run log ends here: %s", describe(error))
            with suppress(OSError):
                self._file.close()
            self._file = None


def list_drives(folder: Path) -> list[tuple[Path, Drive]]:
    """Oldest first."""
    drives = []
    for log in _logs(folder):
        note = log.with_suffix(".json")
        try:
            drives.append((log, Drive.read(note)))
        except RetraceError as error:
            logging.getLogger("retrace").warning("Passing over %s: %s", log, describe(error))
    return drives


def is_drive_log(path: object) -> bool:
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
        return False
    with suppress(Exception), _Log(path) as file:  # Whatever else it is, others will say.
        header = next(StreamReader(file, record_size_limit=MAX_RECORD_BYTES).records)
        return isinstance(header, Header) and header.library == LIBRARY
    return False


def read_log(path: Path) -> Iterator[tuple[str, Any]]:
    """In order: ("camera", a picture), ("step", its values), and ("drive", Drive) at each end."""
    topics = {}
    with files.reading(path, "it is damaged, so copy it again"), _Log(path) as file:
        for record in _records(file):
            if isinstance(record, Channel):
                topics[record.id] = record.topic
            elif isinstance(record, Metadata) and record.name == LIBRARY:
                yield "drive", Drive.parse(record.metadata["drive"], path)
            elif isinstance(record, Message) and topics[record.channel_id] == "/camera":
                yield "camera", pictures.decode(base64.b64decode(json.loads(record.data)["data"]))
            elif isinstance(record, Message) and topics[record.channel_id] == "/step":
                yield "step", _LoggedStep(**json.loads(record.data)).model_dump()


class _Log(io.BufferedReader):
    """A damaged length would otherwise ask for gigabytes."""

    def __init__(self, path: files.PathLike) -> None:
        super().__init__(io.FileIO(path))

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size and min(size, MAX_RECORD_BYTES))


def _records(file: BinaryIO) -> Iterator[object]:
    """A log that a kill cut short is read up to the cut."""
    try:
        yield from StreamReader(file, False, False, True, MAX_RECORD_BYTES).records
    except Exception:  # The reader passes on whatever damage trips.
        stopped_early = file.read(1)
        file.seek(-len(MCAP0_MAGIC), os.SEEK_END)
        if stopped_early or file.read() == MCAP0_MAGIC:  # Only a whole log ends so.
            raise


def _logs(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{'[0-9]' * 6}-*.mcap"))


def _poses(waypoints: Array) -> list[dict[str, Any]]:
    return [
        {
            "position": {"x": x_m, "y": y_m, "z": 0},
            "orientation": {"x": 0, "y": 0, "z": math.sin(yaw / 2), "w": math.cos(yaw / 2)},
        }
        for x_m, y_m, yaw in waypoints.round(4).tolist()
    ]

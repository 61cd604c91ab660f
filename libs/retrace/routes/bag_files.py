"""The files of a ROS 1 or ROS 2 bag, as topics and messages."""

import io
import logging
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PosixPath
from typing import Any, NamedTuple
from urllib.parse import quote

from mcap import records
from mcap.exceptions import McapError
from mcap.stream_reader import StreamReader
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from retrace.errors import RetraceError, describe
from retrace.routes import folders

MCAP_MAGIC = b"\x89MCAP0\r\n"  # At both ends of a file that was closed.

log = logging.getLogger(__name__)


class Topic(NamedTuple):
    topic: str
    msgtype: str
    msgcount: int


class Bag:
    """Open until `stack` closes."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._path = path = path.parent if path.name == "metadata.yaml" else path
        ros1 = path.is_file() and path.suffix.lower() not in folders.ROS2_SUFFIXES
        self._parts: list[Any] = (
            [stack.enter_context(rosbag1.Reader(path))]
            if ros1
            else [_open_ros2(part, stack) for part in _ros2_parts(path)]
        )
        # The messages we read are the same in every release, and Humble's bags do not define them.
        types = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)
        self._deserialize = types.deserialize_ros1 if ros1 else types.deserialize_cdr

    def counts(self, *msgtypes: str) -> Counter[str]:
        """How many messages each topic of these types has, if it has any."""
        counts: Counter[str] = Counter()
        for part in self._parts:
            for connection in part.connections:
                if connection.msgtype in msgtypes:
                    counts[connection.topic] += connection.msgcount
        return +counts

    def choose(self, counts: Counter[str], wanted: str | None, unit: str, option: str) -> str:
        """The wanted topic among `counts`, or else the only one."""
        found = [name for name in counts if wanted is None or name.strip("/") == wanted.strip("/")]
        if len(found) == 1:
            return found[0]
        cause = f"{unit} on several topics" if wanted is None else f"no {unit} on {wanted}"
        listed = ", ".join(f"{name} ({count} {unit})" for name, count in sorted(counts.items()))
        raise RetraceError(f"{self._path} has {cause}; choose one with {option}: {listed}")

    def messages(self, topic: str) -> Iterator[tuple[Any, float]]:
        """Each message of a topic with headers, and the time in seconds that it tells of."""
        last_stamp_s = delay_s = 0.0
        for part in self._parts:
            if connections := [each for each in part.connections if each.topic == topic]:
                for connection, recorded_ns, data in part.messages(connections):
                    message: Any = self._deserialize(data, connection.msgtype)
                    # The header says when, unless the driver leaves it as it was.
                    stamp_s = message.header.stamp.sec + message.header.stamp.nanosec / 1e9
                    if stamp_s not in (0, last_stamp_s):
                        last_stamp_s, delay_s = stamp_s, recorded_ns / 1e9 - stamp_s
                    yield message, recorded_ns / 1e9 - delay_s


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong inside is put down to the bag."""
    try:
        yield
    except RetraceError:
        raise
    except Exception as error:  # Damage surfaces from SQLite, YAML, three codecs and struct alike.
        raise RetraceError(
            f"the bag {path} is truncated, damaged or unreadable ({describe(error)}); copy it "
            "again, or mend it with `rosbag reindex` (ROS 1) or `ros2 bag reindex`"
        ) from None


def _ros2_parts(path: Path) -> list[Path]:
    """A recorder that is killed writes no metadata.yaml, so then its files are read one by one."""
    files = folders.files_in(path, folders.ROS2_SUFFIXES) if path.is_dir() else [path]
    for file in files:
        journal = Path(f"{file}-wal")
        if journal.exists() and journal.stat().st_size:
            raise RetraceError(
                f"the end of the recording is still in {journal}; stop the recorder, then run "
                f"`sqlite3 {file.name} 'PRAGMA wal_checkpoint'` in that folder"
            )
    return (
        [path]
        if not files or (path / "metadata.yaml").exists()
        else folders.in_natural_order(files)
    )


def _open_ros2(path: Path, stack: ExitStack) -> Any:
    # Beside a metadata.yaml the recorder did finish, so a file with no end is a bad copy.
    if path.is_file() and path.suffix == ".mcap" and not path.with_name("metadata.yaml").exists():
        with path.open("rb") as file:
            start = file.read(len(MCAP_MAGIC))
            file.seek(-len(start), 2)
            if start == MCAP_MAGIC != file.read():
                log.warning(
                    "%s is cut short; using it up to the cut, so check the route's end", path
                )
                return _UnfinishedMcap(path)
    return stack.enter_context(rosbag2.Reader(_UriPath(path)))


class _UriPath(PosixPath):
    """rosbags formats a path into an SQLite URI as it is, where ?, # and % mean something."""

    def __format__(self, spec: str) -> str:
        return quote(bytes(self))


class _UnfinishedMcap:
    """Reads like a rosbags reader, but from the front, as the index at the back is missing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        counts = Counter((topic, msgtype) for topic, msgtype, _ in self._scan())
        self.connections = [Topic(*key, count) for key, count in counts.items()]

    def messages(self, connections: Sequence[Topic]) -> Iterator[tuple[Topic, int, bytes]]:
        for topic, _, message in self._scan():
            if topic == connections[0].topic:
                yield connections[0], message.log_time, message.data

    def _scan(self) -> Iterator[tuple[str, str, records.Message]]:
        schemas: dict[int, str] = {}
        channels: dict[int, tuple[str, str]] = {}
        with _ExactFile(self._path) as file, suppress(EOFError, McapError, struct.error):
            for record in StreamReader(file).records:
                if isinstance(record, records.Schema):
                    schemas[record.id] = record.name
                elif isinstance(record, records.Channel):
                    channels[record.id] = record.topic, schemas.get(record.schema_id, "")
                elif isinstance(record, records.Message):
                    yield *channels[record.channel_id], record


class _ExactFile(io.BufferedReader):
    """Fails on a short read, which the mcap library would pass on as half a message."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if len(data) < (size or 0):
            raise EOFError
        return data

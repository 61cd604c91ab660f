"""Files to and from a container, running or not, as the tar archives that the engine takes."""

import io
import shutil
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO

from docker.errors import NotFound
from tqdm import tqdm

from retrace.errors import ExistsError, NotFoundError, UnavailableError, describe
from retrace.files import atomic_path, checked_name, make_folder
from retrace.routes.route import Route
from retrace_services.deploy.engine import FAILURES, Engine

HOME = "/data"  # RETRACE_HOME in the container: a volume, which outlives it.
_USER = 10001  # The image's.
_KEPT = {"routes": ".route", "drives": ".mcap"}


def read_routes(paths: Sequence[Path]) -> dict[str, bytes]:
    """Route files, and those in folders, checked, by their paths under HOME."""
    routes: dict[str, bytes] = {}
    for path in paths:
        files = sorted(path.glob("*.route")) if path.is_dir() else [path]
        if not files:
            raise NotFoundError(f"{path} holds no .route file; `retrace teach` makes one")
        for file in files:
            Route.load(file)
            name, data = checked_name(file.name.removesuffix(".route"), "route"), file.read_bytes()
            if routes.setdefault(f"routes/{name}.route", data) != data:
                raise ExistsError(f"two different routes are named {name}; rename {file}")
    return routes


def put(engine: Engine, container: str, folder: str, files: dict[str, bytes]) -> None:
    """Write files by their paths under a folder that exists, as the image's user."""
    parents = {str(parent) for name in files for parent in PurePosixPath(name).parents[:-1]}
    with tempfile.TemporaryFile() as stream:
        with tarfile.open(fileobj=stream, mode="w") as archive:
            for name in (*sorted(parents), *files):  # An unlisted parent would be root's.
                member, data = tarfile.TarInfo(name), files.get(name, b"")
                member.uid = member.gid = _USER
                member.size, member.mtime = len(data), int(time.time())
                if name in parents:
                    member.type, member.mode = tarfile.DIRTYPE, 0o755
                archive.addfile(member, io.BytesIO(data))
        stream.seek(0)
        engine.put_archive(container, folder, stream)


def read(engine: Engine, container: str, path: str) -> bytes | None:
    return next((file.read() for _, file in _files(engine, container, path)), None)


def copy_back(engine: Engine, container: str, out: Path, *, force: bool) -> dict[str, list[str]]:
    """Copy routes and run logs. Return their names: `copied`, `unchanged`, or `kept` as we had."""
    make_folder(out)
    outcome: dict[str, list[str]] = {"copied": [], "unchanged": [], "kept": []}
    for folder, suffix in _KEPT.items():
        for name, file in _files(engine, container, f"{HOME}/{folder}", scratch=out):
            path = PurePosixPath(name)
            if path.parts != (folder, path.name) or path.suffix != suffix:
                continue  # Not ours, and perhaps a way out of the folder.
            target, result = out / path, "copied"
            if target.is_file() and _same(file, target):
                result = "unchanged"
            elif target.exists() and not force:
                result = "kept"
            else:
                file.seek(0)
                with atomic_path(target) as scratch, scratch.open("wb") as stream:
                    shutil.copyfileobj(file, stream)
            outcome[result].append(str(path))
    return outcome


def _same(theirs: IO[bytes], path: Path) -> bool:
    with suppress(OSError), path.open("rb") as ours:
        while (block := theirs.read(2**20)) == ours.read(2**20):
            if not block:
                return True
    return False


def _files(
    engine: Engine, container: str, path: str, scratch: Path | None = None
) -> Iterator[tuple[str, IO[bytes]]]:
    """The plain files at or under a path: no links. With `scratch`, it may be large and slow."""
    try:
        chunks, _ = engine.get_archive(container, path)
    except NotFound:
        return
    try:
        with tempfile.TemporaryFile(dir=scratch) as stream:
            with tqdm(desc=path, unit="B", unit_scale=True, disable=not scratch) as progress:
                for chunk in chunks:
                    progress.update(stream.write(chunk))
            stream.seek(0)
            with tarfile.open(fileobj=stream, mode="r:") as archive:
                for member in archive.getmembers():
                    if member.isfile() and (file := archive.extractfile(member)):
                        yield member.name, file
    except FAILURES:
        raise
    except (tarfile.TarError, OSError) as error:
        raise UnavailableError(
            f"cannot copy {path} ({describe(error)}); check the free disk here, and try again"
        ) from None

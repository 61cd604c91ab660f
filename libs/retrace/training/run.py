"""A run's folder: its log, its checkpoint, and where shards and models go."""

import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from retrace.errors import LimitError, RetraceError
from retrace.files import atomic_path, reading, write_text
from retrace.resuming import held, refuse_changed
from retrace.training.log import LOG_FILE, REMOTE_NAME_FILE, RunLog
from retrace.training.recipes import Recipe

SHARD_BYTES_PER_EPISODE, TOKEN_BYTES_PER_EPISODE = 1_200_000, 1_200_000


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.tokens, self.final_model = path / "tokens", path / "model"
        self._log, self._checkpoint = path / LOG_FILE, path / "checkpoint.pt"

    def shard(self, round_index: int, index: int) -> Path:
        return self.path / "shards" / f"{round_index:02d}-{index:05d}.shard"

    def model(self, finished_rounds: int) -> Path:
        return self.path / "rounds" / f"{finished_rounds:02d}"

    @contextmanager
    def claimed(self, recipe: Recipe) -> Iterator[None]:
        """Hold the folder against a second trainer. It must be new, empty, or this recipe's run."""
        if (self.path / REMOTE_NAME_FILE).exists():
            raise RetraceError(
                f"{self.path} holds a remote run; add --remote, or name a new folder"
            )
        with held(self.path, self._log):
            if not self._log.is_file():
                write_text(self._log, RunLog(recipe=recipe).model_dump_json(indent=2))
            begun = RunLog.read(self._log).recipe
            refuse_changed(self.path, begun.lasting(), recipe.lasting())
            yield

    def check_room(self, episodes: int, cache_bytes: int) -> None:
        """Refuse now what would fill the disk in an hour."""
        needed = episodes * SHARD_BYTES_PER_EPISODE
        needed += min(cache_bytes, episodes * TOKEN_BYTES_PER_EPISODE)
        free = shutil.disk_usage(self.path).free
        if needed > free:
            raise LimitError(
                f"the run needs about {needed / 1e9:.1f} GB more in {self.path}, which has "
                f"{free / 1e9:.1f} GB free; make room, or lower --worlds or --cache-gb"
            )

    def save(self, log: RunLog, learner_state: dict[str, Any]) -> None:
        """The checkpoint holds the log too, so that the two can never disagree."""
        with atomic_path(self._checkpoint) as scratch, scratch.open("wb") as file:
            torch.save({"log": log.model_dump_json(), "learner": learner_state}, file)
        write_text(self._log, log.model_dump_json(indent=2))

    def load(self, restore: Callable[[dict[str, Any]], None]) -> RunLog | None:
        """Give `restore` the learner's state, if there is a checkpoint."""
        if not self._checkpoint.exists():
            return None
        with reading(self._checkpoint, "it is damaged, so train into a new folder"):
            with zipfile.ZipFile(
                self._checkpoint
            ) as file:  # torch writes checksums, and reads none.
                if entry := file.testzip():
                    raise ValueError(f"{entry} does not match its checksum")
            saved = torch.load(self._checkpoint, map_location="cpu", weights_only=True)
            restore(saved["learner"])
            return RunLog.parse(saved["log"], self._checkpoint)

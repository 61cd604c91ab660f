"""Immutable model versions, and tags that move.

In the store: `bundles/ID/FILE`, then `versions/ID`, whose arrival makes the version exist;
`scores/ID`; and `tags/NAME`. One process writes them.
"""

import re
import threading
import time
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field
from scipy.stats import binomtest

from retrace.errors import NotFoundError, RetraceError, StateError
from retrace.files import FileName, Header, Share, checked_name
from retrace.navigation.bundle import Bundle
from retrace.registry.store import Store

BEST = "best"
TAG_HISTORY = 100
ID_PATTERN = "^[0-9a-f]{16}$"
Id = Annotated[str, Field(pattern=ID_PATTERN)]


class Score(Header):
    """Camera-only figures on validation worlds."""

    routes: int = Field(gt=0, lt=2**31)
    success: Share = 0.0
    spl: Share = 0.0
    collision: Share = 0.0
    false_arrival: Share = 0.0

    def beats(self, other: "Score") -> bool:
        """By the success that each can vouch for, so two lucky routes do not beat 99 of 100."""
        return self._rank() > other._rank()

    def _rank(self) -> tuple[float, float]:
        test = binomtest(round(self.success * self.routes), self.routes)
        return test.proportion_ci(method="wilson").low, self.spl


class Version(Header):
    id: Id
    files: tuple[FileName, ...] = Field(min_length=1)
    recipe: dict[str, Any]
    parent: str
    created_s: float = Field(ge=0, lt=2**33)  # Unix time.

    @classmethod
    def stored(cls, store: Store, key: str, identity: str) -> "Version":
        if (version := cls.parse(store.get(key), key)).id != identity:
            raise RetraceError(f"{key} is damaged, as it describes {version.id}; restore it")
        return version


class _Tag(Header):
    history: tuple[Id, ...] = Field(min_length=1)  # The last is where it points now.


class Registry:
    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.RLock()

    def add(self, bundle: Bundle, recipe: dict[str, Any], parent: str = "") -> Version:
        files, parent = bundle.files(), parent and self.get(parent).id
        with self._lock:
            if not self._store.exists(f"versions/{bundle.id}"):
                for name, data in files.items():
                    self._store.put(f"bundles/{bundle.id}/{name}", data)
                version = Version(
                    id=bundle.id,
                    files=tuple(files),
                    recipe=recipe,
                    parent=parent,
                    created_s=time.time(),
                )
                self._write(f"versions/{bundle.id}", version)
        return self.get(bundle.id)

    def get(self, model: str) -> Version:
        """By id or by tag."""
        history = self._history(checked_name(model, "model"))
        identity = history[-1] if history else model
        if self._store.exists(key := f"versions/{identity}"):
            return Version.stored(self._store, key, identity)
        if history:
            raise RetraceError(f"tags/{model} points at {identity}, which is gone; move the tag")
        raise NotFoundError(f"the registry has no model {model!r}; see `retrace models list`")

    def versions(self) -> list[Version]:
        return sorted(map(self.get, self._store.names("versions")), key=lambda v: v.created_s)

    def files(self, version: Version) -> Iterator[tuple[str, bytes]]:
        return ((name, self._store.get(f"bundles/{version.id}/{name}")) for name in version.files)

    def score(self, version: Version) -> Score | None:
        key = f"scores/{version.id}"
        return Score.parse(self._store.get(key), key) if self._store.exists(key) else None

    def record_score(self, model: str, score: Score) -> Version:
        """A version keeps its first score, so measuring again until it is lucky gains nothing."""
        with self._lock:
            version = self.get(model)
            if self.score(version) is None:
                # The tag first: if this is cut short, a second call does both.
                if self._would_be_best(score):
                    self._move(BEST, version)
                self._write(f"scores/{version.id}", score)
            return version

    def tags(self) -> dict[str, str]:
        return {tag: self._history(tag)[-1] for tag in self._store.names("tags")}

    def set_tag(self, tag: str, model: str) -> Version:
        if re.fullmatch(ID_PATTERN, checked_name(tag, "tag")):
            raise RetraceError(f"the tag {tag} would hide a version's id; choose a word")
        with self._lock:
            version = self.get(model)
            if tag == BEST and not self._would_be_best(self.score(version)):
                raise StateError(
                    f"`{BEST}` moves only to a better score, and {version.id} has none; "
                    "use another tag, or `retrace models rollback`"
                )
            self._move(tag, version)
            return version

    def roll_back(self, tag: str) -> Version:
        with self._lock:
            history = self._history(checked_name(tag, "tag"))
            if len(history) < 2:
                kind = StateError if history else NotFoundError
                raise kind(f"the tag {tag!r} has no earlier version; see `retrace models list`")
            self._write(f"tags/{tag}", _Tag(history=history[:-1]))
            return self.get(tag)

    def _would_be_best(self, score: Score | None) -> bool:
        to_beat = self.score(self.get(BEST)) if self._history(BEST) else None
        return score is not None and (to_beat is None or score.beats(to_beat))

    def _move(self, tag: str, version: Version) -> None:
        history = self._history(tag)
        if history[-1:] != (version.id,):
            self._write(f"tags/{tag}", _Tag(history=(*history[-TAG_HISTORY:], version.id)))

    def _history(self, tag: str) -> tuple[str, ...]:
        key = f"tags/{tag}"
        return _Tag.parse(self._store.get(key), key).history if self._store.exists(key) else ()

    def _write(self, key: str, record: Header) -> None:
        self._store.put(key, record.model_dump_json().encode())

"""What adaptations made: a pose corrector, its figures and its report, named by their content.

In the store: `adaptations/ID/FILE`, then `adaptations/ID/version`, whose arrival makes it exist.
"""

import hashlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

from retrace.errors import NotFoundError
from retrace.files import checked_name
from retrace.registry.store import Store
from retrace.registry.versions import Version


def add(store: Store, files: Mapping[str, bytes], recipe: dict[str, Any]) -> str:
    identity = hashlib.sha256(b"".join(files.values())).hexdigest()[:16]
    if not store.exists(key := f"adaptations/{identity}/version"):
        for name, data in files.items():
            store.put(f"adaptations/{identity}/{name}", data)
        version = Version(
            id=identity, files=tuple(files), recipe=recipe, parent="", created_s=time.time()
        )
        store.put(key, version.model_dump_json().encode())
    return identity


def versions(store: Store) -> list[Version]:
    """Oldest first."""
    found = (_version(store, identity) for identity in store.names("adaptations"))
    return sorted(filter(None, found), key=lambda version: version.created_s)


def files(store: Store, identity: str) -> Iterator[tuple[str, bytes]]:
    if not (version := _version(store, checked_name(identity, "result"))):
        raise NotFoundError(
            f"the registry has no adaptation {identity!r}; see `retrace models list`"
        )
    return ((name, store.get(f"adaptations/{identity}/{name}")) for name in version.files)


def _version(store: Store, identity: str) -> Version | None:
    key = f"adaptations/{identity}/version"
    return Version.stored(store, key, identity) if store.exists(key) else None

import itertools
import os

import pytest

from retrace.errors import LimitError, NotFoundError, StateError
from retrace.navigation.bundle import Bundle, write_bundle
from retrace.registry.store import Store
from retrace.registry.versions import Registry, Score


@pytest.fixture
def registry(tmp_path):
    return Registry(Store(str(tmp_path / "store")))


@pytest.fixture
def bundles(tmp_path):
    folders = (
        write_bundle(tmp_path / f"b{n}", Bundle().manifest, {"weights.safetensors": b"%d" % n})
        for n in itertools.count()
    )
    return map(Bundle, folders)


def test_a_version_never_changes(registry, bundles):
    bundle = next(bundles)
    first = registry.add(bundle, {"seed": 1})
    assert registry.add(bundle, {"seed": 2}) == first
    registry.record_score(first.id, Score(routes=10, success=0.5))
    registry.record_score(first.id, Score(routes=10, success=0.9))
    assert registry.score(first).success == 0.5
    assert dict(registry.files(first)) == bundle.files()


def test_best_moves_only_to_a_better_score_and_rolls_back(registry, bundles):
    ids, best = [], []
    for routes, success in ((100, 0.9), (100, 0.8), (2, 1.0), (100, 0.9), (100, 0.99)):
        ids.append(registry.add(next(bundles), {}).id)
        registry.record_score(ids[-1], Score(routes=routes, success=success))
        best.append(ids.index(registry.get("best").id))
    assert best == [0, 0, 0, 0, 4]
    with pytest.raises(StateError, match="better score"):
        registry.set_tag("best", ids[1])
    assert registry.roll_back("best").id == ids[0]
    with pytest.raises(StateError, match="no earlier"):
        registry.roll_back("best")


@pytest.mark.parametrize("writes", range(3))
def test_a_disk_that_fills_at_any_write_damages_no_version(writes, registry, bundles, monkeypatch):
    old, new = next(bundles), next(bundles)
    registry.add(old, {})
    count, replace = itertools.count(), os.replace

    def fill(*paths):
        if next(count) >= writes:
            raise OSError(28, "No space left on device")
        replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fill)
        with pytest.raises(LimitError, match="No space"):
            registry.add(new, {})
    with pytest.raises(NotFoundError):
        registry.get(new.id)
    assert [dict(registry.files(version)) for version in registry.versions()] == [old.files()]
    assert dict(registry.files(registry.add(new, {}))) == new.files()

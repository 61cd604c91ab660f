"""A damaged file of ours gives a usable result, or a RetraceError that names it.

Where the format has checksums, damaged bytes may give no result but the one that was stored.
FUZZ_TRIALS=2000 runs it wider.
"""

import io
import json
import math
import os
import random
import shutil
import tracemalloc
import zipfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
import safetensors.numpy
import torch
from google.protobuf.timestamp_pb2 import Timestamp
from mcap.reader import make_reader
from mcap.writer import Writer

from retrace import RetraceError, Route, State, Step
from retrace.files import write_text
from retrace.mapping.corrector import PoseCorrector
from retrace.mapping.folder import Results
from retrace.mapping.runs import Run, load_all, save_all
from retrace.navigation.bundle import Bundle
from retrace.navigation.model import SECTORS
from retrace.registry import adaptations
from retrace.registry.store import Store
from retrace.registry.versions import Registry
from retrace.robot.drives import Drive, DriveLog, read_log
from retrace.studies.cells import Cell
from retrace.training.datasets.gnm import find_trajectories
from retrace.training.learner import Learner
from retrace.training.log import RunLog
from retrace.training.recipes import Recipe
from retrace.training.run import RunFolder
from retrace.training.shards import TokenCache, read_shard, write_shard

DATA = Path(__file__).parent / "data"
TRIALS = int(os.environ.get("FUZZ_TRIALS", "60"))
MAX_BYTES = 10**8
VERSION = "1d201d52192e9008"
ODD = (None, True, "", "../x", [], {}, [[1]], 0, -1, 0.5, 2**31, 10**400, 1e308, math.nan, "DEEP")
ENCODER = SimpleNamespace(encoder_hash="e", encode=lambda rgbs: np.int8([p[:2, 0] for p in rgbs]))


def damaged_bytes(data, rng):
    """Half of the damage is near an end, where formats keep their headers and indices."""
    at = rng.choice([rng.randrange(len(data)), rng.randint(-300, 300) % len(data)])
    flipped = bytes([data[at] ^ 1 << rng.randrange(8)])
    run = rng.choice([flipped, flipped, flipped, b"\xff" * 4, bytes(64), None])
    return data[:at] + (run + data[at + len(run) :] if run else b"")


def changed(value, rng):
    """With one part of it missing, of another type or size, or extreme."""
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = value.copy()
        if rng.random() < 0.15:
            del value[key]
        else:
            value[key] = changed(value[key], rng)
        return value
    if isinstance(value, torch.Tensor):
        return rng.choice([value[None], value.flatten()[1:], None])
    if isinstance(value, np.ndarray):
        shapes = value[1:], value[:0], value[None], value[..., :1], value.ravel(), value[::-1]
        return rng.choice([*shapes, value > 0, value.astype("f4") * np.nan]).copy()
    return rng.choice(ODD)


def in_json(data, rng):
    depth = rng.choice([300, 100_000])
    text = json.dumps(changed(json.loads(data), rng))
    return text.replace('"DEEP"', "[" * depth + "]" * depth).encode()


def in_route(data, rng):
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        for name in old.namelist():
            entry = old.read(name)
            new.writestr(name, in_json(entry, rng) if name == "route.json" else entry)
    return out.getvalue()


def in_safetensors(data, rng):
    """Without its checksums, as in early files, or they would catch everything."""
    arrays = dict(sorted(safetensors.numpy.load(data).items()))
    del arrays["checksums"]
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["header"]
    if rng.random() < 0.4:
        header = in_json(header, rng).decode()
    else:
        arrays = changed(arrays, rng)
    return safetensors.numpy.save(arrays if isinstance(arrays, dict) else {}, {"header": header})


def in_checkpoint(data, rng):
    torch.save(changed(torch.load(io.BytesIO(data)), rng), out := io.BytesIO())
    return out.getvalue()


def in_log(data, rng):
    messages = list(make_reader(io.BytesIO(data)).iter_messages())
    writer, chosen = Writer(out := io.BytesIO()), rng.choice(messages)[2]
    writer.start()
    for _, channel, message in messages:
        text = in_json(message.data, rng) if message is chosen else message.data
        writer.add_message(writer.register_channel(channel.topic, "json", 0), 0, text, 0)
    writer.finish()
    return out.getvalue()


def route(path):
    whole = Route.load(path)
    assert whole.picture(whole.keyframe_at(whole.frames - 1)).ndim == 3
    return whole.to_bytes()


def shard(path):
    for episode in (episodes := read_shard(path)):
        for drive in (episode.taught, episode.repeat):
            rows = np.column_stack([drive.poses, drive.arcs_m, drive.mounts])
            assert rows[np.isfinite(rows).all(1)].shape == (len(drive.jpegs), 7)
            assert drive.ranges_m[drive.is_new].ndim == 1
            assert (*drive.depths_m.shape[:-2], SECTORS) == drive.ranges_m.shape
        assert episode.waypoints.shape == (len(episode.repeat.poses[episode.shoved | True]), 5, 3)
    return list(map(asdict, episodes))


def tokens(path):
    return TokenCache(path.parents[1], 0).get(path.parents[2] / "a.shard", ENCODER)


def stepped_learner():
    with patch("retrace.training.learner._network", lambda *_: torch.nn.Linear(3, 2)):
        learner = Learner(Recipe(device="cpu"))
    learner._objective = lambda _: learner.network(torch.ones(3)).sum()
    learner._step([{}], 0.1)
    return learner


def checkpoint(path):
    learner = stepped_learner()
    log = RunFolder(path.parent).load(learner.restore)
    learner._step([{}], 0.1)
    return log, repr(learner.state())


def run_json(path):
    log = RunLog.read(path)
    assert log.step >= 0
    return [
        f"{done.validation['success']:.2f} {max(done.validation['intervals']['success']):.2f}"
        for done in log.rounds
        if done.validation
    ]


def robot_log(path):
    records = list(read_log(path))
    for step in (values for kind, values in records if kind == "step"):
        assert State(step["state"])
        assert math.isfinite(step["time_s"] + step["speed_m_s"] + step["age_s"] + step["tick_s"])
    return records


def bundle(path):
    manifest = (whole := Bundle(path.parent)).manifest
    assert math.prod(manifest.picture_px) < MAX_BYTES
    return whole.files()


def registry(path):
    store = Store(str(next(up for up in path.parents if up.name == "registry")))
    models = Registry(store)
    assert models.tags() == {"best": models.get("best").id} == {"best": VERSION}
    for version in (*models.versions(), *adaptations.versions(store)):
        Timestamp().FromNanoseconds(int(version.created_s * 1e9))
        assert not any("/" in name for name in version.files)
    return models.score(models.get("best")).beats(models.score(models.get(VERSION)))


def corrector(path):
    whole = PoseCorrector.load(path)
    assert np.isfinite(np.ones(3) - np.ones(3) @ whole.per_action).all()
    return asdict(whole)


def results(path):
    whole = Results.read(path)
    return json.dumps(whole.methods[whole.default] if whole.default else {}, allow_nan=False)


def cell(path):
    whole = Cell.read(path)
    assert len(whole.outcomes) == whole.summary["routes"]
    return "{success:.2f} {spl:.2f} {false_arrival:.2f}".format(**whole.summary)


class Format(NamedTuple):
    file: str
    read: Callable
    restructure: Callable | None = in_json
    has_checksums: bool = False


FORMATS = (
    Format("short.route", route, in_route, True),
    Format("a.shard", shard, in_safetensors, True),
    Format("tokens/e/a.npy", tokens, None, True),
    Format("checkpoint.pt", checkpoint, in_checkpoint, True),
    Format("run.json", run_json),
    Format("a.mcap", robot_log, in_log, True),
    Format("drives/000001-20270102-134425.json", Drive.read),
    Format("bundle/bundle.json", bundle),
    Format("bundle/weights.safetensors", bundle, None, True),
    Format(f"registry/versions/{VERSION}", registry),
    Format(f"registry/scores/{VERSION}", registry),
    Format("registry/tags/best", registry),
    Format(f"registry/adaptations/{VERSION}/version", registry),
    Format("corrector.safetensors", corrector, in_safetensors, True),
    Format("trips.npz", lambda path: list(map(asdict, load_all(path, Run))), None, True),
    Format("results.json", results),
    Format("cell.json", cell),
    Format("dataset/dataset.json", lambda path: find_trajectories(path.parent)[0].poses()),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The first format's files, and what this release writes where that differs or is not there."""
    folder = shutil.copytree(DATA / "format-1", tmp_path_factory.mktemp("fuzz") / "files")
    shutil.copytree(folder / "registry/bundles" / VERSION, folder / "bundle")
    version = (folder / "registry/versions" / VERSION).read_text()
    write_text(folder / "registry/adaptations" / VERSION / "version", version)
    write_shard(folder / "a.shard", 0, read_shard(DATA / "format-2/short.shard"))
    TokenCache(folder / "tokens", 10**6).get(folder / "a.shard", ENCODER)
    log = RunLog.read(folder / "run.json")
    RunFolder(folder).save(log, stepped_learner().state())
    drive_log = DriveLog(folder / "new", Drive.read(next(folder.glob("drives/*.json"))), 10**7)
    for time_s, jpeg in enumerate([*Route.load(folder / "short.route").jpegs, None]):
        drive_log.step(Step(State.FOLLOWING, 1, 0.9), jpeg, time_s, 0.1, 0.1)
    drive_log.close("arrived", "")
    drive_log.path.rename(folder / "a.mcap")
    PoseCorrector.load(path := folder / "corrector.safetensors").save(path)
    save_all(folder / "trips.npz", [Run(np.ones((3, 2, 4, 4)), np.eye(2, 3), np.eye(2, 3))] * 2)
    made = Results(methods={"constant": {"map_iou": 0.5}}, default="constant", details={})
    write_text(folder / "results.json", made.model_dump_json())
    made = Cell(summary=log.rounds[0].validation, outcomes={0: "success", 1: "false_arrival"})
    write_text(folder / "cell.json", made.model_dump_json())
    return folder


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.file)
def test_damage_is_harmless_or_named(form, folder, request):
    data, stored = (path := folder / form.file).read_bytes(), form.read(path)
    request.addfinalizer(lambda: path.write_bytes(data))
    request.addfinalizer(tracemalloc.stop)
    tracemalloc.start()
    for damage in filter(None, (damaged_bytes, form.restructure)):
        for seed in range(TRIALS):
            path.write_bytes(damaged := damage(data, random.Random(seed)))
            try:
                found, refusal = form.read(path), ""
            except RetraceError as error:
                refusal = str(error)
            if refusal:
                # A manifest that names a file wrongly is told by that file, in the same folder.
                assert path.name in refusal or f"{path.parent.name}/" in refusal, seed
            elif damage is damaged_bytes and form.has_checksums:
                is_cut = form.read is robot_log and data.startswith(damaged)  # As by a kill.
                np.testing.assert_equal(
                    found, stored[: len(found)] if is_cut else stored, str(seed)
                )
    assert tracemalloc.get_traced_memory()[1] < MAX_BYTES

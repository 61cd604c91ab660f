import itertools
import json
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest

import retrace
from retrace.benchmarks import glb, inputs
from retrace.benchmarks.measure import Job, MissingError, Reading, median_s
from retrace.benchmarks.runner import Call, Case, Runner
from retrace.routes import skipping
from retrace.routes.recordings import open_recording, open_reel, read_frames
from retrace.sim.gltf import load_gltf
from retrace.sim.seeds import world_seed
from retrace.sim.worlds.building import generate_world
from retrace_cli import bench
from retrace_cli.main import main

HOG = "import time; held = b'x' * 200 * 10**6; time.sleep(0.6)"


# Stand-ins for benchmarks, which fresh processes import from here.


def constant(_job, value):
    return Reading(value)


def seed_of(job):
    return Reading(job.seed + 1)


def hog(_job):
    return Reading(len(b"x" * 200 * 10**6))


def hog_in_child(_job, launched):
    subprocess.run([sys.executable, "-c", HOG], check=True)
    return Reading(1, launched=launched)


def no_program(_job):
    raise MissingError("the services need redis-server")


def no_extra(_job):
    raise ModuleNotFoundError(name="torch")


def call(function, *arguments):
    return Call(f"test_bench:{function.__name__}", arguments)


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return Runner(0, "default", tmp_path_factory.mktemp("bench"))


@pytest.fixture
def stand_ins(monkeypatch):
    cases = [
        Case("seed", "1", "ms", call(seed_of)),
        Case("remote", "1", "ms", call(no_program)),
        Case("learning", "1", "ms", call(no_extra)),
        Case("scaling_1", "1", "ms", call(hog)),
    ]
    monkeypatch.setattr(bench, "all_cases", lambda: cases)


@pytest.mark.parametrize(("unit", "ratio"), [("ms", 4), ("frames/s", 0.25)])
def test_the_ratio_is_above_1_where_we_are_better(runner, unit, ratio):
    assert runner.row(Case("a", "1", unit, call(constant, 2), call(constant, 8))).ratio == ratio


def test_memory_is_the_rows_own_with_its_children(runner):
    def peak_mb(ours, baseline=None):
        return runner.row(Case("a", "1", "ms", ours, baseline)).peak_mb

    idle_mb = peak_mb(call(constant, 2), baseline=call(hog))
    assert peak_mb(call(hog)) - idle_mb == pytest.approx(200, abs=30)
    assert peak_mb(call(hog_in_child, False)) - idle_mb == pytest.approx(210, abs=30)
    assert peak_mb(call(hog_in_child, True)) == pytest.approx(210, abs=30)


@pytest.mark.parametrize(("times_s", "median"), [([0.9, 0.2, 0.3, 0.7], 0.3), ([5], 5)])
def test_the_first_call_only_warms_up_unless_it_is_long(times_s, median, monkeypatch):
    clock = iter(itertools.chain.from_iterable((0, seconds) for seconds in times_s))
    with monkeypatch.context() as patch:
        patch.setattr("time.perf_counter", lambda: next(clock))
        assert median_s(lambda: None, 1.0) == median


def test_a_real_row_has_every_key_and_no_ratio_without_a_baseline(cli):
    result = cli("bench", "labelling", "--seed", 3)
    (row,) = result["rows"]
    assert row | {"ours": 0, "peak_mb": 0} == {
        **{"name": "labelling", "via": "python", "size": "100 poses", "unit": "labels/s"},
        **{"ours": 0, "baseline": None, "ratio": None, "peak_mb": 0, "note": ""},
    }
    assert min(row["ours"], row["peak_mb"], result["cores"]) > 0
    assert result["seed"] == 3
    assert all(result[key] for key in ("processor", "gl_renderer", "onnx_provider"))


def test_the_table_has_unique_names_and_the_public_rows_have_baselines():
    cases = {case.name: case for case in bench.all_cases()}
    assert len(cases) == len(bench.all_cases())
    assert all(cases[name].baseline for name in ("tick", "training", "collection", "rendering"))
    assert {case.via for case in cases.values()} == {"python", "command", "grpc"}


@pytest.mark.usefixtures("stand_ins")
def test_a_default_run_draws_a_fresh_seed_and_skips_what_is_missing(capsys):
    assert main(["bench", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert [(row["name"], row["ours"]) for row in result["rows"]] == [("seed", result["seed"] + 1)]
    assert result["skipped"] == [
        {"name": "remote", "reason": "the services need redis-server"},
        {"name": "learning", "reason": "it needs torch"},
    ]
    assert main(["bench", "see"]) == 0
    heading, _, columns, row = capsys.readouterr().out.splitlines()
    assert f"Seed {result['seed']}," not in heading
    assert (columns.split()[:2], row.split()[:2]) == (["name", "via"], ["seed", "python"])


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("remote", "redis-server"),
        ("learning", "`train` extra"),
        ("tock", "choose from seed, remote"),
        ("--seed -1", "seed is -1"),
        ("--scene nowhere.glb", "nowhere.glb"),
    ],
)
def test_what_cannot_be_run_by_name_is_refused(line, cause, refusal):
    assert cause in refusal("bench", *line.split())


def test_a_world_with_no_route_is_passed_over(monkeypatch):
    world, scene, _ = inputs.open_drive(4, 0)
    scene.close()
    drive, calls = inputs.Teacher.drive, itertools.count()
    monkeypatch.setattr(inputs.Teacher, "drive", lambda *a: drive(*a) if next(calls) else None)
    later, scene, poses = inputs.open_drive(4, 0)
    scene.close()
    assert later > world
    assert len(poses) > inputs.LIVE_FRAMES


def test_a_long_route_holds_the_live_drive_only_once(tmp_path):
    first, other = np.random.default_rng(0).integers(255, size=(2, 5, 18, 32, 3), dtype=np.uint8)
    route = retrace.Route.load(inputs.route(Job(0, "", tmp_path), [first, other], 23))
    assert len(route) == 23
    assert [route.jpegs.count(route.jpegs[index]) for index in (0, 5)] == [1, 4]


def test_a_written_scene_holds_the_generated_world(tmp_path):
    mesh = generate_world(world_seed("evaluation", 0, 0), "flat")[0]
    loaded = load_gltf(glb.flats(Job(0, "", tmp_path), 1))[0]
    assert len(loaded.triangles) == len(mesh.triangles)
    assert loaded.corners()[..., 1].max() == pytest.approx(mesh.corners()[..., 2].max())


# Teaching leaves some of a video's frames undecoded.


def b_frame_video(path, codec, times_ms):
    texture = np.random.default_rng(0).integers(255, size=(12, 80, 3), dtype=np.uint8)
    texture = texture.repeat(8, 0).repeat(8, 1)
    settings = {"x264-params": "b-adapt=0:keyint=40", "x265-params": "log-level=none:b-adapt=0"}
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, 30, {k: v for k, v in settings.items() if k[:4] in codec})
        stream.width, stream.height, stream.codec_context.time_base = 128, 96, Fraction(1, 1000)
        for index, time_ms in enumerate(times_ms):
            frame = av.VideoFrame.from_ndarray(texture[:, 3 * index :][:, :128].copy(), "rgb24")
            frame.pts = time_ms
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


STEADY_MS = list(range(0, 3300, 33))
UNEVEN_MS = np.random.default_rng(0).integers(10, 70, 100).cumsum().tolist()


@pytest.mark.parametrize(
    ("name", "codec", "times_ms"),
    [
        ("a.mp4", "libx264", STEADY_MS),
        ("a.mkv", "libx264", UNEVEN_MS),
        ("a.mov", "libx265", UNEVEN_MS),
        ("trimmed.mp4", "libx264", [time_ms - 330 for time_ms in STEADY_MS]),
    ],
)
def test_skipping_frames_changes_no_route(name, codec, times_ms, tmp_path, monkeypatch):
    path = b_frame_video(tmp_path / name, codec, times_ms)
    with av.open(path) as file:
        frames = list(skipping.decode_sparsely(file.demux(), file.streams.video[0]))
    assert sum(isinstance(frame, float) for frame in frames) > 20
    whole = retrace.teach(open_recording(path))
    monkeypatch.setattr("retrace.routes.video._decoded_again", lambda _: iter(()))
    assert retrace.teach(path).to_bytes() == whole.to_bytes()


def test_a_skipped_frame_can_still_be_had(tmp_path):
    path = b_frame_video(tmp_path / "a.mp4", "libx264", STEADY_MS)
    pictures = [shot.picture() for shot in open_reel(path).shots]
    assert np.array_equal(pictures, list(read_frames(path)))

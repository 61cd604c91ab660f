import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import retrace
from drives import room, save_folder
from retrace_cli.main import COMMANDS, main

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def folder(drive, tmp_path_factory):
    return save_folder(drive.frames[:40], tmp_path_factory.mktemp("recording") / "frames")


def test_teach_then_replay(cli, folder, tmp_path):
    taught = cli("teach", folder, "--out", tmp_path / "my route")
    assert (taught["frames"], taught["width"], taught["height"]) == (40, 320, 180)
    steps = cli("replay", tmp_path / "my route", folder, "--out", tmp_path / "replay")["steps"]
    assert len(steps) == 40
    assert steps[20].keys() == {
        "reason",
        "state",
        "taught_frame",
        "confidence",
        "speed_m_s",
        "yaw_rate_rad_s",
    }
    assert (steps[20]["state"], steps[20]["taught_frame"]) == (
        "following",
        pytest.approx(20, abs=1),
    )
    assert json.loads((tmp_path / "replay" / "steps.json").read_text())["steps"] == steps
    assert (tmp_path / "replay" / "report.html").exists()


def test_teach_replaces_a_route_only_with_force_and_only_when_it_succeeds(
    cli, refusal, folder, tmp_path
):
    (out := tmp_path / "a.route").write_text("old")
    assert "--force" in refusal("teach", folder, "--out", out)
    assert "no pictures" in refusal("teach", tmp_path, "--out", out, "--force")
    assert out.read_text() == "old"
    cli("teach", folder, "--out", out, "--force")
    assert zipfile.is_zipfile(out)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "COMMAND"),
        ("teach nowhere --out a", "nowhere"),
        ("teach . --out a --hfov wide", "--hfov"),
        ("replay nowhere .", "nowhere"),
        ("replay walls.glb .", "not a route"),
        ("eval --routes 0", "routes"),
        ("eval --seed -1", "seed"),
        ("eval --workers -1", "workers"),
        ("eval --suite hard", "standard"),
        ("eval --model nowhere", "nowhere"),
        ("eval --out walls.glb", "cannot write"),
        ("demo --scene nowhere.glb", "nowhere.glb"),
        ("demo --scene walls.glb", "no floor"),
        ("export default --out .", "already exists"),
        ("train slow --out a", "quick"),
        ("train smoke --out a --rounds 0", "rounds"),
        ("bench tock", "tick"),
    ],
)
def test_bad_input_exits_2_with_its_cause(line, cause, refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    room(floor=False).export("walls.glb")
    assert cause in refusal(*line.split())


def test_the_list_of_commands_loads_no_large_library():
    script = "import atexit, sys, retrace_cli.main as m;"
    script += "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); m.main()"
    done = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True)
    assert "make a route" in done.stdout
    loaded = set(done.stderr.split())
    assert loaded & {"retrace", "torch", "onnxruntime", "cv2", "numpy"} == {"retrace"}


def test_every_listed_command_and_public_name_is_there():
    for names in COMMANDS.values():
        for name in names:
            with pytest.raises(SystemExit, match="0"):
                main([name, "--help"])
    assert [getattr(retrace, name).__name__ for name in retrace.__all__] == retrace.__all__


def test_a_wheel_teaches_and_replays_with_no_extras(folder, tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", ROOT], check=True)
    script = (
        "import sys; sys.path.insert(0, 'site');"
        "sys.modules.update(dict.fromkeys('torch onnx scipy moderngl trimesh jinja2'.split()));"
        "import retrace, retrace_cli.main; assert 'site/retrace' in retrace.__file__;"
        "sys.exit(retrace_cli.main.main())"
    )

    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True, text=True
        )

    assert run("teach", folder, "--out", "a.route").returncode == 0
    assert (
        json.loads(run("replay", "a.route", folder, "--json").stdout)["steps"][9]["speed_m_s"] > 0
    )
    assert "`sim` extra" in run("demo").stderr
    assert (tmp_path / "site/retrace/evaluation/report.html.jinja").exists()


def test_bench_gives_the_tick_as_a_ratio(cli):
    (row,) = cli("bench", "tick")["rows"]
    assert (row["name"], row["unit"]) == ("tick", "ms")
    assert row["ratio"] == pytest.approx(row["baseline"] / row["ours"])

"""The library's benchmarks, as a table. It imports none of them, so it needs no extra."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from retrace.benchmarks.runner import Call, Case


def call(target: str, *arguments: Any) -> Call:
    return Call(f"retrace.benchmarks.{target}", arguments)


SIZES = {"": 1, "_10x": 10}  # By the end of a row's name.
KEYFRAMES, LONG_KEYFRAMES = 50, 10_000
RECORDING_S, REPLAY_FRAMES, ROUTES = 15, 100, 2
RENDERING_PX = {"": (224, 126), "_10x": (704, 396)}  # Collection's size, and ten times its pixels.

DRIVES, CLIP, FAINT = call("inputs:drives"), call("inputs:clip"), call("training:faint_bundle")
LIVE, EVALUATION_SEED = DRIVES["live"], call("inputs:evaluation_seed")
AUTHORS_TICK = call("authors:tick_ms")
MACHINE = call("machine:describe")


def route(keyframes: int) -> Call:
    return call("inputs:route", DRIVES["taught"], keyframes)


def cases() -> list[Case]:
    return [*_ticks(), *_navigating(), *_teaching(), *_simulating(), *_learning()]


def scene_cases(name: str, path: Path) -> list[Case]:
    load = Case(f"scene_load:{name}", path.name, "ms", call("simulation:scene_load_ms", path))
    return [load, _rendering(f"rendering:{name}", path, RENDERING_PX[""])]


def _journey(keyframes: int) -> Call:
    return call("tick:journey", route(keyframes), LIVE, DRIVES["elsewhere"])


def _ticks() -> Iterator[Case]:
    for end, keyframes in {"": KEYFRAMES, "_long": LONG_KEYFRAMES}.items():
        size, journey = f"{keyframes:,} keyframes", _journey(keyframes)
        faint = call("tick:faint_tick", FAINT, route(keyframes), LIVE)
        yield Case(f"tick{end}", size, "ms", journey["tick"], AUTHORS_TICK)
        yield Case(f"tick_lost{end}", size, "ms", journey["lost"], AUTHORS_TICK)
        yield Case(f"tick_faint{end}", size, "ms", faint, AUTHORS_TICK)
    for name, key in {"tick_growth": "tick", "tick_lost_growth": "lost"}.items():
        growth = call("tick:growth", _journey(LONG_KEYFRAMES)[key], _journey(KEYFRAMES)[key])
        yield Case(name, "long over short", "times", growth)
    for name, bundle in {"encoder": None, "encoder_faint": FAINT}.items():
        encoder = call("machine:encoder", bundle)
        yield Case(name, "1 picture", "Gop/s", encoder["ours"], encoder["peak"])


def _navigating() -> Iterator[Case]:
    theirs = call("commands:authors_startup_s")
    for end, times in SIZES.items():
        size, given = f"{KEYFRAMES * times} keyframes", (route(KEYFRAMES * times), LIVE)
        yield Case(f"startup{end}", size, "s", call("commands:startup_s", *given), theirs)
        command = call("commands:startup_command_s", *given)
        yield Case(f"startup_command{end}", size, "s", command, theirs, "command")
    for end, count in {"": KEYFRAMES, "_10x": 10 * KEYFRAMES, "_long": LONG_KEYFRAMES}.items():
        baseline = None if end else call("authors:load_s", route(count))
        yield Case(
            f"route_load{end}", f"{count:,} keyframes", "s", _journey(count)["load"], baseline
        )
    theirs = call("authors:replay_per_s", LIVE)
    for end, times in SIZES.items():
        size = f"{REPLAY_FRAMES * times:,} frames"
        given = route(KEYFRAMES), call("inputs:looped", LIVE, REPLAY_FRAMES * times)
        yield Case(f"replay{end}", size, "frames/s", call("tick:replay_per_s", *given), theirs)
        command = call("commands:replay_per_s", *given)
        yield Case(f"replay_command{end}", size, "frames/s", command, theirs, "command")


def _teaching() -> Iterator[Case]:
    for kind in ("video", "bag", "folder"):
        for end, times in SIZES.items():
            source = call(f"inputs:{kind}", CLIP, RECORDING_S * times)
            sides = call("teaching:ours_s", source), call("teaching:plain_s", source)
            yield Case(f"teach_{kind}{end}", f"{RECORDING_S * times} s of 720p", "s", *sides)
    source = call("inputs:video", CLIP, RECORDING_S)
    ours = call("commands:retrace_s", "teach", source, "--out", "a.route")
    plain = call("commands:plain_teach_s", source)
    yield Case("teach_command", f"{RECORDING_S} s of 720p", "s", ours, plain, "command")


def _simulating() -> Iterator[Case]:
    yield Case("world_generation", "1 world", "ms", call("simulation:generation_ms"))
    for end, times in SIZES.items():
        scene, size = call("glb:flats", times), f"{times} flat{'s' * (times > 1)}"
        yield Case(f"scene_load{end}", size, "ms", call("simulation:scene_load_ms", scene))
        sides = call("simulation:scene_read_ms", scene), call("simulation:trimesh_read_ms", scene)
        yield Case(f"scene_read{end}", size, "ms", *sides)
    for end, times in SIZES.items():
        yield _rendering(f"rendering{end}", DRIVES["world"], RENDERING_PX[end])
        labels = call("simulation:labels_per_s", 100 * times)
        yield Case(f"labelling{end}", f"{100 * times:,} poses", "labels/s", labels)
        ours = call("simulation:evaluation_s", EVALUATION_SEED, ROUTES * times)
        yield Case(f"evaluation{end}", f"{ROUTES * times} routes", "s", ours)
    ours = call("commands:evaluation_s", EVALUATION_SEED, ROUTES)
    yield Case("evaluation_command", f"{ROUTES} routes", "s", ours, via="command")


def _rendering(name: str, scene: Call | Path, size_px: tuple[int, int]) -> Case:
    both = call("simulation:rendering", scene, size_px)
    return Case(name, "{}x{}".format(*size_px), "frames/s", both["ours"], both["plain"])


def _learning() -> Iterator[Case]:
    authors = call("authors_collection:samples_per_s"), call("authors:training_per_s")
    for end, recipe, student, episodes, batch in (
        ("", "default", None, 3, 64),
        ("_10x", "default", None, 30, 640),
        ("_faint", "paper", FAINT, 1, 256),
    ):
        collection = call("collection:samples_per_s", recipe, student, episodes)
        shard = call("collection:shard", recipe, student, 16 if student else 4)
        training = call("training:samples_per_s", recipe, shard, batch)
        size = f"{episodes} episode{'s' * (episodes > 1)} a core"
        yield Case(f"collection{end}", size, "samples/s", collection, authors[0])
        yield Case(f"training{end}", f"batch of {batch}", "samples/s", training, authors[1])
        if end != "_10x":
            hours = call("machine:paper_hours", collection, training)
            theirs = call("machine:paper_hours", *authors)
            yield Case(f"paper_hours{end}", "12 M samples", "h", hours, theirs)
    for end, times in SIZES.items():
        ours = call("commands:adaptation_s", times, 10 * times)
        size = f"{times} trip{'s' * (times > 1)}, {10 * times} steps"
        yield Case(f"adaptation{end}", size, "s", ours, via="command")

"""Running a navigator over a recording, open loop: what would it have said at each frame?"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from retrace.files import atomic_path
from retrace.navigation.navigator import Navigator, State, Step
from retrace.routes.recordings import FRAME_PERIOD_S, Source, read_frames
from retrace.routes.route import Route

STATE_COLOURS = dict(
    zip(State, ("#1a7f37", "#bf8700", "#8250df", "#cf222e", "#57606a", "#0969da"), strict=True)
)


def replay(
    route: Route, recording: Source, *, progress: bool = False, **options: Any
) -> list[Step]:
    """Return one step for every frame. `options` are the Navigator's."""
    navigator = Navigator(route, progress=progress, **options)
    frames = read_frames(recording, progress=progress)
    return [navigator.step(rgb, index * FRAME_PERIOD_S) for index, rgb in enumerate(frames)]


def draw_replay(steps: Sequence[Step], taught_frames: int, path: Path) -> None:
    """Plot the taught frame against the live one. A good replay is a rising green line."""
    left, top, width, height = 70, 50, 800, 400
    image = Image.new("RGB", (left + width + 30, top + height + 80), "white")
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(14)
    draw.rectangle((left - 6, top - 6, left + width + 6, top + height + 6), outline="grey")
    for index, step in enumerate(steps):
        x, colour = left + width * index / max(1, len(steps) - 1), STATE_COLOURS[step.state]
        draw.rectangle((x - 3, top + height + 12, x + 3, top + height + 26), colour)
        if step.taught_frame is not None:
            y = top + height * (1 - step.taught_frame / max(1, taught_frames - 1))
            draw.ellipse((x - 2, y - 2, x + 2, y + 2), colour)
    for column, (state, colour) in enumerate(STATE_COLOURS.items()):
        draw.text((left + 230 + 100 * column, 15), state.value, colour)
    labels = (
        (10, 15, "taught frame", "la"),
        (left - 12, top, str(taught_frames - 1), "rm"),
        (left - 12, top + height, "0", "rm"),
        (left - 12, top + height + 19, "state", "rm"),
        (left, top + height + 35, "0", "ma"),
        (left + width / 2, top + height + 45, "live frame", "ma"),
        (left + width, top + height + 35, str(len(steps) - 1), "ma"),
    )
    for x, y, text, anchor in labels:
        draw.text((x, y), text, "black", anchor=anchor)
    with atomic_path(path) as scratch:
        image.save(scratch, "PNG")

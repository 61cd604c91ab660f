"""A route at a glance: a contact sheet, under a bar that marks every flawed stretch."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from retrace.files import PathLike, atomic_path
from retrace.routes.flaws import Flaw, Stretch, stretches
from retrace.routes.route import Route

MAX_TILES = 64
COLUMNS = 8
TILE_PX = 192  # The longer side.
GAP_PX = 8
LINE_PX = 20
MIN_WIDTH_PX = 640  # Room for the title.
COLOURS = {None: "#d5d9de", "dark": "#5b4bc4", "blank": "#b45309", "blurred": "#c2255c"}


def draw_sheet(route: Route, flaws: Sequence[Flaw | None], path: PathLike) -> None:
    """Write a PNG, whose size is bounded however long the route is."""
    camera, flawed = route.camera, stretches(route, flaws)
    shown = _chosen(len(route), flawed)
    scale = TILE_PX / max(camera.width, camera.height)
    tile = round(camera.width * scale), round(camera.height * scale)
    pitch_x, pitch_y, top = tile[0] + GAP_PX, tile[1] + LINE_PX + GAP_PX, 3 * LINE_PX + GAP_PX
    width = max(GAP_PX + pitch_x * min(COLUMNS, len(shown)), MIN_WIDTH_PX)
    sheet = Image.new("RGB", (width, top + pitch_y * math.ceil(len(shown) / COLUMNS)), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)

    title = (
        f"Keyframes: {len(route):,} ({len(shown)} shown)    Frames: {route.frames:,}    "
        f"Camera: {camera.width}x{camera.height}, {camera.hfov_deg:.0f} degrees"
    )
    draw.text((GAP_PX, GAP_PX), title, "black", font)
    for stretch in [None, *flawed]:
        frames = (stretch.first_frame, stretch.last_frame + 1) if stretch else (0, route.frames)
        left, right = (GAP_PX + (width - 2 * GAP_PX) * frame / route.frames for frame in frames)
        box = left, LINE_PX + 2 * GAP_PX, right, top - 2 * GAP_PX
        draw.rectangle(box, COLOURS[stretch.flaw if stretch else None])

    for place, keyframe in enumerate(shown):
        x, y = GAP_PX + place % COLUMNS * pitch_x, top + place // COLUMNS * pitch_y
        sheet.paste(ImageOps.fit(Image.fromarray(route.picture(keyframe)), tile), (x, y))
        flaw, bottom = flaws[keyframe], y + tile[1]
        draw.rectangle((x, bottom, x + tile[0] - 1, bottom + LINE_PX), COLOURS[flaw])
        label = f"frame {route.source_indices[keyframe]}  {flaw or ''}"
        draw.text((x + 4, bottom + 2), label, "white" if flaw else "black", font)
    with atomic_path(path) as scratch:
        sheet.save(scratch, "PNG")


def _chosen(keyframes: int, flawed: list[Stretch]) -> list[int]:
    """The middle of the longest flawed stretches, and an even spread from end to end."""
    if keyframes <= MAX_TILES:
        return list(range(keyframes))
    longest = sorted(flawed, key=lambda each: each.first_frame - each.last_frame)[: MAX_TILES // 4]
    middles = {(each.first_keyframe + each.last_keyframe) // 2 for each in longest}
    others = [keyframe for keyframe in range(keyframes) if keyframe not in middles]
    spread = np.linspace(0, len(others) - 1, MAX_TILES - len(middles)).round().astype(int)
    return sorted(middles | {others[place] for place in spread})

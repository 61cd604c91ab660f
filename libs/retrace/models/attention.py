"""The paper's figure: which parts of the goal and the frame FAINT's cross-attention pairs."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw

from retrace.errors import RetraceError
from retrace.files import PathLike
from retrace.geometry import Array
from retrace.models.export import load_network
from retrace.models.fusion import Cross
from retrace.models.subgoal import SubgoalPolicy

COLOURS = ("#e69f00", "#56b4e9", "#009e73", "#f0e442", "#d55e00", "#cc79a7")  # One for each match.
HEIGHT_PX, TITLE_PX, GAP_PX, RADIUS_PX = 360, 28, 12, 9


class Match(NamedTuple):
    """Points are (x, y), as shares of their picture's width and height from its top left."""

    picture: tuple[float, float]
    goal: tuple[float, float]
    weight: float


def strongest_matches(model: PathLike, picture: Array, goal: Array) -> list[Match]:
    """Of each goal token's best match in the first layer, the six with most weight."""
    policy = load_network(model)
    fusion = getattr(policy, "fusion", None)
    if not (isinstance(policy, SubgoalPolicy) and isinstance(fusion, Cross)):
        raise RetraceError(
            f"{model} has no cross-attention; name a model of architecture faint with fusion "
            "cross, such as `retrace models import` writes"
        )
    size, (columns, rows) = policy.encoder.picture_px, policy.encoder.grid
    both = [Image.fromarray(rgb).resize(size, Image.Resampling.BILINEAR) for rgb in (picture, goal)]
    with torch.inference_mode():
        tokens = policy.encoder(torch.from_numpy(np.stack([np.asarray(view) for view in both])))
        weights, partners = fusion.attention(tokens[:1], tokens[1:])[0].max(1)

    def middle(token: int) -> tuple[float, float]:
        return (token % columns + 0.5) / columns, (token // columns + 0.5) / rows

    strongest = weights.argsort(descending=True)[: len(COLOURS)].tolist()
    return [Match(middle(int(partners[i])), middle(i), float(weights[i])) for i in strongest]


def figure(picture: Array, goal: Array, matches: list[Match]) -> Image.Image:
    """The frame on the left and the goal on the right, with a line for each match."""
    widths = [round(HEIGHT_PX * rgb.shape[1] / rgb.shape[0]) for rgb in (picture, goal)]
    lefts = 0, widths[0] + GAP_PX
    canvas = Image.new("RGB", (lefts[1] + widths[1], TITLE_PX + HEIGHT_PX), "white")
    pen = ImageDraw.Draw(canvas)
    for rgb, left, width, title in zip(
        (picture, goal), lefts, widths, ("Now", "Goal"), strict=True
    ):
        canvas.paste(Image.fromarray(rgb).resize((width, HEIGHT_PX)), (left, TITLE_PX))
        pen.text((left + 4, 3), title, "black", font_size=18)
    for match, colour in zip(matches, COLOURS, strict=False):
        ends = [
            (left + x * width, TITLE_PX + y * HEIGHT_PX)
            for (x, y), left, width in zip((match.picture, match.goal), lefts, widths, strict=True)
        ]
        pen.line(ends, colour, 3)
        for x, y in ends:
            box = x - RADIUS_PX, y - RADIUS_PX, x + RADIUS_PX, y + RADIUS_PX
            pen.ellipse(box, colour, "black", 2)
    return canvas

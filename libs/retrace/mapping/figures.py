"""The pictures of a report: maps and paths from above, and curves."""

import base64
import math
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from retrace.geometry import Array
from retrace.mapping.egocentric import CELL_M, EXPLORED, OBSTACLE
from retrace.mapping.maps import GlobalMap, overlaid

GREY, BLUE, ORANGE, FLOOR = (150, 150, 150), (30, 100, 220), (240, 130, 20), (240, 240, 240)
CURVE_POINTS = 100


def map_row(pairs: Sequence[tuple[GlobalMap, GlobalMap]], under: tuple[int, ...]) -> list[str]:
    """Each second map in blue over the first, all on one square. Where both have a wall is dark."""
    cells = overlaid(*(each for pair in pairs for each in pair))
    x, y, width, height = cv2.boundingRect(np.max(cells, axis=(0, 3)))
    side, pictures = max(width, height) + 8, []
    for first, second in zip(cells[::2], cells[1::2], strict=True):
        picture = np.full((*first.shape[:2], 3), 255.0)
        layers = first[..., EXPLORED], first[..., OBSTACLE], second[..., OBSTACLE]
        for layer, colour in zip(layers, (FLOOR, under, BLUE), strict=True):
            picture *= 1 - layer[..., None] / 255 * (1 - np.array(colour) / 255)
        shift = np.array([[1, 0, (side - width) // 2 - x], [0, 1, (side - height) // 2 - y]], float)
        square = cv2.warpAffine(
            picture.astype(np.uint8), shift, (side, side), borderValue=(255,) * 3
        )
        png = cv2.imencode(".png", square[::-1, :, ::-1])[1].tobytes()
        pictures.append(f"data:image/png;base64,{base64.b64encode(png).decode()}")
    return pictures


def path_row(true: Array, estimates: Sequence[Array]) -> dict[str, Any]:
    """SVG's y runs down."""
    paths = [poses[:, :2] * (1, -1) for poses in (true, *estimates)]
    low, high = np.vstack(paths).min(0), np.vstack(paths).max(0)
    side_m = (high - low).max() + 20 * CELL_M
    return {
        "box": _numbers([*(low + high - side_m) / 2, side_m, side_m]),
        "side_m": side_m,
        "true": _numbers(paths[0]),
        "estimates": [_numbers(path) for path in paths[1:]],
    }


def chart(title: str, across: str, curves: Mapping[str, Array], spacing: int = 1) -> dict[str, Any]:
    """Curves in a box of 1 by 1, from zero. Long ones are averaged down."""
    end, lines = max(map(len, curves.values())) - 1, {}
    for name, curve in curves.items():
        points = np.column_stack([np.arange(len(curve)), curve])
        lines[name] = np.array(
            [p.mean(0) for p in np.array_split(points, min(len(curve), CURVE_POINTS))]
        )
    top = max(max(line[:, 1].max() for line in lines.values()), 1e-3)
    unit = 10 ** math.floor(math.log10(top)) / 2.5
    top = math.ceil(top / unit) * unit
    return {
        "title": title,
        "across": across,
        "top": top,
        "end": end * spacing,
        "lines": {name: _numbers(line / (max(end, 1), top)) for name, line in lines.items()},
    }


def _numbers(values: Any) -> str:
    return " ".join(f"{value:.3f}" for value in np.ravel(values))

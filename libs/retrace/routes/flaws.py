"""Stretches of a route whose pictures give a robot too little to follow."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import cv2
import numpy as np

from retrace.geometry import Array
from retrace.routes.pictures import at_most
from retrace.routes.route import Route

Flaw = Literal["dark", "blank", "blurred"]

JUDGED_WIDTH_PX = 256  # About what a model sees: finer blur does no harm.
DARK_LEVEL = 25  # Of 255, that the brightest twentieth of a picture must pass.
EDGE_LEVELS = 5  # Between neighbouring pixels, once noise is averaged away.
BLANK_EDGE_SHARE = 0.01
SMEAR_PX = 9
BLURRED_SHARE = 0.45  # Sharp photographs score about 0.1; smeared over a twentieth, about 0.6.


class Stretch(NamedTuple):
    flaw: Flaw
    first_keyframe: int
    last_keyframe: int
    first_frame: int  # In the taught recording.
    last_frame: int


def flaw_of(rgb: Array) -> Flaw | None:
    grey = cv2.cvtColor(at_most(rgb, JUDGED_WIDTH_PX), cv2.COLOR_RGB2GRAY).astype(np.float32)
    if (grey > DARK_LEVEL).mean() < 0.05:
        return "dark"
    coarse = cv2.resize(grey, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    if max((_slopes(side) > EDGE_LEVELS).mean() for side in (coarse, coarse.T)) < BLANK_EDGE_SHARE:
        return "blank"
    # Motion blurs one way only, so each direction is judged alone.
    return "blurred" if max(_blur(grey), _blur(grey.T)) > BLURRED_SHARE else None


def stretches(route: Route, flaws: Sequence[Flaw | None]) -> list[Stretch]:
    """Join neighbouring keyframes of one flaw. Each stands for the frames up to the next."""
    found, starts = [], (*route.source_indices, route.frames)
    for flaw, group in itertools.groupby(range(len(flaws)), flaws.__getitem__):
        if flaw:
            keyframes = list(group)
            first, last = keyframes[0], keyframes[-1]
            found.append(Stretch(flaw, first, last, starts[first], starts[last + 1] - 1))
    return found


def _slopes(grey: Array) -> Array:
    return np.abs(np.diff(grey, axis=1))


def _blur(grey: Array) -> float:
    """The share of the edges' strength that outlasts more blur: sharp ones lose nearly all."""
    smeared = cv2.blur(grey, (SMEAR_PX, 1))
    # The constant keeps a direction with no edges at all from counting as blurred.
    return float(np.square(_slopes(smeared)).mean() / (np.square(_slopes(grey)).mean() + 0.1))

"""The loss that needs no truth: how far the map of the way back is from that of the way out."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from retrace.geometry import Array
from retrace.mapping.egocentric import EXPLORED, OBSTACLE, REACH_M, SIDE, SURE
from retrace.mapping.estimator import LIMIT, Correction
from retrace.mapping.fusion import Canvas, integrate
from retrace.mapping.recipes import Fitting
from retrace.mapping.runs import Run

MASK_MARGIN, LEAST_OVERLAP_M2 = 5, 1.0
BLUR_M = (0.2, 0.05)  # First and last. Thin walls that lie apart give no gradient without it.
LEAST_WINDOW = 2  # Steps on each side of its middle.
GROWING = 0.7  # The share of iterations in which windows grow and blur fades.
PENALTY = 1e-3


class Comparison(NamedTuple):
    loss: Tensor
    overlap_m2: float


class Trip:
    """A round trip, ready to be fused again and again."""

    def __init__(self, run: Run, settings: Fitting) -> None:
        self._settings, self.turn = settings, int(run.turn)
        self.odometry = torch.from_numpy(run.odometry).float()
        # A leg vouches for a little more than it saw, but for nothing at the rim of its view:
        # walls that are cut off there would pull all motion toward none.
        in_view = cv2.erode(run.maps[..., EXPLORED].max(0), np.ones((5, 5)), borderValue=(0,))
        margin = np.ones((2 * MASK_MARGIN + 1,) * 2)
        vouched = [
            np.minimum(cv2.dilate(each, margin), in_view) for each in run.maps[..., EXPLORED]
        ]
        channels = torch.from_numpy(np.array([run.maps[..., OBSTACLE], vouched]))
        self._obstacles, self._vouched = torch.max_pool2d(channels, SIDE // settings.fusion_side)

    def compare(self, poses: Tensor, frames: Tensor, split: int, blur_m: float) -> Comparison:
        """Fuse the frames before `split`, and the rest. With too little overlap the loss is 0."""
        settings, legs = self._settings, (frames >= split).long()
        canvas = Canvas(poses, settings.fusion_side)
        out, back = canvas.fuse(_blurred(self._obstacles[frames] / 255, blur_m), legs)
        with torch.no_grad():
            mask = canvas.fuse(self._vouched[frames].float(), legs).amin(0) >= SURE
        if (overlap_m2 := float(mask.sum()) * canvas.cell_m**2) < LEAST_OVERLAP_M2:
            return Comparison(0 * poses.sum(), overlap_m2)
        if settings.target == "outbound":
            out = out.detach()
        if settings.masked:
            out, back = out[mask], back[mask]
        if settings.loss == "mse":
            return Comparison((back - out).square().mean(), overlap_m2)
        back = back.clamp(1e-4, 1 - 1e-4)
        return Comparison(-(out * back.log() + (1 - out) * (1 - back).log()).mean(), overlap_m2)


class ConsistencyLoss:
    """Called for each iteration, with a random batch of windows."""

    def __init__(self, model: Correction, runs: Sequence[Run], settings: Fitting) -> None:
        self._model, self._settings = model, settings
        self._trips = [(Trip(run, settings), model.inputs(run)) for run in runs]

    def __call__(self, rng: np.random.Generator, progress: float) -> Tensor:
        batch = [self._trips[i] for i in rng.integers(len(self._trips), size=self._settings.batch)]
        windows = [self._window(trip, rng, progress) for trip, _ in batch]
        chosen = [inputs[span] for (_, inputs), (span, _) in zip(batch, windows, strict=True)]
        corrections = self._model(torch.cat(chosen))
        blur_m = float(np.interp(progress, (0, GROWING), BLUR_M))
        loss = PENALTY * (corrections / LIMIT).square().mean()
        parts = corrections.split([len(inputs) for inputs in chosen])
        for (trip, _), (span, split), part in zip(batch, windows, parts, strict=True):
            poses = integrate(trip.odometry[span] + part)
            stride = min(self._settings.frame_stride, 1 + len(poses) // 16)
            kept = torch.arange(int(rng.integers(stride)), len(poses), stride)
            loss += trip.compare(poses[kept], span.start + kept, split, blur_m).loss / len(batch)
        return loss

    def _window(self, trip: Trip, rng: np.random.Generator, progress: float) -> tuple[slice, int]:
        """Some steps, and the frame that parts them into two legs.

        They are few at first, while the error of a whole trip is too large to see the way from.
        """
        steps, split, windows = len(trip.odometry), trip.turn, self._settings.windows
        if windows == "none":
            return slice(0, steps), split
        share = rng.uniform(0.6, 1) * min(1, 0.25 + 0.75 * progress / GROWING)
        half = round(LEAST_WINDOW * (steps / 2 / LEAST_WINDOW) ** share)
        if (
            windows == "anywhere" and rng.random() > share
        ):  # Short ones at the turn hold only turns.
            split = int(rng.integers(1, steps))
        return slice(max(0, split - half), split + half), split


def disagreement(runs: Sequence[Run], poses: Sequence[Array]) -> tuple[Array, Array]:
    """The masked MSE of each whole trip at these poses, and its legs' overlap in square metres."""
    results = []
    for run, path in zip(runs, poses, strict=True):
        trip, frames = Trip(run, Fitting()), torch.arange(0, len(path), 2)
        loss, overlap_m2 = trip.compare(
            torch.tensor(path[::2]).float(), frames, trip.turn, BLUR_M[1]
        )
        results.append((float(loss), overlap_m2))
    losses, overlaps_m2 = np.array(results).T
    return losses, overlaps_m2


def _blurred(maps: Tensor, sigma_m: float) -> Tensor:
    """Walls widen and keep their height. Blurring after fusion instead would reward a smear."""
    places_m = torch.arange(maps.shape[-1]) * REACH_M / maps.shape[-1]
    exponents = ((places_m[:, None] - places_m) / sigma_m) ** 2 / 2
    band = torch.exp(-exponents.clamp(max=4)) * (exponents < 4)
    return (band @ maps @ band / band[len(band) // 2].sum()).clamp(max=1)

"""How alike two pictures look, with nothing learned: it holds up where simulation taught nothing.

Tokens are centred on their picture's mean, which is mostly its light, and then centred and whitened
by the route's own statistics, so that what the whole route shares counts for little. The score
is their mean cosine under the best shift of the whole picture.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from threadpoolctl import ThreadpoolController

from retrace.geometry import Array

SHIFT_COLUMNS = 3
STATISTICS_KEYFRAMES = 200
ADAPTING_M = 25.0
CHUNK = 64
_THREADS = ThreadpoolController()


@contextmanager
def _one_thread() -> Iterator[None]:
    """On a busy machine BLAS's threads wait on each other, and a tick takes many times as long."""
    with _THREADS.limit(limits=1, user_api="blas"):
        yield


class Appearance:
    @_one_thread()
    def __init__(self, keyframe_tokens: Array, grid: tuple[int, int], shift_rows: int = 1) -> None:
        self._tokens = keyframe_tokens
        sample = _centred(keyframe_tokens[:: 1 + len(keyframe_tokens) // STATISTICS_KEYFRAMES])
        self._mean = self._live_mean = sample.mean(0)
        rows = (sample - self._mean).reshape(-1, sample.shape[-1])
        covariance = rows.T @ rows / len(rows)
        damping = (0.3 * covariance.diagonal().mean() + 1) * np.eye(len(covariance))
        self._metric = np.linalg.inv(covariance + damping).astype(np.float32)
        self._scales = np.concatenate(
            [
                self._whiten(_centred(keyframe_tokens[start : start + CHUNK]) - self._mean)[1]
                for start in range(0, len(keyframe_tokens), CHUNK)
            ]
        )
        self._across = _shifts(grid[0], SHIFT_COLUMNS, 0.7)
        self._down = _shifts(grid[1], shift_rows, 0.4)

    @_one_thread()
    def scores(self, tokens: Array, keyframes: Array) -> Array:
        """About 0.05 for another place, and 0.1 to 0.4 for the same one."""
        query, scales = self._whiten(_centred(tokens) - self._live_mean)
        rows, columns = self._down.shape[1], self._across.shape[1]
        shifted = self._down @ (query * scales).reshape(rows, -1)
        shifted = self._across[:, None] @ shifted.reshape(-1, columns, tokens.shape[-1])
        queries = shifted.reshape(-1, tokens.size)
        scores = []
        for start in range(0, len(keyframes), CHUNK):
            chunk = keyframes[start : start + CHUNK]
            keys = _centred(self._tokens[chunk])
            keys -= self._mean
            keys *= self._scales[chunk]
            scores.append((keys.reshape(len(chunk), -1) @ queries.T).max(1))
        return np.concatenate(scores)

    def adapt(self, tokens: Array, advance_m: float) -> None:
        """Over a long way, learn what all live pictures share: night, or the robot's own nose."""
        share = min(abs(advance_m), 1.0) / ADAPTING_M
        self._live_mean = self._live_mean + share * (_centred(tokens) - self._live_mean)

    def _whiten(self, centred: Array) -> tuple[Array, Array]:
        """Centred tokens times the metric, and the inverse of their length under it."""
        whitened = centred @ self._metric
        return whitened, 1 / np.sqrt((whitened * centred).sum(-1, keepdims=True) + 1)


def _centred(tokens: Array) -> Array:
    floats = tokens.astype(np.float32)
    floats -= np.full((1, tokens.shape[-2]), 1 / tokens.shape[-2], np.float32) @ floats
    return floats


def _shifts(cells: int, reach: int, blur: float) -> Array:
    """Matrices that move an axis by each whole shift, a little blurred to allow for parallax."""
    offsets = (
        np.arange(cells)[:, None] - np.arange(cells) - np.arange(-reach, reach + 1)[:, None, None]
    )
    weights = np.exp(-0.5 * (offsets / blur) ** 2)
    totals = weights.sum((1, 2), keepdims=True)
    return np.asarray(weights / np.sqrt(totals * totals.max()), np.float32)

"""How alike two pictures look, with nothing learned: it holds up where simulation taught nothing.

Tokens are centred on their picture's mean, which is mostly its light, and then centred and whitened
by the route's own statistics, so that what the whole route shares counts for little. So does what
changes when a keyframe is turned into its negative: by night, windows are bright and the sky dark.
The score is the tokens' mean cosine under the best shift of the whole picture.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from threadpoolctl import ThreadpoolController

from retrace.geometry import Array

SHIFT_COLUMNS = 3
STATISTICS_KEYFRAMES = 200
ADAPTING_M = 12.0
CHUNK = 64
SHORTLIST = 96  # Of more keyframes, only so many with the likeliest gist are scored in full.
_THREADS = ThreadpoolController()


@contextmanager
def _one_thread() -> Iterator[None]:
    """On a busy machine BLAS's threads wait on each other, and a tick takes many times as long."""
    with _THREADS.limit(limits=1, user_api="blas"):
        yield


class Appearance:
    @_one_thread()
    def __init__(
        self,
        keyframe_tokens: Array,
        negatives: dict[int, Array],
        grid: tuple[int, int],
        shift_rows: int = 1,
    ) -> None:
        """`negatives` are the tokens of a few keyframes' negatives, by keyframe."""
        self._across = _shifts(grid[0], SHIFT_COLUMNS, 0.7)
        self._down = _shifts(grid[1], shift_rows, 0.4)
        sample = _centred(keyframe_tokens[:: 1 + len(keyframe_tokens) // STATISTICS_KEYFRAMES])
        self._mean = self._live_mean = sample.mean(0)
        changes = np.stack([*negatives.values()]) - keyframe_tokens[[*negatives]].astype(np.float32)
        varied, relit = _covariance(sample - self._mean), _covariance(_centred(changes))
        covariance = (varied + relit * varied.trace() / (relit.trace() + 1)) / 2
        damping = (0.3 * covariance.diagonal().mean() + 1) * np.eye(len(covariance))
        self._metric = np.linalg.inv(covariance + damping).astype(np.float32)
        # Each keyframe ready to be multiplied, in 8 bits, with the size of its step.
        self._keys = np.empty((len(keyframe_tokens), keyframe_tokens[0].size), np.int8)
        self._steps = np.empty(len(keyframe_tokens), np.float32)
        self._gists = np.empty((len(keyframe_tokens), 2 * sample.shape[-1]), np.float32)
        for start in range(0, len(keyframe_tokens), CHUNK):
            keys = _centred(keyframe_tokens[(chunk := slice(start, start + CHUNK))]) - self._mean
            keys *= self._whiten(keys)[1]
            self._gists[chunk], keys = _gists(keys), self._by_column(keys)
            self._steps[chunk] = np.abs(keys).max(1) / 127 + 1e-12
            self._keys[chunk] = np.rint(keys / self._steps[chunk, None])

    @_one_thread()
    def scores(self, tokens: Array, keyframes: Array, guess: int) -> Array:
        """About 0.05 for another place, and 0.1 to 0.4 for the same one.

        Keyframes about the `guess` are always scored in full: by night the gist often misses.
        """
        query, scales = self._whiten(_centred(tokens) - self._live_mean)
        query *= scales
        if len(keyframes) <= SHORTLIST:
            return self._scored(query, keyframes)
        rough = self._gists @ _gists(query[None])[0]
        rough[max(0, guess - SHORTLIST // 8) : guess + SHORTLIST // 8 + 1] = np.inf
        best = np.argpartition(rough[keyframes], -SHORTLIST)[-SHORTLIST:]
        scored = self._scored(query, keyframes[best])
        scores = np.full(len(keyframes), scored.min())
        scores[best] = scored
        return scores

    def _scored(self, query: Array, keyframes: Array) -> Array:
        columns = self._across.shape[1]
        shifted = self._down @ query.reshape(self._down.shape[1], -1)
        queries = self._by_column(shifted).reshape(len(shifted) * columns, -1)
        scores = []
        for start in range(0, len(keyframes), CHUNK):
            keys = self._keys[keyframes[start : start + CHUNK]].astype(np.float32)
            # Every column against every column. A shift across is then a weighted sum of those.
            products = queries @ keys.reshape(len(keys) * columns, -1).T
            products = products.reshape(len(shifted), columns, len(keys), columns)
            scores.append(np.tensordot(self._across, products, ((1, 2), (3, 1))).max((0, 1)))
        return np.asarray(np.concatenate(scores) * self._steps[keyframes])

    def adapt(self, tokens: Array, advance_m: float) -> None:
        """Over a long way, learn what all live pictures share: night, or the robot's own nose."""
        share = min(abs(advance_m), 1.0) / ADAPTING_M
        self._live_mean = self._live_mean + share * (_centred(tokens) - self._live_mean)

    def _by_column(self, pictures: Array) -> Array:
        """Each picture's tokens as one row, a column of the grid after another."""
        grids = pictures.reshape(len(pictures), self._down.shape[1], self._across.shape[1], -1)
        return grids.swapaxes(1, 2).reshape(len(pictures), -1)

    def _whiten(self, centred: Array) -> tuple[Array, Array]:
        """Centred tokens times the metric, and the inverse of their length under it."""
        whitened = centred @ self._metric
        return whitened, 1 / np.sqrt(np.einsum("...c,...c", whitened, centred)[..., None] + 1)


def _centred(tokens: Array) -> Array:
    floats = tokens.astype(np.float32)
    floats -= np.full((1, tokens.shape[-2]), 1 / tokens.shape[-2], np.float32) @ floats
    return floats


def _covariance(centred: Array) -> Array:
    rows = centred.reshape(-1, centred.shape[-1])
    return np.asarray(rows.T @ rows / len(rows))


def _gists(pictures: Array) -> Array:
    """The sums of each picture's upper and lower tokens, which a turn changes little."""
    return np.hstack([half.sum(1) for half in np.array_split(pictures, 2, axis=1)])


def _shifts(cells: int, reach: int, blur: float) -> Array:
    """Matrices that move an axis by each whole shift, a little blurred to allow for parallax."""
    offsets = (
        np.arange(cells)[:, None] - np.arange(cells) - np.arange(-reach, reach + 1)[:, None, None]
    )
    weights = np.exp(-0.5 * (offsets / blur) ** 2)
    totals = weights.sum((1, 2), keepdims=True)
    return np.asarray(weights / np.sqrt(totals * totals.max()), np.float32)

"""Batches for a policy that sees its last frames and one goal picture.

A sample is seven pictures, but the next sample shares six of them. So samples are drawn in runs,
and each picture of a batch is decoded, augmented and encoded once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from retrace.geometry import Array
from retrace.models.subgoal import FAR_STEPS, FRAMES, STEP_M
from retrace.navigation.model import Model
from retrace.navigation.subgoals import next_node
from retrace.routes import pictures
from retrace.training.shards import Episode, TokenCache, read_shard

RUNS, LONGEST_RUN = 16, 16  # A batch has at least this many runs, to keep it varied.
HINDSIGHT_FRAMES = 10
# A policy that picks its own subgoals must also know close goals, and goals from elsewhere.
CLOSE_SHARE, ELSEWHERE_SHARE = 0.3, 0.1
_LUMA = np.array([0.299, 0.587, 0.114])


class Clips:
    """The shards now in memory: as pictures to augment afresh, or else as cached tokens."""

    def __init__(
        self,
        shards: Sequence[Path],
        cache: TokenCache,
        model: Model,
        budget_bytes: int,
        *,
        augment: bool,
        recorded: bool,
    ) -> None:
        """Take shards in order until the budget is full. `recorded` drives have no subgoals."""
        assert model.manifest.subgoals
        self._model, self._augment, self._recorded = model, augment, recorded
        self._picks_subgoals = not model.manifest.subgoals.places_px
        self._jpegs: list[bytes] = []
        self._tokens: list[Array] = []
        parts, frames = [], 0
        for shard in shards:
            if not (episodes := read_shard(shard, with_jpegs=augment)):
                continue
            for episode in episodes:
                parts.append(_samples(episode, frames))
                frames += len(episode.taught.poses) + len(episode.repeat.poses)
                self._jpegs += [*episode.taught.jpegs, *episode.repeat.jpegs]
            if augment:
                budget_bytes -= shard.stat().st_size
            else:
                self._tokens.extend(tokens := cache.get(shard, model))
                budget_bytes -= tokens.nbytes
            if budget_bytes <= 0:
                break
        self._samples = {name: np.concatenate([p[name] for p in parts]) for name in parts[0]}

    def draw(self, rng: np.random.Generator, size: int) -> "ClipBatch":
        count, run = len(self._samples["frame"]), min(max(size // RUNS, 1), LONGEST_RUN)
        picks = (rng.integers(count, size=(-(-size // run), 1)) + np.arange(run)).ravel()[:size]
        drawn = {name: values[picks % count] for name, values in self._samples.items()}
        frame, lots = drawn["frame"], rng.random(size)
        history = np.maximum(frame[:, None] + np.arange(1 - FRAMES, 1), drawn["first"][:, None])
        reach = int(FAR_STEPS) if self._picks_subgoals else HINDSIGHT_FRAMES
        later = np.minimum(frame + rng.integers(reach + 1, size=size), drawn["last"])
        in_hindsight = self._recorded | (self._picks_subgoals & (lots < CLOSE_SHARE))
        elsewhere = self._picks_subgoals & (lots > 1 - ELSEWHERE_SHARE)
        goals = np.where(in_hindsight, later, drawn["subgoal"])
        steps = np.where(in_hindsight, later - frame, drawn["subgoal_steps"])
        return ClipBatch(
            self,
            int(rng.integers(2**63)),
            history,
            np.where(elsewhere, rng.choice(self._samples["frame"], size), goals),
            {
                "waypoints": drawn["waypoints"],
                "goal_steps": steps.astype(np.float32),
                "reachable": ~elsewhere,
            },
        )

    def load(self, frames: Array, seed: int) -> Array:
        """Pictures (uint8) for the encoder, or its tokens."""
        if not self._augment:
            return np.stack([self._tokens[frame] for frame in frames])
        views = (self._model.view(pictures.decode(self._jpegs[frame])) for frame in frames)
        # Seeded by frame, so that processes which share a batch see what one alone would.
        rngs = (np.random.default_rng([seed, frame]) for frame in frames)
        return np.stack(list(map(jittered, views, rngs)))


@dataclass(frozen=True)
class ClipBatch:
    clips: Clips
    seed: int
    history: Array  # (B, FRAMES): frames, oldest first.
    goals: Array
    labels: dict[str, Array]

    def share(self, rank: int, processes: int) -> dict[str, Array]:
        """`history` indexes `seen`; that and `goals` index `frames`."""
        mine = np.array_split(np.arange(len(self.goals)), processes)[rank]
        seen, history = np.unique(self.history[mine], return_inverse=True)
        frames = np.union1d(seen, self.goals[mine])
        return {name: values[mine] for name, values in self.labels.items()} | {
            "frames": self.clips.load(frames, self.seed),
            "seen": np.searchsorted(frames, seen),
            "history": history.reshape(-1, FRAMES),
            "goals": np.searchsorted(frames, self.goals[mine]),
        }


def jittered(rgb: Array, rng: np.random.Generator) -> Array:
    """Colour jitter, as one matrix, and sometimes posterisation."""
    brightness, contrast, saturation = rng.uniform(0.6, 1.4, 3)
    hue = cv2.Rodrigues(np.full(3, rng.uniform(-0.1, 0.1) * 2 * np.pi / 3**0.5))[0]  # About grey.
    colour = (saturation * np.eye(3) + (1 - saturation) * _LUMA) @ hue
    mean = np.full(3, (1 - contrast) * (_LUMA @ cv2.mean(rgb)[:3]))
    rgb = cv2.transform(rgb, brightness * np.column_stack([contrast * colour, mean]))
    return np.bitwise_and(rgb, np.uint8(256 - 2 ** rng.choice([0, 0, 0, 2, 3, 4])))


def _samples(episode: Episode, first_frame: int) -> dict[str, Array]:
    """A row for each labelled frame. Frames are counted over all episodes, taught before repeat."""
    taught, repeat = episode.taught, episode.repeat
    frames = first_frame + len(taught.poses) + np.arange(len(repeat.poses))
    # A push breaks the drive: no history or goal reaches across it.
    starts = np.union1d(frames[episode.shoved], frames[:1])
    piece = np.searchsorted(starts, frames, "right") - 1
    subgoals = next_node(taught.arcs_m, repeat.arcs_m)
    return {
        "frame": frames,
        "first": starts[piece],
        "last": np.append(starts[1:] - 1, frames[-1])[piece],
        "subgoal": first_frame + subgoals,
        "subgoal_steps": (taught.arcs_m[subgoals] - repeat.arcs_m) / STEP_M,
        "waypoints": episode.waypoints,
    }

"""A bundle running on ONNX Runtime: encode a picture, match it to keyframes, steer."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from retrace.files import PathLike, reading
from retrace.geometry import Array
from retrace.navigation.bundle import ENCODER_FILE, PLACES_FILE, WEIGHTS_FILE, Bundle
from retrace.navigation.control import follow, head_for
from retrace.navigation.runtime import CPU, CUDA, TENSORRT, Graph, providers_for
from retrace.routes.pictures import resized, squashed

VIEW_ASPECT = 16 / 9
MAX_VIEW_HFOV_DEG = 130.0  # The widest lens in training. Wider ones are read as if they were this.
PHONE_LIFT = 0.25  # Of its height: how far a robot raises its view, to see what a phone saw.
# The lookout cuts the picture into sectors, and the range in each into these bins and "beyond".
SECTORS, RANGES_M = 30, np.geomspace(0.2, 2.4, 15)
_NONE = np.zeros(0, np.float32)


class Scan(NamedTuple):
    """What the lookout makes of one picture, by sector from left to right."""

    ranges: Array  # (SECTORS, bins): where the nearest obstacle may be.
    new: Array  # (SECTORS,): the chance that it was not there at teaching.
    hfov_rad: Array


class Sight(NamedTuple):
    """B live pictures, each matched to K keyframes. A policy takes the fields that it declares."""

    tokens: Array
    keyframe_tokens: Array
    hfov_rad: Array
    # The matcher's findings, where there is one.
    poses: Array = _NONE  # (B, K, 3): each keyframe's pose in the robot's frame.
    spreads: Array = _NONE  # (B, K, 3): the expected size of each pose's error.
    near_logits: Array = _NONE  # (B, K): whether the keyframe is near at all.
    features: Array = _NONE  # (B, K, C).
    likeness: Array = _NONE  # (B, K, N): the best match that each live token has.


class Model:
    """Holds no state of a run, so any number of navigators can share one."""

    def __init__(self, model: PathLike | None = None, *, engine_cache: Path | None = None) -> None:
        """With `engine_cache` it prefers TensorRT, whose engines take minutes to build."""
        bundle = Bundle(model)
        self.id, self.manifest, self._folder = bundle.id, bundle.manifest, bundle.folder
        graphs, providers = self.manifest.initialisers, providers_for(engine_cache, bundle.id)
        name, weights = "encoder.onnx", bundle.encoder_weights()
        # Only the encoder goes to TensorRT: it is most of the work, and has one shape.
        if providers != [CPU]:
            self._encoder = Graph(bundle, name, weights, providers)
        if providers == [CPU] or self.provider == CPU:
            name = "encoder-int8.onnx" if "encoder-int8.onnx" in graphs else name
            self._encoder = Graph(bundle, name, weights, [CPU], single=True)
        source, sums, subgoals = self.manifest.encoder, self.manifest.sha256, self.manifest.subgoals
        self.encoder_hash = (source.sha256 if source else sums[ENCODER_FILE])[:8] + sums[name][:8]
        self.controller = head_for if subgoals and subgoals.controller == "bearing" else follow
        weights, providers = bundle.read(WEIGHTS_FILE), providers_for(None, bundle.id)
        if not subgoals:
            names = ["matcher", "policy"] + ["lookout"] * ("lookout.onnx" in graphs)
        else:
            names = ["policy"] + ["distances"] * (not subgoals.places_px)
        self._heads = {
            name: Graph(bundle, f"{name}.onnx", weights, providers, single=name == "lookout")
            for name in names
        }
        if subgoals and subgoals.places_px:
            weights = bundle.read(PLACES_FILE)
            self._heads["places"] = Graph(bundle, "places.onnx", weights, providers)
        if self.provider != TENSORRT:  # Which takes minutes, so its user chooses when.
            self.warm_up()

    @property
    def provider(self) -> str:
        """What really runs the encoder. ONNX Runtime falls back without a word."""
        return self._encoder.provider

    def warm_up(self) -> None:
        """Run every graph once, as the first run builds engines and can take very long."""
        with reading(self._folder, "unless the device is at fault, export the model again"):
            self._run_every_graph()

    def _run_every_graph(self) -> None:
        rgb = np.zeros((90, 160, 3), np.uint8)
        tokens, hfov_rad = self.encode([rgb]), np.ones(1, np.float32)
        keyframes = tokens[:, None].repeat(len(self.manifest.window_m), axis=1)
        sight = self.match(tokens, keyframes, hfov_rad)
        self.steer(sight, self.initial_state(1))
        self.look_out(tokens, hfov_rad, sight.likeness)
        if "places" in self._heads:
            self.describe_place(rgb)
        if "distances" in self._heads:
            self.distances(tokens, keyframes, self.initial_state(1))

    @staticmethod
    def shared(model: PathLike | None = None) -> "Model":
        """The same as Model(model), but the last one loaded is used again if it has not changed."""
        bundle = Bundle(model)
        return _cached_model(bundle.folder, bundle.id)

    def view(self, rgb: Array, zoom: float = 1.0, lift: float = 0.0) -> Array:
        """What the encoder is given: the middle 16:9, or for the papers' models all, squashed.

        `zoom` narrows the former, and `lift` raises it by a share of its height, if there is room.
        """
        if self.manifest.subgoals:
            return squashed(rgb, *self.manifest.picture_px)
        height, width = rgb.shape[:2]
        left = round(width * (1 - 1 / zoom) / 2)
        top = max(0, round((height - width / zoom / VIEW_ASPECT) / 2))
        left, top = min(left, width // 2 - 1), min(top, height // 2 - 1)
        up = min(top, round(lift * (height - 2 * top)))
        view = rgb[top - up : height - top - up, left : width - left]
        return resized(view, *self.manifest.picture_px)

    def encode(self, pictures: Sequence[Array]) -> Array:
        """The tokens of each picture's view. The matcher's are (B, N, C), int8."""
        return self.encode_views([self.view(rgb) for rgb in pictures])

    def encode_views(self, views: Sequence[Array]) -> Array:
        # A GPU takes a batch in one call. TensorRT's engine has one shape, and on a CPU each
        # picture's 8-bit scales would depend on the others.
        batches = [np.stack(views)] if self.provider == CUDA else [view[None] for view in views]
        return np.concatenate([self._encoder(pictures=batch)["tokens"] for batch in batches])

    def match(self, tokens: Array, keyframe_tokens: Array, hfov_rad: Array) -> Sight:
        """Shapes (B, N, C), (B, K, N, C) and (B,)."""
        inputs = {"tokens": tokens, "keyframe_tokens": keyframe_tokens, "hfov_rad": hfov_rad}
        return Sight(
            **inputs, **({} if self.manifest.subgoals else self._heads["matcher"](**inputs))
        )

    def describe_place(self, rgb: Array) -> Array:
        """A unit vector, from a model that picks its subgoals by place recognition."""
        assert self.manifest.subgoals
        assert self.manifest.subgoals.places_px
        picture = squashed(rgb, *self.manifest.subgoals.places_px)
        return self._heads["places"](pictures=picture[None])["descriptors"][0]

    def distances(
        self, tokens: Array, keyframe_tokens: Array, state: dict[str, Array]
    ) -> tuple[Array, dict[str, Array]]:
        """Frames (B, K) to each keyframe and the next state, from one that picks its own."""
        outputs = self._heads["distances"](tokens=tokens, keyframe_tokens=keyframe_tokens, **state)
        return outputs["distances"], {name: outputs[f"next_{name}"] for name in state}

    def look_out(self, tokens: Array, hfov_rad: Array, likeness: Array | None) -> Scan | None:
        """Obstacles in one picture, if the model sees any. `likeness` lets it tell what is new."""
        if "lookout" not in self._heads:
            return None
        if likeness is None:
            likeness = np.zeros((1, 1, tokens.shape[1]), np.float32)
        outputs = self._heads["lookout"](tokens=tokens, hfov_rad=hfov_rad, likeness=likeness)
        return Scan(outputs["ranges"][0], outputs["new"][0], hfov_rad)

    def initial_state(self, batch: int) -> dict[str, Array]:
        shapes = self.manifest.policy_state
        return {name: np.zeros((batch, *shape), np.float32) for name, shape in shapes.items()}

    def steer(self, sight: Sight, state: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        """Waypoints (B, 5, 3) and the next state, from those inputs that the bundle declares."""
        inputs: dict[str, Array] = {
            name: getattr(sight, name) for name in self.manifest.policy_inputs
        }
        outputs = self._heads["policy"](**inputs, **state)
        return outputs["waypoints"], {name: outputs[f"next_{name}"] for name in state}


@functools.lru_cache(maxsize=1)
def _cached_model(folder: PathLike, _bundle_id: str) -> Model:
    return Model(folder)


def sector_edges_rad(hfov_rad: float, sectors: int = SECTORS) -> Array:
    """Bearings from left to right that cut a picture into strips of equal width."""
    return np.arctan(np.linspace(1, -1, sectors + 1) * np.tan(hfov_rad / 2))


def window(arcs_m: Array, at_m: Array | float, offsets_m: Array | Sequence[float]) -> Array:
    """The keyframes nearest to these offsets from a place on the route, shape (..., K).

    Choosing by arc and not by index shows the policy the same stretch on dense and sparse routes.
    """
    wanted_m = np.asarray(at_m)[..., None] + offsets_m
    after = np.minimum(arcs_m.searchsorted(wanted_m), len(arcs_m) - 1)
    before = np.maximum(after - 1, 0)
    return np.where(wanted_m - arcs_m[before] < arcs_m[after] - wanted_m, before, after)

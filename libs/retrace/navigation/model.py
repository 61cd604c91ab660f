"""A bundle running on ONNX Runtime: encode a picture, match it to keyframes, steer."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnxruntime
import safetensors.numpy

from retrace.errors import RetraceError, describe
from retrace.files import PathLike
from retrace.geometry import Array
from retrace.navigation.bundle import WEIGHTS_FILE, Bundle
from retrace.routes.pictures import resized

VIEW_ASPECT = 16 / 9
MAX_VIEW_HFOV_DEG = 130.0  # The widest lens in training. Wider ones are read as if they were this.
_PROVIDERS = [
    name
    for name in ("CUDAExecutionProvider", "CPUExecutionProvider")
    if name in onnxruntime.get_available_providers()
]
if "CUDAExecutionProvider" in _PROVIDERS and hasattr(onnxruntime, "preload_dlls"):
    onnxruntime.preload_dlls()  # Finds CUDA libraries that pip installed.


class Sight(NamedTuple):
    """B live pictures, each matched to K keyframes. A policy takes the fields that it declares."""

    tokens: Array
    keyframe_tokens: Array
    hfov_rad: Array
    poses: Array  # (B, K, 3): each keyframe's pose in the robot's frame.
    spreads: Array  # (B, K, 3): the expected size of each pose's error.
    near_logits: Array  # (B, K): whether the keyframe is near at all.
    features: Array  # (B, K, C).


class Model:
    """Holds no state of a run, so any number of navigators can share one."""

    def __init__(self, model: PathLike | None = None) -> None:
        bundle = Bundle(model)
        self.id, self.manifest = bundle.id, bundle.manifest
        sums = self.manifest.encoder.sha256, self.manifest.sha256.get("encoder.onnx", "")
        self.encoder_hash = "".join(digest[:8] for digest in sums)
        self._encoder = _Graph(bundle, "encoder.onnx", bundle.encoder_weights())
        weights = bundle.read(WEIGHTS_FILE)
        self._matcher = _Graph(bundle, "matcher.onnx", weights)
        self._policy = _Graph(bundle, "policy.onnx", weights)

    @staticmethod
    def shared(model: PathLike | None = None) -> "Model":
        """The same as Model(model), but the last one loaded is used again if it has not changed."""
        bundle = Bundle(model)
        return _cached_model(bundle.folder, bundle.id)

    def encode(self, pictures: Sequence[Array], zoom: float = 1.0) -> Array:
        """Tokens (B, N, C), int8, of each picture's middle 16:9. `zoom` narrows the view."""
        views = []
        for rgb in pictures:
            height, width = rgb.shape[:2]
            left = round(width * (1 - 1 / zoom) / 2)
            top = max(0, round((height - width / zoom / VIEW_ASPECT) / 2))
            left, top = min(left, width // 2 - 1), min(top, height // 2 - 1)
            views.append(
                resized(rgb[top : height - top, left : width - left], *self.manifest.picture_px)
            )
        return self._encoder(pictures=np.stack(views))["tokens"]

    def match(self, tokens: Array, keyframe_tokens: Array, hfov_rad: Array) -> Sight:
        """Shapes (B, N, C), (B, K, N, C) and (B,)."""
        inputs = {"tokens": tokens, "keyframe_tokens": keyframe_tokens, "hfov_rad": hfov_rad}
        return Sight(**inputs, **self._matcher(**inputs))

    def initial_state(self, batch: int) -> dict[str, Array]:
        shapes = self.manifest.policy_state
        return {name: np.zeros((batch, *shape), np.float32) for name, shape in shapes.items()}

    def steer(self, sight: Sight, state: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        """Waypoints (B, 5, 3) and the next state, from those inputs that the bundle declares."""
        inputs: dict[str, Array] = {
            name: getattr(sight, name) for name in self.manifest.policy_inputs
        }
        outputs = self._policy(**inputs, **state)
        return outputs["waypoints"], {name: outputs[f"next_{name}"] for name in state}


@functools.lru_cache(maxsize=1)
def _cached_model(folder: PathLike, _bundle_id: str) -> Model:
    return Model(folder)


def window(arcs_m: Array, at_m: Array | float, offsets_m: Array | Sequence[float]) -> Array:
    """The keyframes nearest to these offsets from a place on the route, shape (..., K).

    Choosing by arc and not by index shows the policy the same stretch on dense and sparse routes.
    """
    wanted_m = np.add(np.asarray(at_m)[..., None], offsets_m)
    after = np.minimum(np.searchsorted(arcs_m, wanted_m), len(arcs_m) - 1)
    before = np.maximum(after - 1, 0)
    return np.where(wanted_m - arcs_m[before] < arcs_m[after] - wanted_m, before, after)


class _Graph:
    def __init__(self, bundle: Bundle, name: str, weights: bytes) -> None:
        graph = bundle.read(name)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # A second thread gains nothing on graphs this small.
        options.enable_cpu_mem_arena = False  # Or a batch's peak would be held for good.
        options.log_severity_level = 4
        try:
            arrays = safetensors.numpy.load(weights)
            names = list(bundle.manifest.initialisers[name])
            # ONNX Runtime borrows these, so they must live as long as the session does.
            self._weights = [onnxruntime.OrtValue.ortvalue_from_numpy(arrays[key]) for key in names]
            options.add_external_initializers(names, self._weights)
            self._session = onnxruntime.InferenceSession(graph, options, _PROVIDERS)
        except Exception as error:  # Neither library's errors share a base class.
            raise RetraceError(
                f"cannot load {bundle.folder / name} ({describe(error)}); export the model again"
            ) from None
        self._outputs = [output.name for output in self._session.get_outputs()]

    def __call__(self, **inputs: Array) -> dict[str, Array]:
        return dict(zip(self._outputs, self._session.run(None, inputs), strict=True))

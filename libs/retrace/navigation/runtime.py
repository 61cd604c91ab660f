"""One graph of a bundle, on ONNX Runtime."""

from pathlib import Path
from typing import Any

import cv2
import onnxruntime
import safetensors.numpy

from retrace.files import make_folder, reading
from retrace.geometry import Array
from retrace.navigation.bundle import Bundle

MAX_THREADS = 4
TENSORRT, CUDA, CPU = (f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CPU"))
if CUDA in onnxruntime.get_available_providers() and hasattr(onnxruntime, "preload_dlls"):
    onnxruntime.preload_dlls()  # Finds CUDA libraries that pip installed.


def providers_for(engine_cache: Path | None, bundle_id: str) -> list[Any]:
    available = onnxruntime.get_available_providers()
    providers: list[Any] = [name for name in (CUDA, CPU) if name in available]
    if engine_cache and TENSORRT in available:
        # An engine holds the weights, and suits one version of the runtime.
        make_folder(folder := engine_cache / f"{bundle_id}-{onnxruntime.__version__}")
        options = {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(folder)}
        providers.insert(0, (TENSORRT, options | {"trt_timing_cache_enable": True}))
    return providers


class Graph:
    def __init__(
        self,
        bundle: Bundle,
        name: str,
        weights: bytes,
        providers: list[Any],
        *,
        single: bool = False,
    ) -> None:
        """With `single` the batch is always one, and arithmetic on shapes is done at load."""
        graph = bundle.read(name)
        options = onnxruntime.SessionOptions()
        # A second thread gains nothing on graphs as small as the matcher's. A process that is one
        # of many has told OpenCV to use one.
        threads = min(cv2.getNumThreads(), MAX_THREADS) if bundle.manifest.subgoals else 1
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Between runs.
        options.enable_cpu_mem_arena = False  # Or a batch's peak would be held for good.
        options.log_severity_level = 4
        if single:
            options.add_free_dimension_override_by_name("B", 1)
        with reading(bundle.folder / name, "export the model again"):
            arrays = safetensors.numpy.load(weights)
            names = list(bundle.manifest.initialisers[name])
            # ONNX Runtime borrows these, so they must live as long as the session does.
            self._weights = [onnxruntime.OrtValue.ortvalue_from_numpy(arrays[key]) for key in names]
            options.add_external_initializers(names, self._weights)
            self._session = onnxruntime.InferenceSession(graph, options, providers)
        self._outputs = [output.name for output in self._session.get_outputs()]
        self.provider: str = self._session.get_providers()[0]

    def __call__(self, **inputs: Array) -> dict[str, Array]:
        return dict(zip(self._outputs, self._session.run(None, inputs), strict=True))

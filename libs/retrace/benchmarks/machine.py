"""What this machine is, how near the encoder comes to its peak, and what the paper would take."""

import math
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from retrace.benchmarks.measure import Job, MissingError, Reading, median_s
from retrace.errors import RetraceError
from retrace.navigation.model import Model
from retrace.navigation.runtime import CPU
from retrace.workers import core_count, use_one_thread

INTEGER_PRODUCT, FLOAT_PRODUCT = ("uint8", "int32", "MatMulInteger"), ("float", "float", "MatMul")
SIDES = (256, 512, 1024)
PAPER_SAMPLES = 12e6
PAPER_PASSES = 5.5  # Each of ten rounds trains once on all that it has so far.


def describe(job: Job) -> dict[str, Any]:
    renderer = None
    with suppress(ModuleNotFoundError, RetraceError):
        from retrace.sim.renderer import gl_context

        renderer = gl_context().info["GL_RENDERER"]
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": names[0] if names else platform.machine(),
        "cores": core_count(),
        "gl_renderer": renderer,
        "onnx_provider": Model(job.model).provider,
    }


def encoder(job: Job, bundle: Path | None) -> dict[str, Reading]:
    """A ViT's products a second, against large square ones in its number type, on one core."""
    use_one_thread()
    model = Model(bundle)
    if model.provider != CPU:
        raise MissingError("the peak is measured on processors only; set CUDA_VISIBLE_DEVICES=''")
    manifest, (width_px, height_px) = model.manifest, model.manifest.picture_px
    rgb = np.random.default_rng(job.seed).integers(256, size=(height_px, width_px, 3), dtype="u1")
    tokens, width = 1 + math.prod(manifest.token_grid), model.encode([rgb]).shape[-1]
    blocks = len(set(re.findall(r"blocks\.\d+", " ".join(manifest.initialisers["encoder.onnx"]))))
    products = rgb.size * width + blocks * tokens * width * (12 * width + 2 * tokens)
    ours = 2e-9 * products / median_s(lambda: model.encode([rgb]))
    integer = "encoder-int8.onnx" in manifest.initialisers
    peak = max(_peak_per_s(side, integer=integer) for side in SIDES) / 1e9
    kind = f"{'int8' if integer else 'float32'} peak of one core"
    return {"ours": Reading(ours, f"{ours / peak:.0%} of the {kind}"), "peak": Reading(peak)}


def paper_hours(_job: Job, collection: Reading, training: Reading) -> Reading:
    collecting_h = PAPER_SAMPLES / collection.value / 3600
    training_h = PAPER_PASSES * PAPER_SAMPLES / training.value / 3600
    note = f"worked out: {collecting_h:.1f} h collecting, {training_h:.1f} h training"
    most_mb = max(collection.peak_mb or 0, training.peak_mb or 0)
    return Reading(collecting_h + training_h, f"{note} {training.note}", most_mb)


def _peak_per_s(side: int, *, integer: bool) -> float:
    """ONNX Runtime's with packed weights, or for floats BLAS's if that is faster."""
    import onnx.parser

    left, right = (np.ones((side, side), kind if integer else "f4") for kind in ("u1", "i1"))
    given, made, product = INTEGER_PRODUCT if integer else FLOAT_PRODUCT
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> peak ({given}[{side}, {side}] x) '
        f"=> ({made}[{side}, {side}] y) {{ y = {product}(x, w) }}"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(right, "w"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, [CPU])
    times_s = [median_s(lambda: session.run(None, {"x": left}), 0.1)]
    if not integer:
        times_s.append(median_s(lambda: left @ right, 0.1))
    return 2 * side**3 / min(times_s)

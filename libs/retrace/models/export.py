"""Torch to bundle."""

import functools
import logging
import warnings
from pathlib import Path
from typing import Any

import onnx
import safetensors.torch
import torch
from torch import Tensor, nn

from retrace.models import encoder, matcher
from retrace.models.quantise import quantised
from retrace.navigation.bundle import WEIGHTS_FILE, Manifest, write_bundle

MANIFEST = Manifest(
    architecture="matcher",
    encoder=encoder.SOURCE,
    picture_px=(encoder.COLUMNS * encoder.PATCH_PX, encoder.ROWS * encoder.PATCH_PX),
    token_grid=(encoder.COLUMNS, encoder.ROWS),
    window_m=matcher.WINDOW_M,
    policy_inputs=("features",),
)
MATCHER_OUTPUTS = ["poses", "spreads", "near_logits", "features", "likeness"]


def save_bundle(network: matcher.Network, out: Path) -> Path:
    weights = {
        name: value.cpu().contiguous().clone() for name, value in network.state_dict().items()
    }
    graphs = _graphs()
    manifest = MANIFEST.model_copy(update={"initialisers": {n: g[1] for n, g in graphs.items()}})
    files = {name: graph for name, (graph, _) in graphs.items()}
    return write_bundle(out, manifest, files | {WEIGHTS_FILE: safetensors.torch.save(weights)})


@functools.cache
def _graphs() -> dict[str, tuple[bytes, tuple[str, ...]]]:
    """The graphs hold no weights, so one export serves every checkpoint of a run."""
    count, (width, height) = len(matcher.WINDOW_M), MANIFEST.picture_px
    pictures = {"pictures": torch.zeros(2, height, width, 3, dtype=torch.uint8)}
    pairs = {
        "tokens": torch.zeros(2, matcher.TOKENS, encoder.WIDTH, dtype=torch.int8),
        "keyframe_tokens": torch.zeros(2, count, matcher.TOKENS, encoder.WIDTH, dtype=torch.int8),
        "hfov_rad": torch.ones(2),
    }
    features = {"features": torch.zeros(2, count, matcher.FEATURES)}
    view = {name: pairs[name] for name in ("tokens", "hfov_rad")}
    view["likeness"] = torch.zeros(2, count, matcher.TOKENS)
    with torch.random.fork_rng(devices=[]):  # Building these must not move a run's random state.
        graph, weights = _trace(encoder.Encoder(), "", pictures, ["tokens"])
        lookout = matcher.Lookout(matcher.Surfaces())
        return {
            "encoder.onnx": (graph, weights),
            "encoder-int8.onnx": (quantised(graph), weights),
            "lookout.onnx": _trace(lookout, "lookout.", view, ["ranges", "new"]),
            "matcher.onnx": _trace(matcher.Matcher(), "matcher.", pairs, MATCHER_OUTPUTS),
            "policy.onnx": _trace(matcher.Policy(), "policy.", features, ["waypoints"]),
        }


def _trace(
    module: nn.Module, prefix: str, inputs: dict[str, Tensor], outputs: list[str]
) -> tuple[bytes, tuple[str, ...]]:
    """Return the graph without its weights, and the names under which it wants them."""
    free = torch.export.Dim.DYNAMIC
    shapes = {
        name: {0: free, 1: free} if name in ("keyframe_tokens", "likeness") else {0: free}
        for name in inputs
    }
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module.eval(),
            kwargs=inputs,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=shapes,
            opset_version=18,
            dynamo=True,
            optimize=False,  # It would fold weights into the graph. ONNX Runtime does so at load.
            verbose=False,
        )
    assert program is not None
    names = [name for name in module.state_dict() if name in program.model.graph.initializers]
    for name in names:
        program.model.graph.initializers[name].name = prefix + name
    model, keys = program.model_proto, tuple(prefix + name for name in names)
    for tensor in model.graph.initializer:
        if tensor.name in keys:
            onnx.external_data_helper.set_external_data(tensor, "given-at-load")
            tensor.ClearField("raw_data")
    graph = model.graph
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for part in parts:
        part.ClearField("metadata_props")  # Stack traces, with the paths of whoever exported it.
    del graph.value_info[:]
    model.ir_version = 8  # Enough for opset 18, and JetPack 6's ONNX Runtime reads it.
    return model.SerializeToString(), keys

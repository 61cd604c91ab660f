"""A module as an ONNX graph that holds no weights, so that one trace serves every checkpoint."""

import io
import logging
import warnings
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

OPSET = 18
_BY_KEYFRAME = ("keyframe_tokens", "likeness", "distances")  # Their second axis is free too.


class Graph(NamedTuple):
    data: bytes
    weights: tuple[str, ...]  # The names under which it wants them.


def exported(
    module: nn.Module, prefix: str, inputs: dict[str, Tensor], outputs: list[str]
) -> Graph:
    """By torch.export. Its weights are named as in the module, after `prefix`."""
    free = torch.export.Dim.DYNAMIC
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module.eval(),
            kwargs=inputs,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes={name: dict.fromkeys(_free_axes(name), free) for name in inputs},
            opset_version=OPSET,
            dynamo=True,
            optimize=False,  # It would fold weights into the graph. ONNX Runtime does so at load.
            verbose=False,
        )
    assert program is not None
    for given in program.model.graph.inputs:
        assert given.name
        assert given.shape is not None
        given.shape = shape = given.shape.copy()
        for axis, label in _free_axes(given.name).items():
            shape[axis] = label
    names = [name for name in module.state_dict() if name in program.model.graph.initializers]
    for name in names:
        program.model.graph.initializers[name].name = prefix + name
    return _without_weights(program.model_proto, tuple(prefix + name for name in names))


def traced(module: nn.Module, inputs: dict[str, Tensor], outputs: list[str]) -> Graph:
    """By running it once, which is far quicker than `exported` for a deep or unrolled network."""
    stream = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            stream,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=outputs,
            dynamic_axes={name: _free_axes(name) for name in (*inputs, *outputs)},
            opset_version=OPSET,
            dynamo=False,
            # Weights come out as further inputs: none is folded away or merged with its equal.
            export_params=False,
            do_constant_folding=False,
            keep_initializers_as_inputs=True,
        )
    model = onnx.load_from_string(stream.getvalue())
    graph, used = model.graph, {name for node in model.graph.node for name in node.input}
    for given in [given for given in graph.input if given.name not in inputs]:
        graph.input.remove(given)
        if given.name in used:
            kind = given.type.tensor_type
            dims = [axis.dim_value for axis in kind.shape.dim]
            graph.initializer.add(name=given.name, data_type=kind.elem_type, dims=dims)
    return _without_weights(model, tuple(tensor.name for tensor in graph.initializer))


def computes(
    graph: Graph, module: nn.Module, prefix: str, inputs: dict[str, Tensor], outputs: list[str]
) -> bool:
    """Whether the graph gives what the module does. It disturbs the module's weights."""
    with torch.no_grad():
        for weight in module.parameters():  # One that starts at zero would hide its own use.
            weight.add_(0.05 * torch.randn_like(weight))
        wanted = module(**inputs)
    arrays = {prefix + name: tensor.numpy() for name, tensor in module.state_dict().items()}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        weights = [onnxruntime.OrtValue.ortvalue_from_numpy(arrays[key]) for key in graph.weights]
        options.add_external_initializers(list(graph.weights), weights)
        session = onnxruntime.InferenceSession(graph.data, options, ["CPUExecutionProvider"])
        given = session.run(outputs, {name: tensor.numpy() for name, tensor in inputs.items()})
    except Exception:  # Another name or shape. ONNX Runtime's errors have no common base.
        return False
    pairs = zip(given, wanted if isinstance(wanted, tuple) else [wanted], strict=True)
    return all(
        ours.shape == theirs.shape
        and np.abs(ours - theirs.double().numpy()).mean() <= 1e-4 * np.abs(ours).mean()
        for ours, theirs in pairs
    )


def _free_axes(name: str) -> dict[int, str]:
    return {0: "B", 1: "K"} if name in _BY_KEYFRAME else {0: "B"}


def _without_weights(model: onnx.ModelProto, keys: tuple[str, ...]) -> Graph:
    graph = model.graph
    for tensor in graph.initializer:
        if tensor.name in keys:
            tensor.ClearField("raw_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="given-at-load")
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for part in parts:
        part.ClearField("metadata_props")  # Stack traces, with the paths of whoever exported it.
    del graph.value_info[:]
    model.ir_version = 8  # Enough for opset 18, and JetPack 6's ONNX Runtime reads it.
    return Graph(model.SerializeToString(), keys)

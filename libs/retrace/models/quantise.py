"""An 8-bit form of a graph, which a CPU runs twice as fast. GPUs keep the float one."""

import numpy as np
import onnx
from onnx.helper import make_node

# Seven bits, as x86 without VNNI sums two products in 16 bits, which eight would overflow.
WEIGHT_LEVELS = 63


def quantised(graph: bytes) -> bytes:
    """Make each linear layer an integer product.

    onnxruntime.quantization needs the weights, which a bundle's graphs do not hold. So the graph
    itself rounds them, and ONNX Runtime folds that away at load.
    """
    model = onnx.load_from_string(graph)
    weights = {tensor.name for tensor in model.graph.initializer}
    for name, value in (("levels", np.float32(WEIGHT_LEVELS)), ("rows", np.array([0]))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    nodes, transposed = [], set()
    for node in model.graph.node:
        if node.op_type == "Transpose" and node.input[0] in weights:
            transposed.add(node.output[0])
        if node.op_type != "MatMul" or node.input[1] not in transposed:
            nodes.append(node)
            continue
        (x, w), y = node.input, node.output[0]
        nodes += [
            make_node("Abs", [w], [f"{y}.sizes"]),
            make_node("ReduceMax", [f"{y}.sizes", "rows"], [f"{y}.largest"], keepdims=0),
            make_node("Div", [f"{y}.largest", "levels"], [f"{y}.w_step"]),
            make_node("Div", [w, f"{y}.w_step"], [f"{y}.steps"]),
            make_node("Round", [f"{y}.steps"], [f"{y}.rounded"]),
            make_node("Cast", [f"{y}.rounded"], [f"{y}.w"], to=onnx.TensorProto.INT8),
            make_node("DynamicQuantizeLinear", [x], [f"{y}.x", f"{y}.x_step", f"{y}.zero"]),
            make_node("MatMulInteger", [f"{y}.x", f"{y}.w", f"{y}.zero"], [f"{y}.sums"]),
            make_node("Cast", [f"{y}.sums"], [f"{y}.floats"], to=onnx.TensorProto.FLOAT),
            make_node("Mul", [f"{y}.x_step", f"{y}.w_step"], [f"{y}.step"]),
            make_node("Mul", [f"{y}.floats", f"{y}.step"], [y]),
        ]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model.SerializeToString()

"""Small ONNX files with known answers."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

node = helper.make_node


def value(name, shape, kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def save(path, nodes, inputs, outputs, weights=None, **options):
    constants = [numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path, **options)
    return path


def dense(path, layers=4, width=16, damage=None, prefix="", output="logits", **options):
    """MatMul and Tanh, `layers` times. `damage` is {layer: a share by which its weights are off}."""
    rng, nodes, weights, last = np.random.default_rng(0), [], {}, "x"
    for layer in range(layers):
        matrix = rng.standard_normal((width, width)) / np.sqrt(width) * (1 + (damage or {}).get(layer, 0))
        weights[f"w{layer}"] = matrix.astype(np.float32)
        result = output if layer == layers - 1 else f"{prefix}h{layer}"
        nodes.append(node("MatMul", [last, f"w{layer}"], [f"{prefix}m{layer}"], f"{prefix}product{layer}"))
        nodes.append(node("Tanh", [f"{prefix}m{layer}"], [result], f"{prefix}tanh{layer}"))
        last = result
    return save(path, nodes, [value("x", ["batch", width])], [value(output, ["batch", width])], weights, **options)


def lookup(path, rows=5):
    table = {"table": np.arange(rows, dtype=np.float32)}
    ids, out = value("ids", ["batch", 64], TensorProto.INT64), value("y", ["batch", 64])
    return save(path, [node("Gather", ["table", "ids"], ["y"])], [ids], [out], table)


def wrong_when_fused(path):
    """Folding the scale into the convolution's weights overflows them, which the two nodes apart never do."""
    nodes = [
        node("Tanh", ["x"], ["squashed"], "squash"),
        node("Div", ["squashed", "huge"], ["small"], "shrink"),
        node("Relu", ["small"], ["positive"], "clip"),
        node("Conv", ["positive", "kernel"], ["mixed"], "mix"),
        node("Mul", ["mixed", "scale"], ["scaled"], "rescale"),
        node("Log", ["scaled"], ["logged"], "log"),
        node("Atan", ["logged"], ["y"], "bound"),
    ]
    weights = {
        "huge": np.float32(1e30),
        "kernel": np.full((2, 2, 1, 1), 1e20, np.float32),
        "scale": np.full((2, 1, 1), 1e20, np.float32),
    }
    return save(path, nodes, [value("x", [1, 2, 4, 4])], [value("y", [1, 2, 4, 4])], weights)

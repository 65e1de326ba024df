"""A GRU as a Scan of plain products, since ONNX Runtime has no int8 kernel for the operator itself."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from hotlap.rewrites import graphs

Product = Callable[[graphs.Editor, ir.Value, np.ndarray, np.ndarray | None], ir.Value]
"""Adds rows · weights + bias to a graph."""


def as_scan(editor: graphs.Editor, node: ir.Node, product: Product) -> list[tuple[ir.Value, ir.Value]]:
    """Each of the GRU's outputs, with its replacement."""
    direction = graphs.attribute(node, "direction", "forward")
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    scans = [_one_direction(editor, node, way, backward, product) for way, backward in enumerate(backwards)]
    results = [
        editor.add("Concat", *(editor.with_axes("Unsqueeze", scan.outputs[at], [at]) for scan in scans), axis=at)
        for at in (1, 0)
    ]
    return [(old, new) for old, new in zip(node.outputs, results, strict=False) if old.name]


def _one_direction(editor: graphs.Editor, node: ir.Node, way: int, backward: bool, product: Product) -> ir.Node:
    """A Scan whose outputs are the last state and all states. The gates are ordered update, reset, candidate."""
    steps, *stored, _, first_state = [*node.inputs, None, None, None][:6]
    given, recurrent, biases = (None if array is None else array[way] for array in map(graphs.constant, stored))
    assert steps and given is not None and recurrent is not None
    size = recurrent.shape[1]
    given_bias, own_bias = np.zeros((2, 3 * size), np.float32) if biases is None else biases.reshape(2, -1)
    gates, candidate = slice(0, 2 * size), slice(2 * size, None)
    projected = [
        editor.add("Add", editor.add("MatMul", steps, given[at].T), given_bias[at]) for at in (gates, candidate)
    ]
    if first_state:
        start = editor.add("Gather", first_state, np.array(way))
    else:
        batch = editor.add("Gather", editor.add("Shape", steps), np.array([1]))
        start = editor.add("ConstantOfShape", editor.add("Concat", batch, np.array([size]), axis=0))

    body = editor.subgraph(inputs=3)
    add, (state, to_gates, to_candidate) = body.add, body.graph.inputs
    opened = add("Sigmoid", add("Add", to_gates, product(body, state, recurrent[gates].T, own_bias[gates])))
    halves: dict[str, Any] = {"num_outputs": 2} if editor.opset >= 18 else {}
    update, reset = body.node("Split", [opened], outputs=2, axis=1, **halves).outputs
    if graphs.attribute(node, "linear_before_reset", 0):
        remembered = add("Mul", reset, product(body, state, recurrent[candidate].T, own_bias[candidate]))
    else:
        remembered = product(body, add("Mul", reset, state), recurrent[candidate].T, own_bias[candidate])
    new = add("Tanh", add("Add", to_candidate, remembered))
    following = add("Add", new, add("Mul", update, add("Sub", state, new)))
    body.graph.outputs.extend([following, add("Identity", following)])
    for value in (*body.graph.inputs, *body.graph.outputs):
        value.type = ir.TensorType(ir.DataType.FLOAT)
    directions: dict[str, Any] = {
        "scan_input_directions": [int(backward)] * 2,
        "scan_output_directions": [int(backward)],
    }
    return editor.node("Scan", [start, *projected], outputs=2, body=body.graph, num_scan_inputs=2, **directions)

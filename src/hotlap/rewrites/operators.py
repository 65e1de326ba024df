"""The operators of a graph, told apart by the forms in which runtimes are known to differ."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from hotlap.model.signature import EXACT_INTEGERS
from hotlap.rewrites import graphs
from hotlap.rewrites.hazards import Hazards, dtype_of

_PLAIN_COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")


def operator_forms(model: ir.Model, hazards: Hazards) -> set[str]:
    """Each operator's name, and a phrase such as "TopK with indices" for each unusual form."""
    forms = set()
    for node in model.graph.all_nodes():
        name = f"{node.domain}.{node.op_type}".lstrip(".")
        forms |= {name, *(f"{name} {form}" for form in _forms(node, hazards.data))}
    unchecked = [each.node for each in hazards.found] + [n for n in model.graph.all_nodes() if n.op_type == "If"]
    reachable = graphs.with_branches(model.graph)
    return forms | {f"{node.op_type} inside a loop" for node in unchecked if node.graph not in reachable}


def _forms(node: ir.Node, data: set[ir.Value]) -> Iterator[str]:
    op, result = node.op_type, node.outputs[0]

    def given(position: int) -> bool:
        return position < len(node.inputs) and node.inputs[position] is not None

    def has(*names: str) -> bool:
        return any(graphs.attribute(node, name) for name in names)

    if result in data and dtype_of(result) == np.float64:
        yield "in float64"
    if result in data and op != "Slice" and dtype_of(result).kind in "iu":
        arrays = [
            array for array in map(graphs.constant, node.inputs) if array is not None and array.dtype.kind in "iu"
        ]
        if any((np.abs(array.astype(float)) >= EXACT_INTEGERS).any() for array in arrays):
            yield "with integers beyond 24 bits"
    if op in ("TopK", "MaxPool") and any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        yield "with indices"  # ties are ordered differently
    if op in ("LSTM", "GRU", "RNN") and (node.inputs[4:5] and node.inputs[4] in data):
        yield "with sequence lengths"
    if op == "LSTM" and given(7):
        yield "with peepholes"
    if op == "AveragePool" and max(graphs.attribute(node, "dilations", [1])) > 1:
        yield "with dilations"
    if op == "Tile" and node.inputs[1] in data:
        yield "with counts from the data"
    if op == "Resize":
        plain = graphs.attribute(node, "coordinate_transformation_mode", "half_pixel") in _PLAIN_COORDINATES
        stretches = graphs.attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
        if has("antialias", "exclude_outside", "axes") or not (plain and stretches):
            yield "with unusual settings"

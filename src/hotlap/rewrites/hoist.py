"""Pick rows before the work instead of after it.

A classifier that reads only its first token still computes the last layer for every token. Moving that pick up through
operators that treat rows alike leaves the answer as it was, and drops the work on the other rows.
"""

import numpy as np
import onnx_ir as ir

from hotlap.rewrites import graphs
from hotlap.rewrites.job import Job, NotApplicable

_ELEMENTWISE = {
    "Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Erf", "Tanh", "Sigmoid", "Relu", "LeakyRelu", "Gelu", "Exp", "Neg",
    "Reciprocal", "Cast", "Identity", "Softplus", "HardSigmoid", "HardSwish", "Elu",
}  # fmt: skip
_RANK = 3
"""Only [batch, rows, features] and [rows, batch, features] are handled."""


def apply(job: Job) -> None:
    model = graphs.load(job.model)
    picks = [(node, pick) for node in model.graph if (pick := _pick(node))]
    regions = [(node, pick, region) for node, pick in picks if (region := _region(node))]
    regions = [entry for entry in regions if any(node.op_type == "MatMul" for node in entry[2])]
    if not regions:
        raise NotApplicable
    touched = {value for _, _, region in regions for node in region for value in (*node.inputs, *node.outputs)}
    shapes = graphs.shapes_seen(job.model, [value for value in touched if value], job.feeds[0])
    editor = graphs.Editor(model, "hoist")
    if not any([_move(editor, node, *pick, shapes) for node, pick, _ in regions]):  # noqa: C419 - every move must run
        raise NotApplicable
    graphs.save(model, job.folder)


def _pick(node: ir.Node) -> tuple[int, int] | None:
    """The axis and index, if the node picks the first or last row: the two that every size has."""
    if node.op_type == "Gather":
        index, axis = graphs.constant(node.inputs[1]), graphs.attribute(node, "axis", 0)
        found = (axis, int(index.item())) if index is not None and index.size == 1 else None
    elif node.op_type == "Slice" and len(node.inputs) >= 4:
        numbers = [graphs.constant(value) for value in node.inputs[1:]]
        if any(number is None or number.size != 1 for number in numbers):
            return None
        start, end, axis, *step = (int(number.item()) for number in numbers if number is not None)
        single = (start, end) == (0, 1) or (start == -1 and end >= 2**31 - 1)
        found = (axis, start) if single and step in ([], [1]) else None
    else:
        return None
    return found if found and found[0] in (0, 1) and found[1] in (0, -1) else None


def _treats_rows_alike(node: ir.Node, shapes: dict[ir.Value, tuple[int, ...]] | None) -> bool:
    if node.domain or len(node.outputs) > 1 or (shapes and len(shapes[node.outputs[0]]) != _RANK):
        return False
    if node.op_type == "MatMul":
        weights = graphs.constant(node.inputs[1])
        return weights is not None and weights.ndim == 2
    if node.op_type == "LayerNormalization":
        return graphs.attribute(node, "axis", -1) in (-1, _RANK - 1)
    if node.op_type == "ReduceMean":
        axes = graphs.constant(node.inputs[1]) if len(node.inputs) > 1 else graphs.attribute(node, "axes")
        return axes is not None and list(axes) in ([-1], [_RANK - 1]) and graphs.attribute(node, "keepdims", 1) == 1
    return node.op_type in _ELEMENTWISE


def _region(pick: ir.Node, shapes: dict[ir.Value, tuple[int, ...]] | None = None) -> list[ir.Node]:
    """The nodes whose results only the pick needs, through one another."""
    assert pick.graph
    region = {pick}
    for node in reversed(list(pick.graph)):
        readers = [reader for value in node.outputs for reader in value.consumers()]
        feeds_region = readers and region.issuperset(readers) and not any(v.is_graph_output() for v in node.outputs)
        is_index = pick in readers and node.outputs[0] is not pick.inputs[0]
        if feeds_region and not is_index and _treats_rows_alike(node, shapes):
            region.add(node)
    return [node for node in pick.graph if node in region and node is not pick]


def _move(editor: graphs.Editor, pick: ir.Node, axis: int, index: int, shapes: dict[ir.Value, tuple[int, ...]]) -> bool:
    region = _region(pick, shapes)
    if not any(node.op_type == "MatMul" for node in region) or shapes[region[-1].outputs[0]][axis] == 1:
        return False
    inside = {node.outputs[0] for node in region}
    picked: dict[ir.Value, ir.Value] = {}
    for node in region:
        node.outputs[0].shape = None
        for position, value in enumerate(node.inputs if node.op_type in _ELEMENTWISE else node.inputs[:1]):
            # Broadcasting aligns the last axes. An axis of size 1 comes through the pick as it is.
            if value is not None and value not in inside and (own_axis := axis - _RANK + len(shapes[value])) >= 0:
                if value not in picked:
                    picked[value] = editor.add("Gather", value, np.array([index]), axis=own_axis)
                node.replace_input_with(position, picked[value])
    return True  # the pick stays, and takes the one row that is left

"""One more output, which is 0 for a call that reaches one of the graph's hazards, or a part that no sample reached.

The router then hands the call to the source. A check looks at the values of the call itself, so only the calls that
would go wrong are slower.
"""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from hotlap.model.dataflow import read_facts
from hotlap.model.signature import CHECKS_OUTPUT, EXACT_INTEGERS, Feed, shapes_of
from hotlap.rewrites import graphs
from hotlap.rewrites.branches import Unreached, find_unreached
from hotlap.rewrites.hazards import Hazard, Hazards, dtype_of
from hotlap.rewrites.job import Job

_FINITE = np.float32(1e37)  # OpenVINO gives the lowest float for the maximum of minus infinities
_FLOAT = ir.DataType.FLOAT


def read(path: Path, feeds: list[Feed]) -> tuple[ir.Model, Hazards, Unreached]:
    """The model with its types, and what there is to check in it."""
    model = graphs.with_types(path)
    infinite = {
        name
        for feed in feeds
        for name in shapes_of(feed)
        if feed[name].dtype.kind == "f" and np.isinf(feed[name]).any()
    }
    hazards = Hazards(model, read_facts(graphs.skeleton(path)).table_sizes, infinite)
    return model, hazards, find_unreached(path, model, hazards.data, feeds)


def apply(job: Job) -> None:
    model, hazards, unreached = read(job.model, job.feeds)
    add_checks(model, hazards.found, unreached)
    graphs.save(model, job.folder)


def add_checks(model: ir.Model, hazards: list[Hazard], unreached: Unreached) -> None:
    editor = graphs.Editor(model, "checks")
    conditions: dict[object, list[ir.Value]] = defaultdict(list)
    reachable = graphs.with_branches(model.graph)  # a loop's results are checked, and not its steps
    for hazard in {(each.kind, each.value, each.kind == "mask" or each.node): each for each in hazards}.values():
        if (graph := hazard.node.graph) in reachable:
            assert graph is not None
            conditions[graph] += CHECKS[hazard.kind](editor.within(graph), hazard)
    for condition, way in unreached.choices.items():
        conditions[model.graph].append(condition if way else editor.add("Not", condition))

    def verdict(graph: ir.Graph) -> ir.Value | None:
        """1 if all conditions hold in the graph and in the branches that it takes; None if there are none."""
        here = editor.within(graph)
        if graph in unreached.branches:
            return here.add("Identity", np.float32(0))
        parts = [here.add("ReduceMin", here.add("Cast", each, to=_FLOAT), keepdims=0) for each in conditions[graph]]
        for node in [node for node in graph if node.op_type == "If"]:
            inner = {branch: verdict(branch) for branch in graphs.subgraphs(node)}
            if any(inner.values()):
                for branch, value in inner.items():
                    branch.outputs.append(_scalar(value or editor.within(branch).add("Identity", np.float32(1))))
                parts.append(here.add_output(node))
        return here.add("Min", *parts) if len(parts) > 1 else next(iter(parts), None)

    result = _scalar(editor.add("Identity", verdict(model.graph) or np.float32(1)))
    result.name = CHECKS_OUTPUT
    model.graph.outputs.append(result)
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None  # runtimes infer them again, and would believe a stale one


def _scalar(value: ir.Value) -> ir.Value:
    value.type, value.shape = ir.TensorType(_FLOAT), ir.Shape([])
    return value


def _between(editor: graphs.Editor, floats: ir.Value, dtype: np.dtype) -> list[ir.Value]:
    """Whether the floats truncate to integers of this type, and are exact."""
    limits = np.iinfo(dtype)
    low, high = max(limits.min - 1, -EXACT_INTEGERS), min(limits.max + 1, EXACT_INTEGERS)
    return [editor.add("Greater", floats, np.float32(low)), editor.add("Less", floats, np.float32(high))]


def _integer(editor: graphs.Editor, hazard: Hazard) -> list[ir.Value]:
    """The same operation in floats, which cannot wrap around."""
    node = hazard.node
    operands = 1 if node.op_type.startswith(("CumSum", "Reduce")) else len(node.inputs)
    inputs = [*(editor.add("Cast", value, to=_FLOAT) for value in node.inputs[:operands]), *node.inputs[operands:]]
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    return _between(editor, editor.add(node.op_type, *inputs, **settings), dtype_of(hazard.value))


def _cast(editor: graphs.Editor, hazard: Hazard) -> list[ir.Value]:
    return _between(editor, editor.add("Cast", hazard.value, to=_FLOAT), dtype_of(hazard.node.outputs[0]))


def _divisor(editor: graphs.Editor, hazard: Hazard) -> list[ir.Value]:
    return [editor.add("Cast", hazard.value, to=ir.DataType.BOOL)]


def _finite(editor: graphs.Editor, hazard: Hazard) -> list[ir.Value]:
    return [editor.add("Less", editor.add("Abs", editor.add("Cast", hazard.value, to=_FLOAT)), _FINITE)]


def _mask(editor: graphs.Editor, hazard: Hazard) -> list[ir.Value]:
    """Softmax gives NaN for a row that is all minus infinity, or that holds a NaN or plus infinity."""
    mask = editor.add("Cast", hazard.value, to=_FLOAT)
    axis = graphs.attribute(hazard.node, "axis", -1) if hazard.value is hazard.node.inputs[0] else -1
    shown = editor.add("Cast", editor.add("Greater", mask, np.float32(-np.inf)), to=_FLOAT)
    return [editor.with_axes("ReduceMax", shown, [axis]), editor.add("Less", mask, _FINITE)]


def _index(editor: graphs.Editor, hazard: Hazard) -> list[ir.Value]:
    node, index = hazard.node, editor.add("Cast", hazard.value, to=ir.DataType.INT64)
    shape = editor.add("Shape", node.inputs[0])
    if node.op_type.endswith("ND"):
        start = np.array([graphs.attribute(node, "batch_dims", 0)])
        depth = editor.add("Gather", editor.add("Shape", index), np.array([-1]))
        rows = editor.add("Slice", shape, start, editor.add("Add", depth, start))
    else:
        rows = editor.add("Gather", shape, np.array(graphs.attribute(node, "axis", 0)))
    # Counting from the end is certain to work for Gather alone.
    below = editor.add("Less", index, editor.add("Neg", rows) if node.op_type == "Gather" else np.array(0))
    valid = editor.add("And", editor.add("Less", index, rows), editor.add("Not", below))
    node.replace_input_with(1, editor.add("Where", valid, index, np.array(0)))  # or it may touch other memory
    return [valid]


def _window(editor: graphs.Editor, hazard: Hazard) -> list[ir.Value]:
    node = hazard.node
    axes = len(graphs.attribute(node, "kernel_shape"))
    before, after = (
        editor.add("Gather", editor.add("Shape", value), np.arange(2, 2 + axes))
        for value in (node.inputs[0], hazard.value)
    )
    strides = np.array(graphs.attribute(node, "strides", [1] * axes))
    last_start = editor.add("Mul", editor.add("Sub", after, np.array(1)), strides)
    pads = np.array(graphs.attribute(node, "pads", [0] * axes)[:axes])
    return [editor.add("Less", last_start, editor.add("Add", before, pads))]


def _pads(editor: graphs.Editor, hazard: Hazard) -> list[ir.Value]:
    return [editor.add("Greater", hazard.value, np.array(-1))]


def _loop(editor: graphs.Editor, hazard: Hazard) -> list[ir.Value]:
    """After no steps, OpenVINO returns the previous call's rows."""
    count, going = hazard.node.inputs[:2]
    return [value for value in (count and editor.add("Greater", count, np.array(0)), going) if value]


CHECKS: dict[str, Callable[[graphs.Editor, Hazard], list[ir.Value]]] = {
    "index": _index, "integer": _integer, "cast": _cast, "divisor": _divisor, "finite": _finite, "mask": _mask,
    "window": _window, "pads": _pads, "loop": _loop,
}  # fmt: skip

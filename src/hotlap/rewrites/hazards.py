"""The places in a graph where another runtime, or a lower precision, can part from the source without a word.

ONNX Runtime raises for a bad index, computes integers exactly and carries NaN to the outputs. Others answer a bad index
with zeros, compute integers in float32, and lose a NaN at the next ReLU, pooling or rounding to int8.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from hotlap.model.dataflow import LAYERS
from hotlap.rewrites import graphs

Kind = Literal["index", "integer", "cast", "divisor", "finite", "mask", "window", "pads", "loop"]

_MOVES_VALUES = {
    "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Expand", "Slice", "Tile", "Split", "Gather",
}  # fmt: skip
_LOOKS_UP = {"Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"}
_GROWS_INTEGERS = {"Add", "Sub", "Mul", "Neg", "Abs", "Pow", "CumSum", "ReduceSum", "ReduceProd", "MatMul"}
_LEAVES_THE_REALS = {
    "Log", "Sqrt", "Div", "Reciprocal", "Pow", "Mod", "Exp", "Sinh", "Cosh", "Acos", "Asin", "Acosh", "Atanh",
    "ReduceLogSum", "ReduceProd", "Loop", "Scan",
}  # fmt: skip
_CARRIES_INFINITY = _MOVES_VALUES | {"Add", "Sub", "Mul", "Neg", "Where", "Cast", "Concat", "Trilu", "Min", "Pad"}
_COMPARES = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Shape", "Size"}
_NEVER_NEGATIVE = {"Abs", "Relu", "Exp", "Sigmoid", "Softplus", "Softmax", "Sqrt", "ReduceL2", "ReduceSumSquare"}
_KEEPS_SIGN = _MOVES_VALUES | {"ReduceMean", "ReduceSum", "ReduceMax", "GlobalAveragePool", "Cast", "Sqrt", "Pow"}
_HUGE = 1e37  # masks use the lowest float, and two of those add up to minus infinity
_ANY, _NOT_NEGATIVE, _POSITIVE = range(3)


@dataclass(frozen=True)
class Hazard:
    kind: Kind
    node: ir.Node
    value: ir.Value
    """What to look at."""


def dtype_of(value: ir.Value | None) -> np.dtype:
    """float32 where inference found no type, as after a runtime's own operator."""
    known = value is not None and isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING
    return value.dtype.numpy() if known and value and value.dtype else np.dtype(np.float32)


class Hazards:
    """What is known of each value without running the graph, and what is left to check when it runs."""

    def __init__(self, model: ir.Model, table_sizes: Mapping[str, int], infinite_inputs: set[str]) -> None:
        """`model` has its types inferred. An input in `table_sizes` is held to that many rows before the call."""
        inputs = model.graph.inputs
        self.data: set[ir.Value] = set(inputs)
        """Values that depend on more of the inputs than their shapes."""
        self._reach = {
            value: table_sizes[name]
            for value in inputs
            if (name := str(value.name)) in table_sizes and dtype_of(value).kind in "iu"
        }
        self._signs: dict[ir.Value, int] = {}
        self._flags: set[ir.Value] = set()
        self._may_be_empty: set[ir.Value] = set()
        self._peaks = {value: np.inf for value in inputs if value.name in infinite_inputs}
        self.found = list(self._walk(model.graph))

    def _walk(self, graph: ir.Graph) -> Iterator[Hazard]:
        for node in graph:
            for inner in graphs.subgraphs(node):
                self.data.update(inner.inputs)
                yield from self._walk(inner)
                for given, result in zip(inner.outputs, node.outputs, strict=True) if node.op_type == "If" else ():
                    self._peaks[result] = max(self._peak(given), self._peak(result))
            if node.op_type not in ("Shape", "Size") and (self.data & set(node.inputs) or graphs.subgraphs(node)):
                self.data.update(node.outputs)
            if node.op_type in ("NonZero", "Compress") or self._may_be_empty & set(node.inputs):
                self._may_be_empty.update(node.outputs)
            if not node.domain:
                yield from self._at(node)
                yield from self._infinities(node)
                self._learn(node)

    def _at(self, node: ir.Node) -> Iterator[Hazard]:
        op, result, (first, second, *_) = node.op_type, node.outputs[0], (*node.inputs, None, None)
        if op in _LOOKS_UP and second and not self._is_within_table(node):
            yield Hazard("index", node, second)
        if op in ("MaxPool", "AveragePool", "LpPool") and _may_start_in_the_padding(node):
            yield Hazard("window", node, result)
        if op == "Pad" and second and self._sign(second) == _ANY:
            yield Hazard("pads", node, second)
        if op == "Loop":
            yield Hazard("loop", node, result)
        if result not in self.data:
            return
        if dtype_of(result).kind in "iu":
            if op == "Cast" and first and _narrows(dtype_of(first), dtype_of(result)):
                yield Hazard("cast", node, first)
            elif op in ("Div", "Mod") and second and not self._is_never_zero(second):
                yield Hazard("divisor", node, second)
            elif op in _GROWS_INTEGERS and not (op in ("Mul", "CumSum", "ReduceSum") and self._flags & {first, second}):
                yield Hazard("integer", node, result)
        if op in _LEAVES_THE_REALS and not self._stays_real(op, first, second):
            floats = [v for v in node.outputs if isinstance(v.type, ir.TensorType | None) and dtype_of(v).kind == "f"]
            yield from (Hazard("finite", node, _after_selection(value, self._peak)) for value in floats if value.name)

    def _is_within_table(self, lookup: ir.Node) -> bool:
        table, index = lookup.inputs[:2]
        if lookup.op_type != "Gather" or table is None or index is None:
            return False
        if graphs.writer(table, "Shape") and index not in self.data:
            return True
        rows = table.shape[graphs.attribute(lookup, "axis", 0)] if table.shape else None
        reach = self._reach_of(index)
        return (reach <= 1 and table not in self._may_be_empty) or (isinstance(rows, int) and reach <= rows)

    def _reach_of(self, index: ir.Value | None) -> float:
        """The rows that a table needs for every value of this index."""
        if (array := graphs.constant(index)) is not None and array.dtype.kind in "iu":
            return max(int(array.max(initial=0)) + 1, -int(array.min(initial=0)))
        return self._reach.get(index, np.inf) if index else np.inf

    def _stays_real(self, op: str, first: ir.Value | None, second: ir.Value | None) -> bool:
        if op in ("Div", "Mod", "Reciprocal"):
            return self._is_never_zero(second or first)
        if op == "Pow" and (power := graphs.constant(second)) is not None and (power >= 0).all():
            return bool((power % 1 == 0).all()) or self._sign(first) >= _NOT_NEGATIVE
        return self._sign(first) >= {"Sqrt": _NOT_NEGATIVE, "Log": _POSITIVE, "Pow": _POSITIVE}.get(op, np.inf)

    def _is_never_zero(self, value: ir.Value | None) -> bool:
        if (array := graphs.constant(value)) is not None:
            return bool(array.all())
        return value not in self.data or self._sign(value) == _POSITIVE  # an empty input goes to the source

    def _sign(self, value: ir.Value | None) -> int:
        if (array := graphs.constant(value)) is not None and array.dtype.kind in "fiu":
            return int((array >= 0).all()) + int((array > 0).all())
        return self._signs.get(value, _ANY) if value else _ANY

    def _learn(self, node: ir.Node) -> None:
        op, result, (first, second, *_) = node.op_type, node.outputs[0], (*node.inputs, None, None)
        keeps_values = op in _MOVES_VALUES or op == "Cast"
        if keeps_values and dtype_of(result).kind in "iu" and (reach := self._reach_of(first)) < np.inf:
            self._reach[result] = int(reach)
        is_flag = keeps_values and (first in self._flags or dtype_of(first).kind == "b")
        if is_flag:
            self._flags.add(result)
        power = graphs.constant(second) if op == "Pow" else None
        is_square = (op == "Mul" and first is second) or (power is not None and bool((power % 2 == 0).all()))
        sign = int(is_flag or is_square or op in _NEVER_NEGATIVE)
        if op in _KEEPS_SIGN and dtype_of(result).kind == "f":
            sign = max(sign, self._sign(first))
        elif op in ("Max", "Clip"):
            sign = max(map(self._sign, node.inputs[:2]))
        elif op in ("Add", "Mul", "Div") and self._sign(first) and self._sign(second):
            sign = max(sign, (max if op == "Add" else min)(self._sign(first), self._sign(second)))
        self._signs[result] = sign

    def _peak(self, value: ir.Value | None) -> float:
        """Infinite, `_HUGE` or 0: the largest constant of a mask that can be in the value."""
        fill = graphs.writer(value, "ConstantOfShape")
        array = fill.attributes["value"].as_tensor().numpy() if fill and fill.attributes else graphs.constant(value)
        if array is None or array.dtype.kind != "f":
            return self._peaks.get(value, 0) if value else 0
        peak = max(-float(array.min(initial=0)), float(array.max(initial=0)))
        return 0 if peak < _HUGE else _HUGE if np.isfinite(peak) else np.inf

    def _infinities(self, node: ir.Node) -> Iterator[Hazard]:
        op, result = node.op_type, node.outputs[0]
        peaks = [self._peak(value) for value in (node.inputs[:1] if op == "Clip" or op in LAYERS else node.inputs)]
        if op == "Div" and not peaks[1] and self._is_never_zero(node.inputs[1]):
            self._peaks[result] = peaks[0]
        elif op in _CARRIES_INFINITY:
            if peak := (np.inf if op == "Add" and all(peaks) else max(peaks)):
                self._peaks.update(dict.fromkeys(node.outputs, peak))
        elif np.inf in peaks and op not in (*_COMPARES, "If") and dtype_of(result).kind == "f":
            if op in ("Softmax", "LogSoftmax") and (scores := node.inputs[0]):
                # The mask is looked at alone where it can be, so that runtimes still fuse the attention around it.
                add = graphs.writer(scores, "Add")
                masks = [value for value in add.inputs if self._peak(value)] if add else []
                alone = len(masks) == 1 and _is_last_axis(node)
                yield Hazard("mask", node, masks[0] if alone and masks[0] else scores)
            else:
                yield Hazard("finite", node, result)


def _is_last_axis(softmax: ir.Node) -> bool:
    shape = softmax.outputs[0].shape
    return graphs.attribute(softmax, "axis", -1) in (-1, len(shape) - 1 if shape else -1)


def _narrows(before: np.dtype, after: np.dtype) -> bool:
    """Between 32 and 64 bits nothing is lost, since integers are kept to the 24 bits that float32 holds."""
    return not np.can_cast(before, after) and not (before.kind == after.kind == "i" and after.itemsize >= 4)


def _may_start_in_the_padding(pool: ir.Node) -> bool:
    """Rounding up can add a window that lies wholly past the input. ONNX drops it, and OpenVINO keeps it."""
    return bool(graphs.attribute(pool, "ceil_mode", 0)) and (
        any(graphs.attribute(pool, "pads", ()))
        or max(graphs.attribute(pool, "strides", [1])) > min(graphs.attribute(pool, "kernel_shape"))
    )


def _after_selection(value: ir.Value, peak: Callable[[ir.Value | None], float]) -> ir.Value:
    """Where(x > 0, Log(x), 0) makes NaN only to drop it, so there the result of the Where is what counts."""
    later = value
    while True:
        readers = [node for node in later.consumers() if node.op_type not in _COMPARES]
        if len(readers) != 1 or later.is_graph_output() or readers[0].graph is not later.graph:
            return value
        later = readers[0].outputs[0]
        if readers[0].op_type == "Where":
            if any(map(peak, readers[0].inputs)):  # a mask, whose own constant is not finite
                return value
            value = later
        elif readers[0].op_type not in ("Add", "Sub", "Mul", "Neg"):
            return value

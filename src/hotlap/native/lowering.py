"""What layers share as they become operations: weights, rounded rows, and the steps that follow them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.expressions import Expression, Step, part_of
from hotlap.native.kernels.products import Product
from hotlap.native.kernels.rounding import RoundRows, row_bytes
from hotlap.native.kernels.rows import MOST_OPERANDS
from hotlap.native.trace import Tensor, Trace, check_inputs
from hotlap.native.views import Shape, Unsupported, View, common_shape, merged
from hotlap.native.weights import Arena, Fit, Matrix, pack

Traced = Callable[..., Any]
"""Takes the trace and a node's inputs, and gives its output, or a list of them."""
Compute = Callable[[Expression, list[View], View], None]
"""Adds a layer's operations, given the steps that follow it, their other inputs, and the result to fill."""

ZERO, _NO_CODES = View.of(np.zeros((), np.float32)), View.of(np.zeros((), np.int32))
_MOST_AXES = 64
_PLAIN: Expression = (Step("input", "float32", (), "0"),)


@dataclass(frozen=True)
class Loader:
    tensor: Callable[[str], np.ndarray]
    target: InstructionSet
    arena: Arena
    smoothings: dict[str, View] = field(default_factory=dict)
    """Layers that share one also share their rounded rows."""

    def pack(self, weights: np.ndarray, precision: str, fit: dict[str, str] | None = None) -> Matrix:
        if not fit:
            return pack(weights, precision, self.target, self.arena)
        smoothing = self.smoothings.setdefault(fit["smoothing"], View.of(self.tensor(fit["smoothing"])))
        fitted = Fit(self.tensor(fit["scales"]), self.tensor(fit["offsets"]), smoothing)
        return pack(weights, precision, self.target, self.arena, fitted)


def stored_expression(steps: list[Any]) -> Expression:
    expression = tuple(Step(str(op), str(dtype), tuple(sources), str(detail)) for op, dtype, sources, detail in steps)
    if not all(0 <= source < at for at, step in enumerate(expression) for source in step.sources):
        raise ValueError("a step reads one that comes after it")
    return expression


def floats(trace: Trace, tensor: Tensor, least_rank: int) -> View:
    if (view := trace.view(tensor)).dtype != "float32" or view.ndim < least_rank:
        raise Unsupported(f"a layer is given {view.dtype} of rank {view.ndim}")
    return view


def finished(
    trace: Trace,
    compute: Compute,
    shape: Shape,
    expression: Expression,
    others: Sequence[Tensor],
    rank: int,
    order: Sequence[int] | None = None,
) -> View:
    """A layer's result after its expression. `order` takes the node's axes to those that `compute` works in."""
    if not 0 <= rank <= _MOST_AXES:
        raise ValueError("a constant has more axes than an array can")
    operands = [*map(trace.view, others)]
    if len(operands) > MOST_OPERANDS or common_shape([shape, (1,) * rank, *[view.shape for view in operands]]) != shape:
        cut = _last_of_its_shape(expression, [shape, *[view.shape for view in operands]])
        if cut is None or len(operands) > MOST_OPERANDS:
            plain = finished(trace, compute, shape, _PLAIN, [], 0, order)
            return trace.mapped(expression, [plain, *operands], (), rank)
        head, (_, *used) = part_of(expression, cut, [None, *operands])
        start = finished(trace, compute, shape, head, used, 0, order)  # type: ignore[arg-type]
        rest = (*expression[:cut], Step("input", start.dtype, (), "0"), *expression[cut + 1 :])
        return trace.mapped(*part_of(rest, len(rest) - 1, [start, *operands]), (), rank)
    result, order = View.new(expression[-1].dtype, shape, order), order or range(len(shape))
    operands = [view.broadcast(shape).transposed(order) for view in operands]
    operands = [trace.with_dense_rows(view) if view.strides[-1] else view for view in operands]
    check_inputs(expression, [result._replace(dtype="float32"), *operands])
    compute(expression, operands, result.transposed(order))
    return result


def _last_of_its_shape(expression: Expression, shapes: list[Shape]) -> int | None:
    """The one step through which a layer reaches the steps that are larger than it, as a gate reaches its picture."""
    own, larger = {0}, set[int]()
    for at, step in enumerate(expression):
        is_larger = step.op == "input" and common_shape([shapes[0], shapes[int(step.detail)]]) != shapes[0]
        if is_larger or larger.intersection(step.sources):
            larger.add(at)
        elif own.intersection(step.sources):
            own.add(at)
    cuts = {source for at in larger for source in expression[at].sources} & own
    return cuts.pop() if len(cuts) == 1 and expression[0] == _PLAIN[0] else None


def as_read(trace: Trace, rows: View, matrix: Matrix, pads: Sequence[tuple[int, int]] = ()) -> View:
    """Rows as a product by this matrix reads them, with so many rows of zeros around them along each axis."""
    if rows.shape[-1] != matrix.width:
        raise Unsupported(f"rows of {rows.shape[-1]} values meet weights for {matrix.width}")
    pads = (*pads, (0, 0)) if any(map(any, pads)) else ()
    if matrix.precision == "fp32":
        return padded(trace, trace.with_dense_rows(rows), pads)

    def round_into(result: View) -> View:
        source, codes = as_rows(trace, [trace.with_dense_rows(rows), result])
        trace.add(RoundRows([source, *([matrix.smoothing] if matrix.smoothing else [])], codes, matrix.precision))
        return result

    if (key := (rows, matrix.precision, matrix.smoothing, pads)) not in trace.memo:
        plain = View.new("int32", (*rows.shape[:-1], row_bytes(matrix.width, matrix.precision) // 4))
        trace.memo[key] = trace.bordered(plain, pads, _NO_CODES, round_into) if pads else round_into(plain)
    return trace.memo[key]


def padded(trace: Trace, view: View, pads: Sequence[tuple[int, int]]) -> View:
    if not any(map(any, pads)):
        return view
    if (key := ("padded", view, *pads)) not in trace.memo:
        trace.memo[key] = trace.bordered(view, pads, ZERO, partial(trace.copy, view))
    return trace.memo[key]


def multiply(
    trace: Trace, rows: View, matrix: Matrix, expression: Expression, operands: list[View], result: View
) -> None:
    *inputs, output = as_rows(trace, [as_read(trace, rows, matrix), *operands, result])
    trace.add(Product(inputs, output, matrix, expression))


def as_rows(trace: Trace, views: list[View]) -> list[View]:
    """Each as [groups, lines, rows, columns]. With more axes than that, the last one's rows are evenly spaced."""
    axes = merged(views[0].shape[:-1], [view.strides for view in views])
    if len(axes) > 3:
        *inputs, result = views
        inputs = [view if len(merged(view.shape[:-1], [view.strides])) < 2 else trace.copy(view) for view in inputs]
        axes = merged(result.shape[:-1], [view.strides for view in [*inputs, result]])
        views = [*inputs, result]
    sizes, steps = zip(*[(1, [0] * len(views))] * (3 - len(axes)), *axes, strict=True)
    if len(sizes) > 3:
        raise Unsupported("a layer's rows lie in too many axes")
    return [
        view.with_axes((*sizes, view.shape[-1]), (*[each[at] for each in steps], view.strides[-1]))
        for at, view in enumerate(views)
    ]

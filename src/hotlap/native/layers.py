"""The nodes that compute. Each is made once, with its weights packed, and then traced for each new set of shapes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.expressions import Expression, Step, fold, of_two
from hotlap.native.kernels.attention import WIDEST_HEAD, Attention
from hotlap.native.kernels.products import MOST_OPERANDS, Product
from hotlap.native.kernels.recurrent import GATES, WIDEST_STATE, Recurrence
from hotlap.native.kernels.rounding import RoundRows, row_bytes
from hotlap.native.trace import Tensor, Trace, check_inputs
from hotlap.native.trees import trees_node
from hotlap.native.views import Unsupported, View, common_shape, merged
from hotlap.native.weights import Arena, Fit, Matrix, pack, panel_for

Traced = Callable[..., Any]
"""Takes the trace and a node's inputs, and gives its output, or a list of them."""

_PLAIN: Expression = (Step("input", "float32", (), "0"),)
_ZERO = np.zeros((), np.float32)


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


def _expression(steps: list[Any]) -> Expression:
    """From its stored form."""
    expression = tuple(Step(str(op), str(dtype), tuple(sources), str(detail)) for op, dtype, sources, detail in steps)
    if not all(0 <= source < at for at, step in enumerate(expression) for source in step.sources):
        raise ValueError("a step reads one that comes after it")
    return expression


def _floats(trace: Trace, tensor: Tensor, least_rank: int) -> View:
    if (view := trace.view(tensor)).dtype != "float32" or view.ndim < least_rank:
        raise Unsupported(f"a layer is given {view.dtype} of rank {view.ndim}")
    return view


def map_node(load: Loader, steps: list[Any], axes: list[int], rank: int, is_known: bool) -> Traced:
    """`rank` is the highest among the constants that became steps."""
    expression = _expression(steps)

    def known(trace: Trace, *inputs: np.ndarray) -> np.ndarray:
        result = fold(expression, inputs)
        return result if result.ndim >= rank else result.reshape((1,) * (rank - result.ndim) + result.shape)

    return (
        known if is_known else lambda trace, *inputs: trace.mapped(expression, [*map(trace.view, inputs)], axes, rank)
    )


def _product(trace: Trace, rows: View, matrix: Matrix, expression: Expression, operands: list[View]) -> View:
    """`rows` times the matrix, and then the expression, whose other inputs have the product's shape."""
    if rows.shape[-1] != matrix.width:
        raise Unsupported(f"rows of {rows.shape[-1]} values meet weights for {matrix.width}")
    outer = rows.shape[:-1]
    if matrix.precision == "fp32":
        source = trace.with_dense_rows(rows)
    elif (key := (rows, matrix.precision, matrix.smoothing)) in trace.memo:
        source = trace.memo[key]
    else:
        rounded = View.new("uint8", (*outer, row_bytes(matrix.width, matrix.precision)))
        floats, codes = _as_rows(trace, [trace.with_dense_rows(rows), rounded])
        trace.add(RoundRows([floats, *([matrix.smoothing] if matrix.smoothing else [])], codes, matrix.precision))
        source = trace.memo[key] = rounded
    result = View.new(expression[-1].dtype, (*outer, matrix.columns))
    operands = [trace.with_dense_rows(view) if view.strides[-1] else view for view in operands]
    check_inputs(expression, [rows, *operands])
    *inputs, output = _as_rows(trace, [source, *operands, result])
    trace.add(Product(inputs, output, matrix, expression))
    return result


def _as_rows(trace: Trace, views: list[View]) -> list[View]:
    """Each as [groups, rows, columns]. The last is contiguous."""
    axes = merged(views[0].shape[:-1], [view.strides for view in views])
    if len(axes) > 2:
        return _as_rows(
            trace, [view if len(merged(view.shape[:-1], [view.strides])) < 2 else trace.copy(view) for view in views]
        )
    (groups, outer), (rows, inner) = [(1, [0] * len(views))] * (2 - len(axes)) + axes
    return [
        view.with_axes((groups, rows, view.shape[-1]), (outer[at], inner[at], view.strides[-1]))
        for at, view in enumerate(views)
    ]


def _finished_product(
    trace: Trace, rows: View, matrix: Matrix, expression: Expression, others: Any, rank: int, order: list[int] | None
) -> View:
    """`order` takes the node's axes to the product's, if its columns are not the node's last axis."""
    operands, shape, back = [*map(trace.view, others)], (*rows.shape[:-1], matrix.columns), range(rows.ndim)
    if order:
        back = [order.index(axis) for axis in back]  # type: ignore[assignment]
        shape = tuple([shape[axis] for axis in back])
    if len(operands) > MOST_OPERANDS or common_shape([shape, (1,) * rank, *[view.shape for view in operands]]) != shape:
        product = _product(trace, rows, matrix, _PLAIN, []).transposed(back)
        return trace.mapped(expression, [product, *operands], (), rank)
    operands = [view.broadcast(shape) for view in operands]
    if not order:
        return _product(trace, rows, matrix, expression, operands)
    return _product(trace, rows, matrix, expression, [view.transposed(order) for view in operands]).transposed(back)


def linear_node(
    load: Loader, weights: str, transposed: bool, precision: str, steps: list[Any], rank: int, fit: Any = None
) -> Traced:
    stored, expression = load.tensor(weights), _expression(steps)
    matrix = load.pack(stored.T if transposed else stored, precision, fit)
    return lambda trace, x, *others: _finished_product(
        trace, _floats(trace, x, 1), matrix, expression, others, rank, None
    )


def convolution_node(
    load: Loader, weights: str, strides: list[int], pads: list[int], precision: str, steps: list[Any], rank: int
) -> Traced:
    """As a product of windows. Along one axis with channels last, a window is a stretch of memory as it lies."""
    stored, expression, axes = load.tensor(weights), _expression(steps), len(strides)
    columns, channels, *window = stored.shape
    matrix = load.pack((stored.transpose(0, 2, 1) if axes == 1 else stored).reshape(columns, -1).T, precision)
    if min(strides) < 1 or min(pads) < 0 or len(window) != axes or (axes > 1 and any(pads)):
        raise ValueError("a convolution's settings do not fit its weights")

    def traced(trace: Trace, x: Tensor, *others: Tensor) -> View:
        image, order = _floats(trace, x, 3), [0, *range(2, axes + 2), 1]
        if image.ndim != axes + 2 or image.shape[1] != channels:
            raise Unsupported("a convolution's input does not fit its weights")
        image = _padded(trace, image.transposed(order), *pads) if axes == 1 else image.transposed(order)
        batch, *sizes, _ = image.shape
        first, *steps, last = image.strides
        counts = [(size - span) // stride + 1 for size, span, stride in zip(sizes, window, strides, strict=True)]
        if min(counts) < 1:
            raise Unsupported("a convolution's input is smaller than its window")
        outer = [
            first,
            *[step * stride * (count > 1) for step, stride, count in zip(steps, strides, counts, strict=True)],
        ]
        inner = [(channels, last), *zip(window, steps, strict=True)][:: -1 if axes == 1 else 1]
        windows = image.with_axes([batch, *counts, *[n for n, _ in inner]], [*outer, *[s * (n > 1) for n, s in inner]])
        rows = trace.reshaped(windows, (batch, *counts, matrix.width))
        return _finished_product(trace, rows, matrix, expression, others, rank, order)

    return traced


def _padded(trace: Trace, signal: View, before: int, after: int) -> View:
    """[batch, steps, channels], contiguous."""
    if not (before or after):
        return trace.contiguous(signal)
    batch, length, channels = signal.shape
    result = View.new("float32", (batch, before + length + after, channels))
    for source, start, count in ((_ZERO, 0, before), (signal, before, length), (_ZERO, before + length, after)):
        if count:
            trace.copy(trace.view(source), result.sliced(1, range(start, start + count)))  # type: ignore[arg-type]
    return result


def attention_node(load: Loader, steps: list[Any], precision: str, zeroes_nan: bool, rank: int, axis: int) -> Traced:
    """Its inputs are those of its two products: queries, transposed keys, and values."""
    expression = _expression(steps)
    if precision not in ("fp32", "int16") or expression[-1].dtype != "float32":
        raise ValueError("attention is in fp32 or int16")

    def traced(trace: Trace, *inputs: Tensor) -> View:
        query, key, value = (_floats(trace, x, 2) for x in inputs[:3])
        others = [*map(trace.view, inputs[3:])]
        outer = common_shape([(1,) * (rank - 2), *[view.shape[:-2] for view in (query, key, value, *others)]])
        (queries, width), (keys, value_width), count = query.shape[-2:], value.shape[-2:], len(outer)
        fits = key.shape[-2:] == (width, keys) and axis in (-1, max(query.ndim, key.ndim) - 1)
        if not fits or max(width, value_width) > WIDEST_HEAD or (axis >= 0 and axis != count + 1):
            raise Unsupported("attention has a shape that no kernel takes")
        heads = (math.prod(outer[:-1]), outer[-1]) if count > 1 else (math.prod(outer), 1)

        def by_head(view: View, *last: int) -> View:
            view = view.broadcast((*outer, *last))
            return view if count == 2 else trace.reshaped(view, (*heads, *last))

        operands = [
            by_head(query, queries, width),
            _flipped(by_head(key, width, keys)),
            by_head(value, keys, value_width),
        ]
        operands = [*map(trace.with_dense_rows, operands)]
        for view in others:  # a mask that differs by query is read along the queries
            view = by_head(view, queries, keys)
            operands.append(_flipped(trace.with_dense_rows(_flipped(view))) if view.strides[2] else view)
        check_inputs(expression, [query, *operands[3:]])
        # Laid out as the queries are, so that joining the heads again moves nothing.
        order = [*sorted(range(3), key=lambda at: -operands[0].strides[at] or -math.inf), 3]
        result = View.new("float32", (*heads, queries, value_width), order)
        trace.add(Attention(operands, result, expression, precision, zeroes_nan))
        return result if count == 2 else trace.reshaped(result, (*outer, queries, value_width))

    return traced


def _flipped(view: View) -> View:
    return view.transposed((0, 1, 3, 2))


def recurrent_node(
    load: Loader, kind: str, backwards: list[bool], weights: list[str], precision: str, input_precision: str
) -> Traced:
    """`weights` names ONNX's W, R and, if there is one, B. Its inputs are X, the lengths and the initial states."""
    given, own, *biases = map(load.tensor, weights)
    gates, (directions, _, hidden) = GATES[kind], own.shape
    panel = panel_for(hidden, load.target)
    width, ways = hidden + -hidden % panel, tuple(map(bool, backwards))
    if hidden > WIDEST_STATE or len(ways) != directions or directions > 2:
        raise ValueError("a recurrent layer's settings do not fit its weights")

    def by_panel(rows: np.ndarray) -> np.ndarray:
        padded = np.pad(rows.reshape(directions, gates, hidden, -1), [(0, 0), (0, 0), (0, width - hidden), (0, 0)])
        return (
            padded.reshape(directions, gates, width // panel, panel, -1).swapaxes(1, 2).reshape(-1, padded.shape[-1]).T
        )

    bias = (biases[0] if biases else np.zeros(2 * directions * gates * hidden)).astype(np.float32)
    first_bias, second_bias = bias.reshape(directions, 2, gates, hidden).swapaxes(0, 1)
    inner_bias = np.zeros((directions, width), np.float32)
    if kind == "GRU":  # that one is multiplied by the reset gate
        inner_bias[:, :hidden], second_bias[:, 2] = second_bias[:, 2], 0
    input_matrix, matrix = (
        load.pack(by_panel(given), input_precision),
        pack(by_panel(own), precision, load.target, load.arena, panel=panel),
    )
    outer_bias, inner = View.of(by_panel(first_bias + second_bias)[0]), View.of(inner_bias)

    def traced(trace: Trace, x: Tensor, lengths: Tensor | None = None, *initial: Tensor | None) -> list[View]:
        steps, batch, _ = (rows := _floats(trace, x, 3)).shape
        added = outer_bias.broadcast((steps, batch, input_matrix.columns))
        shares = _product(trace, rows, input_matrix, of_two("Add"), [added])
        states = trace.copy(trace.view(_ZERO), View.new("float32", (3, directions, batch, width)))

        def state(which: int) -> View:
            picked = states.sliced(0, range(which, which + 1)).sliced(3, range(hidden))
            return trace.reshaped(picked, (directions, batch, hidden))

        for which, start in zip((0, 2), initial, strict=False):
            if start is not None:
                if start.shape != (directions, batch, hidden):
                    raise Unsupported("an initial state has another shape")
                trace.copy(trace.view(start), state(which))
        listed = [] if lengths is None else [trace.contiguous(trace.view(lengths))]
        if any((view.dtype, view.shape) != ("int32", (batch,)) for view in listed):
            raise Unsupported("the lengths are not one int32 for each sequence")
        result = View.new("float32", (steps, directions, batch, width), (0, 2, 1, 3))
        trace.add(Recurrence([shares, inner, states, *listed], result, kind, ways, matrix))
        return [result.sliced(3, range(hidden)), state(steps % 2), state(2)]

    return traced


LAYERS: dict[str, Callable[..., Traced]] = {
    "Map": map_node,
    "Linear": linear_node,
    "Convolution": convolution_node,
    "Attention": attention_node,
    "Recurrent": recurrent_node,
    "Trees": trees_node,
}

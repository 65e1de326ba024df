"""The nodes that compute. Each is made once, with its weights packed, and then traced for each new set of shapes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hotlap.native.convolutions import convolution_node, pooling_node
from hotlap.native.expressions import fold, of_two
from hotlap.native.kernels.attention import WIDEST_HEAD, Attention
from hotlap.native.kernels.recurrent import GATES, WIDEST_STATE, Recurrence
from hotlap.native.key_values import cached_attention_node, remember_node
from hotlap.native.lowering import ZERO, Loader, Traced, finished, floats, multiply, stored_expression
from hotlap.native.resizing import resize_node
from hotlap.native.trace import Tensor, Trace, check_inputs
from hotlap.native.trees import trees_node
from hotlap.native.views import Unsupported, View, common_shape
from hotlap.native.weights import pack


def map_node(load: Loader, steps: list[Any], axes: list[int], rank: int, is_known: bool) -> Traced:
    """`rank` is the highest among the constants that became steps."""
    expression = stored_expression(steps)

    def known(trace: Trace, *inputs: np.ndarray) -> np.ndarray:
        result = fold(expression, inputs)
        return result if result.ndim >= rank else result.reshape((1,) * (rank - result.ndim) + result.shape)

    return (
        known if is_known else lambda trace, *inputs: trace.mapped(expression, [*map(trace.view, inputs)], axes, rank)
    )


def linear_node(
    load: Loader, weights: str, transposed: bool, precision: str, steps: list[Any], rank: int, fit: Any = None
) -> Traced:
    stored, expression = load.tensor(weights), stored_expression(steps)
    matrix = load.pack(stored.T if transposed else stored, precision, fit)

    def traced(trace: Trace, x: Tensor, *others: Tensor) -> View:
        shape = (*(rows := floats(trace, x, 1)).shape[:-1], matrix.columns)
        return finished(trace, partial(multiply, trace, rows, matrix), shape, expression, others, rank)

    return traced


def attention_node(load: Loader, steps: list[Any], precision: str, zeroes_nan: bool, rank: int, axis: int) -> Traced:
    """Its inputs are those of its two products: queries, transposed keys, and values."""
    expression = stored_expression(steps)
    if precision not in ("fp32", "int16") or expression[-1].dtype != "float32":
        raise ValueError("attention is in fp32 or int16")

    def traced(trace: Trace, *inputs: Tensor) -> View:
        query, key, value = (floats(trace, x, 2) for x in inputs[:3])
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
    panel = min(load.target.panel, max(load.target.lanes, 1 << (hidden - 1).bit_length()))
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
        steps, batch, _ = (rows := floats(trace, x, 3)).shape
        added = outer_bias.broadcast((steps, batch, input_matrix.columns))
        shares = View.new("float32", added.shape)
        multiply(trace, rows, input_matrix, of_two("Add"), [added], shares)
        states = trace.copy(ZERO, View.new("float32", (3, directions, batch, width)))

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
    "Pooling": pooling_node,
    "Resize": resize_node,
    "Attention": attention_node,
    "Remember": remember_node,
    "CachedAttention": cached_attention_node,
    "Recurrent": recurrent_node,
    "Trees": trees_node,
}

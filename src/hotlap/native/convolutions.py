"""The nodes that slide a window: convolutions and pooling. Their results have channels last in memory."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hotlap.native.expressions import Expression, Formula, Step
from hotlap.native.kernels import winograd
from hotlap.native.kernels.products import Product
from hotlap.native.kernels.windows import MOST_TAPS, Kind, Sliding, Windows, filling
from hotlap.native.lowering import (
    Compute,
    Loader,
    Traced,
    as_read,
    as_rows,
    finished,
    floats,
    multiply,
    padded,
    stored_expression,
)
from hotlap.native.trace import Tensor, Trace
from hotlap.native.views import Unsupported, View, channels_last
from hotlap.native.weights import pack, panel_for

FEW_CHANNELS = 16
"""With fewer, as a picture has, each value is a tap of its own, and is read from wherever it lies."""
_LARGEST_SETTING = 1 << 24

Method = Callable[[Trace, View, list[Sliding], Expression, list[View], View], None]
"""A `Compute`, once it is given the trace, an image with its channels last, and the window's way along each axis."""


def _geometry(
    window: Sequence[int], strides: list[int], dilations: list[int], pads: list[int] | str, is_pool: bool = False
) -> Callable[[Sequence[int]], list[Sliding]]:
    """From an image's sizes. `pads` is as in ONNX, or its `auto_pad`."""
    given = [0] * 2 * len(window) if isinstance(pads, str) else pads
    axes = [
        *map(Sliding._make, zip(window, strides, dilations, given[: len(window)], given[len(window) :], strict=True))
    ]
    if not all(min(axis[:3]) > 0 and all(type(n) is int and 0 <= n < _LARGEST_SETTING for n in axis) for axis in axes):
        raise ValueError("a window's settings are not sizes")

    def for_sizes(sizes: Sequence[int]) -> list[Sliding]:
        if len(sizes) != len(axes):
            raise Unsupported("an input does not have its window's axes")
        found = []
        for axis, size in zip(axes, sizes, strict=True):
            if isinstance(pads, str):
                total = (size - 1) // axis.stride * axis.stride + axis.span - size
                if total < 0 and (is_pool or total < -2 or axis.size > 1 or pads == "SAME_LOWER"):
                    raise Unsupported("runtimes differ on padding that would be negative")
                before = (max(total, 0) + (pads == "SAME_LOWER")) // 2
                axis = axis._replace(before=before, after=max(total, 0) - before)
            if axis.count(size) < 1:
                raise Unsupported("an input is smaller than its window")
            found.append(axis)
        return found

    return for_sizes


def _in_two_axes(view: View) -> View:
    """A signal as a picture of one line."""
    if view.ndim == 4:
        return view
    return view.with_axes((view.shape[0], 1, *view.shape[1:]), (view.strides[0], 0, *view.strides[1:]))


def _only_if_finite(expression: Expression) -> Expression:
    """Weights that were filled out with zeros would take a NaN to results that the source keeps it from."""
    f = Formula()
    is_finite = f.step("Require", f.test("Less", f.step("Abs", f.input(0)), math.inf), dtype="bool")
    f.step("Where", is_finite, 0, f.constant(0))
    moved = [step._replace(sources=tuple([at + f.last for at in step.sources])) for step in expression[1:]]
    if expression[0] != Step("input", "float32", (), "0"):
        raise ValueError("the steps after a layer do not start from it")
    return (*f.expression, *moved)


# Convolutions


def convolution_node(
    load: Loader,
    weights: str,
    strides: list[int],
    pads: list[int] | str,
    precision: str,
    steps: list[Any],
    rank: int,
    dilations: list[int] | None = None,
    groups: int = 1,
    has_gaps: bool = False,
    patch: int = 0,
    fit: Any = None,
) -> Traced:
    """`patch` is the side of Winograd's, if that method is to be used. Weights that `has_gaps` have added zeros."""
    stored, expression = load.tensor(weights), stored_expression(steps)
    columns, width, *window = stored.shape
    geometry = _geometry(window, strides, dilations or [1] * len(window), pads)
    if groups < 1 or columns % groups or (groups > 1 and (fit or patch)):
        raise ValueError("a convolution's groups do not fit its weights")
    if patch:
        method = _by_winograd(load, stored, precision, patch)
    elif groups == 1:
        is_tiling = strides == window and not any(pads) and max(dilations or [1]) == 1 < max(window)
        cuts_patches = is_tiling and (width < FEW_CHANNELS or len(window) > 2)
        method = (_by_patches if cuts_patches else _by_taps)(load, stored, precision, fit)
    elif is_depthwise(stored.shape, groups):
        method = partial(_slide, "depthwise", View.of(np.ascontiguousarray(stored.reshape(columns, -1).T, np.float32)))
    else:
        method, joins_groups = _by_groups(load, stored, precision, groups)
        has_gaps |= joins_groups
    expression = _only_if_finite(expression) if has_gaps else expression

    def traced(trace: Trace, x: Tensor, *others: Tensor) -> View:
        batch, channels, *sizes = (image := floats(trace, x, 3)).shape
        axes, order = geometry(sizes), channels_last(image.ndim)
        if channels != width * groups:
            raise Unsupported("a convolution's input does not fit its weights")
        compute: Compute = partial(method, trace, image.transposed(order), axes)
        return finished(
            trace, compute, (batch, columns, *map(Sliding.count, axes, sizes)), expression, others, rank, order
        )

    return traced


def is_depthwise(shape: Sequence[int], groups: int) -> bool:
    return tuple(shape[:2]) == (groups, 1) and groups > 1 and math.prod(shape[2:]) <= MOST_TAPS


def _starts(image: View, axes: list[Sliding], result: View, last: Sequence[tuple[int, int]]) -> View:
    """Where each result's window starts, and then the `last` axes, given by their sizes and strides."""
    steps = [image.strides[0], *[step * axis.stride for step, axis in zip(image.strides[1:], axes, strict=False)]]
    pairs = [*zip(result.shape[:-1], steps, strict=True), *last]
    return image.with_axes([size for size, _ in pairs], [step * (size > 1) for size, step in pairs])


def _by_patches(load: Loader, stored: np.ndarray, precision: str, fit: Any) -> Method:
    """Windows that do not overlap are copied into rows."""
    matrix = load.pack(stored.reshape(len(stored), -1).T, precision, fit)

    def method(
        trace: Trace, image: View, axes: list[Sliding], steps: Expression, others: list[View], result: View
    ) -> None:
        inner = [(image.shape[-1], image.strides[-1]), *zip(stored.shape[2:], image.strides[1:-1], strict=True)]
        rows = trace.reshaped(_starts(image, axes, result, inner), (*result.shape[:-1], matrix.width))
        multiply(trace, rows, matrix, steps, others, result)

    return method


def _by_taps(load: Loader, stored: np.ndarray, precision: str, fit: Any = None) -> Method:
    columns, channels, *window = stored.shape
    by_tap = stored.reshape(columns, channels, -1).T
    is_loose = precision == "fp32" and channels < FEW_CHANNELS
    matrix = load.pack(by_tap.reshape(-1, 1, columns) if is_loose else by_tap, precision, fit)
    places = np.indices([*window, channels if is_loose else 1]).reshape(len(window) + 1, -1).T

    def method(
        trace: Trace, image: View, axes: list[Sliding], steps: Expression, others: list[View], result: View
    ) -> None:
        pads = [(0, 0), *[(axis.before, axis.after) for axis in axes]]
        if len(places) == 1 and not any(map(any, pads)):
            rows = _starts(image, axes, result, [(channels, image.strides[-1])])
            return multiply(trace, rows, matrix, steps, others, result)
        image = image if min(image.strides) >= 0 else trace.copy(image)
        source = padded(trace, image, [*pads, (0, 0)]) if is_loose else as_read(trace, image, matrix, pads)
        gaps = [
            *[step * axis.dilation for step, axis in zip(source.strides[1:], axes, strict=False)],
            source.strides[-1],
        ]
        offsets = (places @ np.array(gaps)).astype(np.int64)
        reach = int(offsets[-1]) // 4 + (1 if is_loose else source.shape[-1])
        *inputs, output = as_rows(trace, [_starts(source, axes, result, [(reach, 4)]), *others, result])
        trace.add(Product(inputs, output, matrix, steps, trace.view(offsets)))

    return method


def _by_groups(load: Loader, stored: np.ndarray, precision: str, groups: int) -> tuple[Method, bool]:
    """Each group is a convolution of its own. Also whether narrow ones were joined, to fill a vector."""
    columns, width, *window = stored.shape
    each = columns // groups
    joined = next(n for n in range(1, groups + 1) if groups % n == 0 and (n * each >= load.target.lanes or n == groups))
    blocks = np.zeros((groups // joined, joined, each, joined, width, *window), np.float32)
    for at in range(joined):
        blocks[:, at, :, at] = stored.reshape(-1, joined, each, width, *window)[:, at]
    each, width = each * joined, width * joined
    methods = [_by_taps(load, block.reshape(each, width, *window), precision) for block in blocks]

    def method(
        trace: Trace, image: View, axes: list[Sliding], steps: Expression, others: list[View], result: View
    ) -> None:
        if precision == "fp32":  # once for them all
            image = padded(trace, trace.with_dense_rows(image), [(0, 0), *[axis[3:] for axis in axes], (0, 0)])
            axes = [axis._replace(before=0, after=0) for axis in axes]
        for at, one in enumerate(methods):
            *own, output = (view.sliced(-1, range(at * each, (at + 1) * each)) for view in (*others, result))
            one(trace, image.sliced(-1, range(at * width, (at + 1) * width)), axes, steps, own, output)

    return method, joined > 1


def _by_winograd(load: Loader, stored: np.ndarray, precision: str, side: int) -> Method:
    columns, channels, *window = stored.shape
    if window != [3, 3] or side not in winograd.POINTS or channels > winograd.MOST_CHANNELS or precision == "int8":
        raise ValueError("Winograd's method does not fit a convolution's weights")
    panel = panel_for(columns, load.target)
    weights = winograd.transformed_weights(np.pad(stored, [(0, -columns % panel), *[(0, 0)] * 3]), side)
    by_panel = weights.reshape(len(weights), channels, -1, panel).transpose(1, 2, 0, 3).reshape(channels, -1)
    matrix = pack(by_panel, precision, load.target, load.arena, panel=panel)
    zeros = View.of(np.zeros(channels, np.float32))

    def method(
        trace: Trace, image: View, axes: list[Sliding], steps: Expression, others: list[View], result: View
    ) -> None:
        if any(axis[:3] != (3, 1, 1) for axis in axes):
            raise Unsupported("Winograd's method takes no strides or dilations")
        inputs = [trace.with_dense_rows(image), *others]
        trace.add(winograd.Winograd(inputs, result, side, axes[0].before, axes[1].before, matrix, steps, zeros))

    return method


def _slide(
    kind: Kind,
    weights: View | None,
    trace: Trace,
    image: View,
    axes: list[Sliding],
    steps: Expression,
    others: list[View],
    result: View,
) -> None:
    if len(axes) > 2 or math.prod([axis.size for axis in axes]) > MOST_TAPS:
        raise Unsupported("a window is too large")
    *inputs, output = map(_in_two_axes, [trace.with_dense_rows(image), *others, result])
    padding = trace.view(np.full(image.shape[-1], filling(kind), np.float32))
    down, across = [Sliding(1), *axes][-2:]
    trace.add(Windows(inputs, output, kind, down, across, steps, padding, weights))


# Pooling


def pooling_node(
    load: Loader,
    is_maximum: bool,
    window: list[int],
    strides: list[int],
    dilations: list[int],
    pads: list[int] | str,
    rounds_up: bool,
    counts_padding: bool,
) -> Traced:
    geometry, formula = _geometry(window, strides, dilations, pads, is_pool=True), Formula()
    formula.input(0)
    if not is_maximum:
        formula.step("Div", 0, formula.input(1))

    def traced(trace: Trace, x: Tensor) -> View:
        batch, channels, *sizes = (image := floats(trace, x, 3)).shape
        axes, order, terms = geometry(sizes), channels_last(image.ndim), np.ones((), np.float32)
        for axis, size in zip(axes, sizes, strict=True):
            count = axis.count(size + (axis.stride - 1) * rounds_up)
            count -= rounds_up and (count - 1) * axis.stride >= size + axis.before  # it would start in the padding
            taps = np.arange(count)[:, None] * axis.stride + np.arange(axis.size) * axis.dilation - axis.before
            is_real = (taps >= 0) & (taps < size)
            if not is_real.any(1).all():
                raise Unsupported("a window holds only padding")
            terms = terms[..., None] * (taps < size + axis.after if counts_padding else is_real).sum(1, np.float32)
        compute = partial(_slide, "maximum" if is_maximum else "sum", None, trace, image.transposed(order), axes)
        shape = (batch, channels, *terms.shape)
        return finished(trace, compute, shape, formula.expression, [] if is_maximum else [terms], 0, order)

    return traced

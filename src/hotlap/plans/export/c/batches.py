"""Showing that a model treats the rows along an axis apart, so that a library can take any number, some at a time."""

from collections.abc import Callable

import numpy as np

from hotlap.model.signature import Feed
from hotlap.native.kernels.attention import Attention
from hotlap.native.kernels.launch import Operation
from hotlap.native.kernels.lookup import Lookup
from hotlap.native.kernels.maps import Map
from hotlap.native.kernels.products import Product
from hotlap.native.kernels.recurrent import Recurrence
from hotlap.native.kernels.rounding import RoundRows
from hotlap.native.views import Buffer, Shape, View
from hotlap.plans.export.c.program import Program
from hotlap.plans.export.c.shapes import FreeAxis

_FEW, _MANY, _TRIED = 3, 4099, 5
_MOST_CONSTANT_BYTES = 64 << 20
_KNOWN = (Map, Product, RoundRows, Attention, Lookup, Recurrence)
"""Those whose every way across rows `_reach` knows."""


def output_axes(program: Program, axis: FreeAxis, feed: Callable[[int], Feed]) -> list[int] | None:
    """The axis of each output along which the rows' results lie, or None unless the rows are shown to be independent.

    The operations show that nothing sums, attends or looks across rows, which might tell only for rare values. A call
    shows that nothing moves values between rows. `feed` gives one with so many rows.
    """
    is_once_in_each = len(dict(axis.places)) == len(axis.places)
    if not (is_once_in_each and all(map(axis.takes, range(1, _TRIED + 1))) and not any(x.only for x in axis.limits)):
        return None
    whole = feed(_TRIED)

    def traced(rows: int) -> tuple[list[Operation], list[Shape], int] | None:
        shapes = {name: list(array.shape) for name, array in whole.items()}
        for name, at in axis.places:
            shapes[name][at] = rows
        found = program.traced({name: tuple(shape) for name, shape in shapes.items()})
        return found and (found[0].operations, [view.shape for view in found[2]], found[0].constant_bytes)

    if not (few := traced(_FEW)):
        return None
    rows = min(axis.highest, _MANY, max(_TRIED, _MOST_CONSTANT_BYTES * _FEW // (few[2] + 1)))
    if not (many := traced(rows)) or len(few[0]) != len(many[0]):
        return None
    inner = _inner_buffers(many[0])
    if not all(_keeps_rows_apart(*pair, rows, inner) for pair in zip(few[0], many[0], strict=True)):
        return None
    pairs = list(zip(few[1], many[1], strict=True))
    axes = [next((at for at, (a, b) in enumerate(zip(*pair, strict=False)) if a != b), -1) for pair in pairs]
    if -1 in axes or scaled(few[1], axes, rows) != scaled(many[1], axes, _FEW):
        return None
    together = program.answers(whole)
    singly = [{**whole, **{name: whole[name].take([row], at) for name, at in axis.places}} for row in range(_TRIED)]
    apart = [answers for answers in map(program.answers, singly) if answers]
    if not together or len(apart) < _TRIED or len(together) != len(axes):
        return None
    if scaled([each.shape for each in apart[0]], axes, _TRIED) != [each.shape for each in together]:
        return None
    joined = [np.concatenate(parts, at) for at, parts in zip(axes, zip(*apart, strict=True), strict=True)]
    return None if program.differ(together, joined) else axes


def scaled(shapes: list[Shape], axes: list[int], factor: int) -> list[Shape]:
    pairs = zip(shapes, axes, strict=True)
    return [tuple(size * factor if at == axis else size for at, size in enumerate(shape)) for shape, axis in pairs]


def _inner_buffers(operations: list[Operation]) -> set[Buffer]:
    """Those that only other kinds of operation write and read, and may lay out as they like: trees do, in blocks."""
    known = {view.buffer for each in operations if type(each) in _KNOWN for view in (*each.inputs, each.result)}
    return (
        {each.result.buffer for each in operations} & {x.buffer for each in operations for x in each.inputs}
    ) - known


def _keeps_rows_apart(few: Operation, many: Operation, rows: int, inner: set[Buffer]) -> bool:
    """One operation, as it was traced for `_FEW` rows and for `rows`."""

    def has_each_row_once(small: View, large: View) -> bool:
        """With no padding beside them, and in order. Other kinds of operation must have them on the first axis."""
        grown = [at for at, size in enumerate(small.shape) if large.shape[at : at + 1] != (size,)]
        return large.buffer in inner or (
            small.ndim == large.ndim
            and (type(few) in _KNOWN or grown == [0])
            and all(large.strides[at] >= 0 for at in grown)
            and small.compact().size * rows == large.compact().size * _FEW
            and small.buffer.size * rows == large.buffer.size * _FEW
        )

    if type(few) is not type(many) or len(few.inputs) != len(many.inputs) or _reach(few) != _reach(many):
        return False
    for small, large in zip(few.inputs, many.inputs, strict=True):
        one, other = small.buffer.array, large.buffer.array
        if one is None or other is None:
            is_batched = small.buffer.size != large.buffer.size
            if is_batched and not (has_each_row_once(small, large) and has_each_row_once(few.result, many.result)):
                return False
        elif one is other or _picks_own_rows(many, large, rows):
            continue
        elif not np.array_equal(np.unique(one), np.unique(other), equal_nan=True):  # as when it counts the rows
            return False
    return True


def _picks_own_rows(operation: Operation, indices: View, rows: int) -> bool:
    """Whether these are fixed indices that take each row's results from that row's part of a table."""
    if not isinstance(operation, Lookup) or indices is not operation.inputs[1] or indices.size % rows:
        return False
    (table, _), picks = operation.inputs, np.reshape(indices.buffer.array, (rows, -1))  # type: ignore[arg-type]
    return table.buffer.array is None and bool((picks * rows // table.shape[1] == np.arange(rows)[:, None]).all())


def _reach(operation: Operation) -> int:
    """How many places, along an axis that may be free, each of its results can depend on."""
    inputs = operation.inputs
    if isinstance(operation, Map) and operation.reduced is not None:
        return inputs[0].shape[operation.reduced]
    if isinstance(operation, Lookup) and inputs[1].buffer.array is None:
        return inputs[0].shape[1]
    if isinstance(operation, Attention):
        return inputs[1].shape[2]
    return operation.result.shape[0] if isinstance(operation, Recurrence) else 1

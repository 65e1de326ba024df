"""What the kernels of layers share: finding rows in views of [groups, lines, rows, columns], and finishing them."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from hotlap.native.codegen.builder import I64, Operand, Value
from hotlap.native.expressions import Expression
from hotlap.native.kernels.elementwise import Evaluation, Walk, read, walk_of, write
from hotlap.native.kernels.launch import Arguments, Kernel, Operation
from hotlap.native.views import ITEM_SIZES, Buffer, View

MOST_OPERANDS = 16
_LARGE = 300_000

Place = tuple[Value, Value, Value]


@functools.cache
def _names(view: int) -> list[str]:
    return [f"view{view}", *[f"stride{view}.{axis}" for axis in range(3)]]


def row_arguments(views: Sequence[View]) -> Arguments:
    """The last one gives the number of rows."""
    groups, lines, length, _ = views[-1].shape
    arguments: Arguments = {"rows": groups * lines * length, "lines": lines, "length": length}
    for at, view in enumerate(views):
        arguments.update(zip(_names(at), (view, *view.strides), strict=False))
    return arguments


def row_stride(k: Kernel, view: int) -> Value:
    return k.integer(f"stride{view}.2")


def row_address(k: Kernel, view: int, place: Place) -> Value:
    group, line, row = (index * k.integer(f"stride{view}.{axis}") for axis, index in enumerate(place))
    return k.pointer(f"view{view}") + (group + line + row)


@contextmanager
def runs(k: Kernel, start: Operand, stop: Value) -> Iterator[tuple[Value, Value, Place]]:
    """Over a range of `Kernel.rows`, in evenly spaced runs: each one's start, its length, and its first row's place."""
    f, (lines, length), done = k.f, k.integers("lines", "length"), k.f.variable(start)
    with f.forever() as leave_if:
        leave_if((at := done.value) >= stop)
        row = k.rows()[1](at)
        line, row = row // length, row % length
        count = f.value(1, I64) if k.has("tokens") else (length - row).at_most(stop - at)
        yield at, count, (line // lines, line % lines, row)
        done.value = at + count


class Epilogue(NamedTuple):
    """The elementwise steps that follow a layer. Input 0 is the layer's result, and the others are its operands."""

    expression: Expression
    operands: tuple[tuple[str, Walk], ...]
    fixed: tuple[int, ...]
    """The inputs that are alike in every row, as a bias is."""
    prefetches: bool
    """The result is too large for a core's own cache."""

    @classmethod
    def of(cls, expression: Expression, operands: Sequence[View], result: View) -> "Epilogue":
        walks = tuple([(view.dtype, walk_of(view.strides[-1], view.dtype)) for view in operands])
        fixed = tuple([at for at, view in enumerate(operands, 1) if not any(view.strides[:-1])])
        return cls(expression, walks, fixed, result.size > _LARGE and result.shape[-2] > 1)

    @property
    def views(self) -> list[int]:
        """In a kernel whose view 0 is the layer's input, the numbers of the operands that vary, and of the result."""
        return [at for at in range(1, len(self.operands) + 2) if at not in self.fixed]

    def prefetch(self, rows: Sequence[Value], column: Value, count: int) -> None:
        walks = [*self.operands, (self.expression[-1].dtype, "dense")]
        for row, (dtype, walk) in zip(rows, [walks[at - 1] for at in self.views], strict=True):
            for at in range(0, count * ITEM_SIZES[dtype] * (walk == "dense"), 64):
                row.f.prefetch(row + (column * ITEM_SIZES[dtype] + at))

    def at(self, k: Kernel, column: Value, lanes: int, mask: Value | None) -> Callable[[Value, Sequence[Value]], None]:
        """A function that finishes these columns of a row, given their values and the row's address in `views`."""

        def operand(number: int, row: Value) -> Value:
            dtype, walk = self.operands[number - 1]
            return read(row + column * (ITEM_SIZES[dtype] * (walk == "dense")), dtype, lanes, walk, mask)

        held = {number: operand(number, k.pointer(f"view{number}")) for number in self.fixed}

        def finish(value: Value, rows: Sequence[Value]) -> None:
            inputs = {0: value, **held, **dict(zip(self.views[:-1], map(operand, self.views, rows[:-1]), strict=True))}
            result = Evaluation(self.expression, lanes, k.flag, inputs.__getitem__, mask).result()
            write(rows[-1] + column * ITEM_SIZES[self.expression[-1].dtype], result, mask)

        return finish


def overwritable(operation: Operation) -> list[tuple[Buffer, Buffer]]:
    """As for a `Launch`: the operands that are laid out as the result is."""
    result = operation.result
    alike = [view for view in operation.inputs[1:] if view[1:] == result[1:] and view.buffer.size == result.buffer.size]
    return [
        (result.buffer, view.buffer) for view in alike if result.size * ITEM_SIZES[result.dtype] == result.buffer.size
    ]


def pieces(width: int) -> Iterator[tuple[int, int]]:
    """A panel as the starts and lanes of vectors whose sizes are powers of two, which LLVM splits well."""
    start = 0
    while start < width:
        yield start, (lanes := 1 << int(math.log2(width - start)))
        start += lanes

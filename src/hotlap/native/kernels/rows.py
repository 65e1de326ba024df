"""What the kernels of layers share: finding rows in views of [groups, lines, rows, columns], and finishing them."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from hotlap.native.codegen.builder import I64, Operand, Value
from hotlap.native.expressions import Expression
from hotlap.native.kernels.elementwise import Evaluation, Walk, read, walk_of, write
from hotlap.native.kernels.launch import Arguments, Kernel
from hotlap.native.views import ITEM_SIZES, View

MOST_OPERANDS = 16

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

    @classmethod
    def of(cls, expression: Expression, operands: Sequence[View]) -> "Epilogue":
        return cls(expression, tuple([(view.dtype, walk_of(view.strides[-1], view.dtype)) for view in operands]))

    @property
    def views(self) -> range:
        """The numbers of its operands and its result, in a kernel whose view 0 is the layer's input."""
        return range(1, len(self.operands) + 2)

    def finish(self, k: Kernel, value: Value, rows: Sequence[Value], column: Value, mask: Value | None) -> None:
        """`rows` has the address of this row in each of `views`."""
        lanes = value.type.lanes

        def operand(number: int) -> Value:
            if not number:
                return value
            dtype, walk = self.operands[number - 1]
            return read(rows[number - 1] + column * (ITEM_SIZES[dtype] * (walk == "dense")), dtype, lanes, walk, mask)

        result = Evaluation(self.expression, lanes, k.flag, operand, mask).result()
        write(rows[-1] + column * ITEM_SIZES[self.expression[-1].dtype], result, mask)


def pieces(width: int) -> Iterator[tuple[int, int]]:
    """A panel as the starts and lanes of vectors whose sizes are powers of two, which LLVM splits well."""
    start = 0
    while start < width:
        yield start, (lanes := 1 << int(math.log2(width - start)))
        start += lanes

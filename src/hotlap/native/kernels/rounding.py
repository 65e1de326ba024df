"""Rows of floats as integer codes, each with a scale of its own.

A row of int16, like a column of weights, is scaled to a length of at most √2³¹, so that by the Cauchy-Schwarz
inequality no sum of their products can overflow. A row of int8 spans its own lowest and highest value.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hotlap.native.codegen.builder import F32, I8, I16, I32, I64, PTR, Function, Operand, Value, Variable, each_folded
from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.kernels.elementwise import ROUNDER
from hotlap.native.kernels.launch import Kernel, Launch, Operation, any_lane, hand_on_if, parts_for
from hotlap.native.kernels.rows import row_address, row_arguments, row_stride, runs
from hotlap.native.kernels.tiles import CODE_SIZES

HEADER = 32
"""Bytes before a row's codes. They start with its scale and its zero's code."""
LONGEST_LENGTH, LARGEST_CODE = 46330, 32760  # each with room for the rounding of floats
WIDEST_INT8 = 2**31 // (255 * 128)
_LARGEST_FACTOR = 1e37
_WIDEST_TOGETHER = 640
"""Rows that are rounded together are read twice, so they must fit in the first cache."""


def row_bytes(width: int, precision: str) -> int:
    """With room for whole vectors. Long rows take an odd number of lines, so as not to compete for a cache's places."""
    size = HEADER + (width + -width % 32) * CODE_SIZES[precision]
    return size if size < 256 and precision != "fp32" else 64 * (-(-size // 64) | 1)


@dataclass(eq=False)
class RoundRows(Operation):
    """From [groups, lines, rows, width] floats. A second input holds a factor and then a shift for each column."""

    precision: str

    def launches(self, target: InstructionSet) -> list[Launch]:
        *outer, width = self.inputs[0].shape
        arguments, rows = row_arguments([self.inputs[0], self.result]) | {"width": width}, math.prod(outer)
        arguments |= {"smoothing": self.inputs[1]} if len(self.inputs) > 1 else {}
        arguments |= {"tokens": self.tokens.rows} if self.tokens else {}
        is_alone = bool(self.tokens) or width > _WIDEST_TOGETHER or outer[-1] < 4
        parts = parts_for(rows * ((60 if is_alone else 10) + 5 * width / target.lanes), rows)
        return [Launch("rounding", (rounding_kernel, self.precision, is_alone), arguments, parts)]


def rounding_kernel(k: Kernel, precision: str, is_alone: bool) -> None:
    smoothing, width = k.pointer("smoothing") if k.has("smoothing") else None, k.integer("width")
    with runs(k, *k.share(k.rows()[0])) as (_, count, place):
        source, result = ((row_address(k, view, place), row_stride(k, view)) for view in range(2))
        round_rows(k.flag, precision, *source, count, width, *result, smoothing, is_alone)


def round_row(flag: Value, precision: str, source: Value, width: Operand, row: Value) -> None:
    round_rows(flag, precision, source, 0, 1, width, row, 0, is_alone=True)


def round_rows(
    flag: Value,
    precision: str,
    source: Value,
    source_stride: Operand,
    count: Operand,
    width: Operand,
    result: Value,
    stride: Operand,
    smoothing: Value | None = None,
    is_alone: bool = False,
) -> None:
    """A NaN makes its row's scale NaN, and so every product of the row. An infinity hands the call on.

    Short rows find their scales several at a time, one in each lane, unless each `is_alone`.
    """
    emitter = (_rounded, precision == "int16", 1 if is_alone else min(flag.f.target.lanes, 8), smoothing is not None)
    flag.f.call(
        emitter,
        flag,
        source,
        source_stride,
        count,
        width,
        result,
        stride,
        smoothing if smoothing is not None else source,
    )


def _rounded(f: Function, is_int16: bool, together: int, smooths: bool) -> None:
    flag, source, source_stride, count, width, result, stride, smoothing = f.parameters(
        PTR, PTR, I64, I64, I64, PTR, I64, PTR
    )
    with f.loop(0, count, together) as first:
        last = (count - first).at_most(together) - 1
        sources = [source + (first + last.at_most(at)) * source_stride for at in range(together)]
        results = [result + (first + last.at_most(at)) * stride for at in range(together)]
        (_to_int16 if is_int16 else _to_int8)(_Rows(flag, sources, width, results, smoothing if smooths else None))


class _Rows:
    """Rows that are rounded together. Where there are too few, the last is repeated."""

    def __init__(
        self, flag: Value, sources: list[Value], width: Value, results: list[Value], smoothing: Value | None
    ) -> None:
        self.f, self.flag, self.sources, self.width, self.results = flag.f, flag, sources, width, results
        self.smoothing, self.kind = smoothing, F32.by(flag.f.target.lanes * (2 if len(sources) == 1 else 1))

    def values(self) -> Iterator[tuple[int, Value, Value]]:
        """For a `for` statement: each row's number, a column, and the vector that starts there."""
        f, kind = self.f, self.kind
        for at, mask in f.vectors(0, self.width, kind.lanes):
            if self.smoothing is not None:
                factor, shift = (f.load(self.smoothing + (at + self.width * n) * 4, kind, mask) for n in range(2))
            for row, source in enumerate(self.sources):
                x = f.load(source + at * 4, kind, mask)
                yield row, at, x if self.smoothing is None else x.multiply_add(factor, shift)

    def running(self) -> list[Variable]:
        return [self.f.variable(0, self.kind) for _ in self.sources]

    def write_headers(self, *fields: Value) -> None:
        for row, result in enumerate(self.results):
            for at, field in enumerate(fields):
                self.f.store(result + 4 * at, field.lane(row))

    def spread(self, numbers: Value) -> list[Value]:
        """Each row's own in every lane."""
        return [self.f.value(numbers.lane(row), self.kind) for row in range(len(self.sources))]


def _folded(running: list[Variable], combine: Callable[[Value, Value], Value]) -> Value:
    return each_folded([each.value for each in running], combine)


def _to_int16(rows: _Rows) -> None:
    f, peaks, squares = rows.f, rows.running(), rows.running()
    for row, _, x in rows.values():
        peaks[row].value, squares[row].value = peaks[row].value.at_least(abs(x)), x.multiply_add(x, squares[row].value)
    peak = _folded(peaks, Value.at_least)
    unit = (1 / peak).at_most(_LARGEST_FACTOR / LARGEST_CODE)
    length = f.variable(_folded(squares, Value.__add__).unary("sqrt") * unit, peak.type)  # in peaks
    with f.when(any_lane((peak > 1e15) | ((peak < 1e-15) & (peak > 0)))):  # the squares left the range of a float
        hand_on_if(rows.flag, peak.equals(math.inf))
        squares, units = rows.running(), rows.spread(unit)
        for row, _, x in rows.values():
            x *= units[row]
            squares[row].value = x.multiply_add(x, squares[row].value)
        length.value = _folded(squares, Value.__add__).unary("sqrt")
    room = LONGEST_LENGTH - rows.width.to(F32).unary("sqrt") * 0.5  # for what rounding may add
    factor = (room / length.value).at_most(LARGEST_CODE) * unit
    rows.write_headers(peak.equals(0).select(length.value, 1 / factor))
    factors = rows.spread(factor)
    for row, at, x in rows.values():
        f.store(rows.results[row] + (at * 2 + HEADER), x.multiply_add(factors[row], ROUNDER).bits_as(I32).to(I16))


def _to_int8(rows: _Rows) -> None:
    f, lows, highs, strays = rows.f, rows.running(), rows.running(), rows.running()
    for row, _, x in rows.values():
        lows[row].value, highs[row].value = lows[row].value.at_most(x), highs[row].value.at_least(x)
        strays[row].value = x.multiply_add(0, strays[row].value)
    low = _folded(lows, Value.at_most)
    # One code is spare, so that 0 can have one of its own with neither end cut off.
    step = _folded(highs, Value.at_least) * (1 / 254) - low * (1 / 254)
    hand_on_if(rows.flag, step.equals(math.inf))
    factor = (1 / step).at_most(_LARGEST_FACTOR)
    zero = (0.5 - low * factor + ROUNDER) - ROUNDER - (0 if f.target.is_x86 else 128)
    rows.write_headers(step.equals(0).select(0, 1 / factor) + _folded(strays, Value.__add__), zero)
    factors, shifts, highest = rows.spread(factor), rows.spread(zero + ROUNDER), 255 if f.target.is_x86 else 127
    for row, at, x in rows.values():
        codes = x.multiply_add(factors[row], shifts[row]).at_most(ROUNDER + highest)
        f.store(rows.results[row] + (at + HEADER), codes.bits_as(I32).to(I8))


def restored(sums: Value, precision: str, row: Value, columns: Value, panel: int) -> Value:
    """A row's sums as floats. `columns` lies among a panel's scales, which its offsets and its codes' sums follow."""
    f, kind = sums.f, F32.by(sums.type.lanes)
    if precision == "fp32":
        return sums.bits_as(F32)
    scales, offsets, totals = (f.load(columns + at * 4 * panel, kind) for at in range(3))
    if precision == "int16":
        return sums.to(F32) * scales * f.load(row, F32)
    return (totals.multiply_add(-f.load(row + 4, F32), sums.to(F32)) * scales).multiply_add(f.load(row, F32), offsets)

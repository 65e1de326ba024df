"""Rows of floats as integer codes, each with a scale of its own.

A row of int16, like a column of weights, is scaled to a length of at most √2³¹, so that by the Cauchy-Schwarz
inequality no sum of their products can overflow. A row of int8 spans its own lowest and highest value.
"""

import math
from dataclasses import dataclass

from hotlap.native.codegen.builder import F32, I8, I16, I32, I64, PTR, Function, Operand, Value
from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.kernels.elementwise import ROUNDER
from hotlap.native.kernels.launch import Kernel, Launch, Operation, hand_on_if, parts_for
from hotlap.native.kernels.tiles import CODE_SIZES
from hotlap.native.views import View

HEADER = 64
"""Bytes before a row's codes. They start with its scale and its zero's code."""
LONGEST_LENGTH, LARGEST_CODE = 46330, 32760  # each with room for the rounding of floats
WIDEST_INT8 = 2**31 // (255 * 128)
_LARGEST_FACTOR = 1e37


def row_bytes(width: int, precision: str) -> int:
    """An odd number of cache lines, so that rows do not compete for the same places in a cache."""
    return 64 * ((HEADER // 64 + -(-width * CODE_SIZES[precision] // 64)) | 1)


def row_strides(name: str, rows: View) -> dict[str, int | View]:
    """The arguments that `row_address` reads, for a view [groups, rows, columns]."""
    return {name: rows, f"{name}.group": rows.strides[0], f"{name}.row": rows.strides[1]}


def row_address(k: Kernel, name: str, group: Value, row: Value) -> Value:
    return k.pointer(name) + (group * k.integer(f"{name}.group") + row * k.integer(f"{name}.row"))


@dataclass(eq=False)
class RoundRows(Operation):
    """From [groups, rows, width] floats. A second input holds a factor and then a shift for each column."""

    precision: str

    def launches(self, target: InstructionSet) -> list[Launch]:
        source = self.inputs[0]
        groups, length, width = source.shape
        arguments = {**row_strides("source", source), "result": self.result, "stride": self.result.shape[-1]}
        arguments |= {"rows": groups * length, "length": length, "width": width}
        arguments |= {"smoothing": self.inputs[1]} if len(self.inputs) > 1 else {}
        arguments |= {"tokens": self.tokens.rows} if self.tokens else {}
        parts = parts_for(groups * length * (60 + 5 * width / target.lanes), groups * length)
        return [Launch("rounding", (rounding_kernel, self.precision), dict(arguments), parts)]


def rounding_kernel(k: Kernel, precision: str) -> None:
    result, (stride, length, width), (count, row_at) = (
        k.pointer("result"),
        k.integers("stride", "length", "width"),
        k.rows(),
    )
    smoothing = k.pointer("smoothing") if k.has("smoothing") else None
    with k.f.loop(*k.share(count)) as at:
        row = row_at(at)
        source = row_address(k, "source", row // length, row % length)
        round_row(k.flag, precision, source, width, result + row * stride, smoothing)


def round_row(
    flag: Value, precision: str, source: Value, width: Operand, row: Value, smoothing: Value | None = None
) -> None:
    """A NaN makes the scale NaN, and so every product of the row. An infinity hands the call on."""
    if precision == "int16":
        flag.f.call((_int16_row,), flag, source, width, row)
    else:
        flag.f.call(
            (_int8_row, smoothing is not None), flag, source, width, row, source if smoothing is None else smoothing
        )


def _int16_row(f: Function) -> None:
    flag, source, width, row = f.parameters(PTR, PTR, I64, PTR)
    kind = F32.by(2 * f.target.lanes)
    peaks, squares = f.variable(0, kind), f.variable(0, kind)
    for at, mask in f.vectors(0, width, kind.lanes):
        x = f.load(source + at * 4, kind, mask)
        peaks.value, squares.value = peaks.value.at_least(abs(x)), x.multiply_add(x, squares.value)
    peak = peaks.value.folded(Value.at_least)
    unit = (1 / peak).at_most(_LARGEST_FACTOR / LARGEST_CODE)
    length = f.variable(squares.value.folded(Value.__add__).unary("sqrt") * unit, F32)  # in peaks
    with f.when((peak > 1e15) | (peak < 1e-15)):  # the squares left the range of a float
        hand_on_if(flag, peak.equals(math.inf))
        squares.value = 0
        for at, mask in f.vectors(0, width, kind.lanes):
            x = f.load(source + at * 4, kind, mask) * unit
            squares.value = x.multiply_add(x, squares.value)
        length.value = squares.value.folded(Value.__add__).unary("sqrt")
    room = LONGEST_LENGTH - width.to(F32).unary("sqrt") * 0.5  # for what rounding may add
    factor = (room / length.value).at_most(LARGEST_CODE) * unit
    f.store(row, peak.equals(0).select(length.value, 1 / factor))
    for at, mask in f.vectors(0, width, kind.lanes):
        codes = f.load(source + at * 4, kind, mask).multiply_add(factor, ROUNDER).bits_as(I32).to(I16)
        f.store(row + (at * 2 + HEADER), codes)


def _int8_row(f: Function, smooths: bool) -> None:
    flag, source, width, row, smoothing = f.parameters(PTR, PTR, I64, PTR, PTR)
    kind = F32.by(2 * f.target.lanes)

    def values(at: Value, mask: Value | None) -> Value:
        x = f.load(source + at * 4, kind, mask)
        if not smooths:
            return x
        return x.multiply_add(f.load(smoothing + at * 4, kind, mask), f.load(smoothing + (at + width) * 4, kind, mask))

    lows, highs, strays = (f.variable(0, kind) for _ in range(3))
    for at, mask in f.vectors(0, width, kind.lanes):
        x = values(at, mask)
        lows.value, highs.value = lows.value.at_most(x), highs.value.at_least(x)
        strays.value = x.multiply_add(0, strays.value)
    low = lows.value.folded(Value.at_most)
    # One code is spare, so that 0 can have one of its own with neither end cut off.
    step = highs.value.folded(Value.at_least) * (1 / 254) - low * (1 / 254)
    hand_on_if(flag, step.equals(math.inf))
    factor = (1 / step).at_most(_LARGEST_FACTOR)
    zero = (0.5 - low * factor + ROUNDER) - ROUNDER - (0 if f.target.is_x86 else 128)
    f.store(row, step.equals(0).select(0, 1 / factor) + strays.value.folded(Value.__add__))
    f.store(row + 4, zero)
    highest = ROUNDER + (255 if f.target.is_x86 else 127)
    for at, mask in f.vectors(0, width, kind.lanes):
        codes = values(at, mask).multiply_add(factor, zero + ROUNDER).at_most(highest)
        f.store(row + (at + HEADER), codes.bits_as(I32).to(I8))


def restored(sums: Value, precision: str, row: Value, columns: Value) -> Value:
    """A row's sums as floats. `columns` holds the scales of as many weights, then their sums, then their offsets."""
    f, kind = sums.f, F32.by(sums.type.lanes)
    if precision == "fp32":
        return sums.bits_as(F32)
    scales, totals, offsets = (f.load(columns + at * 4 * kind.lanes, kind) for at in range(3))
    if precision == "int16":
        return sums.to(F32) * scales * f.load(row, F32)
    return (totals.multiply_add(-f.load(row + 4, F32), sums.to(F32)) * scales).multiply_add(f.load(row, F32), offsets)

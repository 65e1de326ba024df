"""3×3 convolutions by Winograd's minimal filtering, which takes 36 products for 4×4 results, or 16 for 2×2.

A thread takes a block of patches through all three stages in its own cache: into the transform's domain, one matrix
product for each position there, and back. In int16 each position of each patch has its own scale.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hotlap.native.codegen.builder import F32, I32, I64, PTR, Function, Value
from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.expressions import Expression
from hotlap.native.kernels.launch import SCRATCH_BYTES, Kernel, Launch, Operation, hand_on_if, parts_for
from hotlap.native.kernels.rounding import HEADER, Scaling, round_rows, row_bytes
from hotlap.native.kernels.rows import Epilogue, Place, overwritable, pieces, row_address, row_arguments, row_stride
from hotlap.native.kernels.tiles import Stretch, multiply_up_to, steps_for
from hotlap.native.views import View
from hotlap.native.weights import Matrix

POINTS = {2: (1.0,), 4: (0.625, 1.5)}
"""By a patch's side: where its polynomials are evaluated, with each one's negative, 0 and infinity.

These magnify rounding errors about half as much as the usual 1 and 2.
"""
MAGNIFICATION = {2: 2.5, 4: 7}
"""Of rounding errors, against a direct convolution's."""
MOST_CHANNELS = 640
"""The least block fits in a thread's scratch memory."""
_BLOCK_BYTES = 800 << 10


def transformed_weights(weights: np.ndarray, side: int) -> np.ndarray:
    """From [columns, channels, 3, 3], [positions, channels, columns]."""
    points = [0.0, *[sign * point for point in POINTS[side] for sign in (1, -1)]]
    rows = [np.array([1, p, p * p]) / np.prod([p - q for q in points if q != p]) for p in points]
    one_way = np.array([*rows, [0, 0, 1]])
    by_tap = np.ascontiguousarray(weights.transpose(2, 3, 1, 0)).reshape(9, -1)
    return (np.kron(one_way, one_way).astype(np.float32) @ by_tap).reshape(-1, *weights.shape[1::-1])


def _weighted(factors: np.ndarray, values: list[Value]) -> Value:
    (first, total), *rest = sorted([(x, v) for x, v in zip(factors, values, strict=True) if x], key=lambda x: x[0] != 1)
    total = total if first == 1 else total * float(first)
    for factor, value in rest:
        total = total + value if factor == 1 else value.multiply_add(float(factor), total)
    return total


def _forward(values: list[Value]) -> list[Value]:
    """Each row of the transform is the polynomial that is 0 at the other points."""
    points, evens, odds = POINTS[len(values) - 2], values[0::2], values[1::2]
    whole = np.atleast_1d(np.poly([p * p for p in points]))[::-1]
    results = [_weighted(whole, evens)]
    for point in points:
        others = np.atleast_1d(np.poly([q * q for q in points if q != point]))[::-1]
        even, odd = _weighted(others, evens[1:]), _weighted(others, odds[:-1])
        results += [odd.multiply_add(sign * point, even) for sign in (1, -1)]
    return [*results, _weighted(whole, odds)]


def _backward(values: list[Value]) -> list[Value]:
    side, pairs = len(values) - 2, list(zip(values[1:-1:2], values[2:-1:2], strict=True))
    by_parity = [values[0], *[a + b for a, b in pairs]], [values[-1], *[a - b for a, b in pairs]]
    return [
        _weighted(np.array([power in (0, side - 1), *np.power(POINTS[side], power)]), by_parity[power % 2])
        for power in range(side)
    ]


def _both_ways(transform, grid: list[list[Value]]) -> list[Value]:  # type: ignore[no-untyped-def]
    columns = [transform(list(column)) for column in zip(*grid, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in transform(list(row))]


class Form(NamedTuple):
    side: int
    precision: str
    panel: int
    has_whole_channels: bool
    is_whole: bool
    """The columns fill their last panel."""


@dataclass(eq=False)
class Winograd(Operation):
    """Every view is [batch, height, width, channels]. The expression is as a `Product`'s."""

    side: int
    top: int
    left: int
    matrix: Matrix
    """Each panel of columns is there once for each position."""
    expression: Expression
    padding: View
    """A pixel of zeros."""

    def launches(self, target: InstructionSet) -> list[Launch]:
        (_, height, width, channels), (batch, lines, length, columns) = self.inputs[0].shape, self.result.shape
        matrix, positions = self.matrix, (self.side + 2) ** 2
        patches = batch * -(-lines // self.side) * -(-length // self.side)
        float_row, tile_rows = row_bytes(channels, "fp32"), target.tile_rows(matrix.precision, matrix.panel)
        row, sums_row = row_bytes(channels, matrix.precision), 4 * matrix.panel
        each = positions * (row + sums_row + 8)
        room = SCRATCH_BYTES - positions * (float_row + 64 + tile_rows * sums_row) - 4096
        most = min(room // each, max(_BLOCK_BYTES // each, 3 * tile_rows)) // tile_rows * tile_rows
        assert most > 0
        arguments = row_arguments([*self.inputs, self.result])
        arguments |= {"height": height, "width": width, "channels": channels, "columns": columns, "patches": patches}
        arguments |= {"top": self.top, "left": self.left, "padding": self.padding, "most": most}
        arguments |= {"row": row, "float_row": float_row, "steps": steps_for(channels, matrix.precision)}
        arguments |= {"panels": matrix.panels, "factors": matrix.factors}
        form = Form(
            self.side, matrix.precision, matrix.panel, channels % target.lanes == 0, columns % matrix.panel == 0
        )
        kernel = (winograd_kernel, form, Epilogue.of(self.expression, self.inputs[1:], self.result))
        units = -(-patches // tile_rows) * -(-columns // matrix.panel)
        parts = parts_for(patches * positions * channels * columns / target.lanes / 4, units)
        work = self.result.size * channels * 9
        return [
            Launch(
                f"{matrix.precision} Winograd convolution",
                kernel,
                arguments,
                parts,
                multiply_adds=work,
                overwrites=overwritable(self),
            )
        ]


def winograd_kernel(k: Kernel, form: Form, epilogue: Epilogue) -> None:
    f, (side, precision, width, *_), positions = k.f, form, (form.side + 2) ** 2
    patches, most, columns, row, steps = k.integers("patches", "most", "columns", "row", "steps")
    tile_rows, panels = k.target.tile_rows(precision, width), columns.in_parts_of(width)
    # With few patches, threads split the weights, and each transforms all the patches for itself.
    tiles = patches.in_parts_of(tile_rows)
    groups = k.threads.in_parts_of((tiles // 4).at_least(1)).at_most(panels)
    sharing = k.threads.in_parts_of(groups)
    blocks = (patches.in_parts_of(most).in_parts_of(sharing) * sharing).at_most(tiles)
    floats, starts = k.scratch, f.local(I64, 8)
    rows = floats + k.integer("float_row") * positions
    sums, sums_stride = rows + most * positions * row, most * (4 * width) + 64
    with f.loop(*k.share(blocks * groups)) as unit:
        block, group = unit % blocks, unit // blocks
        first = tiles * block // blocks * tile_rows
        count = (tiles * (block + 1) // blocks * tile_rows).at_most(patches) - first
        with f.loop(0, count) as at:
            _transform(k, form, _place_of(k, side, first + at), floats, rows + at * positions * row)
        with f.loop(panels * group // groups, panels * (group + 1) // groups) as panel:
            with f.loop(0, positions) as position, f.loop(0, count, tile_rows) as top:
                weights = k.pointer("panels") + (panel * positions + position) * steps * (4 * width)
                share = top // tile_rows
                ahead = (share < max(width // 16, 1)).select(weights + steps * (4 * width + share * 64), weights)
                listed = (f.counting(I64.by(8)) + top).at_most(count - 1)
                f.store(starts, listed * (row * positions) + (rows + position * row).to(I64))
                tile = sums + (position * sums_stride + top * (4 * width))
                stretch = Stretch(starts, HEADER * (precision != "fp32"), weights, steps, tile, ahead=ahead)
                multiply_up_to(f, precision, tile_rows, (count - top).at_most(tile_rows), width, stretch)
            with f.loop(0, count) as at:
                results = f.local(F32.by(k.target.lanes), side * side * width // k.target.lanes)
                factors = k.pointer("factors") + panel * (positions * 12 * width)
                own = (sums + at * (4 * width), sums_stride, rows + at * positions * row, row)
                f.call((_from_domain, side, precision, width), k.flag, *own, factors, results)
                _finish(k, form, epilogue, _place_of(k, side, first + at), results, panel * width)


def _place_of(k: Kernel, side: int, patch: Value) -> Place:
    down, across = (extent.in_parts_of(side) for extent in k.integers("lines", "length"))
    return patch // across // down, patch // across % down * side, patch % across * side


def _transform(k: Kernel, form: Form, place: Place, floats: Value, rows: Value) -> None:
    f, (image, top, left), size = k.f, place, form.side + 2
    height, width, channels, row, float_row = k.integers("height", "width", "channels", "row", "float_row")
    table, x = f.local(I64, size * size + 8), f.counting(I64.by(8)) + (left - k.integer("left"))
    for line in range(size):
        y = top + line - k.integer("top")
        addresses = x * row_stride(k, 0) + row_address(k, 0, (image, y, f.value(0, I64))).to(I64)
        is_inside = (x >= 0) & (x < ((y >= 0) & (y < height)).select(width, 0))
        f.store(table + 8 * size * line, is_inside.select(addresses, k.pointer("padding").to(I64)))
    is_rounded = form.precision != "fp32"
    f.call((_into_domain, size, form.has_whole_channels), table, channels, floats if is_rounded else rows, float_row)
    if is_rounded:
        round_rows(k.flag, form.precision, floats, float_row, size * size, channels, rows, row)


def _into_domain(f: Function, size: int, is_whole: bool) -> None:
    table, channels, rows, stride = f.parameters(PTR, I64, PTR, I64)
    kind = F32.by(f.target.lanes)
    for channel, mask in f.vectors(0, channels, kind.lanes, is_whole):
        pixels = [f.load(f.load(table + 8 * at, PTR) + channel * 4, kind, mask) for at in range(size * size)]
        address = rows + channel * 4
        for value in _both_ways(_forward, [pixels[at : at + size] for at in range(0, size * size, size)]):
            f.store(address, value)
            address += stride


def _from_domain(f: Function, side: int, precision: str, width: int) -> None:
    """A value that is not finite has spread over its whole patch, so it hands the call on."""
    flag, sums, stride, rows, row, factors, results = f.parameters(PTR, PTR, I64, PTR, I64, PTR, PTR)
    size, lanes = side + 2, f.target.lanes
    with f.loop(0, 4 * width, 4 * lanes) as column:
        values, address, header = [], sums + column, rows
        for at in range(size * size):
            scaling = Scaling.at(factors + (column + at * 12 * width), lanes, width)
            values.append(scaling.restored(f.load(address, I32.by(lanes)), precision, header))
            address, header = address + stride, header + row
        pixels = _both_ways(_backward, [values[at : at + size] for at in range(0, size * size, size)])
        for at, pixel in enumerate(pixels):
            f.store(results + (column + at * 4 * width), pixel)
        total = functools.reduce(Value.__add__, pixels)
        hand_on_if(flag, (total - total).differs(0))


def _finish(k: Kernel, form: Form, epilogue: Epilogue, place: Place, results: Value, first: Value) -> None:
    f, (_, top, left) = k.f, place
    lines, length, columns = k.integers("lines", "length", "columns")
    down, across = (lines - top).at_most(form.side), (length - left).at_most(form.side)
    corners = [
        (row_address(k, view, place), k.integer(f"stride{view}.1"), row_stride(k, view)) for view in epilogue.views
    ]
    for at, lanes in pieces(form.panel):
        finish = epilogue.at(
            k, first + at, lanes, None if form.is_whole else f.first_lanes(columns - first - at, lanes)
        )
        with f.loop(0, down) as y, f.loop(0, across) as x:
            value = f.load(results + ((y * form.side + x) * form.panel + at) * 4, F32.by(lanes))
            finish(value, [corner + (y * line + x * pixel) for corner, line, pixel in corners])

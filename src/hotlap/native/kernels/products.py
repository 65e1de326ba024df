"""Rows times a matrix of weights, with the elementwise steps that follow applied to each tile as it is finished.

The work is a grid of blocks of rows by panels of columns. With many rows, each thread keeps to its own rows, which it
also has in its cache from the launch before. With few, threads share the rows and split the weights.

A convolution is a sum of such products, one for each tap of its window, over rows that lie at a fixed offset.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from hotlap.native.codegen.builder import F32, I32, I64, PTR, Value
from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.expressions import Expression
from hotlap.native.kernels.groups import GROUP, GROUP_STEPS, STREAMS, Grouping, expand, grouped_tile
from hotlap.native.kernels.launch import Kernel, Launch, Operation, parts_for
from hotlap.native.kernels.rounding import HEADER, Scaling
from hotlap.native.kernels.rows import Epilogue, overwritable, pieces, row_address, row_arguments, row_stride, runs
from hotlap.native.kernels.tiles import Stretch, Taps, multiply_up_to, steps_for
from hotlap.native.views import View
from hotlap.native.weights import Matrix

_MOST_ROWS = 192
"""Of a block. Their sums and addresses are in a thread's scratch memory."""
_LEAST_OWN_ROWS = 48
"""With fewer to each thread, fetching all the weights costs more than fetching the others' rows."""
_PANEL_BYTES = 96 << 10
"""Of a panel's weights, the most that a block's rows are taken through at a time."""
_MOST_UNEXPANDED = 6
"""With more rows, weights in groups are expanded once for all of them."""
_EXPANDED = 128 << 10
"""Where they then lie in scratch memory, after the sums and addresses."""
_LISTED = 8
"""The addresses that are written at once."""


class Form(NamedTuple):
    precision: str
    panel: int
    is_whole: bool
    """The columns fill their last panel."""
    is_tall: bool
    """There may be more than one row."""
    taps: Taps
    grouping: Grouping | None
    expands: bool


@dataclass(eq=False)
class Product(Operation):
    """Every view is [groups, lines, rows, columns]. The first holds the rows, as floats or as `RoundRows` left them.

    The expression's input 0 is the product, and its others are the other inputs.
    """

    matrix: Matrix
    expression: Expression
    offsets: View | None = None
    """int64: how many bytes each tap lies after a row's start. The first view's columns reach to the last one's end."""

    def launches(self, target: InstructionSet) -> list[Launch]:
        matrix, (*outer, columns) = self.matrix, self.result.shape
        steps = steps_for(matrix.width, matrix.precision)
        units, unit_steps = (matrix.taps, steps) if self.offsets else (steps, 1)
        if matrix.grouping:
            units, unit_steps = -(-matrix.width // GROUP), GROUP_STEPS
        stretches = -(-units * unit_steps * 4 * matrix.panel // _PANEL_BYTES)
        arguments = row_arguments([*self.inputs, self.result])
        arguments |= {"columns": columns, "units": units, "unit_steps": unit_steps, "stretch": -(-units // stretches)}
        arguments |= {"panels": matrix.panels, "factors": matrix.factors}
        arguments |= {"offsets": self.offsets} if self.offsets else {}
        arguments |= {"tokens": self.tokens.rows} if self.tokens else {}
        rows = self.tokens.batch * self.tokens.longest if self.tokens else math.prod(outer)
        taps: Taps = "none" if not self.offsets else "steps" if (steps, matrix.precision) == (1, "fp32") else "rows"
        expands = bool(matrix.grouping) and rows > _MOST_UNEXPANDED
        form = Form(
            matrix.precision, matrix.panel, columns % matrix.panel == 0, rows > 1, taps, matrix.grouping, expands
        )
        kernel = (product_kernel, form, Epilogue.of(self.expression, self.inputs[1:], self.result))
        work, panels = rows * matrix.taps * matrix.width * columns, -(-columns // matrix.panel)
        cycles = max(rows, 2) * (units * unit_steps + 4) * panels * matrix.panel / target.lanes / 2
        parts = parts_for(cycles, panels * -(-rows // target.tile_rows(matrix.precision, matrix.panel)))
        precision = f"{matrix.grouping.bits}-bit" if matrix.grouping else matrix.precision
        label = f"{precision} {'convolution' if self.offsets else 'product'}"
        return [Launch(label, kernel, arguments, parts, multiply_adds=work, overwrites=overwritable(self))]


def product_kernel(k: Kernel, form: Form, epilogue: Epilogue) -> None:
    f, (precision, width, _, tall, taps, grouping, expands) = k.f, form
    tile_rows = k.target.tile_rows(precision, width) if tall else 1
    columns, units, unit_steps, stretch = k.integers("columns", "units", "unit_steps", "stretch")
    count, panels = k.rows()[0], columns.in_parts_of(width)
    tiles = count.in_parts_of(tile_rows)
    blocks = tiles.in_parts_of(_MOST_ROWS // tile_rows)
    by_rows = (count >= k.threads * _LEAST_OWN_ROWS) | (panels < k.threads * 2)
    blocks = by_rows.select((blocks.in_parts_of(k.threads) * k.threads).at_most(tiles), blocks)
    sums, listed = k.scratch, f.variable(-1)
    tables = {at: sums + (_MOST_ROWS * 4 * width + (_MOST_ROWS + 2 * _LISTED) * 8 * at) for at in (0, *epilogue.views)}
    with f.loop(*k.share(blocks * panels)) as unit:
        block, panel = unit // panels, unit % panels
        first = count * block // blocks
        rows = count * (block + 1) // blocks - first
        with f.when(listed.value.differs(block)):
            listed.value = block
            _list_rows(k, tables, first, rows)
        factors = k.pointer("factors") + panel * (4 * width) * (3 if taps == "none" else units + 2)
        with f.loop(0, units, stretch) as done:
            taken = (units - done).at_most(stretch)
            weights = k.pointer("panels") + (panel * units + done) * unit_steps * (4 * width)
            following, apart, shares = (
                weights + taken * unit_steps * (4 * width),
                taken * unit_steps * 64,
                max(width // 16, 1),
            )
            if grouping:
                apart, shares, weights = grouping.stream_bytes(panels * units), STREAMS, k.scratch + _EXPANDED
                groups = (k.pointer("panels"), apart, panel * units + done, taken)
                following = k.pointer("panels") + (panel * units + done + taken) // STREAMS * grouping.code_bytes
                if expands:
                    f.call((expand, grouping), *groups, weights)
            with f.loop(0, rows, tile_rows) as top:
                height, tile = (rows - top).at_most(tile_rows), sums + (stretch < units).select(top * (4 * width), 0)
                # The first few tiles each fetch a part of the weights that come next.
                ahead = ((share := top // tile_rows) < shares).select(following + share * apart, weights)
                is_last = (done + taken).equals(units)
                if epilogue.prefetches:
                    with f.when(is_last), f.loop(top, top + height) as row:
                        epilogue.prefetch(
                            [f.load(tables[at] + row * 8, PTR) for at in epilogue.views], panel * width, width
                        )
                start = HEADER * (precision != "fp32")
                part = Stretch(tables[0] + top * 8, done * 4 + start, weights, taken, tile, (done > 0).to(I64))
                if taps != "none":
                    part = part._replace(offset=start, steps=unit_steps, taps=taken)
                    part = part._replace(
                        offsets=k.pointer("offsets") + done * 8, totals=factors + (done + 2) * 4 * width
                    )
                elif grouping:
                    part = part._replace(offset=done * (2 * GROUP) + start, steps=taken * GROUP_STEPS)
                if grouping and not expands:
                    for exactly in range(1, tile_rows + 1):
                        with f.when(height.equals(exactly)):
                            f.call(
                                (grouped_tile, grouping, exactly), *groups, part.starts, part.offset, tile, part.resumes
                            )
                else:
                    part = part._replace(ahead=ahead if tall else None)
                    multiply_up_to(f, precision, tile_rows, height, width, part, taps)
                with f.when(is_last):
                    _finish(
                        k, form, epilogue, [table + top * 8 for table in tables.values()], height, tile, factors, panel
                    )


def _finish(
    k: Kernel,
    form: Form,
    epilogue: Epilogue,
    tables: list[Value],
    rows: Value,
    sums: Value,
    factors: Value,
    panel: Value,
) -> None:
    f, width = k.f, form.panel
    for at, lanes in pieces(width):
        column = panel * width + at
        mask = None if form.is_whole else f.first_lanes(k.integer("columns") - column, lanes)
        finish, scaling = epilogue.at(k, column, lanes, mask), Scaling.at(factors + 4 * at, lanes, width)
        with f.loop(0, rows) as row:
            source, *addresses = (f.load(table + row * 8, PTR) for table in tables)
            product = f.load(sums + (row * (4 * width) + 4 * at), I32.by(lanes))
            if form.taps == "none" or form.precision == "fp32":
                finish(scaling.restored(product, form.precision, source), addresses)
            else:
                finish(product.bits_as(F32).multiply_add(scaling.scales, scaling.offsets), addresses)


def _list_rows(k: Kernel, tables: dict[int, Value], first: Value, rows: Value) -> None:
    f = k.f
    with runs(k, first, first + rows) as (at, count, place):
        for view, table in tables.items():
            start, stride = row_address(k, view, place).to(I64), row_stride(k, view)
            with f.loop(0, count, _LISTED) as row:
                f.store(table + (at - first + row) * 8, (f.counting(I64.by(_LISTED)) + row) * stride + start)
    # A short tile may be run as a taller one.
    f.store(tables[0] + rows * 8, f.value(f.load(tables[0], I64), I64.by(_LISTED)))

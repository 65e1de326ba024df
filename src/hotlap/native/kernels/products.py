"""Rows times a matrix of weights, with the elementwise steps that follow applied to each tile as it is finished.

The work is a grid of blocks of rows by panels of columns. With many rows, each thread keeps to its own rows, which it
also has in its cache from the launch before. With few, threads share the rows and split the weights.
"""

from dataclasses import dataclass
from typing import NamedTuple

from hotlap.native.codegen.builder import I32, I64, PTR, Value
from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.expressions import Expression
from hotlap.native.kernels.elementwise import Evaluation, Walk, read, walk_of, write
from hotlap.native.kernels.launch import Kernel, Launch, Operation, parts_for
from hotlap.native.kernels.rounding import HEADER, restored, row_address, row_strides
from hotlap.native.kernels.tiles import multiply, steps_for
from hotlap.native.views import ITEM_SIZES
from hotlap.native.weights import Matrix

MOST_OPERANDS = 16
_MOST_ROWS = 192
"""Of a block. Their sums and addresses fill a thread's scratch memory."""
_LEAST_OWN_ROWS = 48
"""With fewer to each thread, fetching all the weights costs more than fetching the others' rows."""
_PANEL_BYTES = 96 << 10
"""Of a panel's weights, the most that a block's rows are taken through at a time."""


class Form(NamedTuple):
    precision: str
    panel: int
    is_whole: bool
    """The columns fill their last panel."""
    is_tall: bool
    """There may be more than one row."""


@dataclass(eq=False)
class Product(Operation):
    """Every view is [groups, rows, columns]. The first input holds the rows, as floats or as `RoundRows` left them.

    The expression's input 0 is the product, and its others are the other inputs.
    """

    matrix: Matrix
    expression: Expression

    def launches(self, target: InstructionSet) -> list[Launch]:
        matrix, (groups, length, columns) = self.matrix, self.result.shape
        steps = steps_for(matrix.width, matrix.precision)
        stretches = -(-steps * 4 * matrix.panel // _PANEL_BYTES)
        arguments = {"rows": groups * length, "length": length, "columns": columns, "steps": steps}
        arguments |= {"stretch": -(-steps // stretches), "panels": matrix.panels, "factors": matrix.factors}  # type: ignore[dict-item]
        for at, view in enumerate([*self.inputs, self.result]):
            arguments |= row_strides(f"view{at}", view)  # type: ignore[arg-type]
        if self.tokens:
            arguments["tokens"] = self.tokens.rows  # type: ignore[assignment]
        operands = tuple([(view.dtype, walk_of(view.strides[-1], view.dtype)) for view in self.inputs[1:]])
        rows = self.tokens.batch * self.tokens.longest if self.tokens else groups * length
        form = Form(matrix.precision, matrix.panel, columns % matrix.panel == 0, rows > 1)
        kernel = (product_kernel, form, self.expression, operands)
        work, panels = rows * matrix.width * columns, -(-columns // matrix.panel)
        cycles = max(rows, 2) * steps * panels * matrix.panel / target.lanes / 2
        parts = parts_for(cycles, panels * -(-rows // target.tile_rows(matrix.precision)))
        return [Launch(f"{matrix.precision} product", kernel, dict(arguments), parts, multiply_adds=work)]


def product_kernel(k: Kernel, form: Form, expression: Expression, operands: tuple[tuple[str, Walk], ...]) -> None:
    f, (precision, width, whole, tall) = k.f, form
    tile_rows = k.target.tile_rows(precision) if tall else 1
    length, columns, steps, stretch = k.integers("length", "columns", "steps", "stretch")
    count, row_at = k.rows()
    panels = columns.in_parts_of(width)
    blocks = count.in_parts_of(_MOST_ROWS)
    by_rows = (count >= k.threads * _LEAST_OWN_ROWS) | (panels < k.threads * 2)
    rounded_up = blocks.in_parts_of(k.threads) * k.threads
    blocks = by_rows.select(rounded_up.at_most(count.in_parts_of(tile_rows)), blocks)
    sums = k.scratch
    tables = [sums + _MOST_ROWS * (4 * width + 8 * at) for at in range(len(operands) + 2)]
    listed, first_offset = f.variable(-1), 0 if precision == "fp32" else HEADER
    with f.loop(*k.share(blocks * panels)) as unit:
        block, panel = unit // panels, unit % panels
        first = count * block // blocks
        rows = count * (block + 1) // blocks - first
        with f.when(listed.value.differs(block)), f.loop(0, rows) as at:
            listed.value, row = block, row_at(first + at)
            group, row = row // length, row % length
            for view, table in enumerate(tables):
                f.store(table + at * 8, row_address(k, f"view{view}", group, row))
        factors = k.pointer("factors") + panel * (12 * width)
        mask = None if whole else f.first_lanes(columns - panel * width, width)
        with f.loop(0, steps, stretch) as step:
            weights, taken = k.pointer("panels") + (panel * steps + step) * (4 * width), (steps - step).at_most(stretch)
            with f.loop(0, rows, tile_rows) as top:
                height, tile = (rows - top).at_most(tile_rows), sums + top * (4 * width)
                # The first few tiles each fetch a part of the weights that come next.
                share = top // tile_rows
                ahead = (share < max(width // 16, 1)).select(weights + taken * (4 * width + share * 64), weights)
                stretch_of = (tables[0] + top * 8, step * 4 + first_offset, weights, taken, tile, (step > 0).to(I64))
                for each in range(1, tile_rows + 1):
                    with f.when(height.equals(each)):
                        multiply(f, precision, each, width // k.target.lanes, *stretch_of, ahead if tall else None)
                with f.when((step + taken).equals(steps)), f.loop(top, top + height) as at:
                    source, *others, result = (f.load(table + at * 8, PTR) for table in tables)
                    product = restored(f.load(sums + at * (4 * width), I32.by(width)), precision, source, factors)
                    _finish(k, expression, operands, product, others, result, panel * width, mask)


def _finish(
    k: Kernel,
    expression: Expression,
    operands: tuple[tuple[str, Walk], ...],
    product: Value,
    rows: list[Value],
    result: Value,
    column: Value,
    mask: Value | None,
) -> None:
    lanes = product.type.lanes

    def operand(number: int) -> Value:
        if not number:
            return product
        dtype, walk = operands[number - 1]
        return read(rows[number - 1] + column * (ITEM_SIZES[dtype] * (walk == "dense")), dtype, lanes, walk, mask)

    value = Evaluation(expression, lanes, k.flag, operand, mask).result()
    write(result + column * ITEM_SIZES[expression[-1].dtype], value, mask)

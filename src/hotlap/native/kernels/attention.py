"""softmax(scores(Q Kᵀ)) V, a block of keys at a time, without ever writing the scores (Dao et al., 2022).

Queries lie along the lanes. So softmax needs no sums across a vector, and keys and values are the rows of both
products, of any number and width. A first launch gathers each head's keys, and its values transposed, in blocks.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from hotlap.native.codegen.builder import F32, I32, I64, Operand, Value
from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.expressions import Expression
from hotlap.native.kernels.elementwise import LOWEST, ROUNDER, Evaluation, Walk, read, softmax_weight, walk_of
from hotlap.native.kernels.launch import Kernel, Launch, Operation, hand_on_if, parts_for
from hotlap.native.kernels.rounding import HEADER, LONGEST_LENGTH, round_row, row_bytes
from hotlap.native.kernels.tiles import steps_for, tile
from hotlap.native.kernels.transposing import transpose
from hotlap.native.views import Buffer, View

WIDEST_HEAD = 256
_KEYS = 128
_LARGEST_FACTOR = 1e17
"""Of a query or key. The source may scale them first, where a larger one's product would overflow here."""
_LARGEST_WEIGHT = 4095  # a block's weights are then as short as a row of int16
_VECTORS, _MOST_ROWS = 2, 8  # of a tile
_LEAST_KEYS_FOR_INT16 = 96
"""With fewer, rounding the rows takes longer than it saves."""


class Heads(NamedTuple):
    precision: str
    key_width: int
    value_width: int

    @property
    def key_row(self) -> int:
        return row_bytes(self.key_width, self.precision)

    @property
    def value_row(self) -> int:
        return row_bytes(_KEYS, self.precision)

    @property
    def block_bytes(self) -> int:
        """Keys, and then transposed values."""
        return _KEYS * self.key_row + (self.value_width + -self.value_width % _MOST_ROWS) * self.value_row


@dataclass(eq=False)
class Attention(Operation):
    """Every view is [batch, heads, tokens, width]: queries, keys and values, and then the expression's other inputs,
    whose last axes are queries and keys. Its input 0 is the product of a query and a key.
    """

    expression: Expression
    precision: str
    zeroes_nan: bool
    """A query that can see no key gives zeros, and not NaN."""
    key_counts: View | None = None
    """float32, for each sequence: the keys after so many are hidden from all of its queries."""

    def launches(self, target: InstructionSet) -> list[Launch]:
        query, key, value, *others = self.inputs
        (batch, heads, queries, key_width), (_, _, keys, value_width) = query.shape, value.shape
        is_long = min(keys, queries) >= _LEAST_KEYS_FOR_INT16 and target.dot != "plain"
        form = Heads(self.precision if is_long else "fp32", key_width, value_width)
        blocks = batch * heads * -(-keys // _KEYS)
        shared: dict[str, int | View | Buffer] = {"batch": batch, "heads": heads, "keys": keys}
        shared |= {"blocks": Buffer(blocks * form.block_bytes)} | _counts("key_counts", self.key_counts)
        arguments = shared | _strides("query", query) | _strides("result", self.result) | {"queries": queries}
        arguments |= _counts("query_counts", self.tokens.lengths if self.tokens else None)
        for at, view in enumerate(others):
            arguments |= _strides(f"view{at}", view)
        operands = tuple([(view.dtype, walk_of(view.strides[2], view.dtype)) for view in others])
        widths = batch * heads * keys * (key_width + value_width)
        units = batch * heads * -(-queries // (_VECTORS * target.lanes))
        gathering = shared | _strides("key", key) | _strides("value", value)
        kernel = (attention_kernel, form, self.expression, operands, self.zeroes_nan)
        work = widths * (self.tokens.longest if self.tokens else queries)
        parts = parts_for(work / target.lanes / 2, units)
        return [
            Launch("keys and values", (gathering_kernel, form), gathering, parts_for(widths / 4, blocks)),
            Launch(f"{form.precision} attention", kernel, arguments, parts, multiply_adds=work),
        ]


def _strides(name: str, view: View) -> dict[str, int | View | Buffer]:
    batch, head, row, column = view.strides
    return {name: view, f"{name}.batch": batch, f"{name}.head": head, f"{name}.row": row, f"{name}.column": column}


def _counts(name: str, counts: View | None) -> dict[str, int | View | Buffer]:
    return {name: counts, f"{name}.batch": counts.strides[0]} if counts else {}


def _row(k: Kernel, name: str, sequence: Value, head: Value, row: Value) -> Value:
    batch_stride, head_stride, row_stride = k.integers(f"{name}.batch", f"{name}.head", f"{name}.row")
    return k.pointer(name) + (sequence * batch_stride + head * head_stride + row * row_stride)


def _count(k: Kernel, name: str, sequence: Value, most: Value) -> Value:
    if not k.has(name):
        return most
    return k.f.load(k.pointer(name) + sequence * k.integer(f"{name}.batch"), F32).to(I64).at_most(most)


def gathering_kernel(k: Kernel, form: Heads) -> None:
    f, kind = k.f, F32.by(k.target.lanes)
    batch, heads, keys = k.integers("batch", "heads", "keys")
    blocks = keys.in_parts_of(_KEYS)
    with f.loop(*k.share(batch * heads * blocks)) as unit:
        sequence, head, first = unit // blocks // heads, unit // blocks % heads, unit % blocks * _KEYS
        count = (_count(k, "key_counts", sequence, keys) - first).at_most(_KEYS)
        with f.when(count > 0):
            block = k.pointer("blocks") + unit * form.block_bytes
            values = block + _KEYS * form.key_row
            peaks = f.variable(0, kind)
            with f.loop(0, count) as at:
                source, row = _row(k, "key", sequence, head, first + at), block + at * form.key_row
                if form.precision == "int16":
                    round_row(k.flag, "int16", source, form.key_width, row)
                    peaks.value = peaks.value.at_least(f.load(row, F32) * LONGEST_LENGTH)
                else:
                    for column, mask in f.vectors(0, f.value(form.key_width, I64), kind.lanes):
                        f.store(row + (column * 4 + HEADER), part := f.load(source + column * 4, kind, mask))
                        peaks.value = peaks.value.at_least(abs(part))
            hand_on_if(k.flag, peaks.value > _LARGEST_FACTOR)
            source, stride = _row(k, "value", sequence, head, first), k.integer("value.row")
            if form.precision == "int16":
                f.call((transpose,), source, stride, count, form.value_width, k.scratch, 4 * _KEYS)
                with f.loop(0, form.value_width) as at:
                    round_row(k.flag, "int16", k.scratch + at * (4 * _KEYS), count, values + at * form.value_row)
            else:
                f.call((transpose,), source, stride, count, form.value_width, values + HEADER, form.value_row)


def attention_kernel(
    k: Kernel, form: Heads, expression: Expression, operands: tuple[tuple[str, Walk], ...], zeroes_nan: bool
) -> None:
    batch, heads, queries = k.integers("batch", "heads", "queries")
    lanes = _VECTORS * k.target.lanes
    panels = queries.in_parts_of(lanes)
    with k.f.loop(*k.share(batch * heads * panels)) as unit:
        sequence, head, first = unit // panels // heads, unit // panels % heads, unit % panels * lanes
        count = (_count(k, "query_counts", sequence, queries) - first).at_most(lanes)
        with k.f.when(count > 0):
            _Queries(k, form, sequence, head, first, count).attend(expression, operands, zeroes_nan)


class _Queries:
    """One panel of a head's queries. Each of its arrays in scratch memory has a lane for each query."""

    def __init__(self, k: Kernel, form: Heads, sequence: Value, head: Value, first: Value, count: Value) -> None:
        self.k, self.f, self.form, self.count = k, k.f, form, count
        self.sequence, self.head, self.first = sequence, head, first
        self.kind = F32.by(_VECTORS * k.target.lanes)
        self.line = 4 * self.kind.lanes
        self.tile_rows = _MOST_ROWS if k.target.registers >= 32 else _MOST_ROWS // 2
        self.is_rounded = form.precision == "int16"
        lines = (WIDEST_HEAD, _KEYS, WIDEST_HEAD, 1)
        places = [k.scratch + self.line * sum(lines[:at]) for at in range(len(lines) + 1)]
        self.panel, self.scores, self.outputs, self.scales, self.rounded = places

    def attend(self, expression: Expression, operands: tuple[tuple[str, Walk], ...], zeroes_nan: bool) -> None:
        k, f, form, kind, line = self.k, self.f, self.form, self.kind, self.line
        self._read_queries()
        with f.loop(0, form.value_width) as at:
            f.store(self.outputs + at * line, f.value(0, kind))
        most_keys, heads = k.integers("keys", "heads")
        keys = _count(k, "key_counts", self.sequence, most_keys)
        blocks = (
            k.pointer("blocks") + (self.sequence * heads + self.head) * most_keys.in_parts_of(_KEYS) * form.block_bytes
        )
        highest, total = f.variable(LOWEST, kind), f.variable(0, kind)
        with f.loop(0, keys, _KEYS) as first:
            block, count = blocks + first // _KEYS * form.block_bytes, (keys - first).at_most(_KEYS)
            peak = self._score(block, first, count, expression, operands)
            # Each block is weighed against its own highest score, so that int16 loses nothing to another's.
            weight, new_highest = self._weigh(count, peak), highest.value.at_least(peak)
            old, new = (softmax_weight(each - new_highest, False) for each in (highest.value, peak))
            highest.value, total.value = new_highest, total.value.multiply_add(old, weight * new)
            self._add_values(block + _KEYS * form.key_row, count, old, new)
        self._write_outputs(total.value, zeroes_nan)

    def _read_queries(self) -> None:
        k, f, form = self.k, self.f, self.form
        source, stride = _row(k, "query", self.sequence, self.head, self.first), k.integer("query.row")
        steps = steps_for(form.key_width, form.precision)
        with f.when(self.count < self.kind.lanes), f.loop(0, steps) as at:
            f.store(self.panel + at * self.line, f.value(0, self.kind))
        if self.is_rounded:
            f.store(self.scales, f.value(0, self.kind))
            with f.loop(0, self.count) as at:
                row = self.rounded + at * form.key_row
                round_row(k.flag, "int16", source + at * stride, form.key_width, row)
                f.store(self.scales + at * 4, f.load(row, F32))
            source, stride = self.rounded + HEADER, f.value(form.key_row, I64)
        f.call((transpose,), source, stride, self.count, steps, self.panel, self.line)
        peaks = f.variable(f.load(self.scales, self.kind) * LONGEST_LENGTH if self.is_rounded else 0, self.kind)
        with f.loop(0, 0 if self.is_rounded else steps) as at:
            peaks.value = peaks.value.at_least(abs(f.load(self.panel + at * self.line, self.kind)))
        hand_on_if(k.flag, peaks.value > _LARGEST_FACTOR)

    def _tiles(
        self, rows: Value, stride: int, count: Operand, panel: Value, steps: Operand
    ) -> Iterator[tuple[Value, Value]]:
        """Each row's number and products. The last tile runs on into rows that hold anything."""
        with self.f.loop(0, count, self.tile_rows) as top:
            starts = [rows + top * stride + at * stride for at in range(self.tile_rows)]
            products = tile(self.form.precision, [start + HEADER for start in starts], _VECTORS, panel, steps)
            for at, (start, product) in enumerate(zip(starts, products, strict=True)):
                yield top + at, product.to(F32) * self.f.load(start, F32) if self.is_rounded else product

    def _score(
        self, block: Value, first: Value, count: Value, expression: Expression, operands: tuple[tuple[str, Walk], ...]
    ) -> Value:
        """Write a block's scores. Returns the highest."""
        k, f, form, kind = self.k, self.f, self.form, self.kind
        mask, peak, scales = f.first_lanes(self.count, kind.lanes), f.variable(LOWEST, kind), f.load(self.scales, kind)
        rows = [_row(k, f"view{at}", self.sequence, self.head, self.first) for at in range(len(operands))]
        strides = [k.integers(f"view{at}.row", f"view{at}.column") for at in range(len(operands))]

        def operand(key: Value, product: Value, number: int) -> Value:
            if not number:
                return product * scales if self.is_rounded else product
            (dtype, walk), (row_stride, key_stride) = operands[number - 1], strides[number - 1]
            return read(rows[number - 1] + (first + key) * key_stride, dtype, kind.lanes, walk, mask, row_stride)

        for key, product in self._tiles(
            block, form.key_row, count, self.panel, steps_for(form.key_width, form.precision)
        ):
            with f.when(key < count):
                score = Evaluation(expression, kind.lanes, k.flag, partial(operand, key, product), mask).result()
                f.store(self.scores + key * self.line, score)
                peak.value = peak.value.at_least(score)
        return peak.value

    def _weigh(self, count: Value, peak: Value) -> Value:
        """Turn the scores into the second product's panel. Returns the weights' sum."""
        f, kind, line, total = self.f, self.kind, self.line, self.f.variable(0, self.kind)
        if not self.is_rounded:
            with f.loop(0, count) as key:
                weight = softmax_weight(f.load(self.scores + key * line, kind) - peak, False)
                f.store(self.scores + key * line, weight)
                total.value += weight
            return total.value
        with f.when((count & 1).equals(1)):  # the partner of an odd last key
            f.store(self.scores + count * line, f.value(-math.inf, kind))
        with f.loop(0, count.in_parts_of(2)) as pair:
            scores = [f.load(self.scores + (pair * 2 + at) * line, kind) for at in range(2)]
            one, other = (softmax_weight(x - peak, True).multiply_add(_LARGEST_WEIGHT, ROUNDER) for x in scores)
            f.store(self.scores + pair * line, one.bits_as(I32) & 0xFFFF | other.bits_as(I32) << 16)
            total.value += (one - 2 * ROUNDER) + other
        return total.value

    def _add_values(self, values: Value, count: Value, old: Value, new: Value) -> None:
        f, form, steps = self.f, self.form, count.in_parts_of(2) if self.is_rounded else count
        for at, part in self._tiles(values, form.value_row, form.value_width, self.scores, steps):
            output = self.outputs + at * self.line
            f.store(output, f.load(output, self.kind).multiply_add(old, part * new))

    def _write_outputs(self, total: Value, zeroes_nan: bool) -> None:
        k, f, kind = self.k, self.f, self.kind
        is_real, factor = f.first_lanes(self.count, kind.lanes), 1 / total
        factor = total.equals(0).select(0, factor) if zeroes_nan else factor
        strays = f.variable(total * 0, kind)
        with f.loop(0, self.form.value_width) as at:
            output = f.load(self.outputs + at * self.line, kind)
            strays.value = output.multiply_add(0, strays.value)
            f.store(self.outputs + at * self.line, output * factor)
        # Which outputs a NaN or an infinity reaches depends on the order of the sums.
        hand_on_if(k.flag, strays.value.differs(0) & is_real)
        result = _row(k, "result", self.sequence, self.head, self.first)
        f.call(
            (transpose,), self.outputs, self.line, self.form.value_width, self.count, result, k.integer("result.row")
        )

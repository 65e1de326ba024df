"""Tree ensembles, without a branch that depends on a row.

A walk takes thousands of rows and trees one level down at a time, so their loads overlap. A scan turns features into
bytes, and makes every comparison of a small tree for hundreds of rows at once. A sweep makes them for one row, in 32
trees at once. All add each target's trees in their order, so a row's result does not depend on its batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hotlap.native.codegen.builder import F32, F64, I8, I16, I32, I64, Type, Value, joined
from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.forest import LEAF_ORIGIN, SWEPT, Columns, Layout, Scan, Sweep, Walk
from hotlap.native.kernels.launch import Kernel, Launch, Operation, parts_for

Method = Walk | Scan | Sweep

AGGREGATES: dict[str, tuple[float, Callable[[Value, Value], Value]]] = {
    "SUM": (0, Value.__add__), "AVERAGE": (0, Value.__add__),
    "MIN": (math.inf, Value.at_most), "MAX": (-math.inf, Value.at_least),
}  # fmt: skip
_FLOATS, _KEYS = {"float32": F32, "float64": F64}, {"float32": I32, "float64": I64}
_INFINITY = {I32: 0x7F8 << 20, I64: 0x7FF << 52}
_WALKERS, _MOST_WALKED_ROWS = 2048, 512
_LIST_BYTES = 4 * _WALKERS + 320  # room for a vector more, and no two lists in step in the cache
_SCANNED_TREES, _SIDE_BY_SIDE = 32, 8


def method_for(layout: Layout, rows: int, target: InstructionSet) -> tuple[Method, int]:
    """With how many rows go together: a power of two."""
    walked = 1 if rows < 64 else min(max(16, 1 << rows.bit_length() - 5), _MOST_WALKED_ROWS)
    scanned = 4 * target.lanes * (8 if target.lanes == 16 and rows >= 4096 else 4)
    # A scan computes whole blocks, and one block keeps one thread busy.
    ways = [(layout.walk, walked, rows), (layout.sweep, 1, rows)]
    costs = [
        (count * _cycles(layout, method, target), method, block)
        for method, block, count in [*ways, (layout.scan, scanned, max(rows + -rows % scanned, 2 * scanned))]
        if method
    ]
    return min(costs, key=lambda cost: cost[0])[1:]


def _cycles(layout: Layout, method: Method, target: InstructionSet) -> float:
    """For one row."""
    adding = layout.runs.shape[0] * layout.width / layout.span
    if isinstance(method, Scan):
        return (method.moves.shape[0] * 0.3 + method.columns.cuts.size / 2) / target.lanes + adding / 2
    if isinstance(method, Sweep):
        return method.moves.shape[0] * (5 + method.columns.table.shape[0] / 16) + 2 * adding
    return 5 * method.steps + 2 * adding


@dataclass(eq=False)
class Encode(Operation):
    """From [rows, features], [blocks, columns, rows of a block] as keys or as bytes. Any of them is safe to use."""

    columns: Columns

    def launches(self, target: InstructionSet) -> list[Launch]:
        (x,), (blocks, columns, block), is_coded = self.inputs, self.result.shape, self.result.dtype == "uint8"
        numbers = {"rows": x.shape[0], "row": x.strides[0], "feature": x.strides[1], "blocks": blocks, "block": block}
        arguments: dict[str, Any] = {"x": x, "result": self.result, "columns": columns, **numbers}
        cycles = 2 * self.result.size + is_coded * blocks * block * self.columns.cuts.size / 2 / target.lanes
        kernel = (code_kernel if is_coded else key_kernel, x.dtype)
        return [Launch("tree features", kernel, arguments | self.columns._asdict(), parts_for(cycles, blocks))]


def _key(bits: Value, of_nan: Value) -> Value:
    magnitude = bits & (1 << 8 * bits.type.size - 1) - 1
    return (magnitude > _INFINITY[bits.type.by(0)]).select(of_nan, (bits < 0).select(0 - magnitude, magnitude))


def _column(k: Kernel, column: Value, kind: Type) -> tuple[Value, Value, Value, Value]:
    """Its feature in the first row, its key for NaN, and the range of its cuts."""
    which, of_nan, start, end = (k.f.load(k.pointer("table") + (column * 32 + 8 * at), I64) for at in range(4))
    return k.pointer("x") + which * k.integer("feature"), of_nan.to(kind), start, end


def key_kernel(k: Kernel, dtype: str) -> None:
    f, kind, cuts, result = k.f, _KEYS[dtype], k.pointer("cuts"), k.pointer("result")
    rows, row, blocks, block, columns = k.integers("rows", "row", "blocks", "block", "columns")
    with f.loop(*k.share(blocks)) as number, f.loop(0, columns) as column:
        source, of_nan, start, end = _column(k, column, kind)
        with f.loop(0, block) as at:
            key = f.variable(_key(f.load(source + (number * block + at).at_most(rows - 1) * row, kind), of_nan), kind)
            with f.when(start < end):
                low, left = f.variable(start), f.variable(end - start)
                with f.forever() as leave_if:
                    half = left.value >> 1
                    is_over = key.value > f.load(cuts + (low.value + half) * kind.size, kind)
                    low.value += (left.value - half) & (0 - is_over.to(I64))
                    left.value = half
                    leave_if(half.equals(0))
                key.value = (low.value - start).to(kind)
            f.store(result + ((number * columns + column) * block + at) * kind.size, key.value)


def code_kernel(k: Kernel, dtype: str) -> None:
    """A few rows at a time, which stay in the cache. Each column is read while the one before it is counted."""
    f, kind, cuts, result = k.f, _KEYS[dtype], k.pointer("cuts"), k.pointer("result")
    rows, row, blocks, block, columns = k.integers("rows", "row", "blocks", "block", "columns")
    lanes = 4 * k.target.lanes

    def copy_of(column: Value) -> Value:
        return k.scratch + (column & 1) * lanes * kind.size

    with f.loop(*k.share(blocks)) as number, f.loop(0, block, lanes) as offset:
        first = number * block + offset
        count = (rows - first).at_most(lanes)
        with f.loop(-1, columns) as column:
            with f.when(column + 1 < columns):
                source, copy = _column(k, column + 1, kind)[0] + first * row, copy_of(column + 1)
                with f.loop(0, whole := count & -8, 8) as at:
                    for each in range(8):
                        f.store(copy + (at + each) * kind.size, f.load(source + at * row + each * row, kind))
                with f.loop(whole.at_least(0), count) as at:
                    f.store(copy + at * kind.size, f.load(source + at * row, kind))
            with f.when(column >= 0):
                _, of_nan, start, end = _column(k, column, kind)
                keys, codes = _key(f.load(copy_of(column), kind.by(lanes)), of_nan), f.variable(-128, kind.by(lanes))
                with f.loop(start, end) as cut:
                    codes.value = (keys > f.load(cuts + cut * kind.size, kind)).select(codes.value + 1, codes.value)
                f.store(result + ((number * columns + column) * block + offset), codes.value.to(I8))


@dataclass(eq=False)
class Totals(Operation):
    """From the encoded rows, [blocks, targets that have their own trees, rows of a block, weights of a leaf]."""

    layout: Layout
    method: Method
    aggregate: str

    def launches(self, target: InstructionSet) -> list[Launch]:
        (encoded,), layout, (blocks, targets, block, width) = self.inputs, self.layout, self.result.shape
        arguments: dict[str, Any] = {"encoded": encoded, "columns": encoded.shape[1], "totals": self.result}
        arguments |= {"values": layout.values, "runs": layout.runs, "trees": layout.runs.shape[0]}
        arguments |= {"blocks": blocks, "block": block, "targets": targets, "width": width}
        if isinstance(method := self.method, Scan):
            label, kernel = "scanned", tuple[Any, ...]((scan_kernel, block))
            arguments |= {"moves": method.moves, "starts": method.starts}
        elif isinstance(method, Sweep):
            label, kernel = "swept", (sweep_kernel, -(-encoded.shape[1] // 32))
            arguments |= {"moves": method.moves, "starts": method.starts, "leaves": method.leaves}
        else:
            label, kernel = "walked", (walk_kernel, block == 1)
            arguments |= {"nodes": method.nodes, "roots": method.roots, "shift": block.bit_length() - 1}
            arguments |= {"bits": method.bits, "first_set": method.first_set} if method.bits else {}
        # Threads are woken for many parts, and so for a few blocks that are long.
        parts = parts_for(blocks * block * _cycles(layout, method, target), 1 if blocks == 1 else max(blocks, 32))
        return [Launch(f"trees, {label}", (*kernel, self.result.dtype, layout.span, self.aggregate), arguments, parts)]


class _Adder:
    def __init__(self, k: Kernel, dtype: str, span: int, aggregate: str) -> None:
        self.k, self.kind, self.span = k, _FLOATS[dtype].by(span if span > 1 else 0), span
        self.neutral, self.combine = AGGREGATES[aggregate]
        self.block, self.values, self.runs = k.integer("block"), k.pointer("values"), k.pointer("runs")
        self.row_bytes = k.integer("width") * self.kind.size if span > 1 else k.f.value(self.kind.size, I64)
        self.size = k.integer("targets") * self.block * self.row_bytes

    def cleared(self, number: Value) -> Value:
        """A block's totals."""
        f, totals = self.k.f, self.k.pointer("totals") + number * self.size
        with f.loop(0, self.size, self.span * self.kind.size) as at:
            f.store(totals + at, f.value(self.neutral, self.kind))
        return totals

    def of_tree(self, totals: Value, tree: Value) -> Value:
        return totals + self.k.f.load(self.runs + tree * 8, I32).to(I64) * self.block * self.row_bytes

    def add(self, totals: Value, first: Value, end: Value, rows: int, leaves: Callable[..., list[Value]]) -> None:
        """`leaves` gives, for a tree and a row, the offsets of so many `rows`' weights."""
        f, start = self.k.f, self.k.f.variable(first)
        with f.forever() as leave_if:
            own, stop = self.of_tree(totals, start.value), f.load(self.runs + (start.value * 8 + 4), I32).to(I64)
            with f.loop(0, self.block, rows) as row, f.loop(0, self.row_bytes, self.span * self.kind.size) as part:
                places = [own + ((row + at) * self.row_bytes + part) for at in range(rows)]
                sums = [f.variable(f.load(place, self.kind), self.kind) for place in places]
                with f.loop(start.value, stop.at_most(end)) as tree:
                    for total, address in zip(sums, leaves(self.values + part, tree, row), strict=True):
                        total.value = self.combine(total.value, f.load(address, self.kind))
                for place, total in zip(places, sums, strict=True):
                    f.store(place, total.value)
            start.value = stop
            leave_if(stop >= end)


def walk_kernel(k: Kernel, is_alone: bool, dtype: str, span: int, aggregate: str) -> None:
    """A walker is a row in a tree. Each pass moves those that are listed, and then drops those that are at a leaf."""
    f, kind, adder, lanes = k.f, _KEYS[dtype], _Adder(k, dtype, span, aggregate), k.target.lanes
    nodes, roots, (block, trees) = k.pointer("nodes"), k.pointer("roots"), k.integers("block", "trees")
    shift, last_row = (f.value(0, I64), f.value(0, I64)) if is_alone else (k.integer("shift"), block - 1)
    listed, places, found = (k.scratch + at * _LIST_BYTES for at in range(3))
    bits, first_set = (k.pointer("bits"), k.integer("first_set")) if k.has("bits") else (None, 0)
    with f.loop(*k.share(k.integer("blocks"))) as number:
        totals, keys = adder.cleared(number), k.pointer("encoded") + number * k.integer("columns") * block * kind.size
        with f.loop(0, trees, together := f.value(_WALKERS, I64) >> shift) as first:
            end = (first + together).at_most(trees)
            count = f.variable(end - first << shift)
            with f.loop(0, count.value, lanes) as at:
                root = f.load(roots + (first + (at >> shift)) * 4, I32.by(lanes * is_alone))
                for each in (places, found):
                    f.store(each + at * 4, f.value(root, I32.by(lanes)))
                f.store(listed + at * 4, f.counting(I32.by(lanes)) + at.to(I32))
            with f.forever() as leave_if:
                count.value = _drop_finished(listed, places, count.value)
                leave_if(count.value.equals(0))
                with f.loop(0, count.value * 4, 4) as at:
                    walker, node = f.load(listed + at, I32).to(I64), nodes + f.load(places + at, I32).to(I64)
                    cut, column = f.load(node, kind), f.load(node + kind.size, I32).to(I64)
                    key = f.load(keys + ((column << shift) + (walker & last_row)) * kind.size, kind)
                    side = (key > cut).to(I64)
                    if bits is not None:  # by masks, since LLVM may make a branch of a selection
                        bit = side ^ ((side ^ (cut + key).to(I64)) & (first_set - 1 - column >> 63))
                        side = f.load(bits + (bit >> 3), I8).to(I64) >> (bit & 7) & 1
                    f.store(places + at, child := f.load(node + (kind.size + 4) + side * 4, I32))
                    f.store(found + walker * 4, child)
                    f.prefetch(nodes + (child & LEAF_ORIGIN - 1).to(I64))
            rows = 1 if is_alone else _SIDE_BY_SIDE

            def leaves(values: Value, tree: Value, row: Value) -> list[Value]:
                own, origin = found + ((tree - first << shift) + row) * 4, values + LEAF_ORIGIN
                return [origin + f.load(own + 4 * at, I32).to(I64) for at in range(rows)]

            adder.add(totals, first, end, rows, leaves)


def _drop_finished(listed: Value, places: Value, count: Value) -> Value:
    """Returns how many are left."""
    f, kept = count.f, count.f.variable(0)
    kind = I32.by(16) if f.target.lanes == 16 else I32
    with f.loop(0, count, kind.lanes or 1) as at:
        walkers, nodes = f.load(listed + at * 4, kind), f.load(places + at * 4, kind)
        going = nodes >= 0
        if kind.lanes:
            going, name = going & f.first_lanes(count - at, 16), "llvm.x86.avx512.mask.compress.v16i32"
            walkers, nodes = (f.intrinsic(name, kind, each, each, going) for each in (walkers, nodes))
            going = f.emit(I16, f"bitcast {going} to i16").unary("ctpop")
        f.store(listed + kept.value * 4, walkers)
        f.store(places + kept.value * 4, nodes)
        kept.value += going.to(I64)
    return kept.value


def scan_kernel(k: Kernel, block: int, dtype: str, span: int, aggregate: str) -> None:
    f, lanes, adder = k.f, k.target.lanes, _Adder(k, dtype, span, aggregate)
    moves, starts, trees = k.pointer("moves"), k.pointer("starts"), k.integer("trees")
    permutes = lanes == 16 and adder.kind == F32
    vectors = range(0, block, 4 * lanes)

    def start(tree: Value, field: int) -> Value:
        return f.load(starts + (tree * 8 + field * 4), I32).to(I64)

    with f.loop(*k.share(k.integer("blocks"))) as number:
        totals, codes = adder.cleared(number), k.pointer("encoded") + number * k.integer("columns") * block
        with f.loop(0, trees, _SCANNED_TREES) as first:
            with f.loop(first, end := (first + _SCANNED_TREES).at_most(trees)) as tree:
                reached = [f.variable(0, I8.by(4 * lanes)) for _ in vectors]
                with f.loop(start(tree, 0) * 16, start(tree + 1, 0) * 16, 16) as move:
                    column = codes + f.load(moves + move, I32).to(I64) * block
                    limit, old, new = (
                        f.value(f.load(moves + (move + at), I32), I32.by(lanes)).bits_as(I8) for at in (4, 8, 12)
                    )
                    for at, leaf in zip(vectors, reached, strict=True):
                        moving = (f.load(column + at, limit.type) > limit) & leaf.value.equals(old)
                        leaf.value = moving.select(new, leaf.value)
                found = k.scratch + (0 if permutes else (tree - first) * block)
                for at, leaf in zip(vectors, reached, strict=True):
                    f.store(found + at, leaf.value)
                if permutes:
                    _add_by_permuting(adder, adder.of_tree(totals, tree), block, start(tree, 1), start(tree + 1, 1))

            def leaves(values: Value, tree: Value, row: Value) -> list[Value]:
                found, own = k.scratch + ((tree - first) * block + row), values + start(tree, 1) * adder.row_bytes
                return [own + (f.load(found + at, I8).to(I64) & 255) * adder.row_bytes for at in range(_SIDE_BY_SIDE)]

            if not permutes:
                adder.add(totals, first, end, _SIDE_BY_SIDE, leaves)


def _permuted(low: Value, high: Value, places: Value) -> Value:
    """AVX-512 picks 16 of 32 values in one instruction, by the places' last five bits."""
    name = f"llvm.x86.avx512.vpermi2var.{'ps' if low.type.element == 'float' else 'd'}.512"
    parts = [places.shuffled(range(at, at + 16)) for at in range(0, places.type.lanes, 16)]
    return joined([low.f.intrinsic(name, low.type, low, part, high) for part in parts])


def _add_by_permuting(adder: _Adder, totals: Value, block: int, first: Value, end: Value) -> None:
    f, floats = adder.k.f, F32.by(16)
    with f.loop(0, end - first, 32) as origin:
        low, high = (f.load(adder.values + (first + origin + at) * 4, floats) for at in (0, 16))
        with f.loop(0, block, 64) as row:
            for at in range(0, 64, 16):
                leaves = f.load(adder.k.scratch + (row + at), I8.by(16)).to(I32) & 255
                weights = _permuted(low, high, leaves)
                old = f.load(place := totals + (row + at) * 4, floats)
                f.store(place, (leaves & 224).equals(origin.to(I32)).select(adder.combine(old, weights), old))


def sweep_kernel(k: Kernel, pairs: int, dtype: str, span: int, aggregate: str) -> None:
    """The row's keys stay in so many `pairs` of registers."""
    f, words, adder = k.f, I32.by(SWEPT), _Adder(k, dtype, span, aggregate)
    (moves, starts), (trees, columns) = map(k.pointer, ("moves", "starts")), k.integers("trees", "columns")
    with f.loop(*k.share(k.integer("blocks"))) as row:
        totals, own = adder.cleared(row), k.pointer("encoded") + row * columns * 4
        keys = [f.load(own + at * 4, I32.by(16), f.first_lanes(columns - at, 16)) for at in range(0, 32 * pairs, 16)]
        with f.loop(0, trees, _WALKERS) as first:
            with f.loop(first, end := (first + _WALKERS).at_most(trees), SWEPT) as tree:
                leaf = f.variable(0, words)
                start, stop = (f.load(starts + (tree // SWEPT + at) * 8, I64) for at in (0, 1))
                with f.loop(start * 8 * SWEPT, stop * 8 * SWEPT, 8 * SWEPT) as move:
                    cuts, word = (f.load(moves + (move + at), words) for at in (0, 4 * SWEPT))
                    key = _permuted(keys[0], keys[1], word)
                    for at in range(1, pairs):
                        key = ((word & 255) >= 32 * at).select(_permuted(keys[2 * at], keys[2 * at + 1], word), key)
                    moving = (key > cuts) & leaf.value.equals(word & 255 << 16)
                    leaf.value = moving.select(word >> 8 & 255 << 16, leaf.value)
                found = f.load(k.pointer("leaves") + tree * 4, words) + (leaf.value >> 16)
                f.store(k.scratch + (tree - first) * 4, found)

            def leaves(values: Value, tree: Value, _: Value) -> list[Value]:
                return [values + f.load(k.scratch + (tree - first) * 4, I32).to(I64) * adder.row_bytes]

            adder.add(totals, first, end, 1, leaves)


@dataclass(eq=False)
class Finish(Operation):
    """From the totals and the base values, [rows, targets] of scores. Given the labels too, each row's label.

    `rule` is "scores"; or "from 1" or "from 0", for one score after its difference from that number; or "highest"; or
    "over 0" or "over 0.5", which the last score must be for the second label.
    """

    rule: str
    divisor: int

    def launches(self, target: InstructionSet) -> list[Launch]:
        totals, base, *labels = self.inputs
        (blocks, _, block, _), rows = totals.shape, self.result.shape[0]
        arguments: dict[str, Any] = {"totals": totals, "base": base, "result": self.result, "divisor": self.divisor}
        arguments |= {"rows": rows, "blocks": blocks, "block": block, "targets": base.size}
        arguments |= {"per_block": totals.strides[0], "per_row": totals.strides[2]}
        arguments |= {"per_target": totals.strides[1] or totals.strides[3]} | ({"labels": labels[0]} if labels else {})
        kernel = (finish_kernel, totals.dtype, "float32" if labels else self.result.dtype, self.rule, self.divisor > 1)
        return [Launch("tree results", kernel, arguments, parts_for(rows * (3 + 2 * base.size), blocks))]


def finish_kernel(k: Kernel, dtype: str, result_dtype: str, rule: str, divides: bool) -> None:
    f, kind, given = k.f, _FLOATS[dtype], _FLOATS[result_dtype]
    totals, base, result = map(k.pointer, ("totals", "base", "result"))
    rows, block, targets = k.integers("rows", "block", "targets")
    per_block, per_row, per_target = k.integers("per_block", "per_row", "per_target")
    divisor = f.emit(kind, f"sitofp {k.integer('divisor')} to {kind}")
    with f.loop(*k.share(k.integer("blocks"))) as number, f.loop(0, (rows - number * block).at_most(block)) as at:
        row, own = number * block + at, totals + (number * per_block + at * per_row)

        def score(target: Value) -> Value:
            total = f.load(own + target * per_target, kind)
            return (total / divisor if divides else total) + f.load(base + target * kind.size, kind)

        def write(place: Value, value: Value) -> None:
            f.store(result + place * given.size, value if kind == given else f.emit(given, f"fptrunc {value} to float"))

        if rule == "scores":
            with f.loop(0, targets) as target:
                write(row * targets + target, score(target))
        elif rule.startswith("from"):
            write(row * 2, float(rule.split()[1]) - (second := score(targets - 1)))
            write(row * 2 + 1, second)
        else:
            winner, best = f.variable(0), f.variable(-math.inf, kind)
            if rule == "highest":
                with f.loop(0, targets) as target:
                    winner.value += (target - winner.value) * ((each := score(target)) > best.value).to(I64)
                    best.value = best.value.at_least(each)
            else:
                winner.value = (score(targets - 1) > float(rule.split()[1])).to(I64)
            f.store(result + row * 8, f.load(k.pointer("labels") + winner.value * 8, I64))

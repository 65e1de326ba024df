"""Attention over keys and values that stay in place from one call to the next.

They lie in blocks, as int16 with a scale for each token. How many there are is read as the call runs, so one schedule
serves a whole generation. Keys lie along the lanes, and the queries that share them are the rows of a tile: a group's
heads, a prompt's tokens, and the beams of one source.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hotlap.native.codegen.builder import F32, I16, I32, I64, Value
from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.kernels.elementwise import LOWEST, ROUNDER, softmax_weight
from hotlap.native.kernels.launch import Arguments, Kernel, Launch, Operation, any_lane, hand_on_if, parts_for
from hotlap.native.kernels.rounding import LARGEST_CODE
from hotlap.native.views import View

BLOCK = 64
_HIDDEN = -1e37
"""A bias below this gives its key no weight, whatever the score."""
_MOST_ROWS, _USUAL_KEYS = 6, 512


class Widths(NamedTuple):
    key: int
    value: int

    @property
    def dtype(self) -> np.dtype:
        """Of one head's block."""
        scales = [(name, "f4", BLOCK) for name in ("key_scales", "value_scales")]
        return np.dtype([*scales, ("keys", "i2", (self.key, BLOCK)), ("values", "i2", (BLOCK, self.value))])

    def offset(self, field: str) -> int:
        return self.dtype.fields[field][1]  # type: ignore[index]


def _views(**views: View) -> Arguments:
    """Each with the strides of its first three axes."""
    strides = {f"{name}.{axis}": view.strides[axis] for name, view in views.items() for axis in range(3)}
    return {**views, **strides}


def _at(k: Kernel, name: str, *indices: Value) -> Value:
    return k.pointer(name) + sum(index * k.integer(f"{name}.{axis}") for axis, index in enumerate(indices))


def _block(k: Kernel, number: Value, sequence: Value, head: Value) -> Value:
    return _at(k, "cache", k.f.value(0, I64), sequence, head) + number * k.integer("block_bytes")


@dataclass(eq=False)
class Remember(Operation):
    """From keys and values [batch, heads, tokens, width], and an int64 that is the first token's place.

    The result is one layer's part of the first block, [1, batch, heads, bytes]. Later blocks follow that buffer.
    """

    def launches(self, target: InstructionSet) -> list[Launch]:
        key, value, start = self.inputs
        batch, heads, tokens, _ = key.shape
        arguments = _views(key=key, value=value, cache=self.result) | {"start": start}
        arguments |= {"block_bytes": self.result.buffer.size, "batch": batch, "heads": heads, "tokens": tokens}
        kernel, rows = (remember_kernel, Widths(key.shape[3], value.shape[3])), batch * heads * tokens
        return [Launch("keys and values", kernel, arguments, parts_for(rows * 2 * key.shape[3], rows))]


def remember_kernel(k: Kernel, widths: Widths) -> None:
    f, kind, (batch, heads, tokens) = k.f, F32.by(k.target.lanes), k.integers("batch", "heads", "tokens")
    with f.loop(*k.share(batch * heads * tokens)) as row:
        sequence, head, token = row // tokens // heads, row // tokens % heads, row % tokens
        place = f.load(k.pointer("start"), I64) + token
        block, place = _block(k, place // BLOCK, sequence, head), place % BLOCK
        for name, width in zip(widths._fields, widths, strict=True):
            source, peaks, strays = _at(k, name, sequence, head, token), f.variable(0, kind), f.variable(0, kind)
            for at, mask in f.vectors(0, f.value(width, I64), kind.lanes):
                x = f.load(source + at * 4, kind, mask)
                peaks.value, strays.value = peaks.value.at_least(abs(x)), x.multiply_add(0, strays.value)
            hand_on_if(k.flag, strays.value.differs(0))
            scale = peaks.value.folded(Value.at_least).at_least(1e-20) * (1 / LARGEST_CODE)
            f.store(block + widths.offset(f"{name}_scales") + place * 4, scale)
            start, stride = (place * 2, 2 * BLOCK) if name == "key" else (place * (2 * width), 2)
            codes, factor = block + widths.offset(f"{name}s") + start, 1 / scale
            with f.loop(0, width) as at:
                f.store(codes + at * stride, _low_bits(f.load(source + at * 4, F32).multiply_add(factor, ROUNDER)))


def _low_bits(number: Value) -> Value:
    return number.f.emit(I32, f"bitcast {number} to i32").to(I16)


@dataclass(eq=False)
class CachedAttention(Operation):
    """From queries [batch, heads, tokens, width], a layer's cache as `Remember` has it, and an int64 that counts keys.

    A bias may follow. It is [batch, heads, tokens, 1] here, and as wide as there are keys when the call runs.
    """

    widths: Widths
    scale: float

    def launches(self, target: InstructionSet) -> list[Launch]:
        query, cache, keys, *bias = self.inputs
        (batch, heads, tokens, _), (_, sequences, kept_heads, _) = query.shape, cache.shape
        rows = batch // sequences * tokens * (heads // kept_heads)
        tiles = -(-rows // _MOST_ROWS)
        arguments = _views(query=query, cache=cache, result=self.result, **({"bias": bias[0]} if bias else {}))
        arguments |= {"keys": keys, "block_bytes": cache.buffer.size, "tokens": tokens, "tiles": tiles}
        arguments |= {"sequences": sequences, "heads": kept_heads}
        arguments |= {"beams": batch // sequences, "group": heads // kept_heads}
        kernel = (cached_kernel, self.widths, self.scale, -(-rows // tiles) if tiles < 3 else _MOST_ROWS)
        work = batch * heads * tokens * _USUAL_KEYS * sum(self.widths)
        return [Launch("attention", kernel, arguments, parts_for(work / 2, sequences * kept_heads * tiles))]


def cached_kernel(k: Kernel, widths: Widths, scale: float, height: int) -> None:
    f, (sequences, heads, tiles) = k.f, k.integers("sequences", "heads", "tiles")
    with f.loop(*k.share(sequences * heads * tiles)) as unit:
        sequence, head = unit // tiles // heads, unit // tiles % heads
        tile = _Tile(k, widths, height, sequence, head, unit % tiles * height)
        with f.loop(0, tile.keys, BLOCK) as first:
            count, block = (tile.keys - first).at_most(BLOCK), _block(k, first // BLOCK, sequence, head)
            with f.when((count := tile.visible(first, count)) > 0):
                following = (first + BLOCK < tile.keys).select(block + k.integer("block_bytes"), block)
                tile.score(block, first, count, scale)
                tile.weigh(block, count)
                tile.add_values(block, count, following)
        tile.finish()


class _Tile:
    """Some rows of queries. In scratch memory each has its addresses, its running numbers, its scores and its sums."""

    QUERY, BIAS, RESULT, HIGHEST, TOTAL, FADING, SCORES, SUMS = 0, 8, 16, 24, 28, 32, 64, 64 + 4 * BLOCK

    def __init__(self, k: Kernel, widths: Widths, height: int, sequence: Value, head: Value, first: Value) -> None:
        self.k, self.f, self.widths, self.height, self.keys = k, k.f, widths, height, k.f.load(k.pointer("keys"), I64)
        self.lanes = k.target.lanes * (4 if height <= k.target.registers // 6 else 2)
        f, (beams, tokens, group) = k.f, k.integers("beams", "tokens", "group")
        with f.loop(0, height) as at:
            row, own = (first + at).at_most(beams * tokens * group - 1), self._row(at)  # a short tile repeats its last
            place = (sequence * beams + row // group // tokens, head * group + row % group, row // group % tokens)
            f.store(own + self.QUERY, _at(k, "query", *place))
            f.store(own + self.RESULT, _at(k, "result", *place))
            if k.has("bias"):
                offset = _at(k, "bias", *place).to(I64) - k.pointer("bias").to(I64)
                f.store(own + self.BIAS, k.pointer("bias") + offset * self.keys)
            f.store(own + self.HIGHEST, f.value(LOWEST, F32))
            f.store(own + self.TOTAL, f.value(0, F32))
            f.store(own + self.SUMS, f.value(0, F32.by(widths.value)))

    def _row(self, at: Value | int) -> Value:
        return self.k.scratch + at * (self.SUMS + 64 * -(-self.widths.value // 16))

    def _address(self, row: Value, field: int) -> Value:
        return self.f.load(row + field, I64).to(self.k.scratch.type)

    def visible(self, first: Value, count: Value) -> Value:
        """How many of a block's keys are left without those at its end that no row sees."""
        if not self.k.has("bias"):
            return count
        f, kind, seen = self.f, F32.by(self.k.target.lanes), self.f.variable(0)
        with f.loop(0, self.height) as row, f.loop(seen.value, count, kind.lanes) as at:
            mask = f.first_lanes(count - at, kind.lanes)
            bias = f.load(self._address(self._row(row), self.BIAS) + (first + at) * 4, kind, mask)
            seen.value = any_lane(mask & ~(bias < _HIDDEN)).select(at + kind.lanes, seen.value)
        return seen.value.at_most(count)

    def score(self, block: Value, first: Value, count: Value, scale: float) -> None:
        f, kind, rows = self.f, F32.by(self.lanes), [*map(self._row, range(self.height))]
        queries = [self._address(row, self.QUERY) for row in rows]
        with f.loop(0, count, kind.lanes) as at:
            sums = [f.variable(0, kind) for _ in rows]
            with f.loop(0, self.widths.key) as column:
                line = block + (column * (2 * BLOCK) + at * 2)
                f.prefetch(line + self.widths.offset("values"))
                keys = f.load(line + self.widths.offset("keys"), I16.by(kind.lanes)).to(F32)
                for total, query in zip(sums, queries, strict=True):
                    total.value = keys.multiply_add(f.load(query + column * 4, F32), total.value)
            mask, scales = f.first_lanes(count - at, kind.lanes), f.load(block + at * 4, kind) * scale
            for total, row in zip(sums, rows, strict=True):
                score = total.value * scales
                if self.k.has("bias"):
                    score += f.load(self._address(row, self.BIAS) + (first + at) * 4, kind, mask)
                f.store(row + self.SCORES + at * 4, mask.select(score.at_least(LOWEST), LOWEST))

    def weigh(self, block: Value, count: Value) -> None:
        """Turn the scores into the weights of the values' codes."""
        f, kind = self.f, F32.by(self.k.target.lanes)
        with f.loop(0, self.height) as number:
            row = self._row(number)
            peaks, totals = f.variable(before := f.load(row + self.HIGHEST, F32), kind), f.variable(0, kind)
            with f.loop(0, count, kind.lanes) as at:
                peaks.value = peaks.value.at_least(f.load(row + self.SCORES + at * 4, kind))
            highest = peaks.value.folded(Value.at_least)
            with f.loop(0, count, kind.lanes) as at:
                score = f.load(row + self.SCORES + at * 4, kind)
                totals.value += (weight := (score < _HIDDEN).select(0, softmax_weight(score - highest, False)))
                scales = f.load(block + self.widths.offset("value_scales") + at * 4, kind)
                f.store(row + self.SCORES + at * 4, weight * f.first_lanes(count - at, kind.lanes).select(scales, 0))
            fading = softmax_weight(f.value(before - highest, kind), False).lane(0)
            total = f.load(row + self.TOTAL, F32).multiply_add(fading, totals.value.folded(Value.__add__))
            for field, value in {self.HIGHEST: highest, self.TOTAL: total, self.FADING: fading}.items():
                f.store(row + field, value)

    def add_values(self, block: Value, count: Value, following: Value) -> None:
        f, width, rows = self.f, self.widths.value, [*map(self._row, range(self.height))]
        for part, column in enumerate(range(0, width, self.lanes)):
            kind, places = F32.by(min(self.lanes, width - column)), [row + (self.SUMS + 4 * column) for row in rows]
            faded = [f.load(at, kind) * f.load(row + self.FADING, F32) for at, row in zip(places, rows, strict=True)]
            sums = [f.variable(each, kind) for each in faded]
            with f.loop(0, count) as key:
                if 64 * part < 2 * self.widths.key + 8:
                    f.prefetch(following + (key + part * BLOCK) * 64)
                start = self.widths.offset("values") + 2 * column
                values = f.load(block + (key * (2 * width) + start), I16.by(kind.lanes)).to(F32)
                for total, row in zip(sums, rows, strict=True):
                    total.value = values.multiply_add(f.load(row + self.SCORES + key * 4, F32), total.value)
            for place, total in zip(places, sums, strict=True):
                f.store(place, total.value)

    def finish(self) -> None:
        """A query that sees no key gives zeros."""
        f = self.f
        with f.loop(0, self.height) as number:
            total = f.load((row := self._row(number)) + self.TOTAL, F32)
            hand_on_if(self.k.flag, (total * 0).differs(0))
            sums = f.load(row + self.SUMS, F32.by(self.widths.value))
            f.store(self._address(row, self.RESULT), sums * total.equals(0).select(0, 1 / total))

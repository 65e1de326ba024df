"""int16 weights that are stored in 8 or 4 bits, for products that wait on memory.

A weight is a short code times a whole multiplier, which 32 neighbours in its column share. So a few rows are multiplied
by the codes as they arrive, many rows by panels that are expanded first, and both give the very same integers.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from hotlap.native.codegen.builder import I8, I16, I32, I64, PTR, Function, Value
from hotlap.native.kernels.tiles import dot

GROUP, GROUP_STEPS = 32, 16
GROUP_BITS = {"8-bit": 8, "4-bit": 4}
STREAMS = 4
"""A core that reads at four places in turn gets a quarter more from memory than one that reads straight on."""
_AHEAD = 512


class Grouping(NamedTuple):
    """Groups are numbered through one panel after another, and their codes are dealt out to the streams.

    Each 16-bit word of codes holds two or four steps. The multipliers follow the last stream.
    """

    bits: int
    panel: int

    @property
    def multiplier_bytes(self) -> int:
        """Of a group. They are uint8 for 8 bits, and int16 for 4."""
        return self.panel * 8 // self.bits

    @property
    def code_bytes(self) -> int:
        return self.panel * GROUP * self.bits // 8

    def stream_bytes(self, groups: Any) -> Any:
        """For so many in all. Streams start in different sets of a cache."""
        return ((groups + STREAMS - 1) // STREAMS * self.code_bytes + 4095) // 4096 * 4096 + 4096 // STREAMS

    def places(self, matrix: Value, stream: Value, group: Value) -> tuple[Value, Value]:
        """Of a group's multipliers and its codes."""
        multipliers = matrix + (stream * STREAMS + group * self.multiplier_bytes)
        return multipliers, matrix + (group % STREAMS * stream + group // STREAMS * self.code_bytes)

    def multipliers(self, address: Value) -> list[Value]:
        """A group's, as vectors of int32."""
        f, lanes, kind = address.f, address.f.target.lanes, I8 if self.bits == 8 else I16
        found = [f.load(address + at * kind.size, kind.by(lanes)).to(I32) for at in range(0, self.panel, lanes)]
        return [each & 255 for each in found] if self.bits == 8 else found

    def steps(self, codes: Value) -> Iterator[tuple[int, list[Value]]]:
        """Each step of a group, with its codes as vectors of int16."""
        f, lanes, fields = codes.f, codes.f.target.lanes, 16 // self.bits
        for word in range(GROUP_STEPS // fields):
            line = codes + word * (4 * self.panel)
            for at in range(0, 4 * self.panel, 64):
                f.prefetch(line + (at + max(_AHEAD, self.code_bytes)))
            words = [f.load(line + 4 * at, I16.by(2 * lanes)) for at in range(0, self.panel, lanes)]
            for field in range(fields):
                yield word * fields + field, [x << 16 - self.bits * (field + 1) >> 16 - self.bits for x in words]


def expand(f: Function, grouping: Grouping) -> None:
    """Write some groups as a panel of int16."""
    matrix, stream, first, count, result = f.parameters(PTR, I64, I64, I64, PTR)
    with f.loop(0, count) as group:
        multipliers, codes = grouping.places(matrix, stream, first + group)
        pairs = [(each & 0xFFFF | each << 16).bits_as(I16) for each in grouping.multipliers(multipliers)]
        for step, vectors in grouping.steps(codes):
            line = result + (group * GROUP_STEPS + step) * (4 * grouping.panel)
            for at, (vector, pair) in enumerate(zip(vectors, pairs, strict=True)):
                f.store(line + at * 4 * f.target.lanes, vector * pair)


def grouped_tile(f: Function, grouping: Grouping, rows: int) -> None:
    """As tiles.py's, straight from the codes."""
    matrix, stream, first, count, starts, offset, sums, resumes = f.parameters(PTR, I64, I64, I64, PTR, I64, PTR, I64)
    kind, vectors = I32.by(f.target.lanes), grouping.panel // f.target.lanes
    origins = [f.load(starts + 8 * row, PTR) + offset for row in range(rows)]
    places = [sums + at * 4 * kind.lanes for at in range(rows * vectors)]
    with f.when(resumes.equals(0)):
        for place in places:
            f.store(place, f.value(0, kind))
    with f.loop(0, count) as group:
        parts, (own, codes) = [f.variable(0, kind) for _ in places], grouping.places(matrix, stream, first + group)
        f.prefetch(own + 16 * grouping.multiplier_bytes)
        for step, weights in grouping.steps(codes):
            for row, origin in enumerate(origins):
                pair = f.value(f.load(origin + (group * GROUP_STEPS + step) * 4, I32), kind)
                for part, vector in zip(parts[row * vectors :], weights, strict=False):
                    part.value = dot("int16", part.value, pair, vector.bits_as(I32))
        for place, part, factor in zip(places, parts, grouping.multipliers(own) * rows, strict=True):
            f.store(place, f.load(place, kind) + part.value * factor)

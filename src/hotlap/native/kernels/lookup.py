"""Rows of a table by their indices, blends of such rows, and the list of a batch's rows that are needed."""

from dataclasses import dataclass

from hotlap.native.codegen.builder import F32, I8, I32, I64
from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.kernels.elementwise import IN_REGISTERS
from hotlap.native.kernels.launch import Arguments, Kernel, Launch, Operation, hand_on_if, parts_for
from hotlap.native.views import ITEM_SIZES


@dataclass(eq=False)
class Lookup(Operation):
    """From a table [groups, entries, width] and [count] indices, both contiguous, [groups, count, width]."""

    def launches(self, target: InstructionSet) -> list[Launch]:
        table, indices = self.inputs
        groups, entries, width = table.shape
        size, rows = width * ITEM_SIZES[table.dtype], groups * indices.size
        numbers = {"rows": rows, "count": indices.size, "entries": entries, "size": size}
        arguments: Arguments = {"table": table, "indices": indices, "result": self.result, **numbers}
        kernel = (lookup_kernel, indices.dtype, size if width == 1 else 0)
        return [Launch("lookup", kernel, arguments, parts_for(rows * (10 + size / 16), rows))]


def lookup_kernel(k: Kernel, index_dtype: str, fixed_size: int) -> None:
    f, index_type = k.f, IN_REGISTERS[index_dtype]
    table, indices, result = map(k.pointer, ("table", "indices", "result"))
    rows, count, entries, size = k.integers("rows", "count", "entries", "size")
    with f.loop(*k.share(rows)) as row:
        index = f.load(indices + row % count * index_type.size, index_type).to(I64)
        index = (index < 0).select(index + entries, index)
        is_outside = (index < 0) | (index >= entries)
        hand_on_if(k.flag, is_outside)
        source, copy = table + (row // count * entries + is_outside.select(0, index)) * size, result + row * size
        if fixed_size:
            f.store(copy, f.load(source, I8.by(fixed_size)))
        else:
            whole = size - size % 64
            with f.loop(0, whole, 64) as at:
                f.store(copy + at, f.load(source + at, I32.by(16)))
            with f.loop(whole, size) as at:
                f.store(copy + at, f.load(source + at, I8))


@dataclass(eq=False)
class Blend(Operation):
    """From [groups, entries, width] floats and [count, taps] int64 within them, [groups, count, width].

    Each tap has a weight in a third input, unless there is only one. All are contiguous.
    """

    def launches(self, target: InstructionSet) -> list[Launch]:
        (table, picks, *weights), (groups, count, width) = self.inputs, self.result.shape
        arguments: Arguments = {"table": table, "picks": picks, "result": self.result}
        arguments |= {"rows": groups * count, "count": count, "entries": table.shape[1], "width": width}
        arguments |= {"weights": weights[0]} if weights else {}
        parts = parts_for(groups * count * picks.shape[1] * (2 + width / target.lanes), groups * count)
        return [Launch("resizing", (blend_kernel, picks.shape[1], 1 if width < 4 else target.lanes), arguments, parts)]


def blend_kernel(k: Kernel, taps: int, lanes: int) -> None:
    f, kind, (rows, count, entries, width) = k.f, F32.by(lanes), k.integers("rows", "count", "entries", "width")
    first, stop = k.share(rows)
    strays = f.variable(0, kind)
    with f.loop(first // count, stop.in_parts_of(count)) as group:
        table, before = k.pointer("table") + group * entries * width * 4, group * count
        with f.loop((first - before).at_least(0), (stop - before).at_most(count)) as row:
            listed = [row * taps + tap for tap in range(taps)]
            sources = [table + f.load(k.pointer("picks") + at * 8, I64) * width * 4 for at in listed]
            weights = [f.load(k.pointer("weights") + at * 4, F32) for at in listed if taps > 1]
            result = k.pointer("result") + (before + row) * width * 4
            for at, mask in f.vectors(0, width, lanes, whole=lanes == 1):
                total, *others = (f.load(source + at * 4, kind, mask) for source in sources)
                if weights:
                    total *= weights[0]
                    for x, weight in zip(others, weights[1:], strict=True):
                        total = x.multiply_add(weight, total)
                    strays.value = total.multiply_add(0, strays.value)
                f.store(result + at * 4, total, mask)
    hand_on_if(k.flag, strays.value.differs(0))  # runtimes differ on where a weight of 0 takes a NaN


@dataclass(eq=False)
class ListTokens(Operation):
    """From each sequence's length, `Tokens.rows`."""

    def launches(self, target: InstructionSet) -> list[Launch]:
        (lengths,) = self.inputs
        batch = lengths.size
        numbers = {"stride": lengths.strides[0], "batch": batch, "length": (self.result.size - 1) // batch}
        return [Launch("padding", (list_kernel,), {"lengths": lengths, "result": self.result, **numbers})]


def list_kernel(k: Kernel) -> None:
    f, lengths, result = k.f, k.pointer("lengths"), k.pointer("result")
    stride, batch, length = k.integers("stride", "batch", "length")
    count = f.variable(0)
    with (
        f.loop(0, batch) as sequence,
        f.loop(0, f.load(lengths + sequence * stride, F32).to(I64).at_most(length)) as at,
    ):
        count.value += 1
        f.store(result + count.value * 4, (sequence * length + at).to(I32))
    f.store(result, count.value.to(I32))

"""Taking a large picture through several operations a band at a time, so that what passes between them stays in cache.

A chain has operations that treat each pixel by itself, and at most one with windows: a gate and a pointwise
convolution, say, or an expansion, a depthwise convolution and a projection. What only the chain reads lies in each
thread's scratch memory. The lines that neighbouring windows share are computed for both bands.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hotlap.native.codegen.builder import I64, PTR, Function, Operand, Value
from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.kernels.launch import SCRATCH_BYTES, Arguments, Kernel, Launch, Operation
from hotlap.native.kernels.maps import Map
from hotlap.native.kernels.products import Product
from hotlap.native.kernels.rounding import RoundRows
from hotlap.native.kernels.windows import Windows
from hotlap.native.views import Buffer, View

_LEAST_BYTES = 512 << 10
"""Of a tensor that is worth keeping in cache."""
_LEAST_ROWS, _LEAST_BAND = 768, 48
_BAND_BYTES, _MOST_WEIGHT_BYTES = 320 << 10, 320 << 10
_MOVING, _MULTIPLYING = 0.05, 0.01
"""Cycles for each byte that goes to or from a shared cache, and for each that a row is multiplied by."""
_STAGES_OWN = 256 << 10
"""The scratch memory that each stage still has to itself."""


def in_bands(operations: list[Operation], outputs: list[View]) -> list[Operation]:
    uses = Counter(view.buffer for each in operations for view in (*each.inputs, each.result))
    uses.update(view.buffer for view in outputs)
    # From the end backwards: the most that can be saved from each place on, and the first step towards that.
    sizes = [_pixels(each) if each.result.size >= _LEAST_ROWS else 0 for each in operations]
    savings, steps = [0.0] * (len(operations) + 1), [(each, 1) for each in operations]
    for start in reversed(range(len(operations))):
        savings[start] = savings[start + 1]
        for stages in _runs(operations, sizes, start):
            if (chain := _chain(stages, uses)) and (saving := chain.saving + savings[start + len(stages)]) > savings[
                start
            ]:
                savings[start], steps[start] = saving, (chain, len(stages))
    result, start = [], 0
    while start < len(operations):
        result.append(steps[start][0])
        start += steps[start][1]
    return result


def _pixels(operation: Operation) -> int:
    """0 unless it can be told to compute only some."""
    result = operation.result
    if isinstance(operation, Map):
        is_by_pixel = result.ndim > 2 and operation.reduced in (None, 1) and _order(operation)[-1] == 1
        return result.size // result.shape[1] if is_by_pixel and not operation.tokens else 0
    is_by_pixel = isinstance(operation, Product | RoundRows | Windows)
    return math.prod(result.shape[:-1]) if is_by_pixel and not operation.tokens else 0


def _order(operation: Map) -> list[int]:
    """That in which it goes through its axes."""
    if operation.reduced is None or operation.is_across:
        return operation.result.order
    return [*[axis for axis in operation.result.order if axis != operation.reduced], operation.reduced]


def _in_order(operation: Operation, view: View) -> View:
    return view.transposed(_order(operation)) if isinstance(operation, Map) else view


def _runs(operations: list[Operation], sizes: list[int], start: int) -> Iterator[list[Operation]]:
    """Ever longer ones, in which each reads the one before it, and reads the others' results pixel by pixel."""
    stages, weights = list[Operation](), 0
    written: dict[Buffer, int] = {}  # the pixels of each, or 0 if a stage may not read it
    for place in range(start, len(operations)):
        operation, pixels = operations[place], sizes[place]
        if pixels < _LEAST_ROWS:
            return
        has_windows = isinstance(operation, Windows)
        weights += operation.matrix.panels.size if isinstance(operation, Product) else 0
        if weights > _MOST_WEIGHT_BYTES or (has_windows and any(isinstance(each, Windows) for each in stages)):
            return
        if operation.result.buffer in written or (
            stages and all(x.buffer != stages[-1].result.buffer for x in operation.inputs)
        ):
            return
        for at, view in enumerate(operation.inputs):
            wanted = math.prod(view.shape[:-1]) if has_windows and not at else pixels
            if view.buffer in written and not (
                written[view.buffer] == wanted
                and _in_order(operation, view).has_rows(wanted)
                and not (has_windows and at)
            ):
                return
        written = dict.fromkeys(written, 0) if has_windows else written
        written[operation.result.buffer] = pixels * _in_order(operation, operation.result).has_rows(pixels)
        stages.append(operation)
        if len(stages) > 1:
            yield list(stages)


def _chain(stages: list[Operation], uses: Counter[Buffer]) -> "Chain | None":
    """None if it would gain nothing, or cannot be."""
    own = Counter(view.buffer for each in stages for view in (*each.inputs, each.result))
    private = [each for each in stages[:-1] if own[each.result.buffer] == uses[each.result.buffer]]
    middle = next((at for at, each in enumerate(stages) if isinstance(each, Windows)), 0)
    if max(each.result.buffer.size for each in stages[:-1]) < _LEAST_BYTES or private[:middle] != stages[:middle]:
        return None
    chain = Chain([], stages[-1].result, stages, middle, private)
    fits = chain.least_band <= chain.lines and chain.band_bytes(chain.most_band, private) <= SCRATCH_BYTES - _STAGES_OWN
    return chain if fits else None


class Stage(NamedTuple):
    names: tuple[str, ...]
    slots: tuple[tuple[str, int], ...]
    """For each argument that lies in scratch memory, which stage's result it is."""
    kernel: tuple[Hashable, ...]


@dataclass(eq=False)
class Chain(Operation):
    """A band is some lines of the windows' result, or else some pixels."""

    stages: list[Operation]
    before: int
    """How many stages come before the windows."""
    private: list[Operation]

    @property
    def _windows(self) -> Windows | None:
        return stage if isinstance(stage := self.stages[self.before], Windows) else None

    @property
    def lines(self) -> int:
        return self._windows.result.shape[1] if self._windows else _pixels(self.stages[0])

    @property
    def least_band(self) -> int:
        """In lines. No more than a third of a band's input is shared with the next."""
        if not (windows := self._windows):
            return _LEAST_BAND
        shared = (windows.down.span - windows.down.stride) * bool(self.before)
        return max(-(-2 * shared // windows.down.stride), -(-_LEAST_BAND // windows.result.shape[2]))

    def band_bytes(self, lines: int, stages: list[Operation]) -> int:
        return sum(self._bytes(lines, stage) for stage in stages)

    def _bytes(self, lines: int, stage: Operation) -> int:
        pixels = lines
        if windows := self._windows:
            read = ((lines - 1) * windows.down.stride + windows.down.span) * windows.inputs[0].shape[2]
            pixels = read if self.stages.index(stage) < self.before else lines * windows.result.shape[2]
        size = pixels * stage.result.buffer.size // _pixels(stage)
        return size + -size % 64

    @property
    def most_band(self) -> int:
        least = self.least_band
        start, each = self.band_bytes(least, self.stages), self.band_bytes(64 + least, self.stages)
        return min(self.lines, least + max(0, _BAND_BYTES - start) * 64 // (each - start))

    @property
    def saving(self) -> float:
        """Roughly, in cycles. A private tensor is spared its writing as well as its reading."""
        spared = sum(stage.result.buffer.size for stage in (*self.stages[:-1], *self.private)) * _MOVING
        if not (windows := self._windows):
            return spared
        products = [each for each in self.stages[: self.before] if isinstance(each, Product)]
        twice = max(0, windows.down.span - windows.down.stride) / (self.most_band * windows.down.stride)
        return spared - twice * sum(_pixels(each) * each.matrix.panels.size for each in products) * _MULTIPLYING

    def launches(self, target: InstructionSet) -> list[Launch]:
        least, most, windows = self.least_band, self.most_band, self._windows
        images = windows.result.shape[0] if windows else 1
        arguments: Arguments = {"images": images, "lines": self.lines, "least": least, "most": most, "length": 1}
        if windows:
            (_, height, width, _), down = windows.inputs[0].shape, windows.down
            arguments |= {"length": windows.result.shape[2], "height": height, "width": width}
            arguments |= {"stride": down.stride, "span": down.span, "top": down.before}
        slots, place = {stage.result.buffer: self.stages.index(stage) for stage in self.private}, _STAGES_OWN
        for stage in self.private:
            at = slots[stage.result.buffer]
            arguments |= {f"place{at}": place, f"row{at}": stage.result.buffer.size // _pixels(stage)}
            place += self._bytes(most, stage)
        stages, launches = [], []
        for at, stage in enumerate(self.stages):
            (launch,) = (replace(stage, pixels=_pixels(stage)) if isinstance(stage, Map) else stage).launches(target)
            inner = {name: x for name, x in launch.arguments.items() if isinstance(x, View) and x.buffer in slots}
            given = launch.arguments | {name: view.offset for name, view in inner.items()}
            arguments |= {f"{at}:{name}": value for name, value in given.items()}
            stages.append(
                Stage(tuple(given), tuple([(name, slots[x.buffer]) for name, x in inner.items()]), launch.kernel)
            )
            launches.append(launch)
        label = " + ".join(dict.fromkeys(launch.label for launch in launches))
        parts = min(sum(launch.parts for launch in launches), images * (self.lines // least))
        pairs = [pair for launch in launches for pair in launch.overwrites if pair[0] not in slots]
        work = sum(launch.multiply_adds for launch in launches)
        return [
            Launch(
                label,
                (chain_kernel, tuple(stages), self.before),
                arguments,
                parts,
                multiply_adds=work,
                overwrites=pairs,
            )
        ]


def chain_kernel(k: Kernel, stages: tuple[Stage, ...], before: int) -> None:
    f, (images, lines, least, most, length) = k.f, k.integers("images", "lines", "least", "most", "length")
    sharing, fewest = k.threads.in_parts_of(images), lines.in_parts_of(most)
    bands = (fewest.in_parts_of(sharing) * sharing).at_most(lines // least).at_least(fewest)
    origins = f.local(PTR, len(stages))
    with f.loop(*k.share(images * bands)) as unit:
        image, band = unit // bands, unit % bands
        top, bottom = lines * band // bands, lines * (band + 1) // bands
        own = read = [(image * lines + line) * length for line in (top, bottom)]
        if before:
            height, width, stride, span, above = k.integers("height", "width", "stride", "span", "top")
            ends = (top * stride - above, (bottom - 1) * stride + span - above)
            read = [(image * height + line.at_least(0).at_most(height)) * width for line in ends]
        for at, stage in enumerate(stages):
            first, stop = read if at < before else own
            if k.has(f"place{at}"):  # where the whole tensor would start, for this band to lie in scratch memory
                f.store(origins + 8 * at, k.scratch + (k.integer(f"place{at}") - first * k.integer(f"row{at}")))
            with f.when(first < stop):
                words = k.words_from(f"{at}:{stage.names[0]}")
                f.call((_in_a_band, *stage), words, k.bases, k.scratch, first, stop, 1, origins.to(I64))


class _Band(Kernel):
    """It is given a range of pixels in place of a part, and where the private tensors start in place of a round."""

    def __init__(self, f: Function, names: tuple[str, ...], slots: dict[str, int]) -> None:
        super().__init__(f, names)
        self._slots = slots

    def pointer(self, name: str) -> Value:
        if name not in self._slots:
            return super().pointer(name)
        return self.f.load(self.round.to(PTR) + 8 * self._slots[name], PTR) + self.integer(name)

    def share(self, units: Value) -> tuple[Value, Value]:
        return self.f.value(0, I64), units

    def rows(self) -> tuple[Value, Any]:
        def row_at(at: Operand) -> Value:
            return self._part + at

        return self._parts - self._part, row_at


def _in_a_band(f: Function, names: tuple[str, ...], slots: tuple[tuple[str, int], ...], kernel: Any) -> None:
    write, *options = kernel
    write(_Band(f, names, dict(slots)), *options)

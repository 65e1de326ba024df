"""Windows over each channel by itself: depthwise convolutions and pooling, with the elementwise steps that follow.

Vectors run along the channels. A strip of neighbouring results shares its loads, which go through a table of
addresses, so that a place in the padding is like any other.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hotlap.native.codegen.builder import F32, I64, PTR, Value
from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.expressions import Expression
from hotlap.native.kernels.elementwise import LOWEST
from hotlap.native.kernels.launch import Kernel, Launch, Operation, hand_on_if, parts_for
from hotlap.native.kernels.rows import Epilogue, row_address, row_arguments, row_stride
from hotlap.native.views import View

MOST_TAPS = 4096
"""Their addresses fit in a thread's scratch memory."""
_STRIP, _MOST_UNROLLED = 8, 9

Kind = Literal["depthwise", "sum", "maximum"]


class Sliding(NamedTuple):
    """A window's way along one axis."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count(self, extent: int) -> int:
        return (extent + self.before + self.after - self.span) // self.stride + 1


class Form(NamedTuple):
    kind: Kind
    unrolled: int
    """The taps of a line that are taken together."""
    stride: int
    dilation: int
    is_whole: bool


def filling(kind: Kind) -> float:
    return LOWEST if kind == "maximum" else 0


@dataclass(eq=False)
class Windows(Operation):
    """Every view is [batch, height, width, channels]. The expression is as a `Product`'s."""

    kind: Kind
    down: Sliding
    across: Sliding
    expression: Expression
    padding: View
    """A pixel of the kind's `filling`."""
    weights: View | None = None
    """[taps, channels]"""

    def launches(self, target: InstructionSet) -> list[Launch]:
        (_, height, width, channels), down, across = self.inputs[0].shape, self.down, self.across
        unrolled = across.size if across.size <= _MOST_UNROLLED else 1
        arguments = row_arguments([*self.inputs, self.result])
        arguments |= {"height": height, "width": width, "channels": channels, "padding": self.padding}
        arguments |= {"down": down.size, "step": down.stride, "gap": down.dilation, "top": down.before}
        arguments |= {"across": across.size // unrolled, "left": across.before}
        arguments |= {"weights": self.weights} if self.weights else {}
        form = Form(self.kind, unrolled, across.stride, across.dilation, channels % target.lanes == 0)
        taps, (batch, lines, length, _) = down.size * across.size, self.result.shape
        cycles = self.result.size / target.lanes * (taps + len(self.expression)) / 2
        kernel = (window_kernel, form, Epilogue.of(self.expression, self.inputs[1:]))
        parts, work = parts_for(cycles, batch * lines * -(-length // _STRIP)), self.result.size * taps
        label = "depthwise convolution" if self.weights else "pooling"
        return [Launch(label, kernel, arguments, parts, multiply_adds=work * bool(self.weights))]


def window_kernel(k: Kernel, form: Form, epilogue: Epilogue) -> None:
    f, kind = k.f, F32.by(k.target.lanes)
    lines, length, channels, down, across = k.integers("lines", "length", "channels", "down", "across")
    readers: dict[int, list[tuple[int, int]]] = {}  # of each column in the table: a result, and its tap
    for pixel in range(_STRIP):
        for tap in range(form.unrolled):
            readers.setdefault(pixel * form.stride + tap * form.dilation, []).append((pixel, tap))
    columns = sorted(readers)
    columns += columns[-1:] * (-len(columns) % 4)
    strips, (count, row_at), strays = length.in_parts_of(_STRIP), k.rows(), f.variable(0, kind)
    with f.loop(*k.share(count // length * strips)) as unit:
        line, start = row_at(0) // length + unit // strips, unit % strips * _STRIP
        place = (line // lines, line % lines, start)
        _list_pixels(k, form, columns, place)
        firsts = [row_address(k, view, place) for view in epilogue.views]
        for channel, mask in f.vectors(0, channels, kind.lanes, form.is_whole):
            totals = [f.variable(filling(form.kind), kind) for _ in range(_STRIP)]
            with f.loop(0, down * across) as entry:
                if form.kind == "depthwise":
                    first = k.pointer("weights") + (entry * form.unrolled * channels + channel) * 4
                    weights = [f.load(first + channels * (4 * tap), kind, mask) for tap in range(form.unrolled)]
                for at, column in enumerate(sorted(readers)):
                    x = f.load(f.load(k.scratch + (entry * len(columns) + at) * 8, PTR) + channel * 4, kind, mask)
                    if form.kind == "maximum":  # runtimes differ on a NaN, and on a window of infinities
                        strays.value = (strays.value.bits_as(I64) | (x - x).bits_as(I64)).bits_as(F32)
                    for pixel, tap in readers[column]:
                        total = totals[pixel]
                        if form.kind == "depthwise":
                            total.value = x.multiply_add(weights[tap], total.value)
                        else:
                            total.value = total.value.at_least(x) if form.kind == "maximum" else total.value + x
            for pixel, total in enumerate(totals):
                with f.when(start + pixel < length):
                    rows = [first + row_stride(k, view) * pixel for view, first in enumerate(firsts, 1)]
                    epilogue.finish(k, total.value, rows, channel, mask)
    if form.kind == "maximum":
        hand_on_if(k.flag, strays.value.differs(0))


def _list_pixels(k: Kernel, form: Form, columns: list[int], place: tuple[Value, Value, Value]) -> None:
    f, (image, line, start) = k.f, place
    height, width, down, across, step, gap = k.integers("height", "width", "down", "across", "step", "gap")
    padding, zero = k.pointer("padding").to(I64), f.value(0, I64)
    with f.loop(0, down) as tap_down, f.loop(0, across) as tap_across:
        y = line * step + tap_down * gap - k.integer("top")
        origin, limit = row_address(k, 0, (image, y, zero)).to(I64), ((y >= 0) & (y < height)).select(width, 0)
        left = start * form.stride + tap_across * form.dilation - k.integer("left")
        origin += left * row_stride(k, 0)
        for at in range(0, len(columns), size := math.gcd(len(columns), 8)):
            further = f.constants(I64, columns[at : at + size])
            x = further + left
            addresses = ((x >= 0) & (x < limit)).select(further * row_stride(k, 0) + origin, padding)
            f.store(k.scratch + ((tap_down * across + tap_across) * len(columns) + at) * 8, addresses)

"""The steps of an LSTM, GRU or plain RNN. The inputs' share of every gate is one product, made beforehand.

Each step is a round of one launch. A unit of work is one panel of the state, with all of its gates, for a few sequences
in one direction.
"""

from dataclasses import dataclass
from typing import NamedTuple

from hotlap.native.codegen.builder import F32, I32, I64, PTR, Value
from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.kernels.elementwise import tanh
from hotlap.native.kernels.launch import Kernel, Launch, Operation, hand_on_if, parts_for
from hotlap.native.kernels.rounding import HEADER, restored, round_row, row_bytes
from hotlap.native.kernels.tiles import Stretch, multiply, steps_for
from hotlap.native.views import Buffer, View
from hotlap.native.weights import Matrix

GATES = {"LSTM": 4, "GRU": 3, "GRU, reset first": 3, "Tanh": 1, "Relu": 1}
"""By kind of cell. A GRU's reset gate may apply to the state before its product."""
WIDEST_STATE = 8192
_GATE_CYCLES = 25  # for a vector
_WARM = 2.5
"""From one step to the next, threads hand work over so many times more quickly than between launches."""


class Cell(NamedTuple):
    kind: str
    precision: str
    backwards: tuple[bool, ...]
    """For each direction."""
    panel: int
    rows: int
    """The sequences in a tile."""


@dataclass(eq=False)
class Recurrence(Operation):
    """The result is [steps, directions, batch, width], with each state padded to whole panels. The inputs are:

    - the inputs' share [steps, batch, directions, panels, gates, panel], whose order the matrix's columns have too;
    - a GRU's last recurrent bias [directions, width];
    - [3, directions, batch, width]: the state before an even step, the state before an odd one, and an LSTM's cell or
      a GRU's reset state. It is written too;
    - perhaps each sequence's length, as int32.
    """

    kind: str
    backwards: tuple[bool, ...]
    matrix: Matrix

    def launches(self, target: InstructionSet) -> list[Launch]:
        shares, bias, states, *lengths = self.inputs
        matrix, (steps, directions, batch, width) = self.matrix, self.result.shape
        cell = Cell(
            self.kind,
            matrix.precision,
            self.backwards,
            matrix.panel,
            min(batch, target.tile_rows(matrix.precision, target.panel)),
        )
        arguments: dict[str, int | View | Buffer] = {"shares": shares, "bias": bias, "states": states}
        arguments |= {"shares.step": shares.strides[0], "shares.batch": shares.strides[1], "result": self.result}
        arguments |= {"result.step": self.result.strides[0], "result.direction": self.result.strides[1]}
        arguments |= {"result.batch": self.result.strides[2], "panels": matrix.panels, "factors": matrix.factors}
        arguments |= {"steps": steps, "batch": batch, "width": width, "hidden": matrix.width}
        arguments |= {"depth": steps_for(matrix.width, matrix.precision), "stride": row_bytes(width, matrix.precision)}
        arguments |= {"lengths": lengths[0]} if lengths else {}
        units = directions * -(-batch // cell.rows) * width // matrix.panel
        cycles = (max(batch, 2) * matrix.panels.size / 8 + _GATE_CYCLES * batch * matrix.columns) / target.lanes
        rounds, work = steps * (1 + (self.kind == "GRU, reset first")), steps * batch * matrix.width * matrix.columns
        label = f"{matrix.precision} recurrence"
        return [Launch(label, (recurrent_kernel, cell), arguments, parts_for(_WARM * cycles, units), rounds, work)]


def recurrent_kernel(k: Kernel, cell: Cell) -> None:
    f = k.f
    batch, width, hidden = k.integers("batch", "width", "hidden")
    panels, groups = width // cell.panel, batch.in_parts_of(cell.rows) if cell.rows > 1 else 1
    first, last = k.share(panels * groups * len(cell.backwards))
    starts, listed = f.local(PTR, cell.rows), f.variable(-1)
    with f.loop(first, last) as turn:
        # Every other step goes backwards through the weights, and so starts with those that are still in the cache.
        unit = (k.round & 1).equals(0).select(turn, first + last - 1 - turn)
        step = _Step(k, cell, unit // panels // groups, unit // panels % groups * cell.rows, unit % panels, starts)
        with f.when(listed.value.differs(unit // panels)), f.loop(0, cell.rows) as at:
            listed.value = unit // panels
            row = step.source((step.top + at).at_most(batch - 1))  # the last tile repeats its last row
            if cell.precision != "fp32":
                round_row(k.flag, cell.precision, row, hidden, row := step.rounded + at * k.integer("stride"))
            f.store(starts + at * 8, row)
        step.take()


class _Step:
    def __init__(self, k: Kernel, cell: Cell, direction: Value, top: Value, panel: Value, starts: Value) -> None:
        self.k, self.f, self.cell, self.starts = k, k.f, cell, starts
        self.direction, self.top, self.panel = direction, top, panel
        self.kind, self.gates = F32.by(cell.panel), GATES[cell.kind]
        self.line = 4 * self.kind.lanes
        self.rounded = k.scratch + self.gates * cell.rows * self.line
        self.has_halves = cell.kind == "GRU, reset first"
        self.number = k.round >> 1 if self.has_halves else k.round
        self.is_second_half = (k.round & 1).equals(1)
        self.batch, self.width = k.integers("batch", "width")
        self.first_gate = (direction * (self.width // self.kind.lanes) + panel) * self.gates

    def _state(self, which: Value | int, sequence: Value) -> Value:
        row = (which * len(self.cell.backwards) + self.direction) * self.batch + sequence
        return self.k.pointer("states") + row * self.width * 4

    def source(self, sequence: Value) -> Value:
        """The row that this round multiplies."""
        return self._state(
            self.is_second_half.select(2, self.number & 1) if self.has_halves else self.number & 1, sequence
        )

    def take(self) -> None:
        k, f, cell = self.k, self.f, self.cell
        depth, offset = k.integer("depth"), 0 if cell.precision == "fp32" else HEADER
        # The update gate waits in the next state for the second half.
        first, stop = (
            (self.is_second_half.select(*ends) for ends in ((2, 0), (3, 2))) if self.has_halves else (0, self.gates)
        )
        with f.loop(first, stop) as turn:
            gate = (k.round & 1).equals(0).select(turn, first + stop - 1 - turn)
            weights = k.pointer("panels") + (self.first_gate + gate) * depth * self.line
            sums = k.scratch + gate * (cell.rows * self.line)
            multiply(f, cell.precision, cell.rows, cell.panel, Stretch(self.starts, offset, weights, depth, sums))
        with f.loop(0, (self.batch - self.top).at_most(cell.rows)) as at:
            self._finish(at, self.top + at)

    def _finish(self, at: Value, sequence: Value) -> None:
        k, f, cell, kind, column = self.k, self.f, self.cell, self.kind, self.panel * self.line
        length = steps = k.integer("steps")
        if k.has("lengths"):
            length = f.load(k.pointer("lengths") + sequence * 4, I32).to(I64)
            hand_on_if(k.flag, (length < 1) | (length > steps))
            length = length.at_most(steps)
        is_going = self.number < length
        is_backwards = self.direction.equals(0).select(*(int(cell.backwards[end]) for end in (0, -1))).equals(1)
        time = (is_going & is_backwards).select(length - 1 - self.number, self.number)
        shares = k.pointer("shares") + (time * k.integer("shares.step") + sequence * k.integer("shares.batch"))
        before, after, spare = (self._state(x, sequence) + column for x in (self.number & 1, ~self.number & 1, 2))
        result = k.pointer("result") + (time * k.integer("result.step") + sequence * k.integer("result.batch"))
        result += self.direction * k.integer("result.direction") + column
        state = f.load(before, kind)

        def own(gate: int) -> Value:
            sums = f.load(k.scratch + (gate * cell.rows + at) * self.line, I32.by(kind.lanes))
            factors = k.pointer("factors") + (self.first_gate + gate) * (3 * self.line)
            return restored(sums, cell.precision, f.load(self.starts + at * 8, PTR), factors, cell.panel)

        def given(gate: int) -> Value:
            return f.load(shares + (self.first_gate + gate) * self.line, kind)

        def activated(gate: int) -> Value:
            """The sigmoid, by way of tanh: its tails are less exact, which no gate feels."""
            return tanh((given(gate) + own(gate)) * 0.5).multiply_add(0.5, 0.5)

        def keep(new: Value) -> None:
            hand_on_if(k.flag, new.differs(new))  # ONNX does not say what a gate makes of a NaN
            f.store(after, is_going.select(new, state))
            f.store(result, is_going.select(new, 0))

        if cell.kind == "LSTM":
            old = f.load(spare, kind)
            memory = activated(2).multiply_add(old, activated(0) * tanh(given(3) + own(3)))
            f.store(spare, is_going.select(memory, old))
            keep(activated(1) * tanh(memory))
        elif cell.kind == "GRU":
            bias = f.load(k.pointer("bias") + (self.direction * self.width * 4 + column), kind)
            candidate = tanh(activated(1).multiply_add(own(2) + bias, given(2)))
            keep(activated(0).multiply_add(state - candidate, candidate))
        elif self.has_halves:
            with f.when(~self.is_second_half):
                f.store(after, activated(0))
                f.store(spare, activated(1) * state)
            with f.when(self.is_second_half):
                candidate = tanh(given(2) + own(2))
                keep(f.load(after, kind).multiply_add(state - candidate, candidate))
        else:
            total = given(0) + own(0)
            keep(tanh(total) if cell.kind == "Tanh" else total.at_least(0))

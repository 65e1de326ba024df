"""What passes between an operation, its kernel and the threads that run it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from hotlap.native.codegen.builder import I32, I64, PTR, Function, Operand, Type, Value
from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.views import Buffer, View

WORKSPACE = 1
"""The base whose first word a kernel sets to hand the call on."""
SCRATCH_BYTES = 1 << 20
_WORK_OF_A_PART = 2000
"""In cycles: about twice what it costs to hand a part to another thread."""

Arguments = dict[str, int | View | Buffer]


@dataclass(slots=True)
class Launch:
    """One kernel, run in parts that threads share. A launch starts when the one before it has ended."""

    label: str
    kernel: tuple[Hashable, ...]
    """A function that takes a `Kernel`, followed by its options."""
    arguments: Arguments
    parts: int = 1
    """The most that are worth making."""
    rounds: int = 1
    multiply_adds: int = 0


def parts_for(cycles: float, units: int) -> int:
    return max(1, min(units, int(cycles / _WORK_OF_A_PART)))


@dataclass(eq=False)
class Operation:
    inputs: list[View]
    result: View
    tokens: "Tokens | None" = field(default=None, kw_only=True)
    """Set when only some rows of the result are needed."""

    def launches(self, target: InstructionSet) -> list[Launch]:
        raise NotImplementedError


@dataclass(frozen=True)
class Tokens:
    """The first so many of each sequence in a batch, decided as the call runs."""

    batch: int
    length: int
    longest: int
    """What no sequence's count exceeds."""
    lengths: View
    """float32, one for each sequence."""
    rows: View
    """int32: how many there are, and then each one's row in the batch."""


class Kernel:
    """The inside of a launch."""

    def __init__(self, f: Function, names: tuple[str, ...]) -> None:
        self.f, self.target, self._places = f, f.target, {name: 16 * at for at, name in enumerate(names)}
        self._words, self.bases, self.scratch, self._part, self._parts, self.threads, self.round = f.parameters(
            PTR, PTR, PTR, I64, I64, I64, I64
        )
        self.flag = f.load(self.bases + 8 * WORKSPACE, PTR)

    def has(self, name: str) -> bool:
        return name in self._places

    def words_from(self, name: str) -> Value:
        return self._words + self._places[name]

    def integer(self, name: str) -> Value:
        return self.f.load(self._words + (self._places[name] + 8), I64)

    def integers(self, *names: str) -> list[Value]:
        return [self.integer(name) for name in names]

    def pointer(self, name: str) -> Value:
        base = self.f.load(self._words + self._places[name], I64)
        return self.f.load(self.bases + base * 8, PTR) + self.integer(name)

    def share(self, units: Value) -> tuple[Value, Value]:
        """This part's range."""
        return units * self._part // self._parts, units * (self._part + 1) // self._parts

    def rows(self) -> tuple[Value, Callable[[Operand], Value]]:
        """How many rows to compute, and the place of each: those in the list "tokens", or else all "rows"."""
        f = self.f
        if not self.has("tokens"):
            return self.integer("rows"), lambda at: f.value(at, I64)
        listed = self.pointer("tokens")
        return f.load(listed, I32).to(I64), lambda at: f.load(listed + (at + 1) * 4, I32).to(I64)


def any_lane(condition: Value) -> Value:
    if not condition.type.lanes:
        return condition
    bits = Type(f"i{condition.type.lanes}")
    return condition.f.emit(bits, f"bitcast {condition} to {bits}").differs(0)


def hand_on_if(flag: Value, condition: Value) -> None:
    """The call's results are then thrown away, but it runs to its end and must stay within its buffers."""
    with flag.f.when(any_lane(condition)):
        flag.f.store(flag, 1)


def launched(f: Function, names: tuple[str, ...], write: Any, *options: Hashable) -> None:
    write(Kernel(f, names), *options)

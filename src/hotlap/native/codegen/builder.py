"""Writing an LLVM function with Python's operators and `with` blocks.

It writes LLVM's text directly: llvmlite's own builder takes longer than the compilation, and a plan compiles as it
loads. A vector may have any number of lanes, and LLVM splits it into the target's registers.
"""

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Union

from hotlap.native.codegen.targets import InstructionSet

_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "float": 32, "double": 64, "ptr": 64}


class Type(NamedTuple):
    element: str
    lanes: int = 0
    """0 for a scalar."""

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    def by(self, lanes: int) -> "Type":
        return Type(self.element, lanes)

    @property
    def size(self) -> int:
        """Of one element, in bytes."""
        return _BITS[self.element] // 8

    @property
    def suffix(self) -> str:
        """As in an intrinsic's name."""
        return f"v{self.lanes}" * bool(self.lanes) + ("f32" if self.element == "float" else self.element)


BIT, I8, I16, I32, I64, F32, PTR, VOID = map(Type, ("i1", "i8", "i16", "i32", "i64", "float", "ptr", "void"))
F64 = Type("double")
"""Only for loads, stores, arithmetic and comparisons."""

Operand = Union["Value", int, float]
Emitter = tuple[Hashable, ...]
"""A Python function that fills in a `Function`, followed by the options that it takes. Equal ones compile once."""


def _arithmetic(for_integers: str, for_floats: str = "", swapped: bool = False) -> Callable[..., "Value"]:
    def method(self: "Value", other: Operand) -> "Value":
        f = self.f
        if self.type.element == "ptr" and for_integers == "add":
            return f.emit(PTR, f"getelementptr i8, {self}, {f.value(other, I64)}")
        left, right = f.alike(self, other)[:: -1 if swapped else 1]
        opcode = for_floats if left.type.element in ("float", "double") else for_integers
        result = BIT.by(left.type.lanes) if "cmp" in opcode else left.type
        return f.emit(result, f"{opcode} {left}, {right.name}")

    return method


class Value:
    """Adding to a pointer moves it by bytes. `//` and `%` are for numbers that are not negative."""

    __slots__ = ("f", "name", "type")

    def __init__(self, f: "Function", type: Type, name: str) -> None:
        self.f, self.type, self.name = f, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A kernel's value is known only when it runs: use `when` or `select`.")

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__ = _arithmetic("icmp slt", "fcmp olt"), _arithmetic("icmp sle", "fcmp ole")
    __gt__, __ge__ = _arithmetic("icmp sgt", "fcmp ogt"), _arithmetic("icmp sge", "fcmp oge")
    equals, differs = _arithmetic("icmp eq", "fcmp oeq"), _arithmetic("icmp ne", "fcmp une")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __neg__(self) -> "Value":
        return self.f.emit(self.type, f"fneg {self}") if self.type.element == "float" else 0 - self

    def __abs__(self) -> "Value":
        return self.unary("fabs") if self.type.element == "float" else self.at_least(-self)

    def unary(self, name: str) -> "Value":
        return self.f.intrinsic(f"llvm.{name}.{self.type.suffix}", self.type, self)

    def select(self, if_true: Operand, if_false: Operand) -> "Value":
        one, other = self.f.alike(if_true, if_false, self.type.lanes)
        return self.f.emit(one.type, f"select {self}, {one}, {other}")

    def at_least(self, other: Operand) -> "Value":
        """It keeps its own NaN, and passes over the other's. So does `at_most`."""
        return (self < other).select(other, self)

    def at_most(self, other: Operand) -> "Value":
        return (self > other).select(other, self)

    def multiply_add(self, factor: Operand, term: Operand) -> "Value":
        lanes = max(each.type.lanes for each in (self, factor, term) if isinstance(each, Value))
        kind = F32.by(lanes)
        return self.f.intrinsic(
            f"llvm.fmuladd.{kind.suffix}", kind, *(self.f.value(x, kind) for x in (self, factor, term))
        )

    def in_parts_of(self, size: Operand) -> "Value":
        """How many parts of this size it takes."""
        return (self + size - 1) // size

    def to(self, element: Type) -> "Value":
        """The same number in another type."""
        old, new = self.type.element, element.element
        if old == new:
            return self
        if new == "i1":
            return self.differs(0)
        if "float" in (old, new):
            opcode = "fptosi" if old == "float" else "uitofp" if old == "i1" else "sitofp"
        elif "ptr" in (old, new):
            opcode = "ptrtoint" if old == "ptr" else "inttoptr"
        else:
            opcode = "trunc" if _BITS[new] < _BITS[old] else "zext" if old == "i1" else "sext"
        result = element.by(self.type.lanes)
        return self.f.emit(result, f"{opcode} {self} to {result}")

    def bits_as(self, element: Type) -> "Value":
        result = element.by(self.type.lanes * self.type.size // element.size)
        return self.f.emit(result, f"bitcast {self} to {result}")

    def shuffled(self, places: Sequence[int], other: "Value | None" = None) -> "Value":
        """Lanes of this vector followed by the other's."""
        mask = ", ".join(f"i32 {at}" for at in places)
        second = f"{self.type} poison" if other is None else other
        return self.f.emit(self.type.by(len(places)), f"shufflevector {self}, {second}, {I32.by(len(places))} <{mask}>")

    def lane(self, at: int) -> "Value":
        return self.f.emit(self.type.by(0), f"extractelement {self}, i32 {at}")

    def folded(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """All lanes combined into a scalar. Their number is a power of two."""
        value = self
        while (half := value.type.lanes // 2) > 0:
            value = combine(value.shuffled(range(half)), value.shuffled(range(half, 2 * half)))
        return value.lane(0)


def joined(parts: Sequence[Value]) -> Value:
    """Vectors end to end. Their number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    first, second = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return first.shuffled(range(2 * first.type.lanes), second)


def each_folded(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """A vector of what each one's `folded` gives. Their number is a power of two, and at most that of their lanes."""
    count, values = len(vectors), list(vectors)
    while len(values) > 1:
        places = range(2 * values[0].type.lanes)
        pairs = zip(values[::2], values[1::2], strict=True)
        values = [combine(one.shuffled(places[::2], other), one.shuffled(places[1::2], other)) for one, other in pairs]
    (value,) = values
    while len(places := range(value.type.lanes)) > count:
        value = combine(value.shuffled(places[::2]), value.shuffled(places[1::2]))
    return value


class Variable:
    def __init__(self, f: "Function", initial: Value) -> None:
        self._f, self._type, self._place = f, initial.type, f.local(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._f.emit(self._type, f"load {self._type}, {self._place}")

    @value.setter
    def value(self, new: Operand) -> None:
        self._f.statement(f"store {self._f.value(new, self._type)}, {self._place}")


class Function:
    """Every function returns an i64, which is 0 unless it says otherwise."""

    def __init__(self, target: InstructionSet, symbol_of: Callable[[Emitter], str]) -> None:
        self.target, self._symbol_of = target, symbol_of
        self.declarations: dict[str, str] = {}
        self._parameters: list[Value] = []
        self._locals: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def text(self, symbol: str) -> str:
        width = 32 * self.target.lanes
        head = f"define i64 @{symbol}({', '.join(map(str, self._parameters))}) nounwind"
        head += f' "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}" "probe-stack"="inline-asm" {{'
        return "\n".join([head, *self._locals, *self._lines, "ret i64 0", "}"])

    def _name(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def parameters(self, *types: Type) -> list[Value]:
        self._parameters = [Value(self, each, self._name()) for each in types]
        return self._parameters

    def emit(self, type: Type, text: str) -> Value:
        name = self._name()
        self._lines.append(f"{name} = {text}")
        return Value(self, type, name)

    def statement(self, text: str) -> None:
        self._lines.append(text)

    # Values

    def value(self, given: Operand, type: Type) -> Value:
        """A number as a constant, and a scalar in every lane."""
        if isinstance(given, Value):
            if given.type.lanes or not type.lanes:
                return given
            one = self.emit(given.type.by(1), f"insertelement {given.type.by(1)} poison, {given}, i32 0")
            return one.shuffled([0] * type.lanes)
        if type.element == "float":  # LLVM spells a float as the double that equals it
            text = "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", given))).hex()
        elif type.element == "double":
            text = "0x" + struct.pack(">d", given).hex()
        else:
            text = "null" if type.element == "ptr" else str(int(given))
        return Value(self, type, f"splat ({type.element} {text})" if type.lanes else text)

    def alike(self, one: Operand, other: Operand, lanes: int = 0) -> tuple[Value, Value]:
        types = [each.type for each in (one, other) if isinstance(each, Value)] or [I64]
        kind = types[0].by(max(lanes, *(each.lanes for each in types)))
        return self.value(one, kind), self.value(other, kind)

    def counting(self, type: Type) -> Value:
        """0, 1, 2 and so on."""
        return self.constants(type, range(type.lanes))

    def constants(self, type: Type, numbers: Sequence[int]) -> Value:
        return Value(self, type.by(len(numbers)), f"<{', '.join(f'{type.element} {each}' for each in numbers)}>")

    def first_lanes(self, count: Value, lanes: int) -> Value:
        return self.counting(I32.by(lanes)) < count.at_most(lanes).to(I32)

    def variable(self, initial: Operand, type: Type = I64) -> Variable:
        return Variable(self, self.value(initial, type))

    def local(self, type: Type, count: int = 1) -> Value:
        name = self._name()
        self._locals.append(f"{name} = alloca {type}, i32 {count}")
        return Value(self, PTR, name)

    # Memory. Where a mask is false, nothing is touched, and a load gives 0.

    def load(self, address: Value, type: Type, mask: Value | None = None) -> Value:
        if mask is None:
            return self.emit(type, f"load {type}, {address}, align 1")
        name = f"llvm.masked.load.{type.suffix}.p0"
        return self.intrinsic(name, type, address, self.value(1, I32), mask, self.value(0, type))

    def gather(self, address: Value, stride: Value, type: Type, mask: Value | None = None) -> Value:
        places = self.emit(
            PTR.by(type.lanes), f"getelementptr i8, {address}, {self.counting(I64.by(type.lanes)) * stride}"
        )
        mask = self.value(1, BIT.by(type.lanes)) if mask is None else mask
        name = f"llvm.masked.gather.{type.suffix}.v{type.lanes}p0"
        return self.intrinsic(name, type, places, self.value(1, I32), mask, self.value(0, type))

    def store(self, address: Value, value: Operand, mask: Value | None = None) -> None:
        value = self.value(value, I64)
        if mask is None:
            self.statement(f"store {value}, {address}, align 1")
        else:
            self.intrinsic(f"llvm.masked.store.{value.type.suffix}.p0", VOID, value, address, self.value(1, I32), mask)

    def prefetch(self, address: Value) -> None:
        """Into the second-level cache. It never faults, whatever the address."""
        self.intrinsic("llvm.prefetch.p0", VOID, address, *(self.value(x, I32) for x in (0, 2, 1)))

    # Calls

    def intrinsic(self, name: str, result: Type, *arguments: Value) -> Value:
        self.declarations[name] = f"declare {result} @{name}({', '.join(str(each.type) for each in arguments)})"
        return self.call_address(f"@{name}", result, *arguments)

    def call(self, emitter: Emitter, *arguments: Operand) -> Value:
        """Python's numbers go as i64."""
        return self.intrinsic(self._symbol_of(emitter), I64, *(self.value(each, I64) for each in arguments))

    def call_address(self, address: str, result: Type, *arguments: Value) -> Value:
        text = f"call {result} {address}({', '.join(map(str, arguments))})"
        if result != VOID:
            return self.emit(result, text)
        self.statement(text)
        return Value(self, VOID, "")

    # Control

    def _go(self, label: str, then: str) -> None:
        self._lines += [f"br label {label}", f"{then[1:]}:"]

    def _branch(self, condition: Value, if_true: str, if_false: str, then: str) -> None:
        self._lines += [f"br {condition}, label {if_true}, label {if_false}", f"{then[1:]}:"]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        inside, after = self._name(), self._name()
        self._branch(condition, inside, after, inside)
        yield
        self._go(after, after)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        inside, after, counter = self._name(), self._name(), self.variable(start)
        self._branch(counter.value < stop, inside, after, inside)
        yield (now := counter.value)
        counter.value = following = now + step
        self._branch(following < stop, inside, after, after)

    @contextmanager
    def forever(self) -> Iterator[Callable[[Value], None]]:
        """It gives a function that leaves the loop if its condition holds."""
        inside, after = self._name(), self._name()

        def leave_if(condition: Value) -> None:
            self._branch(condition, after, staying := self._name(), staying)

        self._go(inside, inside)
        yield leave_if
        self._go(inside, after)

    def vectors(self, start: Operand, stop: Value, lanes: int, whole: bool = False) -> Iterator[tuple[Value, Any]]:
        """For a `for` statement, whose body is written once for whole vectors and once, with a mask, for the rest."""
        end = stop if whole else stop - (stop - start) % lanes
        with self.loop(start, end, lanes) as at:
            yield at, None
        if not whole:
            with self.when(end < stop):
                yield end, self.first_lanes(stop - end, lanes)

    def leave(self, result: Operand = 0) -> None:
        self._lines += [f"ret {self.value(result, I64)}", f"{self._name()[1:]}:"]

"""An expression's steps as vector instructions."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Literal

from hotlap.native.codegen.builder import BIT, F32, I8, I16, I32, I64, Type, Value, joined
from hotlap.native.expressions import Expression, number
from hotlap.native.kernels.launch import hand_on_if
from hotlap.native.views import ITEM_SIZES

IN_REGISTERS = {"float32": F32, "int64": I64, "int32": I32, "int16": I16, "uint8": I8, "bool": BIT}
ROUNDER = 1.5 * 2**23
"""Adding it to a small float leaves the nearest integer in the low bits."""
LOWEST = -3.4028234663852886e38

Walk = Literal["dense", "same", "strided"]
"""How an operand's elements lie along the lanes of a vector."""

# Minimax fits, lowest power first. The ratios are x P(x²) / Q(x²), up to where the function reaches 1.
_POWER_OF_TWO = (1, 0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727)  # within 1e-7 on [-1/2, 1/2]
_ROUGH_POWER_OF_TWO = (1, 0.6932829, 0.24221098, 0.05500893)  # 1e-4
_ERF = (
    4.0,
    (1.1283791, 0.18966748, 0.052668173, 0.0037383747, 0.00028506297, 2.066475e-06),
    (1, 0.5014212, 0.11381923, 0.014914335, 0.0011573833, 3.8270027e-05),
)  # 4e-7
_ROUGH_ERF = (3.35, (1.1283772, 0.15474483, 0.04312683, 0.0007446272), (1, 0.47048497, 0.09494953, 0.009254763))  # 3e-6
_TANH = (
    9.3,
    (1, 0.13381027, 0.00349559, 2.060911e-05, 1.33548e-08),
    (1, 0.46714342, 0.02587699, 0.00032856376, 7.7765736e-07),
)  # 3e-7
_LN2_HIGH = 0.693359375  # its few bits keep a product with the exponent exact


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.multiply_add(coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = result.multiply_add(x, coefficient)
    return result


def _saturating(x: Value, limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Value:
    """Each fit ends just over 1 and is cut there, so that GELU of a large negative number is exactly 0."""
    x = x.at_least(-limit).at_most(limit)
    square = x * x
    return (x * _polynomial(square, numerator) / _polynomial(square, denominator)).at_least(-1).at_most(1)


def tanh(x: Value) -> Value:
    return _saturating(x, *_TANH)


def exp(x: Value) -> Value:
    x = x.at_least(-104).at_most(89)
    rounded = x.multiply_add(1 / math.log(2), ROUNDER)
    whole = rounded - ROUNDER
    rest = whole.multiply_add(_LN2_HIGH - math.log(2), whole.multiply_add(-_LN2_HIGH, x))
    result = _polynomial(rest, [factor / math.log(2) ** power for power, factor in enumerate(_POWER_OF_TWO)])
    exponent = rounded.bits_as(I32) - 0x4B400000
    half = exponent >> 1
    for part in (half, exponent - half):  # in two, to reach infinity and the subnormal numbers
        result *= ((part + 127) << 23).bits_as(F32)
    return result


def softmax_weight(x: Value, is_rough: bool) -> Value:
    """exp of a number up to 0. One that would be lost in any sum gives 0, since subnormal products are slow."""
    f, lanes = x.f, x.f.target.lanes
    powers = (x * (1 / math.log(2))).at_least(-100)
    coefficients = _ROUGH_POWER_OF_TWO if is_rough else _POWER_OF_TWO
    if lanes == 16:  # AVX-512 rounds, and scales by a power of two, in one instruction each
        parts = []
        for start in range(0, x.type.lanes, lanes):
            part, rest = powers.shuffled(range(start, start + lanes)), (f.value(-1, I16), f.value(4, I32))
            whole = part.unary("roundeven")
            fraction = _polynomial(part - whole, coefficients)
            parts.append(f.intrinsic("llvm.x86.avx512.mask.scalef.ps.512", part.type, fraction, whole, fraction, *rest))
        weight = joined(parts)
    else:
        rounded = powers + (ROUNDER + 127)
        weight = _polynomial(powers - (rounded - (ROUNDER + 127)), coefficients) * (rounded.bits_as(I32) << 23).bits_as(
            F32
        )
    return weight if is_rough else (powers < -80).select(0, weight)


def sigmoid(x: Value) -> Value:
    return 1 / (exp(-x) + 1)


def log(x: Value) -> Value:
    """Twice the inverse tanh of (m - 1) / (m + 1), for the mantissa m within a factor of √2 from 1."""
    is_tiny = x < 1e-30  # subnormal numbers have no exponent to read
    bits = is_tiny.select(x * 2.0**64, x).bits_as(I32)
    exponent = (bits - 0x3F3504F3) >> 23
    mantissa = (bits - (exponent << 23)).bits_as(F32)
    ratio = (mantissa - 1) / (mantissa + 1)
    whole = exponent.to(F32) - is_tiny.to(F32) * 64
    result = whole.multiply_add(math.log(2), ratio * _polynomial(ratio * ratio, [2 / n for n in range(1, 11, 2)]))
    return (x > 0).select((x < math.inf).select(result, x), x.equals(0).select(-math.inf, x * math.nan))


def softplus(x: Value) -> Value:
    small = exp(-abs(x))
    rounded = small + 1
    return x.at_least(0) + rounded.equals(1).select(small, log(rounded) * small / (rounded - 1))


def _extreme(choose: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    def either_nan(left: Value, right: Value) -> Value:
        chosen = choose(left, right)
        return right.differs(right).select(right, chosen) if left.type.element == "float" else chosen

    return either_nan


OPERATIONS: dict[str, Callable[..., Value]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.truediv, "Neg": operator.neg,
    "Abs": abs, "Min": _extreme(Value.at_most), "Max": _extreme(Value.at_least), "Equal": Value.equals,
    "Less": operator.lt, "LessOrEqual": operator.le, "Greater": operator.gt, "GreaterOrEqual": operator.ge,
    "And": operator.and_, "Or": operator.or_, "Xor": operator.xor, "Not": operator.invert, "Where": Value.select,
    "Exp": exp, "Tanh": tanh, "Sigmoid": sigmoid, "Relu": lambda x: x.at_least(0), "IsNaN": lambda x: x.differs(x),
    "Erf": lambda x: _saturating(x, *_ERF), "RoughErf": lambda x: _saturating(x, *_ROUGH_ERF),
    "Log": log, "Softplus": softplus,
    "Sqrt": lambda x: x.unary("sqrt"), "Floor": lambda x: x.unary("floor"), "Ceil": lambda x: x.unary("ceil"),
}  # fmt: skip


def walk_of(stride: int, dtype: str) -> Walk:
    return "dense" if stride == ITEM_SIZES[dtype] else "strided" if stride else "same"


def read(address: Value, dtype: str, lanes: int, walk: Walk, mask: Value | None, stride: Value | None = None) -> Value:
    f, kind = address.f, _in_memory(dtype).by(lanes)
    if walk == "same":
        value = f.value(f.load(address, kind.by(0)), kind)
    else:
        value = (
            f.load(address, kind, mask) if stride is None or walk == "dense" else f.gather(address, stride, kind, mask)
        )
    return value.to(IN_REGISTERS[dtype])


def write(address: Value, value: Value, mask: Value | None = None) -> None:
    address.f.store(address, value.to(I8) if value.type.element == "i1" else value, mask)


def _in_memory(dtype: str) -> Type:
    return I8 if dtype == "bool" else IN_REGISTERS[dtype]


class Evaluation:
    """Steps are computed when first asked for, once each."""

    def __init__(
        self,
        expression: Expression,
        lanes: int,
        flag: Value,
        operand: Callable[[int], Value],
        mask: Value | None = None,
        known: dict[int, Value] | None = None,
    ) -> None:
        """`operand` reads an input. Lanes outside `mask` hold no data."""
        self._expression, self._lanes, self._flag, self._operand, self._mask = expression, lanes, flag, operand, mask
        self.known = dict(known or {})

    def result(self) -> Value:
        return self.step(len(self._expression) - 1)

    def step(self, at: int) -> Value:
        if at not in self.known:
            self.known[at] = self._computed(at)
        return self.known[at]

    def _computed(self, at: int) -> Value:
        step = self._expression[at]
        kind = IN_REGISTERS[step.dtype].by(self._lanes)
        if step.op == "constant":
            return self._flag.f.value(number(step), kind)
        if step.op == "input":
            value = self._operand(int(step.detail))
        elif step.op == "Require":
            self.require(value := self.step(step.sources[0]))
        elif step.op == "Cast":
            value = self.step(step.sources[0])
            value = value.to(I32) & 255 if self._expression[step.sources[0]].dtype == "uint8" else value
            if value.type.element == "float" and step.dtype.startswith("int"):
                self.require(fits := abs(value) < 2.0 ** (8 * kind.size - 1))  # CPUs differ beyond that
                value = fits.select(value, 0)
            value = value.to(kind)
        else:
            value = OPERATIONS[step.op](*map(self.step, step.sources))
        if value.type != kind:
            raise TypeError(f"{step.op} gives {value.type}, not {kind}")
        return value

    def require(self, condition: Value) -> None:
        hand_on_if(self._flag, ~condition if self._mask is None else ~condition & self._mask)

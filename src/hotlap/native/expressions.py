"""Fused elementwise arithmetic, with sums and extremes along one axis, as plain data."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hotlap.native.views import Unsupported, without_repeats

T = TypeVar("T")


class Step(NamedTuple):
    op: str
    """ONNX's name, "input", "constant", or one of REDUCTIONS."""
    dtype: str
    sources: tuple[int, ...] = ()
    """Earlier steps."""
    detail: str = ""
    """An input's number or a constant's value, as text so that NaN equals itself."""


Expression = tuple[Step, ...]
"""Its value is the last step's."""

REDUCTIONS = ("ReduceSum", "ReduceMean", "ReduceMax")


def _divide(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if left.dtype.kind == "f":
        return left / right
    if not right.all():
        raise Unsupported("an integer is divided by zero")
    return (left - np.fmod(left, right)) // right


EXACT: dict[str, Callable[..., Any]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": _divide, "Neg": np.negative, "Abs": np.abs,
    "Sqrt": np.sqrt, "Floor": np.floor, "Ceil": np.ceil, "Min": np.minimum, "Max": np.maximum, "Equal": np.equal,
    "Less": np.less, "LessOrEqual": np.less_equal, "Greater": np.greater, "GreaterOrEqual": np.greater_equal,
    "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor, "Not": np.logical_not, "IsNaN": np.isnan,
    "Where": np.where, "Cast": np.asarray,
}  # fmt: skip
"""What NumPy computes to the same bits as any runtime."""


def number(step: Step) -> float:
    return float(step.detail) if step.dtype == "float32" else int(step.detail)


def fold(expression: Expression, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """The value of an expression of EXACT steps. What only repeats along an axis is computed once."""
    values: list[Any] = []
    for step in expression:
        if step.op == "input":
            values.append(without_repeats(inputs[int(step.detail)]))
        else:
            value = number(step) if step.op == "constant" else EXACT[step.op](*[values[at] for at in step.sources])
            values.append(np.asarray(value, step.dtype))
    result = values[-1]
    if result.dtype == bool and result.size > 1 and result.all():  # exporters spell "no mask" so
        result = np.broadcast_to(True, result.shape)
    if all(all(each.strides) for each in inputs):
        return result
    return np.broadcast_to(result, np.broadcast_shapes(result.shape, *(each.shape for each in inputs)))


class Formula:
    """An expression as it is written. Each method adds a step, and returns its place."""

    def __init__(self, start: Expression = ()) -> None:
        self.expression = start

    @property
    def last(self) -> int:
        return len(self.expression) - 1

    def step(self, op: str, *sources: int, dtype: str = "float32", detail: object = "") -> int:
        self.expression += (Step(op, dtype, sources, str(detail)),)
        return self.last

    def input(self, number: int) -> int:
        return self.step("input", detail=number)

    def constant(self, value: float) -> int:
        return self.step("constant", detail=value)

    def test(self, op: str, source: int, value: float) -> int:
        return self.step(op, source, self.constant(value), dtype="bool")


def of_two(op: str) -> Expression:
    formula = Formula()
    formula.step(op, formula.input(0), formula.input(1))
    return formula.expression


def part_of(expression: Expression, root: int, inputs: Sequence[T]) -> tuple[Expression, list[T]]:
    """The expression for one of its steps alone, and the inputs that this reads."""
    needed = {root}
    for at in range(root, -1, -1):
        needed.update(expression[at].sources if at in needed else ())
    places, used = {old: new for new, old in enumerate(sorted(needed))}, list[T]()
    steps = []
    for step in map(expression.__getitem__, places):
        if step.op == "input":
            used.append(inputs[int(step.detail)])
        detail = str(len(used) - 1) if step.op == "input" else step.detail
        steps.append(Step(step.op, step.dtype, tuple([places[at] for at in step.sources]), detail))
    return tuple(steps), used

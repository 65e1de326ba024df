"""The node of a tree ensemble."""

import numpy as np

from hotlap.native.expressions import Expression, Formula
from hotlap.native.forest import Forest, Layout
from hotlap.native.kernels.trees import AGGREGATES, Encode, Finish, Totals, method_for
from hotlap.native.lowering import Loader, Traced
from hotlap.native.movement import gather
from hotlap.native.trace import Tensor, Trace
from hotlap.native.views import Unsupported, View


def _logistic(f: Formula, x: int) -> None:
    """ONNX Runtime takes a small probability from 1, and so rounds it coarsely."""
    large = f.step("Sigmoid", f.step("Abs", x))
    f.step("Where", f.test("Less", x, 0), f.step("Sub", f.constant(1), large), large)


def _softmax(f: Formula, x: int, skips_zeros: bool = False) -> None:
    weights = f.step("Exp", f.step("Sub", x, f.step("ReduceMax", x)))
    if skips_zeros:
        weights = f.step("Where", f.test("Greater", f.step("Abs", x), 1e-7), weights, f.constant(0))
    f.step("Div", weights, f.step("ReduceSum", weights))


TRANSFORMS = {"LOGISTIC": _logistic, "SOFTMAX": _softmax, "SOFTMAX_ZERO": lambda f, x: _softmax(f, x, True)}


def _transform(name: str) -> Expression:
    formula = Formula()
    TRANSFORMS[name](formula, formula.input(0))
    return formula.expression


def _whole_or_nan() -> Expression:
    f = Formula()
    has_fraction = f.step("Less", f.step("Floor", x := f.input(0)), x, dtype="bool")
    f.step("Require", f.step("Not", has_fraction, dtype="bool"), dtype="bool")
    return f.expression


def trees_node(
    load: Loader,
    weights: list[str],
    aggregate: str,
    transform: str,
    result_dtype: str,
    scores: str = "scores",
    choice: str = "",
    labels: list[int] | None = None,
    categories: list[int] | None = None,
) -> Traced:
    """`weights` names the tables of a `Forest`. `scores` and a classifier's `choice` are rules of `Finish`.

    A call is handed on if one of the features in `categories` has a fraction.
    """
    forest = Forest(*map(load.tensor, weights))
    layout, floats, targets = Layout(forest, load.target.lanes), forest.base.dtype.name, len(forest.base)
    choices = {"": 0, "highest": targets, "over 0": 2, "over 0.5": 2}
    has_rules = scores in ("scores", "from 0", "from 1") and choices.get(choice) == len(labels or ())
    if not has_rules or aggregate not in AGGREGATES or result_dtype not in ("float32", floats):
        raise ValueError("the settings of the trees do not fit their tables")
    base, named = View.of(forest.base), [View.of(np.array(labels, np.int64).reshape(-1))] if labels else []
    divisor, keys = len(forest.targets) if aggregate == "AVERAGE" else 1, forest.cuts.dtype.name
    expression, separate = transform != "NONE" and _transform(transform), targets if layout.width == 1 else 1

    def traced(trace: Trace, tensor: Tensor) -> list[View]:
        x = trace.view(tensor)
        x = trace.reshaped(x, (1, *x.shape)) if x.ndim == 1 else x
        if x.dtype != floats or x.ndim != 2 or x.shape[1] < layout.features:
            raise Unsupported(f"trees on {layout.features} features of {floats} are given {x.dtype} of {x.shape}")
        if categories:
            trace.mapped(_whole_or_nan(), [trace.view(gather(trace, x, np.array(categories, np.int64), 1))])
        method, block = method_for(layout, rows := x.shape[0], load.target)
        columns, blocks = method.columns, -(-rows // block)
        encoded = View.new("uint8" if method is layout.scan else keys, (blocks, columns.table.shape[0], block))
        totals = View.new(floats, (blocks, separate, block, layout.width))
        trace.add(Totals([trace.add(Encode([x], encoded, columns))], totals, layout, method, aggregate))
        chosen = [
            trace.add(Finish([totals, base, each], View.new("int64", (rows,)), choice, divisor)) for each in named
        ]
        result = View.new(result_dtype, (rows, targets if scores == "scores" else 2))
        trace.add(Finish([totals, base], result, scores, divisor))
        return [*chosen, trace.mapped(expression, [result], [1]) if expression else result]

    return traced

"""The limits of a route and of a module, as nodes that raise. Route states the same limits for calls through hotlap."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from hotlap.model.signature import EXACT_INTEGERS, ValueSpec, is_float
from hotlap.plans.axes import describe, limited_axes
from hotlap.plans.export.refusals import Inexpressible, Refusals
from hotlap.plans.route import Route, setting_digest

_GUESSES = (*range(257), *range(-1, -129, -1))
_NARROW = 8  # a setting of so few values is quick to hash


def limit_shapes(graph: Refusals, route: Route, interface: Mapping[str, Any] | None) -> None:
    limited = limited_axes(route, interface)
    for name, axes in list(limited.items()):
        declared = graph.spec(name).shape
        if declared is not None and all(
            isinstance(size, int) and axis.takes(size) and not axis.name
            for size, axis in zip(declared, axes, strict=False)
        ):
            del limited[name]  # the runtime refuses every other shape by itself
    if not limited:
        return
    shapes = []
    for name, axes in limited.items():
        shape = graph.add("Shape", graph.read(graph.spec(name)))
        has_rank = graph.spec(name).shape is not None
        shapes.append(shape if has_rank else graph.add("Reshape", shape, np.array([len(axes)])))
    sizes = shapes[0] if len(shapes) == 1 else graph.add("Concat", *shapes, axis=0)
    axes = [axis for each in limited.values() for axis in each]
    lows, highs = np.array([[axis.low for axis in axes], [axis.high for axis in axes]], np.int64)
    outside = [graph.add("Less", sizes, lows), graph.add("Less", highs, sizes)]
    names = [axis.name for axis in axes]
    firsts = [names.index(name) if name else at for at, name in enumerate(names)]
    if len(set(firsts)) < len(firsts):
        outside.append(graph.add("Not", graph.add("Equal", sizes, graph.add("Gather", sizes, np.array(firsts)))))
    faults = [graph.any_of(*outside)]
    for at, axis in enumerate(axes):
        if len(axis.only) > 1:
            matches = graph.count(graph.add("Equal", graph.add("Gather", sizes, np.array([at])), np.array(axis.only)))
            faults.append(graph.add("Less", matches, np.int64(1)))
    graph.refuse(f"this model was checked only for the shapes {describe(limited)}", *faults)


def limit_values(graph: Refusals, route: Route, finite_inputs: Sequence[str]) -> None:
    largest = float(np.finfo(np.float32).max)
    route = replace(route, bounds={name: [-largest, largest, 0.0] for name in finite_inputs} | route.bounds)
    for name in route.bounds:
        _bound(graph, route, graph.spec(name))
    for name, switch in route.switches.items():
        _pin(graph, graph.spec(name), switch["width"], set(switch["seen"]))
    if route.checks:
        passed = graph.read(graph.signature.with_checks().outputs[-1])
        why = "this call reaches an index, a value or a branch that the model was not checked for"
        graph.refuse(why, graph.add("Less", passed, np.float32(0.5)))


def _bound(graph: Refusals, route: Route, spec: ValueSpec) -> None:
    """Every comparison is a Less, which is false for NaN in all runtimes. OpenVINO's Greater is true for it."""
    name, values = spec.name, graph.floats(spec)
    lowest, highest, least_peak = route.bounds[name]
    why = f"this model was checked only for values of {name} from {lowest:.6g} to {highest:.6g}"
    low, high = _as_limit(lowest, spec, math.ceil), _as_limit(highest, spec, math.floor)
    if least_peak and spec.shape is None:
        raise Inexpressible(f"its limits are on the rows of '{name}', whose rank is unknown")
    rank = len(spec.shape or ())
    row_axes = [axis for axis in range(rank) if axis != route.batch_axes.get(name, 0)]

    def reduced(op: str, value: ir.Value) -> ir.Value:
        by_row = least_peak and rank > 1
        return graph.with_axes(op, value, row_axes, keepdims=0) if by_row else graph.add(op, value, keepdims=0)

    faults, ending = [], ""
    if name in route.with_nan:
        missing = graph.add("IsNaN", values)
        lows = reduced("ReduceMin", graph.add("Where", missing, np.float32(np.inf), values))
        highs = reduced("ReduceMax", graph.add("Where", missing, np.float32(-np.inf), values))
        faults.append(graph.add("Less", graph.add("ReduceMax", highs, keepdims=0), low))  # nothing but NaN
    else:
        lows, highs = reduced("ReduceMin", values), reduced("ReduceMax", values)
    outside = [graph.add("Less", lows, low), graph.add("Less", high, highs)]
    if is_float(spec.dtype) and name not in route.with_nan:
        # The least and the greatest may pass over a NaN. A sum does not.
        outside.append(graph.add("IsNaN", graph.add("ReduceSum", values, keepdims=0)))
        ending = ", and none NaN"
    if least_peak:
        peaks = graph.add("Max", highs, graph.add("Neg", lows))
        counts = graph.add("Less", np.float32(0 if name in route.with_zeros else -1), peaks)
        outside.append(graph.add("And", counts, graph.add("Less", peaks, np.float32(least_peak))))
        why += f", with a peak of {least_peak:.6g} or more in each row"
    if name in route.columns:
        least, most = np.array(route.columns[name], np.float32)
        faults.append(graph.any_of(graph.add("Less", values, least), graph.add("Less", most, values)))
        why += ", and with each feature in its own range"
    graph.refuse(why + ending, graph.any_of(*outside), *faults)


def _as_limit(bound: float, spec: ValueSpec, whole: Callable[[float], int]) -> np.float32:
    with np.errstate(over="ignore"):
        if is_float(spec.dtype) or not math.isfinite(bound):
            return np.float32(bound)
        limit = np.float32(whole(bound))
    # Beyond this, an integer just outside the limit can round to it.
    return limit if abs(limit) < EXACT_INTEGERS else np.nextafter(limit, np.float32(0))


def _pin(graph: Refusals, spec: ValueSpec, width: int, seen: set[str]) -> None:
    """Allow only the settings that the samples had."""
    values, settings = graph.floats(spec), guessed_settings(spec, width, seen)
    runs = graph.add("Reshape", values, np.array([-1, 1, width]))
    distances = graph.with_axes("ReduceSum", graph.add("Abs", graph.add("Sub", runs, settings)), [2], keepdims=0)
    equal = graph.add("Cast", graph.add("Less", distances, np.finfo(np.float32).tiny), to=ir.DataType.FLOAT)
    unseen = graph.add("Less", graph.with_axes("ReduceSum", equal, [1], keepdims=0), np.float32(0.5))
    empty = graph.add("Less", graph.add("Shape", runs), np.int64(1))
    graph.refuse(f"this model was checked only for the settings of {spec.name} that its samples had", unseen, empty)


def guessed_settings(spec: ValueSpec, width: int, digests: set[str]) -> np.ndarray:
    """The settings behind these digests, one to a row. A plan holds only digests, as settings are part of a sample."""
    guesses: Iterable[Sequence[int]] = ([value] for value in _GUESSES)
    if width <= _NARROW:
        larger = ([value] for value in range(max(_GUESSES) + 1, 2**16))
        guesses = itertools.chain(guesses, itertools.product((0, 1), repeat=width), larger)
    found = {}
    for guess in guesses if spec.dtype.kind != "O" else ():
        with np.errstate(over="ignore"):
            run = np.array(guess).astype(spec.dtype)
        if (digest := setting_digest(np.broadcast_to(run, width).tobytes())) in digests:
            found[digest] = run.astype(np.float32)
        if len(found) == len(digests) > 0:
            return np.stack(np.broadcast_arrays(*found.values()))
    raise Inexpressible(f"it was checked only for the samples' settings of '{spec.name}', which a plan does not keep")

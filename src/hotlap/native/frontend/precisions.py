"""A precision for each layer, and the forms that show the search what each one costs in error."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from hotlap.native.frontend.graph import Graph, Part, as_array
from hotlap.native.frontend.methods import fastest_method
from hotlap.native.frontend.partition import LAYERS
from hotlap.native.kernels.rounding import LARGEST_CODE, LONGEST_LENGTH, WIDEST_INT8
from hotlap.native.kernels.winograd import MAGNIFICATION
from hotlap.rewrites import graphs
from hotlap.rewrites.int8.emit import emit_linear
from hotlap.rewrites.int8.fitting import Fit, fits_for
from hotlap.rewrites.job import Job
from hotlap.rewrites.layers import Layer, Unit, find_layers, measure_rows, units_of
from hotlap.rewrites.sensitivity import Forms

_LEAST_SIDE = 24
"""Of a matrix that is rounded. A narrower one saves less than rounding its rows costs."""
_MOST_UNEVEN, _LEAST_TABLE = 30, 1 << 20


def assign_precisions(
    job: Job,
    model: ir.Model,
    graph: Graph,
    parts: list[Part],
    precision: str,
    modes: Mapping[str, str],
    narrow: bool | None,
) -> None:
    """Layers that decide a shape or an index stay in fp32, as do those that are too small to gain.

    `narrow` is None if nothing may be fitted.
    """
    protected = graphs.never_int8(job.model) if precision != "fp32" else None
    layers = [] if protected is None else find_layers(model, protected)
    units = units_of(layers)
    chosen = {layer: modes.get(unit.name, precision) for unit in units for layer in unit.layers}
    in_int8 = {unit.name: how for unit in units if chosen[unit.layers[0]] == "int8" and (how := _int8_variant(unit))}
    fits = fits_for(job, units, narrow, in_int8) if in_int8 and narrow is not None else {}
    fitted = {layer: (unit, at) for unit in units if unit.name in fits for at, layer in enumerate(unit.layers)}
    places, nodes = {node: at for at, node in enumerate(model.graph)}, list(model.graph)
    by_place, named = {places[layer.node]: layer for layer in layers}, defaultdict(list)
    raw, pictures = _raw_features(graph), _result_sizes(job, model)
    for part in parts:
        layer = next((by_place[origin] for origin in part.origins if origin in by_place), None)
        mode = chosen.get(layer, modes.get(layer.name, precision)) if layer else "fp32"
        is_uneven = bool(layer and mode != "fp32" and part.inputs[0] in raw and _weighs_unevenly(layer))
        if part.op == "Attention":
            is_rounded = protected is not None and part.outputs[0] not in protected
            part.settings["precision"] = "int16" if is_rounded else "fp32"
        elif part.op == "Recurrent":
            is_wide = layer and mode != "fp32" and not is_uneven and layer.weight_shape[-1] >= _LEAST_SIDE
            part.settings |= {"precision": mode, "input_precision": "int16" if is_wide else "fp32"}
        elif part.op in ("Linear", "Convolution"):
            if not layer and protected is not None and part.inputs[0] not in raw:  # a transposed convolution
                mode = (
                    "fp32"
                    if nodes[part.origins[0]].outputs[0].name in protected or "fp32" in modes.values()
                    else "int16"
                )
            if mode != "fp32":
                mode = "fp32" if is_uneven or not gains(graph, part) else "int8" if layer in fitted else "int16"
            if part.settings.get("groups") == 1 and (size := pictures.get(nodes[part.origins[0]])):
                mode, patch = fastest_method(graph.constants[part.settings["weights"]].shape, size, mode)
                part.settings |= {"patch": patch} if patch else {}
            if mode == "int8" and layer:
                unit, at = fitted[layer]
                part.settings |= _stored_fit(graph, unit, fits[unit.name], at)
            set_precision(part, mode)
        if layer:
            named[mode].append(layer.name)
    if named:
        job.remarks["layers"] = dict(named)


def set_precision(part: Part, precision: str) -> None:
    part.settings["precision"] = precision
    if precision != "fp32":
        part.settings["steps"] = [s._replace(op="RoughErf") if s.op == "Erf" else s for s in part.settings["steps"]]


def work_by_place(job: Job, model: ir.Model) -> dict[int, float]:
    """Of each layer, on the first sample."""
    layers, places = find_layers(model, set()), {node: at for at, node in enumerate(model.graph)}
    rows = measure_rows(job.model, layers, job.feeds[0])
    return {places[layer.node]: layer.work(rows[layer.name]) for layer in layers}


def round_tables(job: Job, graph: Graph) -> None:
    """Large embedding tables in int16, with a scale for each row. They are often half of a model's memory."""
    protected, readers, parts = graphs.never_int8(job.model), graph.readers(), []
    for part in graph.parts:
        table = graph.constants.get(part.inputs[0]) if part.op == "Gather" and not part.is_known else None
        is_large = table is not None and len(table.shape) == 2 and table.size >= _LEAST_TABLE and table.shape[1] >= 16
        is_plain = is_large and graph.dtypes[part.inputs[0]] == "float32" and not part.settings.get("axis")
        if (
            not is_plain
            or part.outputs[0] in protected
            or len(readers[part.inputs[0]]) > 1
            or not np.isfinite(steps := np.abs(rows := as_array(table)).max(1, keepdims=True) / LARGEST_CODE).all()
        ):
            parts.append(part)
        else:
            stored = graph.add_constant(np.rint(rows / np.maximum(steps, 1e-37)), "int16"), graph.add_constant(steps)
            codes, scales, floats = names = [f"hotlap table {part.origins[0]}.{at}" for at in range(3)]
            graph.dtypes |= dict(zip(names, ("int16", "float32", "float32"), strict=True))
            made = [("Gather", [stored[0], part.inputs[1]], codes), ("Gather", [stored[1], part.inputs[1]], scales)]
            made += [("Cast", [codes], floats), ("Mul", [floats, scales], part.outputs[0])]
            parts += [Part(op, inputs, [result], {}, part.origins, False) for op, inputs, result in made]
    graph.parts = parts


def _raw_features(graph: Graph) -> set[str]:
    """The values that reach back to an input of floats through no layer."""
    written = graph.writers()
    raw = {
        name for name, dtype in graph.dtypes.items() if "float" in dtype and name not in written
    } - graph.constants.keys()
    for part in graph.parts:
        if part.op not in LAYERS and not part.is_known and raw.intersection(part.inputs):
            raw.update(part.outputs)
    return raw


def _weighs_unevenly(layer: Layer) -> bool:
    """Tiny weights for a feature hint that it comes in large units, where rounding them would lose it.

    Neither generated inputs nor a few samples need show that.
    """
    by_feature = np.moveaxis(layer.weights, {"linear": 0, "conv": 1}.get(layer.kind, -1), 0)
    peaks = np.abs(by_feature).reshape(len(by_feature), -1).max(1)
    return bool(peaks.max() > _MOST_UNEVEN * peaks[peaks > 0].min(initial=np.inf))


def gains(graph: Graph, part: Part) -> bool:
    """Each tap of a convolution is a matrix, unless it cuts patches."""
    first, second, *window = graph.constants[part.settings["weights"]].shape
    if window and part.settings["strides"] == window and not any(part.settings["pads"]):
        second *= math.prod(window)
    return min(first // part.settings.get("groups", 1), second) >= _LEAST_SIDE


def _result_sizes(job: Job, model: ir.Model) -> dict[ir.Node, tuple[int, ...]]:
    """On the first sample, for the convolutions that have no strides, dilations or groups."""
    plain = {"strides": (1, 1), "dilations": (1, 1), "group": (1,)}
    nodes = [
        node
        for node in model.graph
        if (node.op_type, node.domain) == ("Conv", "")
        and all(np.array_equal(np.ravel(graphs.attribute(node, name, ones)), ones) for name, ones in plain.items())
    ]
    shapes = graphs.shapes_seen(job.model, [node.outputs[0] for node in nodes], job.feeds[0])
    return {node: shape for node in nodes if len(shape := shapes[node.outputs[0]]) == 4}


def _int8_variant(unit: Unit) -> str | None:
    """How it is fitted, if it can be. A convolution's channels are not shifted, since its padding would be too."""
    if not all(_LEAST_SIDE <= min(x.weight_shape[:2]) <= max(x.weight_shape) <= WIDEST_INT8 for x in unit.layers):
        return None
    if unit.kind == "linear":
        return "rows"
    return (
        "static"
        if all(graphs.attribute(x.node, "group", 1) == 1 and len(x.weight_shape) < 5 for x in unit.layers)
        else None
    )


def _stored_fit(graph: Graph, unit: Unit, fit: Fit, at: int) -> dict[str, object]:
    """The layer's own bias, and a Gemm's factor, are still among the steps that follow the product."""
    layer, smoothing = unit.layers[at], f"hotlap smoothing {unit.name}"
    graph.constants[smoothing] = np.stack([1 / fit.step, -fit.origin / fit.step]).astype(np.float32)
    factor = graphs.attribute(layer.node, "alpha", 1.0) or 1.0
    offsets = fit.biases[at] - (0 if layer.bias is None else layer.bias)
    parts = {"scales": graph.add_constant(fit.scales[at] / factor), "offsets": graph.add_constant(offsets / factor)}
    weights = graph.add_constant(fit.codes[at], "int8")
    settings = {"weights": weights, "fit": {**parts, "smoothing": smoothing}}
    return settings | ({"transposed": False} if unit.kind == "linear" else {})


def forms(job: Job, precision: str, is_narrow: bool = False, fits: bool = True, **_: object) -> Forms:
    layers = find_layers(model := graphs.load(job.model), graphs.never_int8(job.model))
    units, pictures = units_of(layers), _result_sizes(job, model) if precision == "int16" else {}
    patches = {
        x.name: fastest_method(x.weight_shape, pictures[x.node], "int16")[1] for x in layers if x.node in pictures
    }
    in_int8 = {unit.name: how for unit in units if precision == "int8" and fits and (how := _int8_variant(unit))}
    found = fits_for(job, units, is_narrow, in_int8) if in_int8 else {}

    def add(editor: graphs.Editor, unit: Unit) -> dict[str, list[ir.Value]]:
        if unit.name in found and unit.kind == "linear":
            return {"int8": emit_linear(editor, unit, found[unit.name], "rows", "onnxruntime")}
        if unit.name in found:
            return {"int8": _convolved_in_int8(editor, unit, found[unit.name])}
        is_wide = unit.kind == "linear" or min(min(layer.weight_shape[:2]) for layer in unit.layers) >= _LEAST_SIDE
        return {"int16": _in_int16(editor, unit, patches)} if precision == "int16" and is_wide else {}

    return add


def _applied(
    editor: graphs.Editor, layer: Layer, source: ir.Value, weights: np.ndarray, bias: np.ndarray | None
) -> ir.Value:
    if layer.kind == "conv":
        settings = {name: attribute.value for name, attribute in layer.node.attributes.items()}
        return editor.add("Conv", source, weights.astype(np.float32), bias, **settings)
    result = editor.add("MatMul", source, weights.astype(np.float32))
    return result if bias is None else editor.add("Add", result, bias)


def _rounded(editor: graphs.Editor, source: ir.Value, *steps: ir.Value) -> ir.Value:
    step = editor.add("Max", *steps, np.float32(1e-30))
    return editor.add("Mul", editor.add("Round", editor.add("Div", source, step)), step)


def _convolved_in_int8(editor: graphs.Editor, unit: Unit, fit: Fit) -> list[ir.Value]:
    ones = [1] * (fit.codes[0].ndim - 2)
    x = editor.add("Mul", unit.layers[0].source, (1 / fit.step).reshape(-1, *ones).astype(np.float32))
    high, low = (editor.add("Relu", editor.with_axes("ReduceMax", each, [1])) for each in (x, editor.add("Neg", x)))
    x = _rounded(editor, x, editor.add("Div", editor.add("Add", high, low), np.float32(254)))
    parts = zip(unit.layers, fit.codes, fit.scales, fit.biases, strict=True)
    return [
        _applied(editor, layer, x, codes * scale.reshape(-1, 1, *ones), bias) for layer, codes, scale, bias in parts
    ]


def _in_int16(editor: graphs.Editor, unit: Unit, patches: Mapping[str, int]) -> list[ir.Value]:
    source, channels = unit.layers[0].source, [-1 if unit.kind == "linear" else 1]
    by_length = editor.add("Div", editor.with_axes("ReduceL2", source, channels), np.float32(LONGEST_LENGTH))
    peaks = editor.with_axes("ReduceMax", editor.add("Abs", source), channels)
    rounded, results = _rounded(editor, source, by_length, editor.add("Div", peaks, np.float32(LARGEST_CODE))), []
    for layer in unit.layers:
        weights, along = layer.weights, {"axis": int(layer.kind == "conv"), "keepdims": True}
        lengths, largest = np.linalg.norm(weights, **along), np.abs(weights).max(**along)  # type: ignore[call-overload]
        steps = np.maximum(lengths / LONGEST_LENGTH, largest / LARGEST_CODE) + 1e-30
        result = _applied(editor, layer, rounded, np.rint(weights / steps) * steps, layer.bias)
        if side := patches.get(layer.name):
            error = editor.add("Mul", editor.add("Sub", result, layer.result), np.float32(MAGNIFICATION[side]))
            result = editor.add("Add", layer.result, error)
        results.append(result)
    return results

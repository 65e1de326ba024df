"""Int8 fitted to the samples, layer by layer. docs/accuracy.md describes the method."""

from collections import defaultdict
from collections.abc import Mapping

import onnx_ir as ir

from hotlap.rewrites import graphs
from hotlap.rewrites.int8.emit import emit_convolutions, emit_linear
from hotlap.rewrites.int8.fitting import fits_for, static_variant
from hotlap.rewrites.job import Job
from hotlap.rewrites.layers import Unit, find_layers, units_of
from hotlap.rewrites.sensitivity import Forms


def apply(
    job: Job, dialect: str, narrow: bool, default: str, modes: Mapping[str, str] | None = None, residuals: bool = False
) -> None:
    """Each unit takes `default` unless `modes` names it: "static", "rows" (a scale for each row, at run time),
    "groups" (for each group of values in a row; OpenVINO only) or "fp32".

    `narrow` keeps weights safe for a CPU with no int8 dot product. `residuals` makes a convolutional network's
    residual connections int8 too, which is faster and less exact.
    """
    model = graphs.load(job.model)
    units = units_of(find_layers(model, graphs.never_int8(job.model)))
    chosen = {unit.name: _possible(unit, (modes or {}).get(unit.name, default), dialect) for unit in units}
    variants = {
        unit.name: static_variant(unit, residuals) if chosen[unit.name] == "static" else "rows"
        for unit in units
        if chosen[unit.name] != "fp32"
    }
    fits = fits_for(job, units, narrow, variants)
    editor = graphs.Editor(model, "int8")
    layers: dict[str, list[str]] = defaultdict(list)
    replacements: list[tuple[ir.Value, ir.Value]] = []
    for unit in units:
        fit = fits.get(unit.name)
        mode = (
            "fp32"
            if fit is None
            else "rows"
            if fit.least_stretch and chosen[unit.name] == "static"
            else chosen[unit.name]
        )
        layers[mode] += [layer.name for layer in unit.layers]
        if unit.name not in fits:
            continue
        if unit.kind == "conv":
            results, restored = emit_convolutions(editor, unit, fits[unit.name])
            if variants[unit.name] == "level":
                _share_codes(unit, restored)
        else:
            form = "pointwise" if dialect == "openvino" and narrow else dialect
            results = emit_linear(editor, unit, fits[unit.name], chosen[unit.name], form)
        replacements += zip((layer.result for layer in unit.layers), results, strict=True)
    for old, new in replacements:
        editor.replace(old, new)
    job.remarks["layers"] = dict(layers)
    graphs.save(model, job.folder)


def forms(job: Job, narrow: bool, residuals: bool = False, **_: object) -> Forms:
    units = units_of(find_layers(graphs.load(job.model), graphs.never_int8(job.model)))
    static = fits_for(job, units, narrow, {unit.name: static_variant(unit, residuals) for unit in units})
    rows = fits_for(job, units, narrow, {unit.name: "rows" for unit in units if unit.kind == "linear"})

    def add(editor: graphs.Editor, unit: Unit) -> dict[str, list[ir.Value]]:
        if unit.name not in static:
            return {}
        if unit.kind == "conv":
            return {"static": emit_convolutions(editor, unit, static[unit.name])[0]}
        pairs = (("static", static[unit.name]), ("rows", rows[unit.name]))
        return {mode: emit_linear(editor, unit, fit, mode, "onnxruntime") for mode, fit in pairs}

    return add


def _possible(unit: Unit, mode: str, dialect: str) -> str:
    if unit.kind != "conv" or mode == "fp32":
        return mode
    # ONNX Runtime's int8 convolution needs int8 on both sides, which its own static quantiser arranges.
    return "fp32" if dialect == "onnxruntime" else "static"


def _share_codes(unit: Unit, restored: ir.Value) -> None:
    for node, index in list(unit.layers[0].source.uses()):
        if node.op_type == "Add":
            node.replace_input_with(index, restored)

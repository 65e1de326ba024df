"""bf16 or fp16 on a CPU that has it. OpenVINO lowers the whole graph, so this marks what it must leave in fp32."""

import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from hotlap.rewrites import graphs
from hotlap.rewrites.fp16 import LARGEST, float_peaks
from hotlap.rewrites.job import Job
from hotlap.rewrites.layers import Unit, find_layers, units_of
from hotlap.rewrites.pointwise import to_convolutions
from hotlap.rewrites.sensitivity import Forms
from hotlap.system.runtimes import import_runtime

KEEP_PRECISION = "precise_0"
"""OpenVINO's DisableFP16Compression attribute, which its CPU plugin honours for bf16 too once it has been saved.

It is deprecated for 2027.0, with no successor in Python yet. If it is ignored, the trial shows the error.
"""
_TYPES = {"bf16": ir.DataType.BFLOAT16, "f16": ir.DataType.FLOAT16}


def apply(job: Job, precision: str, modes: Mapping[str, str] | None = None) -> None:
    """`modes` names the units that stay in fp32."""
    model = graphs.load(job.model)
    units = [unit for unit in units_of(find_layers(model, set())) if unit.name in (modes or {})]
    layers = [layer for unit in units for layer in unit.layers]
    overflowing = _overflowing(job, model) if precision == "f16" else []
    nodes = {node for layer in layers for node in (layer.node, layer.result.producer()) if node}
    before = set(model.graph)
    to_convolutions(model, units if precision == "bf16" else [])  # for bf16, a MatMul loses its mark as it is compiled
    kept = {value.name for node in (*nodes, *overflowing, *set(model.graph) - before) for value in node.outputs}
    ov = import_runtime("openvino")
    with tempfile.TemporaryDirectory(dir=job.folder, ignore_cleanup_errors=True) as scratch:
        converted = ov.Core().read_model(str(graphs.save(model, Path(scratch)) if units else job.model))
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            _mark(converted, kept, {value.name for node in model.graph for value in node.outputs})
        ov.save_model(converted, str(job.folder / "model.xml"), compress_to_fp16=False)
        del converted, model  # they map the scratch files
    if kept:
        job.remarks["layers"] = {"fp32": [layer.name for layer in layers] + [node.name for node in overflowing]}


def _overflowing(job: Job, model: ir.Model) -> list[ir.Node]:
    peaks = float_peaks(job, list(model.graph))
    return [
        node
        for node in model.graph
        if any(peaks.get(str(value.name), 0) > LARGEST for value in (*node.inputs, *node.outputs) if value)
    ]


def _mark(model: Any, kept: set[str | None], known: set[str | None]) -> None:
    """Mark the operations that make the kept values, with the unnamed ones that one ONNX node was expanded to."""

    def names(operation: Any) -> set[str]:
        return {name for port in operation.outputs() for name in port.get_names()}

    frontier = [operation for operation in model.get_ops() if names(operation) & kept]
    while frontier:
        operation = frontier.pop()
        if KEEP_PRECISION not in operation.get_rt_info() and operation.get_type_name() not in ("Parameter", "Result"):
            operation.get_rt_info()[KEEP_PRECISION] = ""
            sources = [port.get_node() for port in operation.input_values()]
            frontier += [source for source in sources if not names(source) & known]


def forms(job: Job, precision: str, **_: object) -> Forms:
    def add(editor: graphs.Editor, unit: Unit) -> dict[str, list[ir.Value]]:
        def rounded(value: ir.Value | None) -> ir.Value:
            return editor.add("Cast", editor.add("Cast", value, to=_TYPES[precision]), to=ir.DataType.FLOAT)

        results = []
        for layer in unit.layers:
            weights = layer.weights.astype(_TYPES[precision].numpy()).astype(np.float32)
            if layer.kind == "conv":
                settings = {name: attribute.value for name, attribute in layer.node.attributes.items()}
                result = editor.add("Conv", rounded(layer.source), weights, layer.bias, **settings)
            else:
                result = editor.add("MatMul", rounded(layer.source), weights)
                result = result if layer.bias is None else editor.add("Add", result, layer.bias)
            results.append(rounded(result))
        return {"half": results}

    return add

"""For an untuned model on a device: the graph's checks, run on the CPU before a call, so that the device gets the file
as it is. They cover what lies ahead of the model's layers, which is where ids and positions are computed.
"""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import get_args

import numpy as np
import onnx_ir as ir

from hotlap.backends.providers.selection import log_once
from hotlap.backends.providers.table import OPENVINO, OPENVINO_NATIVE
from hotlap.errors import brief
from hotlap.model.dataflow import LAYERS
from hotlap.model.onnx_file import OnnxFile, read_onnx
from hotlap.model.signature import Feed
from hotlap.plans.route import Route
from hotlap.rewrites import graphs
from hotlap.rewrites.checks import CHECKS
from hotlap.rewrites.hazards import Hazards, Kind

Precheck = Callable[[Feed], bool]
_LEAST_OPSET = 10  # for the checks' own operators


def _is_openvino(provider: str) -> bool:
    """It also loses NaN, and computes integers in float32."""
    return provider in (OPENVINO.name, OPENVINO_NATIVE.name)


def input_bounds(source: OnnxFile, provider: str) -> dict[str, list[float]]:
    signature, largest = source.signature, float(np.finfo(np.float32).max)
    floats = [spec.name for spec in signature.inputs if spec.is_tensor and spec.dtype.kind == "f"]
    tables = {name: rows for name, rows in source.facts.whole_table_sizes.items() if name in signature.input_names}
    bounds = {name: [-largest, largest, 0.0] for name in floats if _is_openvino(provider)}
    return bounds | {name: [-rows, rows - 1, 0.0] for name, rows in tables.items()}


def precheck_for(path: Path, route: Route) -> Precheck | None:
    """Whether a call within the route's bounds is safe on its device. None if the graph has nothing to look at."""
    try:
        source = read_onnx(path)
        tables = {name: rows for name, rows in source.facts.whole_table_sizes.items() if name in route.bounds}
        kinds = get_args(Kind) if _is_openvino(route.recipe.options["provider"]) else ("index",)
        return _precheck(source, tables, kinds)
    except Exception as error:  # as for operators or types that only the device has
        log_once(f"The indices that {path.name} computes are not checked: {brief(error)}")
        return None


def _precheck(source: OnnxFile, tables: dict[str, int], kinds: Collection[Kind]) -> Precheck | None:
    model = graphs.load(source.path)
    graphs.passes.InlinePass()(model)
    graphs.passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    if model.graph.opset_imports.get("", 0) < _LEAST_OPSET:
        return None
    graph, costly = model.graph, set[ir.Value | None]()
    for node in graph:
        if node.op_type in LAYERS or node.domain or graphs.subgraphs(node) or costly.intersection(node.inputs):
            costly.update(node.outputs)
    hazards = [
        hazard
        for hazard in Hazards(model, tables, set()).found
        if hazard.kind in kinds and hazard.node.graph is graph and not costly & {hazard.value, *hazard.node.inputs}
    ]
    editor = graphs.Editor(model, "precheck")
    flags = [flag for hazard in hazards for flag in CHECKS[hazard.kind](editor, hazard)]
    if not flags:
        return None
    parts = [editor.add("ReduceMin", editor.add("Cast", flag, to=ir.DataType.FLOAT), keepdims=0) for flag in flags]
    graph.outputs.clear()
    graph.outputs.append(editor.add("Min", *parts))
    graph.sort()
    graphs.passes.RemoveUnusedNodesPass()(model)
    session = graphs.session(source.path, edited=model)

    def passes(feed: Feed) -> bool:
        try:
            return bool(session.run(None, feed)[0])
        except Exception:  # as the source will, in its own words
            return False

    return passes

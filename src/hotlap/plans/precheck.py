"""The graph's checks, for an untuned model on a device.

Ids and positions are nearly always computed ahead of the model's layers. Then the checks run on the CPU before a call,
and the device gets the file as it is. Otherwise it gets a copy that has the checks in it.
"""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import onnx_ir as ir

from hotlap.backends.interface import Runner, Target
from hotlap.backends.providers.selection import log_once
from hotlap.backends.providers.table import OPENVINO, OPENVINO_NATIVE
from hotlap.errors import brief
from hotlap.model.dataflow import LAYERS
from hotlap.model.onnx_file import OnnxFile, read_onnx
from hotlap.model.signature import CHECKS_OUTPUT, Feed
from hotlap.rewrites import graphs
from hotlap.rewrites.branches import Unreached
from hotlap.rewrites.checks import add_checks
from hotlap.rewrites.hazards import Hazard, Hazards, Kind

_LEAST_OPSET = 10  # for the checks' own operators


def _is_openvino(provider: str) -> bool:
    """It also loses NaN, and computes integers in float32."""
    return provider in (OPENVINO.name, OPENVINO_NATIVE.name)


def input_bounds(source: OnnxFile, provider: str) -> dict[str, list[float]]:
    signature, largest = source.signature, float(np.finfo(np.float32).max)
    floats = [spec.name for spec in signature.inputs if spec.is_tensor and spec.dtype.kind == "f"]
    bounds = {name: [-largest, largest, 0.0] for name in floats if _is_openvino(provider)}
    return bounds | {name: [-rows, rows - 1, 0.0] for name, rows in _tables(source).items()}


def _tables(source: OnnxFile) -> dict[str, int]:
    return {name: rows for name, rows in source.facts.whole_table_sizes.items() if name in source.signature.input_names}


def built_with_checks(target: Target, provider: str, build: Callable[[Target], Runner]) -> Runner:
    """The model on a device. Its checks say whether a call within `input_bounds` is safe there."""
    try:
        model, hazards = _hazards(target.path, provider)
        are_early = _are_ahead_of_the_layers(model, hazards)
        if hazards:
            add_checks(model, hazards, Unreached({}, {}))
        precheck = _precheck(target.path, model) if hazards and are_early else None
    except Exception as error:  # as for operators or types that only the device has
        log_once(f"The indices that {target.path.name} computes are not checked: {brief(error)}")
        return build(target)
    if are_early:
        return _after(precheck, build(target)) if precheck else build(target)
    copy = tempfile.TemporaryDirectory(prefix="hotlap-", ignore_cleanup_errors=True)
    path = graphs.save(model, Path(copy.name))
    runner = build(replace(target, path=path, signature=target.signature.with_checks()))
    # A provider may read the file again for a new shape, so the copy lasts as long as the call does.
    return replace(runner, run=lambda names, feed, options, _=copy: runner.run(names, feed, options), checks=True)  # type: ignore[misc]


def _hazards(path: Path, provider: str) -> tuple[ir.Model, list[Hazard]]:
    proto = graphs.skeleton(path)
    if any(entry.domain in ("", "ai.onnx") and entry.version < _LEAST_OPSET for entry in proto.opset_import):
        proto = graphs.raise_opset(proto, _LEAST_OPSET)
    model = graphs.from_proto(proto, path.parent)
    graphs.passes.InlinePass()(model)
    graphs.passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    kinds = get_args(Kind) if _is_openvino(provider) else ("index",)
    found = Hazards(model, _tables(read_onnx(path)), set()).found
    return model, [hazard for hazard in found if hazard.kind in kinds]


def _are_ahead_of_the_layers(model: ir.Model, hazards: list[Hazard]) -> bool:
    costly = set[ir.Value | None]()
    for node in model.graph:
        if node.op_type in LAYERS or node.domain or graphs.subgraphs(node) or costly.intersection(node.inputs):
            costly.update(node.outputs)
    looked_at = {hazard.value for hazard in hazards}
    looked_at.update(value for each in hazards if each.kind != "mask" for value in each.node.inputs if value)
    return all(hazard.node.graph is model.graph for hazard in hazards) and costly.isdisjoint(looked_at)


def _precheck(path: Path, model: ir.Model) -> Callable[[Feed], bool]:
    del model.graph.outputs[:-1]
    model.graph.sort()
    graphs.passes.RemoveUnusedNodesPass()(model)
    session = graphs.session(path, edited=model)

    def passes(feed: Feed) -> bool:
        try:
            return bool(session.run(None, feed)[0])
        except Exception:  # as the source will, in its own words
            return False

    return passes


def _after(precheck: Callable[[Feed], bool], runner: Runner) -> Runner:
    def run(names: list[str], feed: Feed, options: Any) -> list[Any]:
        if names[-1] != CHECKS_OUTPUT:
            return runner.run(names, feed, options)
        return [*runner.run(names[:-1], feed, options), True] if precheck(feed) else [False]

    return replace(runner, run=run, checks=True)

"""Cutting a captured encoder or decoder into the stages of decoder.py, by what each value depends on."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from hotlap.native.decoder import ENCODED, SOURCE, TOKENS, WANTED
from hotlap.native.frontend.fusion import fuse
from hotlap.native.frontend.graph import FOREIGN, Graph, Part, as_array
from hotlap.native.frontend.importing import import_graph
from hotlap.native.frontend.precisions import gains, set_precision
from hotlap.native.key_values import CACHES, COUNTS
from hotlap.native.program import Node, Segment, write_program
from hotlap.native.views import Unsupported

_FIXED, _SIZES, _PLACES, _SOURCES, _TOKENS = range(5)
"""The most that a value depends on: nothing, the sizes of the data, masks and positions, the encoder, or the tokens."""
_DATA = {TOKENS: _TOKENS, WANTED: _TOKENS, SOURCE: _TOKENS, ENCODED: _SOURCES}


def write_stages(model: ir.Model, weights: Collection[str], folder: Path) -> None:
    """The matrices and tables among `weights` are only named, since the module has them."""
    graph, levels = import_graph(model, set(), set()), _levels(model)
    graph.dtypes |= {COUNTS: "int64"} | dict.fromkeys(CACHES, "uint8")
    lookups = [part for part in graph.parts if _is_lookup(part, weights, graph)]
    graph.parts = [part for part in graph.parts if part not in lookups]
    kept = [part for part in graph.parts if part.op == "Remember"]
    ends = [[part for part in kept if part.settings["is_cross"] == is_cross] for is_cross in (1, 0)]
    memory, body = _stage(model, graph, levels, ends[0], []), _stage(model, graph, levels, ends[1], graph.outputs)
    given = {str(each.name) for each in model.graph.inputs} | {COUNTS, *CACHES, *(x.outputs[0] for x in lookups)}
    if set(memory.inputs) - {ENCODED, TOKENS, COUNTS, *CACHES}:
        raise Unsupported("the keys for its encoder's result depend on more than that")
    for stage, sized_by in ((memory, ENCODED), (body, TOKENS)):
        stage.inputs += [sized_by] * (COUNTS in stage.inputs and sized_by not in stage.inputs)
    prelude, tensors = _prelude(model, [name for name in body.inputs if name not in given])
    rows = [Node("Gather", part.inputs[1:], part.outputs, {"weights": part.inputs[0]}) for part in lookups]
    for node in (*memory.nodes, *body.nodes):
        names = [*node.inputs, *{node.settings.get("weights")}.difference(weights)]
        tensors |= {name: as_array(graph.constants[name]) for name in names if name in graph.constants}
    folder.mkdir()
    write_program(folder, [prelude, Segment([], [], rows), memory, body], tensors)


def _levels(model: ir.Model) -> dict[str, int]:
    levels = {str(each.name): _DATA.get(str(each.name), _PLACES) for each in model.graph.inputs}
    for node in model.graph:
        names = [str(each.name) for each in node.inputs if each]
        is_size = node.op_type == "Shape" and names[0] in _DATA
        level = _SIZES if is_size else max([_FIXED, *(levels.get(name, _FIXED) for name in names)])
        levels |= {str(each.name): level for each in node.outputs}
    return levels


def _is_lookup(part: Part, weights: Collection[str], graph: Graph) -> bool:
    is_of_tokens = part.op == "Gather" and part.inputs[1] in (TOKENS, SOURCE) and not part.settings.get("axis")
    return is_of_tokens and part.inputs[0] in weights and len(graph.constants[part.inputs[0]].shape) == 2


def _stage(model: ir.Model, graph: Graph, levels: dict[str, int], ends: list[Part], outputs: list[str]) -> Segment:
    """The parts that lead to these, back to what does not depend on the data. Arithmetic on its sizes stays too."""
    wanted, parts = set(outputs), []
    for part in reversed(graph.parts):
        nodes = [model.graph[origin] for origin in part.origins]
        level = max(levels[str(each.name)] for node in nodes for each in node.outputs)
        is_size = level <= _SIZES and all(each.dtype == ir.DataType.INT64 for each in nodes[0].outputs)
        if part in ends or (wanted.intersection(part.outputs) and (level >= _SOURCES or is_size)):
            if part.op == FOREIGN:
                raise Unsupported(f"native cannot run its {nodes[0].op_type}: {graph.reasons[part.origins[0]]}")
            parts.append(replace(part, settings=dict(part.settings)))
            wanted.update(part.inputs)
    fuse(stage := replace(graph, outputs=outputs, parts=parts[::-1]))
    if any(part.op == FOREIGN for part in stage.parts):
        raise Unsupported("it has a product that native cannot run")
    for part in stage.parts:
        if part.op in ("Linear", "Convolution", "Attention"):
            set_precision(part, "int16" if part.op == "Attention" or gains(graph, part) else "fp32")
    read = dict.fromkeys(name for part in stage.parts for name in part.inputs if name)
    inputs = [name for name in read if name not in stage.writers() and name not in graph.constants]
    return Segment(inputs, outputs, [part.stored() for part in stage.parts])


def _prelude(model: ir.Model, outputs: list[str]) -> tuple[Segment, dict[str, Any]]:
    """Masks, and what follows from positions. Their sizes change at each step, which costs ONNX Runtime nothing."""
    if not outputs:
        return Segment([], []), {}
    graph = ir.convenience.extract(model.graph, list(model.graph.inputs), outputs)
    graph.opset_imports.clear()
    graph.opset_imports[""] = model.opset_imports[""]
    proto = ir.to_proto(ir.Model(graph, ir_version=model.ir_version))
    used = [each for each in proto.graph.input if any(each.name in node.input for node in proto.graph.node)]
    del proto.graph.input[:], proto.graph.value_info[:]
    proto.graph.input.extend(used)
    for each in (*proto.graph.input, *proto.graph.output):
        each.type.tensor_type.ClearField("shape")
    for each in (*proto.graph.node, *proto.graph.input, *proto.graph.output, *proto.graph.initializer):
        each.ClearField("metadata_props")  # they hold this machine's paths
    name = "hotlap prelude"
    segment = Segment([each.name for each in used], outputs, model=name)
    return segment, {name: np.frombuffer(proto.SerializeToString(), np.uint8)}

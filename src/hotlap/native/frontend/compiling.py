"""The rewrite that makes a program from an ONNX graph. The search knows it as it knows any other."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from hotlap.model.dataflow import LAYERS as ONNX_LAYERS
from hotlap.model.dataflow import random_values, values_before_trees
from hotlap.model.signature import Feed
from hotlap.native.frontend.fusion import fuse
from hotlap.native.frontend.graph import FOREIGN, Graph, Part, as_array
from hotlap.native.frontend.importing import import_graph, inputs_of
from hotlap.native.frontend.partition import Stretch, partition
from hotlap.native.frontend.precisions import assign_precisions, round_tables, work_by_place
from hotlap.native.frontend.precisions import forms as forms
from hotlap.native.kernels.elementwise import IN_REGISTERS
from hotlap.native.program import Node, Segment, write_program
from hotlap.rewrites import graphs
from hotlap.rewrites.job import Job, NotApplicable

_LEAST_OPSET = 13
_BETWEEN = "it lies among such operators, with no layer beside it"


def apply(
    job: Job,
    precision: str,
    modes: Mapping[str, str] | None = None,
    is_narrow: bool = False,
    fits: bool = True,
    rounds_attention: bool = False,
    keeps_all: bool = False,
) -> None:
    """Each unit of layers takes `precision` unless `modes` names it.

    Linear layers are in int8 only if it `fits` them to the samples. `is_narrow` is as `narrow` in the int8 rewrite.
    Once some layer needs fp32, attention has it too, unless it `rounds_attention` all the same.
    """
    proto, model, graph, stretches, passed_on = division = divided(job, precision, keeps_all)
    if division.refusal:
        raise NotApplicable(division.refusal)
    last = [stretch for stretch in stretches if stretch.is_native][-1]
    last.outputs += passed_on
    last.inputs += [name for name in passed_on if name not in graph.constants and name not in last.inputs]
    native = [part for stretch in stretches if stretch.is_native for part in stretch.parts]
    assign_precisions(job, model, graph, native, precision, modes or {}, is_narrow if fits else None)
    if "fp32" in (modes or {}).values() and not rounds_attention:
        for part in native:
            part.settings |= {"precision": "fp32"} if part.op == "Attention" else {}
    writer = _Writer(job, proto, model, graph)
    segments = [writer.segment(stretch) for stretch in stretches]
    writer.add_examples(segments)
    segments += graph.labelling
    write_program(job.folder, segments, {name: as_array(tensor) for name, tensor in writer.tensors.items()})
    job.remarks["left_to_onnxruntime"] = division.left()


class Division(NamedTuple):
    """A graph, fused and cut into stretches."""

    proto: onnx.ModelProto
    model: ir.Model
    graph: Graph
    stretches: list[Stretch]
    passed_on: list[str]
    """The outputs that are inputs or weights."""

    @property
    def refusal(self) -> str | None:
        return None if any(each.is_native for each in self.stretches) else "it has no kernel for any of the layers"

    def _left_places(self) -> set[int]:
        parts = [part for stretch in self.stretches if not stretch.is_native for part in stretch.parts]
        return {origin for part in parts if not part.is_known for origin in part.origins}

    def left(self) -> list[dict[str, Any]]:
        """The operators that run in ONNX Runtime. Those that are the cause come first."""
        nodes, reasons = self.proto.graph.node, self.graph.reasons
        places = sorted(self._left_places(), key=lambda at: (at not in reasons, at))
        counts = Counter((nodes[at].op_type, reasons.get(at, _BETWEEN)) for at in places)
        return [{"operator": name, "count": count, "reason": reason} for (name, reason), count in counts.items()]

    def taken(self) -> dict[str, int]:
        """The others, with the arithmetic on shapes that is done as a call is laid out."""
        left = self._left_places()
        taken = Counter(node.op_type for at, node in enumerate(self.proto.graph.node) if at not in left)
        return {} if self.refusal else dict(taken.most_common())


def divided(job: Job, precision: str = "fp32", keeps_all: bool = False) -> Division:
    proto = _typed(job.model, job.feeds[0])
    model = graphs.from_proto(proto, job.model.parent)
    if model.graph.opset_imports.get("", _LEAST_OPSET) < _LEAST_OPSET:
        raise NotApplicable(f"the graph cannot be raised to opset {_LEAST_OPSET}")
    graph = import_graph(model, random_values(proto.graph), values_before_trees(proto.graph))
    passed_on = sorted(graph.outputs - graph.writers().keys())
    if any(graph.dtypes[name] not in IN_REGISTERS for name in passed_on):
        raise NotApplicable("an output is an input or a weight of a type that no kernel takes")
    if precision != "fp32":
        round_tables(job, graph)
    fuse(graph)
    return Division(proto, model, graph, partition(graph, keeps_all, partial(work_by_place, job, model)), passed_on)


def _typed(path: Path, feed: Feed) -> onnx.ModelProto:
    """With types from inference and, after an operator that inference does not know, from a call."""
    proto = graphs.skeleton(path)
    del proto.graph.value_info[:]  # an exporter's may hold the sizes of its example
    # Inference loses ranks after much arithmetic on shapes, and a convolution's weights show them again.
    weights, outputs = {each.name: each for each in proto.graph.initializer}, {each.name for each in proto.graph.output}
    for node in proto.graph.node:
        if node.op_type == "Conv" and not node.domain and node.input[1] in weights and node.output[0] not in outputs:
            kind, sizes = weights[node.input[1]].data_type, [None] * len(weights[node.input[1]].dims)
            proto.graph.value_info.append(onnx.helper.make_tensor_value_info(node.output[0], kind, sizes))
    inferred = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    typed = {each.name for each in (*inferred.graph.value_info, *inferred.graph.output) if each.type.ByteSize()}
    untyped = {name for node in proto.graph.node for name in node.input} - typed - {""}
    if not (missing := [name for node in proto.graph.node for name in node.output if name in untyped]):
        return inferred
    for name, value in zip(missing, graphs.session(path, missing).run(missing, feed), strict=True):
        if isinstance(value, np.ndarray):
            kind = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
            proto.graph.value_info.append(onnx.helper.make_tensor_value_info(name, kind, None))
    return onnx.shape_inference.infer_shapes(proto, data_prop=True)


class _Writer:
    def __init__(self, job: Job, proto: onnx.ModelProto, model: ir.Model, graph: Graph) -> None:
        self.job, self.proto, self.model, self.graph = job, proto, model, graph
        self.nodes, self.writers = list(model.graph), graph.writers()
        self.types = {each.name: each for each in (*proto.graph.value_info, *proto.graph.input, *proto.graph.output)}
        self.tensors: dict[str, Any] = {}

    def segment(self, stretch: Stretch) -> Segment:
        if not stretch.is_native:
            places = sorted({origin for part in stretch.parts for origin in part.origins})
            has_layers = any(node.op_type in ONNX_LAYERS or node.domain for at in places for node in self._within(at))
            model = self._onnx(places, stretch.inputs, stretch.outputs)
            return Segment(stretch.inputs, stretch.outputs, model=model, has_layers=has_layers)
        self.tensors |= {name: self.graph.constants[name] for name in stretch.outputs if name in self.graph.constants}
        shapes = [name for name in stretch.inputs if name in self.writers and self.writers[name].is_known]
        return Segment(stretch.inputs, stretch.outputs, [*map(self._node, stretch.parts)], shapes)

    def _within(self, place: int) -> list[ir.Node]:
        node = self.nodes[place]
        return [node, *(each for graph in graphs.subgraphs(node) for each in graph.all_nodes())]

    def _node(self, part: Part) -> Node:
        weights = part.settings.get("weights", [])
        names = [
            *part.inputs,
            *([weights] if isinstance(weights, str) else weights),
            *part.settings.get("fit", {}).values(),
        ]
        self.tensors |= {name: self.graph.constants[name] for name in names if name in self.graph.constants}
        if part.op != FOREIGN:
            return part.stored()
        inputs, outputs = [x for x in part.inputs if x not in self.graph.constants], list(filter(None, part.outputs))
        return Node("Fold", inputs, outputs, {"model": self._onnx(part.origins, inputs, outputs)})

    def _onnx(self, places: list[int], inputs: list[str], outputs: list[str]) -> str:
        """The name of a tensor that holds these nodes as a model of their own."""
        proto, constants = self.proto, self.model.graph.initializers
        read = dict.fromkeys(name for at in places for name in inputs_of(self.nodes[at]))
        weights = []
        for name in read:
            if (
                tensor := constants[name].const_value if name in constants else self.graph.constants.get(name)
            ) is not None:
                weights.append(onnx.numpy_helper.from_array(tensor.numpy(), name))
        given = [self.types[name] for name in inputs]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = onnx.helper.make_graph([proto.graph.node[at] for at in places], "part", given, results, weights)
        model = onnx.ModelProto(
            ir_version=proto.ir_version, graph=graph, opset_import=proto.opset_import, functions=proto.functions
        )
        onnx.load_external_data_for_model(model, str(self.job.model.parent))  # of its subgraphs
        name = f"hotlap model {len(self.tensors)}"
        self.tensors[name] = np.frombuffer(model.SerializeToString(), np.uint8)
        return name

    def add_examples(self, segments: list[Segment]) -> None:
        feed, native = self.job.feeds[0], [segment for segment in segments if not segment.model]
        inner = list(dict.fromkeys(name for segment in native for name in segment.inputs if name not in feed))
        values = feed | (
            dict(zip(inner, graphs.session(self.job.model, inner).run(inner, feed), strict=True)) if inner else {}
        )
        for segment in native:
            arrays = {name: np.asarray(values[name]) for name in segment.inputs}
            segment.example = [
                [x.dtype.name, x.tolist() if name in segment.shapes else x.shape] for name, x in arrays.items()
            ]

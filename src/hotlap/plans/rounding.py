"""How far rounding alone can move each output of a model, read from what feeds that output."""

import re
import tempfile
from collections import defaultdict
from enum import Flag, auto
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto
from onnx.inliner import inline_local_functions

from hotlap.backends import onnxruntime
from hotlap.backends.interface import Target
from hotlap.model.dataflow import all_nodes, subgraphs
from hotlap.model.onnx_file import OnnxFile
from hotlap.model.signature import Feed
from hotlap.rewrites import graphs

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_SUMS = re.compile("MatMul|Gemm|Conv|LSTM|GRU|RNN|Einsum|Attention|Norm|Pool|Softmax|Sigmoid|Reduce(Sum|Mean|L)")
_QUANTISES = re.compile("^QuantizeLinear|QLinear|DynamicQuantize|NBits")
# For each operator that chooses among numbers, the input that holds them.
_CHOOSES = {"NonMaxSuppression": 1} | dict.fromkeys(
    ("ArgMax", "ArgMin", "TopK", "Hardmax", "Round", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"), 0
)
_RUNS = 16


class Fed(Flag):
    """What lies behind a value."""

    DATA = auto()
    SUMS = auto()
    """Arithmetic whose last bits differ between right runtimes."""
    COARSE = auto()
    """Data that is rounded to int8, or computed in half precision, which the CPU does in float32."""
    CHOICE = auto()
    """A choice among such numbers, which a near tie can turn."""


class Rounding:
    def __init__(self, source: OnnxFile) -> None:
        self._source, proto = source, graphs.skeleton(source.path)
        self._proto = inline_local_functions(proto) if proto.functions else proto
        self.fed = _trace(self._proto.graph, source.signature.input_names)

    def with_ties_turned(self, feeds: list[Feed], nudge: float) -> list[list[list[Any]]]:
        """For each feed, the CPU's outputs in several runs where the numbers to choose among move by up to `nudge`."""
        model = ir.from_proto(onnx.shape_inference.infer_shapes(self._proto))
        ir.external_data.set_base_dir(model.graph, self._source.path.parent)
        editor, signature = graphs.Editor(model, "nudged"), self._source.signature
        for seed, node in enumerate(list(model.graph)):
            value = node.inputs[_CHOOSES[node.op_type]] if node.op_type in _CHOOSES else None
            if value is None or Fed.SUMS not in self.fed[str(value.name)]:
                continue
            if (element := value.dtype or ir.DataType.FLOAT).is_floating_point():
                span: dict[str, Any] = {"low": 1 - nudge, "high": 1 + nudge, "dtype": ir.DataType.FLOAT}
                factors = editor.add(
                    "Cast", editor.add("RandomUniformLike", value, seed=float(seed), **span), to=element
                )
                node.replace_input_with(_CHOOSES[node.op_type], editor.add("Mul", value, factors))
        with tempfile.TemporaryDirectory(prefix="hotlap-", ignore_cleanup_errors=True) as scratch:
            run = onnxruntime.build(Target(graphs.save(model, Path(scratch)), signature), onnxruntime.UNOPTIMIZED).run
            return [[run(signature.output_names, feed, None) for _ in range(_RUNS)] for feed in feeds]


def nearest(actual: Any, answers: list[Any]) -> Any:
    """The nearest to `actual` in the span of these right answers, value by value; the first if none has its form."""
    if not isinstance(actual, np.ndarray) or actual.dtype.kind not in "fiub":
        return answers[0]
    alike = [answer for answer in answers if (answer.shape, answer.dtype) == (actual.shape, actual.dtype)]
    if not alike:
        return answers[0]
    within = np.clip(actual, np.min(alike, 0), np.max(alike, 0)).astype(actual.dtype)
    return np.where(np.isfinite(within), within, alike[0])


def _trace(graph: onnx.GraphProto, inputs: list[str]) -> dict[str, Fed]:
    """A node with subgraphs counts as reading and doing all that they do."""
    fed: dict[str, Fed] = defaultdict(lambda: Fed(0), dict.fromkeys(inputs, Fed.DATA))
    halves = {tensor.name for tensor in graph.initializer if tensor.data_type in _HALVES}
    halves |= {value.name for value in graph.input if value.type.tensor_type.elem_type in _HALVES}
    for node in graph.node:
        if node.op_type in ("Shape", "Size"):
            continue
        inner = list(all_nodes([node]))
        reads = {name for each in inner for name in each.input if name}
        reads |= {value.name for branch in subgraphs(node) for value in branch.output}
        behind = Fed(0)
        for name in reads:
            behind |= fed[name]
        in_half = node.op_type != "Cast" and bool(reads & halves)
        if in_half or any(map(_makes_halves, inner)):
            halves.update(node.output)
        for each in inner if Fed.DATA in behind else ():
            if _SUMS.search(each.op_type):
                behind |= Fed.SUMS | Fed.COARSE if in_half else Fed.SUMS
            if _QUANTISES.search(each.op_type):
                behind |= Fed.COARSE
            if each.op_type in _CHOOSES and Fed.SUMS in behind:
                behind |= Fed.CHOICE
        fed.update(dict.fromkeys(filter(None, node.output), behind))
        if node.op_type == "TopK":  # its values move no more than its input does
            fed[node.output[0]] = fed[node.input[0]] | fed[node.input[-1]]
    return fed


def _makes_halves(node: onnx.NodeProto) -> bool:
    return any(each.t.data_type in _HALVES or (each.name == "to" and each.i in _HALVES) for each in node.attribute)

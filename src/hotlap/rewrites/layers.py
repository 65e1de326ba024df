"""The layers with constant weights, where nearly all of a model's arithmetic is."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from hotlap.model.signature import Feed
from hotlap.rewrites import graphs

_LEAST_WEIGHTS = 256
_RECURRENT = ("lstm", "gru")
READING = 14
"""Fetching a weight from memory takes about as long as this many multiply-adds."""


@dataclass(frozen=True)
class Layer:
    kind: str
    """linear, conv, lstm or gru."""
    node: ir.Node
    name: str
    source: ir.Value
    result: ir.Value
    """After the bias, where an Add of its own applies one."""
    bias_value: ir.Value | None

    @property
    def weights(self) -> np.ndarray:
        """As stored for a convolution or a recurrent layer; [inputs, outputs] for a linear layer."""
        stored = graphs.constant(self.node.inputs[1])
        assert stored is not None
        if self.node.op_type != "Gemm":
            return stored
        scale = np.float32(graphs.attribute(self.node, "alpha", 1.0))
        return scale * (stored.T if graphs.attribute(self.node, "transB", 0) else stored)

    @property
    def bias(self) -> np.ndarray | None:
        stored = graphs.constant(self.bias_value)
        return None if stored is None else stored.ravel() * np.float32(graphs.attribute(self.node, "beta", 1.0))

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return _shape(self.node.inputs[1])

    def work(self, rows: float) -> float:
        """The time that so many rows take, in multiply-adds."""
        recurrent = math.prod(_shape(self.node.inputs[2])) if self.kind in _RECURRENT else 0
        return (rows + READING) * (math.prod(self.weight_shape) + recurrent)


@dataclass(frozen=True)
class Unit:
    """Layers that read one tensor. They share its rounding, so they change precision together."""

    layers: list[Layer]

    @property
    def name(self) -> str:
        return self.layers[0].name

    @property
    def kind(self) -> str:
        return self.layers[0].kind

    @property
    def feeds_a_sum(self) -> bool:
        """Whether a convolution's input is also a residual connection."""
        return self.kind == "conv" and any(node.op_type == "Add" for node in self.layers[0].source.consumers())


def units_of(layers: list[Layer]) -> list[Unit]:
    units: dict[ir.Value, Unit] = {}
    for layer in layers:
        if layer.kind not in _RECURRENT:
            unit = units.setdefault(layer.source, Unit([]))
            # A tensor read both as rows and as an image has no one channel axis: its first kind of reader gets it.
            if not unit.layers or unit.kind == layer.kind:
                unit.layers.append(layer)
    return list(units.values())


def _shape(value: ir.Value | None) -> tuple[int, ...]:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return () if tensor is None or tensor.dtype != ir.DataType.FLOAT else tuple(tensor.shape.numpy())


def find_layers(model: ir.Model, protected: set[str], branch: ir.Graph | None = None) -> list[Layer]:
    """In the order of the main graph, or of `branch`, leaving out those whose results are protected."""
    layers, names = [], set()
    for node in model.graph if branch is None else branch:
        shape = _shape(node.inputs[1]) if node.domain == "" and len(node.inputs) > 1 else ()
        source = node.inputs[0] if node.inputs else None
        if math.prod(shape) < _LEAST_WEIGHTS or source is None or graphs.is_constant(source):
            continue
        if any(value.name in protected for value in node.outputs):
            continue
        result, bias = node.outputs[0], node.inputs[2] if len(node.inputs) > 2 else None
        if node.op_type == "MatMul" and len(shape) == 2:
            kind = "linear"
            if (add := graphs.only_reader(result)) and add.op_type == "Add":
                other = add.inputs[add.inputs[0] is result]
                if _shape(other) == shape[1:]:
                    result, bias = add.outputs[0], other
        elif node.op_type == "Gemm" and not graphs.attribute(node, "transA", 0):
            kind, outputs = "linear", shape[0 if graphs.attribute(node, "transB", 0) else 1]
            if bias is not None and _shape(bias) not in ((outputs,), (1, outputs)):
                continue
        elif node.op_type == "Conv" and (bias is None or _shape(bias)):
            kind = "conv"
        elif node.op_type == "LSTM" and _shape(node.inputs[2]) and not graphs.attribute(node, "layout", 0):
            kind, bias = "lstm", None
        elif node.op_type == "GRU" and _is_plain_gru(node):
            kind, bias = "gru", None
        else:
            continue
        name = node.name or str(result.name)
        while name in names:
            name += "'"
        names.add(name)
        layers.append(Layer(kind, node, name, source, result, bias))
    return layers


def _is_plain_gru(node: ir.Node) -> bool:
    recurrent, bias, lengths = [*node.inputs, None, None][2:5]
    unusual = any(graphs.attribute(node, name) for name in ("layout", "clip", "activations"))
    return bool(_shape(recurrent)) and (bias is None or bool(_shape(bias))) and lengths is None and not unusual


def measure_rows(path: Path, layers: list[Layer], feed: Feed) -> dict[str, float]:
    """For each layer, how many times the call uses its weights: rows, image positions or time steps."""
    if not layers:
        return {}
    watched = [layer.result if layer.kind == "conv" else layer.source for layer in layers]
    shapes = graphs.shapes_seen(path, watched, feed)
    return {
        layer.name: math.prod(shapes[value]) / max(1, shapes[value][1 if layer.kind == "conv" else -1])
        for layer, value in zip(layers, watched, strict=True)
    }

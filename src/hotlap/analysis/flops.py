"""The arithmetic in a graph's products, convolutions, recurrences and attention. A multiply-add counts as two."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import onnx

from hotlap.model.dataflow import all_nodes
from hotlap.model.signature import Shapes

Shape = Sequence[int]


@dataclass(frozen=True)
class Step:
    """One node's run. An optional input that is left out may be missing from `inputs`."""

    operator: str
    inputs: Sequence[Shape]
    output: Shape
    node: onnx.NodeProto | None = None


def _attribute(step: Step, name: str) -> onnx.AttributeProto:
    return next(
        (each for each in (step.node.attribute if step.node else ()) if each.name == name), onnx.AttributeProto()
    )


def _matmul(step: Step) -> int:
    return math.prod(step.output) * step.inputs[0][-2 if _attribute(step, "transA").i else -1]


def _gemm(step: Step) -> int:
    return math.prod(step.inputs[0]) * step.output[-1]


def _convolution(weights: int) -> Callable[[Step], int]:
    return lambda step: math.prod(step.output) * math.prod(step.inputs[weights][1:])


def _recurrence(step: Step) -> int:
    return math.prod(step.inputs[0][:2]) * (math.prod(step.inputs[1]) + math.prod(step.inputs[2]))


def _attention(step: Step) -> int:
    if step.operator == "QAttention" or len(step.inputs[1]) == 2:  # ONNX Runtime's form, which projects its input
        projection = math.prod(step.inputs[0][:2]) * math.prod(step.inputs[1])
        return projection + 2 * math.prod(step.output) * step.inputs[0][1]
    return (math.prod(step.inputs[0]) + math.prod(step.output)) * step.inputs[1][-2]


def _einsum(step: Step) -> int:
    terms = _attribute(step, "equation").s.decode().replace(" ", "").partition("->")[0].split(",")
    sizes: dict[str | int, int] = {}
    for term, shape in zip(terms, step.inputs, strict=True):
        before, _, after = term.partition("...")
        labels = [*before, *range(len(shape) - len(before) - len(after), 0, -1), *after]
        for label, size in zip(labels, shape, strict=True):
            sizes[label] = max(size, sizes.get(label, 0))  # type: ignore[index, arg-type]
    return math.prod(sizes.values()) * (len(terms) > 1)


_MULTIPLY_ADDS: dict[str, Callable[[Step], int]] = {
    **dict.fromkeys(("MatMul", "FusedMatMul", "MatMulInteger", "QLinearMatMul", "MatMulNBits"), _matmul),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat"), _matmul),
    **dict.fromkeys(("Gemm", "FusedGemm", "QGemm"), _gemm),
    **dict.fromkeys(("Conv", "FusedConv", "ConvInteger", "DeformConv"), _convolution(1)),
    "QLinearConv": _convolution(3),
    "ConvTranspose": lambda step: math.prod(step.inputs[0]) * math.prod(step.inputs[1][1:]),
    **dict.fromkeys(("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM"), _recurrence),
    **dict.fromkeys(("Attention", "QAttention", "MultiHeadAttention", "GroupQueryAttention"), _attention),
    "Einsum": _einsum,
}


def count_flops(steps: Iterable[Step]) -> tuple[Counter[str], int]:
    """By operator, and how many products could not be counted."""
    flops, uncounted = Counter[str](), 0
    for step in steps:
        if formula := _MULTIPLY_ADDS.get(step.operator):
            try:
                flops[step.operator] += 2 * formula(step)
            except (IndexError, ValueError):
                uncounted += 1
    return flops, uncounted


def inferred_steps(proto: onnx.ModelProto, shapes: Shapes) -> tuple[list[Step], int]:
    """The products whose shapes follow from the inputs' without running, and how many do not. It changes `proto`."""
    graph = proto.graph
    del graph.value_info[:]
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    for value in graph.input:
        for axis, size in zip(value.type.tensor_type.shape.dim, shapes.get(value.name, ()), strict=False):
            axis.dim_value = size
    try:
        graph = onnx.shape_inference.infer_shapes(proto, data_prop=True).graph
    except onnx.shape_inference.InferenceError:
        graph = proto.graph
    known: dict[str, Shape] = {tensor.name: tensor.dims for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor = value.type.tensor_type
        if tensor.HasField("shape") and all(
            axis.HasField("dim_value") and axis.dim_value >= 0 for axis in tensor.shape.dim
        ):
            known[value.name] = [axis.dim_value for axis in tensor.shape.dim]
    steps = []
    for node in graph.node:
        inputs, output = [name for name in node.input[:4] if name], next(filter(None, node.output), "")
        if node.op_type in _MULTIPLY_ADDS and all(name in known for name in (*inputs, output)):
            steps.append(Step(node.op_type, [known[name] for name in inputs], known[output], node))
    return steps, sum(node.op_type in _MULTIPLY_ADDS for node in all_nodes(graph.node)) - len(steps)

"""Making an exported graph give NaN, and fail, where eager mode does. See also indices.py."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from hotlap.model.pytorch.interface import Interface

_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16)

_POOLS = ("MaxPool", "GlobalMaxPool")
_KEEP_FINITE = {
    "Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization", "InstanceNormalization", "LayerNormalization",
    "Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf", "Gelu", "Add", "Sub",
    "Mul", "Concat", "Split", "Slice", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Gather",
    "Pad", "Resize", "Cast", "Shape", "Constant", "ConstantOfShape", "AveragePool", "GlobalAveragePool", *_POOLS,
}  # fmt: skip


class Sizes(NamedTuple):
    """The sizes that an axis may have: those from `low` to `high` that are `remainder` over a multiple of `step`."""

    low: int = 1
    high: int | None = None
    step: int = 1
    remainder: int = 0

    def __str__(self) -> str:
        span = f"from {self.low} to {self.high}" if self.high else f"from {self.low} up"
        return span + f" in steps of {self.step}" * (self.step > 1)


class _Builder:
    """Adds nodes after a node, and then puts their result in the place of that node's."""

    def __init__(self, value: ir.Value, purpose: str) -> None:
        producer = value.producer()
        assert producer is not None and producer.graph is not None
        self.value, self._producer, self._graph, self._purpose = value, producer, producer.graph, purpose
        self._uses, self._nodes = list(value.uses()), list[ir.Node]()

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [each if isinstance(each, ir.Value) else self.op("Constant", value=ir.tensor(each)) for each in inputs]
        name = f"{self.value.name}/{self._purpose}/{len(self._nodes)}"
        self._nodes.append(ir.node(kind, values, attributes, name=name, outputs=[ir.Value(name=name)]))
        return self._nodes[-1].outputs[0]

    def failing_if(self, condition: ir.Value) -> ir.Value:
        """The value, unchanged unless the condition holds. ONNX has no assertion, but an index can be out of range."""
        assert self.value.dtype is not None
        zero = self.op(
            "Gather", np.zeros(1, self.value.dtype.numpy()), self.op("Cast", condition, to=ir.DataType.INT64)
        )
        return self.op("Or" if self.value.dtype == ir.DataType.BOOL else "Sub", self.value, zero)

    def finish(self, result: ir.Value) -> None:
        value, outputs = self.value, self._graph.outputs
        result.type, result.shape = value.type, value.shape
        self._graph.insert_after(self._producer, self._nodes)
        for node, index in self._uses:
            node.replace_input_with(index, result)
        for index in [index for index, output in enumerate(outputs) if output is value]:
            outputs[index] = result
        value.name, result.name = result.name, value.name


def reduce_as_torch(model: ir.Model, may_be_empty: bool) -> None:
    """ONNX Runtime's maximum skips NaN. Of no values at all, its maximum is an answer and its mean is 0."""
    kinds = ("ReduceMax", "ReduceMin", *(["ReduceMean"] if may_be_empty else []))
    nodes = [node for node in model.graph.all_nodes() if node.op_type in kinds]
    if any(node.outputs[0].dtype is None for node in nodes):
        ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    for node in nodes:
        source, result = node.inputs[0], node.outputs[0]
        if result.dtype is None:
            raise ValueError(f"the type of its {node.op_type} operator is unknown")
        build = _Builder(result, "as_torch")
        if may_be_empty:
            count = build.op("Size", source)
            if node.op_type != "ReduceMean":
                of_nothing = build.op("Less", count, build.op("Size", result))
                result = build.failing_if(of_nothing)
            elif result.dtype in _FLOATS:
                not_a_number = np.array(np.nan, result.dtype.numpy())
                result = build.op("Where", build.op("Equal", count, np.array(0, np.int64)), not_a_number, result)
        if node.op_type != "ReduceMean" and build.value.dtype in _FLOATS:
            # A sum of magnitudes is NaN only if one of them is.
            total = build.op("ReduceL1", *filter(None, node.inputs), **node.attributes)
            result = build.op("Where", build.op("IsNaN", total), total, result)
        if result is not build.value:
            build.finish(result)


def pool_as_torch(model: ir.Model, finite_inputs: Collection[int]) -> None:
    """Max pooling skips NaN in ONNX Runtime, and never gives minus infinity. Most pools can meet neither."""
    if not any(node.op_type in _POOLS for node in model.graph.all_nodes()):
        return
    ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    inputs = enumerate(model.graph.inputs)
    unsafe = {value for at, value in inputs if value.dtype in _FLOATS and at not in finite_inputs}

    def may_stray(value: ir.Value | None) -> bool:
        tensor = ir.convenience.get_const_tensor(value) if value else None
        return value in unsafe or bool(
            tensor is not None and tensor.dtype in _FLOATS and not np.isfinite(tensor.numpy()).all()
        )

    for node in list(model.graph.all_nodes()):
        result = node.outputs[0]
        if node.graph is model.graph and not any(map(may_stray, node.inputs)):
            divisor = node.op_type == "Div" and node.inputs[1] and ir.convenience.get_const_tensor(node.inputs[1])
            if (
                node.op_type in _KEEP_FINITE
                or result.dtype not in (*_FLOATS, None)
                or (divisor and divisor.numpy().all())
            ):
                continue
        elif node.op_type in _POOLS and result.dtype in (*_FLOATS, None):
            unsafe.add(_keep_nan_and_infinity(node))
        unsafe.update(node.outputs)


def _keep_nan_and_infinity(pool: ir.Node) -> ir.Value:
    """A second pool finds the highest rank in each window: 0 for minus infinity, 1 for a number and 2 for NaN."""
    source, build = pool.inputs[0], _Builder(pool.outputs[0], "as_torch")
    dtype = (build.value.dtype or ir.DataType.FLOAT).numpy()
    lowest, one, two = np.array(-np.inf, dtype), np.array(1, np.float32), np.array(2, np.float32)
    ranks = build.op("Cast", build.op("Greater", source, lowest), to=ir.DataType.FLOAT)
    highest = build.op(pool.op_type, build.op("Where", build.op("IsNaN", source), two, ranks), **pool.attributes)
    result = build.op("Where", build.op("Less", highest, one), lowest, build.value)
    result = build.op("Where", build.op("Greater", highest, one), np.array(np.nan, dtype), result)
    build.finish(result)
    return result


def refuse_other_sizes(graph: ir.Graph, interface: Interface, allowed: Mapping[str, Sizes]) -> None:
    """The runtime's error names the node that failed, and that name gives the sizes."""
    for axis, sizes in allowed.items():
        index, at = interface.axes()[axis][0]
        build = _Builder(graph.outputs[0], f"{axis} must be {sizes}")
        size = build.op("Gather", build.op("Shape", graph.inputs[index]), np.array(at, np.int64))
        outside = build.op("Less", size, np.array(sizes.low, np.int64))
        if sizes.high:
            outside = build.op("Or", outside, build.op("Greater", size, np.array(sizes.high, np.int64)))
        if sizes.step > 1:
            remainder = build.op("Mod", size, np.array(sizes.step, np.int64))
            on_step = build.op("Equal", remainder, np.array(sizes.remainder, np.int64))
            outside = build.op("Or", outside, build.op("Not", on_step))
        build.finish(build.failing_if(outside))

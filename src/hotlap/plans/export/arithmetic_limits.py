"""Nodes that raise where a runtime computes more coarsely than it did when the model was checked.

Each is a tiny product with a known result. It reads an input, or it would be folded away with exact arithmetic.
"""

import numpy as np
import onnx_ir as ir

from hotlap.plans.export.refusals import Inexpressible, Refusals

_WIDTH = 32
# For each of OpenVINO's precisions, two numbers that it tells apart, and that coarser or narrower ones do not.
TOLD_APART = {"f32": (1 + 2**-12, 1), "f16": (1 + 2**-9, 1), "bf16": (2**17 + 2**10, 2**17)}


def _zero_or_one(graph: Refusals) -> ir.Value:
    """Known only at run time."""
    numbers = [spec for spec in graph.signature.inputs if spec.type.startswith("tensor(") and spec.dtype.kind in "fiub"]
    if not numbers:
        raise Inexpressible("it has no input of numbers with which to test the CPU")
    bounds = np.array([0]), np.array([1])
    first = graph.add("Slice", graph.add("Reshape", graph.read(numbers[0]), np.array([-1])), *bounds)
    total = graph.add("ReduceSum", graph.add("Cast", first, to=ir.DataType.FLOAT), keepdims=0)
    return graph.add("Cast", graph.add("Less", total, np.float32(0)), to=ir.DataType.FLOAT)


def require_full_int8(graph: Refusals, runtime: str) -> None:
    """x86 CPUs without VNNI add pairs of int8 products in 16 bits, which halves this sum."""
    rows = graph.add("Add", _zero_or_one(graph), np.full((2, _WIDTH), 254, np.float32))
    one, weights = np.float32(1), np.full((_WIDTH, _WIDTH), 127, np.int8)
    codes = graph.add("QuantizeLinear", rows, one, np.uint8(0))
    if runtime == "openvino":  # it takes only this form to its int8 kernels, and ONNX Runtime may not fuse it
        restored = graph.add("DequantizeLinear", codes, one, np.uint8(0))
        product = graph.add("MatMul", restored, graph.add("DequantizeLinear", weights, one, np.int8(0)))
    else:
        product = graph.add("Cast", graph.add("MatMulInteger", codes, weights), to=ir.DataType.FLOAT)
    why = "these int8 weights saturate on an x86 CPU without VNNI: tune the model on this CPU"
    graph.refuse(why, graph.add("Less", product, np.float32(0.75 * _WIDTH * 254 * 127)))


def require_precision(graph: Refusals, precision: str) -> None:
    """OpenVINO's default is bf16 or fp16 where the CPU has it, and its IR cannot ask for another."""
    larger, smaller = TOLD_APART[precision]
    weights = np.zeros((_WIDTH, _WIDTH), np.float32)
    weights[0], weights[1] = larger, -smaller
    product = graph.add("MatMul", graph.add("Add", _zero_or_one(graph), np.ones((2, _WIDTH), np.float32)), weights)
    why = f"this model needs INFERENCE_PRECISION_HINT={precision}: pass the properties in settings.json"
    graph.refuse(why, graph.add("Less", product, np.float32((larger - smaller) / 2)))

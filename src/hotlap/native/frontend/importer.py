"""What turns one of ONNX's nodes into parts."""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from hotlap.native.expressions import EXACT, REDUCTIONS
from hotlap.native.frontend.graph import Graph, Part, as_array
from hotlap.native.kernels.elementwise import IN_REGISTERS, OPERATIONS
from hotlap.native.movement import MOVEMENTS
from hotlap.native.views import Unsupported
from hotlap.rewrites import graphs

FLOAT = "float32"
OTHER_TYPES = "there is no kernel for its types"
_GIVES_FLAGS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN"}
_NEEDS_FLOATS = {"Exp", "Tanh", "Sigmoid", "Erf", "Log", "Softplus", "Sqrt", "Floor", "Ceil", "IsNaN", *REDUCTIONS}


class Importer:
    """A subclass has a method for each of its operators, which takes the inputs' names and returns the result's."""

    def __init__(self, graph: Graph, node: ir.Node, place: int, is_known: bool, known: set[str]) -> None:
        self.graph, self.node, self.place, self.is_known, self.known = graph, node, place, is_known, known
        self.inputs = [value.name or "" if value else "" for value in node.inputs]
        self.outputs = [value.name or "" for value in node.outputs]
        self.made: list[Part] = []

    @classmethod
    def takes(cls, op: str) -> bool:
        return op[:1].isupper() and hasattr(cls, op)

    def parts(self) -> list[Part]:
        dtypes, op = self.graph.dtypes, self.node.op_type
        self.require(not self.node.domain, "it is not a standard operator")
        self.require(all(dtypes[name] in IN_REGISTERS for name in (*self.inputs, *self.outputs) if name), OTHER_TYPES)
        # Bytes, as a picture comes in, are only moved and widened.
        computed = () if op in MOVEMENTS else self.outputs if op == "Cast" else (*self.inputs, *self.outputs)
        self.require(all(dtypes[name] != "uint8" for name in computed if name), OTHER_TYPES)
        self.convert(op)
        is_exact = all(part.op in EXACT or part.op in MOVEMENTS for part in self.made)
        self.require(is_exact or not self.is_known, "it computes with shapes in a way that NumPy might round otherwise")
        return self.made

    def convert(self, op: str) -> None:
        self.require(self.takes(op) or op in OPERATIONS or op == "Cast", "there is no kernel for it")
        self.require(not any(self.outputs[1:]), "there is no kernel for its other outputs")
        result = getattr(self, op, functools.partial(self.step, op))(*self.inputs)
        if not self.made or self.made[-1].outputs != [result]:
            self.add("Identity", result)
        self.made[-1].outputs = self.outputs[:1]

    def require(self, condition: object, otherwise: str) -> None:
        if not condition:
            raise Unsupported(otherwise)

    def attribute(self, name: str, default: Any = None) -> Any:
        value = graphs.attribute(self.node, name, default)
        return list(value) if isinstance(value, tuple) else value

    def array(self, name: str) -> np.ndarray:
        self.require(name in self.graph.constants, "a weight or a setting is computed")
        return as_array(self.graph.constants[name])

    def rank(self) -> int:
        self.require(self.inputs[0] in self.graph.shapes, "its rank is not known")
        return len(self.graph.shapes[self.inputs[0]])

    def add(self, op: str, *inputs: str, dtype: str | None = None, **settings: Any) -> str:
        name = f"hotlap value {self.place}.{len(self.made)}"
        self.graph.dtypes[name] = dtype or self.graph.dtypes[inputs[0]]
        self.made.append(Part(op, list(inputs), [name], settings, [self.place], self.is_known))
        return name

    def step(self, op: str, *operands: str | float, **settings: Any) -> str:
        dtypes = self.graph.dtypes
        dtype = next((dtypes[each] for each in reversed(operands[op == "Where" :]) if isinstance(each, str)), FLOAT)
        inputs = [each if isinstance(each, str) else self.graph.add_constant(each, dtype) for each in operands]
        self.require(dtype == FLOAT or not (op in _NEEDS_FLOATS or (op == "Div" and not self.is_known)), OTHER_TYPES)
        result = dtypes[self.outputs[0]] if op == "Cast" else "bool" if op in _GIVES_FLAGS else dtype
        return self.add(op, *inputs, dtype=result, **settings)

    def weights(self, name: str) -> np.ndarray:
        weights = self.array(name)
        self.require(
            weights.dtype == FLOAT and weights.size and np.isfinite(weights).all(),
            "its weights are not finite float32",
        )
        return weights

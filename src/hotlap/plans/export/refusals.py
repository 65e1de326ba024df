"""ONNX nodes that make a runtime raise, and joining them to a model in ONNX or in OpenVINO's IR.

They are built as a small model of their own, which reads the real one's inputs and passes one of its outputs on.
"""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from hotlap.model.dataflow import all_nodes
from hotlap.model.signature import CHECKS_OUTPUT, Signature, ValueSpec, is_native
from hotlap.rewrites import graphs
from hotlap.rewrites.half import KEEP_PRECISION

LEAST_OPSET = 9  # for comparing integers
OPSET = 13


class Inexpressible(Exception):
    """A limit that the model's file cannot hold. Its message continues "because"."""


class Refusals(graphs.Editor):
    def __init__(self, signature: Signature, opset: int = OPSET, prefix: str = "hotlap_limit") -> None:
        super().__init__(ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": opset}), ir_version=8), prefix)
        self.signature, self._prefix = signature, prefix
        self._zero: ir.Value | None = None
        """What the latest refusal lets through."""

    def __bool__(self) -> bool:
        return self._zero is not None

    def spec(self, name: str) -> ValueSpec:
        return next(spec for spec in self.signature.inputs if spec.name == name)

    def read(self, spec: ValueSpec, name: str | None = None) -> ir.Value:
        """An input or output of the real model."""
        name = name or spec.name
        if not spec.type.startswith("tensor("):
            raise Inexpressible(f"its limits are on '{name}', which is {spec.type}")
        if not any(value.name == name for value in self.graph.inputs):
            element = ir.DataType[spec.type.removeprefix("tensor(").rstrip(")").upper()]
            shape = None if spec.shape is None else ir.Shape([None] * len(spec.shape))
            self.graph.inputs.append(ir.Value(name=name, type=ir.TensorType(element), shape=shape))
        return next(value for value in self.graph.inputs if value.name == name)

    def floats(self, spec: ValueSpec) -> ir.Value:
        """Cast before anything else, since OpenVINO computes 64-bit integers in 32 bits."""
        value = self.read(spec)
        return value if spec.dtype == np.float32 else self.add("Cast", value, to=ir.DataType.FLOAT)

    def count(self, flags: ir.Value) -> ir.Value:
        return self.add("ReduceSum", self.add("Cast", flags, to=ir.DataType.INT64), keepdims=0)

    def any_of(self, *flags: ir.Value) -> ir.Value:
        return functools.reduce(functools.partial(self.add, "Or"), flags)

    def refuse(self, why: str, *faults: ir.Value) -> None:
        """Raise if any of these booleans is true, with `why` as the name of the node that fails.

        It reshapes a vector, which each fault makes longer, to a scalar: shapes are checked on every device, where a
        bad index often gives zeros. The scalar is the count of faults, since OpenVINO folds away a constant's Reshape.
        """
        if self.opset < LEAST_OPSET:
            raise Inexpressible(f"its limits need opset {LEAST_OPSET}, and it has {self.opset}")
        counts = [*map(self.count, faults), *([] if self._zero is None else [self._zero])]
        total = functools.reduce(functools.partial(self.add, "Add"), counts)
        vector = self.add("Expand", total, self.add("Add", total, np.array([1])))
        node = self.node("Reshape", [vector, np.zeros(0, np.int64)])
        node.name, self._zero = f"{node.name}: {why}", node.outputs[0]

    def _finish(self, outputs: Sequence[ValueSpec], keep_shape: bool) -> tuple[onnx.ModelProto, str, str]:
        """The small model, the output that waits for it, and the name under which it reads that output.

        One output is enough to keep the nodes from being pruned, since runtimes compute them all. The smallest is
        copied.
        """
        plain = [spec for spec in outputs if spec.type.startswith("tensor(") and is_native(spec.dtype)]
        tied, unchecked = "", f"{self._prefix}_unchecked"
        if plain:  # otherwise it runs on ONNX Runtime's CPU provider, which runs nodes that nothing reads
            spec = min(plain, key=lambda each: math.prod(x if isinstance(x, int) else 64 for x in each.shape or ()))
            value = self.read(ValueSpec(unchecked, spec.type, None))
            if keep_shape:  # a Reshape would make it dynamic in OpenVINO
                result = self.add("Gather", self.with_axes("Unsqueeze", value, [0]), self._zero)
            else:  # a device would have to read the index, and QNN cannot compile that
                result = self.add("Reshape", value, self.add("Add", self.add("Shape", value), self._zero))
            tied = result.name = spec.name
            result.type = self.graph.inputs[-1].type
            self.graph.outputs.append(result)
        return ir.to_proto(self.model), tied, unchecked

    @classmethod
    def for_onnx(cls, model: onnx.ModelProto, signature: Signature) -> "Refusals":
        standard = [entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")]
        if not standard:
            model.opset_import.append(onnx.helper.make_opsetid("", OPSET))
        # The model may hold refusals already.
        return cls(signature, max(standard, default=OPSET), f"hotlap_limit{len(model.graph.node)}")

    def join_onnx(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        computed = {name for node in graph.node for name in node.output}
        small, tied, unchecked = self._finish(
            [spec for spec in self.signature.outputs if spec.name in computed], keep_shape=False
        )
        for node in all_nodes(graph.node) if tied else ():
            for names in (node.input, node.output):
                names[:] = [unchecked if name == tied else name for name in names]
        # Old files list every initializer as an input.
        graph.node.extend(onnx.helper.make_node("Constant", [], [t.name], value=t) for t in small.graph.initializer)
        graph.node.extend(small.graph.node)
        for value in [value for value in graph.output if value.name == CHECKS_OUTPUT]:
            graph.output.remove(value)

    def join_openvino(self, ov: Any, model: Any, in_half: bool) -> Any:
        """A model with the source's inputs and outputs. `in_half` says that it will run in bf16 or fp16."""
        signature, results = self.signature, model.get_results()
        outputs = [spec for spec in signature.outputs if spec.name not in signature.input_names]
        proto, tied, unchecked = self._finish(outputs, keep_shape=True)
        if not tied:
            raise Inexpressible("it has no output of its own")
        small, result = ov.Core().read_model(proto.SerializeToString()), results[signature.output_names.index(tied)]
        if in_half:
            _keep_in_float32(small)
        sources = {name: port for port in model.inputs for name in port.get_names()}
        sources |= {unchecked: result.input_value(0), CHECKS_OUTPUT: results[-1].input_value(0)}
        parameters = model.get_parameters()
        for port in small.inputs:
            if source := next((sources[name] for name in port.get_names() if name in sources), None):
                for reader in port.get_target_inputs():
                    reader.replace_source_output(source)
            else:  # an input that only its limits read
                parameters.append(port.get_node())
        tensor = result.input_value(0).get_tensor()
        tensor.set_names(tensor.get_names() - {tied} | {unchecked})
        results[signature.output_names.index(tied)] = small.get_results()[0]
        joined = ov.Model(results[: len(signature.outputs)], parameters, model.get_friendly_name())
        joined.validate_nodes_and_infer_types()
        return joined


def _keep_in_float32(small: Any) -> None:
    """All but the products, which are there to show how the rest of the model is computed."""
    products, frontier = set(), [node for node in small.get_ops() if node.get_type_name() == "MatMul"]
    while frontier:
        products.add((node := frontier.pop()).get_name())
        frontier += [port.get_node() for port in node.input_values()]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        for node in small.get_ops():
            if node.get_name() not in products and node.get_type_name() != "Result":
                node.get_rt_info()[KEEP_PRECISION] = ""

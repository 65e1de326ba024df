"""ONNX's general operators as movements, elementwise steps, reductions, products and recurrent layers."""

import functools
import itertools
import math

import numpy as np

from hotlap.native.frontend.graph import Part
from hotlap.native.frontend.importer import FLOAT, OTHER_TYPES, Importer
from hotlap.native.kernels.recurrent import WIDEST_STATE
from hotlap.native.movement import MOVEMENTS

_CELL_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}


class GeneralImporter(Importer):
    def convert(self, op: str) -> None:
        (self.movement if op in MOVEMENTS else self.recurrent if op in _CELL_ACTIVATIONS else super().convert)(op)

    # Movements

    def movement(self, op: str) -> None:
        settings = {name: self.attribute(name) for name in self.node.attributes}
        deciding = self.inputs if op == "Range" else () if op in ("Concat", "Gather") else self.inputs[1:]
        self.require(self.known.issuperset(filter(None, deciding)), "a shape or an index depends on the inputs' values")
        self.require(op != "Range" or self.graph.dtypes[self.inputs[0]] != FLOAT, OTHER_TYPES)
        self.require(not settings.pop("batch_dims", 0), "it has batch axes")
        self.require(op != "SpaceToDepth" or settings.pop("mode", "DCR") == "DCR", "its blocks are in another order")
        if op == "Pad" and settings.get("mode", "constant") != "constant" and self.inputs[1] in self.graph.constants:
            self.require(self.array(self.inputs[1]).min() >= 0, "runtimes differ on repeating an edge that is cut")
        if op == "Split":
            settings |= {"parts": len(self.outputs), "is_even": settings.pop("num_outputs", None) is None}
        self.made.append(Part(op, self.inputs, self.outputs, settings, [self.place], self.is_known))

    def ConstantOfShape(self, shape: str) -> str:
        self.require(shape in self.known, "a shape depends on the inputs' values")
        value = np.float32(0) if (given := self.attribute("value")) is None else given.numpy().reshape(())
        return self.add("Expand", self.graph.add_constant(value, value.dtype.name), shape)

    # Elementwise

    def _chain(self, op: str, operands: tuple[str, ...]) -> str:
        return functools.reduce(functools.partial(self.step, op), operands)

    def Min(self, *operands: str) -> str:
        return self._chain("Min", operands)

    def Max(self, *operands: str) -> str:
        return self._chain("Max", operands)

    def Sum(self, *operands: str) -> str:
        return self._chain("Add", operands)

    def Div(self, x: str, divisor: str) -> str:
        """Multiplying is quicker and may round the other way, which could matter before a Floor, but not in GELU."""
        constant, readers = self.graph.scalar(divisor), {node.op_type for node in self.node.outputs[0].consumers()}
        if readers == {"Erf"} and constant is not None and not constant.ndim and 1e-6 < abs(constant) < 1e6:
            return self.step("Mul", x, 1 / float(constant))
        return self.step("Div", x, divisor)

    def Reciprocal(self, x: str) -> str:
        return self.step("Div", 1, x)

    def Pow(self, x: str, exponent: str) -> str:
        power = self.array(exponent)
        self.require(not power.ndim and power in (1, 2, 3), "it is not a square or a cube")
        return self._chain("Mul", (x,) * int(power))

    def Clip(self, x: str, low: str = "", high: str = "") -> str:
        """A bound that is left out is the largest finite number."""
        limits = np.finfo(np.float32) if self.graph.dtypes[x] == FLOAT else np.iinfo(self.graph.dtypes[x])
        for bound in filter(None, (low, high)):
            self.require(
                not np.isnan(self.array(bound)).any() and not self.array(bound).ndim, "its bounds are not plain numbers"
            )
        return self.step("Min", self.step("Max", x, low or limits.min), high or limits.max)  # type: ignore[arg-type]

    def PRelu(self, x: str, slope: str | float) -> str:
        return self.step("Where", self.step("Less", x, 0), self.step("Mul", x, slope), x)

    def LeakyRelu(self, x: str) -> str:
        return self.PRelu(x, self.attribute("alpha", 0.01))

    def Elu(self, x: str) -> str:
        below = self.step("Mul", self.step("Sub", self.step("Exp", x), 1), self.attribute("alpha", 1.0))
        return self.step("Where", self.step("Less", x, 0), below, x)

    def HardSigmoid(self, x: str, alpha: float = 0.2) -> str:
        line = self.step("Add", self.step("Mul", x, self.attribute("alpha", alpha)), self.attribute("beta", 0.5))
        return self.step("Max", self.step("Min", line, 1), 0)

    def HardSwish(self, x: str) -> str:
        return self.step("Mul", x, self.HardSigmoid(x, 1 / 6))

    def Swish(self, x: str) -> str:
        return self.step("Mul", x, self.step("Sigmoid", self.step("Mul", x, self.attribute("alpha", 1.0))))

    def Mish(self, x: str) -> str:
        return self.step("Mul", x, self.step("Tanh", self.step("Softplus", x)))

    def Gelu(self, x: str) -> str:
        if self.attribute("approximate") == "tanh":
            cubic = self.step("Add", x, self.step("Mul", self._chain("Mul", (x, x, x)), 0.044715))
            odd = self.step("Tanh", self.step("Mul", cubic, math.sqrt(2 / math.pi)))
        else:
            odd = self.step("Erf", self.step("Mul", x, math.sqrt(0.5)))
        return self.step("Mul", x, self.step("Mul", self.step("Add", odd, 1), 0.5))

    def BatchNormalization(self, x: str, *weights: str) -> str:
        self.require(not self.attribute("training_mode"), "it is in training mode")
        scale, bias, mean, variance = (self.array(name).reshape(-1, *[1] * (self.rank() - 2)) for name in weights)
        factor = scale / np.sqrt(variance + np.float32(self.attribute("epsilon", 1e-5)))
        scaled = self.step("Mul", x, self.graph.add_constant(factor))
        return self.step("Add", scaled, self.graph.add_constant(bias - mean * factor))

    # Reductions

    def _reduced(self, x: str, given: str, op: str, then: str | None = None) -> str:
        """One run of neighbouring axes at a time."""
        axes = self.array(given).ravel().tolist() if given else self.attribute("axes")
        self.require(axes or not self.attribute("noop_with_empty_axes"), "it reduces nothing")
        self.require(axes := axes or list(range(self.rank())), "it reduces nothing")
        axes = sorted({axis % self.rank() for axis in axes} if min(axes) < 0 <= max(axes) else set(axes))
        for _, run in itertools.groupby(enumerate(axes), lambda pair: pair[1] - pair[0]):
            x = self.step(op, x, axes=[axis for _, axis in run])
        x = self.step(then, x) if then else x
        return x if self.attribute("keepdims", 1) else self.add("Squeeze", x, self.graph.add_constant(axes, "int64"))

    def ReduceSum(self, x: str, axes: str = "") -> str:
        return self._reduced(x, axes, self.node.op_type)

    ReduceMean = ReduceMax = ReduceSum

    def ReduceSumSquare(self, x: str, axes: str = "") -> str:
        return self._reduced(self.step("Mul", x, x), axes, "ReduceSum")

    def ReduceL2(self, x: str, axes: str = "") -> str:
        return self._reduced(self.step("Mul", x, x), axes, "ReduceSum", "Sqrt")

    def GlobalAveragePool(self, x: str) -> str:
        return self.step("ReduceMean", x, axes=list(range(2, self.rank())))

    def GlobalMaxPool(self, x: str) -> str:
        return self.step("ReduceMax", x, axes=list(range(2, self.rank())))

    def LogSoftmax(self, x: str) -> str:
        axes = [self.attribute("axis", -1)]
        shifted = self.step("Sub", x, self.step("ReduceMax", x, axes=axes))
        return self.step("Sub", shifted, self.step("Log", self.step("ReduceSum", self.step("Exp", shifted), axes=axes)))

    def Softmax(self, x: str) -> str:
        """Fusion breaks up those that are not part of attention."""
        axis, value = self.attribute("axis", -1), self.node.inputs[0]
        is_last = axis == (len(value.shape) - 1 if value and value.shape is not None else -1)
        return self.add("Softmax", x, axis=-1 if is_last else axis)

    def _normalised(self, x: str, axes: list[int], scale: str, bias: str = "", centres: bool = True) -> str:
        self.require(self.attribute("stash_type", 1) == 1, OTHER_TYPES)
        x = self.step("Sub", x, self.step("ReduceMean", x, axes=axes)) if centres else x
        variance = self.step("ReduceMean", self.step("Mul", x, x), axes=axes)
        factor = self.step("Div", 1, self.step("Sqrt", self.step("Add", variance, self.attribute("epsilon", 1e-5))))
        scaled = self.step("Mul", self.step("Mul", x, factor), scale)
        return self.step("Add", scaled, bias) if bias else scaled

    def LayerNormalization(self, x: str, scale: str, bias: str = "") -> str:
        axis = self.attribute("axis", -1)
        axes = list(range(axis if axis < 0 else axis - self.rank(), 0))
        return self._normalised(x, axes, scale, bias, centres=self.node.op_type == "LayerNormalization")

    RMSNormalization = LayerNormalization

    def InstanceNormalization(self, x: str, *weights: str) -> str:
        scale, bias = (
            self.graph.add_constant(self.array(name).reshape(-1, *[1] * (self.rank() - 2))) for name in weights
        )
        return self._normalised(x, list(range(2, self.rank())), scale, bias)

    # Layers

    def MatMul(self, x: str, other: str) -> str:
        self.require(self.graph.dtypes[x] == FLOAT, OTHER_TYPES)
        if other not in self.graph.constants or len(self.graph.constants[other].shape) != 2:
            return self.add("MatMul", x, other)  # for attention to claim
        self.weights(other)
        return self.add("Linear", x, weights=other, transposed=False)

    def Gemm(self, x: str, weights: str, bias: str = "") -> str:
        self.require(self.weights(weights).ndim == 2, "its weights are not one matrix")
        x = self.add("Transpose", x, perm=[1, 0]) if self.attribute("transA") else x
        result = self.add("Linear", x, weights=weights, transposed=bool(self.attribute("transB")))
        alpha, beta = self.attribute("alpha", 1.0), self.attribute("beta", 1.0)
        result = result if alpha == 1 else self.step("Mul", result, alpha)
        return (
            self.step("Add", result, bias if beta == 1 else self.step("Mul", bias, beta)) if bias and beta else result
        )

    def recurrent(self, op: str) -> None:
        x, given, own, bias, lengths, state, cell, peepholes = [*self.inputs, *[""] * 5][:8]
        backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[
            self.attribute("direction", "forward")
        ]
        weights, usual = list(filter(None, (given, own, bias))), _CELL_ACTIVATIONS[op]
        activations = [name.capitalize() for name in self.attribute("activations") or usual * len(backwards)]
        kind = activations[0] if op == "RNN" else op
        is_usual = activations == usual * len(backwards) or (op == "RNN" and set(activations) == {"Relu"})
        unusual = peepholes or any(self.attribute(name) for name in ("clip", "layout", "input_forget"))
        self.require(is_usual and not unusual, "it has peepholes, clipping, or another layout or activation")
        for name in weights:
            self.weights(name)
        self.require(self.array(own).shape[-1] <= WIDEST_STATE, "its state is too wide")
        kind += ", reset first" * (op == "GRU" and not self.attribute("linear_before_reset"))
        settings = {"kind": kind, "backwards": backwards, "weights": weights}
        self.made.append(
            Part("Recurrent", [x, lengths, state, cell], self.outputs, settings, [self.place], self.is_known)
        )

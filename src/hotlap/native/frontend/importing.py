"""ONNX's operators as elementwise steps, reductions, movements and layers. Any other is left to ONNX Runtime."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from hotlap.native.convolutions import FEW_CHANNELS
from hotlap.native.expressions import EXACT, REDUCTIONS
from hotlap.native.frontend import tabular
from hotlap.native.frontend.graph import FOREIGN, Graph, Part
from hotlap.native.kernels.elementwise import IN_REGISTERS, OPERATIONS
from hotlap.native.kernels.recurrent import WIDEST_STATE
from hotlap.native.kernels.windows import MOST_TAPS
from hotlap.native.movement import MOVEMENTS
from hotlap.native.resizing import PLACES
from hotlap.native.views import Unsupported
from hotlap.rewrites import graphs

_FLOAT = "float32"
_OTHER_TYPES = "there is no kernel for its types"
_GIVES_FLAGS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN"}
_NEEDS_FLOATS = {"Exp", "Tanh", "Sigmoid", "Erf", "Log", "Softplus", "Sqrt", "Floor", "Ceil", "IsNaN", *REDUCTIONS}
_CELL_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}


def import_graph(model: ir.Model, varying: set[str], exact: set[str]) -> Graph:
    """`varying` names the random values, and `exact` those that trees depend on."""
    graph = Graph([str(value.name) for value in model.graph.outputs])
    for value in (*model.graph.inputs, *model.graph.initializers.values(), *_results(model.graph)):
        name = str(value.name)
        is_tensor = isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING
        graph.dtypes[name] = value.dtype.numpy().name if is_tensor and value.dtype else "other"
        if (tensor := ir.convenience.get_const_tensor(value)) is not None and graph.dtypes[name] in IN_REGISTERS:
            graph.constants[name] = tensor
        if value.shape is not None:
            graph.shapes[name] = tuple(size if isinstance(size, int) else None for size in value.shape)
    known = set(model.graph.initializers)
    for place, node in enumerate(model.graph):
        inputs, outputs = inputs_of(node), [value.name or "" for value in node.outputs]
        is_known = known.issuperset(inputs) and varying.isdisjoint(outputs)
        is_known |= node.op_type in ("Shape", "Size") and not node.domain
        if outputs[0] not in graph.constants:
            try:
                parts = _Importer(graph, node, place, is_known, known).parts()
                if exact.intersection(outputs) and tabular.rounds_otherwise(node, parts):
                    raise Unsupported("a tree reads its result, which might be rounded otherwise")
                graph.parts += parts
            except Unsupported as reason:
                stored = [name for name in inputs if name not in model.graph.initializers]
                graph.parts.append(Part(FOREIGN, stored, outputs, {}, [place], is_known))
                graph.reasons[place] = str(reason)
        known.update(outputs if is_known else ())
    tabular.set_labelling_aside(graph)
    return graph


def _results(graph: ir.Graph) -> Iterator[ir.Value]:
    return (value for node in graph for value in node.outputs if value.name)


def inputs_of(node: ir.Node) -> list[str]:
    """With those that its subgraphs read from outside."""
    inner = [each for graph in graphs.subgraphs(node) for each in graph.all_nodes()]
    values = [*node.inputs, *(value for each in inner for value in each.inputs)]
    return list(
        dict.fromkeys(str(value.name) for value in values if value and value.name and value.graph is node.graph)
    )


def _by_phase(weights: np.ndarray, strides: list[int], dilations: list[int], groups: int) -> tuple[np.ndarray, bool]:
    """A transposed convolution's weights for an ordinary one, and whether zeros had to be added."""
    channels, columns, *window = weights.shape
    taps = [(size - 1) * gap // stride + 1 for size, gap, stride in zip(window, dilations, strides, strict=True)]
    spread = np.zeros((channels, columns, *np.multiply(taps, strides)), np.float32)
    spread[:, :, *[slice(0, size * gap, gap) for size, gap in zip(window, dilations, strict=True)]] = weights
    apart = spread.reshape(groups, -1, columns, *[size for pair in zip(taps, strides, strict=True) for size in pair])
    along, phases = range(3, apart.ndim, 2), range(4, apart.ndim, 2)
    order = [0, *([*phases, 2] if groups == 1 else [2, *phases]), 1, *along]
    return np.flip(apart, tuple(along)).transpose(order).reshape(
        -1, channels // groups, *taps
    ), spread.size > weights.size


class _Importer:
    """It has a method for each operator that is not one step or one movement. Each returns its result's name."""

    def __init__(self, graph: Graph, node: ir.Node, place: int, is_known: bool, known: set[str]) -> None:
        self.graph, self.node, self.place, self.is_known, self.known = graph, node, place, is_known, known
        self.inputs = [value.name or "" if value else "" for value in node.inputs]
        self.outputs = [value.name or "" for value in node.outputs]
        self.made: list[Part] = []

    def parts(self) -> list[Part]:
        op, dtypes = self.node.op_type, self.graph.dtypes
        if self.node.domain == tabular.DOMAIN:
            return tabular.TabularImporter(self).parts()
        self.require(not self.node.domain, "it is not a standard operator")
        self.require(all(dtypes[name] in IN_REGISTERS for name in (*self.inputs, *self.outputs) if name), _OTHER_TYPES)
        if op in MOVEMENTS:
            self.movement(op)
        elif op in _CELL_ACTIVATIONS:
            self.recurrent(op)
        else:
            is_step = op in OPERATIONS or op == "Cast"
            rule: Callable[..., str] | None = getattr(self, op, functools.partial(self.step, op) if is_step else None)
            self.require(
                rule is not None and op[0].isupper() and not any(self.outputs[1:]), "there is no kernel for it"
            )
            assert rule
            result = rule(*self.inputs)
            if not self.made or self.made[-1].outputs != [result]:
                self.add("Identity", result)
            self.made[-1].outputs = self.outputs[:1]
        is_exact = all(part.op in EXACT or part.op in MOVEMENTS for part in self.made)
        self.require(is_exact or not self.is_known, "it computes with shapes in a way that NumPy might round otherwise")
        return self.made

    def require(self, condition: object, otherwise: str) -> None:
        if not condition:
            raise Unsupported(otherwise)

    def attribute(self, name: str, default: Any = None) -> Any:
        value = graphs.attribute(self.node, name, default)
        return list(value) if isinstance(value, tuple) else value

    def array(self, name: str) -> np.ndarray:
        self.require(name in self.graph.constants, "a weight or a setting is computed")
        return np.asarray(self.graph.constants[name])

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
        dtype = next((dtypes[each] for each in reversed(operands[op == "Where" :]) if isinstance(each, str)), _FLOAT)
        inputs = [each if isinstance(each, str) else self.graph.add_constant(each, dtype) for each in operands]
        self.require(dtype == _FLOAT or not (op in _NEEDS_FLOATS or (op == "Div" and not self.is_known)), _OTHER_TYPES)
        result = dtypes[self.outputs[0]] if op == "Cast" else "bool" if op in _GIVES_FLAGS else dtype
        return self.add(op, *inputs, dtype=result, **settings)

    # Movements

    def movement(self, op: str) -> None:
        settings = {name: self.attribute(name) for name in self.node.attributes}
        deciding = self.inputs if op == "Range" else () if op in ("Concat", "Gather") else self.inputs[1:]
        self.require(self.known.issuperset(filter(None, deciding)), "a shape or an index depends on the inputs' values")
        self.require(op != "Range" or self.graph.dtypes[self.inputs[0]] != _FLOAT, _OTHER_TYPES)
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
        limits = np.finfo(np.float32) if self.graph.dtypes[x] == _FLOAT else np.iinfo(self.graph.dtypes[x])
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
        self.require(self.attribute("stash_type", 1) == 1, _OTHER_TYPES)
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

    def _weights(self, name: str) -> np.ndarray:
        weights = self.array(name)
        self.require(
            weights.dtype == _FLOAT and weights.size and np.isfinite(weights).all(),
            "its weights are not finite float32",
        )
        return weights

    def MatMul(self, x: str, other: str) -> str:
        self.require(self.graph.dtypes[x] == _FLOAT, _OTHER_TYPES)
        if other not in self.graph.constants or len(self.graph.constants[other].shape) != 2:
            return self.add("MatMul", x, other)  # for attention to claim
        self._weights(other)
        return self.add("Linear", x, weights=other, transposed=False)

    def Gemm(self, x: str, weights: str, bias: str = "") -> str:
        self.require(self._weights(weights).ndim == 2, "its weights are not one matrix")
        x = self.add("Transpose", x, perm=[1, 0]) if self.attribute("transA") else x
        result = self.add("Linear", x, weights=weights, transposed=bool(self.attribute("transB")))
        alpha, beta = self.attribute("alpha", 1.0), self.attribute("beta", 1.0)
        result = result if alpha == 1 else self.step("Mul", result, alpha)
        return (
            self.step("Add", result, bias if beta == 1 else self.step("Mul", bias, beta)) if bias and beta else result
        )

    def _window(self, window: list[int]) -> dict[str, Any]:
        ones, automatic = [1] * len(window), self.attribute("auto_pad", "NOTSET")
        pads = self.attribute("pads", [0] * 2 * len(window)) if automatic == "NOTSET" else [0] * 2 * len(window)
        settings = {name: self.attribute(name, ones) for name in ("strides", "dilations")}
        self.require(min(pads) >= 0 and self.attribute("kernel_shape", window) == window, "its settings are unusual")
        is_same = automatic.startswith("SAME")
        self.require(not is_same or settings["dilations"] == ones, "runtimes differ on dilation with automatic padding")
        return {**settings, "pads": automatic if is_same else pads}

    def _with_bias(self, result: str, bias: np.ndarray | None, axes: int) -> str:
        return (
            result if bias is None else self.step("Add", result, self.graph.add_constant(bias.reshape(-1, *[1] * axes)))
        )

    def Conv(self, x: str, weights: str, bias: str = "") -> str:
        window, groups = list(self._weights(weights).shape[2:]), self.attribute("group", 1)
        settings = self._window(window)
        cuts_patches = settings["strides"] == window and not any(settings["pads"]) and groups == 1
        self.require(len(window) < 3 or cuts_patches, "it slides along three axes")
        columns, channels = (stored := self.array(weights)).shape[:2]
        if columns == 1 and channels >= FEW_CHANNELS and len(window) < 3 and 1 < math.prod(window) <= MOST_TAPS:
            # One column would leave a product's other lanes idle.
            weights = self.graph.add_constant(stored.swapaxes(0, 1))
            result = self.add("Convolution", x, weights=weights, groups=channels, **settings)
            result = self.step("ReduceSum", result, axes=[1])
        else:
            result = self.add("Convolution", x, weights=weights, groups=groups, **settings)
        return self._with_bias(result, self.array(bias) if bias else None, len(window))

    def ConvTranspose(self, x: str, weights: str, bias: str = "") -> str:
        """As a convolution with a set of channels for each place between the strides, which then go to their places."""
        stored, groups = self._weights(weights), self.attribute("group", 1)
        count, settings = stored.ndim - 2, self._window(list(stored.shape[2:]))
        strides, pads, extra = settings["strides"], settings["pads"], self.attribute("output_padding", [0] * count)
        self.require(count < 3 and not self.attribute("output_shape"), "it has three axes, or a shape of its own")
        self.require(not isinstance(pads, str), "runtimes differ on its automatic padding")
        phases, has_gaps = _by_phase(stored, strides, settings["dilations"], groups)
        spans = [
            (size - 1) * dilation + 1 for size, dilation in zip(stored.shape[2:], settings["dilations"], strict=True)
        ]
        before, after, starts, ends = [], [], [], []
        for at, (stride, taps) in enumerate(zip(strides, phases.shape[2:], strict=True)):
            surplus = taps * stride - spans[at] + pads[count + at] - extra[at]  # at the end of all that is reached
            skipped, dropped = min(pads[at] // stride, taps - 1), min(surplus // stride, taps - 1)
            before.append(taps - 1 - skipped)
            after.append(taps - 1 - dropped)
            starts.append(pads[at] - skipped * stride)
            ends.append(dropped * stride - surplus or 2**31 - 2)
        settings = {"strides": [1] * count, "pads": before + after, "groups": groups, "has_gaps": has_gaps}
        result = self.add("Convolution", x, weights=self.graph.add_constant(phases), **settings)
        places = math.prod(strides)
        biases = (np.tile if groups == 1 else np.repeat)(self.array(bias), places) if bias else None
        result = self._with_bias(result, biases, count)
        result = self.add("DepthToSpace", result, blocksize=strides, mode="DCR" if groups == 1 else "CRD")
        cut = [self.graph.add_constant(each, "int64") for each in (starts, ends, range(2, 2 + count))]
        return self.add("Slice", result, *cut)

    def MaxPool(self, x: str) -> str:
        window = self.attribute("kernel_shape")
        self.require(len(window) < 3 and math.prod(window) <= MOST_TAPS, "it has three axes, or a very large window")
        self.require(self.graph.dtypes[x] == _FLOAT, _OTHER_TYPES)
        settings, rounds_up = self._window(window), bool(self.attribute("ceil_mode"))
        is_automatic = self.attribute("auto_pad", "NOTSET") != "NOTSET"
        self.require(not (rounds_up and is_automatic), "runtimes differ on rounding up with automatic padding")
        settings |= {"rounds_up": rounds_up, "counts_padding": bool(self.attribute("count_include_pad"))}
        return self.add("Pooling", x, is_maximum=self.node.op_type == "MaxPool", window=window, **settings)

    AveragePool = MaxPool

    def Resize(self, x: str, _: str = "", *amounts: str) -> str:
        self.require(self.graph.dtypes[x] == _FLOAT, _OTHER_TYPES)
        self.require(self.known.issuperset(filter(None, amounts)), "its size depends on the inputs' values")
        places = self.attribute("coordinate_transformation_mode", "half_pixel")
        is_plain = self.attribute("keep_aspect_ratio_policy", "stretch") == "stretch" and places in PLACES
        is_plain &= not (self.attribute("antialias") or self.attribute("exclude_outside"))
        self.require(is_plain, "it crops, smooths or keeps an aspect ratio")
        settings = {"mode": self.attribute("mode", "nearest"), "places": places, "axes": self.attribute("axes", [])}
        settings |= {"rounding": self.attribute("nearest_mode", "round_prefer_floor")}
        return self.add("Resize", x, *amounts, sharpness=self.attribute("cubic_coeff_a", -0.75), **settings)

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
            self._weights(name)
        self.require(self.array(own).shape[-1] <= WIDEST_STATE, "its state is too wide")
        kind += ", reset first" * (op == "GRU" and not self.attribute("linear_before_reset"))
        settings = {"kind": kind, "backwards": backwards, "weights": weights}
        self.made.append(
            Part("Recurrent", [x, lengths, state, cell], self.outputs, settings, [self.place], self.is_known)
        )

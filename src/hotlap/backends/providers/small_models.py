"""Small seeded models that every healthy device should take, with fixed shapes and opset 17 for the NPUs' sake."""

import numpy as np
import onnx
import onnx.parser

_CHANNELS, _SIDE = 16, 16
_LAYERS = 3  # AMD's int8 compiler leaves a model with under two convolutions to the CPU
_STEP = 1 / 64  # a power of two, which every NPU's int8 accepts


def images(count: int) -> np.ndarray:
    """That many calls. Like the filters, they are exact in int8."""
    return (np.random.default_rng(0).integers(-32, 33, (count, 1, _CHANNELS, _SIDE, _SIDE)) * _STEP).astype(np.float32)


def filters() -> np.ndarray:
    return (np.random.default_rng(1).integers(-13, 14, (_LAYERS, _CHANNELS, _CHANNELS, 3, 3)) * _STEP).astype(
        np.float32
    )


def convolved(image: np.ndarray) -> np.ndarray:
    """The convolutional model's answer, with no runtime."""
    planes = image[0].astype(np.float64)
    for weights in filters():
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(planes, ((0, 0), (1, 1), (1, 1))), (3, 3), (1, 2))
        planes = np.einsum("chwij,ocij->ohw", windows, weights).clip(0)
    return planes[None]


def convolutional(quantised: bool) -> onnx.ModelProto:
    def stored(value: str, name: str) -> str:
        if not quantised:
            return ""
        return f"{name}_q = QuantizeLinear({value}, step, middle) {name} = DequantizeLinear({name}_q, step, middle)"

    constants: dict[str, np.ndarray] = {}
    if quantised:
        constants = {"step": np.array(_STEP, "f"), "middle": np.array(128, np.uint8), "zero": np.array(0, np.int8)}
    names = ["x0" if quantised else "image", *(f"x{at}" for at in range(1, _LAYERS)), "out"]
    lines = [stored("image", names[0])]
    for at, weights in enumerate(filters()):
        if quantised:
            constants[f"w{at}_q"] = (weights / _STEP).astype(np.int8)
            lines.append(f"w{at} = DequantizeLinear(w{at}_q, step, zero)")
        else:
            constants[f"w{at}"] = weights
        positive = f"r{at}" if quantised else names[at + 1]
        lines.append(f"s{at} = Conv <pads = [1, 1, 1, 1], kernel_shape = [3, 3]> ({names[at]}, w{at})")
        lines += [f"{positive} = Relu(s{at})", stored(positive, names[at + 1])]
    shape = f"float[1, {_CHANNELS}, {_SIDE}, {_SIDE}]"
    return _model(f"({shape} image) => ({shape} out)", lines, constants)


def _model(signature: str, lines: list[str], constants: dict[str, np.ndarray]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> small {signature} {{ {" ".join(lines)} }}'
    )
    for node in model.graph.node:
        node.name = node.output[0]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    return model

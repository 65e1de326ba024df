"""Small seeded models that every healthy device should take, with fixed shapes and opset 17 for the NPUs' sake."""

import numpy as np
import onnx
import onnx.parser

_CHANNELS, _SIDE = 16, 16
_TOKENS, _WIDTH, _HEADS, _BLOCKS = 32, 64, 4, 2
_LAYERS = 3  # AMD's int8 compiler leaves a model with under two convolutions to the CPU
_STEP = 1 / 64  # a power of two, which every NPU's int8 accepts


def allowed_error(exact: bool) -> float:
    """What rounding explains in these models: in float32, and in any lower precision."""
    return 1e-4 if exact else 0.05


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


def sequences(count: int) -> np.ndarray:
    """That many calls of the transformer."""
    return np.random.default_rng(0).standard_normal((count, 1, _TOKENS, _WIDTH), np.float32)


def transformer() -> onnx.ModelProto:
    rng, size = np.random.default_rng(1), _WIDTH // _HEADS
    floats = {"gain": np.ones(_WIDTH), "shift": np.zeros(_WIDTH), "scale": np.array(size**-0.5)}
    lines = []

    def linear(source: str, name: str, rows: int = _WIDTH, columns: int = _WIDTH) -> str:
        floats[f"{name}_w"] = rng.standard_normal((rows, columns)) / np.sqrt(rows)
        floats[f"{name}_b"] = rng.standard_normal(columns) / 10
        return f"{name}_p = MatMul({source}, {name}_w) {name} = Add({name}_p, {name}_b)"

    for at in range(_BLOCKS):
        x, y = f"x{at}" if at else "tokens", f"x{at + 1}" if at + 1 < _BLOCKS else "out"
        lines.append(f"n{at} = LayerNormalization({x}, gain, shift)")
        for part, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])):
            name = f"{part}{at}"
            lines.append(linear(f"n{at}", name))
            lines.append(f"{name}_h = Reshape({name}, split) {name}_t = Transpose <perm = {order}> ({name}_h)")
        lines += [
            f"s{at} = MatMul(q{at}_t, k{at}_t) z{at} = Mul(s{at}, scale) p{at} = Softmax <axis = -1> (z{at})",
            f"c{at} = MatMul(p{at}, v{at}_t) t{at} = Transpose <perm = [0, 2, 1, 3]> (c{at})",
            f"j{at} = Reshape(t{at}, joined)",
            linear(f"j{at}", f"o{at}"),
            f"a{at} = Add({x}, o{at}) m{at} = LayerNormalization(a{at}, gain, shift)",
            linear(f"m{at}", f"u{at}", columns=4 * _WIDTH),
            f"r{at} = Relu(u{at})",
            linear(f"r{at}", f"d{at}", rows=4 * _WIDTH),
            f"{y} = Add(a{at}, d{at})",
        ]
    shapes = {"split": [1, _TOKENS, _HEADS, size], "joined": [1, _TOKENS, _WIDTH]}
    constants: dict[str, np.ndarray] = {name: value.astype(np.float32) for name, value in floats.items()}
    constants |= {name: np.array(value, np.int64) for name, value in shapes.items()}
    shape = f"float[1, {_TOKENS}, {_WIDTH}]"
    return _model(f"({shape} tokens) => ({shape} out)", lines, constants)


def _model(signature: str, lines: list[str], constants: dict[str, np.ndarray]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> small {signature} {{ {" ".join(lines)} }}'
    )
    for node in model.graph.node:
        node.name = node.output[0]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    return model

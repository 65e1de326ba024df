"""A small encoder of bytes with seeded, untrained weights, for a demo with no network."""

from pathlib import Path

import numpy as np
import onnx

_WIDTH, _BLOCKS, _LENGTH = 256, 4, 128


def encode(texts: list[str]) -> dict[str, np.ndarray]:
    return {"text": np.array([list(text.encode()[:_LENGTH].ljust(_LENGTH)) for text in texts], np.int64)}


def write_model(path: Path) -> Path:
    rng = np.random.default_rng(0)
    weights = {"table": rng.standard_normal((256, _WIDTH)), "gain": np.ones(_WIDTH)}
    lines = ["x0 = Gather(table, text)"]
    for at in range(_BLOCKS):
        for name, shape in (("up", (_WIDTH, 4 * _WIDTH)), ("down", (4 * _WIDTH, _WIDTH))):
            weights[f"{name}{at}"] = rng.standard_normal(shape) / np.sqrt(shape[0])
        lines.append(
            f"n{at} = LayerNormalization(x{at}, gain) u{at} = MatMul(n{at}, up{at}) r{at} = Relu(u{at}) "
            f"d{at} = MatMul(r{at}, down{at}) x{at + 1} = Add(x{at}, d{at})"
        )
    signature = f"(int64[batch, length] text) => (float[batch, length, {_WIDTH}] hidden)"
    body = " ".join([*lines, f"hidden = LayerNormalization(x{_BLOCKS}, gain)"])
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> encoder {signature} {{ {body} }}')
    tensors = (onnx.numpy_helper.from_array(array.astype(np.float32), name) for name, array in weights.items())
    model.graph.initializer.extend(tensors)
    onnx.save(model, path)
    return path

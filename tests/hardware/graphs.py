"""Small models whose placement is known."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from hotlap.model.onnx_file import read_onnx
from hotlap.rewrites.job import Job


def save(path, signature, body, seed=0, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {signature} {{ {body} }}')
    rng = np.random.default_rng(seed)
    for name, shape in weights.items():
        values = (rng.standard_normal(shape) / np.sqrt(shape[-1])).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, path)
    return path


def dense(path, seed=0, rows="N"):
    """Every provider takes all of it."""
    signature = f"(float[{rows}, 16] x) => (float[{rows}, 16] y)"
    return save(path, signature, "h = MatMul(x, a) r = Relu(h) y = MatMul(r, b)", seed, a=(16, 16), b=(16, 16))


def convolutional(path):
    body = """
        a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1) r = Relu(a) p = MaxPool <kernel_shape = [2, 2]> (r)
        b = Conv <pads = [1, 1, 1, 1]> (p, w2, b2) s = Add(b, p) y = Relu(s)
    """
    signature = "(float[1, 4, 8, 8] x) => (float[1, 4, 7, 7] y)"
    return save(path, signature, body, w1=(4, 4, 3, 3), b1=(4,), w2=(4, 4, 3, 3), b2=(4,))


def rewritten(rewrite, path, feeds, **settings):
    folder = Path(tempfile.mkdtemp(dir=path.parent))
    rewrite.apply(Job(path, folder, read_onnx(path).signature, feeds, folder), **settings)
    return folder / "model.onnx"


def mostly_dense(path, rows="N"):
    """WebGPU and QNN have no Softsign."""
    signature = f"(float[{rows}, 16] x) => (float[{rows}, 16] y)"
    body = "h = MatMul(x, a) r = Relu(h) s = Softsign(r) y = MatMul(s, b)"
    return save(path, signature, body, a=(16, 256), b=(256, 16))


def mostly_determinants(path):
    """WebGPU takes the small product; nearly all the work is in Det, which it lacks."""
    signature = "(float[2, 16] x, float[8, 192, 192] m) => (float[2, 16] y, float[8] d)"
    return save(path, signature, "y = MatMul(x, a) d = Det(m)", a=(16, 16))


def feed(rows=2, seed=1):
    return {"x": np.random.default_rng(seed).standard_normal((rows, 16)).astype(np.float32)}


_Session = onnxruntime.InferenceSession  # before any test replaces it


def reference(path, inputs):
    return _Session(str(path), providers=["CPUExecutionProvider"]).run(None, inputs)

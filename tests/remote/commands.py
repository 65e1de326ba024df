"""The command line as users run it, and a small ONNX model to give it."""

import json
import subprocess
import sys

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

HOTLAP = [sys.executable, "-m", "hotlap"]


def hotlap(*arguments, status=0, prefix=(), **options):
    """The command's JSON, with its stderr under "stderr"."""
    done = subprocess.run(
        [*prefix, *HOTLAP, *map(str, arguments), "--json"],
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
        **options,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return {**json.loads(done.stdout), "stderr": done.stderr}


def write_model(path, width=16, external=False, seed=0):
    """y = relu(x @ weight). Returns the weight."""
    weight = np.random.default_rng(seed).standard_normal((width, width), np.float32)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "weight"], ["product"]), helper.make_node("Relu", ["product"], ["y"])],
        "layer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", width])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", width])],
        [numpy_helper.from_array(weight, "weight")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="the weights.bin")
    return weight


def write_samples(path, rows=24, width=16):
    x = np.random.default_rng(1).standard_normal((rows, width), np.float32)
    np.savez(path, x=x)
    return x

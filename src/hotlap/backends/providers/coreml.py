"""Core ML, whose two model formats reach different units.

An ML program keeps the model's types, and the Neural Engine takes only its float16 operations. A neural network is
lowered to float16 by Core ML itself, but ONNX Runtime writes one only from float32.
"""

import math
import re
from collections import Counter
from pathlib import Path

from hotlap.backends.providers.provider import Obstacle, Setup
from hotlap.errors import DeviceError, InputError
from hotlap.system.runtimes import import_runtime

PROGRAM, NETWORK = "MLProgram", "NeuralNetwork"
_READS_EXTERNAL_WEIGHTS = [1, 30]  # earlier releases of ONNX Runtime fail or crash on them
_LARGEST_MESSAGE = (1 << 31) - (1 << 20)


def adjust(setup: Setup) -> None:
    if "flags" in setup.options:
        raise InputError("Core ML's old option `flags` makes it ignore all others. Use MLComputeUnits and its kin.")
    must_be_lowered = setup.chip.kind == "npu" and setup.model is not None and not _is_float16(setup.model)
    if setup.options.setdefault("ModelFormat", NETWORK if must_be_lowered else PROGRAM) != PROGRAM:
        return
    if must_be_lowered:
        reason = "a float32 ML program never runs on the Neural Engine"
        raise DeviceError(str(Obstacle(reason, "leave ModelFormat out, or use a float16 model")))
    # The weights of a fused Gemm are written into the program as text, which takes gigabytes for a transformer.
    setup.session_config.setdefault("optimization.disable_specified_optimizers", "MatMulAddFusion")


def readable(model: Path) -> str | bytes:
    """The model in a form that this release's provider can take."""
    from hotlap.model.onnx_file import read_onnx

    version, graph = import_runtime("onnxruntime").__version__, read_onnx(model)
    if not graph.weight_files or [int(part) for part in re.findall(r"\d+", version)] >= _READS_EXTERNAL_WEIGHTS:
        return str(model)
    if sum(file.stat().st_size for file in graph.files) > _LARGEST_MESSAGE:
        reason = f"onnxruntime {version} cannot give Core ML a model of over 2 GB"
        raise DeviceError(str(Obstacle(reason, 'pip install "onnxruntime>=1.30"')))
    return import_runtime("onnx").load(model).SerializeToString()


def _is_float16(model: Path) -> bool:
    """By most of its weights. Those that are only stored in float16, and cast, do not count."""
    from onnx import TensorProto

    from hotlap.model.onnx_file import read_graph

    graph, sizes = read_graph(model).graph, Counter[int]()
    used = {name for node in graph.node if node.op_type != "Cast" for name in node.input}
    for tensor in graph.initializer:
        sizes[tensor.data_type] += math.prod(tensor.dims) if tensor.name in used else 0
    return sizes[TensorProto.FLOAT16] > sizes[TensorProto.FLOAT]

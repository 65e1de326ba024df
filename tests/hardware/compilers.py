"""What vendors' providers do with a model, by their manuals and sources: behaviours for a VendorRuntime."""

import math
import threading
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

PRODUCTS = ("Conv", "MatMul", "Gemm")


def read(call):
    call.graph = onnx.load_from_string(call.model) if isinstance(call.model, bytes) else onnx.load(call.model)
    return call.graph


def has_fixed_shapes(model):
    return all(axis.dim_value for value in model.graph.input for axis in value.type.tensor_type.shape.dim)


def in_bf16(model):
    """The same model with its weights, and the result of each product, rounded."""
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT:
            rounded = numpy_helper.to_array(tensor).astype(ml_dtypes.bfloat16).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(rounded, tensor.name))
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        if node.op_type in PRODUCTS:
            name, node.output[0] = node.output[0], f"{node.output[0]}_exact"
            nodes.append(helper.make_node("Cast", node.output, [f"{name}_short"], to=TensorProto.BFLOAT16))
            nodes.append(helper.make_node("Cast", [f"{name}_short"], [name], to=TensorProto.FLOAT))
    graph = model.graph
    model.graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return model.SerializeToString()


def is_xint8(model):
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}

    def suits(node):
        scale, zero = (constants[name] for name in node.input[1:])
        wanted = (np.int8, 0) if node.input[0] in constants else (np.uint8, 128)
        return math.log2(scale.item()).is_integer() and (zero.dtype, zero.item()) == wanted

    return all(suits(node) for node in model.graph.node if node.op_type == "DequantizeLinear")


def ryzen_ai(call):
    """It leaves to the CPU, without a word, whatever neither of its compilers takes."""
    model, is_phoenix = read(call), call.options.get("target") == "X1"
    operators = [node.op_type for node in model.graph.node]
    if is_phoenix and call.options.get("xlnx_enable_py3_round") != "0":
        raise RuntimeError("the rounding mode is not supported")
    if not has_fixed_shapes(model):
        return "idle"
    if "DequantizeLinear" in operators:
        return "idle" if operators.count("Conv") < 2 or (is_phoenix and not is_xint8(model)) else None
    call.model = in_bf16(model)
    return "idle" if is_phoenix else None


def core_ml(call):
    """`call.unit` is the best one that can run the model, which the real provider never says."""
    is_half = any(tensor.data_type == TensorProto.FLOAT16 for tensor in read(call).graph.initializer)
    is_network, units = call.options.get("ModelFormat") != "MLProgram", call.options["MLComputeUnits"]
    if onnxruntime.__version__.startswith("1.23") and not isinstance(call.model, bytes):
        tensors = onnx.load(call.model, load_external_data=False).graph.initializer
        if any(tensor.external_data for tensor in tensors):
            raise RuntimeError("model_path must not be empty")
    call.unit = "GPU" if units in ("ALL", "CPUAndGPU") else "CPU"
    if units in ("ALL", "CPUAndNeuralEngine") and (is_half or is_network):
        call.unit = "Neural Engine"
    return "idle" if is_half and is_network else None


def record_graphs(monkeypatch):
    """Give the installed VendorRuntime NVIDIA's two ways of recording. Returns the threads that ran such a session.

    CUDA keeps a graph for each id, and none for -1. TensorRT records its second run, and then only replays that.
    """
    base, threads = onnxruntime.InferenceSession, set()
    allocate = onnxruntime.OrtValue.ortvalue_from_shape_and_type

    class Session(base):
        call, runs, recorded = SimpleNamespace(options={}), 0, None

        def run(self, names, feed, options=None):
            return self.through_the_graph(None, lambda: base.run(self, names, feed, options))

        def run_with_iobinding(self, binding, options=None):
            return self.through_the_graph(binding, lambda: base.run_with_iobinding(self, binding, options))

        def through_the_graph(self, binding, run):
            keeps_one = self.call.options.get("trt_cuda_graph_enable") == "True"
            if keeps_one or self.call.options.get("enable_cuda_graph") == "1":
                threads.add(threading.current_thread())
            if keeps_one and self.runs >= 2:
                return base.run_with_iobinding(self, self.recorded) if self.recorded else []
            self.runs, self.recorded = self.runs + 1, binding
            return run()

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(
        onnxruntime.OrtValue, "ortvalue_from_shape_and_type", lambda shape, kind, *_: allocate(shape, kind)
    )
    return threads

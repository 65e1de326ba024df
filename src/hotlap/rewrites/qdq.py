"""Static int8 as QuantizeLinear and DequantizeLinear pairs, in the plain form that accelerators' compilers take."""

import math
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir

from hotlap.rewrites import graphs
from hotlap.rewrites.fp16 import float_peaks
from hotlap.rewrites.job import Job
from hotlap.system.runtimes import import_runtime

_MOST_SAMPLES = 32
_PRODUCTS = ["Conv", "MatMul", "Gemm"]
_MASK_VALUE = 9000  # BERT's is -10,000, and later models' are larger


def apply(job: Job, signed: bool, products_only: bool = False, power_of_two: bool = False) -> None:
    """`signed` activations are symmetric about zero.

    An NPU wants every layer in int8. TensorRT wants `products_only`: their inputs, with float biases and outputs.
    `power_of_two` is AMD's XINT8: such scales throughout, uint8 activations about 128, and int8 weights and biases.
    """
    if not power_of_two:
        _quantize(job, job.folder, signed, symmetric=signed, products_only=products_only)
        return
    with tempfile.TemporaryDirectory(dir=job.folder, ignore_cleanup_errors=True) as scratch:
        _quantize(job, Path(scratch), signed=False, symmetric=True, products_only=False)
        model = graphs.load(Path(scratch, graphs.MODEL_FILE))
        _join_activations(model)
        _round_scales_up(model, graphs.load(job.model))
        graphs.save(model, job.folder)
        del model  # it maps the scratch files


def _quantize(job: Job, folder: Path, signed: bool, symmetric: bool, products_only: bool) -> None:
    quantization = import_runtime("onnxruntime.quantization")
    feeds = iter(job.calibration(_MOST_SAMPLES))
    quantization.quantize_static(
        job.model,
        folder / graphs.MODEL_FILE,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        quant_format=quantization.QuantFormat.QDQ,
        activation_type=quantization.QuantType.QInt8 if signed else quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        nodes_to_exclude=[*graphs.protected_nodes(job.model), *_mask_nodes(job)],
        op_types_to_quantize=_PRODUCTS if products_only else None,
        per_channel=products_only,
        use_external_data_format=True,
        extra_options={
            "ActivationSymmetric": symmetric,
            "QuantizeBias": not products_only,
            "OpTypesToExcludeOutputQuantization": _PRODUCTS if products_only else [],
        },
    )


def _join_activations(model: ir.Model) -> None:
    """The NPU computes a layer and its Relu as one, so nothing is rounded between them."""
    for node in model.graph:
        restored = graphs.writer(node.inputs[0], "DequantizeLinear") if node.op_type in ("Relu", "Clip") else None
        rounded = restored and graphs.writer(restored.inputs[0], "QuantizeLinear")
        sums = rounded.inputs[0] if rounded else None
        if any(graphs.writer(sums, operator) for operator in (*_PRODUCTS, "Add")):
            node.replace_input_with(0, sums)


def _round_scales_up(model: ir.Model, source: ir.Model) -> None:
    editor = graphs.Editor(model, "xint8")

    def power_above(scale: float) -> np.float32:
        return np.float32(2.0 ** math.ceil(math.log2(scale or 1)))

    for node in [node for node in model.graph if node.op_type in ("QuantizeLinear", "DequantizeLinear")]:
        stored, scale, zero = [*map(graphs.constant, node.inputs), None][:3]
        if scale is None or zero is None or scale.size != 1:  # the model's own, which no such NPU takes
            continue
        inputs: list[ir.Value | None]
        if stored is None or node.op_type == "QuantizeLinear":
            if (zero.dtype, zero.item()) != (np.uint8, 128):
                continue
            inputs = [node.inputs[0], editor.constant(power_above(scale.item())), editor.constant(128, np.uint8)]
        else:
            name = str(node.inputs[0] and node.inputs[0].name).removesuffix("_quantized")
            weights = graphs.constant(source.graph.initializers.get(name))  # to round them only once
            if weights is None or weights.dtype.kind != "f":
                weights = (stored.astype(np.float64) - zero.item()) * scale.item()
            step = power_above(float(np.abs(weights).max(initial=0)) / 127)
            inputs = [
                editor.constant(np.rint(weights / step), np.int8),
                editor.constant(step),
                editor.constant(0, np.int8),
            ]
        for at, value in enumerate(inputs):
            node.replace_input_with(at, value)


def _mask_nodes(job: Job) -> list[str | None]:
    """Attention masks stand for minus infinity with a huge number, beside which every real value would round to 0."""
    nodes = list(graphs.load(job.model).graph)
    huge = {name for name, peak in float_peaks(job, nodes).items() if peak >= _MASK_VALUE}
    return [node.name for node in nodes if any(value and value.name in huge for value in (*node.inputs, *node.outputs))]

"""Static int8 as QuantizeLinear and DequantizeLinear pairs, in the plain form that accelerators' compilers take."""

from types import SimpleNamespace

from hotlap.rewrites import graphs
from hotlap.rewrites.fp16 import float_peaks
from hotlap.rewrites.job import Job
from hotlap.system.runtimes import import_runtime

_MOST_SAMPLES = 32
_PRODUCTS = ["Conv", "MatMul", "Gemm"]
_MASK_VALUE = 9000  # BERT's is -10,000, and later models' are larger


def apply(job: Job, signed: bool, products_only: bool = False) -> None:
    """`signed` activations are symmetric about zero.

    An NPU wants every layer in int8. TensorRT wants `products_only`: their inputs, with float biases and outputs.
    """
    quantization = import_runtime("onnxruntime.quantization")
    feeds = iter(job.calibration(_MOST_SAMPLES))
    quantization.quantize_static(
        job.model,
        job.folder / graphs.MODEL_FILE,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        quant_format=quantization.QuantFormat.QDQ,
        activation_type=quantization.QuantType.QInt8 if signed else quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        nodes_to_exclude=[*graphs.protected_nodes(job.model), *_mask_nodes(job)],
        op_types_to_quantize=_PRODUCTS if products_only else None,
        per_channel=products_only,
        use_external_data_format=True,
        extra_options={
            "ActivationSymmetric": signed,
            "QuantizeBias": not products_only,
            "OpTypesToExcludeOutputQuantization": _PRODUCTS if products_only else [],
        },
    )


def _mask_nodes(job: Job) -> list[str | None]:
    """Attention masks stand for minus infinity with a huge number, beside which every real value would round to 0."""
    nodes = list(graphs.load(job.model).graph)
    huge = {name for name, peak in float_peaks(job, nodes).items() if peak >= _MASK_VALUE}
    return [node.name for node in nodes if any(value and value.name in huge for value in (*node.inputs, *node.outputs))]

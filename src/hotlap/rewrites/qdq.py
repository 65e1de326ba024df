"""Static int8 as QuantizeLinear and DequantizeLinear pairs, in the plain form that accelerators' compilers take."""

from types import SimpleNamespace

from hotlap.rewrites import graphs
from hotlap.rewrites.job import Job
from hotlap.runtimes import import_runtime

_MOST_SAMPLES = 32


def apply(job: Job, signed: bool, float_bias: bool = False) -> None:
    """`signed` activations are symmetric about zero. TensorRT also wants `float_bias`, as it reads no int32."""
    quantization = import_runtime("onnxruntime.quantization")
    feeds = iter(job.feeds[:_MOST_SAMPLES])
    quantization.quantize_static(
        job.model,
        job.folder / graphs.MODEL_FILE,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        quant_format=quantization.QuantFormat.QDQ,
        activation_type=quantization.QuantType.QInt8 if signed else quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        nodes_to_exclude=graphs.protected_nodes(job.model),
        use_external_data_format=True,
        extra_options={"ActivationSymmetric": signed, "QuantizeBias": not float_bias},
    )

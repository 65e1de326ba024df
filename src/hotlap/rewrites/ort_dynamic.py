"""ONNX Runtime's own dynamic int8: weights per channel, and each activation scaled as a whole at run time."""

import onnx

from hotlap.rewrites import graphs
from hotlap.rewrites.job import Job
from hotlap.runtimes import import_runtime


def apply(job: Job, narrow: bool, convolutions: bool) -> None:
    quantization = import_runtime("onnxruntime.quantization")
    quantization.quantize_dynamic(
        job.model,
        job.folder / graphs.MODEL_FILE,
        op_types_to_quantize=["MatMul", "Gemm", "Attention", "LSTM", *["Conv"] * convolutions],
        per_channel=True,
        # Unsigned weights take a kernel that cannot saturate, and the only one that convolutions have.
        weight_type=quantization.QuantType.QUInt8 if narrow or convolutions else quantization.QuantType.QInt8,
        # An LSTM's weights are signed whatever is asked, so there only 7 bits are safe.
        reduce_range=narrow and any(node.op_type == "LSTM" for node in graphs.skeleton(job.model).graph.node),
        nodes_to_exclude=graphs.protected_nodes(job.model),
        use_external_data_format=True,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )

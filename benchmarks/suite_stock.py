"""The stock recipes, made with each tool's own defaults and none of hotlap's code. Built files are kept."""

import functools
import logging

from interleave import calls

from hotlap.hardware.cpu import cpu_info
from hotlap.system.runtimes import import_runtime

ort, ov = import_runtime("onnxruntime"), import_runtime("openvino")
CALIBRATION_SAMPLES = 32


def session(path, optimize=True, outputs=0):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    run = ort.InferenceSession(str(path), options, ["CPUExecutionProvider"]).run
    return lambda feed: run(None, feed)[outputs]


def _compiled(path, feed=None, **properties):
    model = ov.Core().read_model(str(path))
    if feed:
        model.reshape({name: list(value.shape) for name, value in feed.items()})
    request = ov.Core().compile_model(model, "CPU", properties).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True)[0]


def _ort_dynamic(source, target, feeds, per_channel):
    import_runtime("onnxruntime.quantization").quantize_dynamic(
        source, target, ["MatMul", "Gemm", "LSTM"], per_channel, reduce_range=not cpu_info().has_int8_dot_product
    )


def _ort_static(source, target, feeds):
    quantization, remaining = import_runtime("onnxruntime.quantization"), iter(feeds)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(remaining, None)

    import onnx

    model = onnx.load(source)
    if model.opset_import[0].version < 13:  # per-channel weights need it
        model = onnx.version_converter.convert_version(model, 13)
    quantization.quantize_static(
        model, target, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8,
        reduce_range=not cpu_info().has_int8_dot_product,
    )  # fmt: skip


def _nncf(source, target, feeds, static):
    nncf = import_runtime("nncf")
    nncf.set_log_level(logging.ERROR)
    model = ov.Core().read_model(str(source))
    if static:
        attention = any(op.get_type_name() == "Softmax" for op in model.get_ops())
        kind = nncf.ModelType.TRANSFORMER if attention else None
        model = nncf.quantize(model, nncf.Dataset(feeds), subset_size=len(feeds), model_type=kind)
    else:
        model = nncf.compress_weights(model)
    ov.save_model(model, str(target), compress_to_fp16=False)


def stock_recipes(folder):
    """By name, a function from a feed to the first output."""
    source, feeds = folder / "model.onnx", calls(folder / "tuning.npz")[:CALIBRATION_SAMPLES]

    def built(name, make, **settings):
        target = folder / "stock" / name
        if not target.exists():
            target.parent.mkdir(exist_ok=True)
            make(source, target, feeds, **settings)
        return target

    fixed = functools.partial(_compiled, feed=feeds[0], INFERENCE_PRECISION_HINT="f32")
    weights = built("weights.xml", _nncf, static=False)
    return {
        "ORT default": session(source),
        "OpenVINO default": _compiled(source),
        "OpenVINO fp32, fixed shape": fixed(source),
        "ORT dynamic int8": session(built("dynamic.onnx", _ort_dynamic, per_channel=False)),
        "ORT dynamic int8, per channel": session(built("channels.onnx", _ort_dynamic, per_channel=True)),
        "ORT static int8": session(built("static.onnx", _ort_static)),
        "OpenVINO int8, groups of 32": fixed(weights, DYNAMIC_QUANTIZATION_GROUP_SIZE="32"),
        "OpenVINO int8, groups of 128": fixed(weights, DYNAMIC_QUANTIZATION_GROUP_SIZE="128"),
        "NNCF static int8": fixed(built("static.xml", _nncf, static=True)),
    }

"""ONNX Runtime's session class, in a program that may have put `hotlap.load` in its place."""

from typing import Any

from hotlap.system.runtimes import import_runtime


def new_session(*args: Any, **keywords: Any) -> Any:
    """`onnxruntime.InferenceSession(...)`. A function of that name leads back to hotlap, and would never return."""
    kind = import_runtime("onnxruntime").InferenceSession
    if not isinstance(kind, type):
        kind = import_runtime("onnxruntime.capi.onnxruntime_inference_collection").InferenceSession
    return kind(*args, **keywords)

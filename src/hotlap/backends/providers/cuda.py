"""CUDA and TensorRT: finding NVIDIA's libraries."""

import contextlib
import functools
import io

from hotlap.system.runtimes import import_runtime


@functools.cache
def preload_libraries() -> None:
    """Load CUDA and cuDNN from pip's nvidia-* packages, where the system's loader does not look."""
    ort = import_runtime("onnxruntime")
    if hasattr(ort, "preload_dlls"):
        # It prints what it could not load. A library that is really missing is named when the session fails.
        with contextlib.redirect_stdout(io.StringIO()):
            ort.preload_dlls()

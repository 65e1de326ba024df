"""Small ONNX Runtime calls on tensors, through buffers that are bound once.

Wrapping tensors as arrays and those as ONNX Runtime's values takes about 10 µs a call, which is much of a small
model's time. Copying a few kilobytes in and out takes less.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hotlap.backends.interface import Run
from hotlap.system.runtimes import import_runtime

MAX_BYTES = 32 << 10

Shortcut = Callable[[Any], torch.Tensor | None]
"""The result for a value like the example. None for any other, which must then take the ordinary way."""


def shortcut(run: Run, input_name: str, output_name: str, example: torch.Tensor) -> Shortcut | None:
    """For a model from one CPU tensor to one. None if it is not small, or not on ONNX Runtime's CPU provider."""
    session: Any = getattr(run, "__self__", None)
    if not hasattr(session, "run_with_iobinding") or session.get_providers() != ["CPUExecutionProvider"]:
        return None
    if not 0 < example.nbytes <= MAX_BYTES:
        return None
    native = import_runtime("onnxruntime.capi._pybind_state")
    example = example.detach().resolve_neg().contiguous()
    array, shape, dtype = example.numpy(), example.shape, example.dtype
    raw = ctypes.c_char * array.nbytes
    execute, from_numpy, from_address, tensor_type = (
        session.run_with_iobinding,
        torch.from_numpy,
        raw.from_address,
        torch.Tensor,
    )
    idle: list[tuple[Any, Any, np.ndarray]] = []

    def new_slot() -> tuple[Any, Any, np.ndarray]:
        binding = native.SessionIOBinding(session)
        cpu = native.OrtDevice(native.OrtDevice.cpu(), native.OrtDevice.default_memory(), 0)
        source, result = np.zeros(array.size, array.dtype), np.zeros(expected.shape, expected.dtype)
        binding.bind_input(input_name, cpu, array.dtype, list(array.shape), source.ctypes.data)
        binding.bind_output(output_name, cpu, result.dtype, list(result.shape), result.ctypes.data)
        return binding, raw.from_buffer(source), result  # type: ignore[arg-type]

    def call(x: Any) -> torch.Tensor | None:
        try:
            # Together these say that the tensor's memory is its values, in order, and of the buffer's length.
            if not (type(x) is tensor_type and x.dtype is dtype and x.shape == shape and x.is_cpu):
                return None
            if x.requires_grad or not x.is_contiguous() or x.is_neg() or not (address := x.data_ptr()):
                return None
            binding, source, result = slot = idle.pop() if idle else new_slot()  # each thread gets its own
            source.raw = from_address(address)
            execute(binding, None)
        except Exception:  # a bad index, or an output whose shape depends on the values
            return None
        output = from_numpy(result.copy())
        idle.append(slot)
        return output

    try:
        (expected,) = run([output_name], {input_name: array}, None)
    except Exception:  # the ordinary way reports it
        return None
    output = call(example) if 0 < expected.nbytes <= MAX_BYTES else None
    return call if output is not None and np.array_equal(output.numpy(), expected) else None

"""`linear`: torch.nn.functional.linear on the predicted best Triton GEMM, or on cuBLAS where that should be faster."""

import functools
import importlib
import logging
from pathlib import Path
from typing import Any

from hotlap.errors import brief, import_extra
from hotlap.kernels.choice import ALIGNMENT, SHIPPED_MODEL, Chooser
from hotlap.kernels.values import dtype_name
from hotlap.system.settings import setting

torch = import_extra("torch", "torch")
log = logging.getLogger("hotlap")

_HOPPER = (9, 0)
_HALF_TYPES = (torch.float16, torch.bfloat16)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    """`input @ weight.T + bias`. Whatever the Triton kernel does not cover goes to torch, with the same result."""
    # A tracer cannot see into a Triton launch, and would record an empty output.
    if not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and _is_covered(input, weight, bias):
        n, k = weight.shape
        if run := _kernel_for(input.numel() // k, n, k, input.dtype, input.device):
            out = input.new_empty((*input.shape[:-1], n))
            if input.is_cuda and input.device.index != torch.cuda.current_device():
                with torch.cuda.device(input.device):  # Triton launches on the current device
                    run(input, weight, bias, out)
            else:
                run(input, weight, bias, out)
            return out
    return torch.nn.functional.linear(input, weight, bias)


class Linear(torch.nn.Linear):  # type: ignore[name-defined]
    def forward(self, input: Any) -> Any:
        return linear(input, self.weight, self.bias)


def is_eligible(weight: Any) -> bool:
    return (
        type(weight) in _PLAIN_TYPES
        and weight.dtype in _HALF_TYPES
        and weight.dim() == 2
        and all(size and size % ALIGNMENT == 0 for size in weight.shape)
    )


def _is_covered(input: Any, weight: Any, bias: Any) -> bool:
    if not is_eligible(weight) or torch._C._are_functorch_transforms_active():
        return False
    recording, dtype, device = torch.is_grad_enabled(), weight.dtype, weight.device
    for tensor in (input, weight) if bias is None else (input, weight, bias):
        if type(tensor) not in _PLAIN_TYPES or tensor.dtype != dtype or tensor.device != device:
            return False
        if (recording and tensor.requires_grad) or tensor.is_nested or tensor.layout != torch.strided:
            return False
        if not tensor.is_contiguous() or tensor.data_ptr() % ALIGNMENT:
            return False
    if input.is_cuda and torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") != dtype:
        return False
    return input.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])


@functools.lru_cache(maxsize=1 << 16)
def _kernel_for(m: int, n: int, k: int, dtype: Any, device: Any) -> Any:
    if not _is_usable(device):
        return None
    values = _chooser().choose(m, n, k, dtype_name(dtype), _compute_units(device))
    if values is None:
        return None
    from hotlap.kernels import gemm

    config = gemm.GemmConfig(*values)
    return functools.partial(gemm.launch, config) if gemm.is_addressable(m, n, k, config.split_k) else None


@functools.cache
def _is_usable(device: Any) -> bool:
    reason = unavailable_because(device)
    if reason and device.type == "cuda":
        log.warning("hotlap.kernels.linear uses cuBLAS on %s: %s", device, reason)
    return reason is None


def unavailable_because(device: Any) -> str | None:
    if device.type != "cuda" or not torch.cuda.is_available() or torch.version.hip:
        return "the Triton GEMM needs an NVIDIA GPU"
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        return f"Triton could not be imported ({brief(error)})"
    if triton.knobs.runtime.interpret:
        return "TRITON_INTERPRET is set"
    is_hopper = torch.cuda.get_device_capability(device) == _HOPPER
    if _compute_units(device) not in _chooser().compute_units or not (is_hopper or setting("linear_model")):
        return (
            f"no timings cover the {torch.cuda.get_device_name(device)}. Run `hotlap kernels collect` and "
            "`hotlap kernels train` on it, and set HOTLAP_LINEAR_MODEL to the folder"
        )
    return None


def _compute_units(device: Any) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def _chooser() -> Chooser:
    return Chooser(Path(setting("linear_model") or SHIPPED_MODEL).expanduser())

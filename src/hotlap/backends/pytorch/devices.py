"""Which of torch's devices a request means, and what that device can do."""

from typing import Any

import torch

from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError
from hotlap.hardware.memory import MemoryBudget

_TORCH_DRIVES = ("cuda", "rocm", "migraphx")  # names of providers that also name a GPU of torch's


def requested_gpu(request: DeviceRequest, home: torch.device) -> str | None:
    """The GPU for PyTorch's recipes. None if torch has none, or if the request is for something else."""
    choice = request.choice
    if request.provider or choice.options or choice.kind in ("cpu", "npu"):
        return None
    if choice.is_auto and home.type != "cpu":
        return str(home)
    if torch.backends.mps.is_available():
        return None if choice.provider or choice.index else "mps:0"
    if not torch.cuda.is_available() or choice.kind == "igpu" or choice.provider not in (None, *_TORCH_DRIVES):
        return None
    number = choice.index
    if number is None:
        return str(home) if home.type == "cuda" else "cuda:0"
    if choice.kind:  # hotlap numbers all of the machine's GPUs, and torch only its own
        from hotlap.hardware.detect import chip_for

        chip = chip_for(f"{choice.kind}:{number}")
        number = chip.ordinals.get("hip" if torch.version.hip else "cuda") if chip else None
    if number is not None and number >= torch.cuda.device_count():
        raise DeviceError(f"There is no {choice} here: torch finds {torch.cuda.device_count()} GPU(s).")
    return None if number is None else f"cuda:{number}"


def eager_device(request: DeviceRequest, home: torch.device) -> str:
    """Where the baseline runs. On the CPU it only sets the pace for a device that torch cannot use."""
    return str(home) if request.choice.is_auto else requested_gpu(request, home) or "cpu"


def is_present(device: str) -> bool:
    found = torch.device(device)
    if found.type == "cuda":
        return (found.index or 0) < torch.cuda.device_count()
    if found.type == "xpu":
        return (found.index or 0) < torch.xpu.device_count()
    return found.type != "mps" or torch.backends.mps.is_available()


def describe(device: str | None) -> dict[str, Any]:
    """What PyTorch's recipes depend on, beyond what every plan does."""
    named = device is not None and device.startswith("cuda") and is_present(device)
    return {"torch": str(torch.__version__), "gpu": torch.cuda.get_device_name(device) if named else None}


def abilities(device: str) -> dict[str, Any]:
    if not device.startswith("cuda"):
        return {"native_bf16": True, "has_aot": False}  # Metal has had bf16 since the oldest macOS that torch runs on
    if torch.version.hip:
        return {"native_bf16": torch.cuda.is_bf16_supported(including_emulation=False)}
    from hotlap.backends.pytorch import compilers
    from hotlap.kernels.swap import why_unavailable

    generation = torch.cuda.get_device_capability(device)
    ampere, hopper = generation >= (8, 0), generation >= (9, 0)
    return {
        "native_bf16": ampere,
        "has_tf32": ampere,
        "has_fp8": hopper,
        "has_fusion": ampere,
        "has_aot": not compilers.why_unavailable(torch.device(device), ahead_of_time=True),
        "has_triton_linear": not why_unavailable(device),
    }


def recover(device: str) -> None:
    """Free what a trial left on a GPU. Raises RuntimeError if a device-side assert has made this process useless."""
    if device.startswith("cuda") and torch.cuda.is_initialized():
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()


def limit_memory(device: str, memory: str | int | None) -> None:
    """Make torch's allocator refuse to go past the budget. For a worker: it holds for the whole process."""
    budget = MemoryBudget.parse(memory)
    if device.startswith("cuda") and is_present(device):
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, (budget.bytes_of(total) or total) / total), device)
    elif device.startswith("mps") and is_present(device):
        total = torch.mps.recommended_max_memory()
        torch.mps.set_per_process_memory_fraction(min(1.0, (budget.bytes_of(total) or total) / total))


def synchronize(device: str) -> None:
    if device.startswith("cuda"):
        torch.cuda.synchronize(device)
    elif device.startswith("mps"):
        torch.mps.synchronize()
    elif not device.startswith("cpu"):
        torch.accelerator.synchronize(device)

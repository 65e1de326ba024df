"""NVIDIA GPUs as the driver reports them, which in a container or WSL is not what the PCI bus shows."""

import ctypes
import json
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from hotlap.hardware import cuda_listing
from hotlap.hardware.chips import Chip, visible_positions
from hotlap.system.tools import run_tool

_CUDA_TIMEOUT_S = 15


def nvml() -> ModuleType:
    """NVIDIA's management library, started. It raises where there is no driver."""
    import pynvml

    pynvml.nvmlInit()  # only the first call does any work
    return pynvml


def optional(query: Callable[[], Any]) -> Any:
    """Any NVML query may be unsupported on a given GPU."""
    try:
        return query()
    except Exception:
        return None


def accelerators() -> list[Chip]:
    """The GPUs that the driver offers this process, each with its CUDA ordinal or the reason it has none."""
    listed = optional(_from_nvml) or []
    gpus, wanted = [gpu for gpu, _ in listed], os.environ.get("CUDA_VISIBLE_DEVICES")
    # NVML counts by PCI address. CUDA counts the fastest first, and only CUDA knows which that is.
    same_order = len({gpu.name for gpu in gpus}) == 1 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if gpus and same_order and all(gpu.memory_bytes for gpu in gpus) and "MIG-" not in (wanted or ""):
        visible = [gpus[position] for position in visible_positions([uuid for _, uuid in listed], wanted)]
    else:
        by_bus = {gpu.bus: gpu for gpu in gpus}
        visible = [replace(by_bus.get(gpu.bus, gpu), memory_bytes=gpu.memory_bytes) for gpu in _from_cuda()]
    if wanted is None:
        problem, fix = "the CUDA driver does not list it", "check the driver with: nvidia-smi"
    else:
        problem, fix = f"CUDA_VISIBLE_DEVICES={wanted} hides it", "unset CUDA_VISIBLE_DEVICES"
    seen = {gpu.bus for gpu in visible}
    hidden = [replace(gpu, problem=problem, fix=fix) for gpu in gpus if gpu.bus not in seen]
    return [replace(gpu, ordinals={"cuda": ordinal}) for ordinal, gpu in enumerate(visible)] + hidden


def _from_nvml() -> list[tuple[Chip, str]]:
    library = nvml()
    # A GPU that a container may not use is counted, but cannot be opened.
    found = (optional(partial(_describe, library, index)) for index in range(library.nvmlDeviceGetCount()))
    return [entry for entry in found if entry]


def _describe(library: ModuleType, index: int) -> tuple[Chip, str]:
    handle = library.nvmlDeviceGetHandleByIndex(index)
    pci = optional(lambda: library.nvmlDeviceGetPciInfo(handle))
    gpu = Chip(
        "gpu",
        "nvidia",
        library.nvmlDeviceGetName(handle),
        memory_bytes=optional(lambda: library.nvmlDeviceGetMemoryInfo(handle).total),
        bus=f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else None,
        pci_device=pci.pciDeviceId >> 16 if pci else None,
        driver=optional(library.nvmlSystemGetDriverVersion),
    )
    return gpu, optional(lambda: library.nvmlDeviceGetUUID(handle)) or ""


def _from_cuda() -> list[Chip]:
    try:
        ctypes.CDLL(cuda_listing.LIBRARY)
    except OSError:
        return []
    result = run_tool([sys.executable, "-I", "-S", cuda_listing.__file__], _CUDA_TIMEOUT_S)
    listed = json.loads(result.output.splitlines()[-1]) if result.ok else []
    return [Chip("gpu", "nvidia", gpu["name"], memory_bytes=gpu["memory"], bus=gpu["bus"].lower()) for gpu in listed]


def handle_of(chip: Chip) -> Any:
    library = nvml()
    if chip.bus:
        return library.nvmlDeviceGetHandleByPciBusId(chip.bus)
    if library.nvmlDeviceGetCount() == 1:
        return library.nvmlDeviceGetHandleByIndex(0)
    raise LookupError(f"NVML cannot tell which GPU is {chip.id}")

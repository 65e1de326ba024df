"""GPUs and NPUs on Windows: adapters from DXGI, whose order is DirectML's, and NPUs from pnputil."""

import ctypes
import re
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hotlap.hardware.chips import GPU_VENDORS, Chip, gpu_kind, npu_from_pci
from hotlap.system.tools import run_tool

_PNPUTIL_TIMEOUT_S = 10
_FACTORY1 = uuid.UUID("770aae78-f26f-4dba-a829-253c83d1b387")
_DXGI_DEVICE = uuid.UUID("54ec77fa-1377-44e6-8c32-88fd5f44c84c")
# Places in the COM method tables of IDXGIFactory1 and IDXGIAdapter1.
_RELEASE, _CHECK_INTERFACE_SUPPORT, _GET_DESC1, _ENUM_ADAPTERS1 = 2, 9, 10, 12
_SOFTWARE_FLAG = 2


class AdapterDescription(ctypes.Structure):
    """DXGI_ADAPTER_DESC1."""

    _fields_ = (
        ("name", ctypes.c_wchar * 128),
        ("vendor", ctypes.c_uint32),
        ("device", ctypes.c_uint32),
        ("subsystem", ctypes.c_uint32),
        ("revision", ctypes.c_uint32),
        ("video_memory", ctypes.c_size_t),
        ("system_memory", ctypes.c_size_t),
        ("shared_memory", ctypes.c_size_t),
        ("luid", ctypes.c_uint32 * 2),
        ("flags", ctypes.c_uint32),
    )


def gpus() -> list[Chip]:
    factory = ctypes.c_void_p()
    if ctypes.WinDLL("dxgi").CreateDXGIFactory1(_FACTORY1.bytes_le, ctypes.byref(factory)):  # type: ignore[attr-defined]
        return []
    try:
        return list(adapters_of(factory))
    finally:
        _call(factory, _RELEASE)


def adapters_of(factory: ctypes.c_void_p) -> Iterator[Chip]:
    adapter, ordinal = ctypes.c_void_p(), 0
    while _call(factory, _ENUM_ADAPTERS1, ctypes.c_uint(ordinal), ctypes.pointer(adapter)) == 0:
        about, version = AdapterDescription(), ctypes.c_uint64()
        _call(adapter, _GET_DESC1, ctypes.pointer(about))
        _call(adapter, _CHECK_INTERFACE_SUPPORT, ctypes.c_char_p(_DXGI_DEVICE.bytes_le), ctypes.pointer(version))
        _call(adapter, _RELEASE)
        if (vendor := GPU_VENDORS.get(about.vendor)) and not about.flags & _SOFTWARE_FLAG:
            kind = gpu_kind(vendor, about.device, about.name)
            yield Chip(
                kind,
                vendor,
                about.name,
                memory_bytes=about.video_memory + (about.shared_memory if kind == "igpu" else 0),
                pci_device=about.device,
                driver=".".join(str(version.value >> shift & 0xFFFF) for shift in (48, 32, 16, 0)),
                ordinals={"dxgi": ordinal},
            )
        ordinal += 1


def _call(instance: ctypes.c_void_p, slot: int, *arguments: Any) -> int:
    table = ctypes.cast(instance, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
    prototype = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, *map(type, arguments))
    return int(prototype(table[slot])(instance, *arguments))


def pci_npus() -> list[Chip]:
    """Only hardware identifiers are matched: pnputil's labels are in the user's language."""
    listing = run_tool(["pnputil", "/enum-devices", "/bus", "PCI", "/deviceids"], _PNPUTIL_TIMEOUT_S).output
    chips = []
    for entry in re.split(r"\n\s*\n", listing):
        found = re.search(r"PCI\\VEN_([0-9A-F]{4})&DEV_([0-9A-F]{4})\S*?&REV_([0-9A-F]{2})", entry, re.IGNORECASE)
        if found and (npu := npu_from_pci(*(int(number, 16) for number in found.groups()))):
            chips.append(_with_driver(npu, entry))
    return chips


def qualcomm_npus() -> list[Chip]:
    """Snapdragon's NPU is not on the PCI bus."""
    listing = run_tool(["pnputil", "/enum-devices", "/class", "ComputeAccelerator"], _PNPUTIL_TIMEOUT_S).output
    entries = (entry for entry in re.split(r"\n\s*\n", listing) if re.search(r"ACPI\\(VEN_)?QCOM", entry))
    return [_with_driver(Chip("npu", "qualcomm", "Qualcomm Hexagon NPU"), entry) for entry in entries]


def _with_driver(npu: Chip, entry: str) -> Chip:
    # Windows gives each driver package that it installs a new number, so the name changes with the version.
    if package := re.search(r"\S+\.inf\b", entry, re.IGNORECASE):
        return replace(npu, driver=package[0])
    return replace(npu, problem="Windows has no driver for it", fix="install the NPU driver from the chip's maker")

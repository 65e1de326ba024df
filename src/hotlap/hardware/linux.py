"""GPUs and NPUs on Linux, from sysfs alone."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from hotlap.hardware.chips import GPU_VENDORS, VENDOR_NAMES, Chip, gpu_kind, npu_from_pci, visible_positions
from hotlap.system.tools import read_number, read_text

_DISPLAY_CLASS, _ACCELERATOR_CLASS = 0x03, 0x12
_DRIVERS = {
    ("nvidia", "gpu"): (("nvidia",), "install NVIDIA's driver, then check it with: nvidia-smi"),
    ("amd", "gpu"): (("amdgpu",), "sudo modprobe amdgpu"),
    ("intel", "gpu"): (("i915", "xe"), "sudo modprobe xe || sudo modprobe i915"),
    ("amd", "npu"): (("amdxdna",), "sudo modprobe amdxdna  # in Linux 6.14 and later, or from AMD's Ryzen AI package"),
    ("intel", "npu"): (("intel_vpu",), "sudo modprobe intel_vpu"),
}
_JOIN_GROUP = "sudo usermod -aG render,video $USER  # then log in again"


def accelerators(root: Path = Path("/")) -> list[Chip]:
    hip = _hip_ordinals(root)
    chips = []
    for folder in sorted((root / "sys/bus/pci/devices").glob("*")):
        if chip := _identify(folder, root):
            if folder.name in hip:
                chip = replace(chip, ordinals={"hip": hip[folder.name]})
            chips.append(_with_driver(replace(chip, bus=folder.name), folder, root))
    if (root / "dev/fastrpc-cdsp").exists():
        chips.append(Chip("npu", "qualcomm", "Qualcomm Hexagon NPU"))
    return chips


def _identify(folder: Path, root: Path) -> Chip | None:
    vendor_id, device = read_number(folder / "vendor"), read_number(folder / "device")
    if vendor_id is None or device is None or (vendor_id not in GPU_VENDORS and vendor_id != 0x1022):
        return None
    revision = read_number(folder / "revision")
    if npu := npu_from_pci(vendor_id, device, revision):
        return npu
    vendor, pci_class = GPU_VENDORS.get(vendor_id), (read_number(folder / "class") or 0) >> 16
    # AMD's Instinct cards have no display, and call themselves accelerators.
    if not vendor or not (pci_class == _DISPLAY_CLASS or (pci_class == _ACCELERATOR_CLASS and vendor == "amd")):
        return None
    name = read_text(folder / "product_name") or (_amd_name(root, device, revision) if vendor == "amd" else "")
    kind = gpu_kind(vendor, device, name)
    memory = read_number(folder / "mem_info_vram_total")  # only AMD's driver gives it
    if memory is not None and kind == "igpu":
        memory += read_number(folder / "mem_info_gtt_total") or 0  # its "VRAM" is only the firmware's carve-out
    name = name or f"{VENDOR_NAMES[vendor]} GPU ({vendor_id:04x}:{device:04x})"
    return Chip(kind, vendor, name, memory_bytes=memory, pci_device=device)


def _amd_name(root: Path, device: int, revision: int | None) -> str:
    for line in read_text(root / "usr/share/libdrm/amdgpu.ids").splitlines():
        fields = [field.strip() for field in line.split(",", 2)]
        if fields[:2] == [f"{device:04X}", f"{revision or 0:02X}"]:
            return fields[-1]
    return ""


def _with_driver(chip: Chip, folder: Path, root: Path) -> Chip:
    known = _DRIVERS.get((chip.vendor, "npu" if chip.kind == "npu" else "gpu"))
    if not known:
        return chip
    drivers, fix = known
    bound = (folder / "driver").resolve().name if (folder / "driver").is_symlink() else None
    if bound not in drivers:
        held = f"; it is held by {bound}" if bound else ""
        return replace(chip, problem=f"the {' or '.join(drivers)} driver is not loaded{held}", fix=fix)
    # A driver that ships with the kernel has no version of its own.
    version = read_text(root / f"sys/module/{bound}/version") or read_text(root / "proc/sys/kernel/osrelease")
    chip = replace(chip, driver=" ".join(filter(None, [bound, version, read_text(folder / "fw_version")])))
    for node in _device_nodes(chip, folder, root):
        shown = f"/{node.relative_to(root).as_posix()}"
        if not node.exists():
            fix = f"in a container, pass it in: docker run --device {shown} ..."
            return replace(chip, ordinals={}, problem=f"{shown} is missing", fix=fix)
        if not os.access(node, os.R_OK | os.W_OK):
            return replace(chip, ordinals={}, problem=f"this user may not open {shown}", fix=_JOIN_GROUP)
    return chip


def _device_nodes(chip: Chip, folder: Path, root: Path) -> Iterator[Path]:
    if chip.vendor == "nvidia":
        return
    yield from (root / "dev/accel" / node.name for node in folder.glob("accel/accel*"))
    yield from (root / "dev/dri" / node.name for node in folder.glob("drm/renderD*"))
    if "hip" in chip.ordinals:
        yield root / "dev/kfd"


def _hip_ordinals(root: Path) -> dict[str, int]:
    """ROCm numbers the GPUs that it can open in the order of the kernel's compute topology."""
    nodes = (root / "sys/class/kfd/kfd/topology/nodes").glob("[0-9]*")
    gpus = []
    for node in sorted(nodes, key=lambda node: int(node.name)):
        pairs = (line.split() for line in read_text(node / "properties").splitlines())
        facts = {pair[0]: int(pair[1]) for pair in pairs if len(pair) == 2 and pair[1].isdigit()}
        if facts.get("simd_count") and (root / f"dev/dri/renderD{facts.get('drm_render_minor')}").exists():
            location = facts.get("location_id", 0)
            bus = f"{facts.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.{location & 7}"
            gpus.append((bus, f"GPU-{facts.get('unique_id', 0):016x}"))
    for_hip = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    for wanted in (os.environ.get("ROCR_VISIBLE_DEVICES"), for_hip):
        gpus = [gpus[position] for position in visible_positions([uuid for _, uuid in gpus], wanted)]
    return {bus: ordinal for ordinal, (bus, _) in reversed(list(enumerate(gpus)))}

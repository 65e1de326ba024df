"""A processor that could run a model, and what its PCI identity says about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["cpu", "gpu", "igpu", "npu"]
KINDS: tuple[Kind, ...] = ("cpu", "gpu", "igpu", "npu")

VENDOR_NAMES = {"nvidia": "NVIDIA", "amd": "AMD", "intel": "Intel", "apple": "Apple", "qualcomm": "Qualcomm"}
# DXGI gives Qualcomm's ACPI name, "QCOM", in place of a PCI number.
GPU_VENDORS = {0x10DE: "nvidia", 0x1002: "amd", 0x8086: "intel", 0x5143: "qualcomm", 0x4D4F4351: "qualcomm"}

PHOENIX, STRIX, STRIX_HALO, KRACKAN = "Phoenix or Hawk Point", "Strix", "Strix Halo", "Krackan"
_AMD_NPU_VENDOR, _INTEL_VENDOR = 0x1022, 0x8086
_STRIX_REVISIONS = {0x00: STRIX, 0x10: STRIX, 0x11: STRIX_HALO, 0x20: KRACKAN}
_OTHER_AMD_NPUS = {0x17F0, 0x17F1, 0x17F2, 0x17F3, 0x1B0A, 0x1B0B, 0x1B0C}
_INTEL_NPUS = {
    0x7D1D: "Meteor Lake",
    0xAD1D: "Arrow Lake",
    0x643E: "Lunar Lake",
    0xB03E: "Panther Lake",
    0xFD3E: "Wildcat Lake",
    0xD71D: "Nova Lake",
}
# The graphics of AMD's processors, from Raven Ridge to Krackan.
_AMD_INTEGRATED = frozenset(
    {0x15DD, 0x15D8, 0x1636, 0x1638, 0x164C, 0x15E7, 0x163F, 0x1435, 0x1681, 0x164D, 0x164E}
    | {0x1506, 0x15BF, 0x15C8, 0x1900, 0x1901, 0x13C0, 0x150E, 0x1586, 0x1114, 0x1902}
)
# Intel's cards by the device number's high byte: Ponte Vecchio, DG1, Alchemist, Battlemage.
_INTEL_DISCRETE = {0x0B, 0x49, 0x56, 0xE2}


@dataclass(frozen=True)
class Chip:
    kind: Kind
    vendor: str
    name: str
    index: int = 0
    """Its place among this machine's chips of the same kind."""
    memory_bytes: int | None = None
    family: str | None = None
    """An NPU's generation, where it is a known one."""
    bus: str | None = None
    """Its PCI address, as in 0000:c5:00.1."""
    pci_device: int | None = None
    driver: str | None = None
    """The version of its driver, for cache keys."""
    ordinals: Mapping[str, int] = field(default_factory=dict, hash=False)
    """Its number in each API that can reach it: cuda, hip, dxgi. They differ from each other and from `index`."""
    problem: str | None = None
    """What detection saw that will keep runtimes from using it."""
    fix: str | None = None

    @property
    def id(self) -> str:
        """The name that `--device` takes and reports give: cpu, gpu:0, igpu:0, npu:0."""
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{self.index}"


def gpu_kind(vendor: str, pci_device: int | None, name: str = "") -> Kind:
    if vendor == "amd":
        # Cards are named "Radeon RX ..." or "Radeon PRO ..."; processors' graphics "Radeon 890M Graphics".
        return "igpu" if pci_device in _AMD_INTEGRATED or name.endswith(" Graphics") else "gpu"
    if vendor == "intel":
        return "gpu" if (pci_device or 0) >> 8 in _INTEL_DISCRETE else "igpu"
    return "gpu" if vendor == "nvidia" else "igpu"


def npu_from_pci(vendor: int, device: int, revision: int | None) -> Chip | None:
    """The NPU with this PCI identity, or None if it is something else."""
    if vendor == _INTEL_VENDOR and (family := _INTEL_NPUS.get(device)):
        return Chip("npu", "intel", f"Intel NPU ({family})", family=family, pci_device=device)
    if vendor != _AMD_NPU_VENDOR:
        return None
    if device == 0x1502:
        family = PHOENIX
    elif device == 0x17F0 and revision in _STRIX_REVISIONS:
        family = _STRIX_REVISIONS[revision]
    elif device in _OTHER_AMD_NPUS:
        family = None
    else:
        return None
    return Chip("npu", "amd", f"AMD Ryzen AI NPU ({family or f'1022:{device:04x}'})", family=family, pci_device=device)


def visible_positions(uuids: Sequence[str], wanted: str | None) -> list[int]:
    """Apply a variable like CUDA_VISIBLE_DEVICES: numbers or UUID prefixes, up to the first that names no GPU."""
    if wanted is None:
        return list(range(len(uuids)))
    positions: list[int] = []
    for word in (word.strip() for word in wanted.split(",")):
        if word.isdecimal():
            matches = [int(word)] if int(word) < len(uuids) else []
        else:
            matches = [position for position, uuid in enumerate(uuids) if word and uuid.startswith(word)]
        if len(matches) != 1 or matches[0] in positions:
            break
        positions += matches
    return positions

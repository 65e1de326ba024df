"""How much of a GPU's memory a model may take, and how much is in use."""

import re
from dataclasses import dataclass
from pathlib import Path

from hotlap.errors import InputError
from hotlap.hardware import nvidia
from hotlap.hardware.detect import chip_for
from hotlap.system.settings import setting
from hotlap.system.tools import read_number

MIB = 1 << 20
PROFILES = {"efficient": 55, "balanced": 70, "aggressive": 85}  # per cent of the GPU's memory
DEFAULT_PROFILE = "balanced"
PROFILE_FLOOR = 256 * MIB


@dataclass(frozen=True)
class MemoryBudget:
    profile: str | None = None
    limit: int | None = None

    @classmethod
    def parse(cls, memory: str | int | None = None) -> "MemoryBudget":
        """A profile's name, a size such as 4GiB or 500MB, or bytes. Without one, HOTLAP_MEMORY."""
        given = setting("memory") if memory is None else memory
        if given is None:
            return cls()
        text = str(given).strip().lower()
        if text in PROFILES:
            return cls(profile=text)
        size = re.fullmatch(r"(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i?b)?|b?)", text)
        if not size:
            raise InputError(f"Memory must be {', '.join(PROFILES)} or a size such as 4GiB, not {given!r}.")
        limit = int(float(size[1]) * (1000 if size[3] == "b" else 1024) ** " kmgt".index(size[2] or " "))
        if not 1_000_000 <= limit < 1 << 63:
            raise InputError(f"A memory limit of {limit} bytes cannot be meant. Give a size with a unit, such as 4GiB.")
        return cls(limit=limit)

    @property
    def asked_for(self) -> bool:
        return self.profile is not None or self.limit is not None

    def bytes_of(self, total: int | None) -> int | None:
        """The budget on a GPU with `total` bytes; None for a profile when the total is unknown."""
        if self.limit is not None or not total:
            return self.limit
        return max(PROFILE_FLOOR, total * PROFILES[self.profile or DEFAULT_PROFILE] // 100)


def used_bytes(device: str, root: Path = Path("/")) -> int | None:
    """Memory in use on a whole GPU, by every process; None where no counter exists."""
    chip = chip_for(device)
    if chip is None or chip.kind not in ("gpu", "igpu"):
        return None
    if chip.vendor == "nvidia":
        return nvidia.optional(lambda: nvidia.nvml().nvmlDeviceGetMemoryInfo(nvidia.handle_of(chip)).used)
    folder = root / f"sys/bus/pci/devices/{chip.bus}"
    used = read_number(folder / "mem_info_vram_used")
    if used is not None and chip.kind == "igpu":
        used += read_number(folder / "mem_info_gtt_used") or 0
    return used


def format_bytes(count: int) -> str:
    return f"{count / (1024 * MIB):.1f} GiB" if count >= 1024 * MIB else f"{count / MIB:.0f} MiB"

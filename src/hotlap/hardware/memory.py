"""How much memory there is for this process, how much of a GPU's a model may take, and how much is in use."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from hotlap.errors import InputError
from hotlap.hardware import nvidia
from hotlap.hardware.cgroups import cgroup_folders
from hotlap.hardware.tools import read_number, read_text
from hotlap.settings import setting

MIB = 1 << 20
PROFILES = {"efficient": 55, "balanced": 70, "aggressive": 85}  # per cent of the GPU's memory
DEFAULT_PROFILE = "balanced"
PROFILE_FLOOR = 256 * MIB
_CGROUP_FILES = [("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")]


def total_memory(root: Path = Path("/")) -> int:
    """The machine's, or a container's limit if that is less."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroup_memory(root))])


def available_memory(root: Path = Path("/")) -> int:
    """What this process and its workers can still take before the system, or a container's limit, stops one."""
    return min([psutil.virtual_memory().available, *(max(0, limit - used) for limit, used in _cgroup_memory(root))])


def _cgroup_memory(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit, and the use that counts against it. Cached files do not: they are dropped to make room."""
    for folder in cgroup_folders("memory", root):
        for limit_file, use_file, prefix in _CGROUP_FILES:
            if (limit := read_number(folder / limit_file)) is not None:
                cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", read_text(folder / "memory.stat"), re.M)
                yield limit, max(0, (read_number(folder / use_file) or 0) - sum(map(int, cached)))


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
    from hotlap.hardware.detect import chip_for  # which asks this module for the CPU's memory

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

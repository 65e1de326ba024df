"""The memory that this process may take, and the control groups that limit it, as a container's do."""

import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from hotlap.system.tools import read_number, read_text

_CGROUP_FILES = [("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")]


def cgroup_folders(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """This process's group and those above it, in version 1 or 2. A container may see only the top one."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (path, *path.parents))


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

"""The CPU as this process may use it: cores and vector instructions."""

import contextlib
import functools
import math
import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from hotlap.errors import DeviceError
from hotlap.system.limits import cgroup_folders
from hotlap.system.runtimes import import_runtime

# The features that decide which kernels a runtime has, by Linux's names. Others would only split the cache.
_FEATURES = frozenset(
    {"sse4_2", "avx", "avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx_vnni_int8", "avx512_bf16", "avx512_fp16"}
    | {"amx_int8", "amx_bf16", "amx_fp16", "asimd", "asimddp", "asimdhp", "i8mm", "bf16", "sve", "sve2", "sme"}
)
_LLVM_NAMES = {"avxvnni": "avx_vnni", "avxvnniint8": "avx_vnni_int8"} | {
    f"amx-{kind}": f"amx_{kind}" for kind in ("int8", "bf16", "fp16")
}
_NUMPY_NAMES = {
    "SSE42": "sse4_2",
    "AVX512VNNI": "avx512_vnni",
    "AVX512BF16": "avx512_bf16",
    "AVX512FP16": "avx512_fp16",
}


@dataclass(frozen=True)
class Cpu:
    name: str
    arch: str
    cores: int
    """Threads that this process may keep busy, after affinity and any cgroup quota."""
    features: tuple[str, ...]

    @property
    def has_int8_dot_product(self) -> bool:
        """Without one, x86 adds pairs of 8-bit products in 16 bits, where full-range weights can saturate."""
        return not self.is_x86 or bool({"avx512_vnni", "avx_vnni", "amx_int8"} & set(self.features))

    @property
    def is_x86(self) -> bool:
        return self.arch in ("x86_64", "amd64")

    @property
    def half_precisions(self) -> tuple[str, ...]:
        """The 16-bit float types that this CPU computes in natively."""
        needs = {"bf16": {"avx512_bf16", "amx_bf16"}, "f16": {"avx512_fp16", "amx_fp16", "asimdhp"}}
        return tuple(kind for kind, features in needs.items() if features & set(self.features))


def cpu_info() -> Cpu:
    name, features = _identify()
    return Cpu(name, platform.machine().lower(), usable_cores(), features)


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = cgroup_quota()
    # Round a quota down: a thread beyond it gets the whole group throttled.
    return allowed if quota is None else max(1, min(allowed, math.floor(quota)))


def physical_cores() -> int:
    """Usable cores, counting hyper-threads of one core once."""
    if hasattr(os, "sched_getaffinity"):
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        count = len({_read(Path(topology.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})
    else:
        count = psutil.cpu_count(logical=False) or 1
    return min(count, usable_cores())


def is_restricted() -> bool:
    """Whether a thread pool sized for the whole machine would be too large."""
    return usable_cores() < (os.cpu_count() or 1)


def cgroup_quota(root: Path = Path("/")) -> float | None:
    """The tightest CPU quota, in cores, on this process's cgroup or one above it."""
    quotas = []
    for folder in cgroup_folders("cpu", root):
        limit = _read(folder / "cpu.max").split() or [
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        ]
        if len(limit) == 2 and all(number.isdigit() for number in limit):
            quotas.append(int(limit[0]) / int(limit[1]))
    return min(quotas, default=None)


@functools.cache
def _identify() -> tuple[str, tuple[str, ...]]:
    lines = _read(Path("/proc/cpuinfo")).split("\n\n")[0].splitlines()
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = set((fields.get("flags") or fields.get("Features") or "").split()) or _flags_without_linux()
    name = fields.get("model name")
    if not name and "CPU part" in fields:
        name = f"Arm {fields.get('CPU implementer')}/{fields['CPU part']}"
    if not name and sys.platform == "darwin":
        query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        name = subprocess.run(query, capture_output=True, text=True, timeout=5).stdout.strip()
    return name or platform.processor() or platform.machine(), tuple(sorted(flags & _FEATURES))


def _flags_without_linux() -> set[str]:
    from numpy._core._multiarray_umath import __cpu_features__

    flags = {_NUMPY_NAMES.get(name, name.lower()) for name, present in __cpu_features__.items() if present}
    if "avx2" in flags:  # NumPy does not look for AVX-VNNI or AMX
        with contextlib.suppress(DeviceError, RuntimeError):
            found = import_runtime("llvmlite.binding").get_host_cpu_features()
            flags |= {ours for name, ours in _LLVM_NAMES.items() if found.get(name)}
    return flags


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

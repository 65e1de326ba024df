"""Every chip in this machine, found once per process and without loading a runtime."""

import functools
import logging
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from hotlap.errors import brief
from hotlap.hardware import linux, macos, nvidia, windows
from hotlap.hardware.chips import KINDS, Chip
from hotlap.hardware.cpu import cpu_info
from hotlap.system.limits import total_memory

QUICK_S = 1.5
# A healthy driver can take seconds to wake. Choosing a device waits for it: a GPU must not go unused for that.
PATIENT_S = 15.0

log = logging.getLogger("hotlap")


def detect(wait: float = PATIENT_S) -> list[Chip]:
    """The CPU, then GPUs, integrated GPUs and NPUs. A source that has not answered in `wait` seconds is left out."""
    found = {probe.source: probe.result(wait) for probe in _probes()}
    from_driver = found.pop(_NVIDIA, [])
    chips = _merge([chip for chips in found.values() for chip in chips], from_driver)
    return [cpu_chip(), *numbered(chips)]


def cpu_chip() -> Chip:
    name = cpu_info().name
    vendor = next((vendor for vendor in ("intel", "amd", "apple") if vendor in name.lower()), "")
    return Chip("cpu", vendor, name, memory_bytes=total_memory())


def numbered(chips: Iterable[Chip]) -> list[Chip]:
    """Sort by kind and count within each, so that gpu:N is CUDA's or ROCm's N wherever it can be."""

    def place(chip: Chip) -> tuple[int, bool, int]:
        ordinal = chip.ordinals.get("cuda", chip.ordinals.get("hip", sys.maxsize))
        return KINDS.index(chip.kind), "cuda" not in chip.ordinals, ordinal

    seen: Counter[str] = Counter()
    result = []
    for chip in sorted(chips, key=place):
        result.append(replace(chip, index=seen[chip.kind]))
        seen[chip.kind] += 1
    # OpenVINO counts Intel's GPUs from the integrated one.
    intel = [chip.id for kind in ("igpu", "gpu") for chip in result if (chip.vendor, chip.kind) == ("intel", kind)]
    return [replace(c, ordinals={**c.ordinals, "openvino": intel.index(c.id)}) if c.id in intel else c for c in result]


def chip_for(device: str) -> Chip | None:
    """The chip behind a device's name in a report or in PyTorch: cpu, gpu:1, npu, cuda:0, mps."""
    named = re.match(r"([a-z]+)(?::(\d+))?", device.lower())
    if not named:
        return None
    word, number = named[1], int(named[2] or 0)
    if word == "cpu":
        return cpu_chip()
    chips = detect()
    if word == "cuda":  # PyTorch calls ROCm's GPUs cuda too
        matches = [chip for api in ("cuda", "hip") for chip in chips if chip.ordinals.get(api) == number]
    else:
        matches = [chip for chip in chips if chip.id == f"{'igpu' if word == 'mps' else word}:{number}"]
    return matches[0] if matches else None


def _merge(from_system: list[Chip], from_driver: list[Chip]) -> list[Chip]:
    """NVIDIA's driver knows which of its GPUs this process may use; DXGI adds their DirectML numbers."""
    others = [chip for chip in from_system if chip.vendor != "nvidia"]
    same = [chip for chip in from_system if chip.vendor == "nvidia"]
    if not from_driver:
        problem = "NVIDIA's driver did not answer"
        fix = "check the driver with nvidia-smi; start a container with --gpus all"
        return others + [c if c.problem or c.ordinals else replace(c, problem=problem, fix=fix) for c in same]
    for gpu in from_driver:
        if twin := next((chip for chip in same if chip.pci_device == gpu.pci_device or chip.name == gpu.name), None):
            same.remove(twin)
            gpu = replace(gpu, ordinals={**twin.ordinals, **gpu.ordinals})
        others.append(gpu)
    return others


class _Probe:
    """One source of chips, asked on a thread that can be abandoned: a call into a driver cannot be interrupted."""

    def __init__(self, source: str, find: Callable[[], list[Chip]]) -> None:
        self.source, self._find = source, find
        self._chips: list[Chip] = []
        self._started, self._warned = time.monotonic(), False
        self._thread = threading.Thread(target=self._run, name="hotlap-detect", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            self._chips = self._find()
        except Exception as error:
            log.warning("Devices may be missing: asking %s failed (%s).", self.source, brief(error))

    def result(self, wait: float) -> list[Chip]:
        self._thread.join(max(0.0, self._started + wait - time.monotonic()))
        if self._thread.is_alive() and not self._warned:
            self._warned = True
            log.warning("Devices may be missing: %s did not answer in %g s.", self.source, wait)
        return self._chips


_NVIDIA = "NVIDIA's driver"


def _sources() -> dict[str, Callable[[], list[Chip]]]:
    if sys.platform == "darwin":
        return {"macOS": macos.accelerators}
    if sys.platform == "win32":
        npus = {"pnputil (PCI)": windows.pci_npus, "pnputil (ACPI)": windows.qualcomm_npus}
        return {"DXGI": windows.gpus, **npus, _NVIDIA: nvidia.accelerators}
    return {"sysfs": linux.accelerators, _NVIDIA: nvidia.accelerators}


@functools.cache
def _probes() -> list[_Probe]:
    return [_Probe(source, find) for source, find in _sources().items()]

"""AMD's Ryzen AI NPUs, whose settings depend on the chip. Releases before 1.6 have a Python too old for hotlap."""

import functools
import json
import os
import sys
import sysconfig
from pathlib import Path

from hotlap.backends.providers.provider import Obstacle, Setup
from hotlap.errors import DeviceError
from hotlap.hardware.chips import PHOENIX, Chip

REPORT_FILE = "vitisai_ep_report.json"
_INSTALLATION = "RYZEN_AI_INSTALLATION_PATH"


def cannot_reach(chip: Chip) -> Obstacle | None:
    if chip.family == PHOENIX and sys.platform == "linux":
        return Obstacle("AMD's Ryzen AI Software supports Phoenix and Hawk Point only on Windows")
    return None


def adjust(setup: Setup) -> None:
    """Strix and later get AMD's default target, which for a float32 model is its bf16 compiler."""
    options = setup.options
    if setup.chip.family != PHOENIX:
        setup.precision = "bf16"
        if setup.chip.family is None:
            setup.notes.append("The NPU's generation is unknown, so its target was left to AMD's default.")
        return
    setup.notes.append("This NPU runs only int8 convolutional models whose scales are powers of two.")
    options.setdefault("target", "X1")
    options.setdefault("xlnx_enable_py3_round", "0")  # it lacks the default way of rounding
    if "xclbin" not in options:
        binary = Path(
            os.environ.get(_INSTALLATION, f"%{_INSTALLATION}%"), "voe-4.0-win_amd64/xclbins/phoenix/4x4.xclbin"
        )
        if not binary.is_file():
            fix = f"install Ryzen AI 1.7.1, since 1.8.0 ships none, and set {_INSTALLATION} or --option xclbin=FILE"
            raise DeviceError(str(Obstacle(f"the NPU binary {binary} is missing", fix)))
        options["xclbin"] = str(binary)


def use_cache(setup: Setup, folder: Path) -> None:
    setup.options.setdefault("cache_dir", str(folder.parent))
    setup.options.setdefault("cache_key", folder.name)
    setup.options.setdefault("enable_cache_file_io_in_mem", "0")  # or an int8 compile never reaches the disk
    setup.environment["XLNX_ONNX_EP_REPORT_FILE"] = REPORT_FILE


def reported_nodes(folder: Path) -> tuple[int, int] | None:
    """Nodes on the NPU and on the CPU by the provider's own report, which sees inside its partitions."""
    try:
        report = json.loads((folder / REPORT_FILE).read_bytes())
        counts = {entry["name"]: int(entry["nodeNum"]) for entry in report["deviceStat"] if entry["name"] != "all"}
    except (OSError, ValueError, KeyError, TypeError):
        return None
    on_cpu = sum(count for name, count in counts.items() if "CPU" in name)
    return (sum(counts.values()) - on_cpu, on_cpu) if counts else None


@functools.cache
def add_dll_folders() -> None:
    """On Windows the provider loads flexmlrt's DLLs by name, from a folder that nothing puts on the search path."""
    folder = Path(sysconfig.get_path("platlib"), "flexmlrt", "lib")
    if sys.platform == "win32" and folder.is_dir():
        os.add_dll_directory(str(folder))
        # A plain LoadLibrary call does not look in added directories.
        os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ.get('PATH', '')}"

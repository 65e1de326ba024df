"""AMD's Ryzen AI NPUs, whose settings depend on the chip and on the release of AMD's software."""

import functools
import json
import os
import re
import sys
import sysconfig
from pathlib import Path

from hotlap.backends.providers.provider import Obstacle, Setup
from hotlap.errors import DeviceError
from hotlap.hardware.chips import PHOENIX, Chip

REPORT_FILE = "vitisai_ep_report.json"
_INSTALLATION = "RYZEN_AI_INSTALLATION_PATH"
_CURRENT_RELEASE = (1, 8)


def cannot_reach(chip: Chip) -> Obstacle | None:
    if chip.family == PHOENIX and sys.platform == "linux":
        return Obstacle("AMD's Ryzen AI Software supports Phoenix and Hawk Point only on Windows")
    return None


def adjust(setup: Setup) -> None:
    options, family, release = setup.options, setup.chip.family, _release()
    if family == PHOENIX:
        setup.notes.append("This NPU runs only int8 convolutional models.")
    else:
        setup.precision = "bf16"
    if family is None:
        setup.notes.append("The NPU's generation is unknown, so its target was left to AMD's default.")
    elif release >= (1, 6):
        options.setdefault("target", "X1" if family == PHOENIX else "X2")
    # From 1.6 on, Strix and later must not be given a binary. Up to 1.3 environment variables chose it.
    needs_binary = release >= (1, 4) and (family == PHOENIX or (family is not None and release < (1, 6)))
    if needs_binary and "xclbin" not in options:
        name = "phoenix/4x4.xclbin" if family == PHOENIX else "strix/AMD_AIE2P_4x4_Overlay.xclbin"
        binary = Path(os.environ.get(_INSTALLATION, f"%{_INSTALLATION}%"), "voe-4.0-win_amd64", "xclbins", name)
        if not binary.is_file():
            raise DeviceError(f"the NPU binary {binary} is missing. Set {_INSTALLATION}, or --option xclbin=FILE")
        options["xclbin"] = str(binary)
    if release < (1, 4) and "config_file" not in options:
        raise DeviceError("Ryzen AI 1.3 and earlier need --vai-config with the path of vaip_config.json")


def use_cache(setup: Setup, folder: Path) -> None:
    release = _release()
    folder_key, name_key = ("cache_dir", "cache_key") if release >= (1, 4) else ("cacheDir", "cacheKey")
    setup.options.setdefault(folder_key, str(folder.parent))
    setup.options.setdefault(name_key, folder.name)
    if release >= (1, 5):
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


def _release() -> tuple[int, int]:
    """The installer's folder is named after the release."""
    found = re.search(r"[\\/](\d+)\.(\d+)[^\\/]*[\\/]?$", os.environ.get(_INSTALLATION, ""))
    return (int(found[1]), int(found[2])) if found else _CURRENT_RELEASE

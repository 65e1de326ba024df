"""GPUs and the Neural Engine on macOS."""

import platform
import re

from hotlap.hardware.chips import VENDOR_NAMES, Chip
from hotlap.system.tools import run_tool

_TIMEOUT_S = 10


def accelerators() -> list[Chip]:
    # The CPU's name, unlike platform.machine(), is true under Rosetta too.
    facts = run_tool(["sysctl", "-n", "machdep.cpu.brand_string", "hw.memsize"], _TIMEOUT_S).output
    driver = f"macOS {platform.mac_ver()[0]}"
    if silicon := re.match(r"(Apple .+)\n(\d+)", facts):
        return [
            Chip("igpu", "apple", f"{silicon[1]} GPU", memory_bytes=int(silicon[2]), driver=driver),
            Chip("npu", "apple", f"{silicon[1]} Neural Engine", driver=driver),
        ]
    listing = run_tool(["system_profiler", "SPDisplaysDataType"], _TIMEOUT_S).output
    chips = []
    for entry in listing.split("Chipset Model:")[1:]:
        name = entry.splitlines()[0].strip()
        vendor = next((vendor for vendor, shown in VENDOR_NAMES.items() if shown in entry), "")
        memory = re.search(r"VRAM \((.+?)\): (\d+) ([MG])B", entry)
        size = int(memory[2]) << (30 if memory[3] == "G" else 20) if memory else None
        chips.append(Chip("igpu" if vendor == "intel" else "gpu", vendor, name, memory_bytes=size, driver=driver))
    return chips

"""AMD's xrt-smi, which reports and sets the state of a Ryzen AI NPU."""

import os
import re
import shutil

from hotlap.errors import DeviceError
from hotlap.system.tools import run_tool

TIMEOUT_S = 20.0
_INSTALL_FOLDERS = (r"C:\Windows\System32\AMD", "/opt/xilinx/xrt/bin")  # neither installer adds its folder to PATH


def find_tool() -> str | None:
    return shutil.which("xrt-smi") or shutil.which("xrt-smi", path=os.pathsep.join(_INSTALL_FOLDERS))


def read_mode() -> str:
    # Releases differ in the label and in the case of the value.
    report = _run("examine", "--report", "platform")
    found = re.search(r"^\s*(?:Power|Performance) Mode\s*:[ \t]*(.*?)\s*$", report, re.MULTILINE)
    if not found:
        raise DeviceError("xrt-smi reports no power mode. Check that it finds the NPU: xrt-smi examine")
    return found[1].lower()


def write_mode(mode: str) -> None:
    _run("configure", "--pmode", mode)


def read_watts() -> float | None:
    """The NPU's own estimate of its power. Phoenix, Hawk Point and Linux have none."""
    try:
        report = _run("examine", "--report", "platform")
    except DeviceError:
        return None
    found = re.search(r"^\s*(?:Estimated )?Power\s*:\s*(\d+(?:\.\d+)?) Watts", report, re.MULTILINE)
    return float(found[1]) if found else None


def _run(*arguments: str) -> str:
    tool = find_tool()
    if not tool:
        folders = " or ".join(_INSTALL_FOLDERS)
        raise DeviceError(f"xrt-smi is not on PATH or in {folders}. It comes with AMD's Ryzen AI NPU driver.")
    result = run_tool([tool, *arguments], TIMEOUT_S)
    if not result.ok:
        cause = " ".join(result.output.split())[-300:] or f"exit status {result.status}"
        advice = " Setting the mode needs root on Linux." if "permission denied" in cause.lower() else ""
        raise DeviceError(f"`xrt-smi {' '.join(arguments)}` failed: {cause.rstrip('.')}.{advice}")
    return result.output

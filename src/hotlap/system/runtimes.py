"""Importing runtimes on first use, with their telemetry off."""

import functools
import importlib
import os
import re
import sys
from importlib import metadata
from typing import Any

from hotlap.errors import DeviceError, brief

_OPT_OUTS = ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "HF_HUB_DISABLE_TELEMETRY")
_FIRST_WITH_AN_OPT_OUT = [2026, 5]  # of openvino-telemetry
_ONNXRUNTIME_BUILDS = ("", "-gpu", "-migraphx", "-directml", "-openvino", "-vitisai", "-webgpu", "-windowsml", "-qnn")


def switch_telemetry_off() -> None:
    """For every library at once, since they import each other. Each reads its setting as it starts or reports."""
    for name in _OPT_OUTS:
        if os.environ.get(name) != "0":
            os.environ[name] = "1"  # the one spelling that all of them know
    # A remote target or a vendor's image may have an older one. OpenVINO does without it if it cannot be imported.
    version = [int(part) for part in re.findall(r"\d+", installed_version("openvino-telemetry") or "")]
    if version < _FIRST_WITH_AN_OPT_OUT:
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]


def import_runtime(name: str) -> Any:
    package = name.partition(".")[0]
    if package not in sys.modules:
        switch_telemetry_off()
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise DeviceError(f"{name} could not be imported ({brief(error)}). Try: pip install {package}") from error


@functools.cache
def installed_version(package: str) -> str | None:
    """A runtime's version, found without importing it. A vendor's build of ONNX Runtime is named too."""
    found = []
    for suffix in _ONNXRUNTIME_BUILDS if package == "onnxruntime" else ("",):
        try:
            found.append(metadata.version(package + suffix) + suffix)
        except metadata.PackageNotFoundError:
            continue
    return "+".join(found) or None

"""Importing runtimes on first use, with their telemetry off."""

import functools
import importlib
import os
import sys
from importlib import metadata
from typing import Any

from hotlap.errors import DeviceError, brief

# Each is read when its library starts or reports, so it is set before the import and left set.
_OPT_OUT = {
    "onnxruntime": "ORT_DISABLE_TELEMETRY",
    "openvino": "OPENVINO_TELEMETRY_OPTOUT",
    "nncf": "OPENVINO_TELEMETRY_OPTOUT",
}
_ONNXRUNTIME_BUILDS = ("", "-gpu", "-migraphx", "-directml", "-openvino", "-vitisai", "-webgpu", "-windowsml", "-qnn")


def import_runtime(name: str) -> Any:
    package = name.partition(".")[0]
    if package not in sys.modules and package in _OPT_OUT:
        os.environ.setdefault(_OPT_OUT[package], "1")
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

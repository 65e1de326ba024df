"""Find the fastest correct way to run a model on the hardware at hand, prove it, and keep it."""

import importlib
from typing import TYPE_CHECKING, Any

from hotlap.errors import CheckError, DeviceError, HotlapError, InputError
from hotlap.version import __version__ as __version__

if TYPE_CHECKING:
    from hotlap.api.accelerate import Acceleration, accelerate
    from hotlap.api.bench import Benchmark, bench
    from hotlap.api.compare import Comparison, compare
    from hotlap.api.devices import devices
    from hotlap.api.export import export
    from hotlap.api.inspect import inspect
    from hotlap.api.load import load
    from hotlap.api.tune import tune
    from hotlap.backends.providers.survey import Device
    from hotlap.plans.model import Model
    from hotlap.plans.stream import Stream
    from hotlap.sources.exported import ExportResult

__all__ = [
    "Acceleration",
    "Benchmark",
    "CheckError",
    "Comparison",
    "Device",
    "DeviceError",
    "ExportResult",
    "HotlapError",
    "InputError",
    "Model",
    "Stream",
    "accelerate",
    "bench",
    "compare",
    "devices",
    "export",
    "inspect",
    "load",
    "tune",
]

# Imported on first use, so that `import hotlap` loads no runtime.
# Not by lazy_loader, which every remote target and every server of plans would then have to install.
_HOMES = {
    "Acceleration": "hotlap.api.accelerate",
    "accelerate": "hotlap.api.accelerate",
    "Benchmark": "hotlap.api.bench",
    "Comparison": "hotlap.api.compare",
    "Device": "hotlap.backends.providers.survey",
    "ExportResult": "hotlap.sources.exported",
    "bench": "hotlap.api.bench",
    "compare": "hotlap.api.compare",
    "inspect": "hotlap.api.inspect",
    "Model": "hotlap.plans.model",
    "Stream": "hotlap.plans.stream",
    "devices": "hotlap.api.devices",
    "export": "hotlap.api.export",
    "load": "hotlap.api.load",
    "tune": "hotlap.api.tune",
}


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return importlib.import_module("hotlap.kernels")
    if name not in _HOMES:
        raise AttributeError(f"module 'hotlap' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted([*__all__, "kernels"])

"""Find the fastest correct way to run a model on the hardware at hand, prove it, and keep it."""

import importlib
from typing import TYPE_CHECKING, Any

from hotlap.errors import HotlapError

if TYPE_CHECKING:
    from hotlap.analysis.bench import Benchmark, bench
    from hotlap.analysis.compare import Comparison, compare
    from hotlap.analysis.devices import devices
    from hotlap.analysis.inspect import inspect
    from hotlap.plans.load import load
    from hotlap.plans.model import Model
    from hotlap.plans.module_export import export
    from hotlap.search.tune import tune

__version__ = "0.1.0"
__all__ = [
    "Benchmark",
    "Comparison",
    "HotlapError",
    "Model",
    "bench",
    "compare",
    "devices",
    "export",
    "inspect",
    "load",
    "tune",
]

# Imported on first use, so that `import hotlap` loads no runtime.
_HOMES = {
    "Benchmark": "hotlap.analysis.bench",
    "Comparison": "hotlap.analysis.compare",
    "bench": "hotlap.analysis.bench",
    "compare": "hotlap.analysis.compare",
    "inspect": "hotlap.analysis.inspect",
    "Model": "hotlap.plans.model",
    "devices": "hotlap.analysis.devices",
    "export": "hotlap.plans.module_export",
    "load": "hotlap.plans.load",
    "tune": "hotlap.search.tune",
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

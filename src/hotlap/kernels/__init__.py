"""Pick the best kernel configuration without timing them all."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hotlap.kernels.candidates import Candidates
    from hotlap.kernels.ck.names import parse_kernel_name
    from hotlap.kernels.dispatch import linear
    from hotlap.kernels.evaluation import evaluate
    from hotlap.kernels.predictor import Predictor
    from hotlap.kernels.sweep import collect
    from hotlap.kernels.training import train
    from hotlap.kernels.tuner import autotune
    from hotlap.kernels.values import ExtrapolationWarning

__all__ = [
    "Candidates",
    "ExtrapolationWarning",
    "Predictor",
    "autotune",
    "collect",
    "evaluate",
    "linear",
    "parse_kernel_name",
    "train",
]

# Imported on first use: each needs a different one of pandas, torch and Triton.
_HOMES = {
    "Candidates": "candidates",
    "ExtrapolationWarning": "values",
    "Predictor": "predictor",
    "autotune": "tuner",
    "collect": "sweep",
    "evaluate": "evaluation",
    "linear": "dispatch",
    "parse_kernel_name": "ck.names",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__

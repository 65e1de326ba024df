"""One small model on one device, through `load`, `tune` and `bench`. It runs in a worker, as a driver may crash."""

import contextlib
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from hotlap.api.bench import bench
from hotlap.api.load import load
from hotlap.api.tune import tune
from hotlap.backends.providers import small_models
from hotlap.backends.providers.table import CPU
from hotlap.errors import CheckError, DeviceError
from hotlap.plans.model import Model
from hotlap.sources.request import DEFAULT_TOLERANCE

_SAMPLES, _FRESH_CALLS, _TIMED_CALLS = 48, 8, 100
_BUDGETS_S = (15, 60, 400)
_SCATTER = 1.25  # a winner at the edge of its tolerance is a little over it on some calls


class Steps:
    """Each returns its facts for the report, or raises."""

    def __init__(self, model: str, in_int8: bool, device: str, provider: str, folder: Path) -> None:
        os.environ["HOTLAP_TRUST_DIR"] = str(folder / "trusted")
        self._where: dict[str, Any] = {"device": device, "provider": provider, "cache_dir": folder / "cache"}
        self._path, self._is_exact = folder / f"{model}.onnx", not device.startswith("npu")
        if model == "transformer":
            graph, calls = small_models.transformer(), small_models.sequences(_SAMPLES + _FRESH_CALLS)
        else:
            graph, calls = small_models.convolutional(in_int8), small_models.images(_SAMPLES + _FRESH_CALLS)
        onnx.save(graph, self._path)
        feeds = [{graph.graph.input[0].name: call} for call in calls]
        self._samples, self._fresh = feeds[:_SAMPLES], feeds[_SAMPLES:]
        # In NumPy, so that the CPU's runtimes are checked too.
        exact = ReferenceEvaluator(small_models.convolutional(False) if in_int8 else graph)
        self._expected = np.array([next(iter(exact.run(None, feed))) for feed in self._fresh], np.float64)

    def load(self) -> dict[str, Any]:
        loaded = load(self._path, self._samples, **self._where)
        self._is_exact &= not loaded.report.get("lower_precision")
        return self._answers(loaded, small_models.allowed_error(self._is_exact)) | self._placed(loaded.report)

    def tune(self) -> dict[str, Any]:
        tolerance = DEFAULT_TOLERANCE if self._is_exact else small_models.allowed_error(exact=False)
        tuned = self._searched(tolerance)
        trials = [{key: trial.get(key) for key in ("recipe", "status", "reason")} for trial in tuned.report["trials"]]
        found = {"recipe": tuned.report["winner"]["recipe"], "trials": trials}
        return found | self._answers(tuned, _SCATTER * tolerance) | self._placed(tuned.report)

    def bench(self) -> dict[str, Any]:
        (result,) = bench(self._path, self._samples, inferences=_TIMED_CALLS, **self._where).results
        return {"median_ms": result["latency_ms"]["p50"]} | self._placed(result)

    def _searched(self, tolerance: float) -> Model:
        """As briefly as will do. A slow compiler, or a busy machine, may leave no time for one trial on the device."""
        search = partial(tune, self._path, self._samples, tolerance=tolerance, **self._where)
        for budget in _BUDGETS_S[:-1]:
            with contextlib.suppress(DeviceError):
                return search(budget=budget)
        return search(budget=_BUDGETS_S[-1])

    def _answers(self, model: Model, allowed: float) -> dict[str, Any]:
        outputs = np.array([model.run(None, feed)[0] for feed in self._fresh])
        error = float(np.linalg.norm(outputs - self._expected) / np.linalg.norm(self._expected))
        if not error <= allowed:
            raise CheckError(f"Its answers are off by {error:.2g}, and {allowed:g} is allowed.")
        if not next(iter(model.calls.values())):
            raise CheckError(f"Every call was handed on to another route: {model.calls}.")
        return {"error": error}

    def _placed(self, report: dict[str, Any]) -> dict[str, Any]:
        device, provider = self._where["device"], self._where["provider"]
        if report["device"] != device or provider not in (CPU.name, report.get("provider")):
            raise CheckError(f"It ran on {report['device']}, through {report.get('provider') or CPU.name}.")
        placement = report.get("placement") or {}
        return {
            "nodes": {entry["name"]: entry["nodes"] for entry in placement.get("providers", [])},
            "fell_back": placement.get("fell_back", {}),
            "lower_precision": report.get("lower_precision"),
            "notes": report.get("device_notes") or [],
        }

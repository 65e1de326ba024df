"""An earlier benchmark's JSON, as the standard that a new one must keep."""

import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.analysis.workload import is_number
from hotlap.errors import InputError, brief
from hotlap.measure.regression import Best, Moment, change_since
from hotlap.measure.yardstick import YARDSTICK
from hotlap.model.samples import Samples, feed_digest
from hotlap.model.signature import format_shape, is_float
from hotlap.system.files import json_digest
from hotlap.system.settings import StrPath

SCHEMA_VERSION = 1
_MAX_BYTES = 64 << 20
_LEAST_RUNS = 3
_PATIENCE = 20.0  # seconds; a slow spell of a shared machine seldom lasts longer
_PATIENCE_WITH_OTHER_WORK = 60.0  # a build or a test run beside this one may end meanwhile
_MARKED_CALLS = 64
_HARDWARE = {"cpu": "CPU", "arch": "architecture", "cores": "usable cores", "system": "system"}
_HOW_TO_MAKE = "Make one with: hotlap bench MODEL --json > FILE"
_ONLY_HERE = "Times compare only on like hardware, so record a baseline here."


@dataclass
class Baseline:
    name: str
    machine: dict[str, Any]
    unmatched: list[dict[str, Any]]
    models: list[str]

    def check_machine(self, machine: dict[str, Any]) -> None:
        changes = [
            f"{label} {self.machine.get(key)}, here {machine[key]}"
            for key, label in _HARDWARE.items()
            if self.machine.get(key) != machine[key]
        ]
        if not changes and self.machine.get("features") != machine["features"]:
            changes = ["other vector instructions"]
        if changes:
            raise InputError(f"{self.name} was measured on other hardware ({'; '.join(changes)}). {_ONLY_HERE}")

    def check_load(self, batch: int | None, threads: int, rate: float | None) -> None:
        if not any(_load(earlier) == (batch, threads, rate) for earlier in self.unmatched):
            raise InputError(
                f"{self.name} holds no result with the same --batch, --threads and --rate. Give the flags that made it."
            )

    def match(self, result: dict[str, Any], names: list[str]) -> dict[str, Any]:
        """The earlier result under the same load on the same device. `names` are this run's models.

        A model is found by its name. Renamed ones are paired in order, if none is left over on either side.
        """
        alike = [each for each in self.unmatched if _load(each) == _load(result)]
        if not alike:
            raise InputError(f"{self.name} holds fewer results than this run. Give the models that made it.")
        same = [each for each in alike if _device(each) == _device(result)]
        if not same:
            raise InputError(f"{self.name} was measured on {_device(alike[0])}, not {_device(result)}. {_ONLY_HERE}")
        gone = [name for name in self.models if name not in names]
        new = [name for name in dict.fromkeys(names) if name not in self.models]
        renamed = dict(zip(new, gone, strict=True)) if len(new) == len(gone) else {}
        wanted = renamed.get(result["model"], result["model"])
        if not (earlier := next((each for each in same if str(each.get("model")) == wanted), None)):
            raise InputError(
                f"{self.name} holds no result for {result['model']}. It has {', '.join(self.models)}: "
                "give those, or as many models in the same order."
            )
        self._check_inputs(earlier, result)
        if earlier.get("overloaded"):
            raise InputError(
                f"{self.name} was overloaded, so its times grew with its length. Record it at a lower --rate."
            )
        self.unmatched.remove(earlier)
        return earlier

    def _check_inputs(self, earlier: dict[str, Any], result: dict[str, Any]) -> None:
        then, now = _inputs(earlier), _inputs(result)
        mark = result["undisturbed"]["inputs"]
        if then != now or earlier["undisturbed"].get("inputs", mark) != mark:
            how = f"{then}, here {now}" if then != now else "other values, or other sizes among them"
            raise InputError(
                f"{self.name} was measured on other inputs ({how}). Give the samples and flags that made it, "
                "or record it again."
            )


def _inputs(result: dict[str, Any]) -> str:
    """Without their names, which a new export may change."""
    shapes = result["shapes"].values() if isinstance(result.get("shapes"), dict) else ()
    listed = " ".join(sorted(format_shape(shape) for shape in shapes if isinstance(shape, list)))
    new = f" with {result['new_tokens']} new tokens" if "new_tokens" in result else ""
    return f"{'generated inputs' if result.get('generated_inputs') else 'samples'} of shape {listed}{new}"


def inputs_mark(calls: Samples, integer_range: tuple[int, int] | None) -> str:
    """Enough of a digest to tell other inputs, and too little to give a sample away. It ignores names and precision."""

    def content(value: Any) -> str:
        if isinstance(value, np.ndarray) and (is_float(value.dtype) or value.dtype.kind in "iub"):
            with np.errstate(over="ignore"):
                value = value.astype(
                    np.int64 if value.dtype.kind in "iub" else "c8" if value.dtype.kind == "c" else "f2"
                )
        return feed_digest({"": value})

    if calls.layout == "generated":  # their values follow the model's tables, and NumPy's version
        return json_digest(integer_range and list(map(int, integer_range)))[:4]
    feeds = random.Random(0).sample(calls.feeds, min(len(calls.feeds), _MARKED_CALLS))
    return json_digest(sorted(sorted(map(content, feed.values())) for feed in feeds))[:4]


def _load(result: dict[str, Any]) -> tuple[Any, ...]:
    return result.get("batch"), result.get("threads"), result.get("rate_per_s")


def _device(result: dict[str, Any]) -> str:
    mode = f" in mode {result['pmode']}" if result.get("pmode") else ""
    return f"{str(result.get('device')).partition(':')[0]} ({result.get('device_name')}){mode}"


def read_baseline(file: StrPath) -> Baseline:
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"The baseline {path} is not a file. {_HOW_TO_MAKE}")
    if not 0 < path.stat().st_size <= _MAX_BYTES:
        state = "too large to be a benchmark" if path.stat().st_size else "empty, as after a redirection onto itself"
        raise InputError(f"The baseline {path} is {state}. {_HOW_TO_MAKE}")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"The baseline {path} is not JSON ({brief(error, 80)}). {_HOW_TO_MAKE}") from error
    document = document if isinstance(document, dict) else {}
    if is_number(version := document.get("schema_version", 0)) and version > SCHEMA_VERSION:
        raise InputError(f"The baseline {path} has schema version {version}, which needs a newer hotlap.")
    results = document.get("results", [document])
    if not (isinstance(document.get("machine"), dict) and isinstance(results, list) and all(map(_is_result, results))):
        raise InputError(f"The baseline {path} is not the output of hotlap bench. {_HOW_TO_MAKE}")
    return Baseline(
        str(path), document["machine"], results, list(dict.fromkeys(str(each.get("model")) for each in results))
    )


def _is_result(result: Any) -> bool:
    best = result.get("undisturbed") if isinstance(result, dict) else None
    return isinstance(best, dict) and _is_time(best.get("best_ms"))


def _is_time(value: Any) -> bool:
    return is_number(value) and value > 0


def stored(best: Best) -> dict[str, Any]:
    """A result's `undisturbed`, which is all that a later run is compared with."""
    moment = best.quietest
    quiet = {"yardstick": YARDSTICK, "yardstick_ms": moment.yardstick, "beside_it_ms": moment.model} if moment else {}
    multiples = {shape: ms / best.model for shape, ms in best.by_shape.items()}
    more = {"cores": best.cores, "shapes_over_best": multiples, "mean_over_best": best.mean and best.mean / best.model}
    return {"best_ms": best.model, "other_load": best.other_load, **more, **quiet}


def _restored(result: dict[str, Any]) -> Best:
    best = result["undisturbed"]
    times = [best.get("yardstick_ms", 0), best.get("beside_it_ms", 0)]
    usable = best.get("yardstick") == YARDSTICK and all(map(_is_time, times))
    load, shapes = best.get("other_load", 0.0), best.get("shapes_over_best")
    return Best(
        best["best_ms"],
        Moment(*times) if usable else None,
        load if is_number(load) else 0.0,
        best["cores"] if _is_time(best.get("cores")) else None,
        {shape: x * best["best_ms"] for shape, x in shapes.items() if _is_time(x)} if isinstance(shapes, dict) else {},
        best["mean_over_best"] * best["best_ms"] if _is_time(best.get("mean_over_best")) else None,
    )


def hold_to(
    earlier: dict[str, Any],
    result: dict[str, Any],
    threshold: float,
    time_again: Callable[[], dict[str, Any]] | None = None,
) -> None:
    """Add the verdict to `result`. A slow model is timed again: a regression lasts, and a busy spell does not."""
    runs, started = [result], time.monotonic()
    while True:
        change = change_since(_restored(earlier), Best.among(map(_restored, runs)), threshold)
        # More timings cannot mend a baseline that was slowed itself.
        patience = _PATIENCE_WITH_OTHER_WORK if change.inconclusive and change.slowdown > threshold else _PATIENCE
        enough = len(runs) >= _LEAST_RUNS and (change.beyond_doubt or time.monotonic() - started > patience)
        if enough or not time_again or not (change.regressed or change.inconclusive):
            break
        runs.append(time_again())
    result["undisturbed"] |= stored(Best.among(map(_restored, runs)))
    result["baseline"] = {
        "model": earlier.get("model"),
        "before_ms": change.before,
        "after_ms": change.after,
        "change": change.slowdown,
        "machine_change": change.machine,
        "threshold": threshold,
        "runs": len(runs),
        "regressed": change.regressed,
        "inconclusive": change.inconclusive,
    }
    if change.measure:
        result["notes"].append(f"The times that are compared with the baseline's are {change.measure}.")
    if earlier.get("model") != result.get("model"):
        result["notes"].append(f"The baseline's model was {earlier.get('model')}.")

"""An earlier benchmark's JSON, as the standard that a new one must keep."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotlap.analysis.workload import is_number
from hotlap.errors import InputError, brief
from hotlap.measure.regression import Best, Moment, change_since
from hotlap.measure.yardstick import YARDSTICK
from hotlap.model.signature import format_shape
from hotlap.settings import StrPath

SCHEMA_VERSION = 1
_MAX_BYTES = 64 << 20
_LEAST_RUNS = 3
_PATIENCE = 20.0  # seconds; a slow spell of a shared machine seldom lasts longer
_HARDWARE = {"cpu": "CPU", "arch": "architecture", "cores": "usable cores", "system": "system"}
_HOW_TO_MAKE = "Make one with: hotlap bench MODEL --json > FILE"
_ONLY_HERE = "Times compare only on like hardware, so record a baseline here."


@dataclass
class Baseline:
    name: str
    machine: dict[str, Any]
    unmatched: list[dict[str, Any]]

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

    def match(self, result: dict[str, Any]) -> dict[str, Any]:
        """The earlier result under the same load on the same device: of that name, or else the first."""
        alike = [each for each in self.unmatched if _load(each) == _load(result)]
        if not alike:
            raise InputError(f"{self.name} holds fewer results than this run. Give the models that made it.")
        same = [each for each in alike if _device(each) == _device(result)]
        if not same:
            raise InputError(f"{self.name} was measured on {_device(alike[0])}, not {_device(result)}. {_ONLY_HERE}")
        earlier = next((each for each in same if each.get("model") == result["model"]), same[0])
        self.unmatched.remove(earlier)
        return earlier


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
    for result in results if isinstance(results, list) else ():
        _fill_in_best(result)
    if not (isinstance(document.get("machine"), dict) and isinstance(results, list) and all(map(_is_result, results))):
        raise InputError(f"The baseline {path} is not the output of hotlap bench. {_HOW_TO_MAKE}")
    return Baseline(str(path), document["machine"], results)


def _fill_in_best(result: Any) -> None:
    """A file may have `undisturbed_ms` alone. Its least time then stands in, with no yardstick."""
    times = result.get("undisturbed_ms") if isinstance(result, dict) else None
    if isinstance(times, list) and times and all(map(_is_time, times)):
        result.setdefault("undisturbed", {"best_ms": min(times)})


def _is_result(result: Any) -> bool:
    best = result.get("undisturbed") if isinstance(result, dict) else None
    return isinstance(best, dict) and _is_time(best.get("best_ms"))


def _is_time(value: Any) -> bool:
    return is_number(value) and value > 0


def stored(best: Best) -> dict[str, Any]:
    """A result's `undisturbed`, which is all that a later run is compared with."""
    moment = best.quietest
    quiet = {"yardstick": YARDSTICK, "yardstick_ms": moment.yardstick, "beside_it_ms": moment.model} if moment else {}
    return {"best_ms": best.model, "other_load": best.other_load, **quiet}


def _restored(best: dict[str, Any]) -> Best:
    times = [best.get("yardstick_ms", 0), best.get("beside_it_ms", 0)]
    usable = best.get("yardstick") == YARDSTICK and all(map(_is_time, times))
    load = best.get("other_load", 0.0)
    return Best(best["best_ms"], Moment(*times) if usable else None, load if is_number(load) else 0.0)


def hold_to(
    earlier: dict[str, Any], result: dict[str, Any], threshold: float, time_again: Callable[[], Best] | None = None
) -> None:
    """Add the verdict to `result`. A slow model is timed again: a regression lasts, and a busy spell does not."""
    before, after = _restored(earlier["undisturbed"]), _restored(result["undisturbed"])
    runs, deadline = 1, time.monotonic() + _PATIENCE
    while True:
        change = change_since(before, after, threshold)
        enough = runs >= _LEAST_RUNS and (change.beyond_doubt or time.monotonic() > deadline)
        if enough or not time_again or not (change.regressed or change.inconclusive):
            break
        runs, after = runs + 1, Best.among([after, time_again()])
    result["undisturbed"] = stored(after)
    result["baseline"] = {
        "model": earlier.get("model"),
        "before_ms": before.model,
        "after_ms": after.model,
        "change": change.slowdown,
        "machine_change": change.machine,
        "threshold": threshold,
        "runs": runs,
        "regressed": change.regressed,
        "inconclusive": change.inconclusive,
    }
    result["notes"] += _remarks(earlier, result)


def _remarks(earlier: dict[str, Any], result: dict[str, Any]) -> list[str]:
    hidden = earlier.get("noisy") and not result["baseline"]["regressed"]
    notes = ["The baseline was noisy, which can hide a regression. Record it again."] if hidden else []
    if isinstance(shapes := earlier.get("shapes"), dict) and list(shapes.values()) != list(result["shapes"].values()):
        listed = ", ".join(format_shape(shape) for shape in shapes.values() if isinstance(shape, list))
        notes.append(f"The baseline's inputs had other shapes: {listed}.")
    return notes

"""The target's side of a job. It starts in the job's folder, reports on stdout, and leaves its answer in out/."""

import json
import logging
import os
import shutil
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError, HotlapError, brief
from hotlap.hardware.detect import detect
from hotlap.hardware.power import power_mode
from hotlap.model.samples import Samples
from hotlap.plans.plan import this_machine
from hotlap.remote.job import BASELINE, EVENT, FEEDS, OUTPUTS, REFERENCE, RESULTS, TRUSTED
from hotlap.remote.wire import read_values, write_values
from hotlap.sources.kinds import open_source
from hotlap.sources.request import Progress, Request

OUT = Path("out")


def emit(kind: str, value: Any) -> None:
    print(EVENT + json.dumps({"kind": kind, "value": value}), flush=True)


class _Relay(logging.Handler):
    def __init__(self, names: dict[str, str]) -> None:
        super().__init__(logging.WARNING)
        self._names = names

    def emit(self, record: logging.LogRecord) -> None:
        emit("log", _renamed(record.getMessage(), self._names))


def perform(job: dict[str, Any]) -> None:
    names = {str(Path(path).absolute()): name for path, name in sorted(job["names"].items(), reverse=True)}
    os.environ["HOTLAP_TRUST_DIR"] = str(Path(TRUSTED).absolute())
    logging.getLogger("hotlap").addHandler(_Relay(names))
    result: dict[str, Any]
    try:
        result = {"document": _TASKS[job["task"]](**job["arguments"])}
    except Exception as error:
        known = error if isinstance(error, HotlapError) else DeviceError(f"{type(error).__name__}: {brief(error)}")
        result = {"failure": str(known), "exit_status": known.exit_status, "traceback": traceback.format_exc()}
    (OUT / "result.json").write_text(json.dumps(_renamed(result, names)))


def _renamed(value: Any, names: dict[str, str]) -> Any:
    """With the user's own paths in place of those in the job's folder."""
    if isinstance(value, dict):
        return {key: _renamed(item, names) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_renamed(item, names) for item in value]
    if isinstance(value, str):
        for path, name in names.items():
            value = value.replace(path, name)
    return value


class _RelayedProgress(Progress):
    def stage(self, message: str) -> None:
        emit("stage", message)

    def budget(self, seconds: float) -> None:
        emit("budget", seconds)

    def trial(self, trial: dict[str, Any]) -> None:
        emit("trial", trial)


def _tune(model: str, request: dict[str, Any], spent: float, **asked: Any) -> dict[str, Any]:
    """`spent` is the host's part of the budget, in seconds."""
    from hotlap.backends.providers.backend import require
    from hotlap.model.onnx_file import read_onnx
    from hotlap.remote.reference import HostReferenced
    from hotlap.search.run import search
    from hotlap.sources.staged import SOURCE_FOLDER

    started, where, path = time.monotonic() - spent, DeviceRequest(**request), Path(REFERENCE).absolute()
    require(where.choice)
    shipped = read_values(path)
    source = HostReferenced(read_onnx(model), path, shipped["kinds"])
    samples = Samples([shipped["feeds"][index] for index in shipped["calls"]], shipped["layout"], shipped["notes"])
    with power_mode(where.pmode):
        tuned = search(source, samples, Request(**asked, device=where), _RelayedProgress(), started)
    tuned.plan.copy_to(OUT / "plan")
    shutil.rmtree(OUT / "plan" / SOURCE_FOLDER)  # the host has it
    return {"cached": tuned.cached}


def _run(model: str, samples: str, batch: int | None, request: dict[str, Any]) -> dict[str, Any]:
    from hotlap.api.run import run_here
    from hotlap.model.results import save_results

    ran = run_here(open_source(Path(model).absolute()), Path(samples).absolute(), batch, DeviceRequest(**request))
    save_results(OUT / RESULTS, ran.arrays)
    return {**ran.facts, "arrays": list(ran.arrays)}


def _bench(models: dict[str, str], samples: str | None, asked: dict[str, Any]) -> dict[str, Any]:
    from hotlap.analysis.baseline import read_baseline
    from hotlap.api.bench import bench

    paths = {str(Path(path).absolute()): name for path, name in models.items()}
    given: Any = samples and Path(samples).absolute()
    if samples == FEEDS:
        feeds = read_values(given)
        given = feeds[0] if len(feeds) == 1 else feeds  # one example can be cut into batches
    if asked["baseline"]:  # its results are matched by the names that the models have here
        file = asked["baseline"] = Path(BASELINE).absolute()
        earlier, here = read_baseline(file), {name: path for path, name in paths.items()}
        results = [{**each, "model": here.get(each.get("model", ""), each.get("model"))} for each in earlier.unmatched]
        file.write_text(json.dumps({"machine": earlier.machine, "results": results}))
    benchmark = bench(list(paths), given, **asked)
    return {"results": benchmark.results, "machine": benchmark.machine}


def _compare(model: str, request: dict[str, Any]) -> dict[str, Any]:
    feeds = read_values(Path(FEEDS))
    candidate = open_source(Path(model).absolute()).opener(DeviceRequest(**request), feeds)()
    write_values(OUT / OUTPUTS, candidate.outputs(feeds))
    return {key: value for key, value in candidate.details.items() if key != "routes"}


def _machine() -> dict[str, Any]:
    """What makes one node of a cluster a different kind from another."""
    return {**this_machine(), "accelerators": [chip.name for chip in detect() if chip.kind != "cpu"]}


def _devices(trials: bool) -> dict[str, Any]:
    from hotlap.api.devices import describe_devices

    return describe_devices(trials)


_TASKS: dict[str, Callable[..., dict[str, Any]]] = {
    "bench": _bench, "compare": _compare, "devices": _devices, "machine": _machine, "run": _run, "tune": _tune,
    "load": _compare,  # each call of a loaded model
}  # fmt: skip

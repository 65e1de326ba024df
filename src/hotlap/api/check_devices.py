"""`hotlap devices --check`: whether each device really works through `load`, `tune` and `bench`."""

import platform
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hotlap.analysis.results import describe_machine
from hotlap.api.check_steps import Steps
from hotlap.backends.providers import installed
from hotlap.backends.providers.backend import one_of_each_model, require
from hotlap.backends.providers.choice import DeviceChoice
from hotlap.backends.providers.selection import ProviderDevice, pairings_for
from hotlap.errors import DeviceError
from hotlap.hardware.chips import PHOENIX
from hotlap.system.anonymous import anonymous
from hotlap.system.worker import Worker, WorkerError

MODELS, STEPS = ("convolutional", "transformer"), ("load", "tune", "bench")
_TIMEOUT_S = 600  # for a step: an NPU's compiler is slow on the smallest model

Check = dict[str, Any]


def pairings_to_check(choice: DeviceChoice) -> list[ProviderDevice]:
    """Those that a search would try. A device that was named must have one."""
    if broken := installed.runtime_obstacle():
        raise DeviceError(str(broken))
    require(choice)
    return one_of_each_model([pairing for pairing in pairings_for(choice, searching=True) if not pairing.obstacle()])


def check_devices(
    listing: dict[str, Any], pairings: list[ProviderDevice], on_check: Callable[[Check], None]
) -> dict[str, Any]:
    """The `listing` of `hotlap devices` with the checks added, and nothing in it that names the user."""
    checks = []
    for pairing in pairings:
        for model in MODELS:
            for check in _checks_of(pairing, model):
                on_check(check)
                checks.append(check)
    machine = describe_machine()
    versions = {name: version for each in pairings for name, version in installed.versions(each.provider).items()}
    machine["runtimes"] |= {**versions, "python": platform.python_version(), "numpy": installed.version_of("numpy")}
    machine["system_release"] = platform.mac_ver()[0] or platform.release()
    passed = all(check["status"] != "failed" for check in checks)
    return anonymous({"passed": passed, "machine": machine, **listing, "checks": checks})


def _checks_of(pairing: ProviderDevice, model: str) -> Iterator[Check]:
    chip, provider = pairing.chip, pairing.provider
    about, in_int8 = {"device": chip.id, "provider": provider.name, "model": model}, chip.family == PHOENIX
    if in_int8 and model == "transformer":
        reason = "This NPU runs only convolutional models."
        yield from ({**about, "step": step, "status": "skipped", "reason": reason} for step in STEPS)
        return
    with tempfile.TemporaryDirectory(prefix="hotlap-check-", ignore_cleanup_errors=True) as folder:
        worker = None
        try:
            for step in STEPS:
                started = time.monotonic()
                try:
                    if not (worker and worker.alive):
                        arguments = (model, in_int8, chip.id, provider.name, Path(folder))
                        worker = Worker().host(Steps, *arguments, timeout=_TIMEOUT_S)
                    outcome = {"status": "ok", "reason": None, **worker.call(step, timeout=_TIMEOUT_S)}
                except WorkerError as error:
                    outcome = {"status": "failed", "reason": str(error.cause or error)}
                yield {**about, "step": step, **outcome, "seconds": round(time.monotonic() - started, 1)}
        finally:
            if worker:
                worker.close()

"""Each chip, what can drive it, and whether that really works."""

import dataclasses
import importlib.util
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotlap.backends.providers import installed
from hotlap.backends.providers.choice import DeviceChoice
from hotlap.backends.providers.provider import Obstacle
from hotlap.backends.providers.selection import UNIDENTIFIED, ProviderDevice, pairings_for
from hotlap.backends.providers.table import CPU, OPENVINO, OPENVINO_NATIVE, WEBGPU
from hotlap.errors import install_line
from hotlap.hardware.chips import KINDS, Chip
from hotlap.hardware.cpu import cpu_info
from hotlap.hardware.detect import PATIENT_S, QUICK_S, detect
from hotlap.system.tools import run_tool

TRIAL_TIMEOUT_S = {"cpu": 60, "gpu": 60, "igpu": 60, "npu": 180}  # an NPU's compiler is slow on the smallest model
_TRIALS_AT_ONCE = 4
_PYTORCH = "pytorch"


@dataclass(frozen=True)
class ProviderStatus:
    """One way to drive a device."""

    name: str
    usable: bool
    ran: bool
    """Whether a tiny model really ran there and gave the right answer."""
    reason: str | None = None
    fix: str | None = None
    lower_precision: str | None = None


@dataclass(frozen=True)
class Device:
    id: str
    """What `device=` takes for it: cpu, gpu:0, igpu:0, npu:0."""
    kind: str
    name: str
    usable: bool
    reason: str | None
    """Why it is not usable."""
    fix: str | None
    providers: tuple[ProviderStatus, ...]
    memory_bytes: int | None = None
    driver: str | None = None
    cores: int | None = None
    features: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def devices(*, trials: bool = True) -> list[Device]:
    """This machine's CPU, GPUs and NPUs. With `trials`, a tiny model is run through each installed provider."""
    chips = detect(PATIENT_S if trials else QUICK_S)
    if broken := installed.runtime_obstacle():
        return [_device(chip, [_status(CPU.name, broken)] if chip.kind == "cpu" else [], broken) for chip in chips]
    pairings = pairings_for(DeviceChoice(), chips=chips, searching=True)
    chips += {pairing.chip.id: pairing.chip for pairing in pairings if pairing.chip.name == UNIDENTIFIED}.values()
    extras = (ProviderDevice(provider, chips[0]) for provider in (OPENVINO_NATIVE, OPENVINO, WEBGPU))
    pairings += [pairing for pairing in extras if pairing.is_installed and not pairing.obstacle()]
    ways = [(pairing.chip, pairing.provider.name, pairing.obstacle()) for pairing in pairings]
    ways += [(chip, _PYTORCH, _pytorch_obstacle(chip)) for chip in chips if _suits_pytorch(chip)]

    def status(way: tuple[Chip, str, Obstacle | None]) -> ProviderStatus:
        chip, name, obstacle = way
        return _trial(name, chip) if trials and not obstacle else _status(name, obstacle)

    with ThreadPoolExecutor(min(_TRIALS_AT_ONCE, cpu_info().cores)) as pool:
        statuses = list(pool.map(status, ways))
    found = [
        _device(chip, [status for way, status in zip(ways, statuses, strict=True) if way[0].id == chip.id])
        for chip in sorted(chips, key=lambda chip: KINDS.index(chip.kind))
    ]
    # A provider's being installed is no proof of a device; a model that ran is.
    return [device for device in found if device.name != UNIDENTIFIED or any(way.ran for way in device.providers)]


def _device(chip: Chip, statuses: list[ProviderStatus], broken: Obstacle | None = None) -> Device:
    obstacle = None
    if not any(status.usable for status in statuses):
        # A provider that is there and fails says more than one that is absent.
        telling = sorted(
            statuses, key=lambda status: (status.name == _PYTORCH, "not installed" in (status.reason or ""))
        )
        first = Obstacle(telling[0].reason or "", telling[0].fix) if telling else None
        obstacle = broken or first or Obstacle("no provider can drive it on this operating system")
    cpu = cpu_info() if chip.kind == "cpu" else None
    return Device(
        chip.id,
        chip.kind,
        chip.name,
        usable=obstacle is None,
        reason=obstacle.reason if obstacle else None,
        fix=obstacle.fix if obstacle else None,
        providers=tuple(statuses),
        memory_bytes=chip.memory_bytes,
        driver=chip.driver,
        cores=cpu.cores if cpu else None,
        features=cpu.features if cpu else (),
    )


def _status(name: str, obstacle: Obstacle | None) -> ProviderStatus:
    if obstacle:
        return ProviderStatus(name, usable=False, ran=False, reason=obstacle.reason, fix=obstacle.fix)
    return ProviderStatus(name, usable=True, ran=False)


def _trial(name: str, chip: Chip) -> ProviderStatus:
    with tempfile.TemporaryDirectory(prefix="hotlap-trial-", ignore_cleanup_errors=True) as folder:
        result_file = Path(folder, "result.json")
        program = [sys.executable, "-P", "-m", "hotlap.backends.providers.trial"]
        arguments = [name, json.dumps(dataclasses.asdict(chip)), str(result_file)]
        finished = run_tool(program + arguments, TRIAL_TIMEOUT_S[chip.kind])
        # A driver that crashes or hangs only as the process ends has still given its answer.
        outcome = json.loads(result_file.read_text() or "{}") if result_file.exists() else {}
    if "lower_precision" in outcome:
        return ProviderStatus(name, usable=True, ran=True, lower_precision=outcome["lower_precision"])
    if "failure" in outcome:
        return _status(name, Obstacle.parse(outcome["failure"]))
    last_line = (finished.output.strip().splitlines() or ["no message"])[-1][:300]
    how = last_line if finished.status is None else f"crashed with status {finished.status} ({last_line})"
    return _status(name, Obstacle(f"the trial run {how}", "update the device's driver"))


def _suits_pytorch(chip: Chip) -> bool:
    return chip.kind in ("gpu", "igpu") and (chip.vendor in ("nvidia", "apple") or "hip" in chip.ordinals)


def _pytorch_obstacle(chip: Chip) -> Obstacle | None:
    if chip.problem:
        return Obstacle(chip.problem, chip.fix)
    if not importlib.util.find_spec("torch"):
        return Obstacle("PyTorch is not installed", install_line("torch"))
    if (installed.version_of("torch") or "").endswith("+cpu"):
        return Obstacle("PyTorch's build for this GPU is not installed", "see https://pytorch.org/get-started/")
    return None


def device_from_json(stored: dict[str, Any]) -> Device:
    providers = tuple(ProviderStatus(**status) for status in stored["providers"])
    own = {key: value for key, value in stored.items() if key != "hardware"}
    return Device(**{**own, "providers": providers, "features": tuple(stored["features"])})

"""Choosing a provider and a chip: the order of trying, and a record of every step down from it."""

import logging
import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar, cast

from hotlap.backends.providers import installed
from hotlap.backends.providers.choice import DeviceChoice
from hotlap.backends.providers.provider import Obstacle, Provider
from hotlap.backends.providers.table import CPU, DIRECTML, OPENVINO, PROVIDERS, QNN, WEBGPU
from hotlap.errors import DeviceError
from hotlap.hardware.chips import Chip, Kind
from hotlap.hardware.detect import cpu_chip, detect

T = TypeVar("T")
UNIDENTIFIED = "not identified"
_PLATFORM_NAMES = {"linux": "Linux", "win32": "Windows", "darwin": "macOS"}

log = logging.getLogger("hotlap")
_logged: set[str] = set()
_logging = threading.Lock()


@dataclass(frozen=True)
class ProviderDevice:
    provider: Provider
    chip: Chip

    def __str__(self) -> str:
        return "cpu" if self.provider is CPU else f"{self.chip.id} ({self.provider.name})"

    @property
    def is_installed(self) -> bool:
        return installed.form_of(self.provider) is not None

    @property
    def device_value(self) -> str | None:
        return self.provider.device_value(self.chip) if self.provider.device_value else None

    @property
    def needs_fixed_shapes(self) -> bool:
        return self.chip.kind == "npu" or self.provider is QNN

    def obstacle(self) -> Obstacle | None:
        """What rules this pairing out before anything is tried."""
        provider, chip = self.provider, self.chip
        unreachable = provider.device_value and self.device_value is None and chip.name != UNIDENTIFIED
        # DirectML has a driver of its own, and does not heed what hides a GPU from CUDA.
        if chip.problem and (unreachable or provider is not DIRECTML):
            return Obstacle(chip.problem, chip.fix)
        if not self.is_installed:
            return _absence(provider)
        if unreachable:
            return Obstacle(f"{provider.name}'s driver does not list this device", provider.libraries_fix)
        return provider.cannot_reach(chip) if provider.cannot_reach else None


@dataclass(frozen=True)
class Fallback:
    """A pairing that was passed over."""

    device: str
    provider: str
    reason: str

    def __str__(self) -> str:
        return f"{self.provider} on {self.device}: {self.reason}"


def pairings_for(
    choice: DeviceChoice, *, chips: list[Chip] | None = None, searching: bool = False
) -> list[ProviderDevice]:
    """Every pairing that would honour the choice, best first, whether or not it is installed.

    Without a search, `auto` leaves out those that compile for minutes or lose precision.
    """
    named = choice.named_provider
    choice = choice.for_provider(named) if named else choice
    if choice.kind == "cpu" and not choice.index:
        return _honouring_options([ProviderDevice(named or CPU, cpu_chip())], choice) if _drives_cpu(named) else []
    chips = chips or detect()
    providers = [named] if named else PROVIDERS
    pairings = [pairing for provider in providers for pairing in _pairings_of(provider, chips, choice)]
    if choice.kind:
        pairings = _of_kind(pairings, choice, {chip.kind for chip in chips})
    elif named:
        pairings = _of_provider(pairings, choice, named)
    elif searching:
        pairings = [pairing for pairing in pairings if pairing.chip.kind != "cpu" or pairing.provider is CPU]
    else:
        pairings = [pairing for pairing in pairings if _is_automatic(pairing, choice)]
    return _honouring_options(pairings, choice)


def first_working(choice: DeviceChoice, attempt: Callable[[ProviderDevice], T]) -> tuple[T, list[Fallback]]:
    """Try each pairing until `attempt` does not raise DeviceError. Nothing outside the choice is ever tried."""
    if broken := installed.runtime_obstacle():
        raise DeviceError(str(broken))
    passed: list[tuple[ProviderDevice, str]] = []
    for pairing in pairings_for(choice):
        if obstacle := pairing.obstacle():
            passed.append((pairing, str(obstacle)))
            continue
        try:
            result = attempt(pairing)
        except DeviceError as error:
            passed.append((pairing, str(error)))
            continue
        # A provider that is absent matters only if that left an accelerator unused.
        fallbacks = summarise([entry for entry in passed if entry[0].is_installed or pairing.chip.kind == "cpu"])
        for fallback in fallbacks:
            log_once(f"Using {pairing}, not {fallback}")
        return result, fallbacks
    raise unavailable(choice, summarise(passed))


def summarise(passed: list[tuple[ProviderDevice, str]]) -> list[Fallback]:
    """Keep every failure, but of the providers that a chip lacks, only the first, and only if it has none."""
    explained = {pairing.chip.id for pairing, _ in passed if pairing.is_installed}
    fallbacks: dict[tuple[str, str], Fallback] = {}
    for pairing, reason in passed:
        if pairing.is_installed or pairing.chip.id not in explained:
            explained.add(pairing.chip.id)
            fallbacks.setdefault((pairing.chip.id, reason), Fallback(pairing.chip.id, pairing.provider.name, reason))
    return list(fallbacks.values())


def unavailable(choice: DeviceChoice, fallbacks: list[Fallback]) -> DeviceError:
    if len(fallbacks) == 1:
        return DeviceError(f"Cannot use {choice}: {fallbacks[0].reason}")
    if fallbacks:
        return DeviceError(f"Cannot use {choice}." + "".join(f"\n  {fallback}" for fallback in fallbacks))
    have = ", ".join(f"{chip.id} ({chip.name})" for chip in detect())
    provider = choice.named_provider
    if provider is None:
        return DeviceError(f"Cannot use {choice}: this machine has no such device, only {have}. See: hotlap devices")
    message = f"Cannot use {choice}: this machine has no such device for {provider.ort_name}, only {have}"
    if installed.form_of(provider):
        return DeviceError(f"{message}. See: hotlap devices")
    return DeviceError(f"{message}, and {_absence(provider)}")


def _absence(provider: Provider) -> Obstacle:
    if sys.platform in provider.platforms:
        return installed.not_installed(provider)
    return Obstacle(f"it runs only on {' and '.join(_PLATFORM_NAMES[name] for name in provider.platforms)}")


def log_once(message: str) -> None:
    with _logging:
        is_new = message not in _logged
        _logged.add(message)
    if is_new:
        log.warning("%s", message)


def _pairings_of(provider: Provider, chips: list[Chip], choice: DeviceChoice) -> list[ProviderDevice]:
    if sys.platform not in provider.platforms and not choice.provider and not installed.form_of(provider):
        return []
    driven = [chip for chip in chips if provider.rank(chip) is not None]
    if all(chip.kind == "cpu" for chip in driven) and (
        unseen := _unidentified(provider, chips, choice.for_provider(provider))
    ):
        driven.append(unseen)
    return [ProviderDevice(provider, chip) for chip in sorted(driven, key=lambda chip: provider.rank(chip) or 0)]


def _unidentified(provider: Provider, chips: list[Chip], choice: DeviceChoice) -> Chip | None:
    """Detection can miss a device (under WSL, say), so a provider that is installed is still given its chance."""
    if provider.backend != "onnxruntime" or provider in (OPENVINO, CPU) or not installed.form_of(provider):
        return None
    if provider.plugin and installed.form_of(provider) == "plugin" and (choice.is_auto or provider is QNN):
        return None
    vendor, _, kind = provider.drives[0].replace("*", "").partition("/")
    if kind == "cpu" or (provider is WEBGPU and provider.cannot_reach and provider.cannot_reach(Chip("gpu", "", ""))):
        return None
    chip = Chip(cast(Kind, kind), vendor, UNIDENTIFIED, index=sum(chip.kind == kind for chip in chips))
    number = choice.options.get("device_id", str(choice.index or 0))
    if number.isdecimal() and (provider is not DIRECTML or "device_id" in choice.options or choice.index):
        chip = replace(chip, ordinals=dict.fromkeys(("cuda", "hip", "dxgi"), int(number)))
    return chip


def _is_automatic(pairing: ProviderDevice, choice: DeviceChoice) -> bool:
    """The environment's options may send a provider that `auto` uses to its NPU."""
    provider, kind = pairing.provider, pairing.chip.kind
    picked = choice.for_provider(provider).options.get(provider.device_key or "")
    return kind in provider.automatic or bool(
        provider.automatic and kind == "npu" and picked and picked == pairing.device_value
    )


def _drives_cpu(provider: Provider | None) -> bool:
    return provider is None or "*/cpu" in provider.drives


def _of_kind(pairings: list[ProviderDevice], choice: DeviceChoice, present: set[Kind]) -> list[ProviderDevice]:
    # With no card, the integrated GPU is the GPU.
    kind = "igpu" if choice.kind == "gpu" and "gpu" not in present and "igpu" in present else choice.kind
    return [each for each in pairings if each.chip.kind == kind and choice.index in (None, each.chip.index)]


def _of_provider(pairings: list[ProviderDevice], choice: DeviceChoice, provider: Provider) -> list[ProviderDevice]:
    """Naming a provider asks for its accelerator, unless the CPU is one of its real devices or was opted into."""
    opted_in = choice.options.get("MLComputeUnits") == "CPUOnly" or (provider is WEBGPU and len(pairings) == 1)
    if provider.cpu_note and not opted_in:
        pairings = [each for each in pairings if each.chip.kind != "cpu"]
    if choice.index is None:
        return pairings
    if provider.device_key == "device_id":
        return [each for each in pairings if each.device_value == str(choice.index)]
    return [each for each in pairings if each.chip.index == choice.index]


def _honouring_options(pairings: list[ProviderDevice], choice: DeviceChoice) -> list[ProviderDevice]:
    """An option can pick the device too, and then the report must name the chip that it picks."""

    def agrees(pairing: ProviderDevice) -> bool:
        options = choice.for_provider(pairing.provider).options
        asked = options.get(pairing.provider.device_key or "")
        if library := re.search(r"qnn(htp|gpu|cpu)\.\w+$", options.get("backend_path", "").lower()):
            asked = library[1]
        if asked is None or asked in ("ALL", "AUTO"):
            return True
        if pairing.provider is WEBGPU and not {"gpu", "igpu"} <= {chip.kind for chip in detect()}:
            return True  # a preference, with nothing to choose between
        return pairing.device_value in re.split("[:,]", asked.replace("GPU.0", "GPU"))

    return [pairing for pairing in pairings if agrees(pairing)]

"""Turn a pairing and a choice into the exact options to send."""

import re
from collections.abc import Mapping
from pathlib import Path

from hotlap.backends.providers import installed
from hotlap.backends.providers.choice import DeviceChoice
from hotlap.backends.providers.provider import Provider, Setup
from hotlap.backends.providers.selection import ProviderDevice
from hotlap.backends.providers.table import VITISAI
from hotlap.errors import InputError
from hotlap.hardware.memory import MemoryBudget

_SESSION_PREFIXES = ("session.", "ep.", "optimization.", "mlas.")


def configure(pairing: ProviderDevice, choice: DeviceChoice, model: Path | None = None) -> Setup:
    """The provider's defaults, the chip, the memory budget, and over them all, the user's options."""
    provider, chip = pairing.provider, pairing.chip
    config = {"config_file": choice.vai_config} if provider is VITISAI and choice.vai_config else {}
    setup = Setup(chip, installed.form_of(provider) == "plugin", model)
    with_options(provider, setup, {**config, **choice.for_provider(provider).options})
    _check_options(provider, setup)
    _limit_memory(provider, setup, choice)
    facts = {chip.kind, *(f"{key}={value}" for key, value in setup.options.items())}
    setup.precision = next((to for fact, to in reversed(list(provider.lowers.items())) if fact in facts), None)
    if provider.adjust:
        provider.adjust(setup)
    if setup.precision:
        setup.notes.append(f"{provider.name} may compute float32 in {setup.precision} on {chip.id}.")
    if chip.kind == "cpu" and provider.cpu_note:
        setup.notes.append(provider.cpu_note)
    return setup


def with_options(provider: Provider, setup: Setup, options: Mapping[str, str]) -> Setup:
    """The provider's defaults, the option that picks the chip, and over those, `options`."""
    setup.options.update(provider.defaults)
    if provider.device_key and (value := ProviderDevice(provider, setup.chip).device_value) is not None:
        setup.options[provider.device_key] = value
    for key, value in options.items():
        if key.startswith(_SESSION_PREFIXES):
            setup.session_config[key] = {"true": "1", "false": "0"}.get(value.lower(), value)
        else:
            setup.options[key] = _spelt_for(provider, key, value)
    return setup


def use_cache(provider: Provider, setup: Setup, folder: Path) -> None:
    for key, value in provider.cache_options.items():
        setup.options.setdefault(key, value.format(folder))
    if provider.use_cache:
        provider.use_cache(setup, folder)


def _spelt_for(provider: Provider, key: str, value: str) -> str:
    """Providers disagree on booleans: Core ML reads True as false, and TensorRT throws on 1."""
    true, false = provider.booleans
    spellings = {"true": true, "false": false} if provider.install else {}
    if re.fullmatch(provider.boolean_keys, key):
        spellings |= {"1": true, "0": false}
    return spellings.get(value.lower(), value)


def _check_options(provider: Provider, setup: Setup) -> None:
    for key in setup.options.keys() & provider.file_keys:
        if not (file := Path(setup.options[key])).is_file():
            raise InputError(f"The option {key} names {setup.options[key]}, which is not a file.")
        setup.options[key] = str(file.absolute())  # TensorRT would look for it in its cache folder
    profile = [provider.shape_keys.format(bound) for bound in ("min", "opt", "max")] if provider.shape_keys else []
    if 0 < len(setup.options.keys() & profile) < len(profile):
        raise InputError(f"A shape profile needs all of {', '.join(profile)}, each as in input:1x3x224x224.")
    if provider.known_keys is not None and (unknown := sorted(setup.options.keys() - provider.known_keys)):
        setup.notes.append(f"{provider.name} has no option {', '.join(unknown)}, and ignores what it does not know.")


def _limit_memory(provider: Provider, setup: Setup, choice: DeviceChoice) -> None:
    budget, key = MemoryBudget.parse(choice.memory), provider.memory_key
    if key is None:
        if budget.asked_for:
            setup.notes.append(f"{provider.name} cannot enforce a memory limit, so none was set.")
        return
    explicit = key in setup.options
    if not explicit and (limit := budget.bytes_of(setup.chip.memory_bytes)):
        setup.options[key] = str(limit)
    if provider.enforces_memory and setup.options.get(key, "").isdecimal():
        setup.memory_limit = int(setup.options[key])
    if budget.asked_for or explicit:
        unknown = f"The memory of {setup.chip.id} is unknown, so no limit was set. Give a size, such as 4GiB."
        setup.notes.append(provider.memory_note or "" if key in setup.options else unknown)

"""Turn a route and a request into the exact options to send."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from hotlap.backends.providers import installed
from hotlap.backends.providers.provider import Provider, Setup
from hotlap.backends.providers.request import DeviceRequest
from hotlap.backends.providers.routes import Route
from hotlap.backends.providers.table import VITISAI
from hotlap.errors import InputError
from hotlap.hardware.memory import MemoryBudget

_SESSION_PREFIXES = ("session.", "ep.", "optimization.", "mlas.")

Shapes = Mapping[str, Sequence[int]]


def configure(route: Route, request: DeviceRequest) -> Setup:
    """The provider's defaults, the chip, the memory budget, and over them all, the user's options."""
    provider, chip = route.provider, route.chip
    setup = Setup(chip, installed.form_of(provider) == "plugin", dict(provider.defaults))
    if provider.device_key and (value := route.device_value) is not None:
        setup.options[provider.device_key] = value
    if provider is VITISAI and request.vai_config:
        setup.options["config_file"] = request.vai_config
    for key, value in request.options.items():
        if key.startswith(_SESSION_PREFIXES):
            setup.session_config[key] = {"true": "1", "false": "0"}.get(value.lower(), value)
        else:
            setup.options[key] = _spelt_for(provider, key, value)
    _check_options(provider, setup)
    _limit_memory(provider, setup, request)
    facts = {chip.kind, *(f"{key}={value}" for key, value in setup.options.items())}
    setup.precision = next((to for fact, to in reversed(list(provider.lowers.items())) if fact in facts), None)
    if provider.adjust:
        provider.adjust(setup)
    if setup.precision:
        setup.notes.append(f"{provider.name} may compute float32 in {setup.precision} on {chip.id}.")
    if chip.kind == "cpu" and provider.cpu_note:
        setup.notes.append(provider.cpu_note)
    return setup


def use_cache(provider: Provider, setup: Setup, folder: Path) -> None:
    for key, value in provider.cache_options.items():
        setup.options.setdefault(key, value.format(folder))
    if provider.use_cache:
        provider.use_cache(setup, folder)


def shape_profile(provider: Provider, calls: Sequence[Shapes]) -> dict[str, str]:
    """Options that build one engine for the range of these calls' shapes, tuned for the first."""
    if not provider.shape_keys or not calls:
        return {}
    picks = {"min": min, "opt": lambda sizes: sizes[0], "max": max}
    return {
        provider.shape_keys.format(bound): ",".join(
            f"{name}:" + "x".join(str(pick(sizes)) for sizes in zip(*(call[name] for call in calls), strict=True))  # type: ignore[operator]
            for name, shape in calls[0].items()
            if len(shape)
        )
        for bound, pick in picks.items()
    }


def _spelt_for(provider: Provider, key: str, value: str) -> str:
    """Providers disagree on booleans: Core ML reads True as false, and TensorRT throws on 1."""
    true, false = provider.booleans
    spellings = {"true": true, "false": false} if provider.install else {}
    if re.fullmatch(provider.boolean_keys, key):
        spellings |= {"1": true, "0": false}
    return spellings.get(value.lower(), value)


def _check_options(provider: Provider, setup: Setup) -> None:
    for key in provider.file_keys:
        if key in setup.options and not Path(setup.options[key]).is_file():
            raise InputError(f"The option {key} names {setup.options[key]}, which is not a file.")
    if provider.name == "coreml" and "flags" in setup.options:
        raise InputError("Core ML's old option `flags` makes it ignore all others. Use MLComputeUnits and its kin.")
    if provider.known_keys is not None and (unknown := sorted(setup.options.keys() - provider.known_keys)):
        setup.notes.append(f"{provider.name} has no option {', '.join(unknown)}, and ignores what it does not know.")


def _limit_memory(provider: Provider, setup: Setup, request: DeviceRequest) -> None:
    budget, key = MemoryBudget.parse(request.memory), provider.memory_key
    if key is None:
        if budget.asked_for:
            setup.notes.append(f"{provider.name} cannot enforce a memory limit, so none was set.")
        return
    explicit = key in setup.options
    if not explicit and (limit := budget.bytes_of(setup.chip.memory_bytes)):
        setup.options[key] = str(limit)
    if setup.options.get(key, "").isdecimal():
        setup.memory_limit = int(setup.options[key])
    if budget.asked_for or explicit:
        unknown = f"The memory of {setup.chip.id} is unknown, so no limit was set. Give a size, such as 4GiB."
        setup.notes.append(provider.memory_note or "" if key in setup.options else unknown)

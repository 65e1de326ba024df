"""What the user asked for, from keywords or flags, then the environment, then defaults."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from hotlap.backends.providers.provider import Provider
from hotlap.backends.providers.table import CPU, PROVIDERS, known_provider, provider_named
from hotlap.errors import InputError
from hotlap.hardware.chips import KINDS
from hotlap.hardware.memory import MemoryBudget
from hotlap.system.settings import StrPath, cache_root, setting

_SWITCH = {"1": True, "true": True, "on": True, "yes": True, "0": False, "false": False, "off": False, "no": False}


@dataclass(frozen=True)
class DeviceChoice:
    """Plain data throughout, so that it can be sent to a worker."""

    kind: str | None = None
    """cpu, gpu, igpu or npu; None leaves it open."""
    provider: str | None = None
    index: int | None = None
    """Among the chips of `kind`, or without one, in the provider's own numbering."""
    options: Mapping[str, str] = field(default_factory=dict)
    memory: str | int | None = None
    vai_config: str | None = None
    cache_path: str | None = None
    compile_cache: bool = True
    cache_dir: str | None = None
    exact_cache_path: bool = True
    """Whether VitisAI gets `cache_path` as it is. A search compiles many models, so it makes folders below it."""
    standing_options: tuple[tuple[str, str, str], ...] = ()
    """HOTLAP_OPTIONS: a provider, a key and a value each. They choose no provider, and hold for whichever is used."""

    @classmethod
    def of(
        cls,
        device: str | None = "auto",
        *,
        provider: str | None = None,
        options: Mapping[str, object] | None = None,
        memory: str | int | None = None,
        vai_config: StrPath | None = None,
        cache_path: StrPath | None = None,
        compile_cache: bool | None = None,
        cache_dir: StrPath | None = None,
    ) -> "DeviceChoice":
        kind, provider, index = _target(str(device or "auto").strip().lower(), provider)
        if provider == "cpu" and kind in (None, "cpu") and not options:
            kind, provider = "cpu", None
        if options and not (provider or kind):
            raise InputError("Options belong to one provider. Name it with --provider, or name a --device.")
        memory = setting("memory") if memory is None else memory
        MemoryBudget.parse(memory)
        config, folder = vai_config or setting("vai_config"), cache_path or setting("cache_path")
        if config and not Path(config).is_file():
            raise InputError(f"The VitisAI configuration {config} is not a file.")
        if folder and Path(folder).exists() and not Path(folder).is_dir():
            raise InputError(f"The cache path {folder} is a file, not a folder.")
        return cls(
            kind,
            provider,
            index,
            _as_text(options or {}),
            memory,
            os.fspath(config) if config else None,
            os.fspath(folder) if folder else None,
            _switch("compile_cache") if compile_cache is None else compile_cache,
            str(cache_root(cache_dir)),
            standing_options=_standing_options(),
        )

    def for_provider(self, provider: Provider) -> "DeviceChoice":
        """With the environment's options for that provider among `options`, below the caller's own."""
        standing = {key: value for name, key, value in self.standing_options if name == provider.name}
        return replace(self, options={**standing, **self.options}, standing_options=())

    @property
    def is_auto(self) -> bool:
        return self.kind is None and self.provider is None

    @property
    def is_plain_cpu(self) -> bool:
        return self.kind == "cpu" and not (self.index or self.provider or self.options)

    @property
    def named_provider(self) -> Provider | None:
        return provider_named(self.provider) if self.provider else None

    def __str__(self) -> str:
        number = "" if self.index is None else f":{self.index}"
        if self.kind and self.provider:
            return f"{self.provider} on {self.kind}{number}"
        return f"{self.kind or self.provider or 'auto'}{number}"


def parse_options(pairs: Iterable[str] | None) -> dict[str, str]:
    """The values of --option."""
    options = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not (key.strip() and equals):
            raise InputError(f"--option takes KEY=VALUE, not {pair!r}.")
        options[key.strip()] = value
    return options


def _standing_options() -> tuple[tuple[str, str, str], ...]:
    words = shlex.shlex(setting("options") or "", posix=True)
    words.whitespace_split, words.escape, words.commenters = True, "", ""  # a backslash is part of a Windows path
    try:
        entries = list(words)
    except ValueError:
        raise InputError("HOTLAP_OPTIONS has a quotation mark that is not closed.") from None
    found = []
    for place, entry in enumerate(entries, 1):
        if not (parts := re.fullmatch(r"([\w-]+):([^=]+)=(.*)", entry, re.DOTALL)):  # not quoted: it may hold a key
            raise InputError(f"Word {place} of HOTLAP_OPTIONS is not PROVIDER:KEY=VALUE, as in cuda:prefer_nhwc=1.")
        if (provider := known_provider(parts[1])) is None or provider is CPU:
            names = ", ".join(each.name for each in PROVIDERS if each is not CPU)
            raise InputError(f"HOTLAP_OPTIONS takes options for {names}, not for {parts[1]!r}.")
        found.append((provider.name, parts[2], parts[3]))
    return tuple(found)


def _target(device: str, provider: str | None) -> tuple[str | None, str | None, int | None]:
    provider = provider_named(provider).name if provider else None
    if device == "auto" and (from_environment := setting("device")):
        kind, implied, index = _parse_device(from_environment.lower(), "HOTLAP_DEVICE")
        if provider and (kind == "cpu" or implied not in (None, provider)):  # the keyword wins
            kind, implied, index = None, None, None
    else:
        kind, implied, index = _parse_device(device, "The device")
    if provider and implied and provider != implied:
        if provider_named(provider).drives != provider_named(implied).drives:
            raise InputError(f"The device {device} and the provider {provider} disagree. Leave one out.")
        implied = None  # cuda:1 with TensorRT: the same GPU, driven another way
    if not (provider or implied) and kind != "cpu" and (from_environment := setting("provider")):
        provider = provider_named(from_environment).name
    return kind, provider or implied, index


def _parse_device(device: str, origin: str) -> tuple[str | None, str | None, int | None]:
    if device == "auto":
        return None, None, None
    parts = re.fullmatch(r"([a-z-]+)(?::([0-9]{1,4}))?", "igpu" if device == "mps" else device)
    if parts:
        index = int(parts[2]) if parts[2] else None
        if parts[1] in KINDS:
            return parts[1], None, index
        if provider := known_provider(parts[1]):
            return None, provider.name, index
    names = ", ".join(provider.name for provider in PROVIDERS if provider.name not in KINDS)
    raise InputError(
        f"{origin} {device!r} is not one that hotlap knows. "
        f"Use auto, {', '.join(KINDS)} or a provider ({names}), with :N to pick one of several."
    )


def _as_text(options: Mapping[str, object]) -> dict[str, str]:
    if not isinstance(options, Mapping):
        raise InputError(f"options must be a dict of a provider's keys and values, not {type(options).__name__}.")
    return {str(key): str(value) for key, value in options.items()}


def _switch(name: str) -> bool:
    value = (setting(name) or "on").lower()
    if value not in _SWITCH:
        raise InputError(f"HOTLAP_{name.upper()} must be on or off, not {value!r}.")
    return _SWITCH[value]

"""Which device the caller asked for, and how it should be set up."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from hotlap.backends.providers.choice import DeviceChoice
from hotlap.backends.session_request import SessionRequest
from hotlap.system.settings import StrPath


@dataclass(frozen=True)
class DeviceRequest:
    """The keywords as they were given. `choice` is what they come to, once checked and joined with the environment."""

    device: str = "auto"
    provider: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    memory: str | int | None = None
    cache_dir: StrPath | None = None
    verify: bool = True
    """Whether an untuned model's answer on a device is compared with the CPU's before the device is used."""
    vai_config: StrPath | None = None
    cache_path: StrPath | None = None
    compile_cache: bool | None = None
    pmode: str | None = None
    """Only recorded here: the caller holds the mode with `hardware.power.power_mode`."""
    allow_code: bool = False
    """Whether a plan may run code that this user did not make here."""
    session: SessionRequest | None = None
    """For `load` alone, since it cannot be sent to another process."""
    opset: int | None = None
    """For a module's export."""

    @cached_property
    def choice(self) -> DeviceChoice:
        return DeviceChoice.of(
            self.device,
            provider=self.provider,
            options=self.options,
            memory=self.memory,
            vai_config=self.vai_config,
            cache_path=self.cache_path,
            compile_cache=self.compile_cache,
            cache_dir=self.cache_dir,
        )

    @property
    def allows_cpu(self) -> bool:
        """Whether the built-in CPU backends may win."""
        return self.choice.is_auto or self.choice.is_plain_cpu


def device_request(keywords: Mapping[str, Any], **overrides: Any) -> DeviceRequest:
    """From those of a function's keywords that name a field of the request, and were given."""
    given = {**keywords, **overrides}
    names = (field.name for field in fields(DeviceRequest))
    return DeviceRequest(**{name: given[name] for name in names if given.get(name) is not None})

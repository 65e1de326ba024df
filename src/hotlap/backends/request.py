"""Which device the caller asked for, and how it should be set up."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from hotlap.backends.providers.choice import DeviceChoice
from hotlap.settings import StrPath


@dataclass(frozen=True)
class DeviceRequest:
    device: str = "auto"
    provider: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    memory: str | int | None = None
    cache_dir: StrPath | None = None
    verify: bool = True

    @cached_property
    def choice(self) -> DeviceChoice:
        return DeviceChoice.of(
            self.device, provider=self.provider, options=self.options, memory=self.memory, cache_dir=self.cache_dir
        )

    @property
    def allows_cpu(self) -> bool:
        """Whether the built-in CPU backends may win."""
        return self.choice.is_auto or self.choice.is_plain_cpu

    def key(self) -> dict[str, Any]:
        """What a cached search depends on, as JSON."""
        return {**asdict(self.choice), "cache_dir": None}

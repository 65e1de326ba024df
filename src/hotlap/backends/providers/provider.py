"""The shape of a row in the provider table, and of the settings that a row turns into."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hotlap.errors import DeviceError
from hotlap.hardware.chips import Chip

CPU_PROVIDER = "CPUExecutionProvider"


class NoRealShare(DeviceError):
    """The provider works, but leaves this model to the CPU."""


@dataclass(frozen=True)
class Obstacle:
    """Why something cannot run, and the command or step that would fix it."""

    reason: str
    fix: str | None = None

    def __str__(self) -> str:
        return f"{self.reason}. Fix: {self.fix}" if self.fix else self.reason

    @classmethod
    def parse(cls, text: str) -> "Obstacle":
        reason, _, fix = text.partition(". Fix: ")
        return cls(reason, fix or None)


@dataclass
class Setup:
    """Exactly what a session on one provider and chip is created with."""

    chip: Chip
    is_plugin: bool
    model: Path | None = None
    """None where the settings are only being checked."""
    options: dict[str, str] = field(default_factory=dict)
    session_config: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str | None] = field(default_factory=dict)
    """Variables that hold while the session is created; None removes one."""
    precision: str | None = None
    """What a float32 model is computed in, where that is lower."""
    memory_limit: int | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Variant:
    """One way to set a provider up that `tune` should try."""

    label: str
    options: Mapping[str, str] = field(default_factory=dict)
    graph: Mapping[str, Any] | None = None
    """The rewrite that the model itself needs first."""
    lossy: bool = False
    needs_option: str | None = None
    """It is offered only when the user has set this option."""
    kinds: tuple[str, ...] = ("gpu", "igpu", "npu")
    not_on: str | None = None
    """A family of chips that cannot run it."""


@dataclass(frozen=True)
class Provider:
    name: str
    ort_name: str
    drives: tuple[str, ...]
    """The chips it can run on, best first, as vendor/kind with * for any vendor."""
    install: str = ""
    platforms: tuple[str, ...] = ("linux", "win32", "darwin")
    backend: str = "onnxruntime"
    plugin: str | None = None
    """The module of its plugin form, used when ONNX Runtime does not have it built in."""
    plugin_package: str | None = None
    libraries_fix: str | None = None
    """What to do when it is installed but a library that it needs is not."""
    automatic: tuple[str, ...] = ("gpu", "igpu")
    """The kinds of chip on which `auto` tries it without a search."""
    cpu_note: str | None = None
    """What running on the CPU means for it, where that is a stand-in for its real device."""

    device_key: str | None = None
    device_value: Callable[[Chip], str | None] | None = None
    """The value of `device_key` that picks a chip; None for a chip that it cannot reach."""
    defaults: Mapping[str, str] = field(default_factory=dict)
    booleans: tuple[str, str] = ("1", "0")
    boolean_keys: str = "(?!)"
    """A pattern for the keys whose 1 and 0 must be spelt as `booleans`."""
    known_keys: frozenset[str] | None = None
    """Given for providers that ignore any other key without a word."""
    file_keys: tuple[str, ...] = ()
    """Options that name a file, whose content then counts in the cache key."""
    lowers: Mapping[str, str] = field(default_factory=dict)
    """The precision that a KEY=VALUE option, or a kind of chip, brings. The last match counts."""

    memory_key: str | None = None
    memory_note: str | None = None
    """Why `memory_key` is less than a cap on all memory."""
    enforces_memory: bool = True
    shape_keys: str | None = None
    """The name of its shape profile options, with {} for min, opt or max. Only the user sets them."""

    cache_options: Mapping[str, str] = field(default_factory=dict)
    """Options that turn its compile cache on, with {} for the folder."""
    use_cache: Callable[[Setup, Path], None] | None = None
    """For a cache that plain options cannot set."""
    caches_as_context: bool = False
    """Its compiled form is a second ONNX file, which is loaded in place of the model."""

    opset: int | None = None
    """The one that its vendor recommends, where that is not hotlap's default."""
    behind: str | None = None
    """The provider that takes the nodes this one declines, ahead of the CPU."""
    one_at_a_time: bool = False
    """It needs sequential execution, no memory pattern, and a lock around each run."""
    graph_key: str | None = None
    """The option that makes it record and replay its work, which needs fixed buffers."""
    keeps_one_graph: bool = False
    """It records a session's second run, whatever that is, and from then on only replays it."""
    buffer_device: str = "cuda"
    adjust: Callable[[Setup], None] | None = None
    """Last changes to a setup, for what data cannot say."""
    prepare: Callable[[], None] | None = None
    """Makes its libraries findable."""
    cannot_reach: Callable[[Chip], Obstacle | None] | None = None
    variants: tuple[Variant, ...] = ()

    @property
    def has_cache(self) -> bool:
        return bool(self.cache_options or self.use_cache or self.caches_as_context)

    def rank(self, chip: Chip) -> int | None:
        """How well it suits a chip, 0 being best; None if it cannot drive it."""
        names = (f"{chip.vendor}/{chip.kind}", f"*/{chip.kind}")
        return next((place for place, pattern in enumerate(self.drives) if pattern in names), None)

"""A recipe: one way to run a model, as plain data."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from hotlap.system.files import json_digest

Step = dict[str, Any]
"""One rewrite: {"name": a module of hotlap.rewrites or the full name of another, **its settings}."""


@dataclass(frozen=True)
class Recipe:
    name: str
    backend: str
    device: str = "cpu"
    rewrites: list[Step] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    """For the backend."""
    fixed_shapes: bool = False
    """Build once for each of the samples' common shapes."""
    lossy: bool = False
    calibrated: bool = False
    """Fitted to the samples' values, so inputs far outside their range must take another path."""
    batch: int = 1
    """For throughput: how many samples are joined into one call, and how many threads call at once."""
    callers: int = 1
    promise: float = 1.0
    """The speed-up to expect, which only orders the search."""

    @property
    def key(self) -> str:
        return json_digest({**asdict(self), "name": None, "promise": None})[:16]

    def varied(self, label: str, options: dict[str, Any] | None = None, **changes: Any) -> "Recipe":
        return replace(self, name=f"{self.name}, {label}", options={**self.options, **(options or {})}, **changes)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

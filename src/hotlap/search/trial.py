"""A recipe and what happened to it."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from hotlap.backends.recipe import Recipe
from hotlap.measure.error import Accuracy
from hotlap.measure.ratio import Ratio


@dataclass(frozen=True)
class Trial:
    """It holds measurements only, so that any tolerance can judge it later."""

    recipe: Recipe
    fault: str | None = None
    """"unavailable", "failed", "timeout" or "skipped"; None when it ran."""
    reason: str | None = None
    accuracy: Accuracy | None = None
    latency: float | None = None
    """Seconds a sample. Under load, that is wall time over the samples finished."""
    speedup: Ratio | None = None
    """Against the baseline called one sample at a time, in the same rounds."""
    memory: int | None = None
    energy: float | None = None
    """Joules a sample."""
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def needed_tolerance(self) -> float:
        """With the margin that a lossy recipe must leave for samples yet unseen."""
        if self.fault or self.accuracy is None:
            return math.inf
        return self.accuracy.safe_tolerance if self.recipe.lossy else self.accuracy.least_tolerance

    def passes(self, tolerance: float) -> bool:
        return self.needed_tolerance <= tolerance

    @property
    def speed(self) -> float:
        return self.speedup.value if self.speedup else 0.0

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Trial":
        parts = {
            "recipe": Recipe(**document["recipe"]),
            "accuracy": document["accuracy"] and Accuracy.from_json(document["accuracy"]),
            "speedup": document["speedup"] and Ratio(**document["speedup"]),
        }
        return cls(**{**document, **parts})

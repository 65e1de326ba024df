"""A recipe and what happened to it."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from hotlap.backends.recipe import Recipe
from hotlap.measure.error import LEAST_MARGIN, Accuracy
from hotlap.measure.ratio import Ratio

UNLIKE_MARGIN = 1.1
"""Made-up inputs only stand for those to come, so the error on them must leave this much room too."""
NO_KIND = "none"
_LEAST_WITHOUT_SAMPLES = 2e-4
"""Over the default for generated inputs, which stands for full precision."""


@dataclass(frozen=True)
class Drift:
    """How far a recipe gets from the source when each is fed its own state."""

    least_tolerance: float
    error: float
    end_error: float
    reason: str
    """For a tolerance under the least."""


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
    unlike: tuple[str, float] | None = None
    """The worst kind of input unlike the samples, and the error on it. Only where the tolerance must hold there too."""
    is_held_out: bool = True
    """Whether there are real samples to confirm it on."""
    drift: Drift | None = None
    """Only for a model with state."""

    @property
    def needed_tolerance(self) -> float:
        """With the margin that a lossy recipe must leave for samples yet unseen."""
        if self.fault or self.accuracy is None:
            return math.inf
        if not self.recipe.lossy:
            return max(self.accuracy.least_tolerance, self._needed_in_a_loop)
        least = max(self._needed_in_a_loop, 0 if self.is_held_out else _LEAST_WITHOUT_SAMPLES)
        return max(self.accuracy.safe_tolerance, UNLIKE_MARGIN * self.unlike[1] if self.unlike else 0, least)

    @property
    def _needed_in_a_loop(self) -> float:
        return self.drift.least_tolerance * (LEAST_MARGIN if self.recipe.lossy else 1) if self.drift else 0.0

    def explain(self, tolerance: float) -> str | None:
        """Why a recipe that ran does not pass."""
        if not self.accuracy or self.passes(tolerance):
            return None
        if not self.accuracy.passes(tolerance):
            return self.accuracy.explain(tolerance)
        if self.drift and self._needed_in_a_loop > tolerance:
            return self.drift.reason
        if not self.is_held_out and tolerance < _LEAST_WITHOUT_SAMPLES:
            return f"without samples, lower precision needs a tolerance of {_LEAST_WITHOUT_SAMPLES:g} or more"
        if self.accuracy.safe_tolerance <= tolerance:
            return self.explain_unlike()
        if self.accuracy.drop_score == self.accuracy.least_tolerance:
            return self.accuracy.explain(tolerance)
        return f"error {self.accuracy.error:.2g} leaves no margin under {tolerance:g}"

    def explain_unlike(self) -> str:
        assert self.unlike
        kind, error = self.unlike
        if kind == NO_KIND:
            return "it could not be checked on inputs unlike the samples, which a tolerance over 0.01 waives"
        fault = f"error {error:.2g}" if error < math.inf else "another NaN or shape"
        return f"{fault} on inputs unlike the samples ({kind})"

    def passes(self, tolerance: float) -> bool:
        return self.needed_tolerance <= tolerance

    @property
    def drop_aside(self) -> "Trial":
        """As if the drop in accuracy had no limit."""
        return replace(self, accuracy=self.accuracy and replace(self.accuracy, drop_score=0))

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
            "drift": document.get("drift") and Drift(**document["drift"]),
        }
        return cls(**{**document, **parts})


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def describe_trial(trial: Trial, tolerance: float) -> dict[str, Any]:
    accuracy, wrong = trial.accuracy, trial.explain(tolerance)
    status, reason = ("inaccurate", wrong) if wrong else (trial.fault or "ok", trial.reason)
    return {
        "recipe": trial.recipe.name,
        "device": trial.recipe.device,
        "status": status,
        "reason": reason,
        "latency_ms": trial.latency and trial.latency * 1e3,
        "speedup": trial.speedup and trial.speedup.value,
        "speedup_interval": trial.speedup and [trial.speedup.low, trial.speedup.high],
        "error": finite(accuracy.error) if accuracy and accuracy.outputs else None,
        "needed_tolerance": None if accuracy and accuracy.exempt else finite(trial.drop_aside.needed_tolerance),
        "memory_bytes": trial.memory,
        "energy_joules": trial.energy,
        **{key: trial.details[key] for key in ("delegation",) if key in trial.details},
    }

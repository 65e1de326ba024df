"""The times of single calls, in constant memory, and the percentiles that their number supports."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

PERCENTILES = {"p50": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99, "p99.9": 0.999}

_STEP = math.log(1.001)  # buckets 0.1% wide, far finer than any machine's noise
_SHORTEST = 1e-9


def calls_needed(quantile: float) -> int:
    """The fewest calls whose slowest lies beyond the true quantile with 95% confidence."""
    return math.ceil(math.log(0.05) / math.log(quantile))


@dataclass
class Latencies:
    """In seconds. The mean and the extremes are exact."""

    count: int = 0
    total: float = 0.0
    fastest: float = math.inf
    slowest: float = 0.0
    _buckets: Counter[int] = field(default_factory=Counter)

    def add(self, seconds: Sequence[float]) -> None:
        if not len(seconds):
            return
        values = np.maximum(np.asarray(seconds, np.float64), _SHORTEST)
        buckets, counts = np.unique(np.rint(np.log(values) / _STEP).astype(np.int64), return_counts=True)
        found = Counter(dict(zip(buckets.tolist(), counts.tolist(), strict=True)))
        self.merge(Latencies(len(values), float(values.sum()), float(values.min()), float(values.max()), found))

    def merge(self, other: "Latencies") -> None:
        self.count += other.count
        self.total += other.total
        self.fastest, self.slowest = min(self.fastest, other.fastest), max(self.slowest, other.slowest)
        self._buckets.update(other._buckets)

    @property
    def mean(self) -> float:
        return self.total / self.count

    def quantile(self, quantile: float) -> float:
        """The time within which this share of the calls finished, however few they are."""
        values, counts = self._sorted()
        rank = max(1, math.ceil(round(quantile * self.count, 6)))
        return float(values[np.searchsorted(counts.cumsum(), rank)])

    def percentiles(self) -> dict[str, float | None]:
        """None where there are too few calls."""
        return {
            name: self.quantile(quantile) if self.count >= calls_needed(quantile) else None
            for name, quantile in PERCENTILES.items()
        }

    def in_milliseconds(self) -> dict[str, float | None]:
        seconds = {"mean": self.mean, **self.percentiles(), "min": self.fastest, "max": self.slowest}
        return {name: value and value * 1e3 for name, value in seconds.items()}

    def histogram(self, bins: int) -> list[tuple[float, int]]:
        """The centre and count of each bin that holds a call. Bins have equal widths on a log scale."""
        values, counts = self._sorted()
        totals, edges = np.histogram(np.log(values), bins, weights=counts)
        centres = np.clip(np.exp((edges[:-1] + edges[1:]) / 2), self.fastest, self.slowest)
        return [(float(centre), int(total)) for centre, total in zip(centres, totals, strict=True) if total]

    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        buckets, counts = np.array(sorted(self._buckets.items())).T
        return np.clip(np.exp(buckets * _STEP), self.fastest, self.slowest), counts

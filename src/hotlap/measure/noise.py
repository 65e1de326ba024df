"""Whether the machine was quiet enough to trust a timing."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import psutil

from hotlap.measure.timing import booking_tick

NOISY_SPREAD = 0.1
"""PyTorch's benchmark tools warn when the interquartile range reaches this share of the median."""
NOISY_CONTENTION = 0.25
_LEAST_TICKS_WATCHED = 30


@dataclass
class Contention:
    """The time that other processes and other virtual machines took from the cores that this process may use."""

    taken: float = 0.0
    available: float = 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        (busy, total), own = _core_seconds(), time.process_time()
        yield
        busy_now, total_now = _core_seconds()
        self.taken += busy_now - busy - (time.process_time() - own)
        self.available += total_now - total

    def __add__(self, other: "Contention") -> "Contention":
        return Contention(self.taken + other.taken, self.available + other.available)

    @property
    def share(self) -> float | None:
        if self.available < _LEAST_TICKS_WATCHED * booking_tick():
            return None
        return min(1.0, max(0.0, self.taken / self.available))


def _core_seconds() -> tuple[float, float]:
    cores = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        cores = [cores[index] for index in os.sched_getaffinity(0) if index < len(cores)]
    total = sum(sum(core) for core in cores)
    return total - sum(core.idle + getattr(core, "iowait", 0) for core in cores), total


def spread(medians: Sequence[float]) -> float | None:
    """The interquartile range of the rounds' medians, as a share of their median."""
    if len(medians) < 4:
        return None
    low, middle, high = np.quantile(medians, [0.25, 0.5, 0.75])
    return float((high - low) / middle)

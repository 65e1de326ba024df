"""The load that a benchmark puts on a model, checked."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from hotlap.errors import InputError

DEFAULT_INFERENCES, DEFAULT_WARMUP_RUNS = 100, 10
MAX_THREADS = 1024
MAX_CALLS = 10**10
MAX_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class Workload:
    inferences: int | None = None
    warmup_runs: int = DEFAULT_WARMUP_RUNS
    threads: int = 1
    batch: int | None = None
    duration: float | None = None
    rate: float | None = None
    max_latency: float | None = None
    """In milliseconds."""
    integer_range: tuple[int, int] | None = None
    """Of generated inputs."""

    def __post_init__(self) -> None:
        check_whole("--inferences", self.inferences, 1, MAX_CALLS)
        check_whole("--warmup-runs", self.warmup_runs, 0, 10**7)
        check_whole("--threads", self.threads, 1, MAX_THREADS)
        check_whole("--batch", self.batch, 1, 10**9)
        for flag, value in (("--duration", self.duration), ("--rate", self.rate), ("--max-latency", self.max_latency)):
            if value is not None and not (is_number(value) and value > 0):
                raise InputError(f"{flag} must be a number above 0, not {value!r}.")
        if self.inferences and self.duration:
            raise InputError("--inferences and --duration each say when to stop. Give one of them.")
        if (self.duration or self.count / (self.rate or math.inf)) > MAX_SECONDS:
            raise InputError("That run would last over a week, which is the limit.")
        if self.count > MAX_CALLS:
            raise InputError(f"That is over {MAX_CALLS:,} calls, which is the limit. Lower --rate or --duration.")

    @property
    def count(self) -> int:
        """The calls to time, unless a duration alone decides."""
        if self.rate and self.duration:
            return max(1, round(min(self.rate * self.duration, 2 * MAX_CALLS)))
        return self.inferences or DEFAULT_INFERENCES


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def check_whole(flag: str, value: Any, least: int, most: int) -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if value is not None and not (whole and least <= value <= most):
        raise InputError(f"{flag} must be a whole number from {least:,} to {most:,}, not {value!r}.")

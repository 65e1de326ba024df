"""What the caller asked the search for, checked, and how it is told of the progress."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from hotlap.backends.registry import backend_names
from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.measure.error import Metric, check_metric
from hotlap.model.generate import ShapeRequest
from hotlap.model.samples import check_batch
from hotlap.model.state import Links, checked_links

GOALS = ("latency", "throughput", "memory", "energy")
DEFAULT_TOLERANCE = 0.01
DEFAULT_TOLERANCE_WITHOUT_SAMPLES = 1e-4
_LEAST_DROP = 1e-9


@dataclass(frozen=True)
class Request:
    tolerance: float | None = None
    goal: str = "latency"
    batch: int | None = None
    shapes: ShapeRequest | None = None
    budget: float | None = None
    metric: Metric = None
    device: DeviceRequest = field(default_factory=DeviceRequest)
    without: Sequence[str] = ()
    """Backends to leave out of the search."""
    max_drop: float | None = None
    """Points of accuracy that the winner may lose on the samples' labels."""
    state: Links | None = None
    """The input that each output feeds in the next call. For None, whatever the samples show."""

    def __post_init__(self) -> None:
        if self.tolerance is not None and not (_is_number(self.tolerance) and self.tolerance >= 0):
            raise InputError(f"The tolerance must be a number of 0 or more, such as 0.01, not {self.tolerance!r}.")
        if self.budget is not None and not (_is_number(self.budget) and self.budget > 0):
            raise InputError(f"The budget must be a number of seconds above 0, not {self.budget!r}.")
        if self.max_drop is not None:
            object.__setattr__(self, "max_drop", _checked_drop(self.max_drop))
        if self.state is not None:
            object.__setattr__(self, "state", checked_links(self.state))
        check_batch(self.batch)
        if self.goal not in GOALS:
            raise InputError(f"The goal must be one of {', '.join(GOALS)}, not {self.goal!r}.")
        check_metric(self.metric)
        object.__setattr__(
            self, "without", sorted({self.without} if isinstance(self.without, str) else {*self.without})
        )
        if unknown := [name for name in self.without if name not in backend_names()]:
            raise InputError(
                f"There is no backend {unknown[0]!r} to leave out. These are: {', '.join(backend_names())}."
            )

    @property
    def only_drop_counts(self) -> bool:
        """Whether `max_drop` takes the place of the tolerance, for the outputs that hold the answer."""
        return self.max_drop is not None and self.tolerance is None and self.metric is None

    def is_strict(self, tolerance: float) -> bool:
        """Whether the tolerance must hold on inputs unlike the samples too. A looser one is the user's own risk."""
        return tolerance <= DEFAULT_TOLERANCE and self.metric is None and not self.only_drop_counts


def _checked_drop(points: Any) -> float:
    if _is_number(points) and 0 <= points < _LEAST_DROP:
        raise InputError("No number of labels can show that nothing is lost. Give --max-drop above 0, such as 0.5.")
    if not (_is_number(points) and 0 < points <= 100):
        raise InputError(f"--max-drop must be points of accuracy above 0 and up to 100, such as 0.5, not {points!r}.")
    return float(points)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


class Progress:
    """Told what the search is doing. This one ignores it."""

    def stage(self, message: str) -> None: ...

    def budget(self, seconds: float) -> None: ...

    def trial(self, trial: dict[str, Any]) -> None: ...

"""Whether a model has become slower, on a machine whose own speed moves between runs."""

from collections.abc import Iterable
from dataclasses import dataclass

from hotlap.measure.noise import NOISY_CONTENTION

_SENSITIVITY = 0.55
"""A model's time follows the yardstick's to about this power: 0.35 if bound by memory, and 0.8 if by arithmetic."""
_LUCK = 0.1  # what one process can gain or lose by its memory layout
_LEAST_CHANGE_MS = 1e-3
_TIME_SLICE_MS = 1.0  # a shorter call often runs undisturbed, however many programs share its cores
_MOST_LOAD = 0.95


@dataclass(frozen=True, order=True)
class Moment:
    """The yardstick's time, and the model's just before it."""

    yardstick: float
    model: float


@dataclass(frozen=True)
class Best:
    """A run at its best, in milliseconds. Other work only ever slows a call, so these move far less than means."""

    model: float
    quietest: Moment | None = None
    other_load: float = 0.0

    @classmethod
    def among(cls, runs: Iterable["Best"]) -> "Best":
        runs = list(runs)
        quietest = min((run.quietest for run in runs if run.quietest), default=None)
        return cls(min(run.model for run in runs), quietest, min(run.other_load for run in runs))

    def at(self, yardstick: float | None) -> float:
        """What the model would take on a machine that was that quiet, unless it has been seen to do better."""
        if not (yardstick and self.quietest):
            return self.model
        return min(self.model, self.quietest.model * (yardstick / self.quietest.yardstick) ** _SENSITIVITY)


@dataclass(frozen=True)
class Change:
    slowdown: float
    """The share by which the model is slower, once the machine's part is taken out."""
    machine: float | None
    """The share by which the yardstick is slower."""
    regressed: bool
    inconclusive: bool
    """It is slower, but no more than other programs' use of the CPU could explain."""
    beyond_doubt: bool
    """It would have regressed even if the machine's change and a process's luck had counted in full."""


def change_since(before: Best, after: Best, threshold: float) -> Change:
    machine = quietest = None
    if before.quietest and after.quietest:
        machine = after.quietest.yardstick / before.quietest.yardstick - 1
        quietest = min(before.quietest, after.quietest).yardstick
    then, now = before.at(quietest), after.at(quietest)
    slower = now > max(then * (1 + threshold), then + _LEAST_CHANGE_MS)
    crowded = after.other_load >= NOISY_CONTENTION and after.model >= _TIME_SLICE_MS
    squeeze = (1 - before.other_load) / (1 - min(after.other_load, _MOST_LOAD)) if crowded else 1
    regressed = slower and now > then * (1 + threshold) * squeeze
    worst_case = before.model * (1 + max(0, machine or 0)) * (1 + threshold + _LUCK)
    beyond_doubt = regressed and not crowded and after.model > worst_case
    return Change(now / then - 1, machine, regressed, slower and not regressed, beyond_doubt)

"""Whether a model has become slower, on a machine whose own speed moves between runs."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from hotlap.measure.noise import NOISY_CONTENTION

_SENSITIVITY = 0.55
"""A model's time follows the yardstick's to about this power: 0.35 if bound by memory, and 0.8 if by arithmetic."""
_LUCK = 0.1  # what one process can gain or lose by its memory layout
_LEAST_CHANGE_MS = 1e-3
_TIME_SLICE_MS = 1.0  # a shorter call often runs undisturbed, however many programs share its cores
_MANY_SLICES_MS = 10.0  # a longer call never does
_MOST_LOAD = 0.95
_LIKE_SHARE = 0.8  # of the CPU; two runs under the same other work differ by this much
_MEAN_SWING = 1.5  # a shared machine moves a mean this far, and leaves the fastest call alone

AT_EVERY_SHAPE = "the mean, over the inputs' shapes, of the fastest call at each"
ON_AVERAGE = "the mean of all calls, in the best third of the run"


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
    cores: float | None = None
    """The most that it kept busy in a round."""
    by_shape: dict[str, float] = field(default_factory=dict)
    """With inputs of several shapes, of which `model` is only the smallest's."""
    mean: float | None = None
    """It shows a change in some calls only."""

    @classmethod
    def among(cls, runs: Iterable["Best"]) -> "Best":
        runs = list(runs)
        quietest = min((run.quietest for run in runs if run.quietest), default=None)
        shapes = dict.fromkeys(shape for run in runs for shape in run.by_shape)
        return cls(
            min(run.model for run in runs),
            quietest,
            min(run.other_load for run in runs),
            max((run.cores for run in runs if run.cores), default=None),
            {shape: min(run.by_shape[shape] for run in runs if shape in run.by_shape) for shape in shapes},
            min((run.mean for run in runs if run.mean), default=None),
        )

    def taking(self, milliseconds: float) -> "Best":
        """The same run, by another of its times."""
        moment = self.quietest and replace(self.quietest, model=self.quietest.model * milliseconds / self.model)
        return replace(self, model=milliseconds, quietest=moment)

    def at(self, yardstick: float | None) -> float:
        """What the model would take on a machine that was that quiet, unless it has been seen to do better."""
        if not (yardstick and self.quietest):
            return self.model
        return min(self.model, self.quietest.model * (yardstick / self.quietest.yardstick) ** _SENSITIVITY)


@dataclass(frozen=True)
class Change:
    before: float
    after: float
    slowdown: float
    """The share by which the model is slower, once the machine's part is taken out."""
    machine: float | None
    """The share by which the yardstick is slower."""
    regressed: bool
    inconclusive: bool
    """Other programs' use of the CPU could explain its being slower, or in the earlier run could hide that it is."""
    beyond_doubt: bool
    """It would have regressed even if the machine's change and a process's luck had counted in full."""
    measure: str | None = None
    """What the times are, unless they are the runs' `model`."""


def change_since(before: Best, after: Best, threshold: float) -> Change:
    """By the best call, unless another measure fails where that one passes."""
    changes = [_change(before, after, threshold)]
    if shapes := before.by_shape.keys() & after.by_shape.keys():
        then, now = (run.taking(statistics.fmean(run.by_shape[shape] for shape in shapes)) for run in (before, after))
        changes.append(replace(_change(then, now, threshold), measure=AT_EVERY_SHAPE))
    if before.mean and after.mean and after.other_load < NOISY_CONTENTION:
        change = _change(before.taking(before.mean), after.taking(after.mean), (1 + threshold) * _MEAN_SWING - 1)
        changes.append(replace(change, inconclusive=False, beyond_doubt=False, measure=ON_AVERAGE))
    return max(changes, key=lambda change: (change.regressed, change.inconclusive))


def _change(before: Best, after: Best, threshold: float) -> Change:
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
    if after.other_load >= NOISY_CONTENTION:  # other work can slow even a short call, through the caches
        worst_case *= 2
    beyond_doubt = regressed and not crowded and after.model > worst_case
    unproven = slower or ((share := _earlier_share(before, after)) < 1 and now > then * (1 + threshold) * share)
    return Change(
        before.model, after.model, now / then - 1, machine, regressed, unproven and not regressed, beyond_doubt
    )


def _earlier_share(before: Best, after: Best) -> float:
    """How much of the CPU that the model has now it had then, where other work slowed every one of its calls."""
    if before.other_load < NOISY_CONTENTION or before.model < _MANY_SLICES_MS:
        return 1.0
    share = (1 - min(before.other_load, _MOST_LOAD)) / (1 - min(after.other_load, _MOST_LOAD))
    if before.cores and after.cores:  # the other work may have been on cores that the model has no use for
        share = max(share, before.cores / after.cores)
    return share if share < _LIKE_SHARE else 1.0

"""Whether a model has become slower, on a machine whose own speed moves between runs."""

from collections.abc import Sequence
from dataclasses import dataclass

_SENSITIVITY = 0.5
"""A model's time follows the yardstick's to about this power: 0.35 if bound by memory, and 0.8 if by arithmetic."""
_LUCK = 0.1  # what one process can gain or lose by its memory layout
_LEAST_CHANGE_MS = 1e-3


@dataclass(frozen=True)
class Best:
    """A run at its quietest, in milliseconds. Other work only ever slows a call, so these move far less than means."""

    model: float
    yardstick: float | None = None


@dataclass(frozen=True)
class Change:
    before: float
    after: float
    slowdown: float
    """The share by which the model is slower, once the machine's part is taken out."""
    machine: float | None
    """The same for the yardstick."""
    regressed: bool
    beyond_doubt: bool
    """It would have regressed even if the machine's change and a process's luck had counted in full."""


def change_since(before: Best, runs: Sequence[Best], threshold: float) -> Change:
    after = min(run.model for run in runs)
    yardsticks = [run.yardstick for run in runs if run.yardstick]
    machine = min(yardsticks) / before.yardstick if yardsticks and before.yardstick else None
    expected = before.model * (machine or 1) ** _SENSITIVITY
    regressed = after > max(expected * (1 + threshold), expected + _LEAST_CHANGE_MS)
    beyond_doubt = regressed and after > before.model * max(1, machine or 1) * (1 + threshold + _LUCK)
    return Change(before.model, after, after / expected - 1, machine and machine - 1, regressed, beyond_doubt)

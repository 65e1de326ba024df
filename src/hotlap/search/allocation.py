"""The order in which layers give up speed for precision: the most error removed for the least time first."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hotlap.backends.interface import ModeCosts


@dataclass(frozen=True)
class Mix:
    modes: dict[str, str]
    """The units that left the coarsest mode."""
    squared_error: float
    time_share: float
    """From 0, with every unit in its coarsest mode, to 1, with all in fp32."""


def ladder(units: list[Any], start: dict[str, str], costs: Callable[[Any], ModeCosts]) -> list[Mix]:
    """Mixes from the fastest to all in fp32, each one step from the last. `start` holds modes already chosen."""
    options = {unit.name: {**costs(unit), "fp32": (unit.work, 0.0)} for unit in units}
    current = {
        name: choices.get(start.get(name, ""), next(iter(choices.values()))) for name, choices in options.items()
    }
    modes = dict(start)
    least_time, most_time = sum(time for time, _ in current.values()), sum(unit.work for unit in units)
    mixes = []
    while True:
        time, error = (sum(column) for column in zip(*current.values(), strict=True))
        mixes.append(Mix(dict(modes), error, min(1.0, (time - least_time) / max(most_time - least_time, 1))))
        steps = [
            ((current[name][1] - new_error) / max(new_time - current[name][0], 1e-3), -new_error, name, mode)
            for name, choices in options.items()
            for mode, (new_time, new_error) in choices.items()
            if new_error < current[name][1]
        ]
        if not steps:
            return mixes
        _, _, name, mode = max(steps)
        modes[name], current[name] = mode, options[name][mode]

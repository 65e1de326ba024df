"""The order in which layers give up speed for precision: the most error removed for the least time first."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hotlap.rewrites.sensitivity import Sensitivity

# Times as shares of the layer's fp32 time. They only set the order; trials measure what each mix really takes.
_INT8_TIME = {True: 0.5, False: 0.28}  # by whether the CPU lacks an int8 dot product
_GROUPS_TIME, _HALF_TIME = 0.55, 0.5
_ROW_SCALING_PER_VALUE = 25  # in multiply-adds
_GROUPS_ERROR = 0.5
"""Squared, against scaling whole rows. What remains is nearly all the weights'."""


@dataclass(frozen=True)
class Mix:
    modes: dict[str, str]
    """The units that left the coarsest mode."""
    squared_error: float
    time_share: float
    """From 0, with every unit in its coarsest mode, to 1, with all in fp32."""


def _options(unit: "Sensitivity", narrow: bool, groups: bool) -> dict[str, tuple[float, float]]:
    """Each mode's time and squared error, the coarsest first."""
    errors = unit.squared_errors
    if "half" in errors:
        options = {"half": (_HALF_TIME * unit.work, errors["half"])}
    else:
        time = _INT8_TIME[narrow] * unit.work
        options = {"static": (time, errors["static"])}
        if "rows" in errors:
            options["rows"] = (time + _ROW_SCALING_PER_VALUE * unit.values, errors["rows"])
            if groups:
                options["groups"] = (_GROUPS_TIME * unit.work, _GROUPS_ERROR * errors["rows"])
    return {**options, "fp32": (unit.work, 0.0)}


def ladder(units: list["Sensitivity"], start: dict[str, str], *, narrow: bool, groups: bool) -> list[Mix]:
    """Mixes from the fastest to all in fp32, each one step from the last. `start` holds modes already chosen."""
    options = {unit.name: _options(unit, narrow, groups) for unit in units}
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

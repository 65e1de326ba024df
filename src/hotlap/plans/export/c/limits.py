"""The values that each input may hold, in the form that runtime.c checks."""

import math
from dataclasses import dataclass

import numpy as np

from hotlap.errors import InputError
from hotlap.model.signature import ValueSpec
from hotlap.plans.export.graph_limits import guessed_settings
from hotlap.plans.export.refusals import Inexpressible
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route


@dataclass(frozen=True)
class Limits:
    spec: ValueSpec
    route: Route
    is_finite: bool
    columns: np.ndarray | None
    """The lowest and the highest value of each."""
    settings: np.ndarray | None
    """One to a row."""

    @classmethod
    def of(cls, plan: Plan, route: Route, spec: ValueSpec, form: list[int]) -> "Limits":
        """`form` has the input's sizes, which are negative for free axes."""
        name, columns, settings = spec.name, None, None
        fixed = math.prod(size for size in form if size > 0)
        if name in route.bounds and name in route.columns:
            columns = np.array(route.columns[name], np.float32)
        if switch := route.switches.get(name):
            try:
                found = guessed_settings(spec, switch["width"], set(switch["seen"]))
            except Inexpressible as reason:
                raise InputError(f"This plan's winner needs hotlap, because {reason}.") from None
            settings = np.broadcast_to(found, (len(found), switch["width"])).astype(spec.dtype)
        if (columns is not None and columns.shape != (2, *form[-1:])) or (switch and fixed % switch["width"]):
            raise InputError(f"The plan's limits on '{name}' do not fit its shape.")
        return cls(spec, route, name in plan.finite_inputs, columns, settings)

    @property
    def bounds(self) -> list[float] | None:
        return self.route.bounds.get(self.spec.name)

    def in_words(self) -> list[str]:
        words = ["finite"] * self.is_finite
        if self.bounds:
            lowest, highest, least_peak = self.bounds
            words.append(f"from {lowest:.9g} to {highest:.9g}" + ", or NaN" * (self.spec.name in self.route.with_nan))
            words += [f"with a peak of {least_peak:.6g} or more in each row"] * bool(least_peak)
        words += ["each feature in its own range, as in settings.json"] * (self.columns is not None)
        return words + ["only the settings that the samples had"] * (self.settings is not None)

    def example(self, usual: int) -> np.ndarray:
        """Values that it takes when they are repeated, near to `usual`."""
        if self.settings is not None:
            return self.settings[-1]
        lowest, highest, least_peak = self.bounds or (usual, usual, 0)
        lows, highs = np.clip([[lowest], [highest]] if self.columns is None else self.columns, lowest, highest)
        if self.spec.dtype.kind != "f":
            lows, highs = np.ceil(lows), np.floor(highs)
        values = np.clip(usual, lows, highs)
        if np.abs(values).max() < least_peak:
            values = np.where(highs >= -lows, highs, lows)
        return values.astype(self.spec.dtype)

"""A route: a recipe, and the inputs on which it was shown to be right."""

import hashlib
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from hotlap.backends.recipe import Recipe
from hotlap.errors import InputError
from hotlap.model.samples import feed_digest
from hotlap.model.signature import Feed, Shapes


@dataclass(frozen=True)
class Route:
    recipe: Recipe
    model: str
    """The file to build, relative to the plan's folder."""
    buckets: list[dict[str, list[int]]] = field(default_factory=list)
    """Input shapes that each get a build of their own."""
    sizes: dict[str, list[list[int] | None]] = field(default_factory=dict)
    """For each input and axis, the only sizes allowed, or None for any."""
    bounds: dict[str, list[float]] = field(default_factory=dict)
    """For each input: the lowest and highest value allowed, and the least peak magnitude of a row of the batch."""
    columns: dict[str, list[list[float]]] = field(default_factory=dict)
    """For an input whose features differ in scale: the lowest and the highest values allowed along its last axis."""
    with_nan: list[str] = field(default_factory=list)
    """Inputs in whose samples NaN stands for a missing value."""
    longest: dict[str, list[int | None]] = field(default_factory=dict)
    """For each input and axis, the largest size allowed, or None for any."""
    shortest: dict[str, list[int | None]] = field(default_factory=dict)
    same_size: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    """For each axis name, the inputs' axes that must have one size, as in every sample. Rewrites rely on that."""
    with_zeros: list[str] = field(default_factory=list)
    """Inputs in which a row of zeros is allowed, whatever the least peak."""
    batch_axes: dict[str, int] = field(default_factory=dict)
    """Where an input's batch is not its axis 0. -1 where it has none."""
    switches: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For an input that the samples set in few ways: the `width` of one setting, and the digests of those `seen`."""
    checks: bool = False
    """The model has one more output, which says whether it can vouch for this call: see rewrites/checks.py."""

    def takes(self, shapes: Shapes) -> bool:
        for name, axes in self.sizes.items():
            shape = shapes.get(name)
            if shape is None or len(shape) != len(axes):
                return False
            if not all(size in allowed if allowed else size > 0 for size, allowed in zip(shape, axes, strict=True)):
                return False
        for group in self.same_size.values():
            every = ((name, at, size) for name in group for at, size in enumerate(shapes.get(name, ())))
            if len({size for name, at, size in every if at in group[name]}) > 1:
                return False
        return all(
            limit is None or within(size, limit)
            for part, within in ((self.longest, int.__le__), (self.shortest, int.__ge__))
            for name, limits in part.items()
            for size, limit in zip(shapes.get(name, ()), limits, strict=False)
        )

    def size_limits(self) -> list[str]:
        """In words, with inputs that share a limit named together."""
        inputs: dict[str, list[str]] = {}
        for name in dict.fromkeys([*self.sizes, *self.shortest, *self.longest]):
            parts = self.sizes.get(name, []), self.shortest.get(name, []), self.longest.get(name, [])
            for axis, (only, least, most) in enumerate(itertools.zip_longest(*parts)):
                ends = [f"{word} {size}" for word, size in (("at least", least), ("at most", most)) if size]
                if limit := " or ".join(map(str, only)) if only else " and ".join(ends):
                    inputs.setdefault(f"axis {axis} of {{}} is {limit}", []).append(name)
        return [limit.format(", ".join(names)) for limit, names in inputs.items()]

    def bucket(self, shapes: Shapes) -> int | None:
        listed = {name: list(shape) for name, shape in shapes.items()}
        return self.buckets.index(listed) if listed in self.buckets else None

    def unlimited(self) -> "Route":
        """The same builds, open to every call."""
        return Route(self.recipe, self.model, self.buckets, checks=self.checks)

    @property
    def guarded_inputs(self) -> set[str]:
        """Those whose values `out_of_bounds` reads."""
        return {*self.bounds, *self.switches}

    def out_of_bounds(self, feed: Feed) -> str | None:
        """The name of an input whose values this route cannot vouch for."""
        for name, (lowest, highest, least_peak) in self.bounds.items():
            array = feed.get(name)
            if array is None or not array.size:
                continue
            if array.itemsize == 2 and array.dtype.kind in "fV":  # NumPy compares half precision eight times slower
                array = array.astype(np.float32)
            if name in self.with_nan:
                low, high = float(np.fmin.reduce(array, None)), float(np.fmax.reduce(array, None))
            else:  # a third of the cost of min and max on a small array, and they too stop at a NaN
                low, high = float(array.item(array.argmin())), float(array.item(array.argmax()))
            if not (lowest <= low and high <= highest):  # NaN fails these
                return name
            if least_peak and self._has_quiet_row(name, array, max(-low, high), least_peak):
                return name
            limits = self._column_limits.get(name)
            if limits is not None and ((array < limits[0]) | (array > limits[1])).any():
                return name
        for name, switch in self.switches.items():
            accepted, value = self._accepted[name], feed.get(name)
            if type(value) is np.ndarray and not value.dtype.hasobject and value.tobytes() in accepted:
                continue  # the usual case: the whole input is one known setting
            for setting in settings_of(value, switch["width"]) - accepted:
                if setting_digest(setting) not in switch["seen"]:
                    return name
                accepted.add(setting)
        return None

    def _has_quiet_row(self, name: str, array: np.ndarray, peak: float, least_peak: float) -> bool:
        axis, zeros_allowed = self.batch_axes.get(name, 0), name in self.with_zeros
        if array.ndim < 2 or array.shape[axis] == 1:
            return peak < least_peak and not (zeros_allowed and peak == 0)
        peaks = row_peaks(array, axis)
        return bool(((peaks[peaks != 0] if zeros_allowed else peaks) < least_peak).any())

    @cached_property
    def _column_limits(self) -> dict[str, np.ndarray]:
        return {name: np.array(limits, np.float32) for name, limits in self.columns.items()}

    @cached_property
    def _accepted(self) -> dict[str, set[Hashable]]:
        return {name: set() for name in self.switches}

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Route":
        return cls(**{**document, "recipe": Recipe(**document["recipe"])})


def require_finite(names: Sequence[str], feed: Feed) -> None:
    for name in names:
        if not np.isfinite(feed[name]).all():
            raise InputError(f"Input '{name}' holds a NaN or infinity, which this export's max pooling may lose.")


def row_peaks(array: np.ndarray, batch_axis: int) -> np.ndarray:
    """The largest magnitude in each row of a batch, leaving out NaN. A vector is one row."""
    others = tuple(axis for axis in range(array.ndim) if axis != batch_axis or array.ndim == 1)
    return np.atleast_1d(np.fmax.reduce(np.abs(array), others))


def settings_of(value: Any, width: int) -> set[Hashable]:
    """The distinct runs of `width` values in an array. Anything else is one setting, and so is a missing input."""
    if not isinstance(value, np.ndarray):
        return {feed_digest({"": value})}
    if value.dtype.kind == "O":
        return set(value.ravel().tolist())
    raw, step = value.tobytes(), width * value.itemsize
    if raw[step:] == raw[:-step]:
        return {raw[:step]}
    return {raw[start : start + step] for start in range(0, len(raw), step)}


def setting_digest(setting: Hashable) -> str:
    """A plan keeps this in place of the setting, which is part of a sample."""
    return hashlib.sha256(repr(setting).encode()).hexdigest()[:16]

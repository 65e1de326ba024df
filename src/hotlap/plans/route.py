"""A route: a recipe, and the inputs on which it was shown to be right."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from hotlap.backends.recipe import Recipe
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
    """For each input: the lowest and highest value allowed, and the least peak magnitude."""
    columns: dict[str, list[list[float]]] = field(default_factory=dict)
    """For an input whose features differ in scale: the lowest and the highest values allowed along its last axis."""
    with_nan: list[str] = field(default_factory=list)
    """Inputs in whose samples NaN stands for a missing value."""
    longest: dict[str, list[int | None]] = field(default_factory=dict)
    """For each input and axis, the largest size allowed, or None for any."""

    def takes(self, shapes: Shapes) -> bool:
        for name, axes in self.sizes.items():
            shape = shapes.get(name)
            if shape is None or len(shape) != len(axes):
                return False
            if not all(size in allowed if allowed else size > 0 for size, allowed in zip(shape, axes, strict=True)):
                return False
        return all(
            size <= (limit or size)
            for name, limits in self.longest.items()
            for size, limit in zip(shapes.get(name, ()), limits, strict=False)
        )

    def bucket(self, shapes: Shapes) -> int | None:
        listed = {name: list(shape) for name, shape in shapes.items()}
        return self.buckets.index(listed) if listed in self.buckets else None

    def out_of_bounds(self, feed: Feed) -> str | None:
        """The name of an input whose values this route cannot vouch for."""
        for name, (lowest, highest, least_peak) in self.bounds.items():
            array = feed.get(name)
            if array is None or not array.size:
                continue
            least, most = (np.fmin, np.fmax) if name in self.with_nan else (np.minimum, np.maximum)
            low, high = float(least.reduce(array, None)), float(most.reduce(array, None))
            if not (lowest <= low and high <= highest and max(-low, high) >= least_peak):  # NaN fails these
                return name
            limits = self._column_limits.get(name)
            if limits is not None and ((array < limits[0]) | (array > limits[1])).any():
                return name
        return None

    @cached_property
    def _column_limits(self) -> dict[str, np.ndarray]:
        return {name: np.array(limits, np.float32) for name, limits in self.columns.items()}

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Route":
        return cls(**{**document, "recipe": Recipe(**document["recipe"])})

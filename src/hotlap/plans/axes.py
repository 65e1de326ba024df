"""The sizes that each axis of an input may have, by a route's limits and by a module's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hotlap.errors import InputError
from hotlap.model.signature import Shapes, format_shape
from hotlap.plans.route import Route

_ANY_SIZE = 2**31 - 1


@dataclass
class Axis:
    low: int = 0
    high: int = _ANY_SIZE
    only: list[int] = field(default_factory=list)
    name: str | None = None
    """Axes of one name have one size."""

    def narrow(self, low: int | None = None, high: int | None = None) -> None:
        self.low, self.high = max(self.low, low or 0), min(self.high, _ANY_SIZE if high is None else high)

    def takes(self, size: int) -> bool:
        return self.low <= size <= self.high and size in (self.only or [size])

    def __str__(self) -> str:
        span = f"{self.low} or more" if self.high == _ANY_SIZE else f"{self.low} to {self.high}"
        sizes = " or ".join(map(str, self.only)) or (str(self.low) if self.low == self.high else span)
        return f"{self.name} = {sizes}" if self.name else sizes


def limited_axes(route: Route | None, interface: Mapping[str, Any] | None) -> dict[str, list[Axis]]:
    """`interface` is a module's, as JSON."""
    limited: dict[str, list[Axis]] = {}

    def each_axis(limits: Mapping[str, Sequence[Any]]) -> Iterator[tuple[Axis, Any]]:
        for name, values in limits.items():
            yield from zip(limited.setdefault(name, [Axis() for _ in values]), values, strict=True)

    if route:
        for axis, only in each_axis(route.sizes):
            axis.only = only or []
            axis.narrow(min(only or [1]), max(only) if only else None)
        for axis, size in each_axis(route.shortest):
            axis.narrow(low=size)
        for axis, size in each_axis(route.longest):
            axis.narrow(high=size)
        for label, group in route.same_size.items():
            for name, positions in group.items():
                for at, axis in enumerate(limited.get(name, ())):
                    axis.name = label if at in positions else axis.name
    if interface:
        for axis, size in each_axis({port["name"]: port["shape"] for port in interface["inputs"]}):
            axis.name = size if isinstance(size, str) else None
            axis.narrow(*(interface["limits"].get(size, (1, None)) if axis.name else (size, size)))
    return limited


def describe(limited: Mapping[str, list[Axis]]) -> str:
    return ", ".join(f"{name} {format_shape(axes)}" for name, axes in limited.items())


def require_module_shapes(interface: Mapping[str, Any], shapes: Shapes) -> None:
    """For the plan of a module's ONNX export, which has no module to answer the calls that it does not cover."""
    limited = limited_axes(None, interface)
    named: dict[str, int] = {}
    for name, axes in limited.items():
        for axis, size in zip(axes, shapes.get(name, ()), strict=False):
            if not axis.takes(size) or (axis.name and named.setdefault(axis.name, size) != size):
                raise InputError(
                    f"Input '{name}' has shape {format_shape(shapes[name])}, and the module's export holds only for "
                    f"{describe(limited)}. Call the module itself, or tune it with samples of that shape."
                )

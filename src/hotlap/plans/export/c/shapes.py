"""The shapes that a library is laid out for: its inputs' free axes, and the sizes that those may have together."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hotlap.errors import InputError
from hotlap.model.reshaped import is_batch
from hotlap.model.signature import Shapes, format_shape, quoted
from hotlap.plans.axes import Axis, describe, limited_axes
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route

MOST_SHAPES = 4096
_USUAL_BATCH, _USUAL_LENGTH, _ENDLESS = 32, 512, Axis().high

Sizes = tuple[int, ...]
"""One for each free axis."""
Region = dict[int, Sequence[int]]
"""The sizes that were named for some of the free axes."""


class TooManyShapes(InputError):
    """Its message says which limit they are over."""


@dataclass
class FreeAxis:
    label: str
    places: list[tuple[str, int]]
    limits: list[Axis]
    tuned: int
    is_batch: bool = False

    @property
    def highest(self) -> int:
        return min((limit.high for limit in self.limits), default=_ENDLESS)

    @property
    def is_limited(self) -> bool:
        return self.highest < _ENDLESS

    def takes(self, size: int) -> bool:
        return all(limit.takes(size) for limit in self.limits)

    def usual(self) -> Sequence[int]:
        """Every size that the plan allows, up to a likely one where it sets no end."""
        if only := next((limit.only for limit in self.limits if limit.only), None):
            return [*filter(self.takes, only)]
        likely = max(_USUAL_BATCH if self.is_batch else _USUAL_LENGTH, self.tuned)
        lowest = max([1, *(limit.low for limit in self.limits)])
        return range(lowest, (self.highest if self.is_limited else likely) + 1)


class ShapeSpace:
    def __init__(self, plan: Plan, route: Route, tuned: Shapes) -> None:
        """`tuned` has the shapes of one call. The likeliest batch axis comes last."""
        self._route, self._tuned = route, tuned
        self._limited = limited_axes(route, plan.extra.get("interface"))
        axes: dict[tuple[str, int], FreeAxis] = {}
        for spec in plan.signature.inputs:
            for at, size in enumerate(tuned[spec.name]):
                limits, declared = self._limited.get(spec.name, [])[at : at + 1], spec.shape[at] if spec.shape else None
                if not isinstance(declared, int):
                    # Exporters sometimes give one name to axes of different sizes.
                    label = (limits and limits[0].name) or declared or f"axis {at}"
                    twins = sum(name == label for name, _ in axes)
                    axis = axes.setdefault((label, size), FreeAxis(label + "'" * twins, [], [], size))
                    axis.places.append((spec.name, at))
                    axis.limits += limits
        for axis in axes.values():
            is_first = all(at == 0 for _, at in axis.places) and len(axes) == 1
            axis.is_batch = is_first or is_batch(plan.signature, axis.places)
        self.axes = sorted(axes.values(), key=lambda axis: axis.is_batch)

    def put_last(self, axis: FreeAxis) -> None:
        self.axes.sort(key=lambda each: each is axis)

    @property
    def tuned(self) -> Sizes:
        return tuple(axis.tuned for axis in self.axes)

    def form(self, name: str) -> list[int]:
        """An input's sizes, with ~n for the free axis n."""
        free = {at: ~number for number, axis in enumerate(self.axes) for its, at in axis.places if its == name}
        return [free.get(at, size) for at, size in enumerate(self._tuned[name])]

    def shapes(self, sizes: Sizes) -> Shapes:
        return {name: tuple(sizes[~size] if size < 0 else size for size in self.form(name)) for name in self._tuned}

    def regions(self, flags: Sequence[str]) -> list[Region]:
        """From --shape. Each of an input's shapes goes with each of another's that agrees with it."""
        by_input: dict[str, list[Region]] = defaultdict(list)
        for flag in flags:
            name, _, text = flag.rpartition("=")
            if name not in self._tuned:
                raise InputError(f"--shape takes NAME=SIZES for one of {quoted([*self._tuned])}, not {flag!r}.")
            by_input[name].append(self._region(name, text))
        regions: list[Region] = [{}]
        for own in by_input.values():
            joined = (_common(one, other) for one in regions for other in own)
            regions = [region for region in joined if all(region.values())]
        if not regions:
            raise InputError("The shapes disagree on an axis that their inputs share.")
        return regions

    def _region(self, name: str, text: str) -> Region:
        parts, form, region = re.split("[x×]", text.lower()), self.form(name), Region()
        misfit = InputError(f"Input '{name}' takes {self.spelt(name)}, not {text}.")
        if len(parts) != len(form):
            raise misfit
        for part, size in zip(parts, form, strict=True):
            if part == "*":
                continue
            sizes = _sizes(part)
            if size >= 0 and sizes != [size]:
                raise misfit
            if size < 0 and not all(map(self.axes[~size].takes, sizes)):
                raise InputError(
                    f"The plan was checked only for {describe(self._limited)}, and not for {name}={text}. "
                    "Tune it with some samples of that size, or with a larger --budget."
                )
            region = _common(region, {~size: sizes}) if size < 0 else region
        return region

    def spelt(self, name: str) -> str:
        return format_shape([self.axes[~size].label if size < 0 else size for size in self.form(name)])

    def listed(self, regions: list[Region], splits: bool) -> list[Sizes]:
        """The largest first. A batch that the library `splits` counts as one row."""
        found: set[Sizes] = set()
        for region in regions:
            ranges = [region.get(number) or axis.usual() for number, axis in enumerate(self.axes)]
            ranges[-1:] = [[1]] if splits else ranges[-1:]
            if (count := math.prod(map(len, ranges))) <= MOST_SHAPES:
                found.update(itertools.product(*ranges))
            if (count := max(count, len(found))) > MOST_SHAPES:
                raise TooManyShapes(f"that makes {count:,} shapes, and a library holds {MOST_SHAPES:,} at most")
        return sorted((each for each in found if self._route.takes(self.shapes(each))), key=math.prod, reverse=True)


def _sizes(text: str) -> list[int]:
    """As in 8, 1-128, 32-512/32 or 16,32,64."""
    sizes: set[int] = set()
    for part in text.split(","):
        numbers = re.fullmatch(r"([1-9][0-9]{0,8})(?:-([0-9]{1,9})(?:/([1-9][0-9]{0,8}))?)?", part.strip())
        span = range(int(numbers[1]), int(numbers[2] or numbers[1]) + 1, int(numbers[3] or 1)) if numbers else ()
        if not span:
            raise InputError(f"An axis in --shape is written as 8, 1-128, 32-512/32, 16,32,64 or *, not {text!r}.")
        if len(span) > MOST_SHAPES:
            raise InputError(f"{part} makes {len(span):,} shapes, and a library holds {MOST_SHAPES:,} at most.")
        sizes.update(span)
    return sorted(sizes)


def _common(one: Region, other: Region) -> Region:
    return one | other | {number: sorted({*one[number]} & {*other[number]}) for number in one.keys() & other.keys()}


def boxes(listed: Iterable[Sizes]) -> list[list[str]]:
    """The same shapes in few lines, each with every axis's sizes as --shape spells them."""
    lines = [tuple(frozenset([size]) for size in sizes) for sizes in sorted(listed)]
    for axis in reversed(range(len(lines[0]))):
        merged: dict[tuple[frozenset[int], ...], set[int]] = defaultdict(set)
        for line in lines:
            merged[line[:axis] + line[axis + 1 :]] |= line[axis]
        lines = [(*rest[:axis], frozenset(sizes), *rest[axis:]) for rest, sizes in merged.items()]
    return [[_spans(sorted(sizes)) for sizes in line] for line in lines]


def _spans(sizes: list[int]) -> str:
    spans, start = [], 0
    while start < len(sizes):
        end, step = start, sizes[min(start + 1, len(sizes) - 1)] - sizes[start]
        while end + 1 < len(sizes) and sizes[end + 1] - sizes[end] == step:
            end += 1
        end = end if end > start + 1 else start
        spans.append(f"{sizes[start]}" + (f"-{sizes[end]}" + f"/{step}" * (step > 1)) * (end > start))
        start = end + 1
    return ",".join(spans)

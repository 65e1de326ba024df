"""Checking a route at sizes that the samples do not have, and narrowing it to those where it is right."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from hotlap.model.reshaped import at_size, is_batch, linked_axes
from hotlap.model.signature import Feed, Shapes, Signature, shapes_of
from hotlap.plans.route import Route
from hotlap.search.split import SampleSet, SampleSplit

_NEAR = 0.25
_MOST_CALLS, _SECONDS_FOR_EACH = 12, 0.15
_LONGEST, _LARGEST_BATCH, _MOST_VALUES = 4096, 16, 1 << 24


@dataclass(frozen=True)
class Resized:
    axis: str
    size: int
    part: SampleSet
    is_near: bool
    """A batch, or about the samples' size: what goes wrong here is the graph's structure, and not its precision."""


class Sizes:
    """The samples resized along each dynamic axis, with the source's outputs for them."""

    def __init__(self, signature: Signature, split: SampleSplit, most_tokens: int | None = None) -> None:
        self._signature, self._split, self._most_tokens = signature, split, most_tokens
        self._feeds = split.searchable.feeds
        self._axes = linked_axes(signature, self._feeds[0])
        self.resized: list[Resized] = []
        self.seconds = 0.0
        """How long the source took over them."""

    def gather(self, reference: Callable[[list[Feed]], SampleSet], seconds: float) -> None:
        """Each axis gets one other size whatever the time, and more in turn while there is some."""
        deadline = time.monotonic() + seconds
        ladders = [self._ladder(axis, reference, deadline) for axis in self._axes]
        self.resized = [each for rung in itertools.zip_longest(*ladders) for each in rung if each]
        self.seconds = time.monotonic() - deadline + seconds

    def _ladder(self, axis: str, reference: Callable[[list[Feed]], SampleSet], deadline: float) -> Iterator[Resized]:
        seen, batch = self._seen(*self._axes[axis][0]), is_batch(self._signature, self._axes[axis])
        low, high = max(seen[0], 1), max(seen[-1], 1)
        values = max(array.size for array in self._feeds[0].values() if hasattr(array, "size"))
        # Neighbours show what depends on a size being even, or a multiple of something.
        near = [high + 1, low - 1, high + high // 4, low - low // 4, (low + high) // 2 | 1]
        others = [*near, 2 * high + 1, low // 2, 1, 2 * high]
        if self._most_tokens and not batch:  # every long text is cut to this size
            others.insert(2, self._most_tokens)
        longest = _LARGEST_BATCH if batch else max(_LONGEST, 4 * high)
        larger = [2**power for power in range((2 * high + 1).bit_length(), longest.bit_length())]
        found = False
        for size in dict.fromkeys(size for size in others + larger if size > 0 and size not in seen):
            growth = size / high
            cost = self._split.latency * max(growth, 0.2) ** (1 if batch else 1.5)
            count = min(_MOST_CALLS, max(1, int(_SECONDS_FOR_EACH / cost)))
            if found and (time.monotonic() + count * cost > deadline or values * growth > _MOST_VALUES):
                continue
            parts = map(reference, at_size(self._signature, self._feeds, axis, size, count))
            if part := next(filter(None, parts), None):
                found = True
                yield Resized(axis, size, part, batch or (1 - _NEAR) * low <= size <= (1 + _NEAR) * high + 1)
            elif size in larger:
                return

    def _seen(self, name: str, position: int) -> list[int]:
        shapes = [shapes[name] for shapes, _ in self._split.shape_counts if name in shapes]
        return sorted({shape[position] for shape in shapes if position < len(shape)})

    def narrow(
        self, route: Route, failure: Callable[[Resized], str | None], *, only_failures: bool = False
    ) -> tuple[Route, dict[str, str]]:
        """The route limited to what it was shown to handle, and why each axis that failed somewhere did.

        With `only_failures`, a size that was not checked is allowed.
        """
        results = [(each, failure(each)) for each in self.resized]
        pinned, reasons, ranges = set(), {}, {}
        for axis, places in self._axes.items():
            seen = self._seen(*places[0])
            own = [pair for pair in results if pair[0].axis == axis]
            # An axis such as "past + current" cannot change alone, and is checked with those that move it.
            checks = own or [pair for pair in results if self._size_in(pair[0], places[0]) not in seen]
            failed = [(each, reason) for each, reason in checks if reason]
            if failed:
                reasons[axis] = failed[0][1]
            elif not checks and not only_failures:
                reasons[axis] = "the source runs at no other size that was tried"
            if axis in reasons and (not own or any(each.is_near for each, _ in failed)):
                pinned.update(places)
            elif own:
                passed = [*seen, *(each.size for each, reason in own if not reason)]
                floor = max((each.size for each, _ in failed if each.size < seen[0]), default=0)
                ceiling = min((each.size for each, _ in failed if each.size > seen[-1]), default=0)
                is_open = not ceiling and (only_failures or is_batch(self._signature, places))
                least = min(size for size in passed if size > floor) if floor else None
                most = None if is_open else max(size for size in passed if not ceiling or size < ceiling)
                ranges.update(dict.fromkeys(places, (least, most, seen[-1])))
        limited = self._limited(route, pinned, ranges)
        return limited if only_failures else replace(limited, same_size=self._same_size()), reasons

    def _same_size(self) -> dict[str, dict[str, list[int]]]:
        """Linked axes change together in every check, so nothing shows what a route does when they differ."""
        found: dict[str, dict[str, list[int]]] = {}
        for axis, places in self._axes.items():
            alike = defaultdict(list)
            for name, at in places:
                sizes = tuple(tuple(shapes.get(name, ())[at : at + 1]) for shapes, _ in self._split.shape_counts)
                alike[sizes].append((name, at))
            for number, group in enumerate(each for each in alike.values() if len(each) > 1):
                found[axis + "'" * number] = {name: [at for other, at in group if other == name] for name, _ in group}
        return found

    @staticmethod
    def _size_in(resized: Resized, place: tuple[str, int]) -> int:
        return resized.part.feeds[0][place[0]].shape[place[1]]

    def _limited(
        self,
        route: Route,
        pinned: set[tuple[str, int]],
        ranges: dict[tuple[str, int], tuple[int | None, int | None, int]],
    ) -> Route:
        route = replace(route, sizes={}, shortest={}, longest={})
        every: list[Shapes] = [shapes for shapes, _ in self._split.shape_counts]
        for name, shape in shapes_of(self._feeds[0]).items():
            if all(name in shapes and len(shapes[name]) == len(shape) for shapes in every):
                seen = [self._seen(name, axis) for axis in range(len(shape))]
                route.sizes[name] = [
                    each if (name, at) in pinned or each == [0] else None for at, each in enumerate(seen)
                ]
                for end, limits in enumerate((route.shortest, route.longest)):
                    found = [ranges.get((name, at)) for at in range(len(shape))]
                    # Exporters sometimes give one name to axes of different sizes, which then move in step.
                    ends = [
                        each and (limit := each[end]) and limit + sizes[-1] - each[2]
                        for each, sizes in zip(found, seen, strict=True)
                    ]
                    if any(ends):
                        limits[name] = ends
        return route

"""Noticing that a program gives a model its own earlier outputs, and keeping those calls in an unbroken row."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

from hotlap.model.samples import MAX_EXAMPLES, byte_size
from hotlap.model.signature import Feed
from hotlap.model.streams import MOST_AT_ONCE

_LOOKS, _ENOUGH = 4 * MOST_AT_ONCE, 2  # calls
_MARKED_VALUES = 32


class Opening:
    """The first calls of one kind. They are let go unless some take what an earlier one gave.

    This only decides what is recorded. The search finds which output feeds which input.
    """

    def __init__(self) -> None:
        self.feeds: list[Feed] = []
        self._given: set[tuple[Any, ...]] = set()
        self._calls = self._fed_back = self._bytes = 0

    @property
    def is_fed_back(self) -> bool:
        return self._fed_back >= _ENOUGH

    @property
    def _is_looking(self) -> bool:
        return self._calls <= _LOOKS and not self.is_fed_back

    def offer(self, feed: Feed) -> Feed | None:
        """Returns the copy that it keeps, if any."""
        self._calls += 1
        if self._is_looking:
            self._fed_back += not self._given.isdisjoint(_marks(feed))
        elif not self.is_fed_back:
            self.feeds, self._given, self._bytes = [], set(), 0
        if len(self.feeds) + 1 != self._calls or self._calls > (MAX_EXAMPLES if self.is_fed_back else _LOOKS):
            return None
        self.feeds.append(copy.deepcopy(feed))
        self._bytes += byte_size(feed)
        return self.feeds[-1]

    def note(self, result: Any) -> None:
        if self.feeds and self._is_looking:
            # What a call only passes through is no state.
            self._given |= set(_marks(result)) - set(_marks(self.feeds[-1]))

    def shrink(self, most_bytes: float) -> None:
        while self._bytes > most_bytes and self.feeds:
            self._bytes -= byte_size(self.feeds.pop())


def _marks(value: Any) -> Iterator[tuple[Any, ...]]:
    """For each array or tensor of floats in it: its shape and a few of its values, unless those are all 0."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _marks(item)
    elif "float" in str(getattr(value, "dtype", "")) and "strided" in str(getattr(value, "layout", "strided")):
        if getattr(value, "is_nested", False) or not hasattr(value, "reshape"):
            return
        values = value.reshape(-1)[:: math.prod(value.shape) // _MARKED_VALUES | 1].tolist()
        if any(values):
            yield (tuple(value.shape), *values)

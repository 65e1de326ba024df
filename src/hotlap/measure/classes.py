"""Which of a model's classes a label means."""

import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from hotlap.errors import InputError

_SHOWN = 8
_TRUTHS = {"false": 0, "true": 1}


class UnknownLabel(InputError):
    pass


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def spelling(value: Any) -> Hashable:
    """What all ways to write a label have in common: a whole number, or else plain text."""
    text = " ".join(unicodedata.normalize("NFKC", _text(value)).replace("_", " ").casefold().split())
    whole, point, decimals = text.partition(".")
    if whole.removeprefix("-").isdecimal() and not (point and decimals.strip("0")) and len(whole) < 100:
        return int(whole)
    return _TRUTHS.get(text, text)


def _synonyms(value: Any) -> set[Hashable]:
    return {spelling(part) for part in _text(value).split(",")} - {""}


class Classes:
    def __init__(self, names: Sequence[Any], *, by_position: bool = False) -> None:
        """With `by_position` a number may mean a place among the names, unless some of those are numbers too."""
        self.names = list(names)
        self._by_position = by_position and not any(isinstance(spelling(name), int) for name in names)
        self._tiers: list[dict[Hashable, list[int]]] = [defaultdict(list) for _ in range(3)]
        for at, name in enumerate(names):
            for tier, keys in zip(self._tiers, self._keys(name), strict=True):
                for key in keys:
                    tier[key].append(at)

    @staticmethod
    def _keys(value: Any) -> list[Iterable[Hashable]]:
        """From the strictest match to the loosest."""
        return [[_text(value).strip()], [spelling(value)], _synonyms(value)]

    def find(self, label: Any) -> int | None:
        if self._by_position and isinstance(number := spelling(label), int):
            return number if 0 <= number < len(self.names) else None
        for tier, keys in zip(self._tiers, self._keys(label), strict=True):
            # Each part of a label must fit: "cat, dog" is no name for the class "cat".
            found = [set(tier.get(key, ())) for key in keys]
            places = sorted(set.intersection(*found)) if found else []
            if len(places) > 1:
                fits = " and ".join(f"{at} ({self.names[at]!r})" for at in places[:_SHOWN])
                raise UnknownLabel(f"The label {label!r} fits the classes {fits}. Give the one that is meant.")
            if places:
                return places[0]
        return None

    def refusal(self, label: Any) -> UnknownLabel:
        count = len(self.names)
        if self.names == list(range(count)):
            hint = "" if isinstance(spelling(label), int) else " It has no names for them, so give the numbers."
            return UnknownLabel(
                f"The label {label!r} is none of the model's classes, which are 0 to {count - 1}.{hint}"
            )
        shown = ", ".join(map(repr, self.names[:_SHOWN])) + (f" and {count - _SHOWN:,} more" if count > _SHOWN else "")
        numbers = f", or 0 to {count - 1}" if self._by_position else ""
        return UnknownLabel(f"The label {label!r} is none of the model's classes, which are {shown}{numbers}.")

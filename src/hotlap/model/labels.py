"""The labels that the user gave, put beside the calls that they belong to."""

import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.errors import InputError
from hotlap.model.sample_files import read_arrays
from hotlap.model.signature import quoted

_MOST_LABELS = 10_000_000  # an iterable may be endless
_FORMS = "a list, an array, a .npy file, or the name of an array among the samples"


@dataclass(frozen=True)
class Labels:
    by_call: list[list[Any]]
    """For each call, the right answer for each of its rows, as the user wrote it: a class's name or a number."""
    classes: Sequence[str] = ()
    """The classes' names in the order of the model's scores, where its files give them."""


class GivenLabels:
    """What `labels=` was, which may be None. It is shown each example as that is read, and then told of the calls."""

    def __init__(self, labels: Any = None) -> None:
        self._name: str | None = None
        self._taken: list[Any] = []
        self._values: list[Any] | None = None
        self._classes: Sequence[str] = ()
        if isinstance(labels, Labels):
            self._values, self._classes = labels.by_call, labels.classes
        elif isinstance(labels, os.PathLike) or (isinstance(labels, str) and labels.lower().endswith(".npy")):
            self._values = _listed(_read_file(Path(labels).expanduser()))
        elif isinstance(labels, str):
            self._name = labels
        elif labels is not None:
            self._values = _listed(labels)

    def without(self, example: Any) -> Any:
        """The example less the entry that holds its labels, if they were given by name."""
        if self._name is None:
            return example
        if not isinstance(example, Mapping) or self._name not in example:
            found = f"they hold {quoted(list(example))}" if isinstance(example, Mapping) else "they have no names"
            raise InputError(f"The samples have no '{self._name}' to take labels from: {found}. Labels are {_FORMS}.")
        self._taken.append(_plain(example[self._name]))
        return {name: value for name, value in example.items() if name != self._name}

    @property
    def are_many(self) -> bool:
        """Whether there are several, once the only example has been shown."""
        return len(_flat(self._taken or self._values or [])) > 1

    def beside(self, count: int | None, picked: Sequence[int], rows_in: Callable[[int], int]) -> Labels | None:
        """Those of the `picked` among `count` calls. The count is None if the samples were not read to their end."""
        if len(self._taken) > 1:
            return Labels([_flat(each) for each in self._taken])
        values = _flat(self._taken) if self._taken and count == 1 else self._taken[0] if self._taken else self._values
        if values is None:
            return None
        values = values if isinstance(values, list) else [values]
        are_lists = bool(values) and isinstance(values[0], list)
        if len(values) == count or (count is None and are_lists and len(values) >= len(picked)):
            return Labels([_flat(values[at]) for at in picked], self._classes)
        starts = [0, *itertools.accumulate(map(rows_in, range(count or len(picked))))]
        if len(values) == starts[-1] or (count is None and len(values) > starts[-1]):
            return Labels([_flat(values[starts[at] : starts[at + 1]]) for at in picked], self._classes)
        calls, rows = len(starts) - 1, starts[-1]
        samples = f"{calls:,} samples" if calls == rows else f"{calls:,} call(s) with {rows:,} rows in all"
        raise InputError(
            f"There are {len(values):,} labels for {'over ' * (count is None)}{samples}. Give one for each row."
        )


def leading_size(values: Iterable[Any]) -> int:
    """The rows of a call with these inputs."""
    return next((value.shape[0] for value in values if len(getattr(value, "shape", ()))), 1)


def _read_file(path: Path) -> np.ndarray:
    if not path.is_file():
        raise InputError(f"The labels {path} do not exist.")
    if path.suffix.lower() != ".npy":
        raise InputError(f"Labels are {_FORMS}, and {path} is none of these.")
    try:
        return next(iter(read_arrays(path).values()))
    except InputError as error:
        raise InputError(f"The labels cannot be read. {error}") from error


def _listed(labels: Any) -> list[Any]:
    if isinstance(labels, Mapping | Set | bytes) or not isinstance(values := _plain(labels), list):
        raise InputError(f"Labels are {_FORMS}, not {type(labels).__name__} values.")
    return values


def _plain(value: Any) -> Any:
    """Arrays, tensors and a table's columns as lists of Python's own values."""
    if hasattr(value, "to_numpy") and not hasattr(value, "tolist"):  # going through a table gives its columns' names
        value = value.to_numpy()
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        return value
    items = itertools.islice(value, _MOST_LABELS)
    return [item if type(item) in (int, float, str) else _plain(item) for item in items]


def _flat(value: Any) -> list[Any]:
    return [each for item in value for each in _flat(item)] if isinstance(value, list) else [value]

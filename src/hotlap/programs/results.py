"""How far one result of a whole program is from another, whatever it is made of."""

import dataclasses
import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping, Set, ValuesView
from typing import Any, NamedTuple

import numpy as np

from hotlap.measure.difference import compare_output
from hotlap.model.signature import is_float
from hotlap.system.objects import slot_names

_DEEPEST, _MOST_ROWS = 16, 10_000
_SCALARS = (str, bytes, int, float, complex, np.generic)
_LEAST_TIES, _MOST_TIED = 2, 0.2
_SIGNALS = (np.uint8, np.int16)  # pictures and sound, whose integers are amounts


class Leaf(NamedTuple):
    field: tuple[Any, ...]
    """Its place, without the positions in lists: the scores of all answers are one field."""
    record: int
    """The same for values that stand side by side, such as a label and its score."""
    value: Any


class Difference(NamedTuple):
    error: float
    least_tolerance: float
    """With the rules for single rows and channels."""
    fault: str | None = None

    def explain(self) -> str:
        return self.fault or f"is off by {self.least_tolerance:.2g}"


def leaves_of(result: Any) -> list[Leaf]:
    """Copies of its values. An iterator is run to its end."""
    return list(_Walk().leaves(result, (), 0))


def finished(result: Any, depth: int = 0) -> Any:
    """A generator has done none of its work yet."""
    if isinstance(result, Iterator):
        return [finished(each, depth + 1) for each in result]
    if depth < 2 and type(result) is dict and any(isinstance(each, Iterator) for each in result.values()):
        return {key: finished(each, depth + 1) for key, each in result.items()}
    if depth < 2 and type(result) in (list, tuple) and any(isinstance(each, Iterator) for each in result[:64]):
        return [finished(each, depth + 1) for each in result]
    return result


class _Walk:
    def __init__(self) -> None:
        self._records, self._seen = itertools.count(1), dict[int, Any]()

    def leaves(self, value: Any, field: tuple[Any, ...], record: int) -> Iterator[Leaf]:
        if value is None or id(value) in self._seen or len(field) > _DEEPEST or callable(value):
            return
        if isinstance(value, _SCALARS):
            is_exact = isinstance(value, str | bytes | int)
            yield Leaf(field, record, np.array(repr(value), object) if is_exact else np.array(value))
        elif (array := _as_array(value)) is not None:
            yield Leaf(field, record, array)
        elif (parts := _parts(value)) is not None:
            if not isinstance(value, tuple):  # objects may refer to each other
                self._seen[id(value)] = value
            record, columns = next(self._records), _scored_columns([] if isinstance(value, list) else parts)
            for row in zip(*columns.values(), strict=True):
                own = next(self._records)
                for key, cell in zip(columns, row, strict=True):
                    yield from self.leaves(cell, (*field, key, None), own)
            for key, part in parts:
                yield from () if key in columns else self.leaves(part, (*field, key), record)
        elif type(value).__eq__ is not object.__eq__:  # a date, a path or the like
            yield Leaf(field, record, np.array(repr(value), object))


def _scored_columns(parts: list[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    """Lists of labels and of their scores that stand side by side, if there are such."""
    columns: dict[Any, list[Any]] = {}
    for key, part in parts:
        is_row = isinstance(part, list) or len(getattr(part, "shape", ())) == 1
        if key is not None and is_row and 0 < len(part) <= _MOST_ROWS:
            cells = list(part if (array := _as_array(part)) is None else array)
            columns |= {key: cells} if all(isinstance(cell, _SCALARS) for cell in cells) else {}
    kinds = {isinstance(cells[0], float | np.floating) for cells in columns.values()}
    return columns if len(kinds) == 2 and len({*map(len, columns.values())}) == 1 else {}


def _as_array(value: Any) -> np.ndarray | None:
    if type(value).__module__.partition(".")[0] == "torch" or hasattr(value, "__torch_function__"):
        from hotlap.model.pytorch.tensors import to_array

        return to_array(value.detach().to_dense()).copy() if hasattr(value, "detach") else None
    if isinstance(value, list | tuple):
        return np.array(value) if value and all(type(each) is float for each in value) else None
    if hasattr(value, "toarray"):  # SciPy's sparse matrices
        return np.array(value.toarray())
    is_array = hasattr(value, "__array__") or hasattr(value, "__array_interface__")
    if not is_array or hasattr(value, "columns") or hasattr(value, "iloc") or isinstance(value, Mapping):
        return None
    array = np.array(value)
    return None if array.dtype.kind == "O" else array


def _parts(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return list(value.items())
    if hasattr(value, "columns"):  # a data frame
        return [(str(name), np.asarray(value[name]).tolist()) for name in value.columns] + _index_of(value)
    if hasattr(value, "iloc"):  # one of its columns
        return [("values", value.tolist()), *_index_of(value)]
    if isinstance(value, tuple):
        return list(enumerate(value))
    if isinstance(value, Set):
        return [(None, each) for each in sorted(value, key=repr)]
    if isinstance(value, list | deque | Iterator | ValuesView):
        return [(None, each) for each in value]
    if hasattr(value, "__array__"):
        return [(None, each) for each in np.ravel(value).tolist()]
    if dataclasses.is_dataclass(value):
        return [(each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value)]
    if type(value).__eq__ is not object.__eq__ and not hasattr(value, "__dict__"):
        return None
    slots = ((name, getattr(value, name, None)) for name in slot_names(value))
    return [*getattr(value, "__dict__", {}).items(), *slots] or None


def _index_of(table: Any) -> list[tuple[Any, Any]]:
    return [(("index",), table.index.tolist())] if hasattr(table, "iloc") else []


def difference(reference: list[Leaf], other: list[Leaf], tolerance: float) -> Difference:
    """The worst field's error. For labels and other exact values it is the share that changed, but for near ties."""
    fields: dict[tuple[Any, ...], list[tuple[Leaf, Leaf]]] = {}
    theirs: dict[tuple[Any, ...], list[Leaf]] = {}
    for leaf in other:
        theirs.setdefault(leaf.field, []).append(leaf)
    for leaf in reference:
        paired, candidates = fields.setdefault(leaf.field, []), theirs.get(leaf.field, [])
        if len(paired) < len(candidates):
            paired.append((leaf, candidates[len(paired)]))
    if not len(reference) == len(other) == sum(map(len, fields.values())):
        return Difference(math.inf, math.inf, "has another structure or length")
    every = [pair for pairs in fields.values() for pair in pairs]
    scores = [(one, two) for one, two in every if is_float(one.value.dtype) and not one.value.ndim]
    apart = {one.record for one, two in scores if not np.isclose(two.value, one.value, tolerance, 0)}
    tied = {one.record for one, two in scores if one.value != two.value} - apart
    found = [Difference(0.0, 0.0)]
    for pairs in fields.values():
        floats = [(one.value, two.value) for one, two in pairs if is_float(one.value.dtype)]
        exact = [(one, two) for one, two in pairs if not is_float(one.value.dtype)]
        # Another label with nearly the same score was as likely as the one that it replaces. Ties are few.
        ties = [at for at, (one, two) in enumerate(exact) if one.record in tied and _is_another_label(one, two)]
        excused = set(ties[: max(_LEAST_TIES, int(_MOST_TIED * len(exact)))])
        values = [(one.value, (one if at in excused else two).value) for at, (one, two) in enumerate(exact)]
        found += [_compared(floats), min(_compared(values), _as_amounts(values), key=lambda each: each[1])]
    return max(found, key=lambda each: each.least_tolerance)._replace(error=max(each.error for each in found))


def _is_another_label(one: Leaf, two: Leaf) -> bool:
    return one.value.ndim == two.value.ndim == 0 and one.value.item() != two.value.item()


def _compared(pairs: list[tuple[np.ndarray, np.ndarray]]) -> Difference:
    output = compare_output("", pairs, derived=True) if pairs else None
    return Difference(output.error, output.least_tolerance, output.fault) if output else Difference(0.0, 0.0)


def _as_amounts(pairs: list[tuple[np.ndarray, np.ndarray]]) -> Difference:
    if not all(one.dtype in _SIGNALS and one.dtype == two.dtype for one, two in pairs):
        return Difference(math.inf, math.inf)
    return _compared([(one.astype(np.float32), two.astype(np.float32)) for one, two in pairs])

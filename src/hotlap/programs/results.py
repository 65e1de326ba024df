"""How far one result of a whole program is from another, whatever it is made of."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from hotlap.measure.difference import compare_output
from hotlap.model.signature import is_float

_DEEPEST = 16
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
    return list(_leaves(result, (), 0, iter(range(1, 1 << 62)), ()))


def finished(result: Any, depth: int = 0) -> Any:
    """A generator has done none of its work yet."""
    if isinstance(result, Iterator):
        return [finished(each, depth + 1) for each in result]
    if depth < 2 and type(result) in (list, tuple) and any(isinstance(each, Iterator) for each in result[:64]):
        return [finished(each, depth + 1) for each in result]
    return result


def _leaves(value: Any, field: tuple[Any, ...], record: int, numbers: Iterator[int], path: Any) -> Iterator[Leaf]:
    if value is None or id(value) in path or len(path) > _DEEPEST or callable(value):
        return
    if isinstance(value, str | bytes | bool | int | float | complex | np.generic):
        yield Leaf(
            field, record, np.array(repr(value), object) if isinstance(value, str | bytes | int) else np.array(value)
        )
        return
    if (array := _as_array(value)) is not None:
        yield Leaf(field, record, array)
        return
    if (parts := _parts(value)) is None:
        if type(value).__eq__ is not object.__eq__:  # a date, a path or the like
            yield Leaf(field, record, np.array(repr(value), object))
        return
    record = next(numbers)
    for key, part in parts:
        yield from _leaves(part, (*field, key), record, numbers, (*path, id(value)))


def _as_array(value: Any) -> np.ndarray | None:
    if type(value).__module__.partition(".")[0] == "torch" or hasattr(value, "__torch_function__"):
        from hotlap.model.pytorch.tensors import to_array

        return to_array(value.detach().to_dense()).copy() if hasattr(value, "detach") else None
    if isinstance(value, list | tuple):
        return np.array(value) if value and all(type(each) is float for each in value) else None
    if hasattr(value, "toarray"):  # SciPy's sparse matrices
        return np.array(value.toarray())
    is_array = hasattr(value, "__array__") or hasattr(value, "__array_interface__")
    if not is_array or hasattr(value, "columns") or isinstance(value, Mapping):
        return None
    array = np.array(value)
    return None if array.dtype.kind == "O" else array


def _parts(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return list(value.items())
    if hasattr(value, "columns"):  # a data frame
        return [(str(name), value[name]) for name in value.columns]
    if isinstance(value, tuple):
        return list(enumerate(value))
    if isinstance(value, Set):
        return [(None, each) for each in sorted(value, key=repr)]
    if isinstance(value, list | Iterator):
        return [(None, each) for each in value]
    if hasattr(value, "__array__"):
        return [(None, each) for each in np.ravel(value).tolist()]
    if dataclasses.is_dataclass(value):
        return [(each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value)]
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()) if name[:2] != "__"]
    if type(value).__eq__ is not object.__eq__ and not hasattr(value, "__dict__"):
        return None
    return [*getattr(value, "__dict__", {}).items(), *((name, getattr(value, name, None)) for name in slots)] or None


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
    tied = {one.record for one, _ in scores} - apart
    found = [Difference(0.0, 0.0)]
    for pairs in fields.values():
        floats = [(one.value, two.value) for one, two in pairs if is_float(one.value.dtype)]
        exact = [(one, two) for one, two in pairs if not is_float(one.value.dtype)]
        # Another label with the same score was as likely as the one that it replaces.
        values = [(one.value, (one if one.record in tied and not one.value.ndim else two).value) for one, two in exact]
        found += [_compared(floats), min(_compared(values), _as_amounts(values), key=lambda each: each[1])]
    return max(found, key=lambda each: each.least_tolerance)._replace(error=max(each.error for each in found))


def _compared(pairs: list[tuple[np.ndarray, np.ndarray]]) -> Difference:
    output = compare_output("", pairs, derived=True) if pairs else None
    return Difference(output.error, output.least_tolerance, output.fault) if output else Difference(0.0, 0.0)


def _as_amounts(pairs: list[tuple[np.ndarray, np.ndarray]]) -> Difference:
    if not all(one.dtype in _SIGNALS and one.dtype == two.dtype for one, two in pairs):
        return Difference(math.inf, math.inf)
    return _compared([(one.astype(np.float32), two.astype(np.float32)) for one, two in pairs])

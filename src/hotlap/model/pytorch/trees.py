"""Nested arguments and results as a flat list of tensors, and the tree that puts them together again.

torch's pytree covers only registered types and cannot be stored without them; a drop-in must rebuild any dataclass
or result object, in a process that may not have its class.
"""

import abc
import dataclasses
import enum
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

MAX_DEPTH = 16
PLAIN_TYPES = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)
NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_TRACED_NUMBERS = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


class Mismatch(Exception):
    """A value does not have the structure that was recorded. The message says where."""


class Concealed(abc.ABC):
    """A constant of which a plan keeps no readable copy."""

    __slots__ = ()  # or `describe` would look inside

    @abc.abstractmethod
    def matches(self, value: Any) -> bool: ...

    @abc.abstractmethod
    def get(self) -> Any:
        """The constant, once a call has shown it. Until then this object, which matches itself."""


class Tree(NamedTuple):
    """`kind` is tensor, number (a Python number that is computed), constant, sequence, mapping or object."""

    kind: str
    cls: Any = None
    value: Any = None
    keys: tuple[Any, ...] = ()
    children: tuple["Tree", ...] = ()


TENSOR = Tree("tensor")


def is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind not in "OSU")


def describe(value: Any, depth: int = 0) -> Tree:
    """The tree of a value. Whatever is neither a tensor nor a container counts as a constant."""
    if is_array(value):
        return TENSOR
    kind = _container_kind(value) if depth < MAX_DEPTH else None
    if kind is None:
        return Tree("constant", type(value), value)
    parts = _parts(kind, value)
    return Tree(kind, type(value), None, tuple(parts), tuple(describe(part, depth + 1) for part in parts.values()))


def _container_kind(value: Any) -> str | None:
    if isinstance(value, tuple | list):
        return "sequence"
    if isinstance(value, Mapping):
        return "mapping"
    if isinstance(value, (*PLAIN_TYPES, enum.Enum)) or callable(value) or type(value).__module__ == "builtins":
        return None
    return "object" if dataclasses.is_dataclass(value) or getattr(value, "__dict__", None) else None


def _parts(kind: str, value: Any) -> dict[Any, Any]:
    if kind == "sequence":
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if kind == "mapping":
        return dict(value.items())
    if hasattr(value, "__dict__"):
        return dict(vars(value))
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def same_constant(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, Concealed):
        return one.matches(other)
    if type(one) is not type(other):
        return False
    try:
        return bool(one == other)
    except (ValueError, RuntimeError):
        return False


def gather(tree: Tree, value: Any, leaves: list[Any], where: str) -> None:
    """Append the value's tensors and computed numbers to `leaves`, or raise Mismatch."""
    kind = tree.kind
    if kind == "tensor":
        if not isinstance(value, torch.Tensor | np.ndarray):
            raise Mismatch(f"{where} is {_shown(value)}, not a tensor")
        leaves.append(value)
    elif kind == "number":
        if not isinstance(value, (tree.cls, *_TRACED_NUMBERS)):
            raise Mismatch(f"{where} is {_shown(value)}, not a {tree.cls.__name__}")
        dtype = NUMBER_DTYPES[tree.cls]
        leaves.append(value.to(dtype) if isinstance(value, torch.Tensor) else torch.scalar_tensor(value, dtype=dtype))
    elif kind == "constant":
        if not same_constant(tree.value, value):
            raise Mismatch(f"{where} is not the constant that it was in the samples")
    else:
        # By name: a class that travelled to a worker, or was defined again in a notebook, is another object.
        if type(value).__name__ != tree.cls.__name__:
            raise Mismatch(f"{where} is {_shown(value)}, not a {tree.cls.__name__}")
        parts = _parts(kind, value)
        if tuple(parts) != tree.keys:
            raise Mismatch(f"{where} holds {list(parts)}, not {list(tree.keys)}")
        for key, child in zip(tree.keys, tree.children, strict=True):
            gather(child, parts[key], leaves, f"{where}.{key}")


def _shown(value: Any) -> str:
    """Never the value itself: these messages reach reports."""
    return "None" if value is None else f"a {type(value).__name__}"


def tensors_in(value: Any) -> list[Any]:
    leaves: list[Any] = []
    gather(describe(value), value, leaves, "")
    return leaves


def rebuild(tree: Tree, leaves: Iterator[Any]) -> Any:
    """The inverse of `gather`."""
    kind, cls = tree.kind, tree.cls
    if kind == "tensor":
        return next(leaves)
    if kind == "number":
        return cls(next(leaves).item())
    if kind == "constant":
        return tree.value.get() if isinstance(tree.value, Concealed) else tree.value
    parts = [rebuild(child, leaves) for child in tree.children]
    if kind == "sequence":
        return cls._make(parts) if hasattr(cls, "_make") else cls(parts)
    if kind == "mapping":
        if dataclasses.is_dataclass(cls):  # Hugging Face outputs are both
            return tree.cls(**dict(zip(tree.keys, parts, strict=True)))
        mapping = cls()
        for key, part in zip(tree.keys, parts, strict=True):
            mapping[key] = part
        return mapping
    # Not through __init__: the fields already hold whatever it made of its arguments.
    instance = object.__new__(cls)
    for key, part in zip(tree.keys, parts, strict=True):
        object.__setattr__(instance, key, part)
    return instance


def map_tensors(convert: Callable[[Any], Any], value: Any) -> Any:
    """The value with each tensor converted; the very same value if that changed none."""
    if is_array(value):
        return convert(value)
    tree = describe(value)
    leaves: list[Any] = []
    gather(tree, value, leaves, "")
    converted = [convert(leaf) for leaf in leaves]
    if all(new is old for new, old in zip(converted, leaves, strict=True)):
        return value
    return rebuild(tree, iter(converted))


def merge(one: Tree, other: Tree) -> Tree:
    """The tree that covers two results, in which numbers that differ are computed. Raises Mismatch if none does."""
    if one.cls in NUMBER_DTYPES and one.cls is other.cls:
        return one if one == other else Tree("number", one.cls)
    if one.kind != other.kind or one.cls is not other.cls or one.keys != other.keys:
        raise Mismatch("its structure differs from call to call")
    if not same_constant(one.value, other.value):
        raise Mismatch(f"it holds {_shown(one.value)} that differs from call to call")
    return one._replace(children=tuple(map(merge, one.children, other.children)))


def nodes(tree: Tree) -> Iterator[Tree]:
    yield tree
    for child in tree.children:
        yield from nodes(child)


def leaf_paths(tree: Tree, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    if tree.kind in ("tensor", "number"):
        yield path
    for key, child in zip(tree.keys, tree.children, strict=True):
        yield from leaf_paths(child, (*path, key))

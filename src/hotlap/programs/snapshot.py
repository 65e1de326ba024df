"""Telling, in microseconds, whether a module is still the one that was tuned."""

import contextlib
import operator
import types
from typing import Any

import torch

from hotlap.model.pytorch.fingerprint import packages_of
from hotlap.model.pytorch.holdings import Holdings
from hotlap.model.pytorch.writes import WriteWatch, address_of
from hotlap.programs.site import Override
from hotlap.system.objects import is_installed

_MISSING = object()
_version = operator.attrgetter("_version")


def is_models_own(hook: Any, module: torch.nn.Module) -> bool:
    """A hook that comes with the model's library, as weight norm does. Any other wants to see the calls."""
    home = getattr(hook, "__module__", None) or ""
    return is_installed(home) and home.partition(".")[0] in {"torch", *packages_of(module)}


class Snapshot:
    """Its layers, weights, hooks, attributes and globals. Its own hooks run around `forward`, so may change."""

    def __init__(self, module: torch.nn.Module, may_train: bool = True, ignored: frozenset[str] = frozenset()) -> None:
        """Unless it `may_train`, it holds only in eval mode."""
        self._module, self._held = module, Holdings(module, Override, ignored)
        self.tensors, self._tables = self._held.tensors, self._held.tables
        self._copies, self._large_copies = _copies(self._tables), _copies(self._held.large_and_read)
        self._follow_eval = {id(vars(layer)) for layer in module.modules()}
        for table, copy in zip(self._tables, self._copies, strict=True):
            if not may_train and id(table) in self._follow_eval and "training" in copy:
                copy["training"] = False
        self._counted = [each for each in self.tensors if not each.is_inference()]
        self._plain = [each for each in self.tensors if _is_plain(each)]
        self._marks, self._read = self._read_marks(), [read() for read in self._held.readers]
        in_memory = [each for each in self._plain if each.is_cpu and each.numel()]
        self._writes = WriteWatch([*(each for each in self._held.arrays if each.nbytes), *in_memory])

    def _read_marks(self) -> list[Any]:
        places = (map(ask, self._plain) for ask in (address_of, torch.Tensor.numel, torch.Tensor.stride))
        return [*map(_version, self._counted), *map(len, self._held.large.values()), *map(list, places)]

    def holds(self) -> bool:
        now = list(map(operator.call, self._held.readers))
        return (
            (_are_equal(self._tables, self._copies) or self.take_in_growth())
            and _are_equal(self._held.large_and_read, self._large_copies)
            and (all(map(operator.is_, now, self._read)) or all(map(_is_same, now, self._read)))
            and self._read_marks() == self._marks  # before the watch, which reads at those addresses
            and self._writes.holds()
        )

    def take_in_growth(self, *, in_its_own_call: bool = False) -> bool:
        """A library may give a model a private cache or a hook of its own at any time. False for any other change."""
        for table, copy in zip(self._tables, self._copies, strict=True):
            if not isinstance(copy, dict):
                if not _is_same(table, copy) and not (len(table) == len(copy) and all(map(_is_same, table, copy))):
                    return False
            elif not all(self._may_stay(table, copy, key, in_its_own_call) for key in {*table, *copy}):
                return False
        self._copies = _copies(self._tables)
        return True

    def _may_stay(self, table: Any, copy: dict[Any, Any], key: Any, in_its_own_call: bool) -> bool:
        now, then = table.get(key, _MISSING), copy.get(key, _MISSING)
        if _is_same(now, then) or key in self._held.ignored:
            return True
        if id(table) in self._held.hooks:
            return is_models_own(now, self._module)
        is_private, owner = str(key).startswith("_"), self._held.owners.get(id(table))
        if then is _MISSING:
            return is_private and (
                isinstance(table, types.MappingProxyType) or (bool(owner) and not hasattr(owner, key))
            )
        if key == "training" and id(table) in self._follow_eval:
            return now is False  # as it was tuned
        # A tensor that a hook computes anew in each call, as weight norm does, follows from the others.
        is_derived = any(getattr(hook, "name", None) == key for hook in table.get("_forward_pre_hooks", {}).values())
        return now is not _MISSING and (is_derived or (in_its_own_call and is_private and then is None))


def _are_equal(tables: list[Any], copies: list[Any]) -> bool:
    try:
        return tables == copies
    except Exception:  # an array was replaced, and has no truth value
        return False


def _copies(tables: list[Any]) -> list[Any]:
    """Of a dict, what it stores. A subclass may make a new object for each lookup, as a registry of layers does."""
    return [dict(dict.items(table)) if isinstance(table, dict) else table.copy() for table in tables]


def _is_same(one: Any, other: Any) -> bool:
    with contextlib.suppress(Exception):
        return one is other or (type(one) is type(other) and not torch.is_tensor(one) and bool(one == other))
    return False


def _is_plain(tensor: torch.Tensor) -> bool:
    """A subclass, such as a quantised weight, may have no memory of its own."""
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_dense and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta) and bool(address_of(tensor))

"""Telling, in microseconds, whether a module is still the one that was tuned."""

import argparse
import contextlib
import ctypes
import functools
import inspect
import operator
import sys
import types
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from hotlap.model.pytorch.fingerprint import packages_of
from hotlap.model.pytorch.reach import is_library, nested_code
from hotlap.programs.site import Override

HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_LAYERS_OWN = {"_modules", "_parameters", "_buffers", *HOOKS}
_BOOKKEEPING = vars(torch.nn.Module()).keys() - _LAYERS_OWN
_MOST_ITEMS = 256  # a larger table is a vocabulary or the like, and would take longer to compare than a call does
_DEEPEST = 6
_PEEKED_BYTES = 32
_MISSING = object()
_NO_STATE = (str, int, float, types.NoneType, Override)
_version, _address = operator.attrgetter("_version"), torch.Tensor.data_ptr


def is_models_own(hook: Any, module: torch.nn.Module) -> bool:
    """A hook that comes with the model's library, as weight norm does. Any other wants to see the calls."""
    home = getattr(hook, "__module__", None) or ""
    parts = Path(getattr(sys.modules.get(home), "__file__", None) or "").parts
    is_installed = "site-packages" in parts or "dist-packages" in parts
    return is_installed and home.partition(".")[0] in {"torch", *packages_of(module)}


class Snapshot:
    """Its layers, weights, hooks, attributes and what those hold. Its own hooks run around `forward`, so may change."""

    def __init__(self, module: torch.nn.Module, may_train: bool = True) -> None:
        """Unless it `may_train`, it holds only in eval mode."""
        self._module, self._seen = module, dict[int, Any]()
        self._tables: list[Any] = []
        self._owners: dict[int, type] = {}  # by the id of an object's attributes
        self._hooks: set[int] = set()
        self._large: list[Any] = []
        self._slots: list[tuple[Any, str]] = []
        self._peeks: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        classes: set[Any] = {type(layer) for layer in module.modules()}
        self._names_read = frozenset().union(*map(_names_read, classes))
        self._visit(module, 0)
        self._copies = _copies(self._tables)
        self._follow_eval = {id(vars(layer)) for layer in module.modules()}
        for table, copy in zip(self._tables, self._copies, strict=True):
            if not may_train and id(table) in self._follow_eval and "training" in copy:
                copy["training"] = False
        self._counted = [each for each in self.tensors if not each.is_inference()]
        self._plain = [each for each in self.tensors if _is_plain(each)]
        # A write through `.data` or NumPy leaves the version alone, so a few values of each tensor are read too.
        self._peeks += [_middle(each) for each in self._plain if each.is_cpu and each.is_contiguous() and each.numel()]
        self._marks, self._peeked, self._slotted = self._read_marks(), b"".join(self._peeks), self._read_slots()

    def _visit(self, value: Any, depth: int) -> None:
        if id(value) in self._seen or depth > _DEEPEST or isinstance(value, _NO_STATE):
            return
        self._seen[id(value)] = value
        parts: Any = ()
        if isinstance(value, torch.Tensor):
            self.tensors += [] if is_lazy(value) else [value]
        elif isinstance(value, torch.nn.Module):
            self._visit_layer(value)
        elif isinstance(value, np.ndarray):
            if value.flags.c_contiguous and value.dtype.kind in "biufc":
                self._peeks.append(value.ravel()[max(0, value.size - _MOST_ITEMS) // 2 :][:_MOST_ITEMS])
        elif isinstance(value, dict | list | set | deque) and len(value) > _MOST_ITEMS:
            self._large.append(value)
        elif isinstance(value, dict | list | set | deque | tuple):
            self._tables += [] if isinstance(value, tuple) else [value]
            parts = value.values() if isinstance(value, dict) else value
        elif isinstance(value, types.SimpleNamespace | argparse.Namespace) or not is_library(type(value)):
            slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()) if name[:2] != "__"]
            self._slots += [(value, name) for name in slots]
            parts = [*self._attributes(value).values(), *(getattr(value, name, None) for name in slots)]
        for part in list(parts):
            self._visit(part, depth + 1)

    def _attributes(self, value: Any) -> dict[str, Any]:
        if not isinstance(attributes := getattr(value, "__dict__", None), dict):
            return {}
        self._tables.append(attributes)
        self._owners[id(attributes)] = type(value)
        return attributes

    def _visit_layer(self, layer: torch.nn.Module) -> None:
        for name, value in list(self._attributes(layer).items()):
            if name in _BOOKKEEPING or (layer is self._module and name in HOOKS):
                continue
            if name in _LAYERS_OWN and isinstance(value, dict):
                self._tables.append(value)
                self._hooks |= {id(value)} if name in HOOKS else set()
            # What no method reads, such as the program that owns it, may change as it likes.
            elif name in self._names_read or torch.is_tensor(value):
                self._visit(value, 1)
        for part in (*layer.children(), *layer.parameters(recurse=False), *layer.buffers(recurse=False)):
            self._visit(part, 0)
        for cls in type(layer).__mro__:
            if not is_library(cls) and id(cls) not in self._seen:
                self._seen[id(cls)] = cls
                self._tables.append(vars(cls))

    def _read_marks(self) -> list[int]:
        return [*map(_version, self._counted), *map(_address, self._plain), *map(len, self._large)]

    def _read_slots(self) -> list[Any]:
        return [getattr(owner, name, None) for owner, name in self._slots]

    def holds(self) -> bool:
        try:
            same = self._tables == self._copies
        except Exception:  # an array was replaced, and has no truth value
            same = False
        return (
            (same or self.take_in_growth())
            and self._read_marks() == self._marks  # before the peeks, which read at those addresses
            and b"".join(self._peeks) == self._peeked
            and all(map(_is_same, self._read_slots(), self._slotted))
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
        if _is_same(now, then):
            return True
        if id(table) in self._hooks:
            return is_models_own(now, self._module)
        is_private, owner = str(key).startswith("_"), self._owners.get(id(table))
        if then is _MISSING:
            return is_private and (
                isinstance(table, types.MappingProxyType) or (bool(owner) and not hasattr(owner, key))
            )
        if key == "training" and id(table) in self._follow_eval:
            return now is False  # as it was tuned
        # A tensor that a hook computes anew in each call, as weight norm does, follows from the others.
        is_derived = any(getattr(hook, "name", None) == key for hook in table.get("_forward_pre_hooks", {}).values())
        return now is not _MISSING and (is_derived or (in_its_own_call and is_private and then is None))


@functools.lru_cache(4096)
def _names_read(cls: Any) -> frozenset[str]:
    """The attributes that its methods name, once it is built."""
    members = [each for owner in cls.__mro__ for name, each in vars(owner).items() if name != "__init__"]
    names: set[str] = set()
    for member in members:
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if isinstance(function, types.FunctionType):
            for code in (function.__code__, getattr(inspect.unwrap(function), "__code__", function.__code__)):
                for each in nested_code(code):  # a constant may be given to getattr
                    names.update(each.co_names, (text for text in each.co_consts if isinstance(text, str)))
    return frozenset(names)


def _copies(tables: list[Any]) -> list[Any]:
    return [dict(table) if isinstance(table, dict | types.MappingProxyType) else table.copy() for table in tables]


def _is_same(one: Any, other: Any) -> bool:
    with contextlib.suppress(Exception):
        return one is other or (type(one) is type(other) and not torch.is_tensor(one) and bool(one == other))
    return False


def _is_plain(tensor: torch.Tensor) -> bool:
    """A subclass, such as a quantised weight, may have no memory of its own."""
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_dense and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta) and bool(tensor.data_ptr())


def _middle(tensor: torch.Tensor) -> Any:
    count = min(_PEEKED_BYTES, tensor.nbytes)
    return (ctypes.c_char * count).from_address(tensor.data_ptr() + (tensor.nbytes - count) // 2)

"""Telling, in microseconds, whether a module is still the one that was tuned."""

import ctypes
import operator
import sys
from pathlib import Path
from typing import Any

import torch

from hotlap.model.pytorch.fingerprint import packages_of

HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BOOKKEEPING = vars(torch.nn.Module()).keys() - {"_modules", "_parameters", "_buffers", *HOOKS}
_MOST_ITEMS = 256  # a larger table is a vocabulary or the like, and would take longer to compare than a call does
_PEEKED_BYTES = 32
_version, _address = operator.attrgetter("_version"), torch.Tensor.data_ptr


def is_models_own(hook: Any, module: torch.nn.Module) -> bool:
    """A hook that comes with the model's library, as weight norm does. Any other wants to see the calls."""
    home = getattr(hook, "__module__", None) or ""
    parts = Path(getattr(sys.modules.get(home), "__file__", None) or "").parts
    is_installed = "site-packages" in parts or "dist-packages" in parts
    return is_installed and home.partition(".")[0] in {"torch", *packages_of(module)}


class Snapshot:
    """Its layers, weights, attributes and hooks. Its own hooks are left out, since they run around `forward`."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        tables: dict[int, Any] = {}
        self._hooks: set[int] = set()
        for layer in module.modules():
            tables[id(vars(layer))] = vars(layer)
            for name, value in vars(layer).items():
                if name in _BOOKKEEPING or (layer is module and name in HOOKS):
                    continue
                self._hooks |= {id(value)} if name in HOOKS else set()
                is_settings = not (callable(value) or torch.is_tensor(value)) and hasattr(value, "__dict__")
                table = value if isinstance(value, dict | list) else vars(value) if is_settings else None
                if isinstance(table, dict | list) and (len(table) <= _MOST_ITEMS or name[:1] == "_"):
                    tables[id(table)] = table
        self._tables = list(tables.values())
        self._copies = _copies(self._tables)
        held = (each for table in self._tables for each in (table.values() if isinstance(table, dict) else table))
        every = {id(each): each for each in (*module.parameters(), *module.buffers(), *filter(torch.is_tensor, held))}
        self._dense = [each for each in every.values() if torch._C._has_storage(each) and not each.is_nested]
        self._counted = [each for each in every.values() if not each.is_inference()]
        self._addresses, self._versions = [*map(_address, self._dense)], [*map(_version, self._counted)]
        # A write through `.data` or NumPy leaves the version alone, so a few values of each tensor are read too.
        self._peeks = [_middle(each) for each in self._dense if each.is_cpu and each.is_contiguous() and each.numel()]
        self._peeked = b"".join(self._peeks)

    def holds(self) -> bool:
        try:
            same = self._tables == self._copies
        except Exception:  # an array was replaced, and has no truth value
            same = False
        return (
            (same or self._has_only_grown())
            and [*map(_version, self._counted)] == self._versions
            and [*map(_address, self._dense)] == self._addresses  # before the peeks, which read at those addresses
            and b"".join(self._peeks) == self._peeked
        )

    def _has_only_grown(self) -> bool:
        """A library may give a model a private cache or a hook of its own at any call."""
        for table, copy in zip(self._tables, self._copies, strict=True):
            if isinstance(table, list):
                if len(table) != len(copy) or not all(map(_is_same, table, copy)):
                    return False
            elif not all(self._may_stay(table, copy, key) for key in {*table, *copy}):
                return False
        self._copies = _copies(self._tables)
        return True

    def _may_stay(self, table: dict[Any, Any], copy: dict[Any, Any], key: Any) -> bool:
        if id(table) in self._hooks:
            return _is_same(table.get(key), copy.get(key)) or is_models_own(table.get(key), self._module)
        if key not in copy:
            return str(key).startswith("_")
        if key in table and _is_same(table[key], copy[key]):
            return True
        # A tensor that a hook computes anew in each call, as weight norm does, follows from the others.
        hooks = table.get("_forward_pre_hooks", {}).values()
        return key in table and any(getattr(hook, "name", None) == key for hook in hooks)


def _copies(tables: list[Any]) -> list[Any]:
    return [dict(table) if isinstance(table, dict) else list(table) for table in tables]


def _is_same(one: Any, other: Any) -> bool:
    try:
        return one is other or (type(one) is type(other) and not torch.is_tensor(one) and bool(one == other))
    except Exception:
        return False


def _middle(tensor: torch.Tensor) -> Any:
    count = min(_PEEKED_BYTES, tensor.nbytes)
    return (ctypes.c_char * count).from_address(tensor.data_ptr() + (tensor.nbytes - count) // 2)

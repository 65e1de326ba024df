"""Everything that a module's answers can depend on: what it holds, and what its code reads from elsewhere."""

import argparse
import functools
import inspect
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from hotlap.model.pytorch.outer_names import Reader, is_users_own, names_in, outer_readers, wrapped_by
from hotlap.model.pytorch.reach import is_library
from hotlap.system.objects import slot_names

HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_LAYERS_OWN = {"_modules", "_parameters", "_buffers", *HOOKS}
_BOOKKEEPING = vars(torch.nn.Module()).keys() - _LAYERS_OWN
_MOST_ITEMS = 256  # a larger table may be a vocabulary, and is worth comparing only if a call can read it
_DEEPEST = 6
_NO_STATE = (str, bytes, int, float, types.NoneType, types.ModuleType)
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial, staticmethod, classmethod, property)
_FUNCTIONS_PARTS = ("__func__", "__self__", "fget", "func", "args", "keywords")
_ALWAYS = "forward"
_UNNAMED = ("call", "getattr", "getattribute", "getitem", "iter", "len", "contains", "bool", "enter", "mul", "rmul")


class Holdings:
    def __init__(self, module: torch.nn.Module, stand_in: type, ignored: frozenset[str]) -> None:
        """Of a `stand_in` for a method, only what it wraps counts. Attributes may be `ignored` by name."""
        self.tensors: list[torch.Tensor] = []
        self.arrays: list[np.ndarray] = []
        self.tables: list[Any] = []
        """Containers, and the attributes of objects and classes."""
        self.owners: dict[int, type] = {}
        """By the id of an object's attributes."""
        self.hooks: set[int] = set()
        self.large: dict[int, Any] = {}
        self.large_and_read: list[Any] = []
        self.readers: list[Reader] = []
        """Of slots, globals and the like."""
        self._module, self._stand_in, self._seen = module, stand_in, dict[int, Any]()
        self._classes: set[type] = set()
        self.ignored = ignored
        classes: set[Any] = {type(layer) for layer in module.modules()}
        self._named_by_methods = frozenset().union(*map(_named_by_methods, classes))
        self._named_in_calls = {_ALWAYS, *(f"__{name}__" for name in _UNNAMED)}
        self._until_named: dict[str, list[tuple[Any, int, str]]] = {}
        self._queue = deque[tuple[Any, int, str]]([(module, 0, _ALWAYS)])
        while self._queue:
            self._visit(*self._queue.popleft())

    def _add(self, values: Iterable[Any], depth: int, name: str = _ALWAYS) -> None:
        """`name` is that of the attribute that leads to them."""
        if depth <= _DEEPEST:
            self._queue.extend((value, depth, name) for value in list(values) if not isinstance(value, _NO_STATE))

    def _add_once_named(self, value: Any, depth: int, name: str) -> None:
        if name in self._named_in_calls:
            self._add([value], depth, name)
        elif not isinstance(value, _NO_STATE):
            self._until_named.setdefault(name, []).append((value, depth, name))

    def _visit(self, value: Any, depth: int, name: str) -> None:
        if id(value) in self._seen:
            return
        is_table = isinstance(value, dict | list | set | deque)
        is_large = is_table and len(value) > _MOST_ITEMS
        if is_large and name not in self._named_in_calls:
            self.large[id(value)] = value
            return self._add_once_named(value, depth, name)
        if isinstance(value, _FUNCTIONS) and name not in self._named_in_calls:
            return self._add_once_named(value, depth, name)
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            self.tensors += [] if is_lazy(value) else [value]
        elif isinstance(value, torch.nn.Module):
            self._visit_layer(value)
        elif isinstance(value, np.ndarray):
            # A file that is open for reading alone may be far larger than memory.
            self.arrays += [value] if value.flags.writeable or not isinstance(value, np.memmap) else []
        elif is_table or isinstance(value, tuple):
            (self.large_and_read if is_large else self.tables).extend([value] * is_table)
            self._add(value.values() if isinstance(value, dict) else value, depth + 1, name)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, self._stand_in) or type(value) is functools._lru_cache_wrapper:
            self._add([vars(value)["__wrapped__"]], depth, name)
        elif isinstance(value, _FUNCTIONS):
            self._add((getattr(value, part, None) for part in _FUNCTIONS_PARTS), 1)
        elif isinstance(value, type):
            if is_users_own(value.__module__):
                self._visit_class(value)
                self._add([inspect.getattr_static(value, "__init__")], 1)
        elif isinstance(value, types.SimpleNamespace | argparse.Namespace) or not is_library(type(value)):
            slots = {name: functools.partial(getattr, value, name, None) for name in slot_names(value)}
            self.readers += slots.values()
            for key, part in [*self._attributes(value).items(), *((key, read()) for key, read in slots.items())]:
                self._add([part], depth + 1, key)
            self._visit_class(type(value))

    def _attributes(self, value: Any) -> dict[str, Any]:
        if not isinstance(attributes := getattr(value, "__dict__", None), dict):
            return {}
        self.tables.append(attributes)
        self.owners[id(attributes)] = type(value)
        return attributes

    def _visit_layer(self, layer: torch.nn.Module) -> None:
        for name, value in list(self._attributes(layer).items()):
            if name in _BOOKKEEPING or name in self.ignored or (layer is self._module and name in HOOKS):
                continue
            if name in _LAYERS_OWN and isinstance(value, dict):
                self.tables.append(value)
                self.hooks |= {id(value)} if name in HOOKS else set()
            elif name in self._named_by_methods or torch.is_tensor(value):
                self._add([value], 1, name)
            else:  # what no code reads, such as the program that owns it, may change as it likes
                self._add_once_named(value, 1, name)
        self._add((*layer.children(), *layer.parameters(recurse=False), *layer.buffers(recurse=False)), 0)
        self._visit_class(type(layer))

    def _visit_class(self, kind: type) -> None:
        for cls in kind.__mro__:
            # torch's own layers call what they were given, as a TransformerEncoderLayer does its activation.
            if (
                cls in self._classes
                or cls is torch.nn.Module
                or (is_library(cls) and not issubclass(cls, torch.nn.Module))
            ):
                continue
            self._classes.add(cls)
            is_own = is_users_own(cls.__module__)
            self.tables += [vars(cls)] if is_own or (issubclass(kind, torch.nn.Module) and not is_library(cls)) else []
            for name, member in list(vars(cls).items()):
                if name != "__init__" and (is_own or isinstance(member, _FUNCTIONS)):
                    self._add_once_named(member, 1, name)

    def _visit_function(self, function: types.FunctionType) -> None:
        self._add([getattr(function, "__wrapped__", None), *wrapped_by(function)], 1)
        home = function.__globals__.get("__name__", "")  # a decorator copies `__module__`
        for name in names_in(function.__code__) - self._named_in_calls:
            self._named_in_calls.add(name)
            self._queue.extend(self._until_named.pop(name, ()))
        if is_users_own(home):  # a library's globals are its caches and registries
            readers = outer_readers(function)
            self.readers += readers
            self._add((read() for read in readers), 1)


@functools.lru_cache(4096)
def _named_by_methods(cls: Any) -> frozenset[str]:
    """The attributes that its methods name, once it is built."""
    members = [each for owner in cls.__mro__ for name, each in vars(owner).items() if name != "__init__"]
    names: set[str] = set()
    for member in members:
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if isinstance(function, types.FunctionType):
            for code in (function.__code__, getattr(inspect.unwrap(function), "__code__", function.__code__)):
                names |= names_in(code)
    return frozenset(names)

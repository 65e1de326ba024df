"""The code and the plain constants that a module's `forward` can reach, found by the names in its code."""

import functools
import hashlib
import inspect
import itertools
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch

from hotlap.system.files import json_digest

_MAX_DEPTH = 3  # objects and containers within one another
_MAX_ITEMS = 256  # of one container, which may be a vocabulary


def is_library(thing: Any) -> bool:
    name = thing.__name__ if isinstance(thing, types.ModuleType) else getattr(thing, "__module__", None) or ""
    return name.partition(".")[0] in ("torch", "numpy", *sys.stdlib_module_names)


class Reach:
    """A run shows only the branches that it takes. These are the thresholds and switches that choose among them."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.constants: list[Any] = []
        self._code = hashlib.sha256()
        self._seen: set[tuple[int, int]] = set()
        for layer in module.modules():
            hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
            for function in (inspect.getattr_static(layer, "forward", None), *hooks):
                self._visit(function, layer, (), 0)

    @property
    def code_digest(self) -> str:
        """It differs between versions of Python."""
        return json_digest([self._code.hexdigest(), repr(self.constants)])

    @property
    def constants_digest(self) -> str:
        return json_digest(sorted({repr(constant) for constant in self.constants}))

    def _visit(self, value: Any, owner: Any, names: Collection[str], depth: int) -> None:
        """`owner` is what `self` means in the value, and `names` are the attributes that may be read from it."""
        if type(value) in (bool, int, float, str, bytes):
            self.constants.append(value)
        elif isinstance(value, types.FunctionType):
            self._function(value, owner)
        elif isinstance(value, types.MethodType):
            self._visit(value.__func__, value.__self__, names, depth)
        elif depth < _MAX_DEPTH:
            for holder, part in itertools.islice(_parts(value, owner, names), _MAX_ITEMS):
                self._visit(part, holder, names, depth + 1)

    def _function(self, function: types.FunctionType, owner: Any) -> None:
        if (id(function), id(owner)) in self._seen:
            return
        self._seen.add((id(function), id(owner)))
        self._visit(getattr(function, "__wrapped__", None), owner, (), 0)
        if is_library(function):
            return
        codes = list(nested_code(function.__code__))
        names = list(dict.fromkeys(name for code in codes for name in code.co_names))
        for code in codes:
            self._code.update(code.co_code)
        literals = [constant for code in codes for constant in code.co_consts]
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        for value in (*literals, *cells, function.__defaults__, function.__kwdefaults__):
            self._visit(value, owner, names, 0)
        for name in names:
            self._visit(function.__globals__.get(name), None, names, 0)
            self._visit(_attribute(owner, name), owner, names, 0)
            for cls in type(owner).__mro__[1:] if name == function.__name__ else ():  # through super()
                self._visit(vars(cls).get(name), owner, names, 0)


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def _attribute(owner: Any, name: str) -> Any:
    """Without running any property."""
    layers = owner._modules if isinstance(owner, torch.nn.Module) else {}
    return layers[name] if name in layers else inspect.getattr_static(owner, name, None)


def _parts(value: Any, owner: Any, names: Collection[str]) -> Iterator[tuple[Any, Any]]:
    """What a value holds, each with its owner."""
    parts: Any
    if isinstance(value, staticmethod | classmethod | property):
        parts = [value.fget if isinstance(value, property) else value.__func__]
    elif isinstance(value, functools.partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, set | frozenset):
        parts = sorted(value, key=repr)
    elif isinstance(value, tuple | list | torch.nn.ModuleDict | torch.nn.ParameterDict):
        parts = value
    elif isinstance(value, dict | types.MappingProxyType):
        parts = itertools.chain.from_iterable(value.items())
    elif isinstance(value, types.SimpleNamespace) or not (
        value is None or is_library(value if isinstance(value, type | types.ModuleType) else type(value))
    ):
        return ((value, part) for name in (*names, "__call__") if (part := _attribute(value, name)) is not None)
    else:
        parts = ()
    return ((owner, part) for part in parts)

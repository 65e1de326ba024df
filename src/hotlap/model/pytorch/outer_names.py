"""What a function reads from outside itself: globals, other modules' attributes and its closure."""

import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from hotlap.model.pytorch.reach import is_library, nested_code
from hotlap.system.objects import is_installed

Reader = Callable[[], Any]


def is_users_own(module_name: str) -> bool:
    return module_name.partition(".")[0] not in ("torch", "numpy", "hotlap", *sys.stdlib_module_names) and (
        not is_installed(module_name)
    )


@functools.lru_cache(16384)
def names_in(code: types.CodeType) -> frozenset[str]:
    """With its texts, since one may be given to getattr."""
    every = (name for each in nested_code(code) for name in (*each.co_names, *each.co_consts))
    return frozenset(name for name in every if isinstance(name, str))


def outer_readers(function: types.FunctionType) -> list[Reader]:
    """Each gives the present value of one such name."""
    names, imports = _loaded(function.__code__)
    readers: list[Reader] = [functools.partial(function.__globals__.get, name) for name in names]
    readers += [functools.partial(_content, cell) for cell in function.__closure__ or ()]
    readers += [functools.partial(getattr, function, name) for name in ("__code__", "__defaults__", "__kwdefaults__")]
    imported = [sys.modules.get(name) for each in imports for name in _meanings(each, function)]
    modules, seen = [*imported, *(read() for read in readers)], set()
    for module in modules:  # it grows, for `package.settings.SCALE`
        if inspect.ismodule(module) and module not in seen and not is_library(module):
            seen.add(module)
            for name in names_in(function.__code__) & vars(module).keys():
                readers.append(functools.partial(vars(module).get, name))
                modules.append(vars(module)[name])
    return readers


def wrapped_by(function: types.FunctionType) -> list[Any]:
    """The functions that a library's decorator may be hiding."""
    return list(filter(inspect.isfunction, map(_content, function.__closure__ or ())))


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _meanings(name: str, function: types.FunctionType) -> Iterator[str]:
    """An import may be relative to any package above the function."""
    yield from (name, name.partition(".")[0])
    package = function.__globals__.get("__package__") or ""
    while package:
        yield f"{package}.{name}".rstrip(".")
        package = package.rpartition(".")[0]


@functools.lru_cache(4096)
def _loaded(code: types.CodeType) -> tuple[set[str], set[str]]:
    """The globals and the imports. `co_names` would mix them with attributes of the same names."""
    steps = [step for each in nested_code(code) for step in dis.get_instructions(each)]
    names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return names, {step.argval for step in steps if step.opname == "IMPORT_NAME"}

"""Finding the modules and sessions that an object holds, without running any of its code."""

import contextlib
import functools
import gc
import itertools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from hotlap.plans.model import Model
from hotlap.programs.site import Site

_MOST_OBJECTS, _MOST_ITEMS = 200_000, 10_000
_CACHED_FUNCTION = type(functools.cache(print))
_LEAVES = (str, bytes, int, float, type(None), type, types.ModuleType, Model)


def find_sites(app: Any) -> list[Site]:
    """Each once, under the shortest expression that reaches it. A module's own layers are among them."""
    sites, seen, waiting = [], {id(app): app}, deque([("app", app)])
    members = functools.cache(_members)
    while waiting:
        name, value = waiting.popleft()
        if site := _site(name, value):
            sites += [site, *_generators(name, value)]
        for step, part in _parts(value, members):
            if id(part) not in seen and not issubclass(type(part), _LEAVES) and len(seen) < _MOST_OBJECTS:
                seen[id(part)] = part
                waiting.append((name + step, part))
    return sites


def _is(value: Any, home: str, name: str) -> bool:
    """A package that is not imported has no instances. `isinstance` would ask a lazy proxy for its class."""
    return home in sys.modules and issubclass(type(value), getattr(sys.modules[home], name))


def _site(name: str, value: Any) -> Site | None:
    if issubclass(type(value), Model):
        return None
    if _is(value, "torch.nn", "Module"):
        from hotlap.programs.modules import ModuleSite

        return ModuleSite(name, value)
    # By its home, since a program may have replaced the public name.
    if _is(value, "onnxruntime.capi.onnxruntime_inference_collection", "InferenceSession"):
        from hotlap.programs.sessions import SessionSite

        return SessionSite(name, value)
    return None


def _generators(name: str, value: Any) -> list[Site]:
    if not _is(value, "transformers.generation.utils", "GenerationMixin"):
        return []
    from hotlap.programs.generators import GeneratorSite

    return [GeneratorSite(name, value)]


def _members(cls: type) -> list[tuple[str, Any]]:
    """Its slots, and the models that it holds for all its instances."""
    return [
        (name, member)
        for owner in cls.__mro__[:-1]
        for name, member in list(vars(owner).items())
        if (type(member) is types.MemberDescriptorType and "__slots__" in vars(owner)) or _site(name, member)
    ]


def _parts(value: Any, members: Callable[[Any], list[tuple[str, Any]]]) -> Iterator[tuple[str, Any]]:
    cls, attributes = type(value), {}
    with contextlib.suppress(AttributeError, TypeError):
        attributes = dict(object.__getattribute__(value, "__dict__"))
    if _is(value, "torch.nn", "Module"):
        layers = attributes.pop("_modules", None)
        # TorchScript calls its layers without Python, and a change inside torch.compile's would make it compile again.
        if not isinstance(layers, dict) or "_orig_mod" in layers:
            return
        attributes = {**layers, **attributes}
    elif cls is _CACHED_FUNCTION:
        yield from ((f"[{at}]", part) for at, part in enumerate(gc.get_referents(value)) if part is not value.__dict__)
    elif cls is types.FunctionType:
        attributes |= _variables(value)
    elif cls is types.MethodType:
        attributes = {"__self__": value.__self__}
    elif cls is functools.partial:
        attributes = {"func": value.func, "args": value.args, "keywords": value.keywords}
    elif issubclass(cls, dict):
        for at, (key, item) in enumerate(list(itertools.islice(dict.items(value), _MOST_ITEMS))):
            yield f"[{key!r}]" if type(key) in (str, int) else f"[{at}]", item
    elif base := next((each for each in (list, tuple, deque, set, frozenset) if issubclass(cls, each)), None):
        items = list(itertools.islice(base.__iter__(value), _MOST_ITEMS))  # type: ignore[attr-defined]
        yield from ((f"[{at}]", item) for at, item in enumerate(items))
    for name, member in members(cls):
        with contextlib.suppress(AttributeError):
            attributes.setdefault(name, member.__get__(value) if type(member) is types.MemberDescriptorType else member)
    for name, part in attributes.items():
        if not str(name).startswith("__") or name in ("__self__", "__wrapped__"):
            yield f"[{name}]" if str(name).isdigit() else f".{name}", part


def _variables(function: types.FunctionType) -> dict[str, Any]:
    """Those of its surroundings that it names."""

    def names(code: types.CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            yield from names(constant) if isinstance(constant, types.CodeType) else ()

    found = {name: function.__globals__[name] for name in names(function.__code__) if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            found[name] = cell.cell_contents
    return found | {"defaults": function.__defaults__}

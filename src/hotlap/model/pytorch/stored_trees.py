"""Trees as JSON. Classes are stored by name, and one that may not or cannot be used gets a look-alike."""

import collections
import contextlib
import dataclasses
import enum
import importlib
import inspect
import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch

from hotlap.errors import InputError
from hotlap.model.pytorch import concealed
from hotlap.model.pytorch.trees import NUMBER_DTYPES, Concealed, Tree, same_constant

HOW_TO_SHOW_CONSTANTS = "hotlap.load(plan, one_sample, module=your_module)"

_NUMBER_TYPES = {cls.__name__: cls for cls in NUMBER_DTYPES}
_CONTAINERS = (tuple, list, dict, collections.OrderedDict, collections.defaultdict, torch.Size)
_MAKE_NAMED_TUPLE = vars(collections.namedtuple("Any", ()))["_make"].__func__.__code__


@dataclasses.dataclass(frozen=True)
class Access:
    """What the names in a stored tree may reach. By default, only classes that are built without running their code."""

    trusted: bool = False
    """Any class or function, in any submodule of a package that the process has imported."""
    packages: Collection[str] | None = None
    """When the caller gave the module, the packages that define its layers. Their plain classes are allowed too."""


@dataclasses.dataclass(frozen=True)
class Absent:
    """Stands for a constant that a plan could not hold, such as a function."""

    name: str


class _Record(collections.OrderedDict[str, Any]):
    """Reads like a Hugging Face output: by attribute, by key and by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return self.to_tuple()[key] if isinstance(key, int | slice) else super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


class Hidden(Concealed):
    """Known by its digest, until a value with that digest is seen."""

    __slots__ = ("_for_module", "digest", "seen", "type")

    def __init__(self, type: str | None, digest: str | None, for_module: bool) -> None:
        self.type, self.digest, self._for_module = type, digest, for_module
        self.seen: tuple[Any] | None = None

    def matches(self, value: Any) -> bool:
        if isinstance(value, Hidden):
            return value.digest == self.digest
        if self.seen:
            return same_constant(self.seen[0], value)
        if concealed.digest_of(constant_to_json(value)) == self.digest:
            self.seen = (value,)
        return self.seen is not None

    def get(self) -> Any:
        if self.seen is None and self._for_module:  # the module would compute with this object in its place
            raise InputError(
                "A plan does not keep its samples' constant arguments, and the module needs them. Call the model once "
                f"with them, or use {HOW_TO_SHOW_CONSTANTS}."
            )
        return self.seen[0] if self.seen else self


class _Sealed(Concealed):
    """A constant of the result, which the constant arguments unlock."""

    __slots__ = ("_content", "_keys", "_number", "_opened")

    def __init__(self, number: int, content: bytes, keys: list[Hidden]) -> None:
        self._number, self._content, self._keys = number, content, keys
        self._opened: tuple[Any] | None = None

    def matches(self, value: Any) -> bool:
        return (own := self.get()) is not self and same_constant(own, value)

    def get(self) -> Any:
        if self._opened is None and all(key.seen for key in self._keys):
            secrets = [constant_to_json(key.get()) for key in self._keys]
            stored = concealed.unseal(self._number, self._content, secrets)
            self._opened = (TreeReader(Access(), []).default(stored),)
        return self._opened[0] if self._opened else self


def tree_to_json(tree: Tree) -> dict[str, Any]:
    if tree.kind == "tensor":
        return {"kind": "tensor"}
    if tree.kind == "number":
        return {"kind": "number", "type": tree.cls.__name__}
    if tree.kind == "constant":
        return {"kind": "constant", "value": constant_to_json(tree.value)}
    return {
        "kind": tree.kind,
        "class": _name_of(tree.cls),
        "record": dataclasses.is_dataclass(tree.cls),
        "keys": [constant_to_json(key) for key in tree.keys],
        "children": [tree_to_json(child) for child in tree.children],
    }


def constant_to_json(value: Any) -> Any:
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return {"float": repr(value)}  # JSON has no infinity
    if type(value) is bytes:
        return {"bytes": value.hex()}
    if type(value) is tuple:
        return {"tuple": [constant_to_json(item) for item in value]}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, torch.dtype):
        return {"named": str(value).replace(".", ":")}
    if isinstance(value, enum.Enum):
        return {"named": f"{_name_of(type(value))}.{value.name}"}
    if hasattr(value, "__qualname__") and _find(_name_of(value)) is value:
        return {"named": _name_of(value)}
    return {"absent": _name_of(type(value))}


class TreeReader:
    """Reads one interface's trees: its arguments in order, and then its result."""

    def __init__(self, access: Access, missing: list[str]) -> None:
        """`missing` collects the names of the result's classes and constants that had to be stood in for."""
        self._access, self._missing = access, missing
        self._keys: list[Hidden] = []

    def default(self, stored: Any) -> Any:
        return self._constant(stored, is_argument=True)

    def argument(self, stored: dict[str, Any]) -> Tree:
        return self._tree(stored, is_argument=True)

    def result(self, stored: dict[str, Any]) -> Tree:
        return self._tree(stored, is_argument=False)

    def _tree(self, stored: dict[str, Any], is_argument: bool) -> Tree:
        kind = stored["kind"]
        if kind == "tensor":
            return Tree(kind)
        if kind == "number":
            return Tree(kind, _NUMBER_TYPES[stored["type"]])
        if kind == "constant":
            value = self._constant(stored["value"], is_argument)
            return Tree(kind, type(value), value)
        keys = tuple(self._constant(key, is_argument=False) for key in stored["keys"])
        cls = self._find(stored["class"])
        bases: Any = {"sequence": (tuple, list), "mapping": Mapping, "object": object}[kind]
        if not (issubclass(type(cls), type) and issubclass(cls, bases) and self._may_build(cls, kind, keys)):
            self._missing += [stored["class"]] * (not is_argument)
            cls = _look_alike(stored["class"].rpartition(":")[2].rpartition(".")[2], kind, keys, stored["record"])
        children = [self._tree(child, is_argument) for _, child in zip(keys, stored["children"], strict=True)]
        return Tree(kind, cls, None, keys, tuple(children))

    def _constant(self, stored: Any, is_argument: bool) -> Any:
        if not isinstance(stored, dict):
            return stored
        ((kind, content),) = stored.items()
        for_module = is_argument and self._access.packages is not None
        if kind == "hidden":
            name, digest = content
            hidden = Hidden(name, digest, for_module)
            self._keys += [hidden] * is_argument
            return hidden
        if kind == "sealed":
            number, sealed = content
            return _Sealed(number, bytes.fromhex(sealed), self._keys)
        if kind == "tuple":
            return tuple(self._constant(item, is_argument) for item in content)
        if reader := {"float": float, "bytes": bytes.fromhex, "device": torch.device}.get(kind):
            return reader(content)
        found = self._find(content) if kind == "named" else None
        if found is not None and (self._access.trusted or issubclass(type(found), enum.Enum | torch.dtype)):
            return found
        if is_argument:  # the caller's own function can still be known by its name
            return Hidden(None, concealed.digest_of(stored) if kind == "named" else None, for_module)
        self._missing.append(content)
        return Absent(content)

    def _find(self, name: str) -> Any:
        module = name.partition(":")[0]
        if self._access.trusted and module.partition(".")[0] in sys.modules:
            with contextlib.suppress(ImportError):  # a package may import its submodules lazily
                importlib.import_module(module)
        return _find(name)

    def _may_build(self, cls: Any, kind: str, keys: tuple[Any, ...]) -> bool:
        """Whether `trees.rebuild` runs none of the class's own code, now or when the result is dropped."""
        if self._access.trusted or cls in _CONTAINERS:
            return True
        if hasattr(cls, "__del__"):
            return False
        if kind == "sequence":
            make = getattr(inspect.getattr_static(cls, "_make", None), "__func__", None)
            return getattr(make, "__code__", None) is _MAKE_NAMED_TUPLE or cls.__module__ == "torch.return_types"
        if kind == "mapping":  # Hugging Face's outputs have a constructor that only sorts their fields
            output = _find("transformers.utils.generic:ModelOutput")
            return bool(output) and issubclass(cls, output) and cls.__post_init__ is output.__post_init__
        if any(hasattr(inspect.getattr_static(cls, key, None), "fset") or key.startswith("__") for key in keys):
            return False
        return dataclasses.is_dataclass(cls) or cls.__module__.partition(".")[0] in (self._access.packages or ())


def is_look_alike(cls: Any) -> bool:
    return getattr(cls, "__module__", None) == __name__ and not issubclass(cls, Concealed)


def _name_of(thing: Any) -> str:
    return f"{getattr(thing, '__module__', '')}:{thing.__qualname__}"


def _find(name: str) -> Any:
    """Among what the process has imported, and without the attribute hooks by which a package imports more."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        if issubclass(type(found), enum.EnumType):
            found = found.__members__.get(part)
        elif found is not None:
            found = inspect.getattr_static(found, part, None)
    return found.__func__ if type(found) is staticmethod else found


def _look_alike(name: str, kind: str, keys: tuple[Any, ...], record: bool) -> type:
    if kind == "object":
        cls = dataclasses.make_dataclass(name, keys)
    elif kind == "mapping":
        cls = type(name, (_Record if record else dict,), {})
    else:
        cls = collections.namedtuple(name, keys) if keys and isinstance(keys[0], str) else type(name, (tuple,), {})
    cls.__module__ = __name__
    return cls

"""Trees as JSON. Classes are stored by name, and one that the loading process lacks gets a look-alike."""

import collections
import dataclasses
import enum
import importlib
import sys
from collections.abc import Mapping
from typing import Any

import torch

from hotlap.model.pytorch.trees import NUMBER_DTYPES, Tree

_NUMBER_TYPES = {cls.__name__: cls for cls in NUMBER_DTYPES}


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


def tree_from_json(stored: dict[str, Any], missing: list[str]) -> Tree:
    """`missing` collects the names of the classes and constants that had to be stood in for."""
    kind = stored["kind"]
    if kind == "tensor":
        return Tree(kind)
    if kind == "number":
        return Tree(kind, _NUMBER_TYPES[stored["type"]])
    if kind == "constant":
        value = constant_from_json(stored["value"], missing)
        return Tree(kind, type(value), value)
    keys = tuple(constant_from_json(key, missing) for key in stored["keys"])
    cls = _find(stored["class"])
    bases: Any = {"sequence": (tuple, list), "mapping": Mapping, "object": object}[kind]
    if not (isinstance(cls, type) and issubclass(cls, bases)):
        missing.append(stored["class"])
        cls = _look_alike(stored["class"].rpartition(":")[2].rpartition(".")[2], kind, keys, stored["record"])
    return Tree(kind, cls, None, keys, tuple(tree_from_json(child, missing) for child in stored["children"]))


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


def constant_from_json(stored: Any, missing: list[str]) -> Any:
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    if kind == "tuple":
        return tuple(constant_from_json(item, missing) for item in content)
    if reader := {"float": float, "bytes": bytes.fromhex, "device": torch.device}.get(kind):
        return reader(content)
    if kind == "named" and (found := _find(content)) is not None:
        return found
    missing.append(content)
    return Absent(content)


def _name_of(thing: Any) -> str:
    return f"{getattr(thing, '__module__', '')}:{thing.__qualname__}"


def _find(name: str) -> Any:
    """Look only in packages that the process has imported: loading a plan must not run a script that it names."""
    module, _, path = name.partition(":")
    if module.partition(".")[0] not in sys.modules:
        return None
    try:
        found = importlib.import_module(module)
        for part in path.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError):
        return None
    return found


def _look_alike(name: str, kind: str, keys: tuple[Any, ...], record: bool) -> type:
    if kind == "object":
        return dataclasses.make_dataclass(name, keys)
    if kind == "mapping":
        return type(name, (_Record if record else dict,), {})
    if keys and isinstance(keys[0], str):
        return collections.namedtuple(name, keys)
    return type(name, (tuple,), {})

"""Finding a backend by its name."""

import importlib
from dataclasses import fields
from importlib.metadata import entry_points
from typing import Any

from hotlap.backends.interface import Backend, Runner, Target
from hotlap.backends.recipe import Recipe
from hotlap.errors import DeviceError, brief

_GROUP = "hotlap.backends"
_BUILT_IN = {
    "pytorch": "hotlap.backends.pytorch.backend",
    "native": "hotlap.backends.native",
    "onnxruntime": "hotlap.backends.onnxruntime",
    "openvino": "hotlap.backends.openvino",
    "providers": "hotlap.backends.providers.backend",
    "executorch": "hotlap.backends.executorch",
}


def backend_names() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, *(entry.name for entry in entry_points(group=_GROUP))]))


def backend_versions() -> dict[str, str | None]:
    """Of the backends that other packages add."""
    return {entry.name: entry.dist.version if entry.dist else None for entry in entry_points(group=_GROUP)}


def get_backend(name: str) -> Backend:
    """One that cannot be imported proposes a single recipe, and says why when that is built."""
    try:
        module = _imported(name)
    except DeviceError as error:
        return _missing(name, error)
    return Backend(**{each.name: getattr(module, each.name) for each in fields(Backend) if hasattr(module, each.name)})


def backend_of(recipe: Recipe) -> Backend:
    return get_backend(recipe.backend)


def _imported(name: str) -> Any:
    if name in _BUILT_IN:
        return importlib.import_module(_BUILT_IN[name])
    for entry in entry_points(group=_GROUP, name=name):
        try:
            return entry.load()
        except ImportError as error:
            raise DeviceError(f"The backend '{name}' could not be imported ({brief(error)}).") from error
    raise DeviceError(f"The backend '{name}' is not installed. These are: {', '.join(backend_names())}.")


def _missing(name: str, error: DeviceError) -> Backend:
    def build(target: Target, recipe: Recipe) -> Runner:
        raise error

    return Backend(build, lambda scene: [Recipe(name, name)], lambda recipe, scene: [])

"""One module per runtime, imported on first use. Other packages add theirs in the entry-point group hotlap.backends."""

import importlib
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, cast

from hotlap.errors import DeviceError, brief

if TYPE_CHECKING:
    from hotlap.backends.interface import Backend

_BUILT_IN = {
    "onnxruntime": "hotlap.backends.onnxruntime",
    "openvino": "hotlap.backends.openvino",
    "providers": "hotlap.backends.providers.backend",
}


def backend_names() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, *(entry.name for entry in entry_points(group="hotlap.backends"))]))


def backend_versions() -> dict[str, str | None]:
    """Of the backends that other packages add."""
    return {entry.name: entry.dist.version if entry.dist else None for entry in entry_points(group="hotlap.backends")}


def get_backend(name: str) -> "Backend":
    if name in _BUILT_IN:
        return cast("Backend", importlib.import_module(_BUILT_IN[name]))
    for entry in entry_points(group="hotlap.backends", name=name):
        try:
            return entry.load()
        except ImportError as error:
            raise DeviceError(f"The backend '{name}' could not be imported ({brief(error)}).") from error
    raise DeviceError(f"The backend '{name}' is not installed. These are: {', '.join(backend_names())}.")

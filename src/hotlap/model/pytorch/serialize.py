"""Sending a module to a worker process, also one that was defined in a script or a notebook."""

import functools
import sys
import types
from importlib.machinery import PathFinder
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import psutil

from hotlap.errors import import_extra
from hotlap.system.objects import is_installed

if TYPE_CHECKING:
    import cloudpickle
else:
    cloudpickle = import_extra("cloudpickle", "torch")


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.registered: list[types.ModuleType] = []
        self._importable = functools.cache(_importable_as_it_is)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType):
            name = getattr(obj, "__module__", None)
            if (
                name in sys.modules
                and not self._importable(name)
                and name not in cloudpickle.list_registry_pickle_by_value()
            ):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self.registered.append(sys.modules[name])
        return super().reducer_override(obj)


def _importable_as_it_is(name: str) -> bool:
    """Whether a new process would find this very code: a file may be off the path, or edited since it was read."""
    file = getattr(sys.modules[name], "__file__", None)
    package = name.partition(".")[0]
    if file is None or package in ("__main__", "hotlap", "torch", *sys.stdlib_module_names):
        return True  # cloudpickle knows what to do with these
    if is_installed(name):
        return True
    found = PathFinder.find_spec(package)
    if found is None or found.origin != getattr(sys.modules.get(package), "__file__", None):
        return False
    return Path(file).is_file() and Path(file).stat().st_mtime < psutil.Process().create_time()


def pack(content: Any, path: Path) -> None:
    with path.open("wb") as file:
        pickler = _Pickler(file)
        try:
            pickler.dump(content)
        finally:
            for module in pickler.registered:
                cloudpickle.unregister_pickle_by_value(module)


def unpack(path: Path) -> Any:
    """Only for a file that `pack` wrote during this search. Plans hold no pickles."""
    with path.open("rb") as file:
        return cloudpickle.load(file)

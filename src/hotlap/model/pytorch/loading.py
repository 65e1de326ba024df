"""Opening a module from what the user named: an object, file.py:name, package.module:name, or a file."""

import importlib
import importlib.util
import io
import json
import os
import sys
import zipfile
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from hotlap.errors import InputError, brief
from hotlap.model.pytorch import PICKLE_SUFFIXES, name_of, split_reference
from hotlap.model.pytorch.isolation import hushed, in_training_mode, private_copy, seeded
from hotlap.model.pytorch.weights import check_file, load_weights
from hotlap.settings import StrPath

_HOW_TO_NAME = "Name a module as file.py:name or package.module:name, or give a .pt2 file."


class Opened(NamedTuple):
    module: torch.nn.Module  # hotlap's own copy, in eval mode
    name: str
    notices: tuple[str, ...]
    example: tuple[Any, Any] | None = None  # the arguments that an exported program carries


def open_module(model: Any, weights: StrPath | None = None, allow_pickle: bool = False) -> Opened:
    name = type(model).__name__
    if isinstance(model, str | os.PathLike):
        text = os.fspath(model)
        name, model = name_of(text), _from_text(text, allow_pickle)
    example = None
    if isinstance(model, torch.export.ExportedProgram):
        with hushed():
            example, model = model.example_inputs, model.module()
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"Expected a torch.nn.Module, not a {type(model).__name__}. {_HOW_TO_NAME}")
    notices = ["The module is in training mode. hotlap works on a copy in eval mode."] * in_training_mode(model)
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise InputError("The module has lazy layers with no weights yet. Call it once, or load its weights, first.")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise InputError("The module's weights are on the meta device, so it cannot run. Load them first.")
    module = private_copy(model)
    if weights is not None:
        load_weights(module, Path(weights).expanduser(), allow_pickle)
    return Opened(module, name, tuple(notices), example)


def _from_text(text: str, allow_pickle: bool) -> Any:
    if reference := split_reference(text):
        return _from_source(*reference)
    path = Path(text).expanduser()
    if path.suffix.lower() == ".pt2":
        return load_program(path, allow_pickle)
    if path.suffix.lower() in PICKLE_SUFFIXES:
        return _from_pickle(path, allow_pickle)
    if path.suffix == ".py":
        raise InputError(f"Say which module in {path} to use: {path}:name.")
    raise InputError(f"{text} {'is no PyTorch module' if path.exists() else 'does not exist'}. {_HOW_TO_NAME}")


def _from_source(where: str, name: str) -> Any:
    if where.endswith(".py") and not Path(where).expanduser().is_file():
        raise InputError(f"The file {where} does not exist.")
    # Seeded, so that a factory with random weights gives the same module, and the same cache key, each time.
    with seeded(0):
        try:
            source = _import_file(Path(where).expanduser().absolute()) if where.endswith(".py") else _import(where)
        except (Exception, SystemExit) as error:
            raise InputError(f"Importing {where} failed: {type(error).__name__}: {brief(error)}") from error
        try:
            found: Any = reduce(getattr, name.split("."), source)
        except AttributeError:
            offered = ", ".join(key for key, value in vars(source).items() if _may_give_module(value, source))
            raise InputError(f"{where} has no '{name}'." + (f" It has: {offered}." if offered else "")) from None
        if isinstance(found, torch.nn.Module) or not callable(found):
            return found
        try:
            return found()
        except Exception as error:
            raise InputError(f"Calling {name}() from {where} failed: {type(error).__name__}: {brief(error)}") from error


def _may_give_module(value: Any, source: ModuleType) -> bool:
    return isinstance(value, torch.nn.Module) or (
        callable(value) and getattr(value, "__module__", "") == source.__name__
    )


def _import(name: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:  # as `python -m` would have it
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """Run the file afresh, as its own name if that is free, with its neighbours importable."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    name = path.stem.replace(".", "_")
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path):
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    source = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Not through the loader, whose bytecode cache misses an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(source))
    return source


def load_program(path: Path, allow_pickle: bool = False) -> torch.export.ExportedProgram:
    check_file(path, "exported program")
    try:
        with zipfile.ZipFile(path) as archive:
            if not any(name.endswith(("models/model.json", "exported_program.json")) for name in archive.namelist()):
                raise InputError(f"{path} holds no exported program. Write one with torch.export.save.")
            if not allow_pickle and (part := _pickled_part(archive)):
                raise InputError(
                    f"{path} holds pickled Python objects ({part}), and opening it would run their code. "
                    "Pass --allow-pickle if you trust the file."
                )
        with hushed(), path.open("rb") as file:
            return torch.export.load(file)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path} is not a .pt2 file that this torch can read: {brief(error, 150)}") from error


def _pickled_part(archive: zipfile.ZipFile) -> str | None:
    """torch.export.load falls back to full unpickling by itself, so anything that would need it is found first."""
    for name in archive.namelist():
        if name.endswith("_config.json"):
            for key, entry in json.loads(archive.read(name)).get("config", {}).items():
                if entry.get("use_pickle") or not entry["path_name"].startswith(("weight_", "tensor_")):
                    return key
        elif (name.endswith(".pt") or name in ("serialized_state_dict.json", "serialized_constants.json")) and (
            content := archive.read(name)
        ):
            try:
                torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
            except Exception:
                return name
    return None


def _from_pickle(path: Path, allow_pickle: bool) -> Any:
    check_file(path, "model")
    if not allow_pickle:
        raise InputError(
            f"{path} is a pickle, and opening it as a model would run its code. If it holds weights, name the module "
            f"as file.py:name and add --weights {path}. If it is a whole model that you trust, pass --allow-pickle."
        )
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        with hushed():
            content = torch.load(path, map_location="cpu", weights_only=False)
    except Exception as error:
        raise InputError(f"{path} could not be unpickled: {type(error).__name__}: {brief(error)}") from error
    if isinstance(content, dict):
        raise InputError(
            f"{path} holds weights, not a model. Name the module as file.py:name and add --weights {path}."
        )
    return content

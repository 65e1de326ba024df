"""Opening a module from what the user named: an object, file.py:name, package.module:name, or a file."""

import contextlib
import importlib
import importlib.util
import io
import json
import os
import pickle
import sys
import zipfile
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from hotlap.errors import InputError, brief
from hotlap.model.pytorch import PICKLE_SUFFIXES, UNTRAINED, name_of, split_reference
from hotlap.model.pytorch.eager import are_equal
from hotlap.model.pytorch.isolation import hushed, in_training_mode, private_copy, seeded
from hotlap.model.pytorch.weights import check_file, load_weights
from hotlap.model.signature import quoted
from hotlap.model.stored import source_readers
from hotlap.system.permissions import ANYONE
from hotlap.system.settings import StrPath

IfRandom = Literal["refuse", "notice", "ignore"]
_HOW_TO_NAME = "Name a module as file.py:name or package.module:name, or give a .pt2 file."
_MARKED_ZERO = 1 << 32
"""The generator reads a seed's lowest 32 bits, so this draws what 0 draws, and shows whether the user's code seeded."""


class Opened(NamedTuple):
    module: torch.nn.Module  # hotlap's own copy, in eval mode
    name: str
    notices: tuple[str, ...]
    example: tuple[Any, Any] | None = None  # the arguments that an exported program carries
    readers: int = ANYONE  # who may read the files that it came from

    def __str__(self) -> str:
        return self.name


def open_module(
    model: Any, weights: StrPath | None = None, allow_pickle: bool = False, *, if_random: IfRandom = "notice"
) -> Opened:
    """`if_random` is what to do about a module that is built here, and left with random weights."""
    if isinstance(model, Opened):
        return model
    name, notices, given = type(model).__name__, [], model
    if isinstance(model, str | os.PathLike):
        text = os.fspath(model)
        name, reference = name_of(text), split_reference(text)
        model, again = _from_source(*reference) if reference else (_from_file(text, allow_pickle), None)
        if weights is None and if_random != "ignore" and again and (random := _random_parameters(model, again)):
            fact = f"{name} has {UNTRAINED} ({quoted(random)})"
            advice = "Give trained ones with --weights (weights=)"
            if if_random == "refuse":
                raise InputError(f"{fact}. {advice}. If random ones are meant, seed them with torch.manual_seed.")
            notices.append(f"{fact}, so its answers mean nothing. {advice}.")
    example = None
    if isinstance(model, torch.export.ExportedProgram):
        with hushed():
            example, model = model.example_inputs, model.module()
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"Expected a torch.nn.Module, not a {type(model).__name__}. {_HOW_TO_NAME}")
    notices += ["The module is in training mode. hotlap works on a copy in eval mode."] * in_training_mode(model)
    if any(map(is_lazy, model.parameters())):
        raise InputError("The module has lazy layers with no weights yet. Call it once, or load its weights, first.")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise InputError("The module's weights are on the meta device, so it cannot run. Load them first.")
    module = private_copy(model)
    if weights is not None:
        load_weights(module, Path(weights).expanduser(), allow_pickle)
    return Opened(module, name, tuple(notices), example, source_readers(given, weights))


def _from_file(text: str, allow_pickle: bool) -> Any:
    path = Path(text).expanduser()
    if path.suffix.lower() == ".pt2":
        return load_program(path, allow_pickle)
    if path.suffix.lower() in PICKLE_SUFFIXES:
        return _from_pickle(path, allow_pickle)
    if path.suffix == ".py":
        raise InputError(f"Say which module in {path} to use: {path}:name.")
    raise InputError(f"{text} {'is no PyTorch module' if path.exists() else 'does not exist'}. {_HOW_TO_NAME}")


def _from_source(where: str, name: str) -> tuple[Any, Callable[[], Any] | None]:
    """What the name gives and, if that drew random numbers under hotlap's seed, a function that makes it again."""
    if where.endswith(".py") and not Path(where).expanduser().is_file():
        raise InputError(f"The file {where} does not exist.")
    # Seeded, so that a factory with random weights gives the same module, and the same cache key, each time.
    with seeded(0):
        torch.default_generator.manual_seed(_MARKED_ZERO)
        at_start = _random_state()
        try:
            source = _import_file(Path(where).expanduser().absolute()) if where.endswith(".py") else _import(where)
        except (Exception, SystemExit) as error:
            raise InputError(f"Importing {where} failed: {type(error).__name__}: {brief(error)}") from error
        try:
            found: Any = reduce(getattr, name.split("."), source)
        except AttributeError:
            offered = ", ".join(key for key, value in vars(source).items() if _may_give_module(value, source))
            raise InputError(f"{where} has no '{name}'." + (f" It has: {offered}." if offered else "")) from None
        imported = _random_state()
        try:
            built = _called(found)
        except Exception as error:
            raise InputError(f"Calling {name}() from {where} failed: {type(error).__name__}: {brief(error)}") from error
        # A training script's seed does not make its bare class a model that was meant to be random.
        is_class = isinstance(found, type)
        if _random_state() == at_start or (torch.initial_seed() != _MARKED_ZERO and not is_class):
            return built, None
    if is_class or imported == at_start:
        return built, lambda: _called(found)
    return built, lambda: _called(reduce(getattr, name.split("."), _run_again(source)))


def _called(found: Any) -> Any:
    return found if isinstance(found, torch.nn.Module) or not callable(found) else found()


def _random_state() -> bytes:
    return torch.get_rng_state().numpy().tobytes() + pickle.dumps(np.random.get_state())


def _random_parameters(module: Any, again: Callable[[], Any]) -> list[str]:
    """Those that come out otherwise under another seed. Weights that were loaded over the random ones do not."""
    if not isinstance(module, torch.nn.Module):
        return []
    ours = {name: each for name, each in module.named_parameters() if not (is_lazy(each) or each.is_meta)}
    if not ours or any(each.grad is not None for each in ours.values()):  # it has just been trained
        return []
    try:
        with seeded(1), hushed(), contextlib.redirect_stdout(io.StringIO()):
            theirs = dict(again().named_parameters())
            return [name for name, each in ours.items() if not are_equal([each.detach()], [theirs[name].detach()])]
    except (Exception, SystemExit):  # code that can run only once, such as code that registers an operator
        return []


def _run_again(source: ModuleType) -> ModuleType:
    assert source.__spec__ and source.__file__
    return _run(importlib.util.module_from_spec(source.__spec__), Path(source.__file__))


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
    sys.modules[name] = importlib.util.module_from_spec(spec)
    return _run(sys.modules[name], path)


def _run(source: ModuleType, path: Path) -> ModuleType:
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

"""Loading a checkpoint's state dict into a module, without unpickling anything but tensors."""

import json
import pickle
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import torch

from hotlap.errors import HotlapError, InputError, brief, import_extra
from hotlap.model.signature import quoted

_NESTING_KEYS = ("state_dict", "model_state_dict", "model", "module", "net")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")  # DataParallel, torch.compile, Lightning
_IN_A_FOLDER = (
    "model.safetensors",
    "*.safetensors.index.json",
    "*.safetensors",
    "pytorch_model.bin",
    "*.bin.index.json",
)


def check_file(path: Path, role: str) -> None:
    if not path.is_file():
        raise InputError(f"The {role} {path} {'is a folder' if path.is_dir() else 'does not exist'}.")
    with path.open("rb") as file:
        start = file.read(32)
    if not start:
        raise InputError(f"{path} is empty.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the {role}. Fetch it with `git lfs pull`.")


def load_weights(module: torch.nn.Module, path: Path, allow_pickle: bool = False) -> None:
    """Fill every parameter and buffer of the module, or raise: a partly loaded model is silently wrong."""
    state = _read_state(path, allow_pickle)
    own = module.state_dict()
    while state.keys() - own.keys() and (
        prefix := next((each for each in _WRAPPER_PREFIXES if all(key.startswith(each) for key in state)), None)
    ):
        state = {key.removeprefix(prefix): value for key, value in state.items()}
    try:
        outcome = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        raise InputError(f"The weights in {path} do not fit the module: {brief(error)}") from error
    # safetensors keeps one name for weights that are tied.
    filled = {own[key].data_ptr() for key in state if isinstance(own.get(key), torch.Tensor)}
    missing = [key for key in outcome.missing_keys if own[key].data_ptr() not in filled]
    if missing or outcome.unexpected_keys:
        faults = [("it lacks", missing), ("the module has no", outcome.unexpected_keys)]
        listed = "; ".join(f"{label} {quoted(keys)}" for label, keys in faults if keys)
        raise InputError(f"The weights file {path} does not fit the module: {listed}.")


def _read_state(path: Path, allow_pickle: bool) -> Mapping[str, Any]:
    files = _files_in(path) if path.is_dir() else _shards(path) if path.suffix.lower() == ".json" else [path]
    if len(files) == 1:  # as it is: a state dict carries its layers' versions
        return _state_dict(_read(files[0], allow_pickle), files[0])
    state: dict[str, Any] = {}
    for file in files:
        shard = _state_dict(_read(file, allow_pickle), file)
        if twice := sorted(shard.keys() & state.keys()):
            raise InputError(f"{path} has '{twice[0]}' in {file.name} and in another file. Name the one to use.")
        state |= shard
    return state


def _files_in(folder: Path) -> list[Path]:
    """A repository often has its weights in several forms, of which the first here is taken."""
    for pattern in _IN_A_FOLDER:
        if files := sorted(file for file in folder.glob(pattern) if not file.name.startswith(".")):
            if files[0].suffix != ".json":
                return files
            if len(files) > 1:
                raise InputError(f"{folder} has several indexes: {quoted([file.name for file in files])}. Name one.")
            return _shards(files[0])
    raise InputError(f"The folder {folder} holds no .safetensors files and no index of shards. Name the weights file.")


def _shards(index: Path) -> list[Path]:
    check_file(index, "index of shards")
    try:
        names = sorted(map(PurePath, set(json.loads(index.read_bytes())["weight_map"].values())))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{index} is not an index of shards: it has no readable weight_map.") from None
    if outside := [name for name in names if name.anchor or ".." in name.parts]:
        raise InputError(f"{index} names a shard outside its own folder: {outside[0]}")
    return [index.parent / name for name in names]


def _read(path: Path, allow_pickle: bool) -> Any:
    check_file(path, "weights file")
    try:
        if path.suffix.lower() == ".safetensors":
            return import_extra("safetensors.torch", "torch").load_file(path)
        return torch.load(path, map_location="cpu", weights_only=not allow_pickle)
    except HotlapError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise InputError(
                f"{path} holds pickled Python objects, not only tensors, and opening it would run their code. "
                "Save module.state_dict() instead, or pass --allow-pickle if you trust the file."
            ) from error
        raise InputError(
            f"{path} is not a checkpoint, or it is cut off or damaged ({type(error).__name__})."
        ) from error


def _state_dict(content: Any, path: Path) -> Mapping[str, Any]:
    if isinstance(content, torch.nn.Module):
        return content.state_dict()
    if isinstance(content, Mapping):
        for key in _NESTING_KEYS:
            if isinstance(content.get(key), Mapping | torch.nn.Module):
                return _state_dict(content[key], path)
        if all(isinstance(key, str) for key in content) and any(map(torch.is_tensor, content.values())):
            return content
    raise InputError(f"{path} holds no state dict, at its top or under {quoted(list(_NESTING_KEYS))}.")

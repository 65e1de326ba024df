"""Loading a checkpoint's state dict into a module, without unpickling anything but tensors."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from hotlap.errors import HotlapError, InputError, brief, import_extra
from hotlap.model.signature import quoted

_NESTING_KEYS = ("state_dict", "model_state_dict", "model", "module", "net")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")  # DataParallel, torch.compile, Lightning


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
    state = _state_dict(_read(path, allow_pickle), path)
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

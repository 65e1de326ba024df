"""A fingerprint of what a module computes: its weights, buffers, settings, code and the operations that it runs."""

import enum
import hashlib
import logging
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from hotlap.model.pytorch.examples import try_call
from hotlap.model.pytorch.interface import Call
from hotlap.model.pytorch.isolation import hushed
from hotlap.model.pytorch.trees import PLAIN_TYPES, tensors_in

MAX_TRACED_SHAPES = 3
MAX_DEPTH = 6
_BOOKKEEPING = vars(torch.nn.Module()).keys()


class Digest:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.known = WeakTensorKeyDictionary()  # each tensor met so far, and its number
        self.count = 0

    def text(self, text: str) -> None:
        self.hash.update(text.encode(errors="backslashreplace") + b"\0")

    def number(self, tensor: torch.Tensor) -> None:
        self.count += 1
        self.known[tensor] = self.count

    def tensor(self, tensor: torch.Tensor) -> None:
        if tensor in self.known:
            self.text(f"#{self.known[tensor]}")
            return
        self.number(tensor)
        if tensor.is_nested:
            self.add(tensor.unbind())
            return
        self.text(f"{tensor.dtype}{list(tensor.shape)}")
        dense = tensor.detach()
        dense = dense.dequantize() if dense.is_quantized else dense.to_dense()
        self.hash.update(dense.cpu().resolve_conj().contiguous().flatten().view(torch.uint8).numpy())

    def add(self, value: Any, depth: int = 0) -> None:
        """Anything, by content. Never by repr, which may hold an address and differ in the next process."""
        if isinstance(value, torch.Tensor):
            self.tensor(value)
        elif isinstance(value, (*PLAIN_TYPES, complex, range, np.generic, enum.Enum, torch.memory_format)):
            self.text(repr(value))
        elif isinstance(value, np.ndarray) and value.dtype.kind != "O":
            self.text(f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}")
        elif depth > MAX_DEPTH or isinstance(value, torch.nn.Module | types.ModuleType | logging.Logger):
            self.text(type(value).__qualname__)
        elif isinstance(value, types.CodeType):
            self.add((value.co_code, value.co_names, value.co_consts), depth)
        elif isinstance(value, types.FunctionType):
            inner = getattr(value, "__wrapped__", None)
            self.add((value.__code__, value.__defaults__, value.__kwdefaults__, inner), depth + 1)
        elif isinstance(value, types.MethodType):
            self.add(value.__func__, depth)
        elif isinstance(value, set | frozenset):
            self.text(repr(sorted(repr(item) for item in value if isinstance(item, PLAIN_TYPES))))
        elif isinstance(value, Mapping | list | tuple):
            self.text(f"[{len(value)}")
            for item in value.items() if isinstance(value, Mapping) else value:
                self.add(item, depth + isinstance(item, Mapping | list))
        elif isinstance(value, slice):
            self.add((value.start, value.stop, value.step), depth)
        else:
            self.text(str(getattr(value, "__name__", type(value).__qualname__)))
            if not isinstance(value, type):
                self.add(getattr(value, "__dict__", None), depth + 1)


class _Operations(TorchFunctionMode):
    """Adds each operation with its arguments, which catches the globals and helpers that a forward reads."""

    def __init__(self, digest: Digest) -> None:
        super().__init__()
        self.digest = digest

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.digest.add((getattr(func, "__name__", ""), args, kwargs))
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and leaf not in self.digest.known:
                self.digest.number(leaf)
        return result


def module_digest(module: torch.nn.Module, calls: Sequence[Call]) -> str:
    digest = Digest()
    with hushed():
        digest.add(module.state_dict(keep_vars=True))  # it also holds the weights of quantised and scripted layers
        classes = set()
        for name, part in module.named_modules(remove_duplicate=False):
            digest.add((name, type(part).__qualname__, dict(part.named_buffers(recurse=False))))
            if isinstance(part, torch.jit.ScriptModule | torch.fx.GraphModule):
                digest.text(getattr(part, "code", ""))
                continue
            for key, value in vars(part).items():
                if key.endswith("_hooks"):  # their keys count the hooks of the whole process
                    digest.add(list(value.values()) if isinstance(value, Mapping) else value)
                elif key not in _BOOKKEEPING:
                    digest.add((key, value))
            for cls in type(part).__mro__:
                if cls not in classes and cls.__module__.partition(".")[0] not in ("torch", "builtins"):
                    classes.add(cls)
                    digest.add(
                        [value for value in vars(cls).values() if isinstance(value, (types.FunctionType, *PLAIN_TYPES))]
                    )
        by_shapes = {tuple(tensor.shape for tensor in tensors_in(call)): call for call in reversed(calls)}
        for shapes in sorted(by_shapes)[:MAX_TRACED_SHAPES]:
            try_call(module, by_shapes[shapes], _Operations(digest))
    return digest.hash.hexdigest()


def weights_digest(module: torch.nn.Module, unused: Collection[str] = ()) -> str:
    """Weights, buffers and layers only, so that it is the same under another Python and on another device."""
    digest = Digest()
    digest.add([(name, type(part).__name__) for name, part in module.named_modules()])
    # Detached, because moving a module may or may not keep tied weights as one object.
    weights = {key: value for key, value in module.state_dict().items() if key not in unused}
    digest.add({key: value.detach() if torch.is_tensor(value) else value for key, value in weights.items()})
    return digest.hash.hexdigest()


def calls_digest(calls: Sequence[Call]) -> str:
    digest = Digest()
    digest.add([(call.args, call.kwargs) for call in calls])
    return digest.hash.hexdigest()

"""Half precision, with the layers whose values would overflow it kept in float32."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
INPUT_HEADROOM = 2.0
"""Inputs up to this many times the samples' largest may take an fp16 path."""
SAFE_MAGNITUDE = torch.finfo(torch.float16).max / INPUT_HEADROOM**2  # room for that input's square
_MASK_MAGNITUDE = 1e30  # finfo(dtype).min in an attention mask follows the dtype, and overflows nothing


class _Ranges(TorchFunctionMode):
    """Blames each large value on the innermost layer that is running, also a value that lives for one operation."""

    def __init__(self) -> None:
        super().__init__()
        self.running: list[str] = []
        self.large: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.running and self.running[-1] not in self.large:
            made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
            if made and any(map(_is_large, [*made, *tree_leaves((args, kwargs))])):
                self.large.add(self.running[-1])
        return result

    def enter(self, name: str, *_: Any) -> None:
        self.running.append(name)

    def leave(self, name: str, module: Any, args: Any, result: Any) -> None:
        self.running.pop()
        # Its caller holds the result in its own type, if only to hand it on.
        if self.running and name in self.large and any(map(_is_large, tree_leaves(result))):
            self.large.add(self.running[-1])


def _is_large(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.dtype is not torch.float32 or value.is_nested or not value.numel():
        return False
    size = value.detach().abs()
    return bool(((size > SAFE_MAGNITUDE) & (size < _MASK_MAGNITUDE)).any())


def overflowing_layers(module: torch.nn.Module, runs: Iterable[Callable[[], Any]]) -> list[str]:
    """The layers that need float32 when the module does these runs."""
    ranges, called, hooks = _Ranges(), set(), []
    for name, layer in module.named_modules():
        hooks.append(layer.register_forward_pre_hook(partial(ranges.enter, name)))
        hooks.append(layer.register_forward_pre_hook(lambda *_, name=name: called.add(name)))
        hooks.append(layer.register_forward_hook(partial(ranges.leave, name)))
    try:
        with torch.no_grad(), ranges:
            for run in runs:
                run()
    finally:
        for hook in hooks:
            hook.remove()
    # A container, or a layer whose weights its parent reads directly, goes with the layer above it.
    above = {name: name if name in called else _nearest(name, called) for name, _ in module.named_modules()}
    return [name for name, owner in above.items() if owner in ranges.large]


def _nearest(name: str, among: Collection[str]) -> str:
    """The closest layer above this one that is among those given."""
    while name and (name := name.rpartition(".")[0]) not in among:
        pass
    return name


def to_half(module: torch.nn.Module, half: torch.dtype, in_float: Collection[str]) -> None:
    """Convert in place. A layer whose type differs from its parent's casts on the way in and on the way out."""
    for name, layer in module.named_modules():
        own = torch.float32 if name in in_float else half
        if own is half:
            # New tensors, since a weight may be tied to one in a layer that stays in float32.
            for key, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
                if parameter.dtype is torch.float32:
                    setattr(layer, key, torch.nn.Parameter(parameter.detach().to(half), parameter.requires_grad))
            for key, buffer in layer.named_buffers(recurse=False, remove_duplicate=False):
                setattr(layer, key, _cast(half, buffer))
            if isinstance(layer, torch.nn.RNNBase):
                layer.flatten_parameters()
        outer = torch.float32 if name.rpartition(".")[0] in in_float else half
        if name and own is not outer:
            layer.register_forward_pre_hook(partial(_cast_arguments, own), with_kwargs=True)
            layer.register_forward_hook(partial(_cast_result, outer))


def _cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16) or tensor.dtype is dtype:
        return tensor
    return tensor.to(dtype)


def _cast_arguments(dtype: torch.dtype, layer: Any, args: Any, kwargs: Any) -> Any:
    return tree_map_only(torch.Tensor, partial(_cast, dtype), (args, kwargs))


def _cast_result(dtype: torch.dtype, layer: Any, args: Any, result: Any) -> Any:
    return tree_map_only(torch.Tensor, partial(_cast, dtype), result)

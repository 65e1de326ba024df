"""Seeing the operators that one thread runs, with no effect on the others."""

import functools
from typing import Any, Self

import torch
from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from hotlap.model.pytorch.trees import NUMBER_DTYPES

_TRACER = torch._C._dispatch_key_parse("Tracer")
_NO_DRAW_IF_ZERO = ("dropout_p", "dropout", "train", "training")


class ThreadMode(TorchDispatchMode):
    """torch's own entry to a mode also sets flags for the whole process, which stop other threads' compiled code."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's way imports the compiler, which takes a second: see below

    def __enter__(self) -> Self:
        _push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        _pop_mode()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A constant of TorchScript's arrives as a number, which only arithmetic takes back.
        if args and type(args[0]) in NUMBER_DTYPES and _wants_tensor_first(func):
            args = (torch.tensor(args[0], dtype=NUMBER_DTYPES[type(args[0])]), *args[1:])
        if not torch.jit.is_tracing():
            return self.run(func, args, kwargs or {})
        # The tracer records some operators, convolution among them, only by what they call in turn.
        with torch._C._SetExcludeDispatchKeyGuard(_TRACER, False):
            return self.run(func, args, kwargs or {})

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


# Inside compiled code, as torch.cond is, the compiler must not follow an operator into the mode.
_skip = eval_frame._FrameAction.SKIP
eval_frame.set_code_exec_strategy(ThreadMode.__torch_dispatch__.__code__, eval_frame._FrameExecStrategy(_skip, _skip))


class Effects(ThreadMode):
    """Notes draws from torch's shared generators, max pooling, and writes into the watched tensors, also idle ones."""

    def __init__(self) -> None:
        super().__init__()
        self.drew = self.wrote = self.pooled = False
        self.drew_outside_torch = False  # no operator shows that, so `draws_undone` sets it
        self.watched: list[torch.Tensor] = []

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.drew |= draws(func, args, kwargs) and by_name(func, args, kwargs).get("generator") is None
        self.pooled |= "max_pool" in func.__name__
        for target in written_by(func, args, kwargs):
            # Reshaping a view in place leaves the tensor behind it alone.
            same = (lambda a, b: a is b) if has_tag(func, torch.Tag.inplace_view) else _share_memory
            self.wrote |= any(same(target, tensor) for tensor in self.watched)
        return func(*args, **kwargs)


def _wants_tensor_first(func: Any) -> bool:
    is_tensor = isinstance(func, torch._ops.OpOverload) and func._schema.arguments[0].type.kind() == "TensorType"
    return is_tensor and not torch._C._should_allow_numbers_as_tensors(func._opname)


@functools.cache
def has_tag(func: Any, tag: torch.Tag) -> bool:
    return tag in getattr(func, "tags", ())


def draws(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if not has_tag(func, torch.Tag.nondeterministic_seeded):
        return False
    given = by_name(func, args, kwargs)
    return all(given.get(name) != 0 for name in _NO_DRAW_IF_ZERO)


def by_name(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    declared = func._schema.arguments
    defaults = {each.name: each.default_value for each in declared}
    return defaults | dict(zip((each.name for each in declared), args, strict=False)) | kwargs


@functools.cache
def _written_names(func: Any) -> list[str]:
    declared = func._schema.arguments if isinstance(func, torch._ops.OpOverload) else ()
    return [each.name for each in declared if each.alias_info and each.alias_info.is_write]


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return [tensor for name in _written_names(func) for tensor in tensors_among(by_name(func, args, kwargs)[name])]


def tensors_among(value: Any) -> list[torch.Tensor]:
    """The tensors in an operator's arguments or result."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    elif isinstance(value, dict):
        value = list(value.values())
    return [tensor for part in value for tensor in tensors_among(part)] if isinstance(value, tuple | list) else []


def memory_of(tensor: torch.Tensor) -> Any:
    """One object for a tensor and all of its views."""
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else tensor


def _share_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return memory_of(one) is memory_of(other)

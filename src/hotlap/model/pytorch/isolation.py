"""Working on a module without leaving a mark on it, or on the caller's process."""

import copy
import itertools
import logging
import pickle
import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from hotlap.errors import InputError, brief
from hotlap.model.pytorch.dispatch import Effects, ThreadMode, by_name, tensors_among

_PRODUCTS = (
    "mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "_addmm_activation", "_trilinear",
    "_euclidean_dist", "_native_multi_head_attention", "_transformer_encoder_layer_fwd",
    "_scaled_dot_product_flash_attention_for_cpu",
)  # fmt: skip
_ROUNDED_BY = {**dict.fromkeys(_PRODUCTS, "matmul"), "convolution": "conv", "_cudnn_rnn": "rnn"}


def shallow_copy(module: torch.nn.Module) -> Any:
    """With the same layers, weights and hooks. Unlike `copy.copy`, it runs none of the module's code."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _compiled_call_impl=None)
    return twin


def private_copy(module: torch.nn.Module) -> torch.nn.Module:
    """A copy in eval mode, with its own weights."""
    module = getattr(module, "_orig_mod", module)  # what torch.compile wrapped
    with torch.inference_mode(False), hushed():
        try:
            clone = copy.deepcopy(module)
        except Exception:
            try:
                clone = copy.deepcopy(module, _uncopyable_attributes(module))
            except Exception as error:
                raise InputError(f"The module cannot be copied, and hotlap works on a copy: {brief(error)}") from error
    try:
        clone.eval()
    except NotImplementedError:  # an exported program's mode was fixed when it was exported
        for part in clone.modules():
            part.training = False
    for part in clone.modules():
        if isinstance(part, torch.nn.RNNBase):
            part.flatten_parameters()  # a copy's weights are no longer the one block that cuDNN wants
    return clone


def _uncopyable_attributes(module: torch.nn.Module) -> dict[int, Any]:
    """A deepcopy memo: computed tensors (weight_norm leaves one) are detached; locks, files and such are shared."""
    memo: dict[int, Any] = {}
    parts = {id(part): part for part in module.modules()}
    for part in parts.values():
        for name, value in [*vars(part).items(), *part.named_buffers(recurse=False, remove_duplicate=False)]:
            if isinstance(value, torch.Tensor):
                memo[id(value)] = value.detach().clone()
            elif name not in ("_parameters", "_buffers", "_modules"):
                try:
                    copy.deepcopy(value, dict(parts))
                except Exception:
                    memo[id(value)] = value
    return memo


def in_training_mode(module: torch.nn.Module) -> bool:
    return not isinstance(module, torch.fx.GraphModule) and any(
        getattr(part, "training", False) for part in module.modules()
    )


def device_of(module: torch.nn.Module) -> torch.device | None:
    """Where the module's weights are; None if it has none."""
    return next((tensor.device for tensor in itertools.chain(module.parameters(), module.buffers())), None)


def python_random_state() -> tuple[Any, Any]:
    """Python's and NumPy's, in a form that can be compared."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


def set_python_random_state(state: tuple[Any, Any]) -> None:
    random.setstate(state[0])
    np.random.set_state(pickle.loads(state[1]))


def _torch_random_state() -> list[torch.Tensor]:
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]


def _set_torch_random_state(state: list[torch.Tensor]) -> None:
    torch.set_rng_state(state[0])
    torch.cuda.set_rng_state_all(state[1:])


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Set every generator back afterwards. For code that is known to draw: see `draws_undone` for the rest."""
    torch_state, other_state = _torch_random_state(), python_random_state()
    try:
        yield
    finally:
        _set_torch_random_state(torch_state)
        set_python_random_state(other_state)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with random_state_kept():
        random.seed(seed)
        np.random.seed(seed)
        # Not torch.manual_seed: it would leave a seed waiting for a GPU that has not been started yet.
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)
        yield


@contextmanager
def draws_undone() -> Iterator[Effects]:
    """Undo this thread's random draws. Setting a generator back for another thread's would repeat its numbers.

    Python's and NumPy's generators do not tell who drew, so they are set back only if there is no other thread.
    """
    torch_state, other_state = _torch_random_state(), python_random_state()
    effects = Effects()
    try:
        with effects:
            yield effects
    finally:
        if effects.drew:
            _set_torch_random_state(torch_state)
        effects.drew_outside_torch = python_random_state() != other_state
        if effects.drew_outside_torch and threading.active_count() == 1:
            effects.drew = True
            set_python_random_state(other_state)


class _Unrounded(ThreadMode):
    """Keeps float32 products at full precision, whatever torch's switches allow."""

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "_opname", "")
        if torch.is_inference_mode_enabled() and name and func._can_decompose():  # then `linear` comes here whole
            with self:
                return func.decompose(*args, **kwargs)
        first = next(iter(tensors_among(args)), None) if name in _ROUNDED_BY else None
        if first is None or first.dtype is not torch.float32 or not _rounds(first.device.type, _ROUNDED_BY[name]):
            return func(*args, **kwargs)
        if name == "convolution" and first.is_cuda:  # the one operator that takes the switch as an argument
            cudnn = torch.backends.cudnn
            return torch._convolution(*args, cudnn.benchmark, cudnn.deterministic, cudnn.enabled, False)
        given = by_name(func, args, kwargs) | ({"weight_buf": None} if name == "_cudnn_rnn" else {})
        out = given.pop("out", None)
        wide = tree_map_only(torch.Tensor, lambda t: t.double() if t.dtype is torch.float32 else t, given)
        result = func.overloadpacket(**wide)
        result = tree_map_only(torch.Tensor, lambda t: t.float() if t.dtype is torch.float64 else t, result)
        return result if out is None else out.copy_(result)


def _rounds(device: str, kind: str) -> bool:
    if device not in ("cpu", "cuda"):
        return False
    backends = torch.backends
    library = backends.mkldnn if device == "cpu" else backends.cuda if kind == "matmul" else backends.cudnn
    return getattr(library, kind).fp32_precision in ("tf32", "bf16")


def tf32(allowed: bool) -> AbstractContextManager[Any]:
    """Forbid this thread to round float32 products, or leave it to torch's switches.

    Those are never set: they hold for the whole process.
    """
    devices = ["cpu", "cuda"] if torch.cuda.is_initialized() else ["cpu"]
    needed = not allowed and any(_rounds(device, kind) for device in devices for kind in ("matmul", "conv", "rnn"))
    return _Unrounded() if needed else nullcontext()


class _Hush:
    """Logging and warnings belong to the process, so the first thread in silences them and the last out restores."""

    def __init__(self) -> None:
        self._lock, self._inside, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                previous = logging.root.manager.disable
                logging.disable(max(previous, logging.ERROR))
                self._undo.callback(logging.disable, previous)
                self._undo.enter_context(warnings.catch_warnings(action="ignore"))
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()


_hush = _Hush()


def hushed() -> AbstractContextManager[None]:
    """Silence the exporters' and compilers' running commentary. What matters comes back as an error."""
    return _hush

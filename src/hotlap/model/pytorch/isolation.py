"""Working on a module without leaving a mark on it, or on the caller's process."""

import copy
import itertools
import logging
import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

from hotlap.errors import InputError, brief


def private_copy(module: torch.nn.Module) -> torch.nn.Module:
    """A copy in eval mode, with its own weights."""
    module = getattr(module, "_orig_mod", module)  # what torch.compile wrapped
    with torch.inference_mode(False), warnings.catch_warnings(action="ignore"):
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
        for name, value in [*vars(part).items(), *part._buffers.items()]:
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


@contextmanager
def random_state_kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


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


_tf32_lock = threading.RLock()


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Set whether float32 products may be rounded. torch keeps this per process, so callers take turns.

    torch has an old and a new set of switches, and refuses to read the old ones while the two disagree. Its exporter
    still reads them, so both are set, and both restored.
    """
    backends = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul]
    with _tf32_lock:
        saved = [switch.fp32_precision for switch in switches]
        old_matmul, old_cudnn = "highest", True
        with suppress(RuntimeError):
            old_matmul = torch.get_float32_matmul_precision()
        with suppress(RuntimeError):
            old_cudnn = torch._C._get_cudnn_allow_tf32()
        try:
            torch.set_float32_matmul_precision("high" if allowed else "highest")
            torch._C._set_cudnn_allow_tf32(allowed)
            for switch in switches:
                switch.fp32_precision = "tf32" if allowed else "ieee"
            yield
        finally:
            torch.set_float32_matmul_precision(old_matmul)
            torch._C._set_cudnn_allow_tf32(old_cudnn)
            for switch, precision in zip(switches, saved, strict=True):
                switch.fp32_precision = precision


@contextmanager
def hushed() -> Iterator[None]:
    """Silence the exporters' and compilers' running commentary. What matters comes back as an error."""
    previous = logging.root.manager.disable
    logging.disable(max(previous, logging.ERROR))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)

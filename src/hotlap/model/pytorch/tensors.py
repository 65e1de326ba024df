"""Between tensors and NumPy arrays, sharing memory where that is safe."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch


def to_array(value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    if value.dtype is torch.bfloat16:
        import ml_dtypes

        return value.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
    return value.numpy(force=True)


def to_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    # torch takes no negative strides, read-only memory or foreign byte order.
    array = np.require(value, value.dtype.newbyteorder("="), ["C", "W"])
    if array.dtype.kind == "V" and array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@contextmanager
def written_back(given: Sequence[Any], convert: Callable[[], Iterable[torch.Tensor]]) -> Iterator[list[torch.Tensor]]:
    """Converted inputs for a module. If it returns, what it wrote into them goes into the given ones."""
    # A tensor that is made in inference mode does not count its writes.
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
        tensors = list(convert())
    copies = [(old, new, new._version) for old, new in zip(given, tensors, strict=True) if new is not old]
    yield tensors
    for old, new, version in copies:
        if new._version == version and not _differs(old, new):
            continue
        if isinstance(old, np.ndarray):
            old[...] = to_array(new)
        else:
            old.copy_(new)


def _differs(old: Any, new: torch.Tensor) -> bool:
    """A write through `.data` or NumPy is not counted. Values are read only where that waits for nothing."""
    if type(new) is not torch.Tensor or not new.is_cpu or not (old := to_tensor(old)).is_cpu:
        return False
    if old.data_ptr() == new.data_ptr() or torch.equal(old := old.to(new.dtype), new):
        return False
    return not torch.allclose(old, new, 0, 0, equal_nan=True)


def is_finite(value: Any) -> bool:
    """By the extremes, which takes one pass and no memory. They are NaN if any value is."""
    tensor = to_tensor(value)
    return not tensor.numel() or all(math.isfinite(extreme.item()) for extreme in torch.aminmax(tensor))


def dtype_name(value: Any) -> str:
    """The same name for a tensor and an array of the same type."""
    return str(value.dtype).removeprefix("torch.")

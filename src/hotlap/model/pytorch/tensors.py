"""Between tensors and NumPy arrays, sharing memory where that is safe."""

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


def dtype_name(value: Any) -> str:
    """The same name for a tensor and an array of the same type."""
    return str(value.dtype).removeprefix("torch.")

"""Keeping inputs of another scale than the samples' away from fp16, where they can end in a finite, wrong answer."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from hotlap.backends.pytorch.graphs import Function
from hotlap.backends.pytorch.precision import INPUT_HEADROOM
from hotlap.model.pytorch.interface import Interface
from hotlap.model.pytorch.trees import Mismatch
from hotlap.model.unlike import coarse

Range = Sequence[float]
"""The least and the most that the largest magnitude in a row of the batch may be. All zeros are allowed too."""

_FAINT = math.sqrt(torch.finfo(torch.float16).tiny)  # below this, a square loses bits in fp16
_FAINTER_THAN_SAMPLES = 8


def range_of(samples: Sequence[torch.Tensor]) -> Range:
    peaks = [peak for tensor in samples for peak in _peaks(tensor.nan_to_num(0, 0, 0), 0).tolist()]
    quietest, loudest = coarse(min(filter(None, peaks), default=0.0)), coarse(max(peaks, default=0.0))
    return [min(_FAINT, quietest / _FAINTER_THAN_SAMPLES), INPUT_HEADROOM * loudest]


def within_ranges(
    function: Function, ranges: Sequence[Range | None], device: torch.device, interface: Interface
) -> Function:
    """The model is launched first, and the check runs beside it. So a call waits for its inputs, not for its result."""
    watched = [(index, limits[0], limits[1]) for index, limits in enumerate(ranges) if limits is not None]
    if not watched:
        return function
    batch_axes = dict(interface.axes().get("batch", ()))
    beside = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def check(tensors: Sequence[torch.Tensor]) -> None:
        for index, least, most in watched:
            peaks = _peaks(tensors[index], batch_axes.get(index, 0))
            if not (peaks <= most).all():
                raise Mismatch("an input is far larger than in the samples, and might overflow fp16")
            if ((peaks > 0) & (peaks < least)).any():
                raise Mismatch("an input is far smaller than in the samples, and might underflow fp16")

    def call(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        if beside is None or not all(tensors[index].device == device for index, _, _ in watched):
            outputs = function(*tensors)
            check(tensors)
            return outputs
        written = torch.Event(device)
        written.record(torch.accelerator.current_stream(device.index))
        outputs = function(*tensors)
        if torch.cuda.is_current_stream_capturing():
            raise Mismatch("the caller is recording a CUDA graph")
        written.wait(beside)
        with torch.cuda.stream(beside):
            check(tensors)
        return outputs

    return call


def _peaks(tensor: torch.Tensor, batch_axis: int) -> np.ndarray:
    """The largest magnitude in each row, or NaN if it holds one."""
    if not tensor.numel():
        return np.zeros(0)
    rows = tensor if tensor.ndim > 1 else tensor.reshape(-1, 1)
    others = [axis for axis in range(rows.ndim) if axis != batch_axis]
    if rows.is_cpu:  # where the norm is several times slower
        return torch.maximum(rows.amax(others), -rows.amin(others)).numpy(force=True)
    return torch.linalg.vector_norm(rows, math.inf, others).numpy(force=True)

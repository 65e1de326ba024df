"""Checking and timing the ways to compute one layer."""

import logging
import math
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from hotlap.backends.pytorch.fusion.layers import Layer, Way
from hotlap.errors import brief
from hotlap.kernels.gpu_timer import Gpu
from hotlap.measure.ratio import LEAST_GAIN

log = logging.getLogger("hotlap")

_LAUNCHES = 10
_WEIGHT_BYTES = 128 << 20
_ROUNDINGS = 8  # how far a way may be from the exact result, in units of the type's rounding


class Contest:
    """For the current GPU."""

    def __init__(self) -> None:
        self._gpu = Gpu()
        self._random = torch.Generator(self._gpu.device).manual_seed(0)
        self._winners: dict[tuple[Layer, torch.dtype], Way | None] = {}

    def winner(self, layer: Layer, dtype: torch.dtype) -> Way | None:
        """None leaves the layer to Inductor."""
        if not (ways := layer.ways(self._gpu.compute_units)):
            return None
        if (layer, dtype) not in self._winners:
            times = self._times(layer, ways, dtype)
            log.debug("%s: %s", layer, ", ".join(f"{name} {1e3 * ms:.1f} µs" for name, ms in times.items()))
            times["stock"] /= LEAST_GAIN
            self._winners[layer, dtype] = ways.get(min(times, key=times.__getitem__))
            torch.cuda.empty_cache()  # each timing's graph had a pool of its own
        return self._winners[layer, dtype]

    def _times(self, layer: Layer, ways: dict[str, Way], dtype: torch.dtype) -> dict[str, float]:
        operands = layer.operands(lambda shape: torch.randn(shape, generator=self._random, device="cuda", dtype=dtype))
        widened = (each.float() if getattr(each, "dtype", None) is dtype else each for each in operands)
        exact = tree_leaves(layer.exact(*widened))
        # In a whole model, a layer's weights have left the cache by the time they are needed again.
        sets = [operands]
        if (at := layer.weight_at) is not None:
            copies = range(min(_LAUNCHES - 1, _WEIGHT_BYTES // operands[at].nbytes))
            sets += [[*operands[:at], operands[at].clone(), *operands[at + 1 :]] for _ in copies]

        def milliseconds(way: Way) -> float:
            return self._gpu.milliseconds(lambda launch: way(*sets[launch % len(sets)]), _LAUNCHES)

        times = {"stock": milliseconds(layer.stock)}
        for name, way in ways.items():
            if fault := _fault(way, operands, exact, dtype):
                log.debug("%s: %s is out: %s", layer, name, fault)
            else:
                times[name] = milliseconds(way)
        return times


def _fault(way: Way, operands: list[Any], exact: list[torch.Tensor], dtype: torch.dtype) -> str | None:
    torch.full_like(exact[0], math.nan, dtype=dtype)  # the result gets this memory next, so reading it unwritten shows
    try:
        outputs = tree_leaves(way(*operands))
    except Exception as error:  # a tile may need more shared memory than this GPU has
        return brief(error)
    for output, expected in zip(outputs, exact, strict=True):
        miss = float((output.float() - expected).abs().max() / expected.abs().max())
        if not miss <= _ROUNDINGS * torch.finfo(dtype).eps:
            return f"it is off by {miss:.2g}"
    return None

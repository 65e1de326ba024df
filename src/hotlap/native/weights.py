"""Weight matrices in panels, at the precision and for the target that will multiply by them."""

import contextlib
import math
import mmap
import sys
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.kernels.rounding import LARGEST_CODE, LONGEST_LENGTH, WIDEST_INT8
from hotlap.native.kernels.tiles import CODE_SIZES, steps_for
from hotlap.native.views import Buffer, Unsupported, View

_HUGE_PAGE = 2 << 20
_MOST_AT_ONCE = 64 << 20


@dataclass(frozen=True)
class Matrix:
    """[taps, width, columns], as a product reads it."""

    taps: int
    width: int
    columns: int
    precision: str
    panel: int
    """The columns in each."""
    panels: Buffer
    factors: Buffer
    """For each panel of integers: its columns' scales, offsets to add, and the sums of each tap's codes."""
    smoothing: View | None = None
    """A factor and a shift for each input, which int8 was fitted with."""


class Fit(NamedTuple):
    scales: np.ndarray
    offsets: np.ndarray
    smoothing: View


class Arena:
    """Matrices lie one after another, so that prefetching past one's end reaches the next, and share huge pages."""

    def __init__(self) -> None:
        self._free, self._used = np.empty(0, np.uint8), 0

    def take(self, size: int) -> np.ndarray:
        """Zeros, aligned to a cache line."""
        if size > len(self._free):
            wanted = max(size, min(4 * self._used, _MOST_AT_ONCE)) + _HUGE_PAGE
            private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
            memory = mmap.mmap(-1, wanted + _HUGE_PAGE, **private)
            if sys.platform == "linux" and self._used + size >= _HUGE_PAGE // 16:
                with contextlib.suppress(OSError):  # the kernel may lack them
                    memory.madvise(mmap.MADV_HUGEPAGE)
            self._free = np.frombuffer(memory, np.uint8)
            self._free = self._free[-self._free.ctypes.data % _HUGE_PAGE :]
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        self._used += size
        return taken


def panel_for(columns: int, target: InstructionSet) -> int:
    """The width that wastes least. A narrower one than the target's needs more loads for each product."""
    usual = target.panel // target.lanes
    costs = {usual: 1, usual + 1: 1.04, usual - 1: 1.04, 2: 1.15 if usual > 2 else 1, 1: 1.6}
    return target.lanes * min(
        costs, key=lambda vectors: (columns + -columns % (vectors * target.lanes)) * costs[vectors]
    )


def pack(
    weights: np.ndarray, precision: str, target: InstructionSet, arena: Arena, fit: Fit | None = None, panel: int = 0
) -> Matrix:
    """`weights` are floats, or int8 codes with their `fit`. They are [width, columns], or that for each tap."""
    taps, width, columns = (weights := weights[None] if weights.ndim == 2 else weights).shape
    panel = panel or panel_for(columns, target)
    if precision not in ("fp32", "int16", "int8") or (precision == "int8" and width > WIDEST_INT8):
        raise Unsupported(f"{width} weights cannot be summed in {precision[:20]}")
    offsets, smoothing = np.zeros(columns, np.float32), None
    if fit:
        codes, (scales, offsets, smoothing) = weights, fit
        if (precision, codes.dtype, smoothing.dtype, smoothing.buffer.size) != ("int8", np.int8, "float32", 8 * width):
            raise Unsupported("a fit is not for these weights")
    else:
        codes, scales = _rounded(weights, precision, target)
    if precision == "int8" and target.dot == "madd" and _largest_pairs(codes.astype(np.int16)).max() <= 128:
        precision = "narrow int8"
    depth, steps, count = 4 // CODE_SIZES[precision], steps_for(width, precision), -(-columns // panel)
    if (width, columns) != (padded := (steps * depth, count * panel)):
        codes = np.pad(codes, [(0, 0), (0, padded[0] - width), (0, padded[1] - columns)])
    memory = arena.take(codes.nbytes)
    panels = memory.view(codes.dtype).reshape(count, taps * steps, panel, depth)
    for at in range(depth):  # several times quicker than one transposition with so short a last axis
        panels[..., at] = codes[:, at::depth].reshape(taps * steps, count, panel).transpose(1, 0, 2)
    factors = np.zeros((2 + taps, count * panel), np.float32)
    factors[0, :columns], factors[1, :columns] = scales, offsets
    factors[2:] = codes.sum(1, dtype=np.int32) if depth == 4 else 0
    by_panel = View.of(factors.reshape(-1, count, panel).transpose(1, 0, 2))
    return Matrix(taps, width, columns, precision, panel, Buffer(len(memory), memory), by_panel.buffer, smoothing)


def _rounded(weights: np.ndarray, precision: str, target: InstructionSet) -> tuple[np.ndarray, np.ndarray]:
    """A column has one scale for all its taps, each of which is summed by itself."""
    weights = weights.astype(np.float32, copy=False)
    if precision == "fp32":
        return weights, np.ones(weights.shape[-1], np.float32)
    peaks = np.maximum(np.maximum(weights.max((0, 1)), -weights.min((0, 1))), np.float32(1e-30))
    scaled = weights * (1 / peaks)
    if precision == "int16":
        lengths, room = np.sqrt(np.einsum("tkn,tkn->tn", scaled, scaled).max(0)), math.sqrt(weights.shape[1]) / 2
        factors = (LONGEST_LENGTH - room) / np.maximum(lengths, LONGEST_LENGTH / LARGEST_CODE)
    elif target.dot == "madd":
        factors = 127 / np.maximum(_largest_pairs(scaled), 1)
    else:
        factors = np.full_like(peaks, 127)
    scaled *= factors
    return np.rint(scaled, out=scaled).astype(np.int16 if precision == "int16" else np.int8), peaks / factors


def _largest_pairs(weights: np.ndarray) -> np.ndarray:
    return np.abs(weights[:, :-1:2] + weights[:, 1::2]).max((0, 1), initial=0)

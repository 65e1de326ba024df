"""Weight matrices in panels, at the precision and for the target that will multiply by them."""

import contextlib
import functools
import math
import mmap
import sys
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.kernels.groups import GROUP, GROUP_BITS, STREAMS, Grouping
from hotlap.native.kernels.rounding import LARGEST_CODE, LONGEST_LENGTH, WIDEST_INT8
from hotlap.native.kernels.tiles import CODE_SIZES, steps_for
from hotlap.native.views import Buffer, Unsupported, View

_HUGE_PAGE = 2 << 20
_MOST_AT_ONCE = 64 << 20
_CACHED_WEIGHTS = 1 << 15
_PEAK_CODES = {8: (127,), 4: (8.0, 7.0, 7.5, 8.5)}
"""What a group's largest weight may become. The one that loses least is taken."""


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
    grouping: Grouping | None = None
    """How the panels are stored, if they hold int16 in fewer bits."""


class Fit(NamedTuple):
    scales: np.ndarray
    offsets: np.ndarray
    smoothing: View


class Arena:
    """Matrices lie one after another, so that prefetching past one's end reaches the next, and share huge pages."""

    def __init__(self) -> None:
        self._free, self.used = np.empty(0, np.uint8), 0

    def take(self, size: int) -> np.ndarray:
        """Zeros, aligned to a cache line."""
        if size > len(self._free):
            wanted = max(size, min(4 * self.used, _MOST_AT_ONCE)) + _HUGE_PAGE
            private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
            memory = mmap.mmap(-1, wanted + _HUGE_PAGE, **private)
            if sys.platform == "linux" and self.used + size >= _HUGE_PAGE // 16:
                with contextlib.suppress(OSError):  # the kernel may lack them
                    memory.madvise(mmap.MADV_HUGEPAGE)
            self._free = np.frombuffer(memory, np.uint8)
            self._free = self._free[-self._free.ctypes.data % _HUGE_PAGE :]
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        self.used += size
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
    if precision in GROUP_BITS and taps == 1 and not fit:
        return _in_groups(weights[0], Grouping(GROUP_BITS[precision], panel), arena)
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


def _in_groups(weights: np.ndarray, grouping: Grouping, arena: Arena) -> Matrix:
    (width, columns), (bits, panel) = weights.shape, grouping
    groups, count, fields = -(-width // GROUP), -(-columns // panel), 16 // bits
    stream, factors = grouping.stream_bytes(count * groups), np.zeros((count, 3, panel), np.float32)
    memory = arena.take(STREAMS * stream + count * groups * grouping.multiplier_bytes)
    streams = memory[: STREAMS * stream].reshape(STREAMS, -1)[:, : stream - stream % grouping.code_bytes]
    dealt, all_multipliers = (
        streams.reshape(STREAMS, -1, grouping.code_bytes),
        memory[STREAMS * stream :].reshape(count, -1),
    )
    for first in range(0, count, together := max(1, _CACHED_WEIGHTS // (width * panel))):
        taken = min(together, count - first)
        part, given = np.zeros((groups * GROUP, taken * panel), np.float32), weights[:, first * panel :]
        part[:width, : given.shape[1]] = given[:, : taken * panel]
        codes, multipliers, scales = _rounded_groups(part.reshape(groups, GROUP, -1), bits)
        codes = (codes.view(np.uint16) & (2**bits - 1)).reshape(-1, fields, 2, taken, panel)
        words = functools.reduce(np.bitwise_or, [codes[:, field] << bits * field for field in range(fields)])
        paired, numbers = (
            np.stack([words[:, at].swapaxes(0, 1) for at in range(2)], -1),
            first * groups + np.arange(taken * groups),
        )
        dealt[numbers % STREAMS, numbers // STREAMS] = paired.reshape(len(numbers), -1).view(np.uint8)
        by_panel = multipliers.reshape(groups, taken, panel).swapaxes(0, 1).reshape(taken, -1)
        all_multipliers[first : first + taken] = by_panel.view(np.uint8)
        factors[first : first + taken, 0] = scales.reshape(taken, panel)
    panels_held, factors_held = Buffer(len(memory), memory), View.of(factors).buffer
    return Matrix(1, width, columns, "int16", panel, panels_held, factors_held, grouping=grouping)


def _rounded_groups(weights: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From [groups, GROUP, columns], which it overwrites: codes, each group's multiplier and each column's scale."""
    high, low, limit, coarsest = weights.max(1), weights.min(1), 2 ** (bits - 1), min(_PEAK_CODES[bits])
    peaks = np.where(high > -low, high, low)
    largest = np.maximum(np.abs(peaks).max(0), np.float32(1e-30))
    weights *= 1 / largest
    # Rounding moves a weight by half of its group's multiplier at most, and the column must stay short enough.
    lengths = np.sqrt(np.einsum("gkn,gkn->n", weights, weights)) * (1 + math.sqrt(GROUP) / 2 / coarsest)
    room, highest = LONGEST_LENGTH - math.sqrt(len(weights) * GROUP) / 2, (LARGEST_CODE // limit - 1) * coarsest
    factors = room / np.maximum(lengths, room / highest)
    peaks = peaks / largest * factors

    def codes_for(multipliers: np.ndarray) -> np.ndarray:
        codes = weights * (factors / multipliers)[:, None]
        return np.rint(codes, out=codes) if bits == 8 else np.rint(codes, out=codes).clip(-limit, limit - 1, out=codes)

    def loss(multipliers: np.ndarray) -> np.ndarray:
        errors = codes_for(multipliers) * (multipliers / factors)[:, None] - weights
        return np.einsum("gkn,gkn->gn", errors, errors)

    # There is one more negative code than positive ones, so with few bits the peak is turned that way.
    signs = np.float32(1) if bits == 8 else np.where(peaks > 0, np.float32(-1), np.float32(1))
    tried = np.array([np.ceil(np.abs(peaks) / code).clip(1) * signs for code in _PEAK_CODES[bits]])
    best = tried[0] if len(tried) == 1 else np.choose(np.argmin([*map(loss, tried)], 0), tried)
    return codes_for(best).astype(np.int16), best.astype(np.uint8 if bits == 8 else np.int16), largest / factors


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

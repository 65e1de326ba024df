"""The Triton GEMM behind `linear` and `collect`: C[m, n] = A[m, k] @ B[n, k].T + bias, accumulated in fp32.

The shipped model was trained on timings of this kernel. A change to its loop or its grid calls for new timings.
"""

import itertools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

_SUM_BLOCK = 1024
_SHARED_BYTES = 227 * 1024  # the most that one block may have on Hopper


class GemmConfig(NamedTuple):
    tile_m: int
    tile_n: int
    tile_k: int
    num_warps: int
    num_stages: int
    split_k: int


@triton.jit(do_not_specialize=["m"])
def gemm_kernel(a, b, bias, c, m, n, k, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr, SPLIT: tl.constexpr):  # type: ignore[no-untyped-def]
    # It has neither TMA loads nor a persistent schedule.
    # Blocks go down bands of eight tile rows, so that neighbours share their tiles of B in L2.
    tiles_m, tiles_n = tl.cdiv(m, TM), tl.cdiv(n, TN)
    band, within = tl.program_id(0) // (8 * tiles_n), tl.program_id(0) % (8 * tiles_n)
    height = tl.minimum(tiles_m - band * 8, 8)
    rows = (band * 8 + within % height) * TM + tl.arange(0, TM)
    cols = (within // height) * TN + tl.arange(0, TN)
    part = tl.program_id(1)
    depth = part * TK + tl.arange(0, TK)
    a += rows[:, None] * k + depth[None, :]
    b += cols[None, :] * k + depth[:, None]
    total = tl.zeros((TM, TN), tl.float32)
    for done in range(0, k, TK * SPLIT):
        inside = depth < k - done
        x = tl.load(a, (rows[:, None] < m) & inside[None, :], 0.0)
        w = tl.load(b, (cols[None, :] < n) & inside[:, None], 0.0)
        total = tl.dot(x, w, total)
        a += TK * SPLIT
        b += TK * SPLIT
    if bias is not None:
        total += tl.load(bias + cols, cols < n, 0.0).to(tl.float32)[None, :]
    c += (part * m + rows[:, None]) * n + cols[None, :]
    tl.store(c, total.to(c.dtype.element_ty), (rows[:, None] < m) & (cols[None, :] < n))


@triton.jit(do_not_specialize=["m"])
def sum_kernel(parts, bias, c, m, n, SPLIT: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    # A second pass in place of atomic adds, whose order would change the result from call to call.
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(SPLIT):
        total += tl.load(parts + part * m * n + at, at < m * n, 0.0)
    if bias is not None:
        total += tl.load(bias + at % n).to(tl.float32)
    tl.store(c + at, total.to(c.dtype.element_ty), at < m * n)


def launch(config: GemmConfig, a: Any, b: Any, bias: Any, out: Any, parts: Any = None) -> None:
    """All tensors are contiguous. `parts` is fp32 scratch of split_k · m · n elements, allocated if it is not given."""
    tile_m, tile_n, tile_k, warps, stages, split = config
    n, k = b.shape
    m = a.numel() // k
    kernel = gemm_kernel[(-(-m // tile_m) * -(-n // tile_n), split)]
    if split == 1:
        kernel(a, b, bias, out, m, n, k, tile_m, tile_n, tile_k, split, num_warps=warps, num_stages=stages)
        return
    if parts is None:
        parts = torch.empty(split * m * n, dtype=torch.float32, device=a.device)
    kernel(a, b, None, parts, m, n, k, tile_m, tile_n, tile_k, split, num_warps=warps, num_stages=stages)
    sum_kernel[(-(-m * n // _SUM_BLOCK),)](parts, bias, out, m, n, split, _SUM_BLOCK)


def is_addressable(m: int, n: int, k: int, split_k: int) -> bool:
    """The kernels' offsets are 32-bit."""
    return max(m * k, n * k, split_k * m * n + _SUM_BLOCK) < 2**31


def all_configs() -> list[GemmConfig]:
    choices = ((16, 32, 64, 128, 256), (32, 64, 128, 256), (32, 64, 128, 256), (4, 8), (3, 5), (1, 4))
    return [config for config in itertools.starmap(GemmConfig, itertools.product(*choices)) if _is_sensible(config)]


def _is_sensible(config: GemmConfig) -> bool:
    tile_m, tile_n, tile_k, warps, stages, split = config
    area = tile_m * tile_n
    fits = (tile_m + tile_n) * tile_k * 2 * stages <= _SHARED_BYTES and area <= 32768
    busy_warps = area >= 8192 if warps == 8 else area <= 16384
    deep_enough = tile_k > 32 or area >= 8192
    worth_splitting = split == 1 or (area <= 8192 and tile_k > 32 and stages > 3)
    return fits and busy_warps and deep_enough and worth_splitting

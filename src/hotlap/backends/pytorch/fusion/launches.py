"""The Triton kernels as functions on tensors, which run as they are and can also be traced into a compilation."""

import math
from typing import Any, NamedTuple

import torch

from hotlap.backends.pytorch.fusion.triton_kernels import attention_kernel, convolution_kernel

Pair = tuple[int, int]


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def _launcher(kernel: Any, like: torch.Tensor) -> Any:
    return kernel if type(like) is torch.Tensor else torch.library.wrap_triton(kernel)


def convolution(
    tile: Tile,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    shortcut: torch.Tensor | None,
    stride: Pair,
    padding: Pair,
    rectifies: bool,
) -> torch.Tensor:
    """The result is in channels-last layout, and inputs in that layout are not copied."""
    x, weight = x.permute(0, 2, 3, 1).contiguous(), weight.permute(0, 2, 3, 1).contiguous()
    added = bias if shortcut is None else shortcut.permute(0, 2, 3, 1).contiguous()
    (n, *span, depth), sizes = weight.shape, x.shape[1:3]
    out_sizes = [(sizes[at] + 2 * padding[at] - span[at]) // stride[at] + 1 for at in range(2)]
    out = x.new_empty((len(x), *out_sizes, n))
    m, slides = out.numel() // n, (*span, *stride, *padding) != (1, 1, 1, 1, 0, 0)
    _launcher(convolution_kernel, x)[(-(-m // tile.rows) * -(-n // tile.columns),)](
        *(x, weight, bias, added, out, m, n, depth, int(shortcut is not None), int(rectifies)),
        *(*sizes, *out_sizes, *span, *stride, *padding),
        SLIDES=slides,
        TM=tile.rows,
        TN=tile.columns,
        TK=math.gcd(tile.depth, depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out.permute(0, 3, 1, 2)


def attention(
    tile: Tile,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
    scale: float,
    rows_first: bool,
) -> torch.Tensor:
    """All four have four axes. `rows_first` lays the result out as [batch, row, head, feature]."""
    batch, heads, queries, width = q.shape
    q, k, v = (each if each.stride(3) == 1 else each.contiguous() for each in (q, k, v))
    out = q.new_empty((batch, queries, heads, width) if rows_first else q.shape)
    out_strides = (out.stride(0), out.stride(2), out.stride(1)) if rows_first else out.stride()[:3]
    kind, mask_strides = 0, [0, 0, 0]
    if mask is not None:
        kind = 1 if mask.dtype is torch.bool else 2
        mask = mask[tuple(slice(None if step else 1) for step in mask.stride()[:3])].contiguous()
        mask_strides = [mask.stride(axis) * (mask.shape[axis] > 1) for axis in range(3)]
    _launcher(attention_kernel, q)[(batch * heads * -(-queries // tile.rows),)](
        *(q, k, v, q if mask is None else mask, out, heads, queries, k.shape[2]),
        *(*q.stride()[:3], *k.stride()[:3], *v.stride()[:3], *mask_strides, *out_strides),
        SCALE=scale,
        MASK=kind,
        CAUSAL=causal,
        WIDTH=width,
        TM=tile.rows,
        TN=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out.transpose(1, 2) if rows_first else out

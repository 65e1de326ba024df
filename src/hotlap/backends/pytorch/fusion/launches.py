"""The Triton kernels as functions on tensors, which run as they are and can also be traced into a compilation."""

import math
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from hotlap.backends.pytorch.fusion.triton_kernels import attention_kernel, lstm_kernel, product_kernel

Pair = tuple[int, int]
_FLAT = (0,) * 11


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def _launcher(kernel: Any, like: torch.Tensor) -> Any:
    return kernel if type(like) is torch.Tensor else torch.library.wrap_triton(kernel)


def linear(tile: Tile, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, activation: str) -> torch.Tensor:
    out = x.new_empty((*x.shape[:-1], weight.shape[0]))
    return _product(tile, x.contiguous(), weight.contiguous(), bias, None, out, activation, _FLAT)


def convolution(
    tile: Tile,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    shortcut: torch.Tensor | None,
    stride: Pair,
    padding: Pair,
    activation: str,
) -> torch.Tensor:
    """The result is in channels-last layout, and inputs in that layout are not copied."""
    x, weight = x.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1)
    sizes = [(x.shape[at + 1] + 2 * padding[at] - weight.shape[at + 1]) // stride[at] + 1 for at in range(2)]
    out = x.new_empty((x.shape[0], *sizes, weight.shape[0]))
    if x.shape[3] % 16:
        x, weight = _by_lines(x, weight, stride[1], padding[1], sizes[1])
        stride, padding = (stride[0], 1), (padding[0], 0)
    geometry = (*x.shape[1:3], *sizes, *weight.shape[1:3], *stride, *padding, x.shape[3] // 8)
    if (*weight.shape[1:], *stride, *padding) == (1, 1, x.shape[3], 1, 1, 0, 0):
        geometry = _FLAT
    shortcut = None if shortcut is None else shortcut.permute(0, 2, 3, 1).contiguous()
    _product(tile, x.contiguous(), weight.contiguous(), bias, shortcut, out, activation, geometry)
    return out.permute(0, 3, 1, 2)


def _by_lines(
    x: torch.Tensor, weight: torch.Tensor, step: int, padding: int, out_width: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """With few channels, as in a first layer, each line of a window becomes one tap, padded to suit tensor cores."""
    unit = 8 // math.gcd(8, step)
    channels = -(-x.shape[3] // unit) * unit
    depth, pitch = -(-weight.shape[2] * channels // 32) * 32, step * channels
    width = out_width - 1 + -(-depth // pitch)
    x = pad(x, (0, channels - x.shape[3], padding, width * step - padding - x.shape[2]))
    lines = pad(weight, (0, channels - weight.shape[3])).flatten(2)
    return x.reshape(*x.shape[:2], width, pitch), pad(lines, (0, depth - lines.shape[2])).unsqueeze(2)


def _product(
    tile: Tile,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    shortcut: torch.Tensor | None,
    out: torch.Tensor,
    activation: str,
    geometry: tuple[int, ...],
) -> torch.Tensor:
    n, depth = weight.shape[0], weight.shape[-1]
    m, adds, rectifies = out.numel() // n, int(shortcut is not None), int(activation == "relu")
    _launcher(product_kernel, x)[(-(-m // tile.rows) * -(-n // tile.columns),)](
        *(x, weight, bias, bias if shortcut is None else shortcut, out, m, n, depth, adds, rectifies, *geometry),
        SLIDES=geometry is not _FLAT,
        GELU=activation == "gelu",
        TM=tile.rows,
        TN=tile.columns,
        TK=math.gcd(tile.depth, depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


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


def lstm(
    tile: Tile, x: torch.Tensor, h: torch.Tensor, c: torch.Tensor, *weights: torch.Tensor, batch_first: bool
) -> tuple[torch.Tensor, ...]:
    """`weights` has three for each layer, with the directions joined: the input's, the state's, and the bias."""
    sides, (batch, hidden), steps = 3 * len(h) // len(weights), h.shape[1:], x.shape[batch_first]
    last_h, last_c = [], []
    for layer in range(len(weights) // 3):
        from_input, from_state, bias = weights[3 * layer : 3 * layer + 3]
        gates = torch.nn.functional.linear(x, from_input, bias).contiguous()
        first = [state[layer * sides : (layer + 1) * sides].contiguous() for state in (h, c)]
        x = x.new_empty((*x.shape[:2], sides * hidden))
        last_h.append(x.new_empty((sides, batch, hidden)))
        last_c.append(x.new_empty((sides, batch, hidden)))
        _launcher(lstm_kernel, x)[(-(-batch // tile.rows), sides)](
            *(gates, from_state.contiguous(), *first, x, last_h[-1], last_c[-1], batch, steps),
            *((1, steps) if batch_first else (batch, 1)),
            HIDDEN=hidden,
            WIDTH=max(16, 1 << (hidden - 1).bit_length()),
            TM=tile.rows,
            num_warps=tile.warps,
        )
    return x, torch.cat(last_h), torch.cat(last_c)

"""Triton kernels for half-precision layers. Sums are kept in float32, and offsets are 32-bit."""

import triton
import triton.language as tl

# Triton compiles again for each pattern of arguments that are 1 or a multiple of 16. These gain nothing from it.
_ANY_VALUE = ["m", "height", "width", "out_height", "out_width", "span_y", "span_x", "step_y", "step_x"]
_ANY_VALUE += ["pad_y", "pad_x", "adds", "rectifies"]


@triton.jit(do_not_specialize=_ANY_VALUE)
def convolution_kernel(  # type: ignore[no-untyped-def]
    x, weight, bias, shortcut, out, m, n, depth, adds, rectifies,
    height, width, out_height, out_width, span_y, span_x, step_y, step_x, pad_y, pad_x,
    SLIDES: tl.constexpr, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr,
):  # fmt: skip
    """out[m, n] = activation(windows of x * weight[n] + bias + shortcut), with channels last.

    `depth` is the number of input channels. Without SLIDES, each window is one pixel, and x is a plain matrix.
    """
    tiles_n = tl.cdiv(n, TN)
    rows = tl.program_id(0) // tiles_n * TM + tl.arange(0, TM)
    cols = tl.program_id(0) % tiles_n * TN + tl.arange(0, TN)
    along = tl.arange(0, TK)
    total = tl.zeros((TM, TN), tl.float32)
    if SLIDES:
        top = rows // out_width % out_height * step_y - pad_y
        left = rows % out_width * step_x - pad_x
        corner = (rows // (out_width * out_height) * height + top) * width + left
        weight += cols[None, :] * (span_y * span_x * depth) + along[:, None]
        down, across, done = 0, 0, 0
        for _ in range(span_y * span_x * (depth // TK)):
            inside = (rows < m) & (top + down >= 0) & (top + down < height)
            inside &= (left + across >= 0) & (left + across < width)
            start = (corner + down * width + across) * depth + done * TK
            window = tl.load(x + start[:, None] + along[None, :], inside[:, None], 0.0)
            total = tl.dot(window, tl.load(weight, cols[None, :] < n, 0.0), total)
            weight += TK
            tap_ends = done + 1 == depth // TK
            line_ends = tap_ends & (across + 1 == span_x)
            done = tl.where(tap_ends, 0, done + 1)
            across = tl.where(line_ends, 0, tl.where(tap_ends, across + 1, across))
            down = tl.where(line_ends, down + 1, down)
    else:
        x += rows[:, None] * depth + along[None, :]
        weight += cols[None, :] * depth + along[:, None]
        for _ in range(depth // TK):
            total = tl.dot(tl.load(x, rows[:, None] < m, 0.0), tl.load(weight, cols[None, :] < n, 0.0), total)
            x += TK
            weight += TK
    at, wanted = rows[:, None] * n + cols[None, :], (rows[:, None] < m) & (cols[None, :] < n)
    total += tl.load(bias + cols, cols < n, 0.0).to(tl.float32)[None, :]
    if adds != 0:
        total += tl.load(shortcut + at, wanted, 0.0).to(tl.float32)
    total = tl.where((total < 0) & (rectifies != 0), 0.0, total)  # unlike a maximum, this keeps a NaN
    tl.store(out + at, total.to(out.dtype.element_ty), wanted)


@triton.jit
def attention_kernel(  # type: ignore[no-untyped-def]
    q, k, v, mask, out, heads, queries, keys,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row,
    mask_batch, mask_head, mask_row, out_batch, out_head, out_row,
    SCALE: tl.constexpr, MASK: tl.constexpr, CAUSAL: tl.constexpr,
    WIDTH: tl.constexpr, TM: tl.constexpr, TN: tl.constexpr,
):  # fmt: skip
    """softmax(q * k.T * SCALE + mask) * v, a block of keys at a time. MASK is 0 for none, 1 for bool, 2 for added."""
    tiles = tl.cdiv(queries, TM)
    batch, head = tl.program_id(0) // tiles // heads, tl.program_id(0) // tiles % heads
    rows, features = tl.program_id(0) % tiles * TM + tl.arange(0, TM), tl.arange(0, WIDTH)
    real = rows[:, None] < queries
    asked = tl.load(q + batch * q_batch + head * q_head + rows[:, None] * q_row + features[None, :], real, 0.0)
    k += batch * k_batch + head * k_head + features[:, None]
    v += batch * v_batch + head * v_head + features[None, :]
    mask += batch * mask_batch + head * mask_head + rows[:, None] * mask_row
    highest = tl.full((TM,), float("-inf"), tl.float32)
    mass, total = tl.zeros((TM,), tl.float32), tl.zeros((TM, WIDTH), tl.float32)
    for first in range(0, keys, TN):
        cols = first + tl.arange(0, TN)
        seen = real & (cols[None, :] < keys)
        scores = tl.dot(asked, tl.load(k + cols[None, :] * k_row, cols[None, :] < keys, 0.0)) * SCALE
        if MASK == 1:
            seen &= tl.load(mask + cols[None, :], seen, 0) != 0
        if MASK == 2:
            scores += tl.load(mask + cols[None, :], seen, 0.0).to(tl.float32)
        if CAUSAL:
            seen &= cols[None, :] <= rows[:, None]
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        level = tl.where(higher == float("-inf"), 0.0, higher)
        shares, fading = tl.exp(scores - level[:, None]), tl.exp(highest - level)
        values = tl.load(v + cols[:, None] * v_row, cols[:, None] < keys, 0.0)
        total = tl.dot(shares.to(values.dtype), values, total * fading[:, None])
        mass, highest = mass * fading + tl.sum(shares, 1), higher
    total /= tl.where(mass == 0, 1.0, mass)[:, None]  # a row that may see nothing gives zeros, as in torch
    out += batch * out_batch + head * out_head + rows[:, None] * out_row + features[None, :]
    tl.store(out, total.to(out.dtype.element_ty), real)

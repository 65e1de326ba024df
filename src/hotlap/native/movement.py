"""The nodes that move values or compute with shapes. Each takes the trace, its inputs and its settings."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hotlap.native.kernels.lookup import Lookup
from hotlap.native.kernels.maps import leading
from hotlap.native.trace import Regrouped, Tensor, Trace, regrouped
from hotlap.native.views import Unsupported, View, common_shape

_MOST_KNOWN = 1 << 28


def _numbers(tensor: Any) -> list[int]:
    if not isinstance(tensor, np.ndarray):
        raise Unsupported("a shape depends on the inputs' values")
    return tensor.ravel().tolist()


def _axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Unsupported("an axis is outside its tensor")
    return axis % rank


def _plain(trace: Trace, x: Tensor) -> np.ndarray | View:
    return x if isinstance(x, np.ndarray) else trace.view(x)


def _with_shape(trace: Trace, x: Tensor, shape: Sequence[int]) -> Tensor:
    if isinstance(x, np.ndarray):
        return x.reshape(shape)
    view = x.view if isinstance(x, Regrouped) else x
    return view.reshaped(shape) or regrouped(view, tuple(shape)) or trace.reshaped(view, shape)


def reshape(trace: Trace, x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    old = x.shape
    sizes = [old[axis] if size == 0 and not allowzero else size for axis, size in enumerate(_numbers(shape))]
    if -1 in sizes:
        sizes[sizes.index(-1)] = math.prod(old) // -math.prod(sizes)
    if min(sizes, default=0) < 0:
        raise Unsupported("a size is negative")
    return _with_shape(trace, x, sizes)


def flatten(trace: Trace, x: Tensor, axis: int = 1) -> Tensor:
    return _with_shape(trace, x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def squeeze(trace: Trace, x: Tensor, axes: Tensor | None = None) -> Tensor:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = ones if axes is None else [_axis(axis, x.ndim) for axis in _numbers(axes)]
    return _with_shape(trace, x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def unsqueeze(trace: Trace, x: Tensor, axes: Tensor) -> Tensor:
    shape, added = list(x.shape), _numbers(axes)
    for axis in sorted([_axis(axis, len(shape) + len(added)) for axis in added]):
        shape.insert(axis, 1)
    return _with_shape(trace, x, shape)


def transpose(trace: Trace, x: Tensor, perm: Sequence[int] | None = None) -> Tensor:
    perm = range(x.ndim)[::-1] if perm is None else perm
    if sorted(perm) != list(range(x.ndim)):
        raise Unsupported("a transpose does not name each axis once")
    if not isinstance(x, Regrouped):
        return x.transpose(perm) if isinstance(x, np.ndarray) else x.transposed(perm)
    view = x.view.transposed([part for axis in perm for part in x.groups[axis]])
    return _with_shape(trace, view, [x.shape[axis] for axis in perm])


def expand(trace: Trace, x: Tensor, shape: Tensor) -> Tensor:
    if min(sizes := tuple(_numbers(shape)), default=1) < 1:
        raise Unsupported("a tensor is empty")
    whole = common_shape([x.shape, sizes])
    if any(size not in (1, new) for size, new in zip(sizes[::-1], whole[::-1], strict=False)):
        raise Unsupported(f"{x.shape} does not broadcast with {sizes}")
    return np.broadcast_to(x, whole) if isinstance(x, np.ndarray) else trace.view(x).broadcast(whole)


def _sliced(trace: Trace, x: Tensor, axis: int, picks: range) -> Tensor:
    if not isinstance(x, np.ndarray):
        view = trace.view(x)
        if not picks:  # as of the part that a rotary embedding leaves alone
            return np.empty((*view.shape[:axis], 0, *view.shape[axis + 1 :]), view.dtype)
        return view.sliced(axis, picks)
    cut = slice(picks.start, picks.stop if picks.stop >= 0 else None, picks.step) if picks else slice(0)
    return x[(*[slice(None)] * axis, cut)]


def slice_(
    trace: Trace, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    count = len(firsts := _numbers(starts))
    named, strides = (
        (range(count) if axes is None else _numbers(axes)),
        [1] * count if steps is None else _numbers(steps),
    )
    for axis, start, end, step in zip(named, firsts, _numbers(ends), strides, strict=True):
        size = x.shape[axis := _axis(axis, x.ndim)]
        if step < 0 and (start < -size or end >= 2**31 - 1):
            raise Unsupported("runtimes differ on a backward slice from outside its tensor")
        x = _sliced(trace, x, axis, range(size)[start:end:step])
    return x


def split(
    trace: Trace, x: Tensor, sizes: Tensor | None = None, *, parts: int, axis: int = 0, is_even: bool
) -> list[Tensor]:
    whole = x.shape[axis := _axis(axis, x.ndim)]
    each = -(-whole // parts)
    lengths = (
        [each] * (parts - 1) + [each if is_even else whole - each * (parts - 1)] if sizes is None else _numbers(sizes)
    )
    if sum(lengths) != whole or min(lengths) < 0:
        raise Unsupported("the parts do not make up the tensor")
    x = _plain(trace, x)
    return [_sliced(trace, x, axis, range(sum(lengths[:at]), sum(lengths[: at + 1]))) for at in range(len(lengths))]


def concat(trace: Trace, *parts: Tensor, axis: int) -> Tensor:
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts, axis)  # type: ignore[arg-type]
    axis = _axis(axis, parts[0].ndim)
    if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise Unsupported("tensors of different shapes are joined")
    views: list[View] = []
    for view in [trace.view(part) for part in parts if part.shape[axis]]:
        last = views[-1] if views else view
        follows = last.strides[axis] and view.offset == last.offset + last.shape[axis] * last.strides[axis]
        if follows and (view.buffer, view.strides) == (last.buffer, last.strides):  # as the halves of a Split do
            joined = (*view.shape[:axis], last.shape[axis] + view.shape[axis], *view.shape[axis + 1 :])
            view = views.pop().with_axes(joined, view.strides)
        views.append(view)
    shape, start = list(views[0].shape), 0
    shape[axis] = sum(view.shape[axis] for view in views)
    result = View.new(views[0].dtype, shape, leading(views).layout)
    for view in views:
        trace.copy(view, result.sliced(axis, range(start, start := start + view.shape[axis])))
    return result


def pad(
    trace: Trace,
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    mode: str = "constant",
) -> Tensor:
    amounts, added = _numbers(pads), [(0, 0)] * x.ndim
    named = range(x.ndim) if axes is None else [_axis(axis, x.ndim) for axis in _numbers(axes)]
    for axis, before, after in zip(named, amounts[: len(named)], amounts[len(named) :], strict=True):
        added[axis] = (before, after)
    if mode != "constant":
        for axis, (before, after) in enumerate(added):
            x = concat(trace, *_with_edges(trace, x, axis, before, after, mode), axis=axis) if before or after else x
        return x
    grown, x = [(max(before, 0), max(after, 0)) for before, after in added], _plain(trace, x)
    filling = np.asarray(0 if value is None else _numbers(value), x.dtype).reshape(())
    if isinstance(x, np.ndarray):
        x = np.pad(x, grown, constant_values=filling)
    elif any(map(any, grown)):
        x = trace.bordered(x, grown, trace.view(filling), partial(trace.copy, x))
    for axis, (before, after) in enumerate(added):
        if x.shape[axis] + min(before, 0) + min(after, 0) < 1:
            raise Unsupported("all of a tensor is cut off")
        x = _sliced(trace, x, axis, range(-min(before, 0), x.shape[axis] + min(after, 0)))
    return x


def _with_edges(trace: Trace, x: Tensor, axis: int, before: int, after: int, mode: str) -> list[Tensor]:
    size, x = x.shape[axis], _plain(trace, x)
    if min(before, after) < 0 or (mode != "edge" and max(before, after) > size - (mode == "reflect")):
        raise Unsupported("padding is negative, or longer than what it repeats")
    left, right = {
        "edge": (range(1), range(size - 1, size)),
        "reflect": (range(before, 0, -1), range(size - 2, size - 2 - after, -1)),
        "wrap": (range(size - before, size), range(after)),
    }[mode]

    def edge(picks: range, count: int) -> list[Tensor]:
        shape = np.array([*x.shape[:axis], count, *x.shape[axis + 1 :]])
        return [expand(trace, _sliced(trace, x, axis, picks), shape)] if count else []

    return [*edge(left, before), x, *edge(right, after)]


def tile(trace: Trace, x: Tensor, repeats: Tensor) -> Tensor:
    pairs = list(zip(_numbers(repeats), x.shape, strict=True))
    apart = _with_shape(trace, x, [size for _, own in pairs for size in (1, own)])
    return _with_shape(trace, expand(trace, apart, np.array(pairs).ravel()), [count * own for count, own in pairs])


def depth_to_space(trace: Trace, x: Tensor, blocksize: int | list[int], mode: str = "DCR") -> Tensor:
    """A list gives each axis its own block size."""
    batch, depth, *sizes = x.shape
    blocks, count = [blocksize] * 2 if isinstance(blocksize, int) else blocksize, len(sizes)
    channels, is_outer = depth // math.prod(blocks), mode == "CRD"
    apart = _with_shape(trace, x, [batch, *([channels, *blocks] if is_outer else [*blocks, channels]), *sizes])
    pairs = [axis for at in range(count) for axis in (2 + count + at, 1 + is_outer + at)]
    moved = transpose(trace, apart, [0, 1 if is_outer else 1 + count, *pairs])
    return _with_shape(trace, moved, [batch, channels, *[n * block for n, block in zip(sizes, blocks, strict=True)]])


def space_to_depth(trace: Trace, x: Tensor, blocksize: int) -> Tensor:
    batch, channels, height, width = x.shape
    height, width = height // blocksize, width // blocksize
    apart = _with_shape(trace, x, [batch, channels, height, blocksize, width, blocksize])
    return _with_shape(
        trace, transpose(trace, apart, [0, 3, 5, 1, 2, 4]), [batch, channels * blocksize**2, height, width]
    )


def _checked(indices: np.ndarray, sizes: Any) -> np.ndarray:
    if ((indices < -sizes) | (indices >= sizes)).any():
        raise Unsupported("an index is outside its table")
    return indices % sizes


def gather(trace: Trace, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis, shape = _axis(axis, x.ndim), x.shape
    result_shape = (*shape[:axis], *indices.shape, *shape[axis + 1 :])
    if isinstance(indices, np.ndarray) and indices.size:
        if isinstance(x, np.ndarray) and x.size < 1024:
            return np.asarray(x.take(indices, axis))
        picks = _checked(indices, shape[axis]).ravel()
        if (np.diff(picks) == 1).all():  # as positions are
            return _with_shape(trace, _sliced(trace, x, axis, range(picks[0], picks[-1] + 1)), result_shape)
        if isinstance(x, np.ndarray):
            return x.take(indices, axis)
    grouped = (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))
    table, listed = trace.reshaped(trace.contiguous(trace.view(x)), grouped), trace.contiguous(trace.view(indices))
    if listed.dtype not in ("int32", "int64"):
        raise Unsupported("indices are not integers")
    return trace.add(Lookup([table, listed], View.new(table.dtype, result_shape)))


def gather_nd(trace: Trace, x: Tensor, indices: np.ndarray) -> Tensor:
    sizes = x.shape[: indices.shape[-1]]
    flat = np.ravel_multi_index(tuple(np.moveaxis(_checked(indices, np.array(sizes)), -1, 0)), sizes)
    return gather(trace, _with_shape(trace, x, (math.prod(sizes), *x.shape[len(sizes) :])), np.asarray(flat, np.int64))


def gather_elements(trace: Trace, x: Tensor, indices: np.ndarray, axis: int = 0) -> Tensor:
    places: list[Any] = list(np.indices(indices.shape, sparse=True))
    places[axis] = _checked(indices, x.shape[axis])
    flat = np.ravel_multi_index(tuple(places), x.shape).astype(np.int64)
    return gather(trace, _with_shape(trace, x, (math.prod(x.shape),)), flat)


def range_(trace: Trace, start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> Tensor:
    if len(numbers := range(start.item(), limit.item(), delta.item())) > _MOST_KNOWN:
        raise Unsupported("a range is too long")
    return np.arange(numbers.start, numbers.stop, numbers.step, dtype=start.dtype)


MOVEMENTS: dict[str, Callable[..., Any]] = {
    "Identity": lambda trace, x: x,
    "Shape": lambda trace, x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda trace, x: np.array(math.prod(x.shape), np.int64),
    "Range": range_, "Reshape": reshape, "Flatten": flatten, "Squeeze": squeeze, "Unsqueeze": unsqueeze,
    "Transpose": transpose, "Expand": expand, "Slice": slice_, "Split": split, "Concat": concat, "Gather": gather,
    "GatherND": gather_nd, "GatherElements": gather_elements, "Pad": pad, "Tile": tile,
    "DepthToSpace": depth_to_space, "SpaceToDepth": space_to_depth,
}  # fmt: skip

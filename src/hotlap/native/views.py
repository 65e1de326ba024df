"""Tensors as strided views of buffers, so that reshaping, transposing, slicing and broadcasting move no data."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

ITEM_SIZES = {"float64": 8, "float32": 4, "int64": 8, "int32": 4, "int16": 2, "bool": 1, "uint8": 1}
DTYPE_NAMES = {np.dtype(name): name for name in ITEM_SIZES}  # NumPy is slow to name one
_MOST_BYTES = 1 << 46  # sizes are multiplied in 64 bits

Shape = tuple[int, ...]


class Unsupported(Exception):
    """No kernel takes this node, or these sizes."""


class Buffer:
    """Memory that is constant, or that a schedule finds a place for."""

    __slots__ = ("_peak", "address", "array", "base", "size")

    def __init__(self, size: int, array: np.ndarray | None = None) -> None:
        if not 0 < size < _MOST_BYTES:
            raise Unsupported("a tensor is empty, or too large")
        self.size, self.array = size, array
        self.base = 0
        """Which of a call's arrays it lies in. 0 for a constant."""
        self.address = 0 if array is None else array.__array_interface__["data"][0]
        """From the start of that array."""
        self._peak: float | None = None

    def is_below(self, limit: float) -> bool:
        """Whether a constant's magnitudes are, and none is NaN."""
        if self._peak is None:
            assert self.array is not None
            self._peak = max(float(self.array.max()), -float(self.array.min()))
        return self._peak < limit


class View(NamedTuple):
    """The offset and strides are in bytes. An axis of size 1 has stride 0."""

    buffer: Buffer
    dtype: str
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def new(cls, dtype: str, shape: Sequence[int], order: Sequence[int] | None = None) -> "View":
        """`order` lists the axes from the slowest in memory to the fastest."""
        strides, size = _laid_out(shape := tuple(shape), tuple(order or ()), ITEM_SIZES[dtype])
        return cls(Buffer(size), dtype, shape, strides)

    @classmethod
    def of(cls, array: np.ndarray) -> "View":
        stored = np.asarray(without_repeats(array), order="C")
        if (dtype := DTYPE_NAMES.get(stored.dtype)) is None:
            raise Unsupported(f"no kernel takes {stored.dtype}")
        strides = tuple([stride * (size > 1) for size, stride in zip(stored.shape, stored.strides, strict=True)])
        return cls(Buffer(stored.nbytes, stored), dtype, array.shape, strides)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def reach(self) -> int:
        """The end of its last element, from the start of the buffer."""
        return self.offset + _span(self.shape, self.strides) + ITEM_SIZES[self.dtype]

    @property
    def order(self) -> list[int]:
        """As for `new`. Axes that take no room come first."""
        return list(_order(self.strides))

    @property
    def is_contiguous(self) -> bool:
        flat = self.reshaped((self.size,))
        return flat is not None and flat.has_dense_rows

    @property
    def layout(self) -> list[int] | None:
        """The `order` for a tensor that is made from this one: channels stay last."""
        is_picture = self.ndim > 2 and self.strides[1] == ITEM_SIZES[self.dtype] and any(self.strides[2:])
        return channels_last(self.ndim) if is_picture else None

    @property
    def has_dense_rows(self) -> bool:
        return self.shape[-1] == 1 or self.strides[-1] == ITEM_SIZES[self.dtype]

    def has_rows(self, count: int) -> bool:
        """Whether its first axes go through so many rows, each of which has its own equal part of the buffer."""
        shape, (row, rest) = self.shape, divmod(self.buffer.size, count)
        axes = next((at for at in range(len(shape), 0, -1) if math.prod(shape[:at]) == count), 0)
        if rest or min(self.strides, default=0) < 0 or merged(shape[:axes], [self.strides]) != [(count, [row])]:
            return False
        return self.reach - (count - 1) * row <= row

    def with_axes(self, shape: Sequence[int], strides: Sequence[int], moved: int = 0) -> "View":
        return tuple.__new__(View, (self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + moved))

    def transposed(self, order: Sequence[int]) -> "View":
        return self.with_axes([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def broadcast(self, shape: Shape) -> "View":
        if shape == self.shape:
            return self
        extra = len(shape) - len(self.shape)
        if (
            extra < 0
            or 0 in shape
            or any(old not in (1, new) for old, new in zip(self.shape, shape[extra:], strict=True))
        ):
            raise Unsupported(f"{self.shape} does not broadcast to {shape}")
        return self.with_axes(shape, (0,) * extra + self.strides)

    def compact(self) -> "View":
        """With size 1 along each axis that only repeats."""
        sizes = [size if stride else 1 for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.with_axes(sizes, self.strides)

    def sliced(self, axis: int, picks: range) -> "View":
        if not picks or not (0 <= picks[0] < self.shape[axis] and 0 <= picks[-1] < self.shape[axis]):
            raise Unsupported("a slice is empty, or outside its tensor")
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(picks), strides[axis] * picks.step * (len(picks) > 1)
        return self.with_axes(shape, strides, picks.start * self.strides[axis])

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """None if no strides give that shape."""
        strides = _restrided(self.shape, self.strides, tuple(shape))
        return None if strides is None else self.with_axes(shape, strides)


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


# Every new shape of a call is traced afresh, and one layer's arithmetic on shapes is the next one's.


@functools.lru_cache(256)
def _order(strides: Shape) -> Shape:
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]) or -math.inf))


@functools.lru_cache(256)
def _span(shape: Shape, strides: Shape) -> int:
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True) if stride > 0)


@functools.lru_cache(256)
def _laid_out(shape: Shape, order: Shape, size: int) -> tuple[Shape, int]:
    strides = [0] * len(shape)
    for axis in reversed(order or range(len(shape))):
        if shape[axis] != 1:
            strides[axis] = size
            size *= max(shape[axis], 0)
    return tuple(strides), size


@functools.lru_cache(256)
def _restrided(old: Shape, old_strides: Shape, shape: Shape) -> Shape | None:
    if math.prod(shape) != math.prod(old) or min(shape, default=1) < 1:
        raise Unsupported(f"{old} cannot be reshaped to {shape}")
    runs, strides, left, stride = merged(old, [old_strides]), [], 1, 0
    for size in reversed(shape):
        if size > 1 and left == 1:
            left, (stride,) = runs.pop()
        if left % size:
            return None
        strides.append(stride * (size > 1))
        left, stride = left // size, stride * size
    return tuple(strides[::-1])


def merged(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[tuple[int, list[int]]]:
    """The fewest axes that walk several views of one shape in the same order, each with every view's stride."""
    axes: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(shape):
        if size > 1:
            steps = [each[axis] for each in strides]
            if axes and axes[-1][1] == [step * size for step in steps]:
                size *= axes.pop()[0]
            axes.append((size, steps))
    return axes


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """What they broadcast to, if they do: `View.broadcast` finds out."""
    return _common_shape(*shapes)


@functools.lru_cache(256)
def _common_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    return tuple(map(max, zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True)))


def without_repeats(array: np.ndarray) -> np.ndarray:
    if not array.ndim or all(array.strides):
        return array
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]

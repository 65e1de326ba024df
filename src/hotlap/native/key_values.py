"""A generation's keys and values, and the nodes that write and read them."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from hotlap.native.kernels.attention import WIDEST_HEAD
from hotlap.native.kernels.cached import BLOCK, CachedAttention, Remember, Widths
from hotlap.native.kernels.rounding import LARGEST_CODE
from hotlap.native.lowering import Loader, Traced, floats
from hotlap.native.threads import aligned_bytes
from hotlap.native.trace import Tensor, Trace
from hotlap.native.views import Unsupported, View

CACHES = ("hotlap cache", "hotlap cross cache")
COUNTS = "hotlap counts"
"""int64: for each of the caches, the place of the first new key, and how many there are with the new ones."""
_LEAST_BLOCKS = 4


class Layout(NamedTuple):
    layers: int
    heads: int
    widths: Widths

    @classmethod
    def of(cls, numbers: list[int]) -> "Layout":
        layers, heads, *widths = numbers
        if not all(type(each) is int and each > 0 for each in numbers) or max(widths) > WIDEST_HEAD:
            raise Unsupported("its attention has a shape that no kernel takes")
        return cls(layers, heads, Widths(*widths))


class KeyValues:
    """Of every layer, for a batch of sequences."""

    def __init__(self, layout: Layout, batch: int) -> None:
        self.layout, self.length = layout, 0
        self._allocate(0, batch)
        self._writes = itertools.count(1)

    @property
    def batch(self) -> int:
        return self.memory.shape[1]

    def _allocate(self, blocks: int, batch: int) -> None:
        size = self.layout.layers * self.layout.heads * self.layout.widths.dtype.itemsize
        self.memory = aligned_bytes(blocks * batch * size).reshape(blocks, batch, size)
        self._versions = np.zeros((blocks, batch), np.int64)  # blocks that hold the same have the same

    def make_room(self, tokens: int) -> None:
        """For so many more, which are about to be written."""
        first, stop = self.length // BLOCK, -(-(self.length + tokens) // BLOCK)
        if stop > len(self.memory):
            memory, versions, used = self.memory, self._versions, -(-self.length // BLOCK)
            self._allocate(max(stop, used + used // 2, _LEAST_BLOCKS), self.batch)
            self.memory[:used], self._versions[:used] = memory[:used], versions[:used]
        self._versions[first:stop] = np.arange(self.batch) + next(self._writes) * 2**24

    def reorder(self, rows: np.ndarray) -> None:
        """Each sequence goes on from one of the present ones. Beams share their start, which is not copied again."""
        memory, versions, used = self.memory, self._versions, -(-self.length // BLOCK)
        wanted = versions[:used, rows]
        if len(rows) != self.batch:
            self._allocate(len(memory), len(rows))
        for block, differs in enumerate(wanted != self._versions[:used]):
            self.memory[block, differs] = memory[block, rows[differs]]
        self._versions[:used] = wanted

    def _blocks(self, layer: int) -> np.ndarray:
        """[batch, heads, blocks]"""
        blocks = self.memory[: -(-self.length // BLOCK)].view(self.layout.widths.dtype)
        return blocks[..., layer * self.layout.heads :][..., : self.layout.heads].transpose(1, 2, 0)

    def read(self, layer: int) -> list[np.ndarray]:
        """Its keys and its values, as floats [batch, heads, tokens, width]."""
        blocks, found = self._blocks(layer), []
        for name, codes in (("key", blocks["keys"].swapaxes(3, 4)), ("value", blocks["values"])):
            scales = blocks[f"{name}_scales"].reshape(*blocks.shape[:2], -1, 1)
            found.append(codes.reshape(*scales.shape[:3], -1)[:, :, : self.length] * scales[:, :, : self.length])
        return found

    def fill(self, layers: list[list[np.ndarray]]) -> None:
        """An empty one, from what `read` gives for each layer."""
        length, (count, heads, widths) = layers[0][0].shape[2], self.layout
        wanted = [[(self.batch, heads, length, width) for width in widths]] * count
        if [[each.shape for each in pair] for pair in layers] != wanted:
            raise Unsupported("the cache is not one of this model")
        self.make_room(length)
        self.length = length
        for layer, pair in enumerate(layers):
            blocks = self._blocks(layer)
            for name, rows in zip(widths._fields, pair, strict=True):
                rows = np.pad(rows, [(0, 0), (0, 0), (0, -length % BLOCK), (0, 0)]).reshape(*blocks.shape, BLOCK, -1)
                blocks[f"{name}_scales"] = scales = np.maximum(np.abs(rows).max(-1), 1e-20) / LARGEST_CODE
                if not np.isfinite(scales).all():
                    raise Unsupported("the cache is not finite")
                codes = np.rint(rows / scales[..., None])
                blocks[f"{name}s"] = codes.swapaxes(3, 4) if name == "key" else codes


class Growing(NamedTuple):
    """An input that is longer when the call runs than its view says. No other node can take it for a tensor."""

    name: str
    start: View
    added: int = 0
    """To a cache: the tokens that it has room for."""


def _given(value: Any, name: str | None = None) -> View:
    if not isinstance(value, Growing) or value.name != (name or value.name) or (not name and value.name in CACHES):
        raise Unsupported("attention is not given its cache, or computes its bias from the tokens")
    return value.start


def _cache_of(cache: Any, is_cross: int, layout: Layout, layer: int) -> View:
    """[1, batch, heads, bytes]"""
    view, size = _given(cache, CACHES[is_cross]), layout.widths.dtype.itemsize
    if view.shape[2] != layout.layers * layout.heads * size:
        raise Unsupported("the layers' caches differ in shape")
    own = view.sliced(2, range(layer * layout.heads * size, (layer + 1) * layout.heads * size))
    return own.with_axes((1, view.shape[1], layout.heads, size), (0, view.strides[1], size, 1))


def _count(counts: Any, is_cross: int, at: int) -> View:
    return _given(counts, COUNTS).sliced(0, range(2 * is_cross + at, 2 * is_cross + at + 1))


def remember_node(load: Loader, layer: int, is_cross: int, layout: list[int]) -> Traced:
    shape = Layout.of(layout)

    def traced(trace: Trace, key: Tensor, value: Tensor, cache: Any, counts: Any) -> None:
        rows, result = (
            [trace.with_dense_rows(floats(trace, x, 4)) for x in (key, value)],
            _cache_of(cache, is_cross, shape, layer),
        )
        if [each.shape for each in rows] != [(*result.shape[1:3], cache.added, width) for width in shape.widths]:
            raise Unsupported("new keys or values do not fit their cache")
        trace.add(Remember([*rows, _count(counts, is_cross, 0)], result))

    return traced


def cached_attention_node(load: Loader, layer: int, is_cross: int, layout: list[int], scale: float) -> Traced:
    """Its result is [batch, tokens, heads, width]."""
    shape = Layout.of(layout)

    def traced(trace: Trace, query: Tensor, cache: Any, counts: Any, bias: Any = None) -> View:
        rows, kept = trace.with_dense_rows(floats(trace, query, 4)), _cache_of(cache, is_cross, shape, layer)
        batch, heads, tokens, width = rows.shape
        if batch % kept.shape[1] or heads % shape.heads or width != shape.widths.key:
            raise Unsupported("queries do not fit their cache")
        biases = [] if bias is None else [floats(trace, _given(bias), 4).broadcast((batch, heads, tokens, 1))]
        result = View.new("float32", (batch, tokens, heads, shape.widths.value))
        inputs = [rows, kept, _count(counts, is_cross, 1), *biases]
        trace.add(CachedAttention(inputs, result.transposed((0, 2, 1, 3)), shape.widths, float(scale)))
        return result

    return traced

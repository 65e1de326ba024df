"""What the calibration samples put into each layer, gathered in one pass."""

import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hotlap.model.signature import Feed
from hotlap.rewrites import graphs
from hotlap.rewrites.layers import Layer

BLOCK = 1024
"""Inputs are correlated within blocks of this many only, which bounds the time and memory for wide layers."""
_ROWS, _EXAMPLES = 8192, 384
MOST_SAMPLES = 256


@dataclass
class Ranges:
    """Per channel of one tensor."""

    highs: list[np.ndarray] = field(default_factory=list)
    """One for each sample, as `lows` is."""
    lows: list[np.ndarray] = field(default_factory=list)
    examples: list[np.ndarray] = field(default_factory=list)
    """A few rows of each sample."""
    rows: int = 0
    nonzero: np.ndarray | float = 0.0

    def add(self, channels_last: np.ndarray, examples: int, rng: np.random.Generator) -> None:
        rows = channels_last.reshape(-1, channels_last.shape[-1])
        self.highs.append(rows.max(0))
        self.lows.append(rows.min(0))
        self.examples.append(rows[rng.permutation(len(rows))[:examples]])
        self.rows += len(rows)
        self.nonzero = self.nonzero + np.count_nonzero(rows, axis=0)


class Moments:
    """The mean and blockwise covariance of the vectors that a layer's weight matrix multiplies."""

    def __init__(self, width: int) -> None:
        edges = np.linspace(0, width, math.ceil(width / BLOCK) + 1).astype(int)
        self.blocks = [slice(start, end) for start, end in itertools.pairwise(edges)]
        self._products = [np.zeros((block.stop - block.start,) * 2, np.float32) for block in self.blocks]
        self._origin: np.ndarray | None = None
        self._sum = np.zeros(width)
        self._pending: list[np.ndarray] = []
        self.count = 0

    def add(self, rows: np.ndarray) -> None:
        self._pending.append(rows)
        if sum(map(len, self._pending)) >= 512:  # a product of few rows runs far below the CPU's speed
            self._flush()

    def _flush(self) -> None:
        if not self._pending:
            return
        rows, self._pending = np.concatenate(self._pending), []
        if self._origin is None:  # products about a near mean keep their digits in float32
            self._origin = rows.mean(0)
        rows -= self._origin
        self._sum += rows.sum(0)
        self.count += len(rows)
        for block, product in zip(self.blocks, self._products, strict=True):
            part = np.ascontiguousarray(rows[:, block])
            product += part.T @ part

    def finish(self) -> tuple[np.ndarray, list[np.ndarray]]:
        self._flush()
        assert self._origin is not None
        shift = (self._sum / self.count).astype(np.float32)
        pairs = zip(self.blocks, self._products, strict=True)
        return self._origin + shift, [product / self.count - np.outer(shift[b], shift[b]) for b, product in pairs]


def geometry(layer: Layer) -> str:
    """Layers of one geometry multiply the same vectors."""
    if layer.kind == "linear":
        return str(layer.source.name)
    return f"{layer.source.name} {layer.weight_shape[2:]} {graphs.attribute(layer.node, 'dilations')}"


def gather(path: Path, layers: list[Layer], feeds: list[Feed]) -> tuple[dict[str, Ranges], dict[str, Moments]]:
    """Ranges by source tensor, and moments by geometry."""
    kinds = {str(layer.source.name): layer.kind for layer in layers}
    shapes = {geometry(layer): layer for layer in layers if graphs.attribute(layer.node, "group", 1) == 1}
    ranges = {name: Ranges() for name in kinds}
    moments: dict[str, Moments] = {}
    session, rng = graphs.session(path, kinds), np.random.default_rng(0)
    for feed in feeds:
        tensors = dict(zip(kinds, session.run(list(kinds), feed), strict=True))
        usable = {name for name, tensor in tensors.items() if tensor.size and np.isfinite(tensor).all()}
        for name in usable:
            if kinds[name] == "conv":
                ranges[name].add(np.moveaxis(tensors[name], 1, -1), 0, rng)
            else:
                ranges[name].add(tensors[name], math.ceil(_EXAMPLES / len(feeds)), rng)
        for key, layer in shapes.items():
            if layer.source.name in usable:
                rows = _vectors(layer, tensors[str(layer.source.name)], math.ceil(_ROWS / len(feeds)), rng)
                if key not in moments:
                    moments[key] = Moments(rows.shape[1])
                moments[key].add(rows)
    return ranges, moments


def _vectors(layer: Layer, tensor: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Up to `count` of them: rows for a linear layer, patches in the weights' order for a convolution."""
    if layer.kind == "linear":
        rows = tensor.reshape(-1, tensor.shape[-1])
        return rows[rng.permutation(len(rows))[:count]]
    kernel = layer.weight_shape[2:]
    dilations = graphs.attribute(layer.node, "dilations") or [1] * len(kernel)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    padded = np.pad(tensor, [(0, 0), (0, 0), *((span // 2, (span - 1) // 2) for span in spans)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, range(2, tensor.ndim))  # type: ignore[call-overload]
    windows = np.moveaxis(windows[(..., *(slice(None, None, step) for step in dilations))], 1, tensor.ndim - 1)
    places = windows.shape[: tensor.ndim - 1]
    picked = np.unravel_index(rng.permutation(math.prod(places))[:count], places)
    return windows[picked].reshape(len(picked[0]), -1)

"""A layer at exact shapes, with the steps that follow it, and the ways to compute the whole in one kernel."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Protocol

import torch
from torch.nn import functional

from hotlap.backends.pytorch.fusion import launches
from hotlap.backends.pytorch.fusion.launches import Pair, Tile

Shape = tuple[int, ...]
Way = Callable[..., torch.Tensor]
Draw = Callable[[Shape], torch.Tensor]
_ACTIVATIONS: dict[str, Way] = {"": lambda x: x, "relu": functional.relu, "gelu": functional.gelu}

# Each costs a second or two of compiling. Larger tiles lose to cuDNN, so only small layers get a contest of these.
_CONVOLUTION_TILES = [Tile(64, 64, 64, 4, 3), Tile(64, 32, 128, 4, 5), Tile(32, 32, 128, 4, 5), Tile(16, 32, 256, 4, 5)]
_MOST_WAVES = 2
_ATTENTION_TILES = [Tile(64, 64, 0, 4, 2), Tile(16, 128, 0, 4, 1)]


class Layer(Protocol):
    """Layers that are equal share one contest. Every function takes the operands in the order of `operands`."""

    weight_at: ClassVar[int | None]

    def operands(self, draw: Draw) -> list[Any]:
        """Made from `draw`'s normal values."""

    def exact(self, *operands: Any) -> torch.Tensor: ...

    def stock(self, *operands: Any) -> torch.Tensor:
        """The kernels that Inductor would launch. Only their time counts, not their result."""

    def ways(self, units: int) -> dict[str, Way]:
        """Those worth timing on a GPU with this many multiprocessors."""


def _named(function: Way, tiles: list[Tile], **settings: Any) -> dict[str, Way]:
    return {"triton " + "x".join(map(str, tile)): partial(function, tile, **settings) for tile in tiles}


@dataclass(frozen=True)
class Convolution:
    input: Shape
    weight: Shape
    output: Shape
    stride: Pair
    padding: Pair
    adds: bool
    activation: str
    weight_at: ClassVar[int | None] = 1

    def operands(self, draw: Draw) -> list[Any]:
        def image(shape: Shape) -> torch.Tensor:
            return draw(shape).contiguous(memory_format=torch.channels_last)

        weight = image(self.weight) / math.sqrt(math.prod(self.weight[1:]))
        return [image(self.input), weight, draw(self.weight[:1]), image(self.output) if self.adds else None]

    def exact(self, x: Any, weight: Any, bias: Any, shortcut: Any) -> torch.Tensor:
        out = functional.conv2d(x, weight, bias, self.stride, self.padding)
        return _ACTIVATIONS[self.activation](out + shortcut if self.adds else out)

    def stock(self, x: Any, weight: Any, bias: Any, shortcut: Any) -> torch.Tensor:
        out = functional.conv2d(x, weight, None, self.stride, self.padding)
        return out.add_(shortcut) if self.adds else _ACTIVATIONS[self.activation](out)

    def ways(self, units: int) -> dict[str, Way]:
        n, depth = self.weight[:2]
        m, most_blocks = math.prod(self.output) // n, _MOST_WAVES * units
        tiles = [t for t in _CONVOLUTION_TILES if -(-m // t.rows) * -(-n // t.columns) <= most_blocks]
        settings = {"stride": self.stride, "padding": self.padding, "rectifies": self.activation == "relu"}
        found = _named(launches.convolution, [] if depth % 16 else tiles, **settings)
        if self.activation == "relu" and min(self.input[1:]) > 1:
            found["cudnn"] = self._cudnn
        return found

    def _cudnn(self, x: Any, weight: Any, bias: Any, shortcut: Any) -> torch.Tensor:
        x, settings = x.contiguous(memory_format=torch.channels_last), (self.stride, self.padding, (1, 1), 1)
        if not self.adds:
            return torch.cudnn_convolution_relu(x, weight, bias, *settings)
        shortcut = shortcut.contiguous(memory_format=torch.channels_last)
        return torch.cudnn_convolution_add_relu(x, weight, shortcut, 1.0, bias, *settings)


@dataclass(frozen=True)
class Linear:
    input: Shape
    weight: Shape
    activation: str
    weight_at: ClassVar[int | None] = 1

    def operands(self, draw: Draw) -> list[Any]:
        return [draw(self.input), draw(self.weight) / math.sqrt(self.weight[1]), draw(self.weight[:1])]

    def exact(self, x: Any, weight: Any, bias: Any) -> torch.Tensor:
        return _ACTIVATIONS[self.activation](functional.linear(x, weight, bias))

    stock = exact

    def ways(self, units: int) -> dict[str, Way]:
        return {"cublas": self._cublas}

    def _cublas(self, x: Any, weight: Any, bias: Any) -> torch.Tensor:
        # Its GELU is the tanh formula, which is off by about as much as fp16 rounds.
        rows = x.reshape(-1, self.weight[1])
        out = torch._addmm_activation(bias, rows, weight.t(), use_gelu=self.activation == "gelu")
        return out.view(*self.input[:-1], -1)


@dataclass(frozen=True)
class Attention:
    query: Shape
    key: Shape
    mask: Shape | None
    mask_is_bool: bool
    causal: bool
    scale: float
    rows_first: bool
    weight_at: ClassVar[int | None] = None

    def operands(self, draw: Draw) -> list[Any]:
        q, k, v = (draw((b, rows, h, d)).transpose(1, 2) for b, h, rows, d in (self.query, self.key, self.key))
        mask = None if self.mask is None else draw(self.mask)
        return [q, k, v, mask > -1 if mask is not None and self.mask_is_bool else mask]

    def exact(self, q: Any, k: Any, v: Any, mask: Any) -> torch.Tensor:
        return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal, scale=self.scale)

    def stock(self, q: Any, k: Any, v: Any, mask: Any) -> torch.Tensor:
        # Inductor turns a bool mask into numbers once, for all layers.
        if mask is not None and self.mask_is_bool:
            mask = torch.empty_like(mask, dtype=q.dtype)
        return self.exact(q, k, v, mask)

    def ways(self, units: int) -> dict[str, Way]:
        settings = {"causal": self.causal, "scale": self.scale, "rows_first": self.rows_first}
        return _named(launches.attention, _ATTENTION_TILES, **settings)

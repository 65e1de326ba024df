"""The operators of pictures and signals: convolutions, pooling and resizing."""

import math
from typing import Any

import numpy as np

from hotlap.native.convolutions import FEW_CHANNELS
from hotlap.native.frontend.importer import FLOAT, OTHER_TYPES, Importer
from hotlap.native.kernels.windows import MOST_TAPS
from hotlap.native.resizing import PLACES


class PictureImporter(Importer):
    def _window(self, window: list[int]) -> dict[str, Any]:
        ones, automatic = [1] * len(window), self.attribute("auto_pad", "NOTSET")
        pads = self.attribute("pads", [0] * 2 * len(window)) if automatic == "NOTSET" else [0] * 2 * len(window)
        settings = {name: self.attribute(name, ones) for name in ("strides", "dilations")}
        self.require(min(pads) >= 0 and self.attribute("kernel_shape", window) == window, "its settings are unusual")
        is_same = automatic.startswith("SAME")
        self.require(not is_same or settings["dilations"] == ones, "runtimes differ on dilation with automatic padding")
        return {**settings, "pads": automatic if is_same else pads}

    def _with_bias(self, result: str, bias: np.ndarray | None, axes: int) -> str:
        return (
            result if bias is None else self.step("Add", result, self.graph.add_constant(bias.reshape(-1, *[1] * axes)))
        )

    def Conv(self, x: str, weights: str, bias: str = "") -> str:
        window, groups = list(self.weights(weights).shape[2:]), self.attribute("group", 1)
        settings = self._window(window)
        cuts_patches = settings["strides"] == window and not any(settings["pads"]) and groups == 1
        self.require(len(window) < 3 or cuts_patches, "it slides along three axes")
        columns, channels = (stored := self.array(weights)).shape[:2]
        if columns == 1 and channels >= FEW_CHANNELS and len(window) < 3 and 1 < math.prod(window) <= MOST_TAPS:
            # One column would leave a product's other lanes idle.
            weights = self.graph.add_constant(stored.swapaxes(0, 1))
            result = self.add("Convolution", x, weights=weights, groups=channels, **settings)
            result = self.step("ReduceSum", result, axes=[1])
        else:
            result = self.add("Convolution", x, weights=weights, groups=groups, **settings)
        return self._with_bias(result, self.array(bias) if bias else None, len(window))

    def ConvTranspose(self, x: str, weights: str, bias: str = "") -> str:
        """As a convolution with a set of channels for each place between the strides, which then go to their places."""
        stored, groups = self.weights(weights), self.attribute("group", 1)
        count, settings = stored.ndim - 2, self._window(list(stored.shape[2:]))
        strides, pads, extra = settings["strides"], settings["pads"], self.attribute("output_padding", [0] * count)
        self.require(count < 3 and not self.attribute("output_shape"), "it has three axes, or a shape of its own")
        self.require(not isinstance(pads, str), "runtimes differ on its automatic padding")
        self.require(np.less(extra, strides).all(), "runtimes differ on an output padding as long as a stride")
        phases, has_gaps = _by_phase(stored, strides, settings["dilations"], groups)
        spans = [
            (size - 1) * dilation + 1 for size, dilation in zip(stored.shape[2:], settings["dilations"], strict=True)
        ]
        before, after, starts, ends = [], [], [], []
        for at, (stride, taps) in enumerate(zip(strides, phases.shape[2:], strict=True)):
            surplus = taps * stride - spans[at] + pads[count + at] - extra[at]  # at the end of all that is reached
            skipped, dropped = min(pads[at] // stride, taps - 1), min(surplus // stride, taps - 1)
            before.append(taps - 1 - skipped)
            after.append(taps - 1 - dropped)
            starts.append(skipped * stride - pads[at])
            ends.append(dropped * stride - surplus)
        settings = {"strides": [1] * count, "pads": before + after, "groups": groups, "has_gaps": has_gaps}
        result = self.add("Convolution", x, weights=self.graph.add_constant(phases), **settings)
        places = math.prod(strides)
        biases = (np.tile if groups == 1 else np.repeat)(self.array(bias), places) if bias else None
        result = self._with_bias(result, biases, count)
        result = self.add("DepthToSpace", result, blocksize=strides, mode="DCR" if groups == 1 else "CRD")
        return self.add("Pad", result, self.graph.add_constant([0, 0, *starts, 0, 0, *ends], "int64"))  # which cuts

    def MaxPool(self, x: str) -> str:
        window = self.attribute("kernel_shape")
        self.require(len(window) < 3 and math.prod(window) <= MOST_TAPS, "it has three axes, or a very large window")
        self.require(self.graph.dtypes[x] == FLOAT, OTHER_TYPES)
        settings, rounds_up = self._window(window), bool(self.attribute("ceil_mode"))
        is_automatic = self.attribute("auto_pad", "NOTSET") != "NOTSET"
        self.require(not (rounds_up and is_automatic), "runtimes differ on rounding up with automatic padding")
        settings |= {"rounds_up": rounds_up, "counts_padding": bool(self.attribute("count_include_pad"))}
        return self.add("Pooling", x, is_maximum=self.node.op_type == "MaxPool", window=window, **settings)

    AveragePool = MaxPool

    def Resize(self, x: str, _: str = "", *amounts: str) -> str:
        self.require(self.graph.dtypes[x] == FLOAT, OTHER_TYPES)
        self.require(self.known.issuperset(filter(None, amounts)), "its size depends on the inputs' values")
        places = self.attribute("coordinate_transformation_mode", "half_pixel")
        is_plain = self.attribute("keep_aspect_ratio_policy", "stretch") == "stretch" and places in PLACES
        is_plain &= not (self.attribute("antialias") or self.attribute("exclude_outside"))
        self.require(is_plain, "it crops, smooths or keeps an aspect ratio")
        settings = {"mode": self.attribute("mode", "nearest"), "places": places, "axes": self.attribute("axes", [])}
        settings |= {"rounding": self.attribute("nearest_mode", "round_prefer_floor")}
        return self.add("Resize", x, *amounts, sharpness=self.attribute("cubic_coeff_a", -0.75), **settings)


def _by_phase(weights: np.ndarray, strides: list[int], dilations: list[int], groups: int) -> tuple[np.ndarray, bool]:
    """A transposed convolution's weights for an ordinary one, and whether zeros had to be added."""
    channels, columns, *window = weights.shape
    taps = [(size - 1) * gap // stride + 1 for size, gap, stride in zip(window, dilations, strides, strict=True)]
    spread = np.zeros((channels, columns, *np.multiply(taps, strides)), np.float32)
    spread[:, :, *[slice(0, size * gap, gap) for size, gap in zip(window, dilations, strict=True)]] = weights
    apart = spread.reshape(groups, -1, columns, *[size for pair in zip(taps, strides, strict=True) for size in pair])
    along, phases = range(3, apart.ndim, 2), range(4, apart.ndim, 2)
    order = [0, *([*phases, 2] if groups == 1 else [2, *phases]), 1, *along]
    turned = np.flip(apart, tuple(along)).transpose(order)
    return turned.reshape(-1, channels // groups, *taps), spread.size > weights.size

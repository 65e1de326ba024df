"""Whether a convolution is quicker directly or by Winograd's method, from an estimate of each one's cycles."""

from collections.abc import Sequence

from hotlap.native.codegen.targets import available
from hotlap.native.convolutions import FEW_CHANNELS
from hotlap.native.kernels.tiles import CODE_SIZES
from hotlap.native.kernels.winograd import MOST_CHANNELS, POINTS

_FETCHING, _UNHIDDEN = 0.2, 0.3
"""Cycles for each byte of weights, and the share of fetching or multiplying that the other does not hide."""
_TRANSFORMING, _ROUNDING = 4.0, 2.5
"""Cycles for each vector."""


def fastest_method(weights: Sequence[int], result: Sequence[int], precision: str) -> tuple[str, int]:
    """For a convolution without strides, dilations or groups: its precision, and the side of Winograd's patches or 0.

    That method magnifies rounding errors too much for int8, so int16 stands in for it.
    """
    (columns, channels, *window), (batch, _, height, width), target = weights, result, available()[0]
    if window != [3, 3] or not FEW_CHANNELS <= channels <= MOST_CHANNELS:
        return precision, 0

    def cycles(way: tuple[str, int]) -> float:
        size, side = CODE_SIZES[way[0]], way[1]
        taps, rows = ((side + 2) ** 2, -(-height // side) * -(-width // side)) if side else (9, height * width)
        slowness = 1 if size == 4 or target.dot in ("vnni", "sdot") else 1.5
        less, more = sorted([batch * rows * slowness / target.lanes / 8, _FETCHING])
        products = taps * channels * columns * size * (more + less * _UNHIDDEN)
        vectors = channels * _ROUNDING * (size < 4) + (channels + columns) * _TRANSFORMING * bool(side)
        return products + batch * rows * (taps if side else 1) * vectors / target.lanes

    return min([(precision, 0), *[("fp32" if precision == "fp32" else "int16", side) for side in POINTS]], key=cycles)

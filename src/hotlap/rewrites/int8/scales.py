"""Choosing how a tensor becomes 8 bits: a step for each channel, traded against the weights that absorb it.

A finer step for a channel shrinks its row of the weights, and so costs that row precision. Each candidate is scored
by the noise that it adds to the layer's output: rounding the activations, rounding the weights, and clipping values
that the calibration samples did not show.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from hotlap.rewrites.int8.statistics import Ranges

LEVELS, CENTRED = 255, 128
_ZERO_POINTS = (6, 12, 24, 48)
_HEADROOMS = (1.0, 1.25, 1.6, 2.2)
_FLOOR_QUANTILES = (0.02, 0.3, 0.6, 0.8, 0.92, 0.98, 1.0)
_LEFT_BY_ROUNDING = 0.5
"""About how much of the weights' rounding noise remains after `round_weights` has compensated for it."""
_UNSEEN_SHARE = 0.25
"""Far more than one sample's share, because samples are often near copies, and real inputs vary more than they do."""
_CLIPS_PER_EXCESS, _CLIPPED_SHARE = 3.0, 0.03
"""A sample that exceeds a range does so in a few rows, or in a whole region of an image."""
_OUTLIER_QUANTILE = 0.98
_SCORED_COLUMNS = 192


@dataclass(frozen=True)
class Grid:
    """A value is `origin + step * (code - zero_point)`, per channel, for a code from 0 to 255."""

    step: np.ndarray
    origin: np.ndarray
    zero_point: int
    noise: float
    least_stretch: float = 0.0
    """Above 0 where each row multiplies the steps by a factor of its own, of at least this."""


class Scorer:
    """The squared error that a choice of steps adds to one row of the output."""

    def __init__(self, weights: np.ndarray, variance: np.ndarray, weight_levels: float) -> None:
        """`weights` is [channels, outputs]."""
        self.power = np.einsum("co,co->c", weights, weights).astype(np.float64)
        self.variance = variance
        self._columns = np.abs(weights[:, :: max(1, weights.shape[1] // _SCORED_COLUMNS)])
        self._per_column = _LEFT_BY_ROUNDING * weights.shape[1] / 12 / weight_levels**2
        # Steps in this proportion would balance the activations' noise with the weights'.
        self.balanced = (variance / np.maximum(self.power, self.power.mean() * 1e-4 + 1e-30)) ** 0.25 + 1e-12

    def grid(self, step: np.ndarray, origin: np.ndarray, zero_point: int, activation_noise: float) -> Grid:
        peaks = (self._columns * step[:, None].astype(np.float32)).max(0).astype(np.float64)
        rounding = self._per_column * np.mean(peaks**2) * np.sum(self.variance / step**2)
        noise = float(activation_noise + rounding)
        return Grid(step.astype(np.float32), origin.astype(np.float32), zero_point, noise)


def is_sparse(ranges: Ranges) -> bool:
    """Whether the tensor looks like ReLU's or GELU's output: hardly negative, and mostly near zero."""
    highest = np.quantile(np.max(ranges.highs, axis=0), _OUTLIER_QUANTILE)
    typical = np.median(np.concatenate(ranges.examples))
    return bool(np.min(ranges.lows) > -0.2 * highest and typical < 0.1 * highest)


def static_grid(ranges: Ranges, scorer: Scorer, *, shift: bool, per_channel: bool) -> Grid:
    """Steps fixed for good. `shift` allows each channel its own origin."""
    highs, lows = np.sort(ranges.highs, axis=0), np.sort(ranges.lows, axis=0)
    seen = lows[0], highs[-1]
    # The same rule, blind to each channel's most extreme samples, shows how much new ones will be clipped.
    unseen = min(len(lows) - 1, math.ceil(_UNSEEN_SHARE * len(lows)))
    almost = lows[unseen], highs[-1 - unseen]
    lows, highs = lows[:unseen], highs[len(highs) - unseen :]
    clips = max(_CLIPS_PER_EXCESS, _CLIPPED_SHARE * ranges.rows / len(ranges.highs)) / ranges.rows
    active = np.maximum(np.asarray(ranges.nonzero) / ranges.rows, 0.01)  # zeros are exact
    zero_point = None if shift else _zero_point(*seen)
    grids = []
    for headroom in _HEADROOMS:
        needs = [_needed_step(*extremes, zero_point) * headroom for extremes in (seen, almost)]
        for floors in zip(*(_floors(needed, scorer.balanced, per_channel) for needed in needs), strict=True):
            step, blind_step = (np.maximum(needed, floor) for needed, floor in zip(needs, floors, strict=True))
            blind_low = _lowest(*almost, blind_step, zero_point)
            over = np.maximum(highs - blind_low - LEVELS * blind_step, 0) ** 2 + np.maximum(blind_low - lows, 0) ** 2
            noise = (step**2 * active / 12 + clips * over.sum(0)) @ scorer.power
            origin = _lowest(*seen, step, None) if shift else np.zeros_like(step)
            grids.append(scorer.grid(step, origin, zero_point or 0, noise))
    return min(grids, key=lambda grid: grid.noise)


def row_grid(ranges: Ranges, scorer: Scorer, sparse: bool) -> Grid:
    """Steps that each row then stretches to its own peak at run time, so that nothing is ever clipped.

    In a sparse tensor, a channel that the samples left quiet may fire like any other, so only outliers are told apart.
    """
    rows, low, high = np.concatenate(ranges.examples), np.min(ranges.lows, axis=0), np.max(ranges.highs, axis=0)
    # After ReLU or GELU, many channels touch one least value, and none can go under it.
    one_sided = np.mean(low <= low.min() + 1e-3 * abs(low.min())) > 0.3
    depth = max(0.0, -float(low.min()))
    # Zero must stay exact where it is the commonest value, or every channel errs the same way at once.
    origin = np.zeros_like(low) if one_sided or sparse else rows.mean(0)
    zero_points = (CENTRED,) if not one_sided else _ZERO_POINTS if depth else (0,)
    reach = np.maximum(high - origin, origin - low).astype(np.float64)
    least_reach = np.quantile(reach, _OUTLIER_QUANTILE) if sparse else 0.3 * np.median(reach)
    reach = np.maximum(reach, max(float(least_reach), 1e-20))
    balanced = np.maximum(scorer.balanced, np.median(scorer.balanced) * 0.3)
    sizes, grids = np.abs(rows - origin), []
    for by_reach in (0, 0.25, 0.5, 0.75, 1):
        for by_balance in (0,) if sparse else (0, (1 - by_reach) / 2, 1 - by_reach):
            step = reach**by_reach * balanced**by_balance
            step /= np.median(step)
            peaks = (sizes / step.astype(np.float32)).max(1).astype(np.float64)
            for zero_point in zero_points:
                least = max(1e-12, depth / step.min() / zero_point if one_sided and depth else 0)
                noise = np.mean(np.maximum(peaks / (LEVELS - zero_point), least) ** 2) * (step**2 @ scorer.power) / 12
                grids.append(replace(scorer.grid(step, origin, zero_point, noise), least_stretch=float(least)))
    return min(grids, key=lambda grid: grid.noise)


def _floors(needed: np.ndarray, balanced: np.ndarray, per_channel: bool) -> Iterator[np.ndarray]:
    """Least steps to try: level ones, and balanced ones."""
    tiny = max(float(needed.max()) * 1e-4, 1e-20)
    for quantile in _FLOOR_QUANTILES if per_channel else (1.0,):
        yield np.full_like(needed, max(np.quantile(needed, quantile), tiny))
        if per_channel and quantile < 1:
            yield np.maximum(balanced * np.quantile(needed / balanced, quantile), tiny)


def _zero_point(low: np.ndarray, high: np.ndarray) -> int:
    if low.min() >= 0:
        return 0
    below, above = np.maximum(-low, 0).mean(), np.maximum(high, 0).mean()
    return int(np.clip(round(LEVELS * below / (below + above)), 8, LEVELS - 8))


def _needed_step(low: np.ndarray, high: np.ndarray, zero_point: int | None) -> np.ndarray:
    low, high = low.astype(np.float64), high.astype(np.float64)
    if zero_point is None:
        return (high - low) / LEVELS
    return np.maximum(np.maximum(high, 0) / (LEVELS - zero_point), np.maximum(-low, 0) / max(zero_point, 1))


def _lowest(low: np.ndarray, high: np.ndarray, step: np.ndarray, zero_point: int | None) -> np.ndarray:
    """The value of code 0."""
    if zero_point is not None:
        return -zero_point * step
    # Spare codes go where unseen values will: evenly for a two-sided tensor, upwards after ReLU or GELU.
    below, above = np.maximum(-low, 0).mean(), np.maximum(high, 0).mean()
    origin = low - (LEVELS * step - (high - low)) * below / (below + above or 1)
    if below < 0.2 * above:  # such an activation has one least value, for every channel
        origin = np.where(high - low.min() <= LEVELS * step, low.min(), origin)
    return np.floor(origin / step + 1e-3) * step  # so that 0, the commonest value, is exact

"""The values that a route is trusted with: those like the samples', and others as far as it is shown to be right."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from hotlap.backends.registry import backend_of
from hotlap.model.reshaped import can_stack, stacked
from hotlap.model.samples import batch_axis
from hotlap.model.signature import EXACT_INTEGERS, Feed, Signature, ValueSpec, is_float, shapes_of
from hotlap.model.unlike import arrays_of, coarse, finite_range, has_features
from hotlap.plans.route import Route, row_peaks, setting_digest, settings_of

_HEADROOM, _COLUMN_HEADROOM = 0.15, 0.75  # as shares of the range seen
_EXACT_HEADROOM = 1024
"""At full precision only an overflow matters."""
_ORDINARY = 2.0**32  # generated inputs are small, and say nothing about prices, counts or masks
_QUIETEST = 0.8
_QUIETER, _LOUDER = (1 / 2, 1 / 4, 1 / 16, 1 / 256, 0), (2, 8, 64)
_MOST_SETTINGS, _MOST_SWITCH_VALUES = 16, 4096

Holds = Callable[[list[Feed], bool], bool]
"""Whether the route is right on these calls. With True, also on the last row of each batch by itself."""


class Guards:
    """Limits drawn from the samples. They are rounded, so that no value of a sample can be read back from a plan."""

    def __init__(
        self, signature: Signature, feeds: list[Feed], table_sizes: Mapping[str, int], generated: bool
    ) -> None:
        """`generated` feeds say nothing about the values to come."""
        self._generated = generated
        self._signature, self._feeds, self._tables = signature, feeds, table_sizes

    @cached_property
    def switches(self) -> dict[str, dict[str, Any]]:
        """The inputs that the samples set in a few ways only. Another setting may select a path that none has taken."""
        return {spec.name: switch for spec in self._signature.inputs if (switch := self._as_switch(spec))}

    def _as_switch(self, spec: ValueSpec) -> dict[str, Any] | None:
        axes = [] if self._lies_along_another(spec) else (spec.shape or [])[len(spec.shape or ()) > 1 :]
        width = math.prod(itertools.takewhile(lambda axis: isinstance(axis, int), reversed(axes))) or 1  # type: ignore[arg-type]
        counts: Counter[Hashable] = Counter()
        for feed in self._feeds:
            counts.update(settings_of(feed.get(spec.name), width))
            if len(counts) > _MOST_SETTINGS:
                return None
        # Long settings are data that happens to repeat. One that was seen once hints at more to come.
        is_small = width <= _MOST_SETTINGS and all(
            a.size <= _MOST_SWITCH_VALUES for a in arrays_of(spec.name, self._feeds)
        )
        is_complete = sum(count == 1 for count in counts.values()) <= len(self._feeds) / 16
        if len(counts) == 1 or (is_small and is_complete):
            return {"width": width, "seen": sorted(map(setting_digest, counts))}
        return None

    def _lies_along_another(self, spec: ValueSpec) -> bool:
        """Whether it holds a flag for each token or pixel of another input, as a mask does."""
        first = self._feeds[0]
        shape = shapes_of(first).get(spec.name, ())
        return (
            len(shape) > 1
            and not (has_features(spec) and shape[-1] <= _MOST_SETTINGS)  # as short as a one-hot selector
            and spec.dtype.kind in "biuf"
            and all(((array == 0) | (array == 1)).all() for array in arrays_of(spec.name, self._feeds))
            and any(shape[-1] in other[1:] for name, other in shapes_of(first).items() if name != spec.name)
        )

    def around(self, route: Route) -> Route:
        """The route, held to values like the samples'."""
        closely = route.recipe.lossy and not self._generated
        route = replace(route, bounds={}, columns={}, with_nan=[], with_zeros=[], batch_axes={})
        route = replace(route, switches=dict(self.switches) if closely else {})
        if not _needs_bounds(route):
            return route
        for spec in self._signature.inputs:
            name, arrays = spec.name, arrays_of(spec.name, self._feeds)
            is_integer = spec.dtype.kind in "iu"
            if not arrays or name in route.switches:
                continue
            if is_integer and (rows := self._tables.get(name)):
                route.bounds[name] = [-rows if any(array.min() < 0 for array in arrays) else 0, rows - 1, 0]
            elif closely and (spec.dtype.kind in "iub" or is_float(spec.dtype)) and name not in self._tables:
                _bound_closely(route, spec, arrays)
            elif is_float(spec.dtype):
                peak = 2.0 ** math.ceil(math.log2(np.abs(finite_range(arrays, False)).max(initial=1)))
                least = 0 if route.recipe.lossy else _ORDINARY
                limit = min(max(peak * _EXACT_HEADROOM, least), float(np.finfo(np.float32).max))
                route.bounds[name] = [-limit, limit, 0]
            elif is_integer and spec.dtype.itemsize > 2:
                route.bounds[name] = [1 - EXACT_INTEGERS, EXACT_INTEGERS - 1, 0]
            if is_float(spec.dtype):
                _allow_what_is_not_finite(route, name, arrays)
        return route

    def widened(self, route: Route, holds: Holds, count: int) -> Route:
        """Each limit is moved out as far as `holds` allows, on calls made from `count` samples."""

        def changed(name: str, change: Callable[[np.ndarray, int], np.ndarray]) -> list[Feed]:
            feeds = [feed for feed in self._feeds if name in shapes_of(feed) and feed[name].size][:count]
            return [feed | {name: change(feed[name], at)} for at, feed in enumerate(feeds)]

        with_nan = [name for name in route.with_nan if holds(changed(name, _with_nan), False)]
        switches, bounds, columns = dict(route.switches), dict(route.bounds), dict(route.columns)
        for spec in self._signature.inputs:
            name = spec.name
            is_flag = name in switches and self._lies_along_another(spec) and self._tables.get(name, 2) == 2
            if is_flag and (len(switches[name]["seen"]) > 1 or holds(changed(name, _other_flags), False)):
                del switches[name]
                bounds |= {name: [0, 1, 0]} if _needs_bounds(route) else {}
            if name in columns and holds(changed(name, self._feature_mixer(name)), False):
                del columns[name]
        names = [name for name, (_, _, least_peak) in bounds.items() if least_peak]
        # Inputs may be loud or quiet apart, but a decoder's dozens of past tensors are too many to try one by one.
        sets = [names, *([name] for name in names if 1 < len(names) <= 4)]
        for ladder in (_QUIETER, _LOUDER) if names else ():
            for factor in ladder:
                if not all(holds(self._rescaled(count, some, factor), True) for some in sets):
                    break
                bounds |= {name: self._admitting(name, bounds[name], factor) for name in names}
        return replace(route, with_nan=with_nan, switches=switches, bounds=bounds, columns=columns)

    def rows_in(self, feed: Feed) -> int:
        """The size of a call's batch."""
        shapes = shapes_of(feed)
        batched = (spec for spec in self._signature.inputs if len(shapes.get(spec.name, ())) > 1)
        return next((shapes[spec.name][batch_axis(spec)] for spec in batched), 1)

    def _feature_mixer(self, name: str) -> Callable[[np.ndarray, int], np.ndarray]:
        low, high = finite_range(arrays_of(name, self._feeds), True)

        def mix(array: np.ndarray, seed: int) -> np.ndarray:
            """Each feature gets another's value, and some that never varied get the highest of all."""
            rng = np.random.default_rng(seed)
            moved = rng.permuted(array, axis=-1)
            moved[..., rng.permutation(np.flatnonzero(low == high))[:8]] = high.max()
            return moved

        return mix

    @cached_property
    def _loudness(self) -> dict[str, np.ndarray]:
        """For each input of numbers, the peaks of the samples' rows that are not silent."""
        specs = [spec for spec in self._signature.inputs if is_float(spec.dtype) or spec.dtype.kind in "iu"]
        peaks = {spec.name: _peaks(spec, arrays) for spec in specs if (arrays := arrays_of(spec.name, self._feeds))}
        return {name: each[each > 0] for name, each in peaks.items()}

    def _rescaled(self, count: int, names: list[str], factor: float) -> list[Feed]:
        """Batches whose last row is this much louder than any sample's, or quieter."""
        feeds = []
        for start, sample in enumerate(self._feeds[:count]):
            stacks = can_stack(self._signature) and self.rows_in(sample) == 1
            feed = stacked(self._feeds, start, 2) if stacks else dict(sample)
            for spec in self._signature.inputs:
                if spec.name in names and spec.name in shapes_of(feed) and feed[spec.name].size:
                    peaks, array = self._loudness[spec.name], feed[spec.name].astype(np.float64)
                    row = np.moveaxis(array, batch_axis(spec), 0)[-1] if array.ndim > 1 else array
                    row *= factor * (peaks.max() if factor > 1 else peaks.min()) / (np.nanmax(np.abs(row)) or 1)
                    with np.errstate(all="ignore"):  # what overflows its type is a loud input like any other
                        feed[spec.name] = array.astype(spec.dtype)
            feeds.append(feed)
        return feeds

    def _admitting(self, name: str, bounds: list[float], factor: float) -> list[float]:
        lowest, highest, least_peak = bounds
        if factor < 1:
            return [lowest, highest, coarse(factor * self._loudness[name].min())]
        low, high = (coarse(factor * end.item()) for end in finite_range(arrays_of(name, self._feeds), False))
        return [min(lowest, low), max(highest, high), least_peak]


def _needs_bounds(route: Route) -> bool:
    recipe, backend = route.recipe, backend_of(route.recipe)
    is_fused = any(step["name"] == "attention_op" for step in recipe.rewrites)  # which can hide a NaN
    is_plain = backend.is_faithful and not (recipe.lossy or route.checks or is_fused)
    return not backend.checks_own_ranges(recipe) and not is_plain


def _outwards(low: np.ndarray, high: np.ndarray, room: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With room on each side, rounded out to steps of up to half of it. With no room, to a quarter of the size."""
    step = 2.0 ** np.floor(np.log2(np.where(room > 0, room / 2, np.maximum(np.abs(high) / 4, 1e-30))))
    return np.floor((low - room) / step) * step, np.ceil((high + room) / step) * step


def _peaks(spec: ValueSpec, arrays: list[np.ndarray]) -> np.ndarray:
    peaks = np.concatenate([row_peaks(array.astype(np.float32, copy=False), batch_axis(spec)) for array in arrays])
    return peaks[np.isfinite(peaks)].astype(np.float64)


def _bound_closely(route: Route, spec: ValueSpec, arrays: list[np.ndarray]) -> None:
    """Calibrated steps clip just outside the samples' range, and are too coarse for a row far quieter than theirs."""
    name, (low, high) = spec.name, finite_range(arrays, False)
    lowest, highest = (end.item() for end in _outwards(low, high, _HEADROOM * (high - low)))
    if has_features(spec):
        lows, highs = finite_range(arrays, True)
        # One feature shows far less of its range than all of them together, so it gets more room.
        rooms = _COLUMN_HEADROOM * np.maximum(highs - lows, np.median(highs - lows)) * (highs > lows)
        if (highs - lows + 2 * rooms).min() < (high - low).item() / 2:
            route.columns[name] = [ends.tolist() for ends in _outwards(lows, highs, rooms)]
    if not is_float(spec.dtype):
        lowest, highest = max(lowest, 1 - EXACT_INTEGERS), min(highest, EXACT_INTEGERS - 1)
        if spec.dtype != np.int16:  # only sound has a loudness
            limits = None if spec.dtype.kind == "b" else np.iinfo(spec.dtype)
            if name in route.columns or (limits and (lowest > limits.min or highest < limits.max)):
                route.bounds[name] = [lowest, highest, 0]
            return
    peaks = _peaks(spec, arrays)
    route.bounds[name] = [lowest, highest, coarse(_QUIETEST * peaks[peaks > 0].min()) if peaks.any() else 0]
    if not peaks.all():
        route.with_zeros.append(name)
    if batch_axis(spec):
        route.batch_axes[name] = batch_axis(spec)


def _allow_what_is_not_finite(route: Route, name: str, arrays: list[np.ndarray]) -> None:
    """NaN for a missing value, and minus infinity in a mask, which the graph's checks then look at."""
    if any(np.isnan(array).any() for array in arrays):
        route.with_nan.append(name)
    if route.checks and any((array == -np.inf).any() for array in arrays):
        route.bounds[name] = [-math.inf, route.bounds[name][1], 0]
        route.columns.pop(name, None)


def _with_nan(array: np.ndarray, seed: int) -> np.ndarray:
    """NaN everywhere, or in every other place. The samples may have it only where the model fills it in."""
    return np.where(np.random.default_rng(seed).random(array.shape) < (0.5 if seed else 1), np.nan, array).astype(
        array.dtype
    )


def _other_flags(flags: np.ndarray, turn: int) -> np.ndarray:
    """By turns: ones then zeros, as padding is, and zeros then ones, as a second sentence is."""
    first = np.arange(flags.shape[-1]) < max(1, flags.shape[-1] * 2 // 3)
    return np.broadcast_to(first != turn % 2, flags.shape).astype(flags.dtype)

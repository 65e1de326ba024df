"""Inputs made to differ from the samples, as another language or another kind of picture would.

They keep the samples' shapes and ranges, and their ids stay within their tables. So the guards of a route cannot tell
them from the samples, and only running them shows what a lossy recipe makes of them.
"""

import math
from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

import numpy as np

from hotlap.model.signature import Feed, Signature, ValueSpec, is_float, shapes_of

Rng = np.random.Generator
_ALPHABET = 48


@dataclass(frozen=True)
class _Kind:
    ids: Callable[[np.ndarray, int, Rng], np.ndarray]
    """From ids and the rows of their table."""
    quantities: Callable[[np.ndarray, Rng], np.ndarray]
    """From values between 0 and 1, to such values."""


def _random_ids(ids: np.ndarray, rows: int, rng: Rng) -> np.ndarray:
    return rng.integers(0, rows, ids.shape)


def _one_alphabet(ids: np.ndarray, rows: int, rng: Rng) -> np.ndarray:
    """Vocabularies keep a script's letters together, and single characters near their start."""
    return (int(rows ** rng.uniform(0.5, 0.85)) + rng.integers(0, _ALPHABET, ids.shape)) % rows


def _partly(change: Callable[[np.ndarray, int, Rng], np.ndarray]) -> Callable[[np.ndarray, int, Rng], np.ndarray]:
    return lambda ids, rows, rng: np.where(rng.random(ids.shape) < 0.5, ids, change(ids, rows, rng))


def _phrase_repeated(ids: np.ndarray, rows: int, rng: Rng) -> np.ndarray:
    places = rng.integers(1, 4) + np.arange(ids.shape[-1]) % rng.integers(2, 8)
    return np.take(ids, places, -1, mode="wrap")


def _shuffled(values: np.ndarray, rng: Rng) -> np.ndarray:
    return rng.permuted(values, axis=_long_axes(values)[-1])


def _long_axes(values: np.ndarray) -> list[int]:
    """Those of a picture's plane or of a signal's time, and not its colours."""
    return [axis for axis, size in enumerate(values.shape) if size > 4] or [values.ndim - 1]


def _grey(values: np.ndarray) -> np.ndarray:
    colours = tuple(axis for axis in range(1, values.ndim) if axis not in _long_axes(values))
    return np.broadcast_to(values.mean(colours, keepdims=True), values.shape)


def _blotches(values: np.ndarray, rng: Rng, size: int) -> np.ndarray:
    """Noise that keeps its value for `size` steps along each long axis, and is the same in every colour."""
    long = _long_axes(values)
    noise = rng.random([-(-extent // size) if axis in long else 1 for axis, extent in enumerate(values.shape)])
    for axis in long:
        noise = np.take(noise, np.arange(values.shape[axis]) // size, axis)
    return np.broadcast_to(noise, values.shape)


def _marks_on_white(values: np.ndarray, rng: Rng) -> np.ndarray:
    return np.where((_blotches(values, rng, 1) < 0.4) & (_blotches(values, rng, 6) < 0.4), 0.0, 1.0)


def _spots_on_black(values: np.ndarray, rng: Rng) -> np.ndarray:
    return np.maximum(values, _blotches(values, rng, 2)) * (_blotches(values, rng, 8) < 0.15)


def _smooth(values: np.ndarray, rng: Rng) -> np.ndarray:
    for axis in _long_axes(values):
        values = np.mean([np.roll(values, shift, axis) for shift in range(12)], axis=0)
    return _grey(values)


def _faint(values: np.ndarray, rng: Rng) -> np.ndarray:
    """Little contrast about any level, as in fog or under a microscope. One value stands out, as a hot pixel does."""
    smooth = _smooth(values, rng)
    faint = rng.uniform(0.1, 0.7) + rng.uniform(0.1, 0.3) * (smooth - smooth.mean())
    faint.flat[rng.integers(faint.size)] = 1
    return faint


def _one_id_mostly(ids: np.ndarray, rows: int, rng: Rng) -> np.ndarray:
    """As when a tokenizer knows few of a text's words."""
    return np.where(rng.random(ids.shape) < 0.5, _one_alphabet(ids, rows, rng).flat[0], _one_alphabet(ids, rows, rng))


KINDS = {
    "random": _Kind(_random_ids, lambda values, rng: rng.random(values.shape)),
    "shuffled": _Kind(lambda ids, _, rng: _shuffled(ids, rng), _shuffled),
    "sparse": _Kind(_one_alphabet, _spots_on_black),
    "two-level": _Kind(_phrase_repeated, _marks_on_white),
    "smooth": _Kind(_partly(_one_alphabet), _smooth),
    "faint": _Kind(_one_id_mostly, _faint),
    "inverted": _Kind(_partly(_random_ids), lambda values, _: 1 - values),
}


def make_unlike(
    signature: Signature, feeds: list[Feed], table_sizes: Mapping[str, int], kept: Container[str], count: int, seed: int
) -> dict[str, list[Feed]]:
    """`count` calls of each kind. The inputs in `kept`, such as masks and flags, stay as they are."""
    makers = {}
    for spec in signature.inputs:
        arrays = arrays_of(spec.name, feeds)
        # Lone integers are lengths, steps and settings, whose other values need not be valid.
        is_number = is_float(spec.dtype) or (spec.dtype.kind in "iu" and any(array.ndim > 1 for array in arrays))
        if arrays and spec.name not in kept and (is_number or spec.name in table_sizes):
            rows = table_sizes.get(spec.name)
            makers[spec.name] = _for_ids(arrays, rows) if rows else _for_quantities(spec, arrays)
    rng = np.random.default_rng(seed)

    def changed(feed: Feed, kind: _Kind) -> Feed:
        present = [name for name in makers if name in shapes_of(feed) and feed[name].size]
        new = {name: makers[name](np.atleast_1d(feed[name]), kind, rng) for name in present}
        return feed | {name: new[name].astype(feed[name].dtype).reshape(feed[name].shape) for name in new}

    return {
        label: [changed(feeds[at], kind) for at in rng.integers(0, len(feeds), count)]
        for label, kind in (KINDS if makers else {}).items()
    }


def arrays_of(name: str, feeds: list[Feed]) -> list[np.ndarray]:
    return [array for feed in feeds if isinstance(array := feed.get(name), np.ndarray) and array.size]


def has_features(spec: ValueSpec) -> bool:
    """Whether the last axis may hold features, each with a range of its own."""
    return bool(spec.shape and len(spec.shape) in (2, 3) and isinstance(spec.shape[-1], int))


def finite_range(arrays: list[np.ndarray], by_feature: bool) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest finite value, of all or of each feature. 0 where there is none."""
    lows, highs = [], []
    for array in arrays:
        rows = array.reshape(-1, array.shape[-1] if by_feature else 1)
        rows = rows if rows.dtype in (np.float32, np.float64) else rows.astype(np.float64)
        finite = np.isfinite(rows)
        lows.append(rows.min(0, initial=np.inf, where=finite))
        highs.append(rows.max(0, initial=-np.inf, where=finite))
    low, high = np.min(lows, 0).astype(np.float64), np.max(highs, 0).astype(np.float64)
    return np.where(low <= high, low, 0), np.where(low <= high, high, 0)


def coarse(value: float) -> float:
    """To four bits, for a limit that must not give a sample's value away."""
    mantissa, exponent = math.frexp(value)
    return math.ldexp(round(mantissa * 16) / 16, exponent)


def with_round_extremes(signature: Signature, feeds: list[Feed]) -> list[Feed]:
    """For calibration, whose scales would give away each feature's least and greatest value: those are rounded out."""
    feeds = [dict(feed) for feed in feeds]
    for spec in signature.inputs:
        if spec.is_tensor and is_float(spec.dtype) and (arrays := arrays_of(spec.name, feeds)):
            low, high = finite_range(arrays, has_features(spec))
            step = 2.0 ** np.floor(np.log2(np.maximum((high - low) / 16, np.finfo(np.float32).tiny)))
            for feed in feeds:
                if arrays_of(spec.name, [feed]):
                    array = feed[spec.name]
                    rounded = np.where(array == high, np.ceil(high / step) * step, array)
                    rounded = np.where(array == low, np.floor(low / step) * step, rounded)
                    feed[spec.name] = rounded.astype(array.dtype).reshape(array.shape)
    return feeds


def _for_ids(arrays: list[np.ndarray], rows: int) -> Callable[[np.ndarray, _Kind, Rng], np.ndarray]:
    counts = Counter(each for array in arrays for each in np.unique(array).tolist())
    in_most = [each for each, count in counts.items() if count > len(arrays) / 2]

    def make(ids: np.ndarray, kind: _Kind, rng: Rng) -> np.ndarray:
        """The marks that start, end and pad a text stay."""
        ends = np.flip(np.logical_and.accumulate(np.flip(ids == ids[..., -1:], -1), -1), -1)
        ends[..., :-1] |= ends[..., 1:]
        ends[..., 0] = True
        return np.where(ends & np.isin(ids, in_most), ids, kind.ids(ids, rows, rng))

    return make


def _for_quantities(spec: ValueSpec, arrays: list[np.ndarray]) -> Callable[[np.ndarray, _Kind, Rng], np.ndarray]:
    low, high = finite_range(arrays, has_features(spec))

    def make(array: np.ndarray, kind: _Kind, rng: Rng) -> np.ndarray:
        values = array.astype(np.float64)
        shares = np.nan_to_num((values - low) / np.where(high > low, high - low, 1), posinf=0, neginf=0)
        made = np.clip(low + kind.quantities(shares, rng) * (high - low), low, high)
        return np.where(np.isfinite(values), made if is_float(array.dtype) else np.rint(made), values)

    return make

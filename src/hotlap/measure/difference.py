"""How far one output is from the reference's, over many calls."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hotlap.model.signature import as_text, format_shape, is_float

GUARD = 5.0
"""No single sample or channel may be beyond this many times the tolerance."""
CHANNEL_FLOOR = 1e-4
"""A channel smaller than this share of the output's typical size is judged as if it had that size."""

_UNIT_GAP = 30
_LEAST_MASK_CONSTANT = 9e3  # -10000 is the smallest in common use
_MASK_GAP = 50  # a mask constant is this many times beyond every other value
_SUMMED_MASKS = 4  # padding and causal masks add up


@dataclass(frozen=True)
class OutputError:
    name: str
    error: float = 0.0
    worst_sample: float = 0.0
    worst_sample_index: int = 0
    worst_channel: float = 0.0
    uncertainty: float = 0.0
    """The standard error of `error`, from how much the samples differ."""
    cosine: float | None = None
    top1_changed: int | None = None
    top1_total: int | None = None
    fault: str | None = None
    """What makes this output wrong at any tolerance."""
    small_channels: float = 0.0
    """The error of those that are in far smaller units than the rest, which must meet the tolerance by themselves."""

    @property
    def least_tolerance(self) -> float:
        guarded = max(self.worst_sample, self.worst_channel) / GUARD
        return math.inf if self.fault else max(self.error, self.small_channels, guarded)

    def explain(self, tolerance: float) -> str:
        if self.fault:
            return f"'{self.name}' {self.fault}"
        if self.error > tolerance:
            return f"error {self.error:.2g} in '{self.name}' is over {tolerance:g}"
        if self.small_channels > tolerance:
            return f"error {self.small_channels:.2g} in the small channels of '{self.name}' is over {tolerance:g}"
        part, error = max(("sample", self.worst_sample), ("channel", self.worst_channel), key=lambda pair: pair[1])
        return f"one {part} of '{self.name}' is off by {error:.2g}, over {GUARD:g}× the tolerance"


def _leaves(value: Any) -> Iterator[tuple[str, np.ndarray]]:
    """A nested output's arrays, each with a label of its place and keys."""
    if isinstance(value, dict):
        keys = sorted(value)
        yield repr(keys), np.array([[value[key] for key in keys]])
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from ((f"{index}.{label}", array) for label, array in _leaves(item))
    elif value is not None:
        yield "", np.asarray(value)


def is_comparable(output: Any) -> bool:
    """Whether a reference's output holds any value that an error could show in."""
    return any(_finite_sizes(array).size if is_float(array.dtype) else array.size for _, array in _leaves(output))


def compare_output(name: str, pairs: list[tuple[Any, Any]], derived: bool) -> OutputError | None:
    """None when the reference holds nothing to compare with."""
    tally = Tally(name)
    tally.add(pairs)
    return tally.result(derived)


class Tally:
    """One output's error over calls that come in parts, of which it keeps only sums."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.fault: str | None = None
        self._floats: _Sums | None = None
        self._differing = self._total = 0

    def add(self, pairs: list[tuple[Any, Any]]) -> None:
        """Each is the reference's value and the other's."""
        if self.fault:
            return
        try:
            arrays = [leaf for expected, actual in pairs for leaf in _alike_leaves(expected, actual)]
            if arrays and is_float(arrays[0][0].dtype):
                sums = _sum_floats(arrays)
                self._floats = self._floats.joined(sums) if self._floats else sums
            else:
                self._differing += sum(int(np.count_nonzero(want != have)) for want, have in arrays)
                self._total += sum(want.size for want, _ in arrays)
        except _Fault as fault:
            self.fault = str(fault)

    def result(self, derived: bool) -> OutputError | None:
        """None when the reference held nothing to compare with."""
        if self.fault:
            return OutputError(self._name, math.inf, fault=self.fault)
        if self._floats and not self._differing:
            return _float_error(self._name, self._floats)
        if not self._total:
            return None
        inexact = f"differs in {self._differing} of {self._total} values that must be exact"
        return OutputError(
            self._name, self._differing / self._total, fault=inexact if self._differing and not derived else None
        )


class _Fault(Exception):
    """What makes an output wrong at any tolerance."""


def _alike_leaves(expected: Any, actual: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    wanted, got = dict(_leaves(expected)), dict(_leaves(actual))
    if wanted.keys() != got.keys():
        raise _Fault("has another structure")
    for label, want in wanted.items():
        have = got[label]
        if want.dtype.kind in "OSU" and have.dtype.kind in "OSU":
            want, have = as_text(want), as_text(have)
        if want.shape != have.shape:
            raise _Fault(f"has shape {format_shape(have.shape)}, not {format_shape(want.shape)}")
        if want.dtype != have.dtype:
            raise _Fault(f"is {have.dtype.name}, not {want.dtype.name}")
        yield want, have


@dataclass
class _Sums:
    """Squares are in units of `scale`."""

    scale: float
    least_masked: float
    """Infinite where no value is a mask's constant."""
    shapes: set[tuple[int, ...]]
    rows: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))
    """For each sample: squared error, squared size, number of values."""
    channels: dict[int, np.ndarray] = field(default_factory=dict)
    """By axis: each channel's squared error, and its squared size."""
    cosines: list[float] = field(default_factory=list)
    finite_values: int = 0
    changed: int = 0
    answers: int = 0

    def joined(self, other: "_Sums") -> "_Sums":
        # A part with nothing but masked values must not drown one that has real values too.
        ours, theirs = (b.scale if a.scale >= b.least_masked else a.scale for a, b in ((self, other), (other, self)))
        # Nor may a part whose reference is all zero, and whose unit is therefore arbitrary.
        scale = max((each for each, sums in ((ours, self), (theirs, other)) if sums.rows[:, 1].any()), default=1.0)
        with np.errstate(over="ignore", invalid="ignore"):
            one, two = np.square([ours / scale, theirs / scale])
        shapes = self.shapes | other.shapes
        return _Sums(
            scale,
            min(self.least_masked, other.least_masked),
            shapes,
            np.concatenate([self.rows * [one, one, 1], other.rows * [two, two, 1]]),
            {axis: self.channels[axis] * one + other.channels[axis] * two for axis in _channel_axes(list(shapes))},
            self.cosines + other.cosines,
            self.finite_values + other.finite_values,
            self.changed + other.changed,
            self.answers + other.answers,
        )


def _sum_floats(arrays: list[tuple[np.ndarray, np.ndarray]]) -> _Sums:
    scale, least_masked = _scales([want for want, _ in arrays])
    sums, rows = _Sums(scale, least_masked, {want.shape for want, _ in arrays}), []
    sums.channels = {axis: np.zeros((2, arrays[0][0].shape[axis])) for axis in _channel_axes(list(sums.shapes))}
    for original, candidate in arrays:
        wide = np.complex128 if original.dtype.kind == "c" else np.float64
        want, have = original.astype(wide), candidate.astype(wide)
        finite = np.isfinite(want)
        if not (np.isfinite(have) == finite).all() or not np.array_equal(want[~finite], have[~finite], equal_nan=True):
            raise _Fault("has a NaN or infinity that differs from the reference")
        sums.finite_values += int(finite.sum())
        classes = 1 if want.ndim >= 4 and 1 < want.shape[1] <= want.shape[-1] else -1  # a channels-first map
        if want.size and want.ndim and want.shape[classes] > 1 and wide is np.float64:
            moved = want.argmax(classes) != have.argmax(classes)
            sums.changed, sums.answers = sums.changed + int(moved.sum()), sums.answers + moved.size
        want, have = np.where(finite, want, 0), np.where(finite, have, 0)
        peak = least_masked * _SUMMED_MASKS
        unit = np.where(np.abs(want) >= least_masked, peak, scale) if least_masked < math.inf else scale
        want, have = want / unit, have / unit
        error, size = np.abs(have - want) ** 2, np.abs(want) ** 2
        rows.append((float(error.sum()), float(size.sum()), want.size))
        if want.size:
            sums.cosines.append(_cosine(want, have))
        for axis, (errors, sizes) in sums.channels.items():
            others = tuple(other for other in range(want.ndim) if other != axis)
            errors += error.sum(others)
            sizes += size.sum(others)
    sums.rows = np.array(rows)
    return sums


def _float_error(name: str, sums: _Sums) -> OutputError | None:
    if not sums.finite_values:
        return None
    errors, sizes, counts = sums.rows.T
    # The mean square is the typical size. Where the reference is all zero, errors are absolute.
    typical = sizes.sum() / counts.sum() or 1.0
    by_sample = np.sqrt(errors / np.maximum(sizes, typical * np.maximum(counts, 1)))
    worst_channel = small_channels = 0.0
    for channel_error, channel_size in sums.channels.values() if sizes.sum() else ():
        floor = CHANNEL_FLOOR**2 * sizes.sum() / len(channel_size)
        worst_channel = max(worst_channel, float(np.sqrt(channel_error / np.maximum(channel_size, floor)).max()))
        small_channels = max(small_channels, _error_of_the_small(channel_error, channel_size, floor))
    pooled = math.sqrt(errors.sum() / (sizes.sum() or 1.0))
    if not math.isfinite(pooled):
        return OutputError(name, math.inf, fault="is too large to compare")
    return OutputError(
        name,
        error=pooled,
        worst_sample=float(by_sample.max()),
        worst_sample_index=int(by_sample.argmax()),
        worst_channel=worst_channel,
        small_channels=small_channels,
        uncertainty=_standard_error(errors, sizes),
        cosine=float(np.mean(sums.cosines)),
        top1_changed=sums.changed if sums.answers else None,
        top1_total=sums.answers or None,
    )


def _error_of_the_small(errors: np.ndarray, sizes: np.ndarray, floor: float) -> float:
    """Of the channels below a wide gap in size, which are in other units than the rest. 0 if there are none."""
    ordered = np.sort(sizes)[::-1]
    gaps = np.flatnonzero(ordered[:-1] > _UNIT_GAP**2 * ordered[1:])
    is_small = sizes < (ordered[gaps[0]] if len(gaps) else 0)
    if is_small.sum() < 2 or sizes[is_small].sum() <= floor:
        return 0.0
    return math.sqrt(errors[is_small].sum() / sizes[is_small].sum())


def _finite_sizes(array: np.ndarray) -> np.ndarray:
    sizes = np.abs(array if array.dtype.kind in "fc" else array.astype(np.float32))
    return sizes[np.isfinite(sizes)].astype(np.float64)


def _scales(reference: list[np.ndarray]) -> tuple[float, float]:
    """What to divide every sample by, so that none outweighs another, and the size from which a value is a mask's.

    Squares then neither overflow nor vanish, and scores masked with -1e9 or the like count at the other values' size.
    """
    peak = max(float(_finite_sizes(array).max(initial=0)) for array in reference)
    if peak < _LEAST_MASK_CONSTANT:
        return peak or 1.0, math.inf
    least_masked = peak / _SUMMED_MASKS
    highest, count, varied = 0.0, 0, False
    for sizes in map(_finite_sizes, reference):
        others = sizes[sizes < least_masked]
        highest, count = max(highest, float(others.max(initial=0))), count + others.size
        varied = varied or bool((sizes[sizes >= least_masked] != peak).any())
    is_sparse = varied and not highest  # zeros among large values that differ are data, not a mask
    if not count or is_sparse or highest > peak / _MASK_GAP:
        return peak, math.inf
    squares = sum(
        np.sum((sizes[sizes < least_masked] / (highest or 1)) ** 2) for sizes in map(_finite_sizes, reference)
    )
    return highest * math.sqrt(squares / count) or 1.0, least_masked


def _standard_error(errors: np.ndarray, sizes: np.ndarray) -> float:
    """Of sqrt(sum(errors) / sum(sizes)), by the delta method."""
    if len(errors) < 2 or not errors.sum() or not sizes.sum():
        return 0.0
    ratio = errors.sum() / sizes.sum()
    spread = np.std(errors - ratio * sizes, ddof=1) * math.sqrt(len(errors)) / sizes.sum()
    return float(spread / (2 * math.sqrt(ratio)))


def _channel_axes(shapes: list[tuple[int, ...]]) -> list[int]:
    """Channels lie on the last axis or, in channels-first layouts, on axis 1. Each counts if it keeps one size."""
    if len({len(shape) for shape in shapes}) > 1 or not shapes[0]:
        return []
    last = len(shapes[0]) - 1
    return [
        axis for axis in {min(1, last), last} if len({shape[axis] for shape in shapes}) == 1 and shapes[0][axis] > 1
    ]


def _cosine(want: np.ndarray, have: np.ndarray) -> float:
    """The mean over the last axis's vectors. Two zero vectors agree; one alone does not."""
    want, have = (np.atleast_1d(array) for array in (want, have))
    lengths = np.linalg.norm(want, axis=-1) * np.linalg.norm(have, axis=-1)
    dots = (want.conj() * have).sum(-1).real
    return float(np.mean(np.where(lengths > 0, dots / np.where(lengths > 0, lengths, 1), (want == have).all(-1))))

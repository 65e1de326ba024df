"""Two models' outputs as one verdict. They come in parts and are let go, so that any number of samples fits."""

import math
from collections.abc import Mapping
from typing import Any

from hotlap.measure.difference import OutputError, Tally, compare_output
from hotlap.measure.error import Accuracy, Metric, OutputKind, apply_metric
from hotlap.model.samples import byte_size
from hotlap.model.signature import quoted

_UNSTEADY = 1e-5  # more than the order of a sum explains
_MOST_REPEATS, _REPEATED_BYTES = 8, 64 << 20
_BEYOND_CHANCE = 10  # times the reference's own scatter


class Judge:
    def __init__(self, ours: dict[str, Any], theirs: dict[str, Any], metric: Metric, *, by_sample: bool) -> None:
        """From each side's facts. With `by_sample`, `worst_sample` can be asked."""
        self._ours, self._theirs, self._metric = ours["output_names"], theirs["output_names"], metric
        self.notes: list[str] = []
        # Only eager mode has a place for every Python value in a result: an export leaves out the constant ones.
        left_out = [
            set(a.get("plain_values", ())) - set(b["output_names"]) for a, b in ((ours, theirs), (theirs, ours))
        ]
        if "plain_values" in ours and "plain_values" in theirs:
            left_out = [set(), set()]
        names = (
            [name for name in side if name not in out]
            for side, out in zip((self._ours, self._theirs), left_out, strict=True)
        )
        self.pairs, self._missing = self._pair(*names)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._tallies = {name: Tally(name) for name in self.pairs}
        self._worst = dict.fromkeys(self.pairs if by_sample else (), (0.0, 0))
        self._first: list[list[Any]] = []
        self._scatter: dict[str, OutputError | None] = {}
        self._samples, self._metric_sum = 0, 0.0

    def _pair(self, ours: list[str], theirs: list[str]) -> tuple[dict[str, str], list[str]]:
        """By name, and those left by position. Also the reference's outputs that the other lacks."""
        left, spare = [name for name in ours if name not in theirs], [name for name in theirs if name not in ours]
        if left and len(left) == len(spare):
            if len(left) > 1:
                self.notes.append(f"Matched the outputs {quoted(left)} with {quoted(spare)} by position.")
            return {name: spare[left.index(name)] if name in left else name for name in ours}, []
        if spare:
            self.notes.append(f"The reference has no {quoted(spare)} to compare with.")
        return {name: name for name in ours if name not in left}, left

    def add(self, reference: list[list[Any]], other: list[list[Any]]) -> None:
        expected = _picked(reference, self._ours, list(self.pairs))
        actual = _picked(other, self._theirs, list(self.pairs.values()))
        if not self._samples:
            self._first = expected[: max(1, min(_MOST_REPEATS, _REPEATED_BYTES // max(1, byte_size(expected[0]))))]
            self.shapes = {
                name: getattr(value, "shape", (0,)) for name, value in zip(self.pairs, expected[0], strict=True)
            }
        for at, (name, tally) in enumerate(self._tallies.items()):
            pairs = [(want[at], have[at]) for want, have in zip(expected, actual, strict=True)]
            tally.add(pairs)
            for number, pair in enumerate(pairs if name in self._worst else (), self._samples):
                if (found := compare_output(name, [pair], True)) and found.least_tolerance > self._worst[name][0]:
                    self._worst[name] = found.least_tolerance, number
        if callable(self._metric) and not self._missing and not any(each.fault for each in self._tallies.values()):
            self._metric_sum += len(expected) * apply_metric(self._metric, [], expected, actual)
        self._samples += len(expected)

    @property
    def repeats(self) -> int:
        """How many of the first calls the reference should make again."""
        return len(self._first)

    def add_repeats(self, reference: list[list[Any]]) -> None:
        again = _picked(reference, self._ours, list(self.pairs))
        for at, name in enumerate(self.pairs):
            pairs = [(one[at], other[at]) for one, other in zip(self._first, again, strict=True)]
            self._scatter[name] = compare_output(name, pairs, True)

    def accuracy(self, kinds: Mapping[str, OutputKind], tolerance: float) -> Accuracy:
        errors, unverifiable = [], []
        for name, tally in self._tallies.items():
            error = tally.result(kinds.get(name, "exact") != "exact")
            if error is None or _is_chance(error, self._scatter[name], kinds.get(name) == "unverifiable", tolerance):
                unverifiable.append(name)
            else:
                errors.append(error)
        errors += [OutputError(name, math.inf, fault="is missing") for name in self._missing]
        if self._metric is None or any(error.fault for error in errors):
            return Accuracy(errors, self._samples, unverifiable)
        value = (
            self._metric_sum / self._samples if callable(self._metric) else apply_metric(self._metric, errors, [], [])
        )
        return Accuracy(errors, self._samples, unverifiable, value)

    def worst_sample(self, names: list[str]) -> int:
        return max(self._worst[name] for name in names)[1]


def _is_chance(error: OutputError, scatter: OutputError | None, drawn: bool, tolerance: float) -> bool:
    """Whether the reference's own randomness leaves an output unjudged. A little of it excuses no large error."""
    if scatter is None:
        return drawn
    if scatter.fault:
        return True
    if scatter.least_tolerance <= _UNSTEADY and not drawn:
        return False
    if error.fault or error.error > max(tolerance, _BEYOND_CHANCE * scatter.error):
        return False
    return error.least_tolerance > tolerance or scatter.least_tolerance > tolerance


def _picked(calls: list[list[Any]], names: list[str], wanted: list[str]) -> list[list[Any]]:
    places = [names.index(name) for name in wanted]
    return [[call[place] for place in places] for call in calls]

"""Trying a route on inputs that differ from the samples."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hotlap.measure.error import GUARD, Accuracy
from hotlap.model.signature import Feed, Signature
from hotlap.model.unlike import make_unlike
from hotlap.plans.route import Route
from hotlap.search.guards import Guards
from hotlap.search.split import SampleSet, SampleSplit
from hotlap.search.trial import NO_KIND

Outputs = Callable[[list[Feed]], Sequence[list[Any] | None]]
"""A route's own outputs, and None for a call that it hands on."""

_SECONDS_OF_EACH_KIND, _LEAST_OF_EACH_KIND = {False: 0.15, True: 0.3}, {False: 2, True: 4}
"""In a trial, and in the confirmation."""
_MOST_OF_EACH_KIND = 24


def plain_error(accuracy: Accuracy) -> float:
    """Without the guard on channels, which a few calls cannot support. 0 where there is nothing finite to compare."""
    if any(output.fault for output in accuracy.outputs):
        return math.inf
    if accuracy.metric_value is not None:
        return max(accuracy.metric_value, accuracy.drop_score)
    return max([accuracy.drop_score, *(max(output.error, output.worst_sample / GUARD) for output in accuracy.judged)])


def worst_kind(errors: dict[str, float]) -> tuple[str, float]:
    return max(errors.items(), key=lambda pair: pair[1], default=(NO_KIND, 0.0))


class Stress:
    def __init__(
        self,
        signature: Signature,
        split: SampleSplit,
        table_sizes: dict[str, int],
        reference: Callable[[list[Feed]], SampleSet],
        overhead: float = 0.0,
    ) -> None:
        """`reference` gives the calls that the source can run, with its outputs. `overhead` is the executor's."""
        self._overhead = overhead
        self._signature, self._split, self._tables, self._reference = signature, split, table_sizes, reference
        self.guards = Guards(signature, split.searchable.feeds, table_sizes, split.generated)
        self._unlike: dict[tuple[bool, int], dict[str, SampleSet]] = {}

    def unlike_count(self, lossy: bool, final: bool) -> int:
        affordable = max(
            _LEAST_OF_EACH_KIND[final], int(_SECONDS_OF_EACH_KIND[final] / (self._split.latency + self._overhead))
        )
        return min(_MOST_OF_EACH_KIND, affordable) if lossy else 1

    def unlike_errors(self, route: Route, outputs: Outputs, *, final: bool) -> dict[str, float]:
        """By kind, on the calls that the route's limits let through. The `final` ones played no part in the search."""
        split, count = self._split, self.unlike_count(route.recipe.lossy, final)
        if (final, count) not in self._unlike:
            feeds = (split.fresh if final else split.searchable).feeds
            made = make_unlike(
                self._signature, feeds + split.searchable.feeds, self._tables, self.guards.switches, count, final
            )
            self._unlike[final, count] = {kind: self._reference(calls) for kind, calls in made.items()}
        errors = {}
        for kind, made_part in self._unlike[final, count].items():
            admitted = made_part.where([route.out_of_bounds(feed) is None for feed in made_part.feeds])
            part, given = _answered(admitted, outputs)
            if part:
                errors[kind] = plain_error(split.measure(part, given))
        # With no evidence, only a route that takes nothing but the samples' own settings is safe.
        if route.recipe.lossy and not errors and set(self._signature.input_names) - set(route.switches):
            return {NO_KIND: math.inf}
        return errors

    def widened(self, route: Route, outputs: Outputs, tolerance: float, has_time: Callable[[], bool]) -> Route:
        """The route with the widest limits on values that it is shown to keep the tolerance within."""
        split = self._split

        def holds(feeds: list[Feed], by_row: bool) -> bool:
            if not has_time():
                return False
            part, given = _answered(self._reference(feeds), outputs)
            if not part:
                return False
            rows = [self.guards.rows_in(feed) for feed in part.feeds]
            for which in (slice(-1, None), slice(-1)) if by_row else (slice(None),):
                wanted = SampleSet(part.feeds, _rows_of(part.reference, rows, which))
                if plain_error(split.judge(wanted, _rows_of(given, rows, which))) > tolerance:
                    return False
            return True

        return self.guards.widened(route, holds, self.unlike_count(True, False))


def _answered(part: SampleSet, outputs: Outputs) -> tuple[SampleSet, list[list[Any]]]:
    """The source's exact answers to the calls that are handed on would dilute the route's own error."""
    given = outputs(part.feeds) if part else []
    return part.where([each is not None for each in given]), [each for each in given if each is not None]


def _rows_of(calls: list[list[Any]], counts: list[int], which: slice) -> list[list[Any]]:
    """Some rows of each batch, along the first axis of each output that has the batch's size."""

    def pick(output: Any, count: int) -> Any:
        if count == 1 or not isinstance(output, np.ndarray) or count not in output.shape:
            return output
        return output[(slice(None),) * output.shape.index(count) + (which,)]

    return [[pick(output, count) for output in outputs] for outputs, count in zip(calls, counts, strict=True)]

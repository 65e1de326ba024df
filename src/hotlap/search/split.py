"""The samples with their reference outputs, split by what each part may be used for."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hotlap.errors import InputError
from hotlap.measure.answers import find_classifier
from hotlap.measure.difference import is_comparable
from hotlap.measure.drop import calls_to_search_on, labels_needed, labels_to_hold_out, require_labels
from hotlap.measure.error import Accuracy, Metric, OutputKind, measure_accuracy
from hotlap.measure.objective import LabelObjective
from hotlap.model.samples import MAX_EXAMPLES, Labels, Samples, byte_size
from hotlap.model.signature import Feed, Shapes, is_float, shapes_of
from hotlap.search.groups import find_groups
from hotlap.sources.request import Request
from hotlap.sources.staged import StagedSource
from hotlap.system.worker import Worker, WorkerError

ENOUGH_TO_HOLD_OUT, ENOUGH_TO_CALIBRATE = 8, 16
"""Distinct samples. Of real ones, nothing lossy is tried without some that are held out."""
_MAX_BYTES = 256 << 20  # of inputs, and again of outputs
_LEAST_WHEN_SLOW, _SLOW_SECONDS = 24, 30.0
_TIMED_CALLS = 24
_PATTERN = "cscscc"  # of those that are not held out: calibration or selection
_LARGEST_GROUP, _LARGE_GROUP, _LEAST_HELD_OUT = 0.42, 1 / 4, 1 / 6  # as shares of the samples
_MOST_NOISE_SCALES = 6
_SEARCH_SHARE, _USUAL_TO_SEARCH_ON, _MOST_TO_SEARCH_ON = 1 / 8, 8, 192  # of labelled calls
_MOST_COPIES, _MOST_GROUPED = 16, 3000


@dataclass(frozen=True)
class SampleSet:
    feeds: list[Feed]
    reference: list[list[Any]]

    def __add__(self, other: "SampleSet") -> "SampleSet":
        return SampleSet(self.feeds + other.feeds, self.reference + other.reference)

    def __len__(self) -> int:
        return len(self.feeds)

    def first(self, count: int) -> "SampleSet":
        return SampleSet(self.feeds[:count], self.reference[:count])

    def where(self, chosen: list[bool]) -> "SampleSet":
        return SampleSet(list(itertools.compress(self.feeds, chosen)), list(itertools.compress(self.reference, chosen)))


@dataclass(frozen=True)
class SampleSplit:
    calibration: SampleSet
    """Recipes are fitted to these."""
    selection: SampleSet
    """Trials are judged on these."""
    held_out: SampleSet
    """Only the confirmation sees these. Empty when there are too few samples to spare any."""
    timed: list[Feed]
    """Calls to time, whose shapes occur as often as the samples' do."""
    shape_counts: list[tuple[Shapes, int]]
    output_names: list[str]
    kinds: dict[str, OutputKind]
    metric: Metric
    generated: bool
    latency: float
    notes: list[str]
    is_cut_short: bool
    """The budget left no time for all the samples that would have been used."""
    objective: LabelObjective | None = None
    """Where the samples have labels."""

    @property
    def fresh(self) -> SampleSet:
        """What stands for the calls to come."""
        return self.held_out or self.searchable

    @property
    def searchable(self) -> SampleSet:
        return self.selection + self.calibration

    @property
    def has_blind_output(self) -> bool:
        """Whether an output is empty or not finite on every sample, so that no error in it could show."""
        return not all(any(map(is_comparable, values)) for values in zip(*self.searchable.reference, strict=True))

    @property
    def max_drop(self) -> float | None:
        return self.objective.max_drop if self.objective else None

    def measure(self, part: SampleSet, outputs: list[list[Any]]) -> Accuracy:
        return measure_accuracy(self.output_names, part.reference, outputs, self.kinds, self.metric)

    def judge(self, part: SampleSet, outputs: list[list[Any]], *, forecast: bool = True) -> Accuracy:
        """No `forecast` of the drop in accuracy is needed where the labels themselves are about to decide."""
        found = self.measure(part, outputs)
        return self.objective.scored(found, part.reference, outputs, forecast=forecast) if self.objective else found


def distinct_samples(digests: list[str]) -> list[int]:
    """The first of each, in the order in which they are used."""
    first_index: dict[str, int] = {}
    for index, digest in enumerate(digests):
        first_index.setdefault(digest, index)
    order = list(first_index.values())
    random.Random(0).shuffle(order)
    return order


def calls_needed(samples: Samples, digests: list[str], max_drop: float | None) -> int:
    """How many of the distinct samples it takes to show the drop. Raises InputError if there are too few."""
    if max_drop is None:
        return 0
    order = distinct_samples(digests)
    counts = [len(samples.labels.by_call[at]) for at in order] if samples.labels else None
    require_labels(max_drop, counts, len(digests) - len(order))
    assert counts
    return 1 + int(np.searchsorted(np.cumsum(counts), labels_needed(max_drop, max(counts))))


def split_samples(
    source: StagedSource,
    samples: Samples,
    digests: list[str],
    reference: Worker,
    request: Request,
    count: int | None,
    seconds: float = math.inf,
) -> SampleSplit:
    """`count` is how many distinct samples an earlier run of this search used. `seconds` is the budget's share."""
    order, needed = distinct_samples(digests), calls_needed(samples, digests, request.max_drop)
    distinct = len(order)
    affordable = max(_LEAST_WHEN_SLOW, _MAX_BYTES // max(1, byte_size(samples.feeds[order[0]])))
    order = order[: max(needed, count or min(MAX_EXAMPLES if needed else source.most_samples, affordable))]
    feeds, notes, kinds = [samples.feeds[index] for index in order], list(samples.notes), dict(source.output_kinds)
    generated, names = samples.layout == "generated", source.signature.output_names
    try:
        all_random = all(kinds.get(name) == "unverifiable" for name in names)
        if all_random and source.kind == "onnx" and (quiet := _without_noise(source, feeds, reference)):
            feeds, kinds = quiet, dict.fromkeys(names, "derived")
            notes.append("The model adds random noise, so it was checked and timed with that noise scaled to 0.")
        outputs, latency, is_cut_short = _run_source(
            reference, feeds, order, needed, count or _LEAST_WHEN_SLOW, seconds
        )
        again = reference.call("outputs", feeds[: min(len(outputs), 2 if latency < 1 else 1)])
    except WorkerError as error:
        if generated and isinstance(error.cause, InputError):
            cause = str(error.cause).partition(": ")[2]
            raise InputError(f"The model fails on generated inputs, so give --shape or --samples: {cause}") from error
        raise
    every = SampleSet(feeds[: len(outputs)], outputs)
    for name in _unsteady(source, outputs[: len(again)], again):
        kinds[name] = "unverifiable"
    objective = None
    if samples.labels:
        labels = Labels([samples.labels.by_call[at] for at in order[: len(every)]], samples.labels.classes)
        roles = _labelled_roles(every, [*map(len, labels.by_call)], request.max_drop)
        objective = _objective(every, labels, roles, names, kinds, notes)
    else:
        roles = ["s"] * len(every) if generated else _roles(every)
    calibration, selection, held_out = (every.where([role == each for role in roles]) for each in "csh")
    if generated:
        notes.append("Inputs were generated, so nothing was calibrated. Give --samples to try int8.")
    elif distinct < ENOUGH_TO_CALIBRATE:
        lacks = "Nothing was calibrated" if held_out else "None was held out, so only full precision was tried"
        notes.append(f"Thin evidence: {distinct} distinct sample{'s' * (distinct > 1)}. {lacks}; give 48 or more.")
    if len(every) < distinct:
        notes.append(f"Used {len(every):,} of the {distinct:,} distinct samples, picked at random.")
    if any(isinstance(value, np.ndarray) and not value.size for feed in every.feeds for value in feed.values()):
        notes.append("Some samples hold an empty tensor, and were timed as they are.")
    open_feeds = {digests[index]: feed for index, feed, role in zip(order, feeds, roles, strict=False) if role != "h"}
    open_calls = [open_feeds[digest] for digest in digests if digest in open_feeds]
    timed = random.Random(1).sample(open_calls, min(_TIMED_CALLS, len(open_calls)))
    counts = Counter(tuple(shapes_of(feed).items()) for feed in samples.feeds)
    checked = {tuple(shapes_of(feed).items()) for feed in every.feeds}  # an unused sample vouches for no size
    shape_counts = [(dict(shapes), number) for shapes, number in counts.most_common() if shapes in checked]
    return SampleSplit(
        calibration,
        selection,
        held_out,
        timed,
        shape_counts,
        names,
        kinds,
        request.metric,
        generated,
        latency,
        notes,
        is_cut_short,
        objective,
    )


def _run_source(
    reference: Worker, feeds: list[Feed], numbers: list[int], needed: int, least: int, budget: float
) -> tuple[list[list[Any]], float, bool]:
    """As `Candidate.reference`, but the limits on time and memory start after the first `needed`."""
    outputs, latency, is_cut_short = list[list[Any]](), 0.0, False
    if needed:
        first = (feeds[:needed], numbers[:needed], needed, math.inf, _MAX_BYTES, math.inf)
        outputs, latency, _ = reference.call("reference", *first)
    if needed < len(feeds):
        limits = (max(1, least - needed), _SLOW_SECONDS, _MAX_BYTES, budget)
        more, pace, is_cut_short = reference.call("reference", feeds[needed:], numbers[needed:], *limits)
        outputs += more
        latency = (needed * latency + pace * len(more)) / len(outputs)
    return outputs, latency, is_cut_short


def _objective(
    every: SampleSet, labels: Labels, roles: list[str], names: list[str], kinds: dict[str, OutputKind], notes: list[str]
) -> LabelObjective:
    is_fresh = [role == "h" for role in roles] if "h" in roles else [True] * len(roles)
    is_labelled = [*map(bool, labels.by_call)]
    if not any(itertools.compress(is_labelled, is_fresh)):
        raise InputError("None of the samples that were held out has a label. Give one for each row.")
    reference = every.where(is_labelled).reference
    classifier = find_classifier(names, kinds, reference, Labels([*filter(None, labels.by_call)], labels.classes))
    notes += classifier.notes
    chosen = (list(itertools.compress(one, other)) for one, other in ((is_fresh, is_labelled), (is_labelled, is_fresh)))
    return LabelObjective(classifier, reference, *chosen)


def _labelled_roles(every: SampleSet, counts: list[int], max_drop: float | None) -> list[str]:
    """Most are held out, since an accuracy needs hundreds of labels and calibration only dozens of samples.

    Only a few near copies make a group here. A larger one may be a class, and the accuracy must be of all classes.
    """
    total, rows = len(every), max([1, *counts])
    if total < ENOUGH_TO_HOLD_OUT and max_drop is None:
        return ["s"] * total
    room = max(calls_to_search_on(rows), _USUAL_TO_SEARCH_ON, min(int(_SEARCH_SHARE * total), _MOST_TO_SEARCH_ON))
    room = min(room, 2 * total // 3)
    if max_drop is not None:
        room = min(room, (sum(counts) - labels_to_hold_out(max_drop)) // rows)
    feeds, searched = every.feeds[:_MOST_GROUPED], set[int]()
    for group in find_groups(feeds, [[]] * len(feeds), min(_MOST_COPIES, room // 4)):
        if len(searched) + len(group) <= room:
            searched.update(group)
    others = _other_roles(total)
    return [next(others) if at in searched else "h" for at in range(total)]


def _other_roles(total: int) -> Iterator[str]:
    return itertools.cycle(_PATTERN if total >= ENOUGH_TO_CALIBRATE else "s")


def _roles(every: SampleSet) -> list[str]:
    """For each sample: calibration, selection or held out. About a third is held out, in whole groups."""
    total, held, placed = len(every), set[int](), 0
    if total < ENOUGH_TO_HOLD_OUT:
        return ["s"] * total
    groups = find_groups(every.feeds, every.reference, int(_LARGEST_GROUP * total))
    # A large group would be all that is held out, and stands less well for the calls to come than several do.
    for group in (group for group in groups if len(group) <= _LARGE_GROUP * total):
        if 3 * len(held) <= placed and len(held) + len(group) <= _LARGEST_GROUP * total:
            held.update(group)
        placed += len(group)
    if len(held) < _LEAST_HELD_OUT * total:
        large = sorted((group for group in groups if len(group) > _LARGE_GROUP * total), key=len)
        held.update(*large[:1])
    others = _other_roles(total)
    return ["h" if at in held else next(others) for at in range(total)]


def _without_noise(source: StagedSource, feeds: list[Feed], reference: Worker) -> list[Feed] | None:
    """The feeds with the fewest settings zeroed that make a random model repeat itself: a voice's noise scales."""
    settings = [
        (name, at)
        for name, shape in shapes_of(feeds[0]).items()
        if is_float(feeds[0][name].dtype) and math.prod(shape) <= _MOST_NOISE_SCALES
        if all(shapes_of(feed).get(name) == shape for feed in feeds)
        for at in range(math.prod(shape))
    ][:_MOST_NOISE_SCALES]

    def zeroed(feed: Feed, places: tuple[tuple[str, int], ...]) -> Feed:
        changed = feed | {name: feed[name].copy() for name, _ in places}
        for name, at in places:
            changed[name].flat[at] = 0
        return changed

    for places in (some for count in range(len(settings) + 1) for some in itertools.combinations(settings, count)):
        # The later samples too: a scale of 0 in the first alone would prove nothing about them.
        probes = [zeroed(feed, places) for feed in feeds]
        probes = list({repr([feed[name].flat[at] == 0 for name, at in settings]): feed for feed in probes}.values())
        first, second = (reference.call("outputs_if_valid", probes) for _ in range(2))
        if None not in first + second and not _unsteady(source, first, second):
            return [zeroed(feed, places) for feed in feeds]
    return None


def _unsteady(source: StagedSource, first: list[list[Any]], second: list[list[Any]]) -> list[str]:
    """Outputs on which the source disagrees with itself by more than the order of a sum can explain."""
    accuracy = measure_accuracy(source.signature.output_names, first, second)
    return [output.name for output in accuracy.outputs if output.fault or output.error > 1e-5]

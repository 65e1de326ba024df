"""The samples with their reference outputs, split by what each part may be used for."""

import random
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from hotlap.errors import InputError
from hotlap.measure.difference import is_comparable
from hotlap.measure.error import Accuracy, Metric, OutputKind, measure_accuracy
from hotlap.model.samples import Samples, byte_size
from hotlap.model.signature import Feed, Shapes, shapes_of
from hotlap.search.subject import Subject
from hotlap.search.worker import Worker, WorkerError

ENOUGH_SAMPLES = 16
"""Distinct samples needed before any are held out or calibrated on."""
MOST_SAMPLES = 3000
_MAX_BYTES = 256 << 20  # of inputs, and again of outputs
_LEAST_WHEN_SLOW = 24
_TIMED_CALLS = 24
# Repeated along the shuffled samples, so that any prefix is split in the same shares: a third is held out.
_PATTERN = "hcshcshcc"


@dataclass(frozen=True)
class Part:
    feeds: list[Feed]
    reference: list[list[Any]]

    def __add__(self, other: "Part") -> "Part":
        return Part(self.feeds + other.feeds, self.reference + other.reference)

    def __len__(self) -> int:
        return len(self.feeds)

    def first(self, count: int) -> "Part":
        return Part(self.feeds[:count], self.reference[:count])


@dataclass(frozen=True)
class Evidence:
    calibration: Part
    """Recipes are fitted to these."""
    selection: Part
    """Trials are judged on these."""
    held_out: Part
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

    @property
    def searchable(self) -> Part:
        return self.selection + self.calibration

    @property
    def has_blind_output(self) -> bool:
        """Whether an output is empty or not finite on every sample, so that no error in it could show."""
        return not all(any(map(is_comparable, values)) for values in zip(*self.searchable.reference, strict=True))

    def judge(self, part: Part, outputs: list[list[Any]]) -> Accuracy:
        return measure_accuracy(self.output_names, part.reference, outputs, self.kinds, self.metric)


def gather_evidence(
    subject: Subject, samples: Samples, digests: list[str], reference: Worker, metric: Metric, count: int | None
) -> Evidence:
    """`count` is how many distinct samples an earlier run of this study used; the split must not move."""
    first_index: dict[str, int] = {}
    for index, digest in enumerate(digests):
        first_index.setdefault(digest, index)
    order = list(first_index.values())
    random.Random(0).shuffle(order)
    distinct = len(order)
    affordable = max(_LEAST_WHEN_SLOW, _MAX_BYTES // max(1, byte_size(samples.feeds[order[0]])))
    order = order[: count or min(MOST_SAMPLES, affordable)]
    feeds = [samples.feeds[index] for index in order]
    generated = samples.layout == "generated"
    try:
        outputs, latency = reference.call("reference", feeds, order, count or _LEAST_WHEN_SLOW, 30.0, _MAX_BYTES)
        again = reference.call("outputs", feeds[:2])
    except WorkerError as error:
        if generated and isinstance(error.cause, InputError):
            cause = str(error.cause).partition(": ")[2]
            raise InputError(f"The model fails on generated inputs, so give --shape or --samples: {cause}") from error
        raise
    feeds = feeds[: len(outputs)]
    notes = list(samples.notes)
    kinds = dict(subject.output_kinds)
    for name in _unsteady(subject, outputs[:2], again):
        kinds[name] = "unverifiable"

    def part(role: str) -> Part:
        roles = _PATTERN if len(feeds) >= ENOUGH_SAMPLES and not generated else "s"
        chosen = [at for at in range(len(feeds)) if roles[at % len(roles)] == role]
        return Part([feeds[at] for at in chosen], [outputs[at] for at in chosen])

    if generated:
        notes.append("Inputs were generated, so only full precision was tried. Give --samples to try int8.")
    elif distinct < ENOUGH_SAMPLES:
        notes.append(
            f"Thin evidence: {distinct} distinct sample{'s' * (distinct > 1)}. Nothing was calibrated and none was "
            f"held out; give {ENOUGH_SAMPLES} or more."
        )
    elif len(feeds) < distinct:
        notes.append(f"Used {len(feeds):,} of the {distinct:,} distinct samples, picked at random.")
    if any(isinstance(value, np.ndarray) and not value.size for feed in feeds for value in feed.values()):
        notes.append("Some samples hold an empty tensor, and were timed as they are.")
    held_out = part("h")
    reserved = {id(feed) for feed in held_out.feeds}
    open_calls = [samples.feeds[first_index[d]] for d in digests if id(samples.feeds[first_index[d]]) not in reserved]
    timed = random.Random(1).sample(open_calls, min(_TIMED_CALLS, len(open_calls)))
    counts = Counter(tuple(shapes_of(feed).items()) for feed in samples.feeds)
    shape_counts = [(dict(shapes), number) for shapes, number in counts.most_common()]
    names = subject.signature.output_names
    return Evidence(
        part("c"), part("s"), held_out, timed, shape_counts, names, kinds, metric, generated, latency, notes
    )


def _unsteady(subject: Subject, first: list[list[Any]], second: list[list[Any]]) -> list[str]:
    """Outputs on which the source disagrees with itself by more than the order of a sum can explain."""
    accuracy = measure_accuracy(subject.signature.output_names, first, second)
    return [output.name for output in accuracy.outputs if output.fault or output.error > 1e-5]

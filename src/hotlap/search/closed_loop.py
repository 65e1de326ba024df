"""The samples as streams, with the source's outputs in a closed loop, and how far a recipe drifts from those."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from hotlap.errors import InputError
from hotlap.model.samples import Samples
from hotlap.model.signature import Feed, Signature, is_float, quoted, shapes_of
from hotlap.model.state import Links, State, resolve_links
from hotlap.model.streams import Replay, find_links, find_streams, in_closed_loop, possible_links
from hotlap.search.split import SampleSet, SampleSplit
from hotlap.search.stress import plain_error
from hotlap.search.trial import Drift
from hotlap.sources.staged import StagedSource
from hotlap.system.worker import Worker, WorkerError

Apply = Callable[..., Any]
"""As `Candidate.apply`, wherever the candidate is."""

_MOST_BYTES, _MOST_KEPT = 256 << 20, 4096  # of the outputs that are compared; every step is run
_LONG_STREAM, _SECONDS_TO_LENGTHEN = 1000, 2.0
_SEARCHED_SHARE, _END_SHARE = 2 / 3, 1 / 10  # of each stream
_LEAST_STEPS = 8


@dataclass(frozen=True, eq=False)
class ClosedLoop:
    signature: Signature
    state: State
    replays: list[Replay]
    reference: list[list[list[Any]]]
    """For each stream, the source's outputs at its kept steps."""
    notes: list[str] = field(default_factory=list)
    longer: "ClosedLoop | None" = None
    """A made-up stream, where the recorded ones are short."""

    @property
    def steps(self) -> int:
        return sum(len(replay.feeds) for replay in self.replays)

    @property
    def longest(self) -> int:
        return max(len(replay.feeds) for replay in self.replays)

    def for_a_trial(self, steps: int) -> "ClosedLoop":
        """The start of the longest streams. Their ends are left to the confirmation, and choose nothing."""
        replays, reference, left = [], [], max(steps, _LEAST_STEPS)
        for replay, outputs in sorted(zip(self.replays, self.reference, strict=True), key=lambda p: -len(p[0].feeds)):
            if left > 1:
                replays.append(start := replay.first(min(left, math.ceil(_SEARCHED_SHARE * len(replay.feeds)))))
                reference.append(outputs[: len(start.kept)])
                left -= len(start.feeds)
        return replace(self, replays=replays, reference=reference)

    def outputs(self, apply: Apply) -> list[list[list[Any]]]:
        return apply(in_closed_loop, self.signature, self.state.links, self.replays)

    def lengthened(self, reference: Apply, latency: float) -> "ClosedLoop":
        """With the longest stream's inputs over and over, if its state keeps its shape and the source can go on."""
        steps, replay = min(_LONG_STREAM, int(_SECONDS_TO_LENGTHEN / latency)), max(self.replays, key=_length)
        last = dict(zip(self.signature.output_names, self.reference[self.replays.index(replay)][-1], strict=True))
        grows = any(last[output].shape != replay.feeds[0][name].shape for output, name in self.state.links.items())
        if grows or not 1 < len(replay.feeds) < _SEARCHED_SHARE * steps:
            return self
        feeds = [replay.feeds[0], *itertools.islice(itertools.cycle(replay.feeds[1:]), steps - 1)]
        stride = math.ceil(steps / len(replay.kept))
        longer = replace(self, replays=[Replay(feeds, _every(stride, steps))])
        try:
            return replace(self, longer=replace(longer, reference=longer.outputs(reference)))
        except WorkerError as error:  # as where a position passes the end of its table
            if not isinstance(error.cause, InputError):
                raise
            return self

    def drift(self, split: SampleSplit, apply: Apply) -> Drift:
        """The worst of three: over all steps, over the last tenth of the streams, and at any one's last step."""
        given = self.outputs(apply)

        def last(share: float, streams: list[list[list[Any]]]) -> list[list[Any]]:
            return [outputs for stream in streams for outputs in stream[-math.ceil(share * len(stream)) :]]

        whole, end = (
            split.measure(SampleSet([], last(share, self.reference)), last(share, given)) for share in (1, _END_SHARE)
        )
        # Among the source's own steps, whose typical size then keeps an output near 0 from magnifying the error.
        only_ends = [[*right[:-1], own[-1]] for right, own in zip(self.reference, given, strict=True)]
        final = split.measure(SampleSet([], last(_END_SHARE, self.reference)), last(_END_SHARE, only_ends))
        ends = [(each.worst_sample, each.name) for each in final.outputs if final.metric_value is None]
        figures = [(*max(ends, default=(0.0, "")), "at the last step")]
        for found, least, where in (
            (whole, whole.least_tolerance, "over all steps"),
            (end, plain_error(end), "towards the end"),
        ):
            if found.outputs:  # a state that overflows leaves nothing to compare
                worst = max(found.outputs, key=lambda output: output.least_tolerance)
                figures.append((least, worst.name, where))
        needed, name, where = max(figures)
        fault = f"an error of {needed:.2g}" if needed < math.inf else "another NaN or shape"
        reason = f"it drifts in a closed loop of {self.longest:,} steps: '{name}' has {fault} {where}"
        return Drift(needed, whole.error, max(end.error, figures[0][0]), reason)


def _length(replay: Replay) -> int:
    return len(replay.feeds)


def _every(stride: int, steps: int) -> list[int]:
    return sorted({*range(0, steps, stride), steps - 1})


def find_loop(
    source: StagedSource, samples: Samples, asked: Links | None, reference: Apply
) -> tuple[ClosedLoop | None, Samples]:
    """None for a model with no state. Samples that do not hold their state come back with the source's own."""
    signature, feeds, generated = source.signature, samples.feeds, samples.layout == "generated"
    links = _shown_links(source, samples, reference) if asked is None else resolve_links(asked, signature)
    if not links:
        return None, samples
    require_steady(links, source.output_kinds)

    def stateless(feed: Feed) -> Feed:
        return {name: value for name, value in feed.items() if name not in links.values()}

    notes = [] if asked else [f"The samples show {_in_words(links)}, so that was checked in a closed loop."]
    streams, size = reference(find_streams, signature, links, feeds)
    if len(streams) == len(feeds) > 1:
        if not asked:
            return None, samples
        feeds = [feeds[0], *map(stateless, feeds[1:])]
        streams, size = reference(find_streams, signature, links, feeds)
        if not generated:
            notes.append("No sample has the state that an earlier one leads to, so they were run as one stream.")
    stride = math.ceil(max(size / _MOST_BYTES, len(feeds) / _MOST_KEPT))
    replays = []
    for first, *others in streams:
        start = feeds[first] | State(links).zeros(signature, feeds[first])
        replays.append(Replay([start, *(stateless(feeds[at]) for at in others)], _every(stride, 1 + len(others))))
    loop = ClosedLoop(signature, State(links), replays, [], notes)
    loop = replace(loop, reference=loop.outputs(reference))
    loop = replace(loop, state=State(links, _starting_shapes(loop)))
    is_whole = all(name in feed for feed in feeds for name in links.values())
    return loop, samples if generated or is_whole else _with_state(samples, streams, loop)


def require_steady(links: Links, kinds: dict[str, Any]) -> None:
    if random := [output for output in links if kinds.get(output) == "unverifiable"]:
        raise InputError(f"The state {quoted(random)} is random, so no closed loop can be checked. Leave it out.")


def _in_words(links: Links) -> str:
    return f"{quoted([*links])} fed back to {quoted([*links.values()])}"


def _shown_links(source: StagedSource, samples: Samples, reference: Apply) -> Links:
    # An integer that comes from floats is a choice, such as a token, which the caller may make in another way.
    kinds, floats = source.output_kinds, {spec.name for spec in source.signature.outputs if is_float(spec.dtype)}
    left_out = [name for name, kind in kinds.items() if kind == "unverifiable" or name not in floats]
    pairs = possible_links(source.signature, left_out)
    if not pairs or len(samples.feeds) < 2 or samples.layout == "generated":
        return {}
    return reference(find_links, source.signature, pairs, samples.feeds)


def _starting_shapes(loop: ClosedLoop) -> dict[str, list[int]]:
    """Those of zeros that a stream began with. A recording that began later shows only which axes grow."""
    replay, outputs = max(zip(loop.replays, loop.reference, strict=True), key=lambda pair: _length(pair[0]))
    after, shapes = shapes_of(dict(zip(loop.signature.output_names, outputs[0], strict=True))), {}
    for output, name in loop.state.links.items():
        first = replay.feeds[0][name]
        sizes = zip(first.shape, after[output], strict=False)
        shapes[name] = [0 if size != later and first.any() else size for size, later in sizes]
    return shapes


def _with_state(samples: Samples, streams: list[list[int]], loop: ClosedLoop) -> Samples:
    """The calls whose state is known: each stream's first, and those that follow a kept step."""
    calls, names = dict[int, Feed](), loop.signature.output_names
    for numbers, replay, reference in zip(streams, loop.replays, loop.reference, strict=True):
        calls[numbers[0]] = replay.feeds[0]
        for step, outputs in zip(replay.kept[:-1], reference, strict=False):
            state = {name: outputs[names.index(output)] for output, name in loop.state.links.items()}
            calls[numbers[step + 1]] = replay.feeds[step + 1] | state
    order = sorted(calls)
    labels = samples.labels and replace(samples.labels, by_call=[samples.labels.by_call[at] for at in order])
    return replace(samples, feeds=[loop.signature.coerce(calls[at]) for at in order], labels=labels)


def applying_in(worker: Worker, timeout: float | None = None) -> Apply:
    return lambda *arguments: worker.call("apply", *arguments, timeout=timeout)

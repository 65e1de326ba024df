"""Recorded calls as streams: which outputs were fed back, which call follows which, and replaying them.

These functions run beside the model, in its worker. Each takes the model's `answer` first.
"""

import contextlib
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from hotlap.errors import InputError, brief
from hotlap.model.samples import byte_size
from hotlap.model.signature import Feed, Signature, is_float, quoted
from hotlap.model.state import Links, State, can_feed, require_fit

Answer = Callable[[Feed], list[Any]]

MOST_AT_ONCE = 32
"""Streams whose calls may alternate."""
_SAME, _ALIKE = 1e-3, 0.02
"""Relative gaps: that shows a link by itself, and that still continues a stream recorded at a lower precision."""
_LEAST_MOVE = 100
"""Times that gap. A filter's output is also close to its next input, but no closer than its own input was."""
_LEAST_PROBES, _MOST_PROBES, _PROBING_SECONDS = 2, 32, 0.1


@dataclass(frozen=True, eq=False)
class Replay:
    """One stream's calls. Only the first has the state."""

    feeds: list[Feed]
    kept: list[int]
    """The steps whose outputs are compared. The last is one."""

    def first(self, steps: int) -> "Replay":
        kept = [at for at in self.kept if at < steps] or self.kept[:1]
        return Replay(self.feeds[: kept[-1] + 1], kept)


def gap(one: Any, other: Any) -> float:
    """Relative to the larger. Integers are the same or not."""
    if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray) and one.shape == other.shape):
        return math.inf
    if not is_float(one.dtype):
        return 0.0 if np.array_equal(one, other) else math.inf
    wide = np.result_type(np.float64, one.dtype) if one.dtype.kind == "c" else np.float64
    one, other = one.astype(wide), other.astype(wide)
    if not (finite := np.isfinite(one) & np.isfinite(other)).all():
        if not np.array_equal(one[~finite], other[~finite], equal_nan=True):
            return math.inf
        one, other = one[finite], other[finite]
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(one - other) / (max(np.linalg.norm(one), np.linalg.norm(other)) or 1))


def possible_links(signature: Signature, left_out: Collection[str]) -> list[tuple[str, str]]:
    """Pairs of an output and an input. None without a pair of floats, since integers agree by chance."""
    pairs = [(o, i) for o in signature.outputs for i in signature.inputs if o.name not in left_out and can_feed(o, i)]
    return [(o.name, i.name) for o, i in pairs] if any(is_float(o.dtype) for o, _ in pairs) else []


def find_links(answer: Answer, signature: Signature, pairs: list[tuple[str, str]], feeds: list[Feed]) -> Links:
    """Those of `pairs` that the calls show, judged by the outputs of a few."""
    floats = {spec.name for spec in signature.inputs if is_float(spec.dtype)}
    shown, denied, start = Counter[tuple[str, str]](), Counter[tuple[str, str]](), time.monotonic()
    others = random.Random(0).sample(range(1, len(feeds) - 1), min(_MOST_PROBES, len(feeds) - 2))
    for number, at in enumerate([0, *others]):
        # A part of a state may lie still for long, so once one is found every probe is made.
        if number >= _LEAST_PROBES and not shown and time.monotonic() > start + _PROBING_SECONDS:
            break
        with contextlib.suppress(Exception):  # the reference's own run says which sample is at fault
            outputs = dict(zip(signature.output_names, answer(feeds[at]), strict=True))
            for later in feeds[at + 1 : at + 1 + MOST_AT_ONCE]:
                gaps = {(output, name): gap(outputs[output], later.get(name)) for output, name in pairs}
                close = [pair for pair in pairs if gaps[pair] <= _SAME]
                moved = [p for p in close if gap(feeds[at].get(p[1]), later[p[1]]) > _LEAST_MOVE * gaps[p]]
                if any(name in floats for _, name in moved):
                    shown.update(moved)
                    denied.update(pair for pair in pairs if pair not in close)
                    break
    links: Links = {}
    # A recurrent layer's result can equal its state, which by custom is the later output.
    for output, name in sorted(pairs, key=lambda pair: shown[pair] - denied[pair])[::-1]:
        is_link = shown[output, name] > denied[output, name] and (name in floats or not denied[output, name])
        if is_link and output not in links and name not in links.values():
            links[output] = name
    return {output: links[output] for output in signature.output_names if output in links}


def find_streams(answer: Answer, signature: Signature, links: Links, feeds: list[Feed]) -> tuple[list[list[int]], int]:
    """Each stream's calls, and the bytes of all the outputs.

    A call continues the stream whose state it is given, or the last one if it is given none. Any other starts one.
    """
    streams, ends, size = list[list[int]](), list[tuple[list[int], Feed]](), 0
    for at, feed in enumerate(feeds):
        missing = [name for name in links.values() if name not in feed]
        if ends and 0 < len(missing) < len(links):
            raise InputError(f"Sample {at} lacks the state {quoted(missing)}. Give all of the state, or none of it.")
        if not ends or (place := len(ends) - 1 if missing else _continued(ends, feed)) is None:
            streams.append(stream := list[int]())
            state = State(links).zeros(signature, feed)
        else:
            stream, state = ends.pop(place)
        try:
            outputs = dict(zip(signature.output_names, answer(_in_order(signature, state | feed)), strict=True))
        except Exception as error:
            raise _failure(f"sample {at}", links if missing and stream else {}, error) from error
        require_fit(links, signature, outputs)
        stream.append(at)
        size += byte_size(outputs)
        ends = [*ends[1 - MOST_AT_ONCE :], (stream, {name: outputs[output] for output, name in links.items()})]
    return streams, size


def _continued(ends: list[tuple[list[int], Feed]], feed: Feed) -> int | None:
    nearest, least = None, _ALIKE
    for place in reversed(range(len(ends))):
        if (found := max(gap(value, feed[name]) for name, value in ends[place][1].items())) < least:
            nearest, least = place, found
        if least < _SAME**2:
            break
    return nearest


def in_closed_loop(answer: Answer, signature: Signature, links: Links, replays: list[Replay]) -> list[list[list[Any]]]:
    """For each stream, the outputs of its kept steps, with the model's own state fed back."""
    places, results = {name: signature.output_names.index(output) for output, name in links.items()}, []
    for replay in replays:
        state: Feed = {}
        kept, outputs = set(replay.kept), []
        for step, feed in enumerate(replay.feeds):
            try:
                given = answer(_in_order(signature, state | feed))
            except Exception as error:
                raise _failure(f"step {step} of a stream", links, error) from error
            state = {name: given[at] for name, at in places.items()}
            outputs += [given] * (step in kept)
        results.append(outputs)
    return results


def _in_order(signature: Signature, feed: Feed) -> Feed:
    return {spec.name: feed[spec.name] for spec in signature.inputs if spec.name in feed}


def _failure(where: str, links: Links, error: Exception) -> InputError:
    fed = f", with {quoted([*links])} fed back to {quoted([*links.values()])}" if links else ""
    return InputError(f"The model fails on {where}{fed}: {brief(error)}")

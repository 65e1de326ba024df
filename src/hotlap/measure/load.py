"""Timing each call under load: from callers that wait for their answers, or on a schedule that waits for nobody."""

import gc
import itertools
import math
import random
import statistics
import threading
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from hotlap.measure.latencies import Latencies
from hotlap.measure.timing import Call
from hotlap.measure.tokens import Generated

_CHUNK = 1 << 16
_WAKE_EARLY = 1e-3  # a sleep can overshoot by about this much, which is not the model's time
_EVENT_WAKES_EARLY = 0.02  # on Windows, a wait for an event lasts until the next tick of 15.6 ms
_SLICES = 12
_T = TypeVar("_T")


@dataclass
class Turn:
    """One uninterrupted stretch of calls."""

    latencies: Latencies = field(default_factory=Latencies)
    finished: int = 0
    """The calls that finished in `seconds`, which gives the throughput."""
    seconds: float = 0.0
    medians: list[float] = field(default_factory=list)
    """Of consecutive parts of the turn, which show how steady the machine was."""
    demand: float | None = None
    """On a schedule, the work that arrived as a share of what the callers can do. From 1 up, the queue only grows."""
    abandoned: bool = False
    """The schedule was given up before its end."""
    fastest_each: list[float] = field(default_factory=list)
    """With one caller, the least time of each of the calls, the untimed ones included."""
    busy_cores: float = 0.0
    yardstick: float | None = None
    """Its seconds just after the turn."""
    generated: list[Generated] = field(default_factory=list)
    """For each timed call of a model that generates."""


def closed_loop(
    calls: Sequence[Call], *, count: int | None = None, seconds: float = math.inf, callers: int = 1, settle: float = 0.0
) -> Turn:
    """Time `count` calls in all, or those that start within `seconds`, after untimed ones for `settle` seconds."""
    clock, stop = time.perf_counter, threading.Event()
    queue = itertools.islice(itertools.cycle(calls), count)

    def caller(started: float) -> tuple[Latencies, int, float, list[float], float]:
        untimed, fastest = 0, [math.inf] * len(calls)
        while settle and clock() < started + settle:
            function, arguments = calls[at := untimed % len(calls)]
            start = clock()
            function(*arguments)
            fastest[at] = min(fastest[at], clock() - start)
            untimed += 1
        latencies, begun = Latencies(), clock()
        deadline, end = begun + seconds, begun
        while not stop.is_set():
            times = array("d")
            record = times.append
            for function, arguments in itertools.islice(queue, _CHUNK):
                start = clock()
                function(*arguments)
                end = clock()
                record(end - start)
                if end >= deadline or (shared and stop.is_set()):
                    break
            for step in range(0 if shared else min(len(times), len(calls))):
                at = (latencies.count + step) % len(calls)
                fastest[at] = min(fastest[at], float(np.asarray(times)[step :: len(calls)].min()))
            latencies.add(times)
            if len(times) < _CHUNK or end >= deadline:
                break
        return latencies, untimed, begun, fastest, end

    shared = callers > 1
    started, results = _together(caller, callers, stop)
    turn = Turn(fastest_each=[] if shared else results[0][3])
    for latencies, *_ in results:
        turn.latencies.merge(latencies)
    turn.finished, turn.medians = turn.latencies.count, [turn.latencies.quantile(0.5)]
    if shared:  # they leave the untimed calls at different moments, so only the whole turn has one start
        turn.finished += sum(untimed for _, untimed, *_ in results)
    turn.seconds = max(end for *_, end in results) - (started if shared else results[0][2])
    return turn


def poisson_arrivals(rate: float, seed: int) -> Iterator[float]:
    """Seconds from the start."""
    draw = random.Random(seed).expovariate
    return itertools.accumulate(draw(rate) for _ in itertools.count())


def open_loop(
    calls: Sequence[Call],
    rate: float,
    count: int,
    *,
    callers: int = 1,
    seed: int = 0,
    time_limit: float = math.inf,
    p99_limit: float = math.inf,
) -> Turn:
    """Serve Poisson arrivals in order, each timed from when it was due, so that a stall counts against all it delays.

    It is abandoned after `time_limit` seconds, or once so many calls took over `p99_limit` that the p99 must too.
    """
    clock, stop, lock = time.perf_counter, threading.Event(), threading.Lock()
    schedule = zip(range(count), poisson_arrivals(rate, seed), itertools.cycle(calls))
    late = itertools.count(1)

    def caller(started: float) -> tuple[list[Latencies], float, float]:
        slices = [Latencies() for _ in range(_SLICES)]
        times = [array("d") for _ in slices]
        busy, end = 0.0, started
        while not stop.is_set():
            with lock:
                arrival = next(schedule, None)
            if arrival is None:
                break
            number, offset, (function, arguments) = arrival
            due, part = started + offset, number * _SLICES // count
            if (idle := due - clock() - _EVENT_WAKES_EARLY) > 0 and stop.wait(idle):
                break
            if (idle := due - clock() - _WAKE_EARLY) > 0:
                time.sleep(idle)
            while (start := clock()) < due:
                if callers > 1:
                    time.sleep(0)  # lets the others have the interpreter
            function(*arguments)
            end = clock()
            busy += end - start
            times[part].append(end - due)
            if len(times[part]) == _CHUNK // 16:  # small, since arrivals wait meanwhile
                slices[part].add(times[part])
                times[part] = array("d")
            if end - started > time_limit or (end - due > p99_limit and next(late) > count // 100):
                stop.set()
        for latencies, rest in zip(slices, times, strict=True):
            latencies.add(rest)
        return slices, busy, end

    started, results = _together(caller, callers, stop)
    turn = Turn()
    for parts in zip(*(slices for slices, *_ in results), strict=True):
        whole = Latencies()
        for part in parts:
            whole.merge(part)
        if whole.count:
            turn.medians.append(whole.quantile(0.5))
            turn.latencies.merge(whole)
    turn.finished = turn.latencies.count
    turn.seconds = max(end for *_, end in results) - started
    turn.demand = rate * statistics.fmean(busy for _, busy, _ in results) / turn.finished
    turn.abandoned = turn.finished < count
    return turn


def _together(caller: Callable[[float], _T], callers: int, stop: threading.Event) -> tuple[float, list[_T]]:
    """Run `caller` in that many threads, this one included, from one moment, which each is given."""
    starts: list[float] = []
    results: list[_T] = []
    errors: list[BaseException] = []
    gate = threading.Barrier(callers, lambda: starts.append(time.perf_counter()))

    def run() -> None:
        try:
            gate.wait()
            results.append(caller(starts[0]))
        except BaseException as error:
            errors.append(error)
            stop.set()

    threads = [threading.Thread(target=run, daemon=True) for _ in range(callers - 1)]
    collecting = gc.isenabled()
    gc.disable()
    try:
        for thread in threads:
            thread.start()
        run()
        for thread in threads:
            thread.join()
    except BaseException:
        stop.set()
        gate.abort()
        raise
    finally:
        if collecting:
            gc.enable()
    if errors:
        raise errors[0]
    return starts[0], results

"""Putting one workload on one or more models, in rounds that take turns."""

import contextlib
import itertools
import math
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hotlap.analysis.process import CandidateProcess
from hotlap.analysis.workload import Workload
from hotlap.backends.request import DeviceRequest
from hotlap.hardware.detect import detect
from hotlap.hardware.memory import used_bytes
from hotlap.measure.capacity import RateTrial, highest_rate
from hotlap.measure.latencies import Latencies, calls_needed
from hotlap.measure.load import Turn
from hotlap.measure.noise import Contention
from hotlap.model.samples import Samples, byte_size
from hotlap.model.signature import Feed
from hotlap.sources.source import Source

LEAST_ROUNDS = 6
"""Fewer give no 95% interval."""
_ROUNDS = 12
_PROCESSES = 3
_QUICK_START = 3.0  # seconds; a model that starts within it is timed in several processes
_ROUND_SECONDS, _SETTLE_SECONDS = 0.07, 0.01
_NEEDS_NO_SETTLING = 0.05  # a call this long dwarfs the waking of threads and caches
_CALLS_PER_CALLER = 4
_ENERGY_SECONDS = 1.0
_HELD_CALLS, _HELD_BYTES = 64, 64 << 20
_GOLDEN = (math.sqrt(5) - 1) / 2
_P99_CALLS = calls_needed(0.99) + 1


@dataclass
class Lane:
    """One model on one device, and what has been measured of it."""

    model: Source
    request: DeviceRequest
    calls: Samples
    turns: list[Turn] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    """From its first process, which met the coldest caches."""
    first_call: float = 0.0
    quickest_call: float = 0.0
    device_memory: int | None = None
    energy: dict[str, Any] | None = None
    contention: Contention = field(default_factory=Contention)
    rate_trials: list[RateTrial] = field(default_factory=list)
    processes: int = 0
    held: list[Feed] = field(default_factory=list)
    """The calls that are made, in their order."""

    @property
    def latencies(self) -> Latencies:
        whole = Latencies()
        for turn in self.turns:
            whole.merge(turn.latencies)
        return whole

    @property
    def medians(self) -> list[float]:
        return [median for turn in self.turns for median in turn.medians]

    @property
    def throughput(self) -> float:
        return sum(turn.finished for turn in self.turns) / sum(turn.seconds for turn in self.turns)


def run_rounds(lanes: list[Lane], load: Workload, *, several_processes: bool = True) -> None:
    """Fill the lanes. Memory layout biases a whole process, so the rounds span several where they start quickly."""
    racing = len(lanes) > 1
    shares: list[range] = []
    for process in itertools.count():
        with contextlib.ExitStack() as stack:
            began = time.monotonic()
            started = [stack.enter_context(_started(lane, load, alone=not racing)) for lane in lanes]
            if not shares:
                rounds = _round_count(load, racing, max(lane.quickest_call for lane in lanes))
                quick = time.monotonic() - began < _QUICK_START * len(lanes)
                sustained = load.max_latency or (load.duration and not racing)
                fresh = several_processes and quick and not sustained and not any(x.model.in_process for x in lanes)
                parts = min(rounds, _PROCESSES if fresh else 1)
                shares = [range(rounds * part // parts, rounds * (part + 1) // parts) for part in range(parts)]
            for number in shares[process]:
                for lane, running in random.Random(number).sample(list(zip(lanes, started, strict=True)), len(lanes)):
                    first, settings = _round(load, lane, number, rounds)
                    lane.turns.append(running.call("turn", first, settings, racing))
            if process == len(shares) - 1:
                for lane, running in zip(lanes, started, strict=True):
                    if load.max_latency and not load.rate:
                        _find_rate(lane, running, load)
                    lane.energy = running.call("energy", _energy_settings(lane, load))
                return


@contextlib.contextmanager
def _started(lane: Lane, load: Workload, *, alone: bool) -> Iterator[CandidateProcess]:
    feeds = lane.held = _fair_order(lane.calls.feeds)
    opener = lane.model.opener(lane.request, feeds)
    before = {chip.id: used_bytes(chip.id) for chip in ([] if lane.request.choice.is_plain_cpu else detect())}

    def read_device_memory() -> None:
        device = lane.facts["device"]
        if (
            lane.model.kind != "loaded model"
            and (then := before.get(device)) is not None
            and (now := used_bytes(device))
        ):
            lane.device_memory = max(lane.device_memory or 0, now - then)

    takes_shapes = lane.calls.layout == "generated" and lane.model.kind != "generating model"
    with CandidateProcess(lane.model.name, opener, lane.model.in_process, takes_shapes) as running:
        first_call, quickest = running.call("warm_up", feeds, load.warmup_runs)
        if not lane.processes:
            lane.facts, lane.first_call, lane.quickest_call = running.call("facts"), first_call, quickest
        lane.processes += 1
        read_device_memory()
        yield running
        if alone:  # the counter covers the whole device
            read_device_memory()
        facts = running.call("facts")
        lane.contention += facts["contention"]
        lane.facts.update(peak_memory=max(facts["peak_memory"], lane.facts["peak_memory"]), notes=facts["notes"])


def _fair_order(feeds: list[Feed]) -> list[Feed]:
    """Some of the calls, ordered so that every short run of them mixes small and large inputs alike."""

    def size(feed: Feed) -> tuple[int, int]:
        arrays = [value for value in feed.values() if isinstance(value, np.ndarray) and value.dtype.kind in "iub"]
        return byte_size(feed), sum(map(np.count_nonzero, arrays))  # padding is zeros

    count = min(len(feeds), _HELD_CALLS, max(2, _HELD_BYTES // max(1, byte_size(feeds[0]))))
    by_size = sorted(random.Random(0).sample(feeds, count), key=size)
    return [by_size[rank] for rank in np.argsort(np.argsort((np.arange(count) * _GOLDEN + 0.5) % 1))]


def _round_count(load: Workload, racing: bool, latency: float) -> int:
    if load.rate:  # a pause would drain the queue
        return min(LEAST_ROUNDS, load.count) if racing else 1
    calls = int(load.duration / latency) * load.threads if load.duration else load.count
    rounds = calls if load.threads == 1 else calls // (_CALLS_PER_CALLER * load.threads)
    return max(1, min(_ROUNDS, rounds), min(LEAST_ROUNDS, calls // load.threads) * racing)


def _round(load: Workload, lane: Lane, number: int, rounds: int) -> tuple[int, dict[str, Any]]:
    """The first of the held calls to make, and the loop's settings."""
    total = max(load.count, _P99_CALLS) if load.rate and load.max_latency else load.count
    first, count = total * number // rounds, total * (number + 1) // rounds - total * number // rounds
    if load.rate:
        limit = 2 * count / load.rate + 5 if load.duration else math.inf
        return first, {"rate": load.rate, "count": count, "callers": load.threads, "seed": number, "time_limit": limit}
    seconds = load.duration / rounds if load.duration else count * lane.quickest_call
    # Untimed calls wake the threads after another model's turn, and spread a short run over enough time to show noise.
    settles = load.warmup_runs and (lane.quickest_call < _NEEDS_NO_SETTLING or (load.threads > 1 and not lane.turns))
    settle = max(_SETTLE_SECONDS, _ROUND_SECONDS - seconds) if settles else 0.0
    until = {"seconds": seconds} if load.duration else {"count": count}
    return first, {**until, "callers": load.threads, "settle": settle}


def _find_rate(lane: Lane, running: CandidateProcess, load: Workload) -> None:
    assert load.max_latency
    bound, seeds = load.max_latency / 1e3, itertools.count()
    if lane.latencies.quantile(0.5) > bound:
        return

    def try_rate(rate: float) -> Turn:
        count = max(_P99_CALLS, load.inferences or round(rate * (load.duration or 1.0)))
        settings = {"rate": rate, "count": count, "callers": load.threads, "seed": next(seeds), "p99_limit": bound}
        return running.call("turn", 0, settings, True)

    lane.rate_trials = highest_rate(try_rate, lane.throughput, bound)


def _energy_settings(lane: Lane, load: Workload) -> dict[str, Any]:
    rate = lane.rate_trials[-1].rate if lane.rate_trials and lane.rate_trials[-1].held else load.rate
    if rate:
        count = max(_CALLS_PER_CALLER, math.ceil(rate * _ENERGY_SECONDS))
        return {"rate": rate, "count": count, "callers": load.threads, "time_limit": 2 * count / rate}
    return {"seconds": _ENERGY_SECONDS, "callers": load.threads}

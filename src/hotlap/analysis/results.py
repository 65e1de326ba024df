"""What the rounds measured, as the JSON that `hotlap bench --json` gives."""

import itertools
import math
import statistics
from collections import Counter
from typing import Any

import numpy as np

from hotlap.analysis.baseline import inputs_mark, stored
from hotlap.analysis.rounds import LEAST_ROUNDS, Lane
from hotlap.analysis.workload import Workload
from hotlap.hardware.detect import chip_for
from hotlap.measure.latencies import Latencies
from hotlap.measure.noise import NOISY_CONTENTION, NOISY_SPREAD, spread
from hotlap.measure.ratio import LEAST_GAIN, paired_ratio
from hotlap.measure.regression import Best, Moment
from hotlap.measure.tokens import describe_tokens
from hotlap.model.signature import Feed, format_shape, shapes_of
from hotlap.plans.plan import this_machine
from hotlap.system.limits import total_memory
from hotlap.system.runtimes import installed_version

_BINS = 144
_PARTS = 3
_CALLS_FOR_A_MEAN = 16


def describe_machine() -> dict[str, Any]:
    machine = this_machine()
    runtimes = {name: installed_version(name) for name in ("onnxruntime", "openvino", "torch")}
    return {**machine, "memory_bytes": total_memory(), "runtimes": runtimes}


def describe_lanes(lanes: list[Lane], load: Workload, pmode: str | None) -> list[dict[str, Any]]:
    """Each after the first is compared with the first."""
    results = [_describe(lane, load, pmode) for lane in lanes]
    for lane, result in zip(lanes[1:], results[1:], strict=True):
        result.update(_versus(lanes[0], lane, load))
    return results


def _describe(lane: Lane, load: Workload, pmode: str | None) -> dict[str, Any]:
    found = lane.rate_trials[-1] if lane.rate_trials and lane.rate_trials[-1].held else None
    latencies, medians = (found.turn.latencies, found.turn.medians) if found else (lane.latencies, lane.medians)
    throughput = found.turn.finished / found.turn.seconds if found else lane.throughput
    facts, on_schedule = lane.facts, bool(found or load.rate)
    chip = chip_for(facts["device"])
    shapes = Counter(tuple(shapes_of(feed).items()) for feed in lane.calls.feeds[:1000]).most_common(1)[0][0]
    load_seconds = facts.get("loaded_in") if lane.model.in_process else facts["load_seconds"]
    # On a schedule the rounds differ by their queues, which is no fault of the machine's.
    noise = {"spread": None if on_schedule else spread(medians), "other_load": lane.contention.share}
    result = {
        "model": lane.model.name,
        **facts.get("device_facts", {}),
        "device": facts["device"],
        "device_name": chip.name if chip else None,
        "recipe": facts["recipe"],
        "pmode": pmode if facts["device"].startswith("npu") else None,
        "shapes": {name: list(shape) for name, shape in shapes},
        "generated_inputs": lane.calls.layout == "generated",
        "batch": load.batch,
        "threads": load.threads,
        "rate_per_s": found.rate if found else load.rate,
        "warmup_runs": load.warmup_runs,
        "inferences": latencies.count,
        "load_ms": load_seconds and load_seconds * 1e3,
        "first_call_ms": lane.first_call * 1e3,
        "latency_ms": latencies.in_milliseconds(),
        "throughput_per_s": throughput,
        "samples_per_s": load.batch and throughput * load.batch,
        "host_memory_bytes": facts["peak_memory"],
        "device_memory_bytes": lane.device_memory,
        "energy": lane.energy,
        "noisy": (noise["spread"] or 0) >= NOISY_SPREAD or (noise["other_load"] or 0) >= NOISY_CONTENTION,
        "noise": noise,
        "processes": lane.processes,
        "undisturbed": {**stored(_best_of(lane, load)), "inputs": inputs_mark(lane.calls, load.integer_range)},
        "rounds_ms": [median * 1e3 for median in medians],
        "histogram_ms": [[centre * 1e3, count] for centre, count in latencies.histogram(_BINS)],
        "notes": [*lane.calls.notes, *facts["notes"]],
    }
    if generated := [call for turn in lane.turns for call in turn.generated]:
        result |= {"prompt_tokens": _prompt_tokens(lane.held), **describe_tokens(generated)}
    if lane.model.in_process:
        result["notes"].append("It ran in the caller's process, whose memory is counted too.")
    if load.rate:
        demand = statistics.fmean(turn.demand or 0 for turn in lane.turns)
        result["overloaded"] = demand >= 1 or any(turn.abandoned for turn in lane.turns)
    if load.max_latency:
        bound = load.max_latency / 1e3
        met = not result["overloaded"] and latencies.quantile(0.99) <= bound if load.rate else bool(found)
        result |= {"max_latency_ms": load.max_latency, "max_latency_met": met}
    if load.max_latency and not load.rate:
        result["max_rate_per_s"] = found and found.rate
        result["rates_tried"] = [{"rate_per_s": t.rate, "held": t.held} for t in lane.rate_trials]
    return result


def _prompt_tokens(feeds: list[Feed]) -> int | None:
    """The mean for a row, without padding. Sound has none."""
    if "input_ids" not in feeds[0]:
        return None
    masks = (feed.get("attention_mask", np.ones_like(feed["input_ids"])) for feed in feeds)
    return round(statistics.fmean(mask.sum() / len(mask) for mask in masks))


def _thirds(lane: Lane) -> list[Latencies]:
    parts = [Latencies() for _ in range(min(_PARTS, len(lane.turns)))]
    for number, turn in enumerate(lane.turns):
        parts[number * len(parts) // len(lane.turns)].merge(turn.latencies)
    return parts


def _best_of(lane: Lane, load: Workload) -> Best:
    """The fastest call. Where calls wait for each other, the median of the best third of the run."""
    if load.rate or load.threads > 1:
        medians = lane.medians
        parts = min(_PARTS, len(medians))
        edges = [len(medians) * part // parts for part in range(parts + 1)]
        seconds = min(statistics.median(medians[start:end]) for start, end in itertools.pairwise(edges))
    else:
        seconds = min(min([turn.latencies.fastest, *turn.fastest_each]) for turn in lane.turns)
    moments = [
        Moment(turn.yardstick * 1e3, max(seconds, turn.latencies.fastest) * 1e3)
        for turn in lane.turns
        if turn.yardstick
    ]
    means = [part.mean * 1e3 for part in _thirds(lane) if part.count >= _CALLS_FOR_A_MEAN]
    return Best(
        seconds * 1e3,
        min(moments, default=None),
        lane.contention.share or 0.0,
        max(turn.busy_cores for turn in lane.turns) or None,
        _fastest_by_shape(lane),
        min(means, default=None),
    )


def _fastest_by_shape(lane: Lane) -> dict[str, float]:
    fastest: dict[str, float] = {}
    for turn in lane.turns:
        for feed, seconds in zip(lane.held, turn.fastest_each, strict=False):
            shapes = " ".join(sorted(map(format_shape, shapes_of(feed).values())))
            if seconds * 1e3 < fastest.get(shapes, math.inf):
                fastest[shapes] = seconds * 1e3
    return fastest if len(fastest) > 1 else {}


def _versus(first: Lane, lane: Lane, load: Workload) -> dict[str, Any]:
    """By latency, except that callers who never pause are compared by the work that they get done together."""

    def costs(each: Lane) -> list[float]:
        if load.threads > 1 and not load.rate:
            return [turn.seconds / turn.finished for turn in each.turns]
        return [turn.latencies.quantile(0.5) for turn in each.turns]

    ratio = paired_ratio(costs(first), costs(lane))
    if len(lane.turns) < LEAST_ROUNDS:
        return {"speedup": ratio.value, "speedup_interval": None, "tie": None}
    tie = ratio.low <= 1 <= ratio.high or 1 / LEAST_GAIN < ratio.value < LEAST_GAIN
    return {"speedup": ratio.value, "speedup_interval": [ratio.low, ratio.high], "tie": tie}

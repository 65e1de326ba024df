"""`bench` of .pte programs on a device, from the timings that its runner logs."""

import statistics
from dataclasses import replace
from typing import Any

from hotlap.analysis import baseline as baselines
from hotlap.analysis.results import describe_lanes
from hotlap.analysis.rounds import LEAST_ROUNDS, Lane
from hotlap.analysis.workload import Workload
from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.measure.latencies import Latencies
from hotlap.measure.load import Turn
from hotlap.remote.benching import Measured
from hotlap.remote.devices import describe_machine
from hotlap.remote.programs import Programs
from hotlap.remote.runner import DeviceRunner
from hotlap.remote.runner_logs import Timings
from hotlap.remote.target import Remote
from hotlap.remote.workspace import open_workspace
from hotlap.sources.source import InputRequest, Source, calls_for

_BEYOND_A_RUNNER = ("duration", "rate", "max_latency", "pmode", "vai_config", "memory")


def bench_with_runner(models: list[Source], inputs: InputRequest, asked: dict[str, Any], remote: Remote) -> Measured:
    load, request = _checked(asked)
    programs = [Programs.of(model, request) for model in models]
    calls = calls_for(models, replace(inputs, batch=load.batch), must_share=False)
    earlier = baselines.read_baseline(asked["baseline"]) if asked["baseline"] else None
    rounds = min(LEAST_ROUNDS, load.count)
    measured: list[list[Timings]] = [[] for _ in models]
    counts = [load.count * (number + 1) // rounds - load.count * number // rounds for number in range(rounds)]
    with open_workspace(remote) as workspace:
        machine, runner = describe_machine(workspace), DeviceRunner(workspace, remote)
        if earlier:
            earlier.check_machine(machine)
        # Each round is a fresh process, and the models take turns.
        for number, count in enumerate(counts):
            for index in range(len(models))[:: -1 if number % 2 else 1]:
                feeds = calls[index].feeds
                feed = feeds[number * len(feeds) // rounds]
                measured[index].append(runner.timings(programs[index].for_call(feed), feed, count, load.warmup_runs))
    lanes = []
    for model, its_programs, its_calls, timings in zip(models, programs, calls, measured, strict=True):
        device = its_programs.device
        facts: dict[str, Any] = {"device": device, "recipe": "executorch", "peak_memory": None, "notes": []}
        facts |= {"device_facts": {"provider": "executorch"}, "load_seconds": 0.0}
        turns = [*map(_turn, timings, counts)]
        lanes.append(Lane(model, request, its_calls, turns, facts, processes=rounds))
    results = describe_lanes(lanes, load, None)
    for result, timings in zip(results, measured, strict=True):
        _correct(result, timings, workspace.address, machine["cpu"])
        if earlier:
            baselines.hold_to(earlier.match(result, [model.name for model in models]), result, asked["threshold"])
    return results, machine


def _checked(asked: dict[str, Any]) -> tuple[Workload, DeviceRequest]:
    one = {}
    for key in ("threads", "batch", "device"):
        values = list(asked[key]) if isinstance(asked[key], list | tuple | range) else [asked[key]]
        if len(values) > 1 or (key == "threads" and values != [1]):
            raise InputError(f"A runner makes one call at a time, as it was exported. Leave out --{key}.")
        one[key] = values[0]
    for key in _BEYOND_A_RUNNER:
        if asked[key] is not None:
            raise InputError(f"A runner only repeats a call --inferences times. Leave out --{key.replace('_', '-')}.")
    request = DeviceRequest(one["device"], asked["provider"], asked["options"] or {}, allow_code=asked["allow_code"])
    return Workload(asked["inferences"], asked["warmup_runs"], batch=one["batch"]), request


def _turn(timings: Timings, count: int) -> Turn:
    seconds, latencies = [time / 1e3 for time in timings.each or [timings.mean] * count], Latencies()
    latencies.add(seconds)
    return Turn(latencies, count, sum(seconds), [statistics.median(seconds) or timings.mean / 1e3])


def _correct(result: dict[str, Any], timings: list[Timings], address: str, chip: str) -> None:
    """Put in what the runner said, and take out what only hotlap's own harness could have measured."""
    result.update(target=address, device_name=chip, load_ms=timings[0].load, first_call_ms=timings[0].first)
    result["notes"].append(f"The runner's own timings, on {address}.")
    if not all(each.each for each in timings):
        result["latency_ms"] = {**dict.fromkeys(result["latency_ms"]), "mean": result["latency_ms"]["mean"]}
        result.update(histogram_ms=[], only_totals=True)
        result["notes"].append("This runner logs only totals, so there are no percentiles.")
    if result["warmup_runs"] and any(each.includes_first for each in timings):
        result["notes"].append("Its totals include the first, cold run of each round.")

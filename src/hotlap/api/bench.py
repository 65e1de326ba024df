"""`hotlap.bench`."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from hotlap.analysis import baseline as baselines
from hotlap.analysis.results import describe_lanes, describe_machine
from hotlap.analysis.rounds import Lane, run_rounds
from hotlap.analysis.workload import DEFAULT_WARMUP_RUNS, Workload, check_whole, is_number
from hotlap.api import bench_generation as generation
from hotlap.backends.request import DeviceRequest, device_request
from hotlap.errors import InputError
from hotlap.hardware.power import POWER_MODES, power_mode
from hotlap.model.generate import ShapeRequest
from hotlap.model.samples import Samples
from hotlap.model.signature import shapes_of
from hotlap.remote.target import Remote
from hotlap.report import destinations
from hotlap.report.benchmark import verdict
from hotlap.report.benchmark_csv import benchmark_csv
from hotlap.report.page.benchmark import benchmark_page
from hotlap.sources.kinds import open_sources
from hotlap.sources.source import InputRequest, Source, calls_for
from hotlap.system.settings import StrPath

_MOST_RESULTS = 256


@dataclass(frozen=True, repr=False)
class Benchmark:
    """What `hotlap.bench` measured. With one result, that result's keys are attributes too, such as `latency_ms`."""

    results: list[dict[str, Any]]
    """One for each model, device, batch and number of threads."""
    machine: dict[str, Any]

    @property
    def passed(self) -> bool:
        """Everything was shown to keep to the baseline, and nothing broke `max_latency`."""
        changes = [result["baseline"] for result in self.results if "baseline" in result]
        kept = not any(change["regressed"] or change["inconclusive"] for change in changes)
        return kept and all(result.get("max_latency_met", True) for result in self.results)

    def to_json(self) -> dict[str, Any]:
        """What `--json` prints. Saved to a file, it is a baseline."""
        measured = self.results[0] if len(self.results) == 1 else {"results": self.results}
        return {"schema_version": baselines.SCHEMA_VERSION, "passed": self.passed, **measured, "machine": self.machine}

    def __getattr__(self, name: str) -> Any:
        results = vars(self).get("results", [])
        if len(results) == 1 and name in results[0]:
            return results[0][name]
        several = f": it holds {len(results)} results, so read them from .results" if len(results) > 1 else ""
        raise AttributeError(f"This Benchmark has no {name!r}{several}.")

    def __repr__(self) -> str:
        return f"<hotlap.Benchmark: {verdict(self.results)}>"


def bench(
    model: Any,
    samples: Any = None,
    *,
    device: str | Sequence[str] = "auto",
    shapes: ShapeRequest | None = None,
    batch: int | Sequence[int] | None = None,
    threads: int | Sequence[int] = 1,
    inferences: int | None = None,
    warmup_runs: int | None = None,
    duration: float | None = None,
    rate: float | None = None,
    max_latency: float | None = None,
    lowest_int_value: int | None = None,
    highest_int_value: int | None = None,
    prompt_tokens: int | None = None,
    new_tokens: int | None = None,
    plans: StrPath | None = None,
    baseline: StrPath | None = None,
    threshold: float = 0.1,
    html: StrPath | None = None,
    csv: StrPath | None = None,
    columns: str | Sequence[str] | None = None,
    to_inputs: Callable[[Any], Any] | None = None,
    weights: StrPath | None = None,
    allow_pickle: bool = False,
    allow_code: bool = False,
    provider: str | None = None,
    options: dict[str, Any] | None = None,
    memory: str | int | None = None,
    pmode: str | None = None,
    vai_config: StrPath | None = None,
    cache_path: StrPath | None = None,
    compile_cache: bool | None = None,
    cache_dir: StrPath | None = None,
    on: str | None = None,
    runner: StrPath | None = None,
    runner_kind: str | None = None,
    remote_dir: StrPath | None = None,
    remote_python: StrPath | None = None,
    remote_timeout: float | None = None,
    progress: Callable[[str], None] | None = None,
) -> Benchmark:
    """Time a model, or race a list of models or devices. A list for `batch` or `threads` is swept.

    A model of transformers that generates is timed through `generate`. A regression from `baseline` raises nothing:
    read `passed`. docs/reference.md describes every argument.
    """
    asked = dict(locals())
    remote = Remote.among(asked)
    if not (is_number(threshold) and 0 <= threshold <= 1):
        raise InputError(f"--threshold is a share from 0 to 1, such as 0.1 for 10%, not {threshold!r}.")
    models = _listed(model, "model")
    if generating := generation.times_generation(models, asked):
        inferences = generation.INFERENCES if inferences is None and duration is None else inferences
    if warmup_runs is None:
        warmup_runs = asked["warmup_runs"] = generation.WARMUP_RUNS if generating else DEFAULT_WARMUP_RUNS
    integers = _integer_range(lowest_int_value, highest_int_value, samples)
    loads = [
        Workload(inferences, warmup_runs, callers, rows, duration, rate, max_latency, integers)
        for rows, callers in itertools.product(_listed(batch, "batch"), _listed(threads, "threads"))
    ]
    where = device_request(asked, device="auto", pmode=None, vai_config=None)
    devices = _listed(device, "device")
    if len(models) * len(devices) * len(loads) > _MOST_RESULTS:
        raise InputError(f"That is over {_MOST_RESULTS} combinations of model, device, batch and threads. Give fewer.")
    inputs = InputRequest(samples, shapes, None, integers, to_inputs, columns)
    pages = [destinations.check(file, suffix) if file else None for file, suffix in ((html, ".html"), (csv, ".csv"))]

    def opened() -> list[Source]:
        if generating:
            return generation.open_generating(models, asked)
        return [source.fetched(where, say) for source in open_sources(models, weights, allow_pickle)]

    say = progress or (lambda _: None)
    if remote:
        from hotlap.remote.benching import bench_remotely
        from hotlap.remote.runner_bench import bench_with_runner
        from hotlap.remote.runner_lookup import with_runner

        remote = with_runner(remote, sent := opened())
        measured = (bench_with_runner if remote.runner else bench_remotely)(sent, inputs, asked, remote)
        return _written(Benchmark(*measured), pages)
    requests, notes = _requests(where, devices, pmode, vai_config)
    machine = describe_machine()
    earlier = _read_baseline(baseline, machine, loads)
    named = opened()
    read = partial(generation.prompts_for, count=loads[0].count) if generating else _calls
    calls = {rows: read(named, replace(inputs, batch=rows)) for rows in dict.fromkeys(load.batch for load in loads)}

    results = []
    with power_mode(pmode) if any(map(_may_be_npu, requests)) else contextlib.nullcontext() as mode:
        for load in loads:
            pairs = zip(named, calls[load.batch], strict=True)
            lanes = [Lane(each, request, its_calls) for each, its_calls in pairs for request in requests]
            say(_stage(lanes, load, len(loads) > 1))
            run_rounds(lanes, load, several_processes=len(loads) == 1 or len(lanes) > 1)
            for lane, result in zip(lanes, describe_lanes(lanes, load, mode), strict=True):
                result["notes"] = list(dict.fromkeys([*notes, *result["notes"]]))
                if earlier:
                    standard = earlier.match(result, [each.name for each in named])
                    baselines.hold_to(standard, result, threshold, partial(_time_again, lane, load, say))
                results.append(result)
    return _written(Benchmark(results, machine), pages)


def _written(benchmark: Benchmark, pages: list[Path | None]) -> Benchmark:
    for path, render in zip(pages, (benchmark_page, benchmark_csv), strict=True):
        if path:
            destinations.write(path, render(benchmark.to_json()))
    return benchmark


def _listed(value: Any, name: str) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple | range) else [value]
    if not values or (name == "threads" and None in values):
        raise InputError(f"Give at least one value for {name}.")
    return values


def _may_be_npu(request: DeviceRequest) -> bool:
    choice = request.choice
    return choice.kind == "npu" or (choice.kind is None and choice.provider in (None, "vitisai"))


def _requests(
    where: DeviceRequest, devices: list[str], pmode: str | None, vai_config: StrPath | None
) -> tuple[list[DeviceRequest], list[str]]:
    """The NPU's own flags are left out for other devices, so that one command line serves them all."""
    from hotlap.backends.providers.backend import require

    if pmode and str(pmode).lower() not in POWER_MODES:
        raise InputError(f"There is no power mode {pmode!r}. Choose from {', '.join(POWER_MODES)}.")
    requests = []
    for device in devices:
        # In a race against the plain CPU, the provider and its options are the other devices'.
        plain = len(devices) > 1 and device == "cpu" and set(devices) != {"cpu"}
        request = replace(where, device=device, **({"provider": None, "options": {}} if plain else {}))  # type: ignore[arg-type]
        for_npu = {"vai_config": vai_config, "pmode": pmode} if _may_be_npu(request) else {}
        requests.append(replace(request, **for_npu))  # type: ignore[arg-type]
        if requests[-1].choice.kind == "npu":  # other kinds may be in reach of PyTorch alone
            require(requests[-1].choice)
    given = [flag for flag, value in (("--pmode", pmode), ("--vai-config", vai_config)) if value]
    unused = given and not any(map(_may_be_npu, requests))
    return requests, [f"Ignored {' and '.join(given)}, which only an NPU takes."] if unused else []


def _integer_range(lowest: int | None, highest: int | None, samples: Any) -> tuple[int, int] | None:
    if lowest is None and highest is None:
        return None
    check_whole("--lowest-int-value", lowest, -(2**63), 2**64 - 1)
    check_whole("--highest-int-value", highest, -(2**63), 2**64 - 1)
    if samples is not None:
        raise InputError("--lowest-int-value and --highest-int-value are for generated inputs, not for --samples.")
    low = min(0, highest or 0) if lowest is None else lowest
    high = max(1, low) if highest is None else highest
    if low > high:
        raise InputError(f"--lowest-int-value {low} is above --highest-int-value {high}.")
    return low, high


def _read_baseline(file: StrPath | None, machine: dict[str, Any], loads: list[Workload]) -> baselines.Baseline | None:
    if file is None:
        return None
    if loads[0].max_latency and not loads[0].rate:
        raise InputError("--baseline compares times under one load, and --max-latency alone varies it. Add --rate.")
    earlier = baselines.read_baseline(file)
    earlier.check_machine(machine)
    for load in loads:
        earlier.check_load(load.batch, load.threads, load.rate)
    return earlier


def _calls(models: list[Source], inputs: InputRequest) -> list[Samples]:
    """With a batch, only calls of that size: the last rows of a file seldom fill one."""

    def full(model: Source, calls: Samples) -> Samples:
        feeds = [feed for feed in calls.feeds if any(inputs.batch in shape[:2] for shape in shapes_of(feed).values())]
        if calls.layout == "rows":
            feeds = [feed for feed in feeds if any(shape[:1] == (inputs.batch,) for shape in shapes_of(feed).values())]
        if not feeds:
            fix = {"rows": "Give more rows", "calls": "Each sample is a whole call, so leave --batch out"}
            advice = fix.get(calls.layout, "It has no batch axis")
            raise InputError(f"No call of {model.name} has a batch of {inputs.batch}. {advice}.")
        return replace(calls, feeds=feeds)

    def noted(calls: Samples) -> Samples:
        empty = any(0 in shape for feed in calls.feeds[:1000] for shape in shapes_of(feed).values())
        return replace(calls, notes=[*calls.notes, *["Some inputs are empty tensors, timed as they are."] * empty])

    found = calls_for(models, inputs, must_share=False)
    return [noted(full(model, calls) if inputs.batch else calls) for model, calls in zip(models, found, strict=True)]


def _stage(lanes: list[Lane], load: Workload, sweeping: bool) -> str:
    action = "Finding the highest rate of" if load.max_latency and not load.rate else "Timing"
    names = ", ".join(dict.fromkeys(lane.model.name for lane in lanes))
    return f"{action} {names}" + (f" (batch {load.batch or 'as given'}, {load.threads} thread(s))" if sweeping else "")


def _time_again(lane: Lane, load: Workload, say: Callable[[str], None]) -> dict[str, Any]:
    say(f"{lane.model.name} may be slower than the baseline; timing it again")
    again = Lane(lane.model, lane.request, lane.calls)
    run_rounds([again], load)
    return describe_lanes([again], load, None)[0]

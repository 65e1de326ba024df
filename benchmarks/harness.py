"""Check the timing harness itself against its targets. Exits 1 if one is missed.

python benchmarks/harness.py [overhead] [memory] [alarms] [regressions] [microseconds | milliseconds]
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import hotlap
from hotlap.measure.load import closed_loop

UNCHANGED_RUNS, SLOWER_RUNS = 20, 10
MODELS = {"microseconds": (20, 26, 8, 64), "milliseconds": (10, 13, 384, 256)}
"""Layers, the layers that take 30% longer, rows and width."""


def chain(path: Path, layers: int, rows: int = 128, width: int = 256) -> Path:
    """Layers that all cost the same."""
    weights = np.random.default_rng(0).standard_normal((width, width)).astype(np.float32) / width**0.5
    nodes = []
    for layer in range(layers):
        nodes.append(helper.make_node("MatMul", [f"h{layer}", "w"], [f"m{layer}"]))
        nodes.append(helper.make_node("Tanh", [f"m{layer}"], [f"h{layer + 1}"]))
    ports = [[helper.make_tensor_value_info(f"h{at}", onnx.TensorProto.FLOAT, [rows, width])] for at in (0, layers)]
    graph = helper.make_graph(nodes, "chain", *ports, [numpy_helper.from_array(weights, "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path)
    return path


def overhead(_: Path) -> bool:
    """With a call that does nothing, all of the time is the harness's."""
    count, start = 2_000_000, time.perf_counter()
    turn = closed_loop([(int, ())], count=count)
    whole, inside = (time.perf_counter() - start) / count * 1e6, turn.latencies.mean * 1e6
    print(f"overhead: {inside:.2f} µs inside a timed call, {whole:.2f} µs a call in all (target: under 1)")
    return whole < 1


def memory(folder: Path) -> bool:
    model = chain(folder / "tiny.onnx", 1, 1, 4)
    few, many = (hotlap.bench(model, inferences=count).host_memory_bytes / 1e6 for count in (100, 1_000_000))
    print(f"memory: {few:.1f} MB for 100 calls and {many:.1f} MB for a million (target: under 100 more)")
    return many - few < 100


def alarms(folder: Path, size: str) -> bool:
    """Each run is the next one's baseline, so that no single lucky baseline decides the result."""
    layers, _, *shape = MODELS[size]
    model, baseline = chain(folder / "model.onnx", layers, *shape), folder / "baseline.json"
    result, verdicts, medians = hotlap.bench(model), [], []
    for _ in range(UNCHANGED_RUNS):
        baseline.write_text(json.dumps(result.to_json()))
        result = hotlap.bench(model, baseline=baseline)
        verdicts.append(_told(result.baseline))
        medians.append(result.latency_ms["p50"])
    raised = sum(verdict["regressed"] or verdict["inconclusive"] for verdict in verdicts)
    print(f"alarms, {size}: {raised} in {UNCHANGED_RUNS} runs of an unchanged model (target: at most 1)")
    print(f"  {_described(verdicts)}; its p50 was {min(medians):.3g} to {max(medians):.3g} ms")
    return raised <= 1


def regressions(folder: Path, size: str) -> bool:
    layers, more, *shape = MODELS[size]
    model, slower = chain(folder / "model.onnx", layers, *shape), chain(folder / "slower.onnx", more, *shape)
    baseline, verdicts = folder / "baseline.json", []
    for _ in range(SLOWER_RUNS):
        baseline.write_text(json.dumps(hotlap.bench(model).to_json()))
        verdicts.append(_told(hotlap.bench(slower, baseline=baseline).baseline))
    caught = sum(verdict["regressed"] for verdict in verdicts)
    print(f"regressions, {size}: caught {caught} of {SLOWER_RUNS} that were 30% slower (target: all)")
    print(f"  {_described(verdicts)}")
    return caught == SLOWER_RUNS


def _told(verdict: dict[str, Any]) -> dict[str, Any]:
    doubt = ", inconclusive" * verdict["inconclusive"]
    times = f"{verdict['before_ms']:.4g} to {verdict['after_ms']:.4g} ms, machine {verdict['machine_change'] or 0:+.0%}"
    print(f"    {times}: {verdict['change']:+.0%} after {verdict['runs']} timing(s){doubt}", file=sys.stderr)
    return verdict


def _described(verdicts: list[dict[str, Any]]) -> str:
    changes, runs = ([verdict[key] for verdict in verdicts] for key in ("change", "runs"))
    measured = f"{min(changes):+.0%} to {max(changes):+.0%} (median {statistics.median(changes):+.0%})"
    return f"measured {measured}, in {statistics.fmean(runs):.1f} timings each"


if __name__ == "__main__":
    once, by_size = ({check.__name__: check for check in pair} for pair in ((overhead, memory), (alarms, regressions)))
    if unknown := set(sys.argv[1:]) - {*once, *by_size, *MODELS}:
        sys.exit(f"There is no check {min(unknown)!r}. Choose from {', '.join([*once, *by_size, *MODELS])}.")
    names, sizes = ([name for name in known if name in sys.argv] or known for known in ([*once, *by_size], [*MODELS]))
    with tempfile.TemporaryDirectory() as scratch:
        met = [once[name](Path(scratch)) for name in names if name in once]
        met += [by_size[name](Path(scratch), size) for name in names if name in by_size for size in sizes]
    sys.exit(not all(met))

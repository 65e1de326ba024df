"""Check the timing harness itself against its targets. Exits 1 if one is missed.

python benchmarks/harness.py [overhead] [memory] [alarms] [regressions]
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import hotlap
from hotlap.measure.load import closed_loop

UNCHANGED_RUNS, SLOWER_RUNS = 20, 5


def chain(path: Path, layers: int, rows: int = 128, width: int = 256) -> Path:
    """Layers that all cost the same, so that 13 take 30% longer than 10."""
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


def alarms(folder: Path) -> bool:
    """Each run is the next one's baseline, so that no single lucky baseline decides the result."""
    model, baseline = chain(folder / "model.onnx", 10), folder / "baseline.json"
    result, raised, changes = hotlap.bench(model), 0, []
    for _ in range(UNCHANGED_RUNS):
        baseline.write_text(json.dumps(result.to_json()))
        result = hotlap.bench(model, baseline=baseline)
        raised += not result.passed
        changes.append(result.baseline["change"])
    moved = f"{min(changes):+.0%} to {max(changes):+.0%}"
    print(f"alarms: {raised} in {UNCHANGED_RUNS} runs of an unchanged model, which moved {moved} (target: at most 1)")
    return raised <= 1


def regressions(folder: Path) -> bool:
    model, slower = chain(folder / "model.onnx", 10), chain(folder / "slower.onnx", 13)
    baseline, verdicts = folder / "baseline.json", []
    for _ in range(SLOWER_RUNS):
        baseline.write_text(json.dumps(hotlap.bench(model).to_json()))
        verdicts.append(hotlap.bench(slower, baseline=baseline).baseline)
    caught, change = sum(v["regressed"] for v in verdicts), statistics.median(v["change"] for v in verdicts)
    print(f"regressions: caught {caught} of {SLOWER_RUNS} with 30% more work, measured at {change:+.0%} (target: all)")
    return caught == SLOWER_RUNS


if __name__ == "__main__":
    checks = {check.__name__: check for check in (overhead, memory, alarms, regressions)}
    if unknown := set(sys.argv[1:]) - set(checks):
        sys.exit(f"There is no check {min(unknown)!r}. Choose from {', '.join(checks)}.")
    with tempfile.TemporaryDirectory() as scratch:
        met = [checks[name](Path(scratch)) for name in sys.argv[1:] or checks]
    sys.exit(not all(met))

"""Check `hotlap bench --rate` against MLPerf LoadGen's Server scenario on one model. Exits 1 if the p50s are 10% apart.

pip install mlcommons-loadgen
python benchmarks/harness_loadgen.py
"""

import contextlib
import queue
import re
import statistics
import sys
import tempfile
import threading
from pathlib import Path

import mlperf_loadgen as loadgen
import numpy as np
from harness import chain

import hotlap

# Layers too small to be split between threads, which leaves a core for LoadGen's own. A call takes about 10 ms:
# LoadGen's times also hold the waking of two threads, which would be a large share of a much shorter one.
LAYERS, ROWS, WIDTH = 4000, 8, 64
LOAD = 0.35  # of capacity. At a half, the median lies on the edge between calls that queue and calls that do not.
SECONDS, ROUNDS = 5, 5


def loadgen_percentiles(model: hotlap.Model, rate: float, seed: int) -> tuple[float, float]:
    """The p50 and p90 in milliseconds, with one thread serving a queue. LoadGen writes its logs where it runs."""
    feed = {"h0": np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)}
    waiting: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def issue(samples: list[loadgen.QuerySample]) -> None:
        for sample in samples:
            waiting.put(sample.id)

    def serve() -> None:
        while (number := waiting.get()) is not None:
            model.run(None, feed)
            loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(number, 0, 0)])

    settings = loadgen.TestSettings()
    settings.scenario, settings.mode = loadgen.TestScenario.Server, loadgen.TestMode.PerformanceOnly
    settings.server_target_qps, settings.server_target_latency_ns = rate, 10**9
    settings.min_duration_ms, settings.min_query_count, settings.schedule_rng_seed = SECONDS * 1000, 100, seed
    server = threading.Thread(target=serve, daemon=True)
    server.start()
    system = loadgen.ConstructSUT(issue, lambda: None)
    library = loadgen.ConstructQSL(1, 1, lambda _: None, lambda _: None)
    loadgen.StartTest(system, library, settings)
    loadgen.DestroyQSL(library)
    loadgen.DestroySUT(system)
    waiting.put(None)
    server.join()
    summary = Path("mlperf_log_summary.txt").read_text()
    found = dict(re.findall(r"(\d+)\.00 percentile latency \(ns\)\s*: (\d+)", summary))
    return int(found["50"]) / 1e6, int(found["90"]) / 1e6


def main() -> bool:
    model = hotlap.load(chain(Path("model.onnx").absolute(), LAYERS, ROWS, WIDTH), device="cpu")
    rate, ours, theirs = LOAD * hotlap.bench(model).throughput_per_s, [], []
    for seed in range(ROUNDS):
        latency = hotlap.bench(model, rate=rate, duration=SECONDS).latency_ms
        ours.append((latency["p50"], latency["p90"]))
        theirs.append(loadgen_percentiles(model, rate, seed))
    medians = [[statistics.median(column) for column in zip(*runs, strict=True)] for runs in (ours, theirs)]
    for name, (p50, p90) in zip(("hotlap", "LoadGen"), medians, strict=True):
        print(f"{name}: p50 {p50:.2f} ms, p90 {p90:.2f} ms at {rate:.0f} queries/s")
    gap = medians[0][0] / medians[1][0] - 1
    print(f"The p50s differ by {gap:+.1%} (target: within 10%)")
    return abs(gap) <= 0.1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        met = main()
    sys.exit(not met)

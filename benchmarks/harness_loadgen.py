"""Check `hotlap bench --rate` against MLPerf LoadGen's Server scenario on one model. Exits 1 if the p50s are 10% apart.

LoadGen's times include waking its own threads, so they come out a little longer.

pip install mlcommons-loadgen
python benchmarks/harness_loadgen.py [LAYERS]
"""

import contextlib
import queue
import re
import statistics
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import mlperf_loadgen as loadgen
import numpy as np
from harness import chain

import hotlap
from hotlap.measure.ratio import paired_ratio

# Layers too small to be split between threads, which leaves a core for LoadGen's own. A call takes about 4 ms.
LAYERS, ROWS, WIDTH = 1800, 8, 64
LOAD = 0.25  # of capacity. At a half, the median lies on the edge between calls that queue and calls that do not.
ROUNDS, CALLS = 10, 100  # short rounds in pairs, since a machine's speed can move by more than the target in seconds


def loadgen_p50(call: Callable[[], object], rate: float, seed: int) -> float:
    """In milliseconds, with one thread serving a queue. LoadGen writes its logs where it runs."""
    waiting: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def issue(samples: list[loadgen.QuerySample]) -> None:
        for sample in samples:
            waiting.put(sample.id)

    def serve() -> None:
        while (number := waiting.get()) is not None:
            call()
            loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(number, 0, 0)])

    settings = loadgen.TestSettings()
    settings.scenario, settings.mode = loadgen.TestScenario.Server, loadgen.TestMode.PerformanceOnly
    settings.server_target_qps, settings.server_target_latency_ns = rate, 10**9
    settings.min_duration_ms, settings.min_query_count, settings.schedule_rng_seed = 0, CALLS, seed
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
    (nanoseconds,) = re.findall(r"50\.00 percentile latency \(ns\)\s*: (\d+)", summary)
    return int(nanoseconds) / 1e6


def main(layers: int) -> bool:
    model = hotlap.load(chain(Path("model.onnx").absolute(), layers, ROWS, WIDTH), device="cpu")
    feed = {"h0": np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)}
    rate, ours, theirs = LOAD * hotlap.bench(model).throughput_per_s, [], []
    for seed in range(ROUNDS):
        ours.append(hotlap.bench(model, rate=rate, inferences=CALLS).latency_ms["p50"])
        theirs.append(loadgen_p50(lambda: model.run(None, feed), rate, seed))
    ratio = paired_ratio(ours, theirs)
    our_p50, their_p50 = map(statistics.median, (ours, theirs))
    print(f"p50 at {rate:.0f} queries/s: hotlap {our_p50:.2f} ms, LoadGen {their_p50:.2f} ms")
    print(f"LoadGen's p50 for a call that does nothing: {loadgen_p50(int, rate, 0):.2f} ms")
    interval = f"95%: {ratio.low - 1:+.1%} to {ratio.high - 1:+.1%}"
    print(f"Round by round, hotlap's differs by {ratio.value - 1:+.1%} ({interval}; target: within 10%)")
    return abs(ratio.value - 1) <= 0.1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        met = main(int(sys.argv[1]) if sys.argv[1:] else LAYERS)
    sys.exit(not met)

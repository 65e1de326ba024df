"""The kernel predictor's targets that need no GPU. Exits with 1 if one is missed.

python benchmarks/kernel_picks.py [speed] [train] [replay]
"""

import os
import statistics
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np

from hotlap import kernels
from hotlap.kernels.advisor import Advisor
from hotlap.kernels.choice import SHIPPED_MODEL, Chooser
from hotlap.kernels.records import Record
from hotlap.kernels.tables.read import read_timings

TABLE = Path(__file__).parents[1] / "data" / "gemm-hopper" / "h100.parquet"


def report(what, value, least=None, most=None):
    met = (least is None or value >= least) and (most is None or value <= most)
    target = f"at least {least}" if least else f"at most {most}" if most else ""
    print(f"{what:<66}{value:>10.3f}  {target}{'' if met else '  MISSED'}", flush=True)
    return met


def speed():
    predictor = kernels.Predictor(SHIPPED_MODEL)
    frozen, plain = predictor.candidates, [dict(config) for config in predictor.candidates]
    times = []
    for m in range(1, 1001):
        start = time.perf_counter()
        predictor.rank_kernels({"m": m, "n": 4096, "k": 4096}, plain)
        times.append(time.perf_counter() - start)
    yield report(f"Ranking {len(plain)} configurations, new shape (ms)", 1e3 * statistics.median(times), most=1)
    problem = {"m": 128, "n": 4096, "k": 4096}

    def repeated(configs):
        return 1e3 * statistics.median(timeit.repeat(lambda: predictor.rank_kernels(problem, configs), number=1000))

    yield report("Repeated shape, the model's own candidates (µs)", repeated(None), most=5)
    yield report("Repeated shape, Candidates (µs)", repeated(frozen), most=5)
    yield report("Repeated shape, a plain list, which is compared by value (µs)", repeated(plain))
    ours, tritons = autotune_overheads()
    yield report("autotune on a repeated shape, before the launch (µs)", ours, most=5)
    yield report("triton.autotune, likewise (µs)", tritons)


def autotune_overheads():
    """For a GEMM's twelve arguments, with a kernel whose launch does nothing."""
    os.environ["TRITON_INTERPRET"] = "1"
    import torch
    import triton

    def gemm(a, b, c, m, n, k, a_row, a_column, b_row, b_column, c_row, c_column, TILE): ...

    configs, matrix = [triton.Config({"TILE": tile}) for tile in (32, 64)], torch.ones(4, 4)
    with tempfile.TemporaryDirectory() as cache:
        for autotune in (partial(kernels.autotune, cache_dir=cache), triton.autotune):
            kernel = triton.jit(gemm)
            kernel.run = lambda *args, **kwargs: None
            tuned = autotune(configs, ["m", "n", "k"], do_bench=lambda call, quantiles: [1.0] * 3)(kernel)
            launch = partial(tuned.run, matrix, matrix, matrix, 4, 4, 4, 4, 1, 4, 1, 4, 1, grid=(1,), warmup=False)
            yield 1e3 * statistics.median(timeit.repeat(launch, number=1000, repeat=15))


def train():
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        result = kernels.train(TABLE, folder)["validation"]
        yield report("Training, with validation (s)", time.perf_counter() - start, most=120)
    yield report("Held-out layers, first pick, mean (%)", 100 * result["first_pick"]["mean"], least=99)
    yield report("Held-out layers, first pick, p10 (%)", 100 * result["first_pick"]["p10"], least=97)
    yield report("Held-out layers, best of five, mean (%)", 100 * result["best_of_five"]["mean"], least=99.9)
    yield report("Held-out layers, linear over cuBLAS", result["against_vendor"]["with_fallback"])


def replay():
    """The decisions of `linear` and `autotune`, with recorded timings in place of a GPU."""
    timings, chooser = read_timings(TABLE), Chooser()
    count = int(timings.counts[0])
    configs = [timings.row(at, timings.config) for at in range(count)]
    problems = [timings.row(start, timings.problem) for start in timings.starts]
    latency = timings.measured["latency"].reshape(-1, count)
    keys = ("tile_m", "tile_n", "tile_k", "num_warps", "num_stages", "split_k")
    position = {tuple(config[key] for key in keys): at for at, config in enumerate(configs)}
    speedups = []
    for problem, row, cublas in zip(problems, latency, timings.vendor_ms[timings.starts], strict=True):
        choice = chooser.choose(**problem, dtype="bf16", compute_units=132)
        speedups.append(cublas / row[position[choice]] if choice else 1)
    yield report("linear over cuBLAS, the table's shapes", statistics.geometric_mean(speedups), least=1.02)

    for top in (5, 0):
        timed, reached, seconds = [], [], []
        with tempfile.TemporaryDirectory() as folder:
            advisor = Advisor(Path(folder), top, 16, None)
            for shape in np.random.default_rng(0).permutation(len(problems)):
                start = time.perf_counter()
                advice = advisor.advise(problems[shape], configs)
                if advice.to_time:
                    results = [(configs[at], float(latency[shape, at])) for at in advice.to_time]
                    advisor.add(Record(problems[shape], results, complete=not advice.reserve))
                seconds.append(time.perf_counter() - start)
                timed.append(len(advice.to_time))
                reached.append(latency[shape].min() / latency[shape, advice.to_time or advice.reserve[:1]].min())
        name, later = f"autotune(top={top}) after 16 keys:", slice(16, None)
        yield report(f"{name} kernel speed (%)", 100 * np.mean(reached[later]), least=99 if top else None)
        yield report(f"{name} configurations timed a key", np.mean(timed[later]), most=count / 20)
        yield report(f"{name} predicting and training (ms a key)", 1e3 * np.mean(seconds[later]))


if __name__ == "__main__":
    parts = {"speed": speed, "train": train, "replay": replay}
    results = [met for name in sys.argv[1:] or parts for met in parts[name]()]
    sys.exit(not all(results))

"""Whether `tune` keeps its budget, from its start to its end and with an empty cache.

Usage: scripts/benchmark budget [CASE...] [--budgets 15 60 150]. Run nothing else meanwhile.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import suite_models
from interleave import calls, check
from targets import tune

import hotlap

CASES = ("file", "module", "rows")
ROWS = 2_000_000
FINISHES_A_RECIPE_AT = 60


def tuner(case, scratch):
    """A function of the budget and the cache. A module is tuned from Python, where it is already loaded."""
    folder = suite_models.prepare("mlp" if case == "rows" else "minilm")
    samples = folder / "tuning.npz"
    if case == "module":
        module, examples = suite_models.module("minilm"), [tuple(feed.values()) for feed in calls(samples)]
        return lambda budget, cache: hotlap.tune(module, examples, budget=budget, cache_dir=cache).report
    if case == "rows":
        samples = scratch / "rows.npz"
        np.savez(samples, x=np.random.default_rng(0).standard_normal((ROWS, 100), np.float32))
    arguments = (folder / "model.onnx", "--samples", samples)
    return lambda budget, cache: tune(*arguments, "--budget", budget, "--cache-dir", cache)[0]


def measure(case, budgets):
    with tempfile.TemporaryDirectory() as scratch:
        search = tuner(case, Path(scratch))
        for budget in budgets:
            start = time.perf_counter()
            report = search(budget, Path(scratch, f"cache{budget}"))
            seconds, limit = time.perf_counter() - start, budget + max(0.15 * budget, 5)
            finished = [trial for trial in report["trials"] if trial["status"] in ("ok", "inaccurate")]
            print(f"\n{case}, budget {budget}: {report['winner']['recipe']}, {report['speedup']:.2f}×")
            check("wall time", f"{seconds:.1f} s", seconds <= limit, f"{limit:g} s")
            if budget >= FINISHES_A_RECIPE_AT:
                check("recipes finished beside the baseline", len(finished) - 1, len(finished) > 1, "1 or more")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--budgets", nargs="+", type=int, default=[15, 60, 150], metavar="SECONDS")
    asked = parser.parse_args()
    for name in asked.cases or CASES:
        measure(name, asked.budgets)

"""Whether `tune` keeps its budget, from the command's start to its end and with an empty cache.

Usage: scripts/benchmark budget [CASE...] [--budgets 15 60 150]. Run nothing else meanwhile.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import suite_models
from interleave import check
from targets import tune

CASES = ("file", "module", "rows")
ROWS = 2_000_000
FINISHES_A_RECIPE_AT = 60


def minilm():
    return suite_models.module("minilm")


def arguments(case, scratch):
    if case == "rows":
        np.savez(scratch / "rows.npz", x=np.random.default_rng(0).standard_normal((ROWS, 100), np.float32))
        return [suite_models.prepare("mlp") / "model.onnx", "--samples", scratch / "rows.npz"]
    folder = suite_models.prepare("minilm")
    if case == "file":
        return [folder / "model.onnx", "--samples", folder / "tuning.npz"]
    np.savez(scratch / "tokens.npz", *np.load(folder / "tuning.npz").values())
    return [f"{__file__}:minilm", "--samples", scratch / "tokens.npz"]


def measure(case, budgets):
    with tempfile.TemporaryDirectory() as scratch:
        given = arguments(case, Path(scratch))
        for budget in budgets:
            report, seconds, _ = tune(*given, "--budget", budget, "--cache-dir", Path(scratch, f"cache{budget}"))
            finished = [trial for trial in report["trials"] if trial["status"] in ("ok", "inaccurate")]
            print(f"\n{case}, budget {budget}: {report['winner']['recipe']}, {report['speedup']:.2f}×")
            limit = budget + max(0.15 * budget, 5)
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

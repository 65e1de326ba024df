"""The suite's plans at a tolerance of 0.05, beside those that an earlier commit makes on this machine.

Usage: scripts/benchmark release COMMIT [MODEL...]. The earlier plans are kept, and this checkout loads them. Run
nothing else meanwhile.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import suite_models
from interleave import calls, check, error, speedups
from suite_stock import session

import hotlap

TOLERANCE, LEAST_SHARE, SPEEDUP_WITHIN = 0.05, 0.95, 0.15
MOST_GROWTH = {"minilm": 1.5}
"""A plan's size over its source's."""


def earlier_plan(commit, folder):
    plan = folder / f"{commit}.lap"
    if not plan.exists():
        with tempfile.TemporaryDirectory() as scratch:
            archive = subprocess.run(["git", "archive", commit, "src"], capture_output=True, check=True).stdout
            subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
            command = [sys.executable, "-m", "hotlap", "tune", folder / "model.onnx", "-o", plan]
            command += ["--samples", folder / "tuning.npz", "--tolerance", str(TOLERANCE)]
            settings = {"PYTHONPATH": str(Path(scratch, "src")), "HOTLAP_CACHE": str(Path(scratch, "cache"))}
            subprocess.run([sys.executable, "-m", "compileall", "-q", Path(scratch, "src")], check=True)  # as pip does
            subprocess.run(command, env=os.environ | settings, capture_output=True, check=True)
    return plan


def growth(plan):
    def size(folder):
        return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())

    return size(plan) / size(plan / "source")


def measure(commit, name):
    folder = suite_models.prepare(name)
    earlier = hotlap.load(earlier_plan(commit, folder))
    with tempfile.TemporaryDirectory() as cache:
        tuned = hotlap.tune(folder / "model.onnx", folder / "tuning.npz", tolerance=TOLERANCE, cache_dir=cache)
        tuned.save(folder / "latest.lap")
    feeds, report = calls(folder / "held_out.npz"), tuned.report
    reference = session(folder / "model.onnx", optimize=False)
    contestants = {
        "earlier": lambda feed: earlier.run(None, feed)[0],
        "now": lambda feed: tuned.run(None, feed)[0],
        "default": session(folder / "model.onnx"),
    }
    found = error(np.array([reference(feed) for feed in feeds], np.float64), contestants["now"], feeds)
    print(f"\n{name}: {report['winner']['recipe']} in {report['seconds']:.0f} s, calls {tuned.calls}")
    timed = speedups(contestants, feeds, rounds=max(15, len(feeds) // 2))
    share, real = timed["now"][0], timed["now"][0] / timed["default"][0]
    print(f"       at {commit}: {earlier.report['winner']['recipe']}, {1 / timed['default'][0]:.2f}×")
    print(f"       reported: error {report['error']:.2g}, on unlike inputs {report['unlike_error'] or 0:.2g}")
    then, now = growth(earlier_plan(commit, folder)), growth(folder / "latest.lap")
    print(f"       the plan is {now:.2f}× its source, and was {then:.2f}×")
    if name in MOST_GROWTH:
        check("size", f"{now:.2f}×", now < MOST_GROWTH[name], f"{MOST_GROWTH[name]}×")
    check("error on fresh inputs", f"{found:.2g}", found <= TOLERANCE, TOLERANCE)
    check(f"speed beside {commit}", f"{share:.2f}×", share >= LEAST_SHARE, f"{LEAST_SHARE}×")
    off = abs(report["speedup"] / real - 1)
    check("speed-up", f"{report['speedup']:.2f}× reported, {real:.2f}× timed", off <= SPEEDUP_WITHIN, "within 15%")


if __name__ == "__main__":
    for case in sys.argv[2:] or suite_models.NAMES:
        measure(sys.argv[1], case)

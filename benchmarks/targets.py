"""The main job's targets, on all-MiniLM-L6-v2 at 128 tokens and a small MLP. Usage: scripts/benchmark targets."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import psutil
import suite_models
from interleave import calls, check, speedups
from suite_stock import ort

import hotlap
from hotlap.hardware.cpu import cpu_info

HOTLAP = [sys.executable, "-m", "hotlap"]


def tune(*arguments):
    """The report, the wall time, and the most memory that the command and its workers held together."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen([*HOTLAP, "tune", *map(str, arguments), "--json"], stdout=output)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            time.sleep(0.2)
        output.seek(0)
        return json.load(output), time.perf_counter() - start, peak


def against_a_session(path, plan, feeds, **timing):
    theirs, ours = ort.InferenceSession(path).run, hotlap.load(plan).run
    contestants = {"session": lambda feed: theirs(None, feed), "plan": lambda feed: ours(None, feed)}
    return speedups(contestants, feeds, rounds=31, **timing)["plan"][0]


def median_seconds(*command):
    def once():
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(7))


def main():
    print(cpu_info())
    folder = suite_models.prepare("minilm")
    path, feeds = folder / "model.onnx", calls(folder / "held_out.npz")
    with_samples = [path, "--samples", folder / "tuning.npz", "--tolerance", 0.05]
    for label, arguments, target in (("no samples", [path], 1.2), ("samples, 0.05", with_samples, 1.8)):
        report, seconds, memory = tune(*arguments)
        measured, allowed = against_a_session(path, report["plan"], feeds), 6 * path.stat().st_size + 1.5e9
        print(f"MiniLM, {label}: {report['winner']['recipe']}, error {report['error']:.2g}")
        check("speed-up", f"{measured:.2f}×", measured >= target, f"{target}×")
        check("reported", f"{report['speedup']:.2f}×", abs(report["speedup"] / measured - 1) <= 0.1, "within 10%")
        check("tuning time", f"{seconds:.0f} s", seconds < 180, "180 s")
        check("memory", f"{memory / 1e9:.2f} GB", memory < allowed, f"{allowed / 1e9:.2f} GB")
        again, seconds, _ = tune(*arguments)
        check("the same again", f"{seconds:.1f} s", again["cached"] and seconds < 3, "3 s")
    folder = suite_models.prepare("mlp")
    path = folder / "model.onnx"
    ratio = against_a_session(path, tune(path)[0]["plan"], calls(folder / "held_out.npz"), seconds=0.05)
    check("MLP through Model.run", f"{ratio:.2f}× InferenceSession.run", ratio >= 1, "1×")
    seconds = median_seconds(sys.executable, "-c", "import hotlap")
    check("python -c 'import hotlap'", f"{seconds:.3f} s", seconds < 0.1, "0.1 s")
    seconds = median_seconds(*HOTLAP, "--help")
    check("hotlap --help", f"{seconds:.2f} s", seconds < 0.5, "0.5 s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["HOTLAP_CACHE"] = cache
        main()

"""An exported library called from C, against its plan in Python. Usage: scripts/benchmark c_library [MODEL...] [--arm]

The two take turns on the same held-out calls. With --arm, nothing is timed, and Arm's library answers under qemu-user.
Plans are kept. Run nothing else meanwhile.
"""

import argparse
import random
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import suite_models
from interleave import calls, check

import hotlap
from hotlap.hardware.cpu import cpu_info
from hotlap.plans.export.c.calling import Tensor
from hotlap.plans.export.c.library import export_library

CASES = {  # rows, and tokens to cut a text to
    "mlp": [(1, None), (1000, None)],
    "lstm": [(1, None), (67, None)],
    "minilm": [(3, 16), (1, 128), (32, 24)],
    "resnet18": [(1, None), (7, None)],
}
SECONDS, TURN, SPIN_DOWN, FEEDS = 7, 0.01, 0.002, 4  # short turns, since a shared machine's speed drifts
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


def feeds_of(folder, rows, tokens):
    arrays = dict(np.load(folder / "held_out.npz"))
    picks = [np.arange(start * rows, (start + 1) * rows) for start in range(FEEDS)]
    return [{name: x.take(each, 0, mode="wrap")[:, :tokens].copy() for name, x in arrays.items()} for each in picks]


def in_python(model, feeds, count):
    batch, start = [feeds[at % len(feeds)] for at in range(count)], time.perf_counter()
    for feed in batch:
        model.run(None, feed)
    return (time.perf_counter() - start) / count


def in_c(process, count):
    print(count, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def race(timers):
    """Each one's median time, and the median of the rounds' ratios with its 95% interval."""
    count, times = max(1, int(TURN / min(timers[0](1) for _ in range(5)))), ([], [])
    end = time.perf_counter() + SECONDS
    while time.perf_counter() < end:
        for which in random.Random(len(times[0])).sample((0, 1), 2):
            time.sleep(SPIN_DOWN)
            if count > 1:
                timers[which](1 + count // 8)
            times[which].append(timers[which](count))
    ratios = sorted(python / c for python, c in zip(*times, strict=True))
    low = max(0, int(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5))
    return *map(statistics.median, (*times, ratios)), ratios[low], ratios[-1 - low]


def measure(name, scratch, on_arm):
    folder, library = suite_models.prepare(name), scratch / name
    if not (plan := folder / "c_library.lap").exists():
        hotlap.tune(folder / "model.onnx", calls(folder / "tuning.npz"), without=["onnxruntime", "openvino"]).save(plan)
    model, start = hotlap.load(plan), time.perf_counter()
    exported = export_library(plan, library, "neon-dot" if on_arm else None, "model")
    megabytes = sum(file.stat().st_size for file in exported.files) / 1e6
    print(f"\n{name}, {exported.recipe}: exported in {time.perf_counter() - start:.0f} s, {megabytes:.2g} MB")
    source = ["-O2", "-DAPI(part)=model_##part", "-include", "model.h", Path(__file__).resolve().with_suffix(".c")]
    compiler = "aarch64-linux-gnu-gcc" if on_arm else "cc"
    subprocess.run([compiler, *source, "-o", "timer", "-L.", "-lmodel", "-Wl,-rpath,$ORIGIN"], cwd=library, check=True)
    for rows, tokens in CASES[name][: 1 if on_arm else None]:
        feeds, what = feeds_of(folder, rows, tokens), f"{rows} rows" + f" of {tokens} tokens" * bool(tokens)
        with (library / "calls").open("wb") as file:
            for arrays in ([feed[spec.name] for spec in model.get_inputs()] for feed in feeds):
                file.writelines([*map(bytes, map(Tensor.of, arrays)), *(array.tobytes() for array in arrays)])
        command = [*QEMU * on_arm, "./timer", "model.weights", "calls", "answers"]
        with subprocess.Popen(command, cwd=library, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as timer:
            if not on_arm:
                python, c, ratio, low, high = race([partial(in_python, model, feeds), partial(in_c, timer)])
                figure = f"{ratio:.2f}× ({low:.2f} to {high:.2f}), {python * 1e6:,.1f} µs to {c * 1e6:,.1f} µs"
                check(f"{what}, speed against Python", figure, ratio >= 1, "1×")
        expected = np.concatenate([model.run(None, feed)[0].ravel() for feed in feeds])
        error = np.linalg.norm(np.fromfile(library / "answers", np.float32) - expected) / np.linalg.norm(expected)
        most = model.report["tolerance"] if on_arm else 1e-5
        check(f"{what}, difference from Python", f"{error:.2g}", error <= most, most)
    assert not sum(list(model.calls.values())[1:]), "Python handed some calls on"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(CASES))
    parser.add_argument("--arm", action="store_true")
    arguments = parser.parse_args()
    print(cpu_info())
    with tempfile.TemporaryDirectory() as temporary:
        for case in arguments.models or CASES:
            measure(case, Path(temporary), arguments.arm)

"""Each of native's kernels against this CPU's peak. Usage: scripts/benchmark native_kernels [MODEL...] [--set NAME]

The peak is the tile's own instruction on registers alone, on every core, timed in the same rounds as the kernels.
"""

import argparse
import collections
import functools
import re
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import suite_models
from interleave import calls, check

from hotlap.backends.native import COMPILING
from hotlap.hardware.cpu import cpu_info, physical_cores
from hotlap.model.onnx_file import read_onnx
from hotlap.native import schedule, threads
from hotlap.native.codegen.builder import F32, I32
from hotlap.native.codegen.targets import available
from hotlap.native.kernels.launch import Launch
from hotlap.native.kernels.tiles import CODE_SIZES, dot
from hotlap.native.profiling import stopwatch
from hotlap.native.runner import NativeModel
from hotlap.rewrites.rewriter import Rewriter

STEPS, LARGE, TARGET = 400_000, 50e6, 0.8


def peak_kernel(k, precision):
    f, kind = k.f, (F32 if precision == "fp32" else I32).by(k.target.lanes)
    totals = [f.variable(0, kind) for _ in range(k.target.registers * 5 // 8)]
    codes = weights = f.value(k.threads.to(kind), kind)
    with f.loop(*k.share(k.integer("steps"))):
        for total in totals:  # an operand that changes keeps LLVM from taking the product out of the loop
            opaque = f.emit(kind, f'call {kind} asm sideeffect "", "={"v" if k.target.is_x86 else "w"},0"({codes})')
            total.value, codes = dot(precision, total.value, opaque, weights), opaque
    for at, total in enumerate(totals):
        f.store(k.scratch + 64 * at, total.value)


@functools.cache
def peak(precision, target):
    """A function that gives the multiply-adds in a second, just now."""
    workspace, cores = threads.aligned_bytes(threads.WORKSPACE_HEADER), physical_cores()
    workspace[:] = 0
    launch = Launch("peak", (peak_kernel, precision), {"steps": STEPS}, parts=8 * cores)
    words = schedule.encode([launch], target, cores, [("uint8", len(workspace))])
    work = STEPS * (target.registers * 5 // 8) * target.lanes * 4 // CODE_SIZES[precision]

    def rate():
        start = time.perf_counter()
        threads.pool().call((words, workspace))
        return work / (time.perf_counter() - start)

    return rate


def precision_of(label):
    """Of the last layer in a chain. Winograd's method counts as the products that it replaces."""
    return ["fp32", *re.findall("|".join(CODE_SIZES), label)][-1]


def measure(name, precision, target, scratch):
    folder = suite_models.prepare(name)
    feeds, source = calls(folder / "tuning.npz")[:32], read_onnx(folder / "model.onnx")
    steps = [{"name": "clean"}, {"name": COMPILING, "precision": precision, "is_narrow": target.dot == "madd"}]
    program = scratch / Rewriter(scratch, str(source.path), source.signature, feeds, generated=False).make(steps)
    feed = {key: np.ones_like(value) if "mask" in key else value for key, value in feeds[0].items()}  # no padding
    timed = stopwatch(NativeModel(program, target, physical_cores()), feed)
    shares, times = collections.defaultdict(list), collections.defaultdict(list)
    deadline = time.perf_counter() + 1.5
    while time.perf_counter() < deadline or len(next(iter(times.values()))) < 7:
        totals = collections.defaultdict(lambda: np.zeros(2))
        for each in timed():
            is_large = each.label == f"{precision} product" and each.multiply_adds >= LARGE
            totals[f"{each.label}{', large' * is_large}"] += each.seconds, each.multiply_adds
        kinds = {label: precision_of(label) for label in totals if totals[label][1]}
        rates = {kind: peak(kind, target)() for kind in set(kinds.values())}
        for label, (seconds, work) in totals.items():
            times[label].append(seconds)
            shares[label] += [work / seconds / rates[kinds[label]]] if work else []
    whole = sum(map(statistics.median, times.values()))
    print(f"\n{name} in {precision}: {whole * 1e3:.3g} ms")
    for label, seconds in times.items():
        of_peak = f"{statistics.median(shares[label]):4.0%} of the peak" if shares[label] else ""
        print(f"  {label:60}{statistics.median(seconds) / whole:6.1%} of the time  {of_peak}")
    if large := shares.get("int16 product, large"):
        check("large int16 products", f"{statistics.median(large):.0%}", statistics.median(large) >= TARGET, "80%")


if __name__ == "__main__":
    sets = {each.name: each for each in available()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["minilm", "distilbert", "vit", "whisper", "lstm"])
    parser.add_argument("--set", choices=sets, default=next(iter(sets)), help="an instruction set that this CPU has")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int16"], choices=["fp32", "int16", "int8"])
    arguments = parser.parse_args()
    print(cpu_info().name, arguments.set)
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as temporary:
            for each_precision in arguments.precisions:
                measure(model, each_precision, sets[arguments.set], Path(temporary))

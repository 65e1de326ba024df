"""What timing each layer's tiles and thread split could gain. Usage: scripts/benchmark native_tiles [MODEL...]

Every launch is timed in each setting. Half of the rounds pick its best one, and the others measure that pick.
"""

import dataclasses
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import suite_models
from interleave import calls

from hotlap.backends.native import COMPILING
from hotlap.hardware.cpu import cpu_info, physical_cores
from hotlap.model.onnx_file import read_onnx
from hotlap.native import bands, convolutions, weights
from hotlap.native.codegen.targets import available
from hotlap.native.kernels import products, winograd
from hotlap.native.profiling import stopwatch
from hotlap.native.runner import NativeModel
from hotlap.rewrites.rewriter import Rewriter

ROUNDS = 40


def panels_of(vectors):
    return [(module, "panel_for", lambda _, target: vectors * target.lanes) for module in (weights, convolutions)]


SETTINGS = {
    "as it is": [],
    **{f"panels of {vectors} vectors": panels_of(vectors) for vectors in (2, 3, 4, 5)},
    **{f"blocks of {rows} rows": [(products, "_MOST_ROWS", rows)] for rows in (48, 96)},
    "threads split rows": [(products, "_LEAST_OWN_ROWS", 1)],
    "threads split weights": [(products, "_LEAST_OWN_ROWS", 1 << 30)],
    **{f"stretches of {size} KiB": [(products, "_PANEL_BYTES", size << 10)] for size in (24, 384)},
    **{f"Winograd in {size} KiB": [(winograd, "_BLOCK_BYTES", size << 10)] for size in (200, 400)},
}


def measure(name, scratch):
    folder = suite_models.prepare(name)
    feeds, source = calls(folder / "tuning.npz")[:1], read_onnx(folder / "model.onnx")
    steps = [{"name": "clean"}, {"name": COMPILING, "precision": "int16"}]
    program = scratch / Rewriter(scratch, str(source.path), source.signature, feeds, generated=False).make(steps)
    watches = []
    for label, changes in SETTINGS.items():
        for change in (*changes, (bands, "_LEAST_ROWS", 1 << 30)):  # without chains, the launches are the same in all
            mock.patch.object(*change).start()
        target = dataclasses.replace(available()[0], name=label)  # which has kernels of its own
        watches.append(stopwatch(NativeModel(program, target, physical_cores()), feeds[0]))
        mock.patch.stopall()
    times = np.array([[[x.seconds for x in watch() and watch()] for watch in watches] for _ in range(ROUNDS)])
    picking, measuring = np.median(times[::2], 0), np.median(times[1::2], 0)
    usual, picked = measuring[0].sum(), np.take_along_axis(measuring, picking.argmin(0)[None], 0).sum()
    print(f"\n{name}: {usual * 1e3:.3g} ms, and {usual / picked:.3f}× with each launch's best setting")
    for label, seconds in zip(SETTINGS, measuring.sum(1), strict=True):
        print(f"  {label:28}{usual / seconds:.3f}×")


if __name__ == "__main__":
    print(cpu_info().name)
    for model in sys.argv[1:] or ["resnet50", "resnet18", "mobilenet", "minilm-full"]:
        with tempfile.TemporaryDirectory() as temporary:
            measure(model, Path(temporary))

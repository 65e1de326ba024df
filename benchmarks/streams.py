"""Streaming GRUs and LSTMs with their state fed back, over 1,000 steps. Usage: scripts/benchmark streams [NAME...]."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from interleave import check, speedups
from suite_stock import ort

import hotlap
from hotlap.hardware.cpu import cpu_info

STEPS, FEATURES, CLASSES = 1000, 64, 32
MODELS = {
    "gru-64": ("GRU", 64, 1),
    "gru-256": ("GRU", 256, 1),
    "lstm-128": ("LSTM", 128, 1),
    "lstm-256x2": ("LSTM", 256, 2),
    "gru-512x2": ("GRU", 512, 2),
}


class Step(torch.nn.Module):
    """One frame through the recurrent layers and a head."""

    def __init__(self, cell, width, layers):
        super().__init__()
        self.cells, self.head = getattr(torch.nn, cell)(FEATURES, width, layers), torch.nn.Linear(width, CLASSES)

    def forward(self, x, *state):
        y, state = self.cells(x, state if len(state) > 1 else state[0])
        return self.head(y), *(state if isinstance(state, tuple) else [state])


def export(path, cell, width, layers):
    """Returns the state that a stream starts from."""
    torch.manual_seed(0)
    state = {name: np.zeros((layers, 1, width), np.float32) for name in ("h", "c")[: 1 + (cell == "LSTM")]}
    example = (torch.zeros(1, 1, FEATURES), *map(torch.from_numpy, state.values()))
    names = {"input_names": ["x", *state], "output_names": ["y", *(f"next_{name}" for name in state)]}
    torch.onnx.export(Step(cell, width, layers).eval(), example, path, dynamo=False, **names)
    return state


def frames(seed):
    """Each is much like the one before, as a sound's are."""
    noise = np.random.default_rng(seed).standard_normal((STEPS, 1, 1, FEATURES)).astype(np.float32)
    for step in range(1, STEPS):
        noise[step] = 0.8 * noise[step - 1] + 0.6 * noise[step]
    return list(noise)


def by_hand(run, start):
    """The loop that a user writes. It gives the last step's outputs."""

    def with_one(inputs):
        (h,) = start.values()
        for x in inputs:
            y, h = run(None, {"x": x, "h": h})
        return [y, h]

    def with_two(inputs):
        h, c = start.values()
        for x in inputs:
            y, h, c = run(None, {"x": x, "h": h, "c": c})
        return [y, h, c]

    return with_one if len(start) == 1 else with_two


def by_stream(model):
    def loop(inputs):
        stream = model.stream()
        for x in inputs:
            (y,) = stream.run(None, {"x": x})
        return [y, *stream.state.values()]

    return loop


def record(session, state):
    calls = []
    for x in frames(0):
        calls.append({"x": x, **state})
        state = dict(zip(state, session.run(None, calls[-1])[1:], strict=True))
    return calls


def prepare(name, folder):
    start = export(path := folder / f"{name}.onnx", *MODELS[name])
    calls = record(ort.InferenceSession(path), start)
    tuned = hotlap.tune(path, calls, state={f"next_{each}": each for each in start})
    return path, tuned.save(folder / f"{name}.lap"), start


def measure(name, path, plan, start):
    model, unseen = hotlap.load(plan), frames(1)
    loops = {"session": by_hand(ort.InferenceSession(path).run, start), "run": by_hand(model.run, start)}
    loops["stream"] = by_stream(model)
    found, report = speedups(loops, [unseen], rounds=15, seconds=0.05), model.report
    times = ", ".join(f"{label} {seconds / STEPS * 1e6:.1f} µs" for label, (_, seconds) in found.items())
    print(f"{name}: {report['winner']['recipe']}, tuned in {report['seconds']:.0f} s. A step: {times}")
    right = loops["session"](unseen)
    for label in ("run", "stream"):
        pairs = zip(right, loops[label](unseen), strict=True)
        error = max(np.linalg.norm(got - want) / np.linalg.norm(want) for want, got in pairs)
        check(f"through {label}", f"{found[label][0]:.2f}×", found[label][0] >= 2, "2×")
        check("  error at the last step", f"{error:.1g}", error <= report["tolerance"], report["tolerance"])


if __name__ == "__main__":
    print(cpu_info())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HOTLAP_CACHE"] = scratch
        for name in sys.argv[1:] or MODELS:
            measure(name, *prepare(name, Path(scratch)))

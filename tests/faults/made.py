"""A plan with three routes, made with no search, and ways to stage faults around it."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import onnx
import psutil
import pytest
import toy

from hotlap.backends.onnxruntime import BASELINE
from hotlap.model.onnx_file import read_onnx
from hotlap.plans.plan import Plan, this_machine
from hotlap.plans.route import Route
from hotlap.system.files import folder_digests, json_digest

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, signals or POSIX files")

FAST, OTHER_SIZE, LOUD, LONG = (toy.normal(1, 32), toy.normal(3, 32), toy.normal(1, 32, scale=99), toy.normal(20, 32))
EVERY_ROUTE = [FAST, OTHER_SIZE, LOUD, LONG]


def write_plan(folder, first=BASELINE, seed=0, width=64):
    """FAST takes a bucket of the first route, OTHER_SIZE its general build, LOUD the second, and LONG the source."""
    for part in ("source", "model-1"):
        (folder / part).mkdir(parents=True)
        path = toy.mlp(folder / part / "model.onnx", width, seed)
    signature = read_onnx(path).signature
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.data")
    limits = {"sizes": {"x": [None, [32]]}, "longest": {"x": [8, None]}}
    values = {"bounds": {"x": [-9, 9, 0.1]}, "columns": {"x": [[-9] * 32, [9] * 32]}, "with_nan": ["x"]}
    routes = [
        Route(first, "model-1/model.onnx", [{"x": [1, 32]}], **limits, **values),
        Route(BASELINE.varied("1 thread", {"threads": 1}), "model-1/model.onnx", **limits),
        Route(BASELINE, "source/model.onnx"),
    ]
    np.savez(folder / "probes.npz", **{"0.0": FAST})
    files = folder_digests(folder, ".")
    probes = {"tolerance": 0.01, "real_error": 0.0, "kinds": {"y": "derived"}, "errors": [0.0, 0.0]}
    report = {"device": "cpu", "notes": ["made by a test"]}
    Plan(folder, signature, routes, files=files, machine=this_machine(), probes=probes, report=report).write_manifest()
    return folder


def answer(x, seed=0, width=64):
    """What toy.mlp computes, in NumPy."""
    hidden = np.maximum(x @ toy.normal(32, width, seed=seed, scale=0.2) + toy.normal(width), 0)
    return hidden @ toy.normal(width, 10, seed=seed, scale=0.2) + toy.normal(10)


def is_right(model, inputs=EVERY_ROUTE, **weights):
    return all(toy.error([[answer(x, **weights)]], [[model(x)]]) < 1e-5 for x in inputs)


def rewrite_manifest(folder, edit):
    """Edit plan.json as another program would, with a new checksum."""
    document = json.loads((folder / "plan.json").read_text())
    del document["checksum"]
    edit(document)
    (folder / "plan.json").write_text(json.dumps({**document, "checksum": json_digest(document)}))


def python(script, *arguments, timeout=300):
    """Run a script in a process of its own, where forking and dying do no harm. Returns what it printed."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", "if True:\n" + script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=timeout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def survivors(processes):
    """Those that have not ended within 30 s."""

    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(running, processes))

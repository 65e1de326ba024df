"""CPU time and memory at the usual numbers of samples and graph nodes, and at ten times those.

Usage: scripts/benchmark scaling [STEP...] [--profile]. A step misses if either grows more than twentyfold.
"""

import cProfile
import json
import pstats
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import hotlap
from hotlap.measure.error import measure_accuracy
from hotlap.measure.timing import peak_memory
from hotlap.model.onnx_file import read_onnx
from hotlap.model.samples import feed_digest, read_samples
from hotlap.rewrites.job import NotApplicable
from hotlap.rewrites.rewriter import Rewriter

WIDTH, TOKENS = 32, 16
USUAL_NODES, USUAL_SAMPLES = 400, 3000
NOISE_SECONDS, NOISE_MB = 0.05, 10

BLOCK = """
    n{i} = LayerNormalization(h{i}, gamma)
    q{i} = MatMul(n{i}, wq{i}) k{i} = MatMul(n{i}, wk{i}) v{i} = MatMul(n{i}, wv{i})
    t{i} = Transpose<perm=[0, 2, 1]>(k{i}) s{i} = MatMul(q{i}, t{i}) m{i} = Add(s{i}, bias) p{i} = Softmax(m{i})
    c{i} = MatMul(p{i}, v{i}) a{i} = Add(c{i}, h{i}) o{i} = LayerNormalization(a{i}, gamma) u{i} = MatMul(o{i}, wu{i})
    b{i} = Add(u{i}, gamma) r{i} = Relu(b{i}) d{i} = MatMul(r{i}, wd{i}) h{j} = Add(d{i}, a{i})"""
REWRITES = {
    "clean": {},
    "denormals": {},
    "hoist": {},
    "trim": {},
    "pointwise": {},
    "fp16": {},
    "int8": {"dialect": "openvino", "narrow": True, "default": "static"},
}


def encoder(path, nodes):
    """A masked transformer of which only the first token's row is used."""
    blocks, rng = max(1, nodes // BLOCK.count(" = ")), np.random.default_rng(0)
    body = "".join(BLOCK.format(i=i, j=i + 1) for i in range(blocks))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 17]>
        graph (int64[batch, tokens] ids, int64[batch, tokens] mask) => (float[batch, {WIDTH}] y) {{
        h0 = Gather(table, ids) kept = Cast<to=1>(mask) logs = Log(kept) bias = Unsqueeze(logs, one)
        {body} y = Gather<axis=1>(h{blocks}, zero) }}""")
    weights = {f"w{part}{i}": rng.normal(0, 0.05, (WIDTH, WIDTH)) for i in range(blocks) for part in "qkvud"}
    weights |= {"table": rng.normal(size=(50, WIDTH)), "gamma": np.ones(WIDTH)}
    arrays = {name: array.astype(np.float32) for name, array in weights.items()} | {"one": [1], "zero": 0}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in arrays.items())
    for node in model.graph.node:
        node.name = node.output[0]
    onnx.save(model, path)
    return path


def sentences(path, count):
    rng = np.random.default_rng(0)
    mask = (np.arange(TOKENS) < rng.integers(4, TOKENS, (count, 1))).astype(np.int64)
    np.savez(path, ids=rng.integers(1, 50, (count, TOKENS)) * mask, mask=mask)
    return path


def prepare(step, factor, folder):
    """The step's work, with everything before it done."""
    by_samples = step in ("samples", "error")
    path = encoder(folder / "m.onnx", 1 if by_samples else USUAL_NODES * factor)
    samples = sentences(folder / "s.npz", USUAL_SAMPLES * factor if by_samples else 16)
    signature = read_onnx(path).signature
    if step == "samples":
        return lambda: [feed_digest(feed) for feed in read_samples(samples, signature).feeds]
    if step == "error":
        outputs = [[row] for row in np.random.default_rng(0).normal(size=(USUAL_SAMPLES * factor, 1, WIDTH))]
        return lambda: measure_accuracy(["y"], outputs, outputs[::-1])
    if step == "read":
        return lambda: read_onnx(path)
    if step == "load":
        plan = hotlap.load(path, device="cpu").save(folder / "m.lap")
        return lambda: hotlap.load(plan)
    rewriter = Rewriter(folder, path.name, signature, read_samples(samples, signature).feeds, generated=False)
    before = [] if step == "clean" else [{"name": "clean"}]
    rewriter.make(before)

    def rewrite():
        try:
            rewriter.make([*before, {"name": step, **REWRITES[step]}])
        except NotApplicable:
            print(f"{step} found nothing to change", file=sys.stderr)

    return rewrite


def measure_here(step, factor, profile):
    with tempfile.TemporaryDirectory() as folder:
        work, profiler = prepare(step, factor, Path(folder)), cProfile.Profile()
        memory, start = peak_memory(), time.process_time()
        profiler.runcall(work) if profile else work()
        print(json.dumps([time.process_time() - start, (peak_memory() - memory) / 1e6]))
    if profile:
        pstats.Stats(profiler, stream=sys.stderr).sort_stats("cumulative").print_stats(25)


def measure(step, factor, *flags):
    """In a new process, so that its peak of memory is its own."""
    return json.loads(subprocess.check_output([sys.executable, __file__, "--here", step, str(factor), *flags]))


def main(arguments):
    if arguments[:1] == ["--here"]:
        return measure_here(arguments[1], int(arguments[2]), "--profile" in arguments)
    missed = False
    for step in [name for name in arguments if name != "--profile"] or ["samples", "error", "read", *REWRITES, "load"]:
        if "--profile" in arguments:
            measure(step, 10, "--profile")
            continue
        (seconds, memory), (more_seconds, more_memory) = measure(step, 1), measure(step, 10)
        met = more_seconds <= 20 * max(seconds, NOISE_SECONDS) and more_memory <= 20 * max(memory, NOISE_MB)
        missed |= not met
        times, peaks = f"{seconds:.2f} s, then {more_seconds:.2f} s", f"{memory:.0f} MB, then {more_memory:.0f} MB"
        print(f"{'met   ' if met else 'MISSED'} {step:10} {times}; peak memory up by {peaks}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Small models for the tests, and ways to run hotlap on them."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort

from hotlap.backends.native import COMPILING
from hotlap.backends.onnxruntime import BASELINE, UNOPTIMIZED
from hotlap.backends.recipe import Recipe
from hotlap.model.generate import generate_samples
from hotlap.model.onnx_file import read_onnx
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route
from hotlap.rewrites.rewriter import Rewriter
from hotlap.search.guards import Guards
from hotlap.search.routing import route_for
from hotlap.search.split import SampleSet, SampleSplit
from hotlap.search.strategy import with_checks
from hotlap.search.stress import Stress

OPENVINO = Recipe("openvino fp32", "openvino")


def native(precision, **settings):
    steps = [{"name": "clean"}, {"name": COMPILING, "precision": precision, **settings}]
    return Recipe(f"native {precision}", "native", rewrites=steps, lossy=precision != "fp32")


def normal(*shape, seed=0, scale=1.0):
    return (scale * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(np.float32)


def write(path, text, opset=17, ir_version=10, **weights):
    """A model from ONNX's text syntax; the keywords become its initializers."""
    imports = f'"": {opset}' + ', "ai.onnx.ml": 3' * ("ai.onnx.ml" in text)
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> graph {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    for node in model.graph.node:
        node.name = node.output[0]
    onnx.save(model, path)
    return path


def relu(path):
    return write(path, "(float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }")


def mlp(path, width=64, seed=0):
    text = """(float[batch, 32] x) => (float[batch, 10] y) {
        first = Gemm(x, w1, b1) h = Relu(first) second = MatMul(h, w2) y = Add(second, b2) }"""
    weights = {"w1": normal(32, width, seed=seed, scale=0.2), "w2": normal(width, 10, seed=seed, scale=0.2)}
    return write(path, text, b1=normal(width), b2=normal(10), **weights)


def first_token(path, width=256):
    """An embedding, a mix over the unmasked tokens, and a wide layer of which only the first token's row is used."""
    text = """(int64[batch, tokens] ids, int64[batch, tokens] mask) => (float[batch, 8] logits) {
        e = Gather(table, ids) m = Cast<to=1>(mask) m3 = Unsqueeze(m, last) kept = Mul(e, m3)
        total = ReduceSum(kept, one) mixed = Add(e, total) normed = LayerNormalization(mixed, gamma)
        up = MatMul(normed, w1) act = Relu(up) down = MatMul(act, w2) sum = Add(down, normed)
        row = Gather<axis=1>(sum, zero) logits = MatMul(row, w3) }"""
    return write(
        path, text, table=normal(50, width), last=[-1], one=[1], zero=0, gamma=np.ones(width, np.float32),
        w1=normal(width, 4 * width, scale=0.05), w2=normal(4 * width, width, scale=0.05), w3=normal(width, 8),
    )  # fmt: skip


def sentences(count, tokens=64, seed=0):
    rng = np.random.default_rng(seed)
    masks = np.arange(tokens) < rng.integers(tokens // 4, tokens // 2, (count, 1))
    return {"ids": rng.integers(1, 50, (count, tokens)) * masks, "mask": masks.astype(np.int64)}


def calls(arrays):
    count = len(next(iter(arrays.values())))
    return [{name: array[row : row + 1] for name, array in arrays.items()} for row in range(count)]


def reference(path, feeds):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    session = ort.InferenceSession(str(path), options)
    return [session.run(None, feed) for feed in feeds]


def error(expected, actual):
    """The pooled relative error of the calls' first outputs, worked out without hotlap."""
    want, got = (np.concatenate([call[0].ravel() for call in outputs]) for outputs in (expected, actual))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def rewriter(path, feeds):
    return Rewriter(path.parent, path.name, read_onnx(path).signature, feeds, generated=False)


def model_with(path, recipe, feeds=(), **limits):
    """The Model of a plan whose winner is `recipe`, with no search."""
    if recipe.backend == "native":
        source = read_onnx(path)
        feeds, limits = feeds or generate_samples(source.signature, {}, count=1).feeds, {**limits, "checks": True}
    built = rewriter(path, list(feeds)).make(recipe.rewrites)
    routes = [Route(recipe, built, **limits), Route(BASELINE, path.name)]
    return Model._from_plan(Plan(path.parent, read_onnx(path).signature, routes))


def guards(path, feeds):
    source = read_onnx(path)
    return Guards(source.signature, feeds, source.facts.table_sizes, generated=False)


def limited(path, recipe, feeds, tolerance=0.01):
    """As `model_with`, and with the checks and the limits on values that a search would give the recipe."""
    shop, signature = rewriter(path, feeds), read_onnx(path).signature
    survey = shop.survey()
    recipe = with_checks(recipe, survey)
    route = route_for(recipe, shop.make(recipe.rewrites), None)
    plain = Model._from_plan(Plan(path.parent, signature, [Route(UNOPTIMIZED, path.name)]))

    def opened(route):
        return Model._from_plan(Plan(path.parent, signature, [route, Route(BASELINE, path.name)]))

    def answered(calls):
        return SampleSet(calls, [plain.run(None, feed) for feed in calls])

    none, names = SampleSet([], []), signature.output_names
    evidence = SampleSplit(none, answered(feeds), none, feeds, [], names, {}, None, False, 0.05, [], False)
    stress, model = Stress(signature, evidence, survey.table_sizes, answered), opened(route)
    guarded = stress.guards.around(route)
    return opened(stress.widened(guarded, lambda calls: [model.run(None, f) for f in calls], tolerance, lambda: True))


def spoilt(report):
    """The trials that went wrong. Without samples, int16 is tried only to say what it would gain."""
    trials = [trial for trial in report["trials"] if trial["status"] not in ("ok", "skipped")]
    return [trial for trial in trials if (trial["recipe"], trial["status"]) != ("native int16", "inaccurate")]


def cli(*arguments, **options):
    command = [sys.executable, "-m", "hotlap", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, encoding="utf-8", **options)


def cli_json(*arguments, **options):
    done = cli(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def bare_attention(path):
    """With calls in the order that trips OpenVINO's fused kernel."""
    body = "k = Transpose<perm=[0, 1, 3, 2]>(x) s = MatMul(x, k) p = Softmax(s) y = MatMul(p, x)"
    path = write(path, f"(float[b, 8, n, 15] x) => (float[b, 8, n, 15] y) {{ {body} }}")
    return path, [{"x": normal(1, 8, length, 15)} for length in (1, 40, 65)]

"""Unusual but valid graphs, and what the search may do with them."""

import numpy as np
import onnx
import pytest
import toy
from toy import normal

import hotlap
from hotlap.backends.recipe import Recipe
from hotlap.errors import InputError
from hotlap.model.onnx_file import read_onnx

F = np.float32
WEIGHTS = {"w": normal(16, 16), "one": F(1), "zero": 0}
BRANCHES = """(float[n, 16] x, bool flag) => (float[n, 16] y) {
    h = MatMul(x, w)
    y = If(flag) <then_branch = a () => (float[n, 16] t) { t = Add(x, one) },
                  else_branch = b () => (float[n, 16] e) { e = Tanh(h) }> }"""
GRAPHS = {
    "if": BRANCHES,
    "loop": """(float[n, 16] x, bool flag) => (float[n, 16] y, float[k, n, 16] steps) {
        size = Shape(x) count = Gather(size, zero)
        y, steps = Loop(count, flag, x) <body = turn (int64 i, bool go, float[n, 16] s)
            => (bool again, float[n, 16] next, float[n, 16] kept) {
            again = Identity(go) p = MatMul(s, w) next = Tanh(p) kept = Add(next, x) }> }""",
    "scan": """(float[n, 16] x, bool flag) => (float[16] y, float[n, 16] rows) {
        start = ReduceMax<axes=[0], keepdims=0>(x)
        y, rows = Scan(start, x) <num_scan_inputs = 1, body = turn (float[16] s, float[16] row)
            => (float[16] next, float[16] kept) {
            p = MatMul(s, w) t = Tanh(p) next = Add(t, row) kept = Neg(next) }> }""",
    "function": """(float[n, 16] x, bool flag) => (float[n, 16] y) {
        h = local.Layer<slope=0.5>(x, w) y = local.Layer<slope=0.1>(h, w) }
        <domain: "local", opset_import: ["": 17]>
        Layer<slope>(a, b) => (c) { p = MatMul(a, b) c = LeakyRelu<alpha: float = @slope>(p) }""",
    "contrib operator": """(float[n, 16] x, bool flag) => (float[n, 16] y) {
        h = MatMul(x, w) y = com.microsoft.Gelu(h) }""",
    "outputs that are an input, a weight, a constant and each other": """(float[n, 16] x, bool flag)
        => (float[n, 16] x, float[16, 16] w, float[2] c, float[n, 16] y, float[n, 16] y, float[n, 16] z) {
        c = Constant<value=float[2]{3, 4}>() y = MatMul(x, w) z = MatMul(x, w) }""",
    "shapes from data": """(float[n, 16] x, bool flag) => (float[k, 16] y, int64[2, m] where) {
        top = ReduceMax<axes=[1], keepdims=0>(x) keep = Greater(top, one) rows = Compress<axis=0>(x, keep)
        y = MatMul(rows, w) r = Relu(y) where = NonZero(r) }""",
    "half precision": """(float[n, 16] x, bool flag) => (float16[n, 16] y) {
        a = Cast<to=10>(x) b = Cast<to=10>(w) y = MatMul(a, b) }""",
    "quantised": """(float[n, 16] x, bool flag) => (int32[n, 16] y) {
        q, scale, centre = DynamicQuantizeLinear(x) codes = QuantizeLinear(w, one)
        y = MatMulInteger(q, codes, centre) }""",
}  # fmt: skip


def write(folder, text, **versions):
    path = toy.write(folder / "m.onnx", text, **versions, **WEIGHTS)
    model = onnx.load(path)
    domains = {node.domain for node in model.graph.node} - {""}
    model.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in domains)
    onnx.save(model, path)
    return path


def calls(*flags, rows=2):
    return [{"x": normal(rows, 16, seed=seed), "flag": np.array(flag)} for seed, flag in enumerate(flags)]


def assert_same(path, model, feeds):
    for feed, expected in zip(feeds, toy.reference(path, feeds), strict=True):
        for want, got in zip(expected, model.run(None, feed), strict=True):
            step = np.finfo(want.dtype).eps * np.abs(want).max(initial=0) if want.dtype.kind == "f" else 0
            np.testing.assert_allclose(
                got, want, rtol=0, atol=64 * step if want.itemsize > 2 else 2 * step, strict=True
            )


@pytest.mark.parametrize("name", GRAPHS)
def test_loaded_or_rewritten_it_answers_as_the_source(tmp_path, name, caplog):
    path, samples = write(tmp_path, GRAPHS[name]), calls(True, True)
    steps = toy.rewriter(path, samples).survey().exact_rewrites
    nothing_kept = {"x": np.zeros((1, 16), F), "flag": np.array(True)}
    for model in (hotlap.load(path), toy.model_with(path, Recipe("", "onnxruntime", rewrites=steps), samples)):
        assert_same(path, model, [*calls(True, False, rows=3), nothing_kept])
    assert "source answered" not in caplog.text


def test_models_that_round_by_themselves_are_known(tmp_path):
    rounding = {name for name, text in GRAPHS.items() if read_onnx(write(tmp_path, text)).facts.low_precision}
    assert rounding == {"half precision", "quantised"}


@pytest.mark.parametrize(("opset", "ir_version"), [(7, 3), (9, 4), (10, 5), (12, 7)])
def test_old_operators_keep_their_old_meaning(tmp_path, opset, ir_version):
    """Before opset 13, Softmax flattens every axis from its own on."""
    text = """(float[n, 16] x, float[16, 16] w) => (float[n, 2, 16] y) {
        h = MatMul(x, w) a = Unsqueeze<axes=[1]>(h) b = Concat<axis=1>(a, a) y = Softmax(b) }"""
    path = toy.write(tmp_path / "m.onnx", text, opset=opset, ir_version=ir_version, w=WEIGHTS["w"])
    model = toy.model_with(path, Recipe("", "onnxruntime", rewrites=[{"name": "clean"}]), [{"x": normal(1, 16)}])
    assert [spec.name for spec in model.get_inputs()] == ["x"]
    assert_same(path, model, [{"x": normal(3, 16)}])


def test_a_sparse_initializer(tmp_path):
    model = onnx.load(toy.write(tmp_path / "m.onnx", "(float[n, 2] x) => (float[n, 2] y) { y = MatMul(x, w) }"))
    values, places = (onnx.numpy_helper.from_array(*pair) for pair in ((F([3, 5]), "w"), (np.array([1, 2]), "at")))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [2, 2]))
    onnx.save(model, path := tmp_path / "m.onnx")
    cleaned = toy.model_with(path, Recipe("", "onnxruntime", rewrites=[{"name": "clean"}]))
    assert hotlap.load(path)([[1, 2]]).tolist() == cleaned([[1, 2]]).tolist() == [[10, 3]]


@pytest.mark.parametrize(
    ("text", "opset", "message"),
    [
        ("y = mine.Thing(x)", 17, "custom operator Thing of domain 'mine'"),
        ("y = Add(x, x)", 6, "Add of opset 6.*version_converter"),
        ("y = Gather(x)", 17, "not a valid ONNX model.*input size"),
        ("c = Constant() y = Neg(x)", 17, "not a valid ONNX model"),
        ("c = Cast<to=5>(x) r = Relu(c) y = Cast<to=1>(r)", 17, "cannot load.*Relu"),
    ],
)
def test_a_model_that_the_reference_cannot_run_is_refused_with_the_cause(tmp_path, text, opset, message):
    with pytest.raises(InputError, match=message):
        hotlap.load(write(tmp_path, f"(float[2] x) => (float[2] y) {{ {text} }}", opset=opset))


def test_a_shape_decided_inside_a_branch_protects_what_feeds_it(tmp_path):
    text = """(float[n, 16] x, bool flag) => (float[m] y) {
        h = MatMul(x, w) top = ReduceMax<keepdims=0>(h)
        y = If(flag) <then_branch = a () => (float[m] t) { t = Range(one, top, one) },
                      else_branch = b () => (float[m] e) { e = ReduceMax<axes=[0], keepdims=0>(x) }> }"""
    assert read_onnx(write(tmp_path, text)).facts.has_protected_floats
    assert not read_onnx(write(tmp_path, BRANCHES)).facts.has_protected_floats


@pytest.mark.slow
def test_a_branch_that_the_samples_never_take_is_named(tmp_path):
    path = write(tmp_path, BRANCHES)
    model = hotlap.tune(path, calls(*[True] * 18))
    assert any("one branch of the If 'y'" in note for note in model.report["notes"])
    assert_same(path, model, calls(True, False))


@pytest.mark.slow
def test_an_output_that_was_always_empty_is_not_quantised(tmp_path):
    text = """(float[n, 16] x, bool flag) => (float[k, 16] y, float[n] top) {
        top = ReduceMax<axes=[1], keepdims=0>(x) keep = Greater(top, one)
        h = MatMul(x, w) y = Compress<axis=0>(h, keep) }"""
    path = write(tmp_path, text)
    model = hotlap.tune(path, [{**feed, "x": feed["x"] / 10} for feed in calls(*[True] * 18)])
    assert model.report["unverifiable"] == ["y"]
    assert not [trial for trial in model.report["trials"] if "int8" in trial["recipe"]]
    assert_same(path, model, calls(True))

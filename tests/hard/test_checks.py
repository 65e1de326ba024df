"""Graphs on which another runtime, or int8, parts from the source for some values only."""

import numpy as np
import pytest
import toy
from toy import normal

from hotlap.backends import openvino_operators
from hotlap.backends.recipe import Recipe
from hotlap.errors import InputError

F = np.float32
CONSTANTS = {
    "table": normal(10, 4), "w": normal(32, 32), "big": 2**20, "k": 997, "one": 1, "zero": F(0), "hidden": F(-np.inf),
    "yes": True, "start": 0,
}  # fmt: skip
BODY = """<body = b (int64 i, bool go, float[2] h) => (bool more, float[2] next, float[2] out) {
    more = Identity(go) next = Tanh(h) out = Neg(next) }>"""
# The graph, an input that the fast route must take, and one that OpenVINO gets wrong.
CASES = {
    "hashed ids": ("(int64[2] x) => (int64[2] y) { m = Mul(x, k) y = Mod(m, k) }", [3, 9], [1234567, 3]),
    "a product that wraps": ("(int64[2] x) => (int64[2] y) { y = Mul(x, big) }", [3, 9], [4096, 1]),
    "bytes added as bytes": ("(uint8[2] x) => (uint8[2] y) { y = Add(x, x) }", [3, 9], [200, 1]),
    "a cast to bytes": ("(float[2] x) => (uint8[2] y) { y = Cast<to=2>(x) }", [3, 9], [300, 1]),
    "a cast beyond 32 bits": ("(float[2] x) => (int64[2] y) { s = Mul(x, x) y = Cast<to=7>(s) }", [3, 90], [6e4, 1]),
    "a division by zero": ("(int64[2] x) => (int64[2] y) { y = Div(k, x) }", [3, 9], [0, 1]),
    "an index": ("(int64[2] x) => (float[2, 4] y) { y = Gather(table, x) }", [3, 9], [10, 1]),
    "a float index": ("(float[2] x) => (float[2, 4] y) { i = Cast<to=7>(x) y = Gather(table, i) }", [3, 9], [50, 1]),
    "a computed index": ("(int64[2] x) => (float[2, 4] y) { i = Add(x, one) y = Gather(table, i) }", [3, -8], [9, 1]),
    "an index of two axes": ("(int64[2] x) => (float y) { y = GatherND(table, x) }", [9, 3], [3, 4]),
    "more tokens than positions": (
        """(float[t] x) => (float[t, 4] y) {
        s = Shape(x) n = Gather(s, start) r = Range(start, n, one) p = Abs(r) y = Gather(table, p) }""",
        [0] * 10, [0] * 11,
    ),
    "a logarithm": ("(float[2] x) => (float[2] y) { l = Log(x) y = Relu(l) }", [3, 9], [-5, 2]),
    "a root": ("(float[2] x) => (float[2] y) { l = Sqrt(x) y = Relu(l) }", [3, 0], [-5, 2]),
    "zero over zero": ("(float[2] x) => (float[2] y) { l = Div(x, x) y = Relu(l) }", [3, 9], [0, 2]),
    "an overflow": ("(float[2] x) => (float[2] y) { e = Exp(x) d = Sub(e, e) y = Relu(d) }", [3, 9], [200, 2]),
    "a row all masked": (
        """(float[2] x) => (float[2] y) {
        on = Greater(x, zero) s = Where(on, x, hidden) p = Softmax(s) y = Relu(p) }""", [3, -9], [-1, -2],
    ),
    "a loop of no steps": (
        f"(int64 x) => (float[n, 2] y) {{ h0 = Constant<value=float[2]{{1, 2}}>() last, y = Loop(x, yes, h0) {BODY} }}",
        3, 0,
    ),
    "a window in the padding": (
        """(float[1, 1, n] x) => (float[1, 1, m] y) {
        y = MaxPool<kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1>(x) }""", [[[1] * 6]], [[[1] * 5]],
    ),
    "a logarithm in a branch": (
        """(float[2] x) => (float[2] y) { top = ReduceMax<keepdims=0>(x) go = Greater(top, zero)
        y = If(go) <then_branch = a () => (float[2] t) { l = Log(x) t = Relu(l) },
                    else_branch = b () => (float[2] e) { e = Neg(x) }> }""", [3, 9], [-5, 2],
    ),
}  # fmt: skip


def assert_as_the_source(path, model, feed):
    try:
        (want,) = toy.reference(path, [feed])[0]
    except Exception:
        with pytest.raises(InputError, match="cannot run on this input"):
            model.run(None, feed)
    else:
        np.testing.assert_allclose(model.run(None, feed)[0], want, rtol=1e-5 * (want.dtype == F), strict=True)


@pytest.mark.parametrize("name", CASES)
def test_openvino_takes_the_calls_that_it_gets_right_and_no_others(tmp_path, name):
    text, *values = CASES[name]
    path = toy.write(tmp_path / "m.onnx", text, **CONSTANTS)
    usual, hard = ({"x": np.array(value, toy.read_onnx(path).signature.inputs[0].dtype)} for value in values)
    assert openvino_operators.unproven(toy.rewriter(path, [usual]).survey()) is None
    model = toy.limited(path, toy.OPENVINO, [usual])
    for feed in (usual, hard, usual):
        assert_as_the_source(path, model, feed)
    assert model.calls["openvino fp32"] == 2


def test_a_nan_that_the_graph_drops_again_costs_nothing(tmp_path):
    text = "(float[2] x) => (float[2] y) { l = Log(x) on = Greater(x, zero) s = Where(on, l, zero) y = Relu(s) }"
    path, feed = toy.write(tmp_path / "m.onnx", text, **CONSTANTS), {"x": F([-1, 9])}
    model = toy.limited(path, toy.OPENVINO, [feed])
    assert_as_the_source(path, model, feed)
    assert model.calls["openvino fp32"] == 1


@pytest.mark.parametrize(
    "scores", ["m = Where(on, x, hidden) s = Div(m, two)", "e = Add(x, two) d = Div(x, e) s = Where(on, d, hidden)"]
)
def test_a_mask_of_minus_infinity_keeps_the_fast_route_until_it_hides_a_whole_row(tmp_path, scores):
    text = f"(float[1, 3] x) => (float[1, 3] y) {{ on = Greater(x, zero) {scores} y = Softmax(s) }}"
    path, padded = toy.write(tmp_path / "m.onnx", text, two=F(2), **CONSTANTS), {"x": F([[1, 2, -1]])}
    model = toy.limited(path, toy.OPENVINO, [padded])
    for feed in (padded, {"x": F([[-1, -1, -1]])}):
        assert_as_the_source(path, model, feed)
    assert model.calls["openvino fp32"] == 1


def test_a_spelled_out_norm_needs_no_checks(tmp_path):
    text = """(float[n, 4] x) => (float[n, 4] y) {
        s = Pow(x, two) m = ReduceMean<axes=[-1]>(s) v = Add(m, eps) r = Sqrt(v) y = Div(x, r) }"""
    path = toy.write(tmp_path / "m.onnx", text, two=F(2), eps=F(1e-5))
    assert not toy.rewriter(path, [{"x": normal(1, 4)}]).survey().needs_checks


@pytest.mark.parametrize(
    ("text", "x", "cause"),
    [
        (
            "(float[4] x) => (int64[1] y) { n = Constant<value=int64[1]{1}>() v, y = TopK(x, n) }",
            F,
            "TopK with indices",
        ),
        ("(double[4] x) => (double[4] y) { y = Add(x, x) }", float, "Add in float64"),
        ("(int64[4] x) => (int64[4] y) { y = Mod(x, prime) }", int, "Mod with integers beyond 24 bits"),
        ("(int64[4] x) => (int64[n] y) { y = Unique(x) }", int, "Unique"),
    ],
)
def test_openvino_is_not_given_what_no_check_can_cover(tmp_path, text, x, cause):
    path = toy.write(tmp_path / "m.onnx", text, prime=1_000_000_007)
    assert cause in openvino_operators.unproven(toy.rewriter(path, [{"x": np.ones(4, x)}]).survey())


BLOCKS = Recipe("int8", "onnxruntime", rewrites=[{"name": "int8_dynamic", "narrow": True, "blocks": True}], lossy=True)


def test_int8_does_not_round_away_a_nan_made_inside_the_graph(tmp_path):
    path = toy.write(
        tmp_path / "m.onnx", "(float[1, 32] x) => (float[1, 32] y) { l = Log(x) y = MatMul(l, w) }", **CONSTANTS
    )
    model = toy.limited(path, BLOCKS, toy.calls({"x": np.abs(normal(20, 32)) + F(0.01)}), 0.05)
    assert np.isnan(model(np.abs(normal(1, 32)) - F(0.1))).all()


def test_layers_inside_ifs_are_quantised_and_a_nested_branch_that_no_sample_took_is_not_run(tmp_path):
    text = """(float[1, 32] x) => (float[1, 32] y) {
        first = Gather<axis=1>(x, start) outer = Greater(first, zero)
        second = Gather<axis=1>(x, one) inner = Greater(second, zero)
        y = If(outer) <else_branch = a () => (float[1, 32] p) { p = MatMul(x, w) },
                       then_branch = b () => (float[1, 32] q) {
            q = If(inner) <then_branch = c () => (float[1, 32] r) { t = Tanh(x) r = MatMul(t, w) },
                           else_branch = d () => (float[1, 32] s) { n = Neg(x) s = MatMul(n, w) }> }> }"""
    path, rows = toy.write(tmp_path / "m.onnx", text, **CONSTANTS), normal(40, 32)
    rows[:, 1] = -np.sign(rows[:, 0]) * np.abs(rows[:, 1])
    model = toy.limited(path, BLOCKS, toy.calls({"x": rows}), 0.05)
    for signs, is_exact in (((-1, 1), False), ((1, -1), False), ((1, 1), True)):
        feed = {"x": F([[*signs, *rows[0, 2:]]])}
        error = toy.error(toy.reference(path, [feed]), [model.run(None, feed)])
        assert error < 1e-6 if is_exact else 1e-4 < error < 0.05


@pytest.mark.parametrize("choice", ["y = Where(swap, b, a)", "extra = Where(swap, b, zero) y = Add(a, extra)"])
def test_the_side_of_a_where_that_no_sample_chose_is_not_run_in_int8(tmp_path, choice):
    text = f"""(float[1, 32] x) => (float[1, 32] y) {{ first = Gather<axis=1>(x, start) second = Gather<axis=1>(x, one)
        swap = Greater(first, second) a = MatMul(x, w) t = Tanh(x) b = MatMul(t, w) {choice} }}"""
    path, rows = toy.write(tmp_path / "m.onnx", text, **CONSTANTS), normal(40, 32)
    rows[:, :2].sort(axis=1)
    model = toy.limited(path, BLOCKS, toy.calls({"x": rows}), 0.05)
    assert_as_the_source(path, model, {"x": F([[0.5, -0.5, *rows[0, 2:]]])})
    model(rows[:1])
    assert model.calls == {"int8": 1, "ort default": 1}

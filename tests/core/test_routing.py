"""Which values a lossy recipe is trusted with. Each limit is found as a search finds it, with no race to win."""

import json
import logging

import numpy as np
import pytest
import toy
from toy import normal

from hotlap.backends.recipe import Recipe

F = np.float32
CLEAN = {"name": "clean"}
FITTED = {"name": "int8", "dialect": "onnxruntime", "narrow": True, "default": "static"}
INT8 = Recipe("int8", "onnxruntime", rewrites=[CLEAN, FITTED], lossy=True, calibrated=True)
ROWS = Recipe(
    "rows", "onnxruntime", rewrites=[CLEAN, {"name": "int8_dynamic", "narrow": True, "blocks": False}], lossy=True
)
TOLERANCE = 0.05


def dense(path, width=64, element="float"):
    """With no biases, so that a quiet row has a quiet answer."""
    text = f"""({element}[n, {width}] x) => (float[n, 32] y) {{
        f = Cast<to=1>(x) a = MatMul(f, w1) h = Relu(a) y = MatMul(h, w2) }}"""
    return toy.write(path, text, w1=normal(width, 128), w2=normal(128, 32))


def errors_by_row(path, model, feed):
    want, got = toy.reference(path, [feed])[0][0], model.run(None, feed)[0]
    return np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)


def changed(x, column, value):
    x = x.copy()
    x[0, column] = value
    return {"x": x}


@pytest.mark.parametrize("scale", [1e-4, 0.01, 0.2, 3, 100])
@pytest.mark.parametrize("recipe", [INT8, ROWS], ids=lambda recipe: recipe.name)
def test_no_row_of_a_batch_spoils_another(tmp_path, recipe, scale):
    path = dense(tmp_path / "m.onnx")
    model = toy.limited(path, recipe, toy.calls({"x": normal(64, 64)}), TOLERANCE)
    assert errors_by_row(path, model, {"x": normal(3, 64) * F([[1], [scale], [1]])}).max() < TOLERANCE
    assert errors_by_row(path, model, {"x": normal(2, 64)}).min() > 1e-4


def test_rows_scaled_at_run_time_keep_the_fast_route_at_any_loudness(tmp_path):
    model = toy.limited(dense(tmp_path / "m.onnx"), ROWS, toy.calls({"x": normal(64, 64)}), TOLERANCE)
    model(normal(4, 64) * F([[1], [1e-6], [0], [20]]))
    assert model.calls == {"rows": 1, "ort default": 0}


def test_words_that_no_sample_has_keep_the_fast_route(tmp_path):
    path, rng = dense(tmp_path / "m.onnx", 1024), np.random.default_rng(0)
    bags = (rng.random((100, 1024)) < 2 / np.arange(1, 1025) + 0.004).astype(F)
    model = toy.limited(path, INT8, toy.calls({"x": bags[:64]}), TOLERANCE)
    assert bags[64:, ~bags[:64].any(0)].any(1).mean() > 0.9
    assert max(errors_by_row(path, model, feed)[0] for feed in toy.calls({"x": bags[64:]})) < TOLERANCE
    assert model.calls["int8"] == 36


def test_a_small_feature_has_its_own_range(tmp_path):
    sizes = F([1000] + [1] * 63)
    text = "(float[n, 64] x) => (float[n, 32] y) { y = MatMul(x, w) }"
    path, rows = toy.write(tmp_path / "m.onnx", text, w=normal(64, 32) / sizes[:, None]), normal(140, 64) * sizes
    model = toy.limited(path, INT8, toy.calls({"x": rows[:40]}), TOLERANCE)
    for feed in toy.calls({"x": rows[40:]}):
        model.run(None, feed)
    assert model.calls["int8"] > 90
    assert errors_by_row(path, model, changed(rows[:1], 5, 30)) < 1e-5


@pytest.mark.parametrize("element", ["int16", "int64", "bfloat16"])
def test_louder_inputs_of_any_type_are_not_clipped(tmp_path, element):
    path = dense(tmp_path / "m.onnx", element=element)
    quiet = normal(200, 64, scale=100).astype(toy.read_onnx(path).signature.inputs[0].dtype)
    route = toy.guards(path, toy.calls({"x": quiet})).around(toy.Route(INT8, ""))
    assert route.out_of_bounds({"x": quiet}) is None and route.out_of_bounds({"x": quiet + quiet}) == "x"


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("recipe", [ROWS, toy.OPENVINO], ids=lambda recipe: recipe.name)
def test_what_is_not_finite_comes_out_as_the_source_gives_it(tmp_path, recipe, value):
    path, feed = dense(tmp_path / "m.onnx"), changed(normal(2, 64), 5, value)
    model = toy.limited(path, recipe, toy.calls({"x": normal(20, 64)}), TOLERANCE)
    np.testing.assert_allclose(model.run(None, feed)[0], toy.reference(path, [feed])[0][0], rtol=1e-4)


@pytest.mark.parametrize(("filled", "route"), [(64, "int8"), (32, "ort default")])
def test_nan_is_a_missing_value_only_if_the_model_fills_it_in_everywhere(tmp_path, filled, route):
    text = """(float[n, 64] x) => (float[n, 32] y) {
        nan = IsNaN(x) missing = And(nan, known) whole = Where(missing, zero, x) y = MatMul(whole, w) }"""
    path = toy.write(tmp_path / "m.onnx", text, known=np.arange(64) < filled, zero=F(0), w=normal(64, 32))
    model = toy.limited(path, INT8, [changed(normal(1, 64, seed=at), at, np.nan) for at in range(30)], TOLERANCE)
    assert np.isnan(model.run(None, changed(normal(1, 64), 40, np.nan))[0]).all() == (filled == 32)
    assert model.calls[route] == 1


GATES = {
    "bool": ("bool[1] gate", "g = Cast<to=1>(gate)", np.array([False]), np.array([True])),
    "integer": ("int64 gate", "is = Equal(gate, seven) g = Cast<to=1>(is)", np.array(0), np.array(7)),
    "index": ("int64[1] gate", "g = Gather(table, gate)", np.array([0]), np.array([2])),
    "one-hot": ("float[1, 3] gate", "g = MatMul(gate, table)", F([[1, 0, 0]]), F([[0, 0, 1]])),
    "text": ("string[1] gate", 'g = ai.onnx.ml.LabelEncoder<keys_strings=["on"], values_floats=[1.0]>(gate)',
             np.array(["off"], object), np.array(["on"], object)),
}  # fmt: skip
TWO_PATHS = "a = MatMul(x, w) gated = Mul(x, g) b = MatMul(gated, w) y = Add(a, b) }"


@pytest.mark.parametrize("kind", GATES)
def test_a_path_that_a_constant_input_keeps_shut_is_not_run_in_int8(tmp_path, kind):
    declared, opening, shut, opened = GATES[kind]
    text = f"(float[1, 64] x, {declared}) => (float[1, 32] y) {{ {opening} {TWO_PATHS}"
    path = toy.write(tmp_path / "m.onnx", text, w=normal(64, 32), seven=7, table=F([0, 0, 1]))
    model = toy.limited(path, INT8, [{"x": x[None], "gate": shut} for x in normal(32, 64)], TOLERANCE)
    assert errors_by_row(path, model, {"x": normal(1, 64), "gate": opened}) < 1e-5
    assert 1e-4 < errors_by_row(path, model, {"x": normal(1, 64), "gate": shut}) < TOLERANCE


@pytest.mark.parametrize(("element", "dtype"), [("float", F), ("int64", np.int64), ("bool", bool)])
def test_a_path_that_a_constant_feature_keeps_shut_is_not_run_in_int8(tmp_path, element, dtype):
    text = f"({element}[1, 64] v) => (float[1, 32] y) {{ x = Cast<to=1>(v) g = Gather<axis=1>(x, first) {TWO_PATHS}"
    path = toy.write(tmp_path / "m.onnx", text, w=normal(64, 32), first=[0])
    rows = (np.maximum(normal(33, 64) * 4, 0) * (np.arange(64) > 0)).astype(dtype)
    model = toy.limited(path, INT8, toy.calls({"v": rows[1:]}), TOLERANCE)
    assert errors_by_row(path, model, {"v": changed(rows[:1], 0, 1)["x"]}) < 1e-5
    assert 1e-4 < errors_by_row(path, model, {"v": rows[1:2]}) < TOLERANCE


def test_a_selector_is_no_mask_though_another_input_has_an_axis_of_its_size(tmp_path):
    text = f"(float[1, 3, 64] x, float[1, 3] gate) => (float[1, 3, 32] y) {{ g = MatMul(gate, table) {TWO_PATHS}"
    path = toy.write(tmp_path / "m.onnx", text, w=normal(64, 32), table=F([0, 0, 1]))
    model = toy.limited(path, INT8, [{"x": x, "gate": F([[1, 0, 0]])} for x in normal(32, 1, 3, 64)], TOLERANCE)
    assert errors_by_row(path, model, {"x": normal(1, 3, 64), "gate": F([[0, 0, 1]])}).max() < 1e-5


def test_a_mask_of_all_ones_does_not_keep_padded_texts_from_the_fast_route(tmp_path):
    path = toy.first_token(tmp_path / "m.onnx", 64)
    full = {"ids": np.random.default_rng(0).integers(0, 50, (32, 16)), "mask": np.ones((32, 16), np.int64)}
    model = toy.limited(path, ROWS, toy.calls(full), TOLERANCE)
    model.run(None, toy.sentences(2, 16))
    assert model.calls["rows"] == 1


def test_no_value_of_a_sample_is_in_the_limits(tmp_path):
    text = "(float[n, 64] x, float[1] secret) => (float[n, 32] y) { s = Mul(x, secret) y = MatMul(s, w) }"
    path, rows = toy.write(tmp_path / "m.onnx", text, w=normal(64, 32)), normal(40, 64) * F([1000] + [1] * 63)
    rows[:, 1] = 1234.567
    route = toy.guards(path, [{"x": row[None], "secret": F([0.8137])} for row in rows]).around(toy.Route(INT8, ""))
    numbers = np.array([*route.bounds["x"], *np.ravel(route.columns["x"])])
    assert (np.ldexp(np.frexp(numbers)[0], 7) % 1 == 0).all()  # seven bits at most
    assert not np.isin(rows, numbers).any() and "813" not in json.dumps([route.bounds, route.columns])


def test_the_user_is_told_once_when_most_calls_miss_the_fast_route(tmp_path, caplog):
    model = toy.limited(dense(tmp_path / "m.onnx"), INT8, toy.calls({"x": normal(64, 64)}), TOLERANCE)
    with caplog.at_level(logging.WARNING, "hotlap"):
        for scale in [0] * 3 + [1] * 20 + [50] * 10:
            model(normal(1, 64) * scale)
        assert not caplog.records
        for _ in range(40):
            model(normal(1, 64) * 50)
    assert model.calls == {"int8": 20, "ort default": 53}
    assert len(caplog.records) == 1 and "input 'x'" in caplog.text


def test_editing_a_reported_shape_is_harmless(tmp_path):
    model = toy.model_with(toy.relu(tmp_path / "m.onnx"), toy.OPENVINO)
    model.get_inputs()[0].shape[0] = 1
    assert model(np.ones((5, 4))).shape == (5, 4)

"""Which calls a lossy or lenient recipe is trusted with."""

from types import SimpleNamespace

import numpy as np
import pytest
import toy
from toy import normal

from hotlap.backends.recipe import Recipe
from hotlap.errors import InputError
from hotlap.model.source import open_source
from hotlap.search.routing import route_for
from hotlap.search.subject import OnnxSubject

INT8 = Recipe("int8", "onnxruntime", rewrites=[{"name": "int8"}], lossy=True, calibrated=True)


def route(path, recipe, feeds):
    evidence = SimpleNamespace(searchable=SimpleNamespace(feeds=feeds))
    positions = toy.workshop(path, feeds).survey().positions
    return route_for(recipe, path.name, OnnxSubject(open_source(path)), evidence, positions)


def changed(x, column, value):
    x = x.copy()
    x[0, column] = value
    return {"x": x}


def test_a_small_feature_has_its_own_range(tmp_path):
    rows = normal(140, 32) * np.float32([1000] + [1] * 31)
    found = route(toy.mlp(tmp_path / "m.onnx"), INT8, toy.calls({"x": rows[:40]}))
    assert sum(found.out_of_bounds(feed) is None for feed in toy.calls({"x": rows[40:]})) > 90
    assert found.out_of_bounds(changed(rows[:1], 5, 30)) == "x"


@pytest.mark.parametrize("value", [np.nan, np.inf, 999])
def test_even_uncalibrated_int8_is_kept_from_wild_values(tmp_path, value):
    dynamic = Recipe("dynamic", "onnxruntime", rewrites=[{"name": "ort_dynamic"}], lossy=True)
    found = route(toy.mlp(tmp_path / "m.onnx"), dynamic, [{"x": normal(1, 32)}])
    assert found.out_of_bounds(changed(normal(1, 32), 0, value)) and not found.out_of_bounds({"x": normal(9, 32)})


def test_nan_is_allowed_where_the_samples_have_it(tmp_path):
    feeds = [changed(normal(1, 32, seed=seed), seed, np.nan) for seed in range(20)]
    assert route(toy.mlp(tmp_path / "m.onnx"), INT8, feeds).out_of_bounds(feeds[0]) is None


def test_openvino_does_not_answer_for_more_tokens_than_there_are_positions(tmp_path):
    text = """(float[batch, tokens] x) => (float[tokens, 4] y) {
        s = Shape(x) n = Gather(s, one) r = Range(zero, n, one) places = Abs(r) y = Gather(table, places) }"""
    path = toy.write(tmp_path / "m.onnx", text, zero=0, one=1, table=normal(32, 4))
    model = toy.model_with(path, toy.OPENVINO, longest=route(path, toy.OPENVINO, [{"x": normal(1, 8)}]).longest)
    np.testing.assert_array_equal(model(normal(1, 32)), normal(32, 4))
    with pytest.raises(InputError, match="out of data bounds"):
        model(normal(1, 40))


def test_openvino_is_kept_from_a_nan_that_it_would_turn_into_a_number(tmp_path):
    path, rows = toy.mlp(tmp_path / "m.onnx"), normal(20, 32)
    found = route(path, Recipe("fp32", "openvino"), toy.calls({"x": rows}))
    assert found.out_of_bounds(changed(rows[:1], 5, 1e30)) is None
    model = toy.model_with(path, found.recipe, bounds=found.bounds)
    assert np.isnan(model.run(None, changed(rows[:1], 5, np.nan))[0]).all()

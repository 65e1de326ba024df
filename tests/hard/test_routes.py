"""Calls that a winner was never shown, and where they go."""

from types import SimpleNamespace

import numpy as np
import pytest
import toy
from toy import normal

import hotlap
from hotlap.backends.recipe import Recipe
from hotlap.model.reshaped import other_sizes
from hotlap.model.source import open_source
from hotlap.search.routing import route_for
from hotlap.search.subject import OnnxSubject


@pytest.mark.parametrize("element", ["int16", "int64", "bfloat16"])
def test_calibrated_int8_does_not_clip_louder_inputs_of_any_type(tmp_path, element):
    text = f"({element}[n, 32] x) => (float[n, 32] y) {{ f = Cast<to=1>(x) y = MatMul(f, w) }}"
    path = toy.write(tmp_path / "m.onnx", text, w=normal(32, 32))
    subject = OnnxSubject(open_source(path))
    quiet = normal(200, 32, scale=100).astype(subject.signature.inputs[0].dtype)
    recipe = Recipe("int8", "onnxruntime", rewrites=[{"name": "int8"}], lossy=True, calibrated=True)
    evidence = SimpleNamespace(searchable=SimpleNamespace(feeds=toy.calls({"x": quiet})))
    route = route_for(recipe, path.name, subject, evidence, None)
    assert route.out_of_bounds({"x": quiet}) is None and route.out_of_bounds({"x": quiet + quiet}) == "x"


def test_a_few_shapes_among_the_samples_do_not_vouch_for_all_others(tmp_path):
    """Graph optimisation believes a stale shape of one row, which gives the right answer for two rows as well."""
    text = """(float[n, 4] x) => (float[n, 4] y) <float[1, 4] r> {
        r = Relu(x) s = Shape(r) rows = Gather(s, zero) thirds = Div(rows, three)
        count = Cast<to=1>(thirds) y = Add(r, count) }"""
    path = toy.write(tmp_path / "m.onnx", text, zero=0, three=3)
    model = hotlap.tune(path, [normal(1, 4), normal(2, 4)], budget=0.01)
    assert model(np.ones((3, 4))).tolist() == [[2] * 4] * 3


def test_samples_of_several_ranks_can_be_resized(tmp_path):
    signature = open_source(toy.write(tmp_path / "m.onnx", "(float[] x) => (float[] y) { y = Relu(x) }")).signature
    ways = other_sizes(signature, [{"x": normal(4, 8)}, {"x": normal(4)}], 2)
    assert [[feed["x"].shape for feed in changes[0]] for changes in ways.values()] == [[(3, 8)], [(4, 6)]]

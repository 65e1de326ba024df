"""Calls that a winner was never shown, and where they go."""

import numpy as np
import toy
from toy import normal

import hotlap
from hotlap.model.onnx_file import read_onnx
from hotlap.model.reshaped import at_size


def test_a_few_shapes_among_the_samples_do_not_vouch_for_all_others(tmp_path):
    """Graph optimisation believes a stale shape of one row, which gives the right answer for two rows as well."""
    text = """(float[n, 4] x) => (float[n, 4] y) <float[1, 4] r> {
        r = Relu(x) s = Shape(r) rows = Gather(s, zero) thirds = Div(rows, three)
        count = Cast<to=1>(thirds) y = Add(r, count) }"""
    path = toy.write(tmp_path / "m.onnx", text, zero=0, three=3)
    model = hotlap.tune(path, [normal(1, 4), normal(2, 4)], budget=0.01)
    assert model(np.ones((3, 4))).tolist() == [[2] * 4] * 3


def test_samples_of_several_ranks_can_be_resized(tmp_path):
    signature = read_onnx(toy.write(tmp_path / "m.onnx", "(float[] x) => (float[] y) { y = Relu(x) }")).signature
    (way,) = at_size(signature, [{"x": normal(4, 8)}, {"x": normal(4)}], "axis 1 of size 8", 6, 2)
    assert [feed["x"].shape for feed in way] == [(4, 6)]

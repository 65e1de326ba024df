"""What a search holds out, reports and remembers."""

import logging
import os
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import toy
from toy import normal

import hotlap
from hotlap.backends.recipe import Recipe
from hotlap.model.onnx_file import read_onnx
from hotlap.model.reshaped import is_batch
from hotlap.model.unlike import with_round_extremes
from hotlap.search.split import SampleSet, _roles
from hotlap.search.strategy import _climb


def statuses(report):
    return {trial["recipe"]: trial["status"] for trial in report["trials"]}


def test_near_copies_are_held_out_together():
    subjects = np.random.default_rng(0).permutation(np.repeat(np.arange(9), 7))
    rows = normal(9, 64)[subjects] + normal(63, 64, seed=1, scale=0.1)
    roles = np.array(_roles(SampleSet(toy.calls({"x": rows}), [[row] for row in rows])))
    held, others = set(subjects[roles == "h"]), set(subjects[roles != "h"])
    assert len(held) == 3 and not held & others


def test_calibration_sees_no_features_exact_extremes(tmp_path):
    rows = normal(20, 32) * np.geomspace(1, 1e5, 32, dtype=np.float32)
    feeds = with_round_extremes(read_onnx(toy.mlp(tmp_path / "m.onnx")).signature, toy.calls({"x": rows}))
    seen, span = np.concatenate([feed["x"] for feed in feeds]), np.ptp(rows, axis=0)
    for growth in (seen.max(0) - rows.max(0), rows.min(0) - seen.min(0)):
        assert (growth > 0).all() and (growth < span / 16).all()
    assert (seen != rows).sum() == 2 * 32


def test_a_batch_is_known_though_a_vector_of_ids_comes_first(tmp_path):
    text = "(int64[b] id, float[b, 4] x) => (float[b, 4] y) { e = Gather(w, id) y = Add(e, x) }"
    signature = read_onnx(toy.write(tmp_path / "m.onnx", text, w=normal(5, 4))).signature
    assert is_batch(signature, [("id", 0), ("x", 0)]) and not is_batch(signature, [("id", 0)])


def test_variations_whose_names_end_alike_are_each_tried():
    leader, tried = Recipe("leader", "any"), []

    def attempt(recipe):
        tried.append(recipe.options)
        return SimpleNamespace(passes=lambda _: False)

    def vary(recipe, _):
        return [recipe.varied(f"{name}, graph", {name: True}) for name in ("layout", "half")]

    session = SimpleNamespace(source=SimpleNamespace(vary=vary), tolerance=0.01, attempt=attempt)
    _climb(session, None, SimpleNamespace(recipe=leader))
    assert tried == [{"layout": True}, {"half": True}]


def test_of_millions_of_rows_a_part_is_read_and_the_notes_reach_python(tmp_path, caplog):
    np.save(tmp_path / "rows.npy", normal(2_000_000, 4))
    with caplog.at_level(logging.WARNING, "hotlap"):
        hotlap.tune(toy.relu(tmp_path / "m.onnx"), tmp_path / "rows.npy", budget=0.01)
    assert "Read 10,000 of the 2,000,000 samples" in caplog.text


def test_a_voice_is_checked_with_its_noise_scaled_to_zero(tmp_path):
    text = """(float[1, 8] x, float[3] scales) => (float[1, 8] y) {
        drawn = RandomNormalLike(x) scale = Gather(scales, first) noise = Mul(drawn, scale)
        speed = Gather(scales, second) clean = Mul(x, speed) y = Add(clean, noise) }"""
    feeds = [{"x": normal(1, 8, seed=seed), "scales": np.float32([0.6, 1, 0.8])} for seed in range(4)]
    model = hotlap.tune(toy.write(tmp_path / "m.onnx", text, first=0, second=1), feeds, budget=0.01)
    assert model.report["error"] < 1e-6 and not model.report["unverifiable"]
    assert (model(**feeds[0]) != model(**feeds[0])).all()


def test_a_branchs_external_weights_open_from_the_cache(tmp_path):
    text = """(float[1, 32] x, bool c) => (float[1, 32] y) { y = If(c) <
        then_branch = a () => (float[1, 32] p) { p = MatMul(x, w) },
        else_branch = b () => (float[1, 32] q) { q = Neg(x) }> }"""
    proto, x = onnx.load(toy.write(tmp_path / "m.onnx", text, w=np.eye(32, dtype=np.float32))), normal(1, 32)
    proto.graph.node[0].attribute[0].g.initializer.append(proto.graph.initializer.pop())
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    model = hotlap.tune(tmp_path / "m.onnx", {"x": x, "c": np.array(True)}, budget=0.01)
    assert (model(x, True) == x).all() and (hotlap.load(model.report["plan"])(x, False) == -x).all()


@pytest.mark.slow
def test_a_runtime_that_was_repaired_is_tried_again(tmp_path):
    (tmp_path / "broken" / "openvino").mkdir(parents=True)
    (tmp_path / "broken" / "openvino" / "__init__.py").write_text("raise ImportError('libtbb.so.12 is missing')")
    path = toy.relu(tmp_path / "m.onnx")
    broken = toy.cli_json("tune", path, env={**os.environ, "PYTHONPATH": str(tmp_path / "broken")})
    repaired = toy.cli_json("tune", path)
    assert (statuses(broken)["openvino fp32"], statuses(repaired)["openvino fp32"]) == ("unavailable", "ok")
    assert not repaired["cached"] and toy.cli_json("tune", path)["cached"]

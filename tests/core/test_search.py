"""Whole searches. None asserts a time: where a winner is needed, it has many times less work to do."""

import json
import os
import random
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
import toy
from toy import normal

import hotlap
from hotlap.errors import InputError


def trials(report):
    return {trial["recipe"]: trial for trial in report["trials"]}


def test_a_single_relu_gives_a_usable_plan(tmp_path):
    done = toy.cli("tune", toy.relu(tmp_path / "[red]m.onnx"), "-o", tmp_path / "m.lap")
    assert done.returncode == 0 and "[red]m.onnx: nothing faster" in done.stdout and "hotlap.load(" in done.stdout
    assert hotlap.load(tmp_path / "m.lap")([[-1, 2, 3, 4]]).tolist() == [[0, 2, 3, 4]]


def test_a_backend_with_wrong_integers_is_rejected(tmp_path):
    path = toy.write(tmp_path / "m.onnx", "(int64[2] x) => (int64[2] y) { y = Mod(x, k) }", k=13)
    x = np.array([1234567891, 1999999993])
    model = hotlap.tune(path, x)
    assert model(x).tolist() == [11, 4]
    assert trials(model.report)["openvino fp32"]["status"] == "inaccurate"
    assert any("Thin evidence" in note for note in model.report["notes"])


def test_a_sample_at_fault_is_blamed_and_leaves_nothing(tmp_path, cache):
    path = toy.write(tmp_path / "m.onnx", "(int64[n] k) => (float[n, 2] y) { y = Gather(w, k) }", w=normal(5, 2))
    with pytest.raises(InputError, match=r"fails on sample 1.*out of data bounds"):
        hotlap.tune(path, [np.array([1]), np.array([9])])
    assert not [entry for entry in (cache / "studies").iterdir() if entry.is_dir()]


def test_a_random_output_is_unverifiable_and_the_other_is_checked(tmp_path):
    text = "(float[1, 8] x) => (float[1, 8] noise, float[1, 8] y) { noise = RandomUniformLike(x) y = Relu(x) }"
    report = hotlap.tune(toy.write(tmp_path / "m.onnx", text), budget=0.01).report
    assert report["unverifiable"] == ["noise"] and [output["name"] for output in report["outputs"]] == ["y"]
    assert not report["complete"] and any("cut short" in note for note in report["notes"])


@pytest.mark.slow
def test_zipmap_is_tuned_with_the_backend_that_can(tmp_path):
    text = """(float[n, 32] x) => (seq(map(int64, float)) y) {
        s = MatMul(x, w) p = Softmax(s) y = ai.onnx.ml.ZipMap<classlabels_int64s=[3, 4, 5, 6, 7, 8, 9, 10]>(p) }"""
    path, samples = toy.write(tmp_path / "m.onnx", text, w=normal(32, 8)), toy.calls({"x": normal(24, 32)})
    model = hotlap.tune(path, samples)
    assert model(**samples[0])[0] == pytest.approx(toy.reference(path, samples)[0][0][0], abs=0.02)
    assert not [trial for trial in model.report["trials"] if trial["status"] == "failed"]
    assert trials(model.report)["ort, cleaned graph"]["status"] == "ok"


@pytest.mark.slow
def test_int8_that_loses_small_scores_is_not_chosen(tmp_path):
    text = """(float[1, 2048] x) => (float[1, 8] y) {
        a = MatMul(x, w1) h = MatMul(a, w2) s = Sigmoid(h) big = Mul(s, k) y = Concat<axis=1>(big, s) }"""
    weights = {"w1": normal(2048, 2048, scale=0.02), "w2": normal(2048, 4, scale=0.02), "k": np.float32(640)}
    path, feeds = toy.write(tmp_path / "m.onnx", text, **weights), toy.calls({"x": normal(64, 2048)})
    model = hotlap.tune(path, feeds[:48], tolerance=0.05)
    want = np.concatenate([outputs[0] for outputs in toy.reference(path, feeds[48:])])
    np.testing.assert_allclose(np.concatenate([model(**feed) for feed in feeds[48:]])[:, 4:], want[:, 4:], atol=0.05)


@pytest.mark.slow
def test_mixing_keeps_only_the_sensitive_layer_in_float(tmp_path):
    """The first layer's two halves nearly cancel, which magnifies its rounding errors fifty times."""
    half = normal(256, 64, scale=0.06)
    text = """(float[n, 256] x) => (float[n, 512] y) {
        both = MatMul(x, w0) p, q = Split<axis=1>(both) d = Sub(p, q) wide = MatMul(d, w1) h = Tanh(wide)
        heavy = MatMul(h, w2) y = MatMul(heavy, w3) }"""
    weights = {
        "w0": np.hstack([50 * half + normal(256, 64, seed=1, scale=0.06), 50 * half]),
        "w1": normal(64, 2048, scale=0.1),
    }
    path = toy.write(tmp_path / "m.onnx", text, w2=normal(2048, 2048, scale=0.03), w3=normal(2048, 512), **weights)
    feeds = [{"x": normal(32, 256, seed=seed)} for seed in range(56)]
    model = hotlap.tune(path, feeds[:48], tolerance=0.05, without="native")  # whose int16 would need no mix
    mixes = [t for t in model.report["trials"] if "in fp32" in t["recipe"] and t["status"] == "ok"]
    assert trials(model.report)["ort fitted int8"]["status"] == "inaccurate"
    assert any("1 in fp32" in trial["recipe"] for trial in mixes)
    assert toy.error(toy.reference(path, feeds[48:]), [model.run(None, feed) for feed in feeds[48:]]) < 0.05
    assert model.report["layers"]["fp32"] == ["both"]
    wild = {"x": 100 * feeds[0]["x"]}  # far outside what was calibrated on
    assert toy.error(toy.reference(path, [wild]), [model.run(None, wild)]) < 1e-3


@pytest.mark.slow
def test_for_throughput_a_small_model_is_batched(tmp_path):
    path, feeds = toy.mlp(tmp_path / "m.onnx", 256), toy.calls({"x": normal(4, 32)})
    model = hotlap.tune(path, feeds, goal="throughput")
    assert toy.error(toy.reference(path, feeds), [model.run(None, feed) for feed in feeds]) < 0.01
    assert model.report["throughput"]["batch"] > 1


@pytest.mark.slow
def test_a_trials_memory_is_that_of_its_own_process(tmp_path):
    """What the goal then chooses is in test_replay.py."""
    path, ballast = toy.mlp(tmp_path / "m.onnx", 1 << 18), np.ones(1 << 30, np.uint8)
    report = hotlap.tune(path, goal="memory", budget=1).report
    assert path.stat().st_size < report["baseline"]["memory_bytes"] < ballast.nbytes


@pytest.fixture
def misbehaving(tmp_path, monkeypatch):
    """A model, samples for it, and the backend of tests/misbehaving.py installed."""
    info = tmp_path / "site" / "misbehaving-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: misbehaving\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[hotlap.backends]\nmisbehaving = misbehaving\n")
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setenv("TEST_POISON", "nan")
    return toy.mlp(tmp_path / "m.onnx", 16384), toy.calls({"x": normal(24, 32)})


def test_a_crash_is_one_trial_and_other_sizes_take_a_checked_path(misbehaving, monkeypatch):
    path, feeds = misbehaving
    monkeypatch.setenv("TEST_FAULTS", "abort one_size")
    model = hotlap.tune(path, feeds[:4])
    assert trials(model.report)["abort"]["status"] == "failed"
    assert model.report["winner"]["recipe"] == "one_size"
    others = [{"x": normal(rows, 32)} for rows in (1, 2, 5)]
    assert toy.error(toy.reference(path, others), [model.run(None, feed) for feed in others]) < 1e-5


@pytest.mark.slow
def test_a_winner_that_fails_on_held_out_samples_is_dropped(misbehaving, monkeypatch):
    path, feeds = misbehaving
    order = list(range(len(feeds)))
    random.Random(0).shuffle(order)  # the split's own order, whose first sample is held out
    monkeypatch.setenv("TEST_POISON", repr(float(feeds[order[0]]["x"][0, 0])))
    monkeypatch.setenv("TEST_FAULTS", "hang poisoned")
    monkeypatch.setenv("HOTLAP_TRIAL_SECONDS", "10")
    model = hotlap.tune(path, feeds, tolerance=1e-4)
    found = trials(model.report)
    assert found["hang"]["status"] == "timeout"
    assert found["poisoned"]["status"] == "inaccurate" and "held-out" in found["poisoned"]["reason"]
    assert toy.error(toy.reference(path, feeds), [model.run(None, feed) for feed in feeds]) < 1e-4


@pytest.mark.slow
def test_a_lossy_winner_whose_error_sits_in_one_held_out_sample_is_dropped(misbehaving, monkeypatch):
    path, feeds = misbehaving
    order = list(range(len(feeds)))
    random.Random(0).shuffle(order)
    held_out = np.array(toy.reference(path, [feeds[at] for at in order[::3]]))
    offset = 0.009 * np.linalg.norm(held_out) / np.sqrt(held_out[0].size)  # just within the tolerance there
    monkeypatch.setenv("TEST_POISON", repr(float(feeds[order[0]]["x"][0, 0])))
    monkeypatch.setenv("TEST_OFFSET", repr(float(offset)))
    monkeypatch.setenv("TEST_FAULTS", "borderline")
    found = trials(hotlap.tune(path, feeds, tolerance=0.01).report)["borderline"]
    assert found["status"] == "inaccurate" and "varies so much by sample" in found["reason"]


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("how", ["SIGINT", pytest.param("SIGKILL", marks=pytest.mark.slow)])
def test_an_interrupted_search_is_never_served_as_finished_and_resumes(tmp_path, how):
    path = toy.mlp(tmp_path / "m.onnx")
    command = [sys.executable, "-m", "hotlap", "tune", path, "--json"]

    def hear_ctrl_c():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts deaf to it

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=hear_ctrl_c) as process:
        next(line for line in process.stderr if b"openvino fp32" in line)
        process.send_signal(getattr(signal, how))
        output = process.communicate()[0]
    if how == "SIGINT":
        first = json.loads(output)
        assert process.returncode == 0 and not first["complete"]
        assert hotlap.load(first["plan"])(normal(1, 32)).shape == (1, 10)
    second = toy.cli_json("tune", path)
    assert not second["cached"] and second["complete"] and second["resumed_trials"] >= 2


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity") or os.cpu_count() < 2, reason="needs cores to give up")
def test_linked_external_weights_on_one_core(tmp_path):
    """Laid out as the Hugging Face cache is: both files are links into a folder of blobs."""
    path, blobs = toy.mlp(tmp_path / "m.onnx"), tmp_path / "blobs"
    feeds = toy.calls({"x": normal(2, 32)})
    expected = toy.reference(path, feeds)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="m.data")
    blobs.mkdir()
    for number, file in enumerate((path, tmp_path / "m.data")):
        file.rename(blobs / str(number))
        file.symlink_to(f"blobs/{number}")
    assert toy.error(expected, [hotlap.load(path).run(None, feed) for feed in feeds]) < 1e-5
    core = {min(os.sched_getaffinity(0))}
    report = toy.cli_json("tune", path, "-o", tmp_path / "m.lap", preexec_fn=lambda: os.sched_setaffinity(0, core))
    assert report["machine"]["cores"] == 1 and not toy.spoilt(report)
    assert not toy.cli_json("tune", path, "--budget", 0.01)["resumed_trials"]
    blobs.rename(tmp_path / "gone")
    assert toy.error(expected, [hotlap.load(tmp_path / "m.lap").run(None, feed) for feed in feeds]) < 1e-5


def test_a_baseline_that_is_wrong_at_other_sizes_does_not_answer_for_them(tmp_path):
    """A shape left over from before the batch axis was made dynamic, which graph optimisation believes."""
    text = """(float[n, 4] x) => (float[n, 4] y) <float[1, 4] r> {
        r = Relu(x) s = Shape(r) rows = Gather(s, zero) count = Cast<to=1>(rows) y = Div(r, count) }"""
    model = hotlap.tune(toy.write(tmp_path / "m.onnx", text, zero=0), budget=0.01)
    assert model(np.full((3, 4), 3)).tolist() == [[1] * 4] * 3
    assert any("baseline is wrong" in note for note in model.report["notes"])

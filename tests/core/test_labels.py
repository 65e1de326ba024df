"""Tuning with labels. Where a decision is tested, times come from a script and answers are real."""

import importlib
import json
import re

import numpy as np
import pytest
import toy
from core.test_replay import Scripted
from manual.pages import install_example_backend

import hotlap
from hotlap.backends.recipe import Recipe
from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.measure.objective import LabelObjective
from hotlap.model.labels import Labels
from hotlap.model.samples import read_samples
from hotlap.report.page.tuning import tuning_page
from hotlap.search import run
from hotlap.sources.request import Progress, Request

ROWS = toy.normal(1200, 32)


def answers(path, rows):
    return toy.reference(path, [{"x": rows}])[0][0].argmax(1)


@pytest.fixture
def backend(tmp_path, monkeypatch):
    return importlib.import_module(install_example_backend(tmp_path / "site", monkeypatch))


@pytest.fixture
def splits(monkeypatch):
    made, real = [], run.split_samples
    monkeypatch.setattr(run, "split_samples", lambda *arguments: made.append(real(*arguments)) or made[-1])
    return made


def cancelling(path, size, second_output=False):
    """The first layer's halves nearly cancel, so that fp16 weights give it an error of about `size` / 3,500."""
    text = f"""(float[n, 32] x) => (float[n, 64] y{", float[n, 16] d" * second_output}) {{
        both = MatMul(x, w0) p, q = Split<axis=1>(both) d = Sub(p, q) y = MatMul(d, w1) }}"""
    half = size * toy.normal(32, 16)
    return toy.write(path, text, w0=np.hstack([half + toy.normal(32, 16, seed=1), half]), w1=toy.normal(16, 64))


def tune(path, rows, labels, recipes=(), script=None, batch=None, **request):
    source = Scripted(path, script or {}, {})
    source.propose, source.vary = lambda scene: list(recipes), lambda recipe, scene: []
    samples = read_samples(rows, source.signature, batch=batch, labels=labels)
    tuned = run.search(source, samples, Request(**request), Progress(), started=0.0)
    return tuned, tuned.plan.report


def in_fp16(path, backend, labels=None, **request):
    name = backend.FP16.name
    labels = answers(path, ROWS) if labels is None else labels
    return tune(path, ROWS, labels, [backend.FP16], {name: 2, f"{name}, 1 in fp32": 4}, **request)


def test_a_drop_admits_what_the_tolerance_forbids_and_is_the_loaded_plans(tmp_path, backend, splits):
    path = cancelling(tmp_path / "m.onnx", 60)
    labels = np.where(np.arange(len(ROWS)) % 7, answers(path, ROWS), 0)
    tuned, report = in_fp16(path, backend, labels, max_drop=4)
    assert report["winner"]["recipe"] == backend.FP16.name and report["error"] > 0.01
    assert (report["tolerance"], report["max_drop"], report["fast_route_share"] > 0.9) == (None, 4, True)

    label_of = {row.tobytes(): label for row, label in zip(ROWS, labels, strict=True)}
    held_out, model = splits[0].held_out.feeds, tuned.open(DeviceRequest())
    truth = [label_of[feed["x"].tobytes()] for feed in held_out]
    source = 100 * np.mean(answers(path, np.vstack([feed["x"] for feed in held_out])) == truth)
    ours = 100 * np.mean(np.equal([model.run(None, feed)[0].argmax() for feed in held_out], truth))
    low, high = report["accuracy"].pop("drop_interval")
    assert report["accuracy"] == pytest.approx({"source": source, "tuned": ours, "drop": source - ours})
    assert low < source - ours < high <= 4 and source > ours and report["samples"]["labels"] == len(truth)
    report["accuracy"]["drop_interval"] = [low, high]
    assert f"{source:.2f}% → {ours:.2f}%" in tuning_page(report) and "max drop 4" in tuning_page(report)


@pytest.mark.parametrize(
    "request_", [{}, {"max_drop": 4, "tolerance": 0.015}, {"max_drop": 4, "metric": "top1", "tolerance": 1e-9}]
)
def test_a_tolerance_holds_beside_labels(tmp_path, backend, request_):
    report = in_fp16(cancelling(tmp_path / "m.onnx", 100), backend, **request_)[1]
    assert report["winner"]["recipe"] != backend.FP16.name and report["error"] <= report["tolerance"]


def test_an_output_that_is_no_answer_keeps_the_tolerance(tmp_path, backend):
    report = in_fp16(cancelling(tmp_path / "m.onnx", 100, second_output=True), backend, max_drop=4)[1]
    assert report["winner"]["recipe"].endswith("1 in fp32") and report["tolerance"] == 0.01


@pytest.mark.parametrize("is_foreseen", [True, False])
@pytest.mark.parametrize("tolerance", [None, 0.5])
def test_a_mix_wins_where_all_layers_drop_too_much(tmp_path, backend, monkeypatch, is_foreseen, tolerance):
    if not is_foreseen:
        monkeypatch.setattr(LabelObjective, "_bearable_shift", lambda self, max_drop: 1e9)
    report = in_fp16(cancelling(tmp_path / "m.onnx", 300), backend, max_drop=1, tolerance=tolerance)[1]
    reason = next(trial["reason"] for trial in report["trials"] if trial["recipe"] == backend.FP16.name)
    assert ("moves the answers too far" if is_foreseen else "accuracy drops by") in reason
    assert report["winner"]["recipe"].endswith("1 in fp32") and report["accuracy"]["drop_interval"][1] <= 1
    assert any("was not shown to be within the limit" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda y: np.where(y == y.min(), np.float32("nan"), y), "NaN"),
        (lambda y: y[:, :3], "shape"),
        (lambda y: y * np.float32(0.1), "too far"),
    ],
)
def test_faults_fail_whatever_the_drop(tmp_path, backend, monkeypatch, spoil, reason):
    def build(target, recipe, real=backend.build):
        runner = real(target, recipe)
        return type(runner)(lambda *call: [spoil((outputs := runner.run(*call))[0]), *outputs[1:]])

    monkeypatch.setattr(backend, "build", build)
    path, recipe = toy.mlp(tmp_path / "m.onnx"), Recipe("spoilt", "numpy", lossy=True)
    report = tune(path, ROWS[:200], answers(path, ROWS[:200]), [recipe], {"spoilt": 1}, max_drop=10)[1]
    assert report["baseline_won"] and reason in report["trials"][-1]["reason"]


@pytest.mark.parametrize(("max_drop", "batch"), [(0.5, None), (2, 7), (5, 50), (60, None)])
def test_the_number_of_labels_that_is_asked_for_is_enough(tmp_path, monkeypatch, max_drop, batch):
    for limit in ("_MAX_BYTES", "_SLOW_SECONDS"):  # as for a slow model with large inputs
        monkeypatch.setattr(f"hotlap.search.split.{limit}", 0)
    path = toy.mlp(tmp_path / "m.onnx")

    def with_labels(count):
        return tune(path, ROWS[:count], answers(path, ROWS[:count]), batch=batch, max_drop=max_drop, budget=1)[1]

    with pytest.raises(InputError, match="labelled samples") as refusal:
        with_labels(batch or 20)
    needed = int(re.search(r"needs ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    with pytest.raises(InputError, match=f"needs {needed:,}"):
        with_labels(needed - 1)
    assert with_labels(needed)["accuracy"]["drop_interval"][1] <= max_drop


def test_the_drop_that_is_offered_can_be_shown_and_copies_do_not_count(tmp_path):
    path, rows = toy.mlp(tmp_path / "m.onnx"), np.tile(ROWS[:100], (9, 1))
    with pytest.raises(InputError, match=r"there are 100\. That leaves out 800") as refusal:
        tune(path, rows, answers(path, rows), max_drop=0.5)
    offered = float(re.search(r"can show --max-drop ([\d.]+)\.", str(refusal.value))[1])
    assert tune(path, rows, answers(path, rows), max_drop=offered)[1]["accuracy"]["source"] == 100


def test_every_class_is_held_out_and_searched_on(tmp_path, splits):
    path = toy.write(tmp_path / "m.onnx", "(float[n, 4] x) => (float[n, 4] y) { y = Softmax(x) }")
    labels = np.arange(400) // 100
    tune(path, np.float32(20 * np.eye(4)[labels] + toy.normal(400, 4)), labels)
    for part in (splits[0].held_out, splits[0].calibration):
        assert {feed["x"].argmax() for feed in part.feeds} == {0, 1, 2, 3}


@pytest.mark.parametrize("count", [1, 5, 60])
def test_the_cache_keeps_each_set_of_labels_apart(tmp_path, count):
    path, rows = toy.mlp(tmp_path / "m.onnx"), ROWS[:count]
    right = answers(path, rows)
    assert "accuracy" not in tune(path, rows, None, batch=1)[1]
    wrong = np.roll(np.unique(answers(path, ROWS)), 1)[np.searchsorted(np.unique(answers(path, ROWS)), right)]
    for labels, accuracy, cached in ((right, 100, False), (wrong, 0, False), (right, 100, True))[:: 1 + (count < 8)]:
        tuned, report = tune(path, rows, labels, batch=1)
        assert (report["accuracy"]["source"], tuned.cached) == (accuracy, cached)
        assert any("chance" in note for note in report["notes"]) == (not accuracy)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": 1}, "give --labels"),
        ({"max_drop": 1, "samples": None}, "give --labels"),
        ({"labels": [0], "samples": None}, "Give --samples"),
        *(({"max_drop": bad}, "above 0") for bad in (-1, 0, 101, float("nan"), "1", True)),
        ({"labels": [0] * 9, "on": "ssh://localhost"}, "--labels and --max-drop do not work with --on"),
    ],
)
def test_bad_requests(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        hotlap.tune(toy.mlp(tmp_path / "m.onnx"), **{"samples": ROWS[:9], **options})


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_scikit_learn_classifier_of_digits_from_the_command_line(tmp_path):
    to_onnx = pytest.importorskip("skl2onnx").to_onnx
    from sklearn.datasets import load_digits
    from sklearn.linear_model import LogisticRegression

    pictures, digits = load_digits(return_X_y=True)
    pictures, words = np.float32(pictures / 16), np.array([*"abcdefghij"])[digits]
    model = LogisticRegression().fit(pictures[:300], words[:300])
    (tmp_path / "m.onnx").write_bytes(to_onnx(model, pictures[:1]).SerializeToString())
    np.savez(tmp_path / "s.npz", X=pictures[300:900], y=np.char.upper(words[300:900]))
    line = "tune m.onnx --samples s.npz --labels y --max-drop 1 --budget 5 -o m.lap"
    done = toy.cli(*line.split(), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    accuracy = hotlap.load(tmp_path / "m.lap").report["accuracy"]
    assert accuracy["source"] == pytest.approx(100 * model.score(pictures[300:900], words[300:900]), abs=2)
    assert f"Accuracy {accuracy['source']:.2f}% → " in done.stdout and accuracy["drop_interval"][1] <= 1


def test_no_label_goes_into_a_plan(tmp_path):
    path, names = toy.mlp(tmp_path / "m.onnx"), [f"diagnosis {at}" for at in range(10)]
    labels = Labels([[names[at]] for at in answers(path, ROWS[:99])], names)
    tuned, report = tune(path, ROWS[:99], labels, max_drop=10)
    files = [file for file in tuned.plan.folder.parent.rglob("*") if file.is_file()]
    assert report["accuracy"]["source"] == 100 and "diagnosis" not in json.dumps(report)
    assert files and not any(b"diagnosis" in file.read_bytes() for file in files)

"""One real search, and what can be done with its plan."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import openvino as ov
import pytest
import toy

import hotlap
from hotlap.backends.onnxruntime import BASELINE
from hotlap.errors import InputError
from hotlap.plans.export.folder import export_plan
from hotlap.plans.plan import read_plan
from hotlap.plans.route import Route
from hotlap.system.files import folder_digests

FIXTURES = Path(__file__).parent.parent / "fixtures"
UNSEEN = [*toy.calls(toy.sentences(16, seed=5)), toy.sentences(3, tokens=17)]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    path, samples, plan = toy.first_token(folder / "m.onnx"), folder / "s.npz", folder / "m.lap"
    np.savez(samples, **toy.sentences(48))
    arguments = ["tune", path, "--samples", samples, "--cache-dir", folder / "cache", "--without", "native"]
    report = toy.cli_json(*arguments, "--tolerance", 0.05, "-o", plan)
    return SimpleNamespace(**locals(), expected=toy.reference(path, UNSEEN))


@pytest.fixture
def copy(tuned, tmp_path):
    return shutil.copytree(tuned.plan, tmp_path / "moved é.lap")


def error_of(model, tuned):
    return toy.error(tuned.expected, [model.run(None, feed) for feed in UNSEEN])


def test_the_report(tuned):
    report = tuned.report
    low, high = report["speedup_interval"]
    assert report["schema_version"] == 1 and 1 < low <= report["speedup"] <= high and not report["cached"]
    assert report["error"] <= report["tolerance"] == 0.05 and report["samples"]["held_out"] == 16
    assert report["winner"] in report["trials"] and report["baseline"] in report["trials"]
    assert report["outputs"][0]["top1_total"] == 16
    for trial in report["trials"]:
        assert trial.keys() >= {"recipe", "device", "status", "reason", "latency_ms", "error"}
        assert trial["status"] in ("ok", "inaccurate", "skipped"), trial


def test_a_moved_plan_is_right_on_new_inputs_and_sizes(tuned, copy, caplog):
    assert error_of(hotlap.load(copy), tuned) < 0.05 and not caplog.text


def test_loading_imports_nothing_of_the_search(tuned):
    script = """import sys, hotlap; hotlap.load(sys.argv[1])
print([name for name in sys.modules if name.startswith(("hotlap.search", "onnx.", "torch"))])"""
    assert subprocess.check_output([sys.executable, "-c", script, tuned.plan], text=True).strip() == "[]"


def test_a_plan_holds_no_sample(tuned):
    sample = np.load(tuned.samples)["ids"][0].tobytes()
    assert not any(sample in file.read_bytes() for file in tuned.plan.rglob("*") if file.is_file())


def test_a_plan_holds_each_weight_once(tuned):
    weights = toy.normal(256, 1024, scale=0.05)
    content = b"".join(file.read_bytes() for file in tuned.plan.rglob("*") if file.is_file())
    assert (content.count(weights.tobytes()), content.count(weights.T.tobytes())) == (1, 0)


def test_asking_again_is_cached_and_another_tolerance_reuses_the_trials(tuned):
    again = toy.cli_json(*tuned.arguments, "--tolerance", 0.05)
    assert again["cached"] and again["speedup"] == tuned.report["speedup"]
    strict = toy.cli_json(*tuned.arguments, "--tolerance", 1e-4)
    assert (
        not strict["cached"] and strict["resumed_trials"] >= 5 and error_of(hotlap.load(strict["plan"]), tuned) < 1e-4
    )


def test_changed_weights_or_a_damaged_entry_miss_the_cache(tuned, tmp_path):
    cache = shutil.copytree(tuned.folder / "cache", tmp_path / "copied")
    options = {"tolerance": 0.05, "cache_dir": cache, "budget": 0.01, "without": "native"}
    assert hotlap.tune(tuned.path, tuned.samples, html=tmp_path / "r.html", **options).report["cached"]
    assert tuned.report["winner"]["recipe"] in (tmp_path / "r.html").read_text(encoding="utf-8")
    for file in cache.rglob("model.*"):
        file.write_bytes(file.read_bytes()[:-8] + b"damaged!")
    repaired = hotlap.tune(tuned.path, tuned.samples, **options)
    assert not repaired.report["cached"] and error_of(repaired, tuned) < 0.05
    (Path(repaired.report["plan"]) / "plan.json").write_text("{")
    assert not hotlap.tune(tuned.path, tuned.samples, **options).report["cached"]
    retrained = toy.first_token(tmp_path / "m.onnx", 128)
    assert not hotlap.tune(retrained, tuned.samples, **options).report["resumed_trials"]
    (cache / "studies" / "mine").mkdir()
    assert len(toy.cli_json("cache", "list", "--cache-dir", cache)["entries"]) == 2
    assert toy.cli_json("cache", "prune", "--cache-dir", cache)["removed"] == 0
    assert (
        toy.cli_json("cache", "clear", "--cache-dir", cache)["removed"] == 2 and (cache / "studies" / "mine").exists()
    )


def elsewhere(folder, **changes):
    plan = read_plan(folder)
    replace(plan, machine={**plan.machine, "cpu": "Another CPU"}, **changes).write_manifest()
    return hotlap.load(folder)


def test_on_another_machine_it_checks_itself_and_says_so(tuned, copy, caplog):
    assert error_of(elsewhere(copy), tuned) < 0.05
    assert "Another CPU" in caplog.text and "passed its probes" in caplog.text


def test_a_route_that_fails_its_probes_gives_way_to_the_source(tuned, copy, caplog):
    (copy / "wrong").mkdir()
    toy.first_token(copy / "wrong" / "model.onnx", 16)
    plan = read_plan(copy)
    routes = [Route(replace(BASELINE, name="wrong here"), "wrong/model.onnx"), plan.routes[-1]]
    model = elsewhere(copy, routes=routes, files={**plan.files, **folder_digests(copy, "wrong")})
    assert error_of(model, tuned) < 1e-5 and "'wrong here' is not used" in caplog.text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:500], "cut off"),
        (lambda text: text.replace('"tolerance": 0.05', '"tolerance": 0.5'), "edited"),
        (lambda text: text.replace('"format_version": 2', '"format_version": 99'), "Upgrade hotlap"),
    ],
)
def test_a_damaged_manifest_is_refused(copy, damage, message):
    (copy / "plan.json").write_text(damage((copy / "plan.json").read_text()))
    with pytest.raises(InputError, match=message):
        hotlap.load(copy)


def test_line_endings_and_a_byte_order_mark_are_no_damage(tuned, copy):
    (copy / "plan.json").write_text((copy / "plan.json").read_text(), encoding="utf-8-sig", newline="\r\n")
    assert error_of(hotlap.load(copy), tuned) < 0.05


def test_damaged_weights_and_files_outside_are_refused(copy):
    plan = read_plan(copy)
    graph = plan.routes[0].model
    own = (name for name in plan.files if graph.partition("/")[0] in name and name != graph)
    weights = copy / next(own, plan.routes[-1].model)
    weights.write_bytes((~np.fromfile(weights, np.uint8)).tobytes())
    with pytest.raises(InputError, match="has changed"):
        hotlap.load(copy)
    replace(plan, files={**plan.files, "../other.onnx": ""}).write_manifest()
    with pytest.raises(InputError, match="not its own"):
        hotlap.load(copy)


def test_saving_replaces_only_an_earlier_plan(tuned, copy, tmp_path):
    model = hotlap.load(tuned.plan)
    assert model.save(copy) == copy and hotlap.load(copy).save(copy) == copy
    (copy / "notes.txt").write_text("mine")
    for taken in (copy, copy / "notes.txt", tmp_path):
        with pytest.raises(InputError, match="hoose another name"):
            model.save(taken)
    assert (copy / "notes.txt").read_text() == "mine"
    assert error_of(hotlap.load(hotlap.load(tuned.path).save(tmp_path / "untuned.lap")), tuned) < 1e-5


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_an_export_runs_without_hotlap(tuned, copy, tmp_path, backend):
    plan = read_plan(copy)
    if plan.routes[0].recipe.backend != backend:
        other = toy.OPENVINO if backend == "openvino" else BASELINE
        replace(plan, routes=[Route(other, plan.routes[-1].model), plan.routes[-1]]).write_manifest()
    out = tmp_path / "out"
    export_plan(copy, out)
    toy.cli_json("export", copy, "-o", out)
    shutil.rmtree(copy)
    settings = json.loads((out / "settings.json").read_text())
    if settings["runtime"] == "openvino":
        compiled = ov.Core().compile_model(out / settings["model"], settings["device"], settings["properties"])
        outputs = [[compiled(feed)[0]] for feed in UNSEEN]
    else:
        session = ort.InferenceSession(out / settings["model"])
        outputs = [session.run(None, feed) for feed in UNSEEN]
    assert settings["runtime"] == backend and toy.error(tuned.expected, outputs) < 0.05
    with pytest.raises(InputError, match="left alone"):
        export_plan(tuned.plan, tuned.folder)


@pytest.mark.parametrize("plan", sorted(FIXTURES.glob("version-*.lap")), ids=lambda path: path.name)
def test_plans_of_every_released_format_open(plan):
    model = hotlap.load(plan)
    expected = toy.reference(plan / "source" / "model.onnx", UNSEEN)
    assert "<hotlap.Model: ort fitted int8" in repr(model)
    assert toy.error(expected, [model.run(None, feed) for feed in UNSEEN]) < 0.05


@pytest.mark.parametrize("length", [1, 32, 128])
def test_a_mask_of_another_length_than_the_ids_gets_the_sources_answer_or_its_error(tuned, length):
    """The winner cuts both to the mask's last token."""
    feed = {"ids": np.arange(64)[None] % 50, "mask": (np.arange(length) < 14)[None].astype(np.int64)}
    model, source = hotlap.load(tuned.plan), tuned.plan / "source" / "model.onnx"
    assert {"name": "trim"} in read_plan(tuned.plan).routes[0].recipe.rewrites
    if length == 1:  # it broadcasts
        assert toy.error(toy.reference(source, [feed]), [model.run(None, feed)]) < 1e-5
    else:
        with pytest.raises(InputError, match="broadcast"):
            model.run(None, feed)


def test_so_does_one_in_a_released_plan_and_its_export_raises(tmp_path):
    feed = {"ids": np.ones((1, 64), np.int64), "mask": (np.arange(32) < 14)[None].astype(np.int64)}
    with pytest.raises(InputError, match="broadcast"):
        hotlap.load(FIXTURES / "version-1.lap").run(None, feed)
    export_plan(FIXTURES / "version-1.lap", tmp_path / "out")
    with pytest.raises(Exception, match="checked only for the shapes"):
        toy.reference(tmp_path / "out" / "model.onnx", [feed])


def test_damage_to_a_route_that_is_built_later_shows_at_load(tmp_path):
    plan = shutil.copytree(FIXTURES / "version-1.lap", tmp_path / "m.lap")
    with (plan / "source" / "model.onnx").open("ab") as file:
        file.write(b"0")
    with pytest.raises(InputError, match=r"source/model\.onnx has changed"):
        hotlap.load(plan)

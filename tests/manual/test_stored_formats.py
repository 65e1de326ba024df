"""Files as each release wrote them. They are never made again: every later release must read them."""

import json
import os
import pickle
import shutil
import sys

import numpy as np
import pytest
import toy
from manual.pages import ROOT

import hotlap
from hotlap.analysis.baseline import read_baseline
from hotlap.hardware.cpu import cpu_info
from hotlap.kernels import Predictor
from hotlap.kernels.tables.read import read_timings
from hotlap.plans.export.folder import export_plan

FIXTURES = ROOT / "tests" / "fixtures"


def test_a_plan_from_a_module():
    """Plans from ONNX files are opened beside the other tests of plans."""
    torch = pytest.importorskip("torch")
    model = hotlap.load(FIXTURES / "module" / "version-1.lap")
    result = model(torch.tensor([[1.0, 2.0], [0.0, -1.0], [3.0, 0.0]]))
    assert result.tolist() == [[8.5], [-2.5], [6.5]]  # 2·x₀ + 3·x₁ + 0.5


def test_a_plan_that_pytorch_won():
    torch = pytest.importorskip("torch")
    module = torch.nn.Conv2d(2, 1, 1).eval()
    module.load_state_dict({"weight": torch.tensor([2.0, 3.0]).reshape(1, 2, 1, 1), "bias": torch.tensor([0.5])})
    model = hotlap.load(FIXTURES / "module" / "version-1-pytorch.lap", module=module)
    assert model(torch.ones(1, 2, 2, 2)).flatten().tolist() == [5.5] * 4
    assert model.calls["torch eager, channels last"] == 1


def test_a_plan_that_executorch_won():
    pytest.importorskip("executorch")
    model = hotlap.load(FIXTURES / "executorch-1.lap")
    assert model(np.float32([[1, 2]])).tolist() == [[8.5]] and model.calls == {"executorch portable fp32": 1}


def test_a_plan_that_a_provider_won(tmp_path):
    pytest.importorskip("onnxruntime_ep_webgpu")
    np.savez(tmp_path / "x.npz", x=np.float32([[1, 2], [0, -1]]))
    files = ("--samples", tmp_path / "x.npz", "-o", tmp_path / "y.npz")
    environment = {**os.environ, "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}
    toy.cli_json("run", FIXTURES / "provider-1.lap", "--provider", "webgpu", *files, env=environment)
    assert np.load(tmp_path / "y.npz")["y"].tolist() == [[8.5], [-2.5]]


def test_exported_settings_keep_their_keys_and_their_folder_can_be_replaced(tmp_path):
    folder = shutil.copytree(FIXTURES / "export-1", tmp_path / "app")
    then = json.loads((folder / "settings.json").read_bytes())
    export_plan(FIXTURES / "nncf" / "weights.lap", folder)
    now = json.loads((folder / "settings.json").read_bytes())
    assert then["checked_for"].items() <= now["checked_for"].items()
    assert now["properties"].keys() == {*then["properties"], "SNIPPETS_MODE"}
    assert all(now[key] == value for key, value in then.items() if key not in ("checked_for", "properties"))


@pytest.mark.parametrize(("name", "recipe"), [("weights", "int8 groups of 32"), ("static", "nncf static int8")])
def test_a_plan_that_nncf_quantised(name, recipe, monkeypatch):
    monkeypatch.setitem(sys.modules, "nncf", None)
    monkeypatch.setattr("platform.system", lambda: "Another")  # so that it checks itself first
    plan, feed = FIXTURES / "nncf" / f"{name}.lap", {"x": toy.normal(1, 32)}
    model = hotlap.load(plan)
    if name == "static" and not cpu_info().has_int8_dot_product:
        assert "would saturate" in model.report["notes"][-1] and model.report["winner"]["recipe"] == "ort default"
        return
    assert (
        1e-4
        < toy.error(toy.reference(plan / "source" / "model.onnx", [feed]), [model.run(None, feed)])
        < model.report["tolerance"]
    )
    assert model.calls[f"openvino {recipe}"] == 1 and "nncf 3" not in model.report["notes"][-1]


@pytest.mark.parametrize("path", sorted((FIXTURES / "pickles").iterdir()), ids=lambda path: path.name)
def test_a_pickled_model(path):
    model = pickle.loads(path.read_bytes())
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert each(np.float32([[1, 2], [0, -1]])).tolist() == [[8.5], [-2.5]]


def test_a_kernel_model():
    ranking = Predictor(FIXTURES / "kernel-model-1").rank_kernels({"m": 128, "n": 512, "k": 512})
    expected = {"tile_m=16": 20.2, "tile_m=64": 18.15, "tile_m=32": 15.0}
    assert {name.split(",")[0]: tflops for name, tflops in ranking} == pytest.approx(expected, rel=1e-3)


def test_a_table_from_collect():
    timings = read_timings(FIXTURES / "kernel-timings.csv")
    assert (len(timings), len(timings.starts)) == (24, 8)
    assert timings.vendor_ms is not None and "tile_m" in timings.config and "hw_num_cus" in timings.problem


def test_the_records_of_autotune():
    timings = read_timings(FIXTURES / "kernel-records-1.jsonl")
    assert (timings.problem, timings.config) == (["m", "n", "k"], ["block_m"])
    assert timings.efficiency.tolist() == [1, 0.5, 1, 0]


def test_a_benchmark():
    baseline = read_baseline(FIXTURES / "benchmark-1.json")
    baseline.check_load(None, 1, None)
    assert baseline.machine["arch"] == "x86_64" and baseline.unmatched[0]["model"] == "model.onnx"

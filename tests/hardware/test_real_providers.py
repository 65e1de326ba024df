"""The providers that run without an accelerator. .ci/install-providers installs them."""

import importlib.util
import json
import multiprocessing
import os
import platform
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import toy
from hardware import graphs, scenarios

from hotlap.errors import DeviceError
from hotlap.hardware import vulkan
from hotlap.hardware.cpu import cpu_info
from hotlap.hardware.detect import detect
from hotlap.rewrites import fp16, qdq

SOFTWARE_ADAPTER = {"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}
BESIDE = Path(sys.prefix, "providers")


def in_a_child(settings, *, environment=(), beside=None):
    """A plugin cannot be unloaded and hangs a later fork, so each gets a process of its own."""
    if beside and not (BESIDE / beside).is_dir():
        pytest.skip(f"{beside} is not installed; run .ci/install-providers")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in dict(environment).items():
                patch.setenv(name, value)
            if beside:
                patch.syspath_prepend(BESIDE / beside)
            pool.submit(int).result()

        def call(scenario, path, *arguments, **more):
            every = {**settings, "cache_dir": path.parent / "cache", **more}
            return pool.submit(scenario, path, *arguments, every).result()

        yield call


def require_webgpu():
    if not importlib.util.find_spec("onnxruntime_ep_webgpu"):
        pytest.skip("the WebGPU plugin is not installed; run .ci/install-providers")
    if sys.platform == "linux" and not vulkan.adapters():
        pytest.skip("there is no Vulkan driver; run .ci/install-providers")


@pytest.fixture(scope="module")
def webgpu(tmp_path_factory):
    require_webgpu()
    for call in in_a_child({"provider": "webgpu"}, environment=SOFTWARE_ADAPTER):
        try:
            call(scenarios.load, graphs.dense(tmp_path_factory.mktemp("webgpu") / "m.onnx"), graphs.feed())
        except DeviceError as error:
            if "No supported adapters" not in str(error):
                raise
            pytest.skip("this Mesa is too old for WebGPU; run .ci/install-providers")
        yield call


@pytest.fixture(scope="module")
def qnn():
    if platform.machine() != "x86_64":
        pytest.skip("the simulator is for x86-64")
    yield from in_a_child({"provider": "qnn", "device": "cpu"}, beside="onnxruntime-qnn")


@pytest.fixture(scope="module", params=["plugin", "built in", "native"])
def openvino(request):
    if request.param == "plugin":
        if not importlib.util.find_spec("onnxruntime_ep_openvino") or "Intel" not in cpu_info().name:
            pytest.skip("needs the OpenVINO plugin, which accepts only Intel's CPUs")
    elif request.param == "native":
        pytest.importorskip("openvino")
    settings = {"provider": "openvino-native" if request.param == "native" else "openvino", "device": "cpu"}
    for call in in_a_child(settings, beside="onnxruntime-openvino" if request.param == "built in" else None):
        call.form = request.param
        yield call


def test_webgpu_partial_fallback_is_counted_timed_and_named(webgpu, tmp_path):
    report = webgpu(scenarios.load, graphs.mostly_dense(tmp_path / "m.onnx"), graphs.feed())
    on_device, on_cpu = report["placement"]["providers"]
    assert (on_device["name"], on_device["nodes"], on_cpu["nodes"]) == ("WebGpuExecutionProvider", 3, 1)
    assert report["placement"]["fell_back"] == {"Softsign": 1}
    timed = {(entry["operator"], entry["count"]) for entry in report["placement"]["operator_times"]}
    assert ("Softsign", 1) in timed and len(timed) > 2
    assert on_device["time_share"] + on_cpu["time_share"] == pytest.approx(1, abs=1e-3) and on_cpu["time_share"] < 1
    assert report["measured"] < 1e-5 and report["error"] == pytest.approx(report["measured"], abs=1e-6)
    if not vulkan.gpu_vendors() and sys.platform == "linux":
        assert report["device"] == "cpu" and "software adapter" in report["device_notes"][0]


def test_webgpu_with_a_sliver_of_the_work_is_refused(webgpu, tmp_path):
    feed = {**graphs.feed(), "m": np.tile(np.eye(192, dtype=np.float32), (8, 1, 1))}
    with pytest.raises(DeviceError, match=r"took only \d\.\d% of the model's work; the CPU kept 1 Det"):
        webgpu(scenarios.load, graphs.mostly_determinants(tmp_path / "m.onnx"), feed)


def test_webgpu_names_a_bad_option(webgpu, model):
    with pytest.raises(DeviceError, match="Invalid preferred layout: sideways"):
        webgpu(scenarios.load, model, graphs.feed(), options={"preferredLayout": "sideways"})


def test_recorded_graphs_give_each_caller_and_shape_its_own_answer(webgpu, model):
    for got, expected in webgpu(scenarios.replay, model, options={"enableGraphCapture": True}):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_fp16_on_a_real_device_keeps_an_overflowing_square_in_fp32(webgpu, tmp_path):
    body = "h = MatMul(x, a) s = Mul(h, h) m = ReduceMean <axes = [1]> (s) r = Sqrt(m) n = Div(h, r) y = MatMul(n, b)"
    source = graphs.save(tmp_path / "m.onnx", "(float[N, 16] x) => (float[N, 16] y)", body, a=(16, 16), b=(16, 16))
    feed = {"x": graphs.feed()["x"] * 800}
    half = graphs.rewritten(fp16, source, [feed])
    # The CPU computes an fp16 graph in fp32, so only a device can show an overflow.
    assert 1e-5 < webgpu(scenarios.load, half, feed)["measured"] < 5e-3
    np.testing.assert_allclose(graphs.reference(half, feed)[0], graphs.reference(source, feed)[0], atol=0.01)


def test_qnn_compiles_once_and_again_when_the_weights_change(qnn, tmp_path):
    path, feed = graphs.mostly_dense(tmp_path / "m.onnx", rows=2), graphs.feed()
    first, second = qnn(scenarios.load, path, feed), qnn(scenarios.load, path, feed)
    assert [report["compile_cache"]["state"] for report in (first, second)] == ["miss", "hit"]
    assert [entry["nodes"] for entry in second["placement"]["providers"]] == [3, 1]
    assert (second["device"], second["lower_precision"]) == ("cpu", "fp16") and second["measured"] < 5e-3

    for compiled in Path(first["compile_cache"]["path"]).glob("compiled*"):
        compiled.write_bytes(compiled.read_bytes()[:100])
    repaired = qnn(scenarios.load, path, feed)
    assert repaired["compile_cache"]["state"] == "miss" and repaired["measured"] < 5e-3

    changed = qnn(scenarios.load, graphs.dense(path, rows=2), feed)
    assert changed["compile_cache"]["state"] == "miss" and changed["measured"] < 5e-3


def test_qnn_takes_the_whole_of_an_int8_rewrite(qnn, tmp_path):
    source, feeds = graphs.dense(tmp_path / "m.onnx", rows=2), [graphs.feed(seed=seed) for seed in range(20)]
    int8 = graphs.rewritten(qdq, source, feeds, signed=False)
    report = qnn(scenarios.load, int8, feeds[0])
    assert report["placement"]["fell_back"].keys() <= {"QuantizeLinear", "DequantizeLinear"}
    assert report["measured"] < 0.05
    np.testing.assert_allclose(graphs.reference(int8, feeds[0])[0], graphs.reference(source, feeds[0])[0], atol=0.1)


def test_qnn_with_a_dynamic_shape_takes_nothing(qnn, model):
    with pytest.raises(DeviceError, match=r"took none.*an NPU takes fixed shapes"):
        qnn(scenarios.load, model, graphs.feed())


def test_qnn_takes_a_module_at_its_samples_shape_and_leaves_others_to_eager_mode(qnn, tmp_path):
    pytest.importorskip("torch")
    report, errors, calls = qnn(scenarios.module, tmp_path / "unused")
    assert (report["provider"], report["lower_precision"], calls) == ("qnn", "fp16", [1, 1])
    assert errors[0] < 5e-3 and errors[1] == 0


def test_openvino_runs_at_full_precision_and_never_serves_old_weights(openvino, model):
    first, second = (openvino(scenarios.load, model, graphs.feed()) for _ in range(2))
    changed = openvino(scenarios.load, graphs.dense(model, seed=1), graphs.feed())
    assert all(report["measured"] < 1e-5 and report["lower_precision"] is None for report in (first, second, changed))
    assert first["placement"]["providers"][0]["name"].startswith("OpenVINO") and not first["placement"]["fell_back"]
    assert [report["compile_cache"]["state"] for report in (first, changed)] == ["miss", "miss"]
    assert first["compile_cache"]["path"] == second["compile_cache"]["path"] != changed["compile_cache"]["path"]
    if openvino.form != "built in":  # that release compiles again each time on some CPUs
        assert second["compile_cache"]["state"] == "hit"


def assert_bad_indices_raise(call, folder):
    signature, body = "(int64[2] ids) => (float[2, 16] y)", "e = Gather(table, ids) y = MatMul(e, a)"
    path = graphs.save(folder / "m.onnx", signature, body, table=(10, 16), a=(16, 16))
    feeds = [{"ids": np.array([0, last])} for last in (9, -10, 10, -11)]
    for outcomes in call(scenarios.lookups, path, feeds):
        for feed, y in zip(feeds[:2], outcomes, strict=False):
            np.testing.assert_allclose(y, graphs.reference(path, feed)[0], atol=0.01)
        assert [type(refusal) for refusal in outcomes[2:]] == [str, str]


def test_openvino_refuses_an_index_outside_its_table_and_so_does_its_export(openvino, tmp_path):
    assert_bad_indices_raise(openvino, tmp_path)


def test_webgpu_refuses_an_index_outside_its_table_and_so_does_its_export(webgpu, tmp_path):
    assert_bad_indices_raise(webgpu, tmp_path)


def test_webgpu_refuses_a_bad_index_that_is_computed_after_a_layer(webgpu, tmp_path):
    body = "h = MatMul(x, a) ids = Cast <to = 7> (h) y = Gather(table, ids)"
    path = graphs.save(tmp_path / "m.onnx", "(float[2, 16] x) => (float[2, 16, 8] y)", body, a=(16, 16), table=(10, 8))
    good = graphs.feed()
    (answer, refusal, again), calls = webgpu(scenarios.calls, path, [good, {"x": good["x"] * 30}, good])
    np.testing.assert_array_equal([answer, again], graphs.reference(path, good) * 2)
    assert "out of" in refusal and calls == 2


def test_openvino_is_right_after_a_first_call_of_one_token(openvino, tmp_path):
    path, feeds = toy.bare_attention(tmp_path / "m.onnx")
    answers, calls = openvino(scenarios.calls, path, feeds)
    assert calls == len(feeds) and toy.error(toy.reference(path, feeds), [[each] for each in answers]) < 1e-5


def test_openvino_is_really_sent_its_properties(openvino, model):
    with pytest.raises(DeviceError, match="NO_SUCH_PROPERTY"):
        openvino(scenarios.load, model, graphs.feed(), options={"NO_SUCH_PROPERTY": "1"})


def hotlap_json(*arguments, **environment):
    command = [sys.executable, "-m", "hotlap", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environment})
    return done.returncode, json.loads(done.stdout)


@pytest.mark.slow
def test_tune_on_webgpu_then_run_the_plan_with_and_without_it(webgpu, model, tmp_path):
    samples, plan, out = tmp_path / "samples.npz", tmp_path / "dense.lap", tmp_path / "out.npz"
    np.savez(samples, **graphs.feed(rows=24))
    status, tuned = hotlap_json(
        "tune", model, "--samples", samples, "--provider", "webgpu", "-o", plan, **SOFTWARE_ADAPTER
    )
    assert status == 0 and tuned["winner"]["recipe"].startswith("webgpu on ") and tuned["error"] <= 0.01
    assert sum(trial["recipe"].startswith("webgpu") and trial["status"] == "ok" for trial in tuned["trials"]) >= 3
    assert tuned["placement"]["providers"][0]["name"] == "WebGpuExecutionProvider"

    run = ("run", plan, "--samples", samples, "-o", out)
    assert hotlap_json(*run, **SOFTWARE_ADAPTER)[1]["provider"] == "webgpu"
    np.testing.assert_allclose(np.load(out)["y"], graphs.reference(model, graphs.feed(rows=24))[0], atol=0.02)
    if tuned["device"] == "cpu":
        status, ran = hotlap_json(*run)
        assert status == 0 and ran["provider"] is None and ran["fallbacks"][0]["provider"] == "webgpu"
        assert hotlap_json(*run, "--provider", "webgpu")[0] == 3


@pytest.mark.slow
def test_the_check_of_devices_passes_on_webgpu(webgpu, tmp_path):
    arguments = ("--check", "--no-trials", "--provider", "webgpu", "-o", tmp_path / "report.json")
    status, report = hotlap_json("devices", *arguments, **SOFTWARE_ADAPTER)
    assert status == 0 and report == json.loads((tmp_path / "report.json").read_text()), report
    assert all(check["nodes"]["WebGpuExecutionProvider"] for check in report["checks"]) and report["checks"]


@pytest.mark.gpu
@pytest.mark.slow
def test_tune_on_a_real_gpu(model, tmp_path):
    if not any(chip.kind in ("gpu", "igpu") for chip in detect()):
        pytest.skip("needs a GPU")
    gpus = [device for device in hotlap_json("devices")[1]["devices"] if device["kind"].endswith("gpu")]
    if not any(way["ran"] and way["name"] != "pytorch" for gpu in gpus for way in gpu["providers"]):
        pytest.skip("needs a provider that can drive the GPU")
    np.savez(tmp_path / "samples.npz", **graphs.feed(rows=48))
    status, tuned = hotlap_json("tune", model, "--samples", tmp_path / "samples.npz", "--device", "gpu", "--budget", 90)
    assert status == 0 and "gpu" in tuned["winner"]["device"] and tuned["error"] <= 0.01

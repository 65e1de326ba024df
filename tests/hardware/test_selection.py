"""Which device a model lands on without a search, and what is said about it."""

import logging
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hardware import graphs
from hardware.machines import A4000, APPLE, IRIS, RADEON, RADEON_890M, RTX, RYZEN_AI

import hotlap
from hotlap.backends.providers import installed, session
from hotlap.errors import DeviceError, InputError
from hotlap.hardware import vulkan
from hotlap.hardware.chips import Chip

ORDER = ["CoreML", "MIGraphX", "CUDA", "Dml"]


@pytest.mark.parametrize(("broken", "winner"), list(enumerate(["coreml", "migraphx", "cuda", "directml", "cpu"])))
def test_the_order_and_a_reason_for_each_step_down(machine, vendor_runtime, model, broken, winner):
    machine()
    runtime = vendor_runtime(*reversed(ORDER), **{name: RuntimeError(f"{name} broke") for name in ORDER[:broken]})
    loaded = hotlap.load(model)
    assert loaded.report["provider"] == winner
    assert [call.name for call in runtime.calls] == [f"{name}ExecutionProvider" for name in ORDER[: broken + 1]]
    assert [entry["reason"] for entry in loaded.report["fallbacks"]] == [f"{name} broke" for name in ORDER[:broken]]
    np.testing.assert_allclose(loaded.run(None, graphs.feed())[0], graphs.reference(model, graphs.feed())[0], atol=1e-6)


def test_a_pool_logs_each_fallback_once_and_records_it_every_time(machine, vendor_runtime, model, caplog):
    machine(RTX)
    vendor_runtime("CUDA", CUDA="dropped")
    with caplog.at_level(logging.WARNING, "hotlap"):
        pool = [hotlap.load(model) for _ in range(4)]
    assert len(caplog.records) == 1 and "dropped CUDAExecutionProvider" in caplog.text
    assert all(member.report["device"] == "cpu" and len(member.report["fallbacks"]) == 1 for member in pool)


def test_a_gpu_that_no_installed_provider_drives_is_mentioned_with_the_fix(machine, vendor_runtime, model, caplog):
    machine(RTX)
    vendor_runtime()
    (fallback,) = hotlap.load(model).report["fallbacks"]
    assert (fallback["device"], fallback["provider"]) == ("gpu:0", "cuda")
    assert "pip install" in fallback["reason"] and "onnxruntime-gpu" in caplog.text


def test_a_machine_with_only_a_cpu_has_nothing_to_say(machine, model, caplog):
    machine()
    report = hotlap.load(model).report
    assert (report["device"], report["fallbacks"], caplog.text) == ("cpu", [], "")


def test_auto_prefers_a_card_and_leaves_lossy_or_slow_compilers_alone(machine, vendor_runtime, model, caplog):
    machine(RADEON_890M, RTX, RYZEN_AI["Strix"])
    runtime = vendor_runtime("VitisAI", "Tensorrt", "CUDA")
    assert hotlap.load(model).report["device"] == "gpu:0"
    assert [call.name for call in runtime.calls] == ["CUDAExecutionProvider"] and caplog.text == ""


@pytest.mark.parametrize("device", ["gpu", "cuda", "gpu:0"])
@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [("dropped", "dropped CUDA"), ("idle", "took none.*2 MatMul"), (RuntimeError("CUDA failure 35"), "failure 35")],
)
def test_a_named_device_never_becomes_the_cpu(machine, vendor_runtime, model, device, behaviour, cause):
    machine(RTX)
    vendor_runtime("CUDA", CUDA=behaviour)
    with pytest.raises(DeviceError, match=cause):
        hotlap.load(model, device=device)


@pytest.mark.parametrize(
    "asked",
    [
        *({"device": device} for device in ("gpu", "igpu", "npu", "cuda", "cuda:1", "coreml", "cpu:1", "qnn")),
        {"provider": "CUDAExecutionProvider"},
        {"provider": "cuda", "device": "cpu"},
        {"provider": "NoSuchExecutionProvider"},
        {"provider": "AzureExecutionProvider"},  # really in the CPU build, and really takes no nodes
    ],
)
def test_missing_devices_on_the_real_cpu_build(machine, model, asked):
    machine()
    with pytest.raises(DeviceError, match="Cannot use"):
        hotlap.load(model, **asked)


def test_a_number_beyond_the_gpus_and_a_hidden_gpu(machine, vendor_runtime, model):
    machine(RTX, replace(A4000, ordinals={}, problem="CUDA_VISIBLE_DEVICES=0 hides it"))
    runtime = vendor_runtime("CUDA")
    with pytest.raises(DeviceError, match=r"only cpu .*gpu:0 \(NVIDIA GeForce"):
        hotlap.load(model, device="cuda:1")
    with pytest.raises(DeviceError, match="hides it"):
        hotlap.load(model, device="gpu:1")
    assert runtime.calls == []


def test_gpu_means_the_integrated_one_only_when_there_is_no_card(machine, vendor_runtime, model):
    vendor_runtime("MIGraphX")
    machine(RADEON_890M)
    assert hotlap.load(model, device="gpu").report["device"] == "igpu:0"
    machine(RADEON_890M, RTX)
    with pytest.raises(DeviceError, match="CUDAExecutionProvider is not installed"):
        hotlap.load(model, device="gpu")


def test_keywords_then_the_environment(machine, vendor_runtime, model, monkeypatch):
    machine(RADEON, RTX, *APPLE)
    runtime = vendor_runtime("CoreML", "MIGraphX", "CUDA")
    monkeypatch.setenv("HOTLAP_PROVIDER", "migraphx")
    assert [hotlap.load(model, device=d).report["provider"] for d in ("auto", "cuda", "cpu")] == [
        "migraphx",
        "cuda",
        "cpu",
    ]
    monkeypatch.setenv("HOTLAP_DEVICE", "CPU")
    runtime.calls.clear()
    assert hotlap.load(model).report["device"] == "cpu" and runtime.calls == []
    assert hotlap.load(model, provider="cuda").report["provider"] == "cuda"
    assert hotlap.load(model, device="gpu").report["provider"] == "migraphx"


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"device": "tpu"}, "Use auto, cpu, gpu"),
        ({"device": "gpu:-1"}, "not one that hotlap knows"),
        ({"device": "cuda", "provider": "migraphx"}, "disagree"),
        ({"options": {"a": 1}}, "Name it with --provider"),
        ({"device": "gpu", "options": ["a=1"]}, "must be a dict"),
        ({"memory": "half"}, "efficient, balanced, aggressive"),
        ({"device": "npu", "vai_config": "absent.json"}, "absent.json is not a file"),
        ({"cache_path": __file__}, "is a file"),
    ],
)
def test_bad_requests(model, asked, message):
    with pytest.raises(InputError, match=message):
        hotlap.load(model, **asked)


def test_a_model_too_new_for_the_runtime_is_not_the_devices_fault(machine, vendor_runtime, model):
    machine(RTX)
    vendor_runtime("CUDA")
    proto = onnx.load(model)
    proto.ir_version = 99
    onnx.save(proto, model)
    with pytest.raises(InputError, match="IR version 99"):
        hotlap.load(model, device="gpu")


@pytest.fixture
def device_scales_by(monkeypatch):
    """Make the device's answers wrong by a factor, or make it raise."""

    def install(factor):
        def session_run(opened, signature):
            return lambda *arguments: [output * factor() for output in opened.run(*arguments)]

        monkeypatch.setattr(session, "session_run", session_run)

    return install


def test_a_device_that_answers_wrongly_is_not_used(machine, vendor_runtime, model, device_scales_by):
    machine(RTX)
    vendor_runtime("CUDA")
    device_scales_by(lambda: 1.02)
    assert "differs from the CPU" in hotlap.load(model).report["fallbacks"][0]["reason"]
    with pytest.raises(DeviceError, match=r"differs from the CPU by 0\.02"):
        hotlap.load(model, device="gpu")


def test_a_model_that_rounds_by_itself_keeps_its_device(machine, vendor_runtime, device_scales_by, tmp_path, caplog):
    machine(RTX)
    vendor_runtime("CUDA")
    device_scales_by(lambda: 1.02)
    body = "s = Constant <value = float {0.1}> () q = QuantizeLinear(x, s) d = DequantizeLinear(q, s) y = MatMul(d, a)"
    int8 = graphs.save(tmp_path / "int8.onnx", "(float[N, 16] x) => (float[N, 16] y)", body, a=(16, 16))
    assert hotlap.load(int8).report["device"] == "gpu:0" and "differs from the CPU by 0.02" in caplog.text


def test_a_named_device_in_lower_precision_reports_its_error(machine, vendor_runtime, model, device_scales_by, caplog):
    machine(RYZEN_AI["Strix"])
    vendor_runtime("VitisAI")
    device_scales_by(lambda: 1.04)
    assert hotlap.load(model, graphs.feed(), device="npu").report["error"] == pytest.approx(0.04, rel=1e-3)
    assert "may compute float32 in bf16" in caplog.text and "differs from the CPU by 0.04" in caplog.text
    for factor, cause in ((1.1, r"by 0\.1, and 0\.05 is allowed"), (np.float32("nan"), "NaN")):
        device_scales_by(lambda: factor)  # noqa: B023 - used at once
        with pytest.raises(DeviceError, match=cause):
            hotlap.load(model, device="npu")


def test_auto_accepts_no_more_error_from_a_device_in_lower_precision(machine, vendor_runtime, model, device_scales_by):
    machine(RTX)
    vendor_runtime("NvTensorRTRTX")
    device_scales_by(lambda: 1.03)
    assert hotlap.load(model, device="gpu", compile_cache=False).report["lower_precision"] == "tf32"
    assert hotlap.load(model, compile_cache=False).report["device"] == "cpu"


def test_a_device_that_fails_later_is_a_device_error(machine, vendor_runtime, model, device_scales_by):
    machine(RTX)
    vendor_runtime("CUDA")
    faults = []

    def factor():
        if faults:
            raise faults[0]
        return 1

    device_scales_by(factor)
    loaded = hotlap.load(model)
    faults.append(RuntimeError("Available memory of 0 is smaller than requested bytes of 512"))
    with pytest.raises(DeviceError, match=r"gpu:0 \(cuda\) failed: Available memory"):
        loaded.run(None, graphs.feed())


def test_generated_inputs_that_the_model_refuses_do_not_cost_it_the_device(machine, vendor_runtime, tmp_path):
    machine(RTX)
    vendor_runtime("CUDA")
    body = "r = Constant <value = int64[2] {7, 16}> () s = Reshape(x, r) y = MatMul(s, a)"
    picky = graphs.save(tmp_path / "picky.onnx", "(float[N] x) => (float[7, 16] y)", body, a=(16, 16))
    report = hotlap.load(picky, device="gpu").report
    assert report["error"] is None and "were not checked" in report["device_notes"][-1]
    assert hotlap.load(picky, np.ones(112, np.float32), device="gpu").report["error"] < 1e-5


def test_webgpu_is_not_trusted_with_a_gpu_that_vulkan_cannot_see(machine, vendor_runtime, model, monkeypatch):
    machine(RTX)
    runtime = vendor_runtime("WebGpu")
    monkeypatch.setattr("hotlap.backends.providers.webgpu.sys.platform", "linux")
    monkeypatch.setattr(vulkan, "adapters", lambda: (vulkan.Adapter(0x10005, is_software=True),))
    with pytest.raises(DeviceError, match="Vulkan has no driver for this GPU"):
        hotlap.load(model, device="gpu")
    monkeypatch.setattr(vulkan, "adapters", lambda: (vulkan.Adapter(0x10DE, is_software=False),))
    assert hotlap.load(model, device="gpu").report["provider"] == "webgpu"
    assert [call.options for call in runtime.calls] == [{"powerPreference": "high-performance"}]


def test_options_that_pick_a_device_decide_its_label(machine, vendor_runtime, model, monkeypatch):
    machine(RTX, RADEON_890M, Chip("npu", "qualcomm", "Hexagon"))
    vendor_runtime("WebGpu", "QNN")
    monkeypatch.setattr(vulkan, "gpu_vendors", lambda: {"nvidia", "amd"})
    assert hotlap.load(model, provider="webgpu", options={"powerPreference": "low-power"}).report["device"] == "igpu:0"
    with pytest.raises(DeviceError, match="no such device"):
        hotlap.load(model, device="npu", provider="qnn", options={"backend_path": r"C:\qnn\QnnCpu.dll"})


def test_an_intel_gpu_without_its_compute_driver(machine, vendor_runtime, model):
    openvino = pytest.importorskip("openvino")
    if any(name.startswith("GPU") for name in openvino.Core().available_devices):
        pytest.skip("OpenVINO has a GPU here")
    machine(IRIS)
    vendor_runtime()
    with pytest.raises(DeviceError, match=r"OpenVINO does not list GPU.*intel-opencl-icd"):
        hotlap.load(model, device="igpu")


def test_overwritten_builds_are_named_as_the_cause(machine, vendor_runtime, model, monkeypatch):
    machine(RTX)
    vendor_runtime()
    monkeypatch.setattr(
        installed, "installed_builds", lambda: (("onnxruntime-gpu", "1.31.1"), ("onnxruntime", "1.32.0"))
    )
    with pytest.raises(
        DeviceError, match=r"installed over each other\. Fix: pip uninstall -y onnxruntime-gpu onnxruntime"
    ):
        hotlap.load(model, device="cuda")

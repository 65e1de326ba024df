"""HOTLAP_OPTIONS."""

import json

import pytest
from hardware.machines import A4000, APPLE, RADEON, RTX, RYZEN_AI
from hardware.test_recipes import propose

import hotlap
from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.executors.executor import Executor

FLEET = (
    "coreml:MLComputeUnits=CPUAndNeuralEngine migraphx:migraphx_fp16_enable=true cuda:device_id=1 cuda:prefer_nhwc=1"
)


@pytest.mark.parametrize(
    ("chips", "provider", "device", "sent"),
    [
        ((RADEON,), "MIGraphX", "gpu:0", {"migraphx_fp16_enable": "1"}),
        ((RTX, A4000), "CUDA", "gpu:1", {"device_id": "1", "prefer_nhwc": "1"}),
        (APPLE, "CoreML", "npu:0", {"MLComputeUnits": "CPUAndNeuralEngine"}),
    ],
)
def test_one_setting_serves_whichever_provider_is_used(
    machine, vendor_runtime, model, monkeypatch, chips, provider, device, sent
):
    machine(*chips)
    runtime = vendor_runtime(provider)
    monkeypatch.setenv("HOTLAP_OPTIONS", FLEET)
    assert hotlap.load(model).report["device"] == device
    (call,) = runtime.calls
    assert call.options.items() >= sent.items()
    assert call.options.keys() & {"MLComputeUnits", "migraphx_fp16_enable", "prefer_nhwc"} <= sent.keys()
    assert hotlap.load(model, device="cpu").report["provider"] == "cpu"


def test_a_keyword_wins_key_by_key(machine, vendor_runtime, model, monkeypatch):
    machine(RTX)
    vendor_runtime("CUDA")
    monkeypatch.setenv("HOTLAP_OPTIONS", r"cuda:use_tf32=1 CUDAExecutionProvider:note='C:\a b\#1'")
    report = hotlap.load(model, device="gpu", options={"use_tf32": 0}).report
    assert (report["options"]["use_tf32"], report["options"]["note"]) == ("0", r"C:\a b\#1")


def test_they_are_in_each_recipe_and_in_the_key_of_a_search(machine, vendor_runtime, model, monkeypatch):
    machine(RTX)
    vendor_runtime("CUDA")
    before = json.dumps(Executor().identity(DeviceRequest()))
    monkeypatch.setenv("HOTLAP_OPTIONS", "cuda:enable_cuda_graph=0")
    assert {recipe.options["options"]["enable_cuda_graph"] for recipe in propose(model).values()} == {"0"}
    assert json.dumps(Executor().identity(DeviceRequest())) != before


def test_a_plan_starts_as_it_was_checked(machine, vendor_runtime, model, monkeypatch, tmp_path):
    machine(RTX, A4000)
    vendor_runtime("CUDA")
    monkeypatch.setenv("HOTLAP_OPTIONS", "cuda:prefer_nhwc=1")
    plan = hotlap.load(model).save(tmp_path / "m.lap")
    monkeypatch.setenv("HOTLAP_OPTIONS", "cuda:use_tf32=1 cuda:device_id=1")
    for asked in ({}, {"device": "gpu"}):
        options = hotlap.load(plan, **asked).report["options"]
        assert [options[key] for key in ("prefer_nhwc", "use_tf32", "device_id")] == ["1", "0", "0"]


def test_a_path_in_a_plan_is_replaced_and_never_let_through(machine, vendor_runtime, model, monkeypatch, tmp_path):
    machine(RYZEN_AI["Strix"])
    vendor_runtime("VitisAI")
    plan = hotlap.load(model, device="npu", options={"xclbin": __file__}).save(tmp_path / "m.lap")
    monkeypatch.setenv("HOTLAP_OPTIONS", f"vitisai:xclbin='{model}'")
    assert hotlap.load(plan, device="npu").report["options"]["xclbin"] == str(model)
    monkeypatch.setenv("HOTLAP_OPTIONS", f"cuda:xclbin='{model}'")
    with pytest.raises(InputError, match="sets xclbin"):
        hotlap.load(plan, device="npu")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cuda:a=1 prefer_nhwc=1", "Word 2 of HOTLAP_OPTIONS is not PROVIDER:KEY=VALUE"),
        ("cuda:prefer_nhwc", "not PROVIDER:KEY=VALUE"),
        ("cudda:a=1", "not for 'cudda'"),
        ("cpu:a=1", "not for 'cpu'"),
        ("cuda:a='1", "not closed"),
    ],
)
def test_bad_settings(model, monkeypatch, text, message):
    monkeypatch.setenv("HOTLAP_OPTIONS", text)
    with pytest.raises(InputError, match=message):
        hotlap.load(model)

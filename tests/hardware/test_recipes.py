"""What the providers offer the search, and how a plan that uses one behaves elsewhere."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from hardware import graphs
from hardware.machines import A4000, APPLE, INTEL_NPU, IRIS, RADEON, RTX, RYZEN_AI

import hotlap
from hotlap.backends.interface import Scene, Target
from hotlap.backends.providers import backend
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError, InputError
from hotlap.executors.executor import Executor
from hotlap.hardware import vulkan
from hotlap.hardware.chips import PHOENIX, STRIX
from hotlap.hardware.cpu import cpu_info
from hotlap.model.onnx_file import read_onnx
from hotlap.rewrites import fp16
from hotlap.rewrites.job import Job
from hotlap.rewrites.survey import GraphSummary


def propose(model, *, samples=True, protected=False, **asked):
    survey = GraphSummary([{"name": "clean"}, {"name": "trim"}], has_protected_floats=protected)
    signature = read_onnx(model).signature
    scene = Scene(survey, signature, cpu_info(), DeviceRequest(**asked), "latency", 0.01, samples, samples, True)
    return {recipe.name: recipe for recipe in backend.propose(scene)}


def test_a_machine_with_only_a_cpu_is_offered_nothing(machine, model):
    machine()
    assert propose(model) == {}


def test_an_nvidia_gpu_gets_cuda_and_tensorrt_once_for_each_model_of_card(machine, vendor_runtime, model):
    machine(RTX, replace(RTX, ordinals={"cuda": 1}), replace(A4000, ordinals={"cuda": 2}))
    vendor_runtime("Tensorrt", "CUDA")
    recipes = propose(model)
    assert {recipe.device for recipe in recipes.values()} == {"gpu:0", "gpu:2"}
    assert max(recipes.values(), key=lambda recipe: recipe.promise).name == "cuda on gpu:0"
    assert recipes["cuda on gpu:0, fp16, CUDA graph"].rewrites == [{"name": "clean"}, {"name": "fp16"}]
    assert recipes["cuda on gpu:0, tf32"].lossy and not recipes["cuda on gpu:0, NHWC"].lossy
    assert recipes["tensorrt on gpu:0"].fixed_shapes and not recipes["cuda on gpu:0"].fixed_shapes
    assert {recipe.device for recipe in propose(model, device="cuda:1").values()} == {"gpu:1"}
    assert propose(model, device="cpu") == {}


def test_lower_precision_needs_samples_and_spares_what_must_stay_exact(machine, vendor_runtime, model):
    machine(RTX)
    vendor_runtime("CUDA")
    assert not any(recipe.lossy for recipe in propose(model, samples=False).values())
    careful = propose(model, protected=True)
    assert "cuda on gpu:0, fp16" in careful and "cuda on gpu:0, tf32" not in careful


def test_the_users_options_hold_in_every_recipe(machine, vendor_runtime, model):
    machine(RTX)
    vendor_runtime("CUDA")
    recipes = propose(model, provider="cuda", options={"enable_cuda_graph": 0}).values()
    assert len(recipes) > 3 and {recipe.options["options"]["enable_cuda_graph"] for recipe in recipes} == {"0"}


def test_a_gpu_with_no_provider_is_one_unavailable_trial(machine, vendor_runtime, model):
    machine(RTX)
    vendor_runtime()
    (recipe,) = propose(model).values()
    with pytest.raises(DeviceError, match="onnxruntime-gpu"):
        backend.build(Target(model, read_onnx(model).signature), recipe)


@pytest.mark.parametrize(
    ("chips", "providers"),
    [
        (APPLE, ["CoreML"]),
        ([RADEON], ["MIGraphX", "Dml"]),
        ([RTX], ["CUDA", "Tensorrt"]),
        ([RYZEN_AI["Strix"]], ["VitisAI"]),
        ([IRIS, INTEL_NPU], ["OpenVINO"]),
    ],
)
def test_every_recipe_survives_json_and_reaches_its_provider(machine, vendor_runtime, model, chips, providers):
    machine(*chips)
    runtime = vendor_runtime(*providers, **dict.fromkeys(providers, RuntimeError("reached")))
    recipes = [recipe for recipe in propose(model).values() if recipe.options["provider"] != "openvino-native"]
    for recipe in recipes:
        stored = type(recipe)(**json.loads(json.dumps(recipe.to_json())))
        with pytest.raises(DeviceError, match="reached"):
            backend.build(Target(model, read_onnx(model).signature), stored)
    sent = {
        (call.name, json.dumps(call.options), str(r.rewrites)) for call, r in zip(runtime.calls, recipes, strict=True)
    }
    assert len(sent) == len(recipes) > len(providers)


def test_a_recipe_carries_its_calibration_table(machine, vendor_runtime, model, tmp_path):
    machine(RTX)
    runtime = vendor_runtime("Tensorrt", "CUDA")
    name = "tensorrt on gpu:0, int8 from the table"
    assert name not in propose(model)
    table, key = tmp_path / "calibration.flatbuffers", "trt_int8_calibration_table_name"
    table.write_bytes(b"\x00\xffranges")
    recipe = propose(model, provider="tensorrt", options={key: table})[name]
    table.unlink()
    assert backend.build(Target(model, read_onnx(model).signature), recipe).details["lower_precision"] == "int8"
    assert type(table)(runtime.calls[0].options[key]).read_bytes() == b"\x00\xffranges"


def test_tensorrt_is_sent_no_shape_profile_and_is_offered_an_fp16_model(machine, vendor_runtime, model):
    machine(RTX)
    runtime = vendor_runtime("Tensorrt", "CUDA")
    recipes = propose(model, provider="tensorrt")
    backend.build(Target(model, read_onnx(model).signature, {"x": (2, 16)}), recipes["tensorrt on gpu:0"])
    assert not any("profile" in key for key in runtime.calls[0].options)
    assert recipes["tensorrt on gpu:0, fp16 model"].rewrites[-1] == {"name": "fp16"}


def test_migraphx_gets_its_int8_scales_in_the_model_and_no_option_that_does_nothing(machine, vendor_runtime, model):
    machine(RADEON)
    vendor_runtime("MIGraphX")
    recipes = propose(model, provider="migraphx", options={"migraphx_int8_calibration_table_name": model})
    assert recipes["migraphx on gpu:0, int8"].rewrites[-1]["name"] == "qdq"
    keys = {key for recipe in recipes.values() for key in recipe.options["options"]}
    assert keys == {"migraphx_fp16_enable", "migraphx_bf16_enable", "migraphx_exhaustive_tune"}


@pytest.mark.parametrize("option", ["fp8_enable=1", "arena_extend_strategy=kSameAsRequested"])
def test_a_plan_with_a_migraphx_option_that_tune_no_longer_tries_opens(machine, vendor_runtime, model, option):
    machine(RADEON)
    vendor_runtime("MIGraphX")
    key, value = f"migraphx_{option}".split("=")
    options = {key: value, "migraphx_int8_calibration_table_name": model}
    report = hotlap.load(hotlap.load(model, device="gpu", options=options).save(model.with_suffix(".lap"))).report
    assert report["options"][key] == value
    assert any("may ignore the table's scales" in note for note in report["device_notes"]) == ("fp8" in option)


def test_only_strix_and_later_are_offered_scales_that_are_no_powers_of_two(machine, vendor_runtime, model, monkeypatch):
    vendor_runtime("VitisAI")
    monkeypatch.setattr("hotlap.backends.providers.vitisai.sys", SimpleNamespace(platform="win32"))
    for family, forms in ((PHOENIX, {True}), (STRIX, {True, False})):
        machine(RYZEN_AI[family])
        recipes = propose(model, device="npu", options={"xclbin": model}).values()
        assert {"power_of_two" in recipe.rewrites[-1] for recipe in recipes if recipe.rewrites} == forms


def test_graph_capture_is_left_out_of_a_runtime_too_old_for_it(machine, vendor_runtime, model, monkeypatch):
    machine(RTX)
    vendor_runtime("WebGpu")
    monkeypatch.setattr(vulkan, "gpu_vendors", lambda: {"nvidia"})
    assert "webgpu on gpu:0, graph capture" in propose(model)
    monkeypatch.delattr(
        onnxruntime.capi.onnxruntime_inference_collection.Session, "create_ortvalue_from_shape_and_type"
    )
    assert {name for name in propose(model) if "capture" in name or "NCHW" in name} == {"webgpu on gpu:0, NCHW"}
    with pytest.raises(DeviceError, match=r"onnxruntime>=1\.30"):
        hotlap.load(model, provider="webgpu", options={"enableGraphCapture": 1})


def test_a_search_is_cached_for_its_hardware_and_providers(machine, vendor_runtime):
    keys = []
    for chip, providers in ((RTX, []), (RTX, ["CUDA"]), (replace(RTX, driver="600"), ["CUDA"]), (A4000, ["CUDA"])):
        machine(chip)
        vendor_runtime(*providers)
        keys.append(json.dumps(Executor().identity(DeviceRequest())))
    assert len(set(keys)) == 4 and json.dumps(Executor().identity(DeviceRequest(compile_cache=False))) == keys[-1]


def test_tune_refuses_a_missing_device_or_bad_options_before_any_work(machine, vendor_runtime, model, tmp_path):
    machine(RADEON)
    vendor_runtime("MIGraphX")
    with pytest.raises(DeviceError, match="Cannot use npu"):
        hotlap.tune(model, device="npu")
    with pytest.raises(InputError, match="calibration_table_name"):
        hotlap.tune(model, device="gpu", options={"migraphx_int8_enable": 1})
    assert not (tmp_path / "cache").exists()


@pytest.fixture
def cuda_plan(machine, vendor_runtime, model, tmp_path):
    machine(RTX, replace(RTX, ordinals={"cuda": 1}))
    vendor_runtime("CUDA")
    return hotlap.load(model, device="cuda", options={"prefer_nhwc": 1}).save(tmp_path / "cuda.lap")


def test_a_plan_starts_as_it_was_made_or_on_a_like_gpu(cuda_plan):
    report = hotlap.load(cuda_plan).report
    assert (report["device"], report["options"]["prefer_nhwc"]) == ("gpu:0", "1")
    assert hotlap.load(cuda_plan, device="cuda:1").report["options"]["device_id"] == "1"
    with pytest.raises(DeviceError, match="was tuned for cuda"):
        hotlap.load(cuda_plan, provider="directml")


def test_hotlap_device_cpu_forces_a_gpu_plan_onto_the_cpu(cuda_plan, monkeypatch):
    monkeypatch.setenv("HOTLAP_DEVICE", "cpu")
    report = hotlap.load(cuda_plan).report
    assert report["device"] == "cpu" and "placement" not in report


@pytest.mark.parametrize(
    ("chips", "providers", "behaviour"),
    [
        ((), (), {}),
        ((RTX,), (), {}),
        ((RTX,), ("CUDA",), {"CUDA": "dropped"}),
        ((replace(A4000, ordinals={"cuda": 0}),), ("CUDA",), {}),
    ],
    ids=["no GPU", "no provider", "provider fails", "another GPU and no probes"],
)
def test_a_gpu_plan_where_its_gpu_cannot_be_used(
    cuda_plan, machine, vendor_runtime, caplog, chips, providers, behaviour
):
    machine(*chips)
    vendor_runtime(*providers, **behaviour)
    loaded, again = hotlap.load(cuda_plan), hotlap.load(cuda_plan)
    assert loaded.report["device"] == again.report["device"] == "cpu" and len(caplog.records) == 1
    assert loaded.report["fallbacks"][0]["provider"] == "cuda" and loaded.run(None, graphs.feed())[0].shape == (2, 16)
    with pytest.raises(DeviceError):
        hotlap.load(cuda_plan, device="gpu")


def test_a_cpu_plan_is_never_passed_off_as_a_gpus(machine, model, tmp_path):
    machine(RTX)
    plan = hotlap.load(model, device="cpu").save(tmp_path / "cpu.lap")
    for asked in ({"device": "gpu"}, {"device": "cuda"}, {"provider": "webgpu"}):
        with pytest.raises(DeviceError, match="was tuned for cpu"):
            hotlap.load(plan, **asked)


def test_fp16_keeps_the_signature_and_leaves_masks_scales_and_shapes_alone(tmp_path):
    body = """
        c = Conv <pads = [1, 1, 1, 1]> (x, w)
        scales = Constant <value = float[4] {1, 1, 2, 2}> ()
        big = Resize(c, , scales)
        mask = Constant <value = float {-3.0e38}> ()
        masked = Add(big, mask)
        y = Max(masked, big)
        pooled, where = MaxPool <kernel_shape = [2, 2]> (c)
        picked = NonZero(x)
    """
    signature = "(float[1, 4, 8, 8] x) => (float[1, 4, 16, 16] y, float[1, 4, 8, 8] c, int64[4, K] picked)"
    source = graphs.save(tmp_path / "m.onnx", signature, body, w=(4, 4, 3, 3))
    feed = {"x": np.random.default_rng(0).standard_normal((1, 4, 8, 8)).astype(np.float32)}
    (tmp_path / "half").mkdir()
    fp16.apply(Job(source, tmp_path / "half", read_onnx(source).signature, [feed], tmp_path))

    half = tmp_path / "half/model.onnx"
    graph = onnx.shape_inference.infer_shapes(onnx.load(half), check_type=True, strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    in_half = {node.op_type for node in graph.node if types[node.output[0]] == onnx.TensorProto.FLOAT16}
    assert in_half == {"Cast", "Conv", "Resize"}
    assert sum(node.op_type == "Cast" for node in graph.node) == 3  # x in; c and the resized image out
    assert read_onnx(half).signature == read_onnx(source).signature
    for got, expected in zip(graphs.reference(half, feed), graphs.reference(source, feed), strict=True):
        np.testing.assert_allclose(got, expected, atol=0.02)

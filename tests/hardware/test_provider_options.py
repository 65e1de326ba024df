"""Exactly what each vendor's provider is sent. The key names are the vendors' own."""

import json
import os
import threading
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pytest
from hardware import graphs
from hardware.machines import A4000, APPLE, ARC, GIB, INTEL_NPU, IRIS, RADEON, RADEON_890M, RTX, RYZEN_AI, write_tree

import hotlap
from hotlap.backends.providers import vitisai
from hotlap.backends.providers.choice import DeviceChoice
from hotlap.backends.providers.configure import configure
from hotlap.backends.providers.selection import ProviderDevice
from hotlap.backends.providers.table import QNN, TENSORRT, TENSORRT_RTX
from hotlap.errors import DeviceError, InputError
from hotlap.hardware.chips import KRACKAN, PHOENIX, STRIX, Chip


def notes(model):
    return " ".join(model.report["device_notes"])


def test_coreml_defaults_to_the_neural_engine(machine, vendor_runtime, model, tmp_path):
    machine(*APPLE)
    runtime = vendor_runtime("CoreML")
    loaded = hotlap.load(model)
    (call,) = runtime.calls
    assert Path(call.options.pop("ModelCacheDirectory")).parent == tmp_path / "cache/compiled"
    assert call.options == {"ModelFormat": "MLProgram", "MLComputeUnits": "CPUAndNeuralEngine"}
    assert call.enable_fallback == 0
    assert (loaded.report["device"], loaded.report["lower_precision"]) == ("npu:0", "fp16")


def test_coreml_on_the_gpu_and_its_spelling_of_true(machine, vendor_runtime, model):
    machine(*APPLE)
    runtime = vendor_runtime("CoreML")
    loaded = hotlap.load(model, device="gpu", options={"RequireStaticInputShapes": True}, compile_cache=False)
    wanted = {"ModelFormat": "MLProgram", "MLComputeUnits": "CPUAndGPU", "RequireStaticInputShapes": "1"}
    assert runtime.calls[0].options == wanted
    assert (loaded.report["device"], loaded.report["lower_precision"]) == ("igpu:0", None)
    assert hotlap.load(model, provider="coreml", options={"MLComputeUnits": "CPUOnly"}).report["device"] == "cpu"
    with pytest.raises(InputError, match="ignore all others"):
        hotlap.load(model, provider="coreml", options={"flags": "COREML_FLAG_USE_CPU_ONLY"})


def test_cuda_runs_at_full_precision_within_the_budget(machine, vendor_runtime, model):
    machine(RTX, A4000)
    runtime = vendor_runtime("CUDA")
    loaded = hotlap.load(model, device="cuda:1", memory="efficient")
    limit = 16 * GIB * 55 // 100
    assert runtime.calls[0].options == {"device_id": "1", "use_tf32": "0", "gpu_mem_limit": str(limit)}
    assert [loaded.report[key] for key in ("device", "memory_limit_bytes", "lower_precision")] == ["gpu:1", limit, None]
    assert "caps ONNX Runtime's arena" in notes(loaded)


def test_cuda_options_win_and_the_report_follows_them(machine, vendor_runtime, model):
    machine(RTX, A4000)
    runtime = vendor_runtime("CUDA")
    options = {"device_id": 1, "use_tf32": True, "gpu_mem_limit": GIB, "session.disable_prepacking": True}
    loaded = hotlap.load(model, provider="CUDAExecutionProvider", options=options, memory="aggressive")
    (call,) = runtime.calls
    assert call.options == {"device_id": "1", "use_tf32": "1", "gpu_mem_limit": str(GIB)}
    assert call.session_options.get_session_config_entry("session.disable_prepacking") == "1"
    assert (loaded.report["device"], loaded.report["lower_precision"]) == ("gpu:1", "tf32")


def test_tensorrt_has_cuda_behind_it_and_wants_words_for_booleans(machine, vendor_runtime, model):
    machine(RTX, A4000)
    runtime = vendor_runtime("Tensorrt", "CUDA")
    options = {"trt_fp16_enable": 1, "trt_builder_optimization_level": 1}
    loaded = hotlap.load(model, device="cuda:1", provider="tensorrt", options=options, memory="2GiB")
    (_, sent), (behind, sent_behind) = runtime.calls[0].providers
    folder = sent["trt_engine_cache_path"]
    assert sent == {
        **{"device_id": "1", "trt_fp16_enable": "True", "trt_builder_optimization_level": "1"},
        **{"trt_max_workspace_size": str(2 * GIB), "trt_engine_cache_enable": "True", "trt_engine_cache_path": folder},
        **{"trt_timing_cache_enable": "True", "trt_timing_cache_path": folder},
    }
    assert (behind, sent_behind["device_id"], sent_behind["use_tf32"]) == ("CUDAExecutionProvider", "1", "0")
    assert loaded.report["lower_precision"] == "fp16"


@pytest.mark.parametrize(("provider", "prefix"), [(TENSORRT, "trt"), (TENSORRT_RTX, "nv")])
def test_shape_profiles(provider, prefix):
    pairing, shapes = ProviderDevice(provider, RTX), {"a": (1, 3, 224, 224), "scalar": (), "b": (1, 8)}
    options = configure(pairing, DeviceChoice(), shapes).options
    assert {options[f"{prefix}_profile_{bound}_shapes"] for bound in ("min", "opt", "max")} == {"a:1x3x224x224,b:1x8"}
    with pytest.raises(InputError, match="needs all of"):
        configure(pairing, DeviceChoice(options={f"{prefix}_profile_max_shapes": "b:8x8"}))


def test_tensorrt_rtx_is_given_its_device_as_an_object(machine, vendor_runtime, model, monkeypatch):
    machine(Chip("gpu", "nvidia", "RTX", memory_bytes=10 * GIB, bus="0000:41:00.0", ordinals={"cuda": 0}))
    vendor_runtime("NvTensorRTRTX")
    offered = [
        SimpleNamespace(
            ep_name=TENSORRT_RTX.ort_name,
            ep_metadata={"library_path": "plugin.so"},
            device=SimpleNamespace(type=onnxruntime.OrtHardwareDeviceType.GPU, metadata={"pci_bus_id": bus}),
        )
        for bus in ("0000:01:00.0", "0000:41:00.0")
    ]
    sent = []
    monkeypatch.setattr(onnxruntime, "get_ep_devices", lambda: offered)

    def add_provider(options, devices, provider_options):
        sent.extend([devices, provider_options, options.get_session_config_entry("ep.context_file_path")])
        raise RuntimeError("far enough")

    monkeypatch.setattr(onnxruntime.SessionOptions, "add_provider_for_devices", add_provider)
    with pytest.raises(DeviceError, match="far enough"):
        hotlap.load(model, provider="tensorrt-rtx")
    devices, options, engine_file = sent
    assert devices == [offered[1]]
    assert options == {
        **{"device_id": "0", "enable_cuda_graph": "0", "nv_max_workspace_size": str(7 * GIB)},
        "nv_runtime_cache_path": str(Path(engine_file).parent),
    }


def test_migraphx_gets_its_cache_by_variable_and_no_overrides(machine, vendor_runtime, model, monkeypatch):
    machine(RADEON, RADEON_890M)
    monkeypatch.setenv("ORT_MIGRAPHX_FP16_ENABLE", "1")
    seen = {}
    runtime = vendor_runtime("MIGraphX", MIGraphX=lambda call: seen.update(os.environ))
    loaded = hotlap.load(model, device="igpu", memory="balanced", options={"migraphx_bf16_enable": "True"})
    limit = str(8 * GIB * 70 // 100)
    assert runtime.calls[0].options == {"device_id": "1", "migraphx_bf16_enable": "1", "migraphx_mem_limit": limit}
    assert seen["ORT_MIGRAPHX_MODEL_CACHE_PATH"] == loaded.report["compile_cache"]["path"]
    assert "ORT_MIGRAPHX_FP16_ENABLE" not in seen
    assert os.environ["ORT_MIGRAPHX_FP16_ENABLE"] == "1" and "ORT_MIGRAPHX_MODEL_CACHE_PATH" not in os.environ
    assert "ORT_MIGRAPHX_FP16_ENABLE was ignored" in notes(loaded) and "does not enforce" in notes(loaded)
    assert (loaded.report["lower_precision"], loaded.report["memory_limit_bytes"]) == ("bf16", None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"migraphx_fp16_enable": 1, "migraphx_bf16_enable": 1}, "exclude each other"),
        ({"migraphx_fp8_enable": 1}, "calibration_table_name=FILE"),
        ({"migraphx_int8_enable": 1, "migraphx_int8_calibration_table_name": "absent"}, "not a file"),
    ],
)
def test_migraphx_options_that_would_do_nothing(machine, vendor_runtime, model, options, message):
    machine(RADEON)
    vendor_runtime("MIGraphX")
    with pytest.raises(InputError, match=message):
        hotlap.load(model, provider="migraphx", options=options)


def test_directml_takes_the_detected_adapter_and_its_session_rules(machine, vendor_runtime, model):
    machine(RADEON_890M, RTX)
    runtime = vendor_runtime("Dml")
    loaded = hotlap.load(model, device="dml", options={"disable_metacommands": 1, "fp16": 1}, memory="efficient")
    hotlap.load(model, device="igpu")
    card, built_in = runtime.calls
    assert card.options == {"device_id": "1", "disable_metacommands": "True", "fp16": "1"}
    assert built_in.options == {"device_id": "0"}
    assert not card.session_options.enable_mem_pattern
    assert card.session_options.execution_mode == onnxruntime.ExecutionMode.ORT_SEQUENTIAL
    assert "has no option fp16" in notes(loaded) and "cannot enforce a memory limit" in notes(loaded)


def test_directml_with_no_adapter_detected_asks_for_the_fastest(machine, vendor_runtime, model):
    machine()
    runtime = vendor_runtime("Dml")
    hotlap.load(model)
    assert runtime.calls[0].options == {"performance_preference": "high_performance", "device_filter": "gpu"}


@pytest.mark.parametrize(("provider", "overlaps"), [("Dml", False), ("CUDA", True)])
def test_directml_alone_runs_one_call_at_a_time(machine, vendor_runtime, model, monkeypatch, provider, overlaps):
    machine(RTX)
    vendor_runtime(provider)
    inside, crowds, company = [], [], threading.Event()
    company.set()

    def session_run(session, signature):
        def run(*arguments):
            inside.append(None)
            crowds.append(len(inside))
            company.set() if len(inside) > 1 else company.wait(60 if overlaps else 0.05)
            inside.pop()
            return session.run(*arguments)

        return run

    monkeypatch.setattr("hotlap.backends.providers.session.session_run", session_run)
    loaded = hotlap.load(model)
    company.clear()
    threads = [threading.Thread(target=loaded.run, args=(None, graphs.feed())) for _ in range(3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert (max(crowds) > 1) == overlaps


@pytest.fixture
def ryzen_ai(machine, vendor_runtime, monkeypatch, tmp_path):
    def set_up(family, release="1.8.0", behaviour=None):
        machine(RYZEN_AI[family])
        binaries = tmp_path / "RyzenAI" / release / "voe-4.0-win_amd64/xclbins"
        write_tree(binaries, {"phoenix/4x4.xclbin": "", "strix/AMD_AIE2P_4x4_Overlay.xclbin": ""})
        monkeypatch.setenv("RYZEN_AI_INSTALLATION_PATH", str(tmp_path / "RyzenAI" / release))
        monkeypatch.setattr(vitisai, "sys", SimpleNamespace(platform="win32"))
        return vendor_runtime("VitisAI", VitisAI=behaviour), binaries

    return set_up


def test_vitisai_gets_the_cache_path_as_it_is(ryzen_ai, model, tmp_path, monkeypatch):
    runtime, _ = ryzen_ai(STRIX)
    monkeypatch.chdir(tmp_path)
    write_tree(tmp_path, {"my cache/resnet.v2/compiled.rai": "from AMD's script", "vai.json": "{}"})
    loaded = hotlap.load(model, device="npu", vai_config="vai.json", cache_path="my cache/resnet.v2")
    assert runtime.calls[0].options == {
        **{"config_file": "vai.json", "target": "X2", "cache_dir": "my cache", "cache_key": "resnet.v2"},
        "enable_cache_file_io_in_mem": "0",
    }
    assert (loaded.report["compile_cache"]["state"], loaded.report["lower_precision"]) == ("hit", "bf16")

    graphs.dense(model, seed=1)
    with pytest.raises(InputError, match="compiled from another model"):
        hotlap.load(model, device="npu", vai_config="vai.json", cache_path="my cache/resnet.v2")
    assert (tmp_path / "my cache/resnet.v2/compiled.rai").exists()


@pytest.mark.parametrize(
    ("family", "release", "target", "binary"),
    [
        (PHOENIX, "1.8.0", "X1", "phoenix/4x4.xclbin"),
        (KRACKAN, "1.6.1", "X2", None),
        (STRIX, "1.5.0", None, "strix/AMD_AIE2P_4x4_Overlay.xclbin"),
    ],
)
def test_vitisai_target_and_binary_by_chip(ryzen_ai, model, family, release, target, binary):
    runtime, binaries = ryzen_ai(family, release)
    hotlap.load(model, device="npu")
    options = runtime.calls[0].options
    assert (options.get("target"), options.get("xclbin")) == (target, binary and str(binaries / binary))


def test_vitisai_before_1_4_spells_its_cache_keys_otherwise(ryzen_ai, model):
    runtime, _ = ryzen_ai(PHOENIX, "1.3.1")
    with pytest.raises(DeviceError, match="--vai-config"):
        hotlap.load(model, device="npu")
    hotlap.load(model, device="npu", vai_config=model)
    assert runtime.calls[0].options.keys() == {"config_file", "cacheDir", "cacheKey"}


@pytest.mark.parametrize("compile_cache", [True, False])
@pytest.mark.parametrize(("name", "on_npu"), [("NPU", 40), ("VAIML", 40), ("NPU", 0)])
def test_vitisais_own_report_decides_the_placement(ryzen_ai, model, name, on_npu, compile_cache):
    def compile_model(call):
        counts = {"all": on_npu + 2, "CPU": 2, name: on_npu}
        report = json.dumps({"deviceStat": [{"name": key, "nodeNum": count} for key, count in counts.items()]})
        folder = Path(call.options["cache_dir"], call.options["cache_key"])
        write_tree(folder, {os.environ["XLNX_ONNX_EP_REPORT_FILE"]: report})

    ryzen_ai(STRIX, behaviour=compile_model)
    if not on_npu:
        with pytest.raises(DeviceError, match="took none"):
            hotlap.load(model, device="npu", compile_cache=compile_cache)
        return
    placement = hotlap.load(model, device="npu", compile_cache=compile_cache).report["placement"]
    assert [entry["nodes"] for entry in placement["providers"]] == [40, 2]


def test_vitisai_finds_flexmlrts_dlls_on_windows(monkeypatch, tmp_path):
    (tmp_path / "flexmlrt/lib").mkdir(parents=True)
    added = []
    monkeypatch.setattr(vitisai, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(vitisai.sysconfig, "get_path", lambda name: str(tmp_path))
    monkeypatch.setattr(os, "add_dll_directory", added.append, raising=False)
    monkeypatch.setenv("PATH", "before")
    vitisai.add_dll_folders.__wrapped__()
    assert added == [str(tmp_path / "flexmlrt/lib")] and os.environ["PATH"] == f"{added[0]}{os.pathsep}before"


def test_openvinos_built_in_form_on_intels_gpus_and_npu(machine, vendor_runtime, model):
    machine(IRIS, ARC, INTEL_NPU)
    runtime = vendor_runtime("OpenVINO")
    hotlap.load(model, device="gpu", compile_cache=False)
    half = hotlap.load(model, provider="openvino", options={"device_type": "GPU.0", "precision": "fp16"})
    with pytest.raises(DeviceError):  # the stand-in's nodes are on the CPU, which this session forbids
        hotlap.load(model, device="npu", provider="openvino", compile_cache=False)
    card, built_in, npu = runtime.calls
    assert card.options == {"device_type": "GPU.1", "load_config": '{"GPU": {"INFERENCE_PRECISION_HINT": "f32"}}'}
    properties = {"INFERENCE_PRECISION_HINT": "f16", "CACHE_DIR": half.report["compile_cache"]["path"]}
    assert json.loads(built_in.options["load_config"]) == {"GPU": properties}
    assert (half.report["device"], half.report["lower_precision"]) == ("igpu:0", "fp16")
    assert npu.options == {"device_type": "NPU", "load_config": '{"NPU": {}}'}
    assert npu.session_options.get_session_config_entry("session.disable_cpu_ep_fallback") == "1"


def test_qnn_is_given_a_backend_type_or_a_path_never_both(vendor_runtime):
    vendor_runtime("QNN")
    npu, gpu = (
        ProviderDevice(QNN, Chip("npu", "qualcomm", "Hexagon")),
        ProviderDevice(QNN, Chip("igpu", "qualcomm", "Adreno")),
    )
    on_npu, on_gpu = configure(npu, DeviceChoice()), configure(gpu, DeviceChoice())
    assert (on_npu.options, on_npu.precision) == ({"backend_type": "htp"}, "fp16")
    assert (on_gpu.options, on_gpu.precision) == ({"backend_type": "gpu"}, None)
    assert configure(npu, DeviceChoice(options={"backend_path": "QnnHtp.dll"})).options == {
        "backend_path": "QnnHtp.dll"
    }


def test_an_unknown_provider_gets_its_options_untouched(machine, vendor_runtime, model):
    machine()
    runtime = vendor_runtime("Xnnpack")
    loaded = hotlap.load(model, provider="XnnpackExecutionProvider", options={"intra_op_num_threads": 2, "a": "True"})
    assert runtime.calls[0].options == {"intra_op_num_threads": "2", "a": "True"}
    assert loaded.report["device"] == "cpu"

"""Exactly what each vendor's provider is sent. The key names are the vendors' own."""

import json
import os
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from hardware import compilers, graphs
from hardware.machines import A4000, APPLE, ARC, GIB, INTEL_NPU, IRIS, RADEON, RADEON_890M, RTX, RYZEN_AI, write_tree

import hotlap
from hotlap.backends.providers import installed, trial, vitisai
from hotlap.backends.providers.choice import DeviceChoice
from hotlap.backends.providers.configure import configure
from hotlap.backends.providers.selection import ProviderDevice
from hotlap.backends.providers.table import MIGRAPHX, QNN, TENSORRT, TENSORRT_RTX, VITISAI
from hotlap.errors import DeviceError, InputError
from hotlap.hardware.chips import KRACKAN, PHOENIX, STRIX, Chip
from hotlap.plans.export.folder import export_plan
from hotlap.rewrites import fp16, qdq


def notes(model):
    return " ".join(model.report["device_notes"])


@pytest.fixture
def mac(machine, vendor_runtime):
    machine(*APPLE)
    return vendor_runtime("CoreML", CoreML=compilers.core_ml)


@pytest.mark.parametrize("asked", [{}, {"provider": "coreml"}])
def test_coreml_defaults_to_the_gpu_in_float32(mac, model, tmp_path, asked):
    loaded = hotlap.load(model, **asked)
    (call,) = mac.calls
    assert Path(call.options.pop("ModelCacheDirectory")).parent == tmp_path / "cache/compiled"
    assert call.options == {"ModelFormat": "MLProgram", "MLComputeUnits": "CPUAndGPU"}
    assert (call.enable_fallback, call.unit) == (0, "GPU")
    assert (loaded.report["device"], loaded.report["lower_precision"]) == ("igpu:0", None)


@pytest.mark.parametrize("is_half", [False, True])
def test_coreml_reports_the_neural_engine_only_for_a_format_that_can_run_there(mac, model, tmp_path, is_half):
    path = graphs.rewritten(fp16, model, [graphs.feed()]) if is_half else model
    loaded = hotlap.load(path, device="npu")
    assert (loaded.report["device"], loaded.report["lower_precision"]) == ("npu:0", "fp16")
    assert mac.calls[0].unit == "Neural Engine"
    export_plan(loaded.save(tmp_path / "m.lap"), tmp_path / "app")
    exported = json.loads((tmp_path / "app/settings.json").read_text())["provider_options"]
    assert exported["ModelFormat"] == mac.calls[0].options["ModelFormat"]
    with pytest.raises(DeviceError, match="float32 ML program never runs on the Neural Engine"):
        hotlap.load(model, device="npu", options={"ModelFormat": "MLProgram"})


def test_a_plan_whose_neural_engine_was_really_the_cpu_is_checked_again(mac, model, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        identity = {"device": APPLE[1].name, "driver": None, "onnxruntime": onnxruntime.__version__}
        earlier.setattr("hotlap.backends.providers.backend.device_identity", lambda _: identity)
        plan = hotlap.load(model, device="npu").save(tmp_path / "m.lap")
    mac.behaviour["CoreMLExecutionProvider"] = lambda call: setattr(call, "model", graphs.dense(model, seed=1))
    assert hotlap.load(plan, compile_cache=False).report["device"] == "cpu"


def test_coreml_gets_no_gemm_whose_weights_it_would_write_as_text(mac, tmp_path):
    signature, body = "(float[2, 16] x) => (float[2, 16] y)", "h = MatMul(x, a) y = Add(h, b)"
    report = hotlap.load(graphs.save(tmp_path / "m.onnx", signature, body, a=(16, 16), b=(16,))).report
    assert {entry["operator"] for entry in report["placement"]["operator_times"]} == {"MatMul", "Add"}


def test_coreml_gets_external_weights_inline_on_an_older_runtime(mac, tmp_path, monkeypatch):
    half = graphs.rewritten(fp16, graphs.mostly_dense(tmp_path / "m.onnx"), [graphs.feed()])
    monkeypatch.setattr(onnxruntime, "__version__", "1.23.2")
    assert hotlap.load(half, device="npu").report["error"] < 0.01
    monkeypatch.setattr("hotlap.backends.providers.coreml._LARGEST_MESSAGE", 1000)
    with pytest.raises(DeviceError, match=r"over 2 GB.*onnxruntime>=1\.30"):
        hotlap.load(half, device="npu")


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
def test_a_shape_profile_must_be_whole(provider, prefix):
    pairing = ProviderDevice(provider, RTX)
    with pytest.raises(InputError, match="needs all of"):
        configure(pairing, DeviceChoice(options={f"{prefix}_profile_max_shapes": "b:8x8"}))


def test_tensorrt_finds_a_table_that_was_named_from_the_working_folder(machine, vendor_runtime, model, monkeypatch):
    machine(RTX)
    tables, key = [], "trt_int8_calibration_table_name"

    def read_table(call):
        tables.append(Path(call.options["trt_engine_cache_path"], call.options[key]).read_text())

    vendor_runtime("Tensorrt", "CUDA", Tensorrt=read_table)
    monkeypatch.chdir(model.parent)
    Path("table").write_text("ranges")
    hotlap.load(model, provider="tensorrt", options={"trt_int8_enable": 1, key: "table"})
    assert tables == ["ranges"]


def test_tensorrts_advice_names_the_release_that_onnx_runtime_links(machine, vendor_runtime, model):
    machine(RTX)
    vendor_runtime()
    with pytest.raises(DeviceError, match="install TensorRT 10"):
        hotlap.load(model, provider="tensorrt")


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


def test_migraphx_comes_from_amds_folder_alone(machine, vendor_runtime, model):
    machine(RADEON)
    vendor_runtime()
    with pytest.raises(DeviceError, match=r"--no-index --no-deps onnxruntime-migraphx -f .*onnxruntime-ep-migraphx"):
        hotlap.load(model, provider="migraphx")


@pytest.fixture
def migraphx_plugin(machine, vendor_runtime, monkeypatch, tmp_path):
    """AMD's packages, and an ONNX Runtime that takes the plugin as far as its options."""
    machine(RADEON)
    vendor_runtime()
    plugin = f"get_ep_names = lambda: ['Other', '{MIGRAPHX.ort_name}']\nget_library_paths = lambda: ['a.so', 'b.so']"
    write_tree(tmp_path / "site", {"onnxruntime_ep_migraphx.py": plugin, "migraphx.py": ""})
    monkeypatch.syspath_prepend(tmp_path / "site")
    offered, sent = [], []

    def register(name, library):
        assert library == "b.so" and "migraphx" in sys.modules
        offered.append(
            SimpleNamespace(ep_name=name, device=SimpleNamespace(type=onnxruntime.OrtHardwareDeviceType.GPU))
        )

    def add_provider(_, devices, options):
        sent.append((options, dict(os.environ)))
        raise RuntimeError("far enough")

    monkeypatch.setattr(onnxruntime, "register_execution_provider_library", register)
    monkeypatch.setattr(onnxruntime, "get_ep_devices", lambda: offered)
    monkeypatch.setattr(onnxruntime.SessionOptions, "add_provider_for_devices", add_provider)
    yield sent
    for name in ("onnxruntime_ep_migraphx", "migraphx"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("key", ["migraphx_fp16_enable", "fp16_enable"])
def test_migraphxs_plugin_is_found_and_gets_its_own_keys(migraphx_plugin, model, monkeypatch, tmp_path, key):
    monkeypatch.setenv("ORT_MIGRAPHX_CACHE_DIR", "stale")
    with pytest.raises(DeviceError, match="far enough"):
        hotlap.load(model, device="gpu", options={key: True})
    ((options, environment),) = migraphx_plugin
    assert Path(options.pop("cache_dir")).parent == tmp_path / "cache/compiled"
    assert options == {"device_id": "0", "fp16_enable": "1"} and "ORT_MIGRAPHX_CACHE_DIR" not in environment
    assert configure(ProviderDevice(MIGRAPHX, RADEON), DeviceChoice(options={key: "1"})).precision == "fp16"


def test_an_empty_package_under_a_plugins_name_is_called_that(migraphx_plugin, model, tmp_path):
    write_tree(tmp_path / "site", {"onnxruntime_ep_migraphx.py": ""})
    with pytest.raises(DeviceError, match="onnxruntime_ep_migraphx holds no library"):
        hotlap.load(model, device="gpu")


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
    def set_up(family, release="1.7.1", behaviour=None):
        machine(RYZEN_AI[family])
        binaries = tmp_path / "RyzenAI" / release / "voe-4.0-win_amd64/xclbins"
        write_tree(binaries, {"phoenix/4x4.xclbin": ""} if release < "1.8" else {})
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
        **{"config_file": str(tmp_path / "vai.json"), "cache_dir": "my cache", "cache_key": "resnet.v2"},
        "enable_cache_file_io_in_mem": "0",
    }
    assert (loaded.report["compile_cache"]["state"], loaded.report["lower_precision"]) == ("hit", "bf16")

    graphs.dense(model, seed=1)
    with pytest.raises(InputError, match="compiled from another model"):
        hotlap.load(model, device="npu", vai_config="vai.json", cache_path="my cache/resnet.v2")
    assert (tmp_path / "my cache/resnet.v2/compiled.rai").exists()


@pytest.mark.parametrize("family", [PHOENIX, STRIX, KRACKAN])
def test_vitisai_target_and_binary_by_chip(ryzen_ai, model, family):
    runtime, binaries = ryzen_ai(family)
    hotlap.load(model, device="npu")
    sent = {key: value for key, value in runtime.calls[0].options.items() if "cache" not in key}
    phoenix = {"target": "X1", "xlnx_enable_py3_round": "0", "xclbin": str(binaries / "phoenix/4x4.xclbin")}
    assert sent == (phoenix if family == PHOENIX else {})


def test_phoenix_names_the_last_release_that_has_its_binary(ryzen_ai, model):
    ryzen_ai(PHOENIX, "1.8.0")
    with pytest.raises(DeviceError, match=r"xclbin is missing.*Ryzen AI 1\.7\.1"):
        hotlap.load(model, device="npu")


@pytest.mark.parametrize("family", [PHOENIX, STRIX])
def test_a_healthy_ryzen_ai_npu_passes_its_trial(ryzen_ai, tmp_path, family):
    ryzen_ai(family, behaviour=compilers.ryzen_ai)
    trial.main("vitisai", json.dumps(asdict(RYZEN_AI[family])), str(tmp_path / "result.json"))
    assert json.loads((tmp_path / "result.json").read_text()).keys() == {"lower_precision"}


def test_phoenix_takes_the_int8_model_that_tune_makes_for_it(ryzen_ai, tmp_path):
    ryzen_ai(PHOENIX, behaviour=compilers.ryzen_ai)
    source = graphs.convolutional(tmp_path / "m.onnx")
    feeds = [{"x": x} for x in np.random.default_rng(0).standard_normal((20, 1, 4, 8, 8), np.float32)]
    with pytest.raises(DeviceError, match=r"took none.*only int8 convolutional models"):
        hotlap.load(source, feeds, device="npu")
    variants = [variant for variant in VITISAI.variants if variant.not_on != PHOENIX]
    for settings in ({key: value for key, value in each.graph.items() if key != "name"} for each in variants):
        int8 = graphs.rewritten(qdq, source, feeds, **settings)
        got, (expected,) = hotlap.load(int8, feeds, device="npu")(feeds[0]["x"]), graphs.reference(source, feeds[0])
        assert 1e-4 < np.linalg.norm(got - expected) / np.linalg.norm(expected) < 0.05
    nodes = onnx.load(int8).graph.node
    writers = {node.output[0]: node.op_type for node in nodes}
    assert [writers[node.input[0]] for node in nodes if node.op_type == "Relu"] == ["Conv", "Add"]


def test_amds_runtime_is_repaired_with_numpy_1(machine, monkeypatch):
    machine(RYZEN_AI[STRIX])
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr(installed, "installed_builds", lambda: (("onnxruntime-vitisai", "1.23.3"),))
    monkeypatch.setattr(installed, "version_of", lambda package: "2.4.6")
    assert {device.fix for device in hotlap.devices()} == {'pip install "numpy<2"'}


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

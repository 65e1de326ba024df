"""A Model as an InferenceSession, compared with a real one, whichever backend serves it."""

import json
import os
import pickle
import queue
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
import toy
from onnxruntime.capi import _pybind_state as native

import hotlap
from hotlap.backends.interface import Runner
from hotlap.backends.onnxruntime import BASELINE
from hotlap.backends.providers import installed
from hotlap.backends.providers.table import WEBGPU
from hotlap.backends.recipe import Recipe
from hotlap.errors import DeviceError, InputError
from hotlap.hardware.cpu import physical_cores
from hotlap.plans.export.folder import export_plan
from hotlap.plans.plan import Plan, read_plan, this_machine
from hotlap.plans.route import Route
from hotlap.system.files import folder_digests

FIXTURES = Path(__file__).parent.parent / "fixtures"
CPU, ABSENT = "CPUExecutionProvider", "RknpuExecutionProvider"
X = toy.normal(3, 32)
CLEAN = [{"name": "clean"}]
WINNERS = {
    "onnxruntime": Recipe("ort, tidy", "onnxruntime", rewrites=CLEAN, options={"spin": False}),
    "openvino": replace(toy.OPENVINO, rewrites=CLEAN),
    "native": toy.native("fp32"),
}
FIGURES = {"speedup": 2.0, "speedup_interval": [1.9, 2.1], "error": 1e-7}


def described(path):
    model = onnx.load(path)
    model.producer_name, model.domain, model.doc_string, model.model_version = "maker", "org.example", "é model", 7
    model.graph.name, model.graph.doc_string = "net", "its graph"
    onnx.helper.set_model_props(model, {"names": "{0: 'cat'}", "stride": "32"})
    onnx.save(model, path)
    return path


def plan_with(source, recipe, folder):
    """A stored plan that `recipe` won, with no search."""
    (folder / "source").mkdir(parents=True)
    shutil.copy(source, folder / "source" / "model.onnx")
    built = toy.model_with(Path(shutil.copy(source, folder / "m.onnx")), recipe)._router.plan
    routes = [built.routes[0], Route(BASELINE, "source/model.onnx")]
    files = {name: digest for r in routes for name, digest in folder_digests(folder, r.model.split("/")[0]).items()}
    report = {"model": source.name, **FIGURES, "winner": {"recipe": recipe.name, "latency_ms": 1.0}}
    plan = Plan(folder, built.signature, routes, files=files, machine=this_machine(), report=report)
    return plan.copy_to(folder.with_suffix(".lap")).folder


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("session")
    source = described(toy.mlp(folder / "m.onnx"))
    plans = {name: plan_with(source, recipe, folder / name) for name, recipe in WINNERS.items()}
    real = ort.InferenceSession(source)
    return SimpleNamespace(source=source, paths={"untuned": source, **plans}, real=real, y=real.run(None, {"x": X})[0])


@pytest.fixture(params=["untuned", *WINNERS])
def path(stored, request):
    return stored.paths[request.param]


@pytest.fixture
def model(path):
    return hotlap.load(path)


def options_with(entries=(), **fields):
    options = ort.SessionOptions()
    for name, value in fields.items():
        setattr(options, name, value)
    for key in entries:
        options.add_session_config_entry(key, "1")
    return options


def metadata_of(session):
    names = [name for name in dir(ort.ModelMetadata) if name[0] != "_"]
    return {name: getattr(session.get_modelmeta(), name) for name in names}


def is_close(actual, expected):
    return actual.shape == expected.shape and np.allclose(actual, expected, rtol=1e-4, atol=1e-5)


def fast_calls(model):
    return next(iter(model.calls.values()))


def test_every_public_member_is_there(model):
    for ours, theirs in ((model, ort.InferenceSession), (model.io_binding(), ort.IOBinding)):
        assert {name for name in dir(theirs) if name[0] != "_"} <= set(dir(ours))


def test_what_it_says_of_itself(model, stored):
    real = stored.real
    assert metadata_of(model) == metadata_of(real) and model.get_modelmeta().version == 7
    plain = "providers provider_options overridable_initializers tuning_results profiling_start_time_ns"
    for member in (*(f"get_{name}" for name in plain.split()), "end_profiling", "release_captured_graph"):
        assert getattr(model, member)() == getattr(real, member)(), member
    for member in ("get_input_memory_infos", "get_output_memory_infos"):
        assert [each.name for each in getattr(model, member)()] == [each.name for each in getattr(real, member)()]
    assert [each.ep_name for each in model.get_input_epdevices()] == [CPU]
    assert isinstance(model.get_session_options(), ort.SessionOptions)
    assert model.create_ortvalue_from_shape_and_type([2, 3], np.float32, "cpu").shape() == [2, 3]
    assert Path(model._model_path).read_bytes() == stored.source.read_bytes() and model._model_bytes is None


def test_ort_values(model, stored):
    value = ort.OrtValue.ortvalue_from_numpy(X)
    assert is_close(model.run_with_ort_values(None, {"x": value})[0].numpy(), stored.y)
    feeds, fetches = native.OrtValueVector(), native.OrtValueVector()
    feeds.push_back(value._get_c_value())
    cpu = ort.OrtDevice.make("cpu", 0)._get_c_device()
    model.run_with_ortvaluevector(ort.RunOptions(), ["x"], feeds, ["y"], fetches, [cpu])
    model.run(None, {"x": -X})  # which would reuse memory that the vector does not own
    assert len(fetches) == 1 and is_close(fetches[0].numpy(), stored.y) and fast_calls(model) == 3


def test_io_binding(model, stored):
    binding, x, y = model.io_binding(), np.zeros_like(X), np.zeros_like(stored.y)
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    model.run_with_iobinding(binding)
    first = binding.copy_outputs_to_cpu()[0]
    assert is_close(binding.get_outputs()[0].numpy(), stored.y)
    assert is_close(binding.get_outputs_as_ortvaluevector()[0].numpy(), stored.y)
    binding.bind_input("x", "cpu", 0, onnx.TensorProto.FLOAT, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    x[:] = -X  # after it was bound
    model.run_with_iobinding(binding)
    assert is_close(y, stored.real.run(None, {"x": -X})[0]) and is_close(first, stored.y)
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X))
    binding.bind_ortvalue_output("y", value := ort.OrtValue.ortvalue_from_shape_and_type([3, 10], np.float32))
    model.run_with_iobinding(binding)
    assert is_close(value.numpy(), stored.y) and fast_calls(model) == 3


def test_a_bad_binding(stored):
    model, small = hotlap.load(stored.paths["native"]), np.zeros((2, 10), np.float32)
    binding = model.io_binding()
    binding.bind_cpu_input("x", X)
    with pytest.raises(InputError, match="No output is bound"):
        model.run_with_iobinding(binding)
    binding.bind_output("y", "cpu", 0, np.float32, small.shape, small.ctypes.data)
    with pytest.raises(InputError, match=r"\[3, 10\], and its buffer is tensor\(float\) \[2, 10\]"):
        model.run_with_iobinding(binding)
    assert not small.any()
    with pytest.raises(InputError, match="inputs are 'x', not 'z'"):
        binding.bind_cpu_input("z", X)
    with pytest.raises(InputError, match="by its address on cuda"):
        binding.bind_input("x", "cuda", 0, np.float32, X.shape, X.ctypes.data)
    with pytest.raises(InputError, match="the model that made it"):
        hotlap.load(stored.paths["native"]).run_with_iobinding(binding)


def test_binding_a_type_that_numpy_lacks(tmp_path):
    source = toy.write(tmp_path / "m.onnx", "(bfloat16[n] x) => (bfloat16[n] y) { y = Identity(x) }")
    model, x = toy.model_with(source, BASELINE), np.array([1.5, -2], ml_dtypes.bfloat16)
    binding, y = model.io_binding(), np.zeros_like(x)
    binding.bind_input("x", "cpu", 0, onnx.TensorProto.BFLOAT16, [2], x.ctypes.data)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.BFLOAT16, [2], y.ctypes.data)
    model.run_with_iobinding(binding)
    assert y.tolist() == binding.copy_outputs_to_cpu()[0].tolist() == [1.5, -2]


def test_onnx_runtimes_own_binding_is_answered_by_the_source(model, stored, caplog):
    binding = ort.IOBinding(model)
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    model.run_with_iobinding(binding)
    assert is_close(binding.copy_outputs_to_cpu()[0], stored.y) and model.calls[BASELINE.name] == 1
    assert ("the source answers" in caplog.text) == (len(model.calls) > 1)


def test_run_async(model, stored):
    answers = queue.SimpleQueue()
    for x in (X, X[:, :5]):
        model.run_async(None, {"x": x}, lambda *answer: answers.put(answer), x.shape[1])
    results = {key: (outputs, error) for outputs, key, error in (answers.get(timeout=60) for _ in range(2))}
    assert is_close(results[32][0][0], stored.y) and results[32][1] == ""
    assert results[5][0] == [] and "Input 'x' takes" in results[5][1]
    with pytest.raises(ValueError, match="missing 'x'"):
        model.run_async(None, {}, print, None)


def test_run_options_and_the_runtimes_errors(model, stored):
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert is_close(model.run(None, {"x": X}, options)[0], stored.y)
    options.terminate = True
    with pytest.raises(native.Fail, match="terminate"):
        model.run(None, {"x": X}, options)
    with pytest.raises(InputError, match="RunOptions, not a dict"):
        model.run(None, {"x": X}, {})
    with pytest.raises(native.InvalidArgument) as caught:
        model.run(None, {"x": X[:, :5]})
    assert isinstance(caught.value, InputError) and type(pickle.loads(pickle.dumps(caught.value))) is InputError
    assert fast_calls(model) == 1


def test_overridable_initializers_and_adapters(tmp_path):
    text, b = "(float[n, 2] x, float[2] b) => (float[n, 2] y) { y = Add(x, b) }", np.float32([1, 1])
    model = toy.model_with(toy.write(tmp_path / "m.onnx", text, b=b), WINNERS["openvino"])
    assert [(each.name, each.shape) for each in model.get_overridable_initializers()] == [("b", [2])]
    assert hotlap.load(toy.write(tmp_path / "old.onnx", text, 8, 3, b=b)).get_overridable_initializers() == []
    stored, adapter, options = ort.AdapterFormat(), ort.LoraAdapter(), ort.RunOptions()
    stored.set_parameters({"b": ort.OrtValue.ortvalue_from_numpy(5 * b)})
    stored.export_adapter(str(tmp_path / "a.onnx_adapter"))
    adapter.Load(str(tmp_path / "a.onnx_adapter"))
    options.add_active_adapter(adapter)
    feed = {"x": np.zeros((1, 2), np.float32)}
    assert [model.run(None, feed, each)[0][0, 0] for each in (None, options, None)] == [1, 5, 1]
    assert fast_calls(model) == 2


def test_members_that_need_a_session_are_refused_by_name(stored):
    model = hotlap.load(stored.paths["native"])
    calls = {"get_provider_graph_assignment_info": [], "set_ep_dynamic_options": [{}], "set_tuning_results": [[{}]]}
    for member, arguments in calls.items():
        with pytest.raises(InputError, match=f"{member} needs .* 'native fp32'"):
            getattr(model, member)(*arguments)
    for name in ("untuned", "onnxruntime"):
        model = hotlap.load(stored.paths[name], options_with(["session.record_ep_graph_assignment_info"]))
        assert [part.ep_name for part in model.get_provider_graph_assignment_info()][:1] == [CPU]


def test_the_constructors_forms(path, stored):
    options = options_with(enable_mem_pattern=False, inter_op_num_threads=1)
    for model in (
        hotlap.load(path, options, [CPU]),
        hotlap.load(path, None, [CPU], [{}]),
        hotlap.load(path_or_bytes=str(path), sess_options=options, providers=[(CPU, {})], enable_fallback=0),
        hotlap.load(path, providers=[]),
        hotlap.load(path, providers=ort.get_available_providers()),
    ):
        assert is_close(model(X), stored.y) and fast_calls(model) == 1 and CPU in model.get_providers()
    assert not hotlap.load(path, options).get_session_options().enable_mem_pattern


def test_a_missing_provider_is_an_error_unless_the_cpu_is_allowed(path):
    with pytest.raises(DeviceError, match=ABSENT):
        hotlap.load(path, providers=[ABSENT])
    for model in (hotlap.load(path, providers=[ABSENT, CPU]), hotlap.load(path, None, [ABSENT], enable_fallback=1)):
        assert model.get_providers() == [CPU]
        assert model.report["fallbacks"] == [{"device": "npu", "provider": ABSENT, "reason": "it is not installed"}]


def test_a_plan_for_a_device_follows_the_list(stored, tmp_path):
    plan = hotlap.load(stored.source, provider="openvino-native").save(tmp_path / "m.lap")
    providers = hotlap.load(plan).get_providers()
    model = hotlap.load(plan, providers=providers)
    assert model.get_providers() == providers == ["OpenVINOExecutionProvider", CPU]
    assert is_close(model(X), stored.y) and model.calls["openvino-native on cpu"] == 1
    if not installed.form_of(WEBGPU):
        model = hotlap.load(FIXTURES / "provider-1.lap", providers=[WEBGPU.ort_name, CPU])
        assert model.get_providers() == [CPU] and model.report["fallbacks"][0]["provider"] == "webgpu"
        with pytest.raises(DeviceError, match=WEBGPU.ort_name):
            hotlap.load(FIXTURES / "provider-1.lap", providers=[WEBGPU.ort_name])


def test_set_providers(path, stored):
    model = hotlap.load(path, threads=1)
    with pytest.raises(DeviceError, match=ABSENT):
        model.set_providers([ABSENT])
    assert is_close(model(X), stored.y)
    model.set_providers([ABSENT, CPU], [{}, {}])
    assert is_close(model(X), stored.y) and fast_calls(model) == 1 and model.report["fallbacks"]
    assert model.get_session_options().intra_op_num_threads == 1


@pytest.mark.skipif("AzureExecutionProvider" not in ort.get_available_providers(), reason="needs a second provider")
def test_providers_reach_the_session(stored):
    model = hotlap.load(stored.source)
    model.set_providers(["AzureExecutionProvider", CPU])  # it takes no node of this model, and contacts nothing
    assert model.get_providers() == ["AzureExecutionProvider", CPU] and is_close(model(X), stored.y)


def test_a_failing_device_is_left_only_after_enable_fallback(stored):
    def fail(*_):
        raise DeviceError("the device was lost")

    model = hotlap.load(stored.source)
    model._router.adopt(Runner(fail))
    model.enable_fallback()
    model.disable_fallback()
    with pytest.raises(DeviceError):
        model(X)
    model.enable_fallback()
    assert is_close(model(X), stored.y) and model.report["fallbacks"][0]["reason"] == "the device was lost"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"threads": -1}, "threads must be"),
        ({"threads": 1.5}, "threads must be"),
        ({"threads": 1, "sess_options": options_with(intra_op_num_threads=2)}, "disagree"),
        ({"sess_options": {}}, "SessionOptions, not a dict"),
        ({"providers": CPU}, "must be a list"),
        ({"providers": [(CPU, 1)]}, "pairs"),
        ({"providers": [CPU], "provider_options": []}, "one dict for each"),
        ({"provider_options": [{"a": 1}]}, "go with providers"),
        ({"providers": [CPU], "device": "cpu"}, "providers= and device="),
        ({"disabled_optimizers": "ConstantFolding"}, "list of names"),
    ],
)
def test_bad_arguments(stored, keywords, message):
    with pytest.raises(InputError, match=message):
        hotlap.load(stored.source, **keywords)


def test_a_file_gets_every_option(stored, tmp_path):
    options = options_with(optimized_model_filepath=str(tmp_path / "fused.onnx"))
    options.add_free_dimension_override_by_name("batch", 3)
    options.add_initializer("b2", value := ort.OrtValue.ortvalue_from_numpy(np.full(10, 100, np.float32)))
    model = hotlap.load(stored.source, options, threads=1, disabled_optimizers=["MatMulAddFusion"])
    assert "MatMul" in [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert model.get_inputs()[0].shape == [3, 32] and is_close(model(X), stored.y - toy.normal(10) + value.numpy())
    assert model.get_session_options().intra_op_num_threads == 1 and options.intra_op_num_threads == 0
    with pytest.raises(TypeError, match="sess_options"):
        pickle.dumps(model)


@pytest.mark.parametrize("name", ["untuned", "onnxruntime"])
def test_profiling(stored, tmp_path, name):
    options = options_with(enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    model = hotlap.load(stored.paths[name], options)
    model(X)
    assert model.get_profiling_start_time_ns() > 0
    file = Path(model.end_profiling())
    assert list(tmp_path.glob("profile*")) == [file]
    assert "model_run" in [event["name"] for event in json.loads(file.read_text())]


def test_a_plan_joins_its_settings_with_the_callers(stored):
    options = options_with(["session.disable_prepacking"])
    model = hotlap.load(stored.paths["onnxruntime"], options)
    entry = model.get_session_options().get_session_config_entry
    assert (entry("session.disable_prepacking"), entry("session.intra_op.allow_spinning")) == ("1", "0")
    assert model.report["speedup"] is model.report["error"] is None
    with pytest.raises(RuntimeError):
        options.get_session_config_entry("session.intra_op.allow_spinning")


@pytest.mark.parametrize("name", ["native", "openvino"])
@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"sess_options": options_with(enable_profiling=True)}, "enable_profiling"),
        ({"sess_options": options_with(use_deterministic_compute=True)}, "use_deterministic_compute"),
        ({"sess_options": options_with(["session.intra_op.allow_spinning"])}, "session.intra_op.allow_spinning"),
        ({"disabled_optimizers": ["ConstantFolding"]}, "disabled_optimizers"),
        ({"providers": [(CPU, {"use_arena": 0})]}, "use_arena"),
    ],
)
def test_another_backend_refuses_what_only_a_session_has(stored, name, keywords, named):
    with pytest.raises(InputError, match=f"{name} fp32.*{named}"):
        hotlap.load(stored.paths[name], **keywords)


@pytest.mark.parametrize("name", WINNERS)
def test_a_plan_refuses_options_that_describe_the_graph(stored, name, tmp_path):
    value = ort.OrtValue.ortvalue_from_numpy(np.zeros(10, np.float32))
    changes = {
        "add_initializer..b2": lambda options: options.add_initializer("b2", value),
        "b2": lambda options: options.add_external_initializers(["b2"], [value]),
        "by_name..batch": lambda options: options.add_free_dimension_override_by_name("batch", 1),
        "optimized_model": lambda options: setattr(options, "optimized_model_filepath", str(tmp_path / "o.onnx")),
    }
    for named, change in changes.items():
        change(options := ort.SessionOptions())
        with pytest.raises(InputError, match=named):
            hotlap.load(stored.paths[name], options)


@pytest.mark.skipif(physical_cores() < 2, reason="needs two cores")
@pytest.mark.parametrize("name", WINNERS)
def test_threads_size_the_winners_pool(tmp_path, name):
    plan = plan_with(toy.mlp(tmp_path / "wide.onnx", 4096), WINNERS[name], tmp_path / "wide")
    script = """import sys, time, numpy, psutil, hotlap
model, x = hotlap.load(sys.argv[1], threads=int(sys.argv[2])), numpy.ones((2048, 32), "f")
model(x)
busy = lambda: {each.id: each.user_time + each.system_time for each in psutil.Process().threads()}
before, start = busy(), time.process_time()
while time.process_time() < start + 1: model(x)
print(sum(used - before.get(id, 0) > 0.05 for id, used in busy().items()), len(before), *model.calls.values())"""
    quiet = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    one, two = (subprocess.check_output([sys.executable, "-c", script, plan, n], env=quiet).split() for n in "12")
    assert int(one[0]) == 1 and int(one[1]) < int(two[1]) and int(one[3]) == 0


@pytest.mark.parametrize("name", WINNERS)
def test_the_report_drops_a_speed_that_was_not_measured(stored, name):
    path, other = stored.paths[name], physical_cores() + 1
    assert FIGURES.items() <= hotlap.load(path, options_with(log_severity_level=3)).report.items()
    assert FIGURES.items() <= hotlap.load(path, threads=physical_cores()).report.items()
    model = hotlap.load(path, threads=other)
    for report in (model.report, pickle.loads(pickle.dumps(model)).report):
        assert report["speedup"] is report["speedup_interval"] is report["winner"]["latency_ms"] is None
        assert report["error"] == FIGURES["error"] and f"threads={other}" in report["notes"][-1]
    assert read_plan(model.save(path.with_name("again.lap"))).report["speedup"] == 2


def test_load_can_take_the_classs_own_place(path, stored, monkeypatch):
    monkeypatch.setattr(ort, "InferenceSession", hotlap.load)
    assert is_close(ort.InferenceSession(str(path), ort.SessionOptions(), [CPU]).run(None, {"x": X})[0], stored.y)


def test_a_custom_operator_library(tmp_path):
    extensions = pytest.importorskip("onnxruntime_extensions")
    text = """<ir_version: 8, opset_import: ["": 17, "ai.onnx.contrib": 1]>
        graph (string[n] x) => (string[n] y) { y = ai.onnx.contrib.StringUpper(x) }"""
    onnx.save(onnx.parser.parse_model(text), source := tmp_path / "m.onnx")
    options, feed = ort.SessionOptions(), {"x": np.array(["abc"], object)}
    options.register_custom_ops_library(extensions.get_library_path())
    model = hotlap.load(source, options, threads=1)
    model.set_providers([CPU])
    saved = hotlap.load(model.save(tmp_path / "m.lap"), options)
    for each in (model, saved, hotlap.load(source.read_bytes(), options)):
        assert each.run(None, feed)[0].tolist() == ["ABC"]
    with pytest.raises(InputError, match=r"StringUpper.*sess_options"):
        hotlap.load(source)
    with pytest.raises(InputError, match=r"StringUpper.*other processes"):
        hotlap.tune(source, [feed], budget=5)


def test_metadata_reaches_exports(stored, tmp_path):
    expected = metadata_of(stored.real)
    for name in WINNERS:
        export_plan(stored.paths[name], tmp_path / name)
        assert json.loads((tmp_path / name / "settings.json").read_bytes())["metadata"] == expected
    for name in ("onnxruntime", "native"):
        assert metadata_of(ort.InferenceSession(tmp_path / name / "model.onnx")) == expected
    exported = pytest.importorskip("openvino").Core().read_model(tmp_path / "openvino" / "model.xml")
    assert exported.get_rt_info(["framework", "names"]).astype(str) == "{0: 'cat'}"


@pytest.mark.parametrize("name", ["version-1.lap", "nncf/static.lap"])
def test_metadata_of_a_version_1_plan(name):
    source = ort.InferenceSession(FIXTURES / name / "source" / "model.onnx")
    assert metadata_of(hotlap.load(FIXTURES / name)) == metadata_of(source)


def test_a_server_without_onnx_whose_plan_is_gone(stored, tmp_path):
    script = """import dataclasses, json, shutil, sys
sys.modules["onnx"] = None
import hotlap, onnxruntime
model = hotlap.load(sys.argv[1], onnxruntime.SessionOptions())
shutil.rmtree(sys.argv[1])
print(json.dumps(dataclasses.asdict(model.get_modelmeta())))"""
    copy = shutil.copytree(stored.paths["onnxruntime"], tmp_path / "m.lap")
    assert json.loads(subprocess.check_output([sys.executable, "-c", script, copy])) == metadata_of(stored.real)


def test_a_tuned_module():
    torch = pytest.importorskip("torch")
    module = torch.nn.Conv2d(2, 1, 1).eval()
    module.load_state_dict({"weight": torch.tensor([2.0, 3.0]).reshape(1, 2, 1, 1), "bias": torch.tensor([0.5])})
    plan = FIXTURES / "module" / "version-1-pytorch.lap"
    in_torch, exported = hotlap.load(plan, module=module), hotlap.load(FIXTURES / "module" / "version-1.lap", threads=1)
    assert exported.get_session_options().intra_op_num_threads == 1
    for model, shape in ((in_torch, (1, 2, 2, 2)), (exported, (3, 2))):
        model.set_providers([CPU])
        binding, options = model.io_binding(), ort.RunOptions()
        binding.bind_cpu_input(model.get_inputs()[0].name, np.ones(shape, np.float32))
        binding.bind_output(model.get_outputs()[0].name)
        model.run_with_iobinding(binding, options)
        assert set(binding.copy_outputs_to_cpu()[0].ravel()) == {5.5} and model.get_providers() == [CPU]
        assert model.get_modelmeta().graph_name
        options.terminate = True
        with pytest.raises(InputError, match="terminate"):
            model.run_with_iobinding(binding, options)
        with pytest.raises(InputError, match="set_providers"):
            model.set_providers([ABSENT])
    with pytest.raises(InputError, match=r"threads \(use torch.set_num_threads\)"):
        hotlap.load(plan, module=module, threads=1)

"""What `hotlap export PLAN` writes, opened as a program without hotlap opens it: it answers rightly or raises."""

import json
import platform
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import openvino as ov
import pytest
import toy
from toy import normal

from hotlap.backends.onnxruntime import BASELINE
from hotlap.backends.recipe import Recipe
from hotlap.errors import InputError
from hotlap.hardware.cpu import cpu_info
from hotlap.model.onnx_file import read_onnx
from hotlap.model.signature import CHECKS_OUTPUT, shapes_of
from hotlap.plans.export.folder import export_plan
from hotlap.plans.plan import Plan, read_plan
from hotlap.plans.route import Route, setting_digest, settings_of
from hotlap.system.files import folder_digests

FIXTURES = Path(__file__).parent.parent / "fixtures"
FAST = Recipe("fast", "onnxruntime")
BF16 = Recipe("fast", "openvino", options={"precision": "bf16"})
MIX = """(float[n, t, 4] x, int64[n, t] ids, bool[n] flag) => (float[n, t, 4] y, int64[n, t] same) {
    e = Gather(table, ids) p = MatMul(x, w) sum = Add(e, p) f = Cast<to=1>(flag) g = Unsqueeze(f, axes)
    y = Add(sum, g) same = Identity(ids) }"""

each_runtime = pytest.mark.parametrize("recipe", [FAST, toy.OPENVINO], ids=lambda recipe: recipe.backend)


def source_in(folder, text=MIX, **settings):
    (folder / "m.lap" / "source").mkdir(parents=True)
    weights = {"table": normal(10, 4), "w": normal(4, 4), "axes": [1, 2]} if text == MIX else {}
    return toy.write(folder / "m.lap" / "source" / "model.onnx", text, **weights, **settings)


def plan_of(source, *routes, **fields):
    """A plan of these routes, and then the source."""
    folder = source.parent.parent
    last = Route(BASELINE, "source/model.onnx")
    plan = Plan(folder, read_onnx(source).signature, [*routes, last], files=folder_digests(folder, "."), **fields)
    plan.write_manifest()
    return folder


def exported(plan):
    """The export's settings, and a function from a feed to its outputs by name."""
    folder = plan.parent / "out"
    export_plan(plan, folder)
    settings = json.loads((folder / "settings.json").read_text(), parse_constant=pytest.fail)
    if settings["runtime"] == "openvino":
        compiled = ov.Core().compile_model(folder / settings["model"], settings["device"], settings["properties"])
        return settings, lambda feed: {name: value for port, value in compiled(feed).items() for name in port.names}
    options = ort.SessionOptions()
    options.log_severity_level = 4
    for axis, size in settings["free_dimension_overrides"].items():
        options.add_free_dimension_override_by_name(axis, size)
    session = ort.InferenceSession(folder / settings["model"], options)
    names = [output.name for output in session.get_outputs()]
    return settings, lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def call(n=2, t=3, **changes):
    """Each change is a place in an input, and the value to put there."""
    feed = {"x": np.full((n, t, 4), 0.5, np.float32), "ids": np.ones((n, t), np.int64), "flag": np.zeros(n, bool)}
    for name, (place, value) in changes.items():
        feed[name][place] = value
    return feed


def switch(width, *arrays):
    return {"width": width, "seen": [setting_digest(each) for array in arrays for each in settings_of(array, width)]}


ONE, ROW = (1, 2, 3), 1
FLOATS = {"bounds": {"x": [-2, 3, 0.25]}}
LIMITS = {
    "sizes": (
        {"sizes": {"x": [None, [3, 8], [4]]}},
        [call(5), call(1, 8)],
        [call(t=2), call(t=5), call(t=9), call(0)],
    ),
    "lengths": (
        {"shortest": {"ids": [None, 2]}, "longest": {"ids": [None, 6]}},
        [call(t=2), call(9, 6)],
        [call(t=1), call(t=7)],
    ),
    "floats": (
        FLOATS,
        [call(x=(ONE, 3)), call(x=(ONE, -2)), call(x=(ROW, -0.25)), call(1)],
        [call(x=(ONE, value)) for value in (3.001, -2.001, np.nan, np.inf, -np.inf)]
        + [call(x=(ROW, 0.249)), call(x=(ROW, 0)), call(1, x=(0, 0.1))],
    ),
    "any finite float": (
        {"bounds": {"x": [-float(np.finfo(np.float32).max), float(np.finfo(np.float32).max), 0]}},
        [call(x=(ROW, 0)), call(x=(ONE, 1e6))],
        [call(x=(ONE, np.nan)), call(x=(ONE, np.inf))],
    ),
    "masks": (
        {"bounds": {"x": [-np.inf, 3, 0]}},
        [call(x=(ONE, -1e6))],
        [call(x=(ONE, np.nan)), call(x=(ONE, 4))],
    ),
    "missing values": (
        {**FLOATS, "with_nan": ["x"]},
        [call(x=(ONE, np.nan)), call(x=(ROW, np.nan))],
        [call(x=(ROW, [np.nan, 9, 1, 1])), call(x=(ROW, [np.nan, 0.1, 0, 0])), call(x=(..., np.nan))],
    ),
    "rows of zeros": ({**FLOATS, "with_zeros": ["x"]}, [call(x=(ROW, 0))], [call(x=(ROW, 0.1))]),
    "batch axis": ({**FLOATS, "batch_axes": {"x": 1}}, [call(x=(ROW, 0.1))], [call(x=((slice(None), 1), 0.1))]),
    "columns": (
        {**FLOATS, "columns": {"x": [[-2, -2, -2, 0], [3, 3, 3, 1]]}},
        [call(x=((1, 2, 0), 2))],
        [call(x=(ONE, 2)), call(x=(ONE, -1))],
    ),
    "indices": (
        {"bounds": {"ids": [0, 7, 0]}},
        [call(ids=(ROW, [0, 7, 7]))],
        [call(ids=((1, 2), value)) for value in (8, -1, 2**32 + 5, -(2**32) + 5)],
    ),
    "flag": ({"switches": {"flag": switch(1, np.zeros(2, bool))}}, [call(5)], [call(flag=(1, True))]),
    "settings": (
        {"switches": {"ids": switch(3, np.array([[1, 1, 1], [4, 4, 4], [0, 1, 0], [16000] * 3]))}},
        [call(ids=(ROW, 4)), call(ids=(ROW, [0, 1, 0]))],
        [call(ids=(ROW, 2)), call(ids=(ROW, [1, 4, 1])), call(ids=(ROW, 2**32 + 4))],
    ),
    "float setting": (
        {"switches": {"x": switch(4, np.ones(4, np.float32), np.zeros(4, np.float32))}},
        [call(x=(..., 1)), call(x=(..., 0))],
        [call(), call(x=(..., np.nan)), call(x=(..., 1.0001))],
    ),
}


@pytest.mark.parametrize("recipe", [FAST, toy.OPENVINO, BF16], ids=["onnxruntime", "openvino", "bf16"])
@pytest.mark.parametrize("kind", LIMITS)
def test_the_file_takes_the_calls_that_its_route_takes_and_no_others(tmp_path, recipe, kind):
    limits, inside, outside = LIMITS[kind]
    source, route = source_in(tmp_path), Route(recipe, "source/model.onnx", **limits)
    settings, run = exported(plan_of(source, route))
    assert (settings["recipe"], settings["passed_over"]) == (recipe.name, [])
    for feed, (y, same) in zip(inside, toy.reference(source, inside), strict=True):
        assert route.takes(shapes_of(feed)) and not route.out_of_bounds(feed)
        outputs = run(feed)
        np.testing.assert_array_equal(outputs["same"], same, strict=True)
        np.testing.assert_allclose(outputs["y"], y, **dict.fromkeys(("rtol", "atol"), 0.05 if recipe is BF16 else 1e-5))
    for feed in outside:
        assert not route.takes(shapes_of(feed)) or route.out_of_bounds(feed)
        with pytest.raises(Exception, match=r"was checked only for|out of data bounds"):
            run(feed)


@each_runtime
def test_a_model_that_cannot_vouch_for_a_call_raises_and_shows_no_extra_output(tmp_path, recipe):
    source = source_in(tmp_path, "(float[n] x) => (float[n] y) { y = Neg(x) }")
    text = f"""(float[n] x) => (float[n] y, float {CHECKS_OUTPUT}) {{
        y = Neg(x) top = ReduceMax<keepdims=0>(y) fine = Less(top, five) {CHECKS_OUTPUT} = Cast<to=1>(fine) }}"""
    (tmp_path / "m.lap" / "model-1").mkdir()
    toy.write(tmp_path / "m.lap" / "model-1" / "model.onnx", text, five=np.float32(5))
    _, run = exported(plan_of(source, Route(recipe, "model-1/model.onnx", checks=True)))
    assert {name: value.tolist() for name, value in run({"x": np.float32([1, -4])}).items()} == {"y": [-1, 4]}
    with pytest.raises(Exception, match="was not checked for"):
        run({"x": np.float32([1, -6])})


@each_runtime
def test_a_build_for_one_shape_takes_no_other(tmp_path, recipe):
    sizes = {"x": [[2], [3], [4]], "ids": [[2], [3]], "flag": [[2]]}
    bucket = {name: list(shape) for name, shape in shapes_of(call()).items()}
    source = source_in(tmp_path)
    _, run = exported(plan_of(source, Route(recipe, "source/model.onnx", [bucket], sizes)))
    np.testing.assert_allclose(run(call())["y"], toy.reference(source, [call()])[0][0], atol=1e-5)
    with pytest.raises(Exception, match=r"shape|dimensions"):
        run(call(t=4))
    if recipe is toy.OPENVINO:
        model = ov.Core().read_model(tmp_path / "out" / "model.xml")
        assert [port.partial_shape.is_static for port in model.inputs + model.outputs] == [True] * 5
        with pytest.raises(RuntimeError, match="was checked only for"):
            model.reshape({"x": [2, 4, 4], "ids": [2, 4]})
            ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(call(t=4))


@each_runtime
def test_limits_hold_for_an_input_that_nothing_else_reads(tmp_path, recipe):
    shape = "[]" if recipe is FAST else "[n]"  # OpenVINO needs a rank
    source = source_in(tmp_path, f"(float[2] x, float{shape} unread) => (float[2] y, float[2] x) {{ y = Neg(x) }}")
    route = Route(recipe, "source/model.onnx", sizes={"unread": [None]}, bounds={"unread": [0, 1, 0]})
    _, run = exported(plan_of(source, route))
    x = np.float32([1, 2])
    outputs = run({"x": x, "unread": np.float32([1])})
    assert (outputs["y"].tolist(), outputs["x"].tolist()) == ([-1, -2], [1, 2])
    with pytest.raises(Exception, match="values of unread from 0 to 1"):
        run({"x": x, "unread": np.float32([2])})
    with pytest.raises(Exception, match="shape"):
        run({"x": x, "unread": np.ones((2, 2), np.float32)})


@each_runtime
@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (3, 4)])
def test_limits_hold_in_a_model_of_fixed_shapes(tmp_path, recipe, shape):
    axes = f"[{', '.join(map(str, shape))}]" if shape else ""
    source = source_in(tmp_path, f"(float{axes} x) => (float{axes} y) {{ y = Neg(x) }}")
    _, run = exported(plan_of(source, Route(recipe, "source/model.onnx", **FLOATS)))
    np.testing.assert_array_equal(run({"x": np.ones(shape, np.float32)})["y"], -np.ones(shape, np.float32), strict=True)
    for value in (4, 0.1, np.nan):
        with pytest.raises(Exception, match="values of x from -2 to 3"):
            run({"x": np.full(shape, value, np.float32)})


def test_limits_hold_when_no_output_is_a_tensor(tmp_path):
    text = """(float[n, 2] x) => (seq(map(int64, float)) y) {
        y = ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1]>(x) }"""
    _, run = exported(plan_of(source_in(tmp_path, text), Route(FAST, "source/model.onnx", bounds={"x": [0, 1, 0]})))
    assert run({"x": np.float32([[0, 1]])}) == {"y": [{0: 0, 1: 1}]}
    with pytest.raises(Exception, match="values of x from 0 to 1"):
        run({"x": np.float32([[0, 2]])})


@pytest.mark.parametrize("opset", [9, 13, 18, 21])
def test_the_file_is_valid_onnx_with_the_sources_inputs_and_outputs(tmp_path, opset):
    text = "(float[n, 4] x, int32[n] k) => (float[n, 4] y, float[n, 4] z) { y = Neg(x) z = Relu(y) }"
    source = source_in(tmp_path, text, opset=opset)
    limits = {"sizes": {"x": [[1, 3], None]}, "with_nan": ["x"], "switches": {"k": switch(1, np.int32([7]))}}
    _, run = exported(plan_of(source, Route(FAST, "source/model.onnx", **FLOATS, **limits)))
    onnx.checker.check_model(tmp_path / "out" / "model.onnx", full_check=True)
    assert read_onnx(tmp_path / "out" / "model.onnx").signature == read_onnx(source).signature
    assert run({"x": np.float32([[1, -1, 0, 2]]), "k": np.int32([7])})["z"].tolist() == [[0, 1, 0, 0]]


def test_a_route_whose_limits_no_file_can_hold_gives_way_to_the_next(tmp_path):
    secret = Route(toy.OPENVINO, "source/model.onnx", switches={"x": switch(4, normal(4))})
    second = Route(FAST, "source/model.onnx", longest={"ids": [None, 6]})
    plan = plan_of(source_in(tmp_path), secret, second, report={"speedup": 3.0, "tolerance": 0.01})
    said = toy.cli("export", plan, "-o", tmp_path / "out").stdout
    assert "'openvino fp32' needs hotlap, because" in said and "Exported 'fast'" in said
    settings, run = exported(plan)
    assert (settings["recipe"], settings["evidence"]["speedup"], settings["files"]) == ("fast", None, ["model.onnx"])
    assert "settings of 'x'" in settings["passed_over"][0]["reason"]
    with pytest.raises(Exception, match="0 to 6"):
        run(call(t=7))


def test_a_program_with_limits_on_its_values_gives_way_to_the_exact_one(tmp_path):
    source = source_in(tmp_path)
    for name in ("int8", "exact"):
        (source.parent / f"{name}.pte").write_text(name)
    routes = [Route(Recipe("int8", "executorch"), "source/int8.pte", **FLOATS)]
    plan = read_plan(plan_of(source, *routes))
    exact = Route(Recipe("exact", "executorch"), "source/exact.pte")
    replace(plan, kind="executorch", routes=[*routes, exact]).write_manifest()
    assert export_plan(plan.folder, tmp_path / "out").recipe == "exact"
    replace(plan, kind="executorch", routes=routes).write_manifest()
    with pytest.raises(InputError, match=r"'int8', needs hotlap, because .* cannot refuse"):
        export_plan(plan.folder, tmp_path / "out")
    assert (tmp_path / "out" / "model.pte").read_text() == "exact"


@pytest.mark.parametrize("secret", [False, True])
@each_runtime
def test_a_modules_limits_hold_in_its_export(tmp_path, recipe, secret):
    source = source_in(tmp_path, "(float[n, t] a, float[n, 1] b) => (float[n, t] y) { y = Add(a, b) }")
    extra = read_plan(FIXTURES / "module" / "version-1.lap").extra
    ports = [{"name": name, "dtype": "float32", "shape": ["n", last]} for name, last in (("a", "t"), ("b", 1))]
    extra["interface"] |= {"inputs": ports, "limits": {"t": [2, 5]}}
    route = Route(recipe, "source/model.onnx", switches={"b": switch(1, normal(1))} if secret else {})
    plan = read_plan(plan_of(source, route, kind="module", extra=extra))
    eager = read_plan(FIXTURES / "module" / "version-1.lap").routes[-1]
    replace(plan, routes=[route, eager]).write_manifest()
    _, run = exported(plan.folder)
    assert run({"a": normal(3, 5), "b": normal(3, 1)})["y"].shape == (3, 5)
    for a, b in ((normal(3, 6), normal(3, 1)), (normal(3, 1), normal(3, 1)), (normal(3, 5), normal(1, 1))):
        with pytest.raises(Exception, match="t = 2 to 5"):
            run({"a": a, "b": b})


def test_a_released_plan_exports_with_its_limits(tmp_path):
    plan = shutil.copytree(FIXTURES / "version-1.lap", tmp_path / "m.lap")
    settings, run = exported(plan)
    feed = toy.sentences(1, seed=3)
    assert (settings["format_version"], settings["passed_over"]) == (1, [])
    assert toy.error(toy.reference(plan / "source" / "model.onnx", [feed]), [[run(feed)["logits"]]]) < 0.05


def test_openvino_never_lowers_the_precision_unasked(tmp_path):
    source = toy.mlp(source_in(tmp_path))
    export_plan(plan_of(source, Route(toy.OPENVINO, "source/model.onnx")), tmp_path / "out")
    compiled, feed = ov.Core().compile_model(tmp_path / "out" / "model.xml", "CPU"), {"x": normal(8, 32)}
    assert compiled.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE") == 0
    if compiled.get_property("INFERENCE_PRECISION_HINT") == ov.Type.f32:
        assert toy.error(toy.reference(source, [feed]), [[compiled(feed)[0]]]) < 1e-5
    else:
        with pytest.raises(RuntimeError, match="needs INFERENCE_PRECISION_HINT=f32"):
            compiled(feed)


@pytest.mark.parametrize(
    ("provider", "asked", "expected"),
    [
        ("cuda", {"enable_cuda_graph": "1"}, {"use_tf32": "0", "enable_cuda_graph": "0"}),
        ("tensorrt", {"trt_cuda_graph_enable": "True"}, {"trt_cuda_graph_enable": "False"}),
        ("tensorrt-rtx", {}, {"enable_cuda_graph": "0"}),
        ("openvino", {}, {"device_type": "GPU", "load_config": '{"GPU": {"INFERENCE_PRECISION_HINT": "f32"}}'}),
    ],
)
def test_a_providers_settings_keep_its_precision_and_replay_nothing(tmp_path, provider, asked, expected):
    recipe = Recipe("fast", "providers", "gpu:0", options={"provider": provider, "options": asked, "made_on": {}})
    settings, _ = exported(plan_of(source_in(tmp_path), Route(recipe, "source/model.onnx")))
    assert (settings["provider"], settings["provider_options"]) == (provider, expected)


WITHOUT_HOTLAP = """
import json, sys, numpy as np
folder = sys.argv[1]
settings, feed = json.load(open(f"{folder}/settings.json")), {"x": np.ones((2, 32), np.float32)}
if settings["runtime"] == "openvino":
    import openvino
    openvino.Core().compile_model(f"{folder}/model.xml", "CPU", settings["properties"])(feed)
else:
    import onnxruntime
    onnxruntime.InferenceSession(f"{folder}/model.onnx").run(None, feed)
"""


def int8_export(folder, backend, narrow):
    source, feeds = toy.mlp(source_in(folder)), toy.calls({"x": normal(64, 32)})
    steps = [{"name": "clean"}, {"name": "int8", "dialect": backend, "narrow": narrow, "default": "static"}]
    rewriter = toy.rewriter(source, feeds)
    rewriter.folder, rewriter.source = source.parent.parent, "source/model.onnx"
    route = Route(Recipe("int8", backend, rewrites=steps), rewriter.make(steps))
    return source, exported(plan_of(source, route))[1]


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_weights_for_vnni_answer_only_where_they_do_not_saturate(tmp_path, backend):
    source, run = int8_export(tmp_path, backend, narrow=False)
    feed = {"x": normal(8, 32, seed=1)}
    if cpu_info().has_int8_dot_product:
        assert toy.error(toy.reference(source, [feed]), [[run(feed)["y"]]]) < 0.05
    else:
        with pytest.raises(Exception, match="without VNNI"):
            run(feed)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user on x86")
@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_weights_for_vnni_raise_on_an_emulated_cpu_without_it(tmp_path, backend, narrow):
    int8_export(tmp_path, backend, narrow)
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", WITHOUT_HOTLAP, tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "without VNNI" in done.stderr) == ((0, False) if narrow else (1, True)), done.stderr

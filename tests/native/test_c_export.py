"""`hotlap export --format c`, with real compilers, and under qemu for other CPUs."""

import ctypes
import io
import itertools
import json
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import toy
from native.test_graphs import MASKS, encoder, sentences
from toy import normal
from typer.testing import CliRunner

import hotlap
from hotlap.backends.onnxruntime import BASELINE
from hotlap.cli.app import app
from hotlap.model.onnx_file import read_onnx
from hotlap.native.codegen.targets import INSTRUCTION_SETS, available
from hotlap.plans import probes
from hotlap.plans.export.c import layout
from hotlap.plans.export.c.calling import Tensor
from hotlap.plans.plan import Plan, read_plan, this_machine
from hotlap.plans.route import Route, setting_digest
from hotlap.rewrites.rewriter import Rewriter
from hotlap.system.files import folder_digests

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="its programs are for Linux")

BAD_SHAPE, BAD_VALUES, WRONG_CPU, CANNOT_READ, BAD_WEIGHTS = range(2, 7)
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
ARM, ON_ARM = "aarch64-linux-gnu-gcc", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
FP32, INT16 = toy.native("fp32", keeps_all=True), toy.native("int16", keeps_all=True)
HERE = Path(__file__).parent


def need(*programs):
    if missing := [each for each in programs if not shutil.which(each)]:
        (pytest.fail if os.environ.get("HOTLAP_TEST_REQUIRE") else pytest.skip)(f"It needs {missing}")


@pytest.fixture(autouse=True)
def _a_strict_compiler(monkeypatch):
    need("cc")
    monkeypatch.setenv("CC", "cc -Wall -Wextra -Werror")


def planned(path, feed, recipe=FP32, about=None, **limits):
    """A plan that `recipe` won, written with no race. `feed` is its probe."""
    draft = path.with_suffix(".draft")
    (draft / "source").mkdir(parents=True)
    signature = read_onnx(shutil.copy(path, draft / "source/m.onnx")).signature
    program = Rewriter(draft, "source/m.onnx", signature, [feed] * 16, generated=False).make(recipe.rewrites)
    probes.write_probes(draft / probes.FILE, [feed])
    kept = ("source", probes.FILE, program.partition("/")[0])
    files = {name: digest for name, digest in folder_digests(draft, ".").items() if name.partition("/")[0] in kept}
    routes = [Route(recipe, program, checks=recipe.backend == "native", **limits), Route(BASELINE, "source/m.onnx")]
    whole = Plan(draft, signature, routes, files=files, machine=this_machine(), **about or {})
    return whole.copy_to(path.with_suffix(".lap"), weights_once=True).folder


def export(plan, *flags, folder=None):
    """The command's JSON, whether it succeeds or not."""
    words = ["export", plan, "-o", folder or plan.with_suffix(""), "--format", "c", *flags, "--json"]
    return json.loads(CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False).stdout)


class Exported:
    """A library, called from a program in C."""

    def __init__(self, plan, *flags, compiler="cc", folder=None):
        result = export(plan, *flags, folder=folder)
        assert "failure" not in result, result["failure"]
        self.about, self.folder = result["library"], Path(result["files"][0]).parent
        name, self.outputs = self.about["name"], len(read_plan(plan).signature.outputs)
        self.weights, self.program = self.folder / f"{name}.weights", self.folder.with_suffix(".caller")
        self.linking = [f"-I{self.folder}", f"-L{self.folder}", f"-l{name}", f"-Wl,-rpath,{self.folder}"]
        source = ["-std=c99", f"-DAPI(part)={name}_##part", "-include", f"{name}.h", HERE / "caller.c"]
        subprocess.run([compiler, *STRICT, *source, "-o", self.program, *self.linking], check=True)

    def __call__(self, feeds, under=(), weights=None):
        """Each call's outputs or status, or else the status of opening."""
        calls = [[np.asarray(array, order="C") for array in feed.values()] for feed in feeds]
        given = b"".join(x for call in calls for x in (*map(bytes, map(Tensor.of, call)), *(a.tobytes() for a in call)))
        done = subprocess.run([*under, self.program, weights or self.weights], input=given, stdout=subprocess.PIPE)
        answers = io.BytesIO(done.stdout)

        def output():
            x = Tensor.from_buffer_copy(answers.read(ctypes.sizeof(Tensor)))
            dtype = onnx.helper.tensor_dtype_to_np_dtype(x.type)
            return np.frombuffer(answers.read(x.bytes), dtype).reshape(x.shape[: x.rank])

        return done.returncode or [answers.read(1)[0] or [output() for _ in range(self.outputs)] for _ in feeds]

    def run_example(self, under=()):
        copy = shutil.copytree(self.folder, self.folder.with_suffix(".moved"))
        subprocess.run(f"{self.about['build']} -std=c99", shell=True, cwd=copy, check=True)
        return subprocess.run([*under, "./example"], cwd=copy, check=True, capture_output=True, text=True).stdout


def assert_as_in_python(library, plan, feeds):
    """Its answers where native gives them, and an error wherever the call is handed on.

    A short tile adds in another order, so the last bits depend on how a batch's rows are divided.
    """
    model, taken = hotlap.load(plan), []
    for feed, actual in zip(feeds, library(feeds), strict=True):
        before = model._router.calls[0]
        try:
            expected = model.run(None, feed)
        except hotlap.InputError:
            expected = None
        taken.append(model._router.calls[0] > before)
        assert isinstance(actual, list) == taken[-1], (feed, actual)
        for want, got in zip(expected, actual, strict=True) if taken[-1] else ():
            is_divided = max(map(max, (x.shape for x in feed.values()))) > 63
            np.testing.assert_allclose(got, want, 0, 1e-5 * np.abs(want).max() if is_divided else 0, strict=True)
    return taken


@pytest.fixture(scope="module")
def text_plan(tmp_path_factory):
    path = toy.first_token(tmp_path_factory.mktemp("text") / "text.onnx")
    return planned(path, toy.sentences(1, 12), INT16, longest={"ids": [None, 12], "mask": [None, 12]})


@pytest.fixture(scope="module")
def text(text_plan):
    need("cc")
    return Exported(text_plan, "--name", "text")


@pytest.fixture
def mlp(tmp_path):
    return planned(toy.mlp(tmp_path / "m.onnx"), {"x": normal(5, 32)})


def test_every_checked_length_and_any_batch(text, text_plan):
    assert text.about["shapes"] == [{"batch": "*", "tokens": "1-12"}] and text.about["checked"]
    assert "batch = any; tokens = 1-12" in (text.folder / "text.h").read_text()
    feeds = [toy.sentences(rows, tokens) for tokens in range(4, 13) for rows in (1, 3, 131)]
    assert all(assert_as_in_python(text, text_plan, feeds))
    assert toy.error(toy.reference(text_plan.with_suffix(".onnx"), feeds), text(feeds)) < 2e-3
    assert "The first value is" in text.run_example()


def test_other_shapes_and_bad_indices_have_codes_of_their_own(text):
    good, late = toy.sentences(2, 8), toy.sentences(131, 8)
    late["ids"][-1, 0] = 50
    unequal = good | {"mask": good["mask"][:1]}
    *codes, after = text([toy.sentences(1, 13), unequal, late, good | {"ids": good["ids"] - 99}, good])
    assert codes == [BAD_SHAPE, BAD_SHAPE, BAD_VALUES, BAD_VALUES]
    np.testing.assert_array_equal(after[0], text([good])[0][0])


def test_only_its_own_weights_open(text, tmp_path):
    whole, path = text.weights.read_bytes(), tmp_path / "w"
    flipped = [whole[:at] + bytes([whole[at] ^ 128]) + whole[at + 1 :] for at in (7, len(whole) // 2, len(whole) - 1)]
    for content in (b"", whole[:-1], whole + b"\0", whole[64:] + whole[:64], *flipped):
        path.write_bytes(content)
        assert text([], weights=path) == BAD_WEIGHTS
    assert text([], weights=tmp_path / "missing") == text([], weights=tmp_path) == CANNOT_READ


def test_two_models_in_a_program_with_many_threads(text, mlp, tmp_path):
    need("c++")
    other, copy = Exported(mlp, "--name", "model"), shutil.copy(text.folder / "libtext.so", tmp_path / "copy.so")
    source = ["-std=c++11", "-pthread", HERE / "two_models.cpp", "-o", tmp_path / "both"]
    subprocess.run(["c++", *STRICT, *source, *text.linking, *other.linking, "-ldl"], check=True)
    exact = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}  # or freed blocks count as in use
    subprocess.run([tmp_path / "both", text.weights, other.weights, copy], check=True, timeout=600, env=exact)
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "-j", copy], text=True).split()
    assert symbols and all(name.startswith("text_") for name in symbols)


@pytest.mark.parametrize("end", ["pooled", "all"])
def test_an_encoder_with_any_mask(here, end):
    limits = {"longest": {"x": [100, 9], "mask": [100, 9]}}
    plan = planned(encoder(here, end), sentences(*MASKS[:2]), INT16, **limits)
    library = Exported(plan)
    feeds = [sentences([1]), *map(sentences, MASKS), sentences(*MASKS * 11), sentences(*MASKS * 15)]
    assert assert_as_in_python(library, plan, feeds) == [True] * (len(feeds) - 1) + [False]
    assert library.about["shapes"] == [{"b": "1-100", "t": "1-9"}]


RECURRENT = """(float[t, b, 8] x, float[1, b, 16] h, float[1] gain) => (float[t, 1, b, 16] y, float[1, b, 16] last) {
    louder = Mul(x, gain) y, last = GRU<hidden_size=16>(louder, w, r, , , h) }"""


def recurrent(folder, recipe=FP32, **about):
    path = toy.write(folder / "gru.onnx", RECURRENT, w=normal(1, 48, 8), r=normal(1, 48, 16, scale=0.3))
    return planned(path, steps(5, 2), recipe, about, longest={"x": [6, None, None]})


def steps(count, rows):
    return {"x": normal(count, rows, 8), "h": normal(1, rows, 16), "gain": np.float32([0.5])}


def test_a_batch_that_is_not_the_first_axis(tmp_path):
    library = Exported(plan := recurrent(tmp_path))
    assert library.about["shapes"] == [{"t": "1-6", "b": "*"}]
    nan = steps(3, 70)
    nan["x"][1, -1, 0] = np.nan
    feeds = [steps(count, rows) for count in (1, 6) for rows in (1, 63, 65, 201)]
    assert assert_as_in_python(library, plan, [*feeds, nan, steps(7, 1)]) == [True] * 8 + [False] * 2


COUPLED = {
    "centred": "m = ReduceMean(h, first) y = Sub(h, m)",
    "clipped below the loudest": "m = ReduceMax(h) low = Sub(m, far) y = Max(h, low)",
    "gated by the first row": "r = Gather(h, first) loud = Greater(r, far) y = Where(loud, far, h)",
    "reversed where loud": "r = Slice(h, minus, never, first, minus) loud = Greater(r, far) y = Where(loud, far, h)",
    "shuffled": "t = Transpose(h) s = Shape(h) y = Reshape(t, s)",
    "cut at a thousand rows": "y = Slice(h, first, thousand, first)",
    "counted": "s = Shape<end=1>(h) many = Greater(s, thousand) y = Where(many, far, h)",
    "convolved from afar": "t = Transpose(h) u = Unsqueeze(t, first) c = Conv<pads=[8, 8]>(u, taps) "
    "s = Squeeze(c, first) y = Transpose(s)",
    "looked up": "l = Greater(h, far) f = Cast<to=1>(l) m = ReduceMax<keepdims=0>(f, minus) i = Cast<to=7>(m) "
    "g = Gather(h, i) y = Where(l, g, h)",
}


@pytest.mark.parametrize("how", COUPLED)
def test_rows_that_affect_each_other_are_never_split(tmp_path, how):
    numbers = {"first": [0], "minus": [-1], "never": [-(2**31)], "thousand": [1000], "far": np.float32(1e3)}
    numbers["taps"] = normal(4, 4, 17) * (np.arange(17) % 8 == 0)
    text = f"(float[batch, 4] x) => (float[n, 4] y) {{ h = MatMul(x, w) {COUPLED[how]} }}"
    plan = planned(toy.write(tmp_path / "m.onnx", text, 18, w=normal(4, 4), **numbers), {"x": normal(5, 4)})
    library, loud = Exported(plan), normal(32, 4) * np.float32([[1e4]] + [[1]] * 31)
    assert library.about["shapes"] == [{"batch": "1-32"}] and "independent" in library.about["notes"][-1]
    assert all(assert_as_in_python(library, plan, [{"x": loud}, {"x": loud[:7]}]))
    assert library([{"x": normal(33, 4)}]) == [BAD_SHAPE]


def test_fixed_indices_into_each_rows_own_part_keep_rows_apart(tmp_path):
    text = """(float[batch, 4] x) => (float[batch] y) { h = MatMul(x, w) flat = Reshape(h, minus) n = Size(h)
        picks = Range(one, n, four) y = Gather(flat, picks) }"""
    path = toy.write(tmp_path / "m.onnx", text, w=normal(4, 4), minus=[-1], one=1, four=4)
    library = Exported(plan := planned(path, {"x": normal(5, 4)}))
    assert all(assert_as_in_python(library, plan, [{"x": normal(5000, 4)}]))


def test_limits_on_values_are_pythons(tmp_path):
    text = """(float[n, 4] x, float[2, n, 3] z, int32[n, 2] mode, bool[n] on) => (float[n, 4] y, int64[2] size) {
        y = MatMul(x, w) size = Shape(x) }"""
    good = {"x": np.float32([[2, -1, 0, 6]] * 3), "z": np.ones((2, 3, 3), np.float32)}
    good |= {"mode": np.int32([[0, 1]] * 3), "on": np.ones(3, bool)}
    limits = {"bounds": {"x": [-3, 8, 5.5], "z": [-np.inf, 2, 0.5]}, "columns": {"x": [[1.5, -9, 0, 0], [4, 9, 1, 9]]}}
    limits |= {"with_nan": ["z"], "with_zeros": ["z"], "batch_axes": {"z": 1}}
    seen = [setting_digest(np.int32(each).tobytes()) for each in ([0, 1], [7, 7])]
    path = toy.write(tmp_path / "m.onnx", text, w=normal(4, 4))
    library = Exported(plan := planned(path, good, switches={"mode": {"width": 2, "seen": seen}}, **limits))

    def changed(name, place, value):
        array = good[name].copy()
        array[place] = value
        return good | {name: array}

    values = (np.nan, np.inf, -np.inf, -3.5, -3, 0, 0.25, 1.25, 2.5, 5, 8, 8.5)
    places = [("x", (2, 1)), ("x", (2, 0)), ("x", (1, 3)), ("z", (1, 2, 2)), ("z", np.s_[:, 1]), ("z", 0), ("z", ...)]
    feeds = [changed(*place, value) for place, value in itertools.product(places, values)]
    feeds += [changed("mode", 2, value) for value in ([7, 7], [1, 0], [0, 7])]
    assert 20 < sum(assert_as_in_python(library, plan, feeds)) < len(feeds) - 20
    assert library([good | {"on": np.uint8([1, 2, 0]).view(bool)}]) == [BAD_VALUES]
    assert "The first value is" in library.run_example()


def test_the_models_own_checks_refuse_a_call(tmp_path):
    text = """(float[n, 4] x) => (float[n, 4] y, float hotlap_checks_passed) {
        y = MatMul(x, w) m = ReduceMax<keepdims=0>(x) low = Less(m, top) hotlap_checks_passed = Cast<to=1>(low) }"""
    path = toy.write(tmp_path / "m.onnx", text, 18, w=normal(4, 4), top=np.float32(9))
    whole = read_plan(planned(path, {"x": normal(2, 4)}))
    replace(whole, signature=replace(whole.signature, outputs=whole.signature.outputs[:1])).write_manifest()
    feeds = [{"x": normal(3, 4)}, {"x": normal(3, 4) + 20}]
    assert assert_as_in_python(Exported(whole.folder), whole.folder, feeds) == [True, False]


@pytest.mark.slow
def test_a_modules_plan(tmp_path):
    torch = pytest.importorskip("torch")
    layers = [torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.MaxPool2d(2), torch.nn.Flatten(), torch.nn.Linear(128, 5)]
    module, x = torch.nn.Sequential(*layers).eval(), normal(300, 3, 8, 8)
    plan = read_plan(hotlap.load(module, [torch.from_numpy(x[:1])], device="cpu").save(tmp_path / "m.lap"))
    rewriter = Rewriter(plan.folder, plan.routes[0].model, plan.signature, [{"input": x[:1]}], generated=False)
    routes = [Route(FP32, program := rewriter.make(FP32.rewrites), checks=True), plan.routes[-1]]
    files = plan.files | folder_digests(plan.folder, program.partition("/")[0])
    replace(plan, routes=routes, files=files, extra=plan.extra | {"finite_inputs": [0]}).write_manifest()
    (answer,), refusal = Exported(plan.folder)([{"input": x}, {"input": x[:1] * np.float32(np.inf)}])
    np.testing.assert_allclose(answer, module(torch.from_numpy(x)).detach(), atol=1e-5)
    assert refusal == BAD_VALUES


@pytest.mark.parametrize("recipe", [FP32, INT16], ids=["fp32", "int16"])
def test_a_convolutional_network(tmp_path, recipe):
    text = """(float[batch, 3, h, w] x) => (float[batch, 64, 1, 1] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, first) b = Relu(a) c = Conv<pads=[1, 1, 1, 1]>(b, dense)
        d = Conv<pads=[1, 1, 1, 1], group=64>(c, depthwise) e = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(d)
        y = GlobalAveragePool(e) }"""
    weights = {"first": normal(64, 3, 3, 3), "dense": normal(64, 64, 3, 3), "depthwise": normal(64, 1, 3, 3)}
    plan = planned(toy.write(tmp_path / "m.onnx", text, **weights), {"x": normal(1, 3, 28, 28)}, recipe)
    library = Exported(plan, "--shape", "x=*x3x28,56x28,56")
    assert library.about["shapes"] == [{"batch": "*", "h": "28,56", "w": "28,56"}]
    assert all(assert_as_in_python(library, plan, [{"x": normal(1, 3, 56, 28)}, {"x": normal(70, 3, 28, 28)}]))


def images(folder):
    text = """(float[batch, 2, height, width] x) => (float[batch, 3, 1, 1] y) {
        c = Conv<strides=[2, 2]>(x, w) r = Relu(c) y = GlobalAveragePool(r) }"""
    return planned(toy.write(folder / "m.onnx", text, w=normal(3, 2, 2, 2)), {"x": normal(1, 2, 8, 6)})


def test_too_many_shapes_leave_the_samples_own(tmp_path):
    about = export(images(tmp_path))["library"]
    assert about["shapes"] == [{"batch": "*", "height": "8", "width": "6"}] and "--shape" in about["notes"][-1]


def test_named_shapes(tmp_path):
    library = Exported(plan := images(tmp_path), "--shape", "x=1,2x2x4-12/4x1-3", "--shape", "x=5x2x20x30")
    assert library.about["shapes"] == [
        {"batch": "1,2", "height": "4-12/4", "width": "2,3"},
        {"batch": "5", "height": "20", "width": "30"},
    ]
    assert all(assert_as_in_python(library, plan, [{"x": normal(2, 2, 12, 3)}, {"x": normal(5, 2, 20, 30)}]))
    others = [(3, 2, 8, 2), (1, 2, 6, 2), (1, 2, 4, 1), (1, 2, 20, 30)]
    assert library([{"x": normal(*shape)} for shape in others]) == [BAD_SHAPE] * 4


def test_constants_of_each_length_are_stored_once_or_limited(tmp_path, monkeypatch):
    text = """(float[1, t, 64] x) => (float[1, t, 64] y) {
        n = Shape<start=1, end=2>(x) back = Neg(n) p = Slice(table, START, END) s = Add(x, p) y = MatMul(s, w) }"""
    weights = {"table": normal(256, 64), "w": normal(64, 64), "zero": [0], "end": [256]}
    plans = [
        planned(toy.write(tmp_path / f"{a}.onnx", text.replace("START, END", f"{a}, {b}"), **weights), feed, **limits)
        for a, b in (("zero", "n"), ("back", "end"))
        for feed, limits in [({"x": normal(1, 9, 64)}, {"longest": {"x": [None, 256, None]}})]
    ]
    monkeypatch.setattr(layout, "_MOST_SHAPE_BYTES", 1 << 20)
    starts = Exported(plans[0], "--shape", "x=1x1-256x64")
    assert starts.weights.stat().st_size < 3 * weights["table"].nbytes
    assert all(assert_as_in_python(starts, plans[0], [{"x": normal(1, t, 64)} for t in (1, 100, 256)]))
    assert "over 1 MiB" in export(plans[1], "--shape", "x=1x1-256x64")["failure"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shape ids=1-4000x1-12", "48,000 shapes"),
        ("--shape ids=1-999999999x1", "4,096 at most"),
        ("--shape ids=1x13", "checked only for"),
        ("--shape ids=1x8 --shape mask=1x9", "disagree"),
        ("--shape ids=8", r"takes [batch, tokens]"),
        ("--shape ids=1x0", "is written as"),
        ("--shape idz=1x8", "'ids', 'mask'"),
        ("--cpu z80", "neon-dot"),
        ("--name 9;", "C identifier"),
        ("--format rust", "takes c"),
    ],
)
def test_bad_flags(text_plan, tmp_path, flags, message):
    result = export(text_plan, *flags.split(), folder=tmp_path / "out")
    assert result["exit_status"] == 2 and message in result["failure"] and not (tmp_path / "out").exists()


def test_names_stay_text(tmp_path):
    model, odd = onnx.load(toy.mlp(tmp_path / "m.onnx")), 'é */ "x"\\\n#error ??/ $name /* %s\\'
    model.graph.input[0].name = model.graph.node[0].input[0] = odd
    model.graph.output[0].name = model.graph.node[-1].output[0] = odd + "y"
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = odd
    onnx.save(model, path := tmp_path / "9 *.onnx")
    library = Exported(planned(path, {odd: normal(5, 32)}))
    loaded = ctypes.CDLL(str(library.folder / "libhotlap_9.so"))
    assert ctypes.c_char_p.in_dll(loaded, "hotlap_9_input_names").value.decode() == odd
    assert "The first value is" in library.run_example()


@pytest.mark.parametrize("recipe", [toy.native("fp32"), BASELINE], ids=["native", "another winner"])
def test_a_plan_that_is_not_whole_is_refused_by_operator(tmp_path, recipe):
    text = "(float[n, 4] x) => (float[n, 4] y) { h = MatMul(x, w) c = CumSum(h, one) y = Cos(c) }"
    plan = planned(toy.write(tmp_path / "m.onnx", text, w=normal(4, 4), one=1), {"x": normal(1, 4)}, recipe)
    result = export(plan)
    assert result["exit_status"] == 2 and "CumSum (1)" in result["failure"] and "Cos (1)" in result["failure"]
    assert "MatMul" not in result["failure"] and not plan.with_suffix("").exists()


def test_a_plan_that_native_lost(tmp_path):
    assert "--without" in export(planned(toy.mlp(tmp_path / "m.onnx"), {"x": normal(1, 32)}, BASELINE))["failure"]


def test_only_an_earlier_export_is_replaced_and_only_by_a_whole_one(mlp, monkeypatch):
    folder, flags = mlp.with_suffix(""), ("--shape", "x=1x32")
    export(mlp, *flags, "--name", "earlier")
    files = export(mlp, *flags)["files"]
    before = folder_digests(folder, ".")
    assert sorted(before) == sorted(Path(file).name for file in files)
    for compiler, message in {"no-such-cc": "apt install gcc", "cc -Wl,--no-such-flag": "could not link"}.items():
        monkeypatch.setenv("CC", compiler)
        result = export(mlp, *flags)
        assert result["exit_status"] == 3 and message in result["failure"]
    monkeypatch.delenv("CC")
    (folder / "mine.c").touch()
    assert "'mine.c'" in export(mlp, *flags)["failure"]
    (folder / "mine.c").unlink()
    (folder / "example.c").write_bytes((example := (folder / "example.c").read_bytes()) + b"/* mine */")
    assert "'example.c'" in export(mlp, *flags)["failure"]
    (folder / "example.c").write_bytes(example)
    assert folder_digests(folder, ".") == before and not list(folder.parent.glob(".*partial"))


def test_a_library_that_answers_otherwise_is_not_written(mlp, monkeypatch):
    stored = layout.Image._stored
    monkeypatch.setattr(layout.Image, "_stored", lambda self, content: stored(self, content[::-1]))
    assert export(mlp)["exit_status"] == 1 and not mlp.with_suffix("").exists()


def test_another_instruction_set_must_pass_the_probes(tmp_path):
    facts = {"tolerance": 1e-6, "real_error": 0.0, "kinds": {"y": "derived", "last": "derived"}, "errors": [1e-9]}
    plan = recurrent(tmp_path, toy.native("int8", fits=False), probes=facts, report={"instructions": "neon-dot"})
    assert "its error on the probes" in export(plan, "--cpu", "portable")["failure"]


@pytest.mark.slow
@pytest.mark.parametrize("cpu", INSTRUCTION_SETS)
def test_each_instruction_set_runs_where_it_can_and_says_so_elsewhere(tmp_path, monkeypatch, cpu):
    if platform.machine() != "x86_64":
        pytest.skip("It compiles on x86")
    is_arm = cpu.startswith("neon")
    need(*((ARM, ON_ARM[0]) if is_arm else ["qemu-x86_64"]))
    monkeypatch.delenv("CC")
    text = """(float[b, 40, 64] x) => (float[b, 40, 64] y) {
        p = MatMul(x, w) g = Tanh(p) s = Transpose<perm=[1, 0, 2]>(g) h = GRU<hidden_size=64>(s, u, u)
        q = Squeeze(h, one) y = Transpose<perm=[1, 0, 2]>(q) }"""
    path = toy.write(tmp_path / "m.onnx", text, w=normal(64, 64, scale=0.1), u=normal(1, 192, 64, scale=0.1), one=[1])
    plan = planned(path, {"x": normal(8, 40, 64)}, toy.native("int8"))
    library = Exported(plan, "--cpu", cpu, "--shape", "x=1,7x40x64", compiler=ARM if is_arm else "cc")
    feeds = [{"x": normal(rows, 40, 64)} for rows in (1, 7)]
    able = {"neon-dot": [*ON_ARM, "-cpu", "cortex-a76"], "neon": [*ON_ARM, "-cpu", "cortex-a53"]}
    able |= {each.name: [] for each in available()} | {"portable": ["qemu-x86_64", "-cpu", "qemu64"]}
    if cpu in able:
        assert 1e-4 < toy.error(toy.reference(path, feeds), library(feeds, able[cpu])) < 0.03
        assert "The first value is" in library.run_example(able[cpu])
    assert library.about["checked"] == (cpu in able and not is_arm)
    lacking = {"avx2": ["qemu64", "SandyBridge", "Haswell,-xsave"], "portable": []}.get(cpu, ["qemu64", "Haswell"])
    unable = [able["neon"]] * (cpu == "neon-dot") if is_arm else [["qemu-x86_64", "-cpu", each] for each in lacking]
    assert all(library(feeds, under) == WRONG_CPU for under in unable)


@pytest.mark.slow
def test_an_encoder_on_arm(here, monkeypatch):
    need(ARM, ON_ARM[0])
    path = encoder(here, "pooled")
    plan = planned(path, sentences(*MASKS[:2]), INT16)
    if platform.machine() == "x86_64":
        assert "compiles for x86_64" in export(plan, "--cpu", "arm64")["failure"]
    monkeypatch.setenv("CC", f"{ARM} -Wall -Wextra -Werror")
    library = Exported(plan, "--cpu", "arm64", "--shape", "x=*x9,100", compiler=ARM)
    feeds = [sentences(*MASKS * 10), sentences([1] * 70 + [0] * 30)]
    *answers, bad = library([*feeds, feeds[1] | {"x": feeds[1]["x"] + 20}], [*ON_ARM, "-cpu", "cortex-a53"])
    assert toy.error(toy.reference(path, feeds), answers) < 2e-3 and bad == BAD_VALUES


@pytest.mark.parametrize("cpu", ["portable", pytest.param("arm64", marks=pytest.mark.slow)])
def test_trees_with_any_batch_and_their_labels(tmp_path, monkeypatch, cpu):
    from native import forests

    rng, labels, is_arm = np.random.default_rng(0), ["oak", 'e"lm', "ash"], cpu == "arm64"
    need(*[ARM, ON_ARM[0]] * is_arm)
    monkeypatch.delenv("CC")
    values = forests.thresholds(rng, 20)

    def leaf():
        return {at: forests.weight(rng) for at in range(3)}

    trees = [forests.grow(rng, 8, 5, values, ["LEQ"], leaf) for _ in range(40)]
    zipped = onnx.helper.make_node("ZipMap", ["scores"], ["by_name"], domain="ai.onnx.ml", classlabels_strings=labels)
    attributes = forests.listed_together(trees, "class") | {"classlabels_strings": labels}
    path = forests.write(tmp_path / "m.onnx", "TreeEnsembleClassifier", 5, after=[zipped], **attributes)
    library = Exported(planned(path, {"x": normal(5, 5)}), "--cpu", cpu, compiler=ARM if is_arm else "cc")
    assert library.about["shapes"] == [{"axis 0": "*"}] and library.about["labels"]["by_name"] == labels
    feeds = [{"x": forests.rows(rng, count, 5, values)} for count in (1, 100, 20_001)]
    for (places, scores), (names, rows) in zip(
        library(feeds, ON_ARM * is_arm), toy.reference(path, feeds), strict=True
    ):
        assert [labels[at] for at in places] == names.tolist()
        np.testing.assert_array_equal(scores, [[row[label] for label in labels] for row in rows])

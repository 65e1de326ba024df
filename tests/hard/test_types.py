"""Every element type and container, as inputs and as outputs."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
import toy

import hotlap
from hotlap.errors import InputError
from hotlap.model.generate import generate_samples
from hotlap.model.onnx_file import read_onnx

F = np.float32
NUMBERS = [
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (4, 8, 16, 32, 64)),
    *("bool", "float16", "float", "double", "bfloat16"),
    *("float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz"),
]


def code(element):
    return getattr(onnx.TensorProto, element.upper())


@pytest.fixture
def every_number(tmp_path):
    inputs, outputs = (", ".join(f"{kind}[n, 3] {side}_{kind}" for kind in NUMBERS) for side in ("in", "out"))
    nodes = " ".join(
        f"f_{kind} = Cast<to=1>(in_{kind}) out_{kind} = Cast<to={code(kind)}>(f_{kind})" for kind in NUMBERS
    )
    return toy.write(tmp_path / "m.onnx", f"({inputs}) => ({outputs}) {{ {nodes} }}", opset=21)


@pytest.mark.slow
def test_every_number_type_through_tune_load_and_run(every_number, tmp_path):
    rows = np.array([[1, 0, 1], [0, 1, 1], [1, 1, 0]])
    model = hotlap.load(hotlap.tune(every_number, budget=0.01).save(tmp_path / "m.lap"))
    for outputs in (model(*[rows] * len(NUMBERS)), model.run(None, {f"in_{kind}": rows for kind in NUMBERS})):
        for kind, output in zip(NUMBERS, outputs, strict=True):
            assert output.dtype == onnx.helper.tensor_dtype_to_np_dtype(code(kind))
            assert output.astype(F).tolist() == rows.tolist()
    np.savez(tmp_path / "in.npz", **{f"in_{kind}": rows for kind in NUMBERS})
    toy.cli_json("run", tmp_path / "m.lap", "--samples", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as saved:
        assert [saved[f"out_{kind}"].astype(F).tolist() for kind in NUMBERS] == [rows.tolist()] * len(NUMBERS)


def test_every_type_that_onnx_names_has_a_numpy_type(tmp_path):
    for name, number in onnx.TensorProto.DataType.items()[1:]:
        value = onnx.helper.make_tensor_value_info("x", number, [2])
        onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], name, [value], [value])), tmp_path / "m.onnx")
        feed = generate_samples(read_onnx(tmp_path / "m.onnx").signature).feeds[0]
        assert feed["x"].dtype == onnx.helper.tensor_dtype_to_np_dtype(number)


@pytest.mark.parametrize("rows", [0, 3])
def test_every_number_type_empty_or_of_odd_size(every_number, rows):
    given = np.eye(rows, 3, dtype=int)
    for output in hotlap.load(every_number)(*[given] * len(NUMBERS)):
        np.testing.assert_array_equal(output.astype(int), given, strict=True)


CONTAINERS = """(seq(float[k]) items, optional(float[2]) maybe, map(string, float) counts, string[n] words,
    bfloat16[1] b)
    => (seq(float[k]) more, optional(float[2]) same, seq(map(string, float)) named, string[n] echo, float[1] wide) {
    wide = Cast<to=1>(b) more = SequenceInsert(items, wide) same = Identity(maybe) echo = Identity(words)
    row = ai.onnx.ml.DictVectorizer<string_vocabulary=["a", "é"]>(counts)
    named = ai.onnx.ml.ZipMap<classlabels_strings=["first", "second"]>(row) }"""


def test_containers_and_strings_beside_bfloat16(tmp_path):
    path = toy.write(tmp_path / "m.onnx", CONTAINERS, opset=21)
    given = {"items": [F([1, 2]), F([])], "maybe": F([3, 4]), "counts": {"é": 2.0}, "words": ["δ", ""], "b": [0.5]}
    tuned = hotlap.tune(path, [given, {**given, "maybe": None, "items": []}], budget=0.01)
    model = hotlap.load(tuned.save(tmp_path / "m.lap"))
    more, same, named, echo, _ = model(**given)
    assert [item.tolist() for item in more] == [[1, 2], [], [0.5]] and same.tolist() == [3, 4]
    assert named == [{"first": 0, "second": 2}] and echo.tolist() == ["δ", ""]
    assert model.run(["same"], {name: value for name, value in given.items() if name != "maybe"}) == [None]
    session = ort.InferenceSession(path)
    for ours, theirs in ((model.get_inputs(), session.get_inputs()), (model.get_outputs(), session.get_outputs())):
        assert [(spec.name, spec.type) for spec in ours] == [(spec.name, spec.type) for spec in theirs]


def test_run_saves_containers_as_arrays(tmp_path):
    text = """(float[n, 2] x) => (seq(float[n, 1]) parts, seq(map(int64, float)) named, string[n, 2] text) {
        parts = SplitToSequence<axis=1>(x) named = ai.onnx.ml.ZipMap<classlabels_int64s=[7, 9]>(x)
        text = Cast<to=8>(x) }"""
    np.save(tmp_path / "x.npy", F([[1, 2], [3, 4]]))
    path = toy.write(tmp_path / "m.onnx", text)
    toy.cli_json("run", path, "--samples", tmp_path / "x.npy", "-o", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as saved:
        assert saved["parts/1/0"].tolist() == [[3]] and saved["text"].tolist() == [["1", "2"], ["3", "4"]]
        assert saved["named/keys"].tolist() == [7, 9] and saved["named"].tolist() == [[1, 2], [3, 4]]


def test_a_result_is_never_the_callers_own_array_or_a_weight(tmp_path):
    text = "(float[2] x) => (float[2] x, float[2] w, bfloat16[2] b) { b = Cast<to=16>(x) }"
    model, x = hotlap.load(toy.write(tmp_path / "m.onnx", text, w=F([7, 8]))), F([1, 2])
    for names in (["x", "w"], None):
        for output in model.run(names, {"x": x}):
            output[:] = 0
    assert [output.astype(F).tolist() for output in model(x)] == [[1, 2], [7, 8], [1, 2]]


@pytest.mark.parametrize(
    ("element", "item"), [("string[]", str), ("int64[2]", np.int64), ("bfloat16[]", ml_dtypes.bfloat16)]
)
def test_generated_sequences_hold_their_element_type(tmp_path, element, item):
    path = toy.write(tmp_path / "m.onnx", f"(seq({element}) s) => (int64 n) {{ n = SequenceLength(s) }}")
    assert isinstance(generate_samples(read_onnx(path).signature).feeds[0]["s"][0].flat[0], item)


@pytest.mark.parametrize("kind", ["map(string, float)", "sparse_tensor(float[2, 2])"])
def test_inputs_that_cannot_be_generated_ask_for_samples(tmp_path, kind):
    with pytest.raises(InputError, match="Give samples"):
        hotlap.tune(toy.write(tmp_path / "m.onnx", f"({kind} x) => ({kind} x) {{ }}"))


def test_complex_numbers_are_refused_as_the_runtime_refuses_them(tmp_path):
    with pytest.raises(InputError, match=r"cannot load.*complex64"):
        hotlap.load(toy.write(tmp_path / "m.onnx", "(complex64[2] x) => (complex64[2] y) { y = Identity(x) }"))

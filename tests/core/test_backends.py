"""One suite for every backend, through the Model that users call."""

import os
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import toy

import hotlap
from hotlap.backends.interface import Scene
from hotlap.backends.onnxruntime import BASELINE, propose
from hotlap.backends.openvino import properties
from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.hardware.cpu import cpu_info


@pytest.fixture(params=[BASELINE, toy.OPENVINO, toy.native("fp32", keeps_all=True)], ids=lambda recipe: recipe.backend)
def build(request, caplog):
    yield lambda path, **limits: toy.model_with(path, request.param, **limits)
    assert "source answered" not in " ".join(record.message for record in caplog.get_records("call"))


def test_answers_match_at_every_size(build, tmp_path):
    path = toy.mlp(tmp_path / "m.onnx")
    model = build(path, buckets=[{"x": [2, 32]}])
    feeds = [{"x": toy.normal(rows, 32)} for rows in (2, 1, 7, 2)]
    assert toy.error(toy.reference(path, feeds), [model.run(None, feed) for feed in feeds]) < 1e-5


def test_a_first_call_of_one_token_spoils_no_later_one(build, tmp_path):
    path, feeds = toy.bare_attention(tmp_path / "m.onnx")
    model = build(path)
    assert toy.error(toy.reference(path, feeds), [model.run(None, feed) for feed in feeds]) < 1e-5


def test_views_and_read_only_arrays(build, tmp_path):
    model, base = build(toy.relu(tmp_path / "m.onnx")), toy.normal(4, 4)
    for view in (base, base.T, base[::-1], np.broadcast_to(base[0], (4, 4))):
        np.testing.assert_array_equal(model(view), np.maximum(view, 0))


def test_a_result_belongs_to_the_caller(build, tmp_path):
    text = """(float[2] x) => (float[2] same, float[2] twice, float[2] fixed) {
        same = Identity(x) twice = Add(x, x) fixed = Identity(w) }"""
    model, x = build(toy.write(tmp_path / "m.onnx", text, w=np.float32([7, 8]))), np.float32([1, 2])
    first = model(x)
    x[:] = 5
    model(x)[2][:] = 0
    np.testing.assert_array_equal([*first, model(x)[2]], [[1, 2], [2, 4], [7, 8], [7, 8]])


def test_eight_threads_each_get_their_own_answer(build, tmp_path):
    model = build(toy.relu(tmp_path / "m.onnx"))
    inputs = [np.full((1 + value % 3, 4), value, np.float32) for value in range(2000)]
    with ThreadPoolExecutor(8) as pool:
        assert all(np.array_equal(x, y) for x, y in zip(inputs, pool.map(model, inputs), strict=True))


def test_casts_are_the_same_everywhere(build, tmp_path):
    text = "(float[2] x, int64[2] k) => (float[2] y, int64[2] m) { y = Neg(x) m = Add(k, k) }"
    model = build(toy.write(tmp_path / "m.onnx", text))
    y, m = model(np.float64([1, 2]), k=np.int32([3, 4]))
    assert (y.dtype, m.dtype, y.tolist(), m.tolist()) == (np.float32, np.int64, [-1, -2], [6, 8])
    for x, k in (([1e300, 0], [1, 2]), ([1, 2], [1.5, 2]), ([1, 2], np.uint64([2**63, 1]))):
        with pytest.raises(InputError, match="cannot hold"):
            model(x, k)


def test_a_scalar_input_takes_a_float_and_refuses_a_vector(build, tmp_path):
    model = build(toy.write(tmp_path / "m.onnx", "(float x) => (float y) { y = Neg(x) }"))
    assert model(2.5) == -2.5 and model(np.float32(1)) == -1
    with pytest.raises(InputError, match=r"shape \[3\]"):
        model(np.zeros(3, np.float32))


def test_it_stands_in_for_a_session(build, tmp_path):
    text = "(float[n] x, float[1] unused) => (float[n] a, float[n] b) { a = Neg(x) b = Abs(x) }"
    model, feed = build(toy.write(tmp_path / "m.onnx", text)), {"x": np.float32([-1, 2]), "unused": np.float32([0])}
    assert [out.tolist() for out in model.run(["b", "a"], feed)] == [[1, 2], [1, -2]]
    spec = model.get_inputs()[0]
    assert (spec.name, spec.type, spec.shape) == ("x", "tensor(float)", ["n"])
    with pytest.raises(InputError, match="outputs 'a', 'b'"):
        model.run(["c"], feed)
    with pytest.raises(InputError, match="missing 'x'"):
        model.run(None, {"unused": feed["unused"]})


def test_an_initializer_can_still_be_overridden(build, tmp_path):
    text = "(float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }"
    model = build(toy.write(tmp_path / "m.onnx", text, w=np.float32([1, 2])))
    assert model([0, 0]).tolist() == [1, 2] and model([0, 0], w=[5, 5]).tolist() == [5, 5]


def test_an_index_beyond_its_table_is_an_error(build, tmp_path):
    path = toy.write(tmp_path / "m.onnx", "(int64[n] k) => (float[n, 2] y) { y = Gather(w, k) }", w=toy.normal(5, 2))
    model = build(path, bounds={"k": [0, 4, 0]})
    np.testing.assert_array_equal(model([4, -1]), toy.normal(5, 2)[[4, 4]])
    with pytest.raises(InputError, match="out of data bounds"):
        model([9])


def test_calls_leave_the_callers_thread_as_it_was(build, tmp_path):
    def state():
        affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        return affinity, np.float32(1e-40) * np.float32(1) > 0, np.random.get_state()[1].tolist()

    before = state()
    build(toy.mlp(tmp_path / "m.onnx"))(toy.normal(64, 32))
    assert state() == before


def test_openvino_is_told_its_precision():
    settings = properties(toy.OPENVINO)
    assert (settings["INFERENCE_PRECISION_HINT"], settings["DYNAMIC_QUANTIZATION_GROUP_SIZE"]) == ("f32", "0")


@pytest.mark.parametrize(
    ("element", "dtype"),
    [
        *((name, np.dtype(name)) for name in ("float16", "int8", "uint8", "int16", "uint32", "uint64", "bool")),
        ("double", np.float64),
        ("bfloat16", ml_dtypes.bfloat16),
        ("float8e4m3fn", ml_dtypes.float8_e4m3fn),
        ("float8e5m2", ml_dtypes.float8_e5m2),
        ("int4", ml_dtypes.int4),
        ("uint4", ml_dtypes.uint4),
    ],
)
def test_element_types_in_and_out(tmp_path, element, dtype):
    code = getattr(toy.onnx.TensorProto, element.upper())
    text = f"({element}[3] x) => ({element}[3] y, float[3] f) {{ f = Cast<to=1>(x) y = Cast<to={code}>(f) }}"
    y, f = hotlap.load(toy.write(tmp_path / "m.onnx", text, opset=21))([1, 0, 1])
    assert y.dtype == dtype and y.astype(float).tolist() == f.tolist() == [1, 0, 1]


def test_bytes_are_decoded_on_every_call(tmp_path):
    model = hotlap.load(toy.write(tmp_path / "m.onnx", "(string[1] x) => (string[1] y) { y = Identity(x) }"))
    for value in ("é", "é".encode(), "é".encode()):
        assert model(np.array([value], object)).tolist() == ["é"]


def test_tensors_in_give_tensors_out(tmp_path):
    torch = pytest.importorskip("torch")
    x = torch.tensor([[-1.0, 2, 3, -4]], requires_grad=True)
    assert torch.equal(hotlap.load(toy.relu(tmp_path / "m.onnx"))(x), x.detach().relu())


@pytest.mark.parametrize(
    ("rows", "biases", "is_offered"), [(1, 1, True), ("n", 1, False), (2, 1, False), (1, "n", False)]
)
def test_one_scale_for_a_whole_input_is_offered_only_where_no_row_has_a_neighbour(tmp_path, rows, biases, is_offered):
    text = f"""(float[{rows}, 64] x, float[{biases}] b) => (float[m, 64] y) {{
        column = Unsqueeze(b, last) h = Add(x, column) y = MatMul(h, w) }}"""
    path = toy.write(tmp_path / "m.onnx", text, w=toy.normal(64, 64), last=[-1])
    shop = toy.rewriter(path, [{"x": toy.normal(1 + (rows == 2), 64), "b": toy.normal(1)}])
    scene = Scene(shop.survey(), shop.signature, cpu_info(), DeviceRequest(), "latency", 1e-4, True, False, False)
    assert any(step.get("whole") for recipe in propose(scene) for step in recipe.rewrites) == is_offered

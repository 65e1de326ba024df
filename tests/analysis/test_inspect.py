import numpy as np
import pytest
from analysis import graphs
from analysis.graphs import node, value
from onnx import TensorProto, helper

import hotlap


def ones(*shape):
    return np.ones(shape, np.float32)


def test_a_graphs_facts(cli, model):
    report = cli("inspect", model, "--batch", 3, "--json").json
    assert report["inputs"] == [{"name": "x", "type": "tensor(float)", "shape": ["batch", 16]}]
    assert (report["opset"], report["parameters"], report["operators"]) == (18, 4 * 256, {"MatMul": 4, "Tanh": 4})
    assert report["flops"] == 4 * 2 * 3 * 256
    assert "logits: float32 [batch, 16]" in cli("inspect", model).out


@pytest.mark.parametrize(
    ("operator", "attributes", "shape", "weights", "multiply_adds"),
    [
        ("Conv", {"group": 2, "strides": [2, 2]}, [1, 4, 9, 9], [(6, 2, 3, 3)], 6 * 4 * 4 * 2 * 3 * 3),
        ("ConvTranspose", {"strides": [2, 2]}, [1, 4, 5, 5], [(4, 3, 2, 2)], 4 * 5 * 5 * 3 * 2 * 2),
        ("Gemm", {"transA": 1, "transB": 1}, [5, 3], [(7, 5)], 3 * 5 * 7),
        ("Einsum", {"equation": "...ij,jk->...ik"}, [2, 3, 4], [(4, 5)], 2 * 3 * 4 * 5),
        ("LSTM", {"hidden_size": 3}, [6, 2, 4], [(1, 12, 4), (1, 12, 3)], 6 * 2 * 12 * 7),
    ],
)
def test_flops(tmp_path, operator, attributes, shape, weights, multiply_adds):
    named = {f"w{index}": ones(*size) for index, size in enumerate(weights)}
    nodes = [node(operator, ["x", *named], ["y"], **attributes)]
    path = graphs.save(tmp_path / "m.onnx", nodes, [value("x", shape)], [value("y", None)], named)
    assert hotlap.inspect(path)["flops"] == 2 * multiply_adds


def test_a_loop_is_counted_as_often_as_it_runs(tmp_path):
    going = [value(name, [], TensorProto.BOOL) for name in ("go", "again")]
    steps = [node("MatMul", ["h", "w"], ["next"], 'a "quoted\\ name\n'), node("Identity", ["go"], ["again"])]
    inputs = [value("i", [], TensorProto.INT64), going[0], value("h", [1, 4])]
    body = helper.make_graph(steps, "body", inputs, [going[1], value("next", [1, 4])])
    nodes, weights = [node("Loop", ["n", "", "x"], ["y"], body=body)], {"w": ones(4, 4), "n": np.int64(5)}
    path = graphs.save(tmp_path / "m.onnx", nodes, [value("x", [1, 4])], [value("y", [1, 4])], weights)
    report = hotlap.inspect(path)
    assert (report["flops"], report["parameters"], report["operators"]["MatMul"]) == (5 * 2 * 16, 16, 1)


def test_a_model_with_no_usable_inputs_is_still_described(tmp_path):
    path = graphs.save(tmp_path / "m.onnx", [node("Abs", ["x"], ["y"])], [value("x", None)], [value("y", None)])
    report = hotlap.inspect(path)
    assert report["operators"] == {"Abs": 1} and report["flops"] is None and "--shape" in report["notes"][0]
    assert report["native"]["whole"] is None and "--shape" in report["native"]["reason"]


def test_what_native_takes_and_why_it_leaves_the_rest(cli, model, tmp_path):
    whole = {"whole": True, "stretches": 1, "takes": {"MatMul": 4, "Tanh": 4}, "leaves": [], "reason": None}
    assert hotlap.inspect(model)["native"] == whole
    steps = [("MatMul", ["x", "w"]), ("Cos", ["v0"]), ("Neg", ["v1"]), ("Cos", ["v2"]), ("MatMul", ["v3", "w"])]
    nodes = [node(operator, inputs, [f"v{at}"]) for at, (operator, inputs) in enumerate(steps)]
    path = graphs.save(tmp_path / "<m>.onnx", nodes, [value("x", [1, 4])], [value("v4", [1, 4])], {"w": ones(4, 4)})
    native = cli("inspect", path, "--json").json["native"]
    assert (native["whole"], native["stretches"], native["takes"]) == (False, 2, {"MatMul": 2})
    assert [(each["operator"], each["count"]) for each in native["leaves"]] == [("Cos", 2), ("Neg", 1)]
    shown = cli("inspect", path, "--profile", "--html", tmp_path / "m.html").out
    page = (tmp_path / "m.html").read_text(encoding="utf-8")
    for text in (shown, page):
        assert "takes 2 of 5 operators" in text and "Cos 2: there is no kernel for it" in text
    assert "<m>" not in page and "Time by operator" in page


def test_a_model_with_no_layer_for_native(tmp_path):
    path = graphs.save(tmp_path / "m.onnx", [node("Abs", ["x"], ["y"])], [value("x", [3])], [value("y", [3])])
    native = hotlap.inspect(path)["native"]
    assert (native["whole"], native["takes"]) == (False, {}) and "no kernel" in native["reason"]


def test_a_profile(cli, model, quickly):
    report = cli("inspect", model, "--profile", "--device", "cpu", "--json").json
    assert {entry["operator"]: entry["count"] for entry in report["profile"]} == {"MatMul": 4, "Tanh": 4}
    assert sum(entry["share"] for entry in report["profile"]) == pytest.approx(1) and report["device"] == "cpu"


def test_a_file_that_is_no_model(cli, tmp_path):
    (tmp_path / "m.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    for command in ("bench", "compare", "inspect"):
        done = cli(command, tmp_path / "m.onnx")
        assert done.status == 2 and "Git LFS pointer" in done.err

"""PyTorch modules as arguments."""

import numpy as np
import pytest
from analysis import graphs

import hotlap

torch = pytest.importorskip("torch")

SOURCE = """
import torch

print("noise on stdout")

def net():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))
"""


class Dense(torch.nn.Module):
    """The twin of graphs.dense, in training mode."""

    def __init__(self, path):
        import onnx

        super().__init__()
        arrays = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
        self.weights = torch.nn.ParameterList(torch.tensor(array) for array in arrays)
        self.dropout = torch.nn.Dropout()

    def forward(self, x, gain=1.0):
        for weight in self.weights:
            x = self.dropout(torch.tanh(x @ weight))
        return {"logits": x * gain}


def test_a_module_against_a_file(model, tmp_path, quickly):
    module = Dense(model)
    assert hotlap.compare(module, model).passed and hotlap.compare(model, module, [torch.randn(2, 16)]).passed
    assert not hotlap.compare(module, model, {"x": torch.randn(2, 16), "gain": 2.0}).passed
    assert not hotlap.compare(module, graphs.dense(tmp_path / "other.onnx", damage={0: 0.1})).passed
    assert module.training


def test_a_module_races_a_file(model, quickly):
    eager, onnx = hotlap.bench([Dense(model), model], batch=2, inferences=12).results
    assert (eager["recipe"], eager["shapes"], onnx["shapes"]) == ("torch eager", {"x": [2, 16]}, {"x": [2, 16]})


def test_a_modules_facts(model):
    report = hotlap.inspect(Dense(model), torch.ones(3, 16), profile=True)
    assert (report["parameters"], report["flops"]) == (1024, hotlap.inspect(model, batch=3)["flops"])
    assert report["outputs"] == [{"name": "logits", "type": "tensor(float32)", "shape": [3, 16]}]
    assert {entry["operator"]: entry["count"] for entry in report["profile"]}["aten::tanh"] == 4


def test_attention_and_recurrence_are_counted():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    assert hotlap.inspect(layer, torch.ones(1, 5, 8))["flops"] == 2 * (5 * (4 * 64 + 2 * 128) + 2 * 5 * 5 * 8)
    assert hotlap.inspect(torch.nn.LSTM(4, 3), torch.ones(6, 2, 4))["flops"] == 2 * 6 * 2 * 12 * 7


@pytest.mark.slow
def test_a_named_module_its_export_and_its_plan(cli, tmp_path):
    (tmp_path / "net.py").write_text(SOURCE)
    name, shape = f"{tmp_path / 'net.py'}:net", ("--shape", "input=2x8")
    assert cli("bench", name, *shape, "--csv").out.startswith("model,device")
    assert cli("export", name, *shape, "-o", tmp_path / "net.onnx").status == 0
    assert cli("compare", name, tmp_path / "net.onnx", "--json").json["passed"]

    from hotlap.model.pytorch.loading import open_module

    changed = open_module(name).module
    changed[2].bias.data += 1
    found = hotlap.compare(changed, tmp_path / "net.onnx", layers=True)
    assert (found.layers["operator"], found.layers["value"]) == ("Gemm", "output")

    plan = hotlap.load(changed, torch.ones(2, 8)).save(tmp_path / "net.lap")
    assert hotlap.compare(changed, plan).passed and not hotlap.compare(name, plan).passed
    assert hotlap.bench(plan).inferences == 100


class Counting(torch.nn.Module):
    def __init__(self, limit=1e9, label="cat"):
        super().__init__()
        self.limit, self.label = limit, label

    def forward(self, x, shift=None):
        return x * 2, int((x < self.limit).sum()), [self.label] * int(x[0].sum() % 3)


def test_python_values_in_a_result_are_compared():
    x = [torch.arange(4.0) + start for start in range(3)]
    assert hotlap.compare(Counting(), Counting(), x).passed
    assert [output["name"] for output in hotlap.inspect(Counting(), x)["outputs"]] == ["output_0"]
    assert not hotlap.compare(Counting(), Counting(limit=2), x).passed
    assert not hotlap.compare(Counting(), Counting(label="dog"), x).passed


def test_none_of_a_modules_samples_is_left_out(tmp_path):
    np.save(file := tmp_path / "s.npy", rows := np.arange(10_050, dtype=np.float32)[:, None])
    for samples in (file, list(rows)):
        result = hotlap.compare(Counting(), Counting(limit=10_049), samples, tolerance=0)
        assert (result.passed, result.samples) == (False, 10_050)
    with pytest.raises(hotlap.HotlapError, match="1 samples have other arguments"):
        hotlap.compare(Counting(), Counting(), [(torch.ones(2),), (torch.ones(2), torch.ones(2))])


def test_a_module_alone_on_one_device_proves_nothing():
    with pytest.raises(hotlap.HotlapError, match="compared with itself on cpu"):
        hotlap.compare(Counting(), samples=torch.ones(2), device="cpu")

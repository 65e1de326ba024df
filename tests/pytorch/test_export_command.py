import json
import sys

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from hotlap.cli.export import export
from hotlap.system.runtimes import import_runtime

torch = pytest.importorskip("torch")

SOURCE = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x).relu())

class Branchy(torch.nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x

net = Net().eval()
number = 3
"""


class Planted:
    """Unpickling this creates a file."""

    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.fixture
def hotlap_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "nets.py").write_text(SOURCE)
    app = typer.Typer()
    app.command()(export)
    yield lambda line: CliRunner().invoke(app, line.split())
    sys.modules.pop("nets", None)


def trained():
    namespace = {}
    exec(SOURCE, namespace)
    net = namespace["net"]
    net.first.weight.data.normal_()
    return net


def assert_file_matches(path, module):
    x = torch.randn(5, 4)
    session = import_runtime("onnxruntime").InferenceSession(path)
    np.testing.assert_allclose(session.run(None, {"x": x.numpy()})[0], module(x).detach(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("source", ["nets.py:net", "nets.py:Net", "nets:net"])
def test_a_module_or_a_factory_with_shapes(hotlap_export, source):
    result = hotlap_export(f"{source} --shape x=1x4 -o out/net.onnx --json")
    assert result.exit_code == 0, result.stderr
    document = json.loads(result.stdout)
    assert (document["path"], document["inputs"]) == ("out/net.onnx", {"x": ["batch", 4]})


def test_samples_in_files(hotlap_export, tmp_path):
    np.savez("rows.npz", x=np.random.randn(6, 4))
    np.save("stack.npy", np.random.randn(6, 2, 4))
    (tmp_path / "calls").mkdir()
    for length in (2, 3):
        np.savez(f"calls/{length}.npz", x=np.random.randn(1, length, 4))
    assert "x [batch, 4]" in hotlap_export("nets.py:net --samples rows.npz -o a.onnx").stdout
    assert "x [batch, 4]" in hotlap_export("nets.py:net --samples stack.npy --shape x=2x4 -o b.onnx").stdout
    assert "x [batch, x_axis1, 4]" in hotlap_export("nets.py:net --samples calls -o c.onnx").stdout


@pytest.mark.parametrize("form", ["plain", "nested", "parallel", "safetensors"])
def test_weights_as_they_are_really_saved(hotlap_export, form):
    net, file = trained(), "weights.safetensors" if form == "safetensors" else "weights.pt"
    state = net.state_dict()
    if form == "safetensors":
        pytest.importorskip("safetensors.torch").save_model(net, file)
    else:
        parallel = {f"module.{key}": value for key, value in state.items()}
        torch.save({"plain": state, "nested": {"epoch": 3, "state_dict": state}, "parallel": parallel}[form], file)
    result = hotlap_export(f"nets.py:Net --weights {file} --shape x=1x4 -o net.onnx")
    assert result.exit_code == 0, result.stderr
    assert_file_matches("net.onnx", net)


def test_weights_that_leave_a_layer_unfilled_are_refused(hotlap_export):
    torch.save({key: value for key, value in trained().state_dict().items() if key != "first.bias"}, "part.pt")
    result = hotlap_export("nets.py:Net --weights part.pt --shape x=1x4 -o net.onnx")
    assert result.exit_code == 2
    assert "lacks 'first.bias'" in result.stderr


def test_nothing_is_unpickled_without_the_flag(hotlap_export, tmp_path):
    torch.save({"weight": Planted()}, "planted.pt")
    program = torch.export.export(torch.nn.Linear(4, 2), (torch.randn(2, 4),))
    program.example_inputs = ((Planted(),), {})
    torch.export.save(program, "planted.pt2")
    for source in ("planted.pt", "planted.pt2", "nets.py:net --weights planted.pt"):
        result = hotlap_export(f"{source} --shape x=1x4 -o net.onnx")
        assert result.exit_code == 2
        assert "--allow-pickle" in result.stderr
    assert not (tmp_path / "unpickled").exists()

    torch.save(torch.nn.Linear(4, 2), "whole.pt")
    assert hotlap_export("whole.pt --allow-pickle --shape input=1x4 -o net.onnx").exit_code == 0


def test_a_folder_of_programs_where_one_failure_stops_nothing(hotlap_export, tmp_path):
    (tmp_path / "programs").mkdir()
    net, example = trained(), (torch.randn(2, 4),)
    dynamic = torch.export.export(net, example, dynamic_shapes=({0: torch.export.Dim("rows")},))
    torch.export.save(dynamic, "programs/dynamic.pt2")
    torch.export.save(torch.export.export(net, example), "programs/static.pt2")
    (tmp_path / "programs/cut.pt2").write_bytes((tmp_path / "programs/static.pt2").read_bytes()[:500])
    result = hotlap_export("programs -o out --json")
    assert result.exit_code == 2
    cut, dynamic, static = json.loads(result.stdout)["results"]
    assert (cut["status"], dynamic["inputs"], static["inputs"]) == ("failed", {"x": ["batch", 4]}, {"x": [2, 4]})
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["dynamic.onnx", "static.onnx"]
    assert_file_matches("out/dynamic.onnx", net)


def test_several_modules_get_a_table(hotlap_export):
    result = hotlap_export("nets.py:Branchy nets.py:net nets.py:Net --shape x=1x4 -o out")
    assert result.exit_code == 1
    rows = [line.split() for line in result.stdout.splitlines()]
    assert rows[1] == ["nets.py:Branchy", "failed"]
    assert [row[-1] for row in rows[2:4]] == ["out/net.onnx", "out/Net-2.onnx"]
    assert "Python value at nets.py:" in result.stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.py:net -o a.onnx", "does not exist"),
        ("nets.py:other -o a.onnx", "It has: Net, Branchy, net"),
        ("nets.py:number -o a.onnx", "not a int"),
        ("nets.py -o a.onnx", "nets.py:name"),
        ("nets.py:net -o a.onnx", "--shape x="),
        ("nets.py:net --shape 1x4 -o a.onnx", "NAME=SIZES"),
        ("nets.py:net --shape x=1x5 -o a.onnx", "fails on generated inputs"),
        ("nets.py:net --shape x=1x4 -o nets.py", "ending in .onnx"),
        ("nets.py:net --shape x=1x4 --weights nets.py -o a.onnx", "not a checkpoint"),
        ("nets.py:net nets.py:Net -o a.onnx", "folder"),
    ],
)
def test_bad_usage_is_one_sentence(hotlap_export, tmp_path, line, message):
    result = hotlap_export(line)
    assert result.exit_code == 2
    assert message in result.stderr
    assert not list(tmp_path.glob("*.onnx"))

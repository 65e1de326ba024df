"""Where a named module's weights come from."""

import json
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import hotlap
from hotlap.cli.app import app
from hotlap.errors import InputError

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")

NETS = """
import numpy, torch

class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))

def bare():
    return Net()

def from_numpy():
    net = loaded()
    net[0].bias.data = torch.tensor(numpy.random.randn(4)).float()
    return net

def new_head():
    return torch.nn.Sequential(loaded(), torch.nn.Linear(2, 2))

def loaded():
    net = Net()
    net.load_state_dict(torch.load("trained.pt"))
    return net

def seeded():
    torch.manual_seed(0)
    return Net()
"""
X = torch.arange(8.0).view(2, 4)


@pytest.fixture
def trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "nets.py").write_text(NETS)
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)).eval().requires_grad_(False)
    torch.save(net.state_dict(), "trained.pt")
    yield net
    sys.modules.pop("nets", None)


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        *((name, "") for name in ("nets.py:Net", "nets:Net", "nets.py:bare", "nets.py:from_numpy", "nets.py:new_head")),
        ("nets.py:net", "net = Net()"),
        ("nets:net", "net = Net()"),
        ("nets.py:get", "net = Net()\nget = lambda: net"),
        ("nets.py:Net", "torch.manual_seed(42)"),
    ],
)
def test_random_weights_give_no_answers(trained, tmp_path, name, ending):
    (tmp_path / "nets.py").write_text(NETS + ending)
    with pytest.raises(InputError, match=r"random, untrained weights.*--weights"):
        hotlap.load(name, X)


@pytest.mark.parametrize(
    ("name", "ending"), [("loaded", ""), ("seeded", ""), ("net", "net = loaded()"), ("bare", "torch.manual_seed(0)")]
)
def test_weights_that_the_code_loads_or_seeds_are_taken(trained, tmp_path, caplog, name, ending):
    (tmp_path / "nets.py").write_text(NETS + ending)
    state = torch.get_rng_state()
    result = hotlap.load(f"nets.py:{name}", X)(X)
    assert "untrained" not in caplog.text and torch.equal(state, torch.get_rng_state())
    assert torch.allclose(result, trained(X), atol=1e-5) == (name in ("loaded", "net"))


def test_run_takes_weights_and_needs_them(trained):
    np.savez("rows.npz", input=X.numpy())
    line = ["run", "nets.py:Net", "--samples", "rows.npz", "-o", "out.npz"]
    refused = CliRunner().invoke(app, line)
    assert refused.exit_code == 2 and "--weights" in refused.stderr
    assert CliRunner().invoke(app, [*line, "--weights", "trained.pt"]).exit_code == 0
    np.testing.assert_allclose(np.load("out.npz")["output"], trained(X), atol=1e-5)


def test_load_takes_weights_for_a_module_and_for_a_plans_module(trained):
    plan = hotlap.load("nets.py:Net", X, weights="trained.pt").save("net.lap")
    torch.testing.assert_close(hotlap.load(plan, module="nets.py:Net", weights="trained.pt")(X[None]), trained(X[None]))
    with pytest.raises(InputError, match="has its own"):
        hotlap.load(plan, weights="trained.pt")
    torch.save(trained, "whole.pt")
    torch.testing.assert_close(hotlap.load("whole.pt", X, allow_pickle=True)(X), trained(X))


def test_an_export_of_random_weights_says_so_and_repeats(trained, caplog):
    result = hotlap.export("nets.py:Net", X, "net.onnx")
    assert "random, untrained weights" in result.notices[0] and "untrained" in caplog.text
    torch.testing.assert_close(hotlap.load("net.onnx")(X), hotlap.load("nets.py:seeded", X)(X))


@pytest.fixture
def shards(trained, tmp_path):
    (tmp_path / "repo").mkdir()
    files = {key: f"model-0000{key[0]}.safetensors" for key in trained.state_dict()}
    for name in set(files.values()):
        part = {key: value for key, value in trained.state_dict().items() if files[key] == name}
        safetensors.save_file(part, tmp_path / "repo" / name)
    index = tmp_path / "repo" / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return index


@pytest.mark.parametrize("given", ["index", "folder", "folder with no index"])
def test_sharded_weights(trained, shards, given):
    if given == "folder with no index":
        shards.unlink()
    fast = hotlap.load("nets.py:Net", X, weights=shards if given == "index" else shards.parent)
    torch.testing.assert_close(fast(X), trained(X))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"weight_map": {"a": "../trained.pt"}}', "outside its own folder"),
        ('{"weight_map": {"a": "gone.safetensors"}}', r"gone\.safetensors does not exist"),
        ('{"weight_map": {"a": "model-00000.safetensors"}}', "lacks '1.weight'"),
        ('{"weight_map": {"a": 1}}', "not an index"),
        ("[]", "not an index"),
    ],
)
def test_a_bad_index_is_named(shards, content, message):
    shards.write_text(content)
    with pytest.raises(InputError, match=message):
        hotlap.load("nets.py:Net", X, weights=shards)

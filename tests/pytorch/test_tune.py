"""Whole searches on modules. They assert what must hold whichever recipe wins."""

import importlib
import json
import os
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest

import hotlap
from hotlap.errors import DeviceError
from hotlap.plans.plan import read_plan

torch = pytest.importorskip("torch")
nn = torch.nn

from hotlap.backends.pytorch import compilers  # noqa: E402

needs_compiler = pytest.mark.skipif(bool(compilers.why_unavailable(torch.device("cpu"))), reason="needs a C++ compiler")


@pytest.fixture
def no_compiler(monkeypatch):
    """Inductor's trial then says so at once, where it would take half a minute."""
    importlib.import_module("torch._inductor.config")  # it reads CXX once, for the later tests too
    monkeypatch.setenv("CXX", "no-such-compiler")


def trials(model):
    return {trial["recipe"]: trial for trial in model.report["trials"]}


class Branchy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return {"side": "up", "y": self.layer(x)} if x.sum() > -20 else {"side": "down"}


class Heading(nn.Module):
    def forward(self, v):
        return torch.atan2(v[:, 1:], v[:, :1])


def test_an_export_that_is_wrong_on_a_late_sample_does_not_stand_in(no_compiler, tmp_path, monkeypatch):
    monkeypatch.setattr("hotlap.sources.module.staging._STUDY_SECONDS", 0)  # as for a slow module
    samples = [torch.randn(1, 2) for _ in range(24)]
    west = samples[20] = torch.tensor([[-1.0, 0.0]])
    plan = hotlap.tune(Heading().eval(), samples).save(tmp_path / "m.lap")
    assert hotlap.load(plan, module=Heading())(west).item() == pytest.approx(np.pi)
    with pytest.raises(hotlap.HotlapError, match="needs the module itself"):
        hotlap.load(plan)


def test_a_budget_too_short_for_a_worker_still_gives_a_checked_plan():
    module, x = nn.Linear(4, 2).eval(), torch.randn(1, 4)
    fast = hotlap.tune(module, x, budget=0.01)
    assert not fast.report["complete"] and fast.report["error"] == 0
    torch.testing.assert_close(fast(x), module(x).detach())


def test_a_module_that_can_be_neither_exported_nor_sent_away_still_tunes(no_compiler, caplog):
    module, samples = Branchy().eval(), [torch.randn(1, 8) for _ in range(20)]
    module.lock = threading.Lock()
    state = torch.get_rng_state(), torch.is_grad_enabled()
    fast = hotlap.tune(module, samples)
    assert torch.equal(torch.get_rng_state(), state[0]) and torch.is_grad_enabled() == state[1]
    assert "tuned in this one" in caplog.text
    assert fast.report["baseline"]["recipe"] == fast.report["winner"]["recipe"] == "torch eager"
    assert trials(fast)["onnx recipes"]["status"] == "unavailable"
    assert "Python value at test_tune.py" in trials(fast)["onnx recipes"]["reason"]
    assert "C++ compiler" in trials(fast)["torch inductor"]["reason"]
    torch.testing.assert_close(fast(samples[0])["y"], module(samples[0])["y"])
    assert fast(torch.full((1, 8), -9.0)) == {"side": "down"}

    assert hotlap.tune(module, samples).report["cached"]
    module.layer.weight.data.neg_()
    retuned = hotlap.tune(module, samples)
    assert not retuned.report["cached"]
    torch.testing.assert_close(retuned(samples[0])["y"], module(samples[0])["y"])


def test_a_module_with_state_is_left_in_eager_mode():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))
            self.lock = threading.Lock()  # keeps the search in this process, where it is quick

        def forward(self, x):
            return self.total.add_(x).clone()

    fast = hotlap.tune(Running().eval(), torch.ones(2))
    assert list(trials(fast)) == ["torch eager"]
    assert "keeps state" in " ".join(fast.report["notes"])
    assert [fast(torch.ones(2))[0].item() for _ in range(3)] == [1, 2, 3]


SCRIPT = """
import dataclasses, json, sys, torch, hotlap
print("the script ran", file=sys.stderr)

@dataclasses.dataclass
class Out:
    last: torch.Tensor
    steps: int

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(8, 16, batch_first=True)

    def forward(self, x, *, gain=1.0):
        return Out(self.lstm(x)[0][:, -1] * gain, x.shape[1])

net = Net().eval()
fast = hotlap.tune(net, [{"x": torch.randn(1, 5 + n % 2, 8), "gain": 2.0} for n in range(24)], budget=25)
for shape, gain in (((1, 5, 8), 2.0), ((3, 9, 8), 2.0), ((1, 5, 8), 3.0)):
    x = torch.randn(shape)
    got, want = fast(x, gain=gain), net(x, gain=gain)
    assert type(got) is Out and got.steps == want.steps
    assert (got.last - want.last).norm() <= 0.05 * want.last.norm()
fast.save("net.lap")
print(json.dumps(fast.report))
"""


@pytest.mark.slow
def test_a_module_in_a_script_with_no_main_guard(tmp_path, no_compiler):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("the script ran") == 1
    report = json.loads(done.stdout)
    assert not [note for note in report["notes"] if "tuned in this one" in note or "No ONNX recipe" in note]
    assert not [trial for trial in report["trials"] if trial["status"] == "failed"]
    assert hotlap.load(tmp_path / "net.lap")(torch.randn(2, 7, 8), gain=2.0).steps == 7


@pytest.mark.slow
def test_a_plan_from_the_command_line_runs_by_itself_however_short_the_budget(tmp_path, no_compiler):
    source = "import torch\ndef mlp(): torch.manual_seed(1); return torch.nn.Sequential(torch.nn.Linear(4, 2)).eval()"
    (tmp_path / "nets.py").write_text(source)
    np.savez(tmp_path / "rows.npz", input=np.random.randn(20, 4))

    def command(line):
        arguments = [sys.executable, "-m", "hotlap", *line.split(), "--samples", "rows.npz", "--json"]
        done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    assert command("tune nets.py:mlp --budget 1 -o mlp.lap")["baseline"]["recipe"] == "torch eager"
    command("run mlp.lap -o tuned.npz")
    command("run nets.py:mlp -o plain.npz")
    tuned, plain = (np.load(tmp_path / name)["output"] for name in ("tuned.npz", "plain.npz"))
    assert tuned.shape == (20, 2)
    assert np.linalg.norm(tuned - plain) <= 0.01 * np.linalg.norm(plain)


class Pointwise(nn.Module):
    """Many tiny operations, which a compiler fuses and ONNX lacks one of."""

    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

    def forward(self, x):
        for _ in range(30):
            x = x * 0.9 + 0.1
        return torch.special.bessel_j0(x)


@pytest.mark.slow
@needs_compiler
def test_a_compiled_winner_loads_without_its_module_or_a_compiler(tmp_path, monkeypatch, caplog):
    module, x = Pointwise().eval(), torch.randn(1, 8)
    fast = hotlap.tune(module, [torch.randn(1, 8) for _ in range(20)], budget=600)
    assert fast.report["winner"]["recipe"].endswith("aot inductor")  # sixty operations against one
    plan = read_plan(fast.save(tmp_path / "fused.lap"))
    script = (
        "import hotlap, sys, torch; model = hotlap.load(sys.argv[1]); print(model(torch.ones(1, 8))[0, 0].item());"
        "assert 'torch._inductor' not in sys.modules; print(model(torch.ones(3, 8))[2, 0].item())"
    )
    environment = {**os.environ, "CXX": "no-such-compiler"}
    done = subprocess.run([sys.executable, "-c", script, plan.folder], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert list(map(float, done.stdout.split())) == pytest.approx([module(torch.ones(1)).item()] * 2, rel=1e-4)

    replace(plan, machine={**plan.machine, "features": []}).write_manifest()
    elsewhere = hotlap.load(plan.folder)
    assert "it is machine code" in caplog.text
    torch.testing.assert_close(elsewhere(x), module(x))
    rebuilt = hotlap.load(plan.folder, module=module)
    assert f"'{plan.routes[0].recipe.name.replace('aot ', '')}' passed its probes" in caplog.text
    torch.testing.assert_close(rebuilt(x), module(x))


def test_a_recipe_that_breaks_after_loading_is_given_up_once(tmp_path, monkeypatch, caplog):
    module, x = nn.Linear(4, 2).eval(), torch.randn(1, 4)
    plan = read_plan(hotlap.load(module, x).save(tmp_path / "breaks.lap"))
    eager, attempts = plan.routes[-1], []
    recipe = replace(eager.recipe, options={**eager.recipe.options, "channels_last": True})
    replace(plan, routes=[replace(eager, recipe=recipe), eager]).write_manifest()

    def broken(self, *tensors):
        attempts.append(1)
        raise RuntimeError("no compiler")

    monkeypatch.setattr("hotlap.backends.pytorch.prepared.Prepared.forward", broken)
    loaded = hotlap.load(plan.folder, module=module)
    torch.testing.assert_close([loaded(x) for _ in range(3)], [module(x)] * 3)
    assert len(attempts) == caplog.text.count("no compiler") == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_plan_for_a_gpu_on_a_machine_without_one(tmp_path, caplog):
    module, x = nn.Linear(4, 2).eval(), torch.randn(1, 4)
    plan = read_plan(hotlap.load(module, x).save(tmp_path / "moved.lap"))
    eager = plan.routes[-1]
    on_gpu = replace(eager.recipe, device="gpu:0", options={**eager.recipe.options, "device": "cuda:0"})
    replace(plan, routes=[replace(eager, recipe=on_gpu)], extra={**plan.extra, "device": "cuda:0"}).write_manifest()
    with pytest.raises(DeviceError, match="gpu:0"):
        hotlap.load(plan.folder, device="cuda")
    loaded = hotlap.load(plan.folder)
    assert "runs on the CPU" in caplog.text
    assert loaded.report["device"] == "cpu"
    torch.testing.assert_close(loaded(x), module(x))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm GPU")
@pytest.mark.parametrize("home", ["cuda", "cpu"])
def test_a_search_on_a_gpu(tmp_path, home):
    module = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 14 * 14, 32)).eval().to(home)
    fast = hotlap.tune(module, [torch.randn(1, 3, 16, 16, device=home) for _ in range(24)], device="cuda")
    assert fast.report["device"].startswith("gpu")
    assert not [trial for trial in fast.report["trials"] if trial["status"] == "failed"]
    for model in (fast, hotlap.load(fast.save(tmp_path / "gpu.lap"), module=module)):
        inputs = [torch.randn(rows, 3, 16, 16, device=home) for rows in (1, 1, 3)]
        for x, output in zip(inputs, [model(x) for x in inputs], strict=True):
            assert (output.device, output.dtype) == (x.device, torch.float32)
            assert (output - module(x)).norm() <= 0.05 * module(x).norm()
        assert isinstance(model(inputs[0].cpu().numpy()), np.ndarray)

"""What only a real GPU can show: recordings, streams, freed memory and device-side asserts."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hotlap

torch = pytest.importorskip("torch")
nn = torch.nn

from hotlap.backends.pytorch import proposals  # noqa: E402
from hotlap.backends.pytorch.options import Options  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm GPU")]
ROWS = (4, 64)


class Deep(nn.Module):
    """Many small launches, so that a graph wins, and long sums, so that cuBLAS uses its workspace."""

    def __init__(self):
        super().__init__()
        pairs = ((nn.Linear(64, 4096), nn.ReLU(), nn.Linear(4096, 64), nn.LayerNorm(64)) for _ in range(4))
        self.layers = nn.Sequential(*(layer for pair in pairs for layer in pair))

    def forward(self, x):
        return self.layers(x)


def only(monkeypatch, *recipes):
    def propose(traits):
        on_gpu = recipes if traits.device != "cpu" else []
        return [Options(traits.device, buckets=traits.buckets, **each).recipe(9 - at) for at, each in enumerate(on_gpu)]

    monkeypatch.setattr(proposals, "propose", propose)
    monkeypatch.setattr(proposals, "vary", lambda recipe, traits: [])


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    torch.manual_seed(0)
    module, folder = Deep().eval().cuda().requires_grad_(False), tmp_path_factory.mktemp("gpu")
    samples = [torch.randn(rows, 64, device="cuda") for rows in ROWS * 12]
    with pytest.MonkeyPatch.context() as patch:
        only(patch, {"precision": "fp16", "graphs": True})
        fast = hotlap.tune(module, samples, cache_dir=folder)
    assert fast.report["winner"]["recipe"] == "torch fp16, cuda graph"
    plan = fast.save(folder / "deep.lap")
    return module, lambda: hotlap.load(plan, module=module)


def assert_right(module, inputs, outputs):
    torch.cuda.synchronize()
    for x, output in zip(inputs, outputs, strict=True):
        expected = module(x)
        assert output.dtype == expected.dtype and (output - expected).norm() <= 0.01 * expected.norm()


def drawn(count, sizes=ROWS):
    inputs = [torch.randn(sizes[at % len(sizes)], 64, device="cuda") for at in range(count)]
    torch.cuda.synchronize()
    return inputs


def test_threads_on_streams_of_their_own_keep_their_results(tuned, caplog):
    module, load = tuned
    models, inputs = [load(), load()], drawn(600, (*ROWS, 7))

    def call(at):
        with torch.cuda.stream(torch.cuda.Stream()):
            if at % 5 == 0:
                torch.cuda._sleep(200_000)
            return models[at % 2](inputs[at])

    with ThreadPoolExecutor(8) as pool:
        assert_right(module, inputs, list(pool.map(call, range(len(inputs)))))
    assert not caplog.text


def test_an_input_that_is_still_being_written_is_checked_once_it_is(tuned, caplog):
    module, load = tuned
    fast, (x,) = load(), drawn(1)
    for factor, word in ((1e6, "larger"), (1e-7, "smaller")):
        fast, scaled = load(), x.clone()
        torch.cuda._sleep(20_000_000)
        scaled *= factor
        torch.testing.assert_close(fast(scaled), module(scaled))
        assert f"far {word}" in caplog.text


def test_a_graph_survives_what_frees_memory_around_it(tuned):
    module, load = tuned
    fast, other, inputs = load(), load(), drawn(20)
    with torch.cuda.stream(torch.cuda.Stream()):
        late = [other(x) for x in inputs]
    del other
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile does
    torch.cuda.empty_cache()
    bystanders = [torch.ones(1 << 23, device="cuda") for _ in range(16)]
    assert_right(module, inputs * 2, late + [fast(x) for x in inputs])
    assert all(bool((tensor == 1).all()) for tensor in bystanders)


def test_the_callers_modes_do_not_enter_a_recording(tuned):
    module, load = tuned
    inputs, state = drawn(2), torch.cuda.get_rng_state()
    with torch.inference_mode(), torch.autocast("cuda", torch.bfloat16):
        fast = load()
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert_right(module, inputs, [fast(x) for x in inputs])
    with torch.no_grad():
        assert_right(module, inputs, [fast(x.t().contiguous().t().requires_grad_()) for x in inputs])
    assert_right(module, inputs, [fast(x.cpu()).cuda() for x in inputs])
    assert isinstance(fast(inputs[0].cpu().numpy()), np.ndarray)


def test_a_call_inside_the_callers_own_recording(tuned):
    module, load = tuned
    fast, (static, fresh), graph = load(), drawn(2, ROWS[:1]), torch.cuda.CUDAGraph()
    module(static)
    fast(static * 1e6)  # puts eager mode's weights on the GPU, which no recording may do
    with torch.cuda.graph(graph):
        output = fast(static)
    static.copy_(fresh)
    graph.replay()
    assert_right(module, [fresh, static], [output, fast(static)])


def test_a_model_loads_while_another_serves(tuned, caplog):
    module, load = tuned
    fast, inputs, done = load(), drawn(2), threading.Event()

    def serve():
        while not done.is_set():
            outputs = [fast(x).cpu().cuda() for x in inputs]
        return outputs

    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(serve)
        try:
            others = [load() for _ in range(3)]
        finally:
            done.set()
        assert_right(module, inputs * 2, served.result() + [others[-1](x) for x in inputs])
    assert not caplog.text


class Brittle(Deep):
    def forward(self, x):
        if x.dtype is torch.bfloat16:
            x = x[torch.arange(len(x), device=x.device) + 1000]
        return self.layers(x)


@pytest.mark.slow
def test_a_device_side_assert_costs_one_trial(monkeypatch):
    only(monkeypatch, {"precision": "bf16", "graphs": True}, {"precision": "fp32", "graphs": True})
    module, inputs = Brittle().eval().cuda().requires_grad_(False), drawn(24, ROWS[:1])
    fast = hotlap.tune(module, inputs)
    (failed,) = (trial for trial in fast.report["trials"] if trial["status"] == "failed")
    assert "bf16" in failed["recipe"] and "assert" in failed["reason"]
    assert fast.report["winner"]["recipe"] == "torch fp32, cuda graph"
    assert_right(module, inputs, [fast(x) for x in inputs])


@pytest.mark.slow
def test_a_recipe_beyond_the_memory_budget_fails_its_trial(monkeypatch):
    only(monkeypatch, {"precision": "fp32", "graphs": True})
    fast = hotlap.tune(Deep().eval().cuda(), drawn(24, (4096,)), memory="64MiB")
    assert any("out of memory" in (trial["reason"] or "") for trial in fast.report["trials"])
    assert fast.report["winner"]["recipe"] == "torch eager"


@pytest.mark.slow
def test_a_search_uses_fp8_only_within_the_tolerance(monkeypatch, tmp_path):
    if torch.version.hip or torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs Hopper or later")
    propose = proposals.propose
    monkeypatch.setattr(proposals, "propose", lambda traits: [r for r in propose(traits) if "fp8" in r.name])
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(64, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 64))
    module, samples = module.eval().cuda().requires_grad_(False), drawn(24, (1024,))
    fast = hotlap.tune(module, samples, tolerance=0.1, budget=400)
    assert "fp8 linear" in fast.report["winner"]["recipe"]
    loaded, (x,) = hotlap.load(fast.save(tmp_path / "fp8.lap")), drawn(1, (1024,))
    assert 0.02 < (loaded(x) - module(x)).norm() / module(x).norm() < 0.1
    assert torch.equal(loaded(torch.cat([x[:1], x[1:] / 4]))[0], loaded(x)[0])
    strict = hotlap.tune(module, samples, tolerance=0.02, budget=400).report
    assert [trial["status"] for trial in strict["trials"] if "fp8" in trial["recipe"]] == ["inaccurate"]


WITHOUT_THE_GPU = """
import sys, torch, hotlap
x, expected = torch.load(sys.argv[2])
fast = hotlap.load(sys.argv[1])
torch.testing.assert_close(fast(x), expected, rtol=1e-3, atol=1e-3)
print(fast.report["device"])
"""


@pytest.mark.slow
def test_auto_races_the_cpu_against_the_gpu_and_its_plan_runs_without_one(monkeypatch, tmp_path):
    only(monkeypatch, {"precision": "fp32", "graphs": True})
    module = nn.Sequential(*Deep().layers).eval().requires_grad_(False)
    x, *samples = torch.randn(25, 2048, 64)
    fast = hotlap.tune(module, samples, budget=400)
    assert {trial["device"][:3] for trial in fast.report["trials"] if trial["status"] == "ok"} == {"cpu", "gpu"}
    assert fast.report["device"].startswith("gpu") and fast(x).is_cpu and not next(module.parameters()).is_cuda
    assert_right(module, [x, x[:5]], [fast(x), fast(x[:5])])

    torch.save((x, module(x)), tmp_path / "call.pt")
    command = [sys.executable, "-c", WITHOUT_THE_GPU, fast.save(tmp_path / "auto.lap"), tmp_path / "call.pt"]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert done.stdout.strip() == "cpu" and "CPU" in done.stderr, done.stderr

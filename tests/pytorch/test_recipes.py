"""The PyTorch recipes. All of the GPU path that torch can run on a CPU runs here; the rest is marked gpu."""

import gc
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn

from hotlap.backends.pytorch import compilers, fp8, proposals, pruning  # noqa: E402
from hotlap.backends.pytorch.build import build, make_files  # noqa: E402
from hotlap.backends.pytorch.graphs import CudaRecorder  # noqa: E402
from hotlap.backends.pytorch.options import Options  # noqa: E402
from hotlap.errors import DeviceError  # noqa: E402
from hotlap.model.pytorch.examples import calls_from  # noqa: E402
from hotlap.model.pytorch.interface import FlatModule  # noqa: E402
from hotlap.model.pytorch.isolation import private_copy  # noqa: E402
from hotlap.model.pytorch.profile import profile_module  # noqa: E402
from hotlap.model.pytorch.trees import Mismatch  # noqa: E402

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm GPU")]
needs_compiler = pytest.mark.skipif(bool(compilers.why_unavailable(torch.device("cpu"))), reason="needs a C++ compiler")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=needs_gpu)])
def device(request):
    torch.manual_seed(0)
    with torch.no_grad():
        yield request.param


class Source:
    def __init__(self, module, samples):
        self.module, self.writes_inputs = module.eval(), False
        study = profile_module(module, calls_from(module, samples))
        self.interface, self.samples = study.interface, study.inputs

    def eager(self, device):
        return FlatModule(private_copy(self.module).to(device), self.interface)


class CpuRecorder:
    """Stands in for a CUDA graph in what matters here: it reads fixed inputs, and overwrites fixed outputs."""

    def __init__(self, device):
        pass

    def record(self, function, inputs):
        outputs = function(*inputs)

        def replay():
            for static, fresh in zip(outputs, function(*inputs), strict=True):
                static.copy_(fresh)

        return replay, outputs

    def follow_last_call(self):
        pass

    finish = follow_last_call


def built(module, samples, folder, **settings):
    source, options = Source(module, samples), Options(**settings)
    findings = make_files(source, options, source.samples, folder)
    for_shapes = build(source, options, folder, CpuRecorder if options.device == "cpu" else CudaRecorder)
    return lambda *tensors: for_shapes([list(t.shape) for t in tensors])(*tensors)[0].cpu(), findings


def error(output, reference):
    assert (output.dtype, output.shape) == (reference.dtype, reference.shape)
    return float((output - reference).norm() / reference.norm())


class RmsNorm(nn.Module):
    def forward(self, x):
        return x / (x * x).mean(-1, keepdim=True).sqrt()


def loud_then_normalised():
    loud = nn.Linear(8, 8)
    loud.bias.data[0] = 800
    return nn.Sequential(loud, RmsNorm(), nn.Linear(8, 4, bias=False))


def test_a_layer_whose_square_overflows_fp16_stays_in_float32(device, tmp_path):
    module, x = loud_then_normalised(), torch.randn(4, 8)
    assert not private_copy(module).half()(x.half()).any()  # what plain conversion gives: finite, and wrong
    run, findings = built(module, x, tmp_path, device=device, precision="fp16")
    assert findings.kept_in_float == ["1"]
    assert 1e-6 < error(run(x), module(x)) < 0.003
    assert all(parameter.dtype is torch.float32 for parameter in module.parameters())


def test_a_large_value_that_passes_between_layers_keeps_their_parent_in_float32(device, tmp_path):
    module, x = loud_then_normalised(), torch.randn(4, 8)
    module[0].bias.data[0] = 1e5
    run, findings = built(module, x, tmp_path, device=device, precision="fp16")
    assert findings.kept_in_float == ["", "0", "1"]
    assert 1e-6 < error(run(x), module(x)) < 0.003


def test_an_input_that_could_overflow_is_turned_away(device, tmp_path):
    x = torch.randn(4, 8)
    run, findings = built(nn.Sequential(RmsNorm()), x, tmp_path, device=device, precision="fp16")
    assert not findings.kept_in_float
    for value in (800, math.nan):
        with pytest.raises(Mismatch, match="overflow"):
            run(torch.full((4, 8), float(value)))
    assert not RmsNorm()(x.half() / 1e5).isfinite().all()
    with pytest.raises(Mismatch, match="underflow"):
        run(x / 1e5)


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({"precision": "fp32"}, 1e-5),
        ({"precision": "tf32"}, 3e-3),
        ({"channels_last": True}, 3e-3),
        ({"precision": "fp16", "channels_last": True}, 3e-3),
        ({"precision": "bf16"}, 2e-2),
        ({"precision": "bf16", "autocast": True}, 2e-2),
    ],
)
def test_precisions_and_layouts_keep_the_result_and_its_form(device, tmp_path, settings, limit):
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1))
    x = torch.randn(2, 3, 8, 8)
    run, _ = built(module, x, tmp_path, device=device, **settings)
    assert error(run(x), module(x)) < limit
    assert run(x).is_contiguous()


def test_a_recurrent_layer_in_half_precision(device, tmp_path):
    module, x = nn.LSTM(4, 8, batch_first=True), torch.randn(1, 6, 4)
    run, _ = built(module, x, tmp_path, device=device, precision="fp16", graphs=True, buckets=[[[1, 6, 4]]])
    assert 1e-6 < error(run(x), module(x)[0]) < 0.005


def test_fp8_linear_layers(device, tmp_path):
    if device != "cpu" and (torch.version.hip or torch.cuda.get_device_capability() < (9, 0)):
        pytest.skip("needs Hopper or later")
    module, x = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 3)), torch.randn(2, 5, 256)
    run, _ = built(module, x, tmp_path, device=device, precision="fp16", linear="fp8")
    assert 0.005 < error(run(x), module(x)) < 0.06
    with pytest.raises(DeviceError, match="no linear layer"):
        built(nn.Sequential(nn.Linear(256, 3)), x, tmp_path, device=device, precision="fp16", linear="fp8")


def test_graphs_give_each_caller_its_own_result(device, tmp_path):
    module = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    buckets = [[[1, 8]], [[3, 8]]]
    settings = {"device": device, "precision": "fp32", "graphs": True, "buckets": buckets}
    with torch.inference_mode():
        run, _ = built(module, torch.randn(1, 8), tmp_path, **settings)
    inputs = [torch.randn(rows, 8) for rows in (1, 3, 5) * 40]  # 5 has no bucket
    expected = [module(x) for x in inputs]
    del module
    gc.collect()
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(torch.no_grad()(run), inputs))
    torch.testing.assert_close(outputs, expected)


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("compiler", ["aot", "inductor"])
def test_compiled_recipes(device, tmp_path, compiler):
    module, x = loud_then_normalised(), torch.randn(4, 8)
    state = torch.get_rng_state()
    run, _ = built(
        module, x, tmp_path, device=device, precision="fp16", compiler=compiler, graphs=True, buckets=[[[4, 8]]]
    )
    for other in (x, -x, x.t().contiguous().t(), x[:3]):
        assert error(run(other), module(other)) < 0.003
    assert torch.equal(torch.get_rng_state(), state)
    assert (tmp_path / "bucket-0.pt2").exists() == (compiler == "aot")


def switches():
    backends = torch.backends
    parts = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    return [part.fp32_precision for part in parts]


@pytest.fixture
def rounding_allowed():
    before = torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    yield
    torch.backends.mkldnn.matmul.fp32_precision = before


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_a_call_leaves_the_switches_of_the_process_alone(device, tmp_path, precision):
    seen, module, x = [], nn.Sequential(nn.Linear(8, 8)), torch.randn(4, 8)
    module.register_forward_hook(lambda *_: seen.append(switches()))
    before = switches()
    built(module, x, tmp_path, device=device, precision=precision)[0](x)
    assert seen and all(each == before for each in seen)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fp32_does_not_round_where_the_caller_allows_it(device, tmp_path, rounding_allowed, mode):
    module, x = nn.Sequential(nn.Linear(256, 256)), torch.randn(2, 64, 256)
    exact = private_copy(module).double()(x.double()).float()
    run, _ = built(module, x, tmp_path, device=device, precision="fp32")
    with mode():
        assert error(run(x), exact) < (1e-9 if device == "cpu" else 1e-6)  # on the CPU, it is computed in float64


def test_a_quiet_row_is_turned_away_from_fp16_whatever_its_batch(device, tmp_path):
    x = torch.randn(4, 8)
    run, _ = built(nn.Sequential(RmsNorm()), x, tmp_path, device=device, precision="fp16")
    assert error(run(x), RmsNorm()(x)) < 0.003
    with pytest.raises(Mismatch, match="underflow"):
        run(x * torch.tensor([[1], [1], [1e-5], [1]]))


@pytest.mark.parametrize("other_row", [3e4, math.nan])
def test_fp8_gives_a_row_the_same_answer_in_any_batch(other_row):
    layer, row = fp8.Fp8Linear(nn.Linear(256, 256, bias=False).half()), (torch.randn(1, 256) / 100).half()
    with torch.no_grad():
        torch.testing.assert_close(layer(torch.cat([row, torch.full_like(row, other_row)]))[:1], layer(row))


def test_a_recipe_that_converts_its_input_hands_back_what_the_module_wrote(device, tmp_path):
    class Clipping(nn.Conv2d):
        def forward(self, x):
            return super().forward(x.clamp_(max=9) if x.max() > 9 else x)

    x = torch.randn(1, 3, 4, 4, device=device)
    run, _ = built(Clipping(3, 4, 1), x.cpu(), tmp_path, device=device, channels_last=True)
    x[0, 1, 2, 3] = 50
    run(x)
    assert x.max() == 9


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("compiler", ["aot", "inductor"])
def test_compiled_code_refuses_a_negative_index(tmp_path, compiler):
    class Selecting(nn.Module):
        def forward(self, rows):
            return torch.arange(12.0).view(6, 2).index_select(0, rows) + 1

    rows = torch.tensor([1, 2, 3])
    with torch.no_grad():
        run, _ = built(Selecting(), rows, tmp_path, compiler=compiler, buckets=[[[3]]])
        torch.testing.assert_close(run(rows), Selecting()(rows))
        with pytest.raises(RuntimeError):
            run(torch.tensor([1, -1, 3]))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_missing_gpu_is_an_error_not_a_run_on_the_cpu(tmp_path):
    with pytest.raises(DeviceError, match="cuda:0"):
        built(nn.Linear(2, 2), torch.randn(1, 2), tmp_path, device="cuda:0")


HOPPER = proposals.Traits(
    "cuda:0", [[[1, 8]]], True, 0.01, has_wide_linear=True, native_bf16=True, has_tf32=True, has_fp8=True
)


def proposed(**changes):
    return [Options.of(recipe) for recipe in proposals.propose(replace(HOPPER, **changes))]


def test_what_is_proposed_for_a_gpu():
    names = [recipe.name for recipe in proposals.propose(replace(HOPPER, has_conv=True))]
    assert names[:2] == ["torch fp16, channels last, cuda graph", "torch fp16, channels last, aot inductor, cuda graph"]
    assert len(set(names)) == len(names)
    assert {options.precision for options in proposed()} == {"fp32", "tf32", "fp16", "bf16"}
    assert {options.precision for options in proposed(may_lose_precision=False)} == {"fp32"}
    assert not any(options.linear for options in proposed())
    assert any(options.linear == "fp8" for options in proposed(tolerance=0.05))
    assert not any(options.linear for options in proposed(tolerance=0.05, has_fp8=False))


@pytest.mark.parametrize(
    "change", [{"traceable": False}, {"replayable": False}, {"buckets": []}, {"device": "mps:0", "has_aot": False}]
)
def test_nothing_is_recorded_that_a_replay_would_get_wrong(change):
    assert not any(options.graphs or options.compiler == "aot" for options in proposed(**change))


def tried(speeds, **changes):
    """The recipes that get a trial, where those named in `speeds` pass."""
    traits, passed, names = replace(HOPPER, has_fusion=True, has_triton_linear=True, **changes), [], []
    for recipe in proposals.propose(traits):
        if not pruning.needless(Options.of(recipe), passed, traits.has_recurrence):
            names.append(recipe.name.removeprefix("torch ").removesuffix(", cuda graph"))
            passed += [pruning.Passed(Options.of(recipe), speeds[names[-1]])] if names[-1] in speeds else []
    return names


def test_fall_backs_are_tried_only_when_what_they_stand_in_for_fails():
    fused = "fp16, fused, aot inductor"
    assert tried({"fp16": 5, fused: 9, "fp32": 3}) == ["fp16", fused, "fp32"]
    assert tried({"fp16": 5, "fp16, aot inductor": 9, "fp32": 3}) == ["fp16", fused, "fp16, aot inductor", "fp32"]
    assert {"tf32", "fp16 autocast", "bf16", "fp32, aot inductor"} <= set(tried({"fp32": 3}))
    assert {"tf32", "fp32, aot inductor"} <= set(tried({"fp16": 3, fused: 3.1, "fp32": 3}))
    assert not [name for name in tried({"fp16": 1.3}, has_recurrence=True) if "inductor" in name]

import os
import subprocess
import sys

import pytest

from hotlap import kernels
from hotlap.kernels.choice import CONFIG_KEYS, Chooser
from hotlap.kernels.swap import swap_linears, why_unavailable

torch = pytest.importorskip("torch")


@pytest.fixture
def launches(interpreter, monkeypatch):
    """`linear` with the CPU taken for an H100. Holds the configurations that it launched."""
    from hotlap.kernels import dispatch, gemm

    seen, launch = [], gemm.launch
    monkeypatch.setattr(dispatch, "_is_usable", lambda device: True)
    monkeypatch.setattr(dispatch, "_compute_units", lambda device: 132)
    monkeypatch.setattr(gemm, "launch", lambda config, *tensors: (seen.append(config), launch(config, *tensors)))
    dispatch._kernel_for.cache_clear()
    yield seen
    dispatch._kernel_for.cache_clear()


def operands(m, n, k, dtype=torch.float16, device="cpu"):
    random = torch.Generator().manual_seed(0)
    return [torch.randn(*shape, generator=random).to(device, dtype) for shape in ((m, k), (n, k), (n,))]


def assert_right(out, x, weight, bias, tolerance=1e-3):
    exact = torch.nn.functional.linear(x.double(), weight.double(), None if bias is None else bias.double())
    assert (out.shape, out.dtype) == (exact.shape, x.dtype)
    assert (out - exact).abs().max() <= tolerance * exact.abs().max()


@pytest.mark.parametrize("with_bias", [True, False])
@pytest.mark.parametrize(
    ("shape", "config"),
    [
        ((1, 48, 80), (16, 32, 64, 4, 3, 1)),
        ((150, 48, 16), (16, 32, 64, 4, 3, 1)),  # more than one band of tile rows
        ((37, 80, 304), (32, 64, 64, 4, 5, 4)),
        ((5, 32, 64), (16, 32, 128, 4, 5, 4)),  # some splits have no work
        ((300, 144, 48), (256, 128, 32, 8, 3, 1)),
    ],
)
def test_the_kernel_at_ragged_edges(interpreter, shape, config, with_bias):
    from hotlap.kernels import gemm

    x, weight, bias = operands(*shape)
    out, bias = torch.full(shape[:2], torch.nan, dtype=x.dtype), bias if with_bias else None
    gemm.launch(gemm.GemmConfig(*config), x, weight, bias, out)
    assert_right(out, x, weight, bias)


def test_the_table_has_exactly_the_kernels_configurations(interpreter, hopper):
    from hotlap.kernels import gemm

    assert set(gemm.all_configs()) == set(hopper[list(CONFIG_KEYS)].itertuples(index=False, name=None))
    assert not gemm.is_addressable(32768, 16384, 64, 4)


def test_replayed_choices_beat_cublas(hopper):
    chooser, speedups = Chooser(), []
    times = hopper.set_index(["m", "n", "k", *CONFIG_KEYS]).latency_ms.to_dict()
    for shape, cublas in hopper.groupby(["m", "n", "k"]).cublas_ms.first().items():
        config = chooser.choose(*shape, "bf16", 132)
        speedups.append(cublas / times[(*shape, *config)] if config else 1)
    assert torch.tensor(speedups).log().mean().exp() >= 1.02
    for shape in ((8, 520, 512), (10**6, 512, 512), (0, 512, 512), (4096, 4096, 4096)):
        assert chooser.choose(*shape, "fp16", 132) is None


def test_linear_launches_the_predicted_kernel(launches):
    x, weight, bias = operands(6, 176, 176)
    x = x.view(2, 3, 176)
    assert_right(kernels.linear(x, weight, bias), x, weight, bias)
    assert_right(kernels.linear(x[0, 0], weight), x[0, 0], weight, None)
    assert launches == [Chooser().choose(m, 176, 176, "fp16", 132) for m in (6, 1)]


def test_what_the_kernel_does_not_cover_goes_to_torch(launches):
    x, weight, bias = operands(6, 176, 176)
    for arguments in [
        (x.float(), weight.float(), bias.float()),
        (x[::2], weight, bias),
        (x, weight.T, bias),
        (x.view(-1)[1:177], weight, bias),
        (x, weight, bias[:1]),
        (x[:0], weight, bias),
    ]:
        assert torch.equal(kernels.linear(*arguments), torch.nn.functional.linear(*arguments))
    assert kernels.linear(x, weight.clone().requires_grad_()).grad_fn is not None
    assert torch.vmap(lambda row: kernels.linear(row, weight))(x).shape == (6, 176)
    with pytest.raises(RuntimeError):
        kernels.linear(x.view(12, 88), weight)
    assert not launches


def test_swapping_keeps_the_module(launches):
    class Special(torch.nn.Linear):
        pass

    module = torch.nn.Sequential(torch.nn.Linear(176, 176), Special(176, 176), torch.nn.Linear(176, 10)).half()
    x, keys = operands(6, 176, 176)[0], list(module.state_dict())
    with torch.no_grad():
        expected = module(x)
        assert (swap_linears(module), swap_linears(module), swap_linears(torch.nn.Linear(16, 16))) == (1, 0, 0)
        torch.testing.assert_close(module(x), expected, atol=2e-3, rtol=2e-3)
        assert torch.equal(torch.compile(module, backend="eager", fullgraph=True)(x), expected)
    assert (len(launches), list(module.state_dict())) == (1, keys)


def test_on_a_cpu():
    x, weight, bias = operands(6, 176, 176)
    assert "NVIDIA GPU" in why_unavailable("cpu")
    assert torch.equal(kernels.linear(x, weight, bias), torch.nn.functional.linear(x, weight, bias))


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from hotlap.kernels import gemm

def build(kernel, pointers, constants, **options):
    signature = {name: "constexpr" if name in constants else pointers.get(name, "i32") for name in kernel.arg_names}
    aligned = {(at,): [["tt.divisibility", 16]] for at, name in enumerate(signature) if name not in (*constants, "m")}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)

half = dict.fromkeys(("a", "b", "bias", "c"), "*bf16")
fused = build(gemm.gemm_kernel, half, dict(TM=128, TN=256, TK=64, SPLIT=1), num_warps=8, num_stages=3)
assert "wgmma" in fused.asm["ptx"] and "cp.async" in fused.asm["ptx"] and fused.metadata.shared <= 227 * 1024
build(gemm.gemm_kernel, half | {"c": "*fp32"}, dict(bias=None, TM=16, TN=32, TK=64, SPLIT=4), num_stages=5)
build(gemm.sum_kernel, half | {"parts": "*fp32"}, dict(SPLIT=4, BLOCK=1024))
"""


@pytest.mark.slow
def test_compiles_for_hopper(interpreter, tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", COMPILE], check=True, env=environment)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("shape", [(6, 176, 176), (1, 4096, 4096), (77, 528, 1040), (2048, 4096, 1024)])
def test_on_a_gpu(shape):
    if reason := why_unavailable("cuda"):
        pytest.skip(reason)
    tensors = operands(*shape, torch.bfloat16, "cuda")
    assert_right(kernels.linear(*tensors), *tensors, tolerance=1e-2)

"""Fused layers: Triton's interpreter runs the kernels on a CPU, and a GPU runs them as they are."""

import importlib
import math

import pytest

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("interpreter")
    torch.manual_seed(0)
    with torch.no_grad():
        yield request.param


def fusion(name):
    return importlib.import_module(f"hotlap.backends.pytorch.fusion.{name}")


def fused(module, inputs, device):
    """Checks the module's fp16 graph with another kernel in every place, and returns the layers that were found."""
    module, inputs = module.eval().to(device), [each.to(device) for each in inputs]
    expected, layers = module(*(each.clone() for each in inputs)), []
    inputs = [each.half() if each.is_floating_point() else each for each in inputs]
    graph = torch.export.export(module.half(), tuple(each.clone() for each in inputs)).module()

    def choose(layer, dtype):
        layers.append(layer)
        ways = layer.ways(132)
        return next(
            (way for name, way in ways.items() if name != "cudnn"), ways.get("cudnn") if device != "cpu" else None
        )

    fusion("sites").fuse(graph, choose)
    torch.testing.assert_close(graph(*inputs).float(), expected, rtol=0, atol=0.004 * float(expected.abs().max()))
    return layers


def normalised(*arguments, **settings):
    convolution = nn.Conv2d(*arguments, **settings)
    norm = nn.BatchNorm2d(convolution.out_channels)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    return nn.Sequential(convolution, norm)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = normalised(3, 16, 7, stride=2, padding=3, bias=False)
        self.narrow, self.shortcut = normalised(16, 32, 1), normalised(16, 48, 1, stride=2)
        self.wide = normalised(32, 48, (3, 2), stride=2, padding=(1, 0))

    def forward(self, x):
        x = self.stem(x).relu_()
        out = self.wide(functional.gelu(self.narrow(x)))
        out += self.shortcut(x)
        return out.relu_()


def test_convolutions_take_in_their_norm_shortcut_and_activation(device):
    layers = fused(Residual(), [torch.randn(2, 3, 13, 16)], device)
    assert [(each.adds, each.activation) for each in layers] == [(0, "relu"), (0, ""), (1, "relu"), (0, "")]


@pytest.mark.parametrize(("channels", "size", "stride", "padding"), [(16, 3, 1, 1), (48, 4, 4, 0), (128, 1, 3, 2)])
def test_convolutions_of_other_forms(device, channels, size, stride, padding):
    assert fused(nn.Conv2d(channels, 16, size, stride, padding), [torch.randn(1, channels, 9, 14)], device)


class Awkward(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.layer, self.steps = nn.Conv2d(16, 16, 1), forward

    def forward(self, x):
        return self.steps(self.layer, x)


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda layer, x: (layer(x) + x.mul_(2)).relu(), []),  # the input changes before the addition
        (lambda layer, x: x.add_(layer(x)) * x, [(False, "")]),
        (lambda layer, x: (y := layer(x)).relu() + y, [(False, "")]),
        (lambda layer, x: (y := layer(x)) + y, [(False, "")]),
        (lambda layer, x: torch.add(layer(x), x, alpha=3), [(False, "")]),
        (lambda layer, x: layer(x) + x[:, :, :1], [(False, "")]),
        (lambda layer, x: functional.conv2d(x, layer.weight * 2), []),
    ],
)
def test_steps_that_only_look_fusable_stay_apart(device, forward, expected):
    layers = fused(Awkward(forward), [torch.randn(1, 16, 3, 3)], device)
    assert [(each.adds, each.activation) for each in layers] == expected


class Block(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.causal, self.up = causal, nn.Linear(32, 48)
        self.projections = nn.ModuleList(nn.Linear(32, 32, bias=bias) for bias in (True, False, True))

    def forward(self, x, mask=None):
        q, k, v = (layer(x).view(*x.shape[:2], 2, 16).transpose(1, 2) for layer in self.projections)
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal)
        return functional.gelu(self.up(mixed.transpose(1, 2).reshape(x.shape)))


@pytest.mark.parametrize("kind", ["none", "causal", "padding", "added"])
def test_attention_with_joined_projections(device, kind):
    x, rows = 3 * torch.randn(2, 70, 32), torch.arange(70)
    masks = {
        "padding": [(rows >= torch.tensor([66, 70]).view(2, 1, 1, 1)).expand(2, 1, 70, 70)],  # one sees nothing
        "added": [torch.randn(1, 2, 70, 70).masked_fill(rows % 3 == 0, -math.inf)],
    }
    layers = fused(Block(kind == "causal"), [x, *masks.get(kind, [])], device)
    assert [type(each).__name__ for each in layers] == ["Attention", "Linear"]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)], indirect=True)
def test_a_way_that_is_fast_and_wrong_does_not_win(device):
    class Rigged(fusion("layers").Linear):
        def ways(self, units):
            return {"wrong": lambda x, weight, bias: x, "unwritten": lambda x, weight, bias: torch.empty_like(x)}

    assert fusion("contest").Contest().winner(Rigged((4096, 1024), (1024, 1024), ""), torch.float16) is None

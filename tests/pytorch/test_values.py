"""What depends on values, and what eager mode refuses, must not be frozen or lost in an export."""

import copy
import math

import numpy as np
import pytest

import hotlap
from hotlap.errors import CheckError, InputError
from hotlap.model.onnx_file import read_onnx

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from hotlap.model.pytorch import conversion  # noqa: E402

TABLE = torch.arange(24.0).view(6, 4)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.training = function, False

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "model.onnx"


@pytest.fixture
def tracer_only(monkeypatch):
    """The dynamo exporter takes seconds, and would hide a fault in the quick one by standing in for it."""
    monkeypatch.delitem(conversion.EXPORTERS, "dynamo")


def count(x):
    return (x > 100).sum()


def swallowing(x):
    try:
        return x + float(count(x))
    except Exception:
        return x


def checking(x):
    torch._check(x.max().item() < 100)
    return x * 2


def asserting(x):
    torch._assert_async((x < 100).all())
    return x * 2


FROZEN = {
    "len": lambda x: x + len(x[x > 100]),
    "shape": lambda x: x * 2 if x[x > 100].shape[0] == 0 else x,
    "numel": lambda x: x * 2 if x[x > 100].numel() == 0 else x,
    "iteration": lambda x: x + sum(x[x > 100]),
    "nonzero": lambda x: x + len((x > 100).nonzero()),
    "unique": lambda x: x + len((x > 100).unique()),
    "masked_select": lambda x: x + len(torch.zeros_like(x.masked_select(x > 100))),
    "arange": lambda x: x + len(torch.arange(count(x))),
    "slice": lambda x: x + len(x.flatten()[: count(x)]),
    "pieces": lambda x: x + len(x[x > -100].split(1)),
    "rank": lambda x: x + (x > 100).flatten().nonzero().squeeze().dim(),
    "int": lambda x: x + int(count(x)),
    "format": lambda x: x + float(f"{count(x):d}"),
    "numpy": lambda x: x + np.asarray(x > 100).sum(),
    "tensor": lambda x: x + torch.tensor(x > 100),
    "as_tensor": lambda x: x + torch.as_tensor([count(x)]),
    "new_tensor": lambda x: x + x.new_tensor([count(x)]),
    "deepcopy": lambda x: x + copy.deepcopy((x > 100).float()),
    "dlpack": lambda x: x + torch.from_dlpack((x > 100).float()),
    "argument": lambda x: F.layer_norm(x, (4,), eps=count(x) + 1e-5),
    "swallowed": swallowing,
    "check": checking,
    "assertion": asserting,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FROZEN)
def test_a_trace_may_freeze_nothing_that_depends_on_values(path, tracer_only, name):
    with pytest.raises(CheckError, match="Python value at"):
        hotlap.export(Function(FROZEN[name]), torch.randn(2, 4), path, dynamic=False)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".onnx", ".pte"])
@pytest.mark.parametrize("name", ["shape", "rank", "swallowed", "check", "assertion"])
def test_nor_may_torch_export(path, name, suffix):
    if suffix == ".pte":
        pytest.importorskip("executorch")
    with pytest.raises(CheckError, match="Python value at"):
        hotlap.export(Function(FROZEN[name]), torch.randn(2, 4), path.with_suffix(suffix), dynamic=False)


def test_a_branch_on_the_number_of_matches_with_no_dynamic_axis():
    def detect(boxes):
        kept = boxes.view(10, 8)[boxes.view(10, 8)[:, 0] > 0]
        return kept.sum(0) if len(kept) else torch.full((8,), -1.0)

    fast = hotlap.load(Function(detect), torch.linspace(-1, 1, 80).view(1, 10, 8))
    torch.testing.assert_close(fast(-torch.ones(1, 10, 8)), torch.full((8,), -1.0))


def doubling_large_values(x):
    x = x.clone()
    x[x > 100] = x[x > 100] * 2
    return x * len(x.T)


def outcome(function, x):
    try:
        return torch.as_tensor(function(x)).detach()
    except Exception:
        return "raises"


def assert_acts_alike(module, path, inputs):
    file = hotlap.load(path)
    for x in inputs:
        got, expected = outcome(file, x), outcome(module, x)
        assert isinstance(got, str) == isinstance(expected, str), x
        if not isinstance(got, str):
            torch.testing.assert_close(got, expected, equal_nan=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + x[x > 100].shape[0],
        lambda x: x + (x > 100).data,
        lambda x: x[x > -100].mean(),
        lambda x: x[x > -100].max(),
        lambda x: x[x[:, 0] > -100].amin(0),
        lambda x: x.amax(1),
        lambda x: F.conv1d(x[None], torch.ones(1, 2, 2)),
        doubling_large_values,
    ],
)
def test_what_a_graph_can_compute_is_exported_for_any_number_of_matches(path, tracer_only, function):
    hotlap.export(Function(function), x := torch.randn(2, 4), path, dynamic=False)
    one_large, with_nan = x.clone(), x.clone()
    one_large[0, 1], with_nan[0, 2] = 1000, math.nan
    assert_acts_alike(Function(function), path, [one_large, x + 1000, x - 1000, with_nan])


LOOKUPS = {
    "embedding": lambda i: F.embedding(i, TABLE),
    "shifted": lambda i: F.embedding(i - 1, TABLE),
    "bag": lambda i: F.embedding_bag(i, TABLE),
    "index_select": lambda i: TABLE.index_select(0, i.flatten()),
    "gather": lambda i: torch.gather(TABLE, 0, index=i),
    "scatter": lambda i: torch.zeros(1, 6).scatter_(1, i, 1.0),
    "one_hot": lambda i: F.one_hot(i, 6),
    "loss": lambda i: F.cross_entropy(TABLE.T[:3], i[0]),
    "narrow": lambda i: TABLE.narrow(0, i[0, 1], 2),
    "from the end": lambda i: TABLE[i],
}
INDICES = [torch.tensor([[1, index, 3]]) for index in (2, -1, -2, 0, 5, 9, -100)]


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_export_refuses_the_indices_that_the_module_does(path, tracer_only, name):
    hotlap.export(Function(LOOKUPS[name]), INDICES[0], path, dynamic=False)
    assert_acts_alike(Function(LOOKUPS[name]), path, INDICES)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".onnx", ".pte"])
def test_so_does_one_by_torch_export(path, monkeypatch, suffix):
    if suffix == ".pte":
        pytest.importorskip("executorch")
    monkeypatch.delitem(conversion.EXPORTERS, "torchscript")
    module = Function(lambda i: F.embedding(i, TABLE).sum(-1, keepdim=True) + F.one_hot(i + 1, 6))
    assert_acts_alike(module, hotlap.export(module, INDICES[0], path.with_suffix(suffix)).path, INDICES)


def test_an_operator_that_is_not_known_to_refuse_an_index_is_found_out(path, tracer_only, monkeypatch):
    monkeypatch.setattr("hotlap.model.pytorch.indices._INDEXING", {})
    with pytest.raises(CheckError, match="refuses -1 in 'x', and the graph answers"):
        hotlap.export(Function(LOOKUPS["embedding"]), INDICES[0], path)


class Validating(nn.Module):
    def forward(self, x):
        if bool((x > 7).any()):
            raise ValueError("too large")
        return x * 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripted_code_keeps_its_refusals(path, tracer_only):
    module = torch.jit.script(nn.Embedding(6, 4).eval())
    assert_acts_alike(module, hotlap.export(module, INDICES[0], path).path, INDICES)
    with pytest.raises(CheckError, match="a check in scripted code"):
        hotlap.export(torch.jit.script(Validating()), INDICES[0], path)


def test_the_drop_in_raises_the_modules_own_error_for_a_negative_index(tmp_path):
    fast = hotlap.load(nn.Embedding(6, 4).eval(), INDICES[0])
    fast(INDICES[0])
    with pytest.raises(IndexError):
        fast(INDICES[1])
    assert fast.calls == {"ort default": 1, "torch eager": 0}
    plan = fast.save(tmp_path / "table.lap")
    with pytest.raises(Exception, match="out of data bounds"):
        hotlap.load(plan)(INDICES[1])
    assert read_onnx(plan / "source/model.onnx").facts.table_sizes == {"input": 6}


def test_max_pooling_does_not_hide_a_nan(tmp_path):
    module, x = nn.MaxPool2d(2).eval(), torch.randn(1, 1, 4, 4)
    fast = hotlap.load(module, x)
    fast(x)
    for row, column in ((0, 0), (0, 1), (1, 0), (1, 1)):
        spoiled = x.clone()
        spoiled[0, 0, row, column] = math.nan
        torch.testing.assert_close(fast(spoiled), module(spoiled), equal_nan=True)
    assert fast.calls["ort default"] == 1
    with pytest.raises(InputError, match="NaN"):
        hotlap.load(fast.save(tmp_path / "pool.lap"))(spoiled)


def rows(*counts):
    return [torch.randn(count, 4) for count in counts]


def test_a_file_fails_at_sizes_that_could_not_be_checked(path, tracer_only):
    module = Function(lambda x: x * 2 if x.shape[0] > 100_000 else x + 1)
    assert_acts_alike(module, hotlap.export(module, rows(2), path).path, rows(1, 100_000))
    with pytest.raises(InputError, match="batch must be from 1 to 100000"):
        hotlap.load(path)(*rows(100_001))


def test_a_size_that_the_module_refuses_is_refused(path, tracer_only):
    def in_eights(x):
        assert x.shape[0] % 8 == 0
        return x + 1

    hotlap.export(Function(in_eights), rows(16, 32), path)
    assert_acts_alike(Function(in_eights), path, rows(8, 17, 20, 24, 80))
    with pytest.raises(AssertionError):
        hotlap.load(Function(in_eights), rows(16, 32))(*rows(20))


def test_a_branch_that_agrees_only_at_first_is_found_out(path, tracer_only):
    module = Function(lambda x: x[:100].sum(0) if x.shape[0] > 40 else x.sum(0))
    with pytest.raises(CheckError, match="has size 164"):
        hotlap.export(module, rows(2), path)


def test_every_size_is_tried_where_torch_export_gives_no_conditions(path, tracer_only, monkeypatch):
    monkeypatch.setattr(conversion, "capture_program", None)
    with pytest.raises(CheckError, match="has size 13"):
        hotlap.export(Function(lambda x: x * 2 if len(x) == 13 else x), rows(2, 20), path)
    module = Function(lambda x: x * 2 if len(x) == 30 else x)
    assert_acts_alike(module, hotlap.export(module, rows(2, 20), path).path, rows(1, 13, 20))
    with pytest.raises(InputError, match="batch must be from 1 to 20"):
        hotlap.load(path)(*rows(30))


def test_a_random_output_must_be_spread_as_the_modules_is(path, tracer_only):
    def wrong_when_traced(x):
        return x + torch.randn_like(x) / 100 + float(torch.jit.is_tracing())

    with pytest.raises(CheckError, match="the random 'y' is spread by"):
        hotlap.export(Function(lambda x: {"x": x + 1, "y": wrong_when_traced(x)}), torch.randn(2, 4), path)
    with pytest.raises(CheckError, match="from Python or NumPy"):
        hotlap.export(Function(lambda x: {"x": x + 1, "y": x + np.random.rand()}), torch.randn(2, 4), path)


def test_state_that_shows_only_after_other_inputs(path):
    class Normalising(nn.Module):
        peak = torch.tensor(0.0)

        def forward(self, x):
            self.peak = torch.maximum(self.peak, x.abs().max())
            return x / self.peak

    with pytest.raises(CheckError, match="keeps state"):
        hotlap.export(Normalising().eval(), [torch.ones(1, 4), torch.full((1, 4), 2.0)], path)

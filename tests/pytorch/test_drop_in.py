"""The object that stands in for a module. `load` makes the same one as `tune`, without the search."""

import copy
import dataclasses
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hotlap
from hotlap.errors import DeviceError, InputError

torch = pytest.importorskip("torch")
nn = torch.nn


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    extras: dict


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.labels = nn.Linear(4, 3), ["a", "b", "c"]

    def forward(self, x, mask=None, scale=1.0):
        scores = self.layer(x) * scale
        return Result(scores if mask is None else scores * mask, {"none": None, "three": 3, "rows": x.shape[0]})


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.training = function, False

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def eager_calls():
    """Counts the calls that reach the module's own code, in hotlap's copy of it."""
    calls = []

    def watch(fast):
        fast._source.module.register_forward_pre_hook(lambda *_: calls.append(1))
        return calls

    return watch


def assert_same(result, expected):
    assert type(result) is type(expected)
    torch.testing.assert_close(result.scores, expected.scores)
    assert result.extras == expected.extras
    assert type(result.extras["rows"]) is int


def test_any_spelling_of_a_covered_call_takes_the_fast_path(eager_calls):
    net, x, mask = Net().eval(), torch.randn(5, 4), torch.rand(5, 3)
    fast = hotlap.load(net, (x[:2], mask[:2]))
    calls = eager_calls(fast)
    for _ in range(2):  # the second time by the remembered path
        assert_same(fast(x, mask), net(x, mask))
        assert_same(fast(mask=mask, x=x), net(x, mask))
        assert_same(fast(x, mask, 1.0), net(x, mask))
        with torch.no_grad():
            assert_same(fast(x.t().contiguous().t().requires_grad_(), mask), net(x, mask))
    assert not calls
    assert not fast(x, mask).scores.requires_grad
    assert isinstance(fast, hotlap.Model)
    assert fast.labels == ["a", "b", "c"]


def test_other_calls_run_eagerly_and_say_so_once(eager_calls, caplog):
    net, x, mask = Net().eval(), torch.randn(5, 4), torch.rand(5, 3)
    fast = hotlap.load(net, (x, mask))
    calls = eager_calls(fast)
    fast(x, mask)
    others = [(x,), (x, None), (x, mask, 2.0), (x, mask[:1]), (x[None], mask), (x[:0], mask[:0]), (x, mask.double())]
    for args in others:
        assert_same(fast(*args), net(*args))
    assert len(calls) == len(others)
    assert caplog.text.count("run in eager mode") == 1
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fast(torch.randn(5, 7), mask)
    with pytest.raises(TypeError):
        fast(x, mask, unknown=1)


def test_numpy_in_numpy_out():
    net, x = Net().eval(), np.random.randn(5, 4)
    fast = hotlap.load(net, x[:1])
    expected = net(torch.tensor(x).float()).scores.detach().numpy()
    for given in (x, x.astype(np.float32), np.asfortranarray(x, np.float32)):
        torch.testing.assert_close(fast(given).scores, expected, rtol=1e-7, atol=1e-6)
    torch.testing.assert_close(fast(x, scale=2.0).scores, expected * 2, rtol=1e-7, atol=1e-6)
    torch.testing.assert_close(fast.run(["scores"], {"x": x})[0], expected, rtol=1e-7, atol=1e-6)


def test_it_sits_inside_a_larger_module_and_serves_many_threads():
    inner = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    fast = hotlap.load(inner, torch.randn(2, 4))
    assert inner.training
    assert "eval mode" in fast.report["notes"][0]
    outer = copy.deepcopy(nn.Sequential(nn.Tanh(), fast, nn.Linear(4, 1))).train()
    assert list(outer.state_dict()) == ["2.weight", "2.bias"]
    inputs = [torch.randn(rows, 4) for rows in (1, 2, 3) * 50]
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(outer, inputs))
    torch.testing.assert_close(outputs, [outer[2](inner.eval()(x.tanh())) for x in inputs])
    with pytest.raises(TypeError, match="save"):
        pickle.dumps(fast)


def test_outputs_whose_shape_depends_on_the_values(eager_calls):
    module = Function(lambda x: x[x > 0])
    fast = hotlap.load(module, torch.tensor([[1.0, 2, -3, -4]]))
    calls = eager_calls(fast)
    inputs = [torch.tensor([row]) for row in ([1.0, 2, -3, -4], [-1.0, -2, 3, 4], [5.0, -2, -3, -4], [1.0, 2, 3, 4])]
    with torch.inference_mode():
        fast(inputs[0])
    torch.testing.assert_close([fast(x) for x in inputs], [module(x) for x in inputs])
    assert not calls


def test_a_small_call_reads_any_layout_and_leaves_earlier_results_alone():
    net, x = nn.Linear(4, 4).eval(), torch.randn(8, 8)
    fast = hotlap.load(net, x[:4, :4])
    square = x[4:, 4:].contiguous()
    views = [
        square,
        x[:4, :4],
        square.t(),
        x.flatten()[3:19].view(4, 4),
        x[:1, :4].expand(4, 4),
        torch._neg_view(square),
    ]
    results = [fast(view) for view in views * 2]
    assert len(fast._shortcuts) == 1
    torch.testing.assert_close(results, [net(view) for view in views * 2])
    with pytest.raises(RuntimeError, match="dtype"):
        fast(square.int())


def test_sizes_beyond_a_branch_run_eagerly(eager_calls):
    module = Function(lambda x: x * 2 if x.shape[0] > 40 else x + 1)
    fast = hotlap.load(module, torch.randn(2, 4))
    calls = eager_calls(fast)
    for rows, eager_so_far in ((1, 0), (40, 0), (41, 1), (100, 2)):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(fast(x), module(x))
        assert len(calls) == eager_so_far


@pytest.mark.slow
def test_an_axis_that_a_loop_unrolls_is_fixed_at_its_commonest_size(eager_calls):
    module = Function(lambda x: sum(x[:, step] * step for step in range(x.shape[1])))
    fast = hotlap.load(module, [torch.randn(1, length, 4) for length in (3, 5, 5)])
    assert fast.get_inputs()[0].shape == ["batch", 5, 4]
    calls = eager_calls(fast)
    for shape in ((7, 5, 4), (1, 3, 4), (1, 9, 4)):
        x = torch.randn(shape)
        torch.testing.assert_close(fast(x), module(x))
    assert len(calls) == 2


def test_a_module_that_cannot_be_exported_stays_eager_with_a_notice(tmp_path, caplog):
    module = Function(lambda x: x * 2 if x.sum() > 0 else x - 1)
    fast = hotlap.load(module, torch.ones(2, 4))
    assert "stays in eager mode" in caplog.text
    assert "Python value at" in caplog.text
    torch.testing.assert_close(fast(-torch.ones(2, 4)), torch.full((2, 4), -2.0))

    caplog.clear()
    plan = fast.save(tmp_path / "branch.lap")
    assert "needs the module itself" in caplog.text
    with pytest.raises(InputError, match="module=your_module"):
        hotlap.load(plan)
    torch.testing.assert_close(hotlap.load(plan, module=module)(-torch.ones(2, 4)), torch.full((2, 4), -2.0))


def test_an_operator_that_onnx_lacks_is_saved_as_a_program(tmp_path):
    module = Function(lambda x: torch.special.bessel_j0(x) if x.shape[0] < 9 else x)
    plan = hotlap.load(module, torch.randn(2, 4)).save(tmp_path / "bessel.lap")
    loaded, x = hotlap.load(plan), torch.randn(9, 4)
    torch.testing.assert_close(loaded(x[:5]), module(x[:5]))
    with pytest.raises(InputError, match="needs the module"):
        loaded(x)


def test_state_starts_where_the_callers_module_stands():
    class Counter(nn.Module):
        count = 0

        def forward(self, x):
            self.count += 1
            return x + self.count

    fast = hotlap.load(Counter().eval(), torch.zeros(1))
    assert [fast(torch.zeros(1)).item() for _ in range(3)] == [1, 2, 3]


SHIFT = torch.zeros(3)


def test_the_export_is_cached_and_never_stale(cache):
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.gain = nn.Linear(4, 3), 1.0
            self.register_buffer("offset", torch.zeros(3), persistent=False)

        def forward(self, x):
            return self.layer(x) * self.gain + self.offset + SHIFT

    net, x = Shifted().eval(), torch.randn(2, 4)

    def exports_after_load():
        torch.testing.assert_close(hotlap.load(net, x)(x), net(x))
        return sum(path.is_dir() for path in (cache / "exports").iterdir())

    assert exports_after_load() == exports_after_load() == 1
    changes = [
        lambda: net.layer.weight.data.add_(1),
        lambda: net.offset.add_(1),
        lambda: setattr(net, "gain", 2.0),
        lambda: SHIFT.add_(1),
        lambda: net.layer.register_forward_hook(lambda module, args, output: -output),
    ]
    for count, change in enumerate(changes, 2):
        change()
        assert exports_after_load() == count


def test_later_training_of_the_callers_module_changes_nothing():
    net, x = Net().eval(), torch.randn(2, 4)
    fast, before = hotlap.load(net, x), net(x, scale=2.0)
    net.layer.weight.data.zero_()
    assert_same(fast(x, scale=2.0), before)


@pytest.mark.slow
def test_a_saved_plan_runs_in_a_process_that_lacks_the_source(tmp_path):
    net, x = Net().eval(), torch.ones(2, 4)
    plan = hotlap.load(net, x).save(tmp_path / "net.lap")
    script = "import hotlap, sys, torch; r = hotlap.load(sys.argv[1])(torch.ones(5, 4)); print(r.scores[0].tolist(), r.extras, type(r).__name__, sep=';')"  # noqa: E501
    done = subprocess.run(
        [sys.executable, "-c", script, plan], capture_output=True, text=True, cwd=tmp_path, check=True
    )
    scores, extras, name = done.stdout.strip().split(";")
    np.testing.assert_allclose(json.loads(scores), net(x).scores[0].detach(), atol=1e-6)
    assert (extras, name) == ("{'none': None, 'three': 3, 'rows': 5}", "Result")
    assert "look-alikes" in done.stderr

    with pytest.raises(InputError, match=r"scale is given.*module=your_module"):
        hotlap.load(plan)(x, scale=2.0)
    assert_same(hotlap.load(plan, module=net)(x, scale=2.0), net(x, scale=2.0))
    with pytest.raises(InputError, match="weights or layers differ"):
        hotlap.load(plan, module=Net())


def test_a_data_loader_with_labels():
    net, data = nn.Linear(4, 2).eval(), torch.utils.data.TensorDataset(torch.randn(10, 4), torch.zeros(10))
    loader = torch.utils.data.DataLoader(data, batch_size=4)
    with pytest.raises(InputError, match="to_inputs"):
        hotlap.load(net, loader)
    x = torch.randn(3, 4)
    torch.testing.assert_close(hotlap.load(net, loader, to_inputs=lambda batch: batch[0])(x), net(x))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("verb", ["load", "tune"])
def test_a_missing_gpu_is_an_error(verb):
    with pytest.raises(DeviceError, match=r"(?i)cuda"):
        getattr(hotlap, verb)(nn.Linear(4, 2).eval(), torch.randn(1, 4), device="cuda")


@pytest.mark.slow
def test_hugging_face_outputs_come_back_as_themselves():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (2, 9))
    fast = hotlap.load(model, [{"input_ids": ids[:1, :length]} for length in (4, 6)])
    assert "eager" not in repr(fast)
    result, expected = fast(ids[:, :8]), model(ids[:, :8])
    assert type(result) is type(expected)
    torch.testing.assert_close(result[0], expected.logits)
    # The cache that it returns is a working one.
    following = fast(ids[:, 8:], past_key_values=result.past_key_values)
    torch.testing.assert_close(following.logits, model(ids).logits[:, 8:])
    assert fast.config.n_embd == 16

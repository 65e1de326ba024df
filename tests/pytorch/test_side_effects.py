"""Gradients and writes into inputs must reach the caller, and nothing else may."""

import logging
import random
import threading
from dataclasses import replace

import numpy as np
import pytest

import hotlap
from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.plans.plan import read_plan

torch = pytest.importorskip("torch")
nn = torch.nn

from torch.autograd import forward_ad  # noqa: E402

from hotlap.model.pytorch.isolation import hushed  # noqa: E402
from hotlap.remote.returned_module import ReturnedModule  # noqa: E402
from hotlap.sources.kinds import open_source  # noqa: E402
from hotlap.sources.source import InputRequest  # noqa: E402


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.training = function, False

    def forward(self, x):
        return self.function(x)


@pytest.fixture(params=["here", "from a target"])
def load(request, tmp_path):
    def as_if_from_a_target(module, samples):
        sent, exported = open_source(module).portable(InputRequest(samples), tmp_path)
        plan = read_plan(hotlap.load(sent.path).save(tmp_path / "target.lap"))
        return ReturnedModule(plan, DeviceRequest(), exported.profile)

    return hotlap.load if request.param == "here" else as_if_from_a_target


def gradient(function, x):
    x = x.clone().requires_grad_()
    (function(x).square().sum() + x.sum()).backward()
    return x.grad


def test_an_input_that_requires_a_gradient_gets_the_modules(load):
    module, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).eval(), torch.randn(2, 4)
    fast = load(module, x)
    for _ in range(2):  # the second time, the call's shape is remembered
        torch.testing.assert_close(gradient(fast, x), gradient(module, x))
        assert not fast(x).requires_grad
        with torch.no_grad():
            fast(x.clone().requires_grad_())
    assert fast.calls["ort default"] == 4
    torch.testing.assert_close(gradient(fast, x[None]), gradient(module, x[None]))


@pytest.mark.filterwarnings("ignore")
def test_forward_mode_and_traces_see_the_modules_operators():
    module, x = Function(torch.sin), torch.randn(2, 4)
    fast = hotlap.load(module, x)
    fast(x)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(fast(forward_ad.make_dual(x, torch.ones_like(x)))).tangent
    torch.testing.assert_close(tangent, x.cos())
    torch.testing.assert_close(torch.jit.trace(lambda x: fast(x), x, check_trace=False)(x + 1), (x + 1).sin())


def test_without_the_module_a_gradient_is_an_error(tmp_path):
    x = torch.randn(2, 4)
    fast = hotlap.load(hotlap.load(nn.Linear(4, 4).eval(), x).save(tmp_path / "linear.lap"))
    fast(x)
    with pytest.raises(InputError, match=r"requires a gradient.*module=your_module"):
        fast(x.requires_grad_())


def test_the_modules_own_error_comes_through(load):
    with pytest.raises(IndexError):
        load(nn.Embedding(6, 4).eval(), torch.tensor([[1, 2]]))(torch.tensor([[1, -1]]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clamp_(max=100) + 1,
        lambda x: x.data[:, :2].clamp_(max=100) + 1,
        lambda x: (x.clamp_(max=100) if x.max() > 100 else x) + 1,
        lambda x: (x.clamp_(max=100) if x.shape[0] > 40 else x).clamp(max=100) + 1,
    ],
)
def test_a_write_that_no_sample_shows_still_happens(function):
    fast, x = hotlap.load(Function(function), torch.randn(2, 4)), torch.full((50, 4), 1000.0)
    written = x.clone()
    expected = function(written)
    arrays = [x.numpy().copy(), x.numpy().astype(np.float64), np.asfortranarray(x.numpy())]
    for given in (x.clone(), x.clone(), *arrays):
        torch.testing.assert_close(torch.as_tensor(fast(given)), expected)
        np.testing.assert_array_equal(given, written)


def test_a_write_reaches_the_caller_from_any_plan(load):
    x = -torch.ones(2, 4)
    load(nn.ReLU(inplace=True).eval(), torch.rand(2, 4))(x)
    assert not x.any()


def test_a_stored_export_of_a_module_that_writes_serves_only_run(tmp_path):
    module, x = nn.ReLU(inplace=True).eval(), -torch.ones(2, 4)
    plan = read_plan(hotlap.load(module, x).save(tmp_path / "relu.lap"))
    on_onnx = replace(
        plan.routes[0], recipe=hotlap.load(plan.folder / "source/model.onnx")._router.plan.routes[0].recipe
    )
    replace(plan, routes=[on_onnx, *plan.routes]).write_manifest()
    alone = hotlap.load(plan.folder)
    assert not alone.run(None, {"input": x.numpy()})[0].any() and x.all()
    with pytest.raises(InputError, match="writes into its input"):
        alone(x)
    hotlap.load(plan.folder, module=module)(x)
    assert not x.any()


def test_another_threads_random_numbers_go_on_as_they_would():
    def draw():
        drawn.append((torch.rand(1).item(), random.random(), np.random.rand()))

    def draw_in_another_thread(*_):
        thread = threading.Thread(target=draw)
        thread.start()
        thread.join()

    def seed():
        torch.manual_seed(1), random.seed(1), np.random.seed(1)

    module, x, drawn = nn.Linear(4, 4).eval(), torch.randn(2, 4), []
    module.register_forward_hook(draw_in_another_thread)
    done = threading.Event()
    threading.Thread(target=done.wait).start()
    seed()
    try:
        assert "ort default" in repr(hotlap.load(module, x))
    finally:
        done.set()
    during, drawn = drawn, []
    seed()
    for _ in during:
        draw()
    assert during == drawn


def test_a_random_module_leaves_the_callers_generator_where_it_was():
    x = torch.randn(2, 4)
    state = torch.get_rng_state()
    hotlap.load(Function(lambda x: (x + 1, x + torch.randn_like(x))), x)
    assert torch.equal(torch.get_rng_state(), state)


def test_logging_comes_back_when_two_threads_overlap():
    first, second = hushed(), hushed()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert logging.root.manager.disable == logging.NOTSET

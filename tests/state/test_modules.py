"""PyTorch modules with state."""

import numpy as np
import pytest

import hotlap
from hotlap.errors import InputError

torch = pytest.importorskip("torch")

QUICK = {"without": ("openvino", "pytorch", "onnxruntime"), "budget": 200}


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.head = torch.nn.LSTM(8, 32), torch.nn.Linear(32, 4)

    def forward(self, x, state=None):
        y, state = self.cell(x, state)
        return self.head(y), state


class Attending(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.key = torch.nn.Linear(8, 8)

    def forward(self, x, cache):
        cache = torch.cat([cache, self.key(x)], 1)
        return {"y": (x @ cache.mT).softmax(-1) @ cache, "cache": cache}


class Delay(torch.nn.Module):
    def forward(self, x, last):
        return x - last, x


def inputs(steps, seed=0):
    return torch.randn(steps, 1, 1, 8, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def by_hand(module, frames, state):
    calls, results = [], []
    for x in frames:
        calls.append((x, state))
        result = module(x, state)
        y, state = result.values() if isinstance(result, dict) else result
        results.append(y)
    return calls, torch.stack(results)


def test_an_lstms_pair_is_found_kept_and_saved(tmp_path):
    module = Tagger().eval()
    model = hotlap.tune(module, by_hand(module, inputs(60), None)[0] + by_hand(module, inputs(40, 1), None)[0], **QUICK)
    assert model.report["state"] == {"output_1_0": "state_0", "output_1_1": "state_1"}
    assert model.report["closed_loop"]["streams"] == 2
    unseen, start = inputs(100, 2), (torch.zeros(1, 1, 32), torch.zeros(1, 1, 32))
    right = by_hand(module, unseen, start)[1]
    torch.testing.assert_close(by_hand(model, unseen, start)[1], right, atol=0.01, rtol=0)
    for each in (model, hotlap.load(model.save(tmp_path / "m.lap"))):
        stream = each.stream()
        torch.testing.assert_close(torch.stack([*map(stream, unseen)]), right, atol=0.01, rtol=0)
        stream.reset({"state": module(unseen[0], start)[1]})
        torch.testing.assert_close(stream(unseen[1]), right[1], atol=0.01, rtol=0)
        stream.reset()
        np.testing.assert_allclose(stream.run(None, {"x": unseen[0].numpy()})[0], right[0], atol=0.01)
    with pytest.raises(InputError, match="input 'hidden', but the inputs are 'x', 'state_0', 'state_1'"):
        hotlap.tune(module, (unseen[0], start), state={"output_1": "hidden"})
    named = hotlap.tune(module, by_hand(module, inputs(4), start)[0], state={"output_1": "state"}, budget=1)
    assert named.report["state"] == model.report["state"]


@pytest.mark.slow
def test_a_cache_that_grows_from_nothing():
    module, empty = Attending().eval(), torch.zeros(1, 0, 8)
    model = hotlap.tune(module, by_hand(module, inputs(30), empty)[0], state={"cache": "cache"}, **QUICK)
    assert model.report["state"] == {"cache_output": "cache"} and model.report["closed_loop"]["longest"] >= 29
    stream = model.stream()
    results = torch.stack([*map(stream, inputs(80, 1))])
    torch.testing.assert_close(results, by_hand(module, inputs(80, 1), empty)[1], atol=0.01, rtol=0)
    assert stream.state["cache"].shape == (1, 80, 8)


def test_a_state_that_is_the_callers_own_input_is_copied():
    calls, right = by_hand(Delay(), inputs(10), torch.zeros(1, 1, 8))
    without = (*QUICK["without"], "native")
    stream, buffer = hotlap.tune(Delay(), calls, without=without, budget=1).stream(), torch.empty(1, 1, 8)
    torch.testing.assert_close(torch.stack([stream(buffer.copy_(x)) for x, _ in calls]), right)

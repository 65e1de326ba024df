"""Programs that feed a model's outputs back."""

import types

import numpy as np
import onnxruntime
import pytest
import toy
from programs.test_sessions import QUICK
from state.models import LINK, by_hand, zeros
from toy import normal

import hotlap
from hotlap.programs.recording import MAX_CALLS, Recorded


def recorded(calls, results, most_bytes=1e9):
    kind, lots = Recorded(None, None), np.random.default_rng(0)
    for call, result in zip(calls, results, strict=True):
        kind.offer(call, lots.random())
        kind.shrink(most_bytes)
        kind.opening.note(result)
    return [int(feed["at"]) for feed in kind.feeds]


def test_only_calls_that_are_fed_back_are_kept_in_a_row():
    count = 3 * MAX_CALLS
    values = normal(count + 1, 8)
    calls = [{"at": np.int64(at), "h": values[at], "k": values[0]} for at in range(count)]
    assert recorded(calls, values[1:]) == list(range(count))
    kept = recorded(calls, values[1:], most_bytes=200 * 72)
    assert kept[:200] == list(range(200)) and len(kept) <= 400 and kept[-1] > count / 2
    assert len(recorded(calls, [[-value, values[0]] for value in values[1:]])) == MAX_CALLS


def session_app(path):
    """Its session leaves constants unfolded, so that no test hangs on a timing."""
    text = """(float[n, 8] x, float[n, 8] h) => (float[n, 8] y, float[n, 8] next) {
        b = MatMul(big, big) c = MatMul(into, b) w = MatMul(c, out) m = MatMul(h, w) s = Add(m, x)
        next = Tanh(s) y = Neg(next) }"""
    shapes = {"big": (200, 200), "into": (8, 200), "out": (200, 8)}
    toy.write(path, text, **{name: normal(*shape, scale=0.05) for name, shape in shapes.items()})
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return types.SimpleNamespace(session=onnxruntime.InferenceSession(str(path), options))


@pytest.mark.parametrize(("steps", "rows"), [(MAX_CALLS + 100, 1), (20, 6)], ids=["long", "few large batches"])
def test_a_sessions_loop_is_found_whole(tmp_path, steps, rows):
    app, inputs = session_app(tmp_path / "m.onnx"), normal(steps, rows, 8)
    result = hotlap.accelerate(app, lambda: by_hand(app.session, inputs, {"h": zeros(rows, 8)})[1][-1], **QUICK)
    (part,) = result.report["parts"]
    assert part["state"] == LINK and part["closed_loop"]["longest"] == steps


@pytest.mark.slow
def test_a_modules_loop_is_found_whole():
    pytest.importorskip("torch")
    from state import test_modules as modules

    module, frames = modules.Tagger().eval(), modules.inputs(MAX_CALLS + 100)
    result = hotlap.accelerate(module, lambda: modules.by_hand(module, frames, None)[1], **modules.QUICK)
    (part,) = result.report["parts"]
    assert len(part["state"]) == 2 and part["closed_loop"]["longest"] == len(frames) - 1

"""The stream object, on a route that steps in place and on one that does not."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import toy
from state import models
from state.models import LINK, by_hand, zeros
from toy import normal

import hotlap
from hotlap.backends.onnxruntime import BASELINE
from hotlap.errors import InputError
from hotlap.model.state import State
from hotlap.plans.model import Model

INPUTS = normal(20, 1, 1, 16)


def with_state(model, links=LINK, shape=(1, 1, 32)):
    return Model._from_plan(replace(model._router.plan, state=State(links, {"h": list(shape)})))


@pytest.fixture(scope="module", params=["native", "onnxruntime"])
def model(request, tmp_path_factory):
    path = models.gru(tmp_path_factory.mktemp("gru") / "m.onnx")
    return with_state(toy.model_with(path, toy.native("fp32") if request.param == "native" else BASELINE))


def expected(model, inputs=INPUTS, start=None):
    start = zeros(1, inputs.shape[2], 32) if start is None else start
    return [outputs[0] for outputs in by_hand(model, inputs, {"h": start})[1]]


def test_it_answers_as_run_does_and_never_changes_a_result(model):
    stream, before = model.stream(), sum(model.calls.values())
    results = [stream.run(None, {"x": x})[0] if at % 3 else stream(x) for at, x in enumerate(INPUTS)]
    assert sum(model.calls.values()) == before + len(INPUTS)
    np.testing.assert_array_equal(results, expected(model))
    assert isinstance(stream, hotlap.Stream)


def test_native_steps_in_place(model, monkeypatch):
    stream, calls, run = model.stream(), [], model.run
    monkeypatch.setattr(model, "run", lambda *arguments: calls.append(1) or run(*arguments))
    for x in INPUTS:
        stream(x=x.astype(np.float64) if x[0, 0, 0] > 0 else x)
    assert len(calls) == (1 if "native fp32" in model.calls else len(INPUTS))


def test_the_state_can_be_read_set_and_reset(model):
    stream, right = model.stream(), expected(model)
    for x in INPUTS[:5]:
        stream(x)
    saved = stream.state
    other = model.stream(saved)
    state, y = stream.run(["next", "y"], {"x": INPUTS[5]})
    np.testing.assert_array_equal(state, stream.state["h"])
    state[:] = saved["h"][:] = stream.state["h"][:] = 9
    np.testing.assert_array_equal([y, other(INPUTS[5]), stream(INPUTS[6])], [right[5], right[5], right[6]])
    stream.reset()
    np.testing.assert_array_equal([*map(stream, INPUTS)], right)


def test_zeros_follow_the_batch(model):
    inputs = normal(6, 1, 3, 16)
    np.testing.assert_array_equal([*map(model.stream(), inputs)], expected(model, inputs))


def test_many_streams_share_a_model_in_threads(model):
    every = [normal(200, 1, 1, 16, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda inputs: [*map(model.stream(), inputs)], every))
    np.testing.assert_array_equal(results, [expected(model, inputs) for inputs in every])


def test_a_refused_call_leaves_the_state(model):
    stream, x = model.stream(), INPUTS[0]
    wrong = [
        ({"x": normal(1, 1, 17)}, "'x' takes"),
        ({"x": normal(16, 1, 1)}, "'x' takes"),
        ({"x": normal(1, 2, 16)}, "cannot run"),
        ({"x": x, "h": zeros(1, 1, 32)}, "keeps the state 'h'"),
        ({"z": x}, "unknown 'z'"),
        ([x], "must be a dict"),
    ]
    for (feed, message), x, right in zip(wrong, INPUTS, expected(model), strict=False):
        np.testing.assert_array_equal(stream(x), right)
        with pytest.raises(InputError, match=message):
            stream.run(None, feed)
    for initial, message in (({"next": x}, "'next' is no part"), ({"h": x}, "'h' takes"), (x, "as a dict of 'h'")):
        with pytest.raises(InputError, match=message):
            stream.reset(initial)
    np.testing.assert_array_equal(stream(INPUTS[len(wrong)]), expected(model)[len(wrong)])


def test_odd_arrays_and_values_are_answered_as_run_answers_them(model):
    inputs = [*INPUTS[:3], np.repeat(INPUTS[3], 2, -1)[..., ::2], INPUTS[4].astype(">f4"), INPUTS[5].tolist()]
    inputs += [INPUTS[6], INPUTS[7] * np.nan, INPUTS[8]]
    np.testing.assert_array_equal([*map(model.stream(), inputs)], expected(model, np.array(inputs, np.float32)))


def test_a_route_with_limits_still_hands_calls_on(tmp_path):
    model = with_state(toy.model_with(models.gru(tmp_path / "m.onnx"), toy.native("fp32"), bounds={"x": [-9, 9, 0]}))
    stream = model.stream()
    for x in (*INPUTS[:3], INPUTS[3] * 100):
        stream(x)
    assert list(model.calls.values()) == [3, 1]


def test_a_state_that_is_the_only_output_is_returned_as_a_copy(tmp_path):
    text = "(float[1, 32] x, float[1, 32] h) => (float[1, 32] next) { a = MatMul(h, w) next = Add(a, x) }"
    path = toy.write(tmp_path / "m.onnx", text, w=np.eye(32, dtype=np.float32))
    stream = with_state(toy.model_with(path, toy.native("fp32")), shape=(1, 32)).stream()
    for step in range(1, 5):
        output = stream(np.ones((1, 32), np.float32))
        assert (output == step).all()
        output[:] = 0


def test_a_pickle_keeps_the_state(tmp_path):
    path = models.total(tmp_path / "m.onnx")
    model = pickle.loads(pickle.dumps(hotlap.tune(path, state=LINK, budget=0.1)))
    stream = model.stream()
    assert [stream([[1] * 4])[0, 0] for _ in range(3)] == [-1, -2, -3]

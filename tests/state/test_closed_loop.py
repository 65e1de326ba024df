"""Finding the state and the streams in samples, and judging recipes on them. Times come from a script."""

import numpy as np
import pytest
import toy
from core.test_replay import Replay, Scripted
from state import models
from state.models import LINK, by_hand, zeros
from toy import normal

import hotlap
from hotlap.errors import InputError
from hotlap.plans.load import open_plan
from hotlap.search.run import search
from hotlap.sources.onnx import OnnxSource
from hotlap.sources.request import Progress, Request
from hotlap.sources.source import InputRequest

GAIN = 1e-4


class Leaking(Replay):
    """The recipes named "leaky" make every output too large by GAIN."""

    def _play(self, candidate, name):
        super()._play(candidate, name)
        if "leaky" in name:
            answer = candidate.answer
            candidate.answer = lambda feed: [each * np.float32(1 + GAIN) for each in answer(feed)]


def tuned(path, samples, script=(), **asked):
    source, request = Scripted(path, dict(script), {}), Request(**asked)
    source.executor = Leaking({source.baseline.name: 10, **dict(script)}, {})
    calls = OnnxSource(path).calls_to_tune_on(InputRequest(samples, state=request.state))
    model = open_plan(search(source, calls, request, Progress(), started=0.0).plan, request.device)
    model.report["rows"] = {trial["recipe"]: trial for trial in model.report["trials"]}
    return model


def shape_of(model):
    return [model.report["closed_loop"][key] for key in ("streams", "steps", "longest")]


@pytest.fixture
def total(tmp_path):
    return models.total(tmp_path / "total.onnx")


def sums(path, steps, seed=0):
    """The state starts so large that a leak adds up to `steps` times GAIN."""
    return by_hand(path, normal(steps, 1, 4, seed=seed, scale=0.01), {"h": 5 + normal(1, 4, seed=seed)})[0]


@pytest.mark.parametrize("name", ["leaky", "lossy leaky"])
@pytest.mark.parametrize("state", [LINK, None], ids=["named", "found"])
def test_a_recipe_that_is_right_for_each_call_and_drifts_is_rejected(total, state, name):
    script, calls = {name: 1, "sound": 5}, sums(total, 400)
    assert tuned(total, calls, script, state={}).report["winner"]["recipe"] == name
    report = tuned(total, calls, script, state=state).report
    assert report["winner"]["recipe"] == "sound" and report["state"] == LINK
    row = report["rows"][name]
    assert row["status"] == "inaccurate" and "drifts in a closed loop" in row["reason"] and row["error"] < 2 * GAIN


def test_the_tolerance_holds_at_the_very_last_step(total):
    """Over all 300 steps the error is 0.018, over the last tenth 0.029, and at the last 0.0305."""
    script, calls = {"leaky": 1}, sums(total, 300)
    report = tuned(total, calls, script, state=LINK, tolerance=0.03).report
    assert report["baseline_won"] and "of 300 steps" in report["rows"]["leaky"]["reason"]
    assert "at the last step" in report["rows"]["leaky"]["reason"]
    found = tuned(total, calls, script, state=LINK, tolerance=0.031).report["closed_loop"]
    assert (found["error"], found["end_error"]) == pytest.approx((0.0176, 0.0305), rel=0.02)


def test_by_default_a_short_recording_is_lengthened(total):
    script, calls = {"lossy leaky": 1}, sums(total, 40)
    assert "of 1,000 steps" in tuned(total, calls, script, state=LINK).report["rows"]["lossy leaky"]["reason"]
    assert not tuned(total, calls, script, state=LINK, tolerance=0.011).report["baseline_won"]


@pytest.mark.parametrize("state", [LINK, None], ids=["named", "found"])
def test_streams_may_follow_each_other_or_alternate(total, state):
    one, two, three = (sums(total, steps, seed) for seed, steps in enumerate((60, 60, 45)))
    alternating = [call for pair in zip(one, two, strict=True) for call in pair]
    for calls in (one + two + three, alternating + three):
        model = tuned(total, calls, {"leaky": 1}, state=state)
        # Run as one stream, the leak would come to 0.016.
        assert shape_of(model) == [3, 165, 60] and not model.report["baseline_won"]


def test_a_stream_longer_than_a_search_would_sample_is_checked_whole(total, tmp_path, monkeypatch):
    monkeypatch.setattr("hotlap.sources.source.MAX_EXAMPLES", 50)
    monkeypatch.setattr("hotlap.search.closed_loop._MOST_KEPT", 40)
    calls = sums(total, 150)
    np.savez(tmp_path / "calls.npz", **{name: np.stack([call[name] for call in calls]) for name in calls[0]})
    model = tuned(total, tmp_path / "calls.npz", {"leaky": 1}, state=LINK)
    assert shape_of(model) == [1, 150, 150] and model.report["baseline_won"]


@pytest.mark.parametrize("given", ["zeros", "first only", "never"])
def test_samples_need_not_hold_the_state(total, given):
    inputs = 1 + normal(400, 1, 4, scale=0.1)
    has_state = {"zeros": len(inputs), "first only": 1, "never": 0}[given]
    calls = [{"x": x} | ({"h": zeros(1, 4)} if at < has_state else {}) for at, x in enumerate(inputs)]
    model = tuned(total, calls, {"leaky": 1}, state=LINK)
    assert shape_of(model) == [1, 400, 400] and model.report["baseline_won"]
    assert any("run as one stream" in note for note in model.report["notes"]) == (given == "zeros")


def test_without_samples_the_loop_runs_on_generated_inputs(total):
    model = tuned(total, None, {"leaky": 1}, state=LINK, tolerance=2 * GAIN)
    assert model.report["baseline_won"] and "drifts" in model.report["rows"]["leaky"]["reason"]
    assert model.stream()(np.ones((3, 4))).tolist() == [[-1] * 4] * 3


def test_a_growing_cache_and_its_counter_are_found(tmp_path):
    path, start = models.attention(tmp_path / "m.onnx"), {"cache": zeros(1, 0, 16), "step": np.zeros(1, np.int64)}
    (one, expected), (two, _) = (by_hand(path, normal(steps, 1, 1, 16), start) for steps in (30, 20))
    model = tuned(path, one[3:] + two)
    assert model.report["state"] == {"present": "cache", "following": "step"} and shape_of(model) == [2, 47, 27]
    stream = model.stream()
    np.testing.assert_allclose([stream(call["x"]) for call in one], [each[0] for each in expected], atol=1e-5)
    assert stream.state["cache"].shape == (1, 30, 16) and stream.state["step"] == 30


def test_of_two_equal_outputs_the_later_is_the_state(tmp_path):
    text = "(float[1, 4] x, float[1, 4] h) => (float[1, 4] y, float[1, 4] next) { y = Add(h, x) next = Identity(y) }"
    path = toy.write(tmp_path / "m.onnx", text)
    assert tuned(path, sums(path, 20)).report["state"] == LINK


def test_a_filter_on_a_slow_signal_has_no_state(tmp_path):
    text = "(float[1, 4] x, float[1, 4] k) => (float[1, 4] y, float[1, 4] same) { y = Abs(x) same = Identity(k) }"
    signal = 5 + np.cumsum(normal(40, 1, 4, scale=1e-4), 0)
    model = tuned(toy.write(tmp_path / "m.onnx", text), [{"x": x, "k": normal(1, 4)} for x in signal])
    assert "state" not in model.report
    with pytest.raises(InputError, match="has no state"):
        model.stream()


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"nxt": "h"}, "output 'nxt', but the outputs are 'y', 'next'"),
        ({"next": "hidden"}, "input 'hidden', but the inputs are 'x', 'h'"),
        ({"h": "next"}, "The output comes first"),
        ({"y": "h"}, r"'y' is float32 \[1, batch, 8\], so it cannot feed the state 'h'"),
        ({"y": "h", "next": "h"}, "'y', 'next' cannot all feed the state 'h'"),
        (["next"], "must be a dict"),
    ],
)
def test_a_wrong_state_is_refused_by_name(tmp_path, state, message):
    path = models.gru(tmp_path / "m.onnx")
    for samples in (None, [{"x": normal(1, 1, 16), "h": zeros(1, 1, 32)}]):
        with pytest.raises(InputError, match=message):
            hotlap.tune(path, samples, state=state)


@pytest.mark.parametrize(
    ("body", "size", "message"),
    [
        ("next = Concat<axis=1>(h, x)", "4", r"'next' is float32 \[1, 8\], so it cannot feed the state 'h'"),
        ("sum = Add(h, x) next = Concat<axis=1>(sum, x)", "n", "sample 1, with 'next' fed back to 'h'"),
        ("next = RandomUniformLike(h)", "4", "'next' is random"),
    ],
)
def test_a_state_that_fails_only_when_it_is_run_is_refused_by_name(tmp_path, body, size, message):
    path = toy.write(tmp_path / "m.onnx", f"(float[1, 4] x, float[1, {size}] h) => (float[1, m] next) {{ {body} }}")
    with pytest.raises(InputError, match=message):
        tuned(path, [{"x": x, "h": zeros(1, 4)} for x in normal(4, 1, 4)], state=LINK)


@pytest.mark.parametrize("flag", ["next", "=h", "next=h --state next=x", "none --state next=h"])
def test_a_malformed_flag_is_refused(total, flag):
    done = toy.cli("tune", total, "--state", *flag.split())
    assert done.returncode == 2 and ("OUTPUT=INPUT" in done.stderr or "cannot feed both" in done.stderr)


def test_the_command_takes_a_folder_and_its_plan_knows_the_state(total, tmp_path):
    (tmp_path / "calls").mkdir()
    for at, call in enumerate(sums(total, 24)):
        np.savez(tmp_path / "calls" / f"{at}.npz", **call)
    flags = ["--samples", tmp_path / "calls", "--budget", 1, "-o", tmp_path / "m.lap"]
    done = toy.cli("tune", total, "--state", "next=h", *flags)
    assert done.returncode == 0 and "On its own state for 24 steps in 1 stream," in done.stdout, done.stderr
    assert hotlap.load(tmp_path / "m.lap").stream({"h": [[1, 2, 3, 4]]})([[1] * 4]).tolist() == [[-2, -3, -4, -5]]
    assert "state" not in toy.cli_json("tune", total, "--state", "none", *flags)


@pytest.mark.slow
def test_real_rounding_that_drifts_is_rejected(tmp_path):
    path = models.rotation(tmp_path / "m.onnx")
    calls, expected = by_hand(path, normal(1000, 1, 256), {"h": zeros(1, 256)})
    model = hotlap.tune(path, calls, tolerance=0.002, without=["openvino", "onnxruntime"], budget=300)
    (row,) = (trial for trial in model.report["trials"] if trial["recipe"] == "native int16")
    assert row["error"] < 0.0002 and row["status"] == "inaccurate" and "drifts in a closed loop" in row["reason"]
    stream = model.stream()
    assert toy.error(expected[-1:], [[stream.run(None, {"x": call["x"]}) for call in calls][-1]]) < 0.002

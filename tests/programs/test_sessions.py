"""Programs around InferenceSessions. Theirs leave constants unfolded, so that no test hangs on a timing."""

import inspect
import time

import numpy as np
import onnxruntime
import pytest
import toy

import hotlap
from hotlap.hardware.cpu import physical_cores

QUICK = {"without": ("native", "openvino", "providers"), "budget": 120}
ROWS = toy.normal(40, 8)


def write(path, seed=0):
    text = """(float[batch, 8] x) => (float[batch, 8] y, int64[batch] top) {
        a = MatMul(big, big) b = MatMul(a, big) c = MatMul(into, b) w = MatMul(c, out)
        y = MatMul(x, w) top = ArgMax<axis=1, keepdims=0>(y) }"""
    rng = np.random.default_rng(seed)
    shapes = {"big": (400, 400), "into": (8, 400), "out": (400, 8)}
    return toy.write(path, text, **{name: rng.normal(0, 0.05, shape).astype("f") for name, shape in shapes.items()})


class App:
    """It loads its model on first use, and gives its answers one by one."""

    def __init__(self, model):
        self.model, self._session = model, None

    @property
    def session(self):
        if self._session is None:
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            self._session = onnxruntime.InferenceSession(self.model, options, ["CPUExecutionProvider"])
        return self._session

    def embed(self, rows):
        for start in range(0, len(rows), 10):
            yield from self.session.run(["y"], input_feed={"x": rows[start : start + 10]})[0]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    app = App(str(write(folder / "model.onnx")))
    result = hotlap.accelerate(app, lambda: app.embed(ROWS), cache_dir=folder / "cache", **QUICK)
    return app, result, result.save(folder / "plans")


def tuned_calls(result):
    return sum(result._parts[0].model.calls.values())


def test_a_hidden_session_is_tuned_and_stays_a_session(saved):
    app, result, _ = saved
    assert [part["name"] for part in result.report["parts"]] == ["app._session"] and result.report["speedup"] > 1
    before, rows = tuned_calls(result), toy.normal(3, 8)
    np.testing.assert_allclose(list(app.embed(rows)), list(App(app.model).embed(rows)), atol=1e-3)
    assert tuned_calls(result) == before + 1 and isinstance(app.session, onnxruntime.InferenceSession)


@pytest.mark.parametrize(
    "feed", [{"x": ROWS.astype(np.float64)}, {"x": ROWS[:, :3]}, {}], ids=["type", "shape", "name"]
)
def test_a_bad_call_gets_the_sessions_own_error(saved, feed):
    errors = []
    for app in (saved[0], App(saved[0].model)):
        with pytest.raises(Exception) as caught:
            app.session.run(None, feed)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_plans_go_by_the_models_content(saved, tmp_path):
    app = App(write(tmp_path / "same.onnx").read_bytes())
    with pytest.raises(hotlap.InputError, match="on first use"):
        hotlap.accelerate(app, plans=saved[2])
    result = hotlap.accelerate(app, lambda: app.embed(ROWS), plans=saved[2])
    before = tuned_calls(result)
    assert len(list(app.embed(ROWS))) == 40 and tuned_calls(result) == before + 4
    result.undo()
    assert "run" not in vars(app.session)

    other = App(str(write(tmp_path / "other.onnx", seed=1)))
    with pytest.raises(hotlap.InputError, match="weights or layers"):
        hotlap.accelerate(other, lambda: other.embed(ROWS), plans=saved[2])
    assert "run" not in vars(other.session)


def test_a_sessions_own_options_count(saved):
    options, other = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(toy.normal(400, 8))
    options.intra_op_num_threads = 1
    app = App(None)
    app._session = onnxruntime.InferenceSession(saved[0].model, options)
    model = hotlap.accelerate(app, plans=saved[2])._parts[0].model
    assert model._router.start().session.get_session_options().intra_op_num_threads == 1 or physical_cores() == 1

    options.add_initializer("out", other)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    app._session = onnxruntime.InferenceSession(saved[0].model, options)
    with pytest.raises(hotlap.InputError, match="other weights"):
        hotlap.accelerate(app, plans=saved[2])


def is_tuned(app):
    """Not merely watched."""
    return inspect.isfunction(getattr(vars(app.session).get("run"), "answer", None))


def test_a_part_that_spoils_the_result_is_undone(saved):
    app = App(saved[0].model)
    expected = list(app.embed(ROWS))

    def run():
        return [row * (1 + is_tuned(app)) for row in app.embed(ROWS)]

    report = hotlap.accelerate(app, run, cache_dir=saved[2].parent / "cache", **QUICK).report
    assert "spoils the result" in report["reason"] and report["parts"] == [] and len(report["left"]) == 1
    np.testing.assert_array_equal(list(app.embed(ROWS)), expected)


def test_a_part_that_does_not_help_is_undone(saved):
    app = App(saved[0].model)

    def run():
        time.sleep(0.2 * is_tuned(app))
        return list(app.embed(ROWS))

    report = hotlap.accelerate(app, run, cache_dir=saved[2].parent / "cache", **QUICK).report
    assert "no faster" in report["reason"] and "run" not in vars(app.session)


def test_a_subclass_with_its_own_run_is_left(saved):
    class Doubling(onnxruntime.InferenceSession):
        def run(self, output_names, input_feed):
            return [2 * output for output in super().run(output_names, input_feed)]

    app = App(None)
    app._session = Doubling(saved[0].model)
    assert "a run of its own" in hotlap.accelerate(app, lambda: app.embed(ROWS)).report["reason"]
    with pytest.raises(hotlap.InputError, match="a run of its own"):
        hotlap.accelerate(app, plans=saved[2])


def test_a_session_whose_file_is_gone_is_left(tmp_path):
    app = App(str(write(tmp_path / "model.onnx")))
    assert app.session
    (tmp_path / "model.onnx").unlink()
    assert "cannot be read again" in hotlap.accelerate(app, lambda: app.embed(ROWS)).report["reason"]

"""Small models that trip other runners, or hide an error from a plain check."""

import time

import numpy as np
import onnx
import pytest
import toy
from onnx.reference import ReferenceEvaluator
from toy import normal

import hotlap
from hotlap.backends.onnxruntime import BASELINE
from hotlap.executors.candidate import Candidate
from hotlap.executors.race import Lane, race
from hotlap.system.worker import InProcess

F = np.float32


@pytest.mark.parametrize(("square", "size"), [("Mul(x, x)", 800), ("Pow(x, two)", 800), ("Mul(x, x)", 1e-4)])
def test_a_square_beyond_float16_gives_the_right_norm(tmp_path, square, size):
    """Worked out by ONNX's own evaluator: ONNX Runtime's CPU kernels would hide the overflow."""
    text = f"""(float[1, 8] x) => (float[1, 8] y) {{
        square = {square} mean = ReduceMean(square) root = Sqrt(mean) unit = Div(x, root) y = Neg(unit) }}"""
    feed = {"x": np.full((1, 8), size, F)}
    shop = toy.rewriter(toy.write(tmp_path / "m.onnx", text, two=F(2)), [feed])
    halved = onnx.load(shop.folder / shop.make([{"name": "fp16"}]))
    assert "Cast" in {node.op_type for node in halved.graph.node}
    np.testing.assert_allclose(ReferenceEvaluator(halved).run(None, feed)[0], -1, rtol=2e-3)


def test_empty_and_infinite_samples_are_announced_and_kept(tmp_path):
    path = toy.write(tmp_path / "m.onnx", "(float[n] x) => (float[n] y) { y = Log(x) }")
    model = hotlap.tune(path, [F([]), F([1, 0, -1, np.inf, np.nan])], budget=0.01)
    assert any("empty tensor" in note for note in model.report["notes"]) and not model.report["unverifiable"]
    np.testing.assert_array_equal(model([1, 0, -1, np.inf]), [0, -np.inf, np.nan, np.inf])
    assert model([]).shape == (0,)


@pytest.mark.slow
def test_a_model_with_no_inputs(tmp_path):
    model = hotlap.tune(toy.write(tmp_path / "m.onnx", "() => (float[2] y) { y = Neg(w) }", w=F([1, 2])))
    assert model().tolist() == model.run(None, {})[0].tolist() == [-1, -2]
    assert {trial["status"] for trial in model.report["trials"]} == {"ok"}


@pytest.mark.slow
def test_nothing_lossy_is_tried_without_samples_to_hold_out(tmp_path):
    report = hotlap.tune(toy.mlp(tmp_path / "m.onnx", 4096), normal(1, 32), tolerance=0.2).report
    assert max(trial["error"] or 0 for trial in report["trials"]) < 1e-5
    assert any("None was held out" in note for note in report["notes"])


def test_a_turn_ends_only_when_its_threads_have_stopped_spinning(tmp_path):
    options = toy.ort.SessionOptions()
    options.intra_op_num_threads = 2
    session = toy.ort.InferenceSession(toy.mlp(tmp_path / "m.onnx", 4096), options)
    candidate = Candidate(list, lambda feed: (session.run, (None, feed)))
    candidate.hold([{"x": normal(64, 32)}])

    def busy_seconds_after_a_turn():
        race([Lane(InProcess().host(lambda: candidate), BASELINE)], 0, 1e-3, 1)
        before = time.process_time()
        time.sleep(0.02)
        return time.process_time() - before

    assert any(busy_seconds_after_a_turn() < 0.002 for _ in range(10))


@pytest.mark.slow
def test_a_module_loaded_at_one_length_is_right_at_another():
    torch = pytest.importorskip("torch")

    class Gated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(4, 4, batch_first=True)

        def forward(self, x):
            out, _ = self.lstm(x)
            return {"gated": out * x[..., :1].expand_as(out), "flat": x.reshape(len(x), -1), "none": None, "count": 3}

    module = Gated().eval()
    model = hotlap.load(module, torch.randn(1, 3, 4))
    for x in (torch.randn(1, 5, 4), torch.randn(3, 3, 4)):
        torch.testing.assert_close(model(x), module(x), rtol=1e-4, atol=1e-5)

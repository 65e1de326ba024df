"""Programs around PyTorch modules. Their modules sleep, which no export does, so that no test hangs on a timing."""

import copy
import dataclasses
import inspect
import io
import json
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from manual.pages import quoted, reference_rows

import hotlap

torch = pytest.importorskip("torch")
nn = torch.nn

QUICK = {"without": ("native", "openvino", "pytorch", "providers"), "budget": 240}
TEXTS = [" ".join(f"w{(7 * row + at * at) % 40}" for at in range(3 + row % 9)) for row in range(24)]


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float


class Encoder(nn.Module):
    _gain = 1.0

    def __init__(self):
        super().__init__()
        self.table, self.head, self.drop = nn.Embedding(50, 16), nn.Linear(16, 3), nn.Dropout(0.5)
        self.scale, self.spare = 2.0, [nn.Linear(3, 3)]
        self.settings = {"head": types.SimpleNamespace(on={"bias"}, shift=np.zeros(1), slotted=Slotted(1.0))}
        self.for_training = nn.Parameter(torch.tensor([time.time() % 1]))  # as a weight that a checkpoint lacks

    def forward(self, ids, attention_mask, pooled=True):
        time.sleep(0.01)
        states = self.drop(self.table(ids)) * attention_mask[..., None]
        head, scores = self.settings["head"], self.spare[0](self.head(states.sum(1) if pooled else states))
        scores = scores * (self.scale * self._gain * head.slotted.gain) + float(len(head.on) + head.shift[0])
        return {"scores": scores, "mean": scores.detach().mean(-1)}


class Wrapper(nn.Module):
    """As libraries chain their stages: it writes into the dict that it is given."""

    def __init__(self):
        super().__init__()
        self.encoder = Encoder()

    def forward(self, features):
        features.update(self.encoder(features["ids"], features["mask"]))
        return features


class App:
    def __init__(self, seed=0):
        torch.manual_seed(seed)
        self.stages = {"main": Wrapper().eval()}

    @property
    def encoder(self):
        return self.stages["main"].encoder

    def features(self, texts):
        rows = [torch.tensor([1 + int(word[1:]) for word in text.split()]) for text in texts]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"ids": ids, "mask": (ids > 0).long()}

    def scores(self, texts):
        features = self.features(texts)
        self.stages["main"](features)
        return features["scores"]

    def classify(self, texts):
        with torch.no_grad():
            scores = self.scores(texts).softmax(-1)
        return [{"text": t, "label": "abc"[row.argmax()], "score": row.max().item()} for t, row in zip(texts, scores)]  # noqa: B905


def untouched(module):
    return all("forward" not in vars(layer) for layer in module.modules())


def tuned_calls(result):
    return sum(next(iter(part.model.calls.values())) for part in result._parts)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """One batch of texts is all that it is shown."""
    app, folder = App(), tmp_path_factory.mktemp("program")
    result = hotlap.accelerate(app, lambda: app.classify(TEXTS), cache_dir=folder / "cache", **QUICK)
    return app, result, result.save(folder / "plans")


@pytest.fixture
def served(saved):
    app = App()
    return app, hotlap.accelerate(app, plans=saved[2])


def test_the_outermost_module_that_only_computes_is_tuned(saved):
    _, result, _ = saved
    report = result.report
    (part,) = report["parts"]
    assert part["name"] == "app.stages['main'].encoder" and part["calls"] == 1 and part["winner"]["status"] == "ok"
    assert report["speedup_interval"][0] > 1 and report["error"] <= 0.01 and report["reason"] is None
    assert 0 < report["outside_share"] < 1 and part["samples"]["held_out"] > 0
    assert part["name"] in repr(result) and "outside the models" in repr(result)
    documented = {key for names, _ in reference_rows("accelerate") for key in quoted(names)}
    assert set(json.loads(json.dumps(report, allow_nan=False))) == documented


@pytest.mark.parametrize("texts", [["w3"], ["w1 w2 " * 20, "w5"], TEXTS[:7]], ids=["alone", "long", "batch"])
def test_other_lengths_and_batches_take_the_tuned_model(saved, texts):
    app, result, _ = saved
    before = tuned_calls(result)
    with torch.no_grad():
        torch.testing.assert_close(app.scores(texts), App().scores(texts), rtol=1e-3, atol=1e-4)
    assert tuned_calls(result) == before + 1


def test_nothing_of_the_texts_is_saved(saved):
    assert not any(TEXTS[5].encode() in file.read_bytes() for file in saved[2].rglob("*") if file.is_file())


def test_plans_need_no_run_and_undo_restores(served):
    app, result = served
    assert type(app.encoder) is Encoder and result.report["parts"][0]["share"] > 0
    assert list(inspect.signature(app.encoder.forward).parameters) == ["ids", "attention_mask", "pooled"]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda text: app.classify([text])[0]["label"], TEXTS))
    assert answers == [row["label"] for row in App().classify(TEXTS)] and tuned_calls(result) > 0
    result.undo()
    result.undo()
    assert untouched(app.stages["main"])


def test_plans_for_other_weights_or_programs_are_refused(saved, tmp_path):
    other, rescaled = App(seed=1), App()
    rescaled.encoder.scale = 3.0
    for app, message in [(other, "weights"), (rescaled, "does not compute"), (App().encoder, "this program lacks")]:
        with pytest.raises(hotlap.InputError, match=message):
            hotlap.accelerate(app, plans=saved[2])
    assert untouched(other.stages["main"])
    with pytest.raises(hotlap.InputError, match="holds no plans"):
        hotlap.accelerate(other, plans=tmp_path)
    with pytest.raises(hotlap.InputError, match="leave out budget"):
        hotlap.accelerate(other, plans=saved[2], budget=5)


def test_a_second_acceleration_replaces_the_first_unless_it_fails(saved, served):
    app, first = served
    with pytest.raises(ZeroDivisionError):
        hotlap.accelerate(app, lambda: (app.classify(TEXTS), 1 / 0))
    assert hotlap.accelerate(app, lambda: 1).report["reason"]
    app.classify(TEXTS)
    assert tuned_calls(first) == 1
    second = hotlap.accelerate(app, lambda: app.classify(TEXTS), plans=saved[2])
    first.undo()
    app.classify(TEXTS)
    assert (tuned_calls(first), tuned_calls(second)) == (1, 2)
    second.undo()
    assert untouched(app.stages["main"])


CHANGES = {
    "in place": lambda encoder: encoder.head.bias.detach().add_(1),
    "through data": lambda encoder: encoder.head.weight.data.mul_(2),
    "one value": lambda encoder: encoder.table.weight.data[8, :1].fill_(9),
    "other data": lambda encoder: setattr(encoder.head.weight, "data", torch.ones(3, 16)),
    "state dict": lambda encoder: encoder.load_state_dict(App(seed=1).encoder.state_dict()),
    "parameter": lambda encoder: setattr(encoder.head, "bias", nn.Parameter(torch.ones(3))),
    "layer": lambda encoder: setattr(encoder, "head", App(seed=1).encoder.head),
    "attribute": lambda encoder: setattr(encoder, "scale", 5.0),
    "over the class's": lambda encoder: setattr(encoder, "_gain", 3.0),
    "set": lambda encoder: encoder.settings["head"].on.add("more"),
    "array": lambda encoder: encoder.settings["head"].shift.fill(2),
    "slot": lambda encoder: setattr(encoder.settings["head"].slotted, "gain", 4.0),
    "layer in a list": lambda encoder: encoder.spare[0].bias.detach().add_(1),
    "type": lambda encoder: [each.double() for each in (encoder, *encoder.spare)],
    "mode": lambda encoder: encoder.drop.train(),
    "inner hook": lambda encoder: encoder.head.register_forward_hook(lambda _, __, result: -result),
    "own hook": lambda encoder: encoder.register_forward_hook(lambda _, __, result: {"scores": -result["scores"]}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_module_gives_its_new_answers(served, change):
    results = []
    for app in (served[0], App()):
        app.classify(TEXTS)
        CHANGES[change](app.encoder)
        torch.manual_seed(0)
        with torch.no_grad():
            results.append(app.scores(TEXTS))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_a_return_to_eval_mode_is_fast_again(served):
    app, result = served
    app.encoder.train()
    app.classify(TEXTS)
    app.encoder.eval().to("cpu")
    app.classify(TEXTS)
    assert tuned_calls(result) == 1


def test_plans_wait_for_eval_mode(saved):
    app = App()
    app.encoder.train()
    result = hotlap.accelerate(app, plans=saved[2])
    assert app.classify(TEXTS) != app.classify(TEXTS) and tuned_calls(result) == 0
    app.encoder.eval()
    assert app.classify(TEXTS) == app.classify(TEXTS) and tuned_calls(result) == 2


def test_gradients_reach_the_weights(served):
    (app, result), plain = served, App()
    for each in (app, app, plain, plain):
        each.scores(TEXTS).square().sum().backward()
    assert tuned_calls(result) == 1 and not app.encoder(*app.features(TEXTS).values())["mean"].requires_grad
    loss = app.scores(TEXTS).sum()
    app.encoder.train()
    with pytest.raises(RuntimeError, match="has changed since its forward pass"):
        loss.backward()
    weights = ([*each.encoder.parameters(), *each.encoder.spare[0].parameters()] for each in (app, plain))
    for ours, theirs in zip(*weights, strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-2)
    assert app.encoder.table.weight.grad.any()


def test_other_calls_and_errors_are_the_modules_own(served):
    app, result = served
    ids, mask = app.features(TEXTS).values()
    with torch.no_grad():
        assert app.encoder(ids, mask, pooled=False)["scores"].shape == (*ids.shape, 3)
        with torch.autocast("cpu"):
            assert app.encoder(ids, mask)["scores"].dtype is torch.bfloat16
        assert tuned_calls(result) == 0
        with pytest.raises(IndexError):
            app.encoder(ids + 100, mask)


def test_copies_and_pickles_have_their_own_forward(served):
    file = io.BytesIO()
    torch.save(served[0], file)
    file.seek(0)
    for other in (copy.deepcopy(served[0]), torch.load(file, weights_only=False)):
        other.encoder.scale = 0.0
        assert (other.scores(TEXTS) == 1).all() and untouched(other.encoder)
    encoder = served[0].encoder
    for twin in (copy.copy(encoder), encoder._replicate_for_data_parallel()):
        twin.scale = 0.0
        assert (twin(*served[0].features(TEXTS).values())["scores"] == 1).all()
    assert not (served[0].scores(TEXTS) == 1).any()


def test_saving_replaces_only_an_earlier_save(served, tmp_path):
    folder = served[1].save(served[1].save(tmp_path / "plans"))
    (folder / "notes.txt").write_text("mine")
    for destination in (folder, tmp_path):
        with pytest.raises(hotlap.InputError):
            served[1].save(destination)
    assert (folder / "notes.txt").read_text() == "mine"
    (folder / "program.json").write_text((folder / "program.json").read_text().replace("encoder", "decoder"))
    with pytest.raises(hotlap.InputError, match="damaged"):
        hotlap.accelerate(App(), plans=folder)


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def left_alone(app, run, reason):
    report = hotlap.accelerate(app, run, **QUICK).report
    assert reason in report["reason"] and report["speedup"] == 1 and report["parts"] == []
    assert not isinstance(app, nn.Module) or untouched(app)


def test_programs_with_nothing_to_gain_say_why():
    x, layer, counting, norm = torch.randn(4, 8), nn.Linear(8, 8), Counting(8, 8), nn.BatchNorm1d(8)
    dropout = nn.Sequential(layer, nn.Dropout())
    left_alone({"no": "model"}, lambda: 1, "holds no torch.nn.Module")
    left_alone(layer, lambda: x, "called none")
    left_alone(layer, lambda: (time.sleep(0.2), layer(x)), "nothing to gain")
    left_alone(dropout, lambda: [dropout(x) for _ in range(50)], "random")
    left_alone(dropout[1], lambda: [torch.manual_seed(0), [dropout[1](x) for _ in range(500)]][1], "training mode")
    left_alone(counting, lambda: [counting(x) for _ in range(50)], "changes its own")
    left_alone(norm, lambda: [norm(x) for _ in range(50)], "eval()")
    left_alone(layer, lambda: [layer(x.clone().requires_grad_()) for _ in range(50)], "no_grad")


class Keeping(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.kept = {"maps": {}}

    def forward(self, x):
        self.kept["maps"]["last"] = super().forward(x)
        return self.kept["maps"]["last"]


class Opaque(torch.Tensor):
    """As quantised weights are: it has no memory of its own."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


def test_odd_modules_are_left_or_passed_by():
    x, keeping, holder = torch.randn(4, 8), Keeping(), nn.Linear(2, 2)
    left_alone(keeping, lambda: [keeping(x) for _ in range(50)], "changes its own")
    holder.weights = torch.Tensor._make_wrapper_subclass(Opaque, (4096, 4096))
    left_alone([holder, nn.LazyLinear(3), torch.jit.trace(nn.Linear(8, 2), x)], lambda: x, "called none")


class Prompted(nn.Linear):
    def forward(self, x, prompt):
        if not OPEN:
            raise ValueError(f"no open request for {prompt}")
        return super().forward(x)


OPEN = []


def test_an_error_does_not_bring_a_text_into_the_report():
    module = Prompted(8, 8).eval().requires_grad_(False)

    def run():
        OPEN.append(1)
        results = [module(torch.ones(1, 8), "Patient 7 has flu") for _ in range(50)]
        OPEN.clear()
        return results

    report = hotlap.accelerate(module, run, **QUICK).report
    assert "no open request" in report["reason"] and "Patient" not in json.dumps(report)


def test_bad_usage():
    layer = nn.Linear(2, 2)
    for run, message in [(None, "needs a function"), (torch.ones(2), "needs a function"), (lambda: None, "nothing")]:
        with pytest.raises(hotlap.InputError, match=message):
            hotlap.accelerate(layer, run)


def test_an_interruption_restores_the_program():
    app, runs = App(), iter(range(2))

    def run():
        if next(runs, None) is None:
            raise KeyboardInterrupt
        return app.classify(TEXTS)

    with pytest.raises(KeyboardInterrupt):
        hotlap.accelerate(app, run)
    assert untouched(app.stages["main"])


class Detector(nn.Module):
    """No graph can follow its branch, and its layer's hook wants to see every call."""

    def __init__(self):
        super().__init__()
        self.encoder = Encoder()

    def forward(self, ids, mask):
        scores = self.encoder(ids, mask)["scores"] + self.encoder(ids, mask, pooled=False)["scores"].mean(1)
        return scores if scores.sum().item() > 0 else -scores


@pytest.mark.slow
def test_each_kind_of_call_is_tuned_inside_a_module_that_cannot_be_exported():
    torch.manual_seed(0)
    detector = Detector().eval().requires_grad_(False)
    calls = [tuple(App().features([text]).values()) for text in TEXTS]
    expected = [detector(*call) for call in calls]
    result = hotlap.accelerate(detector, lambda: (detector(*call) for call in calls), **QUICK)
    assert [part["name"] for part in result.report["parts"]] == ["app.encoder"] * 2
    before = tuned_calls(result)
    torch.testing.assert_close([detector(*call) for call in calls], expected, rtol=1e-3, atol=1e-4)
    assert tuned_calls(result) == before + 2 * len(calls)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm GPU")
def test_a_program_on_a_gpu_stays_there(tmp_path, monkeypatch):
    monkeypatch.setattr("hotlap.backends.pytorch.proposals._compiled", lambda options, _: options)
    encoders = [App().encoder.cuda() for _ in range(2)]
    for encoder in encoders:
        encoder.spare = nn.ModuleList(encoder.spare).cuda().eval()
    batches = [(torch.randint(50, (4, 8), device="cuda"), torch.ones(4, 8, device="cuda")) for _ in range(24)]
    with torch.no_grad():
        expected = encoders[0](*batches[0])
        result = hotlap.accelerate(encoders[0], lambda: [encoders[0](*batch) for batch in batches], budget=120)
        again = hotlap.accelerate(encoders[1], plans=result.save(tmp_path / "plans"))
        for encoder in encoders:
            torch.testing.assert_close(encoder(*batches[0]), expected, rtol=0.01, atol=0.02)
            assert encoder.head.weight.is_cuda
    assert result.report["parts"][0]["device"].startswith("gpu") and tuned_calls(again) == 1

"""An untuned model on a device whose answers are wrong, or differ only as rounding makes them."""

import re

import numpy as np
import pytest
import toy
from hardware.machines import RTX
from toy import normal

import hotlap
from hotlap.backends.providers import session
from hotlap.backends.providers.compile_cache import setup_identity
from hotlap.backends.providers.configure import configure
from hotlap.backends.providers.selection import pairings_for
from hotlap.backends.providers.verdicts import remembered
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError, InputError
from hotlap.model.onnx_file import read_onnx
from hotlap.model.samples import feed_digest

WEIGHTS = {
    "w": normal(16, 16),
    "w16": normal(16, 16).astype(np.float16),
    "step": np.float32(0.05),
    "zero": np.int8(0),
    "k": [3],
}
SAMPLES = list(normal(12, 2, 16))


@pytest.fixture
def gpu(machine, vendor_runtime, monkeypatch):
    """Give the GPU a function from a call's inputs and an output's name and value to what it answers."""
    machine(RTX)
    vendor_runtime("CUDA")

    def install(answer):
        def session_run(opened, signature):
            def run(names, feed, options):
                return [answer(feed, *pair) for pair in zip(names, opened.run(names, feed, options), strict=True)]

            return run

        monkeypatch.setattr(session, "session_run", session_run)

    return install


def changing(name, change):
    return lambda _, output, value: change(value).astype(value.dtype) if output == name else value


def write(folder, outputs, body, **weights):
    text = f"(float[n, 16] x) => ({outputs}) {{ y = MatMul(x, w) {body} }}"
    used = {name: value for name, value in {**WEIGHTS, **weights}.items() if name in re.findall(r"\w+", body + " w")}
    return toy.write(folder / "m.onnx", text, **used)


def assert_refused(path, cause, samples=None):
    report = hotlap.load(path, samples).report
    assert report["device"] == "cpu" and cause in report["fallbacks"][0]["reason"]
    with pytest.raises(DeviceError, match=cause):
        hotlap.load(path, samples, device="gpu")


BRANCHES = {
    "ArgMax": ("int64[n, 1] z", "z = ArgMax<axis=1>(y)"),
    "TopK": ("int64[n, 3] z", "top, z = TopK(y, k)"),
    "TopK's values": ("float[n, 3] z", "z, at = TopK(y, k)"),
    "behind a choice": ("float[n, 1, 16] z", "at = ArgMax<axis=1>(y) z = Gather(w, at)"),
    "int8": ("float[n, 16] z", "q = QuantizeLinear(y, step, zero) z = DequantizeLinear(q, step, zero)"),
    "int8 output": ("int8[n, 16] z", "z = QuantizeLinear(y, step, zero)"),
    "fp16": ("float[n, 16] z", "h = Cast<to=10>(y) p = MatMul(h, w16) z = Cast<to=1>(p)"),
    "fp16 weight": ("float[n, 16] z", "f = Cast<to=1>(w16) z = MatMul(y, f)"),
}


@pytest.mark.parametrize("branch", BRANCHES)
def test_each_output_is_judged_by_what_feeds_it(gpu, tmp_path, branch):
    output, body = BRANCHES[branch]
    path = write(tmp_path, f"float[n, 16] y, {output}", body)
    gpu(changing("y", lambda y: y * 1.02))
    assert_refused(path, "'y' differs from the CPU by 0.02")
    for wrong in (lambda z: z * 0.5, np.zeros_like):
        gpu(changing("z", wrong))
        assert_refused(path, "'z' differs from the CPU")
    gpu(changing("z", lambda z: z[:0]))
    assert_refused(path, "'z' has shape")
    gpu(changing("z", lambda z: z * 0.97))
    if branch in ("TopK's values", "fp16 weight", "behind a choice"):
        assert_refused(path, "'z' differs from the CPU by 0.03")
    elif "int64" not in output:
        assert 0.01 < hotlap.load(path).report["error"] < 0.05


def test_a_near_tie_may_go_either_way_but_not_to_a_loser(gpu, tmp_path):
    w = np.ones((16, 16), np.float32) * np.float32([0, 0, 0, 1, 1.00001] + [0] * 11)
    body = "a = Abs(y) z = ArgMax<axis=1>(a) row = Gather(table, z)"
    path = write(tmp_path, "int64[n, 1] z, float[n, 1, 4] row", body, w=w, table=(table := normal(16, 4)))

    def choosing(index):
        return lambda _, name, value: np.full_like(value, index if name == "z" else table[index])

    gpu(choosing(9))
    assert_refused(path, "'z' differs from the CPU")
    gpu(choosing(3))
    assert hotlap.load(path).report["device"] == "gpu:0"


@pytest.mark.parametrize("sample", [1, 11])
def test_a_device_that_is_wrong_on_a_later_sample_is_refused(gpu, tmp_path, sample):
    gpu(lambda feed, _, value: value * (1.2 if np.array_equal(feed["x"], SAMPLES[sample]) else 1))
    assert_refused(write(tmp_path, "float[n, 16] y", ""), "on the samples", SAMPLES)


def test_a_verdict_of_an_earlier_release_is_not_trusted(gpu, tmp_path):
    path, choice = write(tmp_path, "float[n, 16] y", ""), DeviceRequest("gpu").choice
    pairing = next(each for each in pairings_for(choice) if each.provider.name == "cuda")
    setup = setup_identity(pairing.provider, configure(pairing, choice))
    identity = ["answer", read_onnx(path).digest, setup, feed_digest({"x": SAMPLES[0]})]
    for is_auto in (True, False):
        remembered(lambda: [identity, is_auto], choice, lambda: {"error": 0.0})  # noqa: B023 - used at once
    gpu(changing("y", np.zeros_like))
    assert_refused(path, "differs from the CPU", SAMPLES[:1])


UNCHECKABLE = {
    "refused": ("float[3, 16] z", "z = Reshape(y, rows)"),
    "empty": ("float[n, 16] y, int64[2, m] z", "found = Greater(y, high) z = NonZero(found)"),
}


@pytest.mark.parametrize("kind", UNCHECKABLE)
def test_without_inputs_to_check_it_on_auto_passes_it_over_and_a_named_one_is_checked_on_calls(gpu, tmp_path, kind):
    path, x = write(tmp_path, *UNCHECKABLE[kind], rows=[3, 16], high=np.float32(100)), normal(3, 16, scale=50)
    gpu(changing("z", lambda z: z * 2))
    assert "could not be checked" in hotlap.load(path).report["fallbacks"][0]["reason"]
    named = hotlap.load(path, device="gpu")
    for call in (x, x * 0):
        with pytest.raises(DeviceError, match="on this call, 'z' differs from the CPU"):
            named(call)
    gpu(changing("z", lambda z: z))
    np.testing.assert_allclose(
        hotlap.load(path, device="gpu").run(["z"], {"x": x})[0], toy.reference(path, [{"x": x}])[0][-1]
    )


def test_a_random_model_gets_a_device_only_by_name(gpu, tmp_path):
    path = write(tmp_path, "float[n, 16] z", "noise = RandomNormalLike(y) z = Add(y, noise)")
    assert "every output is random" in hotlap.load(path).report["fallbacks"][0]["reason"]
    report = hotlap.load(path, device="gpu").report
    assert report["error"] is None and "were not checked" in report["device_notes"][0]


def test_a_model_that_only_the_device_loads_says_how_to_use_it(gpu, model, monkeypatch):
    def refuse(*_):
        raise InputError("onnxruntime cannot load it.")

    monkeypatch.setattr("hotlap.backends.onnxruntime.build", refuse)
    with pytest.raises(InputError, match="name it with --provider cuda"):
        hotlap.load(model)
    assert hotlap.load(model, provider="cuda").report["error"] is None


def test_an_input_of_which_only_a_slice_is_looked_up_stays_on_the_device(gpu, tmp_path):
    text = """(int64[n, 2] ids) => (float[n, 1, 16] y) {
        first = Slice(ids, zero, one, one) e = Gather(w, first) y = MatMul(e, w) }"""
    loaded = hotlap.load(toy.write(tmp_path / "m.onnx", text, zero=[0], one=[1], w=WEIGHTS["w"]), device="gpu")
    loaded(np.array([[15, 1000]]))
    assert loaded.calls == {"cuda on gpu:0": 1, "ort default": 0}


COMPUTED = {
    "a shifted index": ("i = Add(ids, five) e = Gather(w, i)", [[10]], [[11]]),
    "a sliced index": ("i = Slice(ids, start, one, one) e = Gather(w, i)", [[15, 99]], [[16, 0]]),
    "a position": (
        "c = Cast<to=9>(ids) m = Cast<to=7>(c) i = CumSum(m, axis) e = Gather(w, i)",
        [[1] * 15],
        [[1] * 16],
    ),
    "a hash": ("h = Mul(ids, big) i = Mod(h, rows) e = Gather(w, i)", [[3]], [[50_001]]),
    "a NaN": ("f = Cast<to=1>(ids) l = Log(f) r = Relu(l) u = Unsqueeze(r, last) e = Mul(u, row)", [[3]], [[-1]]),
    "an index after a layer": (
        "f = Cast<to=1>(ids) m = MatMul(f, unit) i = Cast<to=7>(m) e = Gather(w, i)",
        [[15]],
        [[16]],
    ),
    "a NaN after a layer": (
        "f = Cast<to=1>(ids) m = MatMul(f, unit) l = Log(m) r = Relu(l) u = Unsqueeze(r, last) e = Mul(u, row)",
        [[3]],
        [[-1]],
    ),
}


@pytest.mark.parametrize("kind", COMPUTED)
def test_openvino_gets_no_call_that_it_would_answer_differently(tmp_path, kind):
    body, plain, odd = COMPUTED[kind]
    constants = {"five": 5, "start": [0], "one": [1], "axis": 1, "big": 100_003, "rows": 13, "last": [2]}
    text = f"(int64[n, t] ids) => (float[n, s, 16] y) {{ {body} y = MatMul(e, w) }}"
    path = toy.write(tmp_path / "m.onnx", text, w=WEIGHTS["w"], row=normal(16), unit=np.eye(1, dtype="f"), **constants)
    feeds = [{"ids": np.array(ids)} for ids in (plain, odd)]
    loaded = hotlap.load(path, feeds[:1], provider="openvino-native", device="cpu")
    np.testing.assert_allclose(loaded.run(None, feeds[0])[0], toy.reference(path, feeds[:1])[0][0], atol=1e-4)
    assert list(loaded.calls.values()) == [1, 0]
    for model in (loaded, hotlap.load(loaded.save(tmp_path / "m.lap"))):
        if kind.startswith(("a hash", "a NaN")):
            np.testing.assert_allclose(model.run(None, feeds[1])[0], toy.reference(path, feeds[1:])[0][0], atol=1e-4)
        else:
            with pytest.raises(InputError, match="out of data bounds"):
                model.run(None, feeds[1])


def test_openvino_gets_no_nan_to_lose(model):
    x = np.full((1, 16), np.nan, np.float32)
    assert np.isnan(hotlap.load(model, provider="openvino-native", device="cpu")(x)).all()

import numpy as np
import onnx
import pytest
import toy
from toy import normal

from hotlap.backends.recipe import Recipe
from hotlap.rewrites.job import NotApplicable

PLAIN = [{"name": "clean"}, {"name": "attention"}]
FUSED = [*PLAIN, {"name": "attention_op"}]
HEADS = """
    q3 = MatMul(x, wq) k3 = MatMul(memory, wk) v3 = MatMul(memory, wv)
    q4 = Reshape(q3, split) k4 = Reshape(k3, split) v4 = Reshape(v3, split)
    q = Transpose<perm=[0, 2, 1, 3]>(q4) k = Transpose<perm=[0, 2, 3, 1]>(k4) v = Transpose<perm=[0, 2, 1, 3]>(v4)"""
EAGER = "raw = MatMul(q, k) scores = Div(raw, two) masked = Add(mask, scores) p = Softmax<axis=3>(masked)"
SDPA = """qs = Mul(q, root) ks = Mul(k, root) scores = MatMul(qs, ks) masked = Add(scores, mask)
    weights = Softmax<axis=-1>(masked) bad = IsNaN(weights) p = Where(bad, zero, weights)"""


def attention(folder, middle, mask_shape="n, 1, 1, keys", opset=17, more_outputs=""):
    text = f"""(float[n, rows, 32] x, float[n, keys, 32] memory, float[{mask_shape}] mask)
        => (float[n, rows, 32] y {more_outputs}) {{ {HEADS} {middle}
        mixed = MatMul(p, v) back = Transpose<perm=[0, 2, 1, 3]>(mixed) y = Reshape(back, join) }}"""
    weights = {name: normal(32, 32, seed=seed, scale=0.2) for seed, name in enumerate(("wq", "wk", "wv"))}
    numbers = {"two": np.float32(2), "root": np.float32(0.6), "zero": np.float32(0)}
    path = toy.write(folder / "m.onnx", text, split=[0, 0, 4, 8], join=[0, 0, 32], **weights, **numbers)
    model = onnx.load(path)
    model.opset_import[0].version = opset
    onnx.save(model, path)
    return path


def call(n, rows, keys, mask_shape, hidden, hide_first_row=False):
    sizes = {"n": n, "rows": rows, "keys": keys, "1": 1, "4": 4}
    shape = [sizes[axis] for axis in mask_shape.split(", ")]
    mask = np.where(normal(*shape, seed=3) > 0.5, hidden, normal(*shape, seed=4)).astype(np.float32)
    mask[..., -1] = 0
    if hide_first_row:
        mask.reshape(-1, keys)[0] = hidden
    return {"x": normal(n, rows, 32, seed=1), "memory": normal(n, keys, 32, seed=2), "mask": mask}


def operators(path, steps, feed):
    made = path.parent / toy.rewriter(path, [feed]).make(steps)
    return [node.op_type for node in onnx.load(made, load_external_data=False).graph.node]


MASKS = ["n, 1, 1, keys", "n, 1, rows, keys", "n, 4, rows, keys", "rows, keys"]
LOWEST = np.finfo(np.float32).min
CASES = [
    pytest.param(backend, steps, middle, hidden, mask, id=f"{backend}-{steps[-1]['name']}-{form}-{mask}")
    for backend, steps in (("onnxruntime", PLAIN), ("openvino", PLAIN), ("onnxruntime", FUSED))
    for form, middle, hidden in (("eager", EAGER, LOWEST), ("sdpa", SDPA, -np.inf))
    # Zeroing hidden rows head by head has no place in the one operator.
    for mask in (MASKS[:2] if (form, steps) == ("sdpa", FUSED) else MASKS)
]


@pytest.mark.parametrize(("backend", "steps", "middle", "hidden", "mask_shape"), CASES)
def test_answers_stay_at_other_sizes_and_for_rows_wholly_hidden(tmp_path, backend, steps, middle, hidden, mask_shape):
    path, example = attention(tmp_path, middle, mask_shape), call(1, 5, 5, mask_shape, hidden)
    found = operators(path, steps, example)
    assert "IsNaN" not in found
    assert ("Attention" in found, "Softmax" in found) == (steps == FUSED, steps == PLAIN)
    run = toy.model_with(path, Recipe("", backend, rewrites=steps), [example])._router.start().run
    feeds = [example, call(3, 2, 7, mask_shape, hidden), call(2, 6, 3, mask_shape, hidden, hide_first_row=True)]
    for feed, expected in zip(feeds, toy.reference(path, feeds), strict=True):
        assert toy.error([expected], [run(["y"], feed, None)]) < 1e-5


def test_attention_from_before_opset_13_is_found(tmp_path):
    middle = EAGER.replace("masked = Add(mask, scores)", "m = Reshape(mask, dims) masked = Add(m, scores)")
    path = attention(tmp_path, f"dims = Shape(mask) {middle}", opset=11)
    assert "Attention" in operators(path, FUSED, call(1, 5, 5, "n, 1, 1, keys", -1e4))


def test_attention_whose_weights_are_returned_is_left_alone(tmp_path):
    path = attention(tmp_path, EAGER, more_outputs=", float[n, 4, rows, keys] p")
    with pytest.raises(NotApplicable):
        operators(path, PLAIN, call(1, 5, 5, "n, 1, 1, keys", -1e4))


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_a_row_all_minus_infinity_is_nan_as_in_the_source(tmp_path, backend):
    path, example = attention(tmp_path, EAGER), call(2, 5, 5, MASKS[0], -np.inf)
    recipe = Recipe("fused", backend, rewrites=FUSED if backend == "onnxruntime" else PLAIN)
    model, hidden = toy.limited(path, recipe, [example]), call(2, 5, 5, MASKS[0], -np.inf, hide_first_row=True)
    assert np.isnan(model.run(None, hidden)[0]).all((1, 2)).tolist() == [True, False]
    model.run(None, example)
    assert model.calls["fused"] == 1


@pytest.mark.parametrize("steps", [PLAIN, FUSED], ids=["plain", "fused"])
def test_attention_in_windows_is_right_beyond_the_one_window_of_the_samples(tmp_path, steps):
    text = f"""(float[1, rows, 32] x) => (float[1, rows, 32] y) {{ memory = Identity(x) {HEADS}
        scores = MatMul(q, k) p = Softmax<axis=3>(scores)
        mixed = MatMul(p, v) back = Transpose<perm=[0, 2, 1, 3]>(mixed) y = Reshape(back, join) }}"""
    weights = {name: normal(32, 32, seed=seed, scale=0.2) for seed, name in enumerate(("wq", "wk", "wv"))}
    path = toy.write(tmp_path / "m.onnx", text, split=[-1, 8, 4, 8], join=[1, -1, 32], **weights)
    run = toy.model_with(path, Recipe("", "onnxruntime", rewrites=steps), [{"x": normal(1, 8, 32)}])._router.start().run
    feed = {"x": normal(1, 24, 32)}
    assert toy.error(toy.reference(path, [feed]), [run(["y"], feed, None)]) < 1e-5

import numpy as np
import onnx
import openvino as ov
import pytest
import toy
from toy import normal

from hotlap.backends.recipe import Recipe
from hotlap.hardware.cpu import cpu_info
from hotlap.rewrites import half, int8, sensitivity
from hotlap.rewrites.int8.rounding import round_weights
from hotlap.rewrites.job import NotApplicable
from hotlap.rewrites.layers import READING

CLEAN = {"name": "clean"}
NARROW = not cpu_info().has_int8_dot_product


def fitted(dialect, **settings):
    return {"name": "int8", "dialect": dialect, "narrow": True, "default": "static", **settings}


def error_of(path, steps, feeds, backend="onnxruntime", **options):
    """Calibrated on the first half of the feeds, and measured on the second."""
    middle = len(feeds) // 2
    model = toy.model_with(path, Recipe("", backend, rewrites=steps, options=options), feeds[:middle])
    run, names = model._router.start().run, [spec.name for spec in model.get_outputs()]
    return toy.error(toy.reference(path, feeds[middle:]), [run(names, feed, None) for feed in feeds[middle:]])


@pytest.fixture
def outliers(tmp_path):
    """Two linear layers, whose input has two channels far larger than the rest, as transformers' do."""
    sizes = np.where(np.arange(64) < 2, 60, 1).astype(np.float32)
    text = """(float[1, rows, 64] x) => (float[1, rows, 32] y) {
        first = MatMul(x, w1) biased = Add(b1, first) h = Relu(biased) y = MatMul(h, w2) }"""
    path = toy.write(tmp_path / "m.onnx", text, w1=normal(64, 128) / sizes[:, None], b1=normal(128), w2=normal(128, 32))
    return path, [{"x": (normal(1, 40, 64, seed=seed) + 3) * sizes} for seed in range(40)]


@pytest.fixture
def convolutions(tmp_path):
    text = """(float[n, 3, 16, 16] x) => (float[n, 32, 8, 8] y) {
        stem = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(x, w1, b1) a = Relu(stem)
        wide = Conv<pads=[2, 2, 2, 2], dilations=[2, 2]>(a, w2) b = Relu(wide)
        depthwise = Conv<pads=[1, 1, 1, 1], group=32>(b, w3) y = Add(depthwise, a) }"""
    weights = {"w1": normal(32, 3, 3, 3), "w2": normal(32, 32, 3, 3, scale=0.06), "w3": normal(32, 1, 3, 3, scale=0.3)}
    return toy.write(tmp_path / "m.onnx", text, b1=normal(32), **weights), [
        {"x": normal(1, 3, 16, 16, seed=s)} for s in range(40)
    ]


@pytest.mark.parametrize("narrow", [True, False])
@pytest.mark.parametrize(
    ("dialect", "mode"),
    [
        ("onnxruntime", "static"),
        ("onnxruntime", "rows"),
        ("openvino", "static"),
        ("openvino", "rows"),
        ("openvino", "groups"),
    ],
)
def test_fitted_int8_is_close_where_uncalibrated_int8_is_not(outliers, dialect, mode, narrow):
    if NARROW and not narrow and mode != "groups":
        pytest.skip("full-range weights saturate on this CPU")
    path, feeds = outliers
    plain = error_of(path, [CLEAN, {"name": "int8_dynamic", "narrow": NARROW, "blocks": False}], feeds)
    ours = error_of(path, [CLEAN, fitted(dialect, default=mode, narrow=narrow)], feeds, dialect, group=32)
    assert 1e-4 < ours < min(0.015, plain / 3)


def test_the_form_for_cpus_with_a_dot_product_computes_the_same(outliers):
    path, feeds = outliers
    shop = toy.rewriter(path, feeds)
    built = shop.folder / shop.make([CLEAN, fitted("openvino", narrow=False)])
    # Unoptimised, ONNX Runtime works the pattern out in floats, so that nothing saturates on any CPU.
    assert 1e-4 < toy.error(toy.reference(path, feeds), toy.reference(built, feeds)) < 0.015


@pytest.mark.parametrize("residuals", [False, True])
def test_fitted_int8_convolutions(convolutions, residuals):
    path, feeds = convolutions
    assert 1e-4 < error_of(path, [CLEAN, fitted("openvino", residuals=residuals)], feeds, "openvino") < 0.03


def test_linear_layers_as_convolutions_compute_the_same(outliers):
    assert error_of(outliers[0], [CLEAN, {"name": "pointwise"}], outliers[1], "openvino") < 1e-5


@pytest.mark.parametrize("outputs", ["states, y", ", y"], ids=["all states", "last state"])
def test_int8_lstm(tmp_path, outputs):
    text = f"""(float[steps, 1, 15] x) => (float[2, 1, 32] y) {{
        {outputs} = LSTM<hidden_size=32, direction="bidirectional">(x, w, r) }}"""
    path = toy.write(tmp_path / "m.onnx", text, w=normal(2, 128, 15, scale=0.2), r=normal(2, 128, 32, scale=0.2))
    feeds = [{"x": normal(20, 1, 15, seed=seed)} for seed in range(32)]
    assert 1e-4 < error_of(path, [CLEAN, {"name": "int8_lstm", "narrow": NARROW, "calibrate": True}], feeds) < 0.025
    assert 1e-4 < error_of(path, [CLEAN, {"name": "int8_lstm", "narrow": NARROW, "calibrate": False}], feeds) < 0.05


def test_layers_kept_in_float_are_exact_and_named(outliers):
    path, feeds = outliers
    steps = [CLEAN, fitted("onnxruntime", modes={"first": "fp32", "y": "fp32"})]
    assert error_of(path, steps, feeds) < 1e-6
    shop, steps = toy.rewriter(path, feeds), [CLEAN, fitted("onnxruntime", modes={"y": "fp32"})]
    shop.make(steps)
    assert shop.remarks(steps)["layers"] == {"static": ["first"], "fp32": ["y"]}


def test_the_zeros_after_gelu_stay_exact(tmp_path):
    """Weights of one sign add up an error that every zero shares."""
    text = "(float[rows, 512] x) => (float[rows, 8] y) { h = Gelu(x) y = MatMul(h, w) }"
    path = toy.write(tmp_path / "m.onnx", text, opset=20, w=np.abs(normal(512, 8)))
    feeds = [{"x": normal(64, 512, seed=seed, scale=10) - 25} for seed in range(32)]
    assert error_of(path, [CLEAN, fitted("onnxruntime")], feeds) < 0.02


def test_neurons_that_calibration_left_quiet_may_still_fire(tmp_path):
    text = "(float[rows, 128] x) => (float[rows, 32] y) { h = Relu(x) y = MatMul(h, w) }"
    path, quiet = toy.write(tmp_path / "m.onnx", text, w=normal(128, 32)), np.arange(128) % 4 == 0
    calibration = [{"x": normal(40, 128, seed=seed) - np.float32(10) * quiet} for seed in range(16)]
    loud = [{"x": normal(40, 128, seed=seed) + np.float32(10) * quiet} for seed in range(16)]
    assert error_of(path, [CLEAN, fitted("onnxruntime")], calibration + loud) < 0.02


def test_stock_int8_builds_and_runs(convolutions):
    path, feeds = convolutions
    assert 1e-4 < error_of(path, [CLEAN, {"name": "ort_static", "narrow": NARROW}], feeds) < 0.2


def test_int8_weights_stay_compressed_inside_openvino(tmp_path):
    """If OpenVINO did not know the pattern, it would expand them to floats, and the answers would not show it."""
    path, steps = toy.mlp(tmp_path / "m.onnx", 256), [CLEAN, {"name": "int8_weights"}]
    feeds = [{"x": normal(4, 32, seed=seed)} for seed in range(8)]
    assert 1e-4 < error_of(path, steps, feeds, "openvino", group=32) < 0.02
    shop = toy.rewriter(path, [])
    compiled = ov.Core().compile_model(shop.folder / shop.make(steps), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    kernels = compiled.get_runtime_model().get_ops()
    products = [each for each in kernels if each.get_rt_info()["layerType"].astype(str) == "FullyConnected"]
    assert [each.get_input_element_type(1) for each in products] == [ov.Type.u8] * 2


def test_rounding_beats_nearest_and_never_saturates_a_pair():
    weights, inputs = normal(64, 32), normal(2000, 16) @ normal(16, 64) + normal(2000, 64, scale=0.3)
    partners, errors = np.arange(64) ^ 1, []
    for covariances in ([], [np.cov(inputs.T)]):
        codes, scale = round_weights(weights, [slice(0, 64)], covariances, partners)
        assert np.abs(codes.astype(int) + codes[partners]).max() <= 128 < 2 * np.abs(codes.astype(int)).max()
        errors.append(np.linalg.norm(inputs @ (codes * scale - weights)))
    assert errors[1] < 0.75 * errors[0]


def test_sensitivity_finds_the_layer_that_matters(tmp_path):
    text = """(float[n, 32] x) => (float[n, 32] y) {
        loud = MatMul(x, w1) t = Tanh(x) quiet = MatMul(t, w2) small = Mul(quiet, k) y = Add(loud, small) }"""
    path = toy.write(tmp_path / "m.onnx", text, w1=normal(32, 32), w2=normal(32, 32, seed=1), k=np.float32(0.01))
    feeds = [{"x": normal(50, 32, seed=seed)} for seed in range(16)]
    for name, forms in (("static", lambda job: int8.forms(job, True)), ("half", lambda job: half.forms(job, "bf16"))):
        (tmp_path / name).mkdir()
        job = toy.rewriter(path, feeds).job([CLEAN], tmp_path / name)
        found = {unit.name: unit.squared_errors[name] for unit in sensitivity.measure(job, forms(job), 10)}
        assert found["loud"] > 1000 * found["quiet"] > 0
        if name == "static":
            assert sum(found.values()) ** 0.5 == pytest.approx(
                error_of(path, [CLEAN, fitted("onnxruntime")], feeds * 2), rel=0.2
            )


def test_nothing_lossy_feeds_a_shape_or_a_random_output(tmp_path):
    text = """(float[n, 32] x) => (int64[2, m] where, float[n, 32] noisy, float[n, 32] plain) {
        a = MatMul(x, w1) r = Relu(a) where = NonZero(r)
        t = Tanh(x) b = MatMul(t, w2) noise = RandomUniformLike(b) noisy = Add(b, noise)
        s = Sigmoid(x) plain = MatMul(s, w3) }"""
    path = toy.write(tmp_path / "m.onnx", text, **{f"w{k}": normal(32, 32, seed=k) for k in (1, 2, 3)})
    shop = toy.rewriter(path, [{"x": normal(8, 32, seed=seed)} for seed in range(8)])
    for step in (fitted("onnxruntime"), {"name": "int8_dynamic", "narrow": NARROW, "blocks": False}):
        graph = onnx.load(shop.folder / shop.make([CLEAN, step])).graph
        assert {node.name for node in graph.node if node.op_type == "MatMul"} == {"a", "b"}


def test_fp16_keeps_overflowing_nodes_in_fp32(tmp_path):
    text = """(float[1, 8] x) => (float[1, 8] y) {
        square = Mul(x, x) mean = ReduceMean(square) root = Sqrt(mean) y = Div(x, root) }"""
    shop = toy.rewriter(toy.write(tmp_path / "m.onnx", text), [{"x": np.full((1, 8), 800, np.float32)}])
    model = ov.Core().read_model(shop.folder / shop.make([{"name": "half", "precision": "f16"}]))
    marked = {
        op.get_type_name()
        for op in model.get_ops()
        if any("Precision" in k or "precise" in k for k in op.get_rt_info())
    }
    assert {"Multiply", "ReduceMean", "Sqrt"} <= marked and "Divide" not in marked


def test_denormal_weights_become_zero(tmp_path):
    weights = np.float32([1e-40, 1, -1e-42, 2] * 8)
    path = toy.write(tmp_path / "m.onnx", "(float[32] x) => (float[32] y) { y = Mul(x, w) }", w=weights)
    model = toy.model_with(path, Recipe("", "onnxruntime", rewrites=[{"name": "denormals"}]))
    assert model(np.ones(32)).tolist() == [0, 1, 0, 2] * 8


def test_dropping_rows_and_padding_changes_no_answer(tmp_path):
    path = toy.first_token(tmp_path / "m.onnx", 32)
    survey = toy.rewriter(path, toy.calls(toy.sentences(8))).survey()
    assert [step["name"] for step in survey.exact_rewrites] == ["clean", "hoist", "trim"]
    assert survey.work["linear"] == (1 + READING) * (2 * 32 * 128 + 32 * 8)  # one row's worth
    awkward = toy.sentences(4, tokens=20, seed=1)
    awkward["mask"][0], awkward["mask"][1], awkward["mask"][2] = 1, 0, awkward["mask"][2, ::-1]
    feeds = [*toy.calls(toy.sentences(6)), *toy.calls(awkward), awkward, toy.sentences(3)]
    assert error_of(path, survey.exact_rewrites, feeds) < 1e-5


@pytest.mark.parametrize(
    "output", ["y = ReduceMean<axes=[1]>(e)", "y = Mul(e, m3)"], ids=["sees padding", "has tokens"]
)
def test_padding_stays_where_it_matters(tmp_path, output):
    text = f"""(int64[b, t] ids, int64[b, t] mask) => (float[b, k, 4] y) {{
        e = Gather(table, ids) m = Cast<to=1>(mask) m3 = Unsqueeze(m, last) {output} }}"""
    path = toy.write(tmp_path / "m.onnx", text, table=normal(50, 4), last=[-1])
    with pytest.raises(NotApplicable):
        toy.rewriter(path, toy.calls(toy.sentences(4))).make([{"name": "trim"}])


@pytest.mark.parametrize("axis", ["t", "u"])
def test_one_sequences_mask_never_cuts_another(tmp_path, axis):
    text = f"""(float[b, t] doc_mask, float[b, {axis}] query_mask) => (float[b, 1] y) {{
        d = ReduceSum(doc_mask, one) q = ReduceSum(query_mask, one) y = Mul(d, q) }}"""
    path = toy.write(tmp_path / "m.onnx", text, one=[1])

    def feed(doc, query):
        return {"doc_mask": np.float32([np.arange(64) < doc]), "query_mask": np.float32([np.arange(64) < query])}

    assert error_of(path, [{"name": "trim"}], [feed(30, 10), feed(20, 5), feed(4, 50), feed(9, 9)]) == 0


def test_a_layer_that_no_data_reaches_stays_in_float(tmp_path):
    text = """(float[n, 6, 64] x) => (float[n, 6, 64] y) {
        size = Shape(x) ones = ConstantOfShape<value=float[1] {1}>(size) queries = MatMul(ones, w1)
        keys = MatMul(x, w2) y = Add(queries, keys) }"""
    path = toy.write(tmp_path / "m.onnx", text, w1=normal(64, 64), w2=normal(64, 64, seed=1))
    shop, steps = toy.rewriter(path, [{"x": normal(1, 6, 64, seed=s)} for s in range(20)]), [CLEAN, fitted("openvino")]
    fixed = ov.Core().read_model(str(tmp_path / shop.make(steps)))
    assert shop.remarks(steps)["layers"] == {"static": ["keys"]}
    fixed.reshape([1, 6, 64])
    assert ov.compile_model(fixed, "CPU")(normal(1, 6, 64))[0].shape == (1, 6, 64)


@pytest.mark.skipif("bf16" not in cpu_info().half_precisions, reason="needs a CPU with bf16")
def test_a_linear_layer_kept_from_bf16_does_run_in_fp32(tmp_path):
    path = toy.write(
        tmp_path / "m.onnx", "(float[8, 256] x) => (float[8, 256] y) { y = MatMul(x, w) }", w=normal(256, 256)
    )
    feeds, half = [{"x": normal(8, 256, seed=seed)} for seed in range(2)], {"name": "half", "precision": "bf16"}
    errors = [
        error_of(path, [CLEAN, step], feeds, "openvino", precision="bf16")
        for step in (half, half | {"modes": {"y": "fp32"}})
    ]
    assert errors[1] < errors[0] / 100


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("reset", "rest"), [(0, ""), (1, ", b, , h0")])
def test_a_gru_runs_in_int8(tmp_path, direction, reset, rest):
    ways = 1 + (direction == "bidirectional")
    text = f"""(float[t, n, 24] x) => (float[] y, float[] last) {{
        y, last = GRU<hidden_size=32, direction="{direction}", linear_before_reset={reset}>(x, w, r{rest}) }}"""
    weights = {"w": normal(ways, 96, 24, scale=0.2), "r": normal(ways, 96, 32, scale=0.2), "b": normal(ways, 192)}
    path, feed = toy.write(tmp_path / "m.onnx", text, h0=normal(ways, 2, 32), **weights), {"x": normal(7, 2, 24)}
    recipe = Recipe("", "onnxruntime", rewrites=[CLEAN, {"name": "int8_dynamic", "narrow": NARROW, "blocks": True}])
    pairs = zip(toy.reference(path, [feed])[0], toy.model_with(path, recipe, [feed]).run(None, feed), strict=True)
    for want, got in pairs:
        assert want.shape == got.shape and 1e-4 < toy.error([[want]], [[got]]) < 0.02


def test_a_float16_model_is_widened_and_then_quantised(tmp_path):
    text = "(float16[n, 32] x) => (float16[n, 32] y) { a = MatMul(x, w) t = Tanh(a) y = MatMul(t, w) }"
    path = toy.write(tmp_path / "m.onnx", text, w=normal(32, 32, scale=0.2).astype(np.float16))
    feeds = [{"x": normal(4, 32, seed=seed).astype(np.float16)} for seed in range(20)]
    survey = toy.rewriter(path, feeds).survey()
    assert survey.share("linear") == 1 and {"name": "widen"} not in survey.portable_rewrites
    assert (
        error_of(path, survey.exact_rewrites, feeds)
        < 1e-3
        < error_of(path, [*survey.exact_rewrites, fitted("onnxruntime")], feeds)
        < 0.05
    )

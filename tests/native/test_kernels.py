"""Every kernel on every instruction set, at odd sizes and extreme values, with each tensor against a guard page."""

import math

import numpy as np
import pytest

SIZES = [1, 2, 3, 7, 16, 17, 31, 33, 48, 64, 65, 100, 129]
ERRORS = {"fp32": 2e-6, "int16": 6e-4, "int8": 0.03}
LINEAR = "(float[b, n, K] x) => (float[b, n, N] y) { y = MatMul(x, w) }"
SPECIAL = np.float32(
    [0, -0.0, 1e-30, -1e-4, 0.3, -0.9, 2.5, -3.95, 9.5, -30, 87, -100, 1e6, -3e38, np.inf, -np.inf, np.nan]
)


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("precision", ERRORS)
def test_products_of_any_size(everywhere, precision):
    text = """(float[b, n, K] x, float[b, n, N] skip) => (float[b, n, N] y) {
        p = MatMul(x, w) biased = Add(p, bias) bent = Relu(biased) y = Add(bent, skip) }"""
    for rng in everywhere.cases(6):
        width, columns = rng.choice([*SIZES[5:], 1601]), rng.choice(SIZES if precision == "fp32" else SIZES[6:])
        w, bias = normal(rng, width, columns), normal(rng, columns)
        shapes = [(1, 1), (1, rng.integers(2, 13)), (3, rng.integers(1, 9)), (2, 211)]
        feeds = [{"x": normal(rng, *shape, width), "skip": normal(rng, *shape, columns)} for shape in shapes]
        expected = [[np.maximum(feed["x"].astype(float) @ w + bias, 0) + feed["skip"]] for feed in feeds]
        narrow = bool(rng.integers(2))
        path = everywhere.write(text, w=w, bias=bias)
        everywhere.check(path, feeds, precision, 3 * ERRORS[precision], expected, samples=feeds, is_narrow=narrow)
        assert width < 24 or everywhere.labels[-1].endswith(f"{precision} product")


@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_no_sum_overflows(everywhere, precision):
    """Rows parallel to a column give the largest sums that there can be."""
    (rng,) = everywhere.cases(1)
    w = np.sign(normal(rng, 4096, 32))
    w[:, 0], w[:, 1], w[:, 2] = 1, -1, np.arange(4096) < 2
    feeds = [{"x": np.float32([[*w.T, *-w.T]])}]
    # Equal values all round the same way: in int16 by up to half of 46,330 / 64 steps, on both sides of the product.
    within = 64 / 46_330 if precision == "int16" else ERRORS[precision]
    everywhere.check(everywhere.write(LINEAR, w=w), feeds, precision, within, is_narrow=False)


def test_each_row_has_its_own_scale(everywhere):
    (rng,) = everywhere.cases(1)
    w, x = normal(rng, 70, 40), normal(rng, 1, 9, 70)
    x *= np.float32([1, 0, 1e-30, 1e-20, 1e-8, 1e8, 1e20, 1e36, np.nan])[:, None]
    x[0, 8, 1:] = 1
    ((y,),) = everywhere.run(everywhere.write(LINEAR, w=w), [{"x": x}], "int16")
    for got, want in zip(y[0, :8], x[0].astype(float) @ w, strict=False):
        assert np.linalg.norm(got - want) <= ERRORS["int16"] * np.linalg.norm(want)
    assert np.isnan(y[0, 8]).all()


@pytest.mark.parametrize("precision", ERRORS)
def test_what_is_not_finite_is_as_in_the_source_or_is_handed_on(everywhere, precision):
    (rng,) = everywhere.cases(1)
    path, plain = everywhere.write(LINEAR, w=normal(rng, 70, 40)), {"x": normal(rng, 1, 30, 70)}
    nan, infinite = (
        {"x": np.where(np.arange(2100).reshape(1, 30, 70) == 69, value, plain["x"])} for value in SPECIAL[:-3:-1]
    )
    everywhere.check(path, [plain, nan, *[infinite] * (precision == "fp32")], precision, ERRORS[precision])
    assert precision == "fp32" or everywhere.run(path, [plain, infinite], precision)[1] is None


def test_an_empty_tensor_is_handed_on(here):
    feeds = [{"x": np.ones(shape, np.float32)} for shape in ((1, 1, 4), (0, 1, 4), (1, 0, 4), (1, 1, 5))]
    assert here.run(here.write(LINEAR, w=np.ones((4, 4), np.float32)), feeds)[1:] == [None] * 3


def test_functions_at_every_magnitude(everywhere):
    erf = np.vectorize(math.erf)
    functions = {"Exp": np.exp, "Tanh": np.tanh, "Erf": erf, "Sigmoid": lambda x: 1 / (1 + np.exp(-x)), "Sqrt": np.sqrt}
    functions |= {"Relu": lambda x: np.maximum(x, 0), "Floor": np.floor, "Neg": np.negative}
    functions |= {"Log": np.log, "Softplus": lambda x: np.logaddexp(x, 0)}
    outputs, nodes = ", ".join(f"float[n] {op}_" for op in functions), " ".join(f"{op}_ = {op}(x)" for op in functions)
    x = np.concatenate([SPECIAL, np.linspace(-12, 12, 2001, dtype=np.float32)])
    (actual,) = everywhere.run(everywhere.write(f"(float[n] x) => ({outputs}) {{ {nodes} }}"), [{"x": x}])
    with np.errstate(all="ignore"):
        for (op, function), got in zip(functions.items(), actual, strict=True):
            want = function(x.astype(float)).astype(np.float32)
            np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-37, err_msg=op)
    assert {*np.abs(actual[1][np.abs(x) > 9.4]), *np.abs(actual[2][np.abs(x) > 4.01])} == {1}


@pytest.mark.parametrize("precision", ["fp32", "int16"])
def test_gelu_of_a_large_negative_number_is_zero(everywhere, precision):
    path = everywhere.write(
        LINEAR.replace("y = MatMul(x, w)", "p = MatMul(x, w) y = Gelu(p)"), 20, w=np.eye(32, dtype="f")
    )
    assert not everywhere.run(path, [{"x": np.full((1, 1, 32), -1e6, np.float32)}], precision)[0][0].any()


def test_broadcasts_and_strides(everywhere):
    text = """(float[A, B, C] x, float[D, E, F] z, int64[G] k) => (float[a, b, c] y, bool[a, b, c] flags) {
        t = Transpose<perm=[ORDER]>(x) s = Slice(t, start, end, axis, step) f = Cast<to=1>(k)
        big = Greater(s, z) m = Max(s, z) y = Where(big, f, m) flags = Not(big) }"""
    for rng in everywhere.cases(8):
        order, shape, step = rng.permutation(3), rng.choice(SIZES[:8], 3), rng.choice([1, 2, -1])
        ends = {"start": [-1], "end": [-1000]} if step < 0 else {"start": [0], "end": [1000]}
        path = everywhere.write(text.replace("ORDER", ", ".join(map(str, order))), axis=[2], step=[step], **ends)
        x = rng.choice(SPECIAL, shape)
        whole = x.transpose(order)[..., ::step].shape
        z = rng.choice(SPECIAL, [size if rng.integers(2) else 1 for size in whole])
        everywhere.check(path, [{"x": x, "z": z, "k": rng.integers(-(2**40), 2**40, whole[-1])}], within=0)


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2", "Softmax"])
def test_reductions_along_any_axis(everywhere, op):
    for rng in everywhere.cases(6):
        axis, order = rng.integers(-3, 3), ", ".join(map(str, rng.permutation(3)))
        node = f"Softmax<axis={axis}>(t)" if op == "Softmax" else f"{op}(t, axes)"
        text = f"(float[A, B, C] x) => (float[a, b, c] y) {{ t = Transpose<perm=[{order}]>(x) y = {node} }}"
        feeds = [{"x": normal(rng, *rng.choice(SIZES, 3)) * 3 + 1} for _ in range(3)]
        everywhere.check(everywhere.write(text, axes=[axis]), feeds)


def test_a_norm_keeps_its_digits_far_from_zero(everywhere):
    (rng,) = everywhere.cases(1)
    text = "(float[n, 100] x) => (float[n, 100] y) { y = LayerNormalization(x, scale, bias) }"
    x, scale, bias = normal(rng, 5, 100) + 300, normal(rng, 100), normal(rng, 100)
    x[3, 7], x[4, 9] = np.nan, np.inf
    with np.errstate(all="ignore"):
        centred = x - x.mean(1, float, keepdims=True)
        expected = centred / np.sqrt((centred**2).mean(1, keepdims=True) + 1e-5) * scale + bias
    everywhere.check(everywhere.write(text, scale=scale, bias=bias), [{"x": x}], within=1e-4, expected=[[expected]])


@pytest.mark.parametrize("kind", ["int32", "int64"])
def test_lookups(everywhere, kind):
    text = f"(float[2, R, W] table, {kind}[n] ids) => (float[2, n, W] y) {{ y = Gather<axis=1>(table, ids) }}"
    path, feeds = everywhere.write(text), []
    for rng in everywhere.cases(6):
        rows, width, count = rng.choice(SIZES, 3)
        feeds.append({"table": normal(rng, 2, rows, width), "ids": rng.integers(-rows, rows, count).astype(kind)})
    everywhere.check(path, feeds, within=0)
    outside = [{**feeds[-1], "ids": np.array([0, index], kind)} for index in (rows, -rows - 1, np.iinfo(kind).min)]
    assert everywhere.run(path, [feeds[0], *outside])[1:] == [None] * 3


def test_joining_and_splitting(everywhere):
    text = """(float[A, B, C] x, float[a, b, c] z) => (float[d, e, f] y, float[g, h, i] last) {
        j = Concat<axis=AXIS>(x, z, x) y, last = Split<axis=AXIS, num_outputs=2>(j) }"""
    for rng in everywhere.cases(6):
        axis, shape = rng.integers(3), rng.choice(SIZES[:6], 3)
        other = [1 if at == axis else size for at, size in enumerate(shape)]
        feeds = [{"x": normal(rng, *shape), "z": normal(rng, *other)}]
        everywhere.check(everywhere.write(text.replace("AXIS", str(axis))), feeds, within=0)


def test_a_cast_that_cpus_differ_on_is_handed_on(everywhere):
    path = everywhere.write("(float[n] x) => (int32[n] y) { y = Cast<to=6>(x) }")
    results = everywhere.run(path, [{"x": np.float32([-2.7, 2.7, last])} for last in (2e9, 3e9, np.nan)])
    assert results[0][0].tolist() == [-2, 2, 2_000_000_000] and results[1:] == [None, None]


ATTENTION = """(float[b, h, q, d] query, float[b, h, d, k] key, float[b, h, k, v] value, float[B, H, Q, K] mask)
    => (float[b, h, q, v] y) {
    product = MatMul(query, key) scaled = Div(product, root) scores = Add(scaled, mask) weights = Softmax(scores)
    GUARD y = MatMul(kept, value) }"""
PLAIN, ZEROING = "", "stray = IsNaN(weights) kept = Where(stray, zero, weights)"


def attention(bench, guard=PLAIN):
    text = ATTENTION.replace("GUARD", guard).replace("kept", "kept" if guard else "weights")
    return bench.write(text, root=np.float32(4), zero=np.float32(0))


def heads(rng, batch, count, queries, keys, width, value_width, mask):
    shapes = {"query": (queries, width), "key": (width, keys), "value": (keys, value_width)}
    return {**{name: normal(rng, batch, count, *shape) for name, shape in shapes.items()}, "mask": np.float32(mask)}


@pytest.mark.parametrize("precision", ["fp32", "int16"])
def test_attention_of_any_size(everywhere, precision):
    feeds = []
    for rng in everywhere.cases(6):
        queries, keys = rng.choice([97, 128, 257] if precision == "int16" else [*SIZES, 257], 2)
        shape = [rng.choice([1, size]) for size in (2, 3, queries)]
        mask = np.where(rng.random((*shape, keys)) < 0.3, rng.choice([-np.inf, -3e38, -1e4]), normal(rng, *shape, keys))
        mask[..., rng.integers(keys)] = 0
        feeds.append(heads(rng, 2, 3, queries, keys, *rng.choice([1, 5, 16, 33, 64, 256], 2), mask))
    everywhere.check(attention(everywhere), feeds, precision, 4 * ERRORS[precision])
    assert everywhere.labels[-1].endswith("attention")


@pytest.mark.parametrize("precision", ["fp32", "int16"])
@pytest.mark.parametrize("guard", [PLAIN, ZEROING], ids=["plain", "zeroing"])
def test_attention_that_sees_nothing_or_a_nan(everywhere, precision, guard):
    (rng,) = everywhere.cases(1)
    mask = np.zeros((3, 1, 1, 131))
    mask[0], mask[1], mask[2, ..., 100:] = -np.inf, np.finfo(np.float32).min, -np.inf
    feed, path = heads(rng, 3, 1, 100, 131, 16, 16, mask), attention(everywhere, guard)
    everywhere.check(path, [feed], precision, 4 * ERRORS[precision])
    feed["value"][2, 0, 130, 0] = np.nan  # hidden, but 0 times NaN is NaN
    assert everywhere.run(path, [feed], precision) == [None]


def test_convolutions_along_one_axis_and_patches(everywhere):
    for rng in everywhere.cases(6):
        channels, columns, span, stride = *rng.choice(SIZES[:8], 2), *rng.integers(1, 5, 2)
        pads = ", ".join(map(str, rng.integers(0, 3, 2)))
        text = f"(float[b, c, n] x) => (float[b, o, m] y) {{ y = Conv<strides=[{stride}], pads=[{pads}]>(x, w, bias) }}"
        path = everywhere.write(text, w=normal(rng, columns, channels, span), bias=normal(rng, columns))
        everywhere.check(path, [{"x": normal(rng, batch, channels, rng.integers(span, 40))} for batch in (1, 3)])
    text = "(float[b, 3, h, v] x) => (float[b, 40, m, n] y) { y = Conv<strides=[4, 3]>(x, w) }"
    everywhere.check(
        everywhere.write(text, w=normal(rng, 40, 3, 4, 3)), [{"x": normal(rng, 2, 3, 13, 11)}], "int16", 1e-3
    )


CELLS = {
    "LSTM": ("LSTM", 4, ""),
    "GRU": ("GRU", 3, ", linear_before_reset=1"),
    "GRU, reset first": ("GRU", 3, ""),
    "RNN": ("RNN", 1, ""),
}


@pytest.mark.parametrize(
    ("cell", "precision"), [*((cell, "fp32") for cell in CELLS), ("LSTM", "int8"), ("GRU", "int16")]
)
def test_recurrent_layers(everywhere, cell, precision):
    op, gates, settings = CELLS[cell]
    for number, rng in enumerate(everywhere.cases(4)):
        direction, hidden, width = ["bidirectional", "forward", "reverse"][number % 3], rng.choice(SIZES[3:]), 33
        count, has_lengths = 1 + (direction == "bidirectional"), precision == "fp32" and number % 2 == 0
        states = ["h", "c"][: 1 + (op == "LSTM")]
        inputs = "float[t, b, 33] x, " + ", ".join(f"float[d, b, H] {name}0" for name in states)
        outputs = "float[t, d, b, H] y, " + ", ".join(f"float[d, b, H] {name}" for name in states)
        given = ", ".join(["x, w, r, bias", "lengths" if has_lengths else '""', *(f"{name}0" for name in states)])
        node = f'y, {", ".join(states)} = {op}<hidden_size={hidden}, direction="{direction}"{settings}>({given})'
        shapes = {"w": (gates * hidden, width), "r": (gates * hidden, hidden), "bias": (2 * gates * hidden,)}
        weights = {name: normal(rng, count, *shape) / np.float32(hidden**0.5 + 3) for name, shape in shapes.items()}
        path = everywhere.write(
            f"({inputs}{', int32[b] lengths' * has_lengths}) => ({outputs}) {{ {node} }}", **weights
        )
        feeds = []
        for steps, batch in ((1, 1), (6, 1), (5, 7)):
            feed = {
                "x": normal(rng, steps, batch, width),
                **{f"{x}0": normal(rng, count, batch, hidden) for x in states},
            }
            feeds.append(feed | ({"lengths": rng.integers(1, steps + 1, batch, np.int32)} if has_lengths else {}))
        everywhere.check(path, feeds, precision, 5 * ERRORS[precision])
        assert everywhere.remarks.get("layers", {precision: 0}).keys() == {precision}
    feeds[-1]["x"][0, 0, 0] = np.nan
    assert everywhere.run(path, feeds[-2:], precision)[1] is None

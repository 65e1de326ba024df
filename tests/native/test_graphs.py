"""What the front end makes of whole graphs: fusion, the parts left to ONNX Runtime, and the rows that are skipped."""

from unittest import mock

import numpy as np
import onnx
import pytest
import toy
from toy import normal

from hotlap.rewrites.job import NotApplicable

ENCODER = """(INPUT, int64[b, t] mask) => (OUTPUT) {
    EMBED normed = LayerNormalization<epsilon=1e-12>(e, gamma)
    q = MatMul(normed, wq) k = MatMul(normed, wk) v = MatMul(normed, wv)
    q4 = Reshape(q, heads) k4 = Reshape(k, heads) v4 = Reshape(v, heads)
    qt = Transpose<perm=[0, 2, 1, 3]>(q4) kt = Transpose<perm=[0, 2, 3, 1]>(k4) vt = Transpose<perm=[0, 2, 1, 3]>(v4)
    shown = Cast<to=1>(mask) hidden = Sub(one, shown) big = Mul(hidden, depth) added = Unsqueeze(big, middle)
    product = MatMul(qt, kt) scores = Add(product, added) weights = Softmax(scores) mixed = MatMul(weights, vt)
    back = Transpose<perm=[0, 2, 1, 3]>(mixed) joined = Reshape(back, flat) sum = Add(joined, e)
    up = MatMul(sum, wu) h = Tanh(up) END }"""
IDS, FLOATS = ("int64[b, t] x", "e = Gather(table, x)"), ("float[b, t, 32] x", "e = Identity(x)")
ENDS = {
    "pooled": ("float[b, 32] y", "m = Unsqueeze(shown, last) kept = Mul(h, m) y = ReduceSum<keepdims=0>(kept, tokens)"),
    "first": ("float[b, 32] y", "y = Gather<axis=1>(h, zero)"),
    "last": ("float[b, 32] y", "y = Gather<axis=1>(h, minus)"),
    "by head": (
        "float[b, 32] y",
        """wide = Concat<axis=2>(h, h) half, rest = Split<axis=2, num_outputs=2>(wide) parts = Reshape(half, heads)
        each = MatMul(parts, wh) z = Reshape(each, flat) y = Gather<axis=1>(z, zero)""",
    ),
    "mean": ("float[b, 32] y", "y = ReduceMean<keepdims=0>(h, tokens)"),
    "all": ("float[b, t, 32] y", "y = Identity(h)"),
}
MASKS = [
    [1] * 9,
    [1] * 4 + [0] * 5,
    [1] + [0] * 8,
    [0] * 9,
    [0] * 6 + [1] * 3,
    [1, 0, 0, 1, 0, 1, 0, 0, 0],
    [1, 2] + [0] * 7,
]


def encoder(bench, end, start=IDS, depth=-3.4e38, **more):
    text = ENCODER.replace("INPUT", start[0]).replace("EMBED", start[1])
    weights = {name: normal(32, 32, seed=at, scale=0.2) for at, name in enumerate(("wq", "wk", "wv", "wu"))}
    shapes = {"heads": [0, 0, 2, 16], "flat": [0, 0, 32], "middle": [1, 2], "last": [-1], "tokens": [1]}
    numbers = {"one": np.float32(1), "depth": np.float32(depth), "zero": 0, "minus": -1}
    text = text.replace("OUTPUT", ENDS[end][0]).replace("END", ENDS[end][1])
    return bench.write(
        text, table=normal(20, 32), gamma=normal(32), wh=normal(16, 16), **weights, **shapes, **numbers, **more
    )


def sentences(*masks):
    return {"x": np.random.default_rng(0).integers(0, 20, np.shape(masks)), "mask": np.array(masks)}


@pytest.mark.parametrize("precision", ["fp32", "int16"])
@pytest.mark.parametrize("end", ENDS)
def test_any_mask_gives_the_sources_answer(here, end, precision):
    feeds = [sentences([1]), *(sentences(mask) for mask in MASKS), sentences(*MASKS), sentences(*MASKS[1:3] * 20)]
    here.check(encoder(here, end), feeds, precision, 1e-5 if precision == "fp32" else 2e-3)
    skipping = [label for label in here.labels if label.endswith("product, skipping")]
    assert len(skipping) == (4 if end in ("pooled", "first") else 2)  # keys and values in any case


def test_padding_is_skipped_on_every_instruction_set(everywhere):
    everywhere.check(encoder(everywhere, "pooled"), [sentences(*MASKS)], "int16", 2e-3)


def test_a_mask_that_only_dims_hides_nothing(here):
    here.check(encoder(here, "first", depth=-5), [sentences(*MASKS)])


@pytest.mark.parametrize("depth", [-1e4, -1e9])
def test_a_loud_key_shows_through_a_finite_mask(here, depth):
    path = encoder(here, "pooled", FLOATS, depth)
    model = onnx.load(path)
    next(node for node in model.graph.node if node.op_type == "LayerNormalization").CopyFrom(
        onnx.helper.make_node("Identity", ["e"], ["normed"])
    )
    onnx.save(model, path)
    feed = {"x": normal(1, 9, 32), "mask": np.array([MASKS[1]])}
    feed["x"][0, 4:] *= -10 * depth
    here.check(path, [feed])
    here.check(encoder(here, "pooled", IDS, depth), [sentences(*MASKS[:3])])
    assert "fp32 product, skipping" in here.labels


def test_a_product_whose_columns_are_the_tokens_is_computed_whole(here):
    start = (f"{IDS[0]}, float[b, 32] side", f"{IDS[1]} gates = MatMul(side, wq) gate = Unsqueeze(gates, last)")
    output, pooling = ENDS["pooled"]
    with mock.patch.dict(ENDS, gated=(output, "g = Mul(h, gate) z = MatMul(g, wv) " + pooling.replace("(h,", "(z,"))):
        path = encoder(here, "gated", start)
    here.check(path, [sentences(*[[1] * 3 + [0] * 29] * 32) | {"side": normal(32, 32)}])


def test_a_state_that_looks_like_a_first_token_is_whole(here):
    end = ("float[b, t, 32] h, float[1, 1, 16] y", "all, s = LSTM<hidden_size=16>(side, lw, lr) y = Neg(s)")
    with mock.patch.dict(ENDS, lstm=end):
        path = encoder(
            here, "lstm", (f"{IDS[0]}, float[4, 1, 8] side", IDS[1]), lw=normal(1, 64, 8), lr=normal(1, 64, 16)
        )
    here.check(path, [sentences([1, 1, 1]) | {"side": normal(4, 1, 8)}])


ODD = {
    "a constant that adds an axis": ("t = Transpose(p) m = Mul(t, cube) y = Softmax<axis=1>(m)", []),
    "weights times themselves": ("t = Transpose(p) s = MatMul(x, t) a = Softmax(s) y = MatMul(a, a)", ["MatMul"]),
    "a vector for a query": ("s = MatMul(p, row) a = Softmax(s) y = MatMul(a, x)", ["MatMul"]),
    "a wide head": (
        "u = MatMul(p, wide) t = Transpose(u) s = MatMul(u, t) a = Softmax(s) y = MatMul(a, x)",
        ["MatMul"],
    ),
    "a mean of all pairs": ("c = Reshape(p, column) t = Transpose(c) d = Sub(c, t) a = Abs(d) y = ReduceMean(a)", []),
}


@pytest.mark.parametrize("kind", ODD)
def test_an_odd_graph(here, kind):
    weights = {
        "cube": np.full((1, 1, 1), 2, "f"),
        "row": normal(8),
        "wide": normal(8, 320, scale=0.02),
        "column": [-1, 1],
    }
    path = here.write(f"(float[8, 8] x) => (y) {{ p = MatMul(x, w) {ODD[kind][0]} }}", w=normal(8, 8), **weights)
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load(path)), path)
    here.check(path, [{"x": normal(8, 8, seed=1)}], left=ODD[kind][1])


def test_a_product_that_only_the_sources_order_keeps_finite_is_handed_on(here):
    text = """(float[n, 8] x) => (float[n, 8] y) {
        q = Mul(x, c) t = Transpose(x) s = MatMul(q, t) a = Softmax(s) y = MatMul(a, x) }"""
    assert here.run(here.write(text, c=np.float32(0.01)), [{"x": normal(5, 8) * each} for each in (1, 2e19)])[1] is None


def test_the_shape_of_an_input_that_no_kernel_takes(here):
    text = """(int8[b, 2, 4] x) => (float[b, 8] y) {
        s = Shape<end=1>(x) shape = Concat<axis=0>(s, rest)
        f = Cast<to=1>(x) r = Reshape(f, shape) y = MatMul(r, w) }"""
    feeds = [{"x": np.ones((rows, 2, 4), np.int8)} for rows in (3, 1)]
    here.check(here.write(text, rest=[-1], w=normal(8, 8)), feeds, left=["Cast"], keeps_all=False)


def test_a_bad_index_under_the_padding_is_not_skipped(here):
    feed = sentences(MASKS[1])
    assert here.run(encoder(here, "pooled"), [feed, feed | {"x": np.array([[1] * 8 + [20]])}])[1] is None


def test_a_nan_under_the_padding_is_not_skipped(here):
    feed, path = {"x": normal(1, 9, 32), "mask": np.array([MASKS[1]])}, encoder(here, "pooled", FLOATS)
    here.check(path, [feed])
    assert "fp32 product, skipping" in here.labels
    feed["x"][0, 8, 0] = np.nan
    assert here.run(path, [feed]) == [None]


def test_padding_that_the_graph_can_make_a_nan_of_is_computed(here):
    path = encoder(here, "pooled", (FLOATS[0], "size = ReduceL2(x, last) e = Div(x, size)"))
    feed = {"x": normal(2, 9, 32), "mask": np.array([MASKS[1]] * 2)}
    feed["x"][0, 4:] = 0
    assert np.isnan(toy.reference(path, [feed])[0][0][0]).all()
    assert here.run(path, [feed]) == [None] and "fp32 product, skipping" not in here.labels


def test_an_unknown_operator_costs_only_itself(here):
    text = """(float[n, 32] x) => (float[n, 32] y, int64[n] best) {
        a = MatMul(x, w) r = Relu(a) odd = Softsign(r) shape = Shape(r) b = MatMul(odd, w) c = Add(b, r)
        y = Reshape(c, shape) best = ArgMax<axis=1, keepdims=0>(y) }"""
    feeds = [{"x": normal(rows, 32)} for rows in (3, 1, 8)]
    here.check(here.write(text, w=normal(32, 32)), feeds, left=["Softsign", "ArgMax"], keeps_all=False)
    assert here.labels == ["fp32 product"] * 2


def test_sizes_that_depend_on_values_cross_over(here):
    text = """(float[n, 32] x) => (float[m, 32] y) {
        a = MatMul(x, w) first = Gather<axis=1>(a, zero) big = Greater(first, nought) kept = Compress<axis=0>(a, big)
        y = MatMul(kept, w) }"""
    path = here.write(text, w=normal(32, 32), zero=0, nought=np.float32(0))
    here.check(path, [{"x": normal(9, 32, seed=seed)} for seed in range(4)], left=["Compress"], keeps_all=False)


def test_a_branch_reads_values_from_outside(here):
    text = """(float[n, 32] x, bool way) => (float[n, 32] y) { a = MatMul(x, w)
        b = If(way) <then_branch = t () => (float[n, 32] p) { p = Add(a, bias) },
                     else_branch = e () => (float[n, 32] q) { q = Neg(x) }> y = MatMul(b, w) }"""
    feeds = [{"x": normal(2, 32), "way": np.array(way)} for way in (True, False)]
    here.check(here.write(text, w=normal(32, 32), bias=normal(32)), feeds, left=["If"], keeps_all=False)


def test_random_numbers_are_drawn_for_each_call(here):
    text = "(float[n, 32] x) => (float[n, 32] y) { r = RandomNormal<shape=[32]>() a = MatMul(x, w) y = Add(a, r) }"
    first, second = here.run(here.write(text, w=normal(32, 32)), [{"x": normal(1, 32)}] * 2)
    assert not np.array_equal(first, second)


def test_a_graph_with_no_layer_is_refused(here):
    with pytest.raises(NotApplicable, match="no kernel"):
        here.run(toy.relu(here.folder / "m.onnx"), [{"x": normal(1, 4)}], keeps_all=False)


def test_a_norm_is_one_kernel_however_it_is_spelt(here):
    text = """(float[n, 40] x) => (float[n, 40] y) {
        mean = ReduceMean(x, last) squares = Pow(x, two) second = ReduceMean(squares, last) square = Mul(mean, mean)
        variance = Sub(second, square) root = Sqrt(variance) factor = Reciprocal(root)
        d = Sub(x, mean) y = Mul(d, factor) }"""
    here.check(here.write(text, last=[-1], two=np.float32(2)), [{"x": normal(3, 40)}])
    assert here.labels == ["reduction"]


def test_a_sum_that_is_spread_over_another_width(here):
    text = "(float[n, 40] x) => (float[n, 7] y) { s = ReduceSum(x, last) spread = Mul(s, w) y = Softmax(spread) }"
    here.check(here.write(text, last=[-1], w=normal(7)), [{"x": normal(3, 40)}])


def test_an_operand_larger_than_the_product(here):
    text = "(float[n, 1, 32] x, float[a, n, k, 8] z) => (float[a, n, k, 8] y) { p = MatMul(x, w) y = Mul(p, z) }"
    feeds = [{"x": normal(3, 1, 32), "z": normal(*shape, 8)} for shape in ((1, 3, 1), (2, 3, 5))]
    here.check(here.write(text, w=normal(32, 8)), feeds)


@pytest.mark.parametrize("is_left", [False, True])
def test_a_large_table_is_held_in_int16(here, is_left):
    table = normal(20_000, 64) * np.logspace(-20, 20, 20_000, dtype="f")[:, None]
    table[5] = 0
    between = "s = Sin(e) y = MatMul(s, w)" if is_left else "y = MatMul(e, w)"
    text = f"(int64[n] ids) => (float[n, 32] y) {{ e = Gather(table, ids) {between} }}"
    path, feeds = here.write(text, table=table, w=normal(64, 32)), [{"ids": np.array([at])} for at in (0, 5, 9_000)]
    here.check(path, feeds, "int16", 1e-3, left=["Gather", "Sin"] * is_left, keeps_all=False)
    assert is_left or max(file.stat().st_size for file in here.folder.glob("*/model.bin")) < 0.6 * table.nbytes


def test_a_feature_in_large_units_is_not_rounded_away(here):
    w, x = normal(32, 32), normal(4, 32)
    w[0] *= 1e-6
    path = here.write("(float[n, 32] x) => (float[n, 32] y) { y = MatMul(x, w) }", w=w)
    here.check(path, [{"x": x}, {"x": x * np.float32([1e6] + [1] * 31)}], "int16", 1e-3)

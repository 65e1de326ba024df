"""Weights in groups and attention over a cache, on every instruction set and against guard pages."""

import numpy as np
import pytest

from hotlap.native.key_values import KeyValues, Layout
from hotlap.native.program import Node, Segment, write_program

ERRORS = {"8-bit": 0.007, "4-bit": 0.1}
LOWEST = np.finfo(np.float32).min


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def multiplied(bench, w, precision, inputs):
    folder = bench.folder / str(next(bench.count))
    folder.mkdir()
    steps = [["input", "float32", [], "0"]]
    settings = {"weights": "w", "transposed": False, "precision": precision, "steps": steps, "rank": 0}
    write_program(folder, [Segment(["x"], ["y"], [Node("Linear", ["x"], ["y"], settings)])], {"w": w})
    results = bench.runner("run", folder / "model.json", bench.instructions, [{"x": x} for x in inputs], ["y"])
    assert {labels[-1] for _, labels in results} == {f"{precision} product"}
    return [outputs[0] for outputs, _ in results]


@pytest.mark.parametrize("precision", ERRORS)
def test_one_row_and_many_give_the_same_from_the_same_weights(everywhere, precision):
    for rng in everywhere.cases(6):
        width, columns = rng.choice([33, 64, 100, 576, 3301]), rng.choice([17, 31, 48, 64, 129])
        w, x = normal(rng, width, columns), normal(rng, 211, width)
        counts = [1, 2, 3, 5, 6, 7, 211]
        *fewer, many = multiplied(everywhere, w, precision, [x[:count] for count in counts])
        assert np.linalg.norm(many - x @ w) < ERRORS[precision] * np.linalg.norm(x @ w)
        for each in fewer:  # a row's own scale may differ in its last bit with the number of rows
            np.testing.assert_allclose(each, many[: len(each)], rtol=0, atol=3e-4 * np.abs(many).max())


@pytest.mark.parametrize("precision", ERRORS)
def test_a_large_weight_coarsens_only_its_own_group(everywhere, precision):
    (rng,) = everywhere.cases(1)
    w, x = normal(rng, 256, 32), normal(rng, 4, 256)
    w[0], w[:, 5], x[:, :32] = 40, 0, 0
    (y,) = multiplied(everywhere, w, precision, [x])
    assert np.linalg.norm(y - x @ w) < 1.3 * ERRORS[precision] * np.linalg.norm(x @ w)
    assert not y[:, 5].any()


@pytest.mark.parametrize("precision", ERRORS)
def test_no_sum_of_groups_overflows(everywhere, precision):
    (rng,) = everywhere.cases(1)
    w = np.sign(normal(rng, 4096, 32))
    w[:, 0], w[:, 1], w[:, 2] = 1, -1, np.arange(4096) < 2
    w[:, 3] = np.where(np.arange(4096) % 32, 0.07, 1)  # in 4 bits, all but the peaks round up to almost twice that
    x = np.float32([*w.T, *-w.T])
    for y in multiplied(everywhere, w, precision, [x[:4], x]):
        ratios = np.diag(y) / np.diag(x[: len(y)] @ w)
        assert (np.abs(ratios - 1) < 0.15).all()


def attention(query, keys, values, bias, scale):
    keys, values = (x.repeat(query.shape[1] // x.shape[1], 1).astype(float) for x in (keys, values))
    scores = query @ keys.swapaxes(2, 3) * scale + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ values).swapaxes(1, 2)


def test_attention_over_a_growing_cache(everywhere):
    for rng in everywhere.cases(8):
        batch, heads, group = (int(rng.choice(each)) for each in ([1, 3], [1, 2], [1, 3, 7]))
        widths, has_bias = [int(rng.choice([5, 16, 64, 72])) for _ in range(2)], rng.random() < 0.8
        steps, expected = [], []
        for count in (int(rng.choice([1, 62, 130])), 1, 1, 1, 9, 190, 1):
            step = {"query": normal(rng, batch, heads * group, count, widths[0])}
            step |= {
                name: normal(rng, batch, heads, count, x) for name, x in zip(("key", "value"), widths, strict=True)
            }
            steps.append(step)
            keys, values = (np.concatenate([each[name] for each in steps], 2) for name in ("key", "value"))
            if has_bias:
                length = keys.shape[2]
                distance = np.arange(length - count, length)[:, None] - np.arange(length)
                bias = normal(rng, rng.choice([1, batch]), rng.choice([1, heads * group]), count, length)
                step["bias"] = np.where((distance >= 0) & (distance < 100), bias, rng.choice([LOWEST, -np.inf])).astype(
                    "f4"
                )
            expected.append(attention(step["query"], keys, values, step.get("bias", 0), 0.3))
        found = everywhere.runner("attend", everywhere.instructions, [2, heads, *widths], 0.3, steps)
        for got, want in zip(found, expected, strict=True):
            assert np.linalg.norm(got - want) < 1e-4 * np.linalg.norm(want)


@pytest.mark.parametrize("name", ["query", "key", "value", "bias"])
@pytest.mark.parametrize("stray", [np.nan, np.inf])
def test_what_is_not_finite_is_handed_on_and_leaves_the_cache_as_it_was(here, name, stray):
    rng = np.random.default_rng(0)
    good = {each: normal(rng, 1, 2, 3, 16) for each in ("query", "key", "value")} | {"bias": normal(rng, 1, 1, 3, 3)}
    bad = good | {name: good[name].copy()}
    bad[name][0, 0, 1, 2] = stray
    first, second = here.runner("attend", here.instructions, [1, 2, 16, 16], 1.0, [bad, good])
    assert first is None
    np.testing.assert_allclose(second, attention(*good.values(), 1.0), atol=1e-3)


def test_a_bias_that_is_shorter_than_the_keys_is_refused(here):
    step = {each: np.ones((1, 1, 4, 8), np.float32) for each in ("query", "key", "value")}
    assert here.runner(
        "attend", here.instructions, [1, 1, 8, 8], 1.0, [step | {"bias": np.zeros((1, 1, 4, 3), "f4")}]
    ) == [None]


def test_reordered_beams_keep_their_own_pasts():
    rng, cache = np.random.default_rng(0), KeyValues(Layout.of([1, 1, 4, 4]), 4)
    cache.fill([[normal(rng, 4, 1, 60, 4), normal(rng, 4, 1, 60, 4)]])
    expected = cache.read(0)[1]
    for _ in range(300):
        cache.make_room(1)
        block, place = divmod(cache.length, 64)
        codes, head = rng.integers(-99, 99, (4, 4)), cache.memory[block].view(cache.layout.widths.dtype)[:, 0]
        head["values"][:, place], head["value_scales"][:, place], cache.length = codes, 1, cache.length + 1
        cache.reorder(rows := rng.integers(4, size=4) if rng.random() < 0.1 else rng.permutation(4))
        expected = np.concatenate([expected, codes[:, None, None]], 2)[rows]
    with np.errstate(all="ignore"):  # no keys were written
        np.testing.assert_array_equal(cache.read(0)[1], expected)

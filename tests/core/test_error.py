import math

import numpy as np
import pytest
from toy import normal

from hotlap.errors import InputError
from hotlap.measure.error import measure_accuracy
from hotlap.measure.ratio import paired_ratio


def judge(reference, outputs, kind="exact", metric=None):
    return measure_accuracy(["y"], [[a] for a in reference], [[a] for a in outputs], {"y": kind}, metric)


def test_error_is_pooled_over_the_samples():
    accuracy = judge([np.array([3.0, 0]), np.array([0, 4.0])], [np.array([3.5, 0]), np.array([0, 4.0])])
    assert accuracy.error == pytest.approx(0.1)


def test_error_is_relative_at_any_scale():
    large, small = normal(1, 8) * 1000, normal(1, 8) * 1e-6
    assert judge([large], [large + 0.001]).passes(1e-4)
    assert not judge([small], [-small]).passes(0.5)


def test_error_is_absolute_against_zeros():
    assert judge([np.zeros(4)], [np.full(4, 0.5)]).error == pytest.approx(1.0)


@pytest.mark.parametrize("axis", [1, 2])
def test_small_channels_are_judged_on_their_own_scale(axis):
    scores = [np.abs(normal(1, 4, 4, seed=seed)) for seed in range(8)]
    reference = [np.concatenate([s * 640, s], axis) for s in scores]
    accuracy = judge(reference, [np.concatenate([s * 640, s * 0], axis) for s in scores])
    assert accuracy.error < 0.002
    assert "channel" in accuracy.explain(0.01) and not accuracy.passes(0.01)


def test_scores_beside_boxes_must_meet_the_tolerance_by_themselves():
    parts = [np.abs(normal(1, 4, 50, seed=seed)) for seed in range(8)]
    reference = [np.concatenate([s * 640, s], 1) for s in parts]
    accuracy = judge(reference, [np.concatenate([s * 640, s * 1.03], 1) for s in parts])
    assert accuracy.least_tolerance == pytest.approx(0.03, 1e-3) and "small channels" in accuracy.explain(0.01)


def test_one_bad_sample_fails_among_many_good():
    reference = [normal(1, 16, seed=seed) for seed in range(400)]
    accuracy = judge(reference, [*reference[:-1], reference[-1] * 1.15])
    assert accuracy.error < 0.01 and not accuracy.passes(0.01)
    assert accuracy.outputs[0].worst_sample_index == 399


@pytest.mark.parametrize(
    "wrong", [np.array([1, np.nan]), np.array([1, np.inf]), np.ones((1, 2)), np.ones(2, np.float32)]
)
@pytest.mark.parametrize("metric", [None, "top1", lambda a, b: 0.0])
def test_new_nan_shape_or_type_fails_at_any_tolerance(wrong, metric):
    assert not judge([np.ones(2)], [wrong], metric=metric).passes(1e9)


def test_the_sources_own_nan_is_no_fault_but_proves_nothing():
    assert judge([np.array([1, np.nan, -np.inf])], [np.array([1, np.nan, -np.inf])]).passes(0)
    accuracy = judge([np.array([np.nan])], [np.array([np.nan])])
    assert accuracy.unverifiable == ["y"] and not accuracy.passes(1)


@pytest.mark.parametrize("constant", [-1e4, -1e9, np.finfo(np.float32).min])
def test_masked_scores_hide_no_error(constant):
    def masked(scores):
        return np.where(np.arange(16) % 2, scores, np.float32(constant))

    reference = [masked(normal(1, 16, seed=seed)) for seed in range(8)]
    assert judge(reference, reference).passes(0)
    assert not judge(reference, [masked(scores * np.float32(1.1)) for scores in np.maximum(reference, -9)]).passes(0.03)


def test_large_plain_values_are_no_mask():
    prices = [np.float32([[price]]) for price in (4e3, 8e3, 6e4, 2e5, 9e5)]
    accuracy = judge(prices, [*prices[:2], *(price * np.float32(1.5) for price in prices[2:])])
    assert accuracy.error == pytest.approx(0.5, rel=0.01)


def test_two_masks_added_together_hide_no_error():
    masks = np.float32([0, 0, -1e9, -2e9])
    assert judge([masks + 1], [masks + np.float32(1.2)]).error > 0.1


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_doubles_whose_squares_are_out_of_range(size):
    values = np.array([1.0, 2, 3]) * size
    assert judge([values], [values * 1.1]).error == pytest.approx(0.1)


def test_the_cosine_says_nothing_of_a_lone_number():
    assert judge([np.array([[2.0]])], [np.array([[3.0]])], metric="cosine").error == 0.5


def test_empty_outputs_prove_nothing_and_maps_have_classes_first():
    assert judge([np.zeros((0, 4))], [np.zeros((0, 4))]).unverifiable == ["y"]
    planes = normal(1, 2, 8, 8)
    assert judge([planes], [planes[:, ::-1]], metric="top1").error == 1


def test_integers_are_exact_unless_derived_from_floats():
    reference, outputs = [np.arange(100)], [np.array([5, *range(1, 100)])]
    assert not judge(reference, outputs).passes(0.5)
    assert judge(reference, outputs, "derived").error == 0.01


def test_strings_and_nested_values():
    assert judge([np.array(["é"], object)], [np.array(["é".encode()])]).passes(0)
    assert judge([[{"a": 0.6, "b": 0.8}]], [[{"b": 0.9, "a": 0.6}]]).error == pytest.approx(0.1)
    assert not judge([[{"a": 1.0}]], [[{"b": 1.0}]]).passes(1)


def test_metrics():
    reference, outputs = [np.array([[1.0, 0], [0, 1]])], [np.array([[2.0, 0], [1, 0]])]
    assert judge(reference, outputs, metric="top1").error == 0.5
    assert judge(reference, outputs, metric="cosine").error == 0.5
    assert judge(reference, outputs, metric=lambda a, b: b[0].sum() - a[0].sum()).error == 1
    assert judge(reference, outputs, metric=lambda a, b: math.nan).error == math.inf
    with pytest.raises(InputError, match="metric failed"):
        judge(reference, outputs, metric=lambda a: 0)


@pytest.mark.parametrize(("rounds", "low", "high"), [(6, 1, 6), (9, 2, 8), (18, 5, 14)])
def test_interval_is_the_order_statistics_that_cover_the_median(rounds, low, high):
    ratio = paired_ratio(range(1, rounds + 1), [1] * rounds)
    assert (ratio.low, ratio.value, ratio.high) == (low, (rounds + 1) / 2, high)

"""Matching labels to a model's answers, and the interval of a drop."""

import math

import numpy as np
import pytest
import toy

from hotlap.errors import InputError
from hotlap.measure.answers import find_classifier
from hotlap.measure.drop import Drop, labels_to_hold_out, upper_drop
from hotlap.model.labels import Labels

TRUTH = np.arange(60) % 3
SCORES = (toy.normal(60, 3) + 9 * np.eye(3)[TRUTH]).astype(np.float32)
ANIMALS = ["tench, Tinca tinca", "great white shark, white shark", "Tiger_Shark"]


def classify(outputs, labels, classes=(), rows=4):
    starts = range(0, len(labels), rows)
    reference = [[value[at : at + rows] for value in outputs.values()] for at in starts]
    by_call = [list(labels[at : at + rows]) for at in starts]
    found = find_classifier(list(outputs), {}, reference, Labels(by_call, classes))
    return found, float(np.mean(found.head.answers(reference) == np.concatenate(found.truth)))


def written(*words):
    return [words[at] for at in TRUTH]


def zipmap(*keys):
    return [dict(zip(keys, row.tolist(), strict=True)) for row in SCORES]


@pytest.mark.parametrize("rows", [1, 3, 4])
@pytest.mark.parametrize(
    ("outputs", "labels", "classes"),
    [
        ({"y": SCORES}, written(0, 1, 2), ()),
        ({"y": SCORES[:, :, None, None]}, written("0", 1.0, " 2.0 "), ()),
        ({"y": SCORES}, written(0, "1", 2), ANIMALS),
        ({"y": SCORES}, written(" TENCH ", b"white  shark", "tiger shark"), ANIMALS),
        ({"y": SCORES}, written("Tench,tinca tinca", "great_white_shark", "Tiger_Shark"), ANIMALS),
        ({"y": SCORES}, written(1, 2, "3"), ["1", "2", "3"]),
        ({"y": SCORES}, written("a", "A", "cardigan"), ["a", "A", "cardigan"]),
        ({"y": SCORES}, written("corgi", "Cardigan", "x"), ["Cardigan, corgi", "cardigan", "x"]),
        ({"label": TRUTH}, written("tench", "white shark", 2), ANIMALS),
        ({"label": np.array(written(2, 0, 1)), "probabilities": SCORES}, written(2, 0, 1), ()),
        ({"label": np.array(written("b", "c", "a"), object), "map": zipmap("b", "c", "a")}, written(*"BCA"), ()),
        ({"map": zipmap(7, 3, 5)}, written("7", 3.0, 5), ()),
        ({"embedding": toy.normal(60, 3, seed=1), "logits": SCORES}, written(0, 1, 2), ()),
        ({"count": np.ones(60, int), "y": SCORES}, written(0, 1, 2), ()),
        ({"y": 2 * (TRUTH[:, None] == 1) - np.float32(1.7)}, written(False, True, "0"), ()),
        ({"y": 0.4 + np.float32(0.2) * (TRUTH == 1)}, written("no", "YES", "no"), ["no", "yes"]),
    ],
)
def test_labels_find_their_classes(outputs, labels, classes, rows):
    found, accuracy = classify(outputs, labels, classes, rows)
    assert accuracy == 1 and not [note for note in found.notes if "chance" in note]


@pytest.mark.parametrize(
    ("outputs", "labels", "classes", "message"),
    [
        ({"y": SCORES}, written(1, 2, 3), (), "label 3 is none of the model's classes, which are 0 to 2"),
        ({"y": SCORES}, written(0, 1, -1), ANIMALS, "label -1 is none"),
        ({"y": SCORES}, written(0, 1, 1.5), (), "label 1.5 is none"),
        ({"y": SCORES}, written(*"abc"), (), "label 'a' .* no names"),
        ({"y": SCORES}, written("tench", "tench", "goldfish"), ANIMALS, "'goldfish' .* 'tench, Tinca tinca'"),
        ({"y": SCORES}, written("tench", "tench", "tench, white shark"), ANIMALS, "is none"),
        ({"y": SCORES}, written(0, 1, 2), ["1", "2", "3"], "label 0 is none"),
        ({"y": SCORES}, written("crane", "x", "x"), ["crane", "x", "crane"], "fits the classes 0 .* and 2"),
        ({"y": SCORES}, written(0, 1, math.nan), (), "label nan is none"),
        ({"label": np.array(written(*"abc")), "p": SCORES}, written(0, 1, 2), (), "label 0 .* 'a', 'b', 'c'"),
        ({"label": np.array(written(*"abc")), "p": SCORES}, written(*"abd"), (), "label 'd' is none"),
        ({"label": np.array(written(*"abc"))}, written("a", "b", None), (), "label None is none"),
        ({"y": SCORES[:, 0]}, written("no", "yes", "no"), (), "no names"),
        ({"y": SCORES[:, 0]}, SCORES[:, 0].tolist(), (), "no classifier"),
        ({"last_hidden_state": toy.normal(60, 5, 8)}, written(0, 1, 2), (), "need a classifier.*'last_hidden_state'"),
        ({"embedding": toy.normal(60, 8)}, written(0, 1, 2), (), "need a classifier"),
        ({"y": toy.normal(60, 384)}, written(0, 1, 2), (), "no classifier"),
    ],
)
def test_labels_that_fit_no_class(outputs, labels, classes, message):
    with pytest.raises(InputError, match=message):
        classify(outputs, labels, classes)


def test_a_class_that_the_source_never_gives_counts_as_missed():
    outputs = {"label": np.array(written(*"abc")), "p": np.hstack([SCORES, SCORES[:, :1] - 99])}
    found, accuracy = classify(outputs, ["d", *written(*"abc")[1:]])
    assert accuracy == 59 / 60 and found.notes == ["1 of the labels name a class that the source gave for no sample."]


def test_shuffled_labels_are_noted_even_where_one_class_is_common():
    for truth in (TRUTH, np.arange(600) % 10 // 9):
        labels = np.random.default_rng(0).permutation(truth).tolist()
        assert "no better than chance" in classify({"y": np.eye(3)[truth]}, labels)[0].notes[0]


def test_the_best_of_several_heads_is_named_and_answers_alone():
    found, accuracy = classify({"other": toy.normal(60, 3, seed=1), "y": SCORES}, written(0, 1, 2))
    assert accuracy == 1 and "'y'" in found.notes[0] and [form.name for form in found.forms] == ["y"]


def test_an_interval_without_a_changed_answer_has_a_width():
    low, high = Drop(1000, 900, 0, 0).interval
    assert -low == high == pytest.approx(100 * 1.96**2 / (1000 + 1.96**2), 1e-4)


@pytest.mark.parametrize(("lost", "gained", "total"), [(7, 1, 21), (0, 3, 50), (12, 0, 400), (30, 25, 2000)])
def test_the_intervals_ends_are_where_the_score_test_rejects(lost, gained, total):
    """The likeliest share of gains is found here by search, and not by formula."""
    for drop in np.array(Drop(total, total - gained, lost, gained).interval) / 100:
        gains = np.linspace(max(0, -drop), (1 - drop) / 2, 200_001)[1:-1]
        cells = ((lost, gains + drop), (gained, gains), (total - lost - gained, 1 - 2 * gains - drop))
        best = gains[sum(count * np.log(share) for count, share in cells).argmax()]
        score = (lost - gained - total * drop) / math.sqrt(total * (2 * best + drop * (1 - drop)))
        assert abs(score) == pytest.approx(1.96, abs=0.005)


@pytest.mark.parametrize(("lost", "gained", "total"), [(0.005, 0, 765), (0.01, 0.005, 800), (0.1, 0.08, 100)])
def test_the_interval_covers_the_true_drop(lost, gained, total):
    draws = np.random.default_rng(0).multinomial(total, [lost, gained, 1 - lost - gained], 20_000)
    outcomes, counts = np.unique(draws[:, :2], axis=0, return_counts=True)
    low, high = np.array(
        [
            Drop(
                total,
                total // 2,
                *map(int, each),
            ).interval
            for each in outcomes
        ]
    ).T
    true = 100 * (lost - gained)
    assert counts[high < true].sum() < 0.03 * len(draws)
    assert counts[(low <= true) & (true <= high)].sum() > 0.935 * len(draws)


@pytest.mark.parametrize("points", [0.05, 0.3, 0.5, 1, 2, 7.5, 50])
def test_the_labels_to_hold_out_are_the_fewest(points):
    count = labels_to_hold_out(points)
    assert upper_drop(0, 0, count) <= points < upper_drop(0, 0, count - 1)

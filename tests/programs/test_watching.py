"""Finding a program's models, recording their calls, and comparing its results."""

import dataclasses
import functools
import types

import numpy as np
import pytest

from hotlap.programs import recording
from hotlap.programs.finding import find_sites
from hotlap.programs.results import difference, leaves_of
from hotlap.programs.samples import widened


class Slotted:
    __slots__ = ("model", "unset")

    @property
    def costly(self):
        raise AssertionError("a property was read")

    def __getattr__(self, name):
        raise AssertionError("a lazy attribute was read")

    def predict(self): ...


def test_models_are_found_wherever_they_are_held():
    nn = pytest.importorskip("torch").nn
    layers, slotted = [nn.ReLU() for _ in range(4)], Slotted()
    slotted.model, closed = layers[0], layers[1]
    app = types.SimpleNamespace(
        method=slotted.predict,
        function=lambda: closed,
        partial=functools.partial(print, layers[2]),
        cached=functools.cache(lambda: nn.ReLU()),
        nested={"a": [(nn.Sequential(layers[3]),)]},
    )
    app.itself, app.again = app, [layers[3]]
    cached, sites = app.cached(), find_sites(app)
    assert any(site.target is cached for site in sites)
    assert {site.name for site in sites if site.target is not cached} == {
        *("app.method.__self__.model", "app.function.closed", "app.partial.args[0]"),
        *("app.nested['a'][0][0]", "app.again[0]"),
    }


def test_recording_keeps_a_fair_sample_within_its_limit():
    recorded, lots = recording.Recorded(None, None), np.random.default_rng(0)
    buffer = np.zeros(100)
    for number in range(5000):
        buffer[:] = number  # as a loader refills its buffer
        recorded.offer({"x": buffer}, lots.random())
        recorded.shrink(200 * buffer.nbytes)
    kept = np.array([feed["x"][0] for feed in recorded.feeds])
    assert len(kept) == 200 and recorded.calls == 5000
    assert np.histogram(kept, 5, (0, 5000))[0].min() > 25


def test_one_batch_gives_many_samples_of_many_lengths():
    mask = (np.arange(12) < np.arange(40)[:, None] % 10 + 3).astype(np.int64)
    feed = {"ids": mask * np.arange(1, 41)[:, None], "attention_mask": mask, "table": np.ones((3, 12))}
    *samples, long, longer = widened([feed], lambda _: True, True)
    assert (long["ids"].shape, longer["attention_mask"].shape, longer["table"].shape) == ((1, 256), (1, 512), (3, 12))
    assert sorted(row[0] for each in samples for row in each["ids"]) == list(range(1, 41))
    assert {len(each["ids"]) for each in samples} == {1, 2, 4} and len({each["ids"].shape[1] for each in samples}) > 3
    assert all(each["table"].shape == (3, 12) and each["attention_mask"][:, -1].any() for each in samples)
    assert widened([feed], lambda each: len(each["ids"]) == 40 and each["ids"].shape[1] == 12, True) == [feed]


@dataclasses.dataclass
class Answer:
    label: str
    score: float


def off_by(one, other):
    return difference(leaves_of(one), leaves_of(other), 0.01).least_tolerance


PICTURE = np.arange(60, 240, dtype=np.uint8).reshape(6, 10, 3)


@pytest.mark.parametrize(
    ("one", "other", "passes"),
    [
        ([Answer("cat", 0.501)], [Answer("dog", 0.502)], True),
        ([Answer("cat", 0.9)], [Answer("dog", 0.6)], False),
        ([Answer("cat", 0.9)], [Answer("dog", 0.9)], False),
        ([Answer("cat", 0.9) for _ in range(50)], [Answer("dog", 0.901) for _ in range(50)], False),
        ({"labels": ["a", "b"], "scores": [0.501, 0.499]}, {"labels": ["b", "a"], "scores": [0.502, 0.498]}, True),
        ({"labels": ["a", "b"], "scores": [0.9, 0.1]}, {"labels": ["b", "a"], "scores": [0.6, 0.4]}, False),
        ({1: "a"}.values(), {1: "b"}.values(), False),
        ([("cat", 0.9)], [("cat", 0.8)], False),
        (["cat"] * 50, ["cat"] * 49 + ["dog"], False),
        ([1, 2, 3], [1, 2], False),
        ({"a": 1.0}, {"b": 1.0}, False),
        ({"a": 1.0, "b": 2.0}, {"b": 2.0, "a": 1.0}, True),
        ({"boxes": np.full(4, 500.0), "score": 0.5}, {"boxes": np.full(4, 500.0), "score": 0.6}, False),
        ([[1.0, 2.0]] * 3, [[1.0, 2.001]] * 3, True),
        (np.ones(3), np.array([1, 1, np.nan]), False),
        (np.ones(3, np.float32), np.ones(3), False),
        (PICTURE, PICTURE + 1, True),
        (PICTURE.astype(np.int64), PICTURE.astype(np.int64) + 1, False),
        ({"ids": np.array([1, 2]), "score": 0.5}, {"ids": np.array([1, 3]), "score": 0.5}, False),
        ({"x", "y"}, {"y", "z"}, False),
        (2**70, 2**70 + 1, False),
    ],
)
def test_results_are_compared_whatever_they_are_made_of(one, other, passes):
    assert off_by(one, one) == 0 and (off_by(one, other) <= 0.01) == passes


def test_objects_that_refer_to_each_other_are_read_once():
    nodes = [types.SimpleNamespace(score=float(at)) for at in range(12)]
    for node in nodes:
        node.others = list(nodes)
    assert len(leaves_of(nodes)) == 12


def test_tables_and_tensors_are_compared_by_their_values():
    table, torch = pytest.importorskip("pandas").DataFrame, pytest.importorskip("torch")
    assert off_by(table({"a": [1.0], "b": ["x"]}), table({"a": [1.001], "b": ["x"]})) < 0.01
    assert off_by(table({"a": [1.0], "b": ["x"]}), table({"a": [1.0], "b": ["y"]})) == 1
    assert off_by(table({"a": [1.0]}, index=["x"])["a"], table({"a": [1.0]}, index=["y"])["a"]) == 1
    buffer = torch.ones(3, dtype=torch.bfloat16)
    before = leaves_of(buffer)
    assert difference(before, leaves_of(buffer.mul_(2)), 0.01).error == 1

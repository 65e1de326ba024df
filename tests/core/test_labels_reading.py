"""Labels stay beside their samples. Each row holds its own number, and so does its label."""

import itertools

import numpy as np
import pytest

import hotlap
from hotlap.errors import InputError
from hotlap.model.samples import read_samples
from hotlap.model.signature import Signature, ValueSpec

SIGNATURE = Signature((ValueSpec("x", "tensor(float)", ["n", 4]),), ())
COUNT = 23
ROWS, NUMBERS = np.arange(COUNT, dtype=np.float32).repeat(4).reshape(-1, 4), np.arange(COUNT)
ENDS = [1, 3, 8, 9, 15, 20]


def for_onnx(samples, **options):
    found = read_samples(samples, SIGNATURE, **options)
    return [feed["x"][:, 0].tolist() for feed in found.feeds], found.labels.by_call


def for_a_module(samples, most=None, **options):
    torch = pytest.importorskip("torch")
    from hotlap.model.pytorch.inputs import read_inputs
    from hotlap.model.pytorch.loading import open_module

    class Rows(torch.nn.Module):
        def forward(self, x):
            return x @ torch.ones(4, 2) if x.ndim == 2 else x.no_such_rank

    found = read_inputs(
        open_module(Rows().eval(), None, False, if_random="ignore"), samples, most=most or 99, **options
    )
    return [call.args[0][:, 0].tolist() if call.args else call.kwargs["x"][:, 0].tolist() for call in found.calls], (
        found.labels.by_call
    )


def saved(path, *arrays, **named):
    np.save(path, *arrays) if arrays else np.savez(path, **named)
    return path


def folder(path, with_labels):
    for at, (rows, numbers) in enumerate(zip(np.split(ROWS, ENDS), np.split(NUMBERS, ENDS), strict=True)):
        saved(path / f"{at}.npz", x=rows, **({"y": numbers} if with_labels else {}))
    return path


FORMS = {
    "an array in the file": lambda path: (saved(path / "s.npz", x=ROWS, y=NUMBERS), {"labels": "y"}),
    "beside an unnamed array": lambda path: (saved(path / "s.npz", arr_0=ROWS, y=NUMBERS), {"labels": "y"}),
    "a file of its own": lambda path: (saved(path / "s.npy", ROWS), {"labels": str(saved(path / "y.npy", NUMBERS))}),
    "batches with a rest": lambda path: (saved(path / "s.npy", ROWS), {"labels": NUMBERS[:, None], "batch": 5}),
    "a stack": lambda path: (saved(path / "s.npy", ROWS[:22].reshape(11, 2, 4)), {"labels": range(22)}),
    "a stack of labels too": lambda path: (
        saved(path / "s.npz", x=ROWS[:22].reshape(11, 2, 4), y=NUMBERS[:22].reshape(11, 2)),
        {"labels": "y"},
    ),
    "one example": lambda path: (ROWS, {"labels": NUMBERS.tolist()}),
    "one example in batches": lambda path: ({"x": ROWS, "y": NUMBERS}, {"labels": "y", "batch": 3}),
    "uneven calls, by row": lambda path: (np.split(ROWS, ENDS), {"labels": NUMBERS}),
    "uneven calls, by call": lambda path: (iter(np.split(ROWS, ENDS)), {"labels": np.split(NUMBERS, ENDS)}),
    "an entry of each call": lambda path: ([{"x": ROWS[at : at + 1], "y": at} for at in NUMBERS], {"labels": "y"}),
    "a folder, by row": lambda path: (folder(path, False), {"labels": NUMBERS}),
    "a folder, by name": lambda path: (folder(path, True), {"labels": "y"}),
}


@pytest.mark.parametrize("read", [for_onnx, for_a_module])
@pytest.mark.parametrize("most", [None, 4])
@pytest.mark.parametrize("form", FORMS)
def test_labels_follow_their_rows(form, most, read, tmp_path):
    samples, options = FORMS[form](tmp_path)
    rows, labels = read(samples, most=most, **options)
    assert len(rows) >= 4 and rows == labels


@pytest.mark.parametrize("read", [for_onnx, for_a_module])
@pytest.mark.parametrize("count", [0, COUNT - 1, COUNT + 1])
def test_a_wrong_count_is_an_error(read, count, tmp_path):
    for samples in (saved(tmp_path / "s.npy", ROWS), np.split(ROWS, ENDS), ROWS):
        with pytest.raises(InputError, match=rf"There are {count} labels for .*{COUNT} "):
            read(samples, labels=list(range(count)))


@pytest.mark.parametrize("read", [for_onnx, for_a_module])
def test_samples_that_are_not_read_to_their_end(read, monkeypatch):
    for module in ("hotlap.model.samples", "hotlap.model.pytorch.examples")[: 1 + (read is for_a_module)]:
        pytest.importorskip(module)
        monkeypatch.setattr(f"{module}.MAX_EXAMPLES", 5)
    rows, labels = read(itertools.cycle(np.split(ROWS, ENDS)), labels=NUMBERS)
    assert len(rows) == 5 and rows == labels
    with pytest.raises(InputError, match="There are 22 labels for 23 samples"):
        read(list(ROWS[:, None]), labels=NUMBERS[1:], most=5)


def test_a_tables_column_and_a_tensor_are_labels():
    pandas, torch = pytest.importorskip("pandas"), pytest.importorskip("torch")
    column = pandas.Series(NUMBERS, index=NUMBERS[::-1])
    for labels in (column, column.to_frame(), torch.arange(COUNT), list(torch.arange(COUNT))):
        assert for_onnx(ROWS, labels=labels)[1] == NUMBERS[:, None].tolist()


@pytest.mark.parametrize(
    ("labels", "message"),
    [("label", "no 'label'.*'x', 'y'"), ("none.npy", "do not exist"), (3, "not int"), ({0: 1}, "not dict")],
)
def test_labels_that_cannot_be_found(labels, message, tmp_path):
    with pytest.raises(InputError, match=message):
        for_onnx(saved(tmp_path / "s.npz", x=ROWS, y=NUMBERS), labels=labels)


def test_a_modules_odd_calls_take_their_labels_with_them():
    torch = pytest.importorskip("torch")
    from hotlap.sources.kinds import open_source
    from hotlap.sources.request import Progress, Request
    from hotlap.sources.source import InputRequest

    class Scaled(torch.nn.Module):
        config = type("Config", (), {"id2label": {1: "b", 0: "a"}})

        def forward(self, x, scale=1):
            return x[:, :2] * scale

    calls = [(torch.tensor(ROWS[at : at + 1]), 2 if at % 5 == 0 else 1) for at in NUMBERS]
    inputs = InputRequest(calls, labels=NUMBERS)
    with open_source(Scaled().eval(), None, False).stage(inputs, Request(), Progress(), 0.0) as (_, samples):
        assert samples.labels.by_call == [[at] for at in NUMBERS if at % 5]
        assert [feed["x"][:, 0].tolist() for feed in samples.feeds] == samples.labels.by_call
        assert samples.labels.classes == ["a", "b"]
    with pytest.raises(InputError, match=r"needs [\d,]+ labelled samples, and there are 23"):
        hotlap.tune(Scaled().eval(), calls, labels=NUMBERS, max_drop=1)

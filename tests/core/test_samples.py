import io
import pickle

import numpy as np
import onnx
import pytest
import toy

from hotlap.errors import InputError
from hotlap.model.generate import generate_samples
from hotlap.model.onnx_file import read_onnx
from hotlap.model.samples import read_samples
from hotlap.model.signature import Signature, ValueSpec


def takes(kind="float", **shapes):
    return Signature(tuple(ValueSpec(name, f"tensor({kind})", shape) for name, shape in shapes.items()), ())


def shapes(samples):
    return [feed["x"].shape for feed in samples.feeds]


@pytest.mark.parametrize(
    ("declared", "stored", "batch", "calls"),
    [
        (["n", 4], (3, 4), None, [(1, 4)] * 3),
        (["n", 4], (5, 4), 2, [(2, 4), (2, 4), (1, 4)]),
        (["n", 4], (2, 3, 4), None, [(3, 4)] * 2),
        ([2, 4], (4, 4), None, [(2, 4)] * 2),
        ([2, 4], (2, 4), None, [(2, 4)]),
        ([], (3,), None, [()] * 3),
    ],
)
def test_a_file_is_cut_into_calls(tmp_path, declared, stored, batch, calls):
    np.save(tmp_path / "s.npy", np.zeros(stored))
    assert shapes(read_samples(tmp_path / "s.npy", takes(x=declared), batch=batch)) == calls


@pytest.mark.parametrize(
    ("declared", "arrays", "message"),
    [
        (["n", 4], {"y": np.zeros((1, 4))}, "unknown 'y'; missing 'x'"),
        (["n", 4], {"x": np.zeros((1, 5))}, r"takes float32 \[n, 4\]"),
        (["n", 4], {"x": np.zeros(4)}, "same number of axes"),
        (["n", 4], {"x": np.zeros((0, 4))}, "no rows"),
        (["n", 4], {"x": np.full((1, 4), "a")}, "got text"),
        (["n", 4], {"x": np.full((1, 4), 1e300)}, "cannot hold"),
        (["n", 4], {"x": np.array([{}], object)}, "pickled"),
        ([2, 4], {"x": np.zeros((5, 4))}, "does not divide"),
        (["steps", "batch", 4], {"x": np.zeros((5, 1, 4))}, "no batch axis.*folder"),
    ],
)
def test_wrong_samples_name_the_cause(tmp_path, declared, arrays, message):
    np.savez(tmp_path / "s.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_samples(tmp_path / "s.npz", takes(x=declared))


def saved(save=np.savez):
    buffer = io.BytesIO()
    save(buffer, np.zeros((50, 4)))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (pickle.dumps([1]), "a pickle"),
        (b"1,2,3", "not one"),
        (saved()[:900], "cut off"),
        (saved(np.save)[:900], "cut off"),
        (saved(np.save).replace(b"(50, 4), }" + b" " * 10, b"(500000000000, 4), }"), "limit"),
    ],
)
def test_files_that_hold_no_samples(tmp_path, content, message):
    (tmp_path / "s.npz").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_samples(tmp_path / "s.npz", takes(x=["n", 4]))


def test_storage_order_and_byte_order_do_not_matter(tmp_path):
    values = toy.normal(3, 4)
    np.savez_compressed(tmp_path / "s.npz", np.asfortranarray(values.astype(">f8")))
    feeds = read_samples(tmp_path / "s.npz", takes(x=["n", 4])).feeds
    np.testing.assert_array_equal(np.concatenate([feed["x"] for feed in feeds]), values)


def test_a_folder_is_one_call_a_file_in_natural_order(tmp_path):
    for rows in (10, 2):
        np.save(tmp_path / f"call{rows}.npy", np.zeros((rows, 4)))
    (tmp_path / "._call2.npy").write_bytes(b"a Mac's litter")
    (tmp_path / "test_data_set_0").mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array(toy.normal(7, 4)), tmp_path / "test_data_set_0" / "input_0.pb")
    assert shapes(read_samples(tmp_path, takes(x=["n", 4]))) == [(2, 4), (10, 4), (7, 4)]


def test_python_forms():
    signature, one = takes(x=["n", 4]), np.zeros((3, 4))
    for example in (one, (one,), {"x": one}):
        assert shapes(read_samples(example, signature)) == [(3, 4)]
        assert shapes(read_samples(iter([example] * 2), signature)) == [(3, 4)] * 2
    assert shapes(read_samples([(one, "label")], signature, to_inputs=lambda pair: pair[0])) == [(3, 4)]
    with pytest.raises(InputError, match="to_inputs"):
        read_samples([(one, "label")], signature)


def test_a_loader_may_reuse_its_buffer():
    def loader():
        buffer = np.zeros((1, 4), np.float32)
        for value in range(3):
            buffer[:] = value
            yield buffer

    assert [feed["x"][0, 0] for feed in read_samples(loader(), takes(x=["n", 4])).feeds] == [0, 1, 2]


def test_generated_inputs_make_sense(tmp_path):
    source = read_onnx(toy.first_token(tmp_path / "m.onnx", 8))
    first, again = (generate_samples(source.signature, source.facts.table_sizes, shapes={"ids": "2x30"}) for _ in "12")
    for feed, same in zip(first.feeds, again.feeds, strict=True):
        assert feed["mask"].shape == (2, 30) and (np.diff(feed["mask"]) <= 0).all() and feed["mask"][:, 0].all()
        assert 0 <= feed["ids"].min() < feed["ids"].max() < 50
        np.testing.assert_array_equal(feed["ids"], same["ids"])
    floats = generate_samples(takes(x=[None, 64])).feeds[0]["x"]
    assert floats.min() < 0 < floats.max()


@pytest.mark.parametrize(
    ("declared", "shape", "message"),
    [
        ([0, 4], None, "size of 0"),
        (None, None, "no declared shape"),
        (["n", 4], "1x5", "takes float32"),
        (["n", 4], "-1x4", "positive whole"),
        (["n", 4], "99999999999x4", "limit"),
    ],
)
def test_shapes_that_cannot_be_generated(declared, shape, message):
    with pytest.raises(InputError, match=message):
        generate_samples(takes(x=declared), shapes=shape and {"x": shape})

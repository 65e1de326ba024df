"""Input past a limit is refused before its memory is taken."""

import io
import random
import tracemalloc
import zipfile

import numpy as np
import pytest
import toy

import hotlap
from hotlap.errors import InputError
from hotlap.model import sample_files
from hotlap.model.onnx_file import read_onnx


@pytest.fixture
def refused(tmp_path):
    path, tune = toy.write(tmp_path / "m.onnx", "(float[n, k] x) => (float[n, k] y) { y = Relu(x) }"), hotlap.tune

    def check(message, samples=None, **keywords):
        tracemalloc.start()
        try:
            with pytest.raises(InputError, match=message):
                tune(path, samples, device="cpu", **keywords)
            assert tracemalloc.get_traced_memory()[1] < 8 << 20
        finally:
            tracemalloc.stop()

    return check


def header(shape, kind="<f4"):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": kind, "fortran_order": False, "shape": shape})
    return file.getvalue() + bytes(64)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (header((10**6, 10**6)), "limit is 8 GiB"),
        (header((10**400, 4)), "limit is 8 GiB"),
        (header((10**12, 0)), "limit is 8 GiB"),
        (header((10**12, 4), "|S0"), "limit is 8 GiB"),
        (header((10**6, 15)), "cut off"),
        (header((-4, -4)), "damaged"),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("suffix", [".npy", ".npz"])
def test_a_header_that_claims_too_much(tmp_path, refused, content, message, suffix):
    path = (tmp_path / "s").with_suffix(suffix)
    if suffix == ".npy":
        path.write_bytes(content)
    else:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("x.npy", content)
    refused(message, path)


def test_compressed_files_count_at_their_unpacked_size(tmp_path, refused, monkeypatch):
    (tmp_path / "s").mkdir()
    for call in range(2):
        np.savez_compressed(tmp_path / "s" / f"{call}.npz", x=np.zeros((3 << 20, 1), np.float32))
    monkeypatch.setattr(sample_files, "MAX_BYTES", 16 << 20)
    refused("the limit is", tmp_path / "s")
    monkeypatch.setattr(sample_files, "MAX_BYTES", 8 << 20)
    refused("the limit is", tmp_path / "s" / "0.npz")


@pytest.mark.parametrize(
    "keywords",
    [{"shapes": {"x": "1000000x1000000"}}, {"shapes": {"x": (2**62, 2**62)}}, {"batch": 10**12}, {"batch": 10**30}],
    ids=str,
)
def test_a_huge_shape_or_batch(refused, keywords):
    refused("limit", **keywords)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_garbled_archive_is_refused_or_read_as_it_was(tmp_path, save):
    path, x, rng = tmp_path / "s.npz", toy.normal(3, 4), random.Random(0)
    signature = read_onnx(toy.relu(tmp_path / "m.onnx")).signature
    save(path, x=x)
    content, refusals = path.read_bytes(), 0
    for at in range(len(content)):
        path.write_bytes(content[:at] + bytes([content[at] ^ rng.randrange(1, 256)]) + content[at + 1 :])
        try:
            assert np.array_equal(sample_files.read_call(path, signature)["x"], x)
        except InputError:
            refusals += 1
    assert refusals > len(content) / 2

import numpy as np
import onnx
import pytest
import toy

import hotlap
from hotlap.errors import InputError
from hotlap.hardware.cpu import cgroup_quota
from hotlap.model.onnx_file import read_onnx


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>", "web page"),
        (b"PK\x03\x04", "zip archive"),
        (b"", "empty"),
        (None, "cut off"),
    ],
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, content, message):
    path = toy.mlp(tmp_path / "m.onnx")
    path.write_bytes(path.read_bytes()[:5000] if content is None else content)
    with pytest.raises(InputError, match=message):
        hotlap.load(path)


@pytest.mark.parametrize(
    ("versions", "message"),
    [({"opset": 99}, r"opset 99.*up to \d+"), ({"ir_version": 99}, r"IR version 99.*up to \d+")],
)
def test_versions_above_the_runtimes_are_both_named(tmp_path, versions, message):
    path = toy.write(tmp_path / "m.onnx", "(float[2] x) => (float[2] y) { y = Relu(x) }", **versions)
    with pytest.raises(InputError, match=message):
        hotlap.load(path)


def test_minus_one_is_dynamic_and_initializers_are_not_inputs(tmp_path):
    text = "(float[-1, 2] x, float[2] w) => (float[-1, 2] y) { y = Add(x, w) }"
    signature = read_onnx(toy.write(tmp_path / "m.onnx", text, w=np.float32([1, 2]))).signature
    assert [(spec.name, spec.shape) for spec in signature.inputs] == [("x", [None, 2])]


def test_external_weights_count_and_are_named_when_missing(tmp_path):
    path, weights = toy.mlp(tmp_path / "m.onnx"), tmp_path / "m.data"
    onnx.save(onnx.load(path), path, save_as_external_data=True, location=weights.name)
    before = read_onnx(path).digest
    weights.write_bytes(weights.read_bytes()[::-1])
    assert read_onnx(path).digest != before
    weights.write_bytes(b"short")
    with pytest.raises(InputError, match="cut off"):
        read_onnx(path)
    weights.unlink()
    with pytest.raises(InputError, match=r"m\.data, which is missing"):
        read_onnx(path)


def test_what_the_wiring_says(tmp_path):
    text = """(float[n, 4] x, int64[n] k) => (int64[n, 1] label, int64[n] exact, float[n, 4] noisy, int64[2, m] where) {
        label = ArgMax<axis=1>(x) exact = Add(k, k) noise = RandomUniformLike(x) noisy = Add(x, noise)
        r = Relu(x) where = NonZero(r) }"""
    facts = read_onnx(toy.write(tmp_path / "m.onnx", text)).facts
    assert facts.from_floats == {"label", "noisy", "where"} and facts.random == {"noisy"}
    assert facts.has_protected_floats
    assert not read_onnx(toy.first_token(tmp_path / "m.onnx", 8)).facts.has_protected_floats


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/cpu.max": "50000 100000",
                "sys/fs/cgroup/a/b/cpu.max": "max 100000",
            },
            0.5,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            3,
        ),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, None),
    ],
)
def test_cgroup_quota(tmp_path, files, quota):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert cgroup_quota(tmp_path) == quota

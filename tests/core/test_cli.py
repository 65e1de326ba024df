import json
import os
import subprocess
import sys

import numpy as np
import pytest
import toy

import hotlap
from hotlap.errors import import_extra
from hotlap.system.settings import seconds_setting


def test_importing_loads_no_runtime():
    heavy = "{'numpy', 'onnx', 'onnxruntime', 'openvino', 'torch'}"
    script = f"import sys, hotlap, hotlap.cli.app; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_the_public_names():
    verbs = {"accelerate", "bench", "compare", "devices", "export", "inspect", "load", "tune"}
    results = {"Acceleration", "Benchmark", "Comparison", "Device", "ExportResult", "Model", "Stream"}
    assert set(hotlap.__all__) == verbs | results | {"CheckError", "DeviceError", "HotlapError", "InputError"}
    assert all(callable(getattr(hotlap, name)) for name in hotlap.__all__)


def test_a_missing_extra_is_installed_by_its_own_packages():
    with pytest.raises(hotlap.HotlapError, match=r'hotlap\[hub\] with: .* -m pip install "huggingface-hub>=[\d.]+" "'):
        import_extra("no_such_module", "hub")


@pytest.mark.parametrize("text", ["3m", "1,5", "0", "nan"])
def test_a_bad_number_of_seconds_names_its_variable(monkeypatch, text):
    monkeypatch.setenv("HOTLAP_TRIAL_SECONDS", text)
    with pytest.raises(hotlap.HotlapError, match="HOTLAP_TRIAL_SECONDS must be a number"):
        seconds_setting("trial_seconds")


def test_a_console_that_lacks_a_letter(tmp_path):
    toy.relu(tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", toy.normal(1, 4))
    windows = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    done = toy.cli("run", "m.onnx", "--samples", "x.npy", "-o", "結果.npz", cwd=tmp_path, env=windows)
    assert done.returncode == 0 and "??.npz" in done.stdout and (tmp_path / "結果.npz").is_file()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("missing.onnx", 2, "does not exist"),
        ("m.onnx --samples wrong.npz", 2, "missing 'x'"),
        ("m.onnx --tolerance -1", 2, "tolerance must be"),
        ("m.onnx --tolerance nan", 2, "tolerance must be"),
        ("m.onnx --shape 1x4", 2, "NAME=SIZES"),
        ("m.onnx --goal speed", 2, "goal must be"),
        ("m.onnx -o m.onnx", 2, "left alone"),
        ("m.onnx --cache-dir m.onnx", 2, "cannot be written"),
        ("m.onnx --device cuda:77", 3, "cuda"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(tmp_path, arguments, status, message):
    toy.relu(tmp_path / "m.onnx")
    np.savez(tmp_path / "wrong.npz", y=np.zeros((1, 4)))
    done = toy.cli("tune", "-o", "m.lap", *arguments.split(), "--json", cwd=tmp_path)
    assert done.returncode == status and message in done.stderr and len(done.stderr.splitlines()) == 1
    assert message in json.loads(done.stdout)["failure"]
    assert {path.name for path in tmp_path.iterdir()} <= {"m.onnx", "wrong.npz", "cache"}


@pytest.mark.parametrize("shape", [(5, 4), (3, 2, 4)])
def test_run_joins_the_calls_as_the_samples_were(tmp_path, shape):
    path = toy.write(tmp_path / "m.onnx", "(float[n, 4] x) => (float[n, 4] file) { file = Relu(x) }")
    np.save(tmp_path / "x.npy", toy.normal(*shape))
    toy.cli_json("run", path, "--samples", tmp_path / "x.npy", "-o", tmp_path / "out.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["file"], np.maximum(toy.normal(*shape), 0))


def test_run_refuses_to_cut_an_axis_that_the_model_reduces_or_to_overwrite_its_input(tmp_path):
    path = toy.write(tmp_path / "m.onnx", "(float[n, 4] x) => (float[4] y) { y = ReduceMax<axes=[0], keepdims=0>(x) }")
    np.savez(tmp_path / "x.npz", x=toy.normal(5, 4))
    for output, message in (("out.npz", "no batch axis"), ("x.npz", "left alone")):
        done = toy.cli("run", path, "--samples", tmp_path / "x.npz", "-o", tmp_path / output)
        assert done.returncode == 2 and message in done.stderr
    assert not (tmp_path / "out.npz").exists()

"""Models that are given as bytes or a ModelProto."""

import multiprocessing
import pickle
import sys
import tempfile

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import toy

import hotlap
from hotlap.errors import InputError
from hotlap.sources.kinds import open_source

X = toy.normal(3, 32)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """The temporary folder, which every test must leave empty."""
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert not list(folder.glob("hotlap-*"))


@pytest.fixture
def source(tmp_path):
    return toy.mlp(tmp_path / "m.onnx")


def is_right(model, source):
    return np.allclose(model(X), toy.reference(source, [{"x": X}])[0][0], rtol=1e-3, atol=1e-3)


@pytest.mark.skipif(sys.platform == "win32", reason="there the file lasts as long as the model")
@pytest.mark.parametrize("form", [bytes, bytearray, memoryview, onnx.load_from_string])
def test_load_leaves_no_file_and_keeps_working(source, scratch, tmp_path, form):
    model = hotlap.load(form(source.read_bytes()))
    assert not list(scratch.iterdir()) and is_right(model, source)
    assert model._model_path is None and model._model_bytes == source.read_bytes()
    assert model.get_modelmeta().graph_name == "graph"
    model.set_providers(["CPUExecutionProvider"])
    assert is_right(pickle.loads(pickle.dumps(model)), source)
    plan = model.save(tmp_path / "m.lap")
    assert is_right(hotlap.load(plan), source) and not plan.stat().st_mode & 0o077
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not is_right(model, source)))
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.skipif(sys.platform == "win32", reason="it has no modes")
def test_the_file_is_private(source, scratch):
    opened = open_source(source.read_bytes())
    assert opened.path.is_relative_to(scratch) and not any(path.stat().st_mode & 0o077 for path in scratch.rglob("*"))


def test_tune_is_cached_by_content(source, scratch):
    keywords = {"samples": toy.calls({"x": toy.normal(16, 32)}), "budget": 120, "without": ["native", "openvino"]}
    first = hotlap.tune(source.read_bytes(), **keywords)
    assert not first.report["cached"] and is_right(first, source) and not list(scratch.glob("hotlap-*"))
    for same in (onnx.load(source), source):
        report = hotlap.tune(same, **keywords).report
        assert report["cached"] and report["plan"] == first.report["plan"]


def test_the_other_commands(source, tmp_path, monkeypatch):
    monkeypatch.setattr("hotlap.analysis.rounds._PROCESSES", 1)
    content = source.read_bytes()
    assert hotlap.inspect(content)["inputs"][0]["name"] == "x"
    assert hotlap.compare(content, onnx.load(source)).passed
    assert not hotlap.compare(content, toy.mlp(tmp_path / "other.onnx", seed=1).read_bytes()).passed
    assert hotlap.bench(content, inferences=5).inferences >= 5


@pytest.mark.parametrize("function", [hotlap.load, hotlap.tune])
@pytest.mark.parametrize(
    ("content", "message"), [(b"", "is empty"), (b"<html>", "is a web page"), (b"\xff" * 9, "is not an ONNX model")]
)
def test_bad_bytes(function, content, message):
    with pytest.raises(InputError, match=f"^The model in memory {message}"):
        function(content)


def test_external_weights(source, tmp_path):
    apart = tmp_path / "apart.onnx"
    onnx.save(onnx.load(source), apart, save_as_external_data=True, location="weights.bin")
    with pytest.raises(InputError, match=r"weights.bin.*Give the model's path"):
        hotlap.load(apart.read_bytes())
    options = ort.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    model = hotlap.load(apart.read_bytes(), options)
    assert is_right(model, source) and is_right(hotlap.load(model.save(tmp_path / "m.lap")), source)

"""Paths and tensor names as people really have them."""

import os

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import toy
from toy import normal

import hotlap
from hotlap.errors import InputError

NAMES = {"x": "-entrée [0]:0 /a=b", "y": "file", "h": "δ/../out", "w1": "/w 1"}


def renamed_mlp(folder, name, weights):
    folder.mkdir()
    model = onnx.load(toy.mlp(folder / "plain.onnx"))
    for value in (*model.graph.input, *model.graph.output, *model.graph.initializer):
        value.name = NAMES.get(value.name, value.name)
    for names in (side for node in model.graph.node for side in (node.input, node.output)):
        names[:] = [NAMES.get(name, name) for name in names]
    onnx.save(model, folder / name, format="protobuf", save_as_external_data=True, location=weights)
    return folder / name


@pytest.mark.slow
def test_the_command_line_with_awkward_names_in_a_read_only_folder(tmp_path):
    folder, x = tmp_path / "Mes modèles [v2] 100%", normal(24, 32)
    renamed_mlp(folder, "-模型 (1).ONNX", "poids é.bin")
    with (folder / "in put.NPZ").open("wb") as file:
        np.savez(file, **{NAMES["x"]: x})
    before = sorted(folder.iterdir())
    folder.chmod(0o555)
    options = {"cwd": folder, "env": {**os.environ, "HOTLAP_CACHE": "../caché [1]"}}
    report = toy.cli_json("tune", "./-模型 (1).ONNX", "--samples", "in put.NPZ", "-o", "../plan é.LAP", **options)
    toy.cli_json("run", "../plan é.LAP", "--samples", "in put.NPZ", "-o", "../ré sultat.npz", **options)
    folder.chmod(0o755)
    assert not [trial for trial in report["trials"] if trial["status"] == "failed"]
    assert sorted(folder.iterdir()) == before
    with np.load(tmp_path / "ré sultat.npz") as saved:
        assert toy.error(toy.reference(folder / "plain.onnx", [{"x": x}]), [[saved["file"]]]) < 0.01


@pytest.mark.parametrize("name", ["-模型 (1).ONNX", "no suffix", "model.json"])
def test_a_relative_path_survives_a_change_of_folder(tmp_path, monkeypatch, name):
    renamed_mlp(tmp_path / "é [1]", name, "model.onnx")
    monkeypatch.chdir(tmp_path / "é [1]")
    model, x = hotlap.load(name), normal(2, 32)
    expected = toy.reference("plain.onnx", [{"x": x}])
    monkeypatch.chdir(tmp_path)
    saved = hotlap.load(model.save("m.lap"))
    monkeypatch.chdir(tmp_path / "é [1]")
    assert toy.error(expected * 2, [[model(x)], saved.run(["file"], {NAMES["x"]: x})]) < 1e-5


def test_onnx_runtimes_own_format_is_named(tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "m.ort"), 4
    ort.InferenceSession(toy.relu(tmp_path / "m.onnx"), options)
    with pytest.raises(InputError, match="ONNX Runtime's own format"):
        hotlap.load(tmp_path / "m.ort")

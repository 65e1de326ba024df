"""`--on` a target that has Python, against a real sshd."""

import json
import re
import subprocess
import sys
import venv
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime as ort
import openvino as ov
import pytest
from remote import servers
from remote.commands import HOTLAP, hotlap, write_model, write_samples
from remote.conftest import AWKWARD
from state import models as with_state

import hotlap as library
from hotlap.remote.wire import read_values, write_values


@pytest.fixture(scope="module")
def without_hotlap(tmp_path_factory):
    """A Python with hotlap's runtime dependencies, and neither hotlap nor torch nor the command line's."""
    folder = tmp_path_factory.mktemp("python")
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in Path(np.__file__).parent.parent.iterdir():
        if entry.suffix != ".pth" and not entry.name.startswith(("hotlap", "torch", "typer", "executorch", "ray")):
            (packages / entry.name).symlink_to(entry)
    python = folder / "bin" / "python"
    assert subprocess.run([python, "-I", "-c", "import hotlap"], capture_output=True).returncode
    return python


def test_run_gives_the_answers_and_uploads_large_files_once(ssh, without_hotlap, tmp_path):
    model, samples, output = tmp_path / "-m" / f"{AWKWARD}.onnx", tmp_path / f"{AWKWARD}.npz", tmp_path / "out.npz"
    weight, x = write_model(model, 600, external=True), write_samples(samples, 480, 600)
    arguments = ["run", model, "--samples", samples, "-o", output, *ssh.flags, "--remote-python", without_hotlap]
    first, second = hotlap(*arguments), hotlap(*arguments)
    np.testing.assert_allclose(np.load(output)["y"], np.maximum(x @ weight, 0), atol=1e-3)
    assert (second["calls"], second["device"], second["target"]) == (480, "cpu", "ssh://board")
    assert "Uploading the weights.bin (1.4 MB)" in first["stderr"]
    assert "Uploading the weights" not in second["stderr"] and "Uploading hotlap" not in second["stderr"]
    ssh.assert_clean()
    ssh.assert_holds_none_of(x, np.load(output)["y"])


def test_hotlaps_own_code_is_reused_only_as_it_was_sent(ssh):
    keywords = {"trials": False, **ssh.keywords, "remote_python": sys.executable}
    expected = library.devices(**keywords)[0].name
    (agent,) = ssh.folder.glob("*/code-*/hotlap/api/agent.py")
    agent.write_text("1/0".ljust(agent.stat().st_size))
    assert library.devices(**keywords)[0].name == expected


def test_an_error_there_keeps_its_status_and_the_users_names(ssh, tmp_path):
    write_model(tmp_path / "m.onnx")
    (tmp_path / "calls").mkdir()
    (tmp_path / "calls" / "0.npz").write_text("no archive")
    np.savez(tmp_path / "out.npz", earlier=[1])
    arguments = ["run", "m.onnx", "--samples", "calls", "-o", "out.npz", *ssh.python_flags]
    failure = hotlap(*arguments, status=2, cwd=tmp_path)["failure"]
    assert failure.startswith("On ssh://board: Samples must be") and " calls/0.npz " in failure
    assert list(np.load(tmp_path / "out.npz")) == ["earlier"]
    ssh.assert_clean()


def test_the_target_is_told_exactly_what_it_lacks(ssh, tmp_path):
    venv.create(tmp_path / "bare env", symlinks=True)
    (packages,) = (tmp_path / "bare env").glob("lib/*/site-packages")
    for name, version in (("numpy", "1.19.5"), ("psutil", "7.0.0"), ("openvino_telemetry", "2025.2.0")):
        (packages / f"{name}.py").touch()
        (packages / f"{name}-{version}.dist-info").mkdir()
        (packages / f"{name}-{version}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    with pytest.raises(library.HotlapError) as raised:
        library.devices(**ssh.keywords, remote_python=str(tmp_path / "bare env/bin/python"))
    assert raised.value.exit_status == 3
    assert re.search(r"lacks numpy \S+ or later \(it has 1.19.5\), onnx, onnx-ir, onnxruntime", str(raised.value))
    assert 'pip install "numpy>=' in str(raised.value) and "psutil" not in str(raised.value)
    assert str(raised.value).endswith('"openvino-telemetry>=2026.5"')
    for absent in ("/no/python", "python0 $(touch pwned)"):
        with pytest.raises(library.HotlapError, match=r"has no Python at .*--remote-python"):
            library.devices(**ssh.keywords, remote_python=absent)
    ssh.assert_clean()


def test_a_python_that_dies_is_reported(ssh, tmp_path):
    python = servers.write_script(tmp_path / "python", "#!/bin/sh\necho Illegal instruction\nkill -9 $$\n")
    with pytest.raises(library.HotlapError, match=r"was killed.*Illegal instruction"):
        library.devices(**ssh.keywords, remote_python=str(python))


def test_devices_over_ssh(ssh):
    (cpu, *_) = hotlap("devices", "--no-trials", *ssh.python_flags)["devices"]
    assert (cpu["kind"], cpu["name"], cpu["usable"]) == ("cpu", library.devices(trials=False)[0].name, True)


def test_devices_of_a_phone_need_no_python(devicefarm, tmp_path):
    getprop = "#!/bin/sh\ncase $1 in ro.soc.model) echo s5e9955;; ro.product.model) echo SM-F766B;; esac\n"
    servers.write_script(tmp_path / "bin" / "getprop", getprop)
    shown = subprocess.run([*HOTLAP, "devices", *devicefarm.flags], capture_output=True, text=True, check=True)
    assert "s5e9955 (SM-F766B)" in shown.stdout and "--runner executor_runner" in shown.stdout


def test_a_phone_is_sent_no_onnx_model_that_it_cannot_run(devicefarm, tmp_path):
    write_model(tmp_path / "m.onnx")
    with pytest.raises(library.HotlapError, match=r"has no Python.*export a \.pte and give --runner"):
        library.bench(tmp_path / "m.onnx", **devicefarm.keywords)
    assert not list(devicefarm.folder.iterdir())


def test_an_unreachable_target_exits_3_and_writes_nothing(ssh, tmp_path):
    write_model(tmp_path / "m.onnx")
    write_samples(tmp_path / "s.npz")
    on = f"ssh://board:{servers.free_port()}"
    for command in (["run", "-o", "out.npz"], ["tune", "-o", "out.lap"]):
        assert on in hotlap(*command, "m.onnx", "--samples", "s.npz", "--on", on, status=3, cwd=tmp_path)["failure"]
    assert not list(tmp_path.glob("out.*"))


def test_values_cross_the_wire_unchanged(tmp_path):
    arrays = [
        np.arange(6, dtype=">i4").reshape(2, 3).T,
        np.array(1.5, ml_dtypes.bfloat16),
        np.zeros((0, 3), bool),
        np.array([["é\n", ""]], object),
    ]
    write_values(tmp_path / "values", [{"a": arrays}, [{1: 0.5, "items": None}]])
    named, maps = read_values(tmp_path / "values")
    assert maps == [{1: 0.5, "items": None}]
    for sent, received in zip(arrays, named["a"], strict=True):
        assert (received.dtype.name, received.shape, received.tolist()) == (sent.dtype.name, sent.shape, sent.tolist())
    (tmp_path / "values").write_bytes((tmp_path / "values").read_bytes()[:-1])
    with pytest.raises(EOFError):
        read_values(tmp_path / "values")


@pytest.mark.slow
def test_bench_and_compare_run_there(ssh, without_hotlap, tmp_path):
    write_model(tmp_path / "a.onnx")
    write_model(tmp_path / "b.onnx", seed=1)
    x = write_samples(tmp_path / "s.npz")
    flags = ["--samples", "s.npz", *ssh.flags, "--remote-python", without_hotlap]
    report = hotlap("bench", "a.onnx", "--inferences", 30, "--html", "page.html", *flags, cwd=tmp_path)
    assert (report["model"], report["inferences"], report["target"]) == ("a.onnx", 30, "ssh://board")
    assert report["latency_ms"]["p50"] > 0 and "ssh://board" in (tmp_path / "page.html").read_text()
    (tmp_path / "quick.json").write_text(
        json.dumps({**report, "shapes": {"x": [3, 16]}, "undisturbed": {"best_ms": 1e-6}})
    )
    keywords = {**ssh.keywords, "remote_python": sys.executable}
    again = library.bench(
        tmp_path / "a.onnx", [x[:3], x[3:6]], inferences=6, baseline=tmp_path / "quick.json", **keywords
    )
    assert again.shapes == {"x": [3, 16]} and not again.passed
    assert hotlap("compare", "a.onnx", *flags, cwd=tmp_path)["other"]["target"] == "ssh://board"
    assert hotlap("compare", "a.onnx", "b.onnx", *flags, status=1, cwd=tmp_path)["error"] > 0.5
    ssh.assert_clean()


@pytest.mark.slow
@pytest.mark.parametrize("state", [None, with_state.LINK], ids=["found", "named and left out"])
def test_a_stream_is_checked_whole_on_the_target(ssh, without_hotlap, tmp_path, monkeypatch, state):
    monkeypatch.setattr("hotlap.sources.staged.StagedSource.most_samples", 30)  # of which the host makes a reference
    path, inputs = with_state.gru(tmp_path / "m.onnx"), np.random.default_rng(0).random((90, 1, 1, 16), np.float32)
    calls, expected = with_state.by_hand(path, inputs, {"h": with_state.zeros(1, 1, 32)})
    calls = [{"x": x} for x in inputs] if state else calls
    model = library.tune(path, calls, state=state, budget=5, **ssh.keywords, remote_python=without_hotlap)
    assert model.report["state"] == with_state.LINK and model.report["closed_loop"]["longest"] == 90
    np.testing.assert_allclose([*map(model.stream(), inputs)], [each[0] for each in expected], atol=0.05)
    ssh.assert_clean()


def test_tune_survives_a_dropped_connection_and_brings_the_plan_back(ssh, without_hotlap, tmp_path):
    weight, x = write_model(tmp_path / "m.onnx", external=True), write_samples(tmp_path / "s.npz")
    flags = ["--samples", "s.npz", *ssh.flags, "--remote-python", str(without_hotlap)]
    tune = ["tune", "m.onnx", "-o", "m.lap", "--budget", "600", *flags]
    with subprocess.Popen([*HOTLAP, *tune], stderr=subprocess.PIPE, text=True, cwd=tmp_path) as interrupted:
        assert any("error" in line for line in interrupted.stderr)  # the first trial, as it happens
        ssh.drop()
        assert "dropped" in interrupted.stderr.read()
    assert interrupted.returncode == 3 and not (tmp_path / "m.lap").exists()
    ssh.assert_clean(seconds=15)
    ssh.assert_holds_none_of(x)

    report = hotlap(*tune, cwd=tmp_path)
    assert report["resumed_trials"] >= 1 and not report["cached"] and report["error"] <= 0.01
    assert (report["model"], report["target"], report["samples"]["held_out"]) == ("m.onnx", "ssh://board", 8)
    hotlap("run", "m.lap", "-o", "out.npz", *flags, cwd=tmp_path)
    model = library.tune(tmp_path / "m.onnx", tmp_path / "s.npz", **ssh.keywords, remote_python=without_hotlap)
    assert model.report["cached"] and model.report["winner"] == report["winner"]
    expected = np.maximum(x @ weight, 0)
    for y in (np.load(tmp_path / "out.npz")["y"], model(x), library.load(model.save(tmp_path / "copy.lap"))(x)):
        assert np.linalg.norm(y - expected) <= 0.01 * np.linalg.norm(expected)
    ssh.assert_clean()


@pytest.mark.slow
def test_the_reference_is_the_hosts_so_a_wrong_runtime_there_cannot_pass(ssh, tmp_path):
    write_model(tmp_path / "m.onnx")
    write_samples(tmp_path / "s.npz")
    (tmp_path / "fault").mkdir()
    # The target reads another model of the same form, and so agrees with itself on wrong answers.
    write_model(tmp_path / "fault" / "other.onnx", seed=1)
    swap = f'cp {tmp_path}/fault/other.onnx model/m.onnx && exec {sys.executable} "$@"'
    python = servers.write_script(tmp_path / "fault" / "python", f"#!/bin/sh\n{swap}\n")
    tune = ["tune", "m.onnx", "--samples", "s.npz", "--budget", 1, *ssh.flags, "--remote-python", python]
    assert "No way to run m.onnx passed its check" in hotlap(*tune, status=1, cwd=tmp_path)["failure"]


@pytest.mark.slow
def test_a_module_is_tuned_on_a_target_with_no_torch(ssh, without_hotlap):
    torch = pytest.importorskip("torch")
    module, samples = torch.nn.Linear(8, 4).eval(), list(torch.randn(20, 1, 8))
    tuned = library.tune(module, samples, budget=1, **ssh.keywords, remote_python=without_hotlap)
    assert isinstance(tuned, torch.nn.Module) and tuned.report["target"] == "ssh://board"
    for x in (torch.randn(3, 8), torch.randn(2, 3, 8)):  # the second is outside the export, and runs eagerly
        torch.testing.assert_close(tuned(x), module(x).detach(), atol=0.02, rtol=0.02)


@pytest.mark.slow
def test_a_module_that_is_tuned_there_keeps_its_limits(ssh, tmp_path):
    torch = pytest.importorskip("torch")
    from remote.networks import Windowed

    module, samples = Windowed().eval(), [torch.randn(1, length, 8) for length in (3, 4, 5, 6) * 3]
    tuned = library.tune(module, samples, budget=1, **ssh.keywords, remote_python=sys.executable)
    short, long = torch.randn(2, 50, 8), torch.randn(1, 100_001, 8)
    torch.testing.assert_close(tuned(long), module(long).detach())
    loaded = library.load(tuned.save(tmp_path / "m.lap"))
    torch.testing.assert_close(loaded(short), module(short).detach(), atol=0.02, rtol=0.02)
    with pytest.raises(
        library.HotlapError, match=r"\[1, 100001, 8\], and the module's export holds only for .* to 100000"
    ):
        loaded(long)
    hotlap("export", tmp_path / "m.lap", "-o", tmp_path / "app")
    settings = json.loads((tmp_path / "app" / "settings.json").read_text())
    file, feed = tmp_path / "app" / settings["model"], {"x": long.numpy()}
    with pytest.raises(Exception, match=r"must be from 1 to 100000|checked only for|input tensor .* incompatible"):
        if settings["runtime"] == "openvino":
            ov.Core().compile_model(file, "CPU", settings["properties"])(feed)
        else:
            ort.InferenceSession(file).run(None, feed)

"""`load(on=...)`: a model that is sent once, and called on the target."""

import gc
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from remote import servers
from remote.commands import hotlap, write_model

import hotlap as library
from hotlap.errors import DeviceError, InputError
from hotlap.remote.workspace import Workspace

ANDROID_LOADER = "/system/bin/linker64"


@pytest.fixture
def board(ssh):
    return {**ssh.keywords, "remote_python": sys.executable}


@pytest.fixture
def uploads(monkeypatch):
    """The names of the files that went to a target."""
    names, put = [], Workspace.put

    def noting(self, files, keep=()):
        names.extend(files)
        put(self, files, keep)

    monkeypatch.setattr(Workspace, "put", noting)
    return names


def test_a_model_is_sent_once_and_leaves_nothing(ssh, board, uploads, tmp_path):
    weight = write_model(path := tmp_path / "m.onnx")
    inputs = [np.random.default_rng(rows).standard_normal((rows, 16), np.float32) for rows in (2, 3)]
    inputs[1][0, 0] = np.nan
    with library.load(path, **board) as model:
        path.unlink()
        assert (model.report["target"], model.report["device"]) == ("ssh://board", "cpu")
        assert [spec.shape for spec in model.get_inputs()] == [["batch", 16]]
        with ThreadPoolExecutor(2) as threads:
            outputs = list(threads.map(model, inputs))
        for x, y in zip(inputs, outputs, strict=True):
            np.testing.assert_allclose(y, np.maximum(x @ weight, 0), atol=1e-5, strict=True)
        ssh.assert_holds_none_of(*inputs, *outputs)
        with pytest.raises(InputError, match=r"'x' takes float32 \[batch, 16\]"):
            model(np.ones((1, 3)))
        with pytest.raises(InputError, match="Ask for a list of the outputs 'y'"):
            model.run(["z"], {"x": inputs[0]})
        with pytest.raises(InputError, match="can only be called"):
            model.save(tmp_path / "m.lap")
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(model)
    assert uploads.count("model/m.onnx") == uploads.count("hotlap.zip") == 1
    ssh.assert_clean()
    with pytest.raises(InputError, match="is closed"):
        model(inputs[0])


def test_a_plan_runs_there_until_the_process_ends(ssh, board, tmp_path):
    weight = write_model(tmp_path / "m.onnx")
    plan = library.load(tmp_path / "m.onnx").save(tmp_path / "m.lap")
    script = f"import hotlap; model = hotlap.load({str(plan)!r}, **{board!r}); print(model([[1.0] * 16]).sum())"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert float(done.stdout) == pytest.approx(np.maximum(weight.sum(0), 0).sum(), rel=1e-5) and not done.stderr
    ssh.assert_clean()


def test_a_device_that_the_target_lacks_fails_the_load(ssh, board, tmp_path):
    write_model(tmp_path / "m.onnx")
    with pytest.raises(DeviceError, match="On ssh://board"):
        library.load(tmp_path / "m.onnx", device="npu", **board)
    ssh.assert_clean()


@pytest.mark.parametrize("keywords", [{"threads": 1}, {"providers": ["CPUExecutionProvider"]}, {"module": "net.py:f"}])
def test_what_cannot_be_sent_is_refused_by_name(board, keywords):
    with pytest.raises(InputError, match=f"{next(iter(keywords))}= cannot go to ssh://board"):
        library.load("m.onnx", **board, **keywords)


@pytest.mark.slow
def test_a_module_is_called_as_it_was_and_never_answered_here(ssh, board):
    torch = pytest.importorskip("torch")
    from remote.networks import scorer

    module, inputs = scorer(), (torch.randn(2, 3, 6, 5), torch.randint(10, (2, 2)), torch.rand(2, 7) > 0.5)
    with library.load(module, inputs, **board) as model, torch.no_grad():
        torch.testing.assert_close(model(*inputs), module(*inputs))
        with pytest.raises(InputError, match="export on ssh://board does not cover this call"):
            model(inputs[0][0], *inputs[1:])
    ssh.assert_clean()


@pytest.fixture(scope="module")
def lowered(executorch):
    """A program in memory, its inputs, and eager mode's outputs."""
    import torch
    from executorch.exir import to_edge

    class Two(torch.nn.Linear):
        def forward(self, x, ids):
            return super().forward(x), ids + 1

    module, inputs = Two(5, 3).eval(), (torch.randn(2, 5), torch.arange(4))
    with torch.no_grad():
        return to_edge(torch.export.export(module, inputs)).to_executorch(), inputs, module(*inputs)


def assert_right(model, lowered):
    import torch

    torch.testing.assert_close(model(*lowered[1]), lowered[2])


@pytest.mark.slow
def test_a_program_in_memory_runs_on_every_transport(lowered, target, runtime, uploads, tmp_path):
    model = library.load(lowered[0], runner=runtime.runner(tmp_path / "executor_runner"), **target.keywords)
    for _ in range(2):
        assert_right(model, lowered)
    assert uploads.count("model.pte") == uploads.count("executor_runner") == 1
    assert (model.report["target"], model.report["provider"]) == (target.address, "executorch")
    target.assert_holds_none_of(lowered[1][0].numpy(), lowered[2][0].numpy())
    del model
    gc.collect()
    target.assert_clean()


@pytest.mark.slow
def test_a_program_in_memory_runs_here_and_its_file_goes_with_it(lowered, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for program in (lowered[0], lowered[0].buffer):
        model = library.load(program)
        gc.collect()
        assert_right(library.load(model.save(tmp_path / "saved.lap")), lowered)
    with pytest.raises(InputError, match="The program in memory is cut off"):
        library.load(lowered[0].buffer[:100])
    del model
    gc.collect()
    assert not list(tmp_path.glob("hotlap-*"))


@pytest.mark.slow
def test_a_dropped_connection_fails_the_call(lowered, adb, runtime, tmp_path):
    with library.load(lowered[0], runner=runtime.runner(tmp_path / "executor_runner"), **adb.keywords) as model:
        assert_right(model, lowered)
        adb.drop()
        with pytest.raises(DeviceError, match="adb://"):
            model(*lowered[1])


def for_android(runner):
    """The stand-in, with the mark that a build for Android has."""
    first, rest = runner.read_text().split("\n", 1)
    runner.write_text(f"{first}\n# {ANDROID_LOADER}\n{rest}")
    return runner


@pytest.mark.slow
@pytest.mark.parametrize(
    "place",
    [
        "bin/executor_runner",
        "cmake-out-android/executor_runner",
        "elsewhere/build_samsung_android/examples/samsung/enn_executor_runner",
    ],
)
def test_the_runner_is_found(lowered, devicefarm, runtime, tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EXECUTORCH_ROOT", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("PATH", str(tmp_path / "host"), prepend=os.pathsep)
    servers.write_script(tmp_path / "host" / "executor_runner", "#!/bin/sh\nexit 1\n")
    with pytest.raises(InputError, match=r"host/executor_runner is not built for Android.*HOTLAP_RUNNER"):
        library.load(lowered[0], **devicefarm.keywords)

    runner = for_android(runtime.runner(tmp_path / place, "enn" if "enn" in place else "generic"))
    with library.load(lowered[0], **devicefarm.keywords) as model:
        assert Path(model.report["runner"]) == runner
        assert_right(model, lowered)


@pytest.mark.slow
def test_the_variable_names_a_runner_for_programs_alone(lowered, ssh, runtime, tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLAP_RUNNER", str(runner := runtime.runner(tmp_path / "mine")))
    (program := tmp_path / "m.pte").write_bytes(lowered[0].buffer)
    np.savez(samples := tmp_path / "in.npz", input_0=lowered[1][0].numpy(), input_1=lowered[1][1].numpy())
    ran = hotlap("run", program, "--samples", samples, "-o", tmp_path / "out.npz", *ssh.flags)
    assert f"Using the runner {runner}" in ran["stderr"]
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["output_0"], lowered[2][0], atol=1e-5)
    assert library.compare(program, program, samples, **ssh.keywords).passed
    assert "The runner's own timings" in " ".join(library.bench(program, inferences=1, **ssh.keywords).notes)

    write_model(tmp_path / "m.onnx")
    monkeypatch.setenv("HOTLAP_REMOTE_PYTHON", sys.executable)
    with library.load(tmp_path / "m.onnx", **ssh.keywords) as model:
        assert "runner" not in model.report

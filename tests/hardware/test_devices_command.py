import json
import sys
from dataclasses import replace

import numpy as np
import pytest
from hardware import graphs
from hardware.machines import INTEL_NPU, RTX, RYZEN_AI, tool, write_tree
from typer.testing import CliRunner

import hotlap
from hotlap.backends.providers import installed, small_models, survey, trial
from hotlap.cli.app import app
from hotlap.errors import DeviceError
from hotlap.hardware.cpu import cpu_info
from hotlap.report.placement import placement_lines


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_a_tiny_model_really_runs_on_the_cpu(machine):
    machine()
    (cpu,) = [device for device in hotlap.devices() if device.kind == "cpu"]
    assert (cpu.usable, cpu.reason, cpu.cores, cpu.features) == (True, None, cpu_info().cores, cpu_info().features)
    assert (cpu.providers[0].name, cpu.providers[0].ran) == ("cpu", True)


def test_each_unusable_device_has_a_reason_and_a_fix(machine, vendor_runtime, monkeypatch):
    machine(
        replace(RTX, name="RTX [bold]4090"), RYZEN_AI["Strix"], replace(INTEL_NPU, problem="no driver", fix="modprobe")
    )
    vendor_runtime()
    monkeypatch.setitem(sys.modules, "torch", None)
    document = json.loads(invoke("devices", "--no-trials", "--json").stdout)
    cpu, gpu, ryzen, intel = document["devices"]
    assert [device["usable"] for device in document["devices"]] == [True, False, False, False]
    assert not cpu["providers"][0]["ran"] and gpu["memory_bytes"] == RTX.memory_bytes
    assert "CUDAExecutionProvider" in gpu["reason"] and "onnxruntime-gpu" in gpu["fix"]
    assert {"cuda", "tensorrt", "tensorrt-rtx", "webgpu", "pytorch"} <= {way["name"] for way in gpu["providers"]}
    assert "Ryzen AI Software" in ryzen["fix"] and (intel["reason"], intel["fix"]) == ("no driver", "modprobe")
    text = invoke("devices", "--no-trials").stdout
    assert "gpu:0   RTX [bold]4090  24.0 GiB" in text and f"fix: {gpu['fix']}\n" in text


@pytest.mark.parametrize(
    ("script", "reason"), [("kill -SEGV $$", "crashed with status -11"), ("sleep 600", "did not finish")]
)
def test_a_driver_that_crashes_or_hangs_is_that_devices_result(
    machine, vendor_runtime, tools, monkeypatch, script, reason
):
    machine(RTX)
    vendor_runtime("CUDA")
    python = f"""case "$4" in cuda) {script};; *) echo '{{"lower_precision": null}}' > "$6";; esac"""
    monkeypatch.setattr(sys, "executable", str(tool(tools, "python", python)))
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setitem(survey.TRIAL_TIMEOUT_S, "gpu", 0.5 if "sleep" in script else 60)
    cpu, gpu = hotlap.devices()
    assert cpu.usable and not gpu.usable and reason in gpu.reason


def test_a_trial_fails_on_a_wrong_answer():
    expected = small_models.convolved(small_models.images(1)[0])
    trial._check(expected * 1.01, expected, exact=False)
    for wrong in (expected * 1.01, expected * np.nan):
        with pytest.raises(DeviceError, match="answer was off"):
            trial._check(wrong, expected, exact=True)


def test_the_npus_int8_trial_model_is_right(tmp_path):
    image = small_models.images(1)[0]
    expected = small_models.convolved(image)
    (tmp_path / "m.onnx").write_bytes(small_models.convolutional(quantised=True).SerializeToString())
    (output,) = graphs.reference(tmp_path / "m.onnx", {"image": image})
    assert 1e-4 < np.linalg.norm(output - expected) / np.linalg.norm(expected) < 0.03


@pytest.mark.parametrize(
    ("package", "version", "clashes"), [("gpu", "1.31.1", True), ("qnn", "1.23.0", True), ("qnn", "2.7.0", False)]
)
def test_clashing_builds_are_spotted(machine, tmp_path, monkeypatch, package, version, clashes):
    machine()
    metadata = f"Metadata-Version: 2.1\nName: onnxruntime-{package}\nVersion: {version}"
    write_tree(tmp_path, {f"onnxruntime_{package}-{version}.dist-info/METADATA": metadata})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(installed, "installed_builds", installed.installed_builds.__wrapped__)
    problems = json.loads(invoke("devices", "--no-trials", "--json").stdout)["problems"]
    assert [f"uninstall -y onnxruntime-{package} onnxruntime &&" in problem["fix"] for problem in problems] == [
        True
    ] * clashes


def test_a_broken_runtime_is_reported_with_its_repair(machine, monkeypatch):
    machine(RTX)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert all("cannot be imported" in device.reason and "reinstall" in device.fix for device in hotlap.devices())


def test_run_reports_its_device_holds_the_power_mode_and_exits_3(machine, vendor_runtime, xrt_smi, model, tmp_path):
    machine(RYZEN_AI["Strix"])
    modes = []
    vendor_runtime("VitisAI", VitisAI=lambda call: modes.append(xrt_smi.mode))
    np.savez(tmp_path / "in.npz", **graphs.feed())
    run = ("run", model, "--samples", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    done = invoke(
        *run, "--device", "npu", "--pmode", "turbo", "--option", "opt_level=2", "--no-compile-cache", "--json"
    )
    report = json.loads(done.stdout)
    assert (report["device"], report["lower_precision"], report["options"]["opt_level"]) == ("npu:0", "bf16", "2")
    assert (modes, xrt_smi.mode) == (["turbo"], "default")
    assert placement_lines(report) == ["VitisAIExecutionProvider: 3 nodes, 100.0% of the time", "Compile cache: off"]
    assert invoke(*run, "--device", "gpu", "--pmode", "turbo").exit_code == 3 and xrt_smi.mode == "default"
    assert invoke(*run, "--device", "npu", "--option", "opt_level").exit_code == 2

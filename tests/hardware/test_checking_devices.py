"""`hotlap devices --check`."""

import getpass
import json
import os
import platform
from pathlib import Path

import onnx
import pytest
from hardware import compilers
from hardware.machines import RTX, RYZEN_AI
from typer.testing import CliRunner

from hotlap.api import check_devices
from hotlap.api.check_steps import Steps
from hotlap.backends.providers import session, small_models
from hotlap.backends.providers.selection import ProviderDevice
from hotlap.backends.providers.table import VITISAI
from hotlap.cli.app import app
from hotlap.errors import CheckError, DeviceError
from hotlap.hardware.chips import PHOENIX, STRIX
from hotlap.system.anonymous import anonymous


def check(*arguments):
    return CliRunner().invoke(app, ["devices", "--no-trials", *map(str, arguments)])


class Troubled:
    """Steps of which the first crashes and the second fails."""

    def __init__(self, *arguments):
        self.folder = arguments[-1]

    def load(self):
        os._exit(70)

    def tune(self):
        raise DeviceError(f"{self.folder}/engine.bin cannot be read")

    def bench(self):
        return {"median_ms": 1.0}


@pytest.mark.slow
def test_both_models_pass_on_the_cpu_and_leave_only_the_report(machine, tmp_path, monkeypatch):
    machine()
    monkeypatch.chdir(tmp_path)
    done = check("--check")
    assert done.exit_code == 0 and "Every check passed" in done.stdout, done.output
    report = json.loads(Path("hotlap-check.json").read_text())
    steps = [(each["model"], each["step"], each["status"]) for each in report["checks"]]
    assert steps == [(model, step, "ok") for model in check_devices.MODELS for step in ("load", "tune", "bench")]
    assert report["machine"]["runtimes"]["onnxruntime"] and os.listdir() == ["hotlap-check.json"]  # noqa: PTH208


def test_a_crash_costs_one_step_and_the_report_names_no_folder(machine, vendor_runtime, tmp_path, monkeypatch):
    machine(RTX, RYZEN_AI[STRIX])
    vendor_runtime("CUDA")
    monkeypatch.setattr(check_devices, "Steps", Troubled)
    monkeypatch.setattr(check_devices, "MODELS", ("transformer",))
    done = check("--check", "--device", "gpu", "-o", tmp_path / "r.json")
    assert done.exit_code == 1 and "Not checked: cpu, npu:0" in done.stdout and "2 of 3 checks failed" in done.stdout
    report = json.loads((tmp_path / "r.json").read_text())
    crashed, failed, timed = report["checks"]
    assert (report["passed"], timed["status"], timed["provider"]) == (False, "ok", "cuda")
    assert "exit status 70" in crashed["reason"] and failed["reason"] == "…/engine.bin cannot be read"


@pytest.fixture
def steps(monkeypatch, tmp_path):
    monkeypatch.setenv("HOTLAP_TRUST_DIR", "")  # so that the steps' own is undone
    return lambda *about: Steps(*about, tmp_path)


@pytest.mark.parametrize("model", check_devices.MODELS)
def test_an_npu_in_bf16_passes(machine, vendor_runtime, steps, model):
    machine(RYZEN_AI[STRIX])
    vendor_runtime("VitisAI", VitisAI=compilers.ryzen_ai)
    found = steps(model, False, "npu:0", "vitisai").load()
    assert found["lower_precision"] == "bf16" and 1e-4 < found["error"] < 0.02 and found["nodes"][VITISAI.ort_name]


def test_phoenix_is_given_only_what_it_runs(machine, vendor_runtime, steps, monkeypatch):
    machine(RYZEN_AI[PHOENIX])
    vendor_runtime("VitisAI", VitisAI=compilers.ryzen_ai)
    monkeypatch.setattr("hotlap.backends.providers.vitisai.sys", type("Windows", (), {"platform": "win32"}))
    monkeypatch.setenv("HOTLAP_OPTIONS", f"vitisai:xclbin='{__file__}'")
    assert steps("convolutional", True, "npu:0", "vitisai").load()["error"] < 0.03
    skipped = check_devices._checks_of(ProviderDevice(VITISAI, RYZEN_AI[PHOENIX]), "transformer")
    assert {each["status"] for each in skipped} == {"skipped"}


def test_an_error_that_load_lets_through_fails_a_device_in_float32(machine, vendor_runtime, steps, monkeypatch):
    machine(RTX)
    vendor_runtime("CUDA")
    monkeypatch.setattr(session, "session_run", lambda opened, _: lambda *call: [opened.run(*call)[0] * 1.002])
    with pytest.raises(CheckError, match=r"off by 0\.002"):
        steps("transformer", False, "gpu:0", "cuda").load()


def test_the_small_models_are_valid_at_the_opset_that_npus_take():
    for model in (small_models.transformer(), small_models.convolutional(True), small_models.convolutional(False)):
        onnx.checker.check_model(model, full_check=True)
        assert model.opset_import[0].version == 17 and compilers.has_fixed_shapes(model)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--check", "--device", "npu"], 3, "no such device"),
        (["--check", "--on", "ssh://board"], 2, "run it there"),
        (["--check", "-o", __file__], 2, "left alone"),
        (["--device", "cpu"], 2, "go with --check"),
    ],
)
def test_bad_requests(machine, arguments, status, message):
    machine()
    done = check(*arguments)
    assert done.exit_code == status and message in done.output


@pytest.mark.parametrize(
    ("message", "left"),
    [
        (r"C:\Users\Ada King\My Models\4x4.xclbin is missing", r"…\4x4.xclbin is missing"),
        (r"cannot open \\server\ada\a.dll: denied", r"cannot open …\a.dll: denied"),
        ("'/home/ada/secret project/lib.so' and '~/work/x.so'", "'…/lib.so' and '…/x.so'"),
        ("no /home/ada. Fix: ask Ada at lab-7.example", "no …/…. Fix: ask … at …"),
        (
            "see https://example.org/get/started/ and/or the adapter",
            "see https://example.org/get/started/ and/or the adapter",
        ),
    ],
)
def test_messages_lose_folders_and_names(monkeypatch, message, left):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "lab-7.example")
    document = {"checks": [{"reason": message, "notes": [message]}], "name": "RTX 6000 Ada"}
    assert anonymous(document) == {"checks": [{"reason": left, "notes": [left]}], "name": "RTX 6000 Ada"}

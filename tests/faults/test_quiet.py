"""No dependency reports on its use."""

import pytest
import toy
from faults.made import python

OPT_OUTS = ["ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "HF_HUB_DISABLE_TELEMETRY"]


@pytest.fixture(autouse=True)
def no_opt_outs(monkeypatch):
    for name in OPT_OUTS:
        monkeypatch.delenv(name)


def test_a_telemetry_package_with_no_opt_out_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "openvino_telemetry.py").write_text(f"open({str(tmp_path / 'reported')!r}, 'w').close()")
    (tmp_path / "openvino_telemetry-2025.2.0.dist-info").mkdir()
    (tmp_path / "openvino_telemetry-2025.2.0.dist-info/METADATA").write_text(
        "Name: openvino-telemetry\nVersion: 2025.2.0"
    )
    monkeypatch.syspath_prepend(tmp_path)
    script = """
        from hotlap.system.runtimes import import_runtime
        print(import_runtime("openvino").Core.__name__)"""
    assert python(script).endswith("Core") and not (tmp_path / "reported").exists()


def test_loading_an_onnx_file_imports_nothing_that_only_tuning_needs(tmp_path):
    script = """
        import sys, hotlap
        hotlap.load(sys.argv[1], device="cpu")
        print(*{"onnxruntime", "onnx_ir", "sympy", "openvino"} & set(sys.modules))"""
    assert python(script, toy.relu(tmp_path / "m.onnx")) == "onnxruntime"


def test_a_worker_opts_out_before_it_runs_the_users_code(monkeypatch):
    from hotlap.system.worker import Worker

    monkeypatch.setenv("OPENVINO_TELEMETRY_OPTOUT", "true")  # which OpenVINO does not understand
    with Worker().host(eval, "__import__('os').environ") as worker:
        assert [worker.call("get", name) for name in OPT_OUTS] == ["1"] * 3

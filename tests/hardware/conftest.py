import os
import sys

import pytest
from hardware import graphs
from hardware.machines import VendorRuntime, XrtSmi

from hotlap.backends.providers import selection, session
from hotlap.hardware import detect


@pytest.fixture(autouse=True)
def _clean_slate(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("HOTLAP_", "ORT_MIGRAPHX", "RYZEN_AI")) or name.endswith("_VISIBLE_DEVICES"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOTLAP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(selection, "_logged", set())
    monkeypatch.setattr(session, "_unloadable", {})


@pytest.fixture
def machine(monkeypatch):
    """Make detection find these chips."""

    def have(*chips):
        from_driver = [chip for chip in chips if chip.vendor == "nvidia"]
        others = [chip for chip in chips if chip.vendor != "nvidia"]
        probes = [detect._Probe("a test", lambda: others), detect._Probe(detect._NVIDIA, lambda: from_driver)]
        monkeypatch.setattr(detect, "_probes", lambda: probes)

    return have


@pytest.fixture
def vendor_runtime(monkeypatch):
    """Make ONNX Runtime a build with these providers, and no plugins."""

    def build(*available, **behaviour):
        for plugin in ("onnxruntime_ep_openvino", "onnxruntime_ep_webgpu", "onnxruntime_qnn"):
            monkeypatch.setitem(sys.modules, plugin, None)
        monkeypatch.setattr("hotlap.backends.providers.installed._registered", set())
        monkeypatch.setattr("onnxruntime.get_ep_devices", list)
        full = {f"{name}ExecutionProvider": value for name, value in behaviour.items()}
        return VendorRuntime([f"{name}ExecutionProvider" for name in available], full).install(monkeypatch)

    return build


@pytest.fixture
def tools(monkeypatch, tmp_path):
    """A folder at the front of PATH."""
    if sys.platform == "win32":
        pytest.skip("the stand-in tools are shell scripts")
    folder = tmp_path / "tools"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return folder


@pytest.fixture
def xrt_smi(tools):
    return XrtSmi(tools)


@pytest.fixture
def model(tmp_path):
    return graphs.dense(tmp_path / "dense.onnx")

import signal
import subprocess
import sys

import pytest

from hotlap.errors import DeviceError, InputError
from hotlap.hardware import xrt
from hotlap.hardware.power import power_mode


@pytest.mark.parametrize(("label", "before"), [("Power Mode", "Default"), ("Performance Mode", "powersaver")])
def test_the_mode_is_set_then_restored(xrt_smi, label, before):
    xrt_smi.install(before, label)
    with power_mode("Turbo") as mode:
        assert mode == xrt_smi.mode == "turbo"
    assert xrt_smi.history == ["turbo", before.lower()]


def test_nothing_is_set_unless_it_must_be(xrt_smi, monkeypatch):
    with power_mode(None) as unasked, power_mode("default"):
        assert unasked is None
    assert xrt_smi.history == []
    monkeypatch.setenv("HOTLAP_PMODE", "balanced")
    with power_mode() as from_environment, power_mode("performance") as from_flag:
        assert (from_environment, from_flag) == ("balanced", "performance")


def test_restored_after_an_error(xrt_smi):
    with pytest.raises(ZeroDivisionError), power_mode("performance"):
        _ = 1 / 0
    assert xrt_smi.history == ["performance", "default"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_restored_after_a_signal(xrt_smi, ending):
    script = (
        "import signal, time; from hotlap.hardware.power import power_mode\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "with power_mode('turbo'): print(flush=True); time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        child.stdout.readline()
        assert xrt_smi.mode == "turbo"
        child.send_signal(ending)
    assert child.returncode != 0 and xrt_smi.mode == "default"


def test_a_second_ctrl_c_does_not_stop_the_restoring(xrt_smi):
    xrt_smi.install(setting='[ "$3" = default ] && kill -INT $PPID && sleep 0.1; printf %s "$3" > mode')
    with power_mode("turbo"):
        pass
    assert xrt_smi.mode == "default"


def test_a_mode_that_does_not_take_is_an_error(xrt_smi):
    xrt_smi.install(setting='[ "$3" = turbo ] && printf performance > mode || printf %s "$3" > mode')
    with pytest.raises(DeviceError, match=r"stayed in power mode 'performance'.*mains"), power_mode("turbo"):
        pytest.fail("ran in the wrong mode")
    assert xrt_smi.mode == "default"


def test_without_root_on_linux(xrt_smi, caplog):
    xrt_smi.install(setting="echo 'DRM_IOCTL_AMDXDNA_SET_STATE IOCTL failed (err=13): Permission denied'; exit 1")
    with pytest.raises(DeviceError, match="needs root"), power_mode("turbo"):
        pytest.fail("ran in the wrong mode")
    assert "not restored" not in caplog.text


def test_a_failed_restore_gives_the_command_and_keeps_the_result(xrt_smi, caplog):
    xrt_smi.install(setting='[ "$3" = default ] && exit 1; printf %s "$3" > mode')
    with power_mode("turbo"):
        pass
    assert "Run: xrt-smi configure --pmode default" in caplog.text


def test_a_mode_that_could_not_be_restored_is_never_left(xrt_smi):
    xrt_smi.install("not supported")
    with pytest.raises(DeviceError, match="not supported"), power_mode("turbo"):
        pass
    assert xrt_smi.history == []


def test_a_stuck_tool(xrt_smi, monkeypatch):
    (xrt_smi.folder / "xrt-smi").write_text("#!/bin/sh\nsleep 600\n")
    monkeypatch.setattr(xrt, "TIMEOUT_S", 0.1)
    with pytest.raises(DeviceError, match="did not finish"), power_mode("turbo"):
        pass


def test_a_missing_tool_and_a_misspelt_mode(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(xrt, "_INSTALL_FOLDERS", (str(tmp_path),))
    with pytest.raises(DeviceError, match="xrt-smi is not on PATH"), power_mode("turbo"):
        pass
    with pytest.raises(InputError, match="powersaver"), power_mode("fast"):
        pass

"""What Windows, macOS and torch's other devices do differently, played on this system."""

import math
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from hotlap.errors import DeviceError
from hotlap.hardware import cpu
from hotlap.measure import load, noise, timing
from hotlap.remote.ray.node import perform_on_node
from hotlap.system.tools import run_tool

TICK = 1 / 64


class WindowsClock:
    """Sleep is exact. Waits for an event end, and threads' time is booked, only at a tick."""

    def __init__(self, spins_until=0.0):
        self.now, self.spins_until = 0.0, spins_until

    def perf_counter(self):
        self.now += 1e-6
        return self.now

    monotonic = perf_counter

    def sleep(self, seconds):
        self.now += seconds

    def process_time(self):
        return min(self.now, self.spins_until) // TICK * TICK

    def wait(self, seconds):
        self.now = math.ceil((self.now + seconds) / TICK) * TICK
        return False


def test_a_timers_tick_is_not_counted_as_the_models_latency(monkeypatch):
    clock = WindowsClock()
    event = SimpleNamespace(wait=clock.wait, is_set=lambda: False)
    monkeypatch.setattr(load, "time", clock)
    monkeypatch.setattr(load, "threading", SimpleNamespace(**{**vars(threading), "Event": lambda: event}))
    assert load.open_loop([(int, ())], rate=20, count=200).latencies.quantile(0.99) < 1e-4


def test_threads_that_spin_between_two_ticks_are_waited_for(monkeypatch):
    clock = WindowsClock(spins_until=0.2)
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(timing, "sys", SimpleNamespace(platform="win32"))
    timing.wait_until_quiet()
    assert 0.2 < clock.now < 0.3
    assert noise.Contention(0.1, 0.4).share is None


def test_without_linuxs_list_the_same_features_are_found(monkeypatch):
    pytest.importorskip("llvmlite")
    real = cpu.cpu_info()
    if not real.is_x86:
        pytest.skip("needs an x86 CPU")
    monkeypatch.setattr(cpu, "_read", lambda path: "")
    assert cpu._identify.__wrapped__()[1] == real.features
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_features", lambda: {"avxvnni": True, "amx-int8": True})
    assert {"avx_vnni", "amx_int8"} <= set(cpu._identify.__wrapped__()[1])


def test_nothing_on_a_node_is_left_reading_the_jobs_stdin():
    job = b"import os; print(os.path.samestat(os.fstat(0), os.stat(os.devnull)))"
    assert perform_on_node({"job.py": job}, "job.py", None, 60)[:2] == (0, ["True"])


def test_ctrl_c_is_kept_from_a_tool_on_windows(monkeypatch):
    flags, start = [], subprocess.Popen

    def recording(*arguments, creationflags=0, **keywords):
        flags.append(creationflags)
        return start(*arguments, **keywords)

    monkeypatch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0x200, raising=False)
    monkeypatch.setattr(subprocess, "Popen", recording)
    assert run_tool([sys.executable, "-c", ""], 60).ok and flags == [0x200]


def test_intels_gpu_is_waited_for_and_missed(monkeypatch):
    torch = pytest.importorskip("torch")
    from hotlap.backends.pytorch import devices
    from hotlap.plans.module.model import timed_call

    waited = []
    monkeypatch.setattr(torch.accelerator, "synchronize", waited.append)
    devices.synchronize("cpu")
    call_and_wait, _ = timed_call(torch.nn.Identity(), ((1,), {}), torch.device("xpu:0"))
    call_and_wait()
    assert waited == ["xpu:0"] and not devices.is_present("xpu:99")


@pytest.mark.parametrize(("system", "fix"), [("darwin", "brew install libomp"), ("linux", "apt install libgomp1")])
def test_lightgbms_missing_library_is_named_with_its_package(monkeypatch, tmp_path, system, fix):
    from hotlap.kernels.ck import trees

    (tmp_path / "lightgbm.py").write_text("raise OSError('Library not loaded: @rpath/libomp.dylib')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "lightgbm", raising=False)
    monkeypatch.setattr(trees, "sys", SimpleNamespace(platform=system))
    with pytest.raises(DeviceError, match=fix):
        trees.load_trees(tmp_path / "model.lgbm")


@pytest.mark.parametrize(
    ("system", "loaded", "threads"), [("darwin", ["torch"], 1), ("darwin", [], 0), ("linux", ["torch"], 0)]
)
def test_lightgbm_keeps_to_one_thread_beside_torch_on_macos(monkeypatch, system, loaded, threads):
    from hotlap.kernels.ck import trees

    monkeypatch.setattr(trees, "sys", SimpleNamespace(platform=system, modules=loaded))
    assert trees.usable_threads() == threads

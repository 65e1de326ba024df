import os
import signal
import subprocess
import sys
import time

import misbehaving
import psutil
import pytest

from hotlap.search.worker import Worker, WorkerError


@pytest.mark.parametrize(
    ("method", "status", "message"),
    [("abort", "failed", "process died"), ("hang", "timeout", "no result"), ("swell", "failed", "out of memory")],
)
def test_a_fault_costs_one_call(method, status, message):
    with Worker(memory_limit=300 << 20).host(misbehaving.Faults) as worker:
        with pytest.raises(WorkerError, match=message) as raised:
            worker.call(method, timeout=1 if method == "hang" else 60)
        assert raised.value.status == status and not worker.alive


def test_printing_does_not_disturb_the_replies():
    with Worker().host(misbehaving.Faults) as worker:
        assert worker.call("chatter") == 42


def test_no_worker_outlives_its_parent():
    script = """if True:
        import misbehaving
        from hotlap.search.worker import Worker
        worker = Worker().host(misbehaving.Faults)
        print(worker.call("pid"), flush=True)
        worker.call("hang")"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=environment) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.send_signal(getattr(signal, "SIGKILL", signal.SIGTERM))
    deadline = time.monotonic() + 30
    while running(worker) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not running(worker)


def running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

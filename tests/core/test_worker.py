import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import misbehaving
import psutil
import pytest
from faults.made import survivors

from hotlap.system.worker import Worker, WorkerError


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


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker ends only once native code lets it")
def test_a_worker_stuck_in_native_code_and_its_compiler_end_with_the_parent():
    """The parent has a forked child too, which lives on with copies of its pipes."""
    script = """if True:
        import os, sys
        from hotlap.system.worker import Worker
        worker = Worker().host(__import__, "builtins")
        worker.call("exec", "import subprocess; subprocess.Popen(['sleep', '600'])", {})
        if not os.fork():
            os._exit(len(sys.stdin.read()))
        print(worker._process.pid, flush=True)
        worker.call("exec", "import ctypes; ctypes.PyDLL(None).sleep(600)", {})"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        (compiler,) = worker.children()
        time.sleep(0.2)
        parent.kill()
        assert not survivors([worker, compiler])


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere no worker is paused")
def test_a_paused_worker_answers_the_next_call_and_ends_with_the_parent():
    script = """if True:
        import sys
        from hotlap.system.worker import Worker
        worker = Worker().host(__import__, "os")
        assert worker.pause()
        pid = worker.call("getpid")
        print(worker.pause() and pid, flush=True)
        sys.stdin.read()"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        while worker.status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        parent.kill()
        assert not survivors([worker])


def test_a_worker_ends_when_its_requests_do():
    with Worker().host(misbehaving.Faults) as worker:
        process = psutil.Process(worker.call("pid"))
        worker._process.stdin.close()
        assert not survivors([process])


def test_a_worker_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(lambda: Worker().host(misbehaving.Faults)).result()
    with worker:
        time.sleep(0.1)
        assert worker.call("chatter") == 42

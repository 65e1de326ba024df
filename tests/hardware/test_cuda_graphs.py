"""Recorded graphs on NVIDIA's providers, each of which records in its own way."""

import gc
import subprocess
import sys
import threading

import numpy as np
import pytest
from hardware import compilers, graphs, scenarios
from hardware.machines import RTX

import hotlap
from hotlap.errors import InputError

RECORDING = {
    "cuda": {"provider": "cuda", "options": {"enable_cuda_graph": 1}},
    "tensorrt": {"provider": "tensorrt", "options": {"trt_cuda_graph_enable": 1}},
}


@pytest.fixture
def threads(machine, vendor_runtime, monkeypatch):
    machine(RTX)
    vendor_runtime("Tensorrt", "CUDA")
    return compilers.record_graphs(monkeypatch)


@pytest.mark.parametrize("provider", RECORDING)
def test_each_caller_and_shape_gets_its_own_answer(threads, model, provider):
    for got, expected in scenarios.replay(model, RECORDING[provider]):
        np.testing.assert_allclose(got, expected, atol=1e-5)
    assert threads


@pytest.mark.parametrize("provider", RECORDING)
def test_one_thread_runs_the_session_and_ends_with_the_model(threads, model, provider):
    loaded = hotlap.load(model, graphs.feed(), **RECORDING[provider])
    for rows in (2, 2, 3):
        caller = threading.Thread(target=loaded.run, args=(None, graphs.feed(rows)))
        caller.start(), caller.join()
    (thread,) = threads
    assert thread.is_alive() and thread is not threading.current_thread()
    del loaded, caller
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


def test_a_refusal_reaches_its_caller_and_spoils_no_later_call(threads, tmp_path):
    body = "r = Constant <value = int64[2] {2, 16}> () s = Reshape(x, r) y = MatMul(s, a)"
    path = graphs.save(tmp_path / "m.onnx", "(float[N, 16] x) => (float[2, 16] y)", body, a=(16, 16))
    loaded = hotlap.load(path, graphs.feed(), **RECORDING["cuda"])
    with pytest.raises(InputError, match="Reshape"):
        loaded.run(None, graphs.feed(rows=3))
    np.testing.assert_allclose(loaded.run(None, graphs.feed())[0], graphs.reference(path, graphs.feed())[0], atol=1e-5)


def test_a_server_whose_main_thread_has_ended_is_still_answered():
    program = """
import threading
from hotlap.backends.providers.runners import OwnThread
run = OwnThread().running(lambda: "answered")
threading.Thread(target=lambda: (threading.main_thread().join(), print(run()))).start()
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "answered\n"

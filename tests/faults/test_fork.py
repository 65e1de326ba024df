"""Each script forks as a preloading server does. A child that hangs is ended by a timer, and fails the test."""

import pytest
import toy
from faults.made import posix_only, python, write_plan

pytestmark = posix_only

START = """
        import gc, os, shutil, signal, sys, threading, hotlap
        from faults.made import *

        def in_child(work):
            if not (pid := os.fork()):
                signal.alarm(240)
                work()
                sys.exit()  # the interpreter's whole shutdown, where sessions are destroyed
            assert (status := os.waitpid(pid, 0)[1]) == 0, status
"""


def test_children_and_grandchildren_answer_and_exit(plan_on_each_backend, tmp_path):
    script = """
        models = [hotlap.load(sys.argv[1]), hotlap.load(sys.argv[2])]
        assert is_right(models[0], [FAST])
        shutil.rmtree(sys.argv[1]), os.remove(sys.argv[2])

        def answer():
            print(all(map(is_right, models)), flush=True)

        in_child(lambda: (answer(), in_child(answer)))
        in_child(lambda: (models.clear(), gc.collect()))
        answer()"""
    assert python(START + script, plan_on_each_backend, toy.mlp(tmp_path / "m.onnx")).split() == ["True"] * 3


@pytest.mark.slow
def test_forking_while_other_threads_load_and_call(plan_on_each_backend):
    script = """
        model, done = hotlap.load(sys.argv[1]), threading.Event()

        def keep(doing):
            while not done.is_set():
                assert is_right(doing())

        def answer():
            try:
                print(is_right(model), flush=True)
            except hotlap.HotlapError as error:
                print("spawn" if "OpenVINO is waiting" in str(error) else error, flush=True)

        for doing in (lambda: model, lambda: hotlap.load(sys.argv[1])):
            threading.Thread(target=keep, args=[doing]).start()
        try:
            for _ in range(3):
                in_child(answer)
        finally:
            done.set()"""
    printed = python(START + script, plan_on_each_backend).split()
    assert len(printed) == 3 and set(printed) <= {"True", "spawn"}  # a busy OpenVINO may be refused, but never hangs


@pytest.mark.slow
def test_openvino_threads_that_the_program_left_idle_never_cause_a_hang(tmp_path):
    script = """
        import ctypes, openvino
        from hotlap.backends.openvino import properties
        model, core = hotlap.load(sys.argv[1]), openvino.Core()
        core.compile_model(sys.argv[1] + "/source/model.onnx", "CPU", properties(toy.OPENVINO))(FAST)
        gc.collect()

        def answer():
            try:
                print(is_right(model), flush=True)
            except hotlap.HotlapError as error:
                print(error, flush=True)
            os._exit(0)  # the program's own Core would hang the shutdown

        in_child(answer)"""
    printed = python(START + script, write_plan(tmp_path / "m.lap", toy.OPENVINO))
    assert printed == "True" or "start the processes with spawn" in printed


def test_a_provider_is_refused_in_a_child(tmp_path):
    script = """
        model = hotlap.load(sys.argv[1], device="cpu", provider="openvino-native")

        def answer():
            with pytest.raises(hotlap.HotlapError, match="Load the model after the fork"):
                model(FAST)

        in_child(answer)
        print(is_right(model))"""
    assert python(START + script, toy.mlp(tmp_path / "m.onnx")) == "True"


@pytest.mark.slow
def test_a_module_in_a_child_and_in_dataloader_workers():
    pytest.importorskip("torch")
    script = """
        os.environ["OMP_NUM_THREADS"] = "2"  # set_num_threads starts a pool of torch's that hangs any child's exit
        import torch
        module, x = torch.nn.Sequential(torch.nn.Linear(32, 512), torch.nn.Tanh()).eval(), torch.randn(512, 32)
        model = hotlap.load(module, x[:2])
        expected = module(x).detach()  # which gives this thread an OpenMP team

        def agrees(_=None):
            return all(torch.allclose(f(x[:n]), expected[:n], atol=1e-5) for f in (model, module) for n in (2, 512))

        assert agrees()
        in_child(lambda: print(agrees(), flush=True))
        loader = torch.utils.data.DataLoader([0, 1], num_workers=2, collate_fn=agrees, multiprocessing_context="fork")
        print(*loader)"""
    assert python(START + script).split() == ["True"] * 3

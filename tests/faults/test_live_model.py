"""A loaded Model while things happen around it."""

import copy
import gc
import pickle
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import toy
from faults.made import EVERY_ROUTE, FAST, LONG, answer, is_right, posix_only, python, write_plan

import hotlap
from hotlap.backends import onnxruntime
from hotlap.errors import InputError
from hotlap.system import pinned


@pytest.fixture
def temp(tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    return tmp_path / "temp"


@posix_only
@pytest.mark.parametrize("fate", ["removed", "replaced"])
def test_it_outlives_its_folder(plan_on_each_backend, tmp_path, temp, fate):
    plan = plan_on_each_backend
    model = hotlap.load(plan)
    if fate == "removed":
        shutil.rmtree(plan)
    else:
        hotlap.load(write_plan(tmp_path / "retrained.lap", seed=1)).save(plan)
    assert is_right(model) and not list(temp.iterdir())
    assert is_right(hotlap.load(model.save(plan)))


@posix_only
def test_a_replacement_between_the_check_and_the_build_is_not_used(plan, tmp_path, monkeypatch):
    model, retrained = hotlap.load(plan), [hotlap.load(write_plan(tmp_path / "retrained.lap", seed=1))]
    build = onnxruntime.build

    def replace_then_build(target, recipe):
        while retrained:
            retrained.pop().save(plan)
        return build(target, recipe)

    monkeypatch.setattr(onnxruntime, "build", replace_then_build)
    assert is_right(model, [LONG]) and not retrained


def test_files_that_it_cannot_keep_are_missed_and_never_swapped(plan, tmp_path, monkeypatch):
    overwritten = hotlap.load(plan)
    monkeypatch.setattr(pinned, "MOST_OPEN", 0)
    not_held = hotlap.load(plan)
    toy.mlp(plan / "source" / "model.onnx", seed=1)
    for model in (overwritten, not_held):
        with pytest.raises(InputError, match=r"source/model\.onnx has changed"):
            model(LONG)


@posix_only
def test_an_untuned_model_saves_what_it_loaded(tmp_path):
    path = toy.mlp(tmp_path / "m.onnx")
    model = hotlap.load(path)
    toy.mlp(tmp_path / "new.onnx", seed=1).replace(path)
    assert is_right(hotlap.load(model.save(tmp_path / "m.lap")))
    model = hotlap.load(path)
    toy.mlp(path, 128)
    with pytest.raises(InputError, match="has changed since"):
        model.save(tmp_path / "m.lap")


@posix_only
def test_dropped_models_give_their_descriptors_back(plan):
    def count():
        assert is_right(hotlap.load(plan))
        gc.collect()
        return psutil.Process().num_fds()

    assert count() >= [count() for _ in range(3)][-1]


@posix_only
def test_loading_while_others_save(plan, tmp_path):
    versions = [hotlap.load(write_plan(tmp_path / f"{seed}.lap", seed=seed)) for seed in (0, 1)]
    with ThreadPoolExecutor() as pool:
        savers = [pool.submit(lambda each: [each.save(plan) for _ in range(30)], each) for each in versions]
        while not all(saver.done() for saver in savers):
            model = hotlap.load(plan)
            assert is_right(model, seed=0) or is_right(model, seed=1)
    assert all(saver.result() for saver in savers) and not list(tmp_path.glob(".*"))


def test_eight_threads_across_routes_that_are_not_yet_built(plan_on_each_backend):
    model, start = hotlap.load(plan_on_each_backend), threading.Barrier(8)

    def call(seed):
        rng = np.random.default_rng(seed)
        inputs = [EVERY_ROUTE[pick] * np.float32(rng.uniform(0.5, 1)) for pick in rng.integers(0, 4, 250)]
        start.wait()
        return inputs, [[model(x)] for x in inputs]

    with ThreadPoolExecutor(8) as pool:
        for inputs, outputs in pool.map(call, range(8)):
            assert max(toy.error([[answer(x)]], [y]) for x, y in zip(inputs, outputs, strict=True)) < 1e-5
    assert len(model._router._runners) == 4


def test_a_pickle_stands_alone(plan_on_each_backend, temp):
    model = hotlap.load(plan_on_each_backend)
    assert copy.deepcopy(model) is model
    pickled = pickle.dumps(model)
    del model
    gc.collect()
    shutil.rmtree(plan_on_each_backend)
    again = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    assert is_right(again) and again.report["notes"] == ["made by a test"]
    del again
    gc.collect()
    assert not list(temp.iterdir())


def test_an_untuned_model_can_be_pickled(tmp_path):
    assert is_right(pickle.loads(pickle.dumps(hotlap.load(toy.mlp(tmp_path / "m.onnx")))), [FAST])


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "count"), [("onnxruntime", 10_000), ("openvino", 2000)])
def test_memory_is_flat_over_100_000_calls_of_changing_shapes(tmp_path, backend, count):
    """The first count is more shapes than Model remembers. OpenVINO's own caches settle only after some 20,000."""
    script = """
        import sys, pathlib, numpy as np, psutil, toy
        text = "(float[a, b, c] x) => (float[a, b, c] y) { t = Tanh(x) s = Softmax(t) e = Exp(s) y = Add(e, t) }"
        path = toy.write(pathlib.Path(sys.argv[1]), text)
        model, data = toy.model_with(path, toy.Recipe("test", sys.argv[2])), toy.normal(22**3)
        shapes = np.random.default_rng(0).permutation(np.argwhere(np.ones((22, 22, 22))) + 1)[: int(sys.argv[3])]
        model(data.reshape(22, 22, 22))
        for call, shape in enumerate(np.resize(shapes, (100_000, 3))):
            model(data[: shape.prod()].reshape(shape))
            if call in (19_999, 99_999):
                print(psutil.Process().memory_info().rss / 2**20)"""
    warm, end = map(float, python(script, tmp_path / "m.onnx", backend, count, timeout=None).split())
    assert end - warm < 8

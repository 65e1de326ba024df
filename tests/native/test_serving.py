"""Native plans through the public interface: tuning, loading, threads, and plans that were edited."""

import json
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import toy
from faults.made import posix_only, python, rewrite_manifest

import hotlap
from hotlap.backends.onnxruntime import BASELINE
from hotlap.hardware.cpu import physical_cores
from hotlap.model.onnx_file import read_onnx
from hotlap.plans.plan import Plan, this_machine
from hotlap.plans.route import Route
from hotlap.rewrites.rewriter import Rewriter
from hotlap.system.files import file_digest, folder_digests

ONLY_NATIVE = ["onnxruntime", "openvino", "providers"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return toy.first_token(tmp_path_factory.mktemp("source") / "m.onnx")


@pytest.fixture(scope="module")
def plan(source):
    """Written with no race, so that it is the same on every machine."""
    draft = source.parent / "draft"
    (draft / "source").mkdir(parents=True)
    signature, recipe = read_onnx(shutil.copy(source, draft / "source/m.onnx")).signature, toy.native("int16")
    program = Rewriter(draft, "source/m.onnx", signature, [toy.sentences(1)], generated=False).make(recipe.rewrites)
    routes = [Route(recipe, program, checks=True), Route(BASELINE, "source/m.onnx")]
    files = folder_digests(draft, "source") | folder_digests(draft, program.partition("/")[0])
    whole = Plan(draft, signature, routes, files=files, machine=this_machine(), report={"model": "m.onnx"})
    return whole.copy_to(source.parent / "m.lap", weights_once=True).folder


def test_a_plan_names_no_target_and_repeats_no_weight(plan, source):
    model, feeds = hotlap.load(plan), [toy.sentences(rows, tokens) for rows, tokens in ((1, 64), (3, 17), (1, 64))]
    assert toy.error(toy.reference(source, feeds), [model.run(None, feed) for feed in feeds]) < 2e-3
    assert model.calls == {"native int16": 3, "ort default": 0}
    # The machine that tuned it is described, and may have a feature of the same name.
    stored = [json.loads(file.read_text()) | {"machine": None} for file in plan.rglob("*.json")]
    assert len(stored) > 1 and model.report["instructions"] not in json.dumps(stored)
    assert sum(file.stat().st_size for file in plan.rglob("*")) < 1.1 * source.stat().st_size


def test_a_bad_index_raises_and_the_next_call_is_right(plan):
    model, feed = hotlap.load(plan), toy.sentences(1)
    first = model.run(None, feed)[0]
    with pytest.raises(hotlap.InputError, match="out of data bounds"):
        model.run(None, feed | {"ids": feed["ids"] + 50})
    np.testing.assert_array_equal(model.run(None, feed)[0], first)


def test_arrays_of_any_layout_give_the_same_answer(tmp_path):
    model, x = (
        toy.limited(toy.mlp(tmp_path / "m.onnx"), toy.native("fp32"), [{"x": toy.normal(1, 32)}]),
        toy.normal(32, 32),
    )
    expected = model.run(None, {"x": x})[0]
    unaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for same in (x, np.asfortranarray(x), x[::-1].copy()[::-1], x.astype(">f4"), np.ma.array(x), unaligned):
        np.testing.assert_array_equal(model.run(None, {"x": same})[0], expected)
    assert model.calls["native fp32"] == 7


def test_many_callers_each_get_their_own_answer(plan):
    model = hotlap.load(plan)
    feeds = [toy.sentences(1 + seed % 3, 20 + seed % 7, seed) for seed in range(21)]
    expected = [hotlap.load(plan).run(None, feed)[0] for feed in feeds[:1]] + [
        model.run(None, feed)[0] for feed in feeds[1:]
    ]
    with ThreadPoolExecutor(8) as pool:
        for at, (got,) in enumerate(pool.map(lambda feed: model.run(None, feed), feeds * 40)):
            np.testing.assert_array_equal(got, expected[at % len(feeds)])


@posix_only
def test_sixty_four_threads_share_calls(plan):
    script = """
        import sys, time, hotlap, psutil, toy
        from concurrent.futures import ThreadPoolExecutor
        from hotlap.backends import threads as counts
        from hotlap.native import threads

        counts.physical_cores = counts.usable_cores = threads.usable_cores = lambda: 64
        model, feed, process = hotlap.load(sys.argv[1]), toy.sentences(6), psutil.Process()
        with ThreadPoolExecutor(5) as pool:
            answers = {each[0].tobytes() for each in pool.map(lambda _: model.run(None, feed), range(40))}
        print(process.num_threads() >= 64, *(answer.hex() for answer in answers))"""
    assert python(script, plan).split() == ["True", hotlap.load(plan).run(None, toy.sentences(6))[0].tobytes().hex()]


def test_threads_stop_spinning(plan):
    hotlap.load(plan).run(None, toy.sentences(4))
    process = psutil.Process()
    for _ in range(100):  # counted in the process's own time, however busy the machine is
        before = sum(process.cpu_times()[:2])
        time.sleep(0.1)
        if sum(process.cpu_times()[:2]) == before:
            return
    pytest.fail("a thread never stopped")


@posix_only
def test_a_forked_child_starts_threads_of_its_own(plan):
    script = """
        import os, signal, sys, hotlap, psutil, toy

        model, feed = hotlap.load(sys.argv[1]), toy.sentences(4)
        first = model.run(None, feed)[0]
        if not (pid := os.fork()):
            signal.alarm(200)
            print((model.run(None, feed)[0] == first).all(), psutil.Process().num_threads() > 1, flush=True)
            sys.exit()
        print(os.waitpid(pid, 0)[1], (model.run(None, feed)[0] == first).all())"""
    assert python(script, plan).split() == ["True", str(physical_cores() > 1), "0", "True"]


def test_without_llvmlite_the_source_serves(plan):
    script = """
        import json, sys, toy
        sys.modules["llvmlite"] = None
        import hotlap

        (model := hotlap.load(sys.argv[1])).run(None, toy.sentences(1))
        print(json.dumps([model.calls, model.report["notes"]]))"""
    calls, notes = json.loads(python(script, plan))
    assert calls == {"ort default": 1} and "llvmlite" in notes[0]


def edited(document, rng):
    """One value anywhere in it is changed."""
    places = []

    def walk(part):
        for key in part if isinstance(part, dict) else range(len(part)):
            places.append((part, key))
            if isinstance(part[key], dict | list):
                walk(part[key])

    walk(document := json.loads(json.dumps(document)))
    holder, key = rng.choice(places)
    old, (other, other_key) = holder[key], rng.choice(places)
    alike = [each[at] for each, at in places if type(each[at]) is type(old)]
    numbers = [old + 1, old - 1, -old, old * 2, 0, 2**31, 2**62] if type(old) is int else []
    holder[key] = json.loads(
        json.dumps(rng.choice([*numbers, *rng.choices(alike, k=4), other[other_key], None, 'x" }']))
    )
    return document


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_edited_program_never_crashes(tmp_path, here):
    from native.test_graphs import MASKS, encoder, sentences

    recurrent = (
        "(float[t, b, 8] x) => (float[t, 1, b, 8] y) { u = Transpose<perm=[1, 2, 0]>(x) c = Conv<pads=[1, 1]>(u, k)"
    )
    recurrent += " v = Transpose<perm=[2, 0, 1]>(c) y = GRU<hidden_size=8>(v, w, w) }"
    models = {
        encoder(here, "pooled"): sentences(*MASKS),
        here.write(recurrent, k=toy.normal(8, 8, 3), w=toy.normal(1, 24, 8)): {"x": toy.normal(5, 2, 8)},
    }
    outcomes = set()
    for path, feed in models.items():
        program = tmp_path / toy.rewriter(path, [feed]).make(toy.native("int16").rewrites)
        document = json.loads(program.read_text())
        for seed in range(300):
            program.write_text(json.dumps(edited(document, random.Random(seed))))
            try:
                outcomes.add(here.runner("run", program, here.instructions, [feed], ["y"])[0][0] is None)
            except Exception:
                outcomes.add("error")
    assert outcomes == {True, False, "error"}


def test_a_damaged_plan_names_its_fault(plan, tmp_path):
    copy = shutil.copytree(plan, tmp_path / "m.lap")
    (program,) = copy.glob("*/model.json")
    program.write_text(program.read_text().replace('"offset": 0', '"offset": 99999999'))
    with pytest.raises(hotlap.InputError, match=r"model\.json has changed"):
        hotlap.load(copy)
    digest = {program.relative_to(copy).as_posix(): file_digest(program)}
    rewrite_manifest(copy, lambda manifest: manifest["files"].update(digest))
    with pytest.raises(hotlap.InputError, match="is not in its file"):
        hotlap.load(copy)


def test_export_passes_over_it_and_says_how_to_do_better(plan, tmp_path):
    result = toy.cli_json("export", plan, "-o", tmp_path / "out")
    assert result["recipe"] == "ort default" and "--without native" in result["passed_over"][0]["reason"]


def test_its_kernels_can_be_profiled(plan):
    assert "int16 product" in json.dumps(hotlap.inspect(plan, toy.sentences(1), profile=True), default=vars)


@pytest.mark.slow
def test_without_samples_int16_needs_a_tolerance(tmp_path):
    path = toy.mlp(tmp_path / "m.onnx", width=2048)

    def trials(**asked):
        return {trial["recipe"]: trial for trial in hotlap.tune(path, without=ONLY_NATIVE, **asked).report["trials"]}

    assert [trials()[name]["status"] for name in ("native fp32", "native int16")] == ["ok", "inaccurate"]
    assert trials(tolerance=0.01)["native int16"]["status"] == "ok"


def test_a_backend_can_be_left_out(tmp_path):
    path = toy.mlp(tmp_path / "m.onnx")
    report = toy.cli_json("tune", path, "--without", "native", "--without", "openvino")
    assert all(trial["recipe"].startswith("ort") for trial in report["trials"])
    with pytest.raises(hotlap.InputError, match=r"no backend 'nativ'.*native"):
        hotlap.tune(path, without="nativ")

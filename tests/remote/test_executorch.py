"""Real .pte programs: on this machine, and through stand-in runners on each kind of target."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from remote import servers
from remote.commands import HOTLAP, hotlap
from remote.conftest import AWKWARD

import hotlap as library
from hotlap.errors import CheckError, DeviceError, InputError
from hotlap.model.executorch.runtime import HostProgram
from hotlap.plans.export.folder import export_plan
from hotlap.remote.runner import DeviceRunner
from hotlap.remote.runner_logs import Timings

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("executorch")]
torch = pytest.importorskip("torch")
SCORER = f"{servers.HERE / 'networks.py'}:scorer"
NAMES = ["scores", "best", "dropped", *(f"steps_{n}" for n in range(9))]


@dataclass
class Exported:
    results: dict
    samples: Path
    arrays: dict
    expected: dict

    def path(self, backend="portable"):
        return self.results[backend].path

    def assert_right(self, outputs):
        assert list(outputs) == NAMES
        for name, expected in self.expected.items():
            np.testing.assert_allclose(outputs[name], expected, atol=1e-5, strict=True)


@pytest.fixture(scope="module")
def scorer(executorch, tmp_path_factory):
    from hotlap.model.pytorch.loading import open_module

    folder, rng = tmp_path_factory.mktemp("programs"), np.random.default_rng(0)
    arrays = {
        "image": rng.standard_normal((3, 3, 6, 5), np.float32),
        "ids": rng.integers(0, 10, (3, 2)),
        "keep": rng.random((3, 7)) > 0.5,
    }
    np.savez(samples := folder / f"{AWKWARD}.npz", **arrays)
    results = {
        backend: library.export(SCORER, samples, folder / f"{backend} {AWKWARD}.pte", backend=backend)
        for backend in ("portable", "xnnpack")
    }
    with torch.no_grad():
        result = open_module(SCORER).module(*map(torch.from_numpy, arrays.values()))
    tensors = [result["scores"], result["best"], result["dropped"], *result["steps"]]
    return Exported(results, samples, arrays, dict(zip(NAMES, map(np.asarray, tensors), strict=True)))


def run(scorer, target, runner, output, *more, backend="portable", status=0):
    arguments = ["run", scorer.path(backend), "--samples", scorer.samples, "-o", output]
    return hotlap(*arguments, *target.flags, "--runner", runner, *more, status=status)


def test_export_reports_delegation_and_fixed_shapes(scorer):
    portable, xnnpack = scorer.results["portable"], scorer.results["xnnpack"]
    assert xnnpack.inputs == {"image": [1, 3, 6, 5], "ids": [1, 2], "keep": [1, 7]} and xnnpack.outputs == NAMES
    assert max(portable.error, xnnpack.error) < 1e-5
    assert portable.delegation["delegated"] == 0
    assert 0 < xnnpack.delegation["delegated"] < xnnpack.delegation["operators"]
    assert "embedding" in xnnpack.delegation["left"] and "convolution" not in xnnpack.delegation["left"]


def test_a_program_runs_here_by_its_own_names_in_any_memory_order(scorer, tmp_path):
    model = library.load(library.load(scorer.path("xnnpack")).save(tmp_path / "saved.lap"))
    assert [spec.name for spec in model.get_inputs()] == ["image", "ids", "keep"]
    feeds = [{name: array[row : row + 1] for name, array in scorer.arrays.items()} for row in range(3)]
    feeds[1]["image"] = feeds[1]["image"].transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    calls = [model.run(None, feed) for feed in [feeds[0], *feeds]][1:]
    scorer.assert_right(dict(zip(NAMES, map(np.concatenate, zip(*calls, strict=True)), strict=True)))
    with pytest.raises(InputError, match=r"'image' takes float32 \[1, 3, 6, 5\]"):
        model.run(None, scorer.arrays)


def test_run_bench_and_compare_take_a_program_here(scorer, tmp_path):
    hotlap("run", scorer.path("xnnpack"), "--samples", scorer.samples, "-o", tmp_path / "out.npz")
    scorer.assert_right(np.load(tmp_path / "out.npz"))
    assert library.bench(scorer.path(), inferences=1).latency_ms["mean"] > 0
    assert library.compare(SCORER, scorer.path("xnnpack"), scorer.samples).passed


def test_a_program_from_elsewhere_keeps_its_layout_and_its_constants(tmp_path):
    from executorch.exir import to_edge

    from hotlap.model.executorch.program import read_program

    class Foreign(torch.nn.Module):
        def forward(self, x, times):
            return x + x, times, x.relu()

    x = torch.randn(1, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    (tmp_path / "foreign.pte").write_bytes(to_edge(torch.export.export(Foreign(), (x, 2))).to_executorch().buffer)
    program = read_program(tmp_path / "foreign.pte")
    assert program.signature.output_names == ["output_0", "output_2"]
    raw = program.raw_inputs({"input_0": x.numpy()})
    assert raw == [bytes(x.untyped_storage()), (2).to_bytes(8, "little")]
    np.testing.assert_array_equal(program.outputs[0].from_bytes(raw[0]), x)
    np.testing.assert_array_equal(library.load(program.path)(x.contiguous())[0], x * 2)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: b"", "empty"),
        (lambda b: b"<html>", "not an ExecuTorch"),
        (lambda b: b[:300], "cut off"),
        (lambda b: b[:-4], "cut off"),
    ],
)
def test_a_damaged_program_is_named(scorer, tmp_path, damage, message):
    (tmp_path / "bad.pte").write_bytes(damage(scorer.path("xnnpack").read_bytes()))
    with pytest.raises(InputError, match=message):
        library.load(tmp_path / "bad.pte")


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"backend": "enn", "chipset": "e9955"}, DeviceError, "Exynos AI LiteCore SDK"),
        ({"chipset": "E1"}, InputError, "E9955.*E9965"),
        ({"backend": "vulkan"}, InputError, "portable, xnnpack, enn"),
        ({"opset": 18}, InputError, "for ONNX"),
        ({"tolerance": 0}, CheckError, "differs from eager mode"),
    ],
)
def test_an_export_that_fails_leaves_the_earlier_file(tmp_path, keywords, error, message):
    (tmp_path / "m.pte").write_text("earlier")
    with pytest.raises(error, match=message):
        library.export(torch.nn.Linear(512, 64).eval(), torch.randn(1, 512), tmp_path / "m.pte", **keywords)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("m.pte", "earlier")]


@pytest.mark.parametrize(("kind", "name"), [("generic", "executor_runner"), ("enn", "enn_executor_runner")])
def test_both_runners_give_eager_modes_answers_on_every_transport(scorer, target, runtime, tmp_path, kind, name):
    runner = runtime.runner(tmp_path / "built" / f"{name} {AWKWARD}", kind)
    runner.chmod(0o644)  # as from a Windows disk
    report = run(scorer, target, runner, tmp_path / "out.npz", backend="portable" if kind == "enn" else "xnnpack")
    scorer.assert_right(np.load(tmp_path / "out.npz"))
    assert (report["calls"], report["target"]) == (3, target.address)
    target.assert_clean()


def test_a_flag_tells_a_renamed_runners_kind(scorer, devicefarm, runtime, tmp_path):
    runner, output = runtime.runner(tmp_path / "npu_tool", "enn"), tmp_path / "out.npz"
    assert "--runner-kind" in run(scorer, devicefarm, runner, output, status=3)["failure"]
    run(scorer, devicefarm, runner, output, "--runner-kind", "enn")
    refusal = run(scorer, devicefarm, runner, output, "--runner-kind", "enn", backend="xnnpack", status=3)
    assert "has no XNNPACK" in refusal["failure"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("crash", "crashed (SIGABRT, exit status 134)"),
        ("hang", "did not finish in 2 s"),
        ("too few", "output-11.bin is missing"),
        ("too many", "output-12.bin is not one of them"),
        ("short", "wrote 15 bytes for output 'scores', and its float32 [1, 4] takes 16"),
        ("no xnnpack", "built without XnnpackBackend"),
    ],
)
def test_a_faulty_runner_exits_3_and_changes_nothing(scorer, adb, runtime, tmp_path, fault, message):
    np.savez(output := tmp_path / "out.npz", earlier=[1])
    runner, limit = runtime.runner(tmp_path / "executor_runner", fault=fault), 2 if fault == "hang" else 300
    report = run(scorer, adb, runner, output, "--remote-timeout", limit, backend="xnnpack", status=3)
    assert message in report["failure"]
    assert list(np.load(output)) == ["earlier"]
    adb.assert_clean()


def test_a_runner_for_another_cpu_is_named(scorer, adb, tmp_path):
    (tmp_path / "executor_runner").write_bytes(b"\x7fELF" + bytes(200))
    assert "device's CPU" in run(scorer, adb, tmp_path / "executor_runner", tmp_path / "o.npz", status=3)["failure"]


def test_a_disk_that_fills_under_the_runner_is_named(scorer, adb, android, runtime, tmp_path):
    adb.folder.mkdir()
    android.network.run("mount", "-t", "tmpfs", "-o", "size=136k", "tmpfs", adb.folder, check=True)
    runner = runtime.runner(tmp_path / "executor_runner")
    assert "is full" in run(scorer, adb, runner, tmp_path / "out.npz", status=3)["failure"]
    assert not (tmp_path / "out.npz").exists()


def test_a_daemon_that_dies_under_the_runner_gives_no_outputs(scorer, adb, runtime, tmp_path):
    runner = runtime.runner(tmp_path / "executor_runner", fault="hang")
    command = [*HOTLAP, "run", scorer.path(), "--samples", scorer.samples, "-o", tmp_path / "out.npz"]
    with subprocess.Popen([*command, *adb.flags, "--runner", runner], stderr=subprocess.PIPE, text=True) as running:
        servers.wait_for(lambda: ["sleep", "600"] in servers.processes_in(adb.folder), "the runner")
        adb.drop()
        assert "dropped" in running.stderr.read()
    assert running.returncode == 3 and not (tmp_path / "out.npz").exists()
    adb.assert_clean(seconds=10)


def test_compare_checks_the_device_against_eager_mode(scorer, adb, runtime, tmp_path):
    from hotlap.model.pytorch.loading import open_module

    module = open_module(SCORER).module
    for fault, passes in ((None, True), ("wrong", False)):
        runner = runtime.runner(tmp_path / "executor_runner", fault=fault)
        found = library.compare(module, scorer.path(), scorer.samples, runner=runner, **adb.keywords)
        assert (found.passed, found.other["target"], found.samples) == (passes, adb.address, 3)


@pytest.mark.parametrize(
    ("kind", "logs", "mean", "median"),
    [
        ("generic", "iterations", 2.0, 2.0),
        ("generic", "total", (20 + 14 * 2) / 15, None),
        ("enn", "total", 2.0, None),
        ("enn", None, 2.0, None),
    ],
)
def test_bench_reads_the_runners_own_timings(scorer, devicefarm, runtime, tmp_path, kind, logs, mean, median):
    runner = runtime.runner(tmp_path / f"{kind}_runner", kind, logs=logs, every_ms=2.0)
    flags = ["--inferences", "30", "--runner", runner, "--html", tmp_path / "page.html", *devicefarm.flags]
    report = hotlap("bench", scorer.path(), *flags)
    assert report["latency_ms"]["mean"] == pytest.approx(mean) and report["latency_ms"]["p50"] == pytest.approx(median)
    assert report["inferences"] == 30 and report["host_memory_bytes"] is None
    assert ("cold run" in " ".join(report["notes"])) == (logs is None or mean != 2.0)


def test_bench_with_a_runner_races_and_holds_a_baseline(scorer, devicefarm, runtime, tmp_path):
    def bench(models, every_ms, **more):
        runner = runtime.runner(tmp_path / "executor_runner", every_ms=every_ms)
        return library.bench(models, inferences=6, runner=runner, **devicefarm.keywords, **more)

    race = bench([scorer.path(), scorer.path("xnnpack")], 2.0)
    assert race.results[1]["tie"]
    (tmp_path / "before.json").write_text(json.dumps(race.to_json()))
    assert not bench(scorer.path(), 3.0, baseline=tmp_path / "before.json").passed
    with pytest.raises(InputError, match="Leave out --threads"):
        bench(scorer.path(), 2.0, threads=2)


def test_a_silent_runner_is_timed_from_logcat_or_not_at_all(scorer, devicefarm, runtime, tmp_path):
    runner = runtime.runner(tmp_path / "executor_runner", logs=None)
    keywords = {"inferences": 1, "warmup_runs": 0, "runner": runner, **devicefarm.keywords}
    with pytest.raises(DeviceError, match="EXECUTORCH_ENABLE_LOGGING"):
        library.bench(scorer.path(), **keywords)
    line = "12-25 10:00:00.000  812  812 I ExecuTorch: Model executed successfully 1 time(s) in 4.250000 ms."
    servers.write_script(tmp_path / "bin" / "logcat", f"#!/bin/sh\necho '{line}'\n")
    assert library.bench(scorer.path(), **keywords).latency_ms["mean"] == pytest.approx(4.25)


def test_tune_races_the_lowerings_on_the_device(adb, runtime, tmp_path):
    from remote.networks import classifier

    torch.manual_seed(0)
    module, samples = classifier(), list(torch.randn(18, 1, 3, 12, 12))
    runner = runtime.runner(tmp_path / "executor_runner")
    tuned = library.tune(module, samples, tolerance=1e-3, runner=runner, **adb.keywords)
    report = tuned.report
    assert [(trial["recipe"].removeprefix("executorch "), trial["status"]) for trial in report["trials"]] == [
        ("portable fp32", "ok"),
        ("xnnpack fp32", "ok"),
        ("xnnpack int8", "inaccurate"),
        ("enn fp16", "unavailable"),
        ("enn int8", "unavailable"),
    ]
    assert 1e-3 < report["trials"][2]["error"] < 0.1 and report["samples"]["held_out"] == 6
    assert report["error"] < 1e-5 and report["speedup"] >= 1
    plan = tuned.save(tmp_path / "phone.lap")
    for x in (samples[0], torch.randn(2, 3, 12, 12)):  # the second is outside the program, and runs eagerly
        torch.testing.assert_close(tuned(x), module(x).detach(), atol=1e-4, rtol=1e-4)
    assert library.compare(module, plan, samples[:2], tolerance=1e-4, runner=runner, **adb.keywords).passed
    hotlap("export", plan, "-o", tmp_path / "app")
    torch.testing.assert_close(library.load(tmp_path / "app" / "model.pte")(samples[0]), tuned(samples[0]))
    adb.assert_clean()


@pytest.fixture
def scripted(monkeypatch, runtime, adb, tmp_path):
    """Tunes with programs that run in this process, and whose times make int8 win and the portable one lose."""

    def outputs(self, program, feeds):
        run, scale = HostProgram(program).run, 1 if program.delegates else tune.portable_scale
        return [[scale * each for each in run(program.signature.output_names, feed, None)] for feed in feeds]

    def timings(self, program, *_):
        return Timings(1.0 if "int8" in program.path.name else 5.0 if program.delegates else 9.0, [], None, None, False)

    def tune(samples, **more):
        return library.tune(tune.module, samples, tolerance=0.1, **tune.where, **more)

    torch.manual_seed(0)
    tune.module = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8)).eval()
    tune.where, tune.portable_scale = {"runner": runtime.runner(tmp_path / "executor_runner"), **adb.keywords}, 1
    monkeypatch.setattr(DeviceRunner, "outputs", outputs)
    monkeypatch.setattr(DeviceRunner, "timings", timings)
    return tune


@pytest.mark.parametrize("portable_scale", [1, 2], ids=["portable is right", "portable is wrong"])
def test_an_int8_program_hands_calls_on_to_the_fastest_exact_one(scripted, tmp_path, portable_scale):
    scripted.portable_scale, samples = portable_scale, list(torch.randn(18, 1, 32))
    plan = scripted(samples).save(tmp_path / "m.lap")
    for x, least, most in ((samples[0], 1e-3, 0.1), (samples[0] * 10, 0, 1e-5)):
        assert least <= library.compare(scripted.module, plan, x, **scripted.where).error < most
        here, expected = library.load(plan)(x.numpy()), scripted.module(x).detach().numpy()
        assert least <= np.linalg.norm(here - expected) / np.linalg.norm(expected) < most
    assert export_plan(plan, tmp_path / "app").recipe == "executorch xnnpack fp32"


def test_nothing_lossy_wins_on_generated_inputs_and_a_new_toolchain_is_a_new_search(scripted, monkeypatch):
    def tuned():
        return scripted(None, shapes={"input": (1, 32)}, chipset="E9955").report

    assert tuned()["winner"]["recipe"] == "executorch xnnpack fp32" and tuned()["cached"]
    monkeypatch.setattr("hotlap.model.executorch.lowering.Lowering.require", lambda self: None)
    assert not tuned()["cached"]
    with pytest.raises(DeviceError, match="needs real samples"):
        scripted(None, shapes={"input": (1, 32)}, chipset="E9955", device="npu")


def test_tune_keeps_nothing_from_a_device_that_answers_wrongly(devicefarm, runtime, tmp_path):
    runner = runtime.runner(tmp_path / "enn_executor_runner", "enn", fault="wrong")
    with pytest.raises(CheckError, match="No way to run Linear passed"):
        library.tune(torch.nn.Linear(4, 4).eval(), torch.randn(1, 4), runner=runner, **devicefarm.keywords)

"""The kernel runs in Triton's interpreter, and only the GPU's stopwatch is stood in for."""

from types import SimpleNamespace

import pytest

from hotlap import kernels
from hotlap.errors import DeviceError, InputError
from hotlap.kernels.choice import Chooser
from hotlap.kernels.tables.read import read_timings

torch, pandas = pytest.importorskip("torch"), pytest.importorskip("pandas")
SHAPES = [(3, 32, 64), (20, 48, 32)]


@pytest.fixture
def gpu(interpreter, monkeypatch):
    from hotlap.kernels import gemm, gpu_timer

    gpu = SimpleNamespace(device="cpu", name="Test GPU", compute_units=8, timed=0, faults={})
    launch, configs = gemm.launch, gemm.all_configs()[:3]

    def milliseconds(call, launches):
        call(launches - 1)
        gpu.timed += 1
        return 1 / gpu.timed

    def faulty_launch(config, a, b, bias, out, parts):
        launch(config, a, b, bias, out, parts)
        gpu.faults.pop((len(a), configs.index(config)), lambda out: None)(out)

    gpu.milliseconds = milliseconds
    monkeypatch.setattr(gpu_timer, "Gpu", lambda: gpu)
    monkeypatch.setattr(gemm, "all_configs", lambda: configs)
    monkeypatch.setattr(gemm, "launch", faulty_launch)
    return gpu


def raising(error):
    def fault(out):
        raise error

    return fault


def test_wrong_and_unlaunchable_configurations_are_failures(gpu, interpreter, tmp_path):
    gpu.faults = {(20, 0): lambda out: out[-1, -1].add_(1), (3, 1): raising(interpreter.OutOfResources(2, 1, "memory"))}
    report = kernels.collect(tmp_path / "t.parquet", SHAPES, dtype="fp16")
    assert (report["rows"], report["failed_rows"]) == (6, 2)
    errors = pandas.read_parquet(tmp_path / "t.parquet").error.str.partition(":")[0].tolist()
    assert errors == ["", "cannot launch", "", "wrong result", "", ""]
    kernels.train(tmp_path / "t.parquet", tmp_path / "model", folds=0)
    assert Chooser(tmp_path / "model").compute_units == [8]


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_resumes_after_an_interrupt_and_a_crash(gpu, tmp_path, cli, name):
    arguments = ("collect", "-o", tmp_path / name, "--dtype", "fp16", "--shape", "3x32x64", "--shape", "20x48x32")
    gpu.faults = {(3, 2): raising(KeyboardInterrupt()), (20, 0): raising(RuntimeError("illegal memory access"))}
    cli(*arguments, status=130)
    assert "again to resume" in cli(*arguments, status=3)
    assert cli(*arguments, "--json")["shapes_resumed"] == 1
    assert "Timed 0 shapes" in cli(*arguments)
    timings = read_timings(tmp_path / name)
    assert (len(timings), (timings.efficiency == 0).sum()) == (6, 1)
    assert gpu.timed == 5 + 4  # each good configuration once, and cuBLAS on every visit to a shape


def test_budget(gpu, tmp_path):
    assert kernels.collect(tmp_path / "t.csv", SHAPES, dtype="fp16", budget=1e-9)["shapes_left"] == 1


def test_never_mixes_or_overwrites(gpu, tmp_path):
    kernels.collect(tmp_path / "t.csv", SHAPES[:1], dtype="fp16")
    gpu.name = "Another GPU"
    with pytest.raises(InputError, match="was timed on Test GPU"):
        kernels.collect(tmp_path / "t.csv", SHAPES, dtype="fp16")
    (tmp_path / "t.csv").write_text("m,time_ms\n1,2\n")
    with pytest.raises(InputError, match="is not a table from"):
        kernels.collect(tmp_path / "t.csv", SHAPES, dtype="fp16")
    assert (tmp_path / "t.csv").read_text() == "m,time_ms\n1,2\n"


def test_bad_requests_and_no_gpu(interpreter, tmp_path, cli):
    for bad in (("--shape", "3x4"), ("--shape", "axbxc"), ("--shape", "99999x99999x64"), ("--dtype", "int8")):
        cli("collect", "-o", tmp_path / "t.csv", *bad, status=2)
    with pytest.raises(DeviceError, match="on a GPU"):
        kernels.collect(tmp_path / "t.csv")
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(tmp_path):
    kernels.collect(tmp_path / "t.parquet", [(77, 528, 1040)])
    table = pandas.read_parquet(tmp_path / "t.parquet")
    assert not table.error.str.startswith("wrong").any()
    assert (table.latency_ms[table.is_valid] > 0).sum() > 50

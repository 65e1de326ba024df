"""Real kernels in Triton's interpreter. It cannot time them, so the stopwatch replays recorded or invented times."""

from __future__ import annotations

import numpy as np
import pytest

from hotlap import kernels
from hotlap.errors import InputError
from hotlap.kernels.choice import SHIPPED_MODEL
from hotlap.kernels.tables.read import read_timings

torch = pytest.importorskip("torch")
tl = None  # kernels look names up in their module; the fixture sets it once Triton is in interpreter mode


@pytest.fixture
def triton(interpreter, monkeypatch):
    monkeypatch.setitem(globals(), "tl", interpreter.language)
    return interpreter


def accumulate(x, total, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(total + at, tl.load(total + at, at < size) + tl.load(x + at, at < size), at < size)


def other_source(x, total, size, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK) + tl.program_id(0) * BLOCK
    tl.store(total + at, tl.load(x + at, at < size) + tl.load(total + at, at < size), at < size)


def idle(m, n, k, tile_m, tile_n, tile_k, split_k):
    tl.program_id(0)


class Accumulator:
    """A tuned in-place kernel, for which a block of a quarter of the size is fastest."""

    def __init__(self, triton, blocks=(16, 32, 64, 128, 256, 512), failing=(), source=accumulate, **options):
        self.timed = []

        def before(arguments):
            self.block = arguments["BLOCK"]
            if self.block in failing:
                raise triton.OutOfResources(2, 1, "shared memory")

        def stopwatch(call, quantiles):
            call()
            self.timed.append(self.block)
            return [1 + abs(np.log2(4 * self.block / self.size))] * 3

        configs = [triton.Config({"BLOCK": block}, pre_hook=before) for block in blocks]
        tune = kernels.autotune(configs, ["size"], do_bench=stopwatch, **options)
        self.kernel = tune(triton.jit(source))

    def __call__(self, size, dtype=torch.float32):
        self.size, self.timed = size, []
        x, total = torch.arange(size, dtype=dtype), torch.ones(size, dtype=dtype)
        self.kernel[lambda meta: (-(-size // meta["BLOCK"]),)](x, total, size=size)
        assert torch.equal(total, x + 1)
        return self.kernel.best_config.kwargs["BLOCK"], len(self.timed)


@pytest.mark.parametrize("options", [{}, {"restore_value": ["total"]}, {"reset_to_zero": ["total"]}])
def test_a_kernel_that_writes_in_place_runs_once_on_the_callers_data(triton, options):
    tuned, x, whole = Accumulator(triton, **options), torch.arange(64.0, requires_grad=True), torch.ones(192)
    tuned.size, loss = 64, (x * x).sum()
    tuned.kernel[lambda meta: (-(-64 // meta["BLOCK"]),)](x, whole[64:128], size=64)
    added = x.detach() + ("reset_to_zero" not in options)
    assert len(tuned.timed) == 6 and torch.equal(whole, torch.cat([torch.ones(64), added, torch.ones(64)]))
    loss.backward()  # which raises if x looks changed


def test_a_repeated_call_still_follows_its_key_its_types_and_the_cache(triton):
    configs = [triton.Config({"BLOCK": block}) for block in (16, 32)]
    timed, size = [], 0

    def stopwatch(call, quantiles):
        call()
        timed.append(size)
        return [(1, 2)[len(timed) % 2 if size > 32 else 1 - len(timed) % 2]] * 3

    kernel = kernels.autotune(configs, ["size"], do_bench=stopwatch)(triton.jit(accumulate))
    for size, dtype, by_name in [
        (size, dtype, way) for dtype in (torch.float32, torch.int32) for way in (0, 1) for size in (32, 64)
    ] * 3:
        x, total = torch.arange(size, dtype=dtype), torch.ones(size, dtype=dtype)
        launch = kernel[lambda meta: (meta["size"] // meta["BLOCK"],)]
        launch(x, total=total, size=size) if by_name else launch(x, total, size)
        assert torch.equal(total, x + 1) and kernel.best_config.kwargs["BLOCK"] == size // 2
    assert len(timed) == 8
    kernel.cache = dict.fromkeys(kernel.cache, configs[0])
    launch(x, total=total, size=size)
    assert kernel.best_config is configs[0]


def test_a_key_is_timed_once_even_across_runs(triton):
    first = Accumulator(triton)
    assert [first(256), first(256), first(256, torch.float16)] == [(64, 6), (64, 0), (64, 6)]
    assert Accumulator(triton)(256) == (64, 0)
    assert Accumulator(triton, source=other_source)(256) == (64, 6)


def test_changing_the_configs_keeps_the_other_timings(triton):
    assert Accumulator(triton, blocks=(16, 32))(256) == (32, 2)
    assert Accumulator(triton, blocks=(16, 32, 64))(256) == (64, 1)
    assert Accumulator(triton, blocks=(16, 32))(256) == (32, 0)


def test_learns_to_time_a_few_or_none(triton):
    tuned = Accumulator(triton, top=2, explore=4)
    assert [tuned(size)[1] for size in (64, 200, 500, 1024)] == [6] * 4
    assert tuned(260) == (64, 2)
    assert tuned(8192) == (512, 6)  # far beyond what it has seen
    assert tuned(256, torch.float16) == (64, 6)
    assert Accumulator(triton, top=0, explore=4)(520) == (128, 0)
    assert Accumulator(triton, top=0, explore=4, failing=(128,))(520)[0] in (64, 256)
    assert Accumulator(triton, top=1, explore=4, failing=(64,))(250)[0] in (32, 128)
    timings = read_timings(tuned.kernel.records_file)
    assert (timings.problem, len(timings.starts)) == (["dtype", "size"], 8)


def test_failures(triton):
    assert Accumulator(triton, failing=(64, 32))(256) == (128, 4)
    with pytest.raises(triton.OutOfResources):
        Accumulator(triton, blocks=(16, 32), failing=(16, 32))(100)
    with pytest.raises(InputError, match="top must be"):
        Accumulator(triton, top=-1)
    with pytest.raises(TypeError, match="topk"):
        Accumulator(triton, topk=1)


def test_triton_pruning_still_applies(triton):
    prune = {"early_config_prune": lambda configs, named, **kwargs: configs[:2]}
    assert Accumulator(triton, prune_configs_by=prune)(256) == (32, 2)


def test_a_damaged_or_unwritable_cache_costs_only_time(triton, tmp_path, caplog):
    tuned = Accumulator(triton)
    tuned(128), tuned(256)
    records = tuned.kernel.records_file
    records.write_bytes(records.read_bytes()[:-20])
    again = Accumulator(triton)
    assert [again(128), again(256), Accumulator(triton)(256)] == [(32, 0), (64, 6), (64, 0)]
    (tmp_path / "file").touch()
    assert Accumulator(triton, cache_dir=tmp_path / "file")(256) == (64, 6)
    assert "not being kept" in caplog.text


@pytest.mark.parametrize(("model_dir", "explored"), [(None, 16), (SHIPPED_MODEL, 0)])
def test_replaying_an_h100(triton, hopper, model_dir, explored):
    times = hopper.set_index(list(hopper.columns[:9])).latency_ms.to_dict()
    best = hopper.groupby(["m", "n", "k"], sort=False).latency_ms.min()[:60]
    launched, timed = {}, []

    def milliseconds():
        return times[tuple(launched[name] for name in hopper.columns[:9])]

    def stopwatch(call, quantiles):
        call()
        timed.append(milliseconds())
        return [timed[-1]] * 3

    configs = []
    for row in hopper[hopper.columns[3:9]].drop_duplicates().to_dict("records"):
        options = {"num_warps": row.pop("num_warps"), "num_stages": row.pop("num_stages")}
        configs.append(triton.Config(row, **options, pre_hook=launched.update))
    kernel = kernels.autotune(configs, ["m", "n", "k"], do_bench=stopwatch, model_dir=model_dir)(triton.jit(idle))
    kernel.fn.run = lambda *args, **kwargs: None  # thousands of interpreted launches would add nothing here
    efficiency, counts = [], []
    for shape, least in best.items():
        timed.clear()
        kernel[(1,)](*shape)
        efficiency.append(least / milliseconds())
        counts.append(len(timed))
    assert counts[:explored] == [151] * explored
    assert np.mean(counts[explored:]) <= 151 / 20
    assert np.mean(efficiency[explored:]) >= 0.99


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(monkeypatch):
    import triton

    monkeypatch.setitem(globals(), "tl", triton.language)
    configs = [triton.Config({"BLOCK": block}) for block in (64, 128, 256, 512)]
    kernel = kernels.autotune(configs, ["size"], restore_value=["total"], top=1, explore=3)(triton.jit(accumulate))
    for size in (1000, 5000, 20000, 3000):
        x, total = torch.randn(size, device="cuda"), torch.ones(size, device="cuda")
        kernel[lambda meta, size=size: (triton.cdiv(size, meta["BLOCK"]),)](x, total, size)
        assert torch.equal(total, x + 1)
    assert len(kernel.configs_timings) == 1


def whole_blocks_only(x, total, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size // BLOCK * BLOCK
    tl.store(total + at, tl.load(total + at, inside) + tl.load(x + at, inside), inside)


def test_a_fast_configuration_with_a_wrong_result_is_not_used(triton, caplog):
    for timed in (4, 0):  # the second has the first's timings
        assert Accumulator(triton, (8, 16, 32, 64), source=whole_blocks_only)(224) == (32, timed)
    assert "[3]" in caplog.text


def test_a_later_run_avoids_wrong_configurations_when_no_other_was_timed(triton):
    def fresh():
        return Accumulator(triton, (64, 128, 8, 16, 32), source=whole_blocks_only, top=2, explore=4)

    assert [fresh()(size)[1] for size in (128, 256, 384, 512)] == [5] * 4
    for timed in (2, 0):  # the two fastest, 64 and 128, both leave out the last 32 values or more
        block, count = fresh()(352)
        assert block in (8, 16, 32) and count == timed

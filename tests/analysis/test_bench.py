import csv
import io
import json
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import toy
from analysis import graphs
from onnx import TensorProto

import hotlap
from hotlap.analysis import rounds
from hotlap.errors import InputError
from hotlap.hardware import energy
from hotlap.hardware.detect import detect
from hotlap.measure.regression import Best
from hotlap.sources.kinds import open_source
from hotlap.sources.source import InputRequest

FIXTURES = Path(__file__).parent.parent / "fixtures"


def slowed(path, seconds):
    """A loaded model whose calls also sleep, which no busy machine can make shorter."""
    model = hotlap.load(path)
    run = model.run
    model.run = lambda *arguments: (time.sleep(seconds), run(*arguments))[1]
    return model


def test_a_command_line_for_amds_script(cli, tmp_path):
    done = cli(
        *("bench", graphs.lookup(tmp_path / "m.onnx"), "--device", "cpu", "--pmode", "performance", "--json"),
        *("--vai-config", tmp_path / "vaip.json", "--cache-path", tmp_path / "compiled", "--warmup-runs", 2),
        *("--inferences", 101, "--lowest-int-value", -5, "--highest-int-value", 4, "--threads", 3),
    )
    report, latency = done.json, done.json["latency_ms"]
    assert (done.status, report["device"], report["inferences"], report["threads"]) == (0, "cpu", 101, 3)
    assert 0 < latency["min"] <= latency["p50"] <= latency["p90"] <= latency["max"] and latency["p99"] is None
    assert report["load_ms"] > 0 and report["first_call_ms"] > 0 and report["host_memory_bytes"] > 1e7
    assert report["notes"] == ["Ignored --pmode and --vai-config, which only an NPU takes."]


@pytest.mark.parametrize("device", ["npu", "igpu"])
def test_a_missing_device_is_never_the_cpu(cli, model, quickly, device):
    if any(found.kind == device for found in detect()):
        pytest.skip(f"this machine has an {device}")
    done = cli("bench", model, "--device", device, "--json")
    assert done.status == 3 and "latency_ms" not in done.json


def test_both_ends_of_the_integer_range_are_drawn(tmp_path):
    calls = open_source(graphs.lookup(tmp_path / "m.onnx")).read_calls(InputRequest(integer_range=(-1, 2)))
    assert set(np.unique([feed["ids"] for feed in calls.feeds])) == {-1, 0, 1, 2}


def test_generated_inputs_that_fail_are_blamed(cli, tmp_path, quickly):
    done = cli("bench", graphs.lookup(tmp_path / "m.onnx"), "--lowest-int-value", 9, "--highest-int-value", 9)
    assert done.status == 2 and "out of data bounds" in done.err and "generated" in done.err


def test_every_input_type_and_dynamic_axes(cli, tmp_path, quickly):
    kinds = ["STRING", "BOOL", "FLOAT16", "BFLOAT16", "DOUBLE", "UINT8", "INT32"]
    inputs, outputs = (
        [graphs.value(side + k, ["batch", "n"], getattr(TensorProto, k)) for k in kinds] for side in "xy"
    )
    nodes = [graphs.node("Identity", [f"x{kind}"], [f"y{kind}"]) for kind in kinds]
    plain = [index for index, kind in enumerate(kinds) if kind != "BFLOAT16"]
    for chosen in (plain, range(1, len(kinds))):
        path = graphs.save(
            tmp_path / "m.onnx", *([part[index] for index in chosen] for part in (nodes, inputs, outputs))
        )
        done = cli("bench", path, "--shape", "xBOOL=2x7", "--inferences", 4)
        assert done.status == 0 and "xINT32 [2, 7]" in done.out and "p50, which needs 5" in done.out
    assert cli("bench", path, "--highest-int-value", 300).err.count("is uint8, which cannot hold") == 1


def test_latency_under_threads_is_each_calls_own(model):
    result = hotlap.bench(slowed(model, 0.02), threads=4, inferences=32, warmup_runs=1)
    assert result.inferences == 32 and result.latency_ms["min"] >= 20
    assert result.throughput_per_s * result.latency_ms["mean"] / 1e3 > 2


def test_a_race_names_the_faster(model, quickly):
    result = hotlap.bench([slowed(model, 0.02), model], inferences=12, warmup_runs=1)
    first, second = result.results
    assert "speedup" not in first and second["tie"] is False and second["speedup_interval"][0] > 1
    assert f"{model} is " in repr(result) and "× faster than dense.onnx" in repr(result)
    assert hotlap.bench([model, model], inferences=3).results[1]["tie"] is None


def test_equal_rounds_are_a_tie(model, quickly, monkeypatch):
    from hotlap.analysis.process import TimedCandidate
    from hotlap.measure.load import Turn

    noise = np.random.default_rng(0)

    def turn(*_):
        made = Turn(finished=8, seconds=0.008, medians=[0.001])
        made.latencies.add([0.001 * noise.uniform(1, 1.3)] * 8)
        return made

    monkeypatch.setattr(TimedCandidate, "turn", turn)
    result = hotlap.bench(model, device=["cpu", "cpu"])
    assert result.results[1]["tie"] is True and "A tie" in repr(result)


def test_a_sweep_as_csv(cli, model, tmp_path, quickly):
    np.save(tmp_path / "x.npy", np.ones((10, 16)))
    arguments = ("bench", model, "--samples", tmp_path / "x.npy", "--inferences", 16)
    rows = list(csv.DictReader(io.StringIO(cli(*arguments, "--batch", "1,4", "--threads", "1,2", "--csv").out)))
    assert [(row["batch"], row["threads"]) for row in rows] == [("1", "1"), ("1", "2"), ("4", "1"), ("4", "2")]
    assert float(rows[2]["samples_per_s"]) == pytest.approx(4 * float(rows[2]["throughput_per_s"]), rel=1e-4)
    assert rows[0]["p99_ms"] == "" and rows[2]["shapes"] == "x [4, 16]"
    assert "Most samples: batch" in cli(*arguments, "--batch", 2, "--batch", 5, "--csv", tmp_path / "out.csv").out
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 3
    assert "Give more rows" in cli(*arguments, "--batch", 11).err


def test_a_duration(model, quickly):
    result = hotlap.bench(model, duration=0.2)
    assert result.inferences / result.throughput_per_s > 0.15


def test_overload_shows_in_the_latency(model):
    result = hotlap.bench(slowed(model, 0.005), rate=2000, inferences=60, warmup_runs=0)
    assert result.overloaded and result.latency_ms["p50"] > 100


def test_a_bound_on_the_tail(cli, model, quickly):
    impossible = cli("bench", model, "--max-latency", 1e-6, "--json")
    assert (impossible.status, impossible.json["max_rate_per_s"]) == (1, None)
    found = cli("bench", model, "--max-latency", 6e5, "--inferences", 300, "--json").json
    assert found["max_rate_per_s"] == found["rates_tried"][-1]["rate_per_s"] and found["latency_ms"]["p99"] < 6e5
    checked = cli("bench", model, "--max-latency", 1e-6, "--rate", 2000)
    assert checked.status == 1 and "breaks a p99" in checked.out


def test_energy_and_device_memory_come_from_counters(model, quickly, monkeypatch):
    assert energy.energy_meter("cpu") or hotlap.bench(model).energy is None
    twenty_watts = energy.EnergyMeter("a counter", (energy._Counter(lambda: 20 * time.perf_counter()),))
    used = iter([1000, 1700, 1900])
    monkeypatch.setattr(energy, "energy_meter", lambda device: twenty_watts)
    monkeypatch.setattr(rounds, "used_bytes", lambda device: next(used) if device == "cpu" else None)
    monkeypatch.setattr(rounds, "_ENERGY_SECONDS", 0.1)
    result = hotlap.bench(model)
    assert result.energy["watts"] == pytest.approx(20, rel=0.5) and 0 < result.energy["joules_per_inference"] < 1
    assert result.device_memory_bytes == 900


def test_short_runs_of_calls_mix_the_sizes():
    feeds = rounds._fair_order([{"x": np.ones(size)} for size in range(1, 65)])
    assert sorted(feed["x"].size for feed in feeds) == list(range(1, 65))
    assert all(24 <= np.median([feed["x"].size for feed in feeds[at : at + 8]]) <= 41 for at in range(0, 64, 8))


@pytest.fixture
def baseline(cli, model, tmp_path, quickly):
    def write(encoding="utf-8", **changes):
        (tmp_path / "before.json").write_text(json.dumps({**report, **changes}), encoding=encoding)
        return tmp_path / "before.json"

    report = cli("bench", model, "--json").json
    write.report = report
    return write


def test_the_first_releases_benchmark_is_a_baseline(cli, tmp_path, quickly, monkeypatch):
    for patience in ("_PATIENCE", "_PATIENCE_WITH_OTHER_WORK"):  # this machine may be slower than that one
        monkeypatch.setattr(f"hotlap.analysis.baseline.{patience}", 0)
    model, stored = toy.mlp(tmp_path / "model.onnx"), json.loads((FIXTURES / "benchmark-1.json").read_bytes())
    here = cli("bench", model, "--json").json
    (tmp_path / "b.json").write_text(json.dumps(stored | {key: here[key] for key in ("machine", "device_name")}))
    done = cli("bench", model, "--baseline", tmp_path / "b.json", "--json")
    assert done.status in (0, 1) and done.json["baseline"]["before_ms"] == stored["undisturbed"]["best_ms"]


def test_a_baseline(cli, model, baseline):
    slower = cli("bench", model, "--baseline", baseline(undisturbed={"best_ms": 1e-4}))
    assert slower.status == 1 and "regressed" in slower.out and "timing it again" in slower.err
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):  # PowerShell's redirection writes the last two
        faster = cli(
            "bench", model, "--baseline", baseline(encoding, undisturbed={"best_ms": 1e6}, model="old.onnx"), "--json"
        )
        assert faster.status == 0 and faster.json["baseline"]["change"] < 0


def recorded(path, benchmark, **undisturbed):
    for result in benchmark.results:
        result["undisturbed"] = {"inputs": result["undisturbed"]["inputs"], "best_ms": 1e6, **undisturbed}
    path.write_text(json.dumps(benchmark.to_json()))
    return path


def test_a_baseline_is_for_its_own_inputs(tmp_path, quickly):
    model, ids = graphs.lookup(tmp_path / "m.onnx"), np.arange(3 * 64).reshape(3, 1, 64) % 5
    file = recorded(tmp_path / "b.json", hotlap.bench(model, ids))
    assert hotlap.bench(graphs.lookup(tmp_path / "new.onnx", 9), ids[::-1].astype(np.int32), baseline=file).passed
    for others in (ids // 2, ids[:2], [*ids, ids[:, 0]]):
        with pytest.raises(InputError, match="other inputs"):
            hotlap.bench(model, others, baseline=file)
    recorded(file, hotlap.bench(model))
    assert hotlap.bench(tmp_path / "new.onnx", baseline=file).passed
    with pytest.raises(InputError, match="other inputs"):
        hotlap.bench(model, highest_int_value=0, baseline=file)


def test_a_renamed_model_never_takes_anothers_baseline(model, tmp_path, quickly):
    second, third = (graphs.dense(tmp_path / f"{name}.onnx") for name in "bc")
    file = recorded(tmp_path / "b.json", hotlap.bench([model, second]))
    results = hotlap.bench([third, model], baseline=file).results
    assert [result["baseline"]["model"] for result in results] == [str(second), str(model)]
    assert hotlap.bench(second, baseline=file).baseline["model"] == str(second)


def test_every_shape_is_held_to_the_baseline(model, tmp_path, quickly):
    samples = [np.ones((rows, 16), np.float32) for rows in (1, 3)]
    first = hotlap.bench(model, samples)
    assert set(first.undisturbed["shapes_over_best"]) == {"[1, 16]", "[3, 16]"}
    file = recorded(tmp_path / "b.json", first, shapes_over_best={"[3, 16]": 1e-11})
    assert hotlap.bench(model, samples, baseline=file).baseline["regressed"]


def test_each_time_is_put_down_to_its_own_shape(model, quickly, monkeypatch):
    loaded, clock = hotlap.load(model), SimpleNamespace(now=0.0)

    def run(names, feed):
        clock.now += len(feed["x"])

    loaded.run = run
    monkeypatch.setattr("hotlap.measure.load.time", SimpleNamespace(perf_counter=lambda: clock.now))
    result = hotlap.bench(loaded, [np.ones((rows, 16), np.float32) for rows in range(1, 8)])
    assert result.undisturbed["shapes_over_best"] == pytest.approx({f"[{rows}, 16]": rows for rows in range(1, 8)})


def test_an_inconclusive_run_fails(cli, model, baseline, monkeypatch):
    def crowded(lane, load):
        return Best(18, other_load=0.5)

    monkeypatch.setattr("hotlap.analysis.results._best_of", crowded)
    monkeypatch.setattr("hotlap.analysis.baseline._PATIENCE_WITH_OTHER_WORK", 0)
    done = cli("bench", model, "--baseline", baseline(undisturbed={"best_ms": 10}), "--json")
    assert (done.status, done.json["passed"], done.json["baseline"]["runs"]) == (1, False, 3)
    assert done.json["baseline"]["inconclusive"] and "is inconclusive" in done.err


def test_a_baseline_that_cannot_be_compared(cli, model, baseline, tmp_path):
    machine = baseline.report["machine"]
    for changes, cause in [
        ({"machine": {**machine, "cpu": "Pentium"}}, "other hardware (CPU Pentium"),
        ({"machine": {**machine, "cores": 999}}, "usable cores 999"),
        ({"device": "npu:0"}, "measured on npu"),
        ({"shapes": {"x": [64, 16]}}, "other inputs (generated inputs of shape [64, 16], here"),
        ({"generated_inputs": False}, "other inputs (samples"),
        ({"overloaded": True}, "was overloaded"),
        ({"results": []}, "holds no result"),
        ({"results": [{**baseline.report, "model": name} for name in "ab"]}, "It has a, b"),
        ({"threads": 4}, "same --batch, --threads and --rate"),
        ({"undisturbed": {"best_ms": "1"}}, "not the output of hotlap bench"),
        ({"undisturbed": None}, "not the output of hotlap bench"),
        ({"schema_version": 2}, "newer hotlap"),
    ]:
        done = cli("bench", model, "--baseline", baseline(**changes))
        assert done.status == 2 and cause in done.err
    assert "is not JSON" in cli("bench", model, "--baseline", model).err


@pytest.mark.parametrize(
    "keywords",
    [
        {"inferences": 0},
        {"inferences": 1.5},
        {"warmup_runs": -1},
        {"threads": 0},
        {"threads": 10**6},
        {"batch": []},
        {"rate": float("nan")},
        {"rate": 1e-9},
        {"duration": 1, "inferences": 5},
        {"lowest_int_value": 3, "highest_int_value": 2},
        {"threshold": 10},
        {"pmode": "fast"},
        {"device": "tpu"},
        {"html": "no/such/folder/page.html"},
    ],
)
def test_bad_settings_are_refused(model, keywords):
    with pytest.raises(InputError):
        hotlap.bench(model, **keywords)


def test_a_report_never_replaces_another_kind_of_file(cli, model):
    before = model.read_bytes()
    assert cli("bench", model, "--html", model).status == 2
    assert model.read_bytes() == before

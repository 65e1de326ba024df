import threading
from dataclasses import replace
from pathlib import Path

import pytest
from hardware import graphs
from hardware.machines import APPLE, RADEON

import hotlap
from hotlap.errors import DeviceError, InputError
from hotlap.system.cache import list_entries, prune


@pytest.fixture
def compiles(machine, vendor_runtime):
    """A Core ML that, like the real one, finds a compiled model by nothing but its folder."""
    made = []

    def compile_model(call):
        if "ModelCacheDirectory" not in call.options:
            return made.append(None)
        compiled = Path(call.options["ModelCacheDirectory"], "key/compiled_model.mlmodelc")
        if not compiled.exists():
            compiled.parent.mkdir(parents=True)
            compiled.write_text("sound")
            made.append(compiled)
        if compiled.read_text() != "sound":
            raise RuntimeError("Error compiling model")

    machine(*APPLE)
    vendor_runtime("CoreML", CoreML=compile_model)
    return made


def state(model, **settings):
    return hotlap.load(model, device="npu", **settings).report["compile_cache"]["state"]


def test_content_options_and_versions_each_get_a_folder(compiles, model, machine, monkeypatch):
    assert [state(model), state(model), state(graphs.dense(model.with_name("renamed.onnx")))] == ["miss", "hit", "hit"]
    assert state(graphs.dense(model, seed=1)) == "miss"
    assert state(model, options={"SpecializationStrategy": "FastPrediction"}) == "miss"
    monkeypatch.setattr("onnxruntime.__version__", "9.9")
    assert state(model) == "miss"
    machine(*(replace(chip, driver="macOS 27") for chip in APPLE))
    assert state(model) == "miss"
    assert len({path.parents[1] for path in compiles}) == 5


def test_external_weights_count(compiles, model):
    import onnx

    for seed, expected in ((0, "miss"), (0, "hit"), (1, "miss")):
        model.with_name("weights").unlink(missing_ok=True)
        proto = onnx.load(graphs.dense(model, seed))
        onnx.save(proto, model, save_as_external_data=True, location="weights", size_threshold=0)
        assert state(model) == expected


def test_a_calibration_tables_content_counts(machine, vendor_runtime, model, tmp_path):
    machine(RADEON)
    vendor_runtime("MIGraphX")
    table, folders = tmp_path / "calibration.flatbuffers", set()
    for content in ("a", "a", "b"):
        table.write_text(content)
        options = {"migraphx_int8_enable": 1, "migraphx_int8_calibration_table_name": table}
        folders.add(hotlap.load(model, device="gpu", options=options).report["compile_cache"]["path"])
    assert len(folders) == 2


def test_switched_off_or_moved(compiles, model, tmp_path, monkeypatch):
    assert state(model, compile_cache=False) == "off"
    monkeypatch.setenv("HOTLAP_COMPILE_CACHE", "off")
    assert state(model) == "off" and not (tmp_path / "cache").exists()
    assert state(model, compile_cache=True, cache_path=tmp_path / "mine") == "miss"
    assert compiles[-1].parents[2] == tmp_path / "mine"
    assert state(model, compile_cache=True, options={"ModelCacheDirectory": tmp_path / "raw"}) == "off"
    assert compiles[-1].parents[1] == tmp_path / "raw"


def test_a_damaged_or_unfinished_cache_is_rebuilt(compiles, model):
    state(model)
    compiles[0].write_text("cut o")
    assert [state(model), state(model)] == ["miss", "hit"]
    (compiles[0].parents[1] / "hotlap.json").unlink()
    assert state(model) == "miss"


def test_a_failure_that_is_not_the_caches_keeps_it(compiles, model, vendor_runtime, monkeypatch):
    state(model)
    vendor_runtime("CoreML", CoreML=RuntimeError("the device is busy"))
    with pytest.raises(DeviceError, match="busy"):
        state(model)
    assert compiles[0].read_text() == "sound"


def test_a_cache_that_cannot_be_written(compiles, model):
    report = hotlap.load(model, cache_dir=model / "below a file").report
    assert report["compile_cache"]["state"] == "off" and "Nothing was cached" in " ".join(report["device_notes"])
    with pytest.raises(InputError, match="cannot be written"):
        state(model, cache_path=model / "below a file")


def test_a_pool_compiles_once(compiles, model):
    states = []
    threads = [threading.Thread(target=lambda: states.append(state(model))) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert sorted(states) == ["hit", "hit", "hit", "miss"] and len(compiles) == 1


def test_the_cache_command_sees_and_removes_it(compiles, model):
    state(model)
    assert compiles[0].parents[1] in [entry.path for entry in list_entries()]
    prune(days=0)
    assert state(model) == "miss"

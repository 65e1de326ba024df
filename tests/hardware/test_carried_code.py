"""Code that a provider's plan can carry. The providers are stand-ins, which record what they were asked to load."""

import pickle
import shutil

import onnx
import pytest
from faults.made import rewrite_manifest
from hardware import graphs
from hardware.machines import RTX, RYZEN_AI, STRIX

import hotlap
from hotlap.errors import DeviceError
from hotlap.plans.carried_code import is_own, record_as_own
from hotlap.plans.plan import read_plan
from hotlap.system import trust
from hotlap.system.files import file_digest, folder_digests


@pytest.fixture
def become_another_user(monkeypatch, tmp_path):
    return lambda: monkeypatch.setenv("HOTLAP_TRUST_DIR", str(tmp_path / "theirs"))


@pytest.fixture
def configured(machine, vendor_runtime, model, tmp_path):
    """A plan with a VitisAI configuration, and the runtime."""
    machine(RYZEN_AI[STRIX])
    runtime = vendor_runtime("VitisAI")
    (tmp_path / "vai.json").write_text('{"passes": [{"plugin": "a-library"}]}')
    return hotlap.load(model, device="npu", vai_config=tmp_path / "vai.json").save(tmp_path / "npu.lap"), runtime


def sent_a_configuration(runtime):
    sent = any("config_file" in (call.options or {}) for call in runtime.calls)
    runtime.calls.clear()
    return sent


def test_ones_own_configuration_loads_even_after_the_cache_is_gone(configured, cache):
    plan, runtime = configured
    shutil.rmtree(cache, ignore_errors=True)
    runtime.calls.clear()
    assert hotlap.load(plan).report["device"] == "npu:0" and sent_a_configuration(runtime)


def test_anothers_configuration_needs_the_flag(configured, become_another_user, tmp_path, caplog):
    plan, runtime = configured
    pickled = pickle.dumps(hotlap.load(plan))
    become_another_user()
    runtime.calls.clear()
    for model in (hotlap.load(plan), pickle.loads(pickled)):
        assert model.report["device"] == "cpu" and model.run(None, graphs.feed())[0].shape == (2, 16)
    with pytest.raises(DeviceError, match="--allow-code"):
        hotlap.load(plan, device="npu")
    assert "--allow-code" in caplog.text and not sent_a_configuration(runtime)

    allowed = hotlap.load(plan, allow_code=True)
    assert allowed.report["device"] == "npu:0" and sent_a_configuration(runtime)
    assert hotlap.load(allowed.save(tmp_path / "again.lap")).report["device"] == "cpu"  # saving vouches for nothing


def test_a_plan_from_a_target_is_trusted_only_for_what_was_sent(configured, become_another_user, model, tmp_path):
    become_another_user()
    plan = read_plan(configured[0])
    assert not is_own(record_as_own(plan, only=[model]))
    assert is_own(record_as_own(plan, only=[model, tmp_path / "vai.json"]))


@pytest.mark.parametrize("place", ["graph", "branch"])
def test_compiled_nodes_never_reach_a_provider(machine, vendor_runtime, model, tmp_path, caplog, place):
    machine(RTX)
    runtime = vendor_runtime("CUDA")
    plan = hotlap.load(model, device="cuda").save(tmp_path / "cuda.lap")
    proto, node = onnx.load(model), onnx.helper.make_node("EPContext", [], ["z"], ep_cache_context=b"code")
    if place == "branch":
        node = onnx.helper.make_node("If", ["flag"], ["z"], then_branch=onnx.helper.make_graph([node], "b", [], []))
    proto.graph.node.append(node)
    (plan / "compiled").mkdir()
    onnx.save(proto, plan / "compiled" / "model.onnx")

    def edit(document):
        document["files"].update(folder_digests(plan, "compiled"))
        document["routes"][0]["model"] = "compiled/model.onnx"

    rewrite_manifest(plan, edit)
    runtime.calls.clear()
    assert hotlap.load(plan).report["device"] == "cpu" and "EPContext" in caplog.text and not runtime.calls
    rewrite_manifest(plan, lambda document: document["routes"].pop())
    with pytest.raises(hotlap.HotlapError, match="--allow-code"):
        hotlap.load(plan)
    assert not runtime.calls


def test_code_that_is_made_of_pieces_is_not_taken_for_ones_own(machine, vendor_runtime, model, tmp_path, caplog):
    machine(RTX)
    runtime = vendor_runtime("CUDA")
    plan, proto = hotlap.load(model, device="cuda").save(tmp_path / "cuda.lap"), onnx.load(model)
    proto.graph.node.append(onnx.helper.make_node("EPContext", [], ["z"], embed_mode=0, ep_cache_context="code.bin"))
    (plan / "compiled").mkdir()
    onnx.save(proto, plan / "compiled" / "model.onnx")
    trust.record(file_digest(plan / "compiled" / "model.onnx"))
    (plan / "theirs").write_bytes(b"code")

    def edit(document):
        document["files"].update(folder_digests(plan, "compiled"), theirs=file_digest(plan / "theirs"))
        pieces = [{"file": "theirs", "offset": 0, "length": 4}]
        document["shared"]["compiled/code.bin"] = {"digest": document["files"]["theirs"], "pieces": pieces}
        document["routes"][0]["model"] = "compiled/model.onnx"

    rewrite_manifest(plan, edit)
    runtime.calls.clear()
    assert hotlap.load(plan).report["device"] == "cpu" and "--allow-code" in caplog.text and not runtime.calls


def test_a_digest_cannot_name_another_file(model):
    trust.record(file_digest(model))
    assert trust.is_recorded(file_digest(model))
    assert not any(map(trust.is_recorded, ("", "..", str(model), f"./{file_digest(model)}")))

import tracemalloc

import numpy as np
import pytest
import toy
from analysis import graphs
from analysis.graphs import node, value
from faults.made import rewrite_manifest, write_plan
from onnx import TensorProto

import hotlap
from hotlap.measure.difference import Tally
from hotlap.system.files import folder_digests

SAMPLES = np.random.default_rng(1).standard_normal((20, 1, 16)).astype(np.float32)


def test_a_model_agrees_with_itself(cli, model):
    done = cli("compare", model, model, "--layers", "--json")
    assert (done.status, done.json["passed"], done.json["first_divergence"]) == (0, True, None)
    assert done.json["error"] < 1e-5 and done.json["reference"]["recipe"] == "ort, optimisation off"


def test_the_figures_are_numpys(model, tmp_path, quickly):
    other = graphs.dense(tmp_path / "other.onnx", damage={1: 0.6})
    result = hotlap.compare(model, other, SAMPLES)
    want, got = (np.concatenate(list(map(hotlap.load(path), SAMPLES))) for path in (model, other))
    lengths = np.linalg.norm(want, axis=1) * np.linalg.norm(got, axis=1)
    (output,) = result.outputs
    assert not result.passed and not result
    assert result.error == pytest.approx(np.linalg.norm(got - want) / np.linalg.norm(want), rel=1e-4)
    assert output["cosine"] == pytest.approx(((want * got).sum(1) / lengths).mean(), rel=1e-5)
    assert (output["top1_changed"], output["top1_total"]) == ((want.argmax(1) != got.argmax(1)).sum(), 20)
    offered = float(result.verdict.rstrip(".").rpartition(" ")[2])
    assert hotlap.compare(model, other, SAMPLES, tolerance=offered).passed
    assert hotlap.compare(model, other, SAMPLES, metric="cosine", tolerance=0.05).passed


@pytest.mark.parametrize("prefix", ["", "renamed_"])
def test_layers_name_the_damaged_node(cli, model, tmp_path, quickly, prefix):
    external = {"save_as_external_data": True, "size_threshold": 0, "location": "weights.bin"}
    other = graphs.dense(tmp_path / "other.onnx", damage={2: 0.2}, prefix=prefix, output=prefix + "logits", **external)
    done = cli("compare", model, other, "--layers", "--json")
    assert (done.status, done.json["first_divergence"], done.json["layers"]["only_with_fusion"]) == (
        1,
        "product2",
        False,
    )


def test_layers_follow_the_sample_that_is_called_the_worst(model, tmp_path, quickly):
    samples = [np.random.default_rng(seed).standard_normal((1, 16), np.float32) * 0.5**seed for seed in range(6)]
    result = hotlap.compare(model, graphs.dense(tmp_path / "other.onnx", damage={1: 0.2}), samples, layers=True)
    assert result.layers["sample"] == result.outputs[0]["worst_sample_index"] != 5


def test_layers_mention_an_earlier_small_difference(cli, model, tmp_path, quickly):
    other = graphs.dense(tmp_path / "other.onnx", damage={0: 0.002, 3: 0.2})
    lines = cli("compare", model, other, "--layers", "--tolerance", 0.01).out.splitlines()
    assert "They first part at node 'product3' (MatMul)" in lines[-3] and "begins at node 'product0'" in lines[-2]
    assert lines[-1].startswith("Failed on 8 generated inputs")


def test_a_difference_that_dies_out_is_no_cause(tmp_path, quickly):
    def make(name, early, late):
        nodes = [
            node("Mul", ["x", "early"], ["a"], "harmless"),
            node("Sign", ["a"], ["b"], "forget"),
            node("Mul", ["b", "late"], ["y"], "culprit"),
        ]
        weights = {"early": np.float32(early), "late": np.float32(late)}
        return graphs.save(tmp_path / name, nodes, [value("x", [8])], [value("y", [8])], weights)

    assert hotlap.compare(make("a.onnx", 1, 1), make("b.onnx", 5, 2), layers=True).first_divergence == "culprit"


def test_a_difference_that_only_fusion_makes(cli, tmp_path, quickly):
    done = cli("compare", graphs.wrong_when_fused(tmp_path / "m.onnx"), "--layers")
    assert done.status == 1
    assert "first part at node 'rescale'" in done.out and "only with fusion on" in done.out


def test_missing_outputs_and_other_inputs(cli, model, tmp_path, quickly):
    def make(name, outputs):
        nodes = [node("Abs", ["x"], [output]) for output in outputs]
        return graphs.save(tmp_path / name, nodes, [value("x", [3])], [value(output, [3]) for output in outputs])

    both, one = make("both.onnx", "ab"), make("one.onnx", "b")
    lacking = cli("compare", both, one, "--json")
    assert (lacking.status, lacking.json["error"]) == (1, None) and "'a' is missing" in lacking.json["verdict"]
    assert hotlap.compare(one, both).passed and hotlap.compare(both, make("swapped.onnx", "ba")).passed
    unlike = cli("compare", model, one)
    assert unlike.status == 2 and "does not take the inputs of" in unlike.err


def test_integers_must_be_exact(tmp_path, quickly):
    def make(name, limit):
        ports = [[value(port, [1000], TensorProto.INT64)] for port in "xy"]
        return graphs.save(tmp_path / name, [node("Min", ["x", "limit"], ["y"])], *ports, {"limit": np.int64(limit)})

    assert not hotlap.compare(make("a.onnx", 999), make("b.onnx", 998), np.arange(1000)).passed


def test_a_random_output_is_never_counted_as_passing(tmp_path, quickly):
    nodes = [node("RandomUniformLike", ["x"], ["noise"]), node("Abs", ["x"], ["y"])]
    half = graphs.save(tmp_path / "half.onnx", nodes, [value("x", [3])], [value("noise", [3]), value("y", [3])])
    whole = graphs.save(tmp_path / "whole.onnx", nodes[:1], [value("x", [3])], [value("noise", [3])])
    result = hotlap.compare(half)
    assert result.passed and result.unverifiable == ["noise"]
    assert "no output can be checked" in hotlap.compare(whole).verdict


def test_a_plan_and_a_loaded_model(model, tmp_path, quickly):
    loaded = hotlap.load(graphs.dense(tmp_path / "other.onnx", damage={1: 0.2}))
    plan = loaded.save(tmp_path / "other.lap")
    assert hotlap.compare(loaded, plan, iter(SAMPLES)).samples == 20
    assert hotlap.compare(model, plan, layers=True).first_divergence == "product1"


def test_one_model_on_two_runtimes(cli, model, quickly):
    pytest.importorskip("openvino")
    done = cli("compare", model, "--device", "cpu", "--device", "cpu", "--provider", "openvino-native", "--json")
    assert done.status == 0 and done.json["other"]["provider"] == "openvino-native" and done.json["error"] > 0


def spread(path, width, limit=np.inf):
    """`width` copies of its input, which is cut at `limit`."""
    nodes = [node("Min", ["x", "limit"], ["cut"], "cut"), node("Expand", ["cut", "shape"], ["y"], "spread")]
    weights = {"limit": np.float32(limit), "shape": np.array([64, width // 64])}
    return graphs.save(path, nodes, [value("x", [1, 1])], [value("y", [64, width // 64])], weights)


@pytest.mark.slow
def test_the_last_sample_of_gigabytes_is_judged_in_little_memory(tmp_path):
    samples = np.ones((300, 1, 1), np.float32)
    samples[-1] = 2
    tracemalloc.start()
    result = hotlap.compare(spread(tmp_path / "a.onnx", 1 << 20), spread(tmp_path / "b.onnx", 1 << 20, 1), samples)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result.passed, result.samples, result.outputs[0]["worst_sample_index"]) == (False, 300, 299)
    assert peak < 600 << 20


@pytest.mark.parametrize("metric", [None, "top1", "cosine", lambda want, got: float(np.abs(want[0] - got[0]).max())])
def test_parts_add_up_to_the_whole(model, tmp_path, quickly, monkeypatch, metric):
    other = graphs.dense(tmp_path / "other.onnx", damage={1: 0.6})
    samples = SAMPLES * np.repeat([0, 1e-3, 1, 1e-2], 5).astype(np.float32)[:, None, None]
    whole = hotlap.compare(model, other, samples, metric=metric, layers=True)
    monkeypatch.setattr("hotlap.api.compare._PART_BYTES", 100)
    parts = hotlap.compare(model, other, samples, metric=metric, layers=True)
    assert parts.outputs[0] == pytest.approx(whole.outputs[0]) and parts.error == pytest.approx(whole.error)
    assert (parts.samples, parts.layers) == (20, whole.layers)


def test_a_part_that_is_all_masked_hides_no_error():
    scores = np.array([1, -1, -1e9], np.float32)
    parts = [[(np.full(3, -1e9, np.float32),) * 2], [(scores, scores + np.float32(0.5))]]
    for order in (parts, parts[::-1]):
        tally = Tally("scores")
        for part in order:
            tally.add(part)
        assert tally.result(True).error == pytest.approx(np.sqrt(0.5 / 6))


def test_every_example_of_a_long_list_is_judged(tmp_path, quickly):
    samples = [np.ones((1, 1), np.float32)] * 10_000 + [np.full((1, 1), 2, np.float32)]
    result = hotlap.compare(spread(tmp_path / "a.onnx", 64), spread(tmp_path / "b.onnx", 64, 1), samples)
    assert (result.passed, result.samples, result.outputs[0]["worst_sample_index"]) == (False, 10_001, 10_000)


def test_a_little_randomness_excuses_no_large_error(tmp_path, quickly):
    def make(name, noise, gain):
        nodes = [node("RandomNormalLike", ["x"], ["noise"], scale=noise), node("Mul", ["x", "gain"], ["scaled"])]
        nodes += [node("Add", ["scaled", "noise"], ["y"]), node("Abs", ["x"], ["steady"])]
        ports = [value("y", [1, 16]), value("steady", [1, 16])]
        return graphs.save(tmp_path / name, nodes, [value("x", [1, 16])], ports, {"gain": np.float32(gain)})

    for noise, unverifiable in [(1e-4, []), (0.02, ["y"])]:
        alike = hotlap.compare(make("a.onnx", noise, 1), make("b.onnx", noise * 1.1, 1), SAMPLES)
        assert alike.passed and alike.unverifiable == unverifiable
        for gain in (2, np.nan):
            assert not hotlap.compare(tmp_path / "a.onnx", make("b.onnx", noise, gain), SAMPLES).passed
    assert alike.verdict.startswith("Passed, with 'y' unchecked")


def test_a_plan_alone_is_compared_with_its_source(tmp_path, quickly):
    plan = write_plan(tmp_path / "m.lap")
    assert hotlap.compare(plan).passed
    toy.mlp(plan / "model-1/model.onnx", seed=1)
    rewrite_manifest(plan, lambda it: it["files"].update(folder_digests(plan, "model-1")))
    result = hotlap.compare(plan)
    assert not result.passed and result.reference["model"] == f"the source of {plan}"

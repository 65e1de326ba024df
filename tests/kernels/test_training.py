import shutil

import numpy as np
import pytest

from hotlap import kernels
from hotlap.errors import InputError
from hotlap.kernels import Predictor, training
from hotlap.kernels.learned import network
from hotlap.kernels.scoring import score
from hotlap.kernels.tables.read import read_timings
from hotlap.kernels.tables.timings import gather


@pytest.mark.slow
def test_meets_its_targets_on_layers_that_it_never_saw(hopper, tmp_path):
    held = hopper.groupby(["n", "k"]).ngroup() % 4 == 0
    hopper[~held].to_parquet(tmp_path / "seen.parquet")
    hopper[held].to_parquet(tmp_path / "unseen.parquet")
    kernels.train(tmp_path / "seen.parquet", tmp_path / "model", folds=0)
    report = kernels.evaluate(tmp_path / "unseen.parquet", tmp_path / "model")
    assert report["trained_on_shapes"] == 0
    assert report["validation"]["first_pick"]["mean"] >= 0.99
    assert report["validation"]["first_pick"]["p10"] >= 0.97
    assert report["validation"]["best_of_five"]["mean"] >= 0.999


def test_gradients_match_finite_differences():
    random = np.random.default_rng(0)
    layers = [random.normal(size=shape) for shape in [(3, 4), (1, 4), (4, 4), (1, 4), (4, 1), (1, 1)]]
    x = random.normal(size=(2, 5, 3))
    scaling = np.array([[-9] * 3, [9] * 3, [0] * 3, [1] * 3], np.float32)
    for layer, gradient in zip(layers, network._gradients(layers, x, np.ones_like), strict=True):
        totals = []
        for step in (1e-6, -2e-6):
            layer[0, 0] += step
            totals.append(network.Ensemble(scaling, [part[None] for part in layers])(x.reshape(10, 3)).sum())
        assert gradient[0, 0] == pytest.approx((totals[0] - totals[1]) / 2e-6, rel=1e-3)


def test_scores_count_a_failed_pick_as_zero():
    problem, config = {"size": np.repeat([1.0, 2.0], 6)}, {"block": np.tile(np.arange(6.0), 2)}
    timings = gather(problem, config, {"latency": np.array([1, 2, 2, 2, 2, 2, np.nan, 4, 4, 4, 4, 2])})
    report = score(timings, -timings.columns["block"])
    assert report["first_pick"] == pytest.approx({"mean": 0.5, "p10": 0.1, "worst": 0})
    assert report["best_of_five"] == pytest.approx({"mean": 0.75, "p10": 0.55, "worst": 0.5})
    assert report["best_fixed"]["config"] == {"block": 5}


def test_validation_holds_out_whole_layers(small_model, monkeypatch):
    held = []

    def spy(seen, unseen, *_):
        assert not set(seen.layers()) & set(unseen.layers())
        held.extend(set(unseen.layers()))
        return np.zeros(len(unseen)), None

    monkeypatch.setattr(training.fit, "held_out_scores", spy)
    assert training.cross_validate(read_timings(small_model.parent / "table.parquet"), 5)["folds"] == 3
    assert sorted(held) == [(512, 512), (1536, 384), (9728, 2560)]


def test_train_command_is_repeatable_and_reports(small_model, tmp_path, cli):
    state = np.random.get_state()[1].copy()
    folder = shutil.copytree(small_model, tmp_path / "model")
    text = cli("train", small_model.parent / "table.parquet", "-o", folder, "--folds", 2)
    assert "Efficiency on 3 held-out layers" in text
    assert "Best fixed, best of five" in text
    assert (folder / "weights.npz").read_bytes() == (small_model / "weights.npz").read_bytes()
    assert (np.random.get_state()[1] == state).all()


def test_evaluate_says_when_it_is_flattered(small_model, cli):
    table = small_model.parent / "table.parquet"
    assert "flatters" in cli("evaluate", table, "--model_dir", small_model)
    result = cli("evaluate", small_model, table, "--json")["validation"]
    assert result["first_pick"]["mean"] > 0.99 > result["best_fixed"]["first_pick"]["mean"]


def test_only_the_varying_columns_are_needed(small_model):
    assert Predictor(small_model).predict_tflops({"m": 64, "n": 512, "k": 512}, {"tile_m": 32, "split_k": 1}) > 0


def test_failures_are_learned_as_the_worst(ck_table, tmp_path):
    kernels.train(ck_table, tmp_path / "model", folds=0)
    predictor = Predictor(tmp_path / "model")
    for m in (3, 100, 2000):
        assert "_False_False_False_" in predictor.select_best({"m": m, "n": 2048, "k": 1024})
        assert "_True_True_True_" in predictor.select_best({"m": m, "n": 2056, "k": 1024})


def test_a_family_that_is_no_gemm(tmp_path, cli):
    lines = ["seq_len,BLOCK,algo,time_us"]
    for length in (2**power for power in range(4, 16)):
        for block in (32, 1024):
            lines.append(f"{length},{block},scan,{3 + length / block + block / 256}")
            lines.append(f"{length},{block},broken,")
    (tmp_path / "scan.csv").write_text("\n".join(lines))
    assert "--problem" in cli("train", tmp_path / "scan.csv", "-o", tmp_path / "model", status=2)
    cli("train", tmp_path / "scan.csv", "-o", tmp_path / "model", "--problem", "seq_len", "--folds", 0)
    predictor = Predictor(tmp_path / "model")
    assert predictor.select_best({"seq_len": 24}) == "block=32,algo=scan"
    assert predictor.predict_latency({"seq_len": 4096}, {"BLOCK": 1024, "algo": "scan"}) == pytest.approx(
        0.011, rel=0.1
    )
    ranking = cli("rank", "--model-dir", tmp_path / "model", "--set", "seq_len=9000", "--runnable-only", "--json")
    assert [entry["kernel_name"] for entry in ranking["ranking"]] == ["block=1024,algo=scan", "block=32,algo=scan"]
    assert "calls_per_ms" in ranking["ranking"][0]
    assert cli("evaluate", tmp_path / "model", tmp_path / "scan.csv", "--json")["validation"]["shapes"] == 12


def test_own_feature_engine(small_model, tmp_path):
    class Engine:
        def get_feature_names(self):
            return ["m", "n", "k", "tile_m", "split_k"]

        def extract(self, problem, config):
            return np.log([{**problem, **config}[name] for name in self.get_feature_names()])

        def extract_batch(self, frame):
            return np.log(frame[self.get_feature_names()].to_numpy(float))

    table = small_model.parent / "table.parquet"
    kernels.train(table, tmp_path / "model", folds=0, feature_engine=Engine())
    assert (
        kernels.evaluate(table, tmp_path / "model", feature_engine=Engine())["validation"]["first_pick"]["mean"] > 0.98
    )
    with pytest.raises(InputError, match="trained with a feature_engine"):
        Predictor(tmp_path / "model")
    with pytest.raises(InputError, match="does not compute"):
        Predictor(small_model, Engine())


def test_nothing_is_lost(small_model, tmp_path, cli):
    table, folder = small_model.parent / "table.parquet", shutil.copytree(small_model, tmp_path / "model")
    assert "Composable Kernel" in cli("train", table, "-o", folder, "--format", "ck", status=2)
    assert "2 folds" in cli("train", table, "-o", folder, "--folds", 1, status=2)
    (folder / "notes.txt").write_text("mine")
    assert "notes.txt" in cli("train", table, "-o", folder, status=2)
    assert len(Predictor(folder).candidates) > 1
    assert [path.name for path in tmp_path.iterdir()] == ["model"]

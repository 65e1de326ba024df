import gzip
import json
import re
import shutil

import numpy as np
import pytest

from hotlap import kernels
from hotlap.errors import InputError
from hotlap.kernels import ExtrapolationWarning, Predictor, parse_kernel_name
from hotlap.kernels.ck import features
from hotlap.kernels.ck.model import read_ck_configs
from hotlap.kernels.ck.runnable import can_run

lightgbm = pytest.importorskip("lightgbm")
pytestmark = pytest.mark.filterwarnings("ignore::hotlap.kernels.ExtrapolationWarning")

NAME = "gemm_universal_fp16_rcr_compv3_cshuffle_intrawave_False_False_False_False_64x64x64_2x2x1_16x16x16"
PROBLEM = {"m": 256, "n": 1024, "k": 1024, "dtype": "fp16", "layout": "rcr"}


@pytest.fixture
def folder(ck_model, tmp_path):
    return shutil.copytree(ck_model, tmp_path / "model")


def edit_spec(folder, **changes):
    path = folder / "feature_spec.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("model", ["synthetic_72", "synthetic_55_raw"])
def test_matches_upstream_except_for_negative_predictions(ck_data, model):
    golden, predictor = json.loads((ck_data / "golden.json").read_text()), Predictor(ck_data / model)
    for case in golden["cases"]:
        expected = {key: max(value, 0) for key, value in case[model].items()}
        assert predictor.predict_all(case["problem"], case["kernel"]) == pytest.approx(expected, rel=1e-12, abs=1e-12)
        rows = {**read_ck_configs([case["kernel"]]).values, **case["problem"]}
        computed = features.UNIVERSAL.features(rows, features.HARDWARE)
        assert list(computed) == golden["feature_names"]
        assert features.matrix(computed, list(computed), 1)[0] == pytest.approx(case["features"], rel=1e-14)
    for case in golden["rankings"]:
        names, speeds = zip(*predictor.rank_kernels(case["problem"], golden["candidates"]), strict=True)
        assert list(names) == [name for name, _ in case[model]]
        assert speeds == pytest.approx([max(speed, 0) for _, speed in case[model]], rel=1e-12)


def test_opens_every_released_spec(ck_data, tmp_path):
    specs = sorted(ck_data.glob("upstream/*/feature_spec.json"))
    assert len(specs) == 4
    for spec in specs:
        shutil.copyfile(spec, tmp_path / spec.name)
        document = json.loads(spec.read_text())
        rows = np.zeros((80, len(document["feature_names"])))
        capacity = rows[:, document["feature_names"].index("hw_lds_capacity")] = np.repeat([65536, 163840], 40)
        params = {"verbose": -1, "learning_rate": 1, "num_threads": 1}
        lightgbm.train(params, lightgbm.Dataset(rows, 1.0 + (capacity > 65536)), 1).save_model(
            tmp_path / "model_tflops.lgbm"
        )
        score = 2 if "batched" in spec.parent.name else 1
        expected = np.expm1(score) if "log_targets" in document else score
        assert Predictor(tmp_path).predict_tflops({**PROBLEM, "batch_count": 4}, NAME) == pytest.approx(expected)


def test_upstream_tables_train_with_no_flags(ck_data, tmp_path, cli):
    table = ck_data / "upstream" / "benchmark_results_fp16_rcr.json"
    report = cli("train", table, "-o", tmp_path / "m", "--format", "ck", "--json")
    assert (report["rows"], report["failed_rows"]) == (50, 0)  # though some times are rounded to 0.0
    report = cli("evaluate", ck_data / "synthetic_72", ck_data / "synthetic_fp16.parquet", "--json")
    assert report["failed_rows"] == 141
    assert "split_k" in report["problem_columns"]


def test_newer_engines_compute_vector_widths():
    rows = {**read_ck_configs([parse_kernel_name(NAME + "_vec2_0_0")]).values, **PROBLEM}
    rows |= {"k": 1028, "split_k": 1, "batch_count": 5, "arch": "gfx950"}
    batched = features.BATCHED.features(rows, features.HARDWARE)
    assert len(batched) == 89
    assert features.matrix(batched, list(batched)[75:], 1)[0].tolist() == [
        *(320, 1.25, 0.625, 2, 8, 8, 2, 1, 4, 4, 8, 1028, 1028, 1024)
    ]
    vectorised = features.VECTORISED.features(rows, features.HARDWARE)
    assert features.matrix(vectorised, list(vectorised)[72:], 1)[0].tolist() == [2, 0, 0, 0.5, 2, 1]


def test_names():
    parsed = parse_kernel_name(
        "gemm_bf16_crr_basic_v1_default_interwave_True_False_True_False_1x2x3_4x5x6_7x8x9_vec1_2_4_streamk"
    )
    assert list(parsed.values())[1:] == [
        *(
            "bf16",
            "crr",
            "basic_v1",
            "interwave",
            "default",
            True,
            False,
            True,
            False,
            1,
            2,
            3,
            4,
            5,
            6,
            7,
            8,
            9,
            1,
            2,
            4,
        )
    ]
    for bad in ("", "gemm_fp16", NAME[:-3], NAME.replace("rcr", "xyz"), NAME + "_vec1"):
        with pytest.raises(InputError, match="not a Composable Kernel name"):
            parse_kernel_name(bad)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"m": 1}, True),
        ({"m": 1, "layout": "ccr"}, False),
        ({"n": 1032}, False),
        ({"n": 1032, "pad_n": 1}, True),
        ({"n": 1028, "pad_n": 1}, False),  # eight elements to a store
        ({"k": 1000, "layout": "crr"}, True),
        ({"k": 192, "split_k": 2}, False),
        ({"warp_m": 8}, False),
        ({"scheduler": "interwave"}, False),
        ({"scheduler": "interwave", "pipeline": "mem"}, True),
    ],
)
def test_which_kernels_can_run(changes, expected):
    assert bool(can_run({**parse_kernel_name(NAME), **PROBLEM, **changes})) is expected


def test_runnable_only(ck_model):
    predictor, padded = Predictor(ck_model), NAME.replace("False_False_False", "True_True_True")
    names, ragged = [NAME, padded, padded.replace("fp16", "fp8")], {**PROBLEM, "n": 1032}
    assert len(predictor.rank_kernels(ragged, names)) == 3
    assert [name for name, _ in predictor.rank_kernels(ragged, names, runnable_only=True)] == [padded]
    with pytest.raises(InputError, match="No candidate can run"):
        predictor.select_best(ragged, [NAME], runnable_only=True)


def test_a_config_never_overrides_the_problem(ck_model):
    predictor, config = Predictor(ck_model), parse_kernel_name(NAME)
    row = {**config, "m": 1, "N": 8, "dtype": "fp32", "split_k": 8}
    assert predictor.rank_kernels(PROBLEM, [row, config]) == [(NAME, predictor.predict_tflops(PROBLEM, config))] * 2


def test_bad_queries(ck_model):
    predictor, config = Predictor(ck_model), parse_kernel_name(NAME)
    for change, cause in [({"dtype": "fp7"}, "Unknown dtype"), ({"m": 0}, "at least 1"), ({"k": "x"}, "finite number")]:
        with pytest.raises(InputError, match=cause):
            predictor.predict_tflops(PROBLEM | change, config)
    with pytest.raises(InputError, match="has no 'k'"):
        predictor.predict_tflops({"m": 1, "n": 1}, config)
    with pytest.raises(InputError, match="has no 'tile_n'"):
        predictor.predict_tflops(PROBLEM, {"tile_m": 64})
    with pytest.raises(InputError, match="but not bandwidth"):
        predictor.predict_bandwidth(PROBLEM, config)


@pytest.mark.parametrize("change", [{"m": 10**6}, {"dtype": "fp8"}, {"layout": "ccc"}])
def test_warns_outside_training(ck_model, change):
    with pytest.warns(ExtrapolationWarning, match=next(iter(change))):
        Predictor(ck_model).select_best(PROBLEM | change)


def test_own_feature_engine(ck_model):
    class Reversed:
        def get_feature_names(self):
            return features.UNIVERSAL.feature_names()[::-1]

        def extract(self, problem, config):
            return self.extract_batch(pytest.importorskip("pandas").DataFrame([{**problem, **config}]))[0]

        def extract_batch(self, frame):
            computed = features.UNIVERSAL.features({key: frame[key].to_numpy() for key in frame}, features.HARDWARE)
            return features.matrix(computed, self.get_feature_names(), len(frame))

    plain, own = Predictor(ck_model), Predictor(ck_model, feature_engine=Reversed())
    configs = [{**config, "m": 3} for config in plain.candidates]
    assert own.rank_kernels(PROBLEM, configs) == plain.rank_kernels(PROBLEM, configs)
    assert own.predict_all(PROBLEM, configs[0]) == plain.predict_all(PROBLEM, configs[0])


def test_loading_writes_nothing_and_prefers_the_plain_file(folder):
    before = sorted(folder.iterdir())
    expected = Predictor(folder).predict_all(PROBLEM, NAME)
    assert sorted(folder.iterdir()) == before
    packed = folder / "model_tflops.lgbm.gz"
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()).replace(b"\n", b"\r\n"))
    packed.write_bytes(b"stale")
    assert Predictor(folder).predict_all(PROBLEM, NAME) == expected


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: "", "cut short"),
        (lambda text: "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (lambda text: re.sub(r"left_child=\S+", "left_child=0", text, count=1), "tree 0 is malformed"),
        (lambda text: re.sub(r"split_feature=\d+", "split_feature=900", text, count=1), "tree 0 is malformed"),
        (lambda text: re.sub(r"leaf_value=\S+ ", "leaf_value=", text, count=1), "tree 0 is malformed"),
        (lambda text: re.sub(r"Tree=3\n.*?Tree=4", "Tree=4", text, count=1, flags=re.S), "trees are missing"),
        (lambda text: text.replace("is_linear=0", "is_linear=1"), "linear trees"),
    ],
)
def test_damaged_trees(folder, cli, damage, cause):
    text = gzip.decompress((folder / "model_tflops.lgbm.gz").read_bytes()).decode()
    (folder / "model_tflops.lgbm").write_text(damage(text))
    assert cause in cli("rank", "--model_dir", folder, "--m", 1, "--n", 1, "--k", 1, status=2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"feature_names": ["M", "moon_phase"]}, "moon_phase"),
        ({"feature_names": ["M", "N"]}, "72 columns"),
        ({"feature_engine": "GroupedConvFeatureEngine"}, "pass a feature_engine"),
        ({"feature_encoding_version": 3}, "version 3"),
        ({"log_targets": "tflops"}, "not a list"),
        ({"hardware": {"num_cus": "many"}}, "num_cus"),
    ],
)
def test_unusable_spec(folder, changes, cause):
    edit_spec(folder, **changes)
    with pytest.raises(InputError, match=cause):
        Predictor(folder)


def test_missing_parts(folder):
    packed = folder / "model_tflops.lgbm.gz"
    packed.write_bytes(packed.read_bytes()[:200])
    with pytest.raises(InputError, match="is damaged"):
        Predictor(folder)
    (folder / "feature_spec.json").unlink()
    with pytest.raises(InputError, match=r"feature_spec\.json is missing"):
        Predictor(folder)


def test_written_folder_is_plain_lightgbm_in_ck_scale(ck_model, ck_table):
    spec = json.loads((ck_model / "feature_spec.json").read_text())
    booster = lightgbm.Booster(model_str=gzip.decompress((ck_model / "model_tflops.lgbm.gz").read_bytes()).decode())
    computed = features.UNIVERSAL.features({**parse_kernel_name(NAME), **PROBLEM, "split_k": 1}, features.HARDWARE)
    tflops = np.expm1(booster.predict(features.matrix(computed, spec["feature_names"], 1))[0])
    assert tflops == pytest.approx(Predictor(ck_model).predict_tflops(PROBLEM, NAME))
    assert tflops == pytest.approx(2e-9 * 256 * 1024 * 1024 / (0.01 + 256 * 1024e-6 / 8), rel=0.3)
    assert kernels.evaluate(ck_table, ck_model)["validation"]["first_pick"]["mean"] > 0.97


def test_candidates_come_from_the_data_folder_beside_the_models(ck_model, ck_table, tmp_path, cli, monkeypatch):
    import pandas

    folder = shutil.copytree(ck_model, tmp_path / "models" / "gemm_universal_fp16_gfx950")
    (folder / "candidates.json").unlink()
    monkeypatch.chdir(tmp_path)
    line = ["rank", "--m", 128, "--n", 1536, "--k", 1024, "--layout", "rcr", "--model_dir"]
    assert "has no .parquet file with kernels for it" in cli(*line, folder, status=2)

    rows = pandas.read_csv(ck_table).rename(columns={"kernel": "kernel_name"}).rename(columns=str.lower)
    rows = rows.join(pandas.DataFrame(map(parse_kernel_name, rows.kernel_name)).drop(columns="kernel_name"))
    (data := tmp_path / "data").mkdir()
    for name, (old, new) in {"fp8": ("fp16", "fp8"), "batched": ("gemm_universal", "batched_gemm")}.items():
        rows.assign(kernel_name=rows.kernel_name.str.replace(old, new)).to_parquet(data / f"{name}.parquet")
    assert "has no .parquet file with kernels for it" in cli(*line, folder, status=2)

    rows[rows.tile_m <= 64].to_parquet(data / "small.parquet")
    rows[rows.tile_m >= 64].to_parquet(data / "large.parquet")
    expected = cli(*line, ck_model, "--json")["ranking"]
    assert len(expected) == 6
    assert cli(*line, folder.relative_to(tmp_path), "--json")["ranking"] == expected
    monkeypatch.chdir(folder)
    assert cli(*line, ".", "--json")["ranking"] == expected

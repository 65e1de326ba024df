import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from hotlap.errors import InputError
from hotlap.kernels import Candidates, ExtrapolationWarning, Predictor
from hotlap.kernels.choice import SHIPPED_MODEL

PROBLEM = {"m": 128, "n": 4096, "k": 4096}
RANK = ("rank", "--m", 128, "--n", 4096, "--k", 4096)


@pytest.fixture
def predictor():
    return Predictor(SHIPPED_MODEL)


def test_ranking_agrees_with_single_predictions(predictor):
    ranking = predictor.rank_kernels(PROBLEM, predictor.candidates)
    assert ranking == sorted(ranking, key=lambda pair: -pair[1])
    singles = {config["kernel_name"]: predictor.predict_tflops(PROBLEM, config) for config in predictor.candidates}
    assert dict(ranking) == pytest.approx(singles, rel=1e-5)
    assert predictor.select_best({"M": 128, "N": 4096, "K": 4096, "dtype": "bf16", "layout": "rcr"}) == ranking[0][0]


def test_predictions_are_near_the_measured_times(predictor, hopper):
    rows = hopper.sample(200, random_state=0).to_dict("records")
    ratios = sorted(predictor.predict_latency(row, row) / row["latency_ms"] for row in rows)
    assert 0.85 < ratios[10] < ratios[-10] < 1.15


def test_the_three_targets_agree(predictor):
    config = predictor.candidates[40]
    result = predictor.predict_all({**PROBLEM, "dtype": "bf16"}, config)
    assert result["tflops"] * result["latency_ms"] == pytest.approx(2e-9 * 128 * 4096 * 4096)
    assert result["bandwidth_gb_s"] * result["latency_ms"] == pytest.approx(2e-6 * (2 * 128 * 4096 + 4096 * 4096))
    assert list(predictor.predict_all(PROBLEM, config)) == ["tflops", "latency_ms"]


def test_remembered_rankings_are_never_stale(predictor):
    configs, problem = [dict(config) for config in predictor.candidates[:20]], dict(PROBLEM)
    for change in (lambda: configs[0].update(tile_m=256), configs.pop, lambda: problem.update(m=7), lambda: None):
        predictor.rank_kernels(problem, configs).clear()
        change()
        assert predictor.rank_kernels(problem, configs) == Predictor(SHIPPED_MODEL).rank_kernels(problem, configs)


def test_candidates_are_frozen(predictor):
    source = [dict(predictor.candidates[0])]
    frozen = Candidates(source)
    source[0]["tile_m"] = 999
    assert frozen[0]["tile_m"] != 999
    with pytest.raises(TypeError):
        frozen[0]["tile_m"] = 1


def test_unnamed_ties_and_no_candidates(predictor):
    config = {key: value for key, value in predictor.candidates[0].items() if key != "kernel_name"}
    assert [name for name, _ in predictor.rank_kernels(PROBLEM, iter([config, config]))] == ["kernel_0", "kernel_1"]
    assert predictor.rank_kernels(PROBLEM, []) == []
    with pytest.raises(InputError, match="no candidates"):
        predictor.select_best(PROBLEM, [])


@pytest.mark.parametrize(
    ("problem", "change", "cause"),
    [
        ({"m": 1, "n": 64}, {}, "has no 'k'"),
        (PROBLEM | {"m": -1}, {}, "above 0"),
        (PROBLEM | {"m": float("nan")}, {}, "finite"),
        (PROBLEM | {"m": [1]}, {}, "finite"),
        (PROBLEM | {"dtype": "fp7"}, {}, "Unknown dtype"),
        ((1, 2, 3), {}, "A problem is a dict"),
        (PROBLEM, {"tile_k": None}, "tile_k must be"),
        (PROBLEM, {"tile_k": 0}, "above 0"),
    ],
)
def test_bad_queries(predictor, problem, change, cause):
    with pytest.raises(InputError, match=cause):
        predictor.rank_kernels(problem, [{**predictor.candidates[0], **change}])


def test_far_problems_warn_every_time_and_stay_sane(predictor):
    for _ in range(2):
        with pytest.warns(ExtrapolationWarning, match="m = 1000000000 is outside the training range 1 to 8192"):
            assert 300 < predictor.rank_kernels(PROBLEM | {"m": 10**9})[0][1] < 1000


def test_threads(predictor):
    problems = [PROBLEM | {"m": m} for m in range(1, 33)] * 2
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(predictor.rank_kernels, problems))
    assert results == list(map(Predictor(SHIPPED_MODEL).rank_kernels, problems))


def test_the_shipped_model_is_small_and_needs_only_numpy():
    assert sum(path.stat().st_size for path in SHIPPED_MODEL.iterdir()) < 2e6
    code = (
        f"import sys, hotlap.kernels.swap; hotlap.kernels.Predictor({str(SHIPPED_MODEL)!r}).select_best({PROBLEM});"
        "print({'torch', 'triton', 'pandas', 'pyarrow', 'lightgbm'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def edited(**changes):
    return lambda content: json.dumps(json.loads(content) | changes).encode()


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("weights.npz", lambda content: content[:-9], "checksum"),
        ("model.json", lambda content: content[:99], "not JSON"),
        ("model.json", edited(version=2), "version 2"),
        ("model.json", edited(config=[]), "damaged"),
        ("model.json", edited(problem=7), "damaged"),
        ("model.json", edited(level_targets=[]), "damaged"),
        ("candidates.json", lambda content: b"[]", "no JSON object"),
    ],
)
def test_damaged_folder(tmp_path, cli, file, damage, cause):
    folder = shutil.copytree(SHIPPED_MODEL, tmp_path / "model")
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    assert cause in cli(*RANK, "--model-dir", folder, status=2)


def test_rank_command(cli, predictor, small, tmp_path):
    expected = predictor.rank_kernels(PROBLEM)
    document = cli(*RANK, "--model_dir", SHIPPED_MODEL, "--dtype", "bf16", "--layout", "rcr", "--top", 3, "--json")
    assert [tuple(entry.values()) for entry in document["ranking"]] == expected[:3]
    assert expected[0][0] in cli(*RANK).splitlines()[1]
    assert cli(*RANK, expected[9][0], expected[2][0], "--json")["ranking"][0]["kernel_name"] == expected[2][0]
    small.to_csv(tmp_path / "table.csv")
    from_table = cli(*RANK, "--candidates", tmp_path / "table.csv", "--top", 0, "--json")["ranking"]
    assert len(from_table) == len(small[["tile_m", "split_k"]].drop_duplicates())
    assert {entry["kernel_name"] for entry in from_table} < set(dict(expected))
    assert "is not a folder" in cli(*RANK, "--model-dir", tmp_path / "none", status=2)


def test_rank_command_with_ck_names(cli, ck_model, tmp_path):
    names = list(Predictor(ck_model).candidates.names)
    (tmp_path / "names.txt").write_text("# two\r\n" + "\r\n".join(names[:2]), encoding="utf-8-sig")
    from_file = cli(*RANK, "--model-dir", ck_model, "--candidates", tmp_path / "names.txt", "--json")
    assert from_file == cli(*RANK, "--model-dir", ck_model, *names[:2], "--json")
    assert from_file["candidates"] == 2
    assert "not a Composable Kernel name" in cli(*RANK, "--model-dir", ck_model, "gemm_what", status=2)

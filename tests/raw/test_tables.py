"""Tables for tabular ONNX models."""

import json

import numpy as np
import pandas as pd
import pytest
import toy
from raw import repositories as made

import hotlap
from hotlap.backends.onnxruntime import BASELINE
from hotlap.plans.route import Route

WEIGHTS = np.array([[1], [10], [100]], np.float32)
CSV = "age,Height (m),score\n30,1.5,0.25\n41,1.75,-2\n52,2,1000.5\n"
EXPECTED = np.array([[30, 1.5, 0.25], [41, 1.75, -2], [52, 2, 1000.5]]) @ WEIGHTS


@pytest.fixture
def matrix(tmp_path):
    return toy.write(tmp_path / "m.onnx", "(float[n, 3] x) => (float[n, 1] y) { y = MatMul(x, w) }", w=WEIGHTS)


@pytest.fixture
def by_column(tmp_path):
    text = """(float[n, 1] height_m, int64[n, 1] age, string[n, 1] town) => (float[n, 1] y, string[n, 1] z) {
        years = Cast<to=1>(age) y = Sub(years, height_m) z = Identity(town) }"""
    return toy.write(tmp_path / "c.onnx", text)


@pytest.fixture
def run(tmp_path):
    def run(model, content, *flags, status=0):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        if status:
            return made.command(
                "run", model, "--samples", tmp_path / "t.csv", "-o", tmp_path / "o.npz", *flags, status=2
            )
        return made.run(model, tmp_path / "t.csv", tmp_path / "o.npz", *flags)

    return run


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.encode("utf-16"),
        "Patients, 2024\n\n" + CSV.replace("\n", "\r\n\r\n"),
        "Patients;;\n" + CSV.replace(",", ";").replace(".", ","),
        CSV.replace("1000.5", '"1,000.5"'),
        "id,age,h,score,name,label\n#1,30,1.5,0.25,a,0\n#2,41,1.75,-2,b,1\n#3,52,2,1000.5,c,1\n",
        ",0,1,2\n0,30,1.5,0.25\n1,41,1.75,-2\n2,52,2,1000.5\n",
        "400,410,420,target\n30,1.5,0.25,1\n41,1.75,-2,0\n52,2,1000.5,1\n",
    ],
    ids=range(8),
)
def test_a_table_as_it_was_saved_gives_the_same_answers(run, matrix, content):
    assert run(matrix, content)["y"] == pytest.approx(EXPECTED)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CSV.partition("\n")[2], "no header row"),
        (CSV.replace("1.75", "1.7S"), "line 3: height_m is '1.7S', which is not a number"),
        (CSV.replace("1.75", "inf"), "which is not a number"),
        (CSV.replace("1.75", "1e60"), "cannot take as float32"),
        ("a,b,c,d\n1,2,3,4\n", "takes 3 column(s), and"),
        ("a;b;c\n1,024;2;3\n", "could be 1024 or 1.024"),
        ("name,a,b,c\nx,1,2,3\nTotal,1,2,3\n", "row of totals"),
        ("a,b,c\n-,,-\n1,2,3\n", "line 2 holds no number"),
    ],
    ids=range(8),
)
def test_a_fault_is_named(run, matrix, content, cause):
    assert cause in run(matrix, content, status=2)["failure"]


def test_columns_can_be_chosen_and_an_empty_cell_is_nan(run, matrix):
    found = run(matrix, "a,b,c,d\n1,2,3,4\n1,2,3,\n", "--column", "D,a", "--column", "b")["y"]
    assert found[0] == 4 + 10 + 200 and np.isnan(found[1])


def test_one_input_for_each_column(run, by_column):
    arrays = run(by_column, "Town,AGE,other,Height (m)\n#Ely,30,x,1.5\n007,41,y,2\n", "--batch", 2)
    assert (arrays["y"].tolist(), arrays["z"].tolist()) == ([[28.5], [39]], [["#Ely"], ["007"]])
    assert "line 2: age is '30.5'" in run(by_column, "town,age,height_m\na,30.5,1\n", status=2)["failure"]
    assert "no column 'town'" in run(by_column, "age,height_m\n30,1\n", status=2)["failure"]
    feed = hotlap.load(by_column).preprocess({"town": ["Ely"], "age": [30], "height_m": [1.5]})
    assert {name: value.tolist() for name, value in feed.items()} == {
        "height_m": [[1.5]],
        "age": [[30]],
        "town": [["Ely"]],
    }


def test_lines_feed_a_model_of_one_string(tmp_path):
    model = toy.write(tmp_path / "s.onnx", "(string[n, 1] x) => (string[n, 1] y) { y = Identity(x) }")
    (tmp_path / "t.txt").write_text("one, two\nthree\n")
    assert made.run(model, tmp_path / "t.txt", tmp_path / "o.npz")["y"].tolist() == [["one, two"], ["three"]]
    assert hotlap.load(model).preprocess("one")["x"].tolist() == [["one"]]


def test_a_model_of_tokens_says_where_its_tokenizer_is(run, tmp_path):
    assert "hf://owner/repo" in run(toy.first_token(tmp_path / "m.onnx"), "text\nhello\n", status=2)["failure"]


def test_a_plan_keeps_the_order_of_its_columns(run, matrix, tmp_path):
    frame = pd.DataFrame(toy.normal(24, 3), columns=["age", "Height (m)", "score"])
    reordered = "score,extra,AGE,height_m\n0.25,9,30,1.5\n-2,9,41,1.75\n1000.5,9,52,2\n"
    model = hotlap.tune(matrix, frame, budget=1, tolerance=1e-4)
    plan = model.save(tmp_path / "m.lap")
    assert run(plan, reordered)["y"] == pytest.approx(EXPECTED)
    assert hotlap.compare(matrix, plan, tmp_path / "t.csv").passed
    assert np.array_equal(model.preprocess(frame.iloc[:, ::-1])["x"], frame.to_numpy())
    assert "no column 'score'" in run(plan, "age,height_m,other\n1,2,3\n", status=2)["failure"]

    renamed = hotlap.tune(matrix, frame.set_axis(["score", "height_m", "age"], axis=1), budget=1, tolerance=1e-4)
    assert np.array_equal(renamed.preprocess(frame)["x"], frame.to_numpy()[:, ::-1])


@pytest.fixture
def plan(matrix, tmp_path):
    (tmp_path / "first.csv").write_text(CSV)
    return hotlap.load(matrix, tmp_path / "first.csv").save(tmp_path / "kept.lap")


def test_known_columns_keep_their_places(run, plan, by_column):
    assert run(plan, CSV, "--column", "score,age,height_m")["y"] == pytest.approx(EXPECTED)
    moved = run(plan, CSV.replace("score", "s"), "--column", "s,age,height_m", status=2)
    assert "in that order" in moved["failure"]
    arrays = run(by_column, "town,age,height_m\nEly,30,2\n", "--column", "age,height_m,town")
    assert arrays["y"].tolist() == [[28]]


def test_a_data_frame_goes_by_name(plan, matrix, tmp_path):
    frame = pd.read_csv(tmp_path / "first.csv")
    turned = frame.iloc[:, ::-1]
    for model in (hotlap.load(plan), hotlap.load(matrix, tmp_path / "first.csv")):
        for given in (frame.to_numpy(), turned, turned, pd.DataFrame(frame.to_numpy())):
            assert model(given) == pytest.approx(EXPECTED)
            assert model.run(None, {"x": given})[0] == pytest.approx(EXPECTED)
        for given in (turned, turned.to_dict("records")):
            assert model(**model.preprocess(given)) == pytest.approx(EXPECTED)
        assert model(**model.preprocess(turned.iloc[1])) == pytest.approx(EXPECTED[1:2])
        with pytest.raises(hotlap.InputError, match="no column 'score'"):
            model(frame.rename(columns={"score": "other"}))


def test_preprocess_says_once_that_it_took_the_tables_order(matrix, caplog):
    model = hotlap.load(matrix)
    for _ in range(2):
        model.preprocess({"a": [1], "b": [2], "c": [3]})
    assert caplog.text.count("in the table's order") == 1


def test_a_cached_search_tells_how_its_own_samples_were_read(matrix):
    frame = pd.DataFrame(toy.normal(24, 3, seed=5), columns=["p", "q", "r"])
    asked = {"tolerance": 1e-4, "without": ["native", "openvino"]}
    first = hotlap.tune(matrix, frame, **asked).report
    again = hotlap.tune(matrix, frame, columns=["p", "q", "r"], **asked).report
    assert again["cached"] and "table's order" in str(first["notes"]) and "table's order" not in str(again["notes"])


@pytest.mark.parametrize("header", ["id,a,b", "a,b,target", "id,a,b,town"])
def test_row_numbers_and_labels_are_never_guessed_to_be_inputs(run, matrix, header):
    content = f"{header}\n1,2,3{',Ely' * ('town' in header)}\n"
    failure = run(matrix, content, status=2)["failure"]
    assert "may be row numbers or labels" in failure and "--labels" not in failure
    assert run(matrix, content, "--column", header.removesuffix(",town"))["y"].tolist() == [[321]]


def test_an_empty_column_is_nan(matrix, tmp_path):
    (tmp_path / "t.csv").write_text("id,a,b,c\n7,1,,3\n8,4,,6\n")
    found = hotlap.load(matrix).preprocess(tmp_path / "t.csv")["x"]
    np.testing.assert_array_equal(found, [[1, np.nan, 3], [4, np.nan, 6]])


def test_a_row_of_empty_cells_keeps_its_place(run, matrix):
    arrays = run(matrix, "a,b,c\n,,\n1,2,3\n,,\n4,5,6\n,,\n")
    np.testing.assert_array_equal(arrays["y"][:, 0], [np.nan, 321, np.nan, 654])
    assert "samples/lines" not in arrays
    assert run(matrix, "a,b,c\n1,2,3\n\n4,5,6\n")["samples/lines"].tolist() == [2, 4]


def test_a_first_row_that_could_be_a_sample_is_not_taken_for_names(run, tmp_path):
    model = toy.write(tmp_path / "s.onnx", "(string[n, 2] x) => (string[n, 2] y) { y = Identity(x) }")
    assert "--column" in run(model, "Bob Secret,Oslo\np0,c0\np1,c1\n", status=2)["failure"]
    assert run(model, "who,town\np0,c0\n", "--column", "who,town")["y"].tolist() == [["p0", "c0"]]


def test_an_export_has_the_preprocessing(plan, tmp_path):
    for _ in range(2):  # the second replaces the first
        made.command("export", plan, "-o", tmp_path / "out")
    settings = json.loads((tmp_path / "out/settings.json").read_text())
    assert settings["preprocessing"] == ["preprocessing/settings.json"]
    kept = json.loads((tmp_path / "out/preprocessing/settings.json").read_text())
    assert kept["columns"] == ["age", "Height (m)", "score"]


def test_outputs_are_not_named_as_another_format(matrix, tmp_path):
    (tmp_path / "t.csv").write_text(CSV)
    refused = made.command("run", matrix, "--samples", tmp_path / "t.csv", "-o", tmp_path / "o.csv", status=2)
    assert "o.npz" in refused["failure"] and not (tmp_path / "o.csv").exists()


def test_size_limits_in_words():
    route = Route(BASELINE, "m", sizes={"a": [[1, 4], None]}, longest={"a": [None, 64], "b": [None, 64]})
    assert route.size_limits() == ["axis 0 of a is 1 or 4", "axis 1 of a, b is at most 64"]

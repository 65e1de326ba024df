"""Texts from files and from Python, through a tiny classifier."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from raw import repositories as made

import hotlap
from hotlap.backends.request import DeviceRequest
from hotlap.sources.kinds import open_source
from hotlap.sources.source import InputRequest

TEXTS = ["The café was good, very good.", "# not bad", "Dull and slow.", "Total"]
LABELS = ["good", "Good", "BAD", "bad"]
ROWS = list(zip(TEXTS, LABELS, strict=True))
CSV = "text,label\n" + "".join(f'"{text}",{label}\n' for text, label in ROWS)


@pytest.fixture
def read(classifier, tmp_path):
    source = open_source(classifier).fetched(DeviceRequest())

    def read(content, name="t.csv", **asked):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return source.read_calls(InputRequest(tmp_path / name, **asked))

    return read


def tokens(calls):
    return [feed["input_ids"][0].tolist() for feed in calls.feeds]


def expected_tokens(folder, *texts):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(folder)(*texts)["input_ids"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.txt", "\n".join(TEXTS)),
        ("t.txt", ("\r\n\r\n".join(TEXTS) + " \r\n\r\n").encode("utf-16")),
        ("t.txt", "\n".join(TEXTS).encode("utf-8-sig")),
        ("lines", "\r".join(TEXTS).encode("cp1252")),
        ("t.csv", CSV),
        ("t.csv", CSV.encode("utf-16")),
        ("t.csv", "Reviews, March\n\n" + CSV.replace("\n", "\n \n") + ",\n"),
        ("t.csv", "My reviews;\n;\nMeinung;Note\n" + "".join(f"{text};{label}\n" for text, label in ROWS)),
        ("t.csv", ",ID,Review Text\n" + "".join(f'{at},r{at},"{text}"\n' for at, text in enumerate(TEXTS))),
        ("t.csv", "Some reviews\nText\n" + "".join(f'"{text}"\n' for text in TEXTS)),
        ("t.csv", CSV.replace("and slow", "and\nslow")),
        ("t.tsv", "sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)),
        ("t.jsonl", "\n\n".join(json.dumps({"n": 1, "body": text}) for text in TEXTS)),
        ("t.json", json.dumps([{"text": text} for text in TEXTS])),
        ("t.parquet", pd.DataFrame({"stars": range(4), "words": TEXTS}).to_parquet()),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_a_file_as_it_was_saved_gives_the_same_tokens(read, classifier, name, content):
    assert tokens(read(content, name)) == expected_tokens(classifier, TEXTS)


def test_quotes_between_tabs_swallow_no_rows(read, classifier):
    texts = ['"good film', 'bad film"', '"warm" story']
    calls = read("text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts), "t.tsv")
    assert tokens(calls) == expected_tokens(classifier, texts)


def test_a_surveys_question_can_be_a_column(read, classifier):
    question = "What, in your own words, did you make of the film?"
    calls = read(f'Time,"{question}"\n1 May,good film\n2 May,bad\n', columns=question)
    assert tokens(calls) == expected_tokens(classifier, ["good film", "bad"])


def test_a_guessed_column_is_told_and_not_kept(read, caplog):
    with pytest.raises(hotlap.InputError, match="could be a sample"):
        read("a1,warm film\na2,good film\n")
    calls = read("stars,feedback\n1,warm film\n2,good film\n")
    assert "Read the column 'feedback'" in caplog.text
    assert not calls.preprocessing.columns and not calls.notes


def test_an_empty_cell_keeps_its_row(read, classifier):
    assert tokens(read("text,n\ngood,1\n,2\nbad,3\n")) == expected_tokens(classifier, ["good", "", "bad"])


@pytest.mark.parametrize(
    ("name", "content", "asked", "cause"),
    [
        ("t.txt", "\n \n", {}, "holds no samples"),
        ("t.txt", b"\x89PNG\0\0\1", {}, "t.txt is not text"),
        ("t.txt", "good\n" + "a" * 1_000_001, {}, "line 2 has 1,000,001 characters"),
        ("t.jsonl", '{"text": "good \\ud83d"}', {}, "line 1 holds half of a character"),
        ("t.csv", "a good film,1\na bad film,0\n", {}, "no header row"),
        ("t.csv", "a good film,good\na warm film,good\n", {}, "no header row"),
        ("t.csv", "a good film\na bad film\n", {}, "no header row"),
        ("t.csv", "text\ngood, warm\nbad, dull\nslow, dull\n", {}, "line 2: 2 cells, but the header has 1"),
        ("t.csv", "text\ngood, question\nbad, dull\nslow, warm\n", {}, "could be line 1 or line 2"),
        ("t.csv", 'text,label\nwarm,1\n"good film,1\nbad,0\n', {}, "line 3 cannot be read as CSV"),
        ("t.csv", "query,passage\nplot,a good plot\n", {}, "text in 'query', 'passage'. Give --column"),
        ("t.csv", CSV, {"columns": "body"}, "no column 'body'. It has 'text', 'label'"),
        ("t.csv", CSV, {"labels": "stars"}, "no column 'stars'"),
        ("t.csv", CSV + "warm,\n", {"labels": "label"}, "line 6: label is '', and every row needs a label"),
        ("t.csv", CSV, {"labels": [1, 0]}, "4 samples, and 2 labels"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 45 else "",
)
def test_a_fault_is_named(read, name, content, asked, cause):
    with pytest.raises(hotlap.InputError, match=cause):
        read(content, name, **asked)


def test_labels_stay_beside_their_rows(read, tmp_path):
    labels = read(CSV, labels="LABEL", batch=3).labels
    assert (labels.by_call, labels.classes) == ([LABELS[:3], LABELS[3:]], ["Bad", "Good"])
    (tmp_path / "labels.txt").write_text("\n".join(LABELS))
    every = tokens(read(CSV))
    for given in (LABELS, str(tmp_path / "labels.txt")):
        some = read("\n".join(TEXTS), "t.txt", labels=given, most=2)
        assert [[LABELS[every.index(row)]] for row in tokens(some)] == some.labels.by_call and len(some.feeds) == 2


def test_run_lines_up_with_the_rows_and_cuts_long_texts(classifier, tmp_path, caplog):
    texts = [*made.sentences(40), "good " * 100]
    (tmp_path / "t.txt").write_text("\n".join(texts))
    for batch in (1, 7):
        found = made.run(classifier, tmp_path / "t.txt", tmp_path / "out.npz", "--batch", batch)
        assert found["logits"] == pytest.approx(made.logits_by_transformers(classifier, texts), abs=1e-4)
    assert "1 text(s) reach the model's limit of 48 tokens" in caplog.text


def test_preprocess_takes_what_a_program_holds(classifier):
    model = hotlap.load(classifier)
    expected = made.logits_by_transformers(classifier, TEXTS)
    for given in (TEXTS, tuple(TEXTS), iter(TEXTS), np.array(TEXTS), pd.Series(TEXTS), pd.DataFrame({"text": TEXTS})):
        assert model(**model.preprocess(given)) == pytest.approx(expected, abs=1e-4)
    assert model(**model.preprocess(TEXTS[0])) == pytest.approx(expected[:1], abs=1e-4)
    for bad, cause in (([], "no samples"), (["good", None], "Sample 1 is a NoneType"), (["a", ("b", "c")], "pairs")):
        with pytest.raises(hotlap.InputError, match=cause):
            model.preprocess(bad)


def test_a_plan_of_pairs_serves_by_itself_and_holds_no_sample(classifier, tmp_path):
    folder, plan, table = shutil.copytree(classifier, tmp_path / "m"), tmp_path / "m.lap", tmp_path / "private.csv"
    pairs = list(zip(made.sentences(24), made.sentences(24, 1), strict=True))
    frame = pd.DataFrame(pairs, columns=["Query", "Passage"])
    frame.to_csv(table, index=False)
    tune = ["tune", folder, "--samples", table, "--column", "query", "--column", "passage", "--budget", 2, "-o", plan]
    assert made.command(*tune, "--html", tmp_path / "m.html")["model"] == "m"
    expected = made.logits_by_transformers(folder, pairs)
    shutil.rmtree(folder)
    written = b"".join(file.read_bytes() for file in (*plan.rglob("*"), tmp_path / "m.html") if file.is_file())
    assert not [text for text in ("private", *frame["Query"], *frame["Passage"]) if text.encode() in written]

    frame[["Passage", "Query"]].to_csv(table, sep=";")
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None, huggingface_hub=None); "
        "from hotlap.cli.app import main; main(sys.argv[1:])"
    )
    subprocess.run(
        [sys.executable, "-c", script, "run", plan, "--samples", table, "-o", tmp_path / "o.npz"], check=True
    )
    close = pytest.approx(expected, abs=0.03 * float(abs(expected).max()))
    assert np.load(tmp_path / "o.npz")["logits"] == close

    model = hotlap.load(plan)
    for copy in (pickle.loads(pickle.dumps(model)), hotlap.load(model.save(tmp_path / "again.lap"))):
        assert copy(**copy.preprocess(pairs)) == close
    with pytest.raises(hotlap.InputError, match="tuned on pairs"):
        model.preprocess(["good"])
    (plan / "preprocessing/tokenizer.json").write_text("{}")
    with pytest.raises(hotlap.InputError, match=r"tokenizer\.json has changed"):
        hotlap.load(plan)


def test_an_untuned_model_is_saved_with_its_tokenizer(classifier, tmp_path):
    model = hotlap.load(hotlap.load(classifier, TEXTS).save(tmp_path / "m.lap"))
    assert model.preprocess(TEXTS[:1])["input_ids"].tolist() == expected_tokens(classifier, TEXTS[:1])
    assert model.report["model"] == "reviews.v1"


def test_bench_compare_and_inspect_take_names_and_texts(classifier, tmp_path):
    (tmp_path / "t.csv").write_text(CSV)
    plan, samples = (
        hotlap.load(classifier).save(tmp_path / "m.lap"),
        ["--samples", tmp_path / "t.csv", "--column", "text"],
    )
    shapes = made.command("inspect", classifier, *samples, "--batch", 4)["shapes"]
    assert shapes["input_ids"] == [4, len(expected_tokens(classifier, TEXTS[0]))]
    assert not hotlap.bench(classifier, iter(TEXTS), inferences=4, warmup_runs=0).generated_inputs
    assert made.command("compare", classifier, plan, *samples)["samples"] == 4


def test_each_model_of_a_comparison_uses_its_own_tokenizer(classifier, tmp_path):
    other = hotlap.load(classifier).save(tmp_path / "m.lap")
    shutil.copytree(classifier, tmp_path / "cased")
    shutil.copyfile(other / "source/model.onnx", tmp_path / "cased/model.onnx")
    made.edit(tmp_path / "cased/tokenizer_config.json", do_lower_case=False)
    assert hotlap.compare(classifier, tmp_path / "cased", [text.lower() for text in TEXTS]).passed
    assert not hotlap.compare(classifier, tmp_path / "cased", TEXTS).passed


@pytest.mark.parametrize(
    ("content", "column", "lines", "texts"),
    [
        (
            "feedback,kind\ngood film,praise\nis it good,question\nbad,other\n",
            "feedback",
            "1 or line 3",
            ["good film", "is it good", "bad"],
        ),
        ("utterance\ngood film\nQuestion\nbad\n", "utterance", "1 or line 3", ["good film", "Question", "bad"]),
        ("feedback\nlabel\nbad\n", "feedback", "1 or line 2", ["label", "bad"]),
        ("feedback,,kind\ngood film,a,b\nbad film,c,d\n", "feedback", "1 or line 2", ["good film", "bad film"]),
        ("Films,March\nreview,stars\ngood film,1\nbad,2\n", "review", "1 or line 2", ["good film", "bad"]),
    ],
    ids=range(5),
)
def test_a_row_is_not_taken_for_the_header(read, classifier, content, column, lines, texts):
    with pytest.raises(hotlap.InputError, match=f"could be line {lines}"):
        read(content)
    assert tokens(read(content, columns=column)) == expected_tokens(classifier, texts)


def test_a_usual_name_below_the_header_is_a_sample(read, classifier):
    assert tokens(read("review\ngood\nComment\nbad\n")) == expected_tokens(classifier, ["good", "Comment", "bad"])


def test_a_title_is_told_of(read):
    assert read("My reviews\n\nreview\ngood\nbad\n").notes == ["1 line(s) above the header were passed over."]


def test_a_quoted_empty_text_keeps_its_row(read, classifier):
    calls = read('review\ngood\n""\n\nbad\n')
    assert (tokens(calls), calls.lines) == (expected_tokens(classifier, ["good", "", "bad"]), [2, 3, 5])


@pytest.mark.parametrize(
    ("name", "labels", "cause"),
    [
        ("l.txt", "1\n0\n\n1\n", r"Line 2 is blank in \S+t\.txt, but not in \S+l\.txt"),
        ("l.txt", "1\n0\n1\n0\n1\n", "3 samples, and 5 labels"),
        ("l.txt", "label\n1\n\n0\n1\n", "looks like a header"),
        ("l.csv", "file,label\na,1\nb,0\nc,1\n", "file,label, to --samples"),
    ],
    ids=range(4),
)
def test_labels_that_do_not_pair_with_the_lines_are_refused(read, tmp_path, name, labels, cause):
    (tmp_path / name).write_text(labels)
    with pytest.raises(hotlap.InputError, match=cause):
        read("good\n\nbad\nwarm\n", "t.txt", labels=str(tmp_path / name))


@pytest.mark.parametrize("labels", ["1\n\n0\n1\n", "1\n0\n1\n"])
def test_labels_pair_across_a_blank_line(read, tmp_path, labels):
    (tmp_path / "l.txt").write_text(labels)
    calls = read("good\n\nbad\nwarm\n", "t.txt", labels=str(tmp_path / "l.txt"))
    assert (calls.labels.by_call, calls.lines) == ([["1"], ["0"], ["1"]], [1, 3, 4])


def test_tabs_in_a_txt_file_are_a_table(read, classifier):
    content = "review\tlabel\ngood film\t1\nbad\t0\n"
    with pytest.raises(hotlap.InputError, match="looks like a table"):
        read(content, "t.txt")
    assert tokens(read(content, "t.txt", columns="review")) == expected_tokens(classifier, ["good film", "bad"])


def test_a_plan_tells_of_its_samples(classifier, tmp_path, caplog):
    frame = pd.DataFrame({"review": TEXTS, "label": LABELS})
    model = hotlap.load(classifier, frame)
    assert model.preprocess(frame.iloc[0])["input_ids"].tolist() == expected_tokens(classifier, TEXTS[:1])
    model.preprocess({"title": ["good"]})
    assert "has no column 'review', so 'title' was read" in caplog.text
    report = made.command("inspect", model.save(tmp_path / "m.lap"))
    assert report["shapes"]["input_ids"] == [1, 48] and report["flops"]
    assert (report["preprocessing"]["columns"], report["preprocessing"]["classes"]) == (["review"], ["Bad", "Good"])

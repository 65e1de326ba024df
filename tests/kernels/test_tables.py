import bz2
import gzip
import json
import lzma
import zipfile

import pytest

from hotlap import kernels
from hotlap.errors import InputError
from hotlap.kernels.tables.read import Told, read_timings

CLEAN = "m,n,k,tile_m,fused,latency_ms\n8,1024,64,16,true,0.25\n8,1024,64,32,false,1.125\n8,1024,64,64,true,\n"
MICRO = CLEAN.replace("_ms", " [µs]").replace("0.25", "250").replace("1.125", "1125")
CK_NAME = "gemm_universal_fp16_rcr_compv3_cshuffle_intrawave_True_True_True_False_32x32x64_2x2x1_16x16x16"


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **told):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_timings(tmp_path / name, Told(**told))

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        "# " + CLEAN + "#8,1024,64,128,true,0.01\n#####\n# a remark\n",
        CLEAN.replace(",", " , "),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ",").replace("1024", "1.024"),
        CLEAN.replace("1024", '"1,024"').replace("true", "TRUE").replace("0.25", "2.5E-01"),
        "GEMM latency, in ms,,\n\n" + CLEAN.replace("\n", ",,\n") + ",,,,,,,\n",
        CLEAN.replace("m,n,k,tile_m,fused,latency_ms", "M,N,K,Tile M,Fused,Latency (ms)"),
        MICRO,
        MICRO.replace("µ", "?"),
        *(MICRO.encode(encoding) for encoding in ("utf-16", "utf-32", "cp1252")),
        ("\ufeff" + MICRO).encode("utf-16-be"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("1024", "1\u2009024").replace("true", "\u200btrue\u00a0").replace("0.25", "０．２５"),
        CLEAN.replace("true,\n", "true,failed\n") + CLEAN.replace("true,\n", "true,inf\n"),
        "\n".join(f"{at or ''},{line}" for at, line in enumerate(CLEAN.splitlines())),
    ],
)
def test_csv_as_people_save_it(read, text):
    timings = read(text)
    assert (timings.problem, timings.config) == (["m", "n", "k"], ["tile_m", "fused"])
    rows = {tuple(timings.row(at, ["n", "tile_m", "fused"]).values()): timings.efficiency[at] for at in range(3)}
    assert rows == pytest.approx({(1024, 16, 1): 1, (1024, 32, 0): 0.25 / 1.125, (1024, 64, 1): 0})
    assert timings.measured["latency"][timings.efficiency.argmax()] == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no header row"),
        (CLEAN.split("\n", 1)[1], "no header row"),
        (CLEAN.splitlines()[0], "no rows"),
        (b"\x81\0\x8d", "not text in UTF-8, Windows-1252, or UTF-16"),
        (CLEAN + "8,1024", "line 5: 2 cells"),
        (CLEAN.replace("0.25", "0,25"), "line 2: 7 cells"),
        (CLEAN.replace("0.25", "quick"), "line 2: latency_ms is 'quick'"),
        (CLEAN.replace(",32,", ",,"), "line 3: tile_m is ''"),
        (CLEAN + "Sum,,,,,1.375\n", "line 5: m is 'Sum'"),
        ("name,m,n,k,tile_m,time_ms\na,8,8,8,16,1\nb,8,8,8,32,2\nTotal,16,16,16,48,3\n", "line 4 is a row of totals"),
        (CLEAN.replace(",", ";").replace("0.25", "2").replace(".", ","), "could be 1125 or 1.125"),
        (CLEAN + "#REF!,1024,64,8,true,1\n", "line 5: m is '#REF!'"),
        (f"kernel,m,n,k,time_ms\n{CK_NAME},1,1,1,1\nSum,,,,1\n", "line 3: kernel is 'Sum'"),
        (CLEAN.replace("fused", "M"), "two columns named m"),
        (CLEAN.replace("_ms", ""), "has no unit. Say --time latency:ms"),
        (CLEAN.replace("latency_ms", "other"), "no time or rate"),
        (CLEAN.replace("0.25", "0").replace("1.125", "nan"), "No row has a valid timing"),
        (CLEAN.replace("fused", "dtype"), "dtype is 'true'"),
    ],
)
def test_bad_csv_names_its_cause(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


@pytest.mark.parametrize("name", ["table.parquet", "table.json", "table.xlsx", "table.csv.gz", "table.csv.xz"])
def test_damaged_files_exit_with_2(tmp_path, cli, name):
    (tmp_path / name).write_bytes(b"PAR1{")
    assert name in cli("train", tmp_path / name, "-o", tmp_path / "model", status=2)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("space", ["\u00a0", "\u202f", "\u2009", "\u3000", "  ", "\t", " \u200b", "\x1b[0m "])
def test_an_odd_space_is_a_space(read, space):
    text = f"m,n,k,device,tile_m,latency_ms\n8,8,8,NVIDIA H100,16,1\n8,8,8,NVIDIA{space}H100,32,2"
    for encoding in ("utf-8", "utf-16", *["cp1252"] * (space == "\u00a0")):
        timings = read(text.encode(encoding))
        assert timings.columns["device"].tolist() == ["nvidia h100"] * 2 and timings.efficiency.tolist() == [1, 0.5]


def test_a_stored_model_may_spell_a_word_with_an_odd_space(small, tmp_path, recwarn):
    small.assign(device="NVIDIA H100").to_csv(tmp_path / "t.csv", index=False)
    kernels.train(tmp_path / "t.csv", tmp_path / "m", folds=0)
    file = tmp_path / "m" / "model.json"
    file.write_text(file.read_text().replace("nvidia h100", "nvidia\\u00a0h100"))
    kernels.Predictor(tmp_path / "m").select_best({"m": 128, "n": 512, "k": 512, "device": "NVIDIA\u00a0H100"})
    assert not [warning for warning in recwarn if warning.category is kernels.ExtrapolationWarning]


@pytest.mark.parametrize(("name", "packer"), [("t.csv.gz", gzip), ("T.TSV.BZ2", bz2), ("t.csv.xz", lzma)])
def test_compressed_text(read, tmp_path, monkeypatch, name, packer):
    assert read(packer.compress(CLEAN.encode()), name).measured["latency"][:2] == pytest.approx([0.25, 1.125])
    assert len(read_timings(tmp_path)) == 3
    monkeypatch.setattr("hotlap.model.tables.formats._MOST_TEXT_BYTES", 1000)
    with pytest.raises(InputError, match="the limit for text"):
        read(packer.compress(CLEAN.encode() * 100), name)


def write_workbook(path, **sheets):
    """The least that makes an .xlsx file. A sheet named `hidden` is hidden."""

    def cell(value):
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        return f'<c t="{"b" if isinstance(value, bool) else "n"}"><v>{value + 0}</v></c>'

    space = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    listed = links = ""
    with zipfile.ZipFile(path, "w") as book:
        for name, rows in sheets.items():
            listed += f'<sheet name="{name}" r:id="{name}" state="{name if name == "hidden" else "visible"}"/>'
            links += f'<Relationship Id="{name}" Type="{space}/worksheet" Target="worksheets/{name}.xml"/>'
            data = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            book.writestr(f"xl/worksheets/{name}.xml", f"<worksheet><sheetData>{data}</sheetData></worksheet>")
        book.writestr("xl/workbook.xml", f'<workbook xmlns:r="{space}"><sheets>{listed}</sheets></workbook>')
        book.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        root = f'<Relationship Id="book" Type="{space}/officeDocument" Target="xl/workbook.xml"/>'
        book.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")
    return path


def test_every_visible_table_of_a_workbook(tmp_path):
    pytest.importorskip("python_calamine")
    header = ["M", "N", "K", "tile_m", "fused", "Time (µs)"]
    first = [["GEMM sweep"], [], header, [8, 8, 8, 16, True, 1.024], [8, 8, 8, 32, False, "failed"]]
    sheets = {"about": [["Run on Monday"]], "a": first, "b": [header, [16, 8, 8, 16, True, 2]]}
    timings = read_timings(write_workbook(tmp_path / "t.xlsx", **sheets, hidden=[header, [1, 1, 1, 1, True, 1]]))
    assert timings.measured["latency"].tolist() == pytest.approx([0.001024, float("nan"), 0.002], nan_ok=True)
    assert timings.columns["fused"].tolist() == [1, 0, 1]
    with pytest.raises(InputError, match=r"\(sheet a\), line 6: m is 'eight'"):
        read_timings(write_workbook(tmp_path / "t.xlsx", a=[*first, ["eight", 8, 8, 16, True, 1]]))


def test_a_named_time_needs_no_unit_and_none_is_guessed(small, tmp_path, cli):
    small.assign(took=small.latency_ms * 1000).drop(columns="latency_ms").to_csv(table := tmp_path / "t.csv")
    stated = read_timings(table, Told(time="took:µs"))
    assert sorted(stated.measured["latency"]) == pytest.approx(sorted(small.latency_ms)) and "tflops" in stated.measured

    cli("train", table, "--time", "took", "--folds", 0, "-o", tmp_path / "m")
    best = small.query("n == 512 and m == 128").nsmallest(1, "latency_ms").iloc[0]
    problem, predictor = {"m": best.m, "n": 512, "k": 512}, kernels.Predictor(tmp_path / "m")
    config = next(each for each in predictor.candidates if each["kernel_name"] == predictor.select_best(problem))
    assert list(predictor.predict_all(problem, config)) == ["latency"]
    assert predictor.predict_latency(problem, config) == pytest.approx(best.latency_ms * 1000, rel=0.2)
    ranked = cli("rank", "--model-dir", tmp_path / "m", "--m", 128, "--n", 512, "--k", 512, "--json")
    assert list(ranked["ranking"][0]) == ["kernel_name", "calls_per_unit"]


def test_roles(read):
    text = "kernel_name,run_id,is_valid,m,n,k,heads,split_k,latency_ms,cublas_ms,compile_time_s\n"
    text += "a,1,1,8,8,8,2,1,0.1,0.2,3\nb,2,0,8,8,8,2,4,0.05,0.2,4\n"
    timings = read(text)
    assert (timings.problem, timings.config) == (["m", "n", "k"], ["heads", "split_k"])
    assert (timings.efficiency.tolist(), timings.vendor_ms.tolist()) == ([1, 0], pytest.approx([0.2, 0.2]))
    told = read(text, problem=["Heads"], time="compile_time_s")
    assert (told.config, told.measured["latency"][0]) == (["split_k"], 3000)
    with pytest.raises(InputError, match="No table has a column 'head'"):
        read(text, ignore=["head"])


def test_an_unrecognised_result_is_not_learned_from(small, read):
    text = small.assign(score=1 / small.latency_ms).to_csv(index=False)
    with pytest.raises(InputError, match="--ignore score"):
        read(text)
    assert "score" not in read(text, ignore=["score"]).config


def test_repeats_take_the_median_and_hopeless_shapes_go(read):
    timings = read("m,n,k,tile_m,time_ms\n1,1,1,8,1\n1,1,1,8,90\n1,1,1,8,2\n1,1,1,16,4\n2,1,1,8,0\n")
    assert timings.measured["latency"].tolist() == [2, 4]


@pytest.mark.parametrize("wrap", [lambda results: {"results": results}, lambda results: results])
def test_benchmark_json_takes_its_time_from_the_rate(read, wrap):
    def result(tile, tflops):
        run = {
            "m": 100,
            "n": 100,
            "k": 100,
            "avg_time_ms": 0.0,
            "tflops": tflops,
            "is_valid": tflops > 0,
            "error": None,
        }
        return {"kernel_config": {"name": f"t{tile}", "dtype": "fp16", "tile_m": tile}, "benchmarks": [run]}

    timings = read(json.dumps(wrap([result(16, 2.0), result(32, 1.0), result(64, 0)])), "results.json")
    assert timings.efficiency.tolist() == pytest.approx([1, 0.5, 0])
    assert timings.measured["latency"][0] == pytest.approx(0.001)
    assert timings.names.tolist() == ["t16", "t32", "t64"]


def test_json_lines_of_rows(read):
    rows = [json.dumps({"M": 8, "N": 8, "K": 8, "tile_m": tile, "time_ms": tile / 8}) for tile in (16, 32)]
    assert read("\ufeff" + "\r\n\r\n".join(rows), "rows.jsonl").measured["latency"].tolist() == [2, 4]
    with pytest.raises(InputError, match="line 2 is not JSON"):
        read("\n".join(rows)[:-3], "rows.jsonl")
    with pytest.raises(InputError, match="line 1 is not a row"):
        read(f"[{','.join(rows)}]", "rows.jsonl")


def test_a_folder_from_windows_or_macos(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    (tmp_path / "B.CSV").write_text(CLEAN.replace("1024", "512"))
    for litter in ("._a.csv", "~$a.csv"):
        (tmp_path / litter).write_bytes(b"\0\5\26\7")
    assert len(read_timings(tmp_path)) == 6


@pytest.mark.parametrize("name", ["huge.csv", "huge.json", "huge.jsonl"])
def test_huge_text_is_refused_unread(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(InputError, match="over 1 GiB"):
        read_timings(tmp_path / name)


def test_too_many_rows_are_refused_unread(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"m": arrow.nulls(50_000_001)}), tmp_path / "huge.parquet")
    with pytest.raises(InputError, match="the limit is 50,000,000"):
        read_timings(tmp_path / "huge.parquet")


def test_several_tables(small, tmp_path):
    small[:50].to_parquet(tmp_path / "a.parquet")
    rest = small[50:].assign(tflops=2e-9 * small.m * small.n * small.k / small.latency_ms).drop(columns="latency_ms")
    rest[rest.columns[::-1]].to_csv(tmp_path / "b.csv")
    timings = read_timings([tmp_path / "a.parquet", tmp_path / "b.csv"])
    assert sorted(timings.measured["latency"]) == pytest.approx(sorted(small.latency_ms))
    (tmp_path / "metadata.json").write_text('{"driver": 550}')
    small[:60].to_json(tmp_path / "a.json", orient="records")  # repeats count once
    assert sorted(read_timings(tmp_path).measured["latency"]) == pytest.approx(sorted(small.latency_ms))
    rest.drop(columns="tile_m").to_csv(tmp_path / "b.csv")
    with pytest.raises(InputError, match=r"b\.csv has no column tile_m"):
        read_timings([tmp_path / "a.parquet", tmp_path / "b.csv"])

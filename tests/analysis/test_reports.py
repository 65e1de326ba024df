"""A real search's and a real race's reports, in a terminal, a spreadsheet and a browser."""

import copy
import csv
import io
import shutil

import numpy as np
import pytest
from analysis import graphs

import hotlap
from hotlap.report.benchmark_csv import benchmark_csv
from hotlap.report.benchmark_terminal import show_benchmark, show_warnings
from hotlap.report.page.benchmark import benchmark_page
from hotlap.report.page.tuning import tuning_page

HOSTILE = '=1+1 [bold red]</title><img src=x onerror="alert(1)"><script>alert(1)</script>&amp;'


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    path, samples = graphs.dense(folder / "m.onnx", output=HOSTILE), np.ones((2, 1, 16), np.float32)
    return hotlap.tune(path, samples, budget=4, device="cpu", cache_dir=folder / "cache").save(folder / "m.lap")


@pytest.fixture(scope="module")
def tuning(plan):
    report = copy.deepcopy(hotlap.load(plan).report)
    failed = dict.fromkeys(report["winner"]) | {"recipe": HOSTILE, "status": "failed", "reason": "long_" * 60 + HOSTILE}
    rejected = report["winner"] | {"recipe": "int8", "status": "inaccurate", "reason": "too far", "error": 1.5}
    return report | {"model": HOSTILE, "trials": [*report["trials"], failed, rejected]}


@pytest.fixture(scope="module")
def race(plan):
    loaded = hotlap.load(plan)
    document = hotlap.bench([loaded, loaded], inferences=6).to_json()
    document["results"][0].update(model=HOSTILE + "\x1b[2J", noise={"spread": 0.4, "other_load": None})
    document["results"][1].update(noise={"spread": 0.01, "other_load": 0.01})
    return document


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


def test_inspecting_a_plan(cli, plan):
    report = cli("inspect", plan, "--json").json
    assert report["plan"]["recipe"] == report["plan"]["evidence"]["winner"]["recipe"]
    shown = cli("inspect", plan).out
    assert report["plan"]["machine"]["cpu"] in shown and "tolerance 0.01" in shown and HOSTILE in shown


def test_names_stay_text_in_a_terminal(race, capsys):
    show_benchmark(race)
    show_warnings(race)
    out, err = capsys.readouterr()
    assert HOSTILE in out and "\x1b" not in out + err
    assert "The machine was noisy: its rounds differ by 40%" in err


def test_names_stay_text_in_a_spreadsheet(race):
    first, second = csv.DictReader(io.StringIO(benchmark_csv(race)))
    assert first["model"].startswith("'" + HOSTILE) and second["model"] == "m.onnx"


def test_several_searches_share_a_page(tuning):
    page = tuning_page({"results": [tuning, {"model": "bad.onnx", "failure": "It is <empty>."}]})
    assert "1 of 2 models tuned" in page and "It is &lt;empty&gt;." in page


@pytest.mark.parametrize("kind", ["tune", "race", "one"])
def test_a_page_in_a_browser(browser, tuning, race, tmp_path, kind):
    alone = {**race["results"][0], "passed": True, "machine": race["machine"]}
    html = tuning_page(tuning) if kind == "tune" else benchmark_page(race if kind == "race" else alone)
    (tmp_path / "page.html").write_text(html, encoding="utf-8")
    page, events = browser.new_page(offline=True), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto((tmp_path / "page.html").as_uri())

    assert events == [(tmp_path / "page.html").as_uri()]
    assert page.locator("script, img, a, link").count() == 0
    assert HOSTILE in page.locator("h1").inner_text() and HOSTILE in page.title()
    assert {"Latency", "Placement", "Machine"} <= set(page.locator("h2").all_inner_texts())
    if kind == "tune":
        assert page.locator("circle").count() == sum(bool(trial["speedup"]) for trial in tuning["trials"])
        assert all(trial["reason"] in page.inner_text("body") for trial in tuning["trials"] if trial["reason"])
    for width in (360, 800, 1280):
        page.set_viewport_size({"width": width, "height": 740})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("h1").bounding_box()["y"] < 100
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours = page.evaluate("['backgroundColor', 'color'].map(key => getComputedStyle(document.body)[key])")
        paper, ink = (int(colour.split(",")[1]) for colour in colours)
        assert (paper - ink if scheme == "light" else ink - paper) > 180
    page.close()

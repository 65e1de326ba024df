"""The manual's examples. All are checked against the real flags and signatures; those that can run here are run."""

import ast
import functools
import inspect
import json
import re
import shlex
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import toy
from manual.pages import COMMANDS, PAGES, PROGRAM, ROOT, blocks, flags_of, install_example_backend, read
from typer.testing import CliRunner

import hotlap
from hotlap.cli.app import app

NEEDS_MORE_THAN_A_CPU = re.compile(r"--on |\bon=|--device (?!cpu)|kernels collect|a100|\.pte\b|phone\.lap|triton|cuda")
NEEDS_A_REAL_MODEL = re.compile(
    r"hf://|_gfx950|minilm.lap --samples|print\(hotlap.accelerate|SmolLM2"
)  # tests/raw, tests/programs and tests/kernels have these
PLACEHOLDER = re.compile(r"\b[A-Z]{3,}\b")
OTHER_PROGRAMS_FLAGS = ("--no-deps", "--preload")
NETS = """
import torch

def classifier():
    torch.manual_seed(0)
    return Classifier()

def build():
    torch.manual_seed(0)
    return torch.nn.Embedding(50, 8)

class Classifier(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, x):
        return {"logits": super().forward(x)}
"""


def steps(page):
    """The page's Python blocks and hotlap commands, in order."""
    for language, text in blocks(page):
        if language == "python":
            yield language, text
        elif language in ("sh", "console"):
            for line in text.splitlines():
                if line.startswith("$ hotlap " if language == "console" else "hotlap "):
                    yield "command", shlex.join(shlex.split(line.removeprefix("$ "), comments=True)[1:])


def split_redirection(line):
    arguments, _, file = line.partition(" '>' ")
    return shlex.split(arguments), file


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_fit_the_commands_and_functions(page):
    for kind, text in steps(page):
        if kind == "command":
            words = split_redirection(text)[0]
            name = words[0] if words[0] in COMMANDS else " ".join(words[:2])
            COMMANDS[name].make_context(name, words[len(name.split()) :])
            continue
        for call in (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)):
            if found := re.fullmatch(r"hotlap\.([\w.]+)", ast.unparse(call.func)):
                if found[1].startswith("kernels."):
                    pytest.importorskip("triton")
                function = attrgetter(found[1])(hotlap)
                inspect.signature(function).bind(*call.args, **{keyword.arg: None for keyword in call.keywords})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_flags_in_the_prose_exist(page):
    known = {"--help", *OTHER_PROGRAMS_FLAGS}.union(*map(flags_of, [PROGRAM, *COMMANDS.values()]))
    spans = re.findall(r"`((?:hotlap |--)[^`]*)`", read(page))
    assert not {flag for span in spans for flag in re.findall(r"(?<!\S)--[\w-]+", span)} - known


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs a page in a folder of stand-ins, with searches and timings cut short. Gives the page's variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(hotlap, "tune", functools.partial(hotlap.tune, budget=1))

    def follow(page, **names):
        names["hotlap"] = hotlap
        for kind, text in steps(page):
            if NEEDS_MORE_THAN_A_CPU.search(text) or (kind == "command" and PLACEHOLDER.search(text)):
                continue
            if NEEDS_A_REAL_MODEL.search(text):
                continue
            if kind == "python":
                exec(text, names)
                continue
            words, file = split_redirection(re.sub(r"--duration \d+", "--duration 0.2", text))
            words += ["--budget", "1"] if words[0] == "tune" else []
            words += ["--duration", "0.05"] if "--max-latency" in words else []
            done = CliRunner().invoke(app, words, catch_exceptions=False)
            # Whether a time is kept depends on the machine.
            allowed = (0, 1) if {"--baseline", "--max-latency"} & set(words) else (0,)
            assert done.exit_code in allowed and done.stdout, f"hotlap {text}\n{done.output}"
            if file:
                Path(file).write_text(done.stdout, encoding="utf-8")
        return names

    yield follow
    for name in ("net", "nets"):  # other tests have files of these names
        sys.modules.pop(name, None)


def test_every_page_with_examples_is_followed():
    followed = {"README.md", "tuning.md", "benchmarking.md", "pytorch.md", "kernels.md", "hardware.md", "plans.md"}
    lacks = (NEEDS_MORE_THAN_A_CPU, NEEDS_A_REAL_MODEL)
    runnable = {page.name for page in PAGES for _, text in steps(page) if not any(each.search(text) for each in lacks)}
    assert runnable == followed | {"architecture.md", "programs.md", "state.md"}


@pytest.mark.slow
def test_the_quick_starts_for_onnx(follow):
    path, feed = toy.mlp("model.onnx"), {"x": toy.normal(8, 32)}
    np.savez("samples.npz", **feed)
    names = follow("README.md", feed=feed)
    assert toy.error(toy.reference(path, [feed]), [names["outputs"]]) < 0.05
    names = follow("docs/tuning.md")
    assert toy.error(toy.reference(path, names["samples"][:1]), [names["outputs"]]) < 0.05
    assert np.load("outputs.npz")["y"].shape == (8, 10)


@pytest.mark.slow
def test_the_pytorch_page(follow):
    torch = pytest.importorskip("torch")
    Path("nets.py").write_text(NETS)
    names = follow("docs/pytorch.md")
    x = names["samples"][1]
    torch.testing.assert_close(names["fast"](x), names["module"](x), rtol=1e-3, atol=1e-4)
    assert toy.reference("classifier.onnx", [{"x": toy.normal(5, 4)}])[0][0].shape == (5, 3)


@pytest.mark.slow
def test_the_programs_page(follow):
    from programs.test_sessions import ROWS, App, write

    app = App(str(write(Path("model.onnx").absolute())))
    app.encode = app.embed
    assert follow("docs/programs.md", app=app, texts=ROWS)["result"].report["parts"]
    assert "run" in vars(app.session)


@pytest.mark.slow
def test_the_state_page(follow):
    from state.models import by_hand, zeros

    text = """(float[1, 4] x, float[1, 4] state) => (float[1, 4] y, float[1, 4] next_state) {
        next_state = Add(state, x) y = Neg(next_state) }"""
    frames = toy.normal(12, 1, 4)
    calls, expected = by_hand(toy.write("model.onnx", text), frames, {"state": zeros(1, 4)})
    Path("calls").mkdir()
    for at, call in enumerate(calls):
        np.savez(f"calls/{at}.npz", **call)
    np.testing.assert_allclose(follow("docs/state.md", calls=calls, frames=frames)["y"], expected[-1][0], atol=1e-5)


@pytest.mark.slow
def test_the_benchmarking_page(follow, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr("hotlap.analysis.rounds._PROCESSES", 1)
    monkeypatch.setattr("hotlap.analysis.rounds._ROUNDS", 2)
    Path("net.py").write_text(NETS)
    np.savez("calls.npz", input_ids=toy.sentences(4, tokens=128)["ids"])
    hotlap.export("net.py:build", None, "net.onnx", shapes={"input": (1, 128)}, input_names=["input_ids"])
    text = "(int64[batch, tokens] input_ids) => (float[batch, tokens, 8] y) { y = Gather(table, input_ids) }"
    toy.write("model.onnx", text, table=toy.normal(50, 8))
    toy.write("model-int8.onnx", text, table=np.round(toy.normal(50, 8) * 127) / 127)
    hotlap.load("model.onnx").save("model.lap")
    assert follow("docs/benchmarking.md")["result"].inferences == 1000
    assert len(Path("sweep.csv").read_text().splitlines()) == 7 and Path("race.html").is_file()


@pytest.mark.slow
def test_the_kernels_and_hardware_pages(follow):
    table = Path("data/gemm-hopper/h100.parquet")
    table.parent.mkdir(parents=True)
    pytest.importorskip("pandas").read_csv(ROOT / "tests/fixtures/kernel-timings.csv").to_parquet(table)
    with pytest.warns(hotlap.kernels.ExtrapolationWarning):  # the stand-in is a small part of the table
        names = follow("docs/kernels.md")
    assert len(names["predictor"].candidates) == 3
    follow("docs/hardware.md")


@pytest.mark.slow
def test_the_plans_page(follow, tmp_path):
    from native.test_c_export import ARM, need, planned

    need("cc", ARM)
    names = ("input_ids", "attention_mask", "token_type_ids")
    text = f"""({", ".join(f"int64[batch, tokens] {name}" for name in names)}) => (float[batch, tokens, 8] y) {{
        e = Gather(table, input_ids) y = MatMul(e, w) }}"""
    path = toy.write(tmp_path / "minilm.onnx", text, table=toy.normal(50, 8), w=toy.normal(8, 8))
    planned(path, dict.fromkeys(names, np.ones((1, 12), np.int64)))
    text = "(float[batch, 3, h, w] image) => (float[batch, 4, a, b] y) { y = Conv<strides=[8, 8]>(image, k) }"
    planned(toy.write(tmp_path / "detector.onnx", text, k=toy.normal(4, 3, 8, 8)), {"image": toy.normal(1, 3, 8, 8)})
    follow("docs/plans.md")
    assert "h = 320-640/32" in Path("out/hotlap_detector.h").read_text()

    assert CliRunner().invoke(app, ["export", "minilm.lap", "-o", "out", "--format", "c"]).exit_code == 0
    call = next(text for language, text in blocks("docs/plans.md") if language == "c")
    start = '#include <stdio.h>\n#include "hotlap_minilm.h"\nint64_t ids[12], mask[12], types[12]; float states[96];'
    Path("out/example.c").write_text(f"{start}\nint main(void) {{\n{call}\nreturn status; }}")
    build = json.loads(Path("out/settings.json").read_text())["library"]["build"]
    subprocess.run(f"{build} && ./example", shell=True, cwd="out", check=True)


def test_the_ranking_shown_is_the_shipped_models():
    shown = next(text for _, text in blocks("docs/kernels.md") if "kernels rank" in text)
    done = CliRunner().invoke(app, shlex.split(next(steps("docs/kernels.md"))[1]))
    assert re.findall("tile_m=.*", done.stdout) == re.findall("tile_m=.*", shown) != []


@pytest.mark.slow
def test_the_example_backend_is_found_and_raced(tmp_path, monkeypatch):
    install_example_backend(tmp_path / "site", monkeypatch)
    trials = hotlap.tune(toy.mlp(tmp_path / "model.onnx")).report["trials"]
    (trial,) = (trial for trial in trials if trial["recipe"] == "numpy evaluator")
    assert trial["status"] == "ok" and trial["error"] < 1e-5 and trial["latency_ms"] > 0

"""The reference is the public surface: nothing is added to either, or taken from it, without the other."""

import dataclasses
import functools
import inspect
import json
import re
import tomllib
from operator import attrgetter

import numpy as np
import pytest
import toy
from manual.pages import COMMANDS, PAGES, PROGRAM, ROOT, flags_of, quoted, read, reference_rows
from typer.testing import CliRunner

import hotlap
from hotlap.cli.app import app

FUNCTION_OF = {
    name: "".join(quoted(function)) for names, function, _ in reference_rows("Commands") for name in quoted(names)
}
FLAGS = [
    (command, flag.split()[0], "".join(quoted(keyword)))
    for flags, keyword, commands, _ in reference_rows("Flags")
    for flag in quoted(flags)
    for command in commands.split(", ")
]
CALLS = dict(quoted(call)[0][:-1].split("(", 1) for call, _ in reference_rows("Functions"))
CLASSES = [(quoted(name)[0], quoted(members)) for name, members, _ in reference_rows("Classes")]
NOT_IN_LOAD = {"batch", "columns", "pmode"}


def keys(heading, conditional=True):
    rows = reference_rows(heading)
    return {key: text for names, text in rows for key in quoted(names) if conditional or not text.startswith("Only")}


def fields(kind):
    return {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()


def test_commands_and_flags():
    assert set(FUNCTION_OF) == set(COMMANDS)
    for name, command in COMMANDS.items():
        assert flags_of(command) == {"--json", "--verbose"} | {flag for owner, flag, _ in FLAGS if owner == name}, name
    assert flags_of(PROGRAM) == {"--version", "--install-completion", "--show-completion"}


def test_public_names():
    public = {*hotlap.__all__, *(f"kernels.{name}" for name in hotlap.kernels.__all__)}
    assert public == {*CALLS, *dict(CLASSES)}
    assert set(dir(hotlap)) == {*hotlap.__all__, "kernels"}


@pytest.mark.parametrize("name", CALLS)
def test_functions(name):
    if name in ("kernels.autotune", "kernels.linear"):
        pytest.importorskip("triton")
    real = inspect.signature(attrgetter(name)(hotlap)).parameters
    documented = inspect.signature(eval(f"lambda {CALLS[name].replace('...', '_=None')}: None")).parameters
    keywords = {keyword for command, _, keyword in FLAGS if keyword and FUNCTION_OF[command] == name}
    assert set(real) == (set(documented) | keywords) - {"_"} - (NOT_IN_LOAD if name == "load" else set())
    for key in set(documented) - {"_"}:
        assert (real[key].kind, real[key].default) == (documented[key].kind, documented[key].default), key
    positional = [key for key, parameter in real.items() if parameter.kind != parameter.KEYWORD_ONLY]
    assert positional == [key for key in documented if key in positional]


@pytest.mark.parametrize("name", dict(CLASSES))
def test_classes(name, tmp_path):
    kind = attrgetter(name)(hotlap)
    example = hotlap.load(toy.relu(tmp_path / "m.onnx")) if name == "Model" else kind
    example = hotlap.accelerate(None, lambda: 1) if name == "Acceleration" else example
    inherited = {member for base in kind.__bases__ for member in dir(base)}
    real = {member for member in (*dir(example), *fields(kind)) if member[0] != "_"} - inherited
    documented = {member for owner, members in CLASSES if owner == name for member in members}
    from_json = {
        "Comparison": set(keys("compare")),
        "ExportResult": set(keys("export")) - {"module", "status"},
        "Device": set(quoted(keys("devices")["devices"].split("(")[0])),
    }
    assert real == documented | from_json.get(name, set())


def test_environment_and_extras():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    real = {f"HOTLAP_{name.upper()}" for name in re.findall(r'(?:setting|_switch)\("(\w+)"\)', source)}
    assert real == {name for names, _ in reference_rows("Environment") for name in quoted(names)}
    extras = tomllib.loads(read("pyproject.toml"))["project"]["optional-dependencies"]
    assert set(extras) == set(keys("Installing")) >= set(re.findall(r'import_extra\("[\w.]+", "(\w+)"', source))


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    folder = tmp_path_factory.mktemp("json")
    toy.mlp(folder / "m.onnx")
    np.savez(folder / "s.npz", x=toy.normal(8, 32))

    @functools.cache
    def ask(line):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            patch.setattr("hotlap.analysis.rounds._PROCESSES", 1)
            patch.setenv("HOTLAP_CACHE", str(folder / "cache"))
            done = CliRunner().invoke(app, [*line.split(), "--json"], catch_exceptions=False)
        document = json.loads(done.stdout)
        assert document.pop("schema_version") == 1 and "failure" not in document, document
        return document

    ask("tune m.onnx --samples s.npz --budget 1 -o m.lap")
    (folder / "before.json").write_text(json.dumps(ask("bench m.onnx")))
    (folder / "timings.csv").write_bytes((ROOT / "tests/fixtures/kernel-timings.csv").read_bytes())
    return ask


@pytest.mark.parametrize(
    ("line", "headings"),
    [
        ("tune m.onnx --samples s.npz --budget 1 -o m.lap", ["The report"]),
        ("run m.lap --samples s.npz -o out.npz", ["run", "Where it ran"]),
        ("bench m.onnx --baseline before.json", ["bench", "Where it ran"]),
        ("bench m.onnx --rate 2000 --max-latency 1000", ["bench", "Where it ran"]),
        ("compare m.onnx m.lap", ["compare"]),
        ("inspect m.lap --profile", ["inspect", "Where it ran"]),
        ("devices --no-trials", ["devices"]),
        ("cache list", ["cache list"]),
        ("cache prune", ["cache prune, cache clear"]),
        ("kernels rank --m 8 --n 512 --k 512", ["kernels rank"]),
        ("kernels train timings.csv --folds 0 -o model", ["kernels train, kernels evaluate"]),
        (f"kernels evaluate {ROOT}/tests/fixtures/kernel-model-1 timings.csv", ["kernels train, kernels evaluate"]),
    ],
    ids=lambda value: value.replace(str(ROOT), "") if isinstance(value, str) else "",
)
def test_json_keys(ask, line, headings):
    document = ask(line)
    documented = {key: text for heading in headings for key, text in keys(heading).items()}
    assert not {key for heading in headings for key in keys(heading, conditional=False)} - set(document)
    assert not set(document) - set(documented)
    for key, value in document.items():
        if re.search(r"\b(Each has|Has) `", documented[key]):
            for entry in value if isinstance(value, list) else [value or {}]:
                assert not set(entry) - set(quoted(documented[key])), key


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

"""What a module's plan holds, what it may run, and which module it takes."""

import dataclasses
import json
import shutil
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from faults.made import python, rewrite_manifest
from typer.testing import CliRunner

import hotlap
from hotlap.backends.recipe import Recipe
from hotlap.cli.app import app
from hotlap.errors import DeviceError, InputError
from hotlap.plans.plan import read_plan
from hotlap.plans.route import Route
from hotlap.system import trust
from hotlap.system.files import folder_digests

torch = pytest.importorskip("torch")
nn = torch.nn

from pytorch.stored_modules import Shifted  # noqa: E402

from hotlap.backends.pytorch import compilers  # noqa: E402
from hotlap.backends.pytorch.build import make_files  # noqa: E402
from hotlap.backends.pytorch.options import Options  # noqa: E402

RELEASED = Path(__file__).parent.parent / "fixtures" / "module" / "version-1-text.lap"
WORDS = "a customer's words"
CALL = (torch.linspace(-1, 1, 8).view(2, 4), torch.ones(2, dtype=torch.int64), WORDS)
X = CALL[0]


@pytest.fixture
def become_another_user(monkeypatch, tmp_path):
    return lambda: monkeypatch.setenv("HOTLAP_TRUST_DIR", str(tmp_path / "theirs"))


@pytest.fixture(scope="module")
def shifted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shifted")
    return hotlap.load(Shifted().eval(), CALL, cache_dir=folder).save(folder / "m.lap")


def contents(plan):
    """Every file's bytes, and those of each member of an archive."""
    for file in (file for file in plan.rglob("*") if file.is_file()):
        yield file.read_bytes()
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                yield from map(archive.read, archive.namelist())


def assert_holds_none(plan, *secrets):
    local = [Path(__file__).parent, Path(hotlap.__file__).parent, Path(torch.__file__).parent, plan.parent]
    content = b"\0".join(contents(plan)).lower()
    assert not [secret for secret in map(str, (*secrets, *local)) if secret.lower().encode() in content]


def assert_same(result, expected):
    torch.testing.assert_close(result["y"], expected["y"])
    assert {**result, "y": None} == {**expected, "y": None}


# The samples


def test_text_is_not_stored_and_still_matched_and_returned(shifted):
    assert_holds_none(shifted, "customer")
    model, module = hotlap.load(shifted), Shifted().eval()
    torch.testing.assert_close(
        model.run(None, {"x": X.numpy(), "ids": CALL[1].numpy()})[0], module(*CALL)["y"].detach().numpy()
    )
    assert_same(model(*CALL), module(*CALL))
    with pytest.raises(InputError, match="prompt is not the constant"):
        model(*CALL[:2], "other words")
    model = hotlap.load(shifted, module=module)
    for call in (CALL, (*CALL[:2], "other words")):
        assert_same(model(*call), module(*call))
    assert model.calls == {"ort default": 1, "torch eager": 1}


def test_saving_a_released_plan_takes_its_text_out(tmp_path):
    plan = hotlap.load(RELEASED).save(tmp_path / "m.lap")
    assert_holds_none(plan, "customer")
    assert_same(hotlap.load(plan)(*CALL), Shifted()(*CALL))


def test_the_module_never_computes_with_a_stand_in_for_text(shifted):
    module, feed = Shifted().eval(), {"x": np.ones((99, 4), np.float32), "ids": np.ones(99, np.int64)}
    with pytest.raises(InputError, match="one_sample"):
        hotlap.load(shifted, module=module).run(None, feed)
    expected = module(*map(torch.from_numpy, feed.values()), WORDS)["y"].detach()
    np.testing.assert_allclose(hotlap.load(shifted, CALL, module=module).run(None, feed)[0], expected, atol=1e-5)


class Pooled(nn.Module):
    def forward(self, x, mode, gain, account=None):
        return {"mean": x.mean(1), "max": x.amax(1)}[mode] * gain


def test_the_modules_own_words_and_round_numbers_need_no_call(tmp_path):
    plan = hotlap.load(Pooled().eval(), (X, "max", 2.5)).save(tmp_path / "m.lap")
    np.testing.assert_allclose(hotlap.load(plan, module=Pooled()).run(None, {"x": X.numpy()})[0], X.amax(1) * 2.5)
    plan = hotlap.load(Pooled().eval(), (X, "max", 2.5, 4915112345678)).save(tmp_path / "m.lap")
    assert_holds_none(plan, 4915112345678)


class Decoder(nn.Module):
    def forward(self, x):
        return x + 1, "".join(chr(int(code)) for code in x.flatten())


@pytest.mark.parametrize("texts", [["secret"], ["secret", "hidden"]])
def test_text_that_is_read_from_a_tensor_is_not_stored(tmp_path, texts):
    samples = [torch.tensor([float(ord(letter)) for letter in text]) for text in texts]
    plan = hotlap.load(Decoder().eval(), samples).save(tmp_path / "m.lap")
    assert_holds_none(plan, "secret", "'hidden'")
    assert hotlap.load(plan, module=Decoder())(samples[-1])[1] == texts[-1]


def test_an_error_that_quotes_an_argument_is_not_stored(tmp_path):
    class Fussy(nn.Module):
        def forward(self, x, who):
            if torch.jit.is_tracing() or torch.compiler.is_exporting():
                raise ValueError(f"will not trace for {who}")
            return x + 1

    fast = hotlap.load(Fussy().eval(), (X, "Jane Roe of Elm Street"))
    assert "Jane Roe" in " ".join(fast.report["notes"])
    assert_holds_none(fast.save(tmp_path / "m.lap"), "Jane", "Elm Street")


# Code


class Bessel(nn.Module):
    """ONNX lacks the operator, so the plan holds an exported program."""

    def forward(self, x):
        return torch.special.bessel_j0(x)


def test_an_exported_program_is_run_only_for_its_maker(tmp_path, become_another_user, monkeypatch):
    plan = hotlap.load(Bessel().eval(), X).save(tmp_path / "m.lap")
    assert_holds_none(plan, "return torch.special")
    torch.testing.assert_close(hotlap.load(plan)(X), Bessel()(X))
    become_another_user()
    np.savez(tmp_path / "x.npz", x=X.numpy())
    line = ["run", str(plan), "--samples", str(tmp_path / "x.npz"), "-o", str(tmp_path / "y.npz")]
    with monkeypatch.context() as patch:
        patch.setattr(torch.export, "load", lambda *_: pytest.fail("the program was loaded"))
        refused = CliRunner().invoke(app, line)
        assert refused.exit_code == 2 and "--allow-code" in refused.stderr
        torch.testing.assert_close(hotlap.load(plan, module=Bessel())(X), Bessel()(X))
    assert CliRunner().invoke(app, [*line, "--allow-code"]).exit_code == 0
    # The first user's export is still in the cache, and is not adopted from there.
    assert hotlap.load(hotlap.load(Bessel().eval(), X).save(plan))(X).shape == X.shape


def with_package(plan, buckets=(((2, 4),),)):
    plan, recipe = read_plan(plan), Options(compiler="aot", buckets=json.loads(json.dumps(buckets))).recipe()
    routes, files = [Route(recipe, "aot/recipe.json"), plan.routes[-1]], folder_digests(plan.folder, "aot")
    replace(plan, routes=routes, files={**plan.files, **files}, report={**plan.report, "speedup": 3.0}).write_manifest()


@pytest.fixture
def foreign_package(tmp_path):
    """Its package is no package, so any attempt to load it fails."""
    module = nn.Linear(4, 2).eval().requires_grad_(False)
    plan = hotlap.load(module, X).save(tmp_path / "m.lap")
    (plan / "aot").mkdir()
    (plan / "aot" / "recipe.json").write_text("{}")
    (plan / "aot" / "bucket-0.pt2").write_text("another's machine code")
    with_package(plan)
    return module, plan


def test_anothers_machine_code_gives_way_to_the_export(foreign_package, tmp_path, caplog):
    module, plan = foreign_package
    for model in (hotlap.load(plan), hotlap.load(plan, module=module)):
        torch.testing.assert_close(model(X), module(X))
        assert model.calls["ort default"] == 1 and model.report["speedup"] is None
        assert read_plan(model.save(tmp_path / "copy.lap")).routes == read_plan(plan).routes
    assert "machine code" in caplog.text and "allow_code=True" in caplog.text
    with pytest.raises(InputError, match="cannot be built"):  # so it was opened
        hotlap.load(plan, allow_code=True)


@pytest.mark.slow
def test_nor_do_bench_compare_and_inspect_load_it(foreign_package):
    module, plan = foreign_package
    uses = [
        lambda **flag: hotlap.bench(plan, inferences=2, warmup_runs=0, **flag).notes,
        lambda **flag: hotlap.compare(module, plan, [X], **flag).notes,
        lambda **flag: hotlap.inspect(plan, profile=True, **flag)["notes"],
    ]
    for use in uses:
        assert "--allow-code" in " ".join(use())
        with pytest.raises(InputError, match="cannot be built"):
            use(allow_code=True)


@pytest.mark.parametrize("unlisted", ["aot/bucket-0.pt2", "source/program.pt2"])
def test_code_that_the_manifest_does_not_list_is_refused(foreign_package, unlisted):
    def edit(document):
        document["files"].pop(unlisted, None)
        document["extra"]["stand_ins"] += [unlisted] * unlisted.startswith("source")

    rewrite_manifest(foreign_package[1], edit)
    with pytest.raises(InputError, match="not its own"):
        hotlap.load(foreign_package[1])


def test_nor_can_code_borrow_a_trusted_digest_as_shared_weights(foreign_package):
    def edit(document):
        del document["files"]["aot/bucket-0.pt2"]
        document["shared"]["aot/bucket-0.pt2"] = {"digest": "0" * 64, "pieces": []}

    trust.record("0" * 64)
    rewrite_manifest(foreign_package[1], edit)
    with pytest.raises(InputError, match="not its own"):
        hotlap.load(foreign_package[1])


@pytest.mark.slow
@pytest.mark.skipif(bool(compilers.why_unavailable(torch.device("cpu"))), reason="needs a C++ compiler")
def test_ones_own_machine_code_loads_and_names_no_folder(tmp_path, cache, become_another_user):
    module = nn.Linear(4, 2).eval().requires_grad_(False)
    fast = hotlap.load(module, X)
    plan = fast.save(tmp_path / "m.lap")
    (plan / "aot").mkdir()
    make_files(fast._source, Options(compiler="aot", buckets=[[[2, 4]]]), [(X,)], plan / "aot")
    with_package(plan)
    assert_holds_none(plan, "/hotlap-")
    shutil.rmtree(cache)
    own = hotlap.load(plan)
    become_another_user()
    for model, recipe in ((own, "aot"), (hotlap.load(plan), "ort"), (hotlap.load(plan, allow_code=True), "aot")):
        torch.testing.assert_close(model(X), module(X))
        assert recipe in repr(model)


RAN = []


class Opened(dict):
    def __init__(self, *args):
        RAN.append("init")


class Listed(list):
    def __init__(self, *args):
        RAN.append("init")


@dataclasses.dataclass
class Closed:
    y: object

    def __del__(self):
        RAN.append("del")


@dataclasses.dataclass
class Scores:
    y: torch.Tensor


class Holder:
    def __init__(self, y):
        self.y = y


def naming(plan, kind, name):
    tree = {"kind": kind, "class": name, "record": False, "keys": ["y"], "children": [{"kind": "tensor"}]}
    rewrite_manifest(plan, lambda document: document["extra"]["interface"].update(result=tree))
    return hotlap.load(plan)(X)


def test_a_manifest_builds_only_plain_classes_and_imports_nothing(tmp_path, monkeypatch):
    plan = hotlap.load(nn.Linear(4, 2).eval(), X).save(tmp_path / "m.lap")
    for kind, cls in (("mapping", Opened), ("sequence", Listed), ("object", Closed), ("object", Holder)):
        result = naming(plan, kind, f"{__name__}:{cls.__name__}")
        assert type(result) is not cls and type(result).__name__ == cls.__name__
    assert not RAN and type(naming(plan, "object", f"{__name__}:Scores")) is Scores

    (tmp_path / "lazy").mkdir()
    hook = "import importlib\n__getattr__ = lambda name: importlib.import_module('lazy.' + name)"
    (tmp_path / "lazy" / "__init__.py").write_text(hook)
    (tmp_path / "lazy" / "script.py").write_text("class Out: pass")
    monkeypatch.syspath_prepend(tmp_path)
    __import__("lazy")
    try:
        for name in ("lazy.script:Out", "lazy:script.Out"):
            naming(plan, "object", name)
        assert "lazy.script" not in sys.modules
    finally:
        del sys.modules["lazy"]


def test_any_class_comes_back_for_the_maker_with_the_flag_or_with_the_module(tmp_path, become_another_user):
    class Holding(nn.Module):
        def forward(self, x):
            return Holder(x + 1)

    plan = hotlap.load(Holding().eval(), X).save(tmp_path / "m.lap")
    assert type(hotlap.load(plan)(X)) is Holder
    become_another_user()
    assert type(hotlap.load(plan)(X)) is not Holder
    assert type(hotlap.load(plan, allow_code=True)(X)) is type(hotlap.load(plan, module=Holding())(X)) is Holder


# The module


def other_code(module):
    module.forward = lambda x, ids, prompt: Shifted.forward(module, x.relu(), ids, prompt)


CHANGES = {
    "buffer": lambda module: module.mean[3:].add_(0.05),
    "attribute": lambda module: setattr(module, "temperature", 2.01),
    "ceiling": lambda module: setattr(module, "ceiling", 60.0),
    "special id": lambda module: setattr(module, "special", 4321),
    "size threshold": lambda module: setattr(module, "most_rows", 37),
    "hook": lambda module: module.layer.register_forward_hook(lambda layer, args, output: -output),
    "code": other_code,
    "arguments": lambda module: setattr(module, "forward", lambda x: x),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("made", ["released", "now", "elsewhere"])
def test_a_module_that_computes_something_else_is_refused(shifted, tmp_path, made, change):
    plan, module = RELEASED if made == "released" else shutil.copytree(shifted, tmp_path / "m.lap"), Shifted().eval()
    if made == "elsewhere":
        rewrite_manifest(plan, lambda document: document["extra"]["fingerprint"].update(environment="another"))
    CHANGES[change](module)
    with pytest.raises(InputError, match="does not compute what"):
        hotlap.load(plan, CALL if made != "released" else None, module=module)


@pytest.mark.parametrize("change", ["buffer", "attribute", "ceiling", "special id", "hook", "code", "size threshold"])
def test_nor_does_it_get_the_old_answers_when_the_text_is_unknown(shifted, change):
    module, call = Shifted().eval(), (X.repeat(20, 1) * 99, torch.arange(40), WORDS)
    CHANGES[change](module)
    if change == "size threshold":  # no run with other text shows it
        assert_same(hotlap.load(shifted, module=module)(*call), module(*call))
    else:
        with pytest.raises(InputError, match="does not compute what"):
            hotlap.load(shifted, module=module)


@pytest.mark.parametrize("made", ["released", "now", "elsewhere"])
def test_the_same_module_is_taken_whatever_else_differs(shifted, tmp_path, made):
    plan, module = RELEASED if made == "released" else shutil.copytree(shifted, tmp_path / "m.lap"), Shifted()
    if made == "elsewhere":
        other = dict.fromkeys(("environment", "operations", "code"), "another")
        rewrite_manifest(plan, lambda document: document["extra"]["fingerprint"].update(other))
    module.mean = module.mean.nextafter(torch.ones(4))  # as another CPU may round it
    module.loaded_from, module.started = "/another/folder", 1234.5
    if made != "now":  # with the text at hand, even other code can be compared
        module.register_forward_pre_hook(lambda *_: None)
    model = hotlap.load(plan, CALL if made == "elsewhere" else None, module=module)
    assert_same(model(*CALL), module(*CALL))
    assert model.calls["ort default"] == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_change_inside_torchscript_is_seen(tmp_path):
    def scripted(slope):
        return torch.jit.script(nn.LeakyReLU(slope).eval())

    plan = hotlap.load(scripted(0.1), X).save(tmp_path / "m.lap")
    assert "ort default" in repr(hotlap.load(plan, module=scripted(0.1)))
    with pytest.raises(InputError, match="does not compute what"):
        hotlap.load(plan, module=scripted(0.3))


def test_a_cache_that_has_grown_is_no_change(tmp_path):
    class Cached(nn.Module):
        table = torch.zeros(0)

        def forward(self, x):
            if len(self.table) < 2:
                self.table = torch.arange(8.0).sin()
            return x + self.table[:4]

    module = Cached().eval()
    plan = hotlap.load(module, X).save(tmp_path / "m.lap")
    module.table = torch.arange(64.0).sin()
    assert "ort default" in repr(hotlap.load(plan, module=module))


@pytest.mark.slow
def test_the_same_module_in_another_process(shifted):
    script = """
        import sys, hotlap
        from pytorch.stored_modules import Shifted
        print(hotlap.load(sys.argv[1], module=Shifted()))"""
    assert "ort default" in python(script, shifted)


# One way of opening


@pytest.fixture
def linear(tmp_path):
    module = nn.Linear(4, 2).eval().requires_grad_(False)
    return module, read_plan(hotlap.load(module, X).save(tmp_path / "m.lap"))


def test_without_its_provider_it_runs_on_the_cpu(linear):
    module, plan = linear
    on_npu = Recipe("qnn on npu:0", "providers", "npu:0", options={"provider": "qnn", "options": {}, "made_on": {}})
    replace(plan, routes=[replace(plan.routes[0], recipe=on_npu), plan.routes[-1]]).write_manifest()
    for given in (None, module):
        model = hotlap.load(plan.folder, module=given)
        torch.testing.assert_close(model(X), module(X))
        assert (model.report["device"], model.report["fallbacks"][0]["provider"]) == ("cpu", "qnn")
        assert hotlap.load(plan.folder, module=given, device="cpu").report["device"] == "cpu"
        with pytest.raises(DeviceError):
            hotlap.load(plan.folder, module=given, device="npu")


def test_a_plan_with_both_kinds_of_route_is_rechecked_after_an_upgrade(linear, tmp_path):
    module, plan = linear
    shutil.copytree(hotlap.load(nn.Linear(4, 2).eval(), X).save(tmp_path / "other.lap") / "source", plan.folder / "bad")
    np.savez(plan.folder / "probes.npz", **{"0.0": X.numpy()})
    wrong = replace(plan.routes[0], model="bad/model.onnx")
    replace(
        plan,
        routes=[wrong, replace(plan.routes[-1], recipe=Options(channels_last=True).recipe()), plan.routes[-1]],
        files={name: digest for name, digest in folder_digests(plan.folder, ".").items() if name != "plan.json"},
        probes={"tolerance": 0.01, "kinds": {}, "errors": [0.0, None]},
        machine={**plan.machine, "runtimes": {**plan.machine["runtimes"], "onnxruntime": "1.23.0"}},
    ).write_manifest()
    model = hotlap.load(plan.folder, module=module)
    torch.testing.assert_close(model(X), module(X))
    assert "channels last" in repr(model) and "onnxruntime 1.23.0" in model.report["notes"][-1]


def test_a_winner_that_needs_the_module_is_not_claimed_without_it(linear, tmp_path):
    module, plan = linear
    routes = [replace(plan.routes[-1], recipe=Options(channels_last=True).recipe()), plan.routes[-1]]
    replace(plan, routes=routes, report={**plan.report, "speedup": 2.0}).write_manifest()
    alone = hotlap.load(plan.folder)
    assert alone.report["speedup"] is alone.report["error"] is None
    again = hotlap.load(alone.save(tmp_path / "again.lap"), module=module)
    assert again.report["speedup"] == 2 and "channels last" in repr(again)

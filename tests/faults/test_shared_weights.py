"""Plans whose routes take their weights from the plan's other files."""

import json
import pickle
import shutil
import tempfile

import numpy as np
import onnx
import pytest
import toy
from faults.made import posix_only, python, rewrite_manifest

import hotlap
from hotlap.backends.onnxruntime import BASELINE
from hotlap.errors import InputError
from hotlap.model.onnx_file import read_onnx
from hotlap.plans.export.folder import export_plan
from hotlap.plans.plan import Plan, read_plan, this_machine
from hotlap.plans.route import Route
from hotlap.rewrites.rewriter import Rewriter
from hotlap.system.files import folder_digests

SOURCE = "source/model.onnx"
CLEAN, POINTWISE = [{"name": "clean"}], [{"name": "clean"}, {"name": "pointwise"}]
FEEDS = [{"x": toy.normal(rows, 128)} for rows in (1, 2, 3)]  # one for each route
W1, W2 = toy.normal(128, 512, scale=0.1), toy.normal(512, 128, scale=0.1)


def write_source(path, storage="raw"):
    """The rewrites fold the last matrix's scale into it, so the routes have a weight that the source lacks."""
    text = """(float[n, 128] x) => (float[n, 128] y) {
        a = MatMul(x, w1) b = Add(a, bias) h = Relu(b) c = MatMul(h, w2)
        scaled = Mul(w3, half) y = MatMul(c, scaled) }"""
    weights = {"w1": W1, "bias": toy.normal(512), "w2": W2, "w3": toy.normal(128, 128), "half": np.float32(0.5)}
    proto = onnx.load(toy.write(path, text, **weights))
    for tensor in proto.graph.initializer if storage == "floats" else ():
        tensor.float_data.extend(np.frombuffer(tensor.raw_data, np.float32).tolist())
        tensor.ClearField("raw_data")
    onnx.save(proto, path, save_as_external_data=storage == "external", all_tensors_to_one_file=False)
    return path


def write_plan(folder, recipe=BASELINE, storage="raw"):
    (folder / "draft" / "source").mkdir(parents=True)
    signature = read_onnx(write_source(folder / "draft" / SOURCE, storage)).signature
    rewriter = Rewriter(folder / "draft", SOURCE, signature, FEEDS, generated=False)
    routes = [
        Route(recipe.varied(str(rows), {}), rewriter.make(each), longest={"x": [rows, None]})
        for rows, each in enumerate((POINTWISE, CLEAN), 1)
    ]
    routes.append(Route(BASELINE, SOURCE))
    files = {}
    for route in routes:
        files |= folder_digests(folder / "draft", route.model.partition("/")[0])
    draft = Plan(folder / "draft", signature, routes, files=files, machine=this_machine(), report={"device": "cpu"})
    draft.copy_to(folder / "m.lap", link=True, weights_once=True)
    shutil.rmtree(folder / "draft")
    return folder / "m.lap"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return write_plan(tmp_path_factory.mktemp("shared"))


@pytest.fixture
def plan(made, tmp_path):
    return shutil.copytree(made, tmp_path / "m.lap")


@pytest.fixture
def temp(tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    return tmp_path / "temp"


def error(run, feeds=FEEDS):
    def expected(x):
        return np.maximum(x @ W1 + toy.normal(512), 0) @ W2 @ toy.normal(128, 128) / 2

    return toy.error([[expected(feed["x"])] for feed in feeds], [run(None, feed) for feed in feeds])


def each_route_is_right(model):
    return error(model.run) < 1e-5 and list(model.calls.values()) == [1, 1, 1]


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def first_pieces(document):
    return next(iter(document["shared"].values()))["pieces"]


@pytest.mark.parametrize(
    ("recipe", "storage"), [(BASELINE, "raw"), (BASELINE, "floats"), (BASELINE, "external"), (toy.OPENVINO, "raw")]
)
def test_each_weight_is_stored_once(tmp_path, recipe, storage):
    plan = write_plan(tmp_path, recipe, storage)
    folded = 128 * 128 * 4
    assert folded < size(plan) - size(plan / "source") < 1.5 * folded
    assert each_route_is_right(hotlap.load(plan))


def test_openvinos_own_format_likewise(tmp_path):
    import openvino as ov

    (tmp_path / "draft" / "source").mkdir(parents=True)
    source = write_source(tmp_path / "draft" / SOURCE)
    ov.save_model(ov.Core().read_model(source), tmp_path / "draft" / "ir" / "model.xml", compress_to_fp16=False)
    routes = [Route(toy.OPENVINO, "ir/model.xml"), Route(BASELINE, SOURCE)]
    files = folder_digests(tmp_path / "draft", ".")
    draft = Plan(tmp_path / "draft", read_onnx(source).signature, routes, files=files, machine=this_machine())
    plan = draft.copy_to(tmp_path / "m.lap", weights_once=True).folder
    model = hotlap.load(plan)
    assert size(plan) < 1.1 * size(plan / "source")
    assert error(model.run) < 1e-5 and model.calls[toy.OPENVINO.name] == 3


@posix_only
@pytest.mark.parametrize("fate", ["removed", "replaced"])
def test_it_outlives_its_folder_and_is_saved_and_pickled_as_small(plan, made, tmp_path, temp, fate):
    model = hotlap.load(plan)
    if fate == "removed":
        shutil.rmtree(plan)
    else:
        hotlap.load(toy.mlp(tmp_path / "other.onnx")).save(plan)
    assert each_route_is_right(model) and not list(temp.iterdir())
    saved, pickled = model.save(tmp_path / "saved.lap"), pickle.dumps(model)
    assert size(saved) == size(made) and len(pickled) < 1.01 * size(made)
    assert each_route_is_right(hotlap.load(saved)) and each_route_is_right(pickle.loads(pickled))


@posix_only
def test_a_forked_child_builds_every_route_without_onnx(plan):
    script = """
        import os, shutil, sys, numpy as np, hotlap
        sys.modules["onnx"] = None
        model, x = hotlap.load(sys.argv[1]), np.ones((3, 128), np.float32)
        shutil.rmtree(sys.argv[1])
        if not (pid := os.fork()):
            first, second, source = (model(x[:rows])[0] for rows in (1, 2, 3))
            print(np.allclose([first, second], source, atol=1e-3), *model.calls.values(), flush=True)
            os._exit(0)
        os.waitpid(pid, 0)"""
    assert python(script, plan) == "True 1 1 1"


def test_export_and_inspect_get_whole_files(plan, tmp_path):
    import onnxruntime

    exported = export_plan(plan, tmp_path / "out")
    assert sorted(file.name for file in exported.files) == ["model.data", "model.onnx", "settings.json"]
    assert error(onnxruntime.InferenceSession(tmp_path / "out" / "model.onnx").run, FEEDS[:1]) < 1e-5
    assert "Conv" in json.dumps(hotlap.inspect(plan, samples=FEEDS[:1], profile=True)["profile"])


@pytest.mark.parametrize("holder", ["source", "weights"])
def test_a_file_that_holds_pieces_is_named_when_it_is_damaged(plan, holder):
    file, model = max((plan / holder).iterdir(), key=lambda file: file.stat().st_size), hotlap.load(plan)
    name, content = f"{holder}/{file.name}", np.fromfile(file, np.uint8)
    content[len(content) // 2] ^= 1
    content.tofile(file)
    for use in (lambda: hotlap.load(plan), lambda: model.run(None, FEEDS[1])):
        with pytest.raises(InputError, match=f"{name} has changed"):
            use()
    assert error(model.run, FEEDS[:1]) < 1e-5  # it was built before
    content[:1000].tofile(file)
    with pytest.raises(InputError, match=f"{name}, which may be cut off"):
        hotlap.load(plan)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offset": -1}, "outside"),
        ({"offset": 1 << 70}, "outside"),
        ({"length": 0}, "outside"),
        ({"length": 1 << 50}, "outside"),
        ({"length": "all"}, "length cannot be"),
        ({"file": "../m.lap/" + SOURCE}, "not one of its stored files"),
        ({"file": "plan.json"}, "not one of its stored files"),
        *(({"transpose": shape}, "no matrix") for shape in ([], [0, 0], [-128, -512], [7, 9], [128, 512, 1])),
        ({"offset": 1}, "not what its pieces make"),
        ({"transpose": [256, 256]}, "not what its pieces make"),
    ],
    ids=str,
)
def test_a_wrong_piece_is_refused(plan, change, message):
    def edit(document):
        next(piece for piece in first_pieces(document) if piece["file"] == SOURCE).update(change)

    rewrite_manifest(plan, edit)
    with pytest.raises(InputError, match=message):
        hotlap.load(plan)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda it: first_pieces(it)[0].update(file=next(iter(it["shared"]))), "not one of its stored files"),
        (lambda it: first_pieces(it).extend(first_pieces(it) * 1000), "times the plan's size"),
        (lambda it: it["shared"].update({SOURCE: {"digest": "", "pieces": []}}), "both stored and"),
        (lambda it: it["shared"].update({"../planted": {"digest": "", "pieces": []}}), "not its own"),
        (lambda it: it.pop("shared"), r"not its own.*model\.data"),
    ],
    ids=["cycle", "huge", "twice", "outside", "none"],
)
def test_a_wrong_list_is_refused_before_anything_is_written(plan, monkeypatch, edit, message):
    rewrite_manifest(plan, edit)
    monkeypatch.setattr(tempfile, "mkdtemp", lambda **_: pytest.fail("It made a temporary folder."))
    with pytest.raises(InputError, match=message):
        hotlap.load(plan)


@posix_only
def test_no_room_to_put_the_weights_together(plan, temp):
    import resource

    model, limits = hotlap.load(plan), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        for use in (lambda: hotlap.load(plan), lambda: model.run(None, FEEDS[1])):
            with pytest.raises(hotlap.HotlapError, match=r"temporary folder.*TMPDIR"):
                use()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(temp.iterdir()) and error(model.run) < 1e-5
    temp.rmdir()
    with pytest.raises(hotlap.HotlapError, match=r"temporary folder.*TMPDIR"):
        hotlap.load(plan)


def test_a_plan_comes_back_from_a_target_without_its_source(plan, tmp_path):
    shutil.rmtree(plan / "source")
    read_onnx(write_source(tmp_path / "mine.onnx")).copy_to(plan / "source")
    assert each_route_is_right(hotlap.load(read_plan(plan).copy_to(tmp_path / "kept.lap").folder))

"""Plans that were cut off, edited, or written by something else."""

import base64
import functools
import itertools
import json
import operator
import os
import pickle
import shutil
from dataclasses import replace

import onnx
import pytest
import toy
from faults.made import LONG, is_right, posix_only, rewrite_manifest

import hotlap
from hotlap.backends.onnxruntime import BASELINE
from hotlap.backends.providers.stored import check_options
from hotlap.backends.providers.table import PROVIDERS
from hotlap.backends.recipe import Recipe
from hotlap.errors import InputError
from hotlap.model.onnx_file import read_onnx
from hotlap.plans.export.folder import export_plan
from hotlap.plans.plan import Plan, read_plan, this_machine
from hotlap.plans.route import Route
from hotlap.system.files import file_digest, folder_digests

MISSING = object()


def places(value, path=()):
    """The path of every value in a document; of a long list, only the first items'."""
    items = value.items() if isinstance(value, dict) else enumerate(value[:3]) if isinstance(value, list) else ()
    for key, item in items:
        yield (*path, key), item
        yield from places(item, (*path, key))


def put(document, path, value):
    parent = functools.reduce(operator.getitem, path[:-1], document)
    if value is MISSING:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value


def mutations(plan, wanted):
    """Leave each wanted field of the manifest out, then give it each other type."""
    original = (plan / "plan.json").read_text()
    for path, old in places(json.loads(original)):
        for new in (MISSING, None, True, 7, 0.5, "text", [[]], {"key": {}}):
            if path != ("checksum",) and wanted(path) and type(new) is not type(old):
                (plan / "plan.json").write_text(original)
                rewrite_manifest(plan, functools.partial(put, path=path, value=new))
                yield path, new


def test_any_field_missing_or_of_another_type_is_refused_or_harmless(plan):
    rewrite_manifest(plan, lambda document: document["machine"].update(cpu="Another, so that the probes are used"))
    repeats, refused, accepted = (("routes", 1), ("machine", "features"), ("machine", "runtimes")), [], []
    for path, new in mutations(plan, lambda path: path[:2] not in repeats or len(path) == 2):
        try:
            assert is_right(hotlap.load(plan)), (path, new)
            accepted.append(path)
        except hotlap.HotlapError:
            refused.append(path)
    assert len(refused) > len(accepted) > 0
    # A limit that is dropped would let a lossy route take calls that it was never checked on.
    assert not [path for path in accepted if path[0] == "routes" and len(path) == 3]


@pytest.mark.slow
def test_any_field_of_a_modules_plan_likewise(tmp_path):
    torch = pytest.importorskip("torch")
    module, x = torch.nn.Linear(4, 2).eval(), torch.ones(3, 4)
    plan, escaped = hotlap.load(module, x).save(tmp_path / "m.lap"), []
    for path, new in mutations(plan, lambda path: path[0] == "extra" or path[:4] == ("routes", 1, "recipe", "options")):
        try:
            assert torch.allclose(hotlap.load(plan)(x), module(x), atol=1e-6)
        except hotlap.HotlapError:
            continue
        except Exception as error:
            escaped.append((path, new, error))
    assert not escaped


@pytest.mark.parametrize(
    "content", [b"", b"[" * 100_000, b"\xff\xfe\x00", b"[]", b'{"format": "hotlap-plan"}'], ids=len
)
def test_a_manifest_that_is_no_manifest(plan, content):
    model = hotlap.load(plan)
    (plan / "plan.json").write_bytes(content)
    with pytest.raises(InputError, match=r"plan\.json"):
        hotlap.load(plan)
    with pytest.raises(InputError, match="no readable list of its files"):
        model.save(plan)


@pytest.mark.parametrize("name", ["model-1/model.onnx", "model-1/model.data", "source/model.onnx"])
def test_a_file_that_is_cut_off_or_gone_is_named(plan, tmp_path, name):
    (plan / name).write_bytes((plan / name).read_bytes()[:-1])
    for use in (is_right, lambda model: model.save(tmp_path / "copy.lap")):
        with pytest.raises(InputError, match=f"{name} has changed"):
            use(hotlap.load(plan))
    (plan / name).unlink()
    with pytest.raises(InputError, match=f"{name} is missing"):
        hotlap.load(plan)


def test_a_model_that_no_runtime_can_read(plan_on_each_backend):
    (plan_on_each_backend / "model-1" / "model.onnx").write_bytes(b"location, but no graph")
    relist(plan_on_each_backend)
    with pytest.raises(InputError, match=r"cannot (load|be built)"):
        hotlap.load(plan_on_each_backend)


def relist(plan):
    files = {name: digest for name, digest in folder_digests(plan, ".").items() if name != "plan.json"}
    rewrite_manifest(plan, lambda document: document.update(files=files))


@pytest.mark.parametrize("name", ["../m.onnx", "{}/m.onnx", "source/../../m.onnx", "..\\m.onnx", "C:m", "a\0b", ""])
def test_a_name_outside_the_folder(plan, tmp_path, name):
    toy.mlp(tmp_path / "m.onnx")
    name = name.format(tmp_path)
    rewrite_manifest(
        plan, lambda document: (document["files"].update({name: ""}), document["routes"][0].update(model=name))
    )
    with pytest.raises(InputError, match="not its own"):
        hotlap.load(plan)


@posix_only
@pytest.mark.parametrize("name", ["source", "model-1/model.data", "plan.json"])
def test_a_link_out_of_the_folder(plan, tmp_path, name):
    (tmp_path / "current").symlink_to(plan)
    assert is_right(hotlap.load(tmp_path / "current"))
    (plan / name).symlink_to((plan / name).rename(tmp_path / "outside"))
    with pytest.raises(InputError, match="link out of it"):
        hotlap.load(plan)


def as_snapshot(plan, repository, shared=False):
    """As huggingface_hub lays it out: links to the repository's blobs, which may be links into a shared store."""
    snapshot = repository / "snapshots" / "0a1b" / "plans" / "m.lap"
    for file in [file for file in plan.rglob("*") if file.is_file()]:
        digest = file_digest(file)
        chain = [snapshot / file.relative_to(plan), repository / "blobs" / digest]
        chain += [repository.parent / "blobs" / digest[:2] / digest] * shared
        for place in chain:
            place.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, chain[-1])
        for link, target in itertools.pairwise(chain):
            link.symlink_to(os.path.relpath(target, link.parent))
    return snapshot


@posix_only
@pytest.mark.parametrize("shared", [False, True])
def test_a_plan_in_a_hugging_face_snapshot(plan_on_each_backend, tmp_path, shared):
    snapshot = as_snapshot(plan_on_each_backend, tmp_path / "hub" / "models--owner--name", shared)
    model = hotlap.load(snapshot)
    assert is_right(model) and is_right(hotlap.load(model.save(tmp_path / "copy.lap")))
    assert hotlap.inspect(snapshot)["parameters"] and export_plan(snapshot, tmp_path / "out")


@posix_only
@pytest.mark.parametrize("link", ["file", "blob", "blobs"])
def test_a_snapshot_reaches_only_its_own_blobs(plan, tmp_path, link):
    repository, other = tmp_path / "hub" / "models--owner--name", tmp_path / "hub" / "models--owner--private"
    snapshot = as_snapshot(plan, repository)
    file = snapshot / "source" / "model.onnx"
    name = file.resolve().name
    shutil.copytree(repository / "blobs", other / "blobs")
    place = {"file": file, "blob": repository / "blobs" / name, "blobs": repository / "blobs"}[link]
    shutil.rmtree(place) if link == "blobs" else place.unlink()
    place.symlink_to(other / "blobs" / ("" if link == "blobs" else name))
    with pytest.raises(InputError, match="link out of it"):
        hotlap.load(snapshot)


@posix_only
def test_copying_over_a_plan_in_use_changes_no_answer(tmp_path):
    feed = toy.sentences(2)
    for recipe in (BASELINE, toy.OPENVINO):
        folder = tmp_path / recipe.backend
        (folder / "source").mkdir(parents=True)
        path = toy.first_token(folder / "source" / "model.onnx", 64)
        expected, signature = toy.reference(path, [feed]), read_onnx(path).signature
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.data")
        routes, files = [Route(recipe, "source/model.onnx")], folder_digests(folder, "source")
        Plan(folder, signature, routes, files=files, machine=this_machine()).write_manifest()
        model, weights = hotlap.load(folder), path.with_name("model.data")
        weights.write_bytes(bytes(weights.stat().st_size))
        assert toy.error(expected, [model.run(None, feed)]) < 1e-4


def test_a_pickle_names_no_file_outside_its_plan(plan, tmp_path):
    unpack, (files, keywords) = hotlap.load(plan).__reduce__()
    with pytest.raises(InputError, match="not its own"):
        unpack({**files, str(tmp_path / "planted"): b""}, keywords)
    assert not (tmp_path / "planted").exists()


@pytest.mark.parametrize("loss", ["probes", "provider"])
def test_a_lost_winner_is_not_claimed_and_is_saved_all_the_same(plan, tmp_path, loss):
    figures = {"speedup": 3.0, "speedup_interval": [2.9, 3.1], "error": 0.004, "rounds_ms": {"winner": [1.0]}}

    def edit(document):
        document["report"].update(figures, tolerance=0.01, winner={"recipe": "fast", "speedup": 3.0})
        recipe = document["routes"][0]["recipe"]
        if loss == "probes":
            document["machine"]["cpu"], document["probes"]["errors"][0] = "Another", None
        else:
            recipe.update(
                backend="providers", device="npu:0", options={"provider": "qnn", "options": {}, "made_on": {}}
            )

    rewrite_manifest(plan, edit)
    model, whole = hotlap.load(plan), read_plan(plan)
    report = model.report
    assert is_right(model) and report["tolerance"] == 0.01 and not any(report.get(key) for key in figures)
    assert (report["winner"]["recipe"], report["winner"]["speedup"]) == ("ort default, 1 thread", None)
    for number, each in enumerate((model, pickle.loads(pickle.dumps(model)))):
        saved = read_plan(each.save(tmp_path / f"{number}.lap"))
        assert replace(saved, folder=plan) == whole


def test_only_the_runtimes_that_a_plan_uses_are_compared(plan):
    for runtime, elsewhere in (("openvino", False), ("onnxruntime", True)):
        rewrite_manifest(plan, functools.partial(put, path=("machine", "runtimes", runtime), value="0.1"))
        assert hotlap.load(plan).report.get("tuned_elsewhere", False) is elsewhere


def test_a_stored_report_quotes_no_value_or_folder(plan, tmp_path, cache):
    reasons = [
        "Gather: indices element out of data bounds, idx=73519 must be within the inclusive range [-50,49]",
        "expected tensor([[0.73519, -1.2],\n [3., 4.]]) to be sorted",
        f"Load model from {cache}/studies/73519/model-1/model.onnx failed",
    ]
    trials = [{"recipe": "a", "reason": reason} for reason in reasons]
    replace(read_plan(plan), report={"trials": trials, "notes": reasons}).write_manifest()
    text = (plan / "plan.json").read_text()
    assert "73519" not in text and str(tmp_path) not in text
    assert all(words in text for words in ("out of data bounds", "to be sorted", "model.onnx failed"))


@pytest.mark.parametrize("location", ["../../outside.data", "{}/outside.data", "unlisted.data"])
@pytest.mark.parametrize("holder", ["initializer", "subgraph", "context"])
def test_a_graph_that_names_a_file_outside_the_plan(plan, tmp_path, location, holder):
    path, location = plan / "model-1" / "model.onnx", location.format(tmp_path)
    proto = onnx.load(path, load_external_data=False)
    tensor = next(tensor for tensor in proto.graph.initializer if tensor.external_data)
    if holder == "subgraph":
        constant = onnx.helper.make_node("Constant", [], ["c"], value=tensor)
        branch = onnx.helper.make_graph([constant], "branch", [], [])
        proto.graph.node.append(onnx.helper.make_node("If", ["flag"], ["z"], then_branch=branch))
        tensor = proto.graph.node[-1].attribute[0].g.node[0].attribute[0].t
    if holder == "context":
        proto.graph.node.append(onnx.helper.make_node("EPContext", [], [], embed_mode=0, ep_cache_context=location))
    else:
        tensor.external_data[0].value = location
    path.write_bytes(proto.SerializeToString())
    relist(plan)
    for copy in (tmp_path / "outside.data", path.with_name("unlisted.data")):
        shutil.copyfile(path.with_name("model.data"), copy)
    for use in (hotlap.load, lambda plan: export_plan(plan, tmp_path / "out")):
        with pytest.raises(InputError, match=r"not its own.*\.data"):
            use(plan)


def test_openvino_weights_must_be_listed(plan):
    (plan / "model-1" / "model.xml").write_text("<net/>")
    relist(plan)
    rewrite_manifest(plan, lambda document: document["routes"][0].update(model="model-1/model.xml"))
    with pytest.raises(InputError, match=r"not its own.*model\.bin"):
        hotlap.load(plan)


def test_an_option_that_names_a_folder_needs_the_callers_word(tmp_path):
    where = {"device": "cpu", "provider": "openvino-native"}
    options = {"CACHE_DIR": str(tmp_path / "compiled")}
    plan = hotlap.load(toy.mlp(tmp_path / "m.onnx"), **where).save(tmp_path / "m.lap")
    rewrite_manifest(plan, lambda document: document["routes"][0]["recipe"]["options"].update(options=options))
    with pytest.raises(InputError, match="--option CACHE_DIR="):
        hotlap.load(plan)
    assert not (tmp_path / "compiled").exists()
    assert is_right(hotlap.load(plan, **where, options=options), [LONG])
    assert read_plan(plan).routes[0].recipe.options["options"] == options


@pytest.mark.parametrize(
    "settings",
    [
        *({"options": {key: "1"}} for key in ("backend_path", "trt_extra_plugin_lib_paths", "op_packages", "xclbin")),
        *({"options": {key: "1"}} for key in ("gpu_external_alloc", "user_compute_stream", "ModelCacheDirectory")),
        *({"options": {key: "1"}} for key in ("load_config", "ep.context_enable", "cacheDir", "webgpuDevice")),
        *({"options": {"unheard_of": value}} for value in ("/tmp/x", "..\\x", "libx.so.1")),
        {"files": {"backend_path": ["libx.so", base64.b64encode(b"code").decode()]}},
    ],
    ids=str,
)
def test_options_that_reach_outside(tmp_path, settings):
    with pytest.raises(InputError, match="only you"):
        check_options(tmp_path, Recipe("test", "providers", options={"provider": "qnn", **settings}), given=())


def test_no_option_that_hotlap_tries_is_taken_for_one(tmp_path):
    recipe = Recipe("test", "providers")
    tried = [dict(variant.options) for provider in PROVIDERS for variant in provider.variants]
    usual = {"trt_profile_min_shapes": "a/b:1x3", "do_copy_in_default_stream": "1", "num_streams": "2"}
    for options in (*tried, usual):
        assert check_options(tmp_path, replace(recipe, options={"provider": "any", "options": options}), ()) is None

"""Tree ensembles against ONNX Runtime, from random trees to the converters' own files."""

import warnings
from functools import partial
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
import toy
from native import forests, guarded
from onnx.helper import make_node

import hotlap
from hotlap.backends.onnxruntime import BASELINE
from hotlap.model.onnx_file import read_onnx
from hotlap.native.frontend import compiling
from hotlap.native.frontend.trees import read_ensemble
from hotlap.native.kernels import trees as kernels
from hotlap.native.program import StoredProgram, write_program
from hotlap.native.runner import NativeModel
from hotlap.native.views import Unsupported
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route
from hotlap.rewrites.job import Job
from hotlap.rewrites.rewriter import Rewriter

REGRESSOR, CLASSIFIER, ML = "TreeEnsembleRegressor", "TreeEnsembleClassifier", "ai.onnx.ml"


def on_one_thread(path, feeds):
    """On more, the order of its sums depends on their number."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(str(path), options)
    return [session.run(None, feed) for feed in feeds]


def assert_same(actual, expected, within=0.0):
    for given, wanted in zip(actual, expected, strict=True):
        assert given is not None, "the call was handed on"
        for got, want in zip(given, wanted, strict=True):
            assert type(got) is type(want)
            if isinstance(want, list):
                assert [[(type(k), k, type(v)) for k, v in row.items()] for row in got] == [
                    [(type(k), k, type(v)) for k, v in row.items()] for row in want
                ]
                got, want = (np.array([list(row.values()) for row in each]) for each in (got, want))
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            if within and want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, rtol=within, atol=within)
            else:
                np.testing.assert_array_equal(got, want)


def check(bench, path, feeds, within=0.0, left=()):
    """Returns the kernels that the first and last calls ran."""
    expected, used = on_one_thread(path, feeds), set()
    for part in (slice(1), slice(1, None)):
        assert_same(bench.run(path, feeds[part], keeps_all=False), expected[part], within)
        assert set(bench.left) == set(left)
        used |= set(bench.labels)
    return used


def calls(rng, features, values, counts=(1, 3, 70, 777)):
    return [{"x": forests.rows(rng, count, features, values)} for count in counts]


def leaf_for(rng, targets):
    return {target: forests.weight(rng) for target in targets}


def small(rng, leaf, count=7, modes=("LEQ",), leaves=9):
    values = forests.thresholds(rng, 20)
    return [forests.grow(rng, leaves, 3, values, modes, leaf) for _ in range(count)], calls(rng, 3, values)


def test_regressors_take_the_same_branches(everywhere):
    used = set()
    for number, rng in enumerate(everywhere.cases(12)):
        dtype, features = "float64" if number % 4 == 3 else "float32", int(rng.integers(1, 7))
        values, targets = forests.thresholds(rng, rng.choice([5, 2000]), dtype), int(rng.choice([1, 1, 3, 19]))
        modes, is_dense = forests.MODES if number % 2 == 0 else rng.choice(forests.MODES, 2), rng.random() < 0.5
        trees = []
        for at in range(targets + rng.integers(40)):
            own = range(targets) if is_dense else [at % targets]
            leaves = 300 if (number, at) == (5, 0) else rng.choice([1, 2, 31, 70, 256], p=[0.1, 0.3, 0.4, 0.15, 0.05])
            trees.append(forests.grow(rng, leaves, features, values, modes, partial(leaf_for, rng, own)))
        settings = {"n_targets": targets, "aggregate_function": ["SUM", "MIN", "AVERAGE", "MAX", "SUM"][number % 5]}
        settings |= {"base_values": [forests.weight(rng) for _ in range(targets)]} if number % 3 else {}
        attributes = forests.listed_together(trees, "target", dtype)
        path = forests.write(everywhere.folder / "m.onnx", REGRESSOR, features, dtype, **attributes, **settings)
        counts = (1, 3, 70, 4100 if number == 2 else 1500)
        used |= check(everywhere, path, calls(rng, features, values, counts))
    assert used >= {"trees, walked", "trees, scanned"}


def test_a_feature_with_more_thresholds_than_a_byte_counts(everywhere):
    rng = np.random.default_rng(0)
    values = forests.thresholds(rng, 3000)
    trees = [forests.grow(rng, 16, 1, values, ["LEQ"], lambda: {0: forests.weight(rng)}) for _ in range(150)]
    path = forests.write(
        everywhere.folder / "m.onnx", REGRESSOR, 1, n_targets=1, **forests.listed_together(trees, "target")
    )
    assert "trees, scanned" in check(everywhere, path, calls(rng, 1, values, (1, 100, 3000)))


@pytest.mark.parametrize("method", ["walk", "scan", "sweep"])
@pytest.mark.parametrize("features", [1, 15, 40, 80])
def test_each_method_at_any_size(here, monkeypatch, method, features):
    """Not only where it is the quickest."""
    if method == "sweep" and "512" not in here.instructions:
        pytest.skip("It needs AVX-512")
    monkeypatch.setattr(kernels, "_cycles", lambda layout, way, _: way is not getattr(layout, method))
    rng = np.random.default_rng(features)
    values, own = forests.thresholds(rng, 400), range(features % 2 + 1)
    leaf = partial(leaf_for, rng, own)
    trees = [forests.grow(rng, n, features, values, forests.MODES, leaf) for n in (256, *rng.integers(1, 70, 36))]
    attributes = forests.listed_together(trees, "target")
    path = forests.write(here.folder / "m.onnx", REGRESSOR, features, n_targets=len(own), **attributes)
    used = check(here, path, calls(rng, features, values))
    assert {label[7:9] for label in used if label.startswith("trees, ")} == {method[:2]}


@pytest.mark.parametrize(("count", "leaves"), [(2100, 3), (5, 1)], ids=["more than are walked together", "no branches"])
def test_extreme_ensembles(everywhere, count, leaves):
    rng = np.random.default_rng(0)
    trees, feeds = small(rng, lambda: {0: rng.standard_normal()}, count=count, leaves=leaves)
    attributes = forests.listed_together(trees, "target")
    check(everywhere, forests.write(everywhere.folder / "m.onnx", REGRESSOR, 3, n_targets=1, **attributes), feeds)


def test_the_newer_operator(everywhere):
    for number, rng in enumerate(everywhere.cases(6)):
        dtype, targets = "float64" if number == 1 else "float32", [1, 4, 3][number % 3]
        values = np.arange(0, 31, 1.5 if number % 2 else 1, dtype)
        leaf = lambda rng=rng, targets=targets: {int(rng.integers(targets)): forests.weight(rng)}  # noqa: E731
        trees = [forests.grow(rng, rng.integers(2, 12), 4, values, forests.MODES, leaf) for _ in range(9)]
        settings = {"n_targets": targets, "aggregate_function": [2, 1, 0, 3, 1, 1][number]}
        settings["post_transform"] = transform = [2, 0, 0, 0, 1, 2][number]
        attributes = forests.listed_apart(trees, dtype)
        path = forests.write(everywhere.folder / "m.onnx", "TreeEnsemble", 4, dtype, **attributes, **settings)
        check(everywhere, path, calls(rng, 4, values), 1e-6 * bool(transform))


def test_a_fraction_is_handed_on_where_runtimes_differ_on_a_set(here):
    trees = [("MEMBER", 1, [3.0, 40.0, -2.0], 1, {0: 1.0}, {0: 2.0})]
    path = forests.write(
        here.folder / "m.onnx", "TreeEnsemble", 2, n_targets=1, **forests.listed_apart(trees, "float32")
    )
    x = np.array([[0.5, value] for value in (3, 4, 40, -2, np.nan, np.inf, -3e9)], np.float32)
    check(here, path, [{"x": x[:1]}, {"x": x}])
    assert here.run(path, [{"x": x + 0.5}]) == [None]


CLASSIFIERS = {  # the classes that a leaf has a weight for, the least weight, how many base values, and the transform
    "shares": (2, [0], 0, 0, "NONE"),
    "shares and a base": (2, [0], 0, 1, "NONE"),
    "margins": (2, [0], -64, 0, "NONE"),
    "logits": (2, [0], -64, 1, "LOGISTIC"),
    "both classes": (2, [0, 1], -64, 0, "SOFTMAX"),
    "both classes and a base": (2, [0, 1], -64, 1, "NONE"),
    "both classes and both bases": (2, [0, 1], -64, 2, "LOGISTIC"),
    "votes with ties": (3, [0, 1, 2], 62, 0, "NONE"),
    "one class in a leaf": (5, None, 1, 0, "SOFTMAX_ZERO"),
    "one class in a leaf, and bases": (5, None, -64, 5, "SOFTMAX"),
}


def classifier(path, form, labels, dtype="float32", **more):
    rng, (count, own, least, bases, transform) = np.random.default_rng(0), CLASSIFIERS[form]
    leaf = lambda: {target: forests.weight(rng, least) for target in own or [int(rng.integers(count))]}  # noqa: E731
    trees, feeds = small(rng, leaf, count=4)
    settings = {"classlabels_strings" if isinstance(labels[0], str) else "classlabels_int64s": labels[:count]}
    settings |= {"post_transform": transform} | (
        {"base_values": [0.125, -0.25, 0.0, 0.0625, -1.0][:bases]} if bases else {}
    )
    return forests.write(
        path, CLASSIFIER, 3, dtype, **forests.listed_together(trees, "class"), **settings, **more
    ), feeds


@pytest.mark.parametrize("form", CLASSIFIERS)
@pytest.mark.parametrize("labels", [[7, -5, 1 << 40, 0, 3], ["yes", "no", "é", "", "Z"]], ids=["numbers", "strings"])
def test_classifiers(here, form, labels):
    path, feeds = classifier(here.folder / "m.onnx", form, labels)
    check(here, path, feeds, 1e-6 * (CLASSIFIERS[form][-1] != "NONE"))
    assert len(set(on_one_thread(path, feeds)[-1][0])) > 1


@pytest.mark.parametrize("dtype", ["int64", "int32", "float64"])
def test_classifiers_of_other_inputs(everywhere, dtype):
    path, feeds = classifier(everywhere.folder / "m.onnx", "shares", [0, 1], dtype)
    rng, values = np.random.default_rng(0), np.array([*range(-2, 40), 2**24 + 1, 2**31 - 1, -(2**31)])
    blurred = [{"x": feed["x"].astype(float) * (1 + rng.choice([-1e-12, 0, 1e-12], feed["x"].shape))} for feed in feeds]
    whole = [{"x": rng.choice(values, feed["x"].shape).astype(dtype)} for feed in feeds]
    check(everywhere, path, blurred if dtype == "float64" else whole)


@pytest.mark.parametrize("form", ["shares", "votes with ties"])
@pytest.mark.parametrize("labels", [[7, -5, 0], ["é", "no", "Z"]], ids=["numbers", "strings"])
def test_zip_map(here, form, labels):
    named = {
        "classlabels_strings" if isinstance(labels[0], str) else "classlabels_int64s": labels[: CLASSIFIERS[form][0]]
    }
    after = [make_node("ZipMap", ["scores"], ["zipped"], domain=ML, **named)]
    after += [make_node("Identity", [name], [f"{name} again"]) for name in ("label", "scores")]
    check(here, *classifier(here.folder / "m.onnx", form, labels, after=after))


def ml(op, *inputs, **attributes):
    return make_node(op, ["x", *inputs], ["z"], domain=ML, **attributes)


PREPARING = {
    "scaler": [ml("Scaler", offset=[0.1, -3.0, 0.7], scale=[0.3, 1.7, -1e-3])],
    "one scale": [ml("Scaler", offset=[0.1], scale=[0.3])],
    "imputer": [ml("Imputer", imputed_value_floats=[1.0, 4.0, 7.0], replaced_value_float=np.nan)],
    "imputer of a number": [ml("Imputer", imputed_value_floats=[7.0], replaced_value_float=4.0)],
    "columns": [ml("ArrayFeatureExtractor", "picks")],
    "encoder": [ml("LabelEncoder", keys_floats=[0.0, 4.0, np.inf], values_floats=[7.0, -1.0, 0.5], default_float=9.0)],
    "arithmetic": [make_node(op, [x, "c"], [y]) for op, x, y in zip(("Mul", "Add", "Div"), "xab", "abz", strict=True)],
    "Normalizer": [ml("Normalizer", norm="L1")],
    "Tanh": [make_node("Tanh", ["x"], ["z"])],
    "Div Erf": [make_node("Div", ["x", "three"], ["a"]), make_node("Erf", ["a"], ["z"])],
    "MatMul": [make_node("MatMul", ["x", "w"], ["z"])],
}  # fmt: skip


@pytest.mark.parametrize("name", PREPARING)
def test_what_comes_before_a_tree_has_the_same_bits(here, name):
    """The thresholds are the values that ONNX Runtime gives the trees. Capitals name what is left to it."""
    rng, before = np.random.default_rng(0), PREPARING[name]
    constants = {"picks": np.array([2, 0, 2]), "c": toy.normal(3), "three": np.float32(3), "w": toy.normal(3, 3)}
    constants = {key: np.asarray(x) for key, x in constants.items() if any(key in node.input for node in before)}
    feeds = calls(rng, 3, forests.thresholds(rng, 30))

    def written(values, after=()):
        trees = [forests.grow(rng, 20, 3, values, forests.MODES, lambda: {0: forests.weight(rng)}) for _ in range(30)]
        attributes = forests.listed_together(trees, "target")
        return forests.write(
            here.folder / "m.onnx", REGRESSOR, 3, "float32", before, after, constants, n_targets=1, **attributes
        )

    seen = on_one_thread(written([0.0], [make_node("Identity", ["z"], ["seen"])]), feeds[2:3])[0][-1]
    check(here, written(seen[~np.isnan(seen)]), feeds, left=name.split() if name[0].isupper() else ())


@pytest.mark.parametrize(
    ("dtype", "node", "refused"),
    [
        ("float", "OneHotEncoder<cats_int64s=[3, -1, 0]>", np.nan),
        ("int64", "OneHotEncoder<cats_int64s=[2, -1, 0, 1, 3, -2, -3], zeros=0>", 9),
        ("float", "Binarizer<threshold=1.0>", np.nan),
        ("int64", "LabelEncoder<keys_int64s=[3, -1], values_int64s=[9007199254740993, 5]>", None),
        ("int64", "Imputer<imputed_value_int64s=[5, 6, 7], replaced_value_int64=-1>", None),
        ("int64", "Scaler<offset=[0.5], scale=[0.1]>", None),
        *[("float", f'Normalizer<norm="{norm}">', None) for norm in ("MAX", "L1", "L2")],
    ],
)
def test_other_operators(here, dtype, node, refused):
    result = "int64" if node.startswith(("Label", "Imputer")) else "float"
    path = here.write(f"({dtype}[n, 3] x) => ({result}[n, 3{', k' * ('Hot' in node)}] y) {{ y = {ML}.{node}(x) }}")
    x = (np.random.default_rng(0).integers(-6, 7, (200, 3)) / 2).astype(dtype.replace("float", "float32"))
    x[0] = 0
    here.check(path, [{"x": x}], within=1e-7 * ("L2" in node))
    if refused:
        x[77, 1] = refused
        assert here.run(path, [{"x": x}], samples=[{"x": x[:1]}]) == [None]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"post_transform": "PROBIT"}, "no kernel for PROBIT"),
        ({"nodes_values": [np.nan, 1.0, 0.0, 0.0]}, "NaN"),
        ({"nodes_missing_value_tracks_true": [0, 1, 0, 0]}, "differ on its chains"),
        ({"target_nodeids": [2, 2]}, "two weights"),
        ({"target_nodeids": [2, 0]}, "lack a weight"),
        ({"target_weights": [np.inf, 1.0]}, "not finite"),
        ({"nodes_truenodeids": [2, 0, 0, 0]}, "share too many"),
    ],
)
def test_doubtful_ensembles_are_left_with_a_reason(changes, reason):
    attributes = forests.listed_together([("MEMBER", 0, [1.0, 2.0], 0, {0: 1.0}, {0: 2.0})], "target")
    attributes |= {"n_targets": 1, "nodes_nodeids": [0, 1, 2, 3], "nodes_truenodeids": [2, 2, 0, 0]}
    attributes |= {"nodes_falsenodeids": [1, 3, 0, 0], "target_nodeids": [2, 3]}
    assert len(read_ensemble(REGRESSOR, attributes.get, "float32")[0].counts) == 1
    with pytest.raises(Unsupported, match=reason):
        read_ensemble(REGRESSOR, (attributes | changes).get, "float32")


def test_equalities_join_only_if_their_true_children_are_the_same():
    """ONNX Runtime joins the last pair too, and then gives one leaf's weights for the other's."""

    def branches(second):
        below = [("LEQ", 1, [0.5], 0, {0: 1.0, 1: 2.0}, leaf) for leaf in ({0: 3.0, 1: 4.0}, second)]
        tree = ("EQ", 0, [1.0], 0, below[0], ("EQ", 0, [2.0], 0, below[1], {0: 0.0, 1: 0.0}))
        attributes = forests.listed_together([tree], "target") | {"n_targets": 2}
        return read_ensemble(REGRESSOR, attributes.get, "float32")[0].counts.tolist()

    assert (branches({0: 3.0, 1: 4.0}), branches({0: 5.0, 1: 4.0})) == ([4, 1], [2, 2, 1, 1])
    with pytest.raises(Unsupported, match="differ on its chains"):
        branches({0: 3.0, 1: 5.0})


def test_rows_that_are_too_short_are_handed_on(here):
    rng = np.random.default_rng(0)
    trees, feeds = small(rng, lambda: {0: forests.weight(rng)})
    path = forests.write(
        here.folder / "m.onnx", REGRESSOR, None, n_targets=1, **forests.listed_together(trees, "target")
    )
    assert here.run(path, [{"x": feeds[1]["x"][:, :2].copy()}], samples=feeds) == [None]


def test_no_edit_to_the_tables_reads_astray_or_never_ends(here):
    rng = np.random.default_rng(0)
    trees, feeds = small(rng, lambda: {0: forests.weight(rng)}, modes=forests.MODES)
    path = forests.write(here.folder / "m.onnx", REGRESSOR, 3, n_targets=1, **forests.listed_together(trees, "target"))
    compiling.apply(Job(path, here.folder, read_onnx(path).signature, feeds, here.folder / "store"), "fp32")
    program, ran = StoredProgram(here.folder / "model.json"), 0
    tables = {name: program.tensor(name) for name in program.places}
    for _ in range(300):
        table = tables[name := rng.choice(list(tables))].copy()
        if (edit := rng.integers(4)) == 0:
            table.flat[rng.integers(table.size)] = rng.choice([-1, 0, 1, 2, 3, 255, 2**31 - 1, -(2**31)])
        elif edit == 1:
            table = rng.permutation(table)
        else:
            table = table[:-1] if edit == 2 else table.astype(rng.choice(["int64", "int32", "float32", "uint8"]))
        write_program(here.folder, program.segments, tables | {name: table})
        try:
            results = guarded.run(here.folder / "model.json", here.instructions, feeds[::3], ["scores"])
        except ValueError as error:
            assert "trees" in str(error)
        else:
            ran += results[-1][0] is not None
    assert 50 < ran < 250


def converted(kind):
    """A model from a real converter with its defaults, and its inputs."""
    skl2onnx, onnxmltools = pytest.importorskip("skl2onnx"), pytest.importorskip("onnxmltools")
    from onnxmltools.convert.common.data_types import FloatTensorType
    from sklearn import compose, datasets, ensemble, impute, pipeline, preprocessing

    x, digit = datasets.load_digits(return_X_y=True)
    x, names = x[:900, 16:48].astype(np.float32), np.array(["even", "odd"])[digit[:900] % 2]
    digit, holed, types = (
        digit[:900],
        np.where(toy.normal(*x.shape) > 1.5, np.nan, x),
        [("X", FloatTensorType([None, 32]))],
    )
    if kind.startswith("lightgbm"):
        lightgbm, settings = pytest.importorskip("lightgbm"), {"n_estimators": 12, "n_jobs": 1, "verbose": -1}
        if kind == "lightgbm categories":
            model = lightgbm.LGBMRegressor(min_data_per_group=5, **settings)
            model.fit(holed, digit, categorical_feature=list(range(16)))
        else:
            model = lightgbm.LGBMClassifier(**settings).fit(holed, names if kind == "lightgbm names" else digit)
        return onnxmltools.convert_lightgbm(model, initial_types=types), holed
    if kind == "xgboost":
        model = pytest.importorskip("xgboost").XGBClassifier(n_estimators=12, n_jobs=1).fit(holed, digit % 2)
        return onnxmltools.convert_xgboost(model, initial_types=types), holed
    if kind == "forest":
        return skl2onnx.to_onnx(ensemble.RandomForestClassifier(10, random_state=0).fit(x, digit), x[:1]), x[
            :, ::-1
        ].copy()
    holed[:, 2:5] = x[:, 2:5]
    scaling = pipeline.make_pipeline(
        impute.SimpleImputer(), preprocessing.StandardScaler(), preprocessing.MinMaxScaler()
    )
    columns = [
        (scaling, [5, 10, 12, 20]),
        (preprocessing.OneHotEncoder(), [2, 3]),
        (preprocessing.OrdinalEncoder(), [4]),
    ]
    boosting = ensemble.GradientBoostingClassifier(n_estimators=12, random_state=0)
    model = pipeline.make_pipeline(compose.make_column_transformer(*columns), boosting).fit(holed, names)
    return skl2onnx.to_onnx(model, x[:1]), holed


def saved(kind, folder):
    with warnings.catch_warnings(action="ignore"):
        model, x = converted(kind)
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx", x


@pytest.mark.parametrize("kind", ["lightgbm", "lightgbm names", "lightgbm categories", "xgboost", "forest", "pipeline"])
def test_the_converters_files_run_whole(here, kind):
    path, x = saved(kind, here.folder)
    feeds, signature = [{"X": x[:1]}, {"X": x[:70]}, {"X": x}], read_onnx(path).signature
    rewriter, steps = Rewriter(here.folder, path.name, signature, feeds, generated=False), toy.native("fp32").rewrites
    results = guarded.run(here.folder / rewriter.make(steps), here.instructions, feeds, signature.output_names)
    assert rewriter.remarks(steps)["left_to_onnxruntime"] == []
    assert_same([outputs for outputs, _ in results], on_one_thread(path, feeds), 1e-6)


@pytest.mark.parametrize("has_samples", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_tuning_saving_and_loading(tmp_path, has_samples):
    """Which recipe wins is up to the clock."""
    path, x = saved("lightgbm names", tmp_path)
    tuned = hotlap.tune(path, {"X": x[:200]} if has_samples else None, cache_dir=tmp_path / "cache")
    assert {trial["recipe"]: trial["status"] for trial in tuned.report["trials"]}["native fp32"] == "ok"
    model, feeds = hotlap.load(tuned.save(tmp_path / "m.lap")), [{"X": x[300:301]}, {"X": x}] * 2
    assert_same([model.run(None, feed) for feed in feeds], on_one_thread(path, feeds), 1e-6)


def test_repeated_calls_give_labels_by_the_shortcut(tmp_path):
    path, x = saved("lightgbm names", tmp_path)
    feeds, signature, recipe = [{"X": row[None]} for row in x[:9]], read_onnx(path).signature, toy.native("fp32")
    program = Rewriter(tmp_path, path.name, signature, feeds, generated=False).make(recipe.rewrites)
    model = Model._from_plan(
        Plan(tmp_path, signature, [Route(recipe, program, checks=True), Route(BASELINE, path.name)])
    )
    assert_same([model.run(None, feed) for feed in feeds], expected := on_one_thread(path, feeds), 1e-6)
    assert_same([model.run(["probabilities"], feeds[0])], [expected[0][1:]], 1e-6)
    with mock.patch.object(NativeModel, "run", side_effect=AssertionError):
        assert_same([model.run(None, feeds[1])], expected[1:2], 1e-6)
    assert model.calls == {"native fp32": 11, "ort default": 0}
    assert_same([model.run(None, empty := {"X": x[:0]})], on_one_thread(path, [empty]))


def test_no_layer_before_a_tree_is_rounded(tmp_path):
    before, tree = [make_node("MatMul", ["x", "w"], ["z"])], ("LEQ", 0, [0.0], 0, {0: 1.0}, {0: 2.0})
    attributes, constants = forests.listed_together([tree], "target"), {"w": toy.normal(64, 64)}
    path = forests.write(
        tmp_path / "m.onnx", REGRESSOR, 64, "float32", before, (), constants, n_targets=1, **attributes
    )
    assert not toy.rewriter(path, [{"x": toy.normal(1, 64)}]).survey().work

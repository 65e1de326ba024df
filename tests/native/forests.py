"""Random tree ensembles in each of ONNX's spellings, and rows that land on their thresholds."""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper

MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"]
EDGES = [0.0, -0.0, 1e-45, -1e-45, 3.4028235e38, -3.4028235e38, np.inf, -np.inf]


def thresholds(rng, count, dtype="float32"):
    return np.array([*EDGES, *range(1, 40, 3), *rng.standard_normal(count)], dtype)


def rows(rng, count, features, values):
    with np.errstate(over="ignore"):
        near = np.concatenate([values, values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)])
    x = rng.choice(near, (count, features))
    x[rng.random(x.shape) < 0.1] = rng.choice([np.nan, -np.nan])
    return x


def grow(rng, leaves, features, values, modes, leaf):
    """A branch is (mode, feature, values, NaN is true, true child, false child), and a leaf {target: weight}."""
    if leaves == 1:
        return leaf()
    mode, left = rng.choice(modes), int(rng.choice([1, leaves // 2, rng.integers(1, leaves)]))
    members = rng.choice(values, rng.integers(1, 9) if mode == "MEMBER" else 1).tolist()
    children = [grow(rng, count, features, values, modes, leaf) for count in rng.permutation([left, leaves - left])]
    feature = int(rng.integers(features))
    return (mode, feature, members, feature % 2 if mode in ("EQ", "MEMBER") else int(rng.random() < 0.4), *children)


def weight(rng, least=-64):
    """Sums of these are exact in any order."""
    return int(rng.integers(least, 64)) / 256


def listed_together(trees, prefix, dtype="float32"):
    """The attributes of a regressor or a classifier. A set is a chain, as LightGBM's converter writes it."""
    nodes, weights = [], []
    for number, tree in enumerate(trees):
        ids = itertools.count(1)

        def add(node, at, number=number, ids=ids):
            if isinstance(node, dict):
                nodes.append((number, at, "LEAF", 0, 0.0, 0, 0, 0))
                weights.extend((number, at, target, value) for target, value in node.items())
                return
            mode, feature, values, tracks, *children = node
            if_true, mode = next(ids), "BRANCH_" + mode.replace("MEMBER", "EQ")
            for value in values:
                nodes.append((number, at, mode, feature, value, tracks, if_true, at := next(ids)))
            add(children[0], if_true), add(children[1], at)

        add(tree, 0)
    names = ["treeids", "nodeids", "modes", "featureids", "values", "missing_value_tracks_true"]
    names = [f"nodes_{name}" for name in (*names, "truenodeids", "falsenodeids")]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    attributes = dict(zip(names, map(list, [*zip(*nodes, strict=True), *zip(*weights, strict=True)]), strict=True))
    for name in ("nodes_values", f"{prefix}_weights") if dtype == "float64" else ():
        attributes[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(attributes.pop(name)))
    return attributes


def listed_apart(trees, dtype):
    """The attributes of a TreeEnsemble."""
    nodes, leaves = [], []

    def add(node):
        if isinstance(node, dict):
            leaves.extend(node.items())
            return len(leaves) - 1, 1
        nodes.append(row := [*node[:4]])
        at = len(nodes) - 1
        row += [*add(node[4]), *add(node[5])]
        return at, 0

    roots = [add(tree)[0] for tree in trees]
    modes, features, values, *links = map(list, zip(*nodes, strict=True))
    members = [x for mode, each in zip(modes, values, strict=True) if mode == "MEMBER" for x in (*each, np.nan)]
    floats = {"nodes_splits": [each[0] for each in values], "leaf_weights": [value for _, value in leaves]}
    floats |= {"membership_values": members} if members else {}
    names = ("missing_value_tracks_true", "truenodeids", "trueleafs", "falsenodeids", "falseleafs")
    return {
        "tree_roots": roots, "nodes_featureids": features, "leaf_targetids": [target for target, _ in leaves],
        "nodes_modes": numpy_helper.from_array(np.array([*map(MODES.index, modes)], np.uint8)),
        **{f"nodes_{name}": column for name, column in zip(names, links, strict=True)},
        **{name: numpy_helper.from_array(np.array(each, dtype)) for name, each in floats.items()},
    }  # fmt: skip


def write(path, op, features, dtype="float32", before=(), after=(), constants=None, **attributes):
    """The nodes `before` take x to z, and those `after` have the model's outputs."""
    results = ["label", "scores"] if op == "TreeEnsembleClassifier" else ["scores"]
    node = helper.make_node(op, ["z" if before else "x"], results, domain="ai.onnx.ml", **attributes)
    given = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), [None, features])
    nodes, weights = [*before, node, *after], [numpy_helper.from_array(v, k) for k, v in (constants or {}).items()]
    read = {name for each in nodes for name in each.input}
    outputs = [onnx.ValueInfoProto(name=name) for each in nodes for name in each.output if name not in read]
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", 5 if op == "TreeEnsemble" else 3)]
    model = helper.make_model(
        helper.make_graph(nodes, "g", [given], outputs, weights), ir_version=10, opset_imports=opsets
    )
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path

"""ONNX's three tree ensembles as a `Forest`. Where the standard is vague, ONNX Runtime decides."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hotlap.native.forest import Forest, keys_of, places_within, starts_of
from hotlap.native.trees import TRANSFORMS
from hotlap.native.views import Unsupported

Attribute = Callable[..., Any]
"""Takes a name and a default."""

_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF")
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER, _LEAF = range(len(_MODES))
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT")
"""As ONNX Runtime numbers them. The standard has the second and third the other way round."""
_MOST_GROWTH, _ALWAYS_ALLOWED = 16, 1 << 20


class _Nodes(NamedTuple):
    roots: np.ndarray
    modes: np.ndarray
    features: np.ndarray
    if_true: np.ndarray
    if_false: np.ndarray
    nan_is_true: np.ndarray
    counts: np.ndarray
    """Of each node's `values`: its threshold, or its members."""
    values: np.ndarray


class _Weights(NamedTuple):
    nodes: np.ndarray
    targets: np.ndarray
    values: np.ndarray


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


def read_ensemble(op: str, attribute: Attribute, dtype: str) -> tuple[Forest, dict[str, Any]]:
    """Also the settings of its node. A classifier's labels may be strings."""

    def floats(name: str) -> np.ndarray:
        given = attribute(f"{name}_as_tensor", attribute(name, []))
        return np.asarray(given if isinstance(given, list) else given.numpy(), dtype).reshape(-1)

    def integers(name: str) -> np.ndarray:
        return np.array(attribute(name, []), np.int64)

    if op == "TreeEnsemble":
        nodes, weights = _listed_apart(integers, floats, attribute("nodes_modes").numpy())
        aggregate, transform = (
            _AGGREGATES[attribute("aggregate_function", 1)],
            _TRANSFORMS[attribute("post_transform", 0)],
        )
    else:
        prefix = "class" if op == "TreeEnsembleClassifier" else "target"
        nodes, weights = _listed_together(integers, floats, attribute("nodes_modes"), prefix)
        aggregate, transform = attribute("aggregate_function", "SUM"), attribute("post_transform", "NONE")
    labels = attribute("classlabels_strings") or attribute("classlabels_int64s")
    count, base = len(labels) if labels else attribute("n_targets"), floats("base_values")
    _require(transform in ("NONE", *TRANSFORMS), f"there is no kernel for {transform}")
    _require(np.isfinite(weights.values).all() and np.isfinite(base).all(), "its weights are not finite")
    _require(len(weights.values) and 0 <= weights.targets.min() <= weights.targets.max() < count, "a target is missing")
    settings: dict[str, Any] = {"aggregate": aggregate, "transform": transform if count > 1 else "NONE"}
    if categories := _categories(nodes):
        _require(dtype == "float32", "runtimes differ on its sets, and there is no kernel to check their values")
        settings["categories"] = categories
    if labels and count == 2:
        weights, base, count, rules = _as_binary(weights, base, labels, transform)
        settings |= rules
    elif labels:
        _require(count > 2, "it has one class")
        settings |= {"choice": "highest", "labels": labels}
    _require(len(base) in (0, count), "it has base values for only some targets")
    forest, scored = _forest(nodes, weights, base if len(base) else np.zeros(count, dtype))
    # ONNX Runtime passes over a target to which no leaf gave a weight, and that is not always the same as giving it 0.
    is_clear = bool(scored.any(0).all())
    if labels:
        is_clear |= count > 2 and (len(base) > 0 or _one_is_positive(nodes, weights))
    elif count == 1 or aggregate in ("MIN", "MAX"):
        is_clear &= bool(scored.all() or (count > 1 and forest.weights.shape[1] == 1))
    else:
        is_clear |= not base.any()
    _require(is_clear, "some leaves lack a weight for a target")
    return forest, settings


def _categories(nodes: _Nodes) -> list[int]:
    """Features that must be whole numbers: once a member is too large for a bit mask, ONNX Runtime truncates them."""
    members = nodes.values[np.repeat(nodes.modes == _MEMBER, nodes.counts)]
    if ((members >= 0) & (members < 31)).all():
        return []
    _require((np.abs(members) < 2**31 - 1).all(), "a set has a member that is too large")
    return np.unique(nodes.features[nodes.modes == _MEMBER]).tolist()


def _one_is_positive(nodes: _Nodes, weights: _Weights) -> bool:
    return bool(weights.values.min() > 0 and np.isin(np.flatnonzero(nodes.modes == _LEAF), weights.nodes).all())


def _as_binary(
    weights: _Weights, base: np.ndarray, labels: list[Any], transform: str
) -> tuple[_Weights, np.ndarray, int, dict[str, Any]]:
    """With the number of targets that are left, and the rules for the scores and the label."""
    unclear = "its form of two classes has no settled meaning"
    if weights.targets.min() != weights.targets.max():
        rules = {"choice": "over 0", "labels": labels if isinstance(labels[0], str) else [0, 1]}
        if len(base) < 2:
            return weights, np.pad(base, (0, 2 - len(base))), 2, rules
        first, second = (np.sort(weights.nodes[weights.targets == at]) for at in (0, 1))
        _require(np.array_equal(first, second), unclear)
        return _Weights(*(each[weights.targets == 0] for each in weights)), base[1:], 1, rules | {"scores": "from 0"}
    is_share = weights.values.min() >= 0
    _require(len(base) < 2 and not weights.targets.any(), unclear)
    _require(transform == "NONE" or (transform == "LOGISTIC" and not is_share), unclear)
    rules = {"scores": "from 1", "choice": "over 0.5"} if is_share else {"scores": "from 0", "choice": "over 0"}
    return weights, base, 1, rules | {"labels": labels}


def _listed_together(integers: Attribute, floats: Attribute, names: list[str], prefix: str) -> tuple[_Nodes, _Weights]:
    """Branches and leaves are in one list, and named by a tree and a number."""
    trees, numbers = integers("nodes_treeids"), integers("nodes_nodeids")
    modes = np.array([*map({name: at for at, name in enumerate(_MODES)}.__getitem__, names)])
    ids, order = np.unique(trees << 32 | numbers, return_index=True)
    roots = np.flatnonzero(np.diff(trees, prepend=trees[0] - 1))
    _require(len(ids) == len(modes) and len(np.unique(trees)) == len(roots), "its trees are mixed up")

    def find(trees: np.ndarray, numbers: np.ndarray, is_unused: Any = False) -> np.ndarray:
        places = np.searchsorted(ids, wanted := trees << 32 | numbers).clip(max=len(ids) - 1)
        _require((is_unused | (ids[places] == wanted)).all(), "a node is missing")
        return order[places]

    if_true, if_false = (find(trees, integers(f"nodes_{side}nodeids"), modes == _LEAF) for side in ("true", "false"))
    tracks, counts = _tracks(integers, len(modes)), np.ones(len(modes), np.int64)
    nodes = _Nodes(
        roots, modes, integers("nodes_featureids"), if_true, if_false, tracks, counts, floats("nodes_values")
    )
    owners = find(integers(f"{prefix}_treeids"), integers(f"{prefix}_nodeids"))
    return nodes, _Weights(owners, integers(f"{prefix}_ids"), floats(f"{prefix}_weights"))


def _listed_apart(integers: Attribute, floats: Attribute, modes: np.ndarray) -> tuple[_Nodes, _Weights]:
    """The leaves have a list of their own, which goes after the branches."""
    weights, splits, members = floats("leaf_weights"), floats("nodes_splits"), floats("membership_values")
    ends, counts = np.flatnonzero(np.isnan(np.append(members, np.nan))), np.ones(len(modes), np.int64)
    counts[modes == _MEMBER] = sizes = (np.diff(ends, prepend=-1) - 1)[: (modes == _MEMBER).sum()]
    _require(counts.all(), "a set is empty")
    values = np.repeat(splits, counts)
    values[np.repeat(modes == _MEMBER, counts)] = members[~np.isnan(members)][: sizes.sum()]
    children = (
        integers(f"nodes_{side}nodeids") + len(modes) * (integers(f"nodes_{side}leafs") != 0)
        for side in ("true", "false")
    )
    branches = (integers("nodes_featureids"), *children, _tracks(integers, len(modes)), counts)
    modes = np.concatenate([modes, np.full(len(weights), _LEAF)])
    nodes = _Nodes._make([integers("tree_roots"), modes, *(np.pad(x, (0, len(weights))) for x in branches), values])
    return nodes, _Weights(np.flatnonzero(modes == _LEAF), integers("leaf_targetids"), weights)


def _tracks(integers: Attribute, count: int) -> np.ndarray:
    given = integers("nodes_missing_value_tracks_true")[:count]
    return np.pad(given == 1, (0, count - len(given)))


def _are_alike(nodes: _Nodes, traits: list[np.ndarray], one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """For each pair of nodes, whether they and all below them have the same traits."""
    kinds, count = np.zeros(len(nodes.modes), np.int64), 0
    while (is_alike := kinds[one] == kinds[other])[one != other].any() and count < (count := kinds.max() + 1):
        for trait in traits:
            kinds = np.unique(kinds << 32 | np.unique(trait, return_inverse=True)[1], return_inverse=True)[1]
        traits = [np.where(nodes.modes == _LEAF, 0, kinds[side]) for side in (nodes.if_true, nodes.if_false)]
    return is_alike


def _links(nodes: _Nodes, weights: _Weights) -> np.ndarray:
    """The equalities whose false child is another one, on the same feature and with the same true child."""
    modes, features, if_true, if_false, nan_is_true, counts, values = nodes[1:]
    links = np.flatnonzero(modes == _EQ)
    links = links[(modes[if_false[links]] == _EQ) & (features[if_false[links]] == features[links])]
    if not len(links):
        return links
    # ONNX Runtime joins them by their looks: it overlooks the tracks for NaN, and all but a leaf's first weight.
    is_leaf, firsts = modes == _LEAF, np.zeros(len(modes))
    firsts[weights.nodes[::-1]], firsts[~is_leaf] = weights.values[::-1], values[starts_of(counts)[:-1][~is_leaf]]
    looks = [modes, np.where(is_leaf, 0, features), firsts]
    links = links[_are_alike(nodes, looks, if_true[links], if_true[if_false[links]])]
    rows: list[tuple[Any, ...]] = [()] * len(modes)
    for node, *weight in zip(*(each.tolist() for each in weights), strict=True):
        rows[node] += tuple(weight)
    named: dict[tuple[Any, ...], int] = {}
    rest = [np.array([named.setdefault(row, len(named)) for row in rows]), nan_is_true & ~is_leaf]
    rest.append(np.where(counts > 1, np.arange(len(modes)), -1))  # such sets are never taken for the same
    are_same = _are_alike(nodes, looks + rest, if_true[links], if_true[if_false[links]])
    _require((are_same & (nan_is_true[links] >= nan_is_true[if_false[links]])).all(), "runtimes differ on its chains")
    return links


def _with_sets(nodes: _Nodes, weights: _Weights) -> _Nodes:
    """Converters spell a set as a chain of equalities."""
    nodes = nodes._replace(modes=np.where(nodes.modes == _MEMBER, _EQ, nodes.modes))
    modes, following = nodes.modes, nodes.if_false
    goes_on = np.isin(np.arange(len(modes)), _links(nodes, weights))
    heads = last = np.setdiff1d(np.flatnonzero(goes_on), following[goes_on])
    owners, links, if_false = [np.arange(len(modes))], [np.arange(len(modes))], following.copy()
    while len(heads):
        _require(len(links) <= len(modes), "its branches form a circle")
        owners.append(heads)
        links.append(last := following[last])
        if_false[heads] = following[last]
        heads, last = heads[goes_on[last]], last[goes_on[last]]
    owner, link = np.concatenate(owners), np.concatenate(links)
    values, owner = nodes.values[_ranges(nodes.counts, link)], np.repeat(owner, nodes.counts[link])
    order = np.lexsort((values, owner))
    owner, values = owner[order], values[order]
    is_new = np.append(True, (owner[1:] != owner[:-1]) | (values[1:] != values[:-1]))
    counts = np.bincount(owner[is_new], minlength=len(modes))
    return nodes._replace(if_false=if_false, counts=counts, values=values[is_new])


def _ranges(counts: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The places of the chosen ones' items, in a list that has so many for each."""
    return np.repeat(starts_of(counts)[chosen], counts[chosen]) + places_within(counts[chosen])


def _forest(nodes: _Nodes, weights: _Weights, base: np.ndarray) -> tuple[Forest, np.ndarray]:
    """Also, for each tree and target, whether every leaf has a weight for it."""
    nodes = _with_sets(nodes, weights)
    is_leaf, true_is_first = nodes.modes == _LEAF, np.isin(nodes.modes, (_LEQ, _LT, _NEQ))
    children = np.where(true_is_first, [nodes.if_true, nodes.if_false], [nodes.if_false, nodes.if_true]).T
    levels, owners, left = [nodes.roots], [np.arange(len(nodes.roots))], _MOST_GROWTH * len(is_leaf) + 1024
    while len(level := children[levels[-1][~is_leaf[levels[-1]]]].reshape(-1)):
        _require((left := left - len(level)) > 0, "its branches share too many of their children")
        owners.append(np.repeat(owners[-1][~is_leaf[levels[-1]]], 2))
        levels.append(level)
    listed = np.concatenate(levels)
    branches, leaves = listed[~is_leaf[listed]], listed[is_leaf[listed]]
    values, modes = nodes.values[_ranges(nodes.counts, branches)], nodes.modes[branches]
    _require(not np.isnan(values).any(), "a threshold is NaN")
    _require(((nodes.features[branches] >> 31) == 0).all(), "a feature's number is out of range")
    keys, kinds = keys_of(values), np.repeat(modes, nodes.counts[branches])
    sides = np.stack([~np.isin(kinds, (_LEQ, _GT)), ~np.isin(kinds, (_LT, _GTE))], 1)
    counts = nodes.counts[branches] * np.where(np.isin(modes, (_EQ, _NEQ)), 2, 1)
    missing = (nodes.nan_is_true[branches] | (modes == _NEQ)) != true_is_first[branches]
    rows, targets, scored = _leaf_rows(
        weights, len(is_leaf), leaves, np.concatenate(owners)[is_leaf[listed]], len(base)
    )
    features = np.where(is_leaf, -1, nodes.features)[listed].astype(np.int32)
    cuts = np.stack([keys - 1, keys], 1)[sides]
    return Forest(features, missing, counts.astype(np.int32), cuts, rows, targets.astype(np.int32), base), scored


def _leaf_rows(
    weights: _Weights, node_count: int, leaves: np.ndarray, trees: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each leaf's weights, each tree's first target, and the targets that all of a tree's leaves have."""
    sizes, tree_count = np.bincount(weights.nodes, minlength=node_count), trees.max() + 1
    picked = np.argsort(weights.nodes, kind="stable")[_ranges(sizes, leaves)]
    leaf, target = np.repeat(np.arange(len(leaves)), sizes[leaves]), weights.targets[picked]
    _require(len(np.unique(leaf * count + target)) == len(leaf), "a leaf has two weights for one target")
    firsts, most = np.zeros(tree_count, np.int64), _MOST_GROWTH * len(leaf) + _ALWAYS_ALLOWED
    firsts[trees[leaf]] = target
    is_single = len(leaf) == len(leaves) and (target == firsts[trees[leaf]]).all()
    _require((tree_count if is_single else len(leaves)) * count <= 16 * most, "it has too many targets")
    rows = np.zeros((len(leaves), 1 if is_single else count), weights.values.dtype)
    rows[leaf, 0 if is_single else target] = weights.values[picked]
    given = np.bincount(trees[leaf] * count + target, minlength=tree_count * count).reshape(tree_count, count)
    return rows, firsts * is_single, given == np.bincount(trees)[:, None]

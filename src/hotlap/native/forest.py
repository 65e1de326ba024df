"""A tree ensemble as a program stores it, and laid out for the kernels.

Floats are compared as keys: integers in the same order. A branch has a rising list of cuts, and takes its second child
if the key is over an odd number of them. So a threshold is one cut, and each member of a set is two.
"""

from typing import NamedTuple

import numpy as np

from hotlap.native.views import View

LEAF_ORIGIN = 1 << 31
"""In a walk, a child is a branch's offset, or a leaf's offset less this."""
SWEPT = 32
"""Two vectors of trees, since each move waits for the one before it."""
_CUTS_OF_A_CODE, _MOST_SCANNED_LEAVES, _MOST_SWEPT_COLUMNS = 255, 256, 256
_MOST_BYTES = 1 << 30


class Forest(NamedTuple):
    """Nodes go level by level: the roots, and then both children of each branch in turn. None can point astray."""

    features: np.ndarray
    """For each node, and -1 for a leaf."""
    missing: np.ndarray
    """For each branch, whether NaN takes the second child."""
    counts: np.ndarray
    """Of each branch's cuts."""
    cuts: np.ndarray
    weights: np.ndarray
    """For each leaf, a row of one weight, or of one for every target."""
    targets: np.ndarray
    """For each tree, the target of the first weight in a row."""
    base: np.ndarray
    """For each target."""

    def check(self) -> None:
        features, missing, counts, cuts, weights, targets, base = self
        floats = base.dtype.name
        keys = {"float32": "int32", "float64": "int64"}.get(floats)
        forms = [("int32", 1), ("bool", 1), ("int32", 1), (keys, 1), (floats, 2), ("int32", 1), (floats, 1)]
        if [(each.dtype.name, each.ndim) for each in self] != forms or not (targets.size and weights.size):
            raise ValueError("a table of the trees is empty, or of another type")
        branches = np.flatnonzero(features >= 0)
        first_children = len(targets) + 2 * np.arange(len(branches))
        if not (
            len(features) == len(targets) + 2 * len(branches) == len(branches) + len(weights)
            and (first_children > branches).all()
            and len(missing) == len(counts) == len(branches)
            and counts.min(initial=1) > 0
            and counts.sum(dtype=np.int64) == len(cuts)
            and weights.shape[1] in (1, len(base))
            and 0 <= targets.min() <= targets.max() <= len(base) - weights.shape[1]
        ):
            raise ValueError("the tables of the trees do not fit together")


def keys_of(floats: np.ndarray) -> np.ndarray:
    bits = floats.view(f"int{8 * floats.itemsize}")
    return np.where(bits < 0, -(bits & np.iinfo(bits.dtype).max), bits)


def starts_of(counts: np.ndarray) -> np.ndarray:
    """With the end of the last."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def places_within(counts: np.ndarray) -> np.ndarray:
    """0, 1, 2 and so on up to each count in turn."""
    return np.arange(counts.sum()) - np.repeat(starts_of(counts)[:-1], counts)


class Columns(NamedTuple):
    """What trees read of a row: a feature's key or, for a column with cuts, how many of them it is over."""

    table: View
    """int64, for each: the feature, the key of NaN, and where its cuts start and end."""
    cuts: View


class Walk(NamedTuple):
    columns: Columns
    first_set: int
    """The first column that has cuts."""
    nodes: View
    """For each branch: its cut, or where its bits start; and in int32 its column and both children."""
    bits: View | None
    """The child that a set's branch takes, for each number of cuts that a key can be over."""
    roots: View
    steps: float
    """Of one row through all trees, roughly."""


class Scan(NamedTuple):
    """A row starts at a tree's first leaf. Each move takes it from one leaf to another if its code is over a limit."""

    columns: Columns
    moves: View
    """int32: the column, and then the limit and both leaves, each repeated in four bytes."""
    starts: View
    """int32, for each tree and the end: its first move and its first leaf."""


class Sweep(NamedTuple):
    """The same moves for one row's keys, with `SWEPT` trees side by side."""

    columns: Columns
    moves: View
    """int32: each tree's cut, and then each one's word, which has the column in two bytes and each leaf in one."""
    starts: View
    """int64, for each such group and the end: the first move."""
    leaves: View
    """int32: each tree's first."""


class _Moves(NamedTuple):
    """Tree by tree, with a branch's before its children's."""

    cuts: np.ndarray
    """Their places."""
    columns: np.ndarray
    old: np.ndarray
    new: np.ndarray
    counts: np.ndarray


class Layout:
    """Trees are sorted by target, and leaves from left to right."""

    def __init__(self, forest: Forest, lanes: int) -> None:
        forest.check()
        self._forest, trees, width = forest, len(forest.targets), forest.weights.shape[1]
        self._order = np.argsort(forest.targets, kind="stable")
        self._branches, leaves = np.flatnonzero(forest.features >= 0), np.flatnonzero(forest.features < 0)
        self._children = trees + 2 * np.arange(len(self._branches))
        steps = self._number_leaves()
        self.span = min(1 << (width - 1).bit_length(), lanes)
        """The weights that are added at once."""
        self.width, self.features = width + -width % self.span, int(forest.features.max()) + 1
        _check_size(len(leaves) * self.width * forest.weights.itemsize, 20 * len(self._branches))
        values = np.zeros((len(leaves) + 32, self.width), forest.weights.dtype)  # a scan reads 32 at a time
        values[self._first_leaf[leaves], :width] = forest.weights
        targets = forest.targets[self._order]
        self.values = View.of(values)
        self.runs = View.of(np.stack([targets, np.searchsorted(targets, targets, "right")], 1).astype(np.int32))
        """For each tree: its target, and the end of the trees that share it."""
        self._sort_cuts()
        self.walk = self._walk(steps)
        moves = self._moves() if 1 < self._leaf_counts.max() <= _MOST_SCANNED_LEAVES else None
        permutes = lanes == 16 and forest.cuts.dtype == np.int32 and len(self._sources) <= _MOST_SWEPT_COLUMNS
        self.scan = self._scan(moves) if moves else None
        self.sweep = self._sweep(moves) if moves and permutes else None

    def _number_leaves(self) -> float:
        """Returns the sum over the trees of their leaves' mean depth."""
        branches, children, trees = self._branches, self._children, len(self._order)
        levels, start = list[slice](), 0
        while start < (end := int(np.searchsorted(branches, trees + 2 * start))):
            levels.append(slice(start, start := end))
        counts, depths, first = (np.full(len(self._forest.features), value, np.int64) for value in (1, 0, 0))
        for level in reversed(levels):
            at, left = branches[level], children[level]
            counts[at] = counts[left] + counts[left + 1]
            depths[at] = depths[left] + depths[left + 1] + counts[at]
        self._tree_starts = starts_of(counts[self._order])
        first[self._order] = self._tree_starts[:-1]
        for level in levels:
            at, left = branches[level], children[level]
            first[left], first[left + 1] = first[at], first[at] + counts[left]
        self._leaf_counts, self._first_leaf = counts, first
        return float((depths[:trees] / counts[:trees]).sum())

    def _sort_cuts(self) -> None:
        """NaN's key is the lowest or the highest, so a feature may be two columns. Sets use a third."""
        features, missing, counts, cuts = self._forest[:4]
        limits, self._is_set = np.iinfo(cuts.dtype), counts > 1
        kinds = np.where(self._is_set, 2, missing != 0).astype(np.int64)
        named, self._column = np.unique(kinds << 32 | features[self._branches], return_inverse=True)
        self._sources = np.stack([named & 0xFFFFFFFF, np.where(named >> 32, limits.max, limits.min)], 1)
        self._first_set = int(np.searchsorted(named, 2 << 32))
        cuts_nan = self._is_set & ((missing != 0) != counts % 2)
        self._cuts = np.insert(cuts, starts_of(counts)[1:][cuts_nan], limits.max - 1)
        self._counts = counts + cuts_nan

    def _ranked(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of the chosen branches: the distinct cuts by column, how many each column has, and each cut's place there."""
        is_chosen = np.repeat(chosen, self._counts)
        columns = np.repeat(self._column, self._counts)[is_chosen]
        keys, ranks = np.unique(self._cuts[is_chosen], return_inverse=True)
        pairs, places = np.unique(columns << 32 | ranks, return_inverse=True)
        sizes = np.bincount(pairs >> 32, minlength=len(self._sources))
        return keys[pairs & 0xFFFFFFFF], sizes, places - starts_of(sizes)[columns]

    def _walk(self, steps: float) -> Walk:
        is_set, key = self._is_set, self._cuts.dtype
        cuts, sizes, places = self._ranked(is_set)
        origins = 2 + starts_of(sizes[self._column[is_set]] + 1)  # the first two bits serve plain branches
        _check_size(origins[-1])
        flips = np.zeros(origins[-1] + 1, np.uint8)
        np.bitwise_xor.at(flips, np.repeat(origins[:-1], self._counts[is_set]) + places + 1, 1)
        np.bitwise_xor.at(flips, [1, *origins], [1, 1, *self._counts[is_set] % 2])
        nodes = np.zeros(max(len(is_set), 1), [("cut", key), ("column", np.int32), ("children", np.int32, 2)])
        links = self._first_leaf * self.values.strides[0] - LEAF_ORIGIN
        links[self._branches] = np.arange(len(is_set)) * nodes.itemsize
        used = nodes[: len(is_set)]
        used["cut"], used["column"] = self._cuts[starts_of(self._counts)[:-1]], self._column
        used["cut"][is_set], used["children"] = origins[:-1], links[len(self._order) :].reshape(-1, 2)
        bits = View.of(np.packbits(np.bitwise_xor.accumulate(flips), bitorder="little")) if is_set.any() else None
        roots = View.of(np.pad(links[self._order], (0, 16)).astype(np.int32))  # they are read in vectors
        columns = _columns(self._sources, sizes, cuts)
        return Walk(columns, self._first_set, View.of(nodes.view(np.uint8)), bits, roots, steps)

    def _moves(self) -> _Moves:
        """One for each cut, so a set's take a row there and back."""
        owners = np.repeat(np.arange(len(self._counts)), self._counts)
        left, right = (self._first_leaf[self._children[owners] + side] for side in (0, 1))
        trees = np.searchsorted(self._tree_starts, left, "right") - 1
        old, new = np.where(places_within(self._counts) % 2, [right, left], [left, right]) - self._tree_starts[trees]
        order, counts = np.argsort(left, kind="stable"), np.bincount(trees, minlength=len(self._order))
        return _Moves(order, self._column[owners][order], old[order], new[order], counts)

    def _scan(self, moves: _Moves) -> Scan:
        """A code is a byte, so a column with more cuts becomes several."""
        cuts, sizes, places = self._ranked(np.ones(len(self._counts), bool))
        pieces, (piece, limits) = -(-sizes // _CUTS_OF_A_CODE), np.divmod(places[moves.cuts], _CUTS_OF_A_CODE)
        lengths = np.minimum(np.repeat(sizes, pieces) - places_within(pieces) * _CUTS_OF_A_CODE, _CUTS_OF_A_CODE)
        repeated = np.stack([limits ^ 128, moves.old, moves.new], 1) * 0x01010101
        table = np.column_stack([starts_of(pieces)[moves.columns] + piece, repeated]).astype(np.int32)
        starts = np.stack([starts_of(moves.counts), self._tree_starts], 1).astype(np.int32)
        return Scan(_columns(np.repeat(self._sources, pieces, 0), lengths, cuts), View.of(table), View.of(starts))

    def _sweep(self, moves: _Moves) -> Sweep:
        """A tree with fewer moves than its neighbours has some that go nowhere."""
        counts, trees = moves.counts, np.repeat(np.arange(len(moves.counts)), moves.counts)
        starts = starts_of(np.pad(counts, (0, -len(counts) % SWEPT)).reshape(-1, SWEPT).max(1))
        table, steps = np.zeros((starts[-1], 2, SWEPT), np.int32), starts[trees // SWEPT] + places_within(counts)
        table[steps, 0, trees % SWEPT] = self._cuts[moves.cuts]
        table[steps, 1, trees % SWEPT] = moves.columns | moves.old << 16 | moves.new << 24
        columns = _columns(self._sources, np.zeros(len(self._sources), int), self._cuts[:0])
        leaves = np.pad(self._tree_starts, (0, SWEPT)).astype(np.int32)
        return Sweep(columns, View.of(table), View.of(starts), View.of(leaves))


def _columns(sources: np.ndarray, sizes: np.ndarray, cuts: np.ndarray) -> Columns:
    starts = starts_of(sizes)
    table = np.column_stack([sources, starts[:-1], starts[1:]]) if len(sources) else np.zeros((1, 4), np.int64)
    return Columns(View.of(table), View.of(np.append(cuts, cuts.dtype.type(0))))  # no buffer may be empty


def _check_size(*sizes: int) -> None:
    if max(sizes) > _MOST_BYTES:
        raise ValueError("the trees are too large")

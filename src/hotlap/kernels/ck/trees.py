"""Loading a LightGBM text model. LightGBM trusts its input, and aborts the process or loops on a damaged one."""

import gzip
import re
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.errors import DeviceError, brief, import_extra
from hotlap.kernels.model import damaged


def import_lightgbm() -> Any:
    try:
        return import_extra("lightgbm", "kernels")
    except DeviceError as error:
        if not re.search(r"libg?omp", str(error.__cause__)):
            raise
        fix = "brew install libomp" if sys.platform == "darwin" else "sudo apt install libgomp1"
        raise DeviceError(
            f"LightGBM needs the system's OpenMP library, which pip cannot install. Run: {fix}"
        ) from error


def usable_threads() -> int:
    """0 for all. On macOS torch loads an OpenMP of its own, beside which LightGBM's threads can crash."""
    return 1 if sys.platform == "darwin" and "torch" in sys.modules else 0


def load_trees(path: Path) -> tuple[Any, list[str]]:
    """The booster, and each column's training range as LightGBM spells it. Nothing is written to disk."""
    lightgbm = import_lightgbm()
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
            text = file.read()
        if text.startswith("version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer, which `git lfs pull` replaces with the model")
        body, end, _ = text.partition("\nend of trees")
        if not end:
            raise ValueError("it is cut short, or is not a LightGBM text model")
        head, *trees = map(_fields, body.split("\nTree="))
        columns, ranges = int(head["max_feature_idx"]) + 1, head["feature_infos"].split()
        if not trees or len(trees) != len(head.get("tree_sizes", "").split() or trees):
            raise ValueError("trees are missing")
        if head["num_class"] != "1" or head.get("num_tree_per_iteration", "1") != "1" or len(ranges) != columns:
            raise ValueError("its header does not describe a regression model")
        for at, tree in enumerate(trees):
            if not _is_sound(tree, columns):
                raise ValueError(f"tree {at} is malformed")
        # Without the byte offsets LightGBM parses in one thread, where it can raise instead of aborting.
        return lightgbm.Booster(model_str=re.sub(r"\ntree_sizes=.*", "", body, count=1) + end + "\n"), ranges
    except KeyError as error:
        raise damaged(path, f"the entry {error} is missing") from error
    except (OSError, EOFError, zlib.error, ValueError, OverflowError, lightgbm.basic.LightGBMError) as error:
        raise damaged(path, brief(error)) from error


def _fields(block: str) -> dict[str, str]:
    return dict(line.split("=", 1) for line in block.splitlines() if "=" in line)


def _is_sound(tree: dict[str, str], columns: int) -> bool:
    def read(key: str, kind: type = np.int64) -> np.ndarray:
        return np.array(tree[key].split(), dtype=kind)

    if tree.get("is_linear", "0") != "0":
        raise ValueError("it has linear trees, which Composable Kernel does not use")
    leaves, values = int(tree["num_leaves"]), read("leaf_value", np.float64)
    if leaves < 1 or len(values) != leaves or not np.isfinite(values).all():
        return False
    if leaves == 1:
        return True
    feature, kind, left, right = map(read, ("split_feature", "decision_type", "left_child", "right_child"))
    threshold = read("threshold", np.float64)
    if any(len(array) != leaves - 1 for array in (feature, kind, left, right, threshold)):
        return False
    # Every leaf, and every node but the root, is a child exactly once: so no walk can loop.
    expected = np.delete(np.arange(-leaves, leaves - 1), leaves)
    if not np.array_equal(np.sort(np.concatenate([left, right])), expected):
        return False
    sets, set_count = threshold[kind % 2 == 1], int(tree["num_cat"])
    if set_count:
        bounds = read("cat_boundaries")
        if len(bounds) != set_count + 1 or bounds[0] != 0 or (np.diff(bounds) < 0).any():
            return False
        if bounds[-1] != len(read("cat_threshold")):
            return False
    return bool(((sets >= 0) & (sets < set_count)).all() and ((feature >= 0) & (feature < columns)).all())

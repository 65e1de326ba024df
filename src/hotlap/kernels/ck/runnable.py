"""Which Composable Kernel GEMMs can run a problem. The conditions are necessary, not sufficient."""

from typing import Any

import numpy as np

from hotlap.kernels.ck.features import KERNEL_DEFAULTS, contiguous, effective_widths, starts_with
from hotlap.kernels.values import Columns

_PROBLEM_DEFAULTS = {"split_k": 1, "dtype": "fp16", "layout": "rcr", "arch": "gfx9"}


def can_run(given: Columns) -> Any:
    rows = {**KERNEL_DEFAULTS, **_PROBLEM_DEFAULTS, **given}
    layout = rows["layout"]
    possible = ~starts_with(rows["pipeline"], "comp") | (rows["scheduler"] == "intrawave")
    is_contiguous = {"m": starts_with(layout, "c"), "n": True, "k": layout != "crr"}
    for axis in "mnk":
        tile = rows[f"tile_{axis}"]
        possible = possible & (tile % (rows[f"warp_{axis}"] * rows[f"warp_tile_{axis}"]) == 0)
        whole = rows[axis] % (tile * rows["split_k"] if axis == "k" else tile) == 0
        possible = possible & (whole | (rows[f"pad_{axis}"] != 0) | np.logical_not(is_contiguous[axis]))
    extent = contiguous(rows)
    for operand, width in effective_widths(rows).items():
        possible = possible & (extent[operand] % width == 0)
    return possible

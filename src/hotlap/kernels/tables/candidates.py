"""Lists of configurations to rank: from timings, from a table, or from kernel names."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.errors import InputError
from hotlap.kernels.candidates import Candidates
from hotlap.kernels.ck.names import FLAGS, is_kernel_name
from hotlap.kernels.tables import roles
from hotlap.kernels.tables.formats import read_sheet
from hotlap.kernels.tables.read import Told, column_order, expand_kernel_names, kernel_names, read_column, split_columns
from hotlap.kernels.tables.timings import row_ids
from hotlap.kernels.values import Columns
from hotlap.model.tables.cells import plain, tidy
from hotlap.model.tables.formats import is_plain_text, read_text


def read_candidates(path: Path, problem: tuple[str, ...] = ()) -> Candidates:
    """The distinct configurations of a table, or the kernels of a text file with one name a line."""
    if is_plain_text(path):
        lines = [tidy(line) for line in read_text(path).splitlines()]
        names = [line for line in lines if line and not line.startswith("#")]
        if names and is_kernel_name(names[0]):
            return Candidates(list(dict.fromkeys(names)))
    sheet = read_sheet(path, lambda name: name in roles.NAMES or "_" in name)
    expand_kernel_names(sheet)
    config = sorted(split_columns(sheet, Told(problem=problem))[1], key=column_order)
    if not config:
        raise InputError(f"{path} has no configuration columns and no Composable Kernel names.")
    return Candidates(distinct_configs({name: read_column(sheet, name) for name in config}, kernel_names(sheet)))


def distinct_configs(config: Columns, names: np.ndarray | None) -> list[dict[str, Any]]:
    """Each configuration once. Those without a name of their own are named after their values."""
    cells = [*config.values()] if names is None else [*config.values(), names]
    first = np.sort(np.unique(row_ids(cells, len(cells[0])), return_index=True)[1])
    uses = Counter([] if names is None else names[first].tolist())
    configs = {}
    for at in first:
        values = {key: bool(column[at]) if key in FLAGS else plain(column[at]) for key, column in config.items()}
        name = "" if names is None else names[at]
        if not name or uses[name] > 1:
            name = f"{name} {','.join(f'{key}={value}' for key, value in values.items())}".strip()
        configs[name] = {"kernel_name": name, **values}
    return list(configs.values())

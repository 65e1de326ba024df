"""From table files to timings: which column is what, and whether its cells make sense."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hotlap.errors import InputError
from hotlap.kernels.ck.names import CODED_KEYS, FLAGS, TILE_KEYS, VECTOR_KEYS, is_kernel_name, parse_kernel_name
from hotlap.kernels.tables import roles
from hotlap.kernels.tables.formats import read_sheets
from hotlap.kernels.tables.timings import Timings, gather
from hotlap.kernels.values import ELEMENT_BYTES, LARGEST_SIZE, SIZES, Columns, dtype_name
from hotlap.model.tables.cells import column_name, tidy
from hotlap.model.tables.sheet import Sheet
from hotlap.system.settings import StrPath

Tables = StrPath | Iterable[StrPath]

_WHOLE = re.compile(r"[mnk]|(tile|block|block_size|warp|warp_tile)_[mnk]|num_warps|split_k|batch_count|hw_num_cus")
_MOST_WORDS = 64  # each is an input of the network
_CK_COLUMNS = (*TILE_KEYS, "pipeline")


@dataclass(frozen=True)
class Told:
    """What the user says about columns, over what their names suggest."""

    problem: Sequence[str] = ()
    config: Sequence[str] = ()
    ignore: Sequence[str] = ()
    time: str | None = None
    """A column, or COLUMN:UNIT."""

    def timed(self) -> tuple[str | None, float | None]:
        """The time's column, and the milliseconds in its unit if that is stated."""
        column, colon, unit = (self.time or "").rpartition(":")
        stated = roles.MILLISECONDS.get(column_name(unit)) if colon else None
        return (column, stated) if stated else (self.time, None)

    def names(self, role: str) -> list[str]:
        given = (self.timed()[0] if role == "time" else getattr(self, role)) or ()
        parts = [given] if isinstance(given, str) else given
        return [column_name(name) for part in parts for name in part.split(",") if name.strip()]


def table_paths(tables: Tables) -> list[Path]:
    return [Path(path).expanduser() for path in ([tables] if isinstance(tables, str | os.PathLike) else tables)]


def read_timings(tables: Tables, told: Told | None = None) -> Timings:
    told = told or Told()
    if not (paths := table_paths(tables)):
        raise InputError("Give at least one table.")

    def is_telling(name: str) -> bool:
        return roles.is_measurement(name) or name in SIZES or name in told.names("time")

    sheets = [sheet for path in paths for sheet in read_sheets(path, is_telling)]
    for sheet in sheets:
        expand_kernel_names(sheet)
    for name in (name for role in ("problem", "config", "ignore", "time") for name in told.names(role)):
        if not any(name in sheet.cells for sheet in sheets):
            raise InputError(f"No table has a column {name!r}. {sheets[0].path} has: {', '.join(sheets[0].cells)}.")
    splits = [split_columns(sheet, told) for sheet in sheets]
    problem = _joined(sheets, [split[0] for split in splits])
    config = _joined(sheets, [split[1] for split in splits])
    if not problem:
        raise InputError(
            f"{sheets[0].path} has no m, n or k. Name the columns that describe the problem with --problem."
        )
    if not config:
        raise InputError(f"{sheets[0].path} has no configuration columns. Name them with --config.")
    _refuse_labels(problem, config, told)
    parts = [_measurements(sheet, told) for sheet in sheets]
    for part, sheet in zip(parts, sheets, strict=True):
        if len(sheets) > 1 and "unitless" not in part and all(name in sheet.cells for name in SIZES):
            _add_missing_unit(part, sheet)
    measured = {name: np.concatenate([p[name] for p in parts]) for name in parts[0] if all(name in p for p in parts)}
    vendor_ms = measured.pop("vendor", None)
    if not (has_unit := "unitless" not in measured):
        measured, vendor_ms = {"latency": measured["unitless"]}, None
    if not {"tflops", "latency"} & set(measured):
        raise InputError("Some tables have only a time, and others only a rate. Train on one kind.")
    names = [kernel_names(sheet) for sheet in sheets]
    named = [part for part in names if part is not None]
    return gather(
        problem,
        config,
        measured,
        vendor_ms=vendor_ms,
        names=np.concatenate(named) if len(named) == len(names) else None,
        is_ck=all(name in problem or name in config for name in (*SIZES, *_CK_COLUMNS)),
        has_unit=has_unit,
    )


def _name_column(sheet: Sheet) -> str | None:
    return next((name for name in roles.NAMES if name in sheet.cells), None)


def kernel_names(sheet: Sheet) -> np.ndarray | None:
    column = _name_column(sheet)
    return None if column is None else np.array([tidy(cell or "") for cell in sheet.cells[column]], dtype=object)


def expand_kernel_names(sheet: Sheet) -> None:
    """CK's sweep tables give the configuration by name alone."""
    names = kernel_names(sheet)
    if names is None or "tile_m" in sheet.cells or not any(map(is_kernel_name, set(names))):
        return
    if (odd := next((at for at, name in enumerate(names) if not is_kernel_name(name)), None)) is not None:
        raise sheet.error(odd, str(_name_column(sheet)), "where other rows have a Composable Kernel name")
    parsed = {name: parse_kernel_name(name) for name in set(names)}
    vectors = VECTOR_KEYS if any(config[key] for config in parsed.values() for key in VECTOR_KEYS) else ()
    for key in ("dtype", "layout", *TILE_KEYS, *CODED_KEYS, *FLAGS, *vectors):
        sheet.cells.setdefault(key, np.array([parsed[name][key] for name in names], dtype=object))


def split_columns(sheet: Sheet, told: Told) -> tuple[list[str], list[str]]:
    """The names of the problem's columns, and of the configuration's."""
    is_ck = all(name in sheet.cells for name in _CK_COLUMNS)
    usual = sheet.problem or (*roles.PROBLEM, *(roles.CK_PROBLEM if is_ck else ()))
    problem, config = [], []
    for name in sheet.cells:
        if name in told.names("ignore") or name in told.names("time"):
            continue
        if name in told.names("config"):
            config.append(name)
        elif name in told.names("problem") or name in usual or roles.SETTING.fullmatch(name):
            problem.append(name)
        elif not roles.is_label(name) and not roles.is_measurement(name):
            config.append(name)
    return problem, config


def read_column(sheet: Sheet, name: str) -> np.ndarray:
    if name == "dtype":
        words = sheet.words(name)
        spelled = {word: dtype_name(word) for word in dict.fromkeys(words)}
        for word, dtype in spelled.items():
            if dtype not in ELEMENT_BYTES and not sheet.problem:
                raise sheet.error(words.tolist().index(word), name, f"which is none of {', '.join(ELEMENT_BYTES)}")
        return np.array([spelled[word] for word in words], dtype=object)
    if not _WHOLE.fullmatch(name) and name not in (*FLAGS, "num_stages"):
        return sheet.numbers_or_words(name)
    values, least = sheet.numbers(name, flags=name in FLAGS), 1 if _WHOLE.fullmatch(name) else 0
    if (bad := ~((values >= least) & (values <= LARGEST_SIZE) & (values == np.floor(values)))).any():
        wanted = "true or false" if name in FLAGS else f"a whole number of at least {least}"
        raise sheet.error(int(bad.argmax()), name, f"where {wanted} belongs")
    return values


def column_order(name: str) -> tuple[bool, str, int]:
    """Sizes and tiles first, and m before n before k."""
    stem = re.sub("(^|_)[mnk]$", "", name)
    return bool(stem) and not stem.startswith(("tile", "block")), stem, "mnk".find(name[-1])


def _joined(sheets: list[Sheet], names: list[list[str]]) -> Columns:
    """The named columns of all sheets, end to end, in an order that does not depend on the files'."""
    columns = {}
    for name in sorted(set().union(*names), key=column_order):
        lacking = [sheet for sheet, own in zip(sheets, names, strict=True) if name not in own]
        if lacking and roles.SETTING.fullmatch(name):
            continue
        if lacking and name not in ("split_k", *VECTOR_KEYS):
            raise InputError(
                f"{lacking[0].path} has no column {name}, and other tables do. Add it, or --ignore {name}."
            )
        unset = float(name == "split_k")
        parts = [read_column(s, name) if name in s.cells else np.full(len(s), unset) for s in sheets]
        if len({part.dtype.kind for part in parts}) > 1:
            parts = [sheet.words(name) for sheet in sheets]
        cells = np.concatenate(parts)
        columns[name] = cells if cells.dtype.kind == "f" else cells.astype(str)
    return columns


def _refuse_labels(problem: Columns, config: Columns, told: Told) -> None:
    """A result or a row number among the features would give away the answer, and spoil the validation."""
    for name, cells in (problem | config).items():
        distinct = len(np.unique(cells))
        if cells.dtype.kind != "f" and distinct > _MOST_WORDS:
            raise InputError(
                f"Column {name} holds {distinct} different words; the limit is {_MOST_WORDS}. Use --ignore {name}."
            )
        if name in config and name not in told.names("config") and distinct > max(16, len(cells) / 2):
            raise InputError(
                f"Column {name} differs in most rows, so it looks like a measurement or a label. "
                f"Use --ignore {name}, or --config {name} if it is an option of the kernel."
            )


def _measurements(sheet: Sheet, told: Told) -> dict[str, np.ndarray]:
    claimed = {*told.names("ignore"), *told.names("config"), *told.names("problem")}
    free = [name for name in sheet.cells if name not in claimed]
    own = [name for name in free if roles.is_own_result(name)]
    measured = {}
    rates = [] if told.time else [name for name in own if roles.tflops_unit(name)]
    if rates:
        measured["tflops"] = sheet.numbers(rates[0]) * (roles.tflops_unit(rates[0]) or 1)
    times = told.names("time") or [name for name in own if roles.time_unit(name)]
    if len(times) > 1:
        times = [name for name in times if re.fullmatch("(latency|time)_[a-z]+", name)] or times
    if len(times) > 1:
        raise InputError(f"{sheet.path} has several times: {', '.join(times)}. Choose one with --time.")
    if times and times[0] in sheet.cells:
        unit = told.timed()[1] or roles.time_unit(times[0])
        measured["latency" if unit else "unitless"] = sheet.numbers(times[0]) * (unit or 1)
    if not measured:
        if not told.time and (unitless := next(filter(roles.is_time, own), None)):
            raise InputError(
                f"{sheet.path}: the column {unitless} has no unit. Say --time {unitless}:ms, or :s, :us or :ns."
            )
        raise InputError(f"{sheet.path} has no time or rate, such as latency_ms or tflops. It has: {', '.join(free)}.")
    if bandwidth := next(filter(roles.is_bandwidth, own), None):
        measured["bandwidth"] = sheet.numbers(bandwidth)
    if validity := next((name for name in roles.VALIDITY if name in free), None):
        valid = sheet.numbers(validity, flags=True) > 0
        measured = {name: np.where(valid, values, np.nan) for name, values in measured.items()}
    for name in free:
        if roles.VENDOR.fullmatch(name) and (unit := roles.time_unit(name)):
            times_ms = sheet.numbers(name) * unit
            measured.setdefault("vendor", np.where(np.isfinite(times_ms) & (times_ms > 0), times_ms, np.nan))
    return measured


def _add_missing_unit(measured: dict[str, np.ndarray], sheet: Sheet) -> None:
    """Let a GEMM table of times be joined with one of rates."""
    work = 2e-9 * np.prod([sheet.numbers(name) for name in (*SIZES, "batch_count") if name in sheet.cells], axis=0)
    for missing, present in (("tflops", "latency"), ("latency", "tflops")):
        if missing not in measured:
            measured[missing] = work / np.where(measured[present] > 0, measured[present], np.nan)

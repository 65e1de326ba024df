"""Reading tables of timings: any plain table, CK's benchmark JSON and `autotune`'s records."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from hotlap.errors import InputError
from hotlap.kernels.records import Record, read_records
from hotlap.kernels.tables import roles
from hotlap.model.tables import formats
from hotlap.model.tables.cells import column_name, tidy
from hotlap.model.tables.formats import SUFFIXES, Expected, Readings, Row, from_rows, suffix_of
from hotlap.model.tables.sheet import MISSING, Sheet

IsTelling = Callable[[str], bool]
"""Knows a column name that marks the header row, below any title."""

_MOST_ROWS = 50_000_000
_NO_RESULT = re.compile(rf"{MISSING.pattern}|[+-]?inf(inity)?|fail(ed|ure)?|error|oom|timeout|invalid")
_SPREADSHEET_ERROR = re.compile(r"#([^\s#]+[!?]|N/?[ADV]|#+)")  # #DIV/0! and #N/A in any language; a narrow column


class _NoRows(InputError):
    """A JSON document of another kind, such as the metadata that lies beside a folder's tables."""


def read_sheets(path: Path, is_telling: IsTelling = roles.is_measurement) -> list[Sheet]:
    """Every table in a file or a folder."""
    if path.is_dir():
        return _folder(path, is_telling)
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if suffix_of(path) == ".json":
        sheets = [_json(path)]
    elif suffix_of(path) in formats.JSON_LINES and (records := read_records(formats.read_bytes(path))):
        sheets = [_from_records(path, records)]
    else:
        header = "with columns such as m, n, k, tile_m and latency_ms"
        expected = Expected(partial(_find_header, is_telling), header, _is_comment, "kernels", _MOST_ROWS)
        sheets = formats.read_tables(path, expected)
    return [replace(sheet, missing=_NO_RESULT) for sheet in formats.with_rows(path, sheets)]


def read_sheet(path: Path, is_telling: IsTelling = roles.is_measurement) -> Sheet:
    return formats.only_sheet(path, read_sheets(path, is_telling))


def _folder(folder: Path, is_telling: IsTelling) -> list[Sheet]:
    sheets = []
    for file in sorted(folder.iterdir()):
        if suffix_of(file) in SUFFIXES and not file.name.startswith((".", "~$")):
            try:
                sheets += read_sheets(file, is_telling)
            except _NoRows:
                continue
    if not sheets:
        raise InputError(f"{folder} holds no table: no file of rows ends in {', '.join(SUFFIXES)}.")
    return sheets


def _json(path: Path) -> Sheet:
    document = formats.read_json(path)
    entries = document.get("results") if isinstance(document, dict) else document
    if not isinstance(entries, list) or not all(isinstance(entry, dict | str) for entry in entries):
        raise _NoRows(f"{path} is not a benchmark file: it needs a list of results, or a list of rows.")
    if not any(isinstance(entry, dict) and {"kernel_config", "benchmarks"} & set(entry) for entry in entries):
        return from_rows(path, [{"kernel_name": entry} if isinstance(entry, str) else entry for entry in entries])
    rows = []
    for at, entry in enumerate(entries):
        try:
            stated = document.get("metadata") or {} if isinstance(document, dict) else {}
            config = {key: stated[key] for key in ("dtype", "layout") if key in stated} | entry["kernel_config"]
            name = {"kernel_name": config.pop("name")} if "name" in config else {}
            rows += [{**name, **config, **run} for run in entry["benchmarks"]]
        except (KeyError, TypeError) as error:
            raise InputError(f"{path}: result {at + 1} needs a kernel_config and a list of benchmarks.") from error
    return from_rows(path, rows)


def _from_records(path: Path, records: list[Record]) -> Sheet:
    rows = [{**r.problem, **config, "latency_ms": ms} for r in records for config, ms in r.timings]
    return from_rows(path, rows, problem=list(dict.fromkeys(column_name(key) for r in records for key in r.problem)))


def _find_header(is_telling: IsTelling, readings: Readings) -> tuple[str, int] | None:
    """A title may stand above the header, so only the header can say what separates the columns."""
    scores = {
        (mark, at): _header_score(rows[at], is_telling)
        for at in range(formats.HEADER_WITHIN_ROWS)
        for mark, rows in readings.items()
        if at < len(rows)
    }
    return max(scores, key=scores.__getitem__) if any(scores.values()) else None


def _header_score(cells: Row, is_telling: IsTelling) -> int:
    """The number of column names in a row, if a telling one is among them."""
    names = [name for name in map(column_name, cells) if name[:1].isalpha()]
    return len(names) if any(map(is_telling, names)) else 0


def _is_comment(row: Row, width: int) -> bool:
    first = tidy(row[0])
    return first.startswith("#") and not (len(row) >= width and _SPREADSHEET_ERROR.fullmatch(first))

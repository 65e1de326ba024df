"""Reading Parquet, delimited text, JSON rows, Composable Kernel's benchmark JSON and `autotune`'s records."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.errors import InputError, brief, import_extra
from hotlap.kernels.records import Record, read_records
from hotlap.kernels.tables import roles
from hotlap.kernels.tables.sheet import Sheet
from hotlap.kernels.values import column_name

_HEADER_WITHIN_LINES = 50
_SUFFIXES = (".parquet", ".csv", ".tsv", ".json", ".jsonl")
_MOST_TEXT_BYTES = 1 << 30
_MOST_ROWS = 50_000_000
_SPREADSHEET_ERROR = re.compile(r"#([^\s#]+[!?]|N/?[ADV]|#+)")  # #DIV/0! and #N/A in any language; a narrow column


def table_files(paths: Iterable[Path]) -> list[Path]:
    """A folder stands for its tables of one kind, so that a JSON file and its Parquet copy do not both count."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
            continue
        visible = sorted(file for file in path.iterdir() if not file.name.startswith((".", "~$")))
        kinds = ([file for file in visible if file.suffix.lower() == suffix] for suffix in _SUFFIXES)
        if not (found := next(filter(None, kinds), None)):
            raise InputError(f"{path} holds no table: no file ends in {', '.join(_SUFFIXES)}.")
        files += found
    return files


def read_sheet(path: Path, is_telling: Callable[[str], bool] = roles.is_measurement) -> Sheet:
    """`is_telling` knows a column name that marks the header row, below any title."""
    reader = {".parquet": _parquet, ".pq": _parquet, ".json": _json, ".jsonl": _json_lines}.get(path.suffix.lower())
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a workbook. Save the sheet as CSV UTF-8.")
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    sheet = reader(path) if reader else _delimited(path, is_telling)
    if not len(sheet):
        raise InputError(f"{path} has no rows.")
    return sheet


def _check_size(path: Path) -> None:
    if path.stat().st_size > _MOST_TEXT_BYTES:
        raise InputError(f"{path} is over {_MOST_TEXT_BYTES >> 30} GiB, the limit for text. Save it as Parquet.")


def read_text(path: Path) -> str:
    try:
        _check_size(path)
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from error


def _sheet(path: Path, columns: Iterable[tuple[str, np.ndarray]], **details: Any) -> Sheet:
    sheet = Sheet(path, {}, **details)
    for header, cells in columns:
        name = column_name(header)
        if name in sheet.cells:
            raise InputError(f"{path} has two columns named {name}. Rename or remove one.")
        if name:
            sheet.cells[name], sheet.spelling[name] = cells, header.strip()
    return sheet


def _objects(values: Iterable[Any]) -> np.ndarray:
    scalars = (str, int, float, type(None))
    return np.array([value if isinstance(value, scalars) else str(value) for value in values], dtype=object)


def _parquet(path: Path) -> Sheet:
    arrow, parquet = import_extra("pyarrow", "kernels"), import_extra("pyarrow.parquet", "kernels")
    try:
        with parquet.ParquetFile(path) as file:
            if (rows := file.metadata.num_rows) > _MOST_ROWS:
                raise InputError(f"{path} has {rows:,} rows; the limit is {_MOST_ROWS:,}. Train on a part of it.")
            table = file.read()
        arrays = [column.to_numpy() for column in table.columns]
    except InputError:
        raise
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} is damaged, or is not Parquet: {brief(error)}") from error
    arrays = [array if array.dtype.kind in "biuf" else _objects(array) for array in arrays]
    return _sheet(path, zip(table.column_names, arrays, strict=True))


def _from_rows(path: Path, rows: list[dict[str, Any]], **details: Any) -> Sheet:
    headers = dict.fromkeys(key for row in rows for key in row)
    return _sheet(path, ((key, _objects(row.get(key) for row in rows)) for key in headers), **details)


def _json(path: Path) -> Sheet:
    _check_size(path)
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is not JSON: {brief(error)}") from error
    entries = document.get("results") if isinstance(document, dict) else document
    if not isinstance(entries, list) or not all(isinstance(entry, dict | str) for entry in entries):
        raise InputError(f"{path} is not a benchmark file: it needs a list of results, or a list of rows.")
    if not any(isinstance(entry, dict) and {"kernel_config", "benchmarks"} & set(entry) for entry in entries):
        return _from_rows(path, [{"kernel_name": entry} if isinstance(entry, str) else entry for entry in entries])
    rows = []
    for at, entry in enumerate(entries):
        try:
            stated = document.get("metadata") or {} if isinstance(document, dict) else {}
            config = {key: stated[key] for key in ("dtype", "layout") if key in stated} | entry["kernel_config"]
            name = {"kernel_name": config.pop("name")} if "name" in config else {}
            rows += [{**name, **config, **run} for run in entry["benchmarks"]]
        except (KeyError, TypeError) as error:
            raise InputError(f"{path}: result {at + 1} needs a kernel_config and a list of benchmarks.") from error
    return _from_rows(path, rows)


def _json_lines(path: Path) -> Sheet:
    _check_size(path)
    if records := read_records(path):
        return _from_records(path, records)
    rows = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            rows[number] = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number} is not JSON: {brief(error)}") from error
        if not isinstance(rows[number], dict):
            raise InputError(f"{path}, line {number} is not a row. JSON Lines has one object on each line.")
    return _from_rows(path, list(rows.values()), lines=list(rows))


def _from_records(path: Path, records: list[Record]) -> Sheet:
    rows = [{**r.problem, **config, "latency_ms": ms} for r in records for config, ms in r.timings]
    return _from_rows(path, rows, problem=list(dict.fromkeys(column_name(key) for r in records for key in r.problem)))


def _delimited(path: Path, is_telling: Callable[[str], bool]) -> Sheet:
    text = read_text(path)
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text: it holds zero bytes. Save it as CSV UTF-8.")
    lines = io.StringIO(text).readlines()
    try:
        first, delimiter = _find_header(path, lines, is_telling)
        reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
        header = next(reader)
        width = max(at for at, cell in enumerate(header) if cell.strip()) + 1
        rows, numbers = [], []
        for row in reader:
            if not "".join(row).strip() or _is_comment(row, width) or row == header:
                continue
            if len(row) < width or "".join(row[len(header) :]).strip():
                raise InputError(
                    f"{path}, line {first + reader.line_num}: {len(row)} cells, but the header has {width}."
                )
            rows.append(row[:width])
            numbers.append(first + reader.line_num)
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as CSV: {brief(error)}.") from error
    columns = zip(header, (np.array(cells, dtype=object) for cells in zip(*rows, strict=True)), strict=False)
    return _sheet(path, columns, lines=numbers, usual_decimal_mark="." if delimiter == "," else None)


def _is_comment(row: list[str], width: int) -> bool:
    return row[0].startswith("#") and not (len(row) >= width and _SPREADSHEET_ERROR.fullmatch(row[0].strip()))


def _find_header(path: Path, lines: list[str], is_telling: Callable[[str], bool]) -> tuple[int, str]:
    """The line, and the delimiter, that give the most column names with a telling one among them."""
    best, found = 0, None
    for at, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [name for name in map(column_name, cells) if name[:1].isalpha()]
            if len(names) > best and any(map(is_telling, names)):
                best, found = len(names), (at, delimiter)
    if found is None:
        raise InputError(f"{path} has no header row with columns such as m, n, k, tile_m and latency_ms.")
    return found

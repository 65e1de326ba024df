"""Reading Parquet, delimited text, workbooks, JSON rows, CK's benchmark JSON and `autotune`'s records."""

import csv
import importlib
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.errors import InputError, brief, import_extra
from hotlap.kernels.records import Record, read_records
from hotlap.kernels.tables import roles
from hotlap.kernels.tables.sheet import Sheet
from hotlap.kernels.values import column_name, plain, tidy

IsTelling = Callable[[str], bool]
"""Knows a column name that marks the header row, below any title."""

_HEADER_WITHIN_LINES = 50
_PARQUET, _JSON = (".parquet", ".pq"), (".json", ".jsonl", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_SUFFIXES = (".csv", ".tsv", *_PARQUET, *_JSON, *_WORKBOOKS)
_COMPRESSORS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
# Among all the code pages, a lone µ is anyone's guess.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_MOST_TEXT_BYTES = 1 << 30
_MOST_ROWS = 50_000_000
_SPREADSHEET_ERROR = re.compile(r"#([^\s#]+[!?]|N/?[ADV]|#+)")  # #DIV/0! and #N/A in any language; a narrow column
_TOTAL = re.compile(r"(grand_|sub_?)?totals?")


class _NoRows(InputError):
    """A JSON document of another kind, such as the metadata that lies beside a folder's tables."""


def read_sheets(path: Path, is_telling: IsTelling = roles.is_measurement) -> list[Sheet]:
    """Every table in a file or a folder."""
    if path.is_dir():
        return _folder(path, is_telling)
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    suffix = _suffix(path)
    if suffix in _WORKBOOKS:
        sheets = _workbook(path, is_telling)
    elif is_plain_text(path):
        sheets = [_delimited(path, is_telling)]
    else:
        sheets = [_parquet(path) if suffix in _PARQUET else _json(path) if suffix == ".json" else _json_lines(path)]
    if not (filled := list(filter(len, sheets))):
        raise InputError(f"{path} has no rows.")
    return filled


def read_sheet(path: Path, is_telling: IsTelling = roles.is_measurement) -> Sheet:
    first, *others = read_sheets(path, is_telling)
    if others:
        raise InputError(f"{path} holds {len(others) + 1} tables, where one is needed. Save that one by itself.")
    return first


def is_plain_text(path: Path) -> bool:
    return _suffix(path) not in (*_PARQUET, *_JSON, *_WORKBOOKS)


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSORS else path).suffix.lower()


def _folder(folder: Path, is_telling: IsTelling) -> list[Sheet]:
    sheets = []
    for file in sorted(folder.iterdir()):
        if _suffix(file) in _SUFFIXES and not file.name.startswith((".", "~$")):
            try:
                sheets += read_sheets(file, is_telling)
            except _NoRows:
                continue
    if not sheets:
        raise InputError(f"{folder} holds no table: no file of rows ends in {', '.join(_SUFFIXES)}.")
    return sheets


def _read_bytes(path: Path) -> bytes:
    opener = importlib.import_module(_COMPRESSORS.get(path.suffix.lower(), "io")).open
    try:
        with opener(path, "rb") as file:
            content = file.read(_MOST_TEXT_BYTES + 1) if path.stat().st_size <= _MOST_TEXT_BYTES else None
    except Exception as error:  # each decompressor has its own kinds
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or brief(error)}.") from error
    if content is None or len(content) > _MOST_TEXT_BYTES:
        raise InputError(f"{path} is over {_MOST_TEXT_BYTES >> 30} GiB, the limit for text. Save it as Parquet.")
    return content


def read_text(path: Path) -> str:
    import charset_normalizer

    # Its limit on symbols and its own ranking are meant for prose: they take some valid UTF-8 for Windows-1252.
    readings = charset_normalizer.from_bytes(_read_bytes(path), cp_isolation=_ENCODINGS, threshold=math.inf)
    found = max(readings, key=lambda reading: reading.multi_byte_usage, default=None)
    if found is None or "\0" in (text := str(found)):
        raise InputError(f"{path} is not text in UTF-8, Windows-1252, or UTF-16 with a byte-order mark.")
    return text


def _sheet(path: Path | str, columns: Iterable[tuple[str, np.ndarray]], **details: Any) -> Sheet:
    sheet = Sheet(str(path), {}, **details)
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
    text = read_text(path)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is not JSON: {brief(error)}") from error
    entries = document.get("results") if isinstance(document, dict) else document
    if not isinstance(entries, list) or not all(isinstance(entry, dict | str) for entry in entries):
        raise _NoRows(f"{path} is not a benchmark file: it needs a list of results, or a list of rows.")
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
    if records := read_records(_read_bytes(path)):
        return _from_records(path, records)
    rows = {}
    for number, line in enumerate(io.StringIO(read_text(path), newline=None), 1):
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


def _workbook(path: Path, is_telling: IsTelling) -> list[Sheet]:
    """Its visible sheets that have a header row."""
    calamine = import_extra("python_calamine", "kernels")
    try:
        with calamine.CalamineWorkbook.from_path(path) as book:
            shown = [page.name for page in book.sheets_metadata if page.visible == calamine.SheetVisibleEnum.Visible]
            pages = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in shown}
    except (calamine.CalamineError, OSError) as error:
        raise InputError(f"{path} is damaged, or is not a workbook: {brief(error)}") from error
    sheets = []
    for name, cells in pages.items():
        rows = [[cell if isinstance(cell, int | float) else str(cell) for cell in map(plain, row)] for row in cells]
        scores = [_header_score(row, is_telling) for row in rows[:_HEADER_WITHIN_LINES]]
        if any(scores):
            first = scores.index(max(scores))
            sheets.append(_below_header(f"{path} (sheet {name})", enumerate(rows[first:], first + 1), None))
    if not sheets:
        raise _no_header(path)
    return sheets


def _delimited(path: Path, is_telling: IsTelling) -> Sheet:
    lines = io.StringIO(read_text(path), newline=None).readlines()
    try:
        # A title may stand above the header, so only the header can say what separates the columns.
        scores = {
            (at, mark): _header_score(next(csv.reader([line], delimiter=mark, skipinitialspace=True)), is_telling)
            for at, line in enumerate(lines[:_HEADER_WITHIN_LINES])
            for mark in ",;\t|"
        }
        if not any(scores.values()):
            raise _no_header(path)
        first, delimiter = max(scores, key=scores.__getitem__)
        reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
        rows = ((first + reader.line_num, row) for row in reader)
        return _below_header(str(path), rows, "." if delimiter == "," else None)
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as CSV: {brief(error)}.") from error


def _header_score(cells: Sequence[Any], is_telling: IsTelling) -> int:
    """The number of column names in a row, if a telling one is among them."""
    names = [name for name in map(column_name, cells) if name[:1].isalpha()]
    return len(names) if any(map(is_telling, names)) else 0


def _no_header(path: Path) -> InputError:
    return InputError(f"{path} has no header row with columns such as m, n, k, tile_m and latency_ms.")


def _below_header(where: str, numbered_rows: Iterable[tuple[int, list[Any]]], decimal_mark: str | None) -> Sheet:
    """The first row is the header."""
    remaining = iter(numbered_rows)
    header = next(remaining)[1]
    width = max(at for at, cell in enumerate(header) if tidy(cell)) + 1
    rows, numbers = [], []
    for number, row in remaining:
        if not any(map(tidy, row)) or _is_comment(row, width) or row == header:
            continue
        if len(row) < width or any(map(tidy, row[len(header) :])):
            raise InputError(f"{where}, line {number}: {len(row)} cells, but the header has {width}.")
        rows.append(row[:width])
        numbers.append(number)
    if rows and _TOTAL.fullmatch(column_name(next(filter(tidy, rows[-1]), ""))):  # sums can pass for a shape
        raise InputError(f"{where}, line {numbers[-1]} is a row of totals. Remove it.")
    columns = (np.array(cells, dtype=object) for cells in zip(*rows, strict=True))
    return _sheet(where, zip(map(str, header), columns, strict=False), lines=numbers, usual_decimal_mark=decimal_mark)


def _is_comment(row: list[Any], width: int) -> bool:
    first = tidy(row[0])
    return first.startswith("#") and not (len(row) >= width and _SPREADSHEET_ERROR.fullmatch(first))

"""Reading delimited text, workbooks, Parquet and JSON rows."""

import csv
import importlib
import io
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.errors import InputError, brief, import_extra
from hotlap.model.tables.cells import column_name, plain, tidy
from hotlap.model.tables.sheet import Sheet

Row = list[Any]
Readings = dict[str, list[Row]]
"""A file's first rows, as each delimiter would cut them."""

HEADER_WITHIN_ROWS = 50
PARQUET, JSON_LINES = (".parquet", ".pq"), (".jsonl", ".ndjson")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", *PARQUET, ".json", *JSON_LINES, *WORKBOOKS)
_FIRST_ROWS = 4 * HEADER_WITHIN_ROWS
_COMPRESSORS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
# Among all the code pages, a lone µ is anyone's guess.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_MOST_TEXT_BYTES = 1 << 30
_TOTAL = re.compile(r"(grand_|sub_?)?totals?")


@dataclass(frozen=True)
class Expected:
    """What differs between one kind of table and another."""

    find_header: Callable[[Readings], tuple[str, int] | None]
    """Gives the delimiter, and the header's place below any title."""
    header: str
    """Completes "has no header row"."""
    is_comment: Callable[[Row, int], bool]
    """Of a row, and the header's width."""
    extra: str
    most_rows: int
    has_prose: bool = False
    """A cell may then span lines, and say anything."""
    keeps_empty_rows: bool = False
    """Where each row gets an answer, one of empty cells must hold its place."""


class TwoHeaders(Exception):
    """From `find_header`: the delimiter, and the places of two rows that could each be the header."""


def read_tables(path: Path, expected: Expected) -> list[Sheet]:
    """Those of one file that have rows."""
    suffix = suffix_of(path)
    if suffix in WORKBOOKS:
        sheets = _workbook(path, expected)
    elif suffix in PARQUET:
        sheets = [_parquet(path, expected)]
    elif suffix in JSON_LINES:
        sheets = [_json_lines(path)]
    else:
        sheets = [_json(path) if suffix == ".json" else _delimited(path, expected)]
    return with_rows(path, sheets)


def with_rows(path: Path, sheets: list[Sheet]) -> list[Sheet]:
    if not (filled := list(filter(len, sheets))):
        raise InputError(f"{path} has no rows.")
    return filled


def only_sheet(path: Path, sheets: list[Sheet]) -> Sheet:
    if len(sheets) > 1:
        raise InputError(f"{path} holds {len(sheets)} tables, where one is needed. Save that one by itself.")
    return sheets[0]


def is_plain_text(path: Path) -> bool:
    return suffix_of(path) not in (*PARQUET, ".json", *JSON_LINES, *WORKBOOKS)


def suffix_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSORS else path).suffix.lower()


def read_bytes(path: Path) -> bytes:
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
    readings = charset_normalizer.from_bytes(read_bytes(path), cp_isolation=_ENCODINGS, threshold=math.inf)
    found = max(readings, key=lambda reading: reading.multi_byte_usage, default=None)
    if found is None or "\0" in (text := str(found)):
        raise InputError(f"{path} is not text in UTF-8, Windows-1252, or UTF-16 with a byte-order mark.")
    return text


def read_lines(path: Path) -> list[str]:
    """Not by splitlines, which also cuts at form feeds and at Unicode's separators."""
    return io.StringIO(read_text(path), newline=None).readlines()


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is not JSON: {brief(error)}") from error


def from_columns(path: Path | str, columns: Iterable[tuple[str, np.ndarray]], **details: Any) -> Sheet:
    sheet = Sheet(str(path), {}, **details)
    for header, cells in columns:
        name = column_name(header)
        if name in sheet.cells:
            raise InputError(f"{path} has two columns named {name}. Rename or remove one.")
        if name:
            is_plain = cells.dtype.kind in "biuf" and cells.ndim == 1
            sheet.cells[name], sheet.spelling[name] = cells if is_plain else _objects(cells), header.strip()
    return sheet


def from_rows(path: Path | str, rows: list[dict[str, Any]], **details: Any) -> Sheet:
    headers = dict.fromkeys(key for row in rows for key in row)
    return from_columns(path, ((str(key), _objects(row.get(key) for row in rows)) for key in headers), **details)


def _objects(values: Iterable[Any]) -> np.ndarray:
    scalars = (str, int, float, type(None))
    return np.array([value if isinstance(value, scalars) else str(value) for value in values], dtype=object)


def _parquet(path: Path, expected: Expected) -> Sheet:
    arrow, parquet = import_extra("pyarrow", expected.extra), import_extra("pyarrow.parquet", expected.extra)
    try:
        with parquet.ParquetFile(path) as file:
            if (rows := file.metadata.num_rows) > expected.most_rows:
                raise InputError(f"{path} has {rows:,} rows; the limit is {expected.most_rows:,}. Use a part of it.")
            table = file.read()
        arrays = [column.to_numpy() for column in table.columns]
    except InputError:
        raise
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} is damaged, or is not Parquet: {brief(error)}") from error
    return from_columns(path, zip(table.column_names, arrays, strict=True))


def _json(path: Path) -> Sheet:
    rows = read_json(path)
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise InputError(f"{path} is not a table: it needs a list of objects, one for each row.")
    return from_rows(path, rows)


def _json_lines(path: Path) -> Sheet:
    rows = {}
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        try:
            rows[number] = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number} is not JSON: {brief(error)}") from error
        if not isinstance(rows[number], dict):
            raise InputError(f"{path}, line {number} is not a row. JSON Lines has one object on each line.")
    return from_rows(path, list(rows.values()), lines=list(rows), blank_rows=max(rows, default=0) - len(rows))


def _workbook(path: Path, expected: Expected) -> list[Sheet]:
    """Its visible sheets that have a header row."""
    calamine = import_extra("python_calamine", expected.extra)
    try:
        with calamine.CalamineWorkbook.from_path(path) as book:
            shown = [page.name for page in book.sheets_metadata if page.visible == calamine.SheetVisibleEnum.Visible]
            pages = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in shown}
    except (calamine.CalamineError, OSError) as error:
        raise InputError(f"{path} is damaged, or is not a workbook: {brief(error)}") from error
    sheets = []
    for name, cells in pages.items():
        rows = [[cell if isinstance(cell, int | float) else str(cell) for cell in map(plain, row)] for row in cells]
        where = f"{path} (sheet {name})"
        try:
            found = expected.find_header({"": rows[:_FIRST_ROWS]})
        except TwoHeaders as doubt:
            raise _two_headers(where, *doubt.args[1:]) from None
        if found:
            sheets.append(_below_header(where, enumerate(rows[found[1] :], found[1] + 1), None, expected))
            sheets[-1].title_rows = sum(any(map(tidy, row)) for row in rows[: found[1]])
    if not sheets:
        raise _no_header(path, expected)
    return sheets


def _delimited(path: Path, expected: Expected) -> Sheet:
    lines = read_lines(path)
    try:
        starts = {mark: _first_rows(lines, mark, expected.has_prose) for mark in ",;\t|"}
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as CSV: {brief(error)}.") from error
    try:
        found = expected.find_header({mark: list(rows.values()) for mark, rows in starts.items()})
    except TwoHeaders as doubt:
        mark, *places = doubt.args
        raise _two_headers(str(path), *(list(starts[mark])[at] for at in places)) from None
    if not found:
        raise _no_header(path, expected)
    delimiter, first = found[0], list(starts[found[0]])[found[1]]
    rows = _numbered_rows(path, lines, first, delimiter, expected.has_prose)
    # The reader gives one empty cell for a line of spaces, as it does for a pair of quotes.
    rows = ((at, row if len(row) > 1 or tidy(lines[at - 1]) else []) for at, row in rows)
    sheet = _below_header(str(path), rows, "." if delimiter == "," else None, expected)
    sheet.title_rows = sum(bool(tidy(line)) for line in lines[:first])
    return sheet


def _first_rows(lines: list[str], delimiter: str, may_span_lines: bool) -> dict[int, Row]:
    """By the index of the line on which each starts."""
    rows = {}
    for first in range(min(len(lines), 1 if may_span_lines else _FIRST_ROWS)):
        part = lines[: 10 * _FIRST_ROWS] if may_span_lines else lines[first : first + 1]
        reader, start = csv.reader(part, delimiter=delimiter, skipinitialspace=True), first
        try:
            for row in itertools.islice(reader, _FIRST_ROWS):
                rows[start], start = row, first + reader.line_num
        except csv.Error:  # under the wrong delimiter, a quote can open a cell that never ends
            if not rows:
                raise
    return rows


def _numbered_rows(path: Path, lines: list[str], first: int, mark: str, is_prose: bool) -> Iterator[tuple[int, Row]]:
    # A stray quote in prose would swallow the rows that follow it.
    reader, number = csv.reader(lines[first:], delimiter=mark, skipinitialspace=True, strict=is_prose), first + 1
    if is_prose and mark == "\t" and len({line.count(mark) for line in lines[first:] if line.strip()}) == 1:
        yield from enumerate(map(_between_tabs, lines[first:]), number)
        return
    try:
        for row in reader:
            yield number, row
            number = first + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number} cannot be read as CSV: {brief(error)}. Check its quotes.") from error


def _between_tabs(line: str) -> Row:
    """Many programs that write tabs leave quotes as they are."""
    try:
        return next(csv.reader([line], delimiter="\t", strict=True))
    except csv.Error:
        return line.removesuffix("\n").split("\t")


def _two_headers(where: str, first: int, second: int) -> InputError:
    return InputError(
        f"The header of {where} could be line {first + 1} or line {second + 1}. "
        "Name its columns with --column, or remove what is above it."
    )


def _no_header(path: Path, expected: Expected) -> InputError:
    return InputError(f"{path} has no header row {expected.header}.")


def _below_header(
    where: str, numbered_rows: Iterable[tuple[int, Row]], decimal_mark: str | None, expected: Expected
) -> Sheet:
    """The first row is the header."""
    remaining = iter(numbered_rows)
    header = next(remaining)[1]
    width = max(at for at, cell in enumerate(header) if tidy(cell)) + 1
    rows: list[Row] = []
    numbers, blank, between = [], 0, 0
    empty: list[int] = []
    for number, row in remaining:
        if not any(map(tidy, row)):
            if row and expected.keeps_empty_rows:
                empty.append(number)
            else:
                blank += 1
            continue
        if expected.is_comment(row, width) or (row == header and (width > 1 or not expected.has_prose)):
            continue
        if len(row) < width or any(map(tidy, row[len(header) :])):
            raise InputError(f"{where}, line {number}: {len(row)} cells, but the header has {width}.")
        if len(rows) + len(empty) >= expected.most_rows:
            raise InputError(f"{where} has over {expected.most_rows:,} rows, which is the limit. Use a part of it.")
        if empty:
            rows += [[""] * width] * len(empty)
            numbers += empty
            empty = []
        rows.append(row[:width])
        numbers.append(number)
        between = blank
    # Sums can pass for values.
    if rows and not expected.has_prose and _TOTAL.fullmatch(column_name(next(filter(tidy, rows[-1]), ""))):
        raise InputError(f"{where}, line {numbers[-1]} is a row of totals. Remove it.")
    columns = zip(map(str, header), (np.array(cells, dtype=object) for cells in zip(*rows, strict=True)), strict=False)
    passed_over = {"blank_rows": between, "empty_last_rows": len(empty)}
    return from_columns(where, columns, lines=numbers, usual_decimal_mark=decimal_mark, **passed_over)

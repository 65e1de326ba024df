"""One file's cells, before any column has a meaning."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from hotlap.errors import InputError
from hotlap.model.tables.cells import FLAG_WORDS, category, tidy

MISSING = re.compile(r"|-+|[–—]|#?n/?a|nan|none|null")
_PLAIN, _OTHER_NOTATION = re.compile(r"[0-9.eE+-]*"), re.compile(r",\d|\.\d{3}\.\d")
_NOTATIONS = {
    mark: re.compile(rf"[+-]?(\d+|[1-9]\d{{0,2}}([{group} '’]\d{{3}})+)?([{mark}]\d*)?(e[+-]?\d+)?")
    for mark, group in ((".", ","), (",", "."))
}


@dataclass
class Sheet:
    path: str  # the file, and in a workbook the sheet
    cells: dict[str, np.ndarray]  # by column name
    spelling: dict[str, str] = field(default_factory=dict)  # the headers as they were written
    lines: list[int] | None = None
    usual_decimal_mark: str | None = "."  # where no cell settles it
    problem: list[str] | None = None  # if the file itself says
    missing: re.Pattern[str] = MISSING  # how a cell says that it has no number
    blank_rows: int = 0  # passed over, between the others
    title_rows: int = 0  # passed over, above the header
    empty_last_rows: int = 0  # of delimiters alone, as spreadsheets leave them

    def __len__(self) -> int:
        return len(next(iter(self.cells.values()), ()))

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}" if self.lines else f"{self.path}, row {row + 1}"

    def error(self, row: int, name: str, complaint: str) -> InputError:
        cell = self.cells[name][row : row + 1].tolist()[0]
        return InputError(f"{self.place(row)}: {name} is {cell!r}, {complaint}.")

    def numbers(self, name: str, flags: bool = False) -> np.ndarray:
        """NaN where a cell is empty or says that it has none. Any other text is an error."""
        values, unreadable = self._parse(name, flags)
        if unreadable is not None:
            raise self.error(unreadable, name, "which is not a number")
        return values

    def words(self, name: str) -> np.ndarray:
        cells = self.cells[name].tolist()
        spelled = {cell: category(cell) for cell in set(cells) if cell == cell}
        return np.array([spelled.get(cell, "none") for cell in cells], dtype=object)

    def numbers_or_words(self, name: str) -> np.ndarray:
        values, unreadable = self._parse(name, flags=True)
        return values if unreadable is None and np.isfinite(values).all() else self.words(name)

    def _parse(self, name: str, flags: bool) -> tuple[np.ndarray, int | None]:
        cells = self.cells[name]
        if cells.dtype.kind in "biuf":
            return cells.astype(np.float64), None
        listed = cells.tolist()
        if self._has_only_points and (values := _plain_numbers(listed)) is not None:
            return values, None
        parsed = {cell: self._number(cell, flags) for cell in dict.fromkeys(listed)}
        for cell, value in parsed.items():
            if value is None:
                return cells, listed.index(cell)
        return np.array([parsed[cell] for cell in listed], np.float64), None

    def _number(self, cell: Any, flags: bool) -> float | None:
        if not isinstance(cell, str):
            return math.nan if cell is None else float(cell)
        text = tidy(cell).lower()
        if text.isascii() and text.isdigit():
            return float(text)
        if flags and text in FLAG_WORDS:
            return float(FLAG_WORDS[text])
        if self.missing.fullmatch(text):
            return math.nan
        readings = _readings(text)
        if len(set(readings.values())) > 1 and self._decimal_mark is None:
            raise InputError(
                f"{self.path}: {cell!r} could be {readings['.']:g} or {readings[',']:g}. "
                "Save the table without thousands separators."
            )
        if len(set(readings.values())) > 1:
            return readings[str(self._decimal_mark)]
        return next(iter(readings.values()), None)

    @cached_property
    def _has_only_points(self) -> bool:
        """Whether no cell could have a decimal comma, or points between its thousands."""
        texts = ("\n".join(map(str, cells.tolist())) for cells in self.cells.values() if cells.dtype.kind == "O")
        return self.usual_decimal_mark == "." and not any(map(_OTHER_NOTATION.search, texts))

    @cached_property
    def _decimal_mark(self) -> str | None:
        """The mark of the cells that can be read only one way: 0,25 settles what 1,024 means."""
        marks = set()
        for cells in self.cells.values():
            for cell in set(cells.tolist()):
                if isinstance(cell, str) and len(readings := _readings(tidy(cell).lower())) == 1:
                    marks |= set(readings)
        if not marks:
            return self.usual_decimal_mark
        return marks.pop() if len(marks) == 1 else None


def _plain_numbers(cells: list[Any]) -> np.ndarray | None:
    """A short cut for a column as programs write it."""
    with suppress(TypeError, ValueError):
        if _PLAIN.fullmatch("".join(cells)):
            return np.array([float(cell) if cell else math.nan for cell in cells])
    return None


def is_number(cell: Any) -> bool:
    return bool(_readings(tidy(cell).lower())) if isinstance(cell, str) else cell is not None and cell == cell


def _readings(text: str) -> dict[str, float]:
    """The value of `text` under each decimal mark that fits it."""
    readings = {}
    text = text.replace("−", "-")
    for mark, notation in _NOTATIONS.items():
        if notation.fullmatch(text) and re.match(r"[+-]?[.,]?\d", text):
            readings[mark] = float(re.sub(rf"[^\de+{mark}-]", "", text).replace(",", "."))
    return readings

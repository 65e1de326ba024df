"""Finding the header of a table of samples, whose columns may be called anything."""

from collections import Counter
from collections.abc import Collection

from hotlap.model.tables.cells import column_name, tidy
from hotlap.model.tables.formats import HEADER_WITHIN_ROWS, Readings, Row
from hotlap.model.tables.sheet import is_number

_LIKELIEST_FIRST = ("", "\t", ";", "|", ",")  # prose and decimals hold commas by themselves
_MOST_TITLE_ROWS = 5
"""That are as wide as the table."""
_MOST_WORDS_IN_A_NAME = 8


def find_header(telling: Collection[str], readings: Readings) -> tuple[str, int] | None:
    """The first row as wide as the table, or one soon after it that has a `telling` name."""
    marks = [mark for mark in _LIKELIEST_FIRST if mark in readings]
    mark = max(marks, key=lambda mark: _regular_rows(readings[mark]))
    if _regular_rows(readings[mark]) and (at := _header_in(readings[mark], telling)) is not None:
        first = next((row for row in readings[mark] if _used(row)), [])
        # One column, whose texts hold the mark.
        if _tells(readings[mark][at], telling) or not (len(first) == 1 and _tells(first, telling)):
            return mark, at
    rows = readings[marks[-1]]
    filled = [at for at, row in enumerate(rows) if _used(row)][: _MOST_TITLE_ROWS + 1]
    if named := [at for at in filled if _tells(rows[at], telling) and _is_names(rows, at, True)]:
        return marks[-1], max(named, key=lambda at: _used(rows[at]))
    # With nothing else to go by, only one word can be told from a title or a sample.
    if filled and _used(first := rows[filled[0]]) == 1 and tidy(first[0]).isidentifier():
        return marks[-1], filled[0]
    return None


def _used(row: Row) -> int:
    return max((at + 1 for at, cell in enumerate(row) if tidy(cell)), default=0)


def _regular_rows(rows: list[Row]) -> int:
    """How many have the commonest number of cells, if that is over 1."""
    width, count = next(iter(Counter(len(row) for row in rows if _used(row)).most_common()), (0, 0))
    widest = max((len(row) for row in rows if _used(row)), default=0)
    if width == 1 < widest and sum(map(bool, map(_used, rows))) <= _MOST_TITLE_ROWS:  # a title above a row or two
        width, count = widest, sum(len(row) == widest for row in rows)
        return count * (count > 1)
    return count * (width > 1)


def _header_in(rows: list[Row], telling: Collection[str]) -> int | None:
    widths = Counter(_used(row) for row in rows if _used(row))
    width = max(widths, key=lambda width: (widths[width], width))
    # The first column has no name where pandas wrote its index.
    full = [
        at for at, row in enumerate(rows[:HEADER_WITHIN_ROWS]) if _used(row) >= width and all(map(tidy, row[1:width]))
    ]
    named = [at for at in full[: _MOST_TITLE_ROWS + 1] if _tells(rows[at], telling)]
    named.sort(key=lambda at: -sum(column_name(cell) in telling for cell in rows[at]))

    def is_likely(at: int) -> bool:
        # Lower down, a telling name beside numbers is more often a class that happens to be called so.
        return at in named and (at == full[0] or not any(map(is_number, rows[at])))

    return next((at for at in (*named, *full[:1]) if _is_names(rows, at, is_likely(at))), None)


def _tells(row: Row, telling: Collection[str]) -> bool:
    return any(column_name(cell) in telling for cell in row)


def _is_names(rows: list[Row], at: int, is_likely: bool) -> bool:
    """Not a value that its column has again; and unless it is likely, no numbers or sentences."""
    header = rows[at]
    names = [tidy(cell) for cell in header if tidy(cell)]
    numbers = [name for name in names if is_number(name)]
    count_columns = len(numbers) > 2 and numbers == [str(count) for count in range(len(numbers))]  # as pandas does
    if not is_likely and ((numbers and not count_columns) or any(map(_is_sentence, names))):
        return False
    pairs = (pair for row in rows[at + 1 :] if row != header for pair in zip(header, row, strict=False))
    return len(header) == 1 or not any(name == cell and tidy(name) and not is_number(name) for name, cell in pairs)


def _is_sentence(name: str) -> bool:
    words = len(name.split())
    return words > _MOST_WORDS_IN_A_NAME or (words > 2 and name.endswith((".", "!")))

"""Finding the header of a table of samples, whose columns may be called anything."""

from collections import Counter
from collections.abc import Collection

from hotlap.model.tables.cells import column_name, tidy
from hotlap.model.tables.formats import HEADER_WITHIN_ROWS, Readings, Row, TwoHeaders
from hotlap.model.tables.sheet import is_number

_LIKELIEST_FIRST = ("", "\t", ";", "|", ",")  # prose and decimals hold commas by themselves
_MOST_TITLE_ROWS = 5
"""That are as wide as the table."""
_MOST_WORDS_IN_A_NAME = 8


def find_header(certain: Collection[str], telling: Collection[str], readings: Readings) -> tuple[str, int] | None:
    """The first row below any title. A `telling` name could also be a sample's cell, and a `certain` one could not."""
    marks = [mark for mark in _LIKELIEST_FIRST if mark in readings]
    mark = max(marks, key=lambda mark: _regular_rows(readings[mark]))
    if _regular_rows(readings[mark]):
        first = next((row for row in readings[mark] if _used(row)), [])
        at = _header_in(mark, readings[mark], certain, telling)
        # One column, whose texts hold the mark.
        if at is not None and (_count(readings[mark][at], telling) or not (len(first) == 1 and _count(first, telling))):
            return mark, at
    mark, rows = marks[-1], readings[marks[-1]]
    filled = [at for at, row in enumerate(rows) if _used(row)][: _MOST_TITLE_ROWS + 1]
    if named := [at for at in filled if _count(rows[at], telling) and _is_names(rows, at, True)]:
        at = max(named, key=lambda at: _used(rows[at]))
        if not (_count(rows[at], certain) or _is_below_a_title(rows, at, telling)):
            raise TwoHeaders(mark, filled[0], at)
        return mark, at
    # With nothing else to go by, only one word can be told from a title or a sample.
    if filled and _used(first := rows[filled[0]]) == 1 and tidy(first[0]).isidentifier():
        return mark, filled[0]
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


def _header_in(mark: str, rows: list[Row], certain: Collection[str], telling: Collection[str]) -> int | None:
    widths = Counter(_used(row) for row in rows if _used(row))
    width = max(widths, key=lambda width: (widths[width], width))
    # The first column has no name where pandas wrote its index.
    full = [
        at for at, row in enumerate(rows[:HEADER_WITHIN_ROWS]) if _used(row) >= width and all(map(tidy, row[1:width]))
    ]
    if not full:
        return None
    first = next((at for at in range(full[0]) if not _is_title(rows[at], width)), full[0])
    later = [at for at in full[: _MOST_TITLE_ROWS + 1] if at > first and _count(rows[at], telling)]
    later.sort(key=lambda at: -_count(rows[at], telling))
    # A telling name beside numbers is more often a class that happens to be called so.
    later = [at for at in later if _is_names(rows, at, not any(map(is_number, rows[at])))]
    told = _count(rows[first], telling)
    # A single column's name, over texts that hold the mark, looks like a title.
    named = next((at for at in range(first) if _used(rows[at]) == 1 and _count(rows[at], telling)), None)
    if named is not None and told and not _count(rows[first], certain):
        raise TwoHeaders(mark, named, first)
    for at in later:
        if _count(rows[at], certain) > told or (not told and _is_below_a_title(rows, at, telling)):
            return at
    if later and not told:
        raise TwoHeaders(mark, first, later[0])
    if first < full[0] and not told:  # a header with a gap in it, or a title in two cells
        raise TwoHeaders(mark, first, full[0])
    return first if _is_names(rows, first, bool(told)) else None


def _is_title(row: Row, width: int) -> bool:
    filled = sum(bool(tidy(cell)) for cell in row)
    return not filled or _used(row) < width or filled == 1 < width


def _is_below_a_title(rows: list[Row], at: int, telling: Collection[str]) -> bool:
    above, header = [row for row in rows[:at] if _used(row)], rows[at]
    if any(_used(row) == 1 and _count(row, telling) for row in above):
        return False
    if all(_is_title(row, _used(header)) for row in above):
        return True
    # Of two rows of one width, the upper is a title only if it stands alone over nothing but telling names.
    if len(above) > 1 or _count(header, telling) < _used(header):
        return False
    if _used(header) > 1:
        return not _used(rows[at - 1])
    is_set_off = not _used(rows[at - 1]) and any(map(_used, rows[at + 1 : at + 2]))
    return is_set_off or column_name(header[0]) == "text"


def _count(row: Row, names: Collection[str]) -> int:
    return len({name for name in map(column_name, row) if name in names})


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

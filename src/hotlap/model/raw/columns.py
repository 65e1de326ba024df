"""Which columns of a table are a model's inputs and its labels, and their values."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.errors import InputError
from hotlap.model.raw.header import find_header
from hotlap.model.samples import MAX_CALLS
from hotlap.model.signature import Feed, Signature, ValueSpec, is_float, quoted
from hotlap.model.tables import formats
from hotlap.model.tables.cells import FLAG_WORDS, column_name, plain, tidy
from hotlap.model.tables.sheet import MISSING, Sheet, is_number

_OF_TEXT = {
    *("text", "sentence", "sentence1", "sentence2", "review", "content", "message", "comment", "body", "title"),
    *("query", "question", "passage", "document", "answer", "premise", "hypothesis"),
}
_OF_FILES = {"file", "file_name", "filename", "path", "image", "picture", "audio"}
_ROW_NUMBER = re.compile(r"(.*_)?(id|idx|index)|unnamed_\d+|index_level_\d+")
_LABEL = re.compile(r"(labels?|targets?|class|category|y)(_name|_text)?")
_WORDS = re.compile(r"[^\W\d]\S*\s+\S*[^\W\d]")
_FILE = re.compile(r"\.[A-Za-z]\w{1,3}$")
_LOOKED_AT = 1000
_MOST_WORDS_BESIDE_A_USUAL_NAME = 3
_EXACT_INTEGERS = 2**53


def is_frame(samples: Any) -> bool:
    """A pandas or Polars table, without importing either."""
    return hasattr(samples, "columns") and hasattr(samples, "to_numpy")


def read_table(samples: Any, named: Collection[str], known: Collection[str], has_prose: bool) -> Sheet:
    """From a file, a data frame or a dict of columns. The user `named` some columns, and the model has `known` ones."""
    if not isinstance(samples, Path):
        columns = {str(key): _column(samples[key]) for key in (samples.columns if is_frame(samples) else samples)}
        if len({len(cells) for cells in columns.values()}) > 1:
            raise InputError("The table's columns differ in length.")
        sheet = formats.from_columns("The table", columns.items())
        return formats.with_rows(Path(sheet.path), [sheet])[0]
    asked = {column_name(part) for name in named for part in (name, *name.split(","))}
    usual = {"label", "target"} | (_OF_TEXT | _OF_FILES if has_prose else set())
    certain = asked | ({column_name(name) for name in known} - usual)
    header = "that names its columns. Add one"
    if has_prose and formats.suffix_of(samples) == ".txt":
        header += ", or for one sample a line, name no column"
    elif has_prose:
        header += ", or save one sample a line as a .txt file"

    def is_comment(row: formats.Row, width: int) -> bool:
        return not has_prose and len(row) < width and tidy(row[0]).startswith("#")

    find = partial(find_header, certain, certain | usual)
    expected = formats.Expected(find, header, is_comment, "tables", MAX_CALLS, has_prose, keeps_empty_rows=True)
    return formats.only_sheet(samples, formats.read_tables(samples, expected))


def _column(values: Any) -> np.ndarray:
    if isinstance(values, list | tuple) and not all(isinstance(value, int | float | np.number) for value in values):
        return np.fromiter((plain(value) for value in values), object)  # NumPy would make text of the numbers
    return np.atleast_1d(values.to_numpy() if hasattr(values, "to_numpy") else values)


def find_columns(sheet: Sheet, names: Sequence[str]) -> list[str]:
    """Whatever their letter case. One name may also list several, with commas."""
    names = [part for name in names for part in ([name] if column_name(name) in sheet.cells else name.split(","))]
    if missing := [name for name in names if column_name(name) not in sheet.cells]:
        raise InputError(f"{sheet.path} has no column {quoted(missing)}. It has {_listed(sheet, sheet.cells)}.")
    return [column_name(name) for name in names]


def _listed(sheet: Sheet, columns: Collection[str]) -> str:
    return quoted([sheet.spelling[name] for name in columns])


def is_usual_name(column: str) -> bool:
    return column in _OF_TEXT | _OF_FILES


def has_clear_header(sheet: Sheet) -> bool:
    """Whether a file's first row differs enough from the others not to be a sample itself."""
    names = sheet.spelling
    cells = {name: [text for text in map(tidy, sheet.cells[name][:_LOOKED_AT]) if text] for name in names}
    for name, texts in cells.items():
        if texts and all(map(is_number, texts)) and not (_is_value(names[name]) or _is_empty(names[name])):
            return True
    is_usual = any(is_usual_name(name) or _is_not_a_feature(name) for name in names)
    if is_usual and all(len(spelt.split()) <= _MOST_WORDS_BESIDE_A_USUAL_NAME for spelt in names.values()):
        return True
    # Single words, of which one is over sentences and another over classes that do not include it.
    has_sentences = any(2 * sum(" " in text for text in texts) > len(texts) for texts in cells.values())
    has_classes = any(texts and 2 * len({text.lower() for text in texts}) <= len(texts) for texts in cells.values())
    return has_sentences and has_classes and all(spelt.isidentifier() for spelt in names.values())


def in_known_order(columns: list[str], known: Sequence[str]) -> list[str]:
    """A column that the model knows by name has only one place."""
    order = [column_name(name) for name in known]
    if sorted(columns) == sorted(order):
        return order
    if len(columns) == len(order) and any(a != b and a in order for a, b in zip(columns, order, strict=True)):
        raise InputError(f"The model's columns are {quoted(list(known))}. Give --column in that order.")
    return columns


def _is_not_a_feature(name: str) -> bool:
    return bool(_ROW_NUMBER.fullmatch(name) or _LABEL.fullmatch(name))


def only_candidate(sheet: Sheet, besides: Collection[str], of_files: bool) -> str:
    """The one column that holds texts, or paths."""
    known, pattern = (_OF_FILES, _FILE) if of_files else (_OF_TEXT, _WORDS)
    texts = {
        name: words
        for name, cells in sheet.cells.items()
        if name not in besides and not _is_not_a_feature(name)
        if (
            words := [
                cell for cell in cells[:_LOOKED_AT] if isinstance(cell, str) and tidy(cell) and not is_number(cell)
            ]
        )
    }
    likely = [name for name in texts if name in known or any(pattern.search(cell.strip()) for cell in texts[name])]
    if len(found := likely or list(texts)) == 1:
        return found[0]
    what, pair = ("paths", "") if of_files else ("text", ", or twice for pairs of texts")
    if found:
        raise InputError(f"{sheet.path} has {what} in {_listed(sheet, found)}. Give --column to choose{pair}.")
    raise InputError(f"{sheet.path} has no column of {what}. Name one of {_listed(sheet, sheet.cells)} with --column.")


def texts_in(sheet: Sheet, name: str, trimmed: bool) -> list[str]:
    """An empty cell is an empty text, so that the rows keep their places."""
    cells = ("" if cell is None or cell != cell else str(plain(cell)) for cell in sheet.cells[name].tolist())
    return [cell.strip() for cell in cells] if trimmed else list(cells)


def labels_in(sheet: Sheet, name: str) -> list[Any]:
    labels = [cell.strip() if isinstance(cell, str) else cell for cell in sheet.cells[name].tolist()]
    for row, label in enumerate(labels):
        if label is None or label == "" or label != label:
            raise sheet.error(row, name, "and every row needs a label")
    return labels


def matrix_width(signature: Signature) -> int | str | None:
    """Of the input that takes all the columns. It is 0 if each input takes one column."""
    specs = signature.inputs
    if specs and all(spec.is_tensor and spec.shape and spec.shape[1:] in ([], [1]) for spec in specs):
        return 0
    if len(specs) == 1 and specs[0].is_tensor and specs[0].shape and len(specs[0].shape) == 2:
        width = specs[0].shape[1]
        if isinstance(width, int) or is_float(specs[0].dtype):  # any number of integers are tokens
            return width
    takes = ", ".join(f"'{spec.name}' {spec.describe()}" for spec in specs[:8])
    raise InputError(
        f"A table feeds a model with one input for each column, or one matrix, and this one takes {takes}. Give a .npz "
        "or .npy file or, for its tokenizer or processor, name its Hugging Face folder or hf://owner/repo."
    )


def takes_one_text(signature: Signature) -> bool:
    return [spec.dtype.kind for spec in signature.inputs] == ["O"] and matrix_width(signature) == 0


def model_columns(sheet: Sheet, signature: Signature, named: Sequence[str], besides: Collection[str]) -> list[str]:
    """Those that feed a tabular model, in its order."""
    width, inputs = matrix_width(signature), signature.input_names
    if named:
        columns = find_columns(sheet, named)
    elif width == 0 and (len(inputs) > 1 or column_name(inputs[0]) in sheet.cells):
        return find_columns(sheet, inputs)
    elif takes_one_text(signature):
        return [only_candidate(sheet, besides, of_files=False)]
    else:
        columns = _features(sheet, width or 1, besides, signature.inputs[0].dtype.kind == "O")
    if isinstance(count := len(inputs) if width == 0 else width, int) and len(columns) != count:
        raise InputError(
            f"The model takes {count} column(s), and {sheet.path} gives {len(columns)}: {_listed(sheet, columns)}. "
            "Name the model's with --column, in its order."
        )
    return columns


def _features(sheet: Sheet, width: int | str, besides: Collection[str], takes_text: bool) -> list[str]:
    """Every column or, if that is too many, those that are not words, the rows' numbers or labels."""
    columns = [name for name in sheet.cells if name not in besides]
    if len(columns) != width and not takes_text:
        columns = [name for name in columns if not _holds_words(sheet.cells[name][:_LOOKED_AT])]
    rest = [name for name in columns if not _is_not_a_feature(name)]
    if len(columns) == width and rest != columns:
        raise InputError(
            f"The model takes {width} column(s), and {sheet.path} has that many only with "
            f"{_listed(sheet, [name for name in columns if name not in rest])}, which may be row numbers or labels. "
            "Name the model's with --column, in its order."
        )
    return rest if len(rest) == width or not isinstance(width, int) else columns


def _holds_words(cells: np.ndarray) -> bool:
    return not any(map(_is_value, cells)) and not all(map(_is_empty, cells))


def _is_empty(cell: Any) -> bool:
    return cell is None or bool(MISSING.fullmatch(tidy(cell).lower()))


def _is_value(cell: Any) -> bool:
    return is_number(cell) or (isinstance(cell, str) and tidy(cell).lower() in FLAG_WORDS)


def table_inputs(sheet: Sheet, signature: Signature, columns: Sequence[str], trimmed: bool) -> Feed:
    """Every row, as the model's inputs."""
    specs = signature.inputs
    groups: Mapping[str, Sequence[str]] = (
        {specs[0].name: columns} if len(specs) == 1 else {s.name: [c] for s, c in zip(specs, columns, strict=True)}
    )
    first = [sheet.cells[name][0] for name in columns]
    is_words = not any(map(_is_value, first)) and any(isinstance(cell, str) and tidy(cell) for cell in first)
    if sheet.lines and len(columns) > 1 and is_words and all(is_float(s.dtype) for s in specs):
        raise InputError(f"{sheet.place(0)} holds no number. If it gives the units, remove it.")
    feed = {}
    for spec in specs:
        matrix = np.stack([_values(sheet, name, spec, trimmed) for name in groups[spec.name]], axis=1)
        feed[spec.name] = matrix if len(spec.shape or ()) == 2 else matrix[:, 0]
    return feed


def _values(sheet: Sheet, name: str, spec: ValueSpec, trimmed: bool) -> np.ndarray:
    if spec.dtype.kind == "O":
        return np.array(texts_in(sheet, name, trimmed), dtype=object)
    values = sheet.numbers(name, flags=True)
    with np.errstate(all="ignore"):
        cast = values.astype(spec.dtype)
        if is_float(spec.dtype):
            lost = np.isfinite(values) & ~np.isfinite(cast)
        else:
            lost = (cast != values) | (np.abs(values) >= _EXACT_INTEGERS)
    if lost.any():
        raise sheet.error(int(lost.argmax()), name, f"which input '{spec.name}' cannot take as {spec.dtype.name}")
    return cast

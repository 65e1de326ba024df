"""What the user gave, as rows in their order: from lines, a table, a folder or Python's own values."""

import itertools
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.errors import InputError
from hotlap.model import sample_files
from hotlap.model.raw import columns as tables
from hotlap.model.raw.encoding import Sample
from hotlap.model.raw.preprocessing import Preprocessing
from hotlap.model.samples import MAX_CALLS
from hotlap.model.signature import Feed, Signature, quoted
from hotlap.model.tables import formats
from hotlap.model.tables.cells import column_name, tidy
from hotlap.model.tables.sheet import Sheet

log = logging.getLogger("hotlap")

SUBFOLDERS = "subfolders"
MOST_FILES = 1_000_000
_LITTER = {"thumbs.db", "desktop.ini", "__macosx"}
_BESIDE_SAMPLES = {".md", ".txt", ".xml", ".yaml", ".yml", *formats.SUFFIXES}
_ABOUT_THE_FOLDER = {"readme", "license", "licence"}
_PASSED_OVER, _IN_TABLE_ORDER = "were passed over.", "The model does not name its columns"


@dataclass(frozen=True)
class Rows:
    preprocessing: Preprocessing
    """With the columns that were read."""
    samples: Sequence[Sample] = ()
    arrays: Feed = field(default_factory=dict)
    """A tabular model's inputs, in place of samples."""
    labels: list[Any] | None = None
    files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """They go into reports, so they hold no text or file name."""
    lines: list[int] = field(default_factory=list)
    """The line of each row, if blank ones were passed over."""

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values()), self.samples))

    def feed(self, rows: range, signature: Signature) -> Feed:
        if self.arrays:
            return {name: array[rows.start : rows.stop] for name, array in self.arrays.items()}
        feed = self.preprocessing.encode(self.samples[rows.start : rows.stop], signature)
        try:
            return signature.coerce({name: feed[name] for name in signature.input_names if name in feed})
        except InputError as error:
            raise InputError(f"{self.samples[rows.start][0]}: {error}") from None


def read_rows(
    given: Any, signature: Signature, preprocessing: Preprocessing, columns: Sequence[str] = (), labels: Any = None
) -> Rows:
    """`given` is a Path, a table or an iterable of samples."""
    is_path = isinstance(given, Path)
    if preprocessing.kind == "table":
        tables.matrix_width(signature)  # if it takes no table, a file's faults are beside the point
    if is_path and not given.exists():
        raise InputError(f"The samples {given} do not exist.")
    if is_path and not (given.is_dir() or given.is_file()):
        raise InputError(f"The samples {given} are a pipe or a device. Save them as a file.")
    names_a_column = isinstance(labels, str) and not _names_a_file(labels)
    is_lines = False
    if _is_table(given, signature, preprocessing, bool(columns) or names_a_column):
        rows = _of_table(given, signature, preprocessing, columns, labels)
    elif columns:
        raise InputError("--column is for a table, which these samples are not.")
    elif is_path and given.is_dir():
        rows = _of_folder(given, preprocessing, labels == SUBFOLDERS if names_a_column else False)
    elif is_path:
        rows = _of_file(given, preprocessing)
        is_lines = not _is_one_file(given, preprocessing)
    else:
        values = itertools.islice(given, MAX_CALLS + 1)
        rows = Rows(preprocessing, [(_place(at, value, preprocessing), value) for at, value in enumerate(values)])
    if not 0 < len(rows) <= MAX_CALLS:
        fault = f"over {MAX_CALLS:,} samples, which is the limit" if len(rows) else "no samples"
        raise InputError(f"{given if is_path else 'The list'} holds {fault}.")
    if preprocessing.kind == "text":
        rows = _singly_or_in_pairs(rows, bool(columns))
    elif preprocessing.kind == "table" and not rows.arrays:
        rows = _as_one_column(rows, signature)
    if labels is None or rows.labels:
        return rows
    return replace(rows, labels=_labels_apart(labels, len(rows), given if is_lines else None))


def is_about_reading(note: str) -> bool:
    """Whether it tells of how the samples were saved or named, and not of their values."""
    return note.endswith(_PASSED_OVER) or note.startswith(_IN_TABLE_ORDER)


def _names_a_file(labels: str) -> bool:
    return Path(labels).suffix.lower() in (".txt", ".npy", ".npz") or Path(labels).expanduser().is_file()


def _is_table(given: Any, signature: Signature, preprocessing: Preprocessing, names_columns: bool) -> bool:
    if not isinstance(given, Path):
        return tables.is_frame(given) or isinstance(given, Mapping)
    if given.is_dir() or formats.suffix_of(given) in formats.SUFFIXES:
        return given.is_file()
    return names_columns or (preprocessing.kind == "table" and not tables.takes_one_text(signature))


def _place(at: int, value: Any, preprocessing: Preprocessing) -> str:
    is_file = preprocessing.kind != "text" and isinstance(value, str | os.PathLike)
    return os.fspath(value) if is_file else f"Sample {at}"


def _singly_or_in_pairs(rows: Rows, is_deliberate: bool) -> Rows:
    """A reranker gives a score for a single text too, which means nothing."""
    are_pairs, *others = {isinstance(value, tuple | list | np.ndarray) for _, value in rows.samples}
    if others:
        raise InputError("Some of the samples are pairs of texts, and some are not.")
    if are_pairs == rows.preprocessing.pairs:
        return rows
    if not are_pairs and not is_deliberate:
        raise InputError("The model was tuned on pairs of texts. Give two columns of a table, or a list of pairs.")
    return replace(rows, preprocessing=replace(rows.preprocessing, pairs=are_pairs))


def _as_one_column(rows: Rows, signature: Signature) -> Rows:
    """For a model that cuts its own text into words."""
    if not (tables.takes_one_text(signature) and all(isinstance(value, str) for _, value in rows.samples)):
        raise InputError("The model takes a table: a file of rows, a data frame, or a dict of columns.")
    (spec,), texts = signature.inputs, np.array([value for _, value in rows.samples], dtype=object)
    return replace(rows, arrays={spec.name: texts[:, None] if len(spec.shape or ()) == 2 else texts})


def _of_table(
    given: Any, signature: Signature, preprocessing: Preprocessing, named: Sequence[str], labels: Any
) -> Rows:
    is_tabular, recorded = preprocessing.kind == "table", preprocessing.columns
    has_prose = not is_tabular or any(spec.dtype.kind == "O" for spec in signature.inputs)
    label = [labels] if isinstance(labels, str) else []
    by_input = signature.input_names if is_tabular and tables.matrix_width(signature) == 0 else []
    sheet = tables.read_table(given, [*named, *label], [*recorded, *by_input], has_prose)
    if label and column_name(labels) not in sheet.cells and _names_a_file(labels):
        label = []
    label = tables.find_columns(sheet, label)
    trimmed = isinstance(given, Path) and formats.is_plain_text(given)
    if is_tabular:
        columns = tables.model_columns(sheet, signature, named or recorded, label)
    elif named or len(recorded) > 1 or (recorded and column_name(recorded[0]) in sheet.cells):
        columns = tables.find_columns(sheet, named or recorded)
    else:
        columns = [tables.only_candidate(sheet, label, of_files=preprocessing.kind != "text")]
    if named:
        columns = tables.in_known_order(columns, recorded or by_input)
    if set(label) & set(columns):
        raise InputError(f"The column '{labels}' is an input of the model, so it cannot be the labels too.")
    spelt, notes = [sheet.spelling[name] for name in columns], _about_rows_passed_over(sheet)
    is_named = bool(named) or {column_name(name) for name in (*recorded, *by_input)} >= set(columns)
    has_keys = not isinstance(given, Path) or not (trimmed or formats.suffix_of(given) in formats.WORKBOOKS)
    if has_prose and not (is_named or label or has_keys or tables.has_clear_header(sheet)):
        raise InputError(
            f"The first row of {sheet.path} could be a sample as well as a header. "
            "If it is the header, name the model's columns with --column. If not, add a header."
        )
    if len(columns) > 1 and not is_named:
        notes.append(f"{_IN_TABLE_ORDER}, so they were taken in the table's order: {quoted(spelt)}.")
    # A name that hotlap only guessed at is not kept, in case it is a sample after all.
    is_sure = is_named or len(columns) > 1 or tables.is_usual_name(columns[0]) or not has_prose
    if recorded and not is_named:
        log.warning(
            "%s has no column %s, so %s was read. --column names another.", sheet.path, quoted(recorded), quoted(spelt)
        )
    elif not is_sure:
        log.warning("Read the column %s of %s. --column names another.", quoted(spelt), sheet.path)
    kept = spelt if is_sure else recorded
    lines = sheet.lines if sheet.lines and sheet.blank_rows else []
    rows = Rows(replace(preprocessing, columns=kept) if kept != recorded else preprocessing, notes=notes, lines=lines)
    rows = replace(rows, labels=tables.labels_in(sheet, label[0]) if label else None)
    if is_tabular:
        return replace(rows, arrays=tables.table_inputs(sheet, signature, columns, trimmed))
    return replace(rows, samples=_in_columns(sheet, columns, given, preprocessing.kind, trimmed))


def _in_columns(sheet: Sheet, columns: list[str], given: Any, kind: str, trimmed: bool) -> list[Sample]:
    if len(columns) > (2 if kind == "text" else 1):
        raise InputError(f"The model takes one column{', or a pair' * (kind == 'text')}, not {len(columns)}.")
    cells = [tables.texts_in(sheet, name, trimmed) for name in columns]
    values: Iterable[Any] = cells[0] if len(cells) == 1 else zip(*cells, strict=True)
    samples = [(sheet.place(row), value) for row, value in enumerate(values)]
    return samples if kind == "text" else _as_paths(samples, given.parent if isinstance(given, Path) else Path())


def _as_paths(samples: list[Sample], folder: Path) -> list[Sample]:
    """Named in a file that lies in `folder`."""
    return [(f"{folder / name} ({where})", folder / name) for where, name in samples]


def _is_one_file(path: Path, preprocessing: Preprocessing) -> bool:
    return preprocessing.kind in ("pictures", "sound") and formats.suffix_of(path) != ".txt"


def _of_file(path: Path, preprocessing: Preprocessing) -> Rows:
    """One sample a line, or one picture or clip."""
    are_files = preprocessing.kind in ("pictures", "sound")
    if _is_one_file(path, preprocessing):
        return Rows(preprocessing, [(str(path), path)])
    lines = formats.read_lines(path)
    if len(lines) > 2 * MAX_CALLS:
        raise InputError(f"{path} has {len(lines):,} lines, and the limit is {MAX_CALLS:,} samples.")
    filled = {number: line.strip() for number, line in enumerate(lines, 1) if tidy(line)}
    has_cells = len(filled) > 1 and any("\t" in line for line in filled.values())
    if has_cells and len({lines[number - 1].count("\t") for number in filled}) == 1:
        raise InputError(
            f"{path} looks like a table, as every line has the same number of tabs. "
            "Give --column, or name it .tsv. If each line is one sample, replace the tabs."
        )
    blank = max(filled, default=0) - len(filled)
    samples: list[Sample] = [(f"{path}, line {number}", line) for number, line in filled.items()]
    samples = _as_paths(samples, path.parent) if are_files else samples
    return Rows(preprocessing, samples, notes=_about(blank, "blank line(s)"), lines=list(filled) if blank else [])


def _about_rows_passed_over(sheet: Sheet) -> list[str]:
    return [
        *_about(sheet.title_rows, "line(s) above the header"),
        *_about(sheet.blank_rows, "blank line(s)"),
        *_about(sheet.empty_last_rows, "empty row(s) at the end"),
    ]


def _about(count: int, what: str) -> list[str]:
    return [f"{count:,} {what} {_PASSED_OVER}"] if count else []


def _of_folder(folder: Path, preprocessing: Preprocessing, subfolders_are_labels: bool) -> Rows:
    def is_sample(file: Path) -> bool:
        suffix, is_about = file.suffix.lower(), file.stem.lower() in _ABOUT_THE_FOLDER
        if preprocessing.kind == "text" and suffix == ".txt":
            return not is_about
        return suffix not in _BESIDE_SAMPLES and not (is_about and not suffix)

    found = _files_in(folder)
    files, others = list(filter(is_sample, found)), list(itertools.filterfalse(is_sample, found))
    if others:
        log.warning("These files in %s are not samples: %s.", folder, quoted([str(file) for file in others]))
    labels = None
    if subfolders_are_labels:
        if loose := [file for file in files if len(file.parts) == 1]:
            raise InputError(f"{folder / loose[0]} has no label. Put each file in a subfolder named for its class.")
        labels = [file.parts[0] for file in files]
    samples: list[Sample] = [(str(folder / file), folder / file) for file in files]
    if preprocessing.kind == "text":
        if strays := [where for where, file in samples if file.suffix.lower() != ".txt"]:
            raise InputError(f"The model takes text, and {strays[0]} is not a .txt file.")
        samples = [(where, "".join(formats.read_lines(file)).strip()) for where, file in samples]
    return Rows(preprocessing, samples, labels=labels, files=[file.as_posix() for file in files])


def _files_in(folder: Path) -> list[Path]:
    """At any depth, by their paths from the folder, in natural order."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error

    def is_shown(name: str) -> bool:
        return not name.startswith(".") and name.lower() not in _LITTER

    files: list[Path] = []
    for top, subfolders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(top)
        if here.is_symlink() and here != folder and here.parent.resolve().is_relative_to(here.resolve()):
            raise InputError(f"{here} is a link to a folder that holds it. Remove it.")
        subfolders[:] = filter(is_shown, subfolders)
        for file in (here / name for name in names if is_shown(name)):
            if not file.is_file():
                raise InputError(f"{file} is a broken link, a pipe or a device.")
            files.append(file.relative_to(folder))
        if len(files) > MOST_FILES:
            raise InputError(f"{folder} holds over {MOST_FILES:,} files, which is the limit.")
    return sorted(files, key=lambda file: [(sample_files.natural_order(Path(part)), part) for part in file.parts])


def _labels_by_line(path: Path, count: int, samples: Path | None) -> list[str]:
    """`samples` is their file, if that too has one a line."""
    lines = formats.read_lines(path)
    filled = {number: line.strip() for number, line in enumerate(lines, 1) if tidy(line)}
    labels = list(filled.values())
    has_cells = formats.suffix_of(path) in (".csv", ".tsv") and all(re.search("[,;\t]", line) for line in labels[:2])
    if has_cells and len(labels) not in (0, count):
        raise InputError(
            f"{path} looks like a table, and a file of labels has only one a line. Give a table of samples or their "
            "paths, such as file,label, to --samples, and the name of its column of labels to --labels."
        )
    if samples:
        theirs = formats.read_lines(samples)
        wanted = {number for number, line in enumerate(theirs, 1) if tidy(line)}
        is_as_long = len(lines) == len(theirs) or max(filled, default=0) == max(wanted)
        if is_as_long and (unpaired := min(wanted ^ filled.keys(), default=0)):
            blank, other = (path, samples) if unpaired in wanted else (samples, path)
            raise InputError(
                f"Line {unpaired} is blank in {blank}, but not in {other}. Fill it in, or remove it from both."
            )
    if len(labels) == count + 1 and labels[0] not in labels[1:]:
        raise InputError(
            f"There are {count:,} samples, and {len(labels):,} labels. The first line of {path} looks like a header. "
            "If it is one, remove it."
        )
    return labels


def _labels_apart(labels: Any, count: int, samples: Path | None) -> list[Any]:
    """From a list, a file with one a line, or an array's file."""
    if isinstance(labels, str | os.PathLike):
        path = Path(labels).expanduser()
        if not path.is_file():
            raise InputError(
                f"There are no labels '{labels}'. "
                f"Give a table's column, a file with one label a line or, for a folder, --labels {SUBFOLDERS}."
            )
        if path.suffix.lower() in (".npy", ".npz"):
            labels, *others = sample_files.read_arrays(path).values()
            if others:
                raise InputError(f"{path} holds several arrays. Save the labels by themselves.")
        else:
            labels = _labels_by_line(path, count, samples)
    if not isinstance(labels, Iterable) or isinstance(labels, Mapping):
        raise InputError(f"The labels must be a list, a file or a column's name, not a {type(labels).__name__}.")
    listed = labels.tolist() if hasattr(labels, "tolist") else list(itertools.islice(labels, count + 1))
    if len(listed) != count:
        found = (
            f"{len(labels):,}" if isinstance(labels, Sized) else "more" if len(listed) > count else f"{len(listed):,}"
        )
        raise InputError(f"There are {count:,} samples, and {found} labels. Give one for each.")
    return listed

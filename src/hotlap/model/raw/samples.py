"""Raw samples as calls."""

import itertools
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from hotlap.errors import InputError
from hotlap.model import sample_files
from hotlap.model.raw.columns import is_frame, is_usual_name, takes_one_text
from hotlap.model.raw.preprocessing import Preprocessing
from hotlap.model.raw.rows import Rows, read_rows
from hotlap.model.raw.sound import is_clip
from hotlap.model.samples import MAX_EXAMPLES, Labels, Samples, byte_size, has_batch_axis
from hotlap.model.signature import Feed, Signature
from hotlap.model.tables import formats
from hotlap.model.tables.cells import column_name

_ENOUGH_BYTES = 1 << 30
"""Of inputs, to search or time with."""
_ENOUGH_TO_ESTIMATE = 32


@dataclass(frozen=True)
class RawSamples(Samples):
    preprocessing: Preprocessing | None = None
    """As it was used on them, with their columns."""
    files: list[str] = field(default_factory=list)
    """For a folder: the file of each row."""
    places: list[str] = field(default_factory=list)
    """Where each call starts, for messages. A table has none."""
    lines: list[int] = field(default_factory=list)
    """The line of each row, if blank ones were passed over."""

    def place(self, call: int) -> str:
        return self.places[call] if self.places else f"Sample {call}"


def listed(samples: Any) -> Any:
    """So that the first sample can be looked at, and several models can read them."""
    return list(itertools.islice(samples, MAX_EXAMPLES)) if isinstance(samples, Iterator) else samples


def is_raw(samples: Any, preprocessing: Preprocessing | None) -> bool:
    """Whether they are yet to become the model's inputs. Any model may take a table."""
    if isinstance(samples, str | os.PathLike):
        path = Path(samples).expanduser()
        if formats.suffix_of(path) in (*formats.SUFFIXES, ".txt") and not path.is_dir():
            return True
        return preprocessing is not None and preprocessing.kind != "table" and not sample_files.holds_arrays(path)
    if is_frame(samples):
        return True
    if preprocessing is None or preprocessing.kind == "table" or isinstance(samples, Mapping | Iterator):
        return False
    first = next(iter(samples), None) if isinstance(samples, Iterable) and getattr(samples, "ndim", None) != 0 else None
    is_pair = (isinstance(first, tuple | list) and len(first) == 2) or getattr(first, "shape", None) == (2,)
    return _is_one(first) or (is_pair and all(isinstance(text, str) for text in cast(Any, first)))


def _is_one(value: Any) -> bool:
    """A text, a path, a PIL image or a clip."""
    return isinstance(value, str | os.PathLike) or hasattr(value, "getexif") or is_clip(value)


def read_raw(
    samples: Any,
    signature: Signature,
    preprocessing: Preprocessing | None,
    columns: Sequence[str] = (),
    labels: Any = None,
    *,
    batch: int | None = None,
    most: int | None = None,
    whole: bool = False,
) -> RawSamples:
    """Calls of `batch` rows, in order. Unless they are wanted `whole`, a random part of very many is read."""
    given = Path(samples).expanduser() if isinstance(samples, str | os.PathLike) else samples
    rows = read_rows(given, signature, preprocessing or Preprocessing("table"), columns, labels)
    size = _rows_per_call(signature, batch, len(rows))
    calls = [range(start, min(start + size, len(rows))) for start in range(0, len(rows), size)]
    feeds: dict[int, Feed] = {}
    order, total = list(range(len(calls))), 0
    random.Random(0).shuffle(order)  # data is often sorted, and the first few must tell how large it all is
    for at in order if whole else order[: most or MAX_EXAMPLES]:
        feeds[at] = rows.feed(calls[at], signature)
        total += byte_size(feeds[at])
        if whole and len(feeds) >= _ENOUGH_TO_ESTIMATE and len(feeds).bit_count() == 1:
            name = given if isinstance(given, Path) else "The list"
            sample_files.check_size(total * len(calls) // len(feeds), f"{name}, once decoded,")
        if not whole and total > _ENOUGH_BYTES:
            break
    read, notes = sorted(feeds), rows.notes + _about_long_texts(rows, feeds.values())
    if len(read) < len(calls):
        notes.append(f"Read {sum(len(calls[at]) for at in read):,} of the {len(rows):,} samples, picked at random.")
    found = None
    if rows.labels is not None:
        found = Labels([[rows.labels[row] for row in calls[at]] for at in read], rows.preprocessing.classes)
    places = [rows.samples[calls[at].start][0] for at in read] if rows.samples else []
    details: dict[str, Any] = {"preprocessing": rows.preprocessing, "files": rows.files, "places": places}
    return RawSamples([feeds[at] for at in read], "rows", notes, found, lines=rows.lines, **details)


def one_call(
    samples: Any, signature: Signature, preprocessing: Preprocessing | None, say: Callable[[str], None]
) -> Feed:
    """For `Model.preprocess`, where a string is a sample and never the name of a file of them."""
    preprocessing = preprocessing or Preprocessing("table")
    if isinstance(samples, str | os.PathLike) and preprocessing.kind == "table" and not takes_one_text(signature):
        samples = Path(samples).expanduser()
    elif _is_one(samples) or isinstance(samples, bytes | bytearray) or not isinstance(samples, Iterable):
        samples = [samples]
    elif _is_row_of_a_frame(samples, signature, preprocessing):
        samples = {name: [cell] for name, cell in cast(Any, samples).items()}
    elif (
        isinstance(samples, list | tuple)
        and samples
        and all(isinstance(row, Mapping) and not is_clip(row) for row in samples)
    ):
        if any(row.keys() != samples[0].keys() for row in samples):
            raise InputError("The rows differ in their columns. Give each the same keys, with None for an empty cell.")
        samples = {name: [row[name] for row in samples] for name in samples[0]}
    rows = read_rows(samples, signature, preprocessing)
    for note in rows.notes:
        say(note)
    return rows.feed(range(len(rows)), signature)


def _is_row_of_a_frame(samples: Any, signature: Signature, preprocessing: Preprocessing) -> bool:
    """A pandas series is a row or a column, as its index tells."""
    if not (hasattr(samples, "to_frame") and hasattr(samples, "keys")):
        return False
    if preprocessing.kind == "table" and not takes_one_text(signature):
        return all(isinstance(name, str) for name in samples.index)
    known = set(map(column_name, preprocessing.columns))
    return any(name in known or is_usual_name(name) for name in map(column_name, samples.index))


def by_column_names(feed: Any, signature: Signature, preprocessing: Preprocessing | None) -> Any:
    """The feed with a data frame for the model's one input put in the order of the columns that it was tuned on."""
    if not (preprocessing and preprocessing.kind == "table" and preprocessing.columns and len(signature.inputs) == 1):
        return feed
    if not is_frame(frame := feed.get(signature.input_names[0])):
        return feed
    has_no_names = list(frame.columns) == list(range(len(frame.columns)))
    if not len(frame) or (has_no_names and not preprocessing.columns[0].isdigit()):
        return feed
    return {**feed, **read_rows(frame, signature, preprocessing).arrays}


def _rows_per_call(signature: Signature, batch: int | None, count: int) -> int:
    if others := [spec for spec in signature.inputs if not has_batch_axis(spec)]:
        raise InputError(f"Axis 0 of input '{others[0].name}' is no batch axis, so rows cannot feed it. Give a .npz.")
    fixed = next((spec.shape[0] for spec in signature.inputs if spec.shape and isinstance(spec.shape[0], int)), None)
    if fixed and batch not in (None, fixed):
        raise InputError(f"The batch is {batch}, but the model's is fixed at {fixed}.")
    if fixed and count % fixed:
        raise InputError(f"The model takes exactly {fixed} rows a call, which does not divide the samples' {count}.")
    return batch or fixed or 1


def _about_long_texts(rows: Rows, feeds: Iterable[Feed]) -> list[str]:
    longest = rows.preprocessing.settings.get("longest")
    masks = (feed["attention_mask"] for feed in feeds if "attention_mask" in feed) if longest else ()
    count = sum(int((mask.sum(axis=1) == longest).sum()) for mask in masks)
    return [f"{count:,} text(s) reach the model's limit of {longest} tokens, and were cut there."] if count else []

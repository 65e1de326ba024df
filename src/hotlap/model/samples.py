"""Samples, from Python values or files, as a list of valid calls."""

import hashlib
import itertools
import os
import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from hotlap.errors import InputError
from hotlap.model import sample_files
from hotlap.model.labels import GivenLabels, leading_size
from hotlap.model.labels import Labels as Labels
from hotlap.model.signature import Feed, Signature, ValueSpec, as_array, format_shape

T = TypeVar("T")

MAX_EXAMPLES = 10_000
"""How much of an iterable is read; it may be endless."""
MAX_CALLS = 5_000_000
CUT_FOR_LABELS = "The one example was cut into calls, so that some labels could be held out. batch= sets their rows."

_NOT_A_BATCH = re.compile(r"seq|time|len|step|token", re.IGNORECASE)
_OTHER_FORMS = "Give the arrays one more leading axis (a stack of calls), or use a folder with one file for each call."


@dataclass(frozen=True)
class Samples:
    feeds: list[Feed]
    layout: Literal["calls", "rows", "generated"] = "calls"
    """"rows" where one array was cut along axis 0, so that outputs are joined the same way."""
    notes: list[str] = field(default_factory=list)
    labels: Labels | None = None


def read_samples(
    samples: Any,
    signature: Signature,
    *,
    batch: int | None = None,
    to_inputs: Callable[[Any], Any] | None = None,
    most: int | None = None,
    labels: Any = None,
) -> Samples:
    """Read any of the documented forms. Every feed that comes back is valid for the signature.

    Of an array, a list or a folder with more than `most` calls, that many are picked at random.
    """
    given = GivenLabels(labels)

    def named(example: Any) -> Feed:
        return _name(to_inputs(example) if to_inputs else example, signature)

    if isinstance(samples, str | os.PathLike):
        path = Path(samples).expanduser()
        if path.is_dir():
            return _read_folder(path, signature, most, given)
        return _cut(read_labelled_call(path, signature, given), signature, batch, most, given)
    if isinstance(samples, np.lib.npyio.NpzFile):
        return _cut(sample_files.name_arrays(given.without(dict(samples)), signature), signature, batch, most, given)
    if _is_one_example(samples):
        feed = named(given.without(samples))
        is_cut = batch is not None or _is_stack(feed, signature)
        if is_cut or given.are_many:
            cut = _cut({name: as_array(value, name) for name, value in feed.items()}, signature, batch, most, given)
            return cut if is_cut or len(cut.feeds) == 1 else replace(cut, notes=[*cut.notes, CUT_FOR_LABELS])
        feed = _copied(_valid(signature, feed, "The sample"))
        return Samples([feed], labels=given.beside(1, [0], lambda _: leading_size(feed.values())))
    feeds, size = [], 0
    numbers, notes = _pick(range(len(samples)), most) if isinstance(samples, list) else ([], [])
    examples = [(at, samples[at]) for at in numbers] if notes else enumerate(itertools.islice(samples, MAX_EXAMPLES))
    for index, example in examples:
        feed = _valid(signature, named(given.without(example)), f"Sample {index}")
        feeds.append(_copied(feed))
        size += byte_size(feed)
        if size > sample_files.MAX_BYTES:
            break
    if not feeds:
        raise InputError("The samples are empty. Give at least one example, or none to have inputs generated.")
    stopped = len(feeds) == MAX_EXAMPLES or size > sample_files.MAX_BYTES
    if notes:
        found = given.beside(len(samples), numbers[: len(feeds)], lambda at: leading_size(named(samples[at]).values()))
        return Samples(feeds, notes=notes, labels=found)
    count = None if stopped and len(numbers) != len(feeds) else len(feeds)
    found = given.beside(count, range(len(feeds)), lambda at: leading_size(feeds[at].values()))
    return Samples(feeds, notes=[f"Only the first {len(feeds):,} examples were read."] * stopped, labels=found)


def read_labelled_call(path: Path, signature: Signature, labels: GivenLabels) -> Feed:
    """One file's arrays by input name, less the one that holds its labels."""
    if path.is_dir():
        return dict(labels.without(sample_files.read_call(path, signature)))
    return sample_files.name_arrays(labels.without(sample_files.read_arrays(path)), signature)


def _read_folder(folder: Path, signature: Signature, most: int | None, labels: GivenLabels) -> Samples:
    files = sample_files.calls_in_folder(folder)
    picked, notes = _pick(range(len(files)), most)
    feeds = [_valid(signature, read_labelled_call(files[at], signature, labels), files[at].name) for at in picked]

    def rows_in(at: int) -> int:
        feed = sample_files.read_call(files[at], signature) if notes else feeds[at]
        return leading_size(feed[name] for name in signature.input_names if name in feed)

    return Samples(feeds, notes=notes, labels=labels.beside(len(files), picked, rows_in))


def _pick(calls: Sequence[T], most: int | None) -> tuple[Sequence[T], list[str]]:
    """Some of the calls in their order, and a note if that is not all."""
    if most is None or len(calls) <= most:
        return calls, []
    picked = sorted(random.Random(0).sample(range(len(calls)), most))
    return [calls[at] for at in picked], [f"Read {most:,} of the {len(calls):,} samples, picked at random."]


def check_batch(batch: Any) -> None:
    if batch is not None and (isinstance(batch, bool) or not isinstance(batch, int | np.integer) or batch < 1):
        raise InputError(f"The batch must be a whole number above 0, not {batch!r}.")


def feed_digest(feed: Feed) -> str:
    digest = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, np.ndarray):
            digest.update(f"{value.dtype.name}{value.shape}".encode())
            digest.update(repr(value.tolist()).encode() if value.dtype.kind == "O" else value.tobytes())
        elif isinstance(value, dict | list | tuple):
            digest.update(f"[{len(value)}".encode())
            for item in value.items() if isinstance(value, dict) else value:
                add(item)
        else:
            digest.update(repr(value).encode())

    add(feed)
    return digest.hexdigest()


def byte_size(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(byte_size, value.values() if isinstance(value, dict) else value))
    return getattr(value, "nbytes", 8)


def _is_one_example(samples: Any) -> bool:
    return isinstance(samples, tuple | Mapping) or hasattr(samples, "shape") or not isinstance(samples, Iterable)


def _name(example: Any, signature: Signature) -> Feed:
    if isinstance(example, Mapping):
        return dict(example)
    # A DataLoader gives its tuples as lists.
    listed = isinstance(example, list) and all(hasattr(item, "shape") for item in example)
    if isinstance(example, tuple) or (listed and all(spec.is_tensor for spec in signature.inputs)):
        if len(example) > len(signature.inputs):
            raise InputError(
                f"An example has {len(example)} values, but the model takes {len(signature.inputs)}. "
                "Give several examples as a list, and drop labels with to_inputs=."
            )
        return signature.bind(tuple(example), {})
    return signature.bind((example,), {})


def _valid(signature: Signature, feed: Feed, label: str) -> Feed:
    try:
        return signature.coerce(feed)
    except InputError as error:
        raise InputError(f"{label}: {error}") from None


def _copied(feed: Feed) -> Feed:
    """A loader may refill the same buffer for its next example."""
    return {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in feed.items()}


def _is_stack(arrays: Feed, signature: Signature) -> bool:
    specs = [spec for spec in signature.inputs if spec.name in arrays]
    return bool(specs) and all(
        spec.is_tensor and spec.shape and getattr(arrays[spec.name], "ndim", None) == len(spec.shape) + 1
        for spec in specs
    )


def _cut(arrays: Feed, signature: Signature, batch: int | None, most: int | None, labels: GivenLabels) -> Samples:
    """Split a single file's arrays into calls."""
    signature.check_names(list(arrays))
    specs = [spec for spec in signature.inputs + signature.defaults if spec.name in arrays]
    ranked = [(spec, len(spec.shape)) for spec in specs if spec.shape is not None and spec.is_tensor]
    for spec, rank in ranked:
        array = arrays[spec.name]
        if array.ndim - rank not in (0, 1):
            raise InputError(
                f"Input '{spec.name}' takes {spec.describe()}, but its samples have shape {format_shape(array.shape)}: "
                "they need the same number of axes, or one more for a stack of calls."
            )
        if array.ndim and not len(array):
            raise InputError(f"The samples for input '{spec.name}' have no rows.")
    extra_axes = {arrays[spec.name].ndim - rank for spec, rank in ranked}
    if extra_axes == {0, 1}:
        raise InputError(f"Some sample arrays are stacks of calls and some are not. {_OTHER_FORMS}")
    if extra_axes == {1}:
        indices, notes = _pick(range(count := _common_length(arrays)), most)
        feeds = [
            _valid(signature, {name: array[at] for name, array in arrays.items()}, "The samples") for at in indices
        ]
        rows = leading_size(feeds[0].values())
        return Samples(feeds, "calls", notes, labels.beside(count, indices, lambda _: rows))
    one_call = all(spec.shape is not None and all(isinstance(axis, int) for axis in spec.shape[:1]) for spec in specs)
    if one_call and batch is None and all(spec.fits(arrays[spec.name].shape) for spec in specs):
        feed = _valid(signature, arrays, "The samples")
        return Samples([feed], "rows", labels=labels.beside(1, [0], lambda _: leading_size(feed.values())))
    rows = _rows_per_call(specs, batch)
    count = _common_length(arrays)
    if count % rows and any(spec.shape and isinstance(spec.shape[0], int) for spec in specs):
        raise InputError(f"The model takes exactly {rows} rows a call, which does not divide the samples' {count}.")
    starts, notes = _pick(range(0, count, rows), most)
    calls = ({name: array[start : start + rows] for name, array in arrays.items()} for start in starts)
    found = labels.beside(-(-count // rows), [at // rows for at in starts], lambda at: min(rows, count - at * rows))
    return Samples([_valid(signature, call, "The samples") for call in calls], "rows", notes, found)


def _common_length(arrays: Feed) -> int:
    lengths = {name: len(array) if np.ndim(array) else 0 for name, array in arrays.items()}
    if len(set(lengths.values())) > 1 or not all(lengths.values()):
        found = ", ".join(f"'{name}' {length}" for name, length in lengths.items())
        raise InputError(f"The samples cannot be cut along axis 0, whose lengths are {found}. {_OTHER_FORMS}")
    count = next(iter(lengths.values()))
    if count > MAX_CALLS:
        raise InputError(f"The samples hold {count:,} rows, and the limit is {MAX_CALLS:,}. Use fewer.")
    return count


def _rows_per_call(specs: list[ValueSpec], batch: int | None) -> int:
    for spec in specs:
        if not has_batch_axis(spec):
            raise InputError(f"Axis 0 of input '{spec.name}' ({spec.describe()}) is no batch axis. {_OTHER_FORMS}")
    fixed = {spec.shape[0] for spec in specs if spec.shape and isinstance(spec.shape[0], int)}
    if len(fixed) > 1:
        raise InputError(f"The inputs differ in the size of axis 0, so it is no batch axis. {_OTHER_FORMS}")
    if fixed and batch not in (None, *fixed):
        raise InputError(f"The batch is {batch}, but the model's is fixed at {min(fixed)}.")
    return batch or min(fixed, default=1)


def batch_axis(spec: ValueSpec) -> int:
    """The axis that is named as the batch, or else the first."""
    return next((at for at, axis in enumerate(spec.shape or ()) if "batch" in str(axis).lower()), 0)


def has_batch_axis(spec: ValueSpec) -> bool:
    """Whether axis 0 can be the batch, as far as the axes' names tell."""
    if spec.shape is None:
        return spec.is_tensor
    names = [axis.lower() if isinstance(axis, str) else "" for axis in spec.shape]
    if not names or not spec.is_tensor:
        return False
    return "batch" in names[0] or not (_NOT_A_BATCH.search(names[0]) or any("batch" in name for name in names[1:]))

"""Choosing a module's calls: from samples in Python or in files, from shapes, or from a program's own example."""

import math
import os
import random
from collections.abc import Callable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from hotlap.errors import InputError, brief
from hotlap.model import sample_files
from hotlap.model.generate import MAX_CALL_BYTES, parse_shapes
from hotlap.model.labels import GivenLabels, Labels, leading_size
from hotlap.model.pytorch.examples import (
    call_by_name,
    calls_from,
    floating_dtype,
    generated_calls,
    is_one_example,
    owned,
    try_call,
)
from hotlap.model.pytorch.interface import Arguments, Call, forward_signature
from hotlap.model.pytorch.loading import Opened
from hotlap.model.pytorch.trees import tensors_in
from hotlap.model.samples import CUT_FOR_LABELS, MAX_EXAMPLES, read_labelled_call
from hotlap.model.signature import Shapes, Signature, ValueSpec


class Inputs(NamedTuple):
    calls: list[Call]
    layout: Literal["calls", "rows", "generated"] = "calls"
    notes: Sequence[str] = ()  # on samples that were left out
    labels: Labels | None = None


def read_inputs(
    opened: Opened,
    samples: Any = None,
    *,
    shapes: Mapping[str, Any] | None = None,
    batch: int | None = None,
    to_inputs: Callable[[Any], Any] | None = None,
    most: int = MAX_EXAMPLES,
    labels: Any = None,
) -> Inputs:
    """With samples, `shapes` adds one more call: the first sample, cut or repeated to those shapes.

    Of a file, a folder or an array with more than `most` calls, that many are picked at random.
    """
    module, given = opened.module, GivenLabels(labels)
    sizes = _parse(shapes)
    rows = batch if samples is None else None
    if 4 * sum(math.prod((rows, *shape[1:]) if rows else shape) for shape in sizes.values()) > MAX_CALL_BYTES:
        raise InputError(f"One call at these shapes needs over {MAX_CALL_BYTES >> 30} GiB, which is the limit.")
    if isinstance(samples, str | os.PathLike):
        inputs = _from_files(module, Path(samples).expanduser(), sizes, batch, most, given)
    elif samples is not None:
        notes: list[str] = []
        calls = calls_from(module, samples, lambda each: (to_inputs or _same)(given.without(each)), notes)
        if len(calls) == 1 and batch is not None:
            inputs = _rebatched(module, calls[0], batch, most, given)
        elif is_one_example(samples) and given.are_many:
            inputs = _rebatched(module, calls[0], 1, most, given)
            inputs = inputs._replace(notes=[*inputs.notes, CUT_FOR_LABELS])
        else:
            found = _beside_examples(samples, calls, given, is_whole=not notes)
            inputs = Inputs(calls, "calls" if batch is None else "rows", notes, found)
    elif opened.example:
        inputs = Inputs([owned(Call(*opened.example), None)], "generated")
    elif sizes:
        sizes = {name: (batch, *shape[1:]) if batch and shape else shape for name, shape in sizes.items()}
        return Inputs(generated_calls(module, sizes), "generated")
    else:
        example = next(iter(forward_signature(module).parameters), "x")
        raise InputError(
            f"A module does not declare its inputs. Give samples, or shapes such as --shape {example}=1x3x224x224."
        )
    if sizes and (reshaped := _reshaped(module, inputs.calls[0], sizes)):
        inputs.calls.append(reshaped)
        if inputs.labels:
            inputs.labels.by_call.append([])
    return inputs


def _beside_examples(samples: Any, calls: list[Call], labels: GivenLabels, is_whole: bool) -> Labels | None:
    if not is_whole and labels.are_many and isinstance(samples, Sized) and {*map(_rows_in, calls)} == {1}:
        return labels.beside(len(samples), range(len(calls)), lambda _: 1)
    return labels.beside(len(calls) if is_whole else None, range(len(calls)), lambda at: _rows_in(calls[at]))


def _same(example: Any) -> Any:
    return example


def _rows_in(call: Call) -> int:
    return leading_size(tensors_in(call))


def _parse(shapes: Mapping[str, Any] | None) -> Shapes:
    names = shapes if isinstance(shapes, Mapping) else ()
    return parse_shapes(shapes, Signature(tuple(ValueSpec(name, "tensor(float)", None) for name in names), ()))


def _reshaped(module: torch.nn.Module, call: Call, shapes: Shapes) -> Call | None:
    arguments = Arguments.of(forward_signature(module), call)
    tensors = dict(zip(arguments.tensor_names(), arguments.flatten(*call), strict=True))
    changed = False
    for name, shape in shapes.items():
        if name not in tensors or tensors[name].ndim != len(shape):
            given = ", ".join(f"{key} {list(tensor.shape)}" for key, tensor in tensors.items())
            raise InputError(f"The shape {list(shape)} for '{name}' fits none of the samples' inputs: {given}.")
        changed |= tensors[name].shape != shape
        for axis, size in enumerate(shape):
            tensor = tensors[name]
            tensors[name] = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    return arguments.unflatten(tensors.values()) if changed else None


def _rebatched(module: torch.nn.Module, call: Call, batch: int, most: int, labels: GivenLabels) -> Inputs:
    """One example of many rows, cut into calls."""
    arguments = Arguments.of(forward_signature(module), call)
    tensors = arguments.flatten(*call)
    count = _common_length({name: t.shape for name, t in zip(arguments.tensor_names(), tensors, strict=True)})

    def cut(index: int) -> Call:
        return arguments.unflatten(tensor[index * batch : (index + 1) * batch] for tensor in tensors)

    return _spread(cut, -(-count // batch), "rows", most, labels)


def _spread(call_at: Callable[[int], Call], count: int, layout: Any, most: int, labels: GivenLabels) -> Inputs:
    """All of `count` calls, or a seeded pick from their whole length: data is often sorted."""
    picked = range(count) if count <= most else sorted(random.Random(0).sample(range(count), most))
    notes = [f"Read {most:,} of the {count:,} samples, picked at random."] * (count > most)
    calls = {at: call_at(at) for at in picked}
    found = labels.beside(count, picked, lambda at: _rows_in(calls.get(at) or call_at(at)))
    return Inputs([*calls.values()], layout, notes, found)


def _common_length(shapes: Mapping[str, Sequence[int]]) -> int:
    lengths = {name: shape[0] if len(shape) else 0 for name, shape in shapes.items()}
    if len(set(lengths.values())) != 1 or not all(lengths.values()):
        found = ", ".join(f"'{name}' {length}" for name, length in lengths.items())
        raise InputError(
            f"The samples cannot be cut along axis 0, whose lengths are {found}. "
            "Give the arrays one more leading axis (a stack of calls), or use a folder with one file for each call."
        )
    return next(iter(lengths.values()))


def _from_files(
    module: torch.nn.Module, path: Path, shapes: Shapes, batch: int | None, most: int, labels: GivenLabels
) -> Inputs:
    signature, floating = forward_signature(module), floating_dtype(module)
    names = [name for name, each in signature.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names = names or [f"input_{position}" for position in range(16)]
    known = Signature(tuple(ValueSpec(name, "optional(tensor(float))", None) for name in names), ())

    def call(arrays: Mapping[str, np.ndarray]) -> Call:
        return owned(call_by_name(signature, {name: np.asarray(array) for name, array in arrays.items()}), floating)

    if path.is_dir():
        files = sample_files.calls_in_folder(path)
        return _spread(lambda at: call(read_labelled_call(files[at], known, labels)), len(files), "calls", most, labels)
    arrays = read_labelled_call(path, known, labels)
    if text := [name for name, array in arrays.items() if array.dtype.kind in "SUMmV"]:
        raise InputError(f"The samples for '{text[0]}' are not numbers, and a module takes tensors.")
    count, rows = _common_length({name: array.shape for name, array in arrays.items()}), batch or 1

    def cut(index: int) -> Call:
        return call({name: array[index * rows : (index + 1) * rows] for name, array in arrays.items()})

    def unstacked(index: int) -> Call:
        return call({name: array[index] for name, array in arrays.items()})

    # A module declares no ranks, so the file is read in the first way that the module accepts.
    readings: list[tuple[Callable[[int], Call], int, Any]] = [
        (cut, -(-count // rows), "rows"),
        (unstacked, count, "calls"),
        (lambda _: call(arrays), 1, "rows"),
    ]
    if any(name in arrays and arrays[name].ndim == len(shape) + 1 for name, shape in shapes.items()):
        readings = readings[1:2]
    failures = []
    for reading, calls, layout in readings:
        failures.append(try_call(module, reading(0)))
        if failures[-1] is None:
            return _spread(reading, calls, layout, most, labels)
    given = ", ".join(f"{name} {array.dtype}{list(array.shape)}" for name, array in arrays.items())
    raise InputError(f"The module fails on the samples in {path} ({given}): {brief(failures[0] or ValueError())}")

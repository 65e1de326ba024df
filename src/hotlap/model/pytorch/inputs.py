"""Choosing a module's calls: from samples in Python or in files, from shapes, or from a program's own example."""

import math
import os
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from hotlap.errors import InputError, brief
from hotlap.model import sample_files
from hotlap.model.generate import MAX_CALL_BYTES, parse_shapes
from hotlap.model.pytorch.examples import (
    call_by_name,
    calls_from,
    floating_dtype,
    generated_calls,
    owned,
    try_call,
)
from hotlap.model.pytorch.interface import Arguments, Call, forward_signature
from hotlap.model.pytorch.loading import Opened
from hotlap.model.samples import MAX_EXAMPLES
from hotlap.model.signature import Shapes, Signature, ValueSpec


class Inputs(NamedTuple):
    calls: list[Call]
    layout: Literal["calls", "rows", "generated"] = "calls"
    notes: Sequence[str] = ()  # on samples that were left out


def read_inputs(
    opened: Opened,
    samples: Any = None,
    *,
    shapes: Mapping[str, Any] | None = None,
    batch: int | None = None,
    to_inputs: Callable[[Any], Any] | None = None,
    most: int = MAX_EXAMPLES,
) -> Inputs:
    """With samples, `shapes` adds one more call: the first sample, cut or repeated to those shapes.

    Of a file, a folder or an array with more than `most` calls, that many are picked at random.
    """
    module = opened.module
    sizes = _parse(shapes)
    rows = batch if samples is None else None
    if 4 * sum(math.prod((rows, *shape[1:]) if rows else shape) for shape in sizes.values()) > MAX_CALL_BYTES:
        raise InputError(f"One call at these shapes needs over {MAX_CALL_BYTES >> 30} GiB, which is the limit.")
    if isinstance(samples, str | os.PathLike):
        inputs = _from_files(module, Path(samples).expanduser(), sizes, batch, most)
    elif samples is not None:
        notes: list[str] = []
        inputs = Inputs(calls_from(module, samples, to_inputs, notes), "calls", notes)
        if batch is not None:
            inputs = _rebatched(module, inputs, batch, most)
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
    return inputs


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


def _rebatched(module: torch.nn.Module, inputs: Inputs, batch: int, most: int) -> Inputs:
    """One example of many rows, cut into calls. Several examples are calls already."""
    if len(inputs.calls) > 1:
        return inputs._replace(layout="rows")
    arguments = Arguments.of(forward_signature(module), inputs.calls[0])
    tensors = arguments.flatten(*inputs.calls[0])
    count = _common_length({name: t.shape for name, t in zip(arguments.tensor_names(), tensors, strict=True)})

    def cut(index: int) -> Call:
        return arguments.unflatten(tensor[index * batch : (index + 1) * batch] for tensor in tensors)

    return _spread(cut, -(-count // batch), "rows", most)


def _spread(call_at: Callable[[int], Call], count: int, layout: Any, most: int) -> Inputs:
    """All of `count` calls, or a seeded pick from their whole length: data is often sorted."""
    if count <= most:
        return Inputs([*map(call_at, range(count))], layout)
    picked = sorted(random.Random(0).sample(range(count), most))
    note = f"Read {most:,} of the {count:,} samples, picked at random."
    return Inputs([*map(call_at, picked)], layout, [note])


def _common_length(shapes: Mapping[str, Sequence[int]]) -> int:
    lengths = {name: shape[0] if len(shape) else 0 for name, shape in shapes.items()}
    if len(set(lengths.values())) != 1 or not all(lengths.values()):
        found = ", ".join(f"'{name}' {length}" for name, length in lengths.items())
        raise InputError(
            f"The samples cannot be cut along axis 0, whose lengths are {found}. "
            "Give the arrays one more leading axis (a stack of calls), or use a folder with one file for each call."
        )
    return next(iter(lengths.values()))


def _from_files(module: torch.nn.Module, path: Path, shapes: Shapes, batch: int | None, most: int) -> Inputs:
    signature, floating = forward_signature(module), floating_dtype(module)
    names = [name for name, each in signature.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names = names or [f"input_{position}" for position in range(16)]
    known = Signature(tuple(ValueSpec(name, "optional(tensor(float))", None) for name in names), ())

    def call(arrays: Mapping[str, np.ndarray]) -> Call:
        return owned(call_by_name(signature, {name: np.asarray(array) for name, array in arrays.items()}), floating)

    if path.is_dir():
        files = sample_files.calls_in_folder(path)
        return _spread(lambda index: call(sample_files.read_call(files[index], known)), len(files), "calls", most)
    arrays = sample_files.read_call(path, known)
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
            return _spread(reading, calls, layout, most)
    given = ", ".join(f"{name} {array.dtype}{list(array.shape)}" for name, array in arrays.items())
    raise InputError(f"The module fails on the samples in {path} ({given}): {brief(failures[0] or ValueError())}")

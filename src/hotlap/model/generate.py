"""Seeded inputs for a model that came with no samples."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hotlap.errors import InputError
from hotlap.model.samples import Samples, has_batch_axis
from hotlap.model.signature import Shapes, Signature, ValueSpec, format_shape, is_float, quoted

MAX_CALL_BYTES = 2 << 30
ShapeRequest = Mapping[str, Sequence[int] | str]

_WORDS = ["alpha", "Beta", "gamma ray", "δέλτα", "42"]


def parse_shapes(shapes: ShapeRequest | None, signature: Signature) -> Shapes:
    """Check requested shapes, each a sequence of sizes or text such as 1x128."""
    if not isinstance(shapes, Mapping | None):
        raise InputError("shapes must be a dict by input name, such as {'input_ids': (1, 128)}.")
    specs, parsed = {spec.name: spec for spec in signature.inputs}, {}
    for name, value in (shapes or {}).items():
        if name not in specs:
            raise InputError(f"A shape was given for '{name}', but the inputs are {quoted(signature.input_names)}.")
        sizes = re.split(r"[x×,]", value.lower().strip("[]() ")) if isinstance(value, str) else np.ravel(value)
        if not all(re.fullmatch(r"[0-9]+", str(size).strip()) and int(size) > 0 for size in sizes):
            raise InputError(f"The shape {value!r} for '{name}' must be positive whole numbers, such as 1x128.")
        parsed[name] = tuple(int(size) for size in sizes)
        if not specs[name].fits(parsed[name]):
            raise InputError(f"Input '{name}' takes {specs[name].describe()}, not {format_shape(parsed[name])}.")
    return parsed


def generate_samples(
    signature: Signature,
    table_sizes: Mapping[str, int] | None = None,
    *,
    shapes: ShapeRequest | None = None,
    batch: int | None = None,
    count: int = 8,
    integer_range: tuple[int, int] | None = None,
    longest: int | None = None,
) -> Samples:
    """`count` calls of one shape. `integer_range`, both ends included, replaces the choice of integer values.

    No size that has to be guessed is over `longest`.
    """
    specs = [spec for spec in signature.inputs if not spec.optional or spec.name in (shapes or {})]
    chosen, guessed = _choose_shapes(specs, parse_shapes(shapes, signature), batch, longest)
    size = sum(math.prod(chosen[spec.name]) * spec.dtype.itemsize for spec in specs)
    if size > MAX_CALL_BYTES:
        raise InputError(f"One call at these shapes needs {size / 2**30:,.0f} GiB, and the limit is 2 GiB.")
    rng = np.random.default_rng(0)
    feeds = [
        {
            spec.name: _value(spec, chosen, rng, (table_sizes or {}).get(spec.name), integer_range, index == 0)
            for spec in specs
        }
        for index in range(max(1, min(count, MAX_CALL_BYTES // 4 // max(size, 1))))
    ]
    guesses = ", ".join(f"{name}={'x'.join(map(str, chosen[name]))}" for name in guessed)
    return Samples(feeds, "generated", [f"Guessed the shapes {guesses}; set yours with --shape."] if guessed else [])


def _choose_shapes(
    specs: list[ValueSpec], given: Shapes, batch: int | None, longest: int | None
) -> tuple[Shapes, list[str]]:
    named = {
        axis: size
        for spec in specs
        for axis, size in zip(spec.shape or (), given.get(spec.name, ()), strict=False)
        if isinstance(axis, str)
    }
    shapes, guessed = dict(given), []
    for spec in specs:
        if spec.name in given:
            continue
        if spec.shape is None and spec.is_tensor:
            raise InputError(f"Input '{spec.name}' has no declared shape. Give --shape {spec.name}=1x..., or samples.")
        if 0 in (spec.shape or ()):
            raise InputError(
                f"Input '{spec.name}' is declared {spec.describe()}, and a size of 0 means an empty tensor, "
                "not a dynamic axis. Export the model again with that axis named."
            )
        sizes = []
        for position, axis in enumerate(spec.shape or ()):
            is_batch = "batch" in str(axis).lower() or (position == 0 and has_batch_axis(spec))
            if isinstance(axis, int):
                if is_batch and batch not in (None, axis) and spec is specs[0]:
                    raise InputError(f"The batch is {batch}, but the model's is fixed at {axis}.")
                sizes.append(axis)
                continue
            if not is_batch and axis not in named and spec.name not in guessed:
                guessed.append(spec.name)
            size = batch or 1 if is_batch else _usual_size(spec, position, named)
            size = min(size, longest) if longest and not is_batch else size
            sizes.append(named.setdefault(axis, size) if axis else size)
        shapes[spec.name] = tuple(sizes)
    return shapes, guessed


def _usual_size(spec: ValueSpec, position: int, named: dict[str, int]) -> int:
    assert spec.shape is not None
    label = str(spec.shape[position] or "").lower()
    if "+" in label:  # a decoder's mask: "past_sequence_length + sequence_length"
        terms = [term.strip() for term in str(spec.shape[position]).split("+")]
        return sum(int(term) if term.isdigit() else named.setdefault(term, 128) for term in terms)
    if "total" in label:
        return 256
    if len(spec.shape) == 4 and is_float(spec.dtype) and not re.search("seq|len|past", label):
        channels_last = spec.shape[3] in (1, 3)
        return 3 if "channel" in label or (position == 1 and not channels_last) else 224
    return 16000 if len(spec.shape) == 2 and re.search("audio|wav|input_values", spec.name.lower()) else 128


def _value(
    spec: ValueSpec,
    shapes: Shapes,
    rng: np.random.Generator,
    table_size: int | None,
    integer_range: tuple[int, int] | None,
    first: bool,
) -> Any:
    shape, dtype, name = shapes[spec.name], spec.dtype, spec.name.lower()
    if "map(" in spec.type or "sparse_" in spec.type:
        raise InputError(f"Input '{spec.name}' is a {spec.type}, whose contents hotlap cannot guess. Give samples.")
    if not spec.is_tensor:
        item = ValueSpec(spec.name, spec.type[spec.type.index("tensor(") :], spec.shape)
        item_shapes = {**shapes, spec.name: (4,) if spec.shape is None else shape}
        return [_value(item, item_shapes, rng, table_size, integer_range, first) for _ in range(2)]
    values: Any
    if dtype.kind == "O":
        values = rng.choice(_WORDS, shape)
    elif integer_range and dtype.kind in "iu":
        values = rng.integers(*integer_range, shape, dtype=dtype, endpoint=True)
    elif "mask" in name and shape and not table_size:
        # Ones, then padding. The first call has none.
        kept = shape[-1] if first else rng.integers((shape[-1] + 1) // 2, shape[-1] + 1, (*shape[:-1], 1))
        values = np.broadcast_to(np.arange(shape[-1]) < kept, shape)
    elif is_float(dtype):
        values = rng.standard_normal(shape, dtype=np.float32)
    elif dtype.kind == "b":
        values = rng.integers(0, 2, shape)
    elif "position" in name and shape:
        values = np.broadcast_to(np.arange(shape[-1]) % (table_size or shape[-1]), shape)
    elif table_size:
        values = rng.integers(0, table_size, shape)
    elif "len" in name and len(shape) <= 1:
        others = [other[1:] or other for key, other in shapes.items() if key != spec.name and other]
        values = np.full(shape, others[0][0] if others else 1)
    elif dtype.itemsize == 1 and dtype.kind in "iu":  # pixels or quantised values
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
    else:
        # Small enough for an index that the graph does not show, and never a zero divisor.
        values = rng.integers(0, 2, shape) if "type" in name else rng.integers(1, 4, shape)
    return np.array(values).astype(dtype)

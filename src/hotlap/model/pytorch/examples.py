"""Samples for a module, in every form that users give them, as calls."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from hotlap.errors import InputError, brief
from hotlap.model.pytorch.interface import Call, forward_signature
from hotlap.model.pytorch.isolation import device_of, draws_undone, hushed
from hotlap.model.pytorch.tensors import to_tensor
from hotlap.model.pytorch.trees import is_array, map_tensors, tensors_in
from hotlap.model.sample_files import MAX_BYTES
from hotlap.model.samples import MAX_EXAMPLES

GENERATED_SAMPLES = 3
MAX_TYPE_GUESSES = 64


def calls_from(
    module: torch.nn.Module, samples: Any, to_inputs: Callable[[Any], Any] | None = None, notes: list[str] | None = None
) -> list[Call]:
    """One example (a tensor, a tuple of arguments, a dict by name) or an iterable of them, as calls on copies.

    `notes` is told if some were left unread: an iterable may never end.
    """
    signature, floating = forward_signature(module), floating_dtype(module)
    calls: list[Call] = []
    size = 0
    with draws_undone():  # a DataLoader draws
        for example in [samples] if is_one_example(samples) else samples:
            if len(calls) == MAX_EXAMPLES or size > MAX_BYTES:
                if notes is not None:
                    notes.append(f"Only the first {len(calls):,} examples were read.")
                break
            example = to_inputs(example) if to_inputs else example
            call = _as_call(signature, example)
            # Copies, because a loader may fill the same buffer again.
            calls.append(owned(call, floating))
            size += sum(leaf.nbytes for leaf in tensors_in(calls[-1]))
            whole = isinstance(example, Mapping | tuple | list) and call.args and call.args[0] is example
            if whole and len(calls) == 1 and (error := try_call(module, calls[0])):
                misfit = _misfit(signature, example)
                raise InputError(f"{misfit} As a single argument it fails too: {brief(error, 120)}")
    if not calls:
        raise InputError("The samples are empty. Give at least one example.")
    return calls


def is_one_example(samples: Any) -> bool:
    is_iterable = isinstance(samples, Iterable | torch.utils.data.Dataset)
    return is_array(samples) or isinstance(samples, tuple | Mapping) or not is_iterable


def floating_dtype(module: torch.nn.Module) -> torch.dtype | None:
    tensors = itertools.chain(module.parameters(), module.buffers())
    return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)


def owned(call: Call, floating: torch.dtype | None) -> Call:
    """The call on tensors of its own, with NumPy floats cast to the module's type."""
    return map_tensors(lambda leaf: _own_tensor(leaf, floating), call)


def _own_tensor(leaf: Any, floating: torch.dtype | None) -> torch.Tensor:
    tensor = to_tensor(leaf)
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        raise InputError("A sample is a sparse, nested or meta tensor. hotlap takes dense tensors.")
    with torch.inference_mode(False):
        if isinstance(leaf, np.ndarray) and tensor.is_floating_point() and floating not in (None, tensor.dtype):
            cast = tensor.to(floating)  # NumPy's default is float64
            if not torch.equal(cast.isfinite(), tensor.isfinite()):
                raise InputError(f"A sample holds values too large for the module's {floating}.")
            return cast
        return tensor.detach().clone(memory_format=torch.contiguous_format)


def _as_call(signature: inspect.Signature, example: Any) -> Call:
    if isinstance(example, Call):
        return example
    readings = [Call((example,), {})]
    if isinstance(example, Mapping):
        readings.insert(0, Call((), dict(example)))
    elif isinstance(example, tuple | list):
        readings.insert(0, Call(tuple(example), {}))
    for call in readings:
        try:
            signature.bind(*call.args, **call.kwargs)
        except TypeError:
            continue
        return call
    raise InputError(_misfit(signature, example))


def _misfit(signature: inspect.Signature, example: Any) -> str:
    count = len(example) if isinstance(example, tuple | list) else 1
    given = ", ".join(map(str, example)) if isinstance(example, Mapping) else f"{count} by position"
    return (
        f"The sample ({given}) does not fit forward({', '.join(signature.parameters)}). A tuple is one call's "
        "arguments, a dict is its arguments by name, and a list is several calls; to_inputs= can drop labels."
    )


def try_call(module: torch.nn.Module, call: Call, watch: AbstractContextManager[Any] | None = None) -> Exception | None:
    """What the module raises on this call, if anything."""
    device = device_of(module)
    args, kwargs = map_tensors(lambda tensor: tensor.to(device, copy=True), call)
    try:
        with torch.no_grad(), draws_undone(), hushed(), watch or nullcontext():
            module(*args, **kwargs)
    except Exception as error:
        return error
    return None


def generated_calls(module: torch.nn.Module, shapes: Mapping[str, Sequence[int]]) -> list[Call]:
    """Seeded inputs of these shapes. A module declares no types, so the likeliest that it accepts are taken."""
    tables = [part.num_embeddings for part in module.modules() if isinstance(part, torch.nn.Embedding)]
    floating = floating_dtype(module) or torch.float32
    signature = forward_signature(module)
    generator = torch.Generator().manual_seed(0)

    def fill(kind: str, shape: Sequence[int]) -> torch.Tensor:
        if kind == "float":
            return torch.randn(tuple(shape), generator=generator).to(floating)
        if kind in ("words", "indices"):
            rows = (max if kind == "words" else min)(tables, default=2)
            return torch.randint(rows, tuple(shape), generator=generator)
        return torch.full(tuple(shape), kind != "false", dtype=torch.int64 if kind == "ones" else torch.bool)

    def make(kinds: Sequence[str]) -> Call:
        named = {name: fill(kind, shape) for (name, shape), kind in zip(shapes.items(), kinds, strict=True)}
        return call_by_name(signature, named)

    # An index beyond its table is an exception on the CPU, and ends the process on a GPU.
    on_cpu = (device_of(module) or torch.device("cpu")).type == "cpu"
    guesses = [[kind for kind in _likely_kinds(name, bool(tables)) if on_cpu or kind != "words"] for name in shapes]
    ranked = sorted(
        itertools.islice(itertools.product(*map(enumerate, guesses)), 4096),
        key=lambda choice: sum(rank for rank, _ in choice),
    )
    errors = []
    for choice in ranked[:MAX_TYPE_GUESSES]:
        calls = [make([kind for _, kind in choice]) for _ in range(GENERATED_SAMPLES)]
        failure = next(filter(None, (try_call(module, call) for call in calls)), None)
        if failure is None:
            return calls
        errors.append(failure)
    raise InputError(f"The module fails on generated inputs of these shapes: {brief(errors[0])}. Give samples instead.")


def _likely_kinds(name: str, has_tables: bool) -> list[str]:
    words = set(name.lower().split("_"))
    if "mask" in words:
        return ["false", "ones"] if words & {"padding", "pad"} else ["ones", "true", "float"]
    if words & {"type", "segment", "position"} and "ids" in words:
        return ["indices"]
    if words & {"ids", "tokens", "indices", "index", "idx"}:
        return ["words", "indices", "float"]
    return ["float", "words", "indices", "true"] if has_tables else ["float", "indices", "true"]


def call_by_name(signature: inspect.Signature, named: Mapping[str, Any]) -> Call:
    """Named arrays as a call. Names that say nothing (arr_0, input_0, or none at all) go by position."""
    if all(
        name in ("", f"arr_{at}", f"input_{at}") and name not in signature.parameters for at, name in enumerate(named)
    ):
        call = Call(tuple(named.values()), {})
    else:
        leading = list(itertools.takewhile(named.__contains__, signature.parameters))
        leading = [
            name for name in leading if signature.parameters[name].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
        ]
        call = Call(tuple(named[name] for name in leading), {k: v for k, v in named.items() if k not in leading})
    try:
        signature.bind(*call.args, **call.kwargs)
    except TypeError as error:
        given = ", ".join(name or "one unnamed" for name in named)
        raise InputError(
            f"The inputs ({given}) do not fit forward({', '.join(signature.parameters)}): {error}."
        ) from None
    return call

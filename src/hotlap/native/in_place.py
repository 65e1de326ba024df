"""Calling a program on arrays that the caller keeps from one call to the next, as a stream does its state."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hotlap.native import threads
from hotlap.native.runner import NativeModel, NativeSegment

Outputs = dict[str, tuple[tuple[int, ...], np.dtype]]


def call_in_place(
    model: NativeModel, shapes: Mapping[str, tuple[int, ...]], names: list[str], spare: list[Any]
) -> tuple[list[str], Outputs, Callable[[list[Any]], bool]] | None:
    """The parts of an `InPlace`, if kernels alone make all of `names`. `spare` holds the workspaces not in use."""
    (segment, native), *others = model.segments
    if others or not isinstance(native, NativeSegment) or segment.shapes or len(segment.example) != len(shapes):
        return None
    if sorted(segment.outputs) != sorted(names) or sorted(segment.inputs) != sorted(shapes):
        return None
    pairs = zip(segment.example, segment.inputs, strict=True)
    chosen = native.schedule_for([np.broadcast_to(np.ones((), dtype), shapes[name]) for (dtype, _), name in pairs])
    if not chosen or chosen.known:
        return None
    run, words, size = threads.pool().call, chosen.words, chosen.workspace_bytes

    def call(arrays: list[Any], _: Any = (model, chosen)) -> bool:  # they own the memory that `words` points into
        try:
            workspace = spare.pop()
        except IndexError:
            workspace = ()
        if len(workspace) < size:
            workspace = threads.aligned_bytes(size)
        status = run((words, workspace, *arrays))
        spare.append(workspace)
        return not status

    return list(segment.inputs), dict(zip(segment.outputs, chosen.outputs, strict=True)), call

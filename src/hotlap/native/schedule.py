"""A trace as the list of launches that a call runs, with a place in the workspace for each tensor in between."""

from dataclasses import dataclass

import numpy as np

from hotlap.native import threads
from hotlap.native.bands import in_bands
from hotlap.native.codegen import jit
from hotlap.native.codegen.builder import Emitter
from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.kernels.launch import WORKSPACE, Launch, launched
from hotlap.native.padding import skip_padding
from hotlap.native.relocation import without_copies
from hotlap.native.trace import Tensor, Trace
from hotlap.native.views import Buffer, Shape, Unsupported, View

_WORTH_WAKING = 24
"""Parts. A call with fewer ends before a sleeping thread would have joined it."""


@dataclass(frozen=True)
class Schedule:
    words: np.ndarray
    """What threads.py walks through."""
    workspace_bytes: int
    outputs: list[tuple[Shape, np.dtype]]
    """Of those that kernels fill."""
    known: dict[int, np.ndarray]
    """The others, by their places."""
    held: list[Buffer]
    """The constants that `words` has the addresses of."""
    held_bytes: int


def launches_of(
    trace: Trace, inputs: list[View], results: list[Tensor], target: InstructionSet
) -> tuple[list[Launch], list[View]]:
    """Also the outputs that they fill. Every buffer has its place after this, but for those in the workspace."""
    if WORKSPACE + len(inputs) + len(results) >= threads.MOST_ARRAYS:
        raise Unsupported("it has too many inputs and outputs")
    for at, view in enumerate(inputs):
        view.buffer.base = WORKSPACE + 1 + at
    outputs: list[View] = []
    for view in [trace.view(result) for result in results if not isinstance(result, np.ndarray)]:
        buffer = view.buffer
        if buffer.base or buffer.array is not None or view.offset or view.reach < buffer.size or not view.is_contiguous:
            view = trace.copy(view)
        view.buffer.base = WORKSPACE + 1 + len(inputs) + len(outputs)
        outputs.append(view)
    skip_padding(trace, outputs)
    operations = in_bands(without_copies(trace.operations), outputs)
    return [launch for operation in operations for launch in operation.launches(target)], outputs


def place(launches: list[Launch]) -> int:
    """Give each temporary buffer the best-fitting block that is free by then. Returns the workspace's size."""
    uses = [
        [buffer for buffer in buffers_of(launch) if not buffer.base and buffer.array is None] for launch in launches
    ]
    last = {buffer: at for at, buffers in enumerate(uses) for buffer in buffers}
    end, free, taken = threads.WORKSPACE_HEADER, list[tuple[int, int]](), dict[Buffer, tuple[int, int]]()
    for at, buffers in enumerate(uses):
        for result, operand in launches[at].overwrites:
            if not result.base and operand in taken and last[operand] == at and buffers.count(operand) == 1:
                result.base, result.address, taken[result] = WORKSPACE, operand.address, taken.pop(operand)
        for buffer in buffers:
            if not buffer.base:
                # The latest to be freed is still in the cache.
                if block := min([each for each in free[::-1] if each[0] >= buffer.size], key=_size, default=None):
                    free.remove(block)
                else:
                    block = (buffer.size + -buffer.size % 256, end)
                    end += block[0]
                buffer.base, buffer.address, taken[buffer] = WORKSPACE, block[1], block
        free += [taken.pop(buffer) for buffer in buffers if last[buffer] == at and buffer in taken]
    return end


def _size(block: tuple[int, int]) -> int:
    return block[0]


def buffers_of(launch: Launch) -> list[Buffer]:
    given = [each for each in launch.arguments.values() if not isinstance(each, int)]
    return [each.buffer if isinstance(each, View) else each for each in given]


def threads_for(launches: list[Launch], most: int) -> int:
    shared = [launch for launch in launches if launch.parts > 1]
    is_worth_it = sum(launch.parts * launch.rounds for launch in shared) >= _WORTH_WAKING
    return min(most, max(launch.parts for launch in shared)) if is_worth_it else 1


def encode(
    launches: list[Launch], target: InstructionSet, thread_count: int, arrays: list[tuple[str, int]]
) -> np.ndarray:
    pool = threads.pool()
    pool.start(thread_count)
    header = threads.schedule_header(len(launches), min(thread_count, pool.cores), pool.address, arrays)
    return words_of(header, launches, jit.addresses(target, map(emitter_of, launches)), {})


def emitter_of(launch: Launch) -> Emitter:
    return (launched, tuple(launch.arguments), *launch.kernel)


def words_of(header: list[int], launches: list[Launch], kernels: list[int], moved: dict[Buffer, int]) -> np.ndarray:
    """Each argument is two words: the array that it lies in, or 0, and a number. Constants may have `moved`."""
    words = list(header)
    for launch, kernel in zip(launches, kernels, strict=True):
        words += threads.launch_header(kernel, launch.parts, launch.rounds, len(launch.arguments))
        for argument in launch.arguments.values():
            if isinstance(argument, int):
                words += (0, argument)
            elif isinstance(argument, View):
                if argument.reach > argument.buffer.size or argument.offset < 0:
                    raise Unsupported("a view lies outside its buffer")
                words += (argument.buffer.base, moved.get(argument.buffer, argument.buffer.address) + argument.offset)
            else:
                words += (argument.base, moved.get(argument, argument.address))
    return np.array(words, np.int64)


def schedule(
    trace: Trace, inputs: list[View], results: list[Tensor], target: InstructionSet, thread_count: int
) -> Schedule:
    launches, outputs = launches_of(trace, inputs, results, target)
    size, thread_count = place(launches), threads_for(launches, thread_count)
    words = encode(
        launches, target, thread_count, [("uint8", size), *[(view.dtype, view.size) for view in inputs + outputs]]
    )
    known = {at: result for at, result in enumerate(results) if isinstance(result, np.ndarray)}
    held = [buffer for launch in launches for buffer in buffers_of(launch) if buffer.array is not None]
    shapes = [(view.shape, np.dtype(view.dtype)) for view in outputs]
    return Schedule(words, size, shapes, known, held, trace.constant_bytes + words.nbytes)

"""Running a program with each of its tensors against a page that faults. It also runs as a worker under qemu."""

import ctypes
import mmap
import pickle
import sys
from unittest import mock

import numpy as np

from hotlap.native import schedule, threads
from hotlap.native.codegen.targets import INSTRUCTION_SETS
from hotlap.native.decoder import _Stage
from hotlap.native.key_values import CACHES, COUNTS, KeyValues, Layout
from hotlap.native.lowering import Loader
from hotlap.native.program import Node, Segment
from hotlap.native.runner import NativeModel, NativeSegment, plain_array
from hotlap.native.views import Unsupported
from hotlap.native.weights import Arena

PAGE = mmap.PAGESIZE


def fenced(content, at_the_end):
    """A copy that ends, or starts, where the process may not read."""
    content = np.asarray(content, order="C")
    size = content.nbytes + -content.nbytes % PAGE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * PAGE), np.uint8)
    for start in (0, PAGE + size) if sys.platform != "win32" else ():
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(PAGE), 0)
    start = PAGE + (size - content.nbytes) * at_the_end
    copy = memory[start : start + content.nbytes].view(content.dtype).reshape(content.shape)
    copy[...] = content
    return copy


def _call(segment, arrays, at_the_end, labels):
    held, homes = {}, {}

    def place(launches):
        for launch in launches:
            launch.parts = max(launch.parts, 24)  # however small the work, threads share it
            labels.append(launch.label + ", skipping" * bool({"tokens", "query_counts"} & launch.arguments.keys()))
            for buffer in schedule.buffers_of(launch):
                if not buffer.base and buffer not in held:  # what is never written reads as NaN
                    content = np.full(buffer.size, 255, np.uint8) if buffer.array is None else buffer.array
                    held[buffer] = fenced(content, at_the_end)
                    homes[buffer], buffer.address = buffer.address, held[buffer].ctypes.data
        return threads.WORKSPACE_HEADER

    segment._schedules.clear()
    with mock.patch.object(schedule, "place", place):
        chosen = segment.schedule_for(arrays)
    for buffer, address in homes.items():  # some constants serve every model in the process
        buffer.address = address
    if chosen is None:
        return None
    outputs = [fenced(np.full(shape, 77, dtype), at_the_end) for shape, dtype in chosen.outputs]
    workspace = fenced(np.full(chosen.workspace_bytes, 255, np.uint8), True)
    status = threads.pool().call((chosen.words, workspace, *(fenced(x, at_the_end) for x in arrays), *outputs))
    assert status != threads.WRONG_ARRAY
    for at, array in chosen.known.items():
        outputs.insert(at, array)
    return None if status else [np.array(output) for output in outputs]


def run(path, instructions, feeds, names):
    """For each feed, its outputs or None, and the labels of its launches."""
    with mock.patch("hotlap.native.runner.NativeSegment.schedule_for"):  # the example's kernels would only take time
        model = NativeModel(path, INSTRUCTION_SETS[instructions], 2)
    results = []
    for number, feed in enumerate(feeds):
        values, labels = dict(feed), []
        for segment, call in model.segments:
            arrays = [plain_array(values[name]) for name in segment.inputs]
            outputs = _call(call, arrays, number % 3 < 2, labels) if isinstance(call, NativeSegment) else call(arrays)
            if outputs is None:
                break
            values.update(zip(segment.outputs, outputs, strict=True))
        results.append((outputs and [values[name] for name in names], labels))
    return results


def attend(instructions, layout, scale, steps):
    """The last layer's attention for each step's query, key, value and bias, or None where it is handed on."""
    settings, found = {"layer": layout[0] - 1, "is_cross": 0, "layout": layout}, []
    biases = ["bias"] * ("bias" in steps[0])
    nodes = [
        Node("Remember", ["key", "value", CACHES[0], COUNTS], ["nothing"], settings),
        Node("CachedAttention", ["query", CACHES[0], COUNTS, *biases], ["result"], settings | {"scale": scale}),
    ]
    segment = Segment(["tokens", "query", "key", "value", CACHES[0], COUNTS, *biases], ["result"], nodes)
    load = Loader(None, INSTRUCTION_SETS[instructions], Arena())
    stage, cache = (
        _Stage(segment, mock.Mock(places={}), load, 2, []),
        KeyValues(Layout.of(layout), len(steps[0]["key"])),
    )
    with mock.patch("hotlap.native.key_values.aligned_bytes", lambda size: fenced(np.full(size, 255, np.uint8), True)):
        for number, step in enumerate(steps):
            values = {name: fenced(x, number % 3 < 2) for name, x in step.items()}
            try:
                found += stage.advance(values | {"tokens": np.zeros(step["key"].shape[::2], np.int64)}, [cache, None])
            except Unsupported:
                found.append(None)
    return found


def serve(name, *arguments):
    return globals()[name](*arguments)


if __name__ == "__main__":
    while request := pickle.load(sys.stdin.buffer):
        pickle.dump(serve(*request), sys.stdout.buffer)
        sys.stdout.flush()

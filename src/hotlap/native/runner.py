"""A stored program, loaded for this CPU and ready to be called."""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hotlap.native import threads
from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.labels import LabellingSegment, is_labelling
from hotlap.native.layers import LAYERS
from hotlap.native.lowering import Loader, Traced
from hotlap.native.movement import MOVEMENTS
from hotlap.native.program import Node, Segment, StoredProgram
from hotlap.native.schedule import Schedule, schedule
from hotlap.native.trace import Tensor, Trace
from hotlap.native.views import ITEM_SIZES, Unsupported, View
from hotlap.native.weights import Arena
from hotlap.system.inference import new_session
from hotlap.system.runtimes import import_runtime

_MOST_SCHEDULES, _MOST_HELD_BYTES = 4096, 128 << 20
_MOST_SESSION_THREADS, _LEAST_POOL = 256, 4  # each session has a pool of its own
_CALLERS_FIELDS = {"enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse", "log_severity_level", "logid"}
_LITTLE = 16 << 10
NOT_FOR_THESE_SHAPES = (Unsupported, ValueError, IndexError, ZeroDivisionError)  # NumPy's words for it too


class NativeSegment:
    """Called with its inputs, it gives its outputs, or None if the call must be left to the source."""

    def __init__(
        self, segment: Segment, program: StoredProgram, load: Loader, thread_count: int, spare: list[Any]
    ) -> None:
        """`spare` holds the workspaces that no call is using."""
        self.segment, self.target, self.thread_count, self._spare = segment, load.target, thread_count, spare
        names = {*segment.outputs, *(name for node in segment.nodes for name in node.inputs)} & program.places.keys()
        self._constants = {name: program.tensor(name) for name in sorted(names)}
        self._views = {id(each): View.of(each) for each in self._constants.values() if each.size}
        self._nodes = [(_prepared(node, load), node.inputs, node.outputs) for node in segment.nodes]
        self._by_value = [name in segment.shapes for name in segment.inputs]
        self._schedules: dict[tuple[Any, ...], Schedule | None] = {}
        self._held_bytes, self._lock, self._call = 0, threading.Lock(), threads.pool().call
        self.refusal: str | None = None
        if segment.example:
            self.schedule_for(self.example())

    def example(self) -> list[np.ndarray]:
        pairs = zip(self.segment.example, self._by_value, strict=True)
        return [np.array(x, dtype) if known else np.broadcast_to(np.ones((), dtype), x) for (dtype, x), known in pairs]

    def traced(self, arrays: Sequence[np.ndarray]) -> tuple[Trace, list[View], list[Tensor]]:
        """The trace, the views of the inputs that it reads as it runs, and its results."""
        trace, inputs, values = Trace(self._views), list[View](), dict[str, Any](self._constants)
        values[""] = None
        for array in arrays:
            if array.dtype.name not in ITEM_SIZES or not array.dtype.isnative:
                raise Unsupported(f"no kernel takes {array.dtype}")
            inputs.append(View.new(array.dtype.name, array.shape))
        views = dict(zip(self.segment.inputs, inputs, strict=True))
        for name, array, is_known in zip(self.segment.inputs, arrays, self._by_value, strict=True):
            values[name] = array.copy() if is_known else self.as_given(name, views)
        with np.errstate(all="ignore"):
            for function, sources, targets in self._nodes:
                result = function(trace, *[values[name] for name in sources])
                if type(result) is list:
                    values.update([(name, each) for name, each in zip(targets, result, strict=False) if name])
                else:
                    values[targets[0]] = result
        return trace, inputs, [values[name] for name in self.segment.outputs]

    def as_given(self, name: str, views: dict[str, View]) -> Any:
        """An input as the nodes get it."""
        return views[name]

    def schedule_for(self, arrays: Sequence[np.ndarray]) -> Schedule | None:
        key: tuple[Any, ...] = ()
        for array, is_known in zip(arrays, self._by_value, strict=True):
            key += (array.dtype, array.shape, is_known and array.tobytes())
        with contextlib.suppress(KeyError):
            return self._schedules[key]
        try:
            made = schedule(*self.traced(arrays), self.target, self.thread_count)
        except NOT_FOR_THESE_SHAPES as error:
            made, self.refusal = None, str(error)
        with self._lock:
            self._schedules[key], self._held_bytes = made, self._held_bytes + (made.held_bytes if made else 0)
            while len(self._schedules) > _MOST_SCHEDULES or (
                self._held_bytes > _MOST_HELD_BYTES and len(self._schedules) > 1
            ):
                oldest = self._schedules.pop(next(iter(self._schedules)))
                self._held_bytes -= oldest.held_bytes if oldest else 0
        return made

    def __call__(self, arrays: list[Any]) -> list[Any] | None:
        arrays = [plain_array(array) for array in arrays]
        return self.run(chosen, arrays) if (chosen := self.schedule_for(arrays)) else None

    def run(self, chosen: Schedule, arrays: list[np.ndarray]) -> list[Any] | None:
        outputs = [np.empty(shape, dtype) for shape, dtype in chosen.outputs]
        try:
            workspace = self._spare.pop()
        except IndexError:
            workspace = ()
        if len(workspace) < chosen.workspace_bytes:
            workspace = threads.aligned_bytes(chosen.workspace_bytes)
        status = self._call((chosen.words, workspace, *arrays, *outputs))
        self._spare.append(workspace)
        for at, array in chosen.known.items():
            outputs.insert(at, array.copy())
        return None if status else outputs

    def shortcut(self, shapes: list[tuple[int, ...]], order: list[int]) -> Callable[[dict[str, Any]], Any] | None:
        """`__call__` for inputs of these shapes, in the fewest steps: a small model is as quick as Python is."""
        names, dtypes = self.segment.inputs, [dtype for dtype, _ in self.segment.example]
        arrays = [np.broadcast_to(np.ones((), dtype), shape) for dtype, shape in zip(dtypes, shapes, strict=True)]
        chosen = self.schedule_for(arrays)
        # One that holds much is left to the cache of schedules, which can let go of it.
        if not chosen or chosen.known or chosen.held_bytes > _LITTLE:
            return None
        call, spare, empty, specs = self._call, self._spare, np.empty, chosen.outputs
        (first, *more_inputs), ((shape, dtype), *more_outputs) = names, specs

        def one_to_one(feed: dict[str, Any]) -> list[Any] | None:
            try:
                workspace = spare.pop()
            except IndexError:
                return None
            output = empty(shape, dtype)
            status = call((chosen.words, workspace, feed[first], output))
            spare.append(workspace)
            return None if status else [output]

        def several(feed: dict[str, Any]) -> list[Any] | None:
            try:
                workspace = spare.pop()
            except IndexError:
                return None
            outputs = [empty(*spec) for spec in specs]
            status = call((chosen.words, workspace, *map(feed.__getitem__, names), *outputs))
            spare.append(workspace)
            return None if status else [outputs[at] for at in order]

        return several if more_inputs or more_outputs or order != [0] else one_to_one


def plain_array(value: Any) -> np.ndarray:
    """NumPy has two names for the 64-bit integers of some systems, and a call takes only the usual one."""
    array = np.asarray(value, order="C")
    return array.view(np.int64) if array.dtype == np.int64 else array


def _prepared(node: Node, load: Loader) -> Traced:
    if node.op == "Fold":  # an operator on shapes that only ONNX Runtime computes
        run = session_for(load.tensor(node.settings["model"]), 1)
        return lambda trace, *inputs: run(node.inputs, node.outputs, [np.array(each, order="C") for each in inputs])
    if node.op in MOVEMENTS:
        return partial(MOVEMENTS[node.op], **node.settings)
    return LAYERS[node.op](load, **node.settings)


def session_for(
    model: np.ndarray, thread_count: int, fields: Mapping[str, Any] | None = None
) -> Callable[[list[str], list[str], list[Any]], list[Any]]:
    ort = import_runtime("onnxruntime")
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, thread_count
    for name in _CALLERS_FIELDS & (fields or {}).keys():
        setattr(options, name, (fields or {})[name])
    # Its threads stop spinning when it returns, which leaves the cores to ours.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Its weights are all within it, and an edited one must find no file to read.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    session = new_session(model.tobytes(), options, ["CPUExecutionProvider"], enable_fallback=0)
    return lambda inputs, outputs, values: session.run(outputs, dict(zip(inputs, values, strict=True)))


class NativeModel:
    def __init__(
        self, path: Path, target: InstructionSet, thread_count: int, fields: Mapping[str, Any] | None = None
    ) -> None:
        """`fields` are those of the caller's SessionOptions, for the segments that ONNX Runtime runs."""
        program, spare = StoredProgram(path), list[Any]()
        load = Loader(program.tensor, target, Arena())
        self.segments: list[tuple[Segment, Callable[[list[Any]], list[Any] | None]]] = []
        pools = sum(segment.has_layers for segment in program.segments)
        pool_size = min(thread_count, max(_LEAST_POOL, _MOST_SESSION_THREADS // max(pools, 1)))
        for segment in program.segments:
            if segment.model:
                run = session_for(program.tensor(segment.model), pool_size if segment.has_layers else 1, fields)
                self.segments.append((segment, partial(run, segment.inputs, segment.outputs)))
            elif is_labelling(segment):
                self.segments.append((segment, LabellingSegment(segment)))
            else:
                self.segments.append((segment, NativeSegment(segment, program, load, thread_count, spare)))

    @property
    def refusal(self) -> str | None:
        """Why it last could not take some shapes."""
        return next(
            (call.refusal for _, call in self.segments if isinstance(call, NativeSegment) and call.refusal), None
        )

    def run(self, feed: dict[str, Any]) -> dict[str, Any] | None:
        """The outputs among other values, or None if the call must be left to the source."""
        values = dict(feed)
        for segment, call in self.segments:
            if (outputs := call([values[name] for name in segment.inputs])) is None:
                return None
            values.update(zip(segment.outputs, outputs, strict=True))
        return values

    def shortcut(
        self, shapes: Mapping[str, tuple[int, ...]], names: list[str]
    ) -> Callable[[dict[str, Any]], Any] | None:
        (segment, call), *others = self.segments
        sources, labellings = list(names), []
        if others and isinstance(last := others[-1][1], LabellingSegment):
            ending, _ = others.pop()
            for source, name, function in zip(ending.inputs, ending.outputs, last.functions, strict=True):
                sources[at := names.index(name)] = source
                labellings.append((at, function))
        if others or not isinstance(call, NativeSegment) or set(segment.outputs) != set(sources) or not segment.inputs:
            return None
        arrays = call.shortcut([shapes[name] for name in segment.inputs], [*map(segment.outputs.index, sources)])
        if not (arrays and labellings):
            return arrays

        def labelled(feed: dict[str, Any]) -> list[Any] | None:
            outputs = arrays(feed)
            for at, function in labellings if outputs else ():
                if (output := function(outputs[at])) is None:
                    return None
                outputs[at] = output
            return outputs

        return labelled

"""Calling a session whose provider has rules about how."""

import queue
import re
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from hotlap.backends.interface import Run
from hotlap.backends.onnxruntime_session import plain_message
from hotlap.errors import DeviceError
from hotlap.system.runtimes import import_runtime

_DEVICE_FAULT = re.compile(
    r"(CUDA|CUBLAS|CUDNN|HIP) (failure|error)"
    r"|Failed to allocate|Available memory of|out of memory|device.{0,20}(lost|removed|suspended)",
    re.IGNORECASE,
)
_MOST_GRAPHS = 8  # each keeps its own buffers on the device


def blaming_the_device(run: Run, device: str) -> Run:
    """Tell a device's failure from a bad input, so that no caller answers it by quietly using the CPU."""

    def guarded(output_names: list[str], feed: dict[str, Any], run_options: Any) -> list[Any]:
        try:
            return run(output_names, feed, run_options)
        except Exception as error:
            if type(error).__name__ == "EPFail" or _DEVICE_FAULT.search(str(error)):
                raise DeviceError(f"{device} failed: {plain_message(error)}") from error
            raise

    return guarded


def one_at_a_time(run: Run) -> Run:
    lock = threading.Lock()

    def locked(output_names: list[str], feed: dict[str, Any], run_options: Any) -> list[Any]:
        with lock:
            return run(output_names, feed, run_options)

    return locked


class OwnThread:
    """Makes calls on one thread. An executor would refuse them once the main thread ends, which a server outlives."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._serve, args=(self._calls,), name="hotlap graphs", daemon=True).start()
        weakref.finalize(self, self._calls.put, None)

    def running(self, run: Run) -> Run:
        def handed_over(*arguments: Any) -> list[Any]:
            result: Future[list[Any]] = Future()
            self._calls.put((result, run, arguments))
            return result.result()

        return handed_over

    @staticmethod
    def _serve(calls: "queue.SimpleQueue[Any]") -> None:
        def answer(result: Future[Any], run: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
            try:
                result.set_result(run(*arguments))
            except BaseException as error:
                result.set_exception(error)

        while call := calls.get():
            answer(*call)
            del call  # it holds the session


@dataclass(frozen=True)
class _Graph:
    inputs: dict[str, Any]
    binding: Any
    run_options: Any


class GraphReplay:
    """Runs a session that records its work (CUDA graphs, WebGPU's graph capture) with one recording per input shape.

    A replay reads and writes the addresses that it recorded, whatever it is given. So inputs are copied into fixed
    buffers and outputs out of them, one call at a time. Shapes beyond the first few run without a recording.
    """

    def __init__(self, session: Any, device: str, device_id: int, plain: Any = None) -> None:
        """For a provider that keeps one graph and cannot be told to skip it, `plain` is a session that records none."""
        self._session, self._plain, self._device = session, plain or session, (device, device_id)
        self._most_graphs = 1 if plain else _MOST_GRAPHS
        self._ort = import_runtime("onnxruntime")
        self._positions = {output.name: place for place, output in enumerate(session.get_outputs())}
        self._graphs: dict[frozenset[Any], _Graph] = {}
        self._unrecorded = self._run_options(-1)
        self._lock = threading.Lock()

    def run_unrecorded(
        self, output_names: list[str] | None, feed: Mapping[str, Any], _options: Any = None
    ) -> list[Any]:
        return list(self._plain.run(output_names, feed, self._unrecorded))

    def run(self, output_names: list[str], feed: Mapping[str, Any], _options: Any = None) -> list[Any]:
        with self._lock:
            if not all(map(_fits_a_buffer, feed.values())) or not self._positions.keys() >= set(output_names):
                return self.run_unrecorded(output_names, feed)
            shapes = frozenset((name, value.shape, value.dtype) for name, value in feed.items())
            if graph := self._graphs.get(shapes):
                for name, buffer in graph.inputs.items():
                    buffer.update_inplace(np.asarray(feed[name], order="C"))
                self._session.run_with_iobinding(graph.binding, graph.run_options)
                outputs = graph.binding.copy_outputs_to_cpu()
            else:
                outputs = self.run_unrecorded(None, feed)  # this checks the feed, and gives the outputs' shapes
                if len(self._graphs) < self._most_graphs and all(map(_fits_a_buffer, outputs)):
                    self._graphs[shapes] = self._bind(feed, outputs)
        return [outputs[self._positions[name]] for name in output_names]

    def _bind(self, feed: Mapping[str, Any], outputs: list[Any]) -> _Graph:
        binding, inputs = self._session.io_binding(), {name: self._buffer(value) for name, value in feed.items()}
        for name, buffer in inputs.items():
            binding.bind_ortvalue_input(name, buffer)
        for name, value in zip(self._positions, outputs, strict=True):
            binding.bind_ortvalue_output(name, self._buffer(value))
        return _Graph(inputs, binding, self._run_options(len(self._graphs) + 1))

    def _buffer(self, like: np.ndarray) -> Any:
        if self._device[0] == "webgpu":  # its buffers belong to a session
            allocate = self._session.create_ortvalue_from_shape_and_type
        else:
            allocate = self._ort.OrtValue.ortvalue_from_shape_and_type
        return allocate(list(like.shape), like.dtype.type, *self._device)

    def _run_options(self, graph_id: int) -> Any:
        options = self._ort.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(graph_id))
        return options


def _fits_a_buffer(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "fiub" and value.size > 0

"""CUDA graphs: a whole call recorded once for a shape, and replayed with one launch."""

import contextlib
import ctypes
import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch

from hotlap.hardware.cuda_listing import LIBRARY
from hotlap.model.pytorch.interface import Tensors
from hotlap.model.pytorch.trees import Mismatch

Function = Callable[..., Sequence[torch.Tensor]]
WARM_UP_CALLS = 3  # cuDNN's choices, workspaces and lazy compilation must be over before recording starts
_NON_BLOCKING = 1
_recording = threading.Lock()  # a process records one graph at a time


class Recorder(Protocol):
    def record(self, function: Function, inputs: Tensors) -> tuple[Callable[[], None], Sequence[torch.Tensor]]:
        """A replay, and the tensors that each replay overwrites with its results."""

    def follow_last_call(self) -> None:
        """Order this call's work after the last call's, which may be on another stream."""

    def finish(self) -> None:
        """Wait for the last call's work."""


class CudaRecorder:
    """ROCm builds of torch spell all of this the same way."""

    def __init__(self, device: torch.device) -> None:
        self._index, self._pool = device.index or 0, torch.cuda.graph_pool_handle()
        self._capturing: Any = None
        self._last_stream = torch.cuda.current_stream(self._index)
        self._last_handle = self._last_stream.cuda_stream

    def record(self, function: Function, inputs: Tensors) -> tuple[Callable[[], None], Sequence[torch.Tensor]]:
        graph = torch.cuda.CUDAGraph()
        with _recording, torch.cuda.device(self._index):
            for _ in range(WARM_UP_CALLS):
                function(*inputs)
            torch.cuda.current_stream().synchronize()
            self._capturing = self._capturing or _stream_of_its_own()
            # Not through torch.cuda.graph, which waits for every stream and empties the caller's memory cache.
            with torch.cuda.stream(self._capturing), _uncollected():
                # "thread_local" lets the caller's other threads go on using the GPU meanwhile.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    outputs = function(*inputs)
                except BaseException:
                    with contextlib.suppress(RuntimeError):  # it would hide the cause
                        graph.capture_end()
                    raise
                graph.capture_end()
        return graph.replay, outputs

    def follow_last_call(self) -> None:
        if torch._C._cuda_getCurrentRawStream(self._index) != self._last_handle:
            if torch.cuda.is_current_stream_capturing():
                raise Mismatch("the caller is recording a CUDA graph")
            stream = torch.cuda.current_stream(self._index)
            stream.wait_stream(self._last_stream)
            self._last_stream, self._last_handle = stream, stream.cuda_stream

    def finish(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._last_stream.synchronize()


def _stream_of_its_own() -> Any:
    """cuBLAS gets a workspace for each stream, which a graph then points to.

    On a stream that nothing has used, that workspace comes from the graph's own memory. On one of torch's it could be
    shared with another graph, and torch.compile would free it.
    """
    handle = ctypes.c_void_p()
    if torch.version.hip or ctypes.CDLL(LIBRARY).cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
        return torch.cuda.Stream(priority=-1)
    return torch.cuda.ExternalStream(handle.value)


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Freeing another model's graph would spoil the recording."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


class Graphs:
    """One model's graphs. They share a memory pool, so calls take turns and results are copied out at once."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._lock = recorder, threading.Lock()
        # A graph does not keep alive the weights that it reads, and a call may still be running when the model goes.
        self._held: list[Any] = []
        weakref.finalize(self, _release, recorder, self._held).atexit = False

    def replaying(self, function: Function, inputs: Tensors) -> Function:
        """The function for tensors like these, which become its buffers. Those of a call may be on any device."""
        replay, outputs = self._recorder.record(function, inputs)
        self._held.append((function, inputs, replay, outputs))

        def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
            with self._lock:
                self._recorder.follow_last_call()
                for static, tensor in zip(inputs, tensors):  # noqa: B905 - the keyword alone costs 0.3 µs
                    static.copy_(tensor)
                replay()
                return [output.clone() for output in outputs]

        return call


def _release(recorder: Recorder, held: list[Any]) -> None:
    recorder.finish()
    held.clear()

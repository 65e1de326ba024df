"""CUDA graphs: a whole call recorded once for a shape, and replayed with one launch."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from hotlap.model.pytorch.interface import Tensors

Function = Callable[..., Sequence[torch.Tensor]]
WARM_UP_CALLS = 3  # cuDNN's choices, workspaces and lazy compilation must be over before recording starts
_recording = threading.Lock()  # a process records one graph at a time


class Recorder(Protocol):
    def record(self, function: Function, inputs: Tensors) -> tuple[Callable[[], None], Sequence[torch.Tensor]]:
        """A replay, and the tensors that each replay overwrites with its results."""

    def follow_last_call(self) -> None:
        """Order this call's work after the last call's, which may be on another stream."""


class CudaRecorder:
    """ROCm builds of torch spell all of this the same way."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        with torch.cuda.device(device):
            self._pool, self._side = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._last_stream: Any = None

    def record(self, function: Function, inputs: Tensors) -> tuple[Callable[[], None], Sequence[torch.Tensor]]:
        graph = torch.cuda.CUDAGraph()
        with _recording, torch.cuda.device(self._device):
            current = torch.cuda.current_stream()
            self._side.wait_stream(current)
            # The outer context also puts the caller's stream back after a failed capture, which torch's does not.
            with torch.cuda.stream(self._side):
                for _ in range(WARM_UP_CALLS):
                    function(*inputs)
                # "thread_local" lets the caller's other threads go on using the GPU meanwhile.
                with torch.cuda.graph(graph, self._pool, self._side, capture_error_mode="thread_local"):
                    outputs = function(*inputs)
            current.wait_stream(self._side)
        return graph.replay, outputs

    def follow_last_call(self) -> None:
        stream = torch.cuda.current_stream(self._device)
        if self._last_stream is not None and stream != self._last_stream:
            stream.wait_stream(self._last_stream)
        self._last_stream = stream


class _Graph(NamedTuple):
    inputs: Tensors
    replay: Callable[[], None]
    outputs: Sequence[torch.Tensor]
    function: Function  # a graph does not keep alive the weights that it reads


class Graphs:
    """One model's graphs. They share a memory pool, so calls take turns and results are copied out at once."""

    def __init__(self, recorder: Recorder, device: torch.device) -> None:
        self._recorder, self._device = recorder, device
        self._lock = threading.Lock()

    def replaying(self, function: Function) -> Function:
        """The function for inputs of one shape, on any device, recorded at its first call."""
        graph: _Graph | None = None

        def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
            nonlocal graph
            with self._lock:
                self._recorder.follow_last_call()
                if graph is None:
                    graph = self._record(function, tensors)
                for static, tensor in zip(graph.inputs, tensors, strict=True):
                    static.copy_(tensor)
                graph.replay()
                return [output.clone() for output in graph.outputs]

        return call

    def _record(self, function: Function, tensors: Tensors) -> _Graph:
        # Buffers made in inference mode could not be written to by a later call outside it.
        with torch.inference_mode(False), torch.no_grad():
            inputs = tuple(t.to(self._device, memory_format=torch.contiguous_format, copy=True) for t in tensors)
            return _Graph(inputs, *self._recorder.record(function, inputs), function)

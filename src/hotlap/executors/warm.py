"""Workers for a module, started before they are needed.

One spends seconds on importing torch and the module's library, and for a GPU on starting CUDA. A search needs some
twenty. On a GPU the cores are idle meanwhile, so several start ahead. On the CPU that would disturb the timings, so
only the first does, and each is used again while it lives. Those that run the module itself run nothing else.
"""

import contextlib
import gc
import importlib
import threading
import time
from collections import deque
from typing import Any

import torch

from hotlap.executors.executor import Executor
from hotlap.hardware.cpu import cpu_info
from hotlap.system.limits import available_memory
from hotlap.system.objects import is_installed
from hotlap.system.worker import Worker, WorkerError

_MOST_SPARES = 6
_CORES_EACH = 2
_HOST_BYTES_EACH, _GPU_BYTES_EACH = 4 << 30, 4 << 30  # several times what one takes
_START_SECONDS = 300


class _Reused(Worker):
    def __init__(self, idle: "deque[tuple[Worker, threading.Thread | None]]") -> None:
        super().__init__()
        self._idle, self._is_new = idle, True

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        result = super().call(method, *arguments, timeout=timeout)
        return (None, result[1]) if method == "facts" and not self._is_new else result  # the peak may be another's

    def close(self) -> None:
        if any(worker is self for worker, _ in self._idle):
            return
        with contextlib.suppress(WorkerError):
            self._idle.append((self.host(gc.collect, timeout=_START_SECONDS), None))
            self._is_new = False
            self.pause()


class WarmExecutor(Executor):
    def __init__(self, reuse: bool, deadline: float, imports: list[str]) -> None:
        """A process that is used again has a peak memory that says nothing. One must be ready by the `deadline`."""
        self._reuse, self._deadline, self._imports = reuse, deadline, imports
        self._idle: deque[tuple[Worker, threading.Thread | None]] = deque()
        self._waiting: deque[tuple[Worker, threading.Thread | None]] = deque()
        self._count, self._errand = 0, (list[str](), "")

    def warm_up(self, module: torch.nn.Module, device: str) -> None:
        """Begin to keep some for a search on this device, as far as the machine has room."""
        if self._errand[1] or time.monotonic() > self._deadline:
            return
        self._errand = (self._imports + _libraries(module), device)
        self._reuse &= device == "cpu"
        if self._reuse:
            self._idle.append(self._started(_Reused(self._idle)))
        if not device.startswith("cuda"):
            return
        self._count = min(
            _MOST_SPARES,
            cpu_info().cores // _CORES_EACH - 1,
            available_memory() // _HOST_BYTES_EACH,
            torch.cuda.mem_get_info(device)[0] // _GPU_BYTES_EACH,
        )
        self._fill()

    def come_in_time(self) -> bool:
        for _, starting in [*self._idle, *self._waiting][:1]:
            if starting:
                starting.join(min(self._deadline - time.monotonic(), _START_SECONDS))
        return time.monotonic() < self._deadline

    def new_process(self, for_the_source: bool = False) -> Worker:
        queue = self._idle if for_the_source and self._reuse else self._waiting
        if queue:
            worker, starting = queue[0]
            if starting:
                starting.join()
            queue.popleft()
            self._fill()
            if worker.alive:
                return worker
            worker.kill()
        return _Reused(queue) if self._reuse else Worker()

    def _fill(self) -> None:
        while len(self._waiting) < self._count:
            self._waiting.append(self._started(Worker()))

    def _started(self, worker: Worker) -> tuple[Worker, threading.Thread]:
        """The worker was made in the caller's thread, since it ends with the thread that started it."""
        starting = threading.Thread(target=self._host, args=(worker,), daemon=True)
        starting.start()
        return worker, starting

    def _host(self, worker: Worker) -> None:
        with contextlib.suppress(WorkerError, OSError, ValueError):  # its replacement will meet the fault again
            worker.host(_warm_up, *self._errand, timeout=_START_SECONDS)

    def close(self) -> None:
        for queue in (self._waiting, self._idle):
            while queue:
                queue.pop()[0].kill()


def _libraries(module: torch.nn.Module) -> list[str]:
    """The installed modules that define its layers. The caller's own files are left to the parcel."""
    names = dict.fromkeys(type(layer).__module__ for layer in module.modules())
    return list(filter(is_installed, names))


def _warm_up(libraries: list[str], device: str) -> None:
    for name in libraries:
        importlib.import_module(name)
    if device == "cpu":
        return
    # Each of these loads a library of kernels.
    image = torch.ones(1, 8, 8, 8, device=device)
    (torch.conv2d(image, image.new_ones(8, 8, 3, 3)) @ image.new_ones(6, 8)).sum().item()

"""Workers that start before they are needed.

One for a GPU spends seconds on importing torch and the module's library and on starting CUDA, and a search needs some
twenty. The cores are idle meanwhile, since every contestant runs on the GPU.
"""

import contextlib
import importlib
import sys
import threading
from collections import deque
from pathlib import Path

import torch

from hotlap.hardware.cpu import cpu_info
from hotlap.hardware.memory import available_memory
from hotlap.search.worker import Worker, WorkerError

_MOST_SPARES = 6
_CORES_EACH = 2
_HOST_BYTES_EACH, _GPU_BYTES_EACH = 4 << 30, 4 << 30  # several times what one takes
_START_SECONDS = 300


class Spares:
    def __init__(self) -> None:
        self._waiting: deque[tuple[Worker, threading.Thread]] = deque()
        self._count, self._errand = 0, (list[str](), "")

    def start(self, module: torch.nn.Module, device: str) -> None:
        """Begin to keep some for a search on this device, if it is a GPU and the machine has room."""
        if self._count or not device.startswith("cuda"):
            return
        self._errand = (_libraries(module), device)
        self._count = min(
            _MOST_SPARES,
            cpu_info().cores // _CORES_EACH - 1,
            available_memory() // _HOST_BYTES_EACH,
            torch.cuda.mem_get_info(device)[0] // _GPU_BYTES_EACH,
        )
        self._fill()

    def take(self) -> Worker:
        if not self._waiting:
            return Worker()
        worker, starting = self._waiting[0]
        starting.join()
        self._waiting.popleft()
        self._fill()
        return worker if worker.alive else Worker()

    def _fill(self) -> None:
        while len(self._waiting) < self._count:
            worker = Worker()  # in this thread: a worker ends with the thread that started it
            starting = threading.Thread(target=self._host, args=(worker,), daemon=True)
            starting.start()
            self._waiting.append((worker, starting))

    def _host(self, worker: Worker) -> None:
        with contextlib.suppress(WorkerError, OSError, ValueError):  # its replacement will meet the fault again
            worker.host(_warm_up, *self._errand, timeout=_START_SECONDS)

    def close(self) -> None:
        while self._waiting:
            self._waiting.pop()[0].close()


def _libraries(module: torch.nn.Module) -> list[str]:
    """The installed modules that define its layers. The caller's own files are left to the parcel."""
    names = dict.fromkeys(type(layer).__module__ for layer in module.modules())
    files = {name: getattr(sys.modules.get(name), "__file__", None) or "" for name in names}
    return [name for name, file in files.items() if {"site-packages", "dist-packages"} & set(Path(file).parts)]


def _warm_up(libraries: list[str], device: str) -> None:
    for name in ("hotlap.search.module_subject", "hotlap.search.hosted", *libraries):
        importlib.import_module(name)
    # Each of these loads a library of kernels.
    image = torch.ones(1, 8, 8, 8, device=device)
    (torch.conv2d(image, image.new_ones(8, 8, 3, 3)) @ image.new_ones(6, 8)).sum().item()

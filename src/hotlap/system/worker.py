"""An object in a process of its own, so that a crash, a hang or a lack of memory there costs one call.

Workers start with `python -m`: fork hangs these runtimes, and multiprocessing's spawn reruns the user's script.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from typing import Any

import psutil

from hotlap.system.limits import available_memory
from hotlap.system.worker_main import describe_failure

_POLL_SECONDS = 0.25
_MEMORY_FLOOR = 200 << 20
"""With less than this left to take, the worker is stopped before the system picks a victim."""


class WorkerError(Exception):
    """A call did not return. `status` is a trial's: "failed", "timeout" or "unavailable"."""

    def __init__(self, message: str, status: str = "failed", cause: BaseException | None = None) -> None:
        super().__init__(message)
        self.status, self.cause = status, cause


class Worker:
    def __init__(self, memory_limit: int | None = None) -> None:
        self._memory_limit = memory_limit
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed with the worker
        self._lifeline = Lifeline()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "hotlap.system.worker_main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            # Ctrl-C is for the parent, which decides what to stop.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            pass_fds=[self._lifeline.far_end] if sys.platform == "linux" else [],
        )
        self._is_tied = self._lifeline.tie(self._process.pid)
        self._replies: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def host(self, factory: Any, *arguments: Any, timeout: float | None = None) -> "Worker":
        """Create the object that later calls go to."""
        try:
            self.call("", factory, *arguments, timeout=timeout)
        except BaseException:
            self.kill()
            raise
        return self

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        if not self.alive:
            raise WorkerError("its process had ended")
        if sys.platform == "linux":
            self._process.send_signal(signal.SIGCONT)
        request = pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL)
        threading.Thread(target=self._exchange, args=(request,), daemon=True).start()
        try:
            outcome, value = self._await_reply(timeout)
        except BaseException:  # a call left running would answer the next one
            self.kill()
            raise
        if outcome == "raised":
            raise WorkerError(*value)
        return value

    def pause(self) -> bool:
        """Stop its threads until the next call. Only where it would still end with this process."""
        if sys.platform == "linux" and self._is_tied:
            self._process.send_signal(signal.SIGSTOP)
        return self._is_tied

    def _exchange(self, request: bytes) -> None:
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(len(request).to_bytes(8, "little"))
            self._process.stdin.write(request)
            self._process.stdin.flush()
            self._replies.put(pickle.load(self._process.stdout))
        except Exception:
            self._replies.put(("died", None))

    def _await_reply(self, timeout: float | None) -> tuple[str, Any]:
        last, waited = time.monotonic(), 0.0
        while True:
            try:
                reply = self._replies.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                now = time.monotonic()
                # A long gap means that we were suspended, which is not the worker's fault.
                waited, last = waited + min(now - last, 8 * _POLL_SECONDS), now
                if timeout is not None and waited > timeout:
                    raise WorkerError(f"no result in {timeout:.0f} s", "timeout") from None
                self._check_memory()
                continue
            if reply[0] == "died":
                raise WorkerError(self._cause_of_death())
            return reply

    def _check_memory(self) -> None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._process.pid)
            launched = process.children() if sys.platform == "win32" else []  # a venv's python.exe is only a launcher
            used = sum(each.memory_info().rss for each in (process, *launched))
            starving = available_memory() < _MEMORY_FLOOR < used
            if starving or used > (self._memory_limit or used):
                raise WorkerError(f"ran out of memory at {used / 2**30:.1f} GiB")

    def _cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        status = self._process.returncode or 0
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 400))
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        how = f"exit status {status}"
        if -status in set(signal.Signals):
            how = signal.Signals(-status).name + (", as when memory runs out" if status == -9 else "")
        return ": ".join([f"its process died ({how})", *last_words])

    def close(self) -> None:
        self.kill()

    def kill(self) -> None:
        if self.alive:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
            self._process.kill()
        self._process.wait()
        self._lifeline.cut()
        for stream in (self._process.stdin, self._process.stdout, self._log):
            with contextlib.suppress(OSError):
                assert stream
                stream.close()

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Lifeline:
    """A pipe that carries nothing. When this process lets go of it, Linux kills the worker and all that it started.

    The worker also ends itself when its requests do, but cannot while native code holds the interpreter's lock.
    """

    def __init__(self) -> None:
        self.far_end, near_end = os.pipe()
        self.cut = weakref.finalize(self, _close_all, near_end, self.far_end)
        _lifelines.add(self)

    def tie(self, group: int) -> bool:
        if sys.platform == "linux":
            import fcntl

            with contextlib.suppress(OSError):  # some sandboxes have no such signals
                fcntl.fcntl(self.far_end, fcntl.F_SETOWN, -group)
                fcntl.fcntl(self.far_end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(self.far_end, fcntl.F_SETFL, os.O_ASYNC)
                return True
        return False


def _close_all(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _cut_inherited_lifelines() -> None:
    for lifeline in list(_lifelines):
        lifeline.cut()


_lifelines: "weakref.WeakSet[Lifeline]" = weakref.WeakSet()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_cut_inherited_lifelines)


class InProcess:
    """A stand-in for a worker, in the caller's process."""

    alive = True

    def host(self, factory: Any, *arguments: Any, timeout: float | None = None) -> "InProcess":
        self._hosted, self.alive = self._guarded(factory, arguments), True
        return self

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        return self._guarded(getattr(self._hosted, method), arguments)

    def pause(self) -> bool:
        return False

    @staticmethod
    def _guarded(function: Any, arguments: tuple[Any, ...]) -> Any:
        try:
            return function(*arguments)
        except WorkerError:
            raise
        except Exception as error:
            raise WorkerError(*describe_failure(error)) from error

    def close(self) -> None:
        self._hosted, self.alive = None, False

    def __enter__(self) -> "InProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

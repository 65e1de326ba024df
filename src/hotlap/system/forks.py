"""Life after fork(). A child has its parent's sessions but none of their threads, so it builds its own."""

import ctypes
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Protocol, TypeVar

from hotlap.errors import DeviceError

T = TypeVar("T")

_LONGEST_WAIT_SECONDS = 60
_POLL_SECONDS, _IDLE_POLLS, _MOST_POLLS = 0.25, 12, 2400
_OMP_PAUSE_SOFT = 1


class ForkAware(Protocol):
    def _after_fork(self) -> None:
        """Let go of every runner and lock. It runs in the child, which has no other thread yet."""


_fork_aware: "weakref.WeakSet[ForkAware]" = weakref.WeakSet()
_builders: list[int] = []
_gate = threading.Condition()
_inherited_openvino = False


def unusable_after_fork(name: str) -> DeviceError:
    advice = "Load the model after the fork, or start the processes with spawn."
    return DeviceError(f"'{name}' cannot be used in a forked process. {advice}")


def notify_after_fork(aware: ForkAware) -> None:
    _fork_aware.add(aware)


@contextmanager
def holding_off_forks() -> Iterator[None]:
    """A runtime that is building holds locks which, in a child, nobody would release."""
    with _gate:
        _builders.append(threading.get_ident())
    try:
        yield
    finally:
        with _gate:
            _builders.remove(threading.get_ident())
            _gate.notify_all()


def watched_for_lost_threads(build: Callable[[], T]) -> T:
    """OpenVINO reuses the idle threads of a program's other models, and in a child would wait for them for ever."""
    if not _inherited_openvino:
        return build()
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(build())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    idle = 0
    for _ in range(_MOST_POLLS):
        before = time.process_time()
        if wait([future], _POLL_SECONDS).done:
            return future.result()
        idle = idle + 1 if time.process_time() - before < 0.002 else 0
        if idle == _IDLE_POLLS:
            break
    raise DeviceError(
        "OpenVINO is waiting for threads that this process lost when it was forked. Fork while no other "
        "OpenVINO model is in use, or start the processes with spawn."
    )


def _before() -> None:
    _gate.acquire()
    _gate.wait_for(lambda: set(_builders) <= {threading.get_ident()}, _LONGEST_WAIT_SECONDS)
    if "torch" in sys.modules and _fork_aware:
        # Tuning ran the module, and GNU OpenMP hangs in the child of a thread that has a team. It starts a new one.
        with suppress(AttributeError):
            ctypes.CDLL(None).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _in_child() -> None:
    global _gate, _inherited_openvino
    _gate, _inherited_openvino = threading.Condition(), "openvino" in sys.modules
    _builders[:] = [builder for builder in _builders if builder == threading.get_ident()]
    for aware in list(_fork_aware):
        # Never freed, not even at exit: a session's destructor would wait for its threads.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(dict(vars(aware))))
        aware._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=lambda: _gate.release(), after_in_child=_in_child)

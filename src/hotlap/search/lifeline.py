"""Tying a worker's life to its parent's."""

import contextlib
import os
import signal
import sys
import weakref


class Lifeline:
    """A pipe that carries nothing. When this process lets go of it, Linux kills the worker and all that it started.

    The worker also ends itself when its requests do, but cannot while native code holds the interpreter's lock.
    """

    def __init__(self) -> None:
        self.far_end, near_end = os.pipe()
        self.cut = weakref.finalize(self, _close_all, near_end, self.far_end)
        _lifelines.add(self)

    def tie(self, group: int) -> None:
        if sys.platform == "linux":
            import fcntl

            with contextlib.suppress(OSError):  # some sandboxes have no such signals
                fcntl.fcntl(self.far_end, fcntl.F_SETOWN, -group)
                fcntl.fcntl(self.far_end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(self.far_end, fcntl.F_SETFL, os.O_ASYNC)


def _close_all(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _cut_inherited_lifelines() -> None:
    for lifeline in list(_lifelines):
        lifeline.cut()


_lifelines: "weakref.WeakSet[Lifeline]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_cut_inherited_lifelines)

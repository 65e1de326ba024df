"""Where a search's candidates run."""

import time
from collections.abc import Callable
from typing import Any, cast

from hotlap.backends.providers.backend import fingerprint
from hotlap.backends.request import DeviceRequest
from hotlap.plans.plan import this_machine
from hotlap.system.settings import setting
from hotlap.system.worker import InProcess, Worker


class Executor:
    """This one gives each candidate a fresh worker on this machine."""

    overhead = 0.0
    """The seconds that each checked call and each timed turn take beyond the model's own."""
    fatal_errors: tuple[type[Exception], ...] = ()
    """After one of these no other candidate could run either."""

    def new_process(self, for_the_source: bool = False) -> Worker:
        """One `for_the_source` runs nothing but the user's own model, so it may be one that has done so before."""
        return Worker()

    def start(
        self, factory: Callable[..., Any], *arguments: Any, timeout: float | None = None, for_the_source: bool = False
    ) -> Worker:
        """A process that hosts what `factory` makes there, which is usually a `Candidate`."""
        return self.new_process(for_the_source).host(factory, *arguments, timeout=timeout)

    def now(self) -> float:
        return time.monotonic()

    def machine(self) -> dict[str, Any]:
        return this_machine()

    def identity(self, request: DeviceRequest) -> dict[str, Any]:
        """What measurements here depend on, as JSON."""
        asked = {"asked": str(request.choice), "pmode": request.pmode or setting("pmode")}
        return {**asked, "tried": fingerprint(request.choice), "machine": self.machine()}


class InProcessExecutor(Executor):
    """For a model that cannot leave the caller's process. It has no time limits, and no shelter from a crash."""

    def new_process(self, for_the_source: bool = False) -> Worker:
        return cast(Worker, InProcess())

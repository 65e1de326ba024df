"""Choosing and building the route for a call."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hotlap.backends import get_backend
from hotlap.backends.interface import Run, Runner, Target
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError, HotlapError, InputError, brief
from hotlap.model.signature import Feed, Shapes
from hotlap.plans import confinement, forks
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route

log = logging.getLogger("hotlap")


class Router:
    """Builds each route when a call first needs it, so that paths never taken cost no memory."""

    def __init__(self, plan: Plan, request: DeviceRequest) -> None:
        self.plan, self.request = plan.hold(), request
        self._runners: dict[tuple[int, int | None], Runner] = {}
        self._lock = threading.Lock()
        self._warned: set[str] = set()
        self._inherited = False
        forks.notify_after_fork(self)

    def _after_fork(self) -> None:
        self._runners, self._lock, self._inherited = {}, threading.Lock(), True

    def start(self) -> Runner:
        """Build the fast path now, so that a fault shows at load and the first call is quick."""
        return self._runner(0, 0 if self.plan.routes[0].buckets else None)

    def adopt(self, runner: Runner) -> None:
        """Use a runner that is already built as the first route's."""
        self._runners[0, None] = runner

    def source(self) -> Run:
        return self._runner(len(self.plan.routes) - 1, None).run

    def choose(self, shapes: Shapes, first: int = 0) -> Run:
        routes = self.plan.routes
        index = next((at for at in range(first, len(routes) - 1) if routes[at].takes(shapes)), None)
        device = routes[-1 if index is None else index].recipe.device
        if device != routes[0].recipe.device:
            self.warn_once(f"Some calls run on {device}: {routes[0].recipe.device} was not shown to be right for them.")
        if index is None:
            return self.source()
        route = routes[index]
        run = self._runner(index, route.bucket(shapes)).run
        if not route.bounds:
            return run

        def run_within_bounds(names: list[str], feed: Feed, options: Any) -> list[Any]:
            if stray := route.out_of_bounds(feed):
                self.warn_once(f"Input '{stray}' has values unlike the samples', so such calls take a slower path.")
                return self.choose(shapes, index + 1)(names, feed, options)
            return run(names, feed, options)

        return run_within_bounds

    def warn_once(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < 20:
            self._warned.add(message)
            log.warning(message)

    def _runner(self, index: int, bucket: int | None) -> Runner:
        if runner := self._runners.get((index, bucket)):
            return runner
        with self._lock:
            if (index, bucket) not in self._runners:
                with forks.holding_off_forks():
                    self._runners[index, bucket] = self._build(self.plan.routes[index], bucket)
            return self._runners[index, bucket]

    def _build(self, route: Route, bucket: int | None) -> Runner:
        recipe, backend = route.recipe, get_backend(route.recipe.backend)
        if recipe.backend == "providers":
            if self._inherited and recipe.options["provider"] != "cpu":
                raise DeviceError(f"'{recipe.name}' cannot be used in a forked process. {forks.ADVICE}")
            confinement.check_options(self.plan.folder, recipe, self.request.choice.options)
        shapes = None if bucket is None else {name: tuple(size) for name, size in route.buckets[bucket].items()}

        def build(path: Path) -> Runner:
            target = Target(path, self.plan.signature, shapes, self.request)
            if recipe.backend == "openvino":
                return forks.watched_for_lost_threads(lambda: backend.build(target, recipe))
            return backend.build(target, recipe)

        try:
            return self._with_file(route.model, build)
        except (HotlapError, OSError, MemoryError):
            raise
        except Exception as error:
            if not self.plan.files:  # a trial, which reports the runtime's own words
                raise
            raise InputError(f"'{recipe.name}' in {self.plan.folder} cannot be built: {brief(error)}") from error

    def _with_file(self, name: str, build: Callable[[Path], Runner]) -> Runner:
        return self.plan.use(name, build)

"""Choosing and building the route for a call."""

import logging
import threading
from typing import Any

from hotlap.backends import get_backend
from hotlap.backends.interface import Run, Runner, Target
from hotlap.backends.request import DeviceRequest
from hotlap.model.signature import Feed, Shapes
from hotlap.plans.plan import Plan

log = logging.getLogger("hotlap")


class Router:
    """Builds each route when a call first needs it, so that paths never taken cost no memory."""

    def __init__(self, plan: Plan, request: DeviceRequest) -> None:
        self.plan, self.request = plan, request
        self._runners: dict[tuple[int, int | None], Runner] = {}
        self._lock = threading.Lock()
        self._warned: set[str] = set()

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
                route = self.plan.routes[index]
                shapes = None if bucket is None else {name: tuple(size) for name, size in route.buckets[bucket].items()}
                target = Target(self.plan.checked_path(route.model), self.plan.signature, shapes, self.request)
                self._runners[index, bucket] = get_backend(route.recipe.backend).build(target, route.recipe)
            return self._runners[index, bucket]

"""Watching a program run: where its time goes, and a fair sample of its models' calls."""

import copy
import heapq
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from hotlap.model.samples import byte_size
from hotlap.model.signature import Feed
from hotlap.programs.feedback import Opening
from hotlap.programs.site import Site, Untunable, overriding

MAX_BYTES = 256 << 20
"""Of all the recorded calls together, and again of the streams among them."""
MAX_CALLS = 500
"""Of one kind."""
_LOOKS = 3

Stack = tuple[Site, ...]
"""A site, after those that it was called from."""


class Watcher:
    """Times each site's calls, apart from what the watching itself takes."""

    def __init__(self, sites: Iterable[Site]) -> None:
        self.sites = list(sites)
        self.seconds: dict[Stack, float] = {}
        self.calls: Counter[Site] = Counter()
        self.total = 0.0
        self._lock, self._thread, self._overhead = threading.RLock(), threading.local(), 0.0

    def run(self, run: Callable[[], Any], answers: dict[Site, Any] | None = None) -> Any:
        """`answers` stand in for some of the sites' own methods."""
        methods = {site: (answers or {}).get(site) or partial(_apply, site.original) for site in self.sites}
        with overriding({site: partial(self._timed, site, method) for site, method in methods.items()}):
            start = time.perf_counter()
            result = run()
            elapsed = time.perf_counter() - start
        self.total = max(elapsed - self._overhead, elapsed / 100)
        return result

    def _timed(self, site: Site, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        entered, own = time.perf_counter(), vars(self._thread)
        outer = own.get("stack", ())
        with self._lock:
            self.calls[site] += 1
            after = self.before(site, args, kwargs)
        own["stack"], inner_overhead, start = (*outer, site), own.get("overhead", 0.0), time.perf_counter()
        try:
            result = method(args, kwargs)
        finally:
            own["stack"] = outer
        elapsed = time.perf_counter() - start
        seconds = elapsed - (own.get("overhead", 0.0) - inner_overhead)
        with self._lock:
            self.seconds[(*outer, site)] = self.seconds.get((*outer, site), 0.0) + seconds
            if after:
                after(result, seconds)
            overhead = time.perf_counter() - entered - elapsed
            own["overhead"], self._overhead = own.get("overhead", 0.0) + overhead, self._overhead + overhead
        return result

    def before(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any, float], None] | None:
        """What it returns is given the call's result and its seconds."""
        return None

    def share(self, seconds: float) -> float:
        """Calls in several threads can add up to more than the run."""
        return seconds / max(self.total, sum(each for stack, each in self.seconds.items() if len(stack) == 1))

    def seconds_in(self, site: Site) -> float:
        return sum(each for stack, each in self.seconds.items() if stack[-1] is site and site not in stack[:-1])


def _apply(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return method(*args, **kwargs)


class Survey(Watcher):
    """Also looks at each site's first calls, for what would keep them from being tuned."""

    def __init__(self, sites: Iterable[Site]) -> None:
        super().__init__(sites)
        self.obstacles: dict[Site, str] = {}
        self._tunable: set[Site] = set()

    def before(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any, float], None] | None:
        if self.calls[site] > _LOOKS or site in self._tunable:
            return None
        try:
            site.read(args, kwargs)
            check = site.watch(args, kwargs)
        except Untunable as reason:
            self.obstacles[site] = str(reason)
            return None

        def after(result: Any, seconds: float) -> None:
            try:
                check(result)
            except Untunable as reason:
                self.obstacles[site] = str(reason)
            else:
                self._tunable.add(site)
                self.obstacles.pop(site, None)

        return after


@dataclass(eq=False)
class Recorded:
    """One kind of call to one site."""

    site: Site
    kind: Hashable
    calls: int = 0
    seconds: float = 0.0
    obstacle: str | None = None
    # Each call draws a lot, and the lowest lots are kept: every call has the same chance, whenever it came.
    _kept: list[tuple[float, int, Feed]] = field(default_factory=list)
    _highest_lot: float = 1.0
    _bytes: int = 0
    opening: Opening = field(default_factory=Opening)

    @property
    def feeds(self) -> list[Feed]:
        """Where outputs are fed back, the calls in an unbroken row come first."""
        in_a_row = self.opening.feeds if self.opening.is_fed_back else []
        later = (entry for entry in self._kept if entry[1] > len(in_a_row))
        return in_a_row + [feed for _, _, feed in sorted(later, key=lambda entry: entry[1])]

    def offer(self, feed: Feed, lot: float) -> None:
        self.calls += 1
        copied = self.opening.offer(feed)
        if lot < self._highest_lot:
            heapq.heappush(self._kept, (-lot, self.calls, copied or copy.deepcopy(feed)))
            self._bytes += byte_size(feed)

    def shrink(self, most_bytes: float) -> None:
        self.opening.shrink(most_bytes)
        while len(self._kept) > MAX_CALLS or (self._bytes > most_bytes and len(self._kept) > 1):
            lot, _, feed = heapq.heappop(self._kept)
            self._highest_lot, self._bytes = -lot, self._bytes - byte_size(feed)


class Recording(Watcher):
    def __init__(self, sites: Iterable[Site]) -> None:
        super().__init__(sites)
        self.kinds: dict[tuple[Site, Hashable], Recorded] = {}
        self._lots = random.Random(0)

    def before(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any, float], None] | None:
        try:
            kind, feed = site.read(args, kwargs)
        except Untunable as reason:
            recorded = self.kinds.setdefault((site, str(reason)), Recorded(site, None, obstacle=str(reason)))
            recorded.calls, check = recorded.calls + 1, None
        else:
            recorded, check = self.kinds.setdefault((site, kind), Recorded(site, kind)), site.watch(args, kwargs)
            recorded.offer(feed, self._lots.random())
            for each in self.kinds.values():
                each.shrink(MAX_BYTES / len(self.kinds))

        def after(result: Any, seconds: float) -> None:
            recorded.seconds += seconds
            recorded.opening.note(result)
            try:
                check and check(result)
            except Untunable as reason:
                recorded.obstacle = str(reason)

        return after

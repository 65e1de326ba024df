"""Checking a route at sizes that the samples do not have, and narrowing it to those where it is right."""

from dataclasses import replace

from hotlap.model.reshaped import linked_axes, other_sizes, stacked
from hotlap.model.signature import shapes_of
from hotlap.plans.route import Route
from hotlap.search.evidence import Part
from hotlap.search.routing import common_shapes
from hotlap.search.session import Session
from hotlap.search.worker import Worker, WorkerError

_CLEARLY_SLOWER = 0.95


class SizeCheck:
    """The samples resized along each dynamic axis, with the source's outputs for them."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._feeds = session.evidence.searchable.feeds
        self._axes = linked_axes(session.subject.signature, self._feeds[0])
        self._parts: dict[str, Part] = {}
        # An axis that varies among the samples is checked with them, unless each of their shapes gets its own build.
        bucketed = len(common_shapes(session.evidence)) == len(session.evidence.shape_counts)
        single = [axis for axis, places in self._axes.items() if bucketed or len(self._sizes_seen(*places[0])) == 1]
        self._unproven = single
        if not single:
            return
        count = max(3, min(24, int(1 / session.latency)))
        ways = other_sizes(session.subject.signature, self._feeds, count)
        batches = {trial.recipe.batch for trial in session.passing()[:3]} - {1}
        with session.contestant(session.subject.open_reference, session.study.folder) as reference:
            for axis in single:
                for feeds in ways[axis]:
                    if batches and self._axes[axis][0][1] == 0:
                        feeds = [*feeds, *(stacked(self._feeds, 0, batch) for batch in batches)]
                    if outputs := reference.call("outputs_if_valid", feeds):
                        self._parts[axis] = Part(feeds, outputs)
                        break

    def _moves(self, resized: str, axis: str) -> bool:
        name, position = self._axes[axis][0]
        return self._parts[resized].feeds[0][name].shape[position] not in self._sizes_seen(name, position)

    def _sizes_seen(self, name: str, axis: int) -> list[int]:
        shapes = [shapes[name] for shapes, _ in self._session.evidence.shape_counts if name in shapes]
        return sorted({shape[axis] for shape in shapes if axis < len(shape)})

    def narrow(self, route: Route, *, only_failures: bool = False) -> tuple[Route, dict[str, str]]:
        """The route limited to what it was shown to handle, and why each limited axis is."""
        failures = {axis: self._failure(route, part) for axis, part in self._parts.items()}
        limits = {}
        for axis in self._unproven:
            # An axis such as "past + current" cannot change alone, and is checked with those that move it.
            checks = [axis] if axis in self._parts else [other for other in self._parts if self._moves(other, axis)]
            if reason := next((failures[check] for check in checks if failures[check]), None):
                limits[axis] = reason
            elif not checks and not only_failures:
                limits[axis] = "the source runs at no other size that was tried"
        pinned = {place for axis in limits for place in self._axes[axis]}
        sizes = {}
        for name, shape in shapes_of(self._feeds[0]).items():
            ranks = {
                len(shapes.get(name, ())) if name in shapes else None
                for shapes, _ in self._session.evidence.shape_counts
            }
            if len(ranks) == 1:
                seen = [self._sizes_seen(name, axis) for axis in range(len(shape))]
                sizes[name] = [
                    found if (name, axis) in pinned or (0 in found and len(found) == 1) else None
                    for axis, found in enumerate(seen)
                ]
        return replace(route, sizes=sizes), limits

    def _failure(self, route: Route, part: Part) -> str | None:
        session = self._session
        try:
            with session.alone(route) as worker:
                accuracy = session.evidence.judge(part, worker.call("outputs", part.feeds, timeout=session.time_limit))
                if not accuracy.passes(session.tolerance) and (accuracy.outputs or route.recipe.rewrites):
                    return accuracy.explain(session.tolerance)
                if route.buckets and session.may_win(session.fallback):
                    return self._slower(route, worker, part)
        except WorkerError as error:
            return str(error)
        return None

    def _slower(self, route: Route, worker: Worker, part: Part) -> str | None:
        """A recipe that won with fixed shapes may lose without them."""
        session = self._session
        plain = replace(route.recipe, batch=1, callers=1)
        with session.alone(Route(session.fallback, session.subject.source_model)) as source:
            lanes = [session.lane(each, plain, part.feeds[:1]) for each in (source, worker)]
            session.race(lanes, 3)
        return "it is slower than the source there" if lanes[1].speedup_over(lanes[0]).high < _CLEARLY_SLOWER else None

"""Runtimes' own profiles of a graph, and what native takes of it. These run in a worker."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from hotlap.backends.interface import Target
from hotlap.backends.onnxruntime import UNOPTIMIZED
from hotlap.backends.onnxruntime_session import profiled_runs
from hotlap.backends.registry import backend_of
from hotlap.executors.opening import Build
from hotlap.model.signature import Feed, Signature, shapes_of

_CONTROL_FLOW = {"If", "Loop", "Scan"}  # their time is their bodies', which are listed too


class Profiler:
    def __init__(self, signature: Signature, feed: Feed) -> None:
        self._signature, self._feed = signature, feed

    def shapes(self, path: Path) -> list[tuple[str, str, list[list[int]], list[int]]]:
        """Each node that one run meets, as often as it does: its name, operator, input shapes and output shape."""

        def listed(values: list[dict[str, list[int]]]) -> list[list[int]]:
            return [shape for value in values for shape in value.values()]

        options = {**UNOPTIMIZED.options, "prepack": False}  # packed weights would be left out of the profile
        (events,) = profiled_runs(Target(path, self._signature), options, self._feed, lambda run: [run()])
        return [
            (
                event["name"].removesuffix("_kernel_time"),
                about["op_name"],
                listed(about["input_type_shape"]),
                outputs[0],
            )
            for event in events
            if (outputs := listed((about := event["args"]).get("output_type_shape", [])))
        ]

    def native(self, path: Path, scratch: Path) -> dict[str, Any]:
        from hotlap.native.frontend.coverage import coverage

        return coverage(path, self._signature, self._feed, scratch)

    def times(self, build: Build) -> list[dict[str, Any]]:
        """Each operator's count and microseconds in the median run."""
        recipe, profile = build.recipe, backend_of(build.recipe).profile
        assert profile
        target = Target(build.path, self._signature, shapes_of(self._feed) if recipe.fixed_shapes else None)
        runs = sorted(profile(target, recipe, self._feed), key=lambda run: sum(time for _, time in run))
        counts, totals = Counter[str](), defaultdict[str, float](float)
        for operator, microseconds in runs[len(runs) // 2]:
            if operator not in _CONTROL_FLOW:
                counts[operator] += 1
                totals[operator] += microseconds
        return [{"operator": name, "count": count, "microseconds": totals[name]} for name, count in counts.items()]

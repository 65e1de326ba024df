"""Runtimes' own profiles of a graph. These run in a worker."""

import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from hotlap.analysis.hosted import Build
from hotlap.backends.interface import Target
from hotlap.backends.onnxruntime import UNOPTIMIZED
from hotlap.backends.onnxruntime_session import load_error, session_options, session_run
from hotlap.model.signature import Feed, Signature, shapes_of
from hotlap.system.runtimes import import_runtime

Time = dict[str, Any]
"""{operator, count, microseconds}, for one run."""

_WARM_RUNS, _MOST_RUNS, _ENOUGH_SECONDS = 2, 10, 2.0
_CONTROL_FLOW = {"If", "Loop", "Scan"}  # their time is their bodies', which are listed too


class Profiler:
    def __init__(self, signature: Signature, feed: Feed) -> None:
        self._signature, self._feed = signature, feed

    def shapes(self, path: Path) -> list[tuple[str, str, list[list[int]], list[int]]]:
        """Each node that one run meets, as often as it does: its name, operator, input shapes and output shape."""

        def listed(values: list[dict[str, list[int]]]) -> list[list[int]]:
            return [shape for value in values for shape in value.values()]

        # Packed weights would be left out of the profile.
        recipe = replace(UNOPTIMIZED, options={**UNOPTIMIZED.options, "prepack": False})
        return [
            (
                event["name"].removesuffix("_kernel_time"),
                about["op_name"],
                listed(about["input_type_shape"]),
                outputs[0],
            )
            for event in self._onnxruntime(Build(path, recipe), lambda run: run())[-1]
            if (outputs := listed((about := event["args"]).get("output_type_shape", [])))
        ]

    def times(self, build: Build) -> list[Time]:
        """Of the median run."""
        if build.recipe.backend == "openvino":
            runs = self._openvino(build)
        else:
            runs = [
                [(event["args"]["op_name"], event["dur"]) for event in events]
                for events in self._onnxruntime(build, repeat)
            ]
        runs = sorted(runs[_WARM_RUNS:], key=lambda run: sum(microseconds for _, microseconds in run))
        counts, totals = Counter[str](), Counter[str]()
        for operator, microseconds in runs[len(runs) // 2]:
            if operator not in _CONTROL_FLOW:
                counts[operator] += 1
                totals[operator] += microseconds
        return [{"operator": name, "count": count, "microseconds": totals[name]} for name, count in counts.items()]

    def _onnxruntime(self, build: Build, drive: Callable[[Callable[[], Any]], Any]) -> list[list[dict[str, Any]]]:
        """The nodes' events, for each run."""
        target = Target(build.path, self._signature, shapes_of(self._feed) if build.recipe.fixed_shapes else None)
        options = session_options(target, build.recipe.options)
        with tempfile.TemporaryDirectory(prefix="hotlap-profile-", ignore_cleanup_errors=True) as scratch:
            options.enable_profiling, options.profile_file_prefix = True, str(Path(scratch, "profile"))
            try:
                session = import_runtime("onnxruntime").InferenceSession(
                    str(build.path), options, ["CPUExecutionProvider"]
                )
            except Exception as error:
                raise load_error(target, error) from error
            run = session_run(session, self._signature)
            drive(lambda: run(self._signature.output_names, self._feed, None))
            events = _read_events(Path(session.end_profiling()))
        runs: list[list[dict[str, Any]]] = [[]]
        for event in events:  # in the order of their ends
            if event["name"] == "model_run":
                runs.append([])
            elif event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
                runs[-1].append(event)
        return runs[:-1]

    def _openvino(self, build: Build) -> list[list[tuple[str, Any]]]:
        from hotlap.backends.openvino import properties

        core = import_runtime("openvino").Core()
        model = core.read_model(str(build.path))
        feed = {name: value for name, value in self._feed.items() if any(name in p.get_names() for p in model.inputs)}
        if build.recipe.fixed_shapes:
            model.reshape({name: list(value.shape) for name, value in feed.items()})
        request = core.compile_model(
            model, "CPU", {**properties(build.recipe), "PERF_COUNT": "YES"}
        ).create_infer_request()

        def run() -> list[tuple[str, Any]]:
            request.infer(feed)
            ran = [node for node in request.profiling_info if node.status.name == "EXECUTED"]
            return [(node.node_type, node.real_time.total_seconds() * 1e6) for node in ran]

        return repeat(run)


def _read_events(path: Path) -> list[dict[str, Any]]:
    """Event by event, because the runtime does not escape a node's name: a quote in one spoils the file as JSON."""
    events = []
    for line in path.read_text(encoding="utf-8", errors="replace").split('\n{"cat"')[1:]:
        head, _, rest = line.partition('"name" :"')
        name, _, arguments = rest.rpartition('","args" :')
        event = json.loads(
            '{"cat"' + head + '"args" :' + arguments.rstrip().removesuffix("]").rstrip(",\n"), strict=False
        )
        events.append({**event, "name": name})
    return events


def repeat(run: Callable[[], Any]) -> list[Any]:
    results, deadline = [run() for _ in range(_WARM_RUNS + 1)], time.monotonic() + _ENOUGH_SECONDS
    while len(results) < _WARM_RUNS + _MOST_RUNS and time.monotonic() < deadline:
        results.append(run())
    return results

"""Cutting a graph into the fewest stretches that each run natively or in ONNX Runtime."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from hotlap.native.frontend.graph import FOREIGN, Graph, Part

LAYERS = ("Linear", "Convolution", "Attention", "Recurrent", "Trees")
_SLIVER, _ALL_SLIVERS = 0.04, 0.2
"""Of the largest stretch's work, and of all the work."""


@dataclass
class Stretch:
    is_native: bool
    parts: list[Part]
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)


def partition(graph: Graph, keeps_all: bool, work: Callable[[], Mapping[int, float]]) -> list[Stretch]:
    """`work` measures each layer's, by its place.

    Unless `keeps_all`, a native stretch goes too if it has no layer, or only a sliver of the work. It would gain less
    than its two crossings cost, and than it takes to lay out for each new shape.
    """
    foreign, is_weighed = {part for part in graph.parts if part.op == FOREIGN}, False
    while True:
        stages = _stages(graph, foreign)
        kept = {stage for part, stage in stages.items() if part.op in LAYERS and part not in foreign}
        if len(kept) > 1 and not (keeps_all or is_weighed):
            kept, is_weighed = kept - _slivers(stages, kept, work()), True
        idle = {part for part, stage in stages.items() if part not in foreign and stage not in kept}
        if keeps_all or not idle:
            return _stretches(graph, stages)
        foreign |= idle


def _slivers(stages: dict[Part, int], native: set[int], work: Mapping[int, float]) -> set[int]:
    totals, unmeasured = dict.fromkeys(native, 0.0), set[int]()
    for part, stage in stages.items():
        if stage in native:
            totals[stage] += (own := sum(work.get(origin, 0) for origin in part.origins))
            unmeasured |= {stage} if part.op in ("Convolution", "Trees") and not own else set()
    small = sorted((total, stage) for stage, total in totals.items() if total < _SLIVER * max(totals.values()))
    so_far = itertools.accumulate(total for total, _ in small)
    return {
        stage for (_, stage), sum_ in zip(small, so_far, strict=True) if sum_ < _ALL_SLIVERS * sum(totals.values())
    } - unmeasured


def _stages(graph: Graph, foreign: set[Part]) -> dict[Part, int]:
    """Each part that depends on values runs as late as it can. Stages count down from 0, and even ones are native."""
    needed: dict[str, int] = defaultdict(int)
    stages = {}
    for part in reversed(graph.parts):
        stage = min(needed[name] for name in part.outputs if name or len(part.outputs) == 1)
        if not part.is_known:
            is_its_kind = (stage % 2 == 1) == (part in foreign)
            stage = stages[part] = stage if is_its_kind else stage - 1
        for name in part.inputs:
            needed[name] = min(needed[name], stage)
    return stages


def _stretches(graph: Graph, stages: dict[Part, int]) -> list[Stretch]:
    """A part that depends on shapes alone is repeated wherever it is needed, from the shapes that are handed over."""
    writers, order, stages = graph.writers(), {part: at for at, part in enumerate(graph.parts)}, dict(stages)
    first = min(stages.values(), default=0)
    for part in graph.parts:
        if (
            part.is_known
            and (source := next((writers[x] for x in part.inputs if x in writers), None))
            and not source.is_known
        ):
            stages[part] = stages[source]
        elif part.is_known and part.op == FOREIGN and _reads_a_value(part, writers):  # an input that no kernel takes
            stages[part] = (first - 1) | 1
    for name in graph.outputs & writers.keys():
        stages.setdefault(writers[name], max(stages.values(), default=0))
    wanted, stretches = set(graph.outputs), []
    for stage in sorted(set(stages.values()), reverse=True):
        own = [part for part, its in stages.items() if its == stage]
        parts, inputs = list(own), dict[str, None]()
        included = set(parts)
        for part in parts:  # which grows
            for name in part.inputs:
                writer = writers.get(name)
                if writer and writer.is_known and writer not in included and not _reads_a_value(writer, writers):
                    parts.append(writer)
                    included.add(writer)
                elif name and name not in graph.constants and writer not in included:
                    inputs[name] = None
        outputs = [name for part in own for name in part.outputs if name in wanted]
        wanted.update(inputs)
        stretches.append(Stretch(stage % 2 == 0, sorted(parts, key=order.__getitem__), list(inputs), outputs))
    return [stretch for stretch in reversed(stretches) if stretch.outputs]


def _reads_a_value(part: Part, writers: dict[str, Part]) -> bool:
    """Whether it takes the shape of something that is at hand in only one stretch."""
    return any(not writers[name].is_known if name in writers else part.op == FOREIGN for name in part.inputs)

"""Which way a graph's branches go on the samples."""

from pathlib import Path

from hotlap.model.dataflow import data_conditions
from hotlap.model.signature import Feed
from hotlap.rewrites import graphs

_MOST_SAMPLES = 64


def one_sided_branches(path: Path, feeds: list[Feed]) -> list[str]:
    """The top-level If nodes that the inputs' values decide, and that go the same way on all of `feeds`."""
    conditions = data_conditions(graphs.skeleton(path).graph)
    if not conditions:
        return []
    session = graphs.session(path, conditions)
    ways: dict[str, set[bool]] = {name: set() for name in conditions}
    for feed in feeds[:_MOST_SAMPLES]:
        for name, value in zip(conditions, session.run(list(conditions), feed), strict=True):
            ways[name].add(bool(value.item()))
    return [conditions[name] for name, taken in ways.items() if len(taken) < 2]

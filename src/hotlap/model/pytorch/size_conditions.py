"""The conditions on sizes that an export passed through, and where they come out the other way."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from hotlap.model.pytorch.interface import Interface

LARGEST_SIZE = 1 << 24


class Edge(NamedTuple):
    """The nearest size of an axis at which a condition on sizes comes out the other way."""

    axis: str
    size: int
    alone: bool  # the condition involves no other axis


def _input_sizes(program: torch.export.ExportedProgram, interface: Interface) -> dict[str, list[Any]]:
    inputs = set(program.graph_signature.user_inputs)
    values = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in inputs]
    return {axis: [values[index].shape[at] for index, at in places] for axis, places in interface.axes().items()}


def opaque_axes(program: torch.export.ExportedProgram, interface: Interface) -> set[str]:
    """Axes that the trace froze or replaced by a formula, so that it says nothing of their conditions."""
    return {
        axis
        for axis, sizes in _input_sizes(program, interface).items()
        if not all(isinstance(size, torch.SymInt) and size.node.expr.is_Symbol for size in sizes)
    }


def size_edges(program: torch.export.ExportedProgram, interface: Interface, traced: Mapping[str, int]) -> list[Edge]:
    """Where the conditions that torch.export recorded stop holding, looking both ways from the traced sizes."""
    axis_of: dict[Any, str] = {}
    edges: set[Edge] = set()
    environment, opaque = None, opaque_axes(program, interface)
    for axis, sizes in _input_sizes(program, interface).items():
        for size in sizes if axis not in opaque else ():
            environment = size.node.shape_env
            axis_of[size.node.expr] = axis
            span = environment.var_to_range[size.node.expr]
            edges |= {Edge(axis, int(span.upper) + 1, True)} if span.upper < LARGEST_SIZE else set()
            edges |= {Edge(axis, int(span.lower) - 1, True)} if span.lower > 1 else set()
    if environment is None:
        return []

    asserted = itertools.chain.from_iterable(environment.deferred_runtime_asserts.values())
    for condition in {each.expr for each in (*environment.guards, *asserted)}:
        condition = environment.replace(condition)
        if not condition.free_symbols <= axis_of.keys():
            continue
        involved = {axis_of[symbol] for symbol in condition.free_symbols}
        for axis in involved:
            holds = _along(condition, axis, axis_of, traced)
            landmarks = {abs(int(atom)) for atom in condition.atoms() if atom.is_Integer}
            edges |= {Edge(axis, size, len(involved) == 1) for size in _first_failures(holds, traced[axis], landmarks)}
    return sorted(edges)


def _along(condition: Any, axis: str, axis_of: Mapping[Any, str], traced: Mapping[str, int]) -> Callable[[int], bool]:
    import sympy

    def holds(size: int) -> bool:
        sizes = {**traced, axis: size}
        try:
            return bool(condition.xreplace({symbol: sympy.Integer(sizes[name]) for symbol, name in axis_of.items()}))
        except (ZeroDivisionError, AssertionError, TypeError):
            return False

    return holds


def _first_failures(holds: Callable[[int], bool], start: int, landmarks: set[int]) -> Iterator[int]:
    steps = [*range(1, 17), *(1 << power for power in range(5, 25))]
    sizes = {start + sign * step for step in steps for sign in (1, -1)}
    sizes |= {1} | {landmark + step for landmark in landmarks for step in (-1, 0, 1)}
    upward = sorted(size for size in sizes if start < size <= LARGEST_SIZE)
    downward = sorted((size for size in sizes if 0 < size < start), reverse=True)
    for direction in (upward, downward):
        good = start
        for size in direction:
            if holds(size):
                good = size
                continue
            while abs(size - good) > 1:
                middle = (size + good) // 2
                good, size = (middle, size) if holds(middle) else (good, middle)
            yield size
            break

"""The Python conditions that a trace passed through. A graph keeps only the branch that was taken."""

import itertools
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from hotlap.model.pytorch.interface import Interface, Tensors

_LEAVE_TORCH = {"__bool__", "__int__", "__float__", "__complex__", "__index__", "__contains__", "__array__"}
_LEAVE_TORCH |= {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
_READ_ONLY_SHAPES = {
    "__len__",
    "size",
    "numel",
    "nelement",
    "stride",
    "new_zeros",
    "new_ones",
    "new_empty",
    "new_tensor",
}
_READ_ONLY_SHAPES |= {"zeros_like", "ones_like", "empty_like", "rand_like", "randn_like"}
_TAKE_TYPE_FROM_OTHER = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
_RELAYS = (Path(__file__).name, "overrides.py", "_tensor.py")
LARGEST_SIZE = 1 << 24


def in_users_code(filename: str) -> bool:
    return not filename.startswith(tuple(library + separator for library in _LIBRARIES for separator in "/\\"))


def place_of(frames: Sequence[traceback.FrameSummary]) -> str | None:
    """The innermost line that belongs to the module, not to torch."""
    own = [frame for frame in frames if in_users_code(frame.filename)]
    return f"{Path(own[-1].filename).name}:{own[-1].lineno}" if own else None


class ValueWatch(TorchFunctionMode):
    """Notes the first places where a value computed from the inputs, and where a size, becomes a Python value.

    The tracer holds sizes in tensors too, and its own warning does not tell the two apart.
    """

    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        self.value_at: str | None = None
        self.size_at: str | None = None
        self._derived = WeakTensorKeyDictionary()
        for tensor in inputs:
            self._derived[tensor] = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if (name in _LEAVE_TORCH or name == "__len__") and not self.size_at:
            # torch's own layers only check sizes; they do not branch on them.
            caller = next(f for f in reversed(traceback.extract_stack()) if Path(f.filename).name not in _RELAYS)
            self.size_at = place_of([caller])
        if name in _READ_ONLY_SHAPES or isinstance(result, torch.Size):
            return result
        read = tree_leaves(args[:1] if name in _TAKE_TYPE_FROM_OTHER else (args, kwargs))
        if not any(isinstance(leaf, torch.Tensor) and leaf in self._derived for leaf in read):
            return result
        if name in _LEAVE_TORCH and not self.value_at:
            self.value_at = place_of(traceback.extract_stack()) or "an unknown place"
        written = args[0] if name == "__setitem__" else result
        for leaf in tree_leaves(written):
            if isinstance(leaf, torch.Tensor):
                self._derived[leaf] = True
                if args and leaf is args[0] and leaf._base is not None:  # written through a view
                    self._derived[leaf._base] = True
        return result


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

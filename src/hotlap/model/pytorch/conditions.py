"""What a trace turns into Python values. A graph keeps the example's, and only the branch that they chose."""

import sys
import traceback
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from hotlap.model.pytorch.dispatch import ThreadMode, draws, has_tag, memory_of, tensors_among, written_by
from hotlap.model.pytorch.interface import Tensors

# Of what returns no tensor, these tell nothing about a tensor's values. Any other name is taken to.
_DESCRIBE = {
    "dim", "ndim", "ndimension", "dtype", "device", "layout", "type", "result_type", "element_size", "itemsize",
    "get_device", "requires_grad", "grad_fn", "grad", "names", "_base", "_version", "__hash__", "__setitem__",
}  # fmt: skip
_MEASURE = {"shape", "size", "numel", "nelement", "nbytes", "stride", "storage_offset", "__len__"}
_UNTRACED = {"__deepcopy__", "tensor", "new_tensor"}
_COUNT_PIECES = {"unbind", "split", "chunk", "unsafe_split", "unsafe_chunk"}
_READ_ONLY_SHAPES = {
    "new_zeros", "new_ones", "new_empty", "new_full", "zeros_like", "ones_like", "empty_like", "full_like",
}  # fmt: skip
_IGNORE_VALUES = _READ_ONLY_SHAPES | {"to", "type_as", "expand_as", "view_as", "reshape_as", "new"}
_SIZED_BY_VALUES = {"tensor_split", "_pack_padded_sequence", "_pad_packed_sequence"}  # torch has no tag on these
_SHAPED_AS_FIRST = {"index_put", "index_add", "index_copy", "index_fill", "masked_scatter", "scatter", "scatter_add"}
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
_RELAYS = (Path(__file__).name, "indices.py", "overrides.py", "_tensor.py", "functional.py")


class ValueCondition(Exception):
    """The module turns a tensor's value into a Python value, so a graph would keep one branch only."""

    def __str__(self) -> str:
        return (
            f"a tensor's value becomes a Python value at {self.args[0] or 'an unknown place'}, and a graph would keep "
            "only the branch that the example took (torch.where or torch.cond keeps both)"
        )


def in_users_code(filename: str) -> bool:
    return not filename.startswith(tuple(library + separator for library in _LIBRARIES for separator in "/\\"))


def place_of(frames: Sequence[traceback.FrameSummary]) -> str | None:
    """The innermost line that belongs to the module, not to torch."""
    own = [frame for frame in frames if in_users_code(frame.filename)]
    return f"{Path(own[-1].filename).name}:{own[-1].lineno}" if own else None


class _Flow(ThreadMode):
    """Follows the inputs' values through the operators, scripted code's included."""

    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        self._derived = weakref.WeakSet(map(memory_of, inputs))  # by memory, for what is written through a view
        self.ragged = WeakTensorKeyDictionary()  # tensors whose shape depends on values
        self.met_ragged = False
        self.holds_value = False  # a value was read as a number, and may size or fill what is made next
        self.reads: list[tuple[torch.Tensor, int]] = []  # as numbers, each with its uses in the graph until then

    def is_derived(self, tensor: torch.Tensor) -> bool:
        return memory_of(tensor) in self._derived

    def mark(self, tensors: Sequence[torch.Tensor], ragged: bool) -> None:
        for tensor in tensors:
            self._derived.add(memory_of(tensor))
            if ragged and tensor.dim():
                self.ragged[tensor] = self.met_ragged = True

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "_opname", "")
        with torch._C.DisableTorchFunction():
            read = tensors_among((args, kwargs))
            if name == "_local_scalar_dense":
                self.holds_value |= self.is_derived(read[0])
                if torch.jit.is_tracing():  # an operator that is being recorded pauses the trace
                    self.reads.append((read[0], _uses(read[0])))
            result = func(*args, **kwargs)
            shaping = read[:1] if name in _SHAPED_AS_FIRST else [] if name.startswith("new_") else read
            ragged = self.holds_value or any(tensor in self.ragged for tensor in shaping)
            derived = name not in _READ_ONLY_SHAPES and any(map(self.is_derived, read))
            if derived or ragged or draws(func, args, kwargs):
                written = written_by(func, args, kwargs)
                self.mark(written, ragged=False)
                made = [tensor for tensor in tensors_among(result) if not any(tensor is each for each in written)]
                self.mark(made, ragged or self._sizes_by_values(func, name, args))
        return result

    def _sizes_by_values(self, func: Any, name: str, args: Any) -> bool:
        if name == "index":
            return any(t.dtype in (torch.bool, torch.uint8) and self.is_derived(t) for t in tensors_among(args[1]))
        return has_tag(func, torch.Tag.dynamic_output_shape) or name in _SIZED_BY_VALUES or func.namespace != "aten"


def _uses(tensor: torch.Tensor) -> int:
    return len(torch._C._get_value_trace(tensor).uses())


class ValueWatch(TorchFunctionMode):
    """Raises where something that depends on the inputs' values leaves the trace, and notes whether a size does.

    The tracer holds sizes in tensors too, and its own warning does not tell the two apart.
    """

    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        self.flow = _Flow(inputs)
        self.condition: ValueCondition | None = None  # kept, in case the module catches it
        self.reads_sizes = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        flow, name = self.flow, getattr(func, "__name__", "").partition(".")[0]
        if name == "__get__" and (name := func.__self__.__name__) == "data":
            func = torch.Tensor.detach  # which the tracer follows
        given = tensors_among((args, kwargs))
        if name == "new_tensor":
            given = given[1:]
        ragged = any(tensor in flow.ragged for tensor in given)
        derived = any(map(flow.is_derived, given))
        result = func(*args, **(kwargs or {}))
        made = tensors_among(result)
        if name in _MEASURE:
            if ragged:
                flow.mark(made, ragged=False)
            if not made and name in ("__len__", "nbytes"):
                self._left(is_value=ragged)
        elif name in _COUNT_PIECES or (name == "squeeze" and ragged):  # how many pieces, or how many axes
            self._left(is_value=ragged or any(map(flow.is_derived, given[1:])))
        elif name in _SIZED_BY_VALUES:
            flow.mark(made, ragged=ragged or any(map(flow.is_derived, given[1:])))
        elif given and (name in _UNTRACED or not (made or _only_describes(name))):
            self._left(is_value=derived)
        elif derived and made and name not in _IGNORE_VALUES and not any(map(flow.is_derived, made)):
            self._left(is_value=True)  # no operator carried the values across
        self.settle()
        return result

    def settle(self) -> None:
        """A tensor given in a number's place stays in the graph only if the tracer made a use of it."""
        reads, self.flow.reads, self.flow.holds_value = self.flow.reads, [], False
        for tensor, uses in reads:
            if _uses(tensor) == uses:
                self._left(is_value=self.flow.is_derived(tensor))

    def _left(self, is_value: bool) -> None:
        if is_value:
            self.condition = self.condition or ValueCondition(place_of(traceback.extract_stack()))
            raise self.condition
        # torch's own layers only check sizes; they do not branch on them.
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        self.reads_sizes |= in_users_code(next(f for f in files if in_users_code(f) or Path(f).name not in _RELAYS))


def refuse_scripted_checks(graph: torch.Graph) -> None:
    """The exporter drops a scripted `raise`, and with it the test of a value that led there."""

    def reads_a_value(node: torch.Node) -> bool:
        if node.kind() in ("aten::Bool", "aten::Float", "aten::item", "aten::equal"):
            return node.inputsAt(0).type().kind() == "TensorType"
        return any(reads_a_value(each.node()) for each in node.inputs() if each.type().kind() != "TensorType")

    for branch in graph.findAllNodes("prim::If"):
        if any(block.findNode("prim::RaiseException", False) for block in branch.blocks()) and reads_a_value(branch):
            raise ValueCondition("a check in scripted code")


def _only_describes(name: str) -> bool:
    return name in _DESCRIBE or (name.removeprefix("_").startswith("is_") and name != "is_nonzero")

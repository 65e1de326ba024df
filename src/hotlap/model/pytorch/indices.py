"""Indices that eager mode refuses. ONNX and Inductor would count a negative one from the end, and answer."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from hotlap.model.pytorch.interface import FlatModule, Tensors

BEYOND_ANY_TABLE = 2**31 - 1
# The position of each operator's index. `x[index]` is not among them: there, eager mode counts from the end too.
_INDEX_AT = {
    "embedding": 1, "embedding_bag": 1, "index_select": 2, "gather": 2, "scatter": 2,
    "scatter_add": 2, "scatter_reduce": 2, "index_add": 2, "index_copy": 2,
}  # fmt: skip


def _spellings() -> dict[Any, int]:
    """By function and not by name, which torch.compile cannot read when it follows the mode."""
    found = {F.embedding: 0, F.embedding_bag: 0}
    for name, at in _INDEX_AT.items():
        for spelling in (name, f"{name}_"):
            found |= {getattr(owner, spelling): at for owner in (torch, torch.Tensor) if hasattr(owner, spelling)}
            if packet := getattr(torch.ops.aten, spelling, None):
                found |= {getattr(packet, overload): at for overload in packet.overloads()}
    return found


_INDEXING = _spellings()
_LOSSES = (F.cross_entropy, F.nll_loss)
_NARROW = (torch.narrow, torch.Tensor.narrow)
_ONE_HOT = (F.one_hot, torch.ops.aten.one_hot.default)


def _strict(index: torch.Tensor) -> torch.Tensor:
    return index.masked_fill(index < 0, BEYOND_ANY_TABLE)


class StrictIndices(TorchFunctionMode):
    """While a module is traced, moves each negative index beyond its table, where every runtime fails."""

    def __init__(self, may_vary: Callable[[torch.Tensor], bool] = lambda _: True) -> None:
        super().__init__()
        self.may_vary = may_vary

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _INDEXING:
            at = _INDEXING[func]
            key = "index" if "index" in kwargs else "indices"
            if key in kwargs and self._applies(kwargs[key]):
                kwargs = {**kwargs, key: _strict(kwargs[key])}
            elif at < len(args) and self._applies(args[at]):
                args = (*args[:at], _strict(args[at]), *args[at + 1 :])
        elif func in _LOSSES and self._applies(target := args[1]):
            args = (args[0], target.where(target == kwargs["ignore_index"], _strict(target)), *args[2:])
        elif func in _ONE_HOT and args and self._applies(args[0]):  # ONNX answers any bad class with zeros
            classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
            if isinstance(classes, int) and classes > 0:
                args = (torch.arange(classes, device=args[0].device)[_strict(args[0])], *args[1:])
        elif func in _NARROW and len(args) == 4 and self._applies(args[2]):  # ONNX cuts a slice that is too long
            tensor, axis, start, length = args
            start = start.where(start >= 0, start + tensor.size(axis))
            return tensor.index_select(axis, _strict(start + torch.arange(length, device=start.device)))
        return func(*args, **kwargs)

    def _applies(self, index: Any) -> bool:
        return isinstance(index, torch.Tensor) and index.dtype in (torch.int32, torch.int64) and self.may_vary(index)


class StrictModule(FlatModule):
    def forward(self, *tensors: torch.Tensor) -> Tensors:
        with StrictIndices():
            return super().forward(*tensors)


def strict(flat: FlatModule) -> FlatModule:
    return StrictModule(flat.module, flat.interface, flat.copy_inputs)


def make_scripted_strict(graph: torch.Graph) -> None:
    """The same for scripted code, which no mode sees."""
    for name, at in _INDEX_AT.items():
        for node in (*graph.findAllNodes(f"aten::{name}"), *graph.findAllNodes(f"aten::{name}_")):
            with graph.insert_point_guard(node):
                index = node.inputsAt(at)
                negative = graph.insert("aten::lt", [index, graph.insertConstant(0)])
                beyond = graph.insertConstant(BEYOND_ANY_TABLE)
                node.replaceInput(at, graph.insert("aten::masked_fill", [index, negative, beyond]))

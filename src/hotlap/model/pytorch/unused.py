"""The weights that play no part in an export. A checkpoint often lacks them, and they are then random at each load."""

from pathlib import Path
from typing import Any

import onnx
import torch

from hotlap.model.pytorch.dispatch import ThreadMode, memory_of, tensors_among
from hotlap.model.pytorch.eager import CPU, are_equal
from hotlap.model.pytorch.profile import ModuleProfile
from hotlap.model.pytorch.trees import tensors_in


class _Reads(ThreadMode):
    def __init__(self, weights: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.unread = {name: memory_of(weight) for name, weight in weights.items()}
        self._names: dict[int, list[str]] = {}
        for name, memory in self.unread.items():
            self._names.setdefault(id(memory), []).append(name)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for tensor in tensors_among((args, kwargs)):
            for name in self._names.pop(id(memory_of(tensor)), ()):
                del self.unread[name]
        return func(*args, **kwargs)


def unused_weights(profile: ModuleProfile, export: Path) -> list[str]:
    """By their keys in the state dict. Only a graph without branches does the same in every call."""
    eager, inputs = profile.portable, profile.samples[0].inputs
    weights = dict(eager.module.named_parameters(remove_duplicate=False))
    if eager.device != CPU or eager.seed is not None:
        return []
    with _Reads(weights) as reads:
        before = eager(inputs)
    unread = [weights[name] for name in reads.unread]
    if not unread or not all(weight.is_floating_point() for weight in unread) or _has_branches(export):
        return []
    kept = [weight.data for weight in unread]
    try:
        for weight in unread:  # `tolist` and NumPy read them through no operator
            weight.data = torch.full_like(weight, torch.nan)
        after = eager.attempt(inputs)
    finally:
        for weight, data in zip(unread, kept, strict=True):
            weight.data = data
    return sorted(reads.unread) if are_equal(tensors_in(before), tensors_in(after)) else []


def _has_branches(export: Path) -> bool:
    model = onnx.load(export, load_external_data=False)
    nodes = (node for owner in (model.graph, *model.functions) for node in owner.node)
    return any(attribute.HasField("g") for node in nodes for attribute in node.attribute)

"""The module in eager mode as the reference, and the habits that show when it is run twice."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from hotlap.errors import InputError
from hotlap.model.pytorch.interface import Arguments, Tensors
from hotlap.model.pytorch.isolation import hushed, private_copy, seeded, tf32
from hotlap.model.pytorch.trees import map_tensors, tensors_in

CPU = torch.device("cpu")


@dataclass(frozen=True)
class Eager:
    """The reference: the module in eager mode with tf32 off, on copies of its inputs."""

    module: torch.nn.Module
    arguments: Arguments
    device: torch.device
    on_host: tuple[bool, ...]

    def __call__(self, inputs: Tensors, seed: int = 0, given: list[torch.Tensor] | None = None) -> Any:
        """The result on the CPU. `given` collects the copies that the module was handed."""
        with torch.inference_mode(False), torch.no_grad(), tf32(False), seeded(seed), hushed():
            copies = [
                t.to(CPU if host else self.device, copy=True) for t, host in zip(inputs, self.on_host, strict=True)
            ]
            if given is not None:
                given.extend(copies)
            args, kwargs = self.arguments.unflatten(copies)
            return map_tensors(_snapshot, self.module(*args, **kwargs))

    def attempt(self, inputs: Tensors) -> Any:
        """The result, or None if the module does not take these inputs."""
        try:
            return self(inputs)
        except Exception:
            return None


def _snapshot(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        raise InputError("The module returns a NumPy array. hotlap needs a forward that returns tensors.")
    return leaf.detach().to(CPU, copy=True)


def habits(eager: Eager, sample: Tensors) -> tuple[bool, bool, tuple[Any, Any, float]]:
    """Whether the module writes into its inputs and keeps state, and its results under two seeds."""
    given: list[torch.Tensor] = []
    before = [tensor.clone() for tensor in eager.module.buffers()]
    first, second = eager(sample, given=given), eager(sample)
    writes_inputs = not are_equal(sample, [tensor.cpu() for tensor in given])
    # GPU kernels that sum with atomics differ in their last bits from run to run.
    slack = 0.0 if eager.device == CPU else 1e-3
    repeats = are_equal(tensors_in(first), tensors_in(second), slack)
    stateful = not repeats or not are_equal(before, list(eager.module.buffers()))
    return writes_inputs, stateful, (first, eager(sample, seed=1), slack)


def are_equal(ones: Sequence[torch.Tensor], others: Sequence[torch.Tensor], slack: float = 0.0) -> bool:
    def equal(one: torch.Tensor, other: torch.Tensor) -> bool:
        if one.shape != other.shape:
            return False
        if one.layout is not torch.strided or torch.equal(one, other):
            return True
        if not one.is_floating_point():
            return False
        one, other = one.double().nan_to_num(0, 0, 0), other.double().nan_to_num(0, 0, 0)
        return bool((one - other).norm() <= slack * one.norm())

    return len(ones) == len(others) and all(map(equal, ones, others))


def on_cpu(eager: Eager, sample: Tensors) -> Eager:
    if eager.device == CPU:
        return eager
    moved = replace(eager, module=private_copy(eager.module).cpu(), device=CPU)
    return eager if moved.attempt(sample) is None else moved

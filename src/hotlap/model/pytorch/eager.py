"""The module in eager mode as the reference, and the habits that show when it is run twice."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from hotlap.errors import InputError
from hotlap.model.pytorch.dispatch import Effects
from hotlap.model.pytorch.interface import Arguments, Tensors
from hotlap.model.pytorch.isolation import (
    draws_undone,
    hushed,
    private_copy,
    python_random_state,
    seeded,
    set_python_random_state,
    tf32,
)
from hotlap.model.pytorch.trees import map_tensors, tensors_in

CPU = torch.device("cpu")
_SEEDS_FOR_A_BRANCH = 12  # enough to meet both sides of a coin


@dataclass
class Eager:
    """The reference: the module in eager mode with tf32 off, on copies of its inputs."""

    module: torch.nn.Module
    arguments: Arguments
    device: torch.device
    on_host: tuple[bool, ...]
    seed: int | None = None  # only for a random module, since seeding reaches every thread
    writing_calls: int = 0  # how many calls so far wrote into an input
    pools: bool = False

    def __call__(self, inputs: Tensors, seed: int | None = None) -> Any:
        """The result on the CPU."""
        return self.observe(inputs, seed)[0]

    def observe(self, inputs: Tensors, seed: int | None = None) -> tuple[Any, Effects]:
        seed = self.seed if seed is None else seed
        with torch.inference_mode(False), torch.no_grad(), hushed(), nullcontext() if seed is None else seeded(seed):
            copies = [
                t.to(CPU if host else self.device, copy=True) for t, host in zip(inputs, self.on_host, strict=True)
            ]
            args, kwargs = self.arguments.unflatten(copies)
            with tf32(False), draws_undone() as effects:
                effects.watched = copies
                result = self.module(*args, **kwargs)
            self.pools |= effects.pooled
            # A write through NumPy passes no operator.
            self.writing_calls += effects.wrote or not are_equal(inputs, [tensor.cpu() for tensor in copies])
            return map_tensors(_snapshot, result), effects

    def attempt(self, inputs: Tensors) -> Any:
        """The result, or None if the module does not take these inputs."""
        try:
            return self(inputs)
        except Exception:
            return None

    @property
    def slack(self) -> float:
        """GPU kernels that sum with atomics differ in their last bits from run to run."""
        return 0.0 if self.device == CPU else 1e-3

    def same(self, one: Any, other: Any, slack: float = 0.0) -> bool:
        return are_equal(tensors_in(one), tensors_in(other), max(slack, self.slack))


class Habits(NamedTuple):
    result: Any
    stateful: bool
    other_draw: Any = None  # the result under another seed, if that differs
    draws_outside_torch: bool = False


def _snapshot(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        raise InputError("The module returns a NumPy array. hotlap needs a forward that returns tensors.")
    return leaf.detach().to(CPU, copy=True)


def habits(eager: Eager, sample: Tensors) -> Habits:
    """Whether the module keeps state, and whether it is random. A random one is seeded from here on."""
    buffers, random_state = [tensor.clone() for tensor in eager.module.buffers()], python_random_state()
    first, effects = eager.observe(sample)
    repeats = eager.same(first, eager(sample))
    if not are_equal(buffers, list(eager.module.buffers())):
        return Habits(first, stateful=True)
    if not (effects.drew or (effects.drew_outside_torch and not repeats)):
        return Habits(first, stateful=not repeats)
    if not repeats:
        set_python_random_state(random_state)
    first = eager(sample, seed=0)
    if not eager.same(first, eager(sample, seed=0)):
        return Habits(first, stateful=True)
    for seed in range(1, _SEEDS_FOR_A_BRANCH if effects.drew_outside_torch else 2):
        if not eager.same(first, other := eager(sample, seed)):
            eager.seed = 0
            return Habits(first, False, other, effects.drew_outside_torch)
    return Habits(first, stateful=False)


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

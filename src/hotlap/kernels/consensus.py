"""Running a kernel on the caller's tensors without a trace, and finding configurations whose result differs."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

_ROUNDING = {1: 0.15, 2: 0.02}
"""By the size of a float: the relative difference that another order of summing can make."""
_WIDE_ROUNDING = 2e-3  # products of float32 run in tf32


class Kept(NamedTuple):
    tensor: Any
    memory: Any
    """The bytes that the tensor spans. Autograd does not see writes to them, and any dtype or strides will do."""
    content: Any


@contextlib.contextmanager
def kept_arguments(arguments: Iterable[Any]) -> Iterator[list[Kept]]:
    """Timing runs a kernel many times, and one that adds to its arguments would leave the sum of all those runs."""
    # The copies are on the CPU, since the GPU may have no room.
    kept = [Kept(tensor, memory, memory.to("cpu", copy=True)) for tensor, memory in _memories(arguments)]
    try:
        yield kept
    finally:
        _put_back(kept)


def _put_back(kept: list[Kept]) -> None:
    for each in kept:
        each.memory.copy_(each.content)


def _memories(arguments: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    torch = sys.modules.get("torch")
    for argument in arguments if torch else ():
        tensor = getattr(argument, "base", argument)  # Triton's descriptors and reinterpreted tensors wrap one
        if isinstance(argument, tuple):
            yield from _memories(argument)
        elif torch and isinstance(tensor, torch.Tensor) and tensor.numel():
            span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            memory, width = torch.empty(0, dtype=torch.uint8, device=tensor.device), tensor.element_size()
            yield tensor, memory.set_(tensor.untyped_storage(), tensor.storage_offset() * width, (span * width,))


def dissenters(
    kept: list[Kept], launch: Callable[[int], bool], fastest: Sequence[int], count: int, kernel: str
) -> set[int]:
    """None if the fastest agree. Otherwise all `count` configurations vote, and a tie goes to the earliest."""
    if len(fastest) < 2 or not kept or len(_groups(kept, launch, fastest)) < 2:
        return set()
    right, *others = sorted(_groups(kept, launch, range(count)), key=len, reverse=True)
    wrong = {at for group in others for at in group}
    logging.getLogger("hotlap").warning(
        f"{len(wrong)} configuration(s) of {kernel} give another result than {len(right)} that agree, so they are not "
        f"used for these sizes. Their places in the list: {sorted(wrong)}."
    )
    return wrong


def _groups(kept: list[Kept], launch: Callable[[int], bool], configurations: Iterable[int]) -> list[list[int]]:
    groups: list[tuple[list[Any], list[int]]] = []
    for at in configurations:
        _put_back(kept)
        if not launch(at):
            continue
        result = [each.tensor.detach().to("cpu", copy=True) for each in kept]
        if alike := [members for first, members in groups if all(map(_agree, first, result))]:
            alike[0].append(at)
        else:
            groups.append((result, [at]))
    return [members for _, members in groups]


def _agree(one: Any, other: Any) -> bool:
    if not one.is_floating_point():
        return bool((one == other).all())
    allowed = _ROUNDING.get(one.element_size(), _WIDE_ROUNDING)
    one, other = one.float(), other.float()
    if one.equal(other):
        return True
    if not (finite := one.isfinite()).equal(other.isfinite()):
        return False
    return bool((one - other)[finite].double().norm() <= allowed * one[finite].double().norm())

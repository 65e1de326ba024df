"""Which proposals the trials so far have made needless. On a GPU a trial costs seconds, and a compilation a minute."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from hotlap.backends.pytorch.options import Options

_CLEAR_LEAD = 1.2


class Passed(NamedTuple):
    options: Options
    speed: float


def needless(options: Options, passed: Sequence[Passed], has_recurrence: bool) -> str | None:
    """The reason to skip a recipe for a GPU, if there is one."""
    passed = [each for each in passed if each.options.device == options.device]
    for other, _ in passed:
        if _stands_in_for(options, other):
            return f"it is a fall-back for '{other.recipe().name}', which passed"
    recorded = [each for each in passed if each.options.graphs]
    if not recorded:
        return None
    if options.compiler and has_recurrence:
        return "Inductor unrolls recurrent layers, and loses to cuDNN"
    best = max(recorded, key=lambda each: each.speed)

    def trails(precision: str) -> bool:
        plain = [speed for other, speed in recorded if other.precision == precision and not other.compiler]
        return bool(plain) and max(plain) * _CLEAR_LEAD < best.speed

    # Plain fp32 is always tried: it wins on the smallest models, and is where the confirmation can step back to.
    if options.precision == "tf32" or (options.compiler and not options.half):
        behind = best.options.half and trails("fp32")
    else:
        behind = options.half and not options.compiler and bool(best.options.compiler) and trails("fp16")
    return f"it cannot catch up with '{best.options.recipe().name}'" if behind else None


def _stands_in_for(options: Options, other: Options) -> bool:
    """Whether `options` differs from `other` only by what it gives up for a module that cannot take it."""
    better = replace(options, buckets=other.buckets)
    if other.precision == "fp16" and not other.autocast and options.half:
        better = replace(better, precision="fp16", autocast=False)
    if options.compiler and other.compiler == "aot":
        better = replace(better, compiler="aot", fused=options.fused or other.fused)
    return options != other == replace(better, graphs=options.graphs or other.graphs)

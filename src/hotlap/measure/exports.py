"""How closely a module's export must agree with eager mode."""

import math
from typing import TYPE_CHECKING, Any

from hotlap.measure.error import GUARD, OutputKind, measure_accuracy

if TYPE_CHECKING:
    from hotlap.model.pytorch.conversion import Judge
    from hotlap.model.pytorch.profile import ModuleProfile

_FULL_PRECISION = 1e-4
_HALF_PRECISION = {"float16": 1e-2, "bfloat16": 5e-2}
# A channel near zero, seen in one or two calls, is all rounding. So channels get the guard of the usual tolerance.
_CHANNEL_TOLERANCE = 0.01


def export_tolerance(profile: "ModuleProfile") -> float:
    """What rounding alone can explain, at the lowest precision that the module works in."""
    dtypes = {str(parameter.dtype).removeprefix("torch.") for parameter in profile.module.parameters()}
    return max(_HALF_PRECISION.get(dtype, _FULL_PRECISION) for dtype in (*dtypes, *profile.interface.output_dtypes))


def judge_within(tolerance: float) -> "Judge":
    def judge(
        profile: "ModuleProfile", reference: list[list[Any]], outputs: list[list[Any]]
    ) -> tuple[float, str | None]:
        names = profile.interface.output_names
        for expected, actual in zip(reference, outputs, strict=True):
            for name, want, have in zip(names, expected, actual, strict=True):
                if name in profile.random_outputs and want.shape != have.shape:
                    return math.inf, f"'{name}' has shape {list(have.shape)}, not {list(want.shape)}"
        kinds: dict[str, OutputKind] = dict.fromkeys(profile.random_outputs, "unverifiable")
        accuracy = measure_accuracy(names, reference, outputs, kinds)
        if not accuracy.outputs:
            return math.inf, "no output can be checked: each is random, or holds no finite value"
        for output in accuracy.outputs:
            close = output.error <= tolerance and output.worst_sample <= GUARD * tolerance
            if output.fault or not close or output.worst_channel > GUARD * max(tolerance, _CHANNEL_TOLERANCE):
                return accuracy.error, output.explain(tolerance)
        return accuracy.error, None

    return judge

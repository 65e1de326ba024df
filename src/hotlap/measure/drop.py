"""A drop in accuracy between two models on the same labels, and how many labels it takes to show one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hotlap.errors import InputError
from hotlap.model.samples import MAX_EXAMPLES

_Z = 1.959964  # for 95%, two-sided
_ROWS_TO_SEARCH_ON, _CALLS_TO_SEARCH_ON = 32, 3


@dataclass(frozen=True)
class Drop:
    total: int
    right: int
    """The source's right answers."""
    lost: int
    """Answers that only the source has right."""
    gained: int

    @property
    def points(self) -> float:
        return 100 * (self.lost - self.gained) / self.total

    @property
    def interval(self) -> tuple[float, float]:
        return 0.0 - upper_drop(self.gained, self.lost, self.total), upper_drop(self.lost, self.gained, self.total)

    def to_json(self) -> dict[str, Any]:
        return {
            "source": 100 * self.right / self.total,
            "tuned": 100 * (self.right - self.lost + self.gained) / self.total,
            "drop": self.points,
            "drop_interval": list(self.interval),
        }


def upper_drop(lost: float, gained: float, total: int) -> float:
    """In points, the upper end of Tango's 95% score interval for a difference of paired proportions.

    Unlike the normal interval and the bootstrap, it keeps a width when few answers changed, or none.
    """

    def is_plausible(drop: float) -> bool:
        # The likeliest share of gains, were this the true drop.
        linear = (2 * total - lost + gained) * drop - lost - gained
        gains = (math.sqrt(max(0.0, linear**2 + 8 * total * gained * drop * (1 - drop))) - linear) / (4 * total)
        return (total * drop - lost + gained) ** 2 <= _Z**2 * total * (2 * gains + drop * (1 - drop))

    low, high = (lost - gained) / total, 1.0
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if is_plausible(middle) else (low, middle)
    return 100 * low


def labels_to_hold_out(max_drop: float) -> int:
    """The fewest whose interval is within `max_drop`, even if no answer changes."""
    return math.floor(_Z**2 * (100 / max_drop - 1)) + 1


def calls_to_search_on(rows_per_call: int) -> int:
    return max(_CALLS_TO_SEARCH_ON, math.ceil(_ROWS_TO_SEARCH_ON / rows_per_call))


def labels_needed(max_drop: float, rows_per_call: int) -> int:
    return labels_to_hold_out(max_drop) + rows_per_call * calls_to_search_on(rows_per_call)


def require_labels(max_drop: float | None, counts: Sequence[int] | None, repeats: int = 0) -> None:
    """`counts` has the number of labels of each call, beside which `repeats` calls were copies."""
    if max_drop is None:
        return
    if counts is None:
        raise InputError("--max-drop limits the accuracy lost on labels, so give --labels too (in Python, labels=).")
    total, rows = sum(counts), max([1, *counts])
    if total >= (needed := labels_needed(max_drop, rows)):
        return
    sentences = [f"Showing --max-drop {max_drop:g} needs {needed:,} labelled samples, and there are {total:,}."]
    if repeats:
        sentences.append(f"That leaves out {repeats:,} that repeat others.")
    if rows > 1:
        sentences.append(f"Each row counts, and calls of fewer than {rows:,} rows would need fewer.")
    if needed > MAX_EXAMPLES * rows:
        sentences.append(f"At most {MAX_EXAMPLES:,} calls are read, so put several rows in each with --batch.")
    held_out = total - needed + labels_to_hold_out(max_drop)
    if held_out > 0 and (least := math.floor(10 * upper_drop(0, 0, held_out) + 1) / 10) <= 20:
        sentences.append(f"These can show --max-drop {least:g}.")
    raise InputError(" ".join(sentences))

"""Speed-ups with intervals, from interleaved rounds."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

LEAST_GAIN = 1.03
"""Less than this is a tie, however steady: it is within what a process's memory layout alone can do."""


@dataclass(frozen=True)
class Ratio:
    value: float
    low: float
    high: float


def paired_ratio(baseline: Sequence[float], other: Sequence[float]) -> Ratio:
    """How many times cheaper `other` is: the median of the rounds' ratios, and its 95% interval.

    The interval is a pair of order statistics, so it assumes nothing about the noise. Under six rounds it is the
    extremes, which cover less than 95%.
    """
    ratios = sorted(base / cost for base, cost in zip(baseline, other, strict=True))
    count = len(ratios)
    trim, tail = 0, 1
    while (tail := tail + math.comb(count, trim + 1)) / 2**count <= 0.025:
        trim += 1
    return Ratio(statistics.median(ratios), ratios[trim], ratios[-1 - trim])


def unpaired_ratio(baseline: Sequence[float], other: Sequence[float]) -> Ratio:
    """The same from every ratio of one's timing to the other's, whose extremes are Mann and Whitney's widest interval.

    With three timings against five it covers 96%: two of their 56 orders lie outside it.
    """
    ratios = [base / cost for base in baseline for cost in other]
    return Ratio(statistics.median(ratios), min(ratios), max(ratios))

"""Timing workers against each other in short, interleaved rounds."""

import random
import statistics
from dataclasses import dataclass, field

from hotlap.backends.recipe import Recipe
from hotlap.measure.ratio import Ratio, paired_ratio
from hotlap.search.worker import Worker

_ENERGY_TURN_SECONDS = 1.0  # counters move only some tens of times a second


@dataclass
class Lane:
    worker: Worker
    recipe: Recipe
    seconds: list[float] = field(default_factory=list)
    """For one sample, in each round."""
    joules: list[float] = field(default_factory=list)

    @property
    def latency(self) -> float:
        return statistics.median(self.seconds)

    @property
    def energy(self) -> float | None:
        return statistics.median(self.joules) if self.joules else None

    def speedup_over(self, other: "Lane") -> Ratio:
        return paired_ratio(other.seconds, self.seconds)


def turn_seconds(latency: float) -> float:
    """Long enough for a steady median, short enough that the machine's mood holds through a round."""
    return min(max(200 * latency, 0.01), 0.1)


def race(lanes: list[Lane], rounds: range, latency: float, calls: int, *, energy: bool = False) -> None:
    """Add rounds to the lanes. Within a round all time the same few of their held calls, in a shuffled order."""
    seconds = turn_seconds(latency)
    width = max(1, min(calls, round(seconds / latency)))
    for number in rounds:
        indices = list(range(number * width, (number + 1) * width))
        for lane in random.Random(number).sample(lanes, len(lanes)):
            recipe = lane.recipe
            limit = 60 + 50 * latency * width * recipe.batch * recipe.callers
            if energy:
                cost, joules = lane.worker.call(
                    "energy_turn", indices, _ENERGY_TURN_SECONDS, recipe.device, timeout=limit
                )
                lane.joules += [joules] if joules else []
            else:
                some = indices[: max(1, width // recipe.batch)]
                cost = lane.worker.call("turn", some, seconds, recipe.callers, timeout=limit)
            lane.seconds.append(cost / recipe.batch)

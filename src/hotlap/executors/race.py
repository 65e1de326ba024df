"""Timing workers against each other in short, interleaved rounds."""

import random
import statistics
from dataclasses import dataclass, field

from hotlap.backends.recipe import Recipe
from hotlap.measure.ratio import Ratio, paired_ratio
from hotlap.system.worker import Worker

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

    def add_rounds(self, weighed: list[tuple[float, "Lane"]]) -> None:
        """Add those of other lanes, which timed different calls, each round as their weighted sum."""
        for own, part in ((self.seconds, "seconds"), (self.joules, "joules")):
            own += map(
                sum, zip(*([share * each for each in getattr(lane, part)] for share, lane in weighed), strict=False)
            )

    def speedup_over(self, other: "Lane") -> Ratio:
        return paired_ratio(other.seconds, self.seconds)


def turn_seconds(latency: float) -> float:
    """Long enough for a steady median, short enough that background load changes little during a round."""
    return min(max(200 * latency, 0.01), 0.1)


def race(lanes: list[Lane], number: int, latency: float, calls: int, *, energy: bool = False) -> None:
    """Add a round to the lanes. All time the same few of their held calls, in a shuffled order."""
    seconds = turn_seconds(latency)
    width = max(1, min(calls, round(seconds / latency)))
    indices = list(range(number * width, (number + 1) * width))
    for lane in random.Random(number).sample(lanes, len(lanes)):
        recipe = lane.recipe
        limit = 60 + 50 * latency * width * recipe.batch * recipe.callers
        if energy:
            cost, joules = lane.worker.call("energy_turn", indices, _ENERGY_TURN_SECONDS, recipe.device, timeout=limit)
            lane.joules += [joules] if joules else []
        else:
            some = indices[: max(1, width // recipe.batch)]
            cost = lane.worker.call("turn", some, seconds, recipe.callers, timeout=limit)
        lane.seconds.append(cost / recipe.batch)
        quieten(lane.worker)


def quieten(worker: Worker) -> None:
    """A thread pool spins on for longer than a short turn lasts, and would take cores from the next one."""
    if not worker.pause():
        worker.call("rest")

"""Thread counts, for every backend on the CPU."""

from collections.abc import Mapping
from typing import Any

from hotlap.backends.interface import Scene
from hotlap.backends.recipe import Recipe
from hotlap.backends.request import DeviceRequest
from hotlap.hardware.cpu import physical_cores, usable_cores


def thread_count(options: Mapping[str, Any], request: DeviceRequest | None = None) -> int:
    """The caller's count, or else the recipe's, or one for each physical core. Never more than can run at once."""
    asked = request and request.session and request.session.threads
    return min(max(asked or options.get("threads", physical_cores()), 1), usable_cores())


def thread_variations(recipe: Recipe, scene: Scene) -> list[Recipe]:
    """Counts worth trying, other than the default, which is one thread for each usable physical core."""
    if "threads" in recipe.options:
        return []
    default = physical_cores()
    counts = {1, default // 4, default // 2, scene.cpu.cores} - {0, default}
    if scene.latency > 0.05 and scene.goal != "energy":  # that much work always divides well
        counts = {count for count in counts if count > 2}
    return [
        recipe.varied(f"{count} thread{'s' * (count > 1)}", {"threads": count})
        for count in sorted(counts, reverse=True)
    ]


def caller_counts(scene: Scene) -> list[int]:
    """Numbers of threads calling at once that divide the cores between them."""
    cores = scene.cpu.cores
    return sorted({count for count in (cores, cores // 2, cores // 4) if count > 1}, reverse=True)

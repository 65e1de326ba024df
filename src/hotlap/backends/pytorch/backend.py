"""PyTorch as a backend. Its recipes start from the module itself, and reading a plan that has one loads no torch."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from hotlap.backends.interface import Code, Runner, Scene, StoredRoute, Target
from hotlap.backends.pytorch import proposals, pruning
from hotlap.backends.pytorch.options import FINDINGS, Options, options_if_torch
from hotlap.backends.recipe import Recipe
from hotlap.errors import InputError
from hotlap.model.signature import Feed
from hotlap.system import forks

takes, is_faithful, checks_own_ranges = "module", True, lambda recipe: True
option_types = {
    **dict.fromkeys(("device", "precision"), str),
    **dict.fromkeys(("autocast", "channels_last", "graphs"), bool),
    **dict.fromkeys(("linear", "compiler"), (str, None)),
    "buckets": [[[int]]],
}


_LONG_CALL, _MOST_FROM_COMPILING = 5e-3, 2.0


def build(target: Target, recipe: Recipe) -> Runner:
    from hotlap.backends.pytorch import build as building

    options = Options.of(recipe)
    if target.module is None:
        raise InputError(f"'{recipe.name}' starts from a PyTorch module, and the plan {target.plan} is not one's.")
    if target.forked and options.device != "cpu":
        raise forks.unusable_after_fork(recipe.name)
    built = building.build(target.module, options, target.path.parent if options.has_files else None)
    return Runner(building.TorchRun(target.signature, recipe, built))


def compiled_file(recipe: Recipe) -> str | None:
    return FINDINGS if Options.of(recipe).has_files else None


def compile(target: Target, recipe: Recipe, samples: list[Feed], folder: Path) -> dict[str, Any]:
    from hotlap.backends.pytorch.build import make_files
    from hotlap.model.pytorch.tensors import to_tensor

    make_files(target.module, Options.of(recipe), [tuple(map(to_tensor, feed.values())) for feed in samples], folder)
    return {}


def code_in(recipe: Recipe, stored: StoredRoute, given: Collection[str]) -> list[Code]:
    options = Options.of(recipe)
    if options.compiler != "aot":
        return []
    # `build` loads these, and a file is checked only if the plan lists it.
    digests = [stored.digests[name] for name in (FINDINGS, *(f"bucket-{n}.pt2" for n in range(len(options.buckets))))]
    return [Code("machine code", digests[1:])] if options.buckets else []


def _traits(scene: Scene) -> list[proposals.Traits]:
    """One for each device that the recipes may use."""
    return [each if scene.may_lose_precision else replace(each, may_lose_precision=False) for each in scene.module]


def propose(scene: Scene) -> list[Recipe]:
    return [recipe for traits in _traits(scene) for recipe in proposals.propose(traits)]


def vary(recipe: Recipe, scene: Scene) -> list[Recipe]:
    here = [traits for traits in _traits(scene) if traits.device == recipe.options["device"]]
    return [varied for traits in here for varied in proposals.vary(recipe, traits)]


def refusal(recipe: Recipe, scene: Scene) -> str | None:
    if scene.goal != "latency":
        return None
    if recipe.device == "cpu":
        # Its compiler calls the same matrix kernels as eager mode does, and takes a minute.
        is_bound_by_those = scene.survey.has_matrix_work and scene.latency > _LONG_CALL and not recipe.lossy
        is_far_behind = is_bound_by_those and any(speed > _MOST_FROM_COMPILING for _, speed in scene.passed)
        return "PyTorch is too far behind at full precision" if is_far_behind else None
    passed = [pruning.Passed(options, speed) for each, speed in scene.passed if (options := options_if_torch(each))]
    return pruning.needless(Options.of(recipe), passed, scene.module[-1].has_recurrence)

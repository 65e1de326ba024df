"""ExecuTorch as a backend: a module is lowered to a .pte program in several ways, for a runner on a device."""

import contextlib
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotlap.backends.interface import Code, Runner, Scene, Standalone, StoredRoute, Target
from hotlap.backends.recipe import Recipe
from hotlap.errors import DeviceError, InputError
from hotlap.model.executorch.program import read_program
from hotlap.model.executorch.runtime import HostProgram
from hotlap.model.signature import Feed
from hotlap.model.unlike import with_round_extremes
from hotlap.rewrites.job import NotApplicable
from hotlap.system.runtimes import installed_version

if TYPE_CHECKING:
    from hotlap.model.executorch.lowering import Lowering

NAME = "executorch"
AS_IT_IS = Recipe("executorch", NAME)
_DATA_DELEGATES = {"XnnpackBackend"}

takes, is_faithful, is_portable, finds_device = "program", True, True, True


@dataclass(frozen=True)
class RunnerTraits:
    """What the proposals depend on."""

    chipset: str | None
    has_xnnpack: bool
    is_checkable: bool = True
    """The samples are real, and no output is random."""


def build(target: Target, recipe: Recipe) -> Runner:
    if not target.request.allows_cpu:
        raise DeviceError(
            f"On this machine an ExecuTorch program runs on the CPU, not on {target.request.choice}. "
            "Run it on its device, with --on TARGET --runner PATH."
        )
    program = read_program(target.path)
    return Runner(HostProgram(program).run, {"device": "cpu", "delegates": list(program.delegates)})


def recipes(traits: RunnerTraits) -> list[Recipe]:
    """Every lowering, the plainest first."""
    from hotlap.model.executorch.lowering import Lowering

    enn = Lowering.of("enn", traits.chipset)
    lowerings = [Lowering("portable"), Lowering("xnnpack"), Lowering("xnnpack", True), enn, replace(enn, int8=True)]
    return [
        Recipe(
            each.name, NAME, each.device, options=asdict(each), lossy=each.lossy, calibrated=each.int8, promise=9 - at
        )
        for at, each in enumerate(lowerings)
    ]


def lowering_of(recipe: Recipe) -> "Lowering":
    from hotlap.model.executorch.lowering import Lowering

    return Lowering(**recipe.options)


def require(recipe: Recipe, traits: RunnerTraits) -> None:
    """Raise DeviceError if this lowering cannot be made here, or run there."""
    if lowering_of(recipe).backend == "xnnpack" and not traits.has_xnnpack:
        raise DeviceError("the enn runner has no XNNPACK")
    try:
        lowering_of(recipe).require()
    except InputError as error:
        raise DeviceError(str(error)) from error


def toolchain(traits: RunnerTraits) -> dict[str, Any]:
    """What decides, on this machine, which programs are made."""
    usable = []
    for recipe in recipes(traits):
        with contextlib.suppress(DeviceError):
            require(recipe, traits)
            usable.append(recipe.name)
    return {"usable": usable, **{name: installed_version(name) for name in ("executorch", "torch", "torchao")}}


def propose(scene: Scene) -> list[Recipe]:
    return recipes(scene.module)


def vary(recipe: Recipe, scene: Scene) -> list[Recipe]:
    return []


def refusal(recipe: Recipe, scene: Scene) -> str | None:
    require(recipe, scene.module)
    asked = scene.request.device
    if asked not in ("auto", recipe.device):
        return f"the {asked} was asked for"
    # The NPU has no full precision, so when it is asked for, the samples need not be enough to hold some out.
    if recipe.lossy and not (scene.module.is_checkable and (scene.may_lose_precision or asked == "npu")):
        return "lower precision needs real samples to hold out, and outputs that are not random"
    return "too few samples to calibrate on" if recipe.calibrated and not scene.may_calibrate else None


def compiled_file(recipe: Recipe) -> str:
    return recipe.name.removeprefix("executorch ").replace(" ", "-") + ".pte"


def compile(target: Target, recipe: Recipe, samples: list[Feed], folder: Path) -> dict[str, Any]:
    from hotlap.model.executorch.lowering import lower
    from hotlap.model.pytorch.tensors import to_tensor

    lowering, feeds = lowering_of(recipe), with_round_extremes(target.signature, samples) if recipe.calibrated else []
    calibration = [tuple(to_tensor(array).clone() for array in feed.values()) for feed in feeds]
    delegation = lower(target.module, lowering, folder / compiled_file(recipe), calibration)
    if lowering.backend != "portable" and not delegation.delegated:
        raise NotApplicable(f"{lowering.backend} takes none of the operators")
    return {"delegation": asdict(delegation)}


def code_in(recipe: Recipe, stored: StoredRoute, given: Collection[str]) -> list[Code]:
    compiled = set(stored.read(read_program).delegates) - _DATA_DELEGATES
    return [Code(f"code compiled for {min(compiled)}", [stored.digests[stored.main_file]])] if compiled else []


def standalone(target: Target, recipe: Recipe) -> Standalone:
    return Standalone("executorch", {"device": recipe.device})

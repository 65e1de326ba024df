"""What a backend is given and what it returns. Provisional: it may change between releases."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from hotlap.backends.recipe import Recipe
from hotlap.backends.request import DeviceRequest
from hotlap.hardware.cpu import Cpu
from hotlap.model.signature import Feed, Shapes, Signature
from hotlap.rewrites.survey import GraphSummary

Run = Callable[[list[str], Feed, Any], list[Any]]
"""(output names, a valid feed, ONNX Runtime's run options or None) -> outputs that the caller owns. Thread-safe."""


@dataclass(frozen=True)
class Target:
    """The model to build."""

    path: Path
    """The source after the recipe's rewrites."""
    signature: Signature
    shapes: Shapes | None = None
    """Set when the build will see these input shapes only."""
    request: DeviceRequest = field(default_factory=DeviceRequest)


@dataclass(frozen=True)
class Runner:
    run: Run
    details: dict[str, Any] = field(default_factory=dict)
    """Facts for the report, as JSON: placement, cache hits, the precision really used."""


@dataclass(frozen=True)
class Scene:
    """What a backend proposes recipes from."""

    survey: GraphSummary
    signature: Signature
    cpu: Cpu
    request: DeviceRequest
    goal: str
    latency: float
    """The baseline's, in seconds."""
    may_lose_precision: bool
    """There are real samples to vouch for it."""
    may_calibrate: bool
    """And enough of them to fit anything to."""
    has_common_shapes: bool
    """Most calls have one of a few shapes, and the model's own are dynamic."""
    is_strict: bool = False
    """The tolerance must hold on inputs unlike the samples too, which int8 seldom manages."""

    @property
    def fixes_shapes(self) -> bool:
        """Whether a build for each common shape can pay. Trimming makes the shapes depend on the data again."""
        return self.has_common_shapes and not self.survey.trims_padding

    @property
    def is_brief(self) -> bool:
        """A call is so short that overheads outweigh layout and memory traffic."""
        return self.latency < 1e-3


class Backend(Protocol):
    """A module with these three functions.

    It may also have `refusal(recipe, scene)`, which gives the reason why a recipe must not be tried, or None.
    """

    def build(self, target: Target, recipe: Recipe) -> Runner:
        """Raise DeviceError when the runtime or device is missing; any other error is a failed trial."""

    def propose(self, scene: Scene) -> list[Recipe]:
        """The different ways to run the model that are worth a trial."""

    def vary(self, recipe: Recipe, scene: Scene) -> list[Recipe]:
        """Single changes of settings to a recipe that did well. Each that wins is varied again."""

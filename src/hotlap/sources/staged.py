"""The model under study, as the search sees it. It is pickled to workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from hotlap.backends import backend_names, get_backend
from hotlap.backends.interface import Scene, Target
from hotlap.backends.onnxruntime import BASELINE, UNOPTIMIZED
from hotlap.backends.onnxruntime_session import session_run
from hotlap.backends.recipe import Recipe
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError
from hotlap.measure.error import OutputKind
from hotlap.measure.timing import Call
from hotlap.model.signature import Feed, Signature
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route
from hotlap.search.trial import Trial
from hotlap.system.runtimes import import_runtime
from hotlap.system.worker import Worker

if TYPE_CHECKING:
    from hotlap.model.onnx_file import OnnxFile
    from hotlap.rewrites.rewriter import Rewriter
    from hotlap.rewrites.survey import GraphSummary

SOURCE_FOLDER = "source"


@dataclass(frozen=True)
class Handle:
    """Something that runs, in a worker."""

    outputs: Callable[[Feed], list[Any]]
    """A flat feed's flat outputs, through the call that users make."""
    call: Callable[[Feed], Call]
    """That call itself, with its arguments in the user's form, for timing."""
    details: dict[str, Any] = field(default_factory=dict)
    calls_handed_on: Callable[[], int] = int
    """How many calls a plan's first route has not answered."""


class StagedSource(Protocol):
    kind: str
    name: str
    digest: str
    """Covers everything about the model that can change its answers."""
    signature: Signature
    table_sizes: dict[str, int]
    output_kinds: dict[str, OutputKind]
    baseline: Recipe
    """What the user runs today."""
    last_resort: Recipe
    """The reference's own recipe, for when even the baseline is wrong."""
    ready: Sequence[Recipe]
    """Recipes that run the source's file as it is. They are tried before the graph is read, which takes seconds."""
    source_model: str
    """The source's main file, relative to the cache entry's folder and to a plan's."""
    low_precision: bool
    """Even its correct runs differ by more than the strict default tolerance."""
    in_process: bool
    """It cannot be pickled, so trials run in the caller's process."""
    is_late: bool
    """The budget left no time to start a worker, so only the baseline runs, in the caller's process."""

    # In the caller's process:
    def stage(self, folder: Path, request: DeviceRequest) -> list[str]:
        """Put the source in the cache entry's folder, under SOURCE_FOLDER. Returns notes for the report."""

    def propose(self, scene: Scene) -> list[Recipe]: ...

    def vary(self, recipe: Recipe, scene: Scene) -> list[Recipe]: ...

    def plan_extra(self) -> dict[str, Any]: ...

    def new_worker(self, for_the_source: bool = False) -> Worker:
        """One `for_the_source` runs nothing but the user's own model, so it may be one that has done so before."""

    def needless(self, recipe: Recipe, scene: Scene, passing: list[Trial]) -> str | None:
        """Why a recipe gets no trial, given those that have passed, the best first.

        It raises DeviceError for a lack that the cache entry's key covers, which a later search need not look into again.
        """

    def vouched_for(self, plan: Plan, failure: Callable[[Route], str | None]) -> tuple[Plan, list[str]]:
        """The plan without what could serve beside its routes and is wrong, with notes. `failure` checks a route."""

    # In a worker:
    def survey(self, rewriter: "Rewriter") -> "GraphSummary": ...

    def prepare(self, recipe: Recipe, rewriter: "Rewriter") -> str:
        """Make the recipe's files. Returns the main one, in a folder of its own below the cache entry's, or ""."""

    def open_reference(self, folder: Path) -> Handle: ...

    def open_as_today(self, folder: Path) -> Handle:
        """The baseline with nothing of hotlap around it."""

    def open_plan(self, plan: Plan, request: DeviceRequest) -> Handle: ...


class StagedOnnx:
    kind = "onnx"
    baseline = BASELINE
    last_resort = UNOPTIMIZED
    ready: Sequence[Recipe] = ()
    in_process = is_late = False
    low_precision = False

    def __init__(self, source: "OnnxFile") -> None:
        self._source = source
        self.name, self.digest, self.signature = source.path.name, source.digest, source.signature
        self.table_sizes, self.low_precision = source.facts.table_sizes, source.facts.low_precision
        self.source_model = f"{SOURCE_FOLDER}/{source.copy_name}"
        self.output_kinds: dict[str, OutputKind] = dict.fromkeys(source.facts.from_floats, "derived")
        self.output_kinds.update(dict.fromkeys(source.facts.random, "unverifiable"))

    def __getstate__(self) -> dict[str, Any]:
        """Without the source, whose class would make every worker import onnx."""
        return {key: value for key, value in vars(self).items() if key != "_source"}

    def vouched_for(self, plan: Plan, failure: Callable[[Route], str | None]) -> tuple[Plan, list[str]]:
        return plan, []

    def stage(self, folder: Path, request: DeviceRequest) -> list[str]:
        self._source.ensure_copy(folder / SOURCE_FOLDER)
        return []

    def propose(self, scene: Scene) -> list[Recipe]:
        recipes = []
        for name in backend_names():
            try:
                backend = get_backend(name)
            except DeviceError:
                recipes.append(Recipe(name, name))  # its trial reports the cause
            else:
                recipes += backend.propose(scene)
        return recipes

    def vary(self, recipe: Recipe, scene: Scene) -> list[Recipe]:
        return get_backend(recipe.backend).vary(recipe, scene)

    def plan_extra(self) -> dict[str, Any]:
        return {}

    def new_worker(self, for_the_source: bool = False) -> Worker:
        return Worker()

    def needless(self, recipe: Recipe, scene: Scene, passing: list[Trial]) -> str | None:
        try:
            refusal = get_backend(recipe.backend).refusal  # type: ignore[attr-defined]
        except (DeviceError, AttributeError):  # a backend that cannot be imported says so in its trial
            return None
        return refusal(recipe, scene)

    def survey(self, rewriter: "Rewriter") -> "GraphSummary":
        return rewriter.survey()

    def prepare(self, recipe: Recipe, rewriter: "Rewriter") -> str:
        return rewriter.make(recipe.rewrites)

    def open_reference(self, folder: Path) -> Handle:
        target = Target(folder / self.source_model, self.signature)
        run, names = get_backend(UNOPTIMIZED.backend).build(target, UNOPTIMIZED).run, self.signature.output_names
        return Handle(lambda feed: run(names, feed, None), lambda feed: (run, (names, feed, None)))

    def open_as_today(self, folder: Path) -> Handle:
        ort = import_runtime("onnxruntime")
        session = ort.InferenceSession(str(folder / self.source_model), providers=["CPUExecutionProvider"])
        run, names = session_run(session, self.signature), self.signature.output_names
        public = session.run if getattr(run, "__self__", None) else lambda _, feed: run(names, feed, None)
        return Handle(lambda feed: public(None, feed), lambda feed: (public, (None, feed)))

    def open_plan(self, plan: Plan, request: DeviceRequest) -> Handle:
        model = Model._from_plan(plan, request)
        return Handle(
            lambda feed: model.run(None, feed),
            lambda feed: (model.run, (None, feed)),
            model._router.start().details,
            lambda: sum(model._router.calls[1:]),
        )

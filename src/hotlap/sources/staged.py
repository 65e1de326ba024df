"""A source as a search sees it. It is pickled to workers, so this file imports no runtime."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotlap.backends.interface import Scene, Target
from hotlap.backends.onnxruntime import BASELINE, UNOPTIMIZED
from hotlap.backends.onnxruntime_session import session_run
from hotlap.backends.recipe import Recipe
from hotlap.backends.registry import backend_names, backend_of, get_backend
from hotlap.backends.request import DeviceRequest
from hotlap.executors.candidate import Candidate
from hotlap.executors.executor import Executor
from hotlap.executors.opening import open_unoptimized
from hotlap.measure.error import OutputKind, output_kinds_of
from hotlap.model.raw.preprocessing import Preprocessing
from hotlap.model.signature import Signature
from hotlap.plans.load import open_plan
from hotlap.plans.model import Model
from hotlap.plans.plan import Plan, read_plan
from hotlap.plans.route import Route
from hotlap.rewrites.survey import GraphSummary
from hotlap.system.files import json_digest, replacing_folder
from hotlap.system.runtimes import import_runtime

if TYPE_CHECKING:
    from hotlap.model.onnx_file import OnnxFile
    from hotlap.rewrites.rewriter import Rewriter

SOURCE_FOLDER = "source"


class StagedSource:
    kind: str
    """Of the plans that are made from it."""
    name: str
    digest: str
    """Covers everything about the model that can change its answers."""
    signature: Signature
    source_model: str
    """The source's main file, relative to the cache entry's folder and to a plan's."""
    baseline: Recipe
    """What the user runs today."""
    last_resort: Recipe | None
    """The reference's own recipe, for when even the baseline is wrong. None where the reference cannot serve: the
    baseline is then only one lowering among others, and the best exact one takes what the winner does not."""
    forms: Sequence[str]
    """What a backend may take it as."""
    ready: Sequence[Recipe] = ()
    """Recipes that run the source's file as it is. They are tried before the graph is read, which takes seconds."""
    module_traits: Any = None
    """For `Scene.module`."""
    most_samples = 3000
    low_precision = False
    """Even its correct runs differ by more than the strict default tolerance."""
    baseline_is_reference = False
    """The baseline's process can then give the reference's answers too."""
    is_late = False
    """The budget left no time to start a worker, so only the baseline runs."""
    _preprocessing: Preprocessing | None = None

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.table_sizes: dict[str, int] = {}
        self.output_kinds: dict[str, OutputKind] = {}
        self.plan_extra: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Private attributes stay in the caller's process."""
        return {key: value for key, value in vars(self).items() if key != "executor" and not key.startswith("_")}

    # In the caller's process

    @property
    def preprocessing(self) -> Preprocessing | None:
        return self._preprocessing

    def keep(self, preprocessing: Preprocessing | None) -> None:
        """For its plans to hold."""
        if preprocessing:
            self._preprocessing, self.digest = preprocessing, json_digest([self.digest, preprocessing.digest])

    def put_in(self, folder: Path) -> list[str]:
        """Put the source's files in a cache entry's folder, under SOURCE_FOLDER. Returns notes for the report."""
        raise NotImplementedError

    def propose(self, scene: Scene) -> list[Recipe]:
        backends = [backend for backend in map(get_backend, backend_names()) if backend.takes in self.forms]
        return [recipe for backend in backends for recipe in backend.propose(scene)]

    def vary(self, recipe: Recipe, scene: Scene) -> list[Recipe]:
        backend = backend_of(recipe)
        return backend.vary(recipe, scene) if backend.takes in self.forms else []

    def refusal(self, recipe: Recipe, scene: Scene) -> str | None:
        """Why a recipe gets no trial. Raises DeviceError for a lack that a later search need not look into again."""
        return backend_of(recipe).refusal(recipe, scene)

    def finished(self, plan: Plan, failure: Callable[[Route], str | None]) -> tuple[Plan, list[str]]:
        """The plan without what could serve beside its routes and is wrong, with notes. `failure` checks a route."""
        return plan, []

    def open_tuned(self, plan: Plan, request: DeviceRequest) -> Model:
        """What `tune` returns."""
        return open_plan(plan, request)

    # In a worker

    def survey(self, rewriter: "Rewriter") -> GraphSummary:
        return rewriter.survey() if "onnx" in self.forms else GraphSummary()

    def module(self) -> Any:
        """For `Target.module`."""

    def prepare(self, recipe: Recipe, rewriter: "Rewriter") -> tuple[str, dict[str, Any]]:
        """Make a recipe's files. Returns the main one, relative to the cache entry, and facts for the report."""
        backend, model = backend_of(recipe), rewriter.make(recipe.rewrites)
        facts = rewriter.remarks(recipe.rewrites)
        if not (compiled := backend.compiled_file(recipe)):
            return model, facts
        folder = rewriter.folder / f"model-{replace(recipe, batch=1, callers=1).key}"
        if not folder.is_dir():
            target = Target(rewriter.folder / model, self.signature, module=self.module())
            with replacing_folder(folder) as scratch:
                facts = facts | backend.compile(target, recipe, rewriter.feeds, scratch)
        return f"{folder.name}/{compiled}", facts

    def open_reference(self, folder: Path) -> Candidate:
        raise NotImplementedError

    def open_as_today(self, folder: Path) -> Candidate:
        """The baseline with nothing of hotlap around it."""
        routes = [Route(self.baseline, self.source_model)]
        return self.open_plan(Plan(folder, self.signature, routes, self.kind, extra=self.plan_extra), DeviceRequest())

    def open_routes(self, plan: Plan, request: DeviceRequest) -> Model:
        """The plan's routes as they are, with no questions asked."""
        return Model._from_plan(plan, request)

    def open_plan(self, plan: Plan, request: DeviceRequest) -> Candidate:
        model = self.open_routes(plan, request)
        router = model._router
        return Candidate(partial(model.run, None), model._timed_call, router.start().details, router.calls_handed_on)

    def open_saved(self, folder: Path, request: DeviceRequest) -> Candidate:
        """Read a plan from disk as `load` does."""
        return self.open_plan(read_plan(folder), request)


class StagedOnnx(StagedSource):
    kind, forms, baseline, last_resort = "onnx", ("onnx",), BASELINE, UNOPTIMIZED

    def __init__(self, graph: "OnnxFile") -> None:
        super().__init__(Executor())
        self._graph = graph
        self.name, self.digest, self.signature = graph.path.name, graph.digest, graph.signature
        self.table_sizes, self.low_precision = graph.facts.table_sizes, graph.facts.low_precision
        self.source_model, self.output_kinds = f"{SOURCE_FOLDER}/{graph.copy_name}", output_kinds_of(graph.facts)

    def put_in(self, folder: Path) -> list[str]:
        self._graph.ensure_copy(folder / SOURCE_FOLDER)
        return []

    def open_reference(self, folder: Path) -> Candidate:
        return open_unoptimized(folder / self.source_model, self.signature)

    def open_as_today(self, folder: Path) -> Candidate:
        ort = import_runtime("onnxruntime")
        session = ort.InferenceSession(str(folder / self.source_model), providers=["CPUExecutionProvider"])
        run, names = session_run(session, self.signature), self.signature.output_names
        public = session.run if getattr(run, "__self__", None) else lambda _, feed: run(names, feed, None)
        return Candidate(partial(public, None), lambda feed: (public, (None, feed)))

"""A PyTorch module as the subject of a search. It is pickled to workers, and the module itself follows by file."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from hotlap.backends import onnxruntime, pytorch
from hotlap.backends.interface import Scene
from hotlap.backends.pytorch import devices, proposals, pruning
from hotlap.backends.pytorch.build import FINDINGS, make_files
from hotlap.backends.pytorch.options import Options
from hotlap.backends.recipe import Recipe
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError, brief
from hotlap.executors.warm import Spares
from hotlap.measure.error import OutputKind
from hotlap.measure.timing import Call
from hotlap.model.pytorch import serialize
from hotlap.model.pytorch.interface import Interface
from hotlap.model.pytorch.isolation import private_copy, random_state_kept, tf32
from hotlap.model.pytorch.stored_trees import Access
from hotlap.model.pytorch.tensors import to_array, to_tensor
from hotlap.model.signature import Feed
from hotlap.plans.carried_code import record_classes
from hotlap.plans.module.eager import KIND, ONNX_FILE, EagerModule, Live
from hotlap.plans.module.model import TunedModule, call_without_gradients
from hotlap.plans.module.router import ModuleRouter, is_plain_eager
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route
from hotlap.rewrites.survey import GraphSummary
from hotlap.search.request import Request
from hotlap.search.trial import Trial
from hotlap.sources.module.staging import ExportedModule
from hotlap.sources.staged import SOURCE_FOLDER, Handle, StagedOnnx
from hotlap.system.files import replacing_folder
from hotlap.system.worker import Worker

if TYPE_CHECKING:
    from hotlap.rewrites.rewriter import Rewriter

_UNPACK_SECONDS = 300
_BEYOND_THE_CPU = 15  # times eager mode; no recipe for the CPU has come near it


class StagedModule(StagedOnnx):
    """Its export gets every ONNX recipe, and the module itself gets PyTorch's."""

    kind = KIND

    def __init__(
        self, staged: "ExportedModule", traits: list[proposals.Traits], parcel: Path, request: Request, spares: Spares
    ) -> None:
        """`traits` has an entry for each device that PyTorch's recipes may use. `parcel` is a private path."""
        self._staged, self._traits, self._parcel, self._memory = staged, traits, parcel, request.device.choice.memory
        self._spares, self._for_latency = spares, request.goal == "latency"
        self.name, self.digest, self.signature = staged.name, staged.digest, staged.signature
        self.source_model, self._extra, self._no_onnx = staged.source_model, staged.plan_extra(), staged.no_onnx
        self._home, self._stateful = str(staged.profile.device), staged.profile.stateful
        self._threads = torch.get_num_threads()
        self.baseline = Options(staged.device).recipe()
        self.last_resort = Options(staged.device, "fp32").recipe(promise=0)
        self.in_process = False
        is_plain = staged.onnx and not (self._stateful or self._extra["writes_inputs"])
        self.ready = [onnxruntime.BASELINE] if is_plain and staged.device == "cpu" and request.device.allows_cpu else []
        self.table_sizes: dict[str, int] = {}
        self.output_kinds: dict[str, OutputKind] = {}
        if staged.onnx:
            self.table_sizes = staged.onnx.facts.table_sizes
            self.output_kinds = dict.fromkeys(staged.onnx.facts.from_floats, "derived")
        self.output_kinds.update(dict.fromkeys(staged.profile.random_outputs, "unverifiable"))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_staged", "_spares")}

    # In the caller's process

    def stage(self, folder: Path, request: DeviceRequest) -> list[str]:
        staged = self._staged

        def link_from(origin: Path) -> None:
            with replacing_folder(folder / SOURCE_FOLDER) as scratch:
                for name in staged.files:
                    try:
                        os.link(origin / name, scratch / Path(name).name)
                    except OSError:
                        shutil.copyfile(origin / name, scratch / Path(name).name)

        staged.held.use(staged.folder, list(staged.files), link_from)
        notes = [*staged.notes, *([f"No ONNX recipe was tried. {self._no_onnx}"] if self._no_onnx else [])]
        try:
            self._spares.start(staged.live.module, staged.device)
            if not self._spares.come_in_time():
                self.in_process = self.is_late = True
                self._spares.close()
                return notes
            serialize.pack(staged.live, self._parcel)
            with self.new_worker(for_the_source=True) as worker:
                sample = dict(zip(self.signature.input_names, map(to_array, staged.profile.inputs[0]), strict=True))
                worker.host(self._rehearse, sample, timeout=_UNPACK_SECONDS)
        except Exception as error:
            self.in_process = True
            self._spares.close()
            notes.append(
                f"The module cannot be sent to another process ({brief(error, 120)}), so it was tuned in this one, "
                "with no time limit on a trial and no shelter from a crash."
            )
        return notes

    def propose(self, scene: Scene) -> list[Recipe]:
        # A compiled or recorded call would run it more often than the caller does, and on copies.
        if self._stateful or self._extra["writes_inputs"]:
            return []
        recipes = [recipe for traits in self._traits for recipe in proposals.propose(self._in_scene(traits, scene))]
        if self._no_onnx and self._extra["device"] != "cpu":
            return recipes  # the report's notes give the reason
        if self._no_onnx:
            return [*recipes, Recipe("onnx recipes", onnxruntime.NAME, promise=100)]  # its trial gives the reason
        plain = [replace(onnxruntime.BASELINE, promise=3)] if scene.request.allows_cpu else []
        # A module on a GPU stays there: its caller's tensors are there too.
        on_cpu = self._extra["device"] == "cpu"
        exported = plain + super().propose(scene)
        return recipes + [recipe for recipe in exported if on_cpu or recipe.device != "cpu"]

    def vary(self, recipe: Recipe, scene: Scene) -> list[Recipe]:
        if recipe.backend != pytorch.NAME:
            return super().vary(recipe, scene)
        if self._stateful or self._extra["writes_inputs"]:
            return []
        here = [traits for traits in self._traits if traits.device == recipe.options["device"]]
        return [varied for traits in here for varied in proposals.vary(recipe, self._in_scene(traits, scene))]

    def new_worker(self, for_the_source: bool = False) -> Worker:
        return self._spares.take(for_the_source)

    def needless(self, recipe: Recipe, scene: Scene, passing: list[Trial]) -> str | None:
        if recipe.backend != pytorch.NAME:
            if self._no_onnx:
                raise DeviceError(self._no_onnx)
            if reason := super().needless(recipe, scene, passing):
                return reason
        if not (self._for_latency and passing):
            return None
        if recipe.device == "cpu":
            far_ahead = passing[0].recipe.device != "cpu" and passing[0].speed > _BEYOND_THE_CPU
            return "the GPU is too far ahead" if far_ahead and self.baseline.device == "cpu" else None
        if recipe.backend != pytorch.NAME:
            return None
        passed = [pruning.Passed(Options.of(t.recipe), t.speed) for t in passing if t.recipe.backend == pytorch.NAME]
        return pruning.needless(Options.of(recipe), passed, self._traits[-1].has_recurrence)

    @staticmethod
    def _in_scene(traits: proposals.Traits, scene: Scene) -> proposals.Traits:
        return replace(traits, may_lose_precision=traits.may_lose_precision and scene.may_lose_precision)

    def plan_extra(self) -> dict[str, Any]:
        return self._extra

    def vouched_for(self, plan: Plan, failure: Callable[[Route], str | None]) -> tuple[Plan, list[str]]:
        """The export answers where the module is not at hand, and has been checked on only a few samples."""
        if ONNX_FILE not in plan.extra["stand_ins"] or not (fault := failure(Route(onnxruntime.BASELINE, ONNX_FILE))):
            return plan, []
        extra = {**plan.extra, "stand_ins": [file for file in plan.extra["stand_ins"] if file != ONNX_FILE]}
        record_classes(extra)
        return replace(plan, extra=extra), [f"The ONNX export cannot stand in for the module: {fault}."]

    # In a worker

    def _live(self) -> Live:
        if self.in_process:
            return self._staged.live._replace(module=private_copy(self._staged.live.module))
        return serialize.unpack(self._parcel)

    def _module_source(self) -> EagerModule:
        self._take_callers_settings()
        return EagerModule(Plan(Path(), self.signature, [], KIND, extra=self._extra), self._live)

    def _take_callers_settings(self) -> None:
        if not self.in_process and torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)

    def _rehearse(self, feed: Feed) -> None:
        self.open_reference(Path()).outputs(feed)

    def survey(self, rewriter: "Rewriter") -> GraphSummary:
        return GraphSummary() if self._no_onnx else super().survey(rewriter)

    def prepare(self, recipe: Recipe, rewriter: "Rewriter") -> str:
        if recipe.backend != pytorch.NAME:
            return super().prepare(recipe, rewriter)
        options = Options.of(recipe)
        if not options.has_files:
            return self.source_model
        folder = rewriter.folder / f"model-{replace(recipe, batch=1, callers=1).key}"
        if not folder.is_dir():
            samples = [tuple(map(to_tensor, feed.values())) for feed in rewriter.feeds]
            try:
                with replacing_folder(folder) as scratch:
                    make_files(self._module_source(), options, samples, scratch)
            finally:
                self._recover(options.device)
        return f"{folder.name}/{FINDINGS}"

    def _recover(self, device: str) -> None:
        """This worker serves many trials. After a device-side assert it is useless, so it ends and is replaced."""
        if not device.startswith("cuda") or not torch.cuda.is_initialized():
            return
        try:
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()
        except RuntimeError as error:
            if not self.in_process:
                print(brief(error, 150), file=sys.stderr, flush=True)
                os._exit(1)

    def open_reference(self, folder: Path) -> Handle:
        def opener() -> tuple[Callable[..., Any], Interface]:
            source = self._module_source()
            module = source.module_on(torch.device(self._home))

            def call(*args: Any, **kwargs: Any) -> Any:
                with tf32(False):
                    return call_without_gradients(module, (), args, kwargs)

            return call, source.interface

        return self._handle(opener)

    def open_as_today(self, folder: Path) -> Handle:
        def opener() -> tuple[Callable[..., Any], Interface]:
            source = self._module_source()
            module = source.module_on(torch.device(self._extra["device"]))
            return lambda *args, **kwargs: call_without_gradients(module, (), args, kwargs), source.interface

        if self._extra["device"] != self._home:  # the copies there and back are part of the baseline too
            routes = [Route(self.baseline, self.source_model)]
            return self.open_plan(Plan(folder, self.signature, routes, KIND, extra=self._extra), DeviceRequest())
        return self._handle(opener)

    def open_plan(self, plan: Plan, request: DeviceRequest) -> Handle:
        first = plan.routes[0].recipe
        device = first.options["device"] if first.backend == pytorch.NAME else self._home
        if first.backend == pytorch.NAME and not is_plain_eager(first) and not self.in_process:
            devices.limit_memory(device, self._memory)
        details: dict[str, Any] = {}
        routers: list[ModuleRouter] = []

        def opener() -> tuple[Callable[..., Any], Interface]:
            self._take_callers_settings()
            router = ModuleRouter(plan, request, self._live)
            # Only PyTorch's recipes need the module's own classes, and unpickling those can take seconds.
            stored = Interface.from_json(self._extra["interface"], [], Access(trusted=True))
            interface = router.module_source.interface if first.backend == pytorch.NAME else stored
            model = TunedModule(router, interface)
            details.update(router.start().details)
            routers[:] = [router]
            return model, interface

        return replace(self._handle(opener), details=details, calls_handed_on=lambda: sum(routers[0].calls[1:]))

    def _handle(self, opener: Callable[[], tuple[Callable[..., Any], Interface]]) -> Handle:
        """Every contestant gets tensors on the caller's device, and is timed until its results are there."""
        function, interface = opener()
        home = torch.device(self._home)

        def arguments(feed: Feed) -> Any:
            tensors = [to_tensor(feed[name]).clone() for name in self.signature.input_names]
            return interface.arguments.unflatten(interface.place(tensors, home))

        def outputs(feed: Feed) -> list[Any]:
            args, kwargs = arguments(feed)
            fresh = opener()[0] if self._stateful else function  # each answer is then the module's first
            with random_state_kept():
                return [to_array(tensor).copy() for tensor in interface.flatten_result(fresh(*args, **kwargs))]

        def call(feed: Feed) -> Call:
            args, kwargs = arguments(feed)
            if self._home == "cpu":  # results that reach the CPU have been waited for
                return (partial(function, **kwargs) if kwargs else function), args

            def synchronized() -> None:
                function(*args, **kwargs)
                devices.synchronize(self._home)

            return synchronized, ()

        return Handle(outputs, call)

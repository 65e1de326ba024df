"""A PyTorch module as a search sees it. That is pickled to workers, and the module itself follows by file."""

import contextlib
import functools
import logging
import math
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from hotlap.backends import onnxruntime
from hotlap.backends.interface import Scene
from hotlap.backends.providers.backend import require
from hotlap.backends.pytorch import devices, fp8
from hotlap.backends.pytorch.options import Bucket, Options, is_plain_eager, options_if_torch
from hotlap.backends.pytorch.proposals import Traits
from hotlap.backends.recipe import Recipe
from hotlap.backends.registry import backend_of
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError, brief
from hotlap.executors.candidate import Candidate
from hotlap.executors.executor import InProcessExecutor
from hotlap.executors.warm import WarmExecutor
from hotlap.hardware.cpu import cpu_info
from hotlap.measure.drop import require_labels
from hotlap.measure.timing import Call
from hotlap.model.labels import Labels
from hotlap.model.pytorch import serialize
from hotlap.model.pytorch.examples import floating_dtype
from hotlap.model.pytorch.inputs import Inputs, read_inputs
from hotlap.model.pytorch.interface import Interface
from hotlap.model.pytorch.isolation import private_copy, random_state_kept, tf32
from hotlap.model.pytorch.loading import Opened
from hotlap.model.pytorch.stored_trees import Access
from hotlap.model.pytorch.tensors import to_array, to_tensor
from hotlap.model.pytorch.trees import Mismatch
from hotlap.model.samples import Samples, feed_digest
from hotlap.model.signature import Feed
from hotlap.plans.carried_code import record_classes
from hotlap.plans.model import Model
from hotlap.plans.module.eager import KIND, ONNX_FILE, EagerModule, Live, without_module
from hotlap.plans.module.model import TunedModule, call_without_gradients
from hotlap.plans.module.opening import as_it_is
from hotlap.plans.plan import Plan
from hotlap.plans.route import Route
from hotlap.plans.router import Router
from hotlap.sources.module.staging import ExportedModule, stage
from hotlap.sources.request import DEFAULT_TOLERANCE, Progress, Request
from hotlap.sources.source import InputRequest
from hotlap.sources.staged import SOURCE_FOLDER, StagedSource
from hotlap.system.files import link_or_copy, replacing_folder

if TYPE_CHECKING:
    from hotlap.rewrites.rewriter import Rewriter

_UNPACK_SECONDS = 300
_NO_ONNX = Recipe("onnx recipes", onnxruntime.NAME, promise=100)  # its trial gives the reason why there are none
_BEYOND_THE_CPU = 15  # times eager mode; no recipe for the CPU has come near it
log = logging.getLogger("hotlap")
_EXPORT_SHARE = 0.6  # of the budget: with less left, no recipe of the export could be tried and confirmed
_ALWAYS_EXPORTED_BYTES = 1 << 20  # that takes seconds, and without an export the plan cannot run by itself
_BASELINE_SECONDS = 8
_MOST_BUCKETS = 8
_LEAST_BUCKET_SHARE = 0.05


@contextlib.contextmanager
def stage_module(
    opened: Opened, inputs: InputRequest, request: Request, progress: Progress, started: float
) -> Iterator[tuple[StagedSource, Samples]]:
    progress.stage("Exporting the module")
    given = read_inputs(
        opened,
        inputs.samples,
        shapes=inputs.shapes,
        batch=inputs.batch,
        to_inputs=inputs.to_inputs,
        most=inputs.most_to_tune_on,
        labels=inputs.labels,
    )
    require_labels(request.max_drop, [*map(len, given.labels.by_call)] if given.labels else None)
    budget = request.budget or math.inf
    ready_by = started + max(_EXPORT_SHARE * budget, budget - _BASELINE_SECONDS)
    workers = WarmExecutor(request.goal != "memory", ready_by, [__name__])
    with (
        tempfile.TemporaryDirectory(prefix="hotlap-", ignore_cleanup_errors=True) as private,
        contextlib.closing(workers),
    ):
        is_small = sum(weight.nbytes for weight in opened.module.parameters()) <= _ALWAYS_EXPORTED_BYTES
        deadline = math.inf if is_small else started + _EXPORT_SHARE * budget
        exported = stage(
            opened, given.calls, request.device, partial(workers.warm_up, opened.module), deadline=deadline
        )
        if not exported.gpu:
            require(request.device.choice)
        for notice in opened.notices:
            log.warning(notice)
        names = exported.signature.input_names
        feeds = [dict(zip(names, map(to_array, tensors), strict=True)) for tensors in exported.profile.inputs]
        source = StagedModule(exported, Path(private) / "module", request, workers)
        yield source, Samples(feeds, given.layout, list(given.notes), _labels_of(feeds, given, exported))
    if source.in_process and not source.is_late:
        log.warning("%s cannot be sent to another process, so it was tuned in this one.", exported.name)


def _labels_of(feeds: list[Feed], given: Inputs, exported: ExportedModule) -> Labels | None:
    """The calls that the export does not cover are gone, so those that are left find their labels by content."""
    if not given.labels:
        return None
    known: dict[str, list[Any]] = {}
    for call, labels in zip(given.calls, given.labels.by_call, strict=True):
        with contextlib.suppress(Mismatch):
            arrays = map(to_array, exported.profile.interface.arguments.flatten(*call))
            known.setdefault(feed_digest(dict(zip(feeds[0], arrays, strict=True))), labels)
    return Labels([known[feed_digest(feed)] for feed in feeds], given.labels.classes or _classes(exported.live.module))


def _classes(module: torch.nn.Module) -> list[str]:
    """As a Hugging Face model names them."""
    names = getattr(getattr(module, "config", None), "id2label", None)
    is_whole = isinstance(names, dict) and names.keys() == set(range(len(names)))
    return [str(names[at]) for at in range(len(names))] if names and is_whole else []


class StagedModule(StagedSource):
    """Its export gets every ONNX recipe, and the module itself gets PyTorch's."""

    kind = KIND

    def __init__(self, exported: ExportedModule, parcel: Path, request: Request, workers: WarmExecutor) -> None:
        """`parcel` is a private path, by which the module follows to workers."""
        super().__init__(workers)
        self._exported, self._workers, self.parcel, self.in_process = exported, workers, parcel, False
        self.name, self.digest, self.signature = exported.name, exported.digest, exported.signature
        self.source_model, self.plan_extra = exported.source_model, exported.plan_extra()
        self.home, self.stateful = str(exported.profile.device), exported.profile.stateful
        self.threads, self.memory = torch.get_num_threads(), request.device.choice.memory
        self.baseline = Options(exported.device).recipe()
        self.last_resort = Options(exported.device, "fp32").recipe(promise=0)
        self.baseline_is_reference = self.home == exported.device == "cpu" and not self.stateful
        self.module_traits = _traits(exported, request)
        # A compiled or recorded call would run it more often than the caller does, and on copies.
        only_eager = self.stateful or exported.profile.writes_inputs
        self.forms = () if only_eager else ("module", "onnx") if exported.onnx else ("module",)
        if "onnx" in self.forms and exported.device == "cpu" and request.device.allows_cpu:
            self.ready = [onnxruntime.BASELINE]
        if exported.onnx:
            self.table_sizes = exported.onnx.facts.table_sizes
            self.output_kinds = dict.fromkeys(exported.onnx.facts.from_floats, "derived")
        self.output_kinds.update(dict.fromkeys(exported.profile.random_outputs, "unverifiable"))

    # In the caller's process

    def put_in(self, folder: Path) -> list[str]:
        exported = self._exported

        def link_from(origin: Path) -> None:
            with replacing_folder(folder / SOURCE_FOLDER) as scratch:
                for name in exported.files:
                    # ONNX's readers refuse external weights that have a second link.
                    place = link_or_copy if name.endswith((".onnx", ".pt2")) else shutil.copyfile
                    place(origin / name, scratch / Path(name).name)

        exported.held.use(exported.folder, list(exported.files), link_from)
        notes = [*exported.notes, *([f"No ONNX recipe was tried. {exported.no_onnx}"] if exported.no_onnx else [])]
        try:
            self._workers.warm_up(exported.live.module, exported.device)
            self.is_late = not self._workers.come_in_time()
            if not self.is_late:
                serialize.pack(exported.live, self.parcel)
                sample = dict(zip(self.signature.input_names, map(to_array, exported.profile.inputs[0]), strict=True))
                self._workers.start(self._rehearse, sample, timeout=_UNPACK_SECONDS, for_the_source=True).close()
                return notes
        except Exception as error:
            notes.append(
                f"The module cannot be sent to another process ({brief(error, 120)}), so it was tuned in this one, "
                "with no time limit on a trial and no shelter from a crash."
            )
        self._workers.close()
        # Here torch's switches are the caller's, and may let eager mode round.
        self.in_process, self.executor, self.baseline_is_reference = True, InProcessExecutor(), False
        return notes

    def propose(self, scene: Scene) -> list[Recipe]:
        recipes = super().propose(scene)
        if self.plan_extra["device"] != "cpu":  # a module on a GPU stays there, as its caller's tensors do
            return [recipe for recipe in recipes if recipe.device != "cpu" or backend_of(recipe).takes == "module"]
        return [*recipes, _NO_ONNX] if self.forms and self._exported.no_onnx else [*recipes, *self.ready]

    def refusal(self, recipe: Recipe, scene: Scene) -> str | None:
        if recipe == _NO_ONNX:
            raise DeviceError(self._exported.no_onnx)
        if reason := super().refusal(recipe, scene):
            return reason
        on_the_cpu = recipe.device == self.baseline.device == "cpu"
        far_ahead = any(best.device != "cpu" and speed > _BEYOND_THE_CPU for best, speed in scene.passed[:1])
        return "the GPU is too far ahead" if scene.goal == "latency" and on_the_cpu and far_ahead else None

    def finished(self, plan: Plan, failure: Callable[[Route], str | None]) -> tuple[Plan, list[str]]:
        """The export answers where the module is not at hand, and has been checked on only a few samples."""
        notes = []
        if ONNX_FILE in plan.extra["stand_ins"] and (fault := failure(Route(onnxruntime.BASELINE, ONNX_FILE))):
            extra = {**plan.extra, "stand_ins": [file for file in plan.extra["stand_ins"] if file != ONNX_FILE]}
            record_classes(extra)
            plan, notes = replace(plan, extra=extra), [f"The ONNX export cannot stand in for the module: {fault}."]
        return plan, [*notes, *filter(None, [without_module(plan)])]

    def open_tuned(self, plan: Plan, request: DeviceRequest) -> Model:
        return as_it_is(plan, request, self._exported.live)

    # In a worker

    def _live(self) -> Live:
        if self.in_process:
            return self._exported.live._replace(module=private_copy(self._exported.live.module))
        return serialize.unpack(self.parcel)

    def module(self) -> EagerModule:
        self._take_callers_settings()
        return EagerModule(Plan(Path(), self.signature, [], KIND, extra=self.plan_extra), self._live)

    def _take_callers_settings(self) -> None:
        if not self.in_process and torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)

    def _rehearse(self, feed: Feed) -> None:
        self.open_reference(Path()).answer(feed)

    def prepare(self, recipe: Recipe, rewriter: "Rewriter") -> tuple[str, dict[str, Any]]:
        try:
            return super().prepare(recipe, rewriter)
        finally:
            try:
                devices.recover(options.device if (options := options_if_torch(recipe)) else "cpu")
            except RuntimeError as error:
                if not self.in_process:  # this worker serves many trials, so it ends and is replaced
                    print(brief(error, 150), file=sys.stderr, flush=True)
                    os._exit(1)

    def open_reference(self, folder: Path) -> Candidate:
        def opener() -> tuple[Callable[..., Any], Interface]:
            source = self.module()
            module = source.module_on(torch.device(self.home))

            def call(*args: Any, **kwargs: Any) -> Any:
                with tf32(False):
                    return call_without_gradients(module, (), args, kwargs)

            return call, source.interface

        return self._candidate(opener)

    def open_as_today(self, folder: Path) -> Candidate:
        def opener() -> tuple[Callable[..., Any], Interface]:
            source = self.module()
            module = source.module_on(torch.device(self.home))
            return lambda *args, **kwargs: call_without_gradients(module, (), args, kwargs), source.interface

        # On another device, the copies there and back are part of the baseline too.
        return self._candidate(opener) if self.plan_extra["device"] == self.home else super().open_as_today(folder)

    def open_routes(self, plan: Plan, request: DeviceRequest) -> Model:
        return as_it_is(plan, request)

    def open_plan(self, plan: Plan, request: DeviceRequest) -> Candidate:
        options = options_if_torch(first := plan.routes[0].recipe)
        if options and not is_plain_eager(first) and not self.in_process:
            devices.limit_memory(options.device, self.memory)
        routers: list[Router] = []

        def opener() -> tuple[Callable[..., Any], Interface]:
            self._take_callers_settings()
            # Only PyTorch's recipes need the module's own classes, and unpickling those can take seconds.
            live = functools.cache(self._live)
            stored = self.plan_extra["interface"]
            interface = live().interface if options else Interface.from_json(stored, [], Access(trusted=True))
            model = TunedModule(plan, request, interface, live)
            routers[:] = [model._router]
            return model, interface

        candidate = self._candidate(opener)
        candidate.details, candidate.calls_handed_on = routers[0].start().details, lambda: routers[0].calls_handed_on()
        return candidate

    def _candidate(self, opener: Callable[[], tuple[Callable[..., Any], Interface]]) -> Candidate:
        """Every candidate gets tensors on the caller's device, and is timed until its results are there."""
        function, interface = opener()
        home = torch.device(self.home)

        def arguments(feed: Feed) -> Any:
            tensors = [to_tensor(feed[name]).clone() for name in self.signature.input_names]
            return interface.arguments.unflatten(interface.place(tensors, home))

        def outputs(feed: Feed) -> list[Any]:
            args, kwargs = arguments(feed)
            fresh = opener()[0] if self.stateful else function  # each answer is then the module's first
            with random_state_kept():
                return [to_array(tensor).copy() for tensor in interface.flatten_result(fresh(*args, **kwargs))]

        def call(feed: Feed) -> Call:
            args, kwargs = arguments(feed)
            if self.home == "cpu":  # results that reach the CPU have been waited for
                return (partial(function, **kwargs) if kwargs else function), args

            def synchronized() -> None:
                function(*args, **kwargs)
                devices.synchronize(self.home)

            return synchronized, ()

        return Candidate(outputs, call)


def _traits(exported: ExportedModule, request: Request) -> list[Traits]:
    profile, layers = exported.profile, list(exported.live.module.modules())
    interface, tolerance = profile.interface, DEFAULT_TOLERANCE if request.tolerance is None else request.tolerance
    shared = Traits(
        device="cpu",
        buckets=_buckets(exported),
        may_lose_precision=not profile.random_outputs,
        tolerance=1.0 if request.metric or request.only_drop_counts else tolerance,
        float32=floating_dtype(exported.live.module) in (None, torch.float32),
        has_conv=any(isinstance(layer, torch.nn.Conv2d) for layer in layers),
        has_wide_linear=any(map(fp8.suits_fp8, layers)),
        has_recurrence=any(isinstance(layer, torch.nn.RNNBase) for layer in layers),
        traceable=bool(exported.stand_ins),
        replayable=not profile.random_outputs and not any(port.on_host for port in interface.inputs),
    )
    traits = []
    if exported.device == "cpu" and request.device.allows_cpu:
        traits.append(replace(shared, native_bf16="bf16" in cpu_info().half_precisions))
    if exported.gpu:
        traits.append(replace(shared, device=exported.gpu, **devices.abilities(exported.gpu)))
    return traits


def _buckets(exported: ExportedModule) -> list[Bucket]:
    """The shapes worth a compilation or a graph of their own; none unless they cover most calls."""
    counts = Counter(tuple(tuple(tensor.shape) for tensor in tensors) for tensors in exported.profile.inputs)
    common = [pair for pair in counts.most_common(_MOST_BUCKETS) if pair[1] >= _LEAST_BUCKET_SHARE * counts.total()]
    if sum(count for _, count in common) < counts.total() / 2:
        return []
    return [[list(shape) for shape in shapes] for shapes, _ in common]

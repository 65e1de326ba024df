"""`hotlap.tune` for a PyTorch module."""

import contextlib
import logging
import math
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from hotlap.backends.providers.backend import require
from hotlap.backends.pytorch import devices, fp8
from hotlap.backends.pytorch.options import Bucket
from hotlap.backends.pytorch.proposals import Traits
from hotlap.backends.request import DeviceRequest
from hotlap.executors.warm import Spares
from hotlap.hardware.cpu import cpu_info
from hotlap.model.pytorch.examples import floating_dtype
from hotlap.model.pytorch.inputs import read_inputs
from hotlap.model.pytorch.loading import open_module
from hotlap.model.pytorch.tensors import to_array
from hotlap.model.samples import Samples
from hotlap.plans.model import Model
from hotlap.plans.module.eager import Live, without_module
from hotlap.plans.module.opening import as_it_is
from hotlap.search.request import DEFAULT_TOLERANCE, Request
from hotlap.search.run import Tuned, search
from hotlap.search.state import Progress
from hotlap.sources.module.staged import StagedModule
from hotlap.sources.module.staging import ExportedModule, stage
from hotlap.system.settings import StrPath

log = logging.getLogger("hotlap")

_EXPORT_SHARE = 0.6  # of the budget: with less left, no recipe of the export could be tried and confirmed
_ALWAYS_EXPORTED_BYTES = 1 << 20  # that takes seconds, and without an export the plan cannot run by itself
_BASELINE_SECONDS = 8
_MOST_BUCKETS = 8
_LEAST_BUCKET_SHARE = 0.05


@dataclass(frozen=True)
class TunedWithModule(Tuned):
    live: Live

    def open(self, request: DeviceRequest) -> Model:
        return as_it_is(self.plan, request, self.live)


def tune_module(
    model: Any,
    samples: Any,
    request: Request,
    progress: Progress,
    started: float,
    to_inputs: Callable[[Any], Any] | None = None,
    weights: StrPath | None = None,
    allow_pickle: bool = False,
) -> TunedWithModule:
    progress.stage("Reading the module")
    opened = open_module(model, weights, allow_pickle)
    progress.stage("Exporting the module")
    inputs = read_inputs(opened, samples, shapes=request.shapes, batch=request.batch, to_inputs=to_inputs)
    scratch = tempfile.TemporaryDirectory(prefix="hotlap-", ignore_cleanup_errors=True)
    budget = request.budget or math.inf
    spares = Spares(request.goal != "memory", started + max(_EXPORT_SHARE * budget, budget - _BASELINE_SECONDS))
    with scratch as private, contextlib.closing(spares):
        is_small = sum(weight.nbytes for weight in opened.module.parameters()) <= _ALWAYS_EXPORTED_BYTES
        deadline = math.inf if is_small else started + _EXPORT_SHARE * budget
        staged = stage(opened, inputs.calls, request.device, partial(spares.start, opened.module), deadline=deadline)
        if not staged.gpu:
            require(request.device.choice)
        for notice in opened.notices:
            log.warning(notice)
        names = staged.signature.input_names
        feeds = [dict(zip(names, map(to_array, tensors), strict=True)) for tensors in staged.cache.inputs]
        source = StagedModule(staged, _traits(staged, request), Path(private) / "module", request, spares)
        tuned = search(source, Samples(feeds, inputs.layout, list(inputs.notes)), request, progress, started)
    if source.in_process and not source.is_late:
        log.warning("%s cannot be sent to another process, so it was tuned in this one.", staged.name)
    plan = tuned.plan
    if note := without_module(plan):
        plan = replace(plan, report={**plan.report, "notes": [*plan.report["notes"], note]})
    return TunedWithModule(plan, tuned.cached, staged.live)


def _traits(staged: ExportedModule, request: Request) -> list[Traits]:
    cache, layers = staged.cache, list(staged.live.module.modules())
    interface = cache.interface
    shared = Traits(
        device="cpu",
        buckets=_buckets(staged),
        may_lose_precision=not cache.random_outputs,
        tolerance=1.0 if request.metric else DEFAULT_TOLERANCE if request.tolerance is None else request.tolerance,
        float32=floating_dtype(staged.live.module) in (None, torch.float32),
        has_conv=any(isinstance(layer, torch.nn.Conv2d) for layer in layers),
        has_wide_linear=any(map(fp8.suits_fp8, layers)),
        has_recurrence=any(isinstance(layer, torch.nn.RNNBase) for layer in layers),
        traceable=bool(staged.stand_ins),
        replayable=not cache.random_outputs and not any(port.on_host for port in interface.inputs),
    )
    traits = []
    if staged.device == "cpu" and request.device.allows_cpu:
        traits.append(replace(shared, native_bf16="bf16" in cpu_info().half_precisions))
    if staged.gpu:
        traits.append(replace(shared, device=staged.gpu, **devices.abilities(staged.gpu)))
    return traits


def _buckets(staged: ExportedModule) -> list[Bucket]:
    """The shapes worth a compilation or a graph of their own; none unless they cover most calls."""
    counts = Counter(tuple(tuple(tensor.shape) for tensor in tensors) for tensors in staged.cache.inputs)
    common = [pair for pair in counts.most_common(_MOST_BUCKETS) if pair[1] >= _LEAST_BUCKET_SHARE * counts.total()]
    if sum(count for _, count in common) < counts.total() / 2:
        return []
    return [[list(shape) for shape in shapes] for shapes, _ in common]

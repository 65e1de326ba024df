"""`tune` on a target: the reference is made here, the search runs there, and the plan comes back."""

import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotlap.api.tune import samples_for
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError, InputError
from hotlap.model.onnx_file import OnnxFile, read_onnx
from hotlap.model.pytorch import is_module
from hotlap.model.samples import Samples, feed_digest
from hotlap.model.signature import Feed
from hotlap.plans.carried_code import record_as_own
from hotlap.plans.plan import is_plan, read_plan
from hotlap.remote.job import RUNTIME, Answer, Job, perform
from hotlap.remote.reference import HostReferenced
from hotlap.remote.returned import TunedElsewhere
from hotlap.remote.shipping import add_model
from hotlap.remote.target import Remote
from hotlap.remote.wire import read_values, write_values
from hotlap.remote.workspace import open_workspace
from hotlap.search.request import Request
from hotlap.search.run import run_reference, search
from hotlap.search.state import Progress
from hotlap.search.trial_cache import TrialCache
from hotlap.sources.staged import SOURCE_FOLDER, StagedOnnx
from hotlap.system.files import file_digest, json_digest
from hotlap.system.settings import StrPath

if TYPE_CHECKING:
    from hotlap.remote.modules import ProfiledModule

_EVIDENCE = "evidence.bin"
_LONGEST_DEFAULT_BUDGET = 3600.0


@dataclass(frozen=True)
class Given:
    """A model and its samples, as the user gave them."""

    model: Any
    samples: Any = None
    to_inputs: Callable[[Any], Any] | None = None
    weights: StrPath | None = None
    allow_pickle: bool = False

    def module_keywords(self, request: Request) -> dict[str, Any]:
        inputs = {"shapes": request.shapes, "batch": request.batch, "to_inputs": self.to_inputs}
        # The search checks the samples itself.
        return {"weights": self.weights, "allow_pickle": self.allow_pickle, "seconds": 1.0, **inputs}


@dataclass(frozen=True)
class Prepared:
    job: Job
    source: OnnxFile
    entry: TrialCache
    """This machine's cache entry, which keeps the plans that come back."""
    module: "ProfiledModule | None"

    def collect(self, answer: Answer, where: dict[str, str]) -> TunedElsewhere:
        """Check the plan that came back and keep it. `where` joins its report."""
        folder = answer.folder / "plan"
        self.source.copy_to(folder / SOURCE_FOLDER)
        with self.entry.locked(lambda: None):
            try:
                plan = read_plan(folder)
                if self.module:
                    finite = list(self.module.profile.finite_inputs)
                    plan = replace(plan, extra={"interface": self.module.covered_shapes, "finite_inputs": finite})
                name = f"tolerance-{plan.report['tolerance']!r}-{json_digest([where, plan.machine])[:8]}.lap"
                plan = replace(plan, report={**plan.report, **where}).copy_to(self.entry.folder / name)
                record_as_own(plan, only=self.job.files.values())  # what the target made is not the user's own
            except InputError as error:
                raise DeviceError(f"The plan from {where['target']} arrived damaged. Try again.") from error
        return TunedElsewhere(plan, answer.document["cached"], self.module.profile if self.module else None)


def tune_remotely(given: Given, request: Request, remote: Remote, progress: Progress) -> TunedElsewhere:
    if remote.runner:
        from hotlap.remote.lowering_race import race_lowerings

        return race_lowerings(given, request, remote, progress)
    if remote.scheme == "ray":
        from hotlap.remote.ray.fleet import tune_on_one_kind

        return tune_on_one_kind(given, request, remote, progress)
    check_given(given, request)
    # The connection comes first: the reference can take a while, and a wrong address should not.
    with open_workspace(remote) as workspace:
        prepared = prepare(given, request, remote, progress, workspace.scratch)
        progress.stage(f"Starting on {workspace.address}")
        return prepared.collect(perform(prepared.job, workspace, remote, progress), {"target": workspace.address})


def check_given(given: Given, request: Request) -> None:
    if callable(request.metric):
        raise InputError("A metric function cannot go to a remote target. Use 'top1', 'cosine' or the default.")
    request.device.choice  # noqa: B018 - it checks the device's name
    if is_module(given.model):
        return
    if given.weights is not None:
        raise InputError("A weights file is for a PyTorch module. An ONNX model names its own.")
    if not isinstance(given.model, str | os.PathLike):
        kind = type(given.model).__name__
        raise InputError(f"A model is a torch.nn.Module, an ONNX path or an hf:// address, not a {kind}.")
    if is_plan(Path(given.model)):
        raise InputError(f"{given.model} is already a plan. Tune the model that it was made from.")


def prepare(given: Given, request: Request, remote: Remote, progress: Progress, scratch: Path) -> Prepared:
    """The job, with this machine's reference outputs in it."""
    progress.stage("Reading the model")
    started, module = time.monotonic(), None
    if is_module(given.model):
        from hotlap.remote.modules import export_for_target

        exported = export_for_target(given.model, given.samples, scratch, **given.module_keywords(request))
        source, module, samples = read_onnx(exported.path), exported.module, exported.module.samples
    else:
        source = read_onnx(given.model)
        samples = samples_for(source.signature, source.facts.table_sizes, given.samples, request, given.to_inputs)
    job = Job("tune", packages=(*RUNTIME, "sympy"), seconds=3600 + 2 * (request.budget or _LONGEST_DEFAULT_BUDGET))
    asked = {key: getattr(request, key) for key in ("tolerance", "goal", "batch", "budget", "metric")}
    job.arguments = {key: value.item() if hasattr(value, "item") else value for key, value in asked.items()}
    job.arguments["model"] = add_model(
        job, source.path if module else given.model, called=module.name if module else None
    )
    job.add_device(request.device)

    subject = StagedOnnx(source)
    if module:
        subject.in_process, subject.open_reference = True, module.open_eager  # type: ignore[method-assign,assignment]
    subject.digest = json_digest([source.digest, str(remote), job.arguments["request"]])
    digests = [feed_digest(feed) for feed in samples.feeds]
    on_cpu = replace(request, device=DeviceRequest("cpu", cache_dir=request.device.cache_dir))
    entry = TrialCache(subject, digests, samples.layout == "generated", on_cpu)
    with entry.locked(lambda: progress.stage("Waiting for another tune of this model")):
        try:
            subject.stage(entry.folder, on_cpu.device)
            split = run_reference(subject, samples, digests, entry, on_cpu, progress)
        finally:
            shutil.rmtree(entry.folder / SOURCE_FOLDER, ignore_errors=True)
    every = split.searchable + split.held_out
    job.files[_EVIDENCE] = scratch / _EVIDENCE
    write_values(scratch / _EVIDENCE, _shipped(samples, digests, every.feeds, every.reference, split.kinds))
    job.arguments["spent"] = time.monotonic() - started
    return Prepared(job, source, entry, module)


def _shipped(samples: Samples, digests: list[str], feeds: list[Feed], reference: Any, kinds: Any) -> dict[str, Any]:
    """Only the samples that have a reference, each once, and the calls in which they occur."""
    position = {feed_digest(feed): index for index, feed in enumerate(feeds)}
    notes, distinct = list(samples.notes), len(set(digests))
    if len(feeds) < distinct:
        notes.append(f"Sent {len(feeds):,} of the {distinct:,} distinct samples to the target, picked at random.")
    calls = [position[digest] for digest in digests if digest in position]
    facts = {"layout": samples.layout, "notes": notes, "kinds": kinds}
    return {"feeds": feeds, "reference": reference, "calls": calls, **facts}


def on_target(model: str, request: dict[str, Any], spent: float, **asked: Any) -> dict[str, Any]:
    """`spent` is the host's part of the budget, in seconds."""
    from hotlap.api.agent import OUT, emit
    from hotlap.backends.providers.backend import require
    from hotlap.hardware.power import power_mode

    class Relayed(Progress):
        def stage(self, message: str) -> None:
            emit("stage", message)

        def budget(self, seconds: float) -> None:
            emit("budget", seconds)

        def trial(self, trial: dict[str, Any]) -> None:
            emit("trial", trial)

    started, where, path = time.monotonic() - spent, DeviceRequest(**request), Path(_EVIDENCE).absolute()
    require(where.choice)
    shipped = read_values(path)
    subject = HostReferenced(read_onnx(model), path, file_digest(path), shipped["kinds"])
    samples = Samples([shipped["feeds"][index] for index in shipped["calls"]], shipped["layout"], shipped["notes"])
    with power_mode(where.pmode):
        tuned = search(subject, samples, Request(**asked, device=where), Relayed(), started)
    tuned.plan.copy_to(OUT / "plan")
    shutil.rmtree(OUT / "plan" / SOURCE_FOLDER)  # the host has it
    return {"cached": tuned.cached}

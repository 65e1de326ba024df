"""`tune` on a target: the reference is made here, the search runs there, and the plan comes back."""

import shutil
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError, InputError
from hotlap.executors.executor import InProcessExecutor
from hotlap.model.onnx_file import OnnxFile
from hotlap.model.raw.preprocessing import Preprocessing
from hotlap.model.samples import Samples, feed_digest
from hotlap.model.signature import Feed
from hotlap.plans.carried_code import record_as_own
from hotlap.plans.plan import Plan, read_plan
from hotlap.remote.job import REFERENCE, RUNTIME, Answer, Job, perform
from hotlap.remote.returned import ReturnedModel
from hotlap.remote.shipping import add_model
from hotlap.remote.target import Remote
from hotlap.remote.wire import write_values
from hotlap.remote.workspace import open_workspace
from hotlap.search.run import Tuned, run_reference
from hotlap.search.trial_cache import TrialCache
from hotlap.sources.onnx import OnnxSource
from hotlap.sources.request import Progress, Request
from hotlap.sources.source import InputRequest, Source
from hotlap.sources.staged import SOURCE_FOLDER, StagedOnnx
from hotlap.system.files import json_digest

if TYPE_CHECKING:
    from hotlap.sources.module.portable import ProfiledModule

_LONGEST_DEFAULT_BUDGET = 3600.0


def tuned_elsewhere(plan: Plan, cached: bool, module: "ProfiledModule | None") -> Tuned:
    if module is None:
        return Tuned(plan, cached, ReturnedModel)
    from hotlap.remote.returned_module import ReturnedModule

    return Tuned(plan, cached, partial(ReturnedModule, profile=module.profile))


@dataclass(frozen=True)
class Prepared:
    job: Job
    graph: OnnxFile
    entry: TrialCache
    """This machine's cache entry, which keeps the plans that come back."""
    module: "ProfiledModule | None"
    preprocessing: Preprocessing | None
    """It stays here, and joins the plan that comes back."""

    def collect(self, answer: Answer, where: dict[str, str]) -> Tuned:
        """Check the plan that came back and keep it. `where` joins its report."""
        folder = answer.folder / "plan"
        self.graph.copy_to(folder / SOURCE_FOLDER)
        with self.entry.locked(lambda: None):
            try:
                plan = read_plan(folder)
                if self.module:
                    finite = list(self.module.profile.finite_inputs)
                    plan = replace(plan, extra={"interface": self.module.covered_shapes, "finite_inputs": finite})
                name = f"tolerance-{plan.report['tolerance']!r}-{json_digest([where, plan.machine])[:8]}.lap"
                plan = replace(plan, report={**plan.report, **where}, attached=self.preprocessing)
                plan = plan.copy_to(self.entry.folder / name)
                record_as_own(plan, only=self.job.files.values())  # what the target made is not the user's own
            except InputError as error:
                raise DeviceError(f"The plan from {where['target']} arrived damaged. Try again.") from error
        return tuned_elsewhere(plan, answer.document["cached"], self.module)


def tune_on_target(source: Source, inputs: InputRequest, request: Request, remote: Remote, progress: Progress) -> Tuned:
    check_request(request)
    # The connection comes first: the reference can take a while, and a wrong address should not.
    with open_workspace(remote) as workspace:
        prepared = prepare(source, inputs, request, remote, progress, workspace.scratch)
        progress.stage(f"Starting on {workspace.address}")
        return prepared.collect(perform(prepared.job, workspace, remote, progress), {"target": workspace.address})


def check_request(request: Request) -> None:
    if callable(request.metric):
        raise InputError("A metric function cannot go to a remote target. Use 'top1', 'cosine' or the default.")
    request.device.choice  # noqa: B018 - it checks the device's name


def prepare(
    source: Source, inputs: InputRequest, request: Request, remote: Remote, progress: Progress, scratch: Path
) -> Prepared:
    """The job, with this machine's reference outputs in it."""
    started = time.monotonic()
    sent, module = source.portable(inputs, scratch, seconds=1.0)  # the search checks the samples itself
    assert isinstance(sent, OnnxSource)
    samples = module.samples if module else sent.calls_to_tune_on(inputs)
    job = Job("tune", packages=(*RUNTIME, "sympy"), seconds=3600 + 2 * (request.budget or _LONGEST_DEFAULT_BUDGET))
    asked = {key: getattr(request, key) for key in ("tolerance", "goal", "batch", "budget", "metric", "without")}
    job.arguments = {key: value.item() if hasattr(value, "item") else value for key, value in asked.items()}
    job.arguments["model"] = add_model(job, sent, module.name if module else source.name)
    job.add_device(request.device)

    staged = StagedOnnx(sent.graph)
    staged.keep(sent.preprocessing_for(samples))
    if module:
        staged.executor, staged.open_reference = InProcessExecutor(), module.open_eager  # type: ignore[method-assign]
    staged.digest = json_digest([staged.digest, str(remote), job.arguments["request"]])
    digests = [feed_digest(feed) for feed in samples.feeds]
    on_cpu = replace(request, device=DeviceRequest("cpu", cache_dir=request.device.cache_dir))
    entry = TrialCache(staged, digests, samples.layout == "generated", on_cpu)
    with entry.locked(lambda: progress.stage("Waiting for another tune of this model")):
        try:
            staged.put_in(entry.folder)
            split, loop = run_reference(staged, samples, digests, entry, on_cpu, progress)
        finally:
            shutil.rmtree(entry.folder / SOURCE_FOLDER, ignore_errors=True)
    every = split.searchable + split.held_out
    job.files[REFERENCE] = scratch / REFERENCE
    shipped = _shipped(samples, digests, every.feeds, every.reference, split.kinds, whole=bool(loop))
    write_values(scratch / REFERENCE, shipped)
    job.arguments["state"] = loop.state.links if loop else {}
    job.arguments["spent"] = time.monotonic() - started
    return Prepared(job, sent.graph, entry, module, staged.preprocessing)


def _shipped(
    samples: Samples, digests: list[str], feeds: list[Feed], reference: Any, kinds: Any, *, whole: bool
) -> dict[str, Any]:
    """The samples that have a reference, each once, and the calls in which they occur. Streams must be `whole`."""
    position, feeds = {feed_digest(feed): index for index, feed in enumerate(feeds)}, list(feeds)
    notes, distinct = list(samples.notes), len(set(digests))
    for digest, feed in zip(digests, samples.feeds, strict=True) if whole else ():
        if position.setdefault(digest, len(feeds)) == len(feeds):
            feeds.append(feed)
    if len(feeds) < distinct:
        notes.append(f"Sent {len(feeds):,} of the {distinct:,} distinct samples to the target, picked at random.")
    calls = [position[digest] for digest in digests if digest in position]
    facts = {"layout": samples.layout, "notes": notes, "kinds": kinds}
    return {"feeds": feeds, "reference": reference, "calls": calls, **facts}

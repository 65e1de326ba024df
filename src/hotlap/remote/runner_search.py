"""`tune` of a module with a runner. It is the usual search, whose candidates are programs on the device."""

import contextlib
import math
import shutil
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from hotlap.backends import executorch
from hotlap.backends.recipe import Recipe
from hotlap.backends.request import DeviceRequest
from hotlap.errors import CheckError, DeviceError, InputError
from hotlap.executors.candidate import Candidate
from hotlap.executors.executor import InProcessExecutor
from hotlap.model.executorch.lowering import lower
from hotlap.model.executorch.program import Program, read_program
from hotlap.model.pytorch.profile import ModuleProfile
from hotlap.model.signature import Feed
from hotlap.plans.plan import Plan
from hotlap.remote.devices import describe_machine
from hotlap.remote.programs import Programs
from hotlap.remote.runner import BackendMissing, DeviceRunner
from hotlap.remote.target import Remote
from hotlap.remote.transport import Disconnected, RanOutOfTime
from hotlap.remote.tuning import tuned_elsewhere
from hotlap.remote.workspace import TargetDiskFull, Workspace, open_workspace
from hotlap.search.run import Tuned, search
from hotlap.sources.module.export import with_fixed_shapes
from hotlap.sources.module.portable import ProfiledModule
from hotlap.sources.module.source import ModuleSource
from hotlap.sources.request import Progress, Request
from hotlap.sources.source import InputRequest
from hotlap.sources.staged import SOURCE_FOLDER, StagedSource
from hotlap.system.files import file_digest, json_digest, replacing_folder
from hotlap.system.worker import WorkerError

_TURN_SECONDS, _MOST_EXECUTIONS = 0.3, 200  # long enough to be worth a start of the runner


def tune_with_runner(
    source: ModuleSource, inputs: InputRequest, request: Request, remote: Remote, progress: Progress, started: float
) -> Tuned:
    if request.goal != "latency" or request.device.device not in ("auto", "cpu", "npu") or request.device.provider:
        raise InputError("With a runner, the goal is latency, and the device is auto, cpu or npu.")
    traits = executorch.RunnerTraits(remote.chipset, has_xnnpack=remote.runner_kind != "enn")
    recipes = executorch.recipes(traits)
    executorch.lowering_of(recipes[-1 if request.device.device == "npu" else 0]).require()
    module = ProfiledModule.of(source.opened, inputs, seconds=1.0)  # the search checks the samples itself
    module = replace(module, profile=with_fixed_shapes(module.profile))
    traits = replace(traits, is_checkable=module.samples.layout != "generated" and not module.profile.random_outputs)
    with open_workspace(remote) as workspace:
        progress.stage(f"Starting on {workspace.address}")
        staged = _StagedProgram(module, traits, RunnerExecutor(workspace, remote))
        tuned = search(staged, module.samples, request, progress, started)
    plan = replace(tuned.plan, report={**tuned.plan.report, "target": workspace.address})
    return tuned_elsewhere(plan, tuned.cached, module)


class RunnerExecutor(InProcessExecutor):
    """Each call and each timed turn is a start of the runner on the device."""

    fatal_errors = (Disconnected, TargetDiskFull)

    def __init__(self, workspace: Workspace, remote: Remote) -> None:
        assert remote.runner
        self.runner, self.scratch = DeviceRunner(workspace, remote), workspace.scratch
        self._machine = describe_machine(workspace)
        self._target = [workspace.address, file_digest(remote.runner), remote.runner_kind]

    def machine(self) -> dict[str, Any]:
        return self._machine

    def identity(self, request: DeviceRequest) -> dict[str, Any]:
        return {"asked": request.device, "target": self._target, "machine": self._machine}

    def try_out(self, program: Program, feed: Feed) -> None:
        """Raise unless it runs there. The second start, with nothing left to upload, gives the overhead."""
        self.runner.outputs(program, [feed])
        before = time.monotonic()
        seconds = self.runner.timings(program, feed, 1, 0).mean / 1e3
        self.overhead = max(0.0, time.monotonic() - before - seconds)


class _RunnerCandidate(Candidate):
    def __init__(self, programs: Programs, runner: DeviceRunner, details: dict[str, Any]) -> None:
        super().__init__(lambda feed: self.outputs([feed])[0], details=details)
        self._programs, self._runner, self._seconds = programs, runner, _TURN_SECONDS / 2

    def outputs(self, feeds: list[Feed]) -> list[list[Any]]:
        return self.routed_outputs(feeds)[0]

    def routed_outputs(self, feeds: list[Feed]) -> tuple[list[list[Any]], list[bool]]:
        with _as_a_failed_trial():
            return self._programs.routed_outputs(self._runner, feeds)

    def hold(self, feeds: list[Feed]) -> None:
        self._held = feeds

    def turn(self, indices: list[int], seconds: float, callers: int) -> float:
        feed, count = self._held[indices[0] % len(self._held)], math.ceil(_TURN_SECONDS / self._seconds)
        count = min(count, _MOST_EXECUTIONS)
        with _as_a_failed_trial():
            found = self._runner.timings(self._programs.for_call(feed), feed, count, math.ceil(count / 10))
        self._seconds = (statistics.median(found.each or [found.mean]) or found.mean) / 1e3
        return self._seconds

    def facts(self) -> tuple[int | None, dict[str, Any]]:
        return None, self.details


@contextlib.contextmanager
def _as_a_failed_trial() -> Iterator[None]:
    try:
        yield
    except DeviceError as error:
        statuses: dict[type, str] = {RanOutOfTime: "timeout", BackendMissing: "unavailable"}
        raise WorkerError(str(error), statuses.get(type(error), "failed"), error) from error


class _StagedProgram(StagedSource):
    """The baseline is the plainest lowering that the runner can run."""

    kind, forms = "executorch", ("program",)
    most_samples = 72  # each is a start of the runner
    executor: RunnerExecutor

    def __init__(self, module: ProfiledModule, traits: executorch.RunnerTraits, executor: RunnerExecutor) -> None:
        super().__init__(executor)
        self._module, self.name, self.module_traits = module, module.name, traits
        self.baseline, self._program, self._delegation = self._first_that_runs()
        self.last_resort, self.signature = None, self._program.signature
        self.source_model = f"{SOURCE_FOLDER}/model.pte"
        self.digest = json_digest([file_digest(self._program.path), traits.chipset, executorch.toolchain(traits)])
        self.output_kinds = dict.fromkeys(module.profile.random_outputs, "unverifiable")
        self.plan_extra = {"finite_inputs": list(module.profile.finite_inputs)}

    def _first_that_runs(self) -> tuple[Recipe, Program, dict[str, Any]]:
        reasons = []
        for recipe in (each for each in executorch.recipes(self.module_traits) if not each.lossy):
            path = self.executor.scratch / executorch.compiled_file(recipe)
            try:
                executorch.require(recipe, self.module_traits)
                delegation = lower(self.module(), executorch.lowering_of(recipe), path)
                self.executor.try_out(program := read_program(path), self._module.samples.feeds[0])
                return recipe, program, vars(delegation)
            except self.executor.fatal_errors:
                raise
            except (CheckError, DeviceError) as error:
                reasons.append(error)
        raise DeviceError(f"No lowering of {self.name} ran. {reasons[0]}")

    def put_in(self, folder: Path) -> list[str]:
        with replacing_folder(folder / SOURCE_FOLDER) as scratch:
            shutil.copyfile(self._program.path, scratch / Path(self.source_model).name)
        return [f"Times are the runner's own, and the baseline is {self.baseline.name}."]

    def module(self) -> ModuleProfile:
        return self._module.profile

    def open_reference(self, folder: Path) -> Candidate:
        return self._module.open_eager()

    def open_plan(self, plan: Plan, request: DeviceRequest) -> Candidate:
        details = {"delegation": self._delegation} if plan.routes[0].model == self.source_model else {}
        return _RunnerCandidate(Programs.of_plan(plan), self.executor.runner, details)

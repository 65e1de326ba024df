"""`tune` of a module with a runner: each ExecuTorch lowering is checked and timed on the device."""

import math
import shutil
import statistics
import time
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

from hotlap.backends.recipe import Recipe
from hotlap.errors import CheckError, DeviceError, InputError, import_extra
from hotlap.executors.candidate import Contestant
from hotlap.measure.error import Accuracy, looks_like_class_scores
from hotlap.measure.ratio import LEAST_GAIN, Ratio, paired_ratio
from hotlap.model.executorch.program import Program, read_program
from hotlap.model.pytorch import is_module
from hotlap.model.samples import feed_digest
from hotlap.model.unlike import with_round_extremes
from hotlap.plans.program_opening import KIND, write_program_plan
from hotlap.plans.route import Route
from hotlap.remote.devices import describe_machine
from hotlap.remote.modules import ProfiledModule, profile_for_target
from hotlap.remote.returned import TunedElsewhere
from hotlap.remote.runner import BackendMissing, DeviceRunner, device_of
from hotlap.remote.target import Remote
from hotlap.remote.transport import Disconnected, RanOutOfTime
from hotlap.remote.tuning import Given
from hotlap.remote.workspace import DiskFull, Workspace, open_workspace
from hotlap.search.request import DEFAULT_TOLERANCE, DEFAULT_TOLERANCE_WITHOUT_SAMPLES, Request
from hotlap.search.split import ENOUGH_TO_HOLD_OUT, SampleSet, SampleSplit, split_samples
from hotlap.search.state import Progress, fatal, valid_part
from hotlap.search.stress import Stress, worst_kind
from hotlap.search.trial import NO_KIND, Trial, describe_trial, finite
from hotlap.system.cache import LABEL_FILE, STUDIES
from hotlap.system.files import json_digest, write_json
from hotlap.system.settings import cache_root, make_cache_folder
from hotlap.system.worker import InProcess, Worker, WorkerError

MOST_SAMPLES = 72
"""Each one is a start of the runner."""
_EXACT_SAMPLES = 4  # a full-precision lowering is screened on these; the winner is confirmed on all
_SCREENING_ROUNDS, _CONFIRMING_ROUNDS = 3, 6  # six is the fewest whose extremes are a 95% interval
_TURN_MS = 300.0
_MOST_EXECUTIONS = 200
_MADE_UP_OF_EACH_KIND = 3


@dataclass(eq=False)
class _Entry:
    trial: Trial
    program: Program | None = None
    delegation: dict[str, Any] = field(default_factory=dict)
    rounds: list[float] = field(default_factory=list)
    route: Route | None = None
    """Of a lossy program: the calls that it may take. `exact` takes the others."""
    exact: "_Entry | None" = None
    fast_share: float = 1.0
    unlike_errors: dict[str, float] = field(default_factory=dict)


def race_lowerings(given: Given, request: Request, remote: Remote, progress: Progress) -> TunedElsewhere:
    started = time.monotonic()
    if not is_module(given.model):
        raise InputError("With a runner, tune takes a PyTorch module, which it lowers to ExecuTorch in several ways.")
    if request.goal != "latency" or request.device.device not in ("auto", "cpu", "npu") or request.device.provider:
        raise InputError("With a runner, the goal is latency, and the device is auto, cpu or npu.")
    import_extra("torch", "executorch")
    from hotlap.model.executorch.lowering import Lowering
    from hotlap.sources.module.program_export import with_fixed_shapes

    enn = Lowering.of("enn", remote.chipset)
    (enn if request.device.device == "npu" else Lowering("portable")).require()
    lowerings = [Lowering("portable"), Lowering("xnnpack"), Lowering("xnnpack", True), enn, replace(enn, int8=True)]
    progress.stage("Reading the module")
    module = profile_for_target(given.model, given.samples, **given.module_keywords(request))
    module = replace(module, profile=with_fixed_shapes(module.profile))
    with InProcess().host(Contestant, module.open_eager) as eager, open_workspace(remote) as workspace:
        race = _Race(module, cast(Worker, eager), request, remote, workspace, progress, started)
        for lowering in lowerings:
            race.enter(lowering)
        return race.finish()


def _split(module: ProfiledModule, eager: Worker, request: Request) -> SampleSplit:
    samples, profile = module.samples, module.profile
    subject = SimpleNamespace(
        kind=KIND,
        signature=SimpleNamespace(output_names=list(profile.interface.output_names)),
        output_kinds=dict.fromkeys(profile.random_outputs, "unverifiable"),
    )
    digests = [feed_digest(feed) for feed in samples.feeds]
    try:
        return split_samples(cast(Any, subject), samples, digests, eager, request.metric, MOST_SAMPLES)
    except WorkerError as error:
        raise fatal(error, f"Running {module.name}") from error


class _Race:
    def __init__(
        self,
        module: ProfiledModule,
        eager: Worker,
        request: Request,
        remote: Remote,
        workspace: Workspace,
        progress: Progress,
        started: float,
    ) -> None:
        self._module, self._eager, self._request, self._remote = module, eager, request, remote
        self._split = split = _split(module, eager, request)
        self._workspace, self._progress, self._started = workspace, progress, started
        default = DEFAULT_TOLERANCE_WITHOUT_SAMPLES if split.generated else DEFAULT_TOLERANCE
        self._tolerance = float(default if request.tolerance is None else request.tolerance)
        self._runner = DeviceRunner(workspace, remote)
        self._entries: list[_Entry] = []
        self._complete = True

    def enter(self, lowering: Any) -> None:
        """Lower, check and time one candidate. Its failure is its result."""
        device = "npu" if lowering.backend == "enn" else "cpu"
        entry = _Entry(Trial(Recipe(lowering.name, KIND, device, options=asdict(lowering), lossy=lowering.lossy)))
        self._progress.stage(f"Trying {lowering.name}")
        try:
            outcome = self._excuse(lowering, device) or self._attempt(entry, lowering)
            entry.trial = replace(entry.trial, **outcome)
        except (Disconnected, DiskFull):
            raise
        except (CheckError, DeviceError) as error:
            kinds: dict[type, str] = {RanOutOfTime: "timeout", BackendMissing: "unavailable"}
            entry.trial = replace(entry.trial, fault=kinds.get(type(error), "failed"), reason=str(error))
        self._entries.append(entry)
        self._progress.trial(describe_trial(entry.trial, self._tolerance))

    def _excuse(self, lowering: Any, device: str) -> dict[str, Any] | None:
        """Why a lowering is not tried."""
        split, budget = self._split, self._request.budget
        if lowering.backend == "xnnpack" and self._remote.runner_kind == "enn":
            return {"fault": "unavailable", "reason": "the enn runner has no XNNPACK"}
        try:
            lowering.require()
        except (DeviceError, InputError) as error:
            return {"fault": "unavailable", "reason": str(error)}
        if self._request.device.device not in ("auto", device) and self._entries:
            return {"fault": "skipped", "reason": f"the {self._request.device.device} was asked for"}
        has_no_choice = self._request.device.device == device == "npu" and not split.generated
        if lowering.lossy and (not (split.held_out or has_no_choice) or self._module.profile.random_outputs):
            reason = f"lower precision needs {ENOUGH_TO_HOLD_OUT} real samples, and outputs that are not random"
            return {"fault": "skipped", "reason": reason}
        if lowering.int8 and not split.calibration:
            return {"fault": "skipped", "reason": "too few samples to calibrate on"}
        if budget and time.monotonic() - self._started > budget and self._contenders():
            self._complete = False
            return {"fault": "skipped", "reason": "the budget ran out"}
        return None

    def _attempt(self, entry: _Entry, lowering: Any) -> dict[str, Any]:
        from hotlap.model.executorch.lowering import lower
        from hotlap.model.pytorch.tensors import to_tensor

        split, path = self._split, self._workspace.scratch / f"{lowering.name.replace(' ', '-')}.pte"
        feeds = split.calibration.feeds
        if baseline := next((each.program for each in self._entries if each.program), None):
            feeds = with_round_extremes(baseline.signature, feeds)
        calibration = [tuple(to_tensor(array).clone() for array in feed.values()) for feed in feeds]
        delegation = lower(self._module.profile, lowering, path, calibration)
        if lowering.backend != "portable" and not delegation.delegated:
            return {"fault": "skipped", "reason": f"{lowering.backend} takes none of the operators"}
        entry.program, entry.delegation = read_program(path), asdict(delegation)
        accuracy = self._check(entry, split.selection if lowering.lossy else split.selection.first(_EXACT_SAMPLES))
        entry.trial = replace(entry.trial, accuracy=accuracy)
        return {"latency": self._runner.timings(entry.program, split.timed[0], 2, 1).mean / 1e3}

    def _check(self, entry: _Entry, part: SampleSet) -> Accuracy:
        assert entry.program
        return self._split.judge(part, self._runner.outputs(entry.program, part.feeds))

    def _time(self, entries: list[_Entry], rounds: int) -> None:
        """Interleaved rounds, each a fresh process on the device. The first entry is the baseline."""
        timed = self._split.timed
        for entry in entries:
            entry.rounds = []
        for number in range(rounds):
            for entry in entries[:: -1 if number % 2 else 1]:
                assert entry.program and entry.trial.latency
                count = min(_MOST_EXECUTIONS, math.ceil(_TURN_MS / (entry.trial.latency * 1e3)))
                found = self._runner.timings(entry.program, timed[number % len(timed)], count, math.ceil(count / 10))
                entry.rounds.append((statistics.median(found.each or [found.mean]) or found.mean) / 1e3)
        for entry in entries:
            if entry.exact in entries and (share := entry.fast_share) < 1:
                assert entry.exact
                entry.rounds = [
                    share * a + (1 - share) * b for a, b in zip(entry.rounds, entry.exact.rounds, strict=True)
                ]
            speedup = paired_ratio(entries[0].rounds, entry.rounds)
            entry.trial = replace(entry.trial, latency=statistics.median(entry.rounds), speedup=speedup)

    def _contenders(self) -> list[_Entry]:
        wanted = self._request.device.device
        passing = [entry for entry in self._entries if entry.trial.passes(self._tolerance)]
        return [entry for entry in passing if wanted in ("auto", entry.trial.recipe.device)]

    def finish(self) -> TunedElsewhere:
        ran = [entry for entry in self._entries if entry.trial.latency]
        if not ran:
            raise DeviceError(f"No lowering of {self._module.name} ran. {self._entries[0].trial.reason}")
        self._progress.stage(f"Racing {len(ran)} lowering(s)")
        self._time(ran, _SCREENING_ROUNDS)
        baseline, ranked = ran[0], sorted(self._contenders(), key=lambda entry: -entry.trial.speed)
        # Among ties, the earlier and more precise lowering is the safer choice.
        ties = [entry for entry in self._contenders() if entry.trial.speed * LEAST_GAIN >= ranked[0].trial.speed]
        for entry in [*ties, *(entry for entry in ranked if entry not in ties)]:
            if self._confirm(entry, baseline):
                return self._keep(entry, baseline)
        rows = [describe_trial(entry.trial, self._tolerance) for entry in self._entries]
        wrong = [row for row in rows if row["status"] == "inaccurate"]
        row = (wrong or [row for row in rows if row["status"] not in ("ok", "skipped")] or rows)[0]
        raise (CheckError if wrong else DeviceError)(
            f"No lowering of {self._module.name} passed on {self._workspace.address}. {row['recipe']}: {row['reason']}"
        )

    def _confirm(self, entry: _Entry, baseline: _Entry) -> bool:
        """On samples and timings that did not choose it. The held-out samples' error is the one that is kept."""
        self._progress.stage(f"Confirming {entry.trial.recipe.name}")
        if entry.trial.recipe.lossy and not self._find_limits(entry):
            return False
        if not self._passes_on_all(entry):
            return False
        handed_on = [entry.exact] if entry.exact and entry.fast_share < 1 else []
        self._time(list(dict.fromkeys([baseline, *handed_on, entry])), _CONFIRMING_ROUNDS)
        ratio = cast(Ratio, entry.trial.speedup)
        return entry is baseline or baseline not in self._contenders() or (ratio.low > 1 and ratio.value >= LEAST_GAIN)

    def _passes_on_all(self, entry: _Entry) -> bool:
        for part in filter(None, (self._split.searchable, self._split.held_out)):
            taken = part.where([not (entry.route and entry.route.out_of_bounds(feed)) for feed in part.feeds])
            entry.fast_share = len(taken) / len(part)
            if not taken:
                entry.trial = replace(
                    entry.trial, fault="skipped", reason="it can vouch for none of the held-out calls"
                )
                return False
            entry.trial = replace(entry.trial, accuracy=(accuracy := self._check(entry, taken)))
            if not accuracy.passes(self._tolerance):
                return False
        return True

    def _find_limits(self, entry: _Entry) -> bool:
        """Whether a lossy program holds on inputs unlike the samples, and an exact one can take what it does not."""
        assert entry.program
        exact = [each for each in self._entries if not each.trial.recipe.lossy and each.trial.passes(self._tolerance)]
        entry.exact = next(filter(self._passes_on_all, sorted(exact, key=lambda each: -each.trial.speed)), None)
        if entry.exact is None:
            entry.trial = replace(
                entry.trial, fault="skipped", reason="no exact lowering can take the calls that it cannot"
            )
            return False
        reference, outputs = partial(valid_part, self._eager), partial(self._runner.outputs, entry.program)
        stress = Stress(entry.program.signature, self._split, {}, reference, _MADE_UP_OF_EACH_KIND)
        route = stress.guards.around(Route(entry.trial.recipe, ""))
        entry.route = stress.widened(route, outputs, self._tolerance, has_time=lambda: True)
        entry.unlike_errors = stress.unlike_errors(entry.route, outputs, final=True)
        if self._request.is_strict(self._tolerance):
            entry.trial = replace(entry.trial, unlike=worst_kind(entry.unlike_errors))
        entry.unlike_errors.pop(NO_KIND, None)
        return entry.trial.passes(self._tolerance)

    def _keep(self, winner: _Entry, baseline: _Entry) -> TunedElsewhere:
        assert winner.program
        machine, scratch = describe_machine(self._workspace), self._workspace.scratch / "plan"
        last = winner.exact or winner
        assert last.program
        guarded = (winner.route, winner.program) if winner.route else None
        plan = write_program_plan(scratch, last.program, last.trial.recipe, guarded)
        plan = replace(plan, extra={"finite_inputs": list(self._module.profile.finite_inputs)})
        plan = replace(plan, machine=machine, report={**self._report(winner, baseline), "machine": machine})
        key = json_digest([plan.files, self._workspace.address])[:24]
        entry = cache_root(self._request.device.cache_dir) / STUDIES / key
        make_cache_folder(entry)
        plan = plan.copy_to(entry / f"tolerance-{self._tolerance!r}.lap")
        write_json(entry / LABEL_FILE, {"model": self._module.name})
        shutil.rmtree(scratch)
        return TunedElsewhere(plan, False, self._module.profile)

    def _report(self, winner: _Entry, baseline: _Entry) -> dict[str, Any]:
        split, request, trial = self._split, self._request, winner.trial
        assert trial.accuracy and trial.speedup and winner.program
        rows = [{**describe_trial(e.trial, self._tolerance), "delegation": e.delegation or None} for e in self._entries]
        row = rows[self._entries.index(winner)]
        row.update(status="ok", reason=None)
        shapes = {tensor.name: tensor.shape for tensor in winner.program.outputs if tensor}
        outputs = [asdict(output) for output in trial.accuracy.outputs]
        for output in outputs:
            scores = request.metric == "top1" or looks_like_class_scores(output["name"], shapes[output["name"]])
            for key in () if scores and output["top1_total"] else ("top1_changed", "top1_total"):
                del output[key]
        notes = [*split.notes, f"Times are the runner's own, and the baseline is {baseline.trial.recipe.name}."]
        if unverifiable := trial.accuracy.unverifiable:
            notes.append(f"Could not check {', '.join(map(repr, unverifiable))}: the module's own output is random.")
        seconds = time.monotonic() - self._started
        if request.budget and seconds > request.budget + 1:
            notes.append(f"Took {seconds:.0f} s, over the budget of {request.budget:.3g} s: the checks always finish.")
        return {
            "model": self._module.name,
            "target": self._workspace.address,
            "goal": request.goal,
            "metric": "custom" if callable(request.metric) else request.metric,
            "tolerance": self._tolerance,
            "speedup": trial.speedup.value,
            "speedup_interval": [trial.speedup.low, trial.speedup.high],
            "error": row["error"],
            "unlike_error": finite(max(winner.unlike_errors.values(), default=None)),
            "unlike_errors": {kind: finite(error) for kind, error in winner.unlike_errors.items()},
            "fast_route_share": winner.fast_share,
            "device": device_of(winner.program),
            "baseline_won": winner is baseline,
            "winner": row,
            "baseline": rows[self._entries.index(baseline)],
            "trials": rows,
            "delegation": winner.delegation,
            "outputs": outputs,
            "unverifiable": unverifiable,
            "samples": {
                "generated": split.generated,
                **{part: len(getattr(split, part)) for part in ("calibration", "selection", "held_out")},
            },
            "looser": [],
            "complete": self._complete,
            "resumed_trials": 0,
            "seconds": seconds,
            "budget": request.budget,
            "notes": notes,
        }

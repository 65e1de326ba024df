"""Running an exported graph against eager mode: on the samples, on bad indices, and at other sizes."""

import contextlib
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from hotlap.errors import DeviceError, brief
from hotlap.model.pytorch.axes import resized, varied
from hotlap.model.pytorch.eager import CPU
from hotlap.model.pytorch.exporters import raise_if_repairable
from hotlap.model.pytorch.interface import Tensors
from hotlap.model.pytorch.profile import Case, ModuleProfile
from hotlap.model.pytorch.size_conditions import Edge
from hotlap.model.pytorch.tensors import to_array
from hotlap.model.pytorch.trees import Mismatch
from hotlap.system.inference import new_session
from hotlap.system.runtimes import import_runtime

MAX_EDGE_GROWTH = 64  # an edge is tried if it makes the input at most this many times larger, or keeps it small
SMALL_INPUT = 1 << 16
MOST_SIZES_TRIED = 512
_DOUBLINGS_PAST_AN_EDGE = 4
_LARGEST_PAST_AN_EDGE = 2048  # attention takes memory by the square of a size
_RANDOM_VALUES = 2048  # about as many are drawn of a random output, in 4 to 256 calls
_SPREAD_RATIO = 2.0

Run = Callable[[Tensors], list[Any]]


class Judge(Protocol):
    def __call__(
        self, profile: ModuleProfile, reference: list[list[np.ndarray]], outputs: list[list[np.ndarray]]
    ) -> tuple[float, str | None]:
        """The error over some calls, and why it is too large if it is."""


class OutOfTime(DeviceError):
    """Like a lack of memory, it says nothing about the module."""

    def __init__(self) -> None:
        super().__init__("The export could not be made and checked in the time that there was. Give a larger budget.")


def require_time(deadline: float, seconds: float = 0.0) -> None:
    if time.monotonic() + seconds > deadline:
        raise OutOfTime


@dataclass
class Verdict:
    error: float = 0.0
    fault: str | None = None
    axes: set[str] = field(default_factory=set)  # those at fault
    bounds: list[Edge] = field(default_factory=list)  # sizes from which on the graph is wrong, or unchecked
    fails_at: set[Edge] = field(default_factory=set)  # the bounds at which it fails by itself, as the module does
    steps: dict[str, int] = field(default_factory=dict)  # for an axis of which the module takes only every nth size
    checked: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    cut_short: bool = False  # with more time, it might cover more sizes


def judge_cases(profile: ModuleProfile, cases: Sequence[Case], run: Run, judge: Judge) -> tuple[float, str | None]:
    return judge(profile, [[*map(to_array, case.outputs)] for case in cases], [run(case.inputs) for case in cases])


def judge_everything(profile: ModuleProfile, run: Run, judge: Judge) -> tuple[float, str | None]:
    """As `judge_answers`, and the graph must also refuse what the module does."""
    error, fault = judge_answers(profile, run, judge)
    return error, fault or _fault_in_refusals(profile, run)


def judge_answers(profile: ModuleProfile, run: Run, judge: Judge) -> tuple[float, str | None]:
    """The largest error over the probes and every sample that was run, and the first fault."""
    worst = 0.0
    for cases in filter(None, (cases for part in ([profile.probes], profile.batches()) for cases in part)):
        error, fault = judge_cases(profile, cases, run, judge)
        if fault:
            return error, fault
        worst = max(worst, error)
    return worst, _fault_in_draws(profile, run)


def _fault_in_draws(profile: ModuleProfile, run: Run) -> str | None:
    """A random output must be as far from the module's draws, and from its own, as those are from one another."""
    case, names = profile.samples[0], profile.interface.output_names
    for index in [index for index, name in enumerate(names) if name in profile.random_outputs]:
        count = min(256, max(4, _RANDOM_VALUES // max(1, case.outputs[index].numel())))
        drawn = (profile.interface.flatten_result(profile.portable(case.inputs, seed)) for seed in range(count))
        eager = [to_array(outputs[index]) for outputs in drawn]
        graph = [run(case.inputs)[index] for _ in range(count)]
        if len({array.shape for array in (*eager, *graph)}) > 1:
            return f"the random '{names[index]}' has no fixed shape to check"
        usual = _spread(eager, eager)
        for spread in (_spread(graph, graph), _spread(eager, graph)):
            if not usual / _SPREAD_RATIO <= spread <= usual * _SPREAD_RATIO:
                return f"the random '{names[index]}' is spread by {spread:.2g}, and the module's by {usual:.2g}"
    return None


def _spread(ones: list[np.ndarray], others: list[np.ndarray]) -> float:
    """The mean distance between a draw and the next."""
    one, other = (np.nan_to_num(np.array(each, np.float64), posinf=0, neginf=0) for each in (ones, others))
    return float(np.abs(one - np.roll(other, 1, axis=0)).mean())


def _fault_in_refusals(profile: ModuleProfile, run: Run) -> str | None:
    """indices.py covers the usual operators. This finds the rest, where an input is the index."""
    if profile.portable.device != CPU:  # a bad index would end the process's use of the GPU
        return None
    sample = profile.samples[0].inputs
    for index, (port, tensor) in enumerate(zip(profile.interface.inputs, sample, strict=True)):
        if tensor.dtype in (torch.int32, torch.int64) and tensor.numel() and tensor.min() >= 0:
            inputs = (*sample[:index], torch.full_like(tensor, -1), *sample[index + 1 :])
            if profile.portable.attempt(inputs) is None and _answers(run, inputs):
                return f"the module refuses -1 in '{port.name}', and the graph answers"
    return None


def _answers(run: Run, inputs: Tensors) -> bool:
    try:
        run(inputs)
    except Exception:
        return False
    return True


def axis_label(profile: ModuleProfile, name: str) -> str:
    index, axis = profile.interface.axes()[name][0]
    return f"axis {axis} of '{profile.interface.inputs[index].name}' ({name})"


class _GraphFails(Exception):
    pass


class _Refused(Exception):
    """The module itself does not take a size."""


class Checker:
    """Runs a written graph on ONNX Runtime, unoptimised, against the profile's cases."""

    def __init__(self, profile: ModuleProfile, path: Path, judge: Judge, example: Tensors, deadline: float) -> None:
        runtime = import_runtime("onnxruntime")
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self.session = new_session(str(path), options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise_if_repairable(error)
            raise ValueError(f"ONNX Runtime cannot load the result to check it ({_runtime_says(error)})") from None
        self.profile, self.judge, self.example, self.deadline = profile, judge, example, deadline
        self.traced = profile.interface.sizes(example)
        self.verdict = Verdict()

    def run(self, inputs: Tensors) -> list[Any]:
        names = [port.name for port in self.profile.interface.inputs]
        try:
            return self.session.run(None, dict(zip(names, map(to_array, inputs), strict=True)))
        except Exception as error:
            raise_if_repairable(error)
            raise _GraphFails(f"the graph fails ({_runtime_says(error)})") from None

    def _fault_of(self, check: Callable[..., tuple[float, str | None]], *cases: Sequence[Case]) -> str | None:
        require_time(self.deadline)
        try:
            measured, fault = check(self.profile, *cases, self.run, self.judge)
        except _GraphFails as failure:
            return str(failure)
        if fault is None:
            self.verdict.error = max(self.verdict.error, measured)
        return fault

    def _passed(self, inputs: Tensors) -> None:
        for axis, size in self.profile.interface.sizes(inputs).items():
            self.verdict.checked[axis].add(size)

    def _at(self, axis: str, size: int) -> Tensors:
        return resized(self.example, self.profile.interface.axes()[axis], size)

    def fault_at(self, axis: str, size: int) -> str | None:
        """Raises _Refused."""
        inputs = self._at(axis, size)
        try:
            case = self.profile.probe(varied(inputs, size)) or self.profile.probe(inputs)
        except Mismatch as mismatch:
            return f"the module's {mismatch}"
        if case is None:
            raise _Refused
        if (fault := self._fault_of(judge_cases, [case])) is None:
            self._passed(inputs)
        return fault

    def check_cases(self) -> Verdict:
        profile = self.profile
        if (fault := self._fault_of(judge_everything)) is None:
            for inputs in (*(case.inputs for case in (*profile.probes, *profile.samples)), *profile.unkept):
                self._passed(inputs)
            return self.verdict
        # Once more by shape, the traced one first, to learn whether an axis is at fault.
        groups: dict[Any, list[Case]] = {tuple(self.traced.values()): []}
        for case in (*profile.probes, *profile.samples):
            groups.setdefault(tuple(profile.interface.sizes(case.inputs).values()), []).append(case)
        for cases in groups.values():
            if at_these_sizes := self._fault_of(judge_cases, cases):
                return self._blame(profile.interface.sizes(cases[0].inputs), at_these_sizes)
        return Verdict(fault=fault)

    def _blame(self, sizes: dict[str, int], fault: str) -> Verdict:
        changed = [axis for axis, size in sizes.items() if size != self.traced[axis]]
        for axis in changed if len(changed) > 1 else ():
            with contextlib.suppress(_Refused):
                if alone := self.fault_at(axis, sizes[axis]):
                    changed, fault = [axis], alone
                    break
        where = " and ".join(f"{axis_label(self.profile, axis)} has size {sizes[axis]}" for axis in changed)
        return Verdict(fault=f"when {where}, {fault}" if changed else fault, axes=set(changed))

    def _affordable(self, axis: str, size: int) -> bool:
        growth, elements = size / self.traced[axis], sum(tensor.numel() for tensor in self.example)
        # On a GPU, a size that the module refuses can end the process.
        return self.profile.portable.device == CPU and (growth <= MAX_EDGE_GROWTH or growth * elements <= SMALL_INPUT)

    def _sample_sizes(self, axis: str) -> set[int]:
        index, at = self.profile.interface.axes()[axis][0]
        return {inputs[index].shape[at] for inputs in self.profile.inputs}

    def check_edges(self, edges: Sequence[Edge], narrow: bool) -> Verdict:
        """Try the sizes at which the traced code would have taken another branch."""
        verdict = self.verdict
        for edge in edges:
            axis, size = edge.axis, edge.size
            direction = 1 if size > self.traced[axis] else -1
            beyond = any((each - size) * direction >= 0 for each in self._sample_sizes(axis))
            fault = None
            try:
                if size in verdict.checked[axis] or self._affordable(axis, size):
                    size, fault = self._first_fault_from(axis, size, direction)
                    if fault is None:
                        continue
            except _Refused:
                if not _answers(self.run, self._at(axis, size)):
                    verdict.fails_at.add(edge)
                elif self._find_step(axis, size):
                    continue
                elif beyond:
                    fault = "the module raises, and the graph answers"
            if fault and not (narrow and edge.alone and not beyond):
                return self._blame({**self.traced, axis: size}, fault)
            if not beyond:
                verdict.bounds.append(edge)
        return verdict

    def _first_fault_from(self, axis: str, size: int, direction: int) -> tuple[int, str | None]:
        """The other branch may agree at its first size, and part ways later."""
        fault = None if size in self.verdict.checked[axis] else self.fault_at(axis, size)
        for _ in range(_DOUBLINGS_PAST_AN_EDGE):
            further = int(size * 2.0**direction)
            if fault or not 0 < further <= _LARGEST_PAST_AN_EDGE:
                break
            size = further
            with contextlib.suppress(_Refused):
                if size not in self.verdict.checked[axis] and self._affordable(axis, size):
                    fault = self.fault_at(axis, size)
        return size, fault

    def _find_step(self, axis: str, refused: int) -> bool:
        """Whether the module refuses this size because it takes only every nth."""
        start, steps = self.traced[axis], self.verdict.steps
        common = math.gcd(*(size - start for size in self.verdict.checked[axis] | self._sample_sizes(axis)))
        for step in (step for step in range(2, common + 1) if common % step == 0 and axis not in steps):
            with contextlib.suppress(_Refused):
                if self.fault_at(axis, start + step) is None:
                    steps[axis] = step
        return (refused - start) % steps.get(axis, 1) != 0

    def check_each_size(self, axes: set[str]) -> Verdict:
        """With no account of an axis's conditions, only a run at a size vouches for it."""
        verdict = self.verdict
        for axis in sorted(axes):
            known = verdict.checked[axis] | self._sample_sizes(axis)
            sizes = [size for size in range(min(known), max(known) + 1) if size not in verdict.checked[axis]]
            if sizes and (len(sizes) > MOST_SIZES_TRIED or self.profile.portable.device != CPU):
                reason = f"the module's code reads {axis_label(self.profile, axis)}, and not every size can be tried"
                return Verdict(fault=reason, axes={axis})
            for size in sizes:
                try:
                    fault = self.fault_at(axis, size)
                except _Refused:
                    agrees = not _answers(self.run, self._at(axis, size)) or self._find_step(axis, size)
                    fault = None if agrees else "the module raises, and the graph answers"
                if fault:
                    return self._blame({**self.traced, axis: size}, fault)
            verdict.bounds += [Edge(axis, size, True) for size in (min(known) - 1, max(known) + 1) if size > 0]
        return verdict


def _runtime_says(error: Exception) -> str:
    if found := re.search(r"while running (\w+) node", str(error)):
        return f"at its {found[1]} operator"
    return brief(ValueError(re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))), 200)
